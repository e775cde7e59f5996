"""Adds the terms of option contracts, and the last known closes of their underlyings."""

from dataclasses import replace

import polars as pl

from ingest.pipeline.bar_source import OPTIONS, REVISION_COLUMNS, BarSource
from ingest.pipeline.features import OPTION_TERMS, mask_non_finite
from replay.kinds import BAR
from replay.options import occ_terms
from replay.reference.corporate_actions import build_action_history, is_preadjusted, read_action_intervals
from replay.reference.listings import read_listing_intervals
from replay.reference.lookback import join_previous
from replay.reference.symbol_intervals import find_linked_symbols
from replay.reference.validity import read_revision_frame
from replay.scan.selection import InstrumentFilter, Selection
from replay.timeframes import parse_timeframe
from replay.times import DAY, LATEST

MAX_CLOSE_AGE_NS = 7 * DAY

_LOOKUP_KEY = ["underlying", "closes_at", "available_at"]


def add_option_terms(source: BarSource, bars: pl.DataFrame, needs_price: pl.Expr) -> pl.DataFrame:
    """Add `OPTION_TERMS` to `bars`. `moneyness` is guaranteed only where `needs_price` is true."""
    contracts = bars.select(pl.col("instrument").unique())
    contracts = contracts.with_columns(occ_terms(pl.col("instrument"))).unnest("contract")
    bars = _add_close_times(source, source.timeframe, bars.join(contracts, "instrument"))
    queries = bars.filter(needs_price).select(*_LOOKUP_KEY, "ts").drop_nulls().unique(_LOOKUP_KEY)
    bars = bars.join(_find_last_closes(source, queries), _LOOKUP_KEY, how="left").with_columns(
        days_to_expiry=pl.col("expiry").to_physical() - pl.col("day"),
        moneyness=mask_non_finite(pl.col("last_close") / pl.col("strike")),
    )
    return bars.drop("closes_at", "last_close").cast(OPTION_TERMS)


def _add_close_times(source: BarSource, timeframe: str, bars: pl.DataFrame) -> pl.DataFrame:
    calendar = source.snapshot.get_calendar(OPTIONS)
    closes_at = calendar.compute_close(bars["ts"].to_numpy(), parse_timeframe(timeframe))
    return bars.with_columns(closes_at=closes_at)


def _read_underlying_bars(source: BarSource, symbols: pl.Series, first_ts: int, last_ts: int) -> pl.DataFrame:
    """Return every revision of the daily and `source.timeframe` bars of `symbols` in the options' zone."""
    snapshot, symbol = source.snapshot, pl.col("instrument").str.replace(r"^[^:]*:", "").alias("underlying")
    instruments = snapshot.catalog.filter(symbol.is_in(symbols.implode()))["instrument"].unique()
    zone = snapshot.get_calendar(OPTIONS).zone
    names = [name for name in instruments if snapshot.get_calendar(name).zone == zone]
    selection = Selection(None, InstrumentFilter(names, literal=True), first_ts=first_ts, last_ts=last_ts)
    parts = []
    for timeframe in dict.fromkeys([source.timeframe, "1d"]):
        selection = replace(selection, timeframes=frozenset([timeframe]))
        bars = read_revision_frame(snapshot, BAR, selection, LATEST, [*REVISION_COLUMNS, "close"])
        parts.append(_add_close_times(source, timeframe, bars))
    # Of two bars with one close time, the one that became available later wins.
    return pl.concat(parts).with_columns(symbol).sort("available_at", "instrument", "ts", "revision")


def _find_last_closes(source: BarSource, queries: pl.DataFrame) -> pl.DataFrame:
    """Return for each query the latest close up to `closes_at` that was known at `available_at`."""
    times = queries["closes_at"].to_numpy()
    if not len(times):
        return queries.select(_LOOKUP_KEY).with_columns(last_close=pl.lit(None, pl.Float64))
    first_ts, last_ts = int(times.min()) - MAX_CLOSE_AGE_NS - DAY, int(times.max())
    bars = _read_underlying_bars(source, queries["underlying"].unique(), first_ts, last_ts)
    bars = bars.filter(pl.col("available_at") <= queries["available_at"].max())
    bars = bars.select(
        "underlying", "instrument", "available_at", "retracted", "close", bar_close="closes_at", opened="ts"
    )
    candidates = bars.select("underlying", "bar_close").unique().sort("bar_close")
    queries = queries.with_columns(limit="closes_at")
    found = []
    while len(queries):
        # Each iteration tries the next earlier bar for the queries whose bar was not yet available.
        matches = join_previous(queries.sort("limit"), candidates, "limit", "bar_close", "underlying")
        matches = matches.filter(pl.col("bar_close") >= pl.col("closes_at") - MAX_CLOSE_AGE_NS)
        matches = matches.sort("available_at")
        matches = join_previous(matches, bars, "available_at", "available_at", "underlying", "bar_close")
        is_resolved = ~pl.col("retracted").fill_null(True)
        found.append(matches.filter(is_resolved))
        queries = matches.filter(~is_resolved).with_columns(limit=pl.col("bar_close") - 1)[queries.columns]
    return _adjust_closes(source, pl.concat(found))


def _adjust_closes(source: BarSource, found: pl.DataFrame) -> pl.DataFrame:
    """Adjust each close for the splits between its bar and the option's, since strikes change with those."""
    listings = read_listing_intervals(source.snapshot, LATEST)
    symbols = find_linked_symbols(listings, found["instrument"].unique())
    actions = read_action_intervals(source.snapshot, LATEST, symbols)
    splits = build_action_history(actions.filter(action="split"), listings, include_former_symbols=True)
    splits = splits.filter(~is_preadjusted(source.snapshot.base.state))
    ratios = (
        found.join(splits, "instrument", suffix="_split")
        .filter(
            pl.col("opened").is_between("first_ts", "last_ts"),
            pl.col("ts_split").is_between("opened", "ts", closed="right"),
            pl.col("available_at").is_between("since", "until", closed="left"),
        )
        .group_by(_LOOKUP_KEY)
        .agg(pl.col("ratio").product())
    )
    found = found.join(ratios, _LOOKUP_KEY, how="left")
    return found.select(*_LOOKUP_KEY, last_close=pl.col("close") / pl.col("ratio").fill_null(1.0))
