"""Infers the timeframe of bars from the differences between their times."""

import numpy as np
import polars as pl

from replay.arrays import Ints
from replay.timeframes import Timeframe, parse_timeframe
from replay.times import DAY, HOUR, SECOND

_OVERNIGHT = 6 * HOUR


def compute_time_deltas(instruments: pl.Series | None, times: pl.Series) -> Ints:
    """Return the positive differences of each instrument's sorted `times`. None means one instrument."""
    if instruments is None:
        deltas = np.diff(np.sort(times.drop_nulls().to_numpy()))
        return deltas.compress(deltas > 0)
    series = pl.DataFrame({"name": instruments, "ts": times}).drop_nulls("ts").sort("name", "ts")
    name, delta = pl.col("name"), pl.col("ts").diff()
    return series.select(delta.filter(name.eq_missing(name.shift()), delta > 0)).to_series().to_numpy()


def infer_timeframe(deltas: Ints, are_dates: bool) -> Timeframe | None:
    """Return the shortest of `deltas` as a timeframe if it is the mode and divides the others, else None."""
    if not len(deltas):
        return None
    shortest = int(deltas.min())
    if shortest >= DAY - HOUR:
        # Daylight saving moves a day's start by an hour, and holidays move a week's or a month's by days.
        days = (deltas + DAY // 2) // DAY
        if days.min() == 1 and (are_dates or (days == 1).sum() >= 2):
            return parse_timeframe("1d")
        for name, low, high in (("1w", 4, 10), ("1mo", 26, 35)):
            is_typical = days.min() >= low and (days <= high).sum() * 10 >= 9 * len(days) >= 27
            if is_typical and (name != "1w" or np.median(days) == 7):
                return parse_timeframe(name)
        return None
    longer = deltas.compress(deltas > shortest)
    shortest_count = len(deltas) - len(longer)
    if shortest_count < 2 or shortest % SECOND or DAY % shortest:
        return None
    is_mode = shortest_count >= len(longer) or shortest_count >= np.unique_counts(longer).counts.max()
    if not is_mode or (longer.compress(longer < _OVERNIGHT) % shortest).any():
        return None
    return parse_timeframe(f"{shortest // SECOND}s")


def are_period_ends(times: pl.Series, timeframe: Timeframe) -> bool:
    """Return whether most weekly bars are dated Friday, or most monthly bars by the last four days."""
    dates = (times // DAY).cast(pl.Date)
    if timeframe.unit == "mo":
        is_last = dates.dt.month_end().dt.day() - dates.dt.day() < 4
    elif timeframe.ns % (7 * DAY) == 0:
        is_last = dates.dt.weekday() == 5
    else:
        return False
    return 2 * (is_last & (times % DAY == 0)).sum() > len(times)
