"""Maps symbols to companies and back, as known at one time."""

from collections import deque
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from replay.columnar.rows import Rows, to_arrow_strings
from replay.events import CONSTRUCTED, MARKET_WIDE
from replay.kinds import BAR, KINDS, PartitionKey
from replay.lake.files import DataFile
from replay.reference.symbol_intervals import LISTING_FIELDS, UNLISTED_ID_PREFIX, build_symbol_intervals
from replay.scan import fold
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.times import EARLIEST, LATEST

INSTRUMENT = KINDS["instrument"]
_INTERVAL_SCHEMA = pl.Schema({"instrument": str, "since": int, "until": int, "company": str})


@dataclass(frozen=True, eq=False)
class SymbolMap:
    """Which company held each symbol. A company's id is the symbol that it holds at the as-of time.

    `intervals` has a row for each `SymbolInterval`. A symbol that it lacks has had one holder.
    """

    intervals: pl.DataFrame

    @classmethod
    def from_snapshot(cls, snapshot: ReadSnapshot, as_of: int) -> SymbolMap:
        """Return the map from the instrument events that are both available and effective at `as_of`."""
        if PartitionKey(INSTRUMENT) not in snapshot.partitions:
            return IDENTITY_MAP
        selection = Selection(frozenset([INSTRUMENT.name]))
        files, unflushed = snapshot.select_files(selection), snapshot.unflushed.get(PartitionKey(INSTRUMENT))
        # A strategy reads at every close, and the map is valid until the next instrument event applies.
        for entry in tuple(_CACHE):
            if entry.files == files and entry.unflushed is unflushed and entry.since <= as_of < entry.until:
                return entry.symbol_map
        events = Rows.concat([*fold.read_revisions(snapshot, INSTRUMENT, selection, LATEST, ()).values()])
        times = np.maximum(events.get_numpy("available_at"), events.get_numpy("ts"))
        since, until = times[times <= as_of].max(initial=EARLIEST), times[times > as_of].min(initial=LATEST)
        facts = fold.read_as_of(snapshot, INSTRUMENT, Selection(last_ts=as_of), as_of, LISTING_FIELDS)
        symbol_map = cls.from_listings(facts.to_frame(LISTING_FIELDS))
        _CACHE.appendleft(_CacheEntry(files, unflushed, since, until, symbol_map))
        return symbol_map

    @classmethod
    def from_listings(cls, listings: pl.DataFrame) -> Self:
        """Return the map from a frame of `LISTING_FIELDS`, with times as integers."""
        # A symbol's only event reassigns nothing, unless it is a rename.
        relevant = listings.filter(pl.col("instrument").is_duplicated() | (pl.col("state") == "renamed"))
        intervals = build_symbol_intervals(relevant.select(LISTING_FIELDS).iter_rows())
        return cls(pl.DataFrame(intervals, _INTERVAL_SCHEMA, orient="row"))

    @cached_property
    def _mapped_symbols(self) -> frozenset[str]:
        return frozenset(self.intervals["instrument"].to_list())

    def affects_instruments(self, selected: InstrumentFilter | None) -> bool:
        """Return False if `selected` has only names, none of which was ever renamed or reassigned."""
        return (
            selected is None or bool(selected.globs) or not self._mapped_symbols.isdisjoint(selected.patterns)
        )

    def get_company_ids(self, frame: pl.DataFrame, time: pl.Expr | None = None) -> pl.Series:
        """Return the `company` that held each row's `instrument` at `time`, by default at its `ts`."""
        symbols = frame["instrument"].alias("company")
        if self.intervals.is_empty():
            return symbols
        matches = self._match_intervals(frame, "instrument", pl.col("ts") if time is None else time)
        return symbols.scatter(matches["index"], matches["company"]) if len(matches) else symbols

    def get_symbols(self, frame: pl.DataFrame, time: pl.Expr) -> pl.Series:
        """Return the `instrument` that each row's `company` held at `time`, or null if it held none."""
        is_mapped = pl.col("company").is_in(self.intervals["company"].implode())
        symbols = frame.select(instrument=pl.when(~is_mapped).then("company")).to_series()
        matches = self._match_intervals(frame, "company", time)
        return symbols.scatter(matches["index"], matches["instrument"]) if len(matches) else symbols

    def get_all_symbols(self, company_ids: pl.Series) -> set[str]:
        """Return every symbol that the companies have held."""
        intervals = self.intervals.filter(pl.col("company").is_in(company_ids.implode()))
        return {*company_ids, *intervals["instrument"]}

    def _match_intervals(self, frame: pl.DataFrame, key: str, time: pl.Expr) -> pl.DataFrame:
        candidates = frame.select(key, time=time).with_row_index().join(self.intervals, key)
        return candidates.filter(pl.col("time").is_between("since", "until", closed="left"))

    def get_company_indices(self, rows: Rows, company_ids: pa.StringArray) -> NDArray[np.int32]:
        """Return the index of each row's company in `company_ids`. Only reassigned symbols are decoded."""
        indices = rows.find_indices("instrument", company_ids)
        if len(self.intervals):
            is_mapped = rows.find_indices("instrument", to_arrow_strings(self.intervals["instrument"])) >= 0
            mapped = rows.select(["instrument", "ts"]).filter(is_mapped).to_frame(["instrument", "ts"])
            holders = Rows.from_frame(self.get_company_ids(mapped).to_frame("instrument"))
            indices[is_mapped] = holders.find_indices("instrument", company_ids)
        return indices

    def split_by_company(self, spans: pl.DataFrame) -> pl.DataFrame:
        """Split rows of `instrument`, `first_ts` and `last_ts` at each reassignment, and add `company`."""
        if self.intervals.is_empty():
            return spans.with_columns(company="instrument")
        return self._split_spans(spans, "instrument", "company")

    def split_by_symbol(self, spans: pl.DataFrame) -> pl.DataFrame:
        """Split rows of `company`, `first_ts` and `last_ts` at each rename, and add `instrument`."""
        return self._split_spans(spans, "company", "instrument")

    def _split_spans(self, spans: pl.DataFrame, key: str, added_column: str) -> pl.DataFrame:
        clipped = spans.join(self.intervals, key, how="left").with_columns(
            pl.coalesce(added_column, key),
            first_ts=pl.max_horizontal("first_ts", "since"),
            last_ts=pl.min_horizontal("last_ts", pl.col("until") - 1),
        )
        return clipped.filter(pl.col("first_ts") <= pl.col("last_ts")).drop("since", "until")

    def include_former_symbols(self, selection: Selection) -> Selection:
        """Return `selection` widened to every symbol that its companies have held."""
        if (selected := selection.instruments) is None or self.intervals.is_empty():
            return selection
        former = self.intervals.filter(is_selected(self.intervals["company"], selected))["instrument"]
        return replace(selection, instruments=selected.add_names(former))


class _CacheEntry(NamedTuple):
    files: list[DataFile]
    unflushed: Rows | None
    since: int
    until: int
    symbol_map: SymbolMap


_CACHE: deque[_CacheEntry] = deque(maxlen=4)
IDENTITY_MAP = SymbolMap(_INTERVAL_SCHEMA.to_frame())
"""The map in which each symbol is one company."""


def is_selected(company_ids: pl.Series, selected: InstrumentFilter | None) -> pl.Series:
    """Return a mask: true where the company holds a symbol in `selected`, or any symbol if that is None."""
    if selected is None:
        return ~company_ids.str.starts_with(UNLISTED_ID_PREFIX)
    if not selected.globs:
        return company_ids.is_in([MARKET_WIDE, *selected.patterns])
    unique_ids = company_ids.filter(is_selected(company_ids, None)).unique()
    return company_ids.is_in([company_id for company_id in unique_ids if company_id in selected])


def read_company_bounds(
    snapshot: ReadSnapshot, partition: PartitionKey, selection: Selection, symbol_map: SymbolMap
) -> pl.DataFrame:
    """Return `company`, `instrument`, `first_ts` and `last_ts`: bounds on the facts of `partition`.

    The catalog covers every as-of time, so a range can be wider than the facts that are available.
    `selection` restricts the time and the source. Companies that no longer have a symbol are included.
    """
    kinds = {partition.kind.name}
    if partition.kind is BAR:
        sources = selection.sources or {CONSTRUCTED, BAR.name}
        kinds = {CONSTRUCTED if source == CONSTRUCTED else BAR.name for source in sources}
    series = snapshot.catalog.filter(
        pl.col("kind").is_in(kinds),
        pl.col("timeframe") == partition.timeframe,
        pl.col("first_ts") <= selection.last_ts,
        pl.col("last_ts") >= selection.first_ts,
    ).select("instrument", pl.col("first_ts", "last_ts").clip(selection.first_ts, selection.last_ts))
    return symbol_map.split_by_company(series)
