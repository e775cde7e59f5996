"""The ledger: cash and positions, which at each time reflect only what was known by then.

An instant has two phases. Before its fills come splits, renames and payments. After them, and so only once
the clock has moved on, come delistings, expiries and liquidation. A late event restates the account from its
`available_at` on.
"""

import math

import numpy as np

from replay.arrays import Floats, Ints, Mask, resize_array
from replay.backtest.ledger.bar_lengths import BarLengths
from replay.backtest.ledger.contracts import Contracts
from replay.backtest.ledger.curve import EquityCurve, TimeGrid
from replay.backtest.ledger.fill_log import ClosingFill, FillLog, Fills
from replay.backtest.ledger.holdings import Holdings
from replay.backtest.ledger.notices import Closing, Notice, Remap, Rename, Ruin, Split
from replay.backtest.ledger.payments import Payments
from replay.backtest.ledger.prices import Marks, PriceTable, merge_marks, read_marks
from replay.backtest.ledger.settlement import compute_intrinsic_value
from replay.backtest.ledger.time_queue import TimeQueue
from replay.backtest.securities import Securities
from replay.errors import InputError
from replay.reference.event_prices import PRICE_KINDS
from replay.reference.validity import NEVER
from replay.times import DAY, EARLIEST, MINUTE, to_text

_DAYS_PER_YEAR = 365


class Ledger:
    """Call `advance_to_time` whenever the clock reaches `next_time`. Every `now` must be before that."""

    # Each fill reads these, and Python looks attributes up slowly once a dictionary has over 30.
    __slots__ = "__dict__", "cash", "curve", "fill_log", "holdings", "next_time", "prices", "securities"

    def __init__(
        self,
        securities: Securities,
        grid: TimeGrid,
        holdings: Holdings,
        bar_lengths: BarLengths,
        cash: float,
        haircut: float,
        borrow_rate: float,
        ruin_check_at: int = NEVER,
    ) -> None:
        self.holdings, self._haircut, self._borrow_rate = holdings, haircut, borrow_rate
        self.starting_cash = self.cash = cash
        self.prices, self._mark_prices = PriceTable(), PriceTable()
        self.bar_lengths = bar_lengths
        self.curve = EquityCurve(cash, grid, self.prices.changes, self.bar_lengths)
        self.fill_log = FillLog()
        self.closing_fills: list[ClosingFill] = []
        self.unpriced_expiries = set[str]()
        self.ruined_at: int | None = None
        self.ruin_check_at = ruin_check_at
        """The time at which the account is liquidated, if its equity is then at or below zero."""
        self.borrow_costs = np.zeros(0)
        self._has_fixed_terms = np.zeros(0, np.bool_)
        self._currency: tuple[str, str] | None = None
        self._notices: list[Notice] = []
        self._late_closings = TimeQueue.create_empty(np.int64)
        self._borrow_due_at = (securities.start // DAY + 1) * DAY if borrow_rate else NEVER
        self._load_securities(securities, securities.start - 1)
        self.payments = Payments(securities)
        self.next_time = self._open_at = self._close_at = NEVER
        self._schedule_next_stop(securities.start)

    def _load_securities(self, securities: Securities, now: int) -> None:
        """Queue the changes of `securities` after `now`. The earlier ones have been applied, or are moot."""
        self.securities, self.contracts, count = securities, Contracts(securities), len(securities)
        self.holdings.resize(self.contracts.default_multipliers)
        for table in (self.prices, self._mark_prices, self.curve, self.bar_lengths):
            table.resize(count)
        self.borrow_costs = resize_array(self.borrow_costs, count)
        self._has_fixed_terms = resize_array(self._has_fixed_terms, count)
        self._splits, self._late_splits = (
            TimeQueue(*securities.splits.changes),
            TimeQueue(*securities.splits.late_splits),
        )
        self._renames = TimeQueue(*securities.symbol_changes[1:])
        self._remaps = TimeQueue(securities.remapped_at, np.arange(len(securities.remaps)))
        self._delistings = TimeQueue(securities.delisted_at, np.arange(count))
        for queue in (self._splits, self._late_splits, self._renames, self._remaps):
            queue.pop_until(now)
        self._delistings.pop_until(now - 1)
        self._apply_contract_changes(now)

    def add_marks(self, marks: Marks, now: int) -> None:
        """Add prices, each of which counts from its `known_at` on."""
        self.prices.add_marks(marks, self.securities, now)
        if now - self.curve.evaluated_until > MINUTE:
            self.curve.evaluate_until(now - 1)

    def add_mark_prices(self, marks: Marks, now: int) -> None:
        """Add a venue's mark prices, which only funding uses."""
        self._mark_prices.add_marks(marks, self.securities, now)
        self._mark_prices.changes.pop_until(now)

    def add_fills(self, fills: Fills, now: int) -> None:
        """Book `fills`, which became known since the last stop, and set their `units` and `costs`."""
        positions = self._add_to_holdings(fills, fills.known_at)
        balances = np.append(self.cash, -(fills.costs + fills.fees)).cumsum()
        self.cash = balances.item(-1)
        self._log_fills(fills, *positions, balances[1:])
        self._settle_late_fills(fills.securities, now)

    def _log_fills(self, fills: Fills, exposures: Floats, units: Floats, balances: Floats) -> None:
        """Record `fills`, with the exposure, the units held and the cash balance after each."""
        self.fill_log.extend(*fills)
        self.curve.position_changes.extend(fills.known_at, fills.securities, exposures, units)
        self.curve.cash_changes.extend(fills.known_at, balances)

    def _add_to_holdings(self, fills: Fills, known_at: Ints | int) -> tuple[Floats, Floats]:
        """Set the `units` and `costs` of `fills`, and return the exposure and the units held after each."""
        unit_shares = self.securities.splits.compute_unit_shares(fills.securities, fills.times, known_at)
        prices = self.securities.scale_premiums(fills.securities, fills.prices, fills.times, known_at)
        exposures, units, fills.costs[:] = self.holdings.add_fills(
            fills.securities, fills.shares, prices, unit_shares
        )
        fills.units[:] = fills.shares / unit_shares
        self.payments.add_fills(fills.known_at, fills.securities, fills.times, fills.units, fills.prices)
        return exposures, units

    def _settle_late_fills(self, securities: Ints, now: int) -> None:
        """Pay what accrued before the fills were known, and close those of delisted `securities`."""
        self._settle_payments(now)
        if len(delisted := securities[self.securities.delisted_at[securities] < now]):
            self._late_closings.extend(np.full(len(delisted), now), delisted)
            self._schedule_next_stop(now)

    def reprice_fills(self, rows: Ints, prices: Floats, fees: Floats, now: int) -> None:
        fills = self.fill_log.get_fills()
        self._add_cash(float((fills.fees[rows] - fees).sum()), now)
        fills.prices[rows], fills.fees[rows] = prices, fees
        self._restate_positions(np.unique(fills.securities[rows]), now)
        self._settle_payments(now)

    def validate_currency(self, security: int) -> None:
        """Raise `InputError` if `security` has another currency than the first one that was validated."""
        if (currency := self.contracts.currencies.get(security)) is None:
            return
        if self._currency is None or currency != self._currency[0]:
            symbol = self.securities.get_first_symbol(security)
            if self._currency:
                raise InputError(
                    f"{symbol} is quoted in {currency} and {self._currency[1]} in {self._currency[0]}, "
                    "but an account has one currency; trade them in separate runs"
                )
            self._currency = currency, symbol

    def get_equity(self, now: int) -> float:
        self.prices.apply_marks(now)
        return self.cash + float(self.holdings.compute_sorted_values(self.prices.unit_prices).sum())

    def compute_unit_shares(self, securities: Ints, now: int) -> Floats:
        return self.securities.splits.compute_unit_shares(securities, np.full(len(securities), now), now)

    def size_weights(self, securities: Ints, weights: Floats, now: int) -> Floats:
        """Return the shares that are worth `weights` of equity. NaN is for a price that cannot size one."""
        amounts = weights * max(self.get_equity(now), 0.0)
        prices = self.prices.unit_prices[securities] / self.compute_unit_shares(securities, now)
        is_usable = (prices > 0) & ~self._is_stale(securities, now)
        # A weight specifies an amount of money, which a later multiplier must not rescale.
        self._has_fixed_terms[securities[is_usable & (weights != 0)]] = True
        notionals = self.holdings.compute_notionals(securities, 1.0, prices)
        return np.divide(amounts, notionals, out=np.where(weights == 0, 0.0, np.nan), where=is_usable)

    def _is_stale(self, securities: Ints, now: int) -> Mask:
        return self.prices.priced_at[securities] < now - self.bar_lengths.compute_timeouts(securities, now)

    def explain_price(self, security: int, now: int) -> str:
        """Return why `size_weights` could not use the price of `security`."""
        price, time = self.prices.prices.item(security), self.prices.priced_at.item(security)
        if time == EARLIEST:
            return "no price known at the order's time"
        if self._is_stale(np.array([security]), now).item():
            return f"the last price is stale: {price:g} on {to_text(time)[:10]}"
        return f"a weight needs a positive price, and the last is {price:g}"

    def advance_to_time(self, time: int) -> list[Notice]:
        """Apply everything before the fills of `time`, and return the changes that affect open orders."""
        while (now := self.next_time) <= time:
            if self._close_at < now:
                self._close_instant(self._close_at)
            if self._open_at <= now and self.ruined_at is None:
                self._open_instant(now)
            self._schedule_next_stop(now)
        notices, self._notices = self._notices, []
        return notices

    def _schedule_next_stop(self, now: int) -> None:
        closing_queues = self._delistings, self._late_closings
        self._close_at = min(self.ruin_check_at, *map(TimeQueue.get_next_time, closing_queues))
        opening_queues = self._splits, self._renames, self._remaps, self.contracts.changes
        times = self._borrow_due_at, self.payments.get_next_time()
        self._open_at = min(*times, *map(TimeQueue.get_next_time, opening_queues))
        self.next_time = min(self._open_at, self._close_at + 1) if self.ruined_at is None else NEVER

    def _sort_by_symbol(self, securities: Ints, now: int) -> list[int]:
        """Return an order that a run shares with its replay, in which securities may have other indices."""
        if len(securities) > 1:
            symbols = self.securities.get_symbols(securities, np.full(len(securities), now))
            securities = securities[symbols.arg_sort().to_numpy()]
        ordered: list[int] = securities.tolist()
        return ordered

    def _add_cash(self, amount: float, time: int) -> None:
        if amount:
            self.cash += amount
            self.curve.cash_changes.append(time, self.cash)

    def _open_instant(self, now: int) -> None:
        self.prices.apply_marks(now)
        changed = [*self._late_splits.pop_until(now)[1:], *self._apply_contract_changes(now)]
        for due in self._remaps.pop_until(now)[1:]:
            changed += [self._apply_remap(Remap(*self.securities.remaps[index])) for index in due.tolist()]
        for queue, notice_type in ((self._splits, Split), (self._renames, Rename)):
            for due in queue.pop_until(now)[1:]:
                self._notices += [notice_type(now, security) for security in self._sort_by_symbol(due, now)]
        if changed:
            self._restate_positions(np.unique(np.concatenate(changed)), now)
        if self.payments.get_next_time() <= now and len(
            rows := self.payments.accrue_payments(now, self.holdings.get_units)
        ):
            self._mark_prices.apply_marks(now)
            funded, tables = self.payments.securities[rows], (self.prices, self._mark_prices)
            self.payments.set_prices(
                rows, *((table.priced_at[funded], table.prices[funded]) for table in tables)
            )
        self._settle_payments(now)
        if self._borrow_due_at <= now:
            self._charge_borrow_cost(now)

    def _apply_contract_changes(self, now: int) -> list[Ints]:
        """Return the securities whose terms changed."""
        if not (due := self.contracts.changes.pop_until(now)):
            return []
        _, securities, multipliers, is_inverse = (column[~self._has_fixed_terms[due[1]]] for column in due)
        self.holdings.multipliers[securities], self.holdings.is_inverse[securities] = multipliers, is_inverse
        return [securities]

    def _apply_remap(self, remap: Remap) -> Ints:
        fills = self.fill_log.get_fills()
        is_in_range = (fills.order_times >= remap.effective_at) & (fills.order_times < remap.time)
        fills.securities[(fills.securities == remap.source) & is_in_range] = remap.target
        self.prices.copy_if_newer(remap.source, remap.target, remap.effective_at)
        self._notices.append(remap)
        return np.array([remap.source, remap.target])

    def _restate_positions(self, securities: Ints, now: int) -> None:
        """Rebuild the positions in `securities` from their fills, as known at `now`."""
        self.prices.apply_marks(now)
        self._set_prices(
            securities, self.prices.priced_at[securities], self.prices.prices[securities], now, now
        )
        refund = self.holdings.reset(securities)
        self.payments.reset_securities(securities)
        log = self.fill_log.get_fills()
        rows = np.flatnonzero(np.isin(log.securities, securities, kind="table"))
        fills = Fills._make(column[rows] for column in log)
        self._add_to_holdings(fills, now)
        log.units[rows], log.costs[rows] = fills.units, fills.costs
        self._add_cash(refund - math.fsum(self.holdings.costs[securities].tolist()), now)
        positions = self.holdings.exposures[securities], self.holdings.get_units(securities)
        self.curve.position_changes.extend(np.full(len(securities), now), securities, *positions)
        # Restating reopens a position that a delisting closed, so its proceeds are computed again.
        for security in self._sort_by_symbol(securities[self.securities.delisted_at[securities] < now], now):
            closings = [fill for fill in self.closing_fills if fill.notice.security == security]
            for closing in closings:
                closing.units = closing.cost = 0.0
            if (fill := self._close_delisted(security, now, now)) and closings:
                closings[-1].units, closings[-1].cost = fill.units, fill.cost
            elif fill:
                self._report_closing(fill)

    def _set_prices(self, securities: Ints, times: Ints, prices: Floats, now: int, logged_at: int) -> None:
        unit_prices = self.securities.compute_unit_prices(securities, prices, times, now)
        self.prices.set_prices(np.full(len(securities), logged_at), securities, times, prices, unit_prices)

    def _settle_payments(self, now: int) -> None:
        self._add_cash(self.payments.settle_due(now, self._compute_unit_values), now)

    def _compute_unit_values(self, securities: Ints, times: Ints, prices: Floats, now: int) -> Floats:
        """Return the notional of one unit, given share `prices` at `times`."""
        unit_shares = self.securities.splits.compute_unit_shares(securities, times, now)
        return self.holdings.compute_notionals(securities, unit_shares, prices)

    def _charge_borrow_cost(self, now: int) -> None:
        """Charge a day's interest on the short positions, and on negative cash, shared by the long ones."""
        values = self.holdings.exposures * self.prices.unit_prices
        borrowed, long_values = (-values).clip(0), values.clip(0)
        if self.cash < 0 and long_values.any():
            borrowed -= self.cash * long_values / math.fsum(long_values.tolist())
        costs = borrowed * self._borrow_rate / _DAYS_PER_YEAR
        self.borrow_costs += costs
        self._add_cash(-math.fsum(costs.tolist()), now)
        self._borrow_due_at += DAY

    def _close_instant(self, now: int) -> None:
        """Changes are logged just after `now`, since a point of the equity curve comes before them."""
        self.prices.apply_marks(now)
        if self.ruin_check_at <= now:
            self.ruin_check_at = NEVER
            if self._is_ruined(now):
                for security in self._sort_by_symbol(np.flatnonzero(self.holdings.exposures), now):
                    self._report_closing(self._close_position(security, "liquidation", 1.0, now, now + 1))
                self.ruined_at = now
                self._notices.append(Ruin(now))
        for due in (*self._delistings.pop_until(now)[1:], *self._late_closings.pop_until(now)[1:]):
            for security in self._sort_by_symbol(np.unique(due), now):
                if fill := self._close_delisted(security, now, now + 1):
                    self._report_closing(fill)
                else:
                    self._notices.append(Closing(now, security, self._get_closing_origin(security), 0.0, 0.0))

    def _is_ruined(self, now: int) -> bool:
        return self.get_equity(now) <= 0

    def _get_closing_origin(self, security: int) -> str:
        is_expiry = self.securities.delisted_at[security] == self.securities.expires_at[security]
        return "expiry" if is_expiry else "delisting"

    def _close_delisted(self, security: int, now: int, logged_at: int) -> ClosingFill | None:
        """Sell at the last price less the haircut, or settle an option. Return None if it is not held."""
        if not self.holdings.exposures[security]:
            return None
        if (origin := self._get_closing_origin(security)) == "delisting":
            return self._close_position(security, origin, 1 - self._haircut, now, logged_at)
        fills = self.fill_log.get_fills()
        traded_at = int(fills.times[fills.securities == security].max())
        price = compute_intrinsic_value(self.securities, security, traded_at, now, self._read_marks)
        if price is None:
            price = 0.0
            self.unpriced_expiries.add(self.securities.get_first_symbol(security))
        self._set_prices(np.array([security]), np.array([now]), np.array([price]), now, logged_at)
        return self._close_position(security, origin, 1.0, now, logged_at)

    def _close_position(
        self, security: int, origin: str, factor: float, now: int, logged_at: int
    ) -> ClosingFill:
        """Close a position at `factor` times its last price."""
        unit_price = self.prices.unit_prices.item(security) * factor
        unit_shares = self.compute_unit_shares(np.array([security]), now).item()
        units, cost = self.holdings.close(security, unit_price)
        self._add_cash(-cost, logged_at)
        self.curve.position_changes.append(logged_at, security, 0.0, 0.0)
        price = (
            unit_price
            / self.securities.compute_unit_prices(
                np.array([security]), np.ones(1), np.array([now]), now
            ).item()
        )
        return ClosingFill(Closing(now, security, origin, units * unit_shares, price), units, cost)

    def _report_closing(self, fill: ClosingFill) -> None:
        self.closing_fills.append(fill)
        self._notices.append(fill.notice)

    def _read_marks(self, selected: Ints, start: int, end: int) -> Marks:
        """Return marks that include those of the `selected` securities available in (`start`, `end`]."""
        return merge_marks(read_marks(self.securities, selected, PRICE_KINDS, start, end))
