"""Publishes a lake's stream to a topic, resuming after the topic's last seal."""

import time
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from replay.columnar.batch import Batch
from replay.custom_kinds import list_definitions
from replay.errors import InputError
from replay.live.kafka import coverage
from replay.live.kafka.connection import Connection
from replay.live.kafka.errors import TopicError, UnreachableError, log
from replay.live.kafka.messages import FORMAT_VERSION, PublisherState, Seal, StreamDescriptor
from replay.live.kafka.reader import TopicHead, TopicReader
from replay.live.kafka.settings import TopicAddress
from replay.live.kafka.writer import HEARTBEAT_SECONDS, TopicWriter, prepare_topic
from replay.stream.markers import CaughtUp
from replay.stream.source import HEARTBEAT_INTERVAL_SECONDS, LakeSource
from replay.stream.stream import Stream
from replay.times import EARLIEST, LATEST, SECOND, to_text

PUBLISHER_TIMEOUT_SECONDS = 4 * HEARTBEAT_SECONDS
"""A publisher that has written nothing for this long is considered dead."""
RECORDER_IDLE_SECONDS = 2
"""A recorder whose watermark has not advanced for this long is reported as stopped."""
_TRANSACTION_EVENTS = 50_000
_MAX_FAILED_ATTEMPTS = 3


class FatalTopicError(TopicError):
    """An error that a retry cannot resolve."""


def publish(stream: Stream, url: str) -> int:
    """Publish `stream`, from `Lake.stream`, until it ends. Return the number of events on the topic.

    A topic that holds the same stream is continued, on the lake version with which it began. A broker outage
    raises `TopicError` at the start, and is retried later.
    """
    if not isinstance(stream.source, LakeSource) or stream.selection.condition or stream.resume_cursor:
        raise InputError("only a stream as `Lake.stream` gives it can be published")
    publisher = _Publisher(stream, stream.source, TopicAddress.from_url(url))
    while True:
        try:
            with Connection(publisher.address) as connection:
                return publisher.run(connection)
        except TopicError as error:
            if not publisher.should_retry(error):
                raise
        time.sleep(1)


class _Publisher:
    def __init__(self, stream: Stream, source: LakeSource, address: TopicAddress) -> None:
        self._stream, self._source, self.address = stream, source, address
        self._epoch: int | None = None
        self._resumed_at, self._failures = EARLIEST, 0
        self._last_failure = ""

    def should_retry(self, error: TopicError) -> bool:
        """Also retry a fencing error: Kafka reports an expired transaction and a takeover identically."""
        self._failures += not isinstance(error, UnreachableError)
        if self._epoch is None or isinstance(error, FatalTopicError) or self._failures > _MAX_FAILED_ATTEMPTS:
            return False
        if isinstance(error, UnreachableError) and str(error) != self._last_failure:
            log.warning("%s; trying again", error)
        self._last_failure = str(error)
        return True

    def run(self, connection: Connection) -> int:
        max_bytes = prepare_topic(connection)
        reader = TopicReader(connection)
        # Validate before fencing, so that a mistaken command cannot stop the active publisher.
        if head := self._validate_head(reader.read_head()):
            self._require_sole_publisher(reader, head)
        writer = TopicWriter(connection, max_bytes)
        if head := self._validate_head(reader.read_head()):
            descriptor, seal, sequence = head.descriptor, head.seal, head.sequence
            if seal.available_at > self._resumed_at:
                self._resumed_at, self._failures = seal.available_at, 0
            log.warning("continuing %s after %s", self.address, to_text(seal.available_at))
        else:
            (descriptor, seal), sequence = self._build_initial_state(), 0
        source = coverage.open_published_source(self._source.lake, descriptor)
        digest = descriptor.prefix_digest
        if not digest and descriptor.start <= _get_watermark(source):
            digest = coverage.compute_prefix_digest(source, descriptor)
        calendars = source.snapshot.calendar_names
        definitions = list_definitions(source.kinds.values())
        kinds = sorted(source.snapshot.catalog["kind"].unique())
        venues = {kind: sorted(source.find_venues([kind], None)) for kind in kinds}
        descriptor = msgspec.structs.replace(
            descriptor, calendars=calendars, prefix_digest=digest, kind_definitions=definitions, venues=venues
        )
        # Offsets only increase, even after retention has emptied the topic.
        self._epoch = reader.get_offset_range().stop
        seal = Seal(seal.available_at, "history", seal.last_event_at)
        writer.start_epoch(descriptor, seal, self._epoch, sequence)
        self._copy_events(source, seal, writer)
        writer.flush()
        return writer.sequence

    def _validate_head(self, head: TopicHead | None) -> TopicHead | None:
        if head is None:
            return None
        if self._epoch is not None and head.epoch > self._epoch:
            raise FatalTopicError(f"fenced off: another publisher has taken over {self.address}")
        stored, (_, version, pinned) = head.descriptor, self._source.origin
        coverage.require_same_lake(self._source.lake, stored, self.address)
        filters = self._stream.selection.filters
        differences = [f"{key}={value}" for key, value in stored.filters.items() if filters.get(key) != value]
        if stored.pinned != pinned or (pinned and stored.version != version):
            differences.append(f"version {stored.version} pinned" if stored.pinned else "no version pinned")
        if self._stream.start < stored.start:
            differences.append(f"its start at {to_text(stored.start)}")
        if details := ", ".join(differences):
            raise InputError(f"{self.address} holds another stream, with {details}; publish to a new topic")
        return head

    def _require_sole_publisher(self, reader: TopicReader, head: TopicHead) -> None:
        deadline = time.monotonic() + PUBLISHER_TIMEOUT_SECONDS * (head.seal.state != "ended")
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 2)
            newer = reader.read_head()
            if newer and newer.offset > head.offset and newer.epoch != self._epoch:
                raise FatalTopicError(f"fenced off: another publisher is writing {self.address}")

    def _build_initial_state(self) -> tuple[StreamDescriptor, Seal]:
        source, selection, start = self._source, self._stream.selection, self._stream.start
        watermark = source.snapshot.base.state.commit_watermark_ns
        descriptor = StreamDescriptor(FORMAT_VERSION, *source.origin, selection.filters, start, {}, watermark)
        # Events may still be recorded between the watermark and `start`.
        is_final = start <= _get_watermark(source)
        last_event_at = coverage.find_last_event_time(source, selection, start) if is_final else start
        return descriptor, Seal(start, "history", last_event_at)

    def _copy_events(self, source: LakeSource, seal: Seal, writer: TopicWriter) -> None:
        # Only a follower can guarantee completeness beyond the lake's watermark.
        horizon = LATEST if self._stream.follow else _get_watermark(source)
        start = seal.available_at
        end = max(min(self._stream.end, max(horizon, time.time_ns())), start)
        remaining = replace(self._stream, source=source, start=start, end=end, timers=(), quiet_after_ns=None)
        sent, sent_at, advanced_at = seal, time.monotonic(), time.monotonic()
        state: PublisherState = "history"
        for item in remaining.iter_items():
            writer.raise_if_failed()
            if isinstance(item, CaughtUp):
                state, advanced_at = "live", time.monotonic()
            for batch in _split_batch(item) if isinstance(item, Batch) else [Batch({}, item.available_at)]:
                now = time.monotonic()
                last_event_at = int(batch.times[-1]) if len(batch) else seal.last_event_at
                until = max(min(batch.until, horizon), seal.available_at, last_event_at or EARLIEST)
                advanced_at = now if until > seal.available_at else advanced_at
                is_idle = state == "live" and now - advanced_at > RECORDER_IDLE_SECONDS
                seal = Seal(until, "idle" if is_idle else state, last_event_at)
                is_due = seal != sent and now - sent_at > HEARTBEAT_INTERVAL_SECONDS
                if len(batch) or seal.state != sent.state or is_due:
                    writer.send(batch, seal)
                    sent, sent_at = seal, now
        ended = Seal(seal.available_at, "ended", seal.last_event_at, self._compute_complete_to(end))
        writer.send(Batch({}, ended.available_at), ended)

    def _compute_complete_to(self, end: int) -> int:
        """Return `LATEST` if no recorder is running and the lake has no event after `end`, else `end`."""
        source = self._source
        if source.lake.get_snapshot().watermark_ns > time.time_ns() - RECORDER_IDLE_SECONDS * SECOND:
            return end
        return end if any(coverage.iter_batches(source, self._stream.selection, end, LATEST)) else LATEST


def _get_watermark(source: LakeSource) -> int:
    """Return the time up to which no further event can be recorded."""
    return max(source.snapshot.watermark_ns, source.snapshot.base.state.commit_watermark_ns)


def _split_batch(batch: Batch) -> Iterator[Batch]:
    """Split `batch` between instants, to bound the memory and latency of a transaction."""
    boundaries = batch.times[_TRANSACTION_EVENTS::_TRANSACTION_EVENTS].tolist() if len(batch) else []
    for boundary in dict.fromkeys(boundaries):
        yield batch.slice_window(EARLIEST, boundary)
        batch = batch.slice_window(boundary, batch.until)
    yield batch
