"""An uncommitted lake version: the stored events, plus and minus the changes so far."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa

from ingest.delivery import Report
from ingest.transaction.matching import compute_semi_join_mask, concat_rows
from ingest.transaction.row_group_cache import SMALL_ROWS, RowGroupCache, get_time_slices
from ingest.transaction.spans import BufferedRows, Spans
from replay.arrays import Ints, Mask
from replay.columnar.order import sort_rows
from replay.columnar.rows import Rows
from replay.events import CONSTRUCTED
from replay.kinds import BAR, PartitionKey
from replay.lake.files import DataFile, RowGroup, StorageClass, read_file
from replay.lake.log import Snapshot
from replay.lake.state import CATALOG_SCHEMA, ScheduledRecompute, get_required_format
from replay.lake.writer import write_rows
from replay.scan.merge import SortedRun, prefetch_runs
from replay.times import DAY, LATEST

EVENT_CLASSES = (StorageClass.BACKFILLED, StorageClass.RECORDED)
ROW_CLASSES = (*EVENT_CLASSES, StorageClass.REPEATED)
CHUNK_ROWS = 500_000
"""The approximate number of rows that are compared at a time, since a comparison makes several copies."""
MAX_ANNOUNCEMENT_AGE_NS = 4 * DAY
"""Announcements up to this age go to the journal, so that an import on Monday delivers Friday's."""

_BUFFER_ROWS = 1_200_000
_SAMPLES_PER_CHUNK = 500
_UNION_THRESHOLD = 5_000


@dataclass(frozen=True)
class RecordedRange:
    """The range of `available_at` that the recorder has delivered to followers, which cannot change."""

    until: int
    series_starts: dict[PartitionKey, dict[str, int]]
    """The time of the first recorded event of each series."""

    def contains_rows(self, rows: Rows, partition: PartitionKey | None = None) -> Mask:
        """Return a mask: true within the instrument's range. With `partition`, only for series in it."""

        def get_start(instrument: str) -> int:
            if partition is not None and instrument not in self.series_starts.get(partition, ()):
                return LATEST
            return min((one.get(instrument, LATEST) for one in self.series_starts.values()), default=LATEST)

        return self._is_available_from(rows, rows.map_strings("instrument", get_start, np.int64))

    def find_late_announcements(self, partition: PartitionKey, rows: Rows, now: int) -> Mask:
        """Return a mask: true for recent announcements, of any instrument, that followers have missed.

        Corporate actions are excluded: if an instrument's prices are stamped by rule, its splits must be too.
        """
        if partition.kind.spec.is_market_data or partition.kind.spec.ts_type == "session_date":
            return np.zeros(len(rows), np.bool_)
        first_start = min((min(starts.values()) for starts in self.series_starts.values()), default=LATEST)
        return self._is_available_from(rows, max(first_start, now - MAX_ANNOUNCEMENT_AGE_NS))

    def _is_available_from(self, rows: Rows, start: Ints | int) -> Mask:
        available_at: Ints = rows.get_numpy("available_at")
        return (available_at >= start) & (available_at <= self.until)


class Transaction:
    is_append_only = False
    """Whether this is the recorder's transaction, which stamps every event with `now`."""
    immutable_classes: tuple[StorageClass, ...] = (StorageClass.RECORDED,)
    """The storage classes whose events this transaction cannot change or renumber."""
    can_input_repeat = True
    """Whether an input row may be a copy of any earlier one, as in a file that is imported again."""
    origins: Sequence[str] = ()
    """For errors: the names that the `file` column of the incoming rows indexes."""

    def __init__(
        self, base: Snapshot, now: int, recorded_range: RecordedRange | None = None, backdate: bool = False
    ) -> None:
        self.storage, self.now = base.storage, now
        self.recorded_range, self.backdate = recorded_range, backdate
        self.started_at = now
        """The `available_at` of the rows that were stamped "now" before this transaction began."""
        self.is_fresh_fetch = False
        """Whether the incoming rows were just fetched, and so are their source's current values."""
        self.report = Report()
        self.changes: dict[PartitionKey, list[Spans]] = {}
        """The spans of changed source events, whose derived events must be rebuilt."""
        self.journal_rows: list[tuple[PartitionKey, pl.DataFrame]] = []
        """Rows to record in the journal, stamped on arrival, after the commit."""
        self.recomputes: dict[tuple[int, str, str, int], set[str]] = {}
        self.backfilled: dict[PartitionKey, list[Spans]] = {}
        """The spans of the rows added as `StorageClass.BACKFILLED`."""
        self.written_paths: list[str] = []
        self._buffers: dict[tuple[PartitionKey, StorageClass], list[BufferedRows]] = {}
        self._keep_masks: dict[str, list[Mask]] = {}
        """For each file with removed rows, a mask of the remaining rows of each row group."""
        self._row_group_cache = RowGroupCache(self.storage)
        self._reset_base(base)
        self.add_recomputes(base.state.recomputes)

    def _reset_base(self, base: Snapshot) -> None:
        self.base, self.state = base, copy(base.state)
        self.settings = self.state.settings = deepcopy(base.state.settings)
        self.state.feature_metadata = copy(base.state.feature_metadata)
        self.files = {partition: list(files) for partition, files in base.files.items()}
        self.checkpoint_files = list(base.checkpoint_files)
        # Both are keyed by the catalog's kind and timeframe.
        self._added_spans: dict[tuple[str, str], Spans] = {}
        self._series_spans: dict[tuple[str, str], Spans] = {}

    def open_snapshot(self, version: Snapshot) -> Transaction:
        """Return a transaction for reading `version` as committed. It shares the row group cache."""
        other = Transaction(version, self.now)
        other._row_group_cache = self._row_group_cache
        return other

    @property
    def grace_ns(self) -> int:
        """How long a constructed bar waits for its last input."""
        return self.settings.grace_ns if self.is_append_only else 0

    def clamp_since(self, spans: Spans) -> Spans:
        """Return `spans` with `since` set to the earliest `available_at` that can be written for them."""
        return replace(spans, since=np.full(len(spans), self.now)) if self.is_append_only else spans

    def find_live_rows(self, rows: Rows, partition: PartitionKey | None = None) -> Mask:
        """Return a mask: true where `available_at` is in a time that is or was delivered live."""
        if self.recorded_range is None:
            return np.full(len(rows), self.is_append_only)
        return self.recorded_range.contains_rows(rows, partition)

    def find_closed_rows(self, rows: Rows, partition: PartitionKey | None = None) -> Mask:
        """Return a mask: true where a row is in the recorded range, unless `backdate` allows writing it."""
        if self.recorded_range is None or self.backdate:
            return np.zeros(len(rows), np.bool_)
        return self.recorded_range.contains_rows(rows, partition)

    def defer_to_journal(self, partition: PartitionKey, rows: pl.DataFrame) -> None:
        """Queue `rows` to be recorded after the commit."""
        self.journal_rows.append((partition, rows.sort("available_at").select(partition.kind.columns)))

    def get_journal_frames(self, partition: PartitionKey) -> list[pl.DataFrame]:
        return [frame for key, frame in self.journal_rows if key == partition]

    @property
    def partitions(self) -> list[PartitionKey]:
        return sorted({*self.files, *(key for key, _ in self._buffers)}, key=lambda key: key.sort_key)

    def get_series_spans(self, partition: PartitionKey) -> Spans:
        """Return bounds on the `ts` of every series ever stored in `partition`, except constructed bars."""
        key = partition.kind.name, partition.timeframe
        if key not in self._series_spans:
            spans = Spans.from_frame(self.base.catalog.filter(kind=key[0], timeframe=key[1]))
            added = self._added_spans.get(key)
            self._series_spans[key] = Spans.union([spans, added]) if added else spans
        return self._series_spans[key]

    def iter_row_groups(
        self, partition: PartitionKey, spans: Spans, storage_classes: Collection[StorageClass] = EVENT_CLASSES
    ) -> Iterator[tuple[str, tuple[RowGroup, ...]]]:
        """Yield, for each time slice, the path and the row groups that may have rows within `spans`."""
        for file in filter(spans.overlaps_ts, self.files.get(partition, ())):
            if file.storage_class in storage_classes and spans.overlaps_bounds(file):
                masks = self._keep_masks.get(file.path)
                for time_slice in get_time_slices(self.storage, file.path):
                    overlapping = filter(spans.overlaps_bounds, time_slice.row_groups)
                    if groups := tuple(part for part in overlapping if not masks or masks[part.index].any()):
                        yield file.path, groups

    def split_spans(self, partition: PartitionKey, spans: Spans) -> Iterator[Spans]:
        """Split `spans` by `ts` into parts that cover about `CHUNK_ROWS` stored rows each."""
        files = filter(spans.overlaps_ts, self.files.get(partition, ()))
        if not partition.kind.is_ts_fixed or sum(file.weight for file in files) <= CHUNK_ROWS:
            return filter(len, [spans])
        (first_ts, last_ts), step = spans.bounds, max(CHUNK_ROWS // _SAMPLES_PER_CHUNK, 1)
        samples = [
            np.linspace(group.first_ts, group.last_ts, -(-group.weight // step))
            for _, groups in self.iter_row_groups(partition, spans, ROW_CLASSES)
            for group in groups
        ]
        ts = np.sort(np.concatenate([np.zeros(0), *samples])).astype(np.int64)
        cuts = np.unique(ts[(ts > first_ts) & (ts <= last_ts)][_SAMPLES_PER_CHUNK::_SAMPLES_PER_CHUNK])
        ranges = pairwise([first_ts, *cuts.tolist(), last_ts + 1])
        return filter(len, (spans.clip_bounds(start, stop - 1) for start, stop in ranges))

    def load_rows(
        self,
        partition: PartitionKey,
        spans: Spans,
        storage_classes: Collection[StorageClass] = EVENT_CLASSES,
        columns: Collection[str] | None = None,
    ) -> Rows:
        """Return every revision within `spans`, unordered, with `instrument`, `ts` and `columns` or all."""
        names = frozenset((*(partition.kind.fields if columns is None else columns), "instrument", "ts"))

        def filter_if_large(rows: Rows) -> Rows:
            return spans.filter_rows(rows) if rows.weight > SMALL_ROWS else rows

        def read_groups(path: str, groups: tuple[RowGroup, ...]) -> Rows:
            rows = self._row_group_cache.get(path, groups, names)
            if masks := self._keep_masks.get(path):
                rows = rows.filter(np.concatenate([masks[group.index] for group in groups]))
            return filter_if_large(rows)

        stored = list(self.iter_row_groups(partition, spans, storage_classes))
        weight = sum(group.weight for _, groups in stored for group in groups)
        if weight > _BUFFER_ROWS // 4 and not self.is_append_only:
            runs = (SortedRun(0, partition, partial(read_groups, *part)) for part in stored)
            parts = [rows for _, rows, _ in prefetch_runs(runs)]
        else:
            parts = [read_groups(*part) for part in stored]
        for storage_class in storage_classes:
            for rows, _, _ in filter(spans.overlaps_ts, self._buffers.get((partition, storage_class), ())):
                parts.append(filter_if_large(rows if columns is None else rows.select(names)))
        # Small parts are filtered in one call, as their cost is per call. They are usually the newest.
        small = spans.filter_rows(concat_rows(rows for rows in parts if rows.weight <= SMALL_ROWS))
        return concat_rows([*(rows for rows in parts if rows.weight > SMALL_ROWS), small])

    def add_rows(
        self,
        partition: PartitionKey,
        rows: Rows,
        storage_class: StorageClass = StorageClass.BACKFILLED,
        spans: Spans | None = None,
    ) -> None:
        """Buffer `rows`. `spans`, if given, must equal `Spans.from_rows(rows)`."""
        if not len(rows):
            return
        spans = spans or Spans.from_rows(rows)
        self._buffers.setdefault((partition, storage_class), []).append(BufferedRows(rows, *spans.bounds))
        if storage_class is StorageClass.REPEATED:
            return
        if storage_class is StorageClass.BACKFILLED:
            _append_spans(self.backfilled.setdefault(partition, []), spans)
        is_constructed = np.zeros(1, np.bool_)
        if partition.kind is BAR:
            is_constructed = rows.map_strings("source", CONSTRUCTED.__eq__, np.bool_)
        for catalog_kind, mask in ((CONSTRUCTED, is_constructed), (partition.kind.name, ~is_constructed)):
            if mask.any():
                added = spans if mask.all() else Spans.from_rows(rows.filter(mask))
                self.extend_catalog(catalog_kind, partition.timeframe, added)

    def extend_catalog(self, kind: str, timeframe: str, spans: Spans) -> None:
        """Widen the catalog's bounds to include `spans`."""
        key, added = (kind, timeframe), self._added_spans
        added[key] = Spans.union([added[key], spans]) if key in added else spans
        if key in self._series_spans:
            self._series_spans[key] = Spans.union([self._series_spans[key], spans])

    def remove_rows(
        self, partition: PartitionKey, rows: Rows, storage_class: StorageClass = StorageClass.BACKFILLED
    ) -> None:
        """Remove the stored revisions that `rows` identify."""
        key = {*partition.kind.primary_key, "ts", "available_at", "revision"}
        keys = rows.select(key)

        def is_removed(stored: Rows) -> Mask:
            ts, stored_ts = keys.get_numpy("ts"), stored.get_numpy("ts")
            nearby = keys.filter((ts >= stored_ts.min()) & (ts <= stored_ts.max()))
            return compute_semi_join_mask(stored, nearby, key)

        if len(rows):
            self.remove_where(partition, Spans.from_rows(keys), storage_class, is_removed)

    def remove_where(
        self,
        partition: PartitionKey,
        spans: Spans,
        storage_class: StorageClass,
        predicate: Callable[[Rows], Mask],
    ) -> None:
        """Remove the rows within `spans` that match `predicate`. `flush` rewrites each file once."""

        def clear_matches(rows: Rows, keep: Mask) -> Mask:
            contained = spans.find_contained_rows(rows)
            if len(indices := contained[keep[contained]]):
                keep[indices] = ~predicate(rows if len(indices) == len(rows) else rows.take(indices))
            return keep

        buffers = self._buffers.get((partition, storage_class), [])
        for index, part in enumerate(buffers):
            if spans.overlaps_ts(part):
                keep = clear_matches(part.rows, np.ones(len(part.rows), np.bool_))
                buffers[index] = part._replace(rows=part.rows.filter(keep))
        for path, groups in list(self.iter_row_groups(partition, spans, [storage_class])):
            all_groups = (group for part in get_time_slices(self.storage, path) for group in part.row_groups)
            masks = self._keep_masks.get(path) or [np.broadcast_to(True, one.row_count) for one in all_groups]
            rows = self._row_group_cache.get(path, groups, frozenset(partition.kind.fields))
            keep = clear_matches(rows, np.concatenate([masks[group.index] for group in groups]))
            if not keep.all():
                self._keep_masks[path] = masks
                for group in groups:
                    masks[group.index], keep = np.split(keep, [group.row_count])
        for file in list(self.files.get(partition, ())):
            if file.path in self._keep_masks and not any(mask.any() for mask in self._keep_masks[file.path]):
                self.drop_file(file)

    def mark_changed(self, partition: PartitionKey, spans: Spans) -> None:
        if len(spans):
            _append_spans(self.changes.setdefault(partition, []), spans)

    def schedule_recompute(
        self, due_ns: int, partition: PartitionKey, ts: int, instruments: Collection[str]
    ) -> None:
        """Schedule the events that derive from `instruments` at `ts` to be recomputed at `due_ns`."""
        key = due_ns, partition.kind.name, partition.timeframe, ts
        self.recomputes.setdefault(key, set()).update(instruments)

    def add_recomputes(self, recomputes: Iterable[ScheduledRecompute]) -> None:
        for item in recomputes:
            key = item.due_ns, item.kind, item.timeframe, item.ts
            self.recomputes.setdefault(key, set()).update(item.instruments)

    def list_recomputes(self) -> list[ScheduledRecompute]:
        recomputes = sorted(self.recomputes.items())
        return [ScheduledRecompute(*key, tuple(sorted(instruments))) for key, instruments in recomputes]

    def write_files(self, partition: PartitionKey, storage_class: StorageClass, rows: Rows) -> None:
        # Rebinding the name frees the unsorted copy.
        rows = sort_rows(partition.kind, rows)
        files = write_rows(self.storage, partition, storage_class, rows)
        self.state.format = max(self.state.format, get_required_format(partition.kind, rows))
        self.written_paths += [file.path for file in files]
        self.files.setdefault(partition, []).extend(files)

    def drop_file(self, file: DataFile) -> None:
        self.files[file.partition].remove(file)
        self._keep_masks.pop(file.path, None)
        if file.path in self.written_paths:
            self.storage.delete(file.path)

    def flush(self, force: bool = True) -> None:
        """Write every change to files, or without `force` only enough rows to keep memory bounded."""
        if force:
            for file in [file for files in self.files.values() for file in files]:
                if masks := self._keep_masks.get(file.path):
                    remaining = read_file(self.storage, file.path).filter(np.concatenate(masks))
                    self.write_files(file.partition, file.storage_class, remaining)
                    self.drop_file(file)
        weights = {key: sum(part.rows.weight for part in parts) for key, parts in self._buffers.items()}
        while weights and (force or sum(weights.values()) > _BUFFER_ROWS):
            del weights[key := max(weights, key=weights.__getitem__)]
            self.write_files(*key, concat_rows(part.rows for part in self._buffers.pop(key)))
            if not force:
                # Arrow would retain the memory that the writing threads freed.
                pa.default_memory_pool().release_unused()

    def build_catalog_rows(self) -> pl.DataFrame:
        """Return the catalog rows of the series that this transaction added to."""
        frames = [CATALOG_SCHEMA.to_frame()]
        for key, spans in self._added_spans.items():
            constants = (pl.Series([text]).new_from_index(0, len(spans)) for text in key)
            columns = (pl.Series(values) for values in (spans.instruments, spans.first_ts, spans.last_ts))
            frames.append(pl.DataFrame([*constants, *columns], CATALOG_SCHEMA))
        return pl.concat(frames[1:] or frames)


def _append_spans(parts: list[Spans], spans: Spans) -> None:
    """Append `spans`, and merge wide ones: every chunk of a large import may name the same instruments."""
    parts.append(spans)
    if len(spans) > _UNION_THRESHOLD:
        parts[:] = [Spans.union(parts)]
