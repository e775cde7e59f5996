"""The equity curve, drawdown, leverage and daily positions, computed in bulk from the ledger's logs."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from replay.arrays import Floats, Ints, Mask, mark_run_starts, resize_array
from replay.backtest.ledger.bar_lengths import BarLengths
from replay.backtest.ledger.time_queue import TimeQueue
from replay.backtest.securities import Securities
from replay.calendars import Calendar, get_venue
from replay.errors import InputError
from replay.kinds import UTC_NS
from replay.reference.validity import NEVER
from replay.times import DAY, EARLIEST

MAX_EQUITY_POINTS = 1_000_000
_CHUNK_CELLS = 2**17
_SEARCH_COST = 8
"""A binary search takes as long as rounding this many times."""


def get_day_calendar(calendars: Iterable[Calendar]) -> Calendar:
    """Return the calendar whose midnights end the days: the venues' if they share a zone, else UTC's."""
    zones = {calendar.zone: calendar for calendar in calendars}
    return next(iter(zones.values())) if len(zones) == 1 else Calendar()


@dataclass(frozen=True)
class TimeGrid:
    """The times of the equity curve, which are `start` and then `step_ns` apart."""

    calendar: Calendar
    start: int
    step_ns: int

    @classmethod
    def from_symbols(cls, securities: Securities, symbols: Iterable[str], step_ns: int) -> Self:
        """Days end at the midnight of the venues of `symbols` if they share a zone, else at UTC's."""
        calendars = map(securities.reference.get_calendar, sorted(set(map(get_venue, symbols))))
        return cls(get_day_calendar(calendars), securities.start, step_ns)

    def list_times(self, after: int, until: int) -> Ints:
        """Return the times in (`after`, `until`]."""
        if (count := (until - after) // self.step_ns) > MAX_EQUITY_POINTS:
            raise InputError(f"the equity curve has {count:,} points, and the limit is {MAX_EQUITY_POINTS:,}")
        if self.step_ns % DAY:
            times = np.arange(after // self.step_ns, until // self.step_ns + 1) * self.step_ns
        else:
            start_day, first_day, last_day = self.calendar.to_day(np.array([self.start, after, until]))
            days = np.arange(first_day, last_day + 1)
            times = self.calendar.to_midnight(days[(days - start_day) % (self.step_ns // DAY) == 0])
        times = np.append(self.start, times[times > self.start])
        return times[(times > after) & (times <= until)]


def compute_valuation_times(securities: Securities, grid: TimeGrid, *other_times: Ints) -> Ints:
    """Return the times at which the ledger needs each security's latest price, besides each bar close."""
    start, end = securities.start, securities.end
    funding_times = securities.reference.revisions["funding"]["ts"].to_numpy()
    changes = securities.delisted_at, securities.remapped_at, funding_times, *other_times
    days = TimeGrid(grid.calendar, start, DAY).list_times(start, end)
    times = np.unique(np.concatenate([grid.list_times(start - 1, end), days, [end], *changes]))
    return times[(times >= start) & (times <= end)]


def find_step_ends(times: Ints, step_ns: int) -> tuple[Ints, Ints]:
    """Return the distinct multiples of `step_ns` that the sorted `times` round up to, and each one's stop."""
    if len(times) and (times.item(-1) - times.item(0)) // step_ns < len(times) // _SEARCH_COST:
        ends = np.arange(-(-times.item(0) // step_ns), -(-times.item(-1) // step_ns) + 1) * step_ns
        stops = times.searchsorted(ends, side="right")
        is_distinct = mark_run_starts(stops)
        return ends[is_distinct], stops[is_distinct]
    steps = -(-times // step_ns)
    starts = np.flatnonzero(mark_run_starts(steps))
    return steps.take(starts) * step_ns, np.append(starts, len(times))[1:]


class EquityCurve:
    """Judges drawdown, leverage and ruin at the check times, and samples equity at the times of `grid`.

    Each log holds new values, not differences, so that no result depends on when it is evaluated.
    """

    def __init__(
        self, cash: float, grid: TimeGrid, price_changes: TimeQueue, bar_lengths: BarLengths
    ) -> None:
        self.grid, self.daily_grid = grid, TimeGrid(grid.calendar, grid.start, DAY)
        self.cash_changes = TimeQueue.create_empty(np.float64)
        self.position_changes = TimeQueue.create_empty(np.int64, np.float64, np.float64)
        """The security, its exposure and its units."""
        self._price_changes, self._bar_lengths = price_changes, bar_lengths
        self._check_times = np.zeros(0, np.int64)
        self._exposures, self._units, self._unit_prices = np.zeros((3, 0))
        self._priced_at = np.zeros(0, np.int64)
        self._cash = self._peak = cash
        self._samples = TimeQueue.create_empty(np.float64, np.float64, np.float64)
        self.positions = TimeQueue.create_empty(np.int64, np.float64, np.float64, np.float64, np.bool_)
        """The security, units, unit price, value and staleness of each position at `daily_grid`'s times."""
        self.evaluated_until = grid.start - 1
        self.max_drawdown = self.peak_leverage = 0.0
        self.first_ruin_at: int | None = None

    def resize(self, count: int) -> None:
        self._exposures = resize_array(self._exposures, count)
        self._units = resize_array(self._units, count)
        self._unit_prices = resize_array(self._unit_prices, count)
        self._priced_at = resize_array(self._priced_at, count, EARLIEST)

    def add_check_times(self, known_at: Ints, step_ns: int) -> None:
        """Check the account at the first multiple of `step_ns` from each of the sorted `known_at`."""
        times, _ = find_step_ends(known_at, step_ns)
        times = np.sort(np.append(self._check_times, times[times > self.evaluated_until]), kind="stable")
        self._check_times = times[mark_run_starts(times)]

    def find_check_time(self, since: int) -> int:
        """Return the first check time from `since` on, or `NEVER`."""
        index = self._check_times.searchsorted(since)
        return self._check_times.item(index) if index < len(self._check_times) else NEVER

    def evaluate_until(self, until: int, is_last: bool = False) -> None:
        """Consume the logs up to `until`, after which they must gain no row up to that time."""
        if until <= self.evaluated_until:
            return
        checks, self._check_times = np.split(self._check_times, self._check_times.searchsorted([until + 1]))
        points = self.grid.list_times(self.evaluated_until, until)
        days = (
            points
            if self.grid == self.daily_grid
            else self.daily_grid.list_times(self.evaluated_until, until)
        )
        times = np.sort(np.concatenate([checks, points, days, [until]]), kind="stable")
        times = times[mark_run_starts(times)]
        is_check, is_point, is_day = masks = np.zeros((3, len(times)), np.bool_)
        for mask, selected in zip(masks, (checks, points, days), strict=True):
            mask[times.searchsorted(selected)] = True
        masks[:, -1] |= is_last
        is_point |= is_day
        cash, values, gross_values = self._compute_values(times, is_day)
        equity = cash + values
        peaks = np.maximum.accumulate(np.where(is_check, equity, 0).clip(self._peak))
        drawdowns = equity / np.maximum(peaks, equity) - 1
        self._peak, self.evaluated_until = peaks.item(-1), until
        self.max_drawdown = float(drawdowns[is_check].min(initial=self.max_drawdown))
        is_solvent = is_check & (equity > 0)
        leverages = gross_values[is_solvent] / equity[is_solvent]
        self.peak_leverage = float(leverages.max(initial=self.peak_leverage))
        if self.first_ruin_at is None and len(ruins := times[is_check & ~is_solvent]):
            self.first_ruin_at = ruins.item(0)
        if is_point.any():
            self._samples.extend(times[is_point], cash[is_point], values[is_point], drawdowns[is_point])

    def _compute_values(self, times: Ints, is_day: Mask) -> tuple[Floats, Floats, Floats]:
        """Return the cash, and the net and gross value of the positions, at each of `times`.

        Add the positions at the times that `is_day` selects to `positions`.
        """
        changed_at, balances = self.cash_changes.pop_until(times.item(-1)) or (times[:0], np.zeros(0))
        cash = np.append(self._cash, balances)[changed_at.searchsorted(times, side="right")]
        self._cash = cash.item(-1)
        is_active = self._exposures != 0
        is_active[self.position_changes.get_columns()[1]] = True
        active, sums = np.flatnonzero(is_active), []
        rows = np.where(is_active, is_active.cumsum() - 1, len(active))
        chunk_count = min(len(times) * len(active) // _CHUNK_CELLS + 1, len(times))
        for chunk, day_mask in zip(
            *(np.array_split(each, chunk_count) for each in (times, is_day)), strict=True
        ):
            positions = _Changes(self.position_changes, chunk.item(-1), active, rows)
            prices = _Changes(self._price_changes, chunk.item(-1), active, rows)
            values = positions.fill_forward(0, self._exposures, chunk)
            unit_prices = prices.fill_forward(0, self._unit_prices, chunk)
            units = positions.fill_forward(1, self._units, days := chunk[day_mask])
            priced_at = prices.fill_forward(1, self._priced_at, days)
            columns = np.flatnonzero(day_mask) + 1
            day_indices, held = values[:, columns].T.nonzero()
            values *= unit_prices
            if len(held):
                securities, held_at = active[held], days[day_indices]
                cells, day_cells = (held, columns[day_indices]), (held, day_indices + 1)
                timeouts = self._bar_lengths.compute_timeouts(securities, held_at)
                amounts = units[day_cells], unit_prices[cells], values[cells]
                is_stale = priced_at[day_cells] < held_at - timeouts
                self.positions.extend(held_at, securities, *amounts, is_stale)
            # With two or more columns NumPy adds the rows in order, so flat positions cannot affect rounding.
            sums.append(np.stack([values.sum(axis=0), np.abs(values, out=values).sum(axis=0)])[:, 1:])
        net_values, gross_values = np.concatenate(sums, axis=1)
        return cash, net_values, gross_values

    def finish(self, end: int) -> EquityCurve:
        """Return a copy that is evaluated up to `end`. This curve can go on."""
        curve = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, TimeQueue | np.ndarray):
                setattr(curve, name, value.copy())
        curve.evaluate_until(end, is_last=True)
        return curve

    def build_frame(self, grid: TimeGrid) -> pl.DataFrame:
        """Return the samples at the times of `grid`, and the last one."""
        times, cash, values, drawdowns = self._samples.get_columns()
        columns = {"time": times, "cash": cash, "positions": values, "equity": cash + values}
        frame = pl.DataFrame(columns | {"drawdown": drawdowns}).cast({"time": UTC_NS})
        return frame.filter(np.isin(times, grid.list_times(grid.start - 1, times[-1])) | (times == times[-1]))


class _Changes:
    """The rows of a log up to `until`. `rows` maps each security to its index in `active`, or its length."""

    def __init__(self, log: TimeQueue, until: int, active: Ints, rows: Ints) -> None:
        self._times, self._securities, *self._columns = log.pop_until(until) or [
            column[:0] for column in log.get_columns()
        ]
        # Where few securities are active, dropping the other rows costs less than filling their cells.
        is_sparse = 2 * len(active) < len(rows)
        self._kept = np.flatnonzero((rows < len(active))[self._securities]) if is_sparse else slice(None)
        self._active, self._rows = active, rows.take(self._securities[self._kept])
        self._times = self._times[self._kept]

    def fill_forward(self, column: int, current: NDArray[Any], times: Ints) -> NDArray[Any]:
        """Apply a value `column` to `current`. Return each active security's value before and at `times`."""
        values, count, width = self._columns[column], len(self._active), len(times) + 1
        sizes = np.diff(self._times.searchsorted(times, side="right"), prepend=0)
        cells = np.repeat(np.arange(1, width), sizes)
        cells += self._rows[: len(cells)] * width
        matrix, is_set = np.empty((count + 1, width), current.dtype), np.zeros((count + 1, width), np.bool_)
        matrix[:-1, 0], is_set[:, 0] = current[self._active], True
        matrix.ravel()[cells], is_set.ravel()[cells] = values[self._kept][: len(cells)], True
        current[self._securities] = values
        starts = np.flatnonzero(is_set.ravel()[: count * width + 1])
        if len(starts) > count * width:
            return matrix[:-1]
        return matrix.take(starts[:-1]).repeat(np.diff(starts)).reshape(-1, width)
