"""Decides which events, of a stream or of its reads, come from a topic and which from the lake."""

import threading
from collections.abc import Collection, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, reduce
from itertools import chain
from typing import Any

from replay.api import Lake
from replay.calendars import Calendar, resolve_calendar
from replay.columnar.batch import Batch, slice_window
from replay.columnar.digest import Digest
from replay.columnar.rows import Rows
from replay.custom_kinds import build_custom_kind, merge_kinds
from replay.errors import InputError, LakeError
from replay.kinds import KINDS, Kind, PartitionKey
from replay.lake.files import DataFile, StorageClass, get_stored_kind
from replay.lake.log import Snapshot
from replay.live.kafka.errors import TopicError, log
from replay.live.kafka.messages import Seal, StreamDescriptor
from replay.live.kafka.reader import OpenTopic
from replay.live.kafka.settings import TopicAddress
from replay.reference.lookback import iter_lookbacks
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.stream.cursor import Cursor
from replay.stream.lake_reader import LakeReader
from replay.stream.source import LakeSource
from replay.times import EARLIEST, LATEST, SECOND, to_text

_MAX_PENDING_BATCHES = 256


def resolve_selection(requested: Selection, stream: StreamDescriptor, url: str, has_lake: bool) -> Selection:
    """Default `requested` to the topic's filters. Raise `InputError` if it is wider than they are."""
    published, unset = stream.filters, Selection().filters
    filters = published | {name: value for name, value in requested.filters.items() if value != unset[name]}
    kinds = merge_kinds(map(build_custom_kind, stream.kind_definitions))
    for name in published["kinds"] or ():
        get_stored_kind(name, kinds)
    has_timeframes = _has_timeframes(filters["kinds"])
    if requested.universe and published == unset:
        if not has_lake:
            raise InputError(f"{url} cannot give universe={requested.universe} without a lake to resolve it")
        published = published | {"universe": requested.universe}
    for name, value in filters.items():
        if not is_filter_covered(name, published[name], value) and (name != "timeframes" or has_timeframes):
            setting = f"{name}={published[name]}"
            raise InputError(f"{url} was published with {setting}, so it cannot give {name}={value}")
    return Selection.from_filters(**filters)


def _has_timeframes(kinds: Collection[str] | None) -> bool:
    return any(kind.has_timeframe for name, kind in KINDS.items() if not kinds or name in kinds)


def is_filter_covered(name: str, published: Any, requested: Any) -> bool:
    """Whether the `requested` value of the filter `name` can be applied to the `published` one's events."""
    if name in ("as_recorded", "universe"):
        # A message does not record whether its event passes these filters.
        return bool(published == requested)
    if published is None or name == "revisions":
        return True
    if name != "instruments":
        return set(requested) <= set(published)
    instruments, subset = InstrumentFilter(published), InstrumentFilter(requested)
    prefixes = tuple(
        glob[:-1] for glob in published if glob.endswith("*") and not InstrumentFilter([glob[:-1]]).globs
    )
    return all(
        (item in published or item.startswith(prefixes)) if item in subset.globs else item in instruments
        for item in subset.patterns
    )


def require_same_lake(lake: LakeReader, stream: StreamDescriptor, address: TopicAddress) -> None:
    if (lake_id := lake.log.load_latest().state.lake_id) != stream.lake_id:
        actual = f"{lake.log.storage.name} ({lake_id})"
        raise InputError(f"{address} holds the stream of another lake ({stream.lake_id}) than {actual}")


def get_lake_source(lake: Lake) -> LakeSource:
    source = lake.stream(EARLIEST, EARLIEST).source
    assert isinstance(source, LakeSource)
    return source


def open_published_source(lake: LakeReader, stream: StreamDescriptor) -> LakeSource:
    """Return `lake` at the topic's version, plus its recorded events."""
    start = Cursor(*stream.origin, {}, EARLIEST, EARLIEST, 0, 0, 0, "0")
    source = Lake.from_reader(lake).reproduce(start).source
    assert isinstance(source, LakeSource)
    if _count_backfilled(source.snapshot.base) != _count_backfilled(source.snapshot.latest):
        log.warning("the topic keeps to version %d of the lake, without later backfills", stream.version)
    return source


def has_version(lake: Lake, stream: StreamDescriptor) -> bool:
    """Whether `lake` has the topic's version. A commit to an older copy may reuse that number."""
    if lake.version < stream.version or (lake.is_pinned and lake.version != stream.version):
        return False
    try:
        state = lake.log.load_version(stream.version).state
        return stream.commit_watermark_ns in (None, state.commit_watermark_ns)
    except LakeError:
        return True  # After a vacuum, the backfilled files of that version may still be readable.


def get_coverage(source: LakeSource, stream: StreamDescriptor) -> int:
    """Return the time up to which `source`, at the topic's version, has all the publisher's events."""
    snapshot = source.snapshot
    # A commit to a copy also advances its watermark, without the events that the original has recorded.
    recorded = min(snapshot.watermark_ns, source.lake.journal_cache.journal.read_watermarks().recorder_ns)
    committed = stream.commit_watermark_ns or snapshot.base.state.commit_watermark_ns
    return max(recorded, snapshot.latest.state.flush_watermark_ns, committed)


def _count_backfilled(snapshot: Snapshot) -> int:
    files = chain.from_iterable(snapshot.files.values())
    return sum(file.row_count for file in files if file.storage_class is StorageClass.BACKFILLED)


def iter_batches(source: LakeSource, selection: Selection, start: int, end: int) -> Iterator[Batch]:
    items = source.iter_items(selection, start, end, False)
    return (item for item in items if isinstance(item, Batch) and len(item))


def find_last_event_time(source: LakeSource, selection: Selection, end: int) -> int | None:
    """Return the time of the last event up to `end`, searching exponentially growing windows."""
    for lookback_ns in iter_lookbacks(SECOND, 4):
        start = max(end - lookback_ns, EARLIEST)
        if times := [int(batch.times[-1]) for batch in iter_batches(source, selection, start, end)]:
            return times[-1]
        end = start
    return None


def compute_prefix_digest(source: LakeSource, descriptor: StreamDescriptor) -> str:
    """Return the digest of the events in `source` that pass the topic's filters and precede its start."""
    batches = iter_batches(source, Selection.from_filters(**descriptor.filters), EARLIEST, descriptor.start)
    return str(reduce(Digest.with_batch, batches, Digest()))


@dataclass(frozen=True)
class OtherVersion:
    """A subscriber's lake that lacks the topic's version, so that any of its backfilled events may differ."""

    source: LakeSource
    descriptor: StreamDescriptor

    @cached_property
    def has_same_prefix(self) -> bool:
        """Whether the lake's events up to the topic's start equal the publisher's."""
        if self.descriptor.prefix_digest or self.descriptor.commit_watermark_ns is not None:
            return self.descriptor.prefix_digest == compute_prefix_digest(self.source, self.descriptor)
        log.warning("the topic has no digest to verify the lake's history; restart its publisher to add one")
        return True


def find_switch_time(
    history: LakeSource | None, other_version: OtherVersion | None, topic: OpenTopic, start: int
) -> int:
    """Return the time up to which `history` supplies events. Raise `TopicError` if a gap follows `start`."""
    head, oldest, first = topic.head, topic.oldest, topic.oldest.content
    # The last time for which the topic lacks events. Retention may have split its first instant.
    missing_until = first.last_event_at if isinstance(first, Seal) else first.available_at
    published = Selection.from_filters(**head.descriptor.filters)

    def count_events(after: int, end: int) -> int:
        return sum(map(len, iter_batches(history, published, after, end))) if history else 0

    def has_event_at(instant: int | None) -> bool:
        return instant is None or count_events(instant - 1, instant) > 0

    if history and not other_version:
        # Recorded events are append-only, so a lake that has one has all earlier ones.
        coverage = get_coverage(history, head.descriptor)
        if coverage < head.seal.available_at and has_event_at(head.seal.last_event_at):
            coverage = head.seal.available_at
        if coverage >= first.available_at:
            return max(coverage, start)
    if missing_until is None or missing_until <= start:
        return start
    switch_time = None
    if history and not oldest.sequence and isinstance(first, Seal):
        switch_time = first.available_at if has_event_at(missing_until) else None
    elif history:
        # The number of events that retention has removed from the instant `missing_until`.
        expired_count = oldest.sequence - count_events(head.descriptor.start, missing_until - 1)
        if oldest.sequence and not expired_count:
            switch_time = max(missing_until - 1, start)
        elif 0 <= expired_count < count_events(missing_until - 1, missing_until) + isinstance(first, Seal):
            switch_time = missing_until
    needs_prefix = start < head.descriptor.start
    if switch_time is not None and not (needs_prefix and other_version and not other_version.has_same_prefix):
        return switch_time

    cause = "retention has removed" if oldest.sequence else "the publisher began after"
    remedy = "so start there, or give a lake that holds them"
    if history:
        remedy = f"and {history.lake.log.storage.name} does not hold them all"
    gap = f"{cause} events up to {to_text(missing_until)}"
    raise TopicError(f"{topic.reader.address} cannot give the whole window: {gap}, {remedy}")


class EventBuffer:
    """The topic's events that one iteration's lake lacks. It stores nothing until a read needs them."""

    def __init__(self, end: int = LATEST) -> None:
        self.end = end
        """The iteration receives no event after this time."""
        self.received_until = EARLIEST
        self.kinds: frozenset[str] = frozenset()
        self.base: ReadSnapshot | None = None
        """The lake's snapshot, which supplies the events up to `start`."""
        self.start = self.until = EARLIEST
        """The buffer holds every event of `kinds`, and every user-defined one, in (start, until]."""
        self._parts: dict[PartitionKey, list[Rows]] = {}
        self._lock = threading.Lock()

    def reset(self, base: ReadSnapshot, start: int, kinds: frozenset[str]) -> None:
        with self._lock:
            self.base, self.start, self.until, self.kinds, self._parts = base, start, start, kinds, {}

    def drop_covered(self, base: ReadSnapshot, covered_until: int) -> None:
        """Free the events up to `covered_until`, which the lake has gained and `base` now supplies."""
        with self._lock:
            if not self.kinds or covered_until <= self.start:
                return
            self.base, self.start, self.until = base, covered_until, max(self.until, covered_until)
            self._parts = {
                partition: [rows]
                for partition, parts in self._parts.items()
                if len(rows := slice_window(Rows.concat(parts), covered_until, LATEST))
            }

    def add_batch(self, after: int, batch: Batch) -> None:
        """Buffer `batch`, which must hold all the topic's events in (after, batch.until]."""
        with self._lock:
            self.received_until = max(self.received_until, batch.until)
            if not (self.kinds and after <= self.until < batch.until):
                return
            for partition, rows in batch.slice_window(self.until, batch.until).partitions.items():
                if partition.kind.name in self.kinds or partition.kind.is_custom:
                    # Replace the key too: it may have a later definition of a user-defined kind.
                    parts = self._parts[partition] = self._parts.pop(partition, [])
                    parts.append(rows)
                    if len(parts) > _MAX_PENDING_BATCHES:
                        parts[:] = [Rows.concat(parts)]
            self.until = batch.until

    def get_partitions(self) -> dict[PartitionKey, Rows]:
        with self._lock:
            for parts in self._parts.values():
                parts[:] = [Rows.concat(parts)]
            return {partition: parts[0] for partition, parts in self._parts.items()}


@dataclass(frozen=True)
class TopicSnapshot(ReadSnapshot):
    """A snapshot whose `unflushed` rows come from a topic. It rejects reads outside the topic's filters."""

    _: KW_ONLY
    address: TopicAddress
    descriptor: StreamDescriptor

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return merge_kinds(
            [*super().kinds.values(), *map(build_custom_kind, self.descriptor.kind_definitions)]
        )

    @cached_property
    def can_have_flags(self) -> bool:
        """The topic's filters may have left them out, which a scan for them reports."""
        return True

    def get_calendar(self, instrument: str) -> Calendar:
        return resolve_calendar(instrument, self.calendar_names | self.descriptor.calendars)

    def validate_selection(self, selection: Selection) -> None:
        self._require_filter("instruments", selection.filters["instruments"])
        # Any event of a series may be the latest revision of a record.
        for name in ("sources", "revisions", "as_recorded", "universe"):
            if self.descriptor.filters[name] != Selection().filters[name]:
                raise self._create_error(name, "every revision of a fact")
        if selection.kinds is not None:
            self._require_partitions(selection)
        super().validate_selection(selection)

    def find_segments(self, selection: Selection) -> list[tuple[int, int, list[DataFile]]]:
        """Every scan calls this, including those for a read's flags, renames and corporate actions."""
        self._require_partitions(selection)
        return super().find_segments(selection)

    def _require_partitions(self, selection: Selection) -> None:
        self._require_filter("kinds", selection.kinds and sorted(selection.kinds))
        if _has_timeframes(selection.kinds):
            self._require_filter("timeframes", selection.timeframes and sorted(selection.timeframes))

    def _require_filter(self, name: str, requested: Any) -> None:
        published = self.descriptor.filters[name]
        if published is not None and (requested is None or not is_filter_covered(name, published, requested)):
            raise self._create_error(name, f"all {name}" if requested is None else f"{name}={requested}")

    def _create_error(self, name: str, requirement: str) -> InputError:
        return InputError(
            f"this read needs {requirement}, but {self.address} was published with "
            f"{name}={self.descriptor.filters[name]} and {self.base.storage.name} is behind it; "
            "narrow the read, widen the publisher's filter or update the lake"
        )
