"""Daily returns, risk ratios and round trips, computed from a run's equity curve and fills."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from replay.arrays import Floats, Ints, argsort_codes, mark_run_starts
from replay.backtest.ledger.curve import get_day_calendar
from replay.backtest.ledger.holdings import ROUNDING
from replay.calendars import Calendar
from replay.times import to_ns

_REFERENCE_YEARS = range(2015, 2025)
"""Sessions are counted over fixed years, so that the annualization factor is the same for every run."""
_FLAT_TOLERANCE = 1e-9
_CHUNK_FILLS = 50_000
_TRIP_COLUMNS = ["security", "quantity", "price", "fee", "units", "cost"]


def _list_session_days(calendars: Collection[Calendar], start: int, end: int) -> Ints:
    """Return the days on which a session of any of `calendars` overlaps (`start`, `end`)."""
    sessions = [calendar.get_sessions(start, end) for calendar in calendars]
    return np.unique(
        np.concatenate([each.day[(each.close > start) & (each.open < end)] for each in sessions])
    )


def count_sessions_per_year(calendars: Collection[Calendar]) -> int:
    """Return the days of a year on which any of `calendars` trades: 252 for US stocks, 365 for 24/7."""
    start, end = (to_ns(f"{year}-01-01") for year in (_REFERENCE_YEARS.start, _REFERENCE_YEARS.stop))
    return round(len(_list_session_days(calendars, start, end)) / len(_REFERENCE_YEARS))


def compute_daily_returns(
    times: Ints, equity: Floats, starting_cash: float, calendars: Collection[Calendar]
) -> pl.DataFrame:
    """Return `date`, `equity` and `return` for each session. The returns compound to the run's return.

    `times` must include the end of each day on which `equity` changed. The rows end with a ruin.
    """
    days = _list_session_days(calendars, int(times[0]), int(times[-1]))
    day_ends = get_day_calendar(calendars).to_midnight(days + 1).copy()
    day_ends[-1:] = times[-1]
    values = equity.take(np.searchsorted(times, day_ends, side="right") - 1, mode="clip")
    previous = pl.col("equity").shift(fill_value=starting_cash)
    daily = pl.DataFrame({"date": pl.Series(days).cast(pl.Date), "equity": values})
    return daily.with_columns((pl.col("equity") / previous - 1).alias("return")).filter(
        previous.cum_min() > 0
    )


def compute_ratios(returns: Floats, sessions_per_year: int) -> dict[str, float | None]:
    """Return the annualized metrics of daily `returns`, at a risk-free rate of 0. None is undefined."""
    names = "annual_return", "volatility", "sharpe", "sortino"
    if len(returns) < 2:
        return dict.fromkeys(names)
    scale, deviation = math.sqrt(sessions_per_year), returns.std(ddof=1)
    downside_deviation = np.sqrt(np.mean(np.minimum(returns, 0) ** 2))
    with np.errstate(all="ignore"):
        annual_return = np.maximum(np.prod(1 + returns), 0) ** (sessions_per_year / len(returns)) - 1
        ratios = scale * returns.mean() / np.array([deviation, downside_deviation])
    values = zip(names, [annual_return, scale * deviation, *ratios], strict=True)
    return {name: float(value) if math.isfinite(value) else None for name, value in values}


def build_round_trips(fills: pl.DataFrame) -> pl.DataFrame:
    """Return each security's sequences of fills from flat to flat, in the order in which they closed.

    A fill that reverses a position ends one sequence and starts the next. `profit` is net of fees.
    `quantity` and both prices are in the shares of the last fill, so they compare across a split.
    """
    securities = fills["security"].to_numpy()
    # NumPy sorts 16-bit numbers by radix, several times faster than wider ones.
    order = argsort_codes(securities)
    # Whole securities are processed in chunks, which bounds the temporary arrays.
    stops = np.bincount(securities).cumsum()
    chunks = np.split(order, stops[:-1][np.diff(stops // _CHUNK_FILLS) > 0])
    columns = {name: fills[name].to_numpy() for name in _TRIP_COLUMNS}
    parts = [_find_round_trips(columns, rows[columns["units"].take(rows) != 0]) for rows in chunks]
    trips = pl.concat(parts).sort("last", maintain_order=True)
    return trips.select(
        fills["instrument"].gather(trips["last"]),
        fills["fill_time"].gather(trips["first"]).alias("entry_time"),
        fills["fill_time"].gather(trips["last"]).alias("exit_time"),
        pl.col("quantity", "entry_price", "exit_price").round_sig_figs(14),
        "fees",
        "profit",
    )


def _find_round_trips(fills: Mapping[str, NDArray[Any]], indices: Ints) -> pl.DataFrame:
    """Return the round trips of the fills at `indices`, which are by security.

    `first` and `last` are the indices of the fills that open and close each.
    """
    securities, amounts = fills["security"].take(indices), fills["units"].take(indices)
    rows, units = pl.DataFrame({"security": securities, "units": amounts}), pl.col("units")
    sums = rows.set_sorted("security").select(
        units.cum_sum().over("security"), largest=units.abs().cum_max().over("security")
    )
    running, largest = (column.to_numpy() for column in sums)
    after = np.where(np.abs(running) <= _FLAT_TOLERANCE * largest, 0.0, running)
    before = np.where(mark_run_starts(securities), 0.0, np.roll(after, 1))

    # Each reversing fill becomes two legs: one that closes the position, and one that opens the next.
    is_reversal = before * after < 0
    legs = np.repeat(np.arange(len(rows)), 1 + is_reversal)
    closing_legs = np.flatnonzero(is_reversal) + np.arange(is_reversal.sum())
    amounts, after, before, indices = amounts[legs], after[legs], before[legs], indices[legs]
    fractions = np.ones(len(legs))
    fractions[closing_legs] = -before[closing_legs] / amounts[closing_legs]
    fractions[closing_legs + 1] -= fractions[closing_legs]
    after[closing_legs] = before[closing_legs + 1] = 0
    is_first = before == 0
    firsts = np.flatnonzero(is_first)
    lasts = np.append(firsts, len(legs))[1:] - 1
    is_closed = after[lasts] == 0
    sides = np.sign(amounts[firsts])
    is_entry = np.sign(amounts) == sides[is_first.cumsum() - 1]

    def sum_legs(terms: Floats) -> Floats:
        sums: Floats = np.add.reduceat(terms, firsts)[is_closed]
        return sums

    exits, entry_fractions = indices[lasts[is_closed]], fractions * is_entry
    values = fills["quantity"].take(indices) * fills["price"].take(indices)
    shares = sum_legs(amounts * entry_fractions) * (fills["quantity"][exits] / fills["units"][exits])
    fees = sum_legs(fills["fee"].take(indices) * fractions)
    costs = fills["cost"].take(indices) * fractions
    profits = -sum_legs(costs) - fees
    columns = {
        "first": indices[firsts[is_closed]],
        "last": exits,
        "quantity": shares,
        "entry_price": sum_legs(values * entry_fractions) / shares,
        "exit_price": -sum_legs(values * (fractions - entry_fractions)) / shares,
        "fees": fees,
        # A rounding error must not count as a win.
        "profit": np.where(np.abs(profits) <= ROUNDING * sum_legs(np.abs(costs)), 0.0, profits),
    }
    return pl.DataFrame(columns)
