"""Dividends and funding, which accrue on the position at `ts` and are paid once the amount is known."""

import math
from collections.abc import Callable

import numpy as np
import polars as pl

from replay.arrays import Floats, Ints, Mask
from replay.backtest.ledger.time_queue import TimeQueue
from replay.backtest.securities import Securities
from replay.reference.timeline import KeyedTimeline
from replay.times import DAY, EARLIEST, LATEST

type TimedPrices = tuple[Ints, Floats]
"""The times of some prices, and the prices."""


def build_payment_intervals(securities: Securities) -> pl.DataFrame:
    """Return dividends and funding as validity intervals, with the `rate` that a long position earns."""
    funding = securities.reference.compute_intervals("funding", securities.end)
    funding = funding.filter(pl.col("ts") > securities.start, pl.col("instrument").is_in(securities.symbols))
    funding = securities.assign_securities(funding).with_columns(-pl.col("rate"), is_funding=True)
    # The prices known at the start of an ex-date still include the dividend.
    since = pl.max_horizontal("since", pl.col("ts") + 1)
    dividends = securities.dividends.with_columns(rate="amount", since=since, is_funding=False)
    return pl.concat([funding, dividends.select(funding.columns)])


class Payments:
    """One row for each revision of a dividend or a rate. A later one reverses the earlier payment."""

    def __init__(self, securities: Securities) -> None:
        intervals = build_payment_intervals(securities)
        self.securities, self.times, self._since, self._until, self._rates, self.is_funding = (
            intervals[name].to_numpy() for name in ("security", "ts", "since", "until", "rate", "is_funding")
        )
        indices = np.arange(len(intervals))
        self._position_units, self._paid = np.zeros((2, len(intervals)))
        # A dividend is per share, and a split of the same day comes after it.
        self._prices, self._priced_at = np.ones(len(intervals)), self.times - 1
        self._accepts_fill_price = np.zeros(len(intervals), np.bool_)
        self._by_security = KeyedTimeline(self.securities, self.times, indices)
        self._accruals = TimeQueue(self.times, indices)
        self._revisions = TimeQueue(np.append(self._since, self._until), np.tile(indices, 2))
        self._changed: list[Ints] = []
        self._accrued_until = -LATEST
        self.last_accrued_at = np.full(len(securities), EARLIEST)
        """By security: the latest `ts` that has passed. An earlier fill has to be passed to `add_fills`."""

    def get_next_time(self) -> int:
        return min(self._accruals.get_next_time(), self._revisions.get_next_time())

    def sum_paid(self, is_funding: bool) -> Floats:
        """Return the net cash received, by security."""
        weights = self._paid * (self.is_funding == is_funding)
        return np.bincount(self.securities, weights, len(self.last_accrued_at)).astype(np.float64)

    def accrue_payments(self, now: int, get_units: Callable[[Ints], Floats]) -> Ints:
        """Record the positions for the payments up to `now`. Return the funding rows, which need prices."""
        self._accrued_until = now
        times, rows = self._accruals.pop_until(now) or (self.times[:0], self.times[:0])
        self._position_units[rows] = get_units(self.securities[rows])
        self.last_accrued_at[self.securities[rows]] = times
        funding_rows: Ints = rows[self.is_funding[rows]]
        return funding_rows

    def set_prices(self, rows: Ints, last_prices: TimedPrices, mark_prices: TimedPrices) -> None:
        """Price the funding `rows` at the mark price, unless that is over a day older than the last price."""
        has_mark = (mark_prices[0] > EARLIEST) & (mark_prices[0] >= last_prices[0] - DAY)
        self._priced_at[rows] = np.where(has_mark, mark_prices[0], last_prices[0])
        self._prices[rows] = np.where(has_mark, mark_prices[1], last_prices[1])
        self._accepts_fill_price[rows] = ~has_mark

    def copy_prices(self, rows: Ints, previous: Payments) -> None:
        """Give the funding `rows` the prices that `previous` has for the same security and `ts`."""
        old_rows = np.flatnonzero(previous.is_funding)
        old = pl.DataFrame(
            {"key": previous.securities[old_rows], "ts": previous.times[old_rows], "old": old_rows}
        )
        new = pl.DataFrame({"key": self.securities[rows], "ts": self.times[rows], "new": rows})
        pairs = new.join(old, ["key", "ts"])
        rows, old_rows = pairs["new"].to_numpy(), pairs["old"].to_numpy()
        self._prices[rows], self._priced_at[rows] = previous._prices[old_rows], previous._priced_at[old_rows]
        self._accepts_fill_price[rows] = previous._accepts_fill_price[old_rows]

    def reset_securities(self, securities: Ints) -> None:
        """Clear the recorded positions in `securities`, before their fills are added again."""
        _, rows = self._find_rows_since(securities, np.full(len(securities), -LATEST))
        self._position_units[rows] = 0
        self._changed.append(rows)

    def add_fills(self, known_at: Ints, securities: Ints, times: Ints, units: Floats, prices: Floats) -> None:
        """Accrue the payments that have passed since each fill's time."""
        if not len(late := np.flatnonzero(times < self.last_accrued_at[securities])):
            return
        indices, rows = self._find_rows_since(securities[late], times[late])
        fills = late[indices]
        np.add.at(self._position_units, rows, units[fills])
        # The print of a fill that was not yet known at `ts` is a later price than the recorded one.
        is_newer: Mask = self._accepts_fill_price[rows] & (known_at[fills] >= self.times[rows])
        is_newer &= times[fills] > self._priced_at[rows]
        self._prices[rows[is_newer]] = prices[fills[is_newer]]
        self._priced_at[rows[is_newer]] = times[fills[is_newer]]
        self._changed.append(rows)

    def _find_rows_since(self, securities: Ints, times: Ints) -> tuple[Ints, Ints]:
        return self._by_security.find_between(securities, times, np.full(len(times), self._accrued_until))

    def settle_due(self, now: int, compute_unit_values: Callable[[Ints, Ints, Floats, int], Floats]) -> float:
        """Return the change in cash since the last call."""
        changed, self._changed = [*self._changed, *self._revisions.pop_until(now)[1:]], []
        if not changed:
            return 0.0
        rows = np.unique(np.concatenate(changed))
        values = compute_unit_values(self.securities[rows], self._priced_at[rows], self._prices[rows], now)
        is_current = (self._since[rows] <= now) & (now < self._until[rows])
        amounts = self._position_units[rows] * values * self._rates[rows] * is_current
        change, self._paid[rows] = math.fsum((amounts - self._paid[rows]).tolist()), amounts
        return change
