"""Reads the last N facts of each series without scanning the rest."""

import threading
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property

import cachetools
import numpy as np
import polars as pl
from numpy.typing import NDArray

from replay.arrays import Ints, Mask, argsort_codes, mark_run_starts
from replay.columnar.order import merge_sorted, sort_rows
from replay.columnar.rows import Rows, to_arrow_strings
from replay.kinds import Kind, PartitionKey
from replay.read.fundamentals import FUNDAMENTAL, PERIOD_LENGTH
from replay.reference.lookback import iter_lookbacks
from replay.reference.symbols import IDENTITY_MAP, SymbolMap, is_selected, read_company_bounds
from replay.scan import fold
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import MAX_INDEXED_NAMES, InstrumentFilter, Selection
from replay.scan.windows import restrict_to_windows
from replay.timeframes import parse_timeframe
from replay.times import LATEST, MINUTE


def get_series_key(kind: Kind) -> list[pl.Expr]:
    """Return the values that identify a series of `kind`."""
    return [*map(pl.col, ["instrument", *kind.spec.series_key]), *[PERIOD_LENGTH] * (kind is FUNDAMENTAL)]


def is_searchable(kind: Kind) -> bool:
    """Return whether the catalog lists each series of `kind`, which `read_last_n` needs to terminate."""
    return kind.is_ts_fixed and set(kind.spec.series_key) <= {"timeframe"}


class _CompanyBounds:
    """The rows of `read_company_bounds` for every `ts`, ordered by company."""

    def __init__(
        self,
        snapshot: ReadSnapshot,
        partition: PartitionKey,
        sources: frozenset[str] | None,
        symbols: SymbolMap,
    ) -> None:
        self._catalog = snapshot.latest.catalog  # This reference keeps the id in the cache key unique.
        series = read_company_bounds(snapshot, partition, Selection(sources=sources), IDENTITY_MAP)
        # An instrument can have both vendors' and constructed bars.
        merged = series.group_by("instrument").agg(pl.min("first_ts"), pl.max("last_ts"))
        spans = symbols.split_by_company(merged).sort("company")
        self.companies, self.instruments = spans["company"], spans["instrument"]
        self.codes = self.companies.rle_id().to_numpy()
        self.first_ts, self.last_ts = spans["first_ts"].to_numpy(), spans["last_ts"].to_numpy()

    def find_indices(self, selected: InstrumentFilter | None) -> Ints:
        """Return the ascending indices of the selected companies' rows."""
        if selected is None or (names := selected.get_lookup_names()) is None:
            return np.flatnonzero(is_selected(self.companies, selected).to_numpy())
        ids = self._company_list
        ranges = (range(bisect_left(ids, name), bisect_right(ids, name)) for name in names)
        return np.array([index for indices in ranges for index in indices], np.int64)

    def select_span(self, selection: Selection, index: int) -> Selection:
        """Return `selection` narrowed to the instrument and the bounds at `index`."""
        return selection.replace(
            instruments=InstrumentFilter([self.instruments[index]], literal=True),
            first_ts=max(selection.first_ts, int(self.first_ts[index])),
            last_ts=min(selection.last_ts, int(self.last_ts[index])),
        )

    def restrict_selection(self, selection: Selection, indices: Ints, first: Ints, last: Ints) -> Selection:
        """Return `selection` for the instruments at `indices`, each with its own range of `ts`."""
        instruments = self.instruments.gather(indices)
        windows = pl.DataFrame([instruments, pl.Series("first_ts", first), pl.Series("last_ts", last)])
        selection = restrict_to_windows(selection, windows)
        if len(indices) > MAX_INDEXED_NAMES:
            return selection
        return selection.replace(instruments=InstrumentFilter(instruments, literal=True))

    @cached_property
    def _company_list(self) -> list[str]:
        return self.companies.to_list()


def _get_bounds_key(snapshot: ReadSnapshot, partition: PartitionKey, *others: object) -> object:
    unflushed = snapshot.unflushed_partitions.get(partition)
    return id(snapshot.latest.catalog), unflushed and weakref.ref(unflushed), partition, *others


@cachetools.cached(cachetools.LRUCache(16), _get_bounds_key, threading.Lock())
def _get_company_bounds(
    snapshot: ReadSnapshot, partition: PartitionKey, sources: frozenset[str] | None, symbols: SymbolMap, /
) -> _CompanyBounds:
    return _CompanyBounds(snapshot, partition, sources, symbols)


def read_last_n(
    snapshot: ReadSnapshot,
    kind: Kind,
    selection: Selection,
    as_of: int,
    symbol_map: SymbolMap,
    count: int,
    from_start: bool = False,
) -> Rows:
    """Return the last `count` facts (with `from_start`, the first) of each company and timeframe."""
    selection = selection.replace(kinds=frozenset([kind.name]))

    def search_instrument(span: Selection, lookbacks: Iterable[int]) -> Rows:
        """Search as `search_partition` does, for one instrument, where arrays cost more than the scan."""
        parts, quota, last_ts = list[Rows](), count, span.last_ts
        for lookback_ns in lookbacks:
            if not quota or last_ts < span.first_ts:
                break
            first_ts = max(span.first_ts, min(last_ts, as_of) - lookback_ns)
            rows = fold.read_as_of(snapshot, kind, span.replace(first_ts=first_ts, last_ts=last_ts), as_of)
            if len(rows):
                parts.append(rows.slice(max(len(rows) - quota, 0), len(rows)))
                quota -= len(parts[-1])
            last_ts = first_ts - 1
        return Rows.concat(parts[::-1])

    def search_partition(partition: PartitionKey) -> Rows:
        """Scan adjacent windows of growing length for the companies that have fewer than `count` rows."""
        spans = _get_company_bounds(snapshot, partition, selection.sources, symbol_map)
        selected = spans.find_indices(selection.instruments)
        series = selection.replace(timeframes=frozenset([partition.timeframe]), condition=None)
        length_ns = parse_timeframe(partition.timeframe).ns if partition.timeframe else MINUTE
        lookbacks = iter_lookbacks((count + 1) * length_ns)
        # Market-wide rows, which only user-defined kinds have, would pass a filter on the instrument.
        if len(selected) == 1 and not (from_start or kind.is_custom):
            return search_instrument(spans.select_span(series, int(selected[0])), lookbacks)
        is_first = mark_run_starts(spans.codes[selected])
        company, quotas = is_first.cumsum() - 1, np.full(np.count_nonzero(is_first), count)
        company_ids = to_arrow_strings(spans.companies.gather(selected[is_first]))
        # Negated times turn a search for the first facts into one for the last.
        sign, parts = -1 if from_start else 1, []
        first_ts = np.maximum(spans.first_ts[selected], selection.first_ts)
        last_ts = np.minimum(spans.last_ts[selected], selection.last_ts)
        lower, upper = (-last_ts, -first_ts) if from_start else (first_ts, last_ts)
        for lookback_ns in lookbacks:
            if not (is_pending := (quotas[company] > 0) & (lower <= upper)).any():
                break
            ends = np.full(len(quotas), -LATEST)
            available = upper if from_start else np.minimum(upper, as_of)
            np.maximum.at(ends, company[is_pending], available[is_pending])
            cutoffs = np.maximum(ends[company], lookback_ns - LATEST) - lookback_ns
            starts = np.maximum(lower, cutoffs)
            is_pending &= starts <= upper
            bounds = (sign * starts[is_pending], sign * upper[is_pending])[::sign]
            windows = spans.restrict_selection(series, selected[is_pending], *bounds)
            rows = fold.read_as_of(snapshot, kind, windows, as_of)
            if len(rows):
                indices = symbol_map.get_company_indices(rows, company_ids)
                parts.append(rows.filter(_mask_within_quotas(indices[::-sign], quotas)[::-sign]))
                quotas -= np.bincount(indices, minlength=len(quotas))
            upper = np.minimum(upper, cutoffs - 1)
        return parts[0] if len(parts) == 1 else sort_rows(kind, Rows.concat(parts), by="ts")

    results = map(search_partition, filter(selection.matches_partition, snapshot.partitions))
    return merge_sorted([rows for rows in results if len(rows)], by="ts")


def _mask_within_quotas(groups: NDArray[np.int32], quotas: Ints) -> Mask:
    """Return a mask that is true for the first `quotas[group]` rows of each of `groups`."""
    keep, counts = np.ones(len(groups), np.bool_), np.bincount(groups, minlength=len(quotas))
    if (counts > quotas).any():
        order = argsort_codes(groups)
        keep[order] = np.arange(len(groups)) < np.repeat(np.cumsum(counts) - counts + quotas, counts)
    return keep
