"""Reads a topic by offset. It joins no consumer group and commits nothing."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from replay.events import Event
from replay.live.kafka.connection import CONNECT_TIMEOUT_SECONDS, Connection
from replay.live.kafka.errors import SequenceError, TopicError, UnreachableError, log
from replay.live.kafka.messages import SEAL, Record, Seal, StreamDescriptor, decode_message, parse_headers
from replay.live.kafka.sequence import MessageBatch, SequenceValidator
from replay.stream.source import HEARTBEAT_INTERVAL_SECONDS

FETCH_BYTES = 2**22
_LINEAR_SCAN_OFFSETS = 2_000
"""Below this many offsets, a linear scan is faster than a binary search."""
_PROBE_SECONDS = 1
FETCH_MESSAGES = 64
"""aiokafka allocates six objects for each message. Small fetches stay in cache and trigger no GC."""
_BATCH_MESSAGES = 50_000
_BATCH_BYTES = 2**25

type _Fetched[T] = tuple[list[T], int]
"""What a fetch returned, and the next offset."""


class DecodedMessage(NamedTuple):
    offset: int
    sequence: int
    content: Event | Seal


class TopicHead(NamedTuple):
    """The topic's last seal, with its offset and headers, and the last descriptor."""

    descriptor: StreamDescriptor
    seal: Seal
    offset: int
    epoch: int
    sequence: int


class OpenTopic(NamedTuple):
    """A reader, and both ends of its topic."""

    reader: TopicReader
    head: TopicHead
    oldest: DecodedMessage


class TopicReader:
    def __init__(self, connection: Connection) -> None:
        """The topic must exist."""
        self.address, self._connection = connection.address, connection
        self._partition = TopicPartition(self.address.topic, 0)
        self.is_reachable = True
        self.idle_seconds = 0.0
        """How long `follow_messages` has polled a reachable broker without receiving a message."""
        self._probe: Future[None] | None = None
        self._position: int | None = None
        connection.run(self._start_consumer(), CONNECT_TIMEOUT_SECONDS)

    async def _start_consumer(self) -> None:
        self._consumer = await self._connection.start_client(
            AIOKafkaConsumer,
            enable_auto_commit=False,
            auto_offset_reset="none",
            isolation_level="read_committed",
            max_partition_fetch_bytes=FETCH_BYTES,
            # A pending fetch blocks a later seek.
            fetch_max_wait_ms=50,
        )
        self._consumer.assign([self._partition])
        self._consumer.pause(self._partition)
        await self._fetch_offset_range()

    async def _fetch_offset_range(self) -> range:
        start = await self._consumer.beginning_offsets([self._partition])
        stop = await self._consumer.end_offsets([self._partition])
        return range(start[self._partition], stop[self._partition])

    def get_offset_range(self) -> range:
        """Return the offsets of committed transactions. Not every offset is a message."""
        return self._connection.run(self._fetch_offset_range())

    async def _fetch_records(self, offset: int, limit: int | None, timeout: float) -> _Fetched[Record]:
        """Return up to `limit` messages from `offset` on, and the next offset."""
        consumer, partition = self._consumer, self._partition
        if offset != self._position:
            consumer.seek(partition, offset)
            consumer.resume(partition)
        self._position = None
        try:
            fetched = await consumer.getmany(timeout_ms=1000 * timeout, max_records=limit)
        except OffsetOutOfRangeError:
            cause = "retention removed it before it was read"
            raise SequenceError(f"{self.address} no longer holds offset {offset}: {cause}") from None
        records = fetched.get(partition, [])
        # Only a fetch that stops short of `limit` can have skipped transaction markers at its end.
        position = records[-1].offset + 1 if len(records) == limit else await consumer.position(partition)
        self._position = position
        return records, position

    def _iter_records(self, offset: int, stop: int, max_records: int | None = None) -> Iterator[Record]:
        async def fetch_next() -> _Fetched[Record]:
            while (fetched := await self._fetch_records(offset, max_records, 0.01))[1] == offset:
                pass
            if fetched[1] >= stop:
                # A fetch beyond the end would wait, and block the next request.
                self._consumer.pause(self._partition)
                self._position = None
            return fetched

        while offset < stop:
            records, offset = self._connection.run(fetch_next())
            yield from (record for record in records if record.offset < stop)

    def read_first_message(self, offset: int, stop: int) -> DecodedMessage | None:
        """Return the first message in [offset, stop) that is not foreign."""
        for record in self._iter_records(offset, stop, max_records=1):
            try:
                return DecodedMessage(record.offset, parse_headers(record).sequence, decode_message(record))
            except TopicError:
                continue
        return None

    def read_head(self) -> TopicHead | None:
        """Return None if the topic is empty."""
        offsets, size = self.get_offset_range(), 8
        stop, last_seal, foreign_error = offsets.stop, None, None
        while stop > offsets.start:
            start, has_valid_message = max(stop - size, offsets.start), False
            for record in reversed(list(self._iter_records(start, stop))):
                try:
                    headers = parse_headers(record)
                    seal = decode_message(record) if headers.kind == SEAL else None
                except TopicError as error:
                    foreign_error = error
                    continue
                has_valid_message = True
                if isinstance(seal, Seal):
                    last_seal = last_seal or (seal, record.offset, headers.epoch, headers.sequence)
                    if seal.stream:
                        return TopicHead(seal.stream, *last_seal)
            if foreign_error and not has_valid_message and size > _LINEAR_SCAN_OFFSETS:
                break
            stop, size = start, min(size * 8, 2**15)
        if foreign_error:
            raise foreign_error
        if last_seal:
            raise TopicError(f"retention has left too little of {self.address} to tell which stream it holds")
        return None

    def wait_for_head(self) -> TopicHead:
        if not self.read_head():
            log.warning("waiting for a publisher on %s", self.address)
        while not (head := self.read_head()):
            time.sleep(2 * HEARTBEAT_INTERVAL_SECONDS)
        return head

    def open_topic(self, head: TopicHead) -> OpenTopic:
        if not (oldest := self.read_first_message(self.get_offset_range().start, head.offset + 1)):
            raise TopicError(f"retention has removed every event of {self.address}")
        return OpenTopic(self, head, oldest)

    def find_offset_before(self, after: int, low: int, high: int) -> int:
        """Return an offset in [low, high] that precedes every event later than `after`."""
        while high - low > _LINEAR_SCAN_OFFSETS:
            middle = (low + high) // 2
            message = self.read_first_message(middle, high)
            if message and message.content.available_at <= after:
                low = message.offset
            else:
                high = middle
        return low

    async def _fetch_batches(self, offset: int, validator: SequenceValidator) -> _Fetched[MessageBatch]:
        """Return the messages that have arrived from `offset` on, and the next offset."""
        batches, stop = [MessageBatch()], offset + _BATCH_MESSAGES
        byte_count = last_offset = 0
        while True:
            records, offset = await self._fetch_records(offset, FETCH_MESSAGES, HEARTBEAT_INTERVAL_SECONDS)
            validator.append_records(records, batches)
            # Estimated from one message, since a sum would add Python work for each.
            byte_count += len(records) and len(records) * len(records[0].value or b"")
            if offset >= last_offset:
                # The topic's last offset is a transaction marker, which is not worth waiting for.
                last_offset = (self._consumer.last_stable_offset(self._partition) or 0) - 1
            if not records or offset >= min(stop, last_offset) or byte_count >= _BATCH_BYTES:
                return batches, offset

    def follow_messages(self, offset: int, validator: SequenceValidator) -> Iterator[MessageBatch]:
        """Yield messages indefinitely, through outages, and an empty batch for each idle poll."""
        fetch = self._connection.submit_coroutine(self._fetch_batches(offset, validator))
        while True:
            previous_offset, (batches, offset) = offset, fetch.result()
            # Prefetch the next messages while the caller decodes these.
            fetch = self._connection.submit_coroutine(self._fetch_batches(offset, validator))
            if offset > previous_offset:
                self._set_reachable(True)
            is_idle = offset == previous_offset and self.is_reachable
            self.idle_seconds = self.idle_seconds + HEARTBEAT_INTERVAL_SECONDS if is_idle else 0
            is_suspect = self.idle_seconds > _PROBE_SECONDS or not self.is_reachable
            if is_suspect and (not self._probe or self._probe.done()):
                if self._probe:
                    self._probe.result()
                self._probe = self._connection.submit_coroutine(self._check_broker())
            yield from batches

    async def _check_broker(self) -> None:
        """Probe the broker, since aiokafka retries silently and an outage looks like an idle topic."""
        try:
            if not await self._connection.has_topic():
                raise TopicError(f"{self.address} has been deleted")
            self._set_reachable(True)
        except UnreachableError:
            self._set_reachable(False)
        await asyncio.sleep(_PROBE_SECONDS)

    def _set_reachable(self, is_reachable: bool) -> None:
        if is_reachable != self.is_reachable:
            status = "is back" if is_reachable else "does not answer; waiting for it"
            log.warning("Kafka at %s %s", self.address.servers, status)
        self.is_reachable = is_reachable


def open_reader(connection: Connection, wait: bool) -> TopicReader:
    """With `wait`, block until the topic exists. Otherwise raise `TopicError` if it does not."""
    if not connection.run(connection.has_topic()):
        if not wait:
            raise TopicError(f"there is no topic {connection.address}; `replay publish` makes one")
        log.warning("waiting for the topic %s", connection.address)
        while not connection.run(connection.has_topic()):
            time.sleep(5 * HEARTBEAT_INTERVAL_SECONDS)
    return TopicReader(connection)
