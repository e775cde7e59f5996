"""The ledger's account of a run, from which its `Result` is computed."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from replay.arrays import Floats, Ints, is_sorted
from replay.backtest.ledger.account import Ledger
from replay.backtest.ledger.curve import EquityCurve
from replay.backtest.ledger.fill_log import Fills
from replay.backtest.ledger.holdings import ROUNDING
from replay.backtest.securities import Securities
from replay.errors import InputError, emit_warning
from replay.kinds import UTC_NS
from replay.reference.split_steps import read_missing_steps
from replay.reference.symbol_intervals import find_linked_symbols
from replay.scan.selection import Selection

ORIGINS = pl.Enum(["order", "hold", "delisting", "stop_loss", "take_profit", "expiry", "liquidation"])
_SHARE_DIGITS = 15


@dataclass(frozen=True)
class Statement:
    securities: Securities
    start: int
    end: int
    starting_cash: float
    equity: pl.DataFrame
    """time, cash, positions, equity and drawdown."""
    daily_equity: pl.DataFrame
    """The same at the start, at the end of each day and at the end."""
    fills: pl.DataFrame
    """order_time, instrument, quantity, fill_time, price, fee, origin, order, security, units, cost and
    notional, by `fill_time`. `order` is -1 where the ledger closed a position. `cost` is the cash paid."""
    positions: pl.DataFrame
    """time, instrument, quantity, price, value and is_stale, at the times of `daily_equity`."""
    profits: pl.DataFrame
    """security, instrument, profit, and the fees, dividends, funding and borrow_cost that it includes."""
    max_drawdown: float
    peak_leverage: float
    ruined_at: int | None
    unpriced_expiries: list[str]
    """The options that settled at zero because their underlying had no price."""


def build_statement(ledger: Ledger, end: int, selection: Selection) -> Statement:
    """Return the account up to `end`. Raise `InputError` if it spans a split that the prices lack."""
    securities, log = ledger.securities, ledger.fill_log.get_fills()
    traded = np.flatnonzero(np.bincount(log.securities))
    _validate_splits(securities, log, traded, selection, end)
    resized = ledger.contracts.resized_symbols
    if symbol := next((resized[security] for security in traded.tolist() if security in resized), None):
        emit_warning(f"the multiplier of {symbol!r} changes; the first is used throughout")
    ledger.prices.apply_marks(end)
    curve = ledger.curve.finish(end)
    return Statement(
        securities,
        securities.start,
        end,
        ledger.starting_cash,
        curve.build_frame(curve.grid),
        curve.build_frame(curve.daily_grid),
        _build_fills(ledger, log, end),
        _build_positions(securities, curve),
        _build_profits(ledger, log, end),
        curve.max_drawdown,
        curve.peak_leverage,
        curve.first_ruin_at if ledger.ruined_at is None else ledger.ruined_at,
        sorted(ledger.unpriced_expiries),
    )


def _validate_splits(
    securities: Securities, fills: Fills, traded: Ints, selection: Selection, end: int
) -> None:
    """Raise `InputError` if a split without a price step scaled a position or an order that filled later."""
    if not (snapshot := securities.reference.snapshot) or not len(securities.splits.ex_dates[0]):
        return
    symbols = find_linked_symbols(securities.listing_intervals, securities.list_symbols(traded))
    splits = read_missing_steps(snapshot, selection, end, symbols)
    splits = splits.filter(pl.col("ts") > securities.start, pl.col("instrument").is_in(securities.symbols))
    times = splits["ts"].to_numpy()
    owners = securities.resolve_securities(securities.to_indices(splits["instrument"]), times)
    owners = securities.apply_remaps(owners, times, np.full(len(splits), end))
    for ex_date, error, security in zip(times, splits["error"], owners, strict=True):
        is_earlier = (fills.securities == security) & (fills.order_times < ex_date)
        units, is_before = fills.units[is_earlier], fills.times[is_earlier] < ex_date
        if abs(units[is_before].sum()) > ROUNDING * np.abs(units).sum() or units[~is_before].any():
            raise InputError(error)


def round_shares(splits_of: Securities, securities: Ints, times: Ints, shares: Floats) -> pl.Series:
    """Remove the rounding error of dividing and multiplying by a split factor, such as 29 / 7 * 7."""
    quantities = pl.Series("quantity", shares, nan_to_null=True)
    is_split = splits_of.splits.compute_unit_shares(securities, times, times) != 1
    return (
        quantities.round_sig_figs(_SHARE_DIGITS).zip_with(pl.Series(is_split), quantities)
        if is_split.any()
        else quantities
    )


def _get_traded_symbols(securities: Securities, fills: Fills) -> pl.Series:
    """Return each fill's symbol at its time, given the late renames that were known when it was booked."""
    times = fills.times
    for known_at, effective_at, _, target in securities.remaps:
        is_renamed = (fills.booked_securities == target) & (fills.known_at >= known_at)
        times = np.where(is_renamed & (fills.times >= effective_at), times.clip(known_at), times)
    return securities.get_symbols(fills.booked_securities, times)


def _build_fill_frame(ledger: Ledger, fills: Fills, origins: pl.Expr, end: int) -> pl.DataFrame:
    prices = ledger.securities.scale_premiums(fills.securities, fills.prices, fills.times, end)
    notionals = ledger.holdings.compute_notionals(fills.securities, fills.shares, prices)
    return pl.select(
        order_time=pl.Series(fills.order_times).cast(UTC_NS),
        instrument=_get_traded_symbols(ledger.securities, fills),
        quantity=round_shares(ledger.securities, fills.booked_securities, fills.times, fills.shares),
        fill_time=pl.Series(fills.times).cast(UTC_NS),
        price=fills.prices,
        fee=fills.fees,
        origin=origins,
        order=fills.orders,
        security=fills.securities,
        units=fills.units,
        cost=fills.costs,
        notional=np.abs(notionals, out=notionals),
    )


def _build_fills(ledger: Ledger, log: Fills, end: int) -> pl.DataFrame:
    fills = _build_fill_frame(ledger, log, pl.lit("order", ORIGINS), end)
    if ledger.closing_fills:
        rows = [(*fill.notice, fill.units, fill.cost) for fill in ledger.closing_fills]
        times, securities, origins, shares, prices, units, costs = map(np.array, zip(*rows, strict=True))
        orders, fees = np.full(len(rows), -1), np.zeros(len(rows))
        closings = Fills(
            times, orders, times, times, securities, securities, shares, prices, fees, units, costs
        )
        fills = pl.concat(
            [fills, _build_fill_frame(ledger, closings, pl.lit(pl.Series(origins, dtype=ORIGINS)), end)]
        )
    is_in_order = is_sorted(log.times) and not ledger.closing_fills
    return fills if is_in_order else fills.sort("fill_time", maintain_order=True)


def _build_positions(securities: Securities, curve: EquityCurve) -> pl.DataFrame:
    times, held, units, unit_prices, values, is_stale = curve.positions.get_columns()
    shares = units * securities.splits.compute_unit_shares(held, times, times)
    prices = unit_prices / securities.compute_unit_prices(held, np.ones(len(held)), times, times)
    return pl.select(
        time=pl.Series(times).cast(UTC_NS),
        instrument=securities.get_symbols(held, times),
        quantity=round_shares(securities, held, times, shares),
        price=pl.Series(prices).round_sig_figs(_SHARE_DIGITS),
        value=values,
        is_stale=is_stale,
    ).sort("time", "instrument", maintain_order=True)


def _build_profits(ledger: Ledger, log: Fills, end: int) -> pl.DataFrame:
    holdings, count = ledger.holdings, len(ledger.securities)
    securities = np.arange(count)
    frame = pl.select(
        security=securities,
        instrument=ledger.securities.get_symbols(securities, np.full(count, end)),
        profit=holdings.exposures * ledger.prices.unit_prices - holdings.costs,
        fees=np.bincount(log.securities, log.fees, count).astype(np.float64),
        dividends=ledger.payments.sum_paid(is_funding=False),
        funding=ledger.payments.sum_paid(is_funding=True),
        borrow_cost=ledger.borrow_costs.copy(),
    )
    income = pl.col("dividends") + pl.col("funding") - pl.col("fees") - pl.col("borrow_cost")
    is_traded = (np.bincount(log.securities, minlength=count) > 0) | (ledger.borrow_costs != 0)
    return frame.with_columns(pl.col("profit") + income).filter(is_traded)
