"""Adjustment factors as of one time: what splits and dividends do to earlier prices and quantities."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Self

import numpy as np
import polars as pl

from replay.arrays import expand_ranges
from replay.calendars import get_trade_date_start
from replay.kinds import BAR, KINDS, Kind
from replay.reference.lookback import iter_lookbacks, join_previous
from replay.reference.sessions import group_frame_by_calendar, list_bar_timeframes, select_regular_bars
from replay.reference.symbols import SymbolMap
from replay.reference.timeline import KeyedTimeline
from replay.scan import fold
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.scan.windows import restrict_to_windows
from replay.timeframes import Timeframe
from replay.times import DAY, EARLIEST, to_text

type PriceReader = Callable[[pl.DataFrame], Iterator[pl.DataFrame]]
"""Given rows of `instrument`, `first_ts` and `last_ts`, yields the `instrument`, `ts` and `close` in them."""

_PRICE_COLUMNS = {name for kind in KINDS.values() for name in kind.spec.price_fields}
_QUANTITY_COLUMNS = {name for kind in KINDS.values() for name in kind.spec.size_fields}
_KEY = ["company", "ts"]
_EX_DATE_START = get_trade_date_start(pl.col("ts"))
_CUMULATIVE_FACTORS = pl.col("split", "dividend").cum_prod(reverse=True)
_CLOSE_SCHEMA = pl.Schema({"index": pl.UInt32, "closed": pl.Int64, "close_ts": pl.Int64, "close": pl.Float64})


def compute_split_factors(actions: pl.DataFrame) -> pl.DataFrame:
    """Return the `company`, the ex-date `ts` and the `split` factor, which divides earlier prices."""
    return actions.lazy().filter(action="split").select(*_KEY, split="ratio", dividend=1.0).collect()


def invalidate_splits(actions: pl.DataFrame, missing_steps: pl.DataFrame) -> pl.DataFrame:
    """Return `actions` with a `ratio` of NaN for each split in the result of `find_missing_steps`."""
    if missing_steps.is_empty():
        return actions
    invalid = missing_steps.select(*_KEY, action=pl.lit("split"), ratio=float("nan"))
    return actions.update(invalid, [*_KEY, "action"])


def compute_dividend_factors(
    snapshot: ReadSnapshot,
    symbol_map: SymbolMap,
    dividends: pl.DataFrame,
    splits: pl.DataFrame,
    as_of: int,
    read_ticks: PriceReader | None = None,
) -> pl.DataFrame:
    """Return for each `company` and ex-date `ts` the `dividend` factor, which multiplies earlier prices.

    The factor is 1 - `amount` / `close`, or NaN if that is not positive. `amount` is the ex-date's total,
    and `close` is the last regular close, of the bar at `close_ts`. Without an earlier bar, it is the last
    regular price from `read_ticks`, and without that the ex-date has no row. Both frames are from
    `resolve_actions`, and may contain other actions too.
    """
    ordered = dividends.lazy().filter(action="dividend").sort("amount", "instrument")
    totals = ordered.group_by(_KEY).agg(pl.first("instrument"), pl.sum("amount")).collect()
    totals = _find_previous_closes(snapshot, symbol_map, totals, as_of, read_ticks).drop_nulls("close")
    # Where bars are missing, a split can lie between the close and the ex-date.
    split_factors = compute_split_factors(splits)
    is_between = pl.col("ts_right").is_between("close_ts", "ts", "none")
    if len(totals.join(split_factors, "company").filter(is_between)):
        factors = AdjustmentFactors.from_ex_dates(split_factors)
        at_close = factors.get_factors(totals, pl.col("close_ts"))["split"]
        at_ex_date = factors.get_factors(totals, _EX_DATE_START - 1)["split"]
        totals = totals.with_columns(pl.col("close") / (at_close / at_ex_date))
    amount, close = pl.col("amount"), pl.col("close")
    dividend = pl.when(amount < close).then(1 - amount / close).otherwise(float("nan"))
    return totals.with_columns(split=1.0, dividend=dividend)


def describe_invalid_dividend(dividend_factors: pl.DataFrame) -> str | None:
    """Return an error message for the earliest NaN from `compute_dividend_factors`, if there is one."""
    if not (is_invalid := dividend_factors["dividend"].is_nan()).any():
        return None
    invalid = dividend_factors.filter(is_invalid).sort("ts", "instrument")
    instrument, amount, ts, close = invalid.select("instrument", "amount", "ts", "close").row(0)
    suffix = f" (and {len(invalid) - 1:,} more)" if len(invalid) > 1 else ""
    return (
        f"{instrument}'s dividend of {amount:g} with ex-date {to_text(ts)} is not "
        f"below its price, the last close of {close:g}{suffix}"
    )


def combine_factors(*factors: pl.DataFrame) -> pl.LazyFrame:
    """Return one row of `split` and `dividend` for each `company` and `ts` of the inputs, ordered by `ts`."""
    rows = pl.concat(frame.lazy().select(*_KEY, "split", "dividend") for frame in factors).sort("split")
    return rows.group_by(_KEY).agg(pl.col("split", "dividend").product()).sort("ts")


@dataclass(frozen=True)
class AdjustmentFactors:
    """Cumulative factors that convert earlier prices to the shares after the last ex-date."""

    table: pl.DataFrame
    """For each `company` and `ex_date`, the `split` and `dividend` factors of the prices before it."""

    @classmethod
    def from_ex_dates(cls, *factors: pl.DataFrame) -> Self:
        """Accumulate the results of `compute_split_factors` and `compute_dividend_factors`."""
        products = _CUMULATIVE_FACTORS.over("company")
        return cls(combine_factors(*factors).select("company", products, ex_date=_EX_DATE_START).collect())

    def get_factors(self, frame: pl.DataFrame, time: pl.Expr, is_sorted: bool = False) -> pl.DataFrame:
        """Return `split` and `dividend` for a price of each row's `company` at `time`. NaN becomes null.

        `is_sorted` promises that `time` ascends within each company.
        """
        queries = frame.select("company", time=time).with_row_index()
        is_sorted = is_sorted or queries["time"].is_sorted()
        matches = (queries if is_sorted else queries.sort("time")).join_asof(
            self.table,
            left_on="time",
            right_on="ex_date",
            by="company",
            strategy="forward",
            allow_exact_matches=False,
            check_sortedness=False,
        )
        factors = pl.col("split", "dividend").fill_null(1.0)
        if (self.table["split"] * self.table["dividend"]).is_nan().any():
            factors = factors.fill_nan(None)
        return (matches if is_sorted else matches.sort("index")).select(factors)

    def scale_rows(self, frame: pl.DataFrame, time: str = "ts", is_sorted: bool = False) -> pl.DataFrame:
        """Return `frame` with its prices and quantities adjusted from the column `time`."""
        if self.table.is_empty():
            return frame
        return _apply_factors(frame, *self.get_factors(frame, pl.col(time), is_sorted))


def _apply_factors(frame: pl.DataFrame, split: pl.Series, dividend: pl.Series) -> pl.DataFrame:
    return frame.with_columns(
        *(frame[name] / split * dividend for name in _PRICE_COLUMNS if name in frame),
        *(frame[name] * split for name in _QUANTITY_COLUMNS if name in frame),
    )


class ExDateRanges:
    """Scales each row by only the ex-dates after its `ts` that have begun by its own `time`."""

    def __init__(self, actions: pl.DataFrame, rows: pl.DataFrame) -> None:
        """`actions` are from `resolve_actions`. `rows` have `company`, which may be null, `ts` and `time`."""
        ex_dates = actions.select(_KEY).unique().sort(_KEY).with_columns(ex_date=_EX_DATE_START)
        companies = pl.Enum(ex_dates["company"].unique(maintain_order=True))
        code = pl.col("company").cast(companies, strict=False).to_physical().cast(pl.Int64).fill_null(-1)
        codes, times = (column.to_numpy() for column in ex_dates.select(code, "ex_date"))
        timeline, row_codes = KeyedTimeline(codes, times, times), rows.select(code).to_series().to_numpy()
        start, stop = (timeline.find_stops(row_codes, rows[name].to_numpy()) for name in ("ts", "time"))
        # The rows whose range of `ex_dates` has one `stop` share their cumulative factors.
        stops = np.arange(len(ex_dates) + 1)
        np.minimum.at(starts := stops.copy(), stop, start)
        member_stops, ex_date_indices = expand_ranges(starts, stops)
        self._members = ex_dates[ex_date_indices].select(*_KEY, stop=member_stops)
        offsets = np.cumsum(stops - starts) - stops
        self._indices = np.where(start < stop, offsets.take(stop) + start, len(self._members))
        """For each row, the member that is its first ex-date. If it has none, that is past the last."""

    def select_actions(self, actions: pl.DataFrame) -> pl.DataFrame:
        """Return the `actions` that apply to at least one row."""
        return actions.join(self._members, _KEY, how="semi", maintain_order="left")

    def scale_rows(self, rows: pl.DataFrame, *factors: pl.DataFrame) -> pl.DataFrame:
        """Return the constructor's `rows`, adjusted by `factors` as in `AdjustmentFactors.from_ex_dates`."""
        members = self._members.lazy().join(
            combine_factors(*factors), _KEY, how="left", maintain_order="left"
        )
        products = (
            members.with_columns(pl.col("split", "dividend").fill_null(1.0))
            .select(_CUMULATIVE_FACTORS.over("stop").fill_nan(None))
            .collect()
        )
        neutral = pl.DataFrame({"split": [1.0], "dividend": [1.0]})
        return _apply_factors(rows, *pl.concat([products, neutral], rechunk=True)[self._indices])


def _find_previous_closes(
    snapshot: ReadSnapshot,
    symbol_map: SymbolMap,
    queries: pl.DataFrame,
    as_of: int,
    read_ticks: PriceReader | None,
) -> pl.DataFrame:
    """Add the raw `close` and its `close_ts`, or nulls, to rows of `company`, `instrument`, `ts`."""
    pending = _add_expected_close_times(snapshot, queries["company", "instrument", "ts"].with_row_index())
    found, timeframes = _CLOSE_SCHEMA.to_frame(), list_bar_timeframes(snapshot)
    # The daily timeframe comes first, then the shorter ones in descending order, then the longer ones.
    timeframes.sort(key=lambda timeframe: (timeframe.ns > DAY, abs(timeframe.ns - DAY)))
    bar_readers = [(partial(_iter_bar_closes, snapshot, each, as_of), each.ns) for each in timeframes]
    tick_readers = [(partial(_iter_tick_closes, snapshot, read_ticks), 0)] if read_ticks else []
    for readers, lookback_ns in product(filter(None, [bar_readers, tick_readers]), iter_lookbacks(DAY)):
        earliest = pl.col("expected_time").clip(EARLIEST + lookback_ns) - lookback_ns
        unresolved = pending.with_columns(earliest=earliest)
        for read_closes, length_ns in readers:
            if unresolved.is_empty():
                break
            closes = _search_closes(symbol_map, unresolved, read_closes, length_ns)
            found = _select_latest(found, closes)
            # A daily bar of the last session resolves a query, and intraday bars are then never read.
            resolved = closes.join(pending, "index").filter(pl.col("closed") >= pl.col("expected_time"))
            unresolved = unresolved.join(resolved, "index", how="anti")
        if (pending := pending.join(found, "index", how="anti")).is_empty():
            break
    closes = queries.with_row_index().join(found, "index", how="left", maintain_order="left")
    return closes.drop("index", "closed")


def _add_expected_close_times(snapshot: ReadSnapshot, queries: pl.DataFrame) -> pl.DataFrame:
    parts = [queries.clear().with_columns(expected_time="ts")]
    for calendar, part in group_frame_by_calendar(snapshot, queries):
        ts = part["ts"].to_numpy()
        closes = calendar.get_sessions(int(ts.min()), int(ts.max())).close
        indices = np.maximum(closes.searchsorted(ts, side="right") - 1, 0)
        parts.append(part.with_columns(expected_time=closes[indices]))
    return pl.concat(parts)


def _select_latest(*candidates: pl.DataFrame) -> pl.DataFrame:
    """Return the latest close for each query `index`. On a tie, the earlier candidate wins."""
    ordered = pl.concat(candidates).sort("closed", descending=True, maintain_order=True)
    return ordered.unique("index", keep="first")


def _search_closes(
    symbol_map: SymbolMap, queries: pl.DataFrame, read_closes: PriceReader, length_ns: int
) -> pl.DataFrame:
    """`read_closes` also yields `closed`, which is when a bar of `length_ns` ends, or just after a tick."""
    first_ts = pl.col("earliest") - length_ns
    spans = queries.select("company", first_ts=first_ts, last_ts=pl.col("ts") - 1)
    queries, found = queries.sort("ts"), _CLOSE_SCHEMA.to_frame()
    for closes in read_closes(symbol_map.split_by_symbol(spans)):
        closes = closes.select(symbol_map.get_company_ids(closes), "closed", "close", close_ts="ts")
        matched = join_previous(
            queries, closes.sort("closed", maintain_order=True), "ts", "closed", "company"
        )
        # A close from another query's window can precede rows that were not read.
        matched = matched.filter(pl.col("close_ts") >= first_ts)
        found = _select_latest(found, matched.select(found.columns).drop_nulls())
    return found


def _iter_bar_closes(
    snapshot: ReadSnapshot, timeframe: Timeframe, as_of: int, windows: pl.DataFrame
) -> Iterator[pl.DataFrame]:
    selection = restrict_to_windows(Selection(timeframes=frozenset([timeframe.name])), windows)
    for _, rows in fold.iter_as_of(snapshot, BAR, selection, as_of, ["close"]):
        yield select_regular_bars(snapshot, rows.to_frame(["instrument", "ts", "source", "close"]), timeframe)


def _iter_tick_closes(
    snapshot: ReadSnapshot, read_ticks: PriceReader, windows: pl.DataFrame
) -> Iterator[pl.DataFrame]:
    for ticks in read_ticks(windows):
        for calendar, part in group_frame_by_calendar(snapshot, ticks.drop_nulls("close")):
            is_regular = calendar.is_regular_hours(part["ts"].to_numpy())
            yield part.filter(is_regular).with_columns(closed=pl.col("ts") + 1)


def iter_tick_prices(
    snapshot: ReadSnapshot, kind: Kind, as_of: int, windows: pl.DataFrame
) -> Iterator[pl.DataFrame]:
    """A `PriceReader` whose `close` is the first of the price fields of `kind` that is not null."""
    prices, selection = list(kind.spec.price_fields), restrict_to_windows(Selection(), windows)
    for _, rows in fold.iter_as_of(snapshot, kind, selection, as_of, prices):
        yield rows.to_frame(["instrument", "ts", *prices]).with_columns(close=pl.coalesce(prices))
