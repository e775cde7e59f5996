"""A range of `ts` for each of a set of instruments, and the order of rows by series."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from replay.arrays import Ints, Mask, get_codes, mark_run_starts, to_numpy
from replay.calendars import get_venue
from replay.columnar.rows import Rows
from replay.kinds import Kind
from replay.lake.files import DataFile, RowGroup
from replay.times import EARLIEST, LATEST

_EMPTY_SPAN = (2**63 - 1, -(2**63), 2**63 - 1)
"""The `first_ts`, `last_ts` and `since` of a span with no row."""
_SMALL_NAME_COUNT = 128
_SEARCH_COST = 8
"""A binary search for one name takes as long as hashing this many."""


class BufferedRows(NamedTuple):
    """Rows that are in no file yet, with bounds on their `ts`."""

    rows: Rows
    first_ts: int
    last_ts: int


@dataclass(frozen=True)
class Spans:
    """`instruments` is sorted, and the arrays are aligned with it. Both bounds are included."""

    instruments: list[str]
    first_ts: Ints
    last_ts: Ints
    since: Ints
    """For the spans of a change: the earliest `available_at` that it affects."""

    def __len__(self) -> int:
        return len(self.instruments)

    @classmethod
    def from_bounds(cls, instruments: Sequence[str], first_ts: int, last_ts: int, since: int) -> Self:
        return cls(sorted(instruments), *(np.full(len(instruments), ts) for ts in (first_ts, last_ts, since)))

    @classmethod
    def from_frame(cls, bounds: pl.DataFrame) -> Self:
        """Return the spans from one row of `instrument`, `first_ts` and `last_ts` for each instrument."""
        names, first_ts, last_ts = bounds.sort("instrument")["instrument", "first_ts", "last_ts"]
        return cls(names.to_list(), first_ts.to_numpy(), last_ts.to_numpy(), np.full(len(names), EARLIEST))

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        """Return the tightest spans that contain `rows`."""
        array = rows.get_array("instrument")
        names, codes, ts = array.dictionary.to_pylist(), get_codes(array), rows.get_numpy("ts")
        first_ts, last_ts, since = (np.full(len(names), value) for value in _EMPTY_SPAN)
        np.minimum.at(first_ts, codes, ts)
        np.maximum.at(last_ts, codes, ts)
        np.minimum.at(since, codes, rows.get_numpy("available_at"))
        used = sorted(np.flatnonzero(first_ts <= last_ts).tolist(), key=names.__getitem__)
        return cls([names[code] for code in used], first_ts[used], last_ts[used], since[used])

    @classmethod
    def union(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        widest = max(parts, key=len)
        located = [(part, widest.find_indices(part)) for part in parts if part is not widest]
        missing = {part.instruments[index] for part, found in located for index in np.flatnonzero(found < 0)}
        if missing:
            return cls.union([widest._with_instruments(sorted(missing)), *(part for part, _ in located)])
        first_ts, last_ts, since = widest.first_ts.copy(), widest.last_ts.copy(), widest.since.copy()
        for part, indices in located:
            first_ts[indices] = np.minimum(first_ts.take(indices), part.first_ts)
            last_ts[indices] = np.maximum(last_ts.take(indices), part.last_ts)
            since[indices] = np.minimum(since.take(indices), part.since)
        return widest._with_arrays(first_ts, last_ts, since)

    def _with_instruments(self, sorted_names: list[str]) -> Self:
        """Return these spans plus an empty one for each of `sorted_names`."""
        indices = [bisect_left(self.instruments, name) for name in sorted_names]
        arrays = map(np.insert, (self.first_ts, self.last_ts, self.since), [indices] * 3, _EMPTY_SPAN)
        return type(self)(sorted(self.instruments + sorted_names), *arrays)

    def _with_arrays(self, first_ts: Ints, last_ts: Ints, since: Ints) -> Self:
        """Return spans of the same instruments, which share the cached lookup tables."""
        other, cached = type(self)(self.instruments, first_ts, last_ts, since), vars(self)
        vars(other).update({name: cached[name] for name in cached.keys() & {"_arrow_names", "indices"}})
        return other

    def filter(self, keep: Mask) -> Self:
        if keep.all():
            return self
        names = [self.instruments[index] for index in np.flatnonzero(keep).tolist()]
        return type(self)(names, self.first_ts[keep], self.last_ts[keep], self.since[keep])

    def with_bounds(self, first_ts: Ints | int, last_ts: Ints | int) -> Self:
        first_ts, last_ts = np.broadcast_to(first_ts, len(self)), np.broadcast_to(last_ts, len(self))
        return self._with_arrays(first_ts, last_ts, self.since)

    def align_to(self, other: Spans) -> Spans:
        """Return these bounds for the instruments of `other`. A missing one has `first_ts` > `last_ts`."""
        indices = self.find_indices(other)
        first_ts, last_ts = np.append(self.first_ts, LATEST), np.append(self.last_ts, EARLIEST)
        return other.with_bounds(first_ts.take(indices), last_ts.take(indices))

    def intersects(self, other: Spans) -> bool:
        """Return whether the span of any instrument overlaps its span in `other`."""
        if other.bounds[0] > self.bounds[1]:
            return False
        aligned = self.align_to(other)
        return bool(((other.first_ts <= aligned.last_ts) & (other.last_ts >= aligned.first_ts)).any())

    def widen(self, margin_ns: int) -> Self:
        return self.with_bounds(self.first_ts - margin_ns, self.last_ts + margin_ns)

    def cover_revisions(self, kind: Kind) -> Self:
        """Return spans that contain every revision of the facts in these, even if a revision moves `ts`."""
        return self if kind.is_ts_fixed else self.with_bounds(EARLIEST, LATEST)

    def clip_bounds(self, first_ts: int, last_ts: int) -> Self:
        """Return the non-empty intersections with [`first_ts`, `last_ts`]."""
        clipped = self.with_bounds(np.maximum(self.first_ts, first_ts), np.minimum(self.last_ts, last_ts))
        return clipped.filter(clipped.first_ts <= clipped.last_ts)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return int(self.first_ts.min(initial=LATEST)), int(self.last_ts.max(initial=EARLIEST))

    def overlaps_ts(self, part: DataFile | BufferedRows) -> bool:
        """Return whether `part` overlaps `bounds`, ignoring instruments."""
        return part.last_ts >= self.bounds[0] and part.first_ts <= self.bounds[1]

    def overlaps_bounds(self, part: DataFile | RowGroup) -> bool:
        start = bisect_left(self.instruments, part.first_instrument)
        named = slice(start, bisect_right(self.instruments, part.last_instrument))
        return bool(((self.first_ts[named] <= part.last_ts) & (self.last_ts[named] >= part.first_ts)).any())

    @cached_property
    def indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.instruments)}

    def find_row_indices(self, rows: Rows) -> Ints:
        """Return the index of each row's instrument in `instruments`, or -1."""
        array = rows.get_array("instrument")
        indices: Ints = self._lookup_indices(array.dictionary).take(to_numpy(array.indices))
        return indices

    def find_indices(self, other: Spans) -> Ints:
        """Return the index of each instrument of `other` in `instruments`, or -1."""
        if other.instruments == (names := self.instruments):
            return np.arange(len(self))
        if len(other) > _SMALL_NAME_COUNT + len(self) // _SEARCH_COST:
            return self._lookup_indices(other._arrow_names)
        found = ((bisect_left(names, name), name) for name in other.instruments)
        return np.array([index if names[index : index + 1] == [name] else -1 for index, name in found], int)

    @cached_property
    def _arrow_names(self) -> pa.Array:
        return pl.Series(self.instruments, dtype=pl.String).to_arrow().cast(pa.string())

    def _lookup_indices(self, names: pa.Array) -> Ints:
        if names.equals(self._arrow_names):
            return np.arange(len(names))
        found = pc.index_in(names, self._arrow_names)
        return np.where(to_numpy(found.is_valid()), to_numpy(found).astype(np.int64), -1)

    def iter_venue_slices(self) -> Iterator[tuple[str, slice]]:
        """Yield each venue with its slice of `instruments`."""
        start = 0
        while start < len(self):
            venue = get_venue(self.instruments[start])
            # A semicolon is the character after the colon.
            stop = max(bisect_left(self.instruments, f"{venue};"), start + 1)
            yield venue, slice(start, stop)
            start = stop

    def filter_rows(self, rows: Rows) -> Rows:
        """Return the rows within the spans."""
        indices = self.find_contained_rows(rows)
        return rows if len(indices) == len(rows) else rows.take(indices)

    def find_contained_rows(self, rows: Rows) -> Ints:
        """Return the indices of the rows within the spans."""
        if not len(rows):
            return np.arange(0)
        ts, (first_ts, last_ts) = rows.get_numpy("ts"), self.bounds
        indices = np.flatnonzero((ts >= first_ts) & (ts <= last_ts))
        if not len(indices):
            return indices
        series = self.find_row_indices(rows)
        if len(indices) < len(rows):
            series, ts = series.take(indices), ts.take(indices)
        is_contained = series >= 0
        if ts.min() < self.first_ts.max() or ts.max() > self.last_ts.min():
            is_contained &= (ts >= self.first_ts.take(series)) & (ts <= self.last_ts.take(series))
        return indices[is_contained]


def compute_series_order(rows: Rows) -> Ints | None:
    """Return the stable order by instrument, `ts`, `available_at` and revision, or None if already sorted."""
    if len(rows) < 2:
        return None
    ranks, ts = rows.rank_strings("instrument"), rows.get_numpy("ts")
    order: Ints | None = None
    if (ranks[1:] < ranks[:-1]).any():
        # NumPy uses radix sort for 16-bit keys.
        order = np.argsort(ranks.astype(np.uint16) if ranks.max() < 2**16 else ranks, kind="stable")
        ranks, ts = ranks.take(order), ts.take(order)
    if (mark_run_starts(ranks)[1:] | (ts[1:] > ts[:-1])).all():
        return order
    # One key for both, since a stable sort merges sorted runs. The rank displaces the low bits of `ts`.
    bits = np.uint64(max(int(ranks[-1]).bit_length(), 1))
    key = (ranks.astype(np.uint64) << (np.uint64(64) - bits)) | ((ts - ts.min()).view(np.uint64) >> bits)
    by_key = np.argsort(key, kind="stable")
    order, starts = by_key if order is None else order.take(by_key), mark_run_starts(key.take(by_key))

    tiebreakers = [rows.get_numpy(name) for name in ("revision", "available_at", "ts") if name in rows.arrays]
    repeats = np.flatnonzero(~starts)
    is_descending = np.zeros(len(repeats), np.bool_)
    for values in tiebreakers:
        is_descending |= values[order[repeats]] < values[order[repeats - 1]]
    if is_descending.any():
        groups = np.cumsum(starts)
        unsorted = np.flatnonzero(np.isin(groups, groups[repeats[is_descending]], kind="table"))
        tied = order[unsorted]
        order[unsorted] = tied[np.lexsort([*(values[tied] for values in tiebreakers), groups[unsorted]])]
    return order


def sort_by_series(rows: Rows) -> Rows:
    order = compute_series_order(rows)
    return rows if order is None else rows.take(order)
