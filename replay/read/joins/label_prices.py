"""Reads the prices that forward returns use, and when the choice of each became final."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from replay.columnar.rows import Rows
from replay.kinds import BAR, KINDS, PartitionKey
from replay.read.gaps import SYNTHETIC
from replay.reference.factors import AdjustmentFactors
from replay.reference.lookback import iter_lookbacks
from replay.reference.sessions import compute_bar_spans
from replay.reference.symbols import SymbolMap, read_company_bounds
from replay.reference.timeline import KeyedTimeline
from replay.reference.validity import NEVER
from replay.scan import fold
from replay.scan.merge import prefetch_runs
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.scan.windows import restrict_to_windows
from replay.timeframes import parse_timeframe
from replay.times import DAY, EARLIEST, LATEST

_PRICE_SCHEMA = pl.Schema({"company": str, "at": int, "price": float, "available_at": int})


class Prices(NamedTuple):
    """Two frames of `company`, the time `at` which the `price` traded, and `available_at`."""

    current: pl.DataFrame
    """Ordered by `at`."""
    revisions: pl.DataFrame
    """Every correction and retraction. Before one was available, a search could find another price."""

    def scale_prices(self, factors: AdjustmentFactors) -> Prices:
        return Prices(factors.scale_rows(self.current, "at"), self.revisions)


@dataclass(frozen=True)
class PriceReader:
    snapshot: ReadSnapshot
    symbol_map: SymbolMap
    symbols: set[str]
    timeframe: str
    as_of: int

    def read_prices(self, open_times: pl.DataFrame, close_times: pl.DataFrame) -> tuple[Prices, Prices]:
        """Return the next opens at `open_times`, and the last closes at `close_times`.

        Both have `company` and `time`. The search begins just before each company's first of `open_times`.
        """
        partition, length_ns = PartitionKey(BAR, self.timeframe), parse_timeframe(self.timeframe).ns
        selection = Selection(timeframes=frozenset([self.timeframe]), last_ts=self.as_of)
        stored = read_company_bounds(self.snapshot, partition, selection, self.symbol_map)
        # A daily bar's `ts` precedes its open.
        spans = open_times.group_by("company").agg(
            first_ts=pl.min("time") - length_ns - DAY, target=pl.max("time")
        )
        spans = spans.join(stored.group_by("company").agg(stored_until=pl.max("last_ts")), "company")
        opens = _PriceReducer(open_times, is_forward=True)
        closes = _PriceReducer(close_times, is_forward=False)
        revised_opens, revised_closes = [_PRICE_SCHEMA.to_frame()], [_PRICE_SCHEMA.to_frame()]
        columns = ["open", "close", "volume"]
        for lookahead_ns in iter_lookbacks(4 * length_ns):
            spans = spans.with_columns(
                last_ts=pl.col("target").clip(upper_bound=LATEST - lookahead_ns) + lookahead_ns
            )
            windows = restrict_to_windows(selection, self.symbol_map.split_by_symbol(spans))
            for _, rows in fold.iter_as_of(self.snapshot, BAR, windows, self.as_of, columns):
                bars = self._build_bars(rows)
                opens.add_prices(_select_opens(self._drop_empty_bars(bars)))
                closes.add_prices(_select_closes(bars))
            for rows in fold.read_revised_rows(self.snapshot, BAR, windows, self.as_of, columns).values():
                bars = self._build_bars(rows)
                revised_opens.append(_select_opens(bars))
                revised_closes.append(_select_closes(bars))
            last_opens = opens.collect_prices().group_by("company").agg(pl.max("at"))
            spans = spans.join(last_opens, "company", how="left").filter(
                (pl.col("at") < pl.col("target")).fill_null(True), pl.col("last_ts") < pl.col("stored_until")
            )
            if (spans := spans.with_columns(first_ts=pl.col("last_ts") + 1).drop("at")).is_empty():
                break
        return (
            Prices(opens.collect_prices(), pl.concat(revised_opens)),
            Prices(closes.collect_prices(), pl.concat(revised_closes)),
        )

    def read_mark_prices(self, times: pl.DataFrame) -> Prices:
        """Return the last mark prices at each `company` and `time`, from a day before the last `closed`."""
        kind, columns = KINDS["mark_price"], ["instrument", "ts", "available_at", "price"]
        spans = times.group_by("company").agg(
            first_ts=pl.coalesce("closed", "time").min() - DAY, last_ts=pl.max("time")
        )
        windows = restrict_to_windows(Selection(), self.symbol_map.split_by_symbol(spans))

        def to_prices(rows: Rows) -> pl.DataFrame:
            marks = rows.to_frame(columns)
            marks = marks.with_columns(self.symbol_map.get_company_ids(marks), at=pl.col("ts") - 1)
            return marks.select(_PRICE_SCHEMA.names())

        reducer = _PriceReducer(times, is_forward=False)
        for _, rows in fold.iter_as_of(self.snapshot, kind, windows, self.as_of, columns):
            reducer.add_prices(to_prices(rows))
        revised = fold.read_revised_rows(self.snapshot, kind, windows, self.as_of, columns).values()
        return Prices(
            reducer.collect_prices(), pl.concat([_PRICE_SCHEMA.to_frame(), *map(to_prices, revised)])
        )

    def _build_bars(self, rows: Rows) -> pl.DataFrame:
        starts, ends = compute_bar_spans(PartitionKey(BAR, self.timeframe), rows, self.snapshot)
        bars = rows.to_frame(["instrument", "ts", "available_at", "open", "close", "volume"])
        is_synthetic = rows.map_strings("source", SYNTHETIC.__eq__, np.bool_)
        company = self.symbol_map.get_company_ids(bars)
        return bars.with_columns(company, start=starts, end=ends, is_synthetic=is_synthetic)

    def _drop_empty_bars(self, bars: pl.DataFrame) -> pl.DataFrame:
        """Drop the bars that fill no order: synthetic ones, and those of volume 0 after one with volume."""
        is_empty = pl.col("is_synthetic")
        if (bars["volume"] == 0).any():
            since = pl.col("instrument").replace_strict(
                self._first_volume_times, default=NEVER, return_dtype=pl.Int64
            )
            is_empty |= pl.col("volume").eq_missing(0) & (pl.col("available_at") >= since)
        return bars.filter(~is_empty)

    @cached_property
    def _first_volume_times(self) -> dict[str, int]:
        """For each symbol, the `available_at` of its first bar with a positive volume."""
        instruments = InstrumentFilter(self.symbols, literal=True)
        selection = Selection(frozenset([BAR.name]), instruments, frozenset([self.timeframe]))
        columns, times = ["instrument", "available_at", "volume"], dict[str, int]()
        runs = self.snapshot.iter_runs(selection, EARLIEST - 1, self.as_of, columns)
        for _, rows, _ in prefetch_runs(runs):
            traded = rows.to_frame(columns).filter(pl.col("volume") > 0)
            times = dict(traded.group_by("instrument").agg(pl.min("available_at")).rows()) | times
            if len(times) == len(self.symbols):
                break
        return times


def _select_opens(bars: pl.DataFrame) -> pl.DataFrame:
    bars = bars.filter(pl.col("start") < pl.col("end"))
    return bars.with_columns(at="start", price="open").select(_PRICE_SCHEMA.names())


def _select_closes(bars: pl.DataFrame) -> pl.DataFrame:
    return bars.with_columns(at=pl.col("end") - 1, price="close").select(_PRICE_SCHEMA.names())


class _PriceReducer:
    """Keeps only the prices that are the next, or else the last, at some `time` of their `company`."""

    def __init__(self, targets: pl.DataFrame, is_forward: bool) -> None:
        self._companies, self._is_forward = pl.Enum(targets["company"].unique()), is_forward
        times = targets["time"].to_numpy()
        self._timeline = KeyedTimeline(self._to_codes(targets).to_numpy(), times, times)
        self._parts = [_PRICE_SCHEMA.to_frame()]

    def _to_codes(self, frame: pl.DataFrame) -> pl.Series:
        return frame["company"].cast(self._companies, strict=False).to_physical().cast(pl.Int64)

    def add_prices(self, prices: pl.DataFrame) -> None:
        prices = (
            prices.with_columns(code=self._to_codes(prices))
            .drop_nulls("code")
            .sort("at", maintain_order=True)
        )
        times = prices["at"].to_numpy()
        intervals = self._timeline.lookup_values(prices["code"].to_numpy(), times, np.full(len(times), NEVER))
        prices = prices.with_columns(interval=intervals).unique(
            ["code", "interval"], keep="first" if self._is_forward else "last", maintain_order=True
        )
        self._parts.append(prices.select(_PRICE_SCHEMA.names()))

    def collect_prices(self) -> pl.DataFrame:
        return pl.concat(self._parts).sort("at", maintain_order=True)
