"""Writes a topic in transactions, each of complete instants and a seal."""

import asyncio
import time
from collections.abc import Iterable
from concurrent.futures import Future
from itertools import chain

from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError, TopicAlreadyExistsError, UnknownTopicOrPartitionError, for_code
from msgspec.structs import replace

from replay.columnar.batch import Batch
from replay.custom_kinds import build_custom_kind, list_definitions
from replay.live.kafka.connection import CONNECT_TIMEOUT_SECONDS, Connection
from replay.live.kafka.errors import TopicError, validate_message_size
from replay.live.kafka.messages import Message, Seal, StreamDescriptor, encode_events, encode_seal

HEARTBEAT_SECONDS = 0.5
BATCH_BYTES = 1_000_000
_DEFAULT_MAX_MESSAGE_BYTES = 1_048_588
_FRAMING_BYTES = 200
"""An upper bound on the headers and Kafka's framing."""
_DESCRIBE_EVERY_MESSAGES = 500
"""A descriptor can be large, so not every seal has one. A reader scans back this far for it."""


def prepare_topic(connection: Connection) -> int:
    """Create the topic, or validate that it is not compacted. Return the size limit of key plus value."""
    address = connection.address

    async def configure_topic(exists: bool) -> int:
        admin = await connection.start_client(AIOKafkaAdminClient)
        if not exists:
            # -1 is the cluster's own replication factor.
            topic = NewTopic(address.topic, 1, -1, {}, {"cleanup.policy": "delete"})
            [(_, code, *reason)] = (await admin.create_topics([topic])).topic_errors
            if code and code != TopicAlreadyExistsError.errno:
                raise for_code(code)(*reason)
        names = dict.fromkeys(["cleanup.policy", "max.message.bytes"])
        resource = ConfigResource(ConfigResourceType.TOPIC, address.topic, names)
        while True:
            [(code, *_, entries)] = (await admin.describe_configs([resource]))[0].resources
            # A new topic's metadata reaches the broker shortly after its creation.
            if code != UnknownTopicOrPartitionError.errno:
                break
            await asyncio.sleep(0.02)
        settings = {name: value for name, value, *_ in entries}
        if "compact" in settings.get("cleanup.policy", ""):
            raise TopicError(f"{address} is compacted, which would keep one event for each instrument")
        # An account may have permission to write a topic but not to read its configuration.
        return int(settings.get("max.message.bytes", _DEFAULT_MAX_MESSAGE_BYTES)) - _FRAMING_BYTES

    return connection.run(configure_topic(connection.run(connection.has_topic())), CONNECT_TIMEOUT_SECONDS)


class TopicWriter:
    """Creating a writer fences off the topic's earlier writers and aborts their open transactions."""

    def __init__(self, connection: Connection, max_bytes: int) -> None:
        self._connection, self._topic, self._max_bytes = connection, connection.address.topic, max_bytes
        name, size = f"pit-replay-{self._topic}", min(BATCH_BYTES, max_bytes)
        startup = connection.start_client(AIOKafkaProducer, transactional_id=name, max_batch_size=size)
        self._producer = connection.run(startup)
        self._commit_lock = asyncio.Lock()
        self._sending: Future[None] | None = None
        self._failure: KafkaError | None = None

    def start_epoch(self, stream: StreamDescriptor, seal: Seal, epoch: int, sequence: int) -> None:
        size = len(encode_seal(replace(seal, stream=stream), epoch, sequence)[1])
        validate_message_size("the list of the stream's filters", size, self._max_bytes)
        self._descriptor, self._epoch, self.sequence = stream, epoch, sequence
        self._messages_since_descriptor = _DESCRIBE_EVERY_MESSAGES
        self.send(Batch({}, seal.available_at), seal)
        self.flush()
        self._heartbeat = self._connection.submit_coroutine(self._send_heartbeats(), None)

    def send(self, batch: Batch, seal: Seal) -> None:
        """Wait only for the previous batch, so that encoding overlaps with sending."""
        messages = encode_events(batch, self._epoch, self.sequence, self._max_bytes) if len(batch) else ()
        self.flush()
        if kinds := [partition.kind for partition in batch.partitions if partition.kind.is_custom]:
            described = self._descriptor.kind_definitions
            if (definitions := list_definitions([*map(build_custom_kind, described), *kinds])) != described:
                self._descriptor = replace(self._descriptor, kind_definitions=definitions)
                self._messages_since_descriptor = _DESCRIBE_EVERY_MESSAGES
        self.sequence += len(batch)
        self._messages_since_descriptor += len(batch)
        commit = self._commit_messages(messages, seal, self.sequence)
        self._sending = self._connection.submit_coroutine(commit)

    def flush(self) -> None:
        if self._sending:
            self._sending.result()

    def raise_if_failed(self) -> None:
        """Raise the error of a background task, if one has failed."""
        for future in (self._sending, self._heartbeat):
            if future and future.done():
                future.result()

    async def _send_heartbeats(self) -> None:
        """Repeat the last seal while idle, to show readers that the publisher is alive."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS / 5)
            seal, sequence, committed_at = self._last_commit
            is_due = time.monotonic() - committed_at > HEARTBEAT_SECONDS and seal.state != "ended"
            if is_due and not self._commit_lock.locked() and sequence == self.sequence:
                await self._commit_messages((), seal, sequence)

    async def _commit_messages(self, messages: Iterable[Message], seal: Seal, sequence: int) -> None:
        async with self._commit_lock:
            # aiokafka fails an assertion if it is used after an error such as fencing.
            if self._failure:
                raise self._failure
            try:
                await self._run_transaction(messages, seal, sequence)
            except KafkaError as error:
                self._failure = error
                raise

    async def _run_transaction(self, messages: Iterable[Message], seal: Seal, sequence: int) -> None:
        self._messages_since_descriptor += 1
        described = seal
        if self._messages_since_descriptor > _DESCRIBE_EVERY_MESSAGES or seal.state == "ended":
            described, self._messages_since_descriptor = replace(seal, stream=self._descriptor), 0
        await self._producer.begin_transaction()
        messages = chain(messages, [encode_seal(described, self._epoch, sequence)])
        deliveries = await self._produce_messages(messages)
        # aiokafka would commit the transaction even if a batch had failed.
        await asyncio.gather(*deliveries)
        await self._producer.commit_transaction()
        self._last_commit = seal, sequence, time.monotonic()

    async def _produce_messages(self, messages: Iterable[Message]) -> list[asyncio.Future[object]]:
        # Retention uses this timestamp, so it is not the event's time.
        now_ms = time.time_ns() // 10**6
        producer, deliveries = self._producer, []
        batch = producer.create_batch()
        for key, value, headers in messages:
            if batch.append(timestamp=now_ms, key=key, value=value, headers=headers) is None:
                deliveries.append(await producer.send_batch(batch, self._topic, partition=0))
                batch = producer.create_batch()
                batch.append(timestamp=now_ms, key=key, value=value, headers=headers)
        return [*deliveries, await producer.send_batch(batch, self._topic, partition=0)]
