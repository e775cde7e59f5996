"""Runs a backtest: matches orders shard by shard, then updates the ledger in one pass."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from replay.api import Lake
from replay.arrays import Floats, Ints
from replay.backtest.blotter import add_assumptions, add_closing_retries, open_blotter, record_fills
from replay.backtest.config import DEFAULT_CASH, BacktestConfig, FillModel, parse_positive_duration
from replay.backtest.ledger import (
    BarLengths,
    Blotter,
    MarkSpool,
    TimeGrid,
    book_orders,
    compute_valuation_times,
    merge_marks,
)
from replay.backtest.matching import MatchingContext
from replay.backtest.memory import release_free_memory
from replay.backtest.order_status import build_orders
from replay.backtest.order_times import DayBoundary
from replay.backtest.orders import parse_orders
from replay.backtest.result import Result, build_result
from replay.backtest.securities import Securities
from replay.backtest.sharding import match_orders
from replay.errors import InputError
from replay.events import CONSTRUCTED
from replay.lake.storage import Location
from replay.parsing.tables.format_options import FormatOptions
from replay.reference.lookback import iter_lookbacks
from replay.scan.conditions import EVENT_SCHEMA, parse_predicate
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Expression, OneOrMore
from replay.stream.scan import Scan
from replay.stream.shards import ShardExecutor, open_executor
from replay.times import DAY, EARLIEST, SECOND, DurationLike, ParsedTime, TimeLike, to_ns

_PRICE_COLUMNS = {"trade": ["price", "size", "conditions"], "bar": ["open", "close", "volume"]}
COLUMNS_KNOWN_AT_CLOSE = {"high", "low", "close", "volume", "quote_volume", "trades", "parts"}


def backtest(
    lake: Lake | Location,
    orders: Any,
    *,
    start: TimeLike,
    end: TimeLike,
    cash: float = DEFAULT_CASH,
    fill: FillModel | None = None,
    span: DurationLike | None = None,
    latency: DurationLike = "0",
    fee_bps: float = 0.0,
    hold: DurationLike | None = None,
    assume_late_bars: bool = False,
    haircut: float = 0.0,
    borrow_rate: float = 0.0,
    where: Expression | None = None,
    regular_hours: bool = False,
    timeframes: OneOrMore = None,
    sources: OneOrMore = None,
    revisions: bool = True,
    as_recorded: bool = False,
    every: DurationLike = "1d",
    tz: str | None = None,
    dates_at: DayBoundary | None = None,
    format_options: FormatOptions | None = None,
    workers: int | None = None,
    scheduler: Any = None,
) -> Result:
    """Fill orders against the events available in (start, end] of a lake.

    `orders` is a file or a frame, with `time`, `instrument`, and `quantity` or `weight`. The weights that
    share a time are the whole portfolio. `dates_at` says whether an order timed by a date was placed at the
    "start" or the "end" of that day. `tz` is the zone of times without an offset, and `format_options`
    gives a file's notation where that is ambiguous.

    `fill` is next-trade, vwap (over `span`) or next-open; by default it is next-trade, unless more of the
    instruments have bars. `hold` closes each fill after that long. A delisting closes a position at the last
    price less the share `haircut`, and `borrow_rate` is the yearly cost of what is borrowed. `where`,
    `regular_hours` and the filters of `Lake.stream` choose the trades or bars that fill orders and price
    positions. `assume_late_bars` applies the rule for late bars to every bar, as orders from `Stream.closes`
    need. `every` is the equity curve's interval. `workers` and `scheduler` are those of `Stream.transform`.
    """
    config = BacktestConfig(fill, cash, fee_bps, haircut, borrow_rate, latency, span, hold, assume_late_bars)
    start_ns, end_ns = to_ns(start, "start", tz), to_ns(end, "end", tz)
    every_ns = parse_positive_duration(every, "every")
    lake = lake if isinstance(lake, Lake) else Lake(lake)
    snapshot = lake.get_snapshot()
    parsed_orders = parse_orders(orders, snapshot.get_calendar, tz, dates_at, format_options)
    if hold is not None and "weight" in parsed_orders:
        raise InputError(f"hold={hold!r} needs quantities; with weights, the next rebalance closes positions")
    symbols = parsed_orders["instrument"].unique()
    symbols = symbols.filter(symbols.is_in(snapshot.catalog["instrument"].implode()))
    config.fill = fill or ("next-open" if timeframes else infer_fill(snapshot, parsed_orders, start_ns))
    if timeframes is not None and config.kind != "bar":
        raise InputError(f"timeframes choose bars, and the fill {config.fill} uses trades")
    stream = lake.stream(
        ParsedTime(start_ns),
        ParsedTime(end_ns),
        kinds=config.kind,
        timeframes=timeframes,
        sources=sources,
        revisions=revisions,
        as_recorded=as_recorded,
    )
    stream = stream if where is None else stream.where(where)
    if where is not None and config.kind == "bar":
        _validate_no_lookahead(where)
    stream = stream.regular_hours() if regular_hours else stream
    scan = stream.build_scan(["retracted", "source", *_PRICE_COLUMNS[config.kind]])

    securities = Securities.read(snapshot, symbols, start_ns, end_ns, config.kind)
    blotter, rejected = open_blotter(parsed_orders, symbols, securities)
    del parsed_orders
    grid = TimeGrid.from_symbols(securities, symbols, every_ns)
    rebalances = blotter.times[: 0 if blotter.weights is None else None]
    valuation_times = compute_valuation_times(securities, grid, rebalances)
    bar_lengths = BarLengths.read(securities, stream.selection)
    context = MatchingContext(
        snapshot, securities, config, valuation_times, blotter.count, end_ns, bar_lengths
    )

    scan = replace(scan, snapshot=snapshot)
    if config.kind == "trade":
        # No trade that was available before the first order can fill one. An earlier bar may have been late.
        scan = replace(scan, start=max(start_ns, int(blotter.times.min(initial=end_ns)) - 1))
    release_free_memory()
    with open_executor(workers, scheduler) as executor:
        blotter, fill_sizes, marks = _fill_orders(executor, scan, context, blotter)
        if (retried := add_closing_retries(blotter, securities)) is not None:
            context = replace(context, order_count=retried.count)
            blotter, fill_sizes, marks = _fill_orders(executor, scan, context, retried)
    release_free_memory()
    account = {"cash": config.cash, "fee_bps": config.fee_bps, "haircut": config.haircut}
    booking = book_orders(
        securities,
        blotter,
        marks,
        stream.selection,
        grid,
        bar_lengths,
        **account,
        borrow_rate=config.borrow_rate,
    )
    del marks
    release_free_memory()
    terms = {
        "fill": config.fill,
        "span_seconds": config.span_ns / SECOND or None,
        "latency_seconds": config.latency_ns / SECOND,
        "hold_seconds": config.hold_ns and config.hold_ns / SECOND,
        "fee_bps": config.fee_bps,
        "haircut": config.haircut,
        "borrow_rate": config.borrow_rate or None,
        "where": None if where is None else str(where),
        "regular_hours": bool(regular_hours),
        **{
            name: " ".join(stream.selection.filters[name] or ()) or None for name in ("timeframes", "sources")
        },
        "first_prints": not revisions,
        "as_recorded": bool(as_recorded),
        "dates_at": dates_at,
    }
    statement, order_rows = booking.statement, build_orders(booking, context, rejected)
    fills = add_assumptions(statement.fills, fill_sizes, config.latency_ns)
    del booking, blotter, fill_sizes
    release_free_memory()
    return build_result(statement, fills, order_rows, order_rows.lazy, terms)


def _fill_orders(
    executor: ShardExecutor, scan: Scan, context: MatchingContext, blotter: Blotter
) -> tuple[Blotter, Floats, list[MarkSpool]]:
    """Return the results of `record_fills`, and the marks."""
    requests = context.build_requests(np.arange(blotter.count), blotter.securities, blotter.times)
    selected = np.unique(blotter.securities)
    fills, marks = match_orders(executor, scan, context, requests, selected)
    del requests
    if blotter.weights is not None:
        marks = [*_find_earlier_marks(executor, scan, context, selected), *marks]
    return *record_fills(blotter, fills, context), marks


def _validate_no_lookahead(where: Expression) -> None:
    columns = parse_predicate(where, EVENT_SCHEMA).meta.root_names()
    if name := min(COLUMNS_KNOWN_AT_CLOSE.intersection(columns), default=None):
        raise InputError(f"`where` cannot test a bar's {name}: it is not yet known when orders fill")


def infer_fill(snapshot: ReadSnapshot, orders: pl.DataFrame, start: int) -> FillModel:
    """Choose by each instrument's data within a week of its first order or print, regardless of `end`."""
    series = snapshot.catalog.filter(pl.col("kind").is_in(["trade", "bar", CONSTRUCTED]))
    first_orders = orders.lazy().group_by("instrument").agg(pl.min("time")).collect(engine="streaming")
    series = series.filter(pl.col("last_ts") >= start).join(first_orders, "instrument")
    first_time = pl.max_horizontal("time", pl.min("first_ts").over("instrument"), start)
    series = series.filter(pl.col("first_ts") <= first_time + 7 * DAY)
    uses_trades = any(partition.kind.name == "trade" for partition in snapshot.partitions)
    if len(series):
        with_trades, with_bars = series.filter(kind="trade"), series.remove(kind="trade")
        uses_trades = with_trades["instrument"].n_unique() >= with_bars["instrument"].n_unique()
    return "next-trade" if uses_trades else "next-open"


def _find_earlier_marks(
    executor: ShardExecutor, scan: Scan, context: MatchingContext, selected: Ints
) -> Iterable[MarkSpool]:
    """Return the prices known at `scan.start`, widening the lookback for securities that still lack one."""
    securities, catalog = context.securities, context.snapshot.catalog
    series = catalog.filter(pl.col("first_ts") <= scan.start, pl.col("instrument").is_in(securities.symbols))
    has_history = np.isin(securities.first_symbols[selected], securities.to_indices(series["instrument"]))
    marks, end, selected, requests = [], scan.start, selected[has_history], np.zeros((3, 0), np.int64)
    for lookback_ns in iter_lookbacks(DAY):
        if not len(selected) or end <= EARLIEST:
            break
        window = replace(scan, start=max(end - lookback_ns, EARLIEST), end=end)
        found = merge_marks(
            chain.from_iterable(match_orders(executor, window, context, requests, selected).marks)
        )
        marks.append(MarkSpool())
        marks[-1].append(found.take(pl.Series(found.securities).is_last_distinct().to_numpy()))
        selected, end = np.setdiff1d(selected, found.securities), window.start
    return reversed(marks)
