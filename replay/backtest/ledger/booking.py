"""Drives the ledger with the orders of `backtest`, whose fill times and prices are known in advance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from replay.arrays import Floats, Ints
from replay.backtest.ledger.account import Ledger
from replay.backtest.ledger.bar_lengths import BarLengths
from replay.backtest.ledger.curve import TimeGrid
from replay.backtest.ledger.fill_log import Fills
from replay.backtest.ledger.holdings import ROUNDING, Holdings
from replay.backtest.ledger.mark_spool import MarkSpool, iter_mark_chunks
from replay.backtest.ledger.notices import Remap
from replay.backtest.ledger.prices import read_funding_mark_prices
from replay.backtest.ledger.statement import ORIGINS, Statement, build_statement
from replay.backtest.ledger.time_queue import TimeQueue
from replay.backtest.memory import release_free_memory
from replay.backtest.securities import Securities
from replay.kinds import UTC_NS
from replay.reference.validity import NEVER
from replay.scan.selection import Selection
from replay.times import EARLIEST

CHUNK_ROWS = 100_000
"""Processing all orders or marks at once would raise peak memory."""


@dataclass
class Blotter:
    """All orders, by index. Those from `count` on close the others after a hold."""

    count: int
    times: Ints
    securities: Ints
    quantities: Floats
    """Shares at the order's time or, after a hold, at the opening fill. NaN for a weight not yet sized."""
    fill_times: Ints
    """`NEVER` for an order that never fills."""
    known_at: Ints
    """When the print that fills it became known."""
    prices: Floats
    weights: Floats | None = None
    repricings: TimeQueue | None = None
    """The times at which late prints changed a VWAP, with the orders and their new prices."""
    expires_at: Ints | None = None
    """The last time at which each order could fill."""

    def get_sizing_times(self, orders: Ints) -> Ints:
        if self.count == len(self.times):
            return self.times[orders]
        return np.where(orders < self.count, self.times[orders], self.fill_times[orders - self.count])


class _BatchLedger(Ledger):
    def _is_ruined(self, now: int) -> bool:
        """The only check is at the ruin that an earlier pass found, so rounding must not reverse it."""
        return True


class Booking:
    """One pass over a blotter. It sizes the weights, and books each fill when it becomes known."""

    def __init__(self, ledger: Ledger, blotter: Blotter, fee_bps: float) -> None:
        self._ledger, self._securities, self._fee_bps = ledger, ledger.securities, fee_bps
        self.blotter = blotter = (
            replace(blotter, prices=blotter.prices.copy()) if blotter.repricings else blotter
        )
        self.order_securities = blotter.securities.copy() if self._securities.remaps else blotter.securities
        """Each order's security, as last known."""
        self.unsized_reasons: dict[int, str] = {}
        """By the index of each weight that could not be sized."""
        self.statement: Statement
        self._fills = TimeQueue(blotter.known_at, np.arange(len(blotter.times)))
        weighted = np.arange(0 if blotter.weights is None else len(blotter.times))
        self._rebalances, self._pending = TimeQueue(blotter.times[weighted], weighted), weighted[:0]
        self._repricings = TimeQueue(*(blotter.repricings or TimeQueue.create_empty()).get_columns())
        self._late_fill_times = TimeQueue(self._find_late_fill_times())

    def _find_late_fill_times(self) -> Ints:
        """Return when the fills become known that a payment or a delisting has overtaken."""
        blotter, payment_times = self.blotter, np.unique(self._ledger.payments.times)
        is_late = blotter.known_at > self._securities.delisted_at[blotter.securities]
        if len(payment_times):
            first, stop = (
                payment_times.searchsorted(times, side="right")
                for times in (blotter.fill_times, blotter.known_at)
            )
            is_late |= first < stop
        return np.unique(blotter.known_at[is_late])

    def run(self, marks: Sequence[MarkSpool]) -> int | None:
        """Run to the end, or until an unexpected ruin is found, whose time is then returned."""
        ledger, now, end = self._ledger, EARLIEST, self._securities.end
        for until, chunk in iter_mark_chunks(marks, end, CHUNK_ROWS):
            ledger.add_marks(chunk, now)
            for times, step_ns in ledger.bar_lengths.group_by_check_step(chunk.securities, chunk.known_at):
                ledger.curve.add_check_times(times, step_ns)
            if ledger.curve.first_ruin_at is not None and ledger.ruined_at is None:
                return ledger.curve.first_ruin_at
            queues = self._rebalances, self._repricings, self._late_fill_times
            while now < until and ledger.ruined_at is None:
                now = min(ledger.next_time, until, *map(TimeQueue.get_next_time, queues))
                self._apply_instant(now)
            now = until
        ledger.prices.apply_marks(end)
        ledger.curve.evaluate_until(end - 1)
        return ledger.curve.first_ruin_at if ledger.ruined_at is None else None

    def _apply_instant(self, now: int) -> None:
        self._book_fills(now - 1)
        for notice in self._ledger.advance_to_time(now):
            if isinstance(notice, Remap):
                times = self._get_opening_times(np.arange(len(self.order_securities)))
                is_in_range = (times >= notice.effective_at) & (times < notice.time)
                self.order_securities[(self.order_securities == notice.source) & is_in_range] = notice.target
        if self._ledger.ruined_at is None:
            self._late_fill_times.pop_until(now)
            self._book_fills(now)
            self._apply_repricings(now)
            self._apply_rebalances(now)

    def _get_opening_times(self, orders: Ints) -> Ints:
        """An order that closes a hold follows the one that opened it through a late rename."""
        return self.blotter.times[orders % max(self.blotter.count, 1)]

    def compute_shares(self, orders: Ints, times: Ints, known_at: Ints | int) -> Floats:
        """Return the quantities of `orders`, adjusted for the splits up to `times` known at `known_at`."""
        securities, compute_unit_shares = (
            self.order_securities[orders],
            self._securities.splits.compute_unit_shares,
        )
        before = compute_unit_shares(securities, self.blotter.get_sizing_times(orders), known_at)
        return self.blotter.quantities[orders] * (compute_unit_shares(securities, times, known_at) / before)

    def _compute_fees(
        self, securities: Ints, shares: Floats, prices: Floats, times: Ints, known_at: Ints | int
    ) -> Floats:
        prices = self._securities.scale_premiums(securities, prices, times, known_at)
        return (
            np.abs(self._ledger.holdings.compute_notionals(securities, shares, prices))
            * self._fee_bps
            / 10_000
        )

    def _book_fills(self, until: int) -> None:
        blotter = self.blotter
        while due := self._fills.pop_until(until, CHUNK_ROWS):
            known_at, orders = due
            if blotter.count < len(blotter.times):
                opening = orders[orders < blotter.count]
                shares = self.compute_shares(opening, blotter.fill_times[opening], blotter.known_at[opening])
                blotter.quantities[opening + blotter.count] = -shares
            if blotter.weights is not None:
                is_traded = np.abs(blotter.quantities[orders]) > 0
                known_at, orders = known_at[is_traded], orders[is_traded]
            securities, times, prices = (
                self.order_securities[orders],
                blotter.fill_times[orders],
                blotter.prices[orders],
            )
            shares = self.compute_shares(orders, times, known_at)
            keys = (
                known_at,
                orders,
                self._get_opening_times(orders),
                times,
                securities,
                securities,
            )
            amounts = shares, prices, self._compute_fees(securities, shares, prices, times, known_at)
            self._ledger.add_fills(
                Fills(*keys, *amounts, np.empty(len(orders)), np.empty(len(orders))), until
            )

    def _apply_repricings(self, now: int) -> None:
        if due := self._repricings.pop_until(now):
            self.blotter.prices[due[1]], fills = due[2], self._ledger.fill_log.get_fills()
            rows = np.flatnonzero(np.isin(fills.orders, due[1], kind="table"))
            prices = self.blotter.prices[fills.orders[rows]]
            fees = self._compute_fees(
                fills.securities[rows], fills.shares[rows], prices, fills.times[rows], now
            )
            self._ledger.reprice_fills(rows, prices, fees, now)

    def _apply_rebalances(self, now: int) -> None:
        """Size the weights due at `now`. Pending orders count as filled, so that none is duplicated."""
        blotter, ledger = self.blotter, self._ledger
        if blotter.weights is None or not (due := self._rebalances.pop_until(now)):
            return
        orders, pending = due[1], self._pending[blotter.known_at[self._pending] > now]
        is_open = self._securities.delisted_at[self.order_securities[pending]] >= now
        if blotter.expires_at is not None:
            is_open &= blotter.expires_at[pending] >= now
        pending, securities = pending[is_open], self.order_securities[orders]
        pending_shares = self.compute_shares(pending, np.full(len(pending), now), now)
        ordered = np.bincount(self.order_securities[pending], pending_shares, len(self._securities))[
            securities
        ]
        held = ledger.holdings.get_units(securities) * ledger.compute_unit_shares(securities, now)
        targets = ledger.size_weights(securities, blotter.weights[orders], now)
        changes = targets - (held + ordered)
        # A rounding error must not create an order.
        changes[np.abs(changes) <= ROUNDING * np.maximum(np.abs(targets), np.abs(held))] = 0
        blotter.quantities[orders] = changes
        self._pending = np.append(pending, orders[np.abs(changes) > 0])
        for order in orders[np.isnan(changes)].tolist():
            self.unsized_reasons[order] = ledger.explain_price(self.order_securities.item(order), now)

    def finish(self, selection: Selection) -> None:
        blotter, ledger = self.blotter, self._ledger
        del self._fills
        if ledger.ruined_at is not None:
            is_dropped = blotter.known_at > ledger.ruined_at
            blotter.fill_times = np.where(is_dropped, NEVER, blotter.fill_times)
        # The fill log has these columns now.
        blotter.known_at, blotter.prices = np.zeros(0, np.int64), np.zeros(0)
        release_free_memory()
        self.statement = build_statement(ledger, self._securities.end, selection)
        del self._ledger
        if blotter.count < len(blotter.times):
            fills, order = self.statement.fills, pl.col("order")
            order_times = pl.Series(blotter.times[fills["order"].to_numpy()]).cast(UTC_NS)
            fills = fills.with_columns(
                order_time=pl.when(order >= blotter.count).then(order_times).otherwise("order_time"),
                origin=pl.when(order >= blotter.count).then(pl.lit("hold", ORIGINS)).otherwise("origin"),
            )
            self.statement = replace(self.statement, fills=fills)


def book_orders(
    securities: Securities,
    blotter: Blotter,
    marks: Sequence[MarkSpool],
    selection: Selection,
    grid: TimeGrid,
    bar_lengths: BarLengths,
    *,
    cash: float,
    fee_bps: float = 0.0,
    haircut: float = 0.0,
    borrow_rate: float = 0.0,
) -> Booking:
    """Return the finished booking."""
    mark_prices = read_funding_mark_prices(securities, securities.end)

    def start_booking(ruin_at: int) -> Booking:
        holdings = Holdings(tracks_entry_prices=False)
        ledger = _BatchLedger(securities, grid, holdings, bar_lengths, cash, haircut, borrow_rate, ruin_at)
        ledger.fill_log.reallocate_columns(len(blotter.times))
        for security in np.flatnonzero(np.bincount(blotter.securities)).tolist():
            ledger.validate_currency(security)
        ledger.add_mark_prices(mark_prices, EARLIEST)
        return Booking(ledger, blotter, fee_bps)

    # Equity is evaluated in bulk after the fills, so a ruin takes a second pass, which stops at it.
    booking, quantities = start_booking(NEVER), blotter.quantities
    if blotter.weights is not None or blotter.count < len(blotter.times):
        quantities = quantities.copy()
    if (ruin_at := booking.run(marks)) is not None:
        blotter = replace(blotter, quantities=quantities)
        booking = start_booking(ruin_at)
        booking.run(marks)
    booking.finish(selection)
    return booking
