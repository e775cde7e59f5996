"""Adjusts prices and sizes for the actions that are both announced and past their ex-date."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import polars as pl

from replay.book.loading import iter_best_prices
from replay.errors import InputError, emit_warning
from replay.kinds import BAR, BOOK, Kind, PartitionKey
from replay.read.fundamentals import FUNDAMENTAL
from replay.reference.corporate_actions import (
    is_preadjusted,
    read_action_intervals,
    resolve_actions,
)
from replay.reference.factors import (
    AdjustmentFactors,
    ExDateRanges,
    PriceReader,
    compute_dividend_factors,
    compute_split_factors,
    describe_invalid_dividend,
    invalidate_splits,
    iter_tick_prices,
)
from replay.reference.lookback import join_previous
from replay.reference.sessions import group_frame_by_calendar, list_bar_timeframes, select_regular_bars
from replay.reference.split_steps import find_missing_steps
from replay.reference.symbols import SymbolMap
from replay.scan import fold
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.scan.windows import restrict_to_windows
from replay.timeframes import parse_timeframe
from replay.times import DAY

type Adjust = Literal["splits", "all"]

_MAX_WARNINGS = 5
_AGGREGATED_COLUMNS = ("high", "low", "volume")
_VALUE_COLUMNS = ("open", "close", *_AGGREGATED_COLUMNS)


def validate_adjust(kind: Kind, adjust: Adjust | None) -> None:
    if adjust not in (None, "splits", "all"):
        raise InputError(f"adjust must be 'splits' or 'all', not {adjust!r}")
    if adjust and not (kind.spec.price_fields or kind.spec.size_fields or kind is FUNDAMENTAL):
        raise InputError(f"only prices, sizes and fundamentals can be adjusted, not {kind.name} facts")


def adjust_rows(
    snapshot: ReadSnapshot,
    kind: Kind,
    frame: pl.DataFrame,
    symbol_map: SymbolMap,
    adjust: Adjust,
    as_of: int,
    *,
    has_row_times: bool = False,
) -> tuple[pl.DataFrame, list[str]]:
    """Return `frame`, which must have `company`, adjusted as of `as_of`, and the errors of invalid actions.

    A split with no price step, or a dividend that is not below the price, makes the earlier prices null.
    With `has_row_times`, no ex-date after a row's `time` applies to it, and no bar may exceed a day.
    """
    raw, state = frame, snapshot.base.state
    if state.feature_metadata.preadjusted:
        raw = frame.with_columns(company=pl.when(~is_preadjusted(state)).then("company"))
    companies = raw.group_by("company").agg(first_ts=pl.min("ts"))
    symbols = symbol_map.get_all_symbols(companies["company"].drop_nulls())
    all_actions = resolve_actions(read_action_intervals(snapshot, as_of, symbols), symbol_map, as_of)
    actions = all_actions.join(companies, "company").filter(pl.col("ts") > pl.col("first_ts"))
    if ranges := ExDateRanges(actions, raw) if has_row_times else None:
        actions = ranges.select_actions(actions)
    if actions.is_empty():
        return frame, []

    factors, errors = [], []
    # A book's prices are lists of changes, which show no step.
    if kind.spec.price_fields and kind is not BOOK and "split" in actions["action"]:
        timeframes = sorted(frame["timeframe"].unique(), key=parse_timeframe) if kind.has_timeframe else [""]
        partitions = [PartitionKey(kind, timeframe) for timeframe in timeframes]
        # Rows of earlier times can be superseded at `as_of`, so they confirm no split.
        loaded_rows = None if has_row_times else raw
        missing_steps = find_missing_steps(snapshot, symbol_map, actions, partitions, as_of, loaded_rows)
        actions, errors = invalidate_splits(actions, missing_steps), missing_steps["error"].to_list()
    if kind.spec.price_fields and adjust == "all" and "dividend" in actions["action"]:
        read_ticks = _create_tick_reader(snapshot, kind, as_of)
        factors.append(
            compute_dividend_factors(snapshot, symbol_map, actions, all_actions, as_of, read_ticks)
        )
        errors += filter(None, [describe_invalid_dividend(factors[0])])
    factors.append(compute_split_factors(actions))

    if ranges:
        adjusted = ranges.scale_rows(raw, *factors)
    elif kind is BAR:
        adjusted = _scale_bars(snapshot, symbol_map, AdjustmentFactors.from_ex_dates(*factors), raw, as_of)
    else:
        adjusted = AdjustmentFactors.from_ex_dates(*factors).scale_rows(raw)
    return adjusted.with_columns(frame["company"]), errors


def _create_tick_reader(snapshot: ReadSnapshot, kind: Kind, as_of: int) -> PriceReader | None:
    if kind is BOOK:
        return partial(iter_best_prices, snapshot, as_of)
    return None if kind is BAR else partial(iter_tick_prices, snapshot, kind, as_of)


def report_adjust_errors(errors: Sequence[str], adjust: Adjust | None, companies: pl.Series) -> None:
    """Raise `InputError` for the first of `errors` if `companies` has one distinct value. Else warn."""
    for error in errors[:_MAX_WARNINGS]:
        if companies.n_unique() == 1:
            raise InputError(f"cannot apply adjust={adjust!r}: {error}")
        emit_warning(f"{error}: that instrument's earlier prices are null")
    if (omitted_count := len(errors) - _MAX_WARNINGS) > 0:
        emit_warning(f"{omitted_count} more actions also make earlier prices null")


def _scale_bars(
    snapshot: ReadSnapshot, symbol_map: SymbolMap, factors: AdjustmentFactors, raw: pl.DataFrame, as_of: int
) -> pl.DataFrame:
    """Return `raw` adjusted. Weeks and months that contain an ex-date mix two scales, and are recomputed."""
    adjusted = factors.scale_rows(raw)
    long_timeframes = [name for name in raw["timeframe"].unique() if parse_timeframe(name).ns > DAY]
    if not long_timeframes:
        return adjusted
    indexed = raw.with_row_index("row")
    bars = pl.concat(
        part.with_columns(last_ts=calendar.compute_close(part["ts"].to_numpy(), parse_timeframe(name)) - 1)
        for name in long_timeframes
        for calendar, part in group_frame_by_calendar(snapshot, indexed.filter(timeframe=name))
    )
    before, after = (factors.get_factors(bars, pl.col(time)) for time in ("ts", "last_ts"))
    has_split = before["split"].ne_missing(after["split"])
    bars = bars.with_columns(has_split=has_split, raw_open="open", raw_close="close")
    bars = bars.filter(pl.col("has_split") | before["dividend"].ne_missing(after["dividend"]))
    bars = factors.scale_rows(bars).with_columns(factors.scale_rows(bars, "last_ts")["close"])
    # Without shorter bars, it is unknown on which side of a split the extremes and the volume lie.
    bars = bars.with_columns(high=pl.max_horizontal("high", "close"), low=pl.min_horizontal("low", "close"))
    is_known = ~pl.col("has_split") & pl.col("open").is_not_null()
    bars = bars.with_columns(pl.when(is_known).then(pl.col(_AGGREGATED_COLUMNS)).name.keep())
    bars = _aggregate_shorter_bars(snapshot, symbol_map, factors, bars, as_of).sort("row")
    return adjusted.with_columns(adjusted[name].scatter(bars["row"], bars[name]) for name in _VALUE_COLUMNS)


def _aggregate_shorter_bars(
    snapshot: ReadSnapshot, symbol_map: SymbolMap, factors: AdjustmentFactors, bars: pl.DataFrame, as_of: int
) -> pl.DataFrame:
    """Return `bars`, with values from the adjusted daily or intraday bars where the lake has those."""
    aggregated, columns = [], ["instrument", "ts", "source", *_VALUE_COLUMNS]
    for timeframe in (timeframe for timeframe in list_bar_timeframes(snapshot)[::-1] if timeframe.ns <= DAY):
        spans = bars.select("row", "instrument", "timeframe", "last_ts", first_ts="ts").sort("first_ts")
        selection = restrict_to_windows(Selection(timeframes=frozenset([timeframe.name])), spans)
        parts = fold.read_as_of(snapshot, BAR, selection, as_of).to_frame(columns)
        if timeframe.is_intraday and not snapshot.latest.state.settings.extended_hours:
            parts = select_regular_bars(snapshot, parts, timeframe)
        parts = parts.with_columns(symbol_map.get_company_ids(parts), raw_open="open", raw_close="close")
        totals = (
            factors.scale_rows(parts.sort("ts"))
            .join(spans.select(pl.col("timeframe").unique()), how="cross", maintain_order="left")
            .pipe(join_previous, spans, "ts", "first_ts", "instrument", "timeframe")
            .filter(pl.col("ts") <= pl.col("last_ts"))
            .group_by("row")
            .agg(
                pl.first("open", "raw_open"),
                pl.last("close", "raw_close"),
                pl.when(~pl.col("high").has_nulls()).then(pl.max("high")),
                pl.when(~pl.col("low").has_nulls()).then(pl.min("low")),
                pl.when(~pl.col("volume").has_nulls()).then(pl.sum("volume")),
            )
        )
        # The first trade can follow an ex-date, as after a holiday, and the last can precede one.
        endpoints = (
            pl.when(pl.col(f"raw_{name}").ne_missing(pl.col(f"raw_{name}_part")))
            .then(name)
            .otherwise(f"{name}_part")
            for name in ("open", "close")
        )
        totaled = (pl.col(f"{name}_part").alias(name) for name in _AGGREGATED_COLUMNS)
        matched = bars.join(totals, "row", suffix="_part").with_columns(*endpoints, *totaled)
        aggregated.append(matched.select(bars.columns))
        bars = bars.join(totals, "row", how="anti")
    return pl.concat([*aggregated, bars])
