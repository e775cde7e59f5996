"""As-of reads: the latest revision of each fact, unless it is a retraction."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter, itemgetter

import numpy as np
import polars as pl

from replay.arrays import Mask
from replay.columnar.order import merge_sorted, sort_rows
from replay.columnar.rows import Rows, to_arrow_strings
from replay.kinds import Kind, PartitionKey
from replay.lake.files import DataFile, RowGroup
from replay.scan.merge import prefetch_runs
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import ColumnNames, Condition, Selection
from replay.times import EARLIEST, LATEST

_MIN_CHUNK_ROWS = 20_000


def _scan_revisions(
    snapshot: ReadSnapshot,
    kind: Kind,
    selection: Selection,
    as_of: int,
    columns: ColumnNames,
    use_cache: bool = True,
) -> Iterator[tuple[PartitionKey, Rows]]:
    if columns is not None:
        columns = {*columns, *kind.primary_key, "available_at", "ts", "source", "revision", "retracted"}
    selection = selection.replace(kinds=frozenset([kind.name]))
    runs = snapshot.iter_runs(selection, EARLIEST - 1, as_of, columns, use_cache)
    return ((partition, rows) for partition, rows, _ in prefetch_runs(runs) if len(rows))


def read_revisions(
    snapshot: ReadSnapshot,
    kind: Kind,
    selection: Selection,
    as_of: int,
    columns: ColumnNames = None,
    *,
    use_cache: bool = True,
) -> dict[PartitionKey, Rows]:
    """Return every revision available by `as_of`, by partition, in no defined order."""
    runs = _group_by_partition(_scan_revisions(snapshot, kind, selection, as_of, columns, use_cache))
    return {key: Rows.concat(runs.pop(key)) for key in list(runs)}


def _group_by_partition(scanned: Iterable[tuple[PartitionKey, Rows]]) -> dict[PartitionKey, list[Rows]]:
    parts: dict[PartitionKey, list[Rows]] = {}
    for partition, rows in scanned:
        parts.setdefault(partition, []).append(rows)
    return {key: parts[key] for key in sorted(parts, key=attrgetter("sort_key"))} if len(parts) > 1 else parts


def read_as_of(
    snapshot: ReadSnapshot, kind: Kind, selection: Selection, as_of: int, columns: ColumnNames = None
) -> Rows:
    """Return the rows current at `as_of`, ordered by `ts`, timeframe, instrument and primary key."""
    before, after = _split_selection(kind, selection)
    return _fold_revisions(kind, _scan_revisions(snapshot, kind, before, as_of, columns), after)


def read_as_of_chunks(
    snapshot: ReadSnapshot, kind: Kind, selection: Selection, as_of: int, columns: ColumnNames = None
) -> list[Rows]:
    """Return the rows of `read_as_of` in consecutive chunks that share no `ts`, which avoids a copy."""
    before, after = _split_selection(kind, selection)
    scanned = _scan_revisions(snapshot, kind, before, as_of, columns)
    spans = [((ts := rows.get_numpy("ts")).min(), ts.max(), partition, rows) for partition, rows in scanned]
    groups: list[list[tuple[PartitionKey, Rows]]] = [[]]
    max_ts, row_count = EARLIEST, 0
    for first, last, partition, rows in sorted(spans, key=itemgetter(0)):
        if first > max_ts and row_count >= _MIN_CHUNK_ROWS and kind.is_ts_fixed:
            groups.append([])
            row_count = 0
        groups[-1].append((partition, rows))
        max_ts, row_count = max(max_ts, last), row_count + len(rows)
    return [_fold_revisions(kind, group, after) for group in groups]


def _fold_revisions(kind: Kind, scanned: Iterable[tuple[PartitionKey, Rows]], after: Selection) -> Rows:
    current = []
    for partition, runs in _group_by_partition(scanned).items():
        runs.sort(key=_has_only_revisions)
        rows, is_one_run = Rows.concat(runs), len(runs) == 1
        runs.clear()
        newest = _find_latest_revisions(kind, rows)
        if len(rows := after.filter_rows(partition, _select_current_revisions(kind, rows, newest))):
            is_ordered = is_one_run and newest is None and _follows_ts(rows)
            current.append(rows if is_ordered else sort_rows(kind, rows, by="ts"))
    return merge_sorted(current, by="ts")


def _has_only_revisions(rows: Rows) -> bool:
    return rows.constants.get("revision") != 0 and bool(rows.get_numpy("revision").all())


def _follows_ts(rows: Rows) -> bool:
    """Return whether the stream order of `rows` is their order by `ts`: equal `ts` arrive together."""
    ts = rows.get_numpy("ts")
    if (is_later := ts[1:] > ts[:-1]).all():
        return True
    times = rows.get_numpy("available_at")
    return bool((is_later | ((ts[1:] == ts[:-1]) & (times[1:] == times[:-1]))).all())


def iter_as_of(
    snapshot: ReadSnapshot, kind: Kind, selection: Selection, as_of: int, columns: ColumnNames = None
) -> Iterator[tuple[PartitionKey, Rows]]:
    """Yield the rows of `read_as_of` by time slice, in no defined order. Only revised keys are buffered."""
    before, after = _split_selection(kind, selection)
    revised = read_revised_rows(snapshot, kind, before, as_of, ())
    newest = {partition: _find_latest_revisions(kind, rows) for partition, rows in revised.items()}
    for partition, rows in _scan_revisions(snapshot, kind, before, as_of, columns):
        current = after.filter_rows(partition, _select_current_revisions(kind, rows, newest.get(partition)))
        if len(current):
            yield partition, current


def read_revised_rows(
    snapshot: ReadSnapshot, kind: Kind, selection: Selection, as_of: int, columns: ColumnNames
) -> dict[PartitionKey, Rows]:
    """Return the rows of `read_revisions` whose `revision` is above 0. Files without any are not read."""
    revised_only = selection.replace(condition=_RevisedCondition(selection.condition))
    return read_revisions(snapshot, kind, revised_only, as_of, columns)


@dataclass(frozen=True)
class _RevisedCondition:
    inner: Condition | None

    def can_match(self, partition: PartitionKey, part: DataFile | RowGroup) -> bool:
        if isinstance(part, DataFile) and not part.max_revision:
            return False
        return self.inner is None or self.inner.can_match(partition, part)

    def compute_mask(self, partition: PartitionKey, rows: Rows) -> Mask:
        revised: Mask = rows.get_numpy("revision") > 0
        return revised if self.inner is None else revised & self.inner.compute_mask(partition, rows)


def _split_selection(kind: Kind, selection: Selection) -> tuple[Selection, Selection]:
    """Return the filters for before and after the fold.

    A filter on a field that a revision can change comes after, or it would expose an older revision.
    """
    before = selection.replace(sources=None)
    after = Selection(sources=selection.sources)
    if not kind.is_ts_fixed:
        before = before.replace(first_ts=EARLIEST, last_ts=LATEST)
        after = after.replace(first_ts=selection.first_ts, last_ts=selection.last_ts)
    return before, after


def _get_key_columns(kind: Kind) -> list[str]:
    return [name for name in kind.primary_key if name != "timeframe"]


def _find_latest_revisions(kind: Kind, rows: Rows) -> pl.DataFrame | None:
    """Return the latest revision of each revised fact in one partition's `rows`, or None if none is."""
    if rows.constants.get("revision") == 0 or not (revised := rows.get_numpy("revision") > 0).any():
        return None
    frame = rows.filter(revised).to_frame([*_get_key_columns(kind), "revision"])
    return frame.group_by(_get_key_columns(kind)).agg(newest=pl.col("revision").max())


def _select_current_revisions(kind: Kind, rows: Rows, newest: pl.DataFrame | None) -> Rows:
    """Return the rows that are neither retractions nor superseded.

    A revision takes the position of its fact's first row. So rows that were sorted by `ts` before their
    corrections were appended need no second sort.
    """
    if newest is None:
        return rows if rows.constants.get("retracted") is False else rows.filter(~rows.get_numpy("retracted"))
    mask, order = ~rows.get_numpy("retracted"), np.arange(len(rows))
    indices = order
    if kind.is_ts_fixed:
        # A join on strings is expensive, so only rows with a revised instrument and `ts` are joined.
        names = to_arrow_strings(newest["instrument"].unique())
        revised, row_hashes = (
            pl.Series(part.get_numpy("ts") ^ part.find_indices("instrument", names))
            for part in (Rows.from_frame(newest), rows)
        )
        indices = np.flatnonzero(row_hashes.is_in(revised.implode()).to_numpy())
    keys = _get_key_columns(kind)
    frame = (
        rows.select([*keys, "revision"]).take(indices).to_frame([*keys, "revision"]).with_columns(row=indices)
    )
    frame = frame.join(newest.with_row_index("fact"), keys, nulls_equal=True)
    row, fact = frame["row"].to_numpy(), frame["fact"].to_numpy()
    is_outdated = (frame["revision"] < frame["newest"]).to_numpy()
    mask[row[is_outdated]] = False
    first, latest = np.full((2, len(newest)), len(rows))
    np.minimum.at(first, fact, row)
    np.minimum.at(latest, fact[~is_outdated], row[~is_outdated])
    first, latest = first[latest < len(rows)], latest[latest < len(rows)]
    order[first], order[latest] = latest, first
    mask[first], mask[latest] = mask[latest], mask[first]
    return rows if mask.all() else rows.take(order[mask])
