"""Parses the times of orders, and resolves a date to the start or the end of its day."""

from typing import Literal

import numpy as np
import polars as pl

from replay.arrays import Ints, Mask
from replay.calendars import Calendar, CalendarResolver, get_utc_offsets, group_by_calendar
from replay.errors import InputError
from replay.parsing.column_parser import ColumnParser
from replay.times import DAY, MINUTE, get_zone

type DayBoundary = Literal["start", "end"]

_ADVICE = (
    "does not say when in its day the order was placed. Pass --dates-at end (in Python, dates_at='end') "
    "if the order uses that day's prices, or --dates-at start if it does not"
)


def parse_order_times(
    parser: ColumnParser, get_calendar: CalendarResolver, tz: str | None, dates_at: DayBoundary | None
) -> pl.Series:
    """Return the column `time` in nanoseconds. Raise `InputError` for a date, unless `dates_at` is given.

    An order that is computed from a daily bar and timed by its date would fill at that bar's own open.
    """
    if dates_at not in (None, "start", "end"):
        raise InputError(f"dates_at is 'start' or 'end', not {dates_at!r}")
    parsed = parser.parse_times("time", Calendar(), tz)
    parser.reject_nulls(parsed.ns.is_null(), "time")
    if dates_at is None:
        parser.reject_rows(parsed.is_date, "time", f"is a date, which {_ADVICE}")
    times, is_date = parsed.ns.to_numpy(), parsed.is_date.to_numpy()
    # Every zone's midnight is on a quarter of an hour.
    if not (times % (15 * MINUTE) == 0).any():
        return parsed.ns
    zone = get_zone(tz).key if tz else "UTC"
    groups = list(group_by_calendar(parser.frame["instrument"], get_calendar))
    days, is_midnight, has_sessions = times // DAY, np.zeros_like(is_date), np.zeros_like(is_date)
    for calendar, mask in groups:
        days[mask], is_midnight[mask] = _find_midnights(times[mask], ["UTC", calendar.zone, zone])
        has_sessions[mask] = not calendar.is_always_open
    if dates_at is None and is_midnight[has_sessions].all():
        reason = f"is a midnight, like every time on a venue with sessions, so it {_ADVICE}"
        parser.reject_rows(pl.Series(has_sessions), "time", reason)
    if dates_at == "end":
        for mask in (has_sessions, ~has_sessions):
            is_date = is_date | (mask & is_midnight[mask].all())
    if not is_date.any():
        return parsed.ns

    times, days = times.copy(), days + (dates_at == "end")
    for calendar, mask in groups:
        if (mask := mask & is_date).any():
            times[mask] = _compute_day_starts(calendar, days[mask], zone)
    if "weight" in parser.frame:
        # The weights of one date are one portfolio, so they wait for the last of their venues.
        dated = pl.DataFrame({"day": days[is_date], "time": times[is_date]})
        times[is_date] = dated.select(pl.max("time").over("day")).to_series().to_numpy()
    return pl.Series("time", times)


def _find_midnights(times: Ints, zones: list[str]) -> tuple[Ints, Mask]:
    """Return the day that each of `times` starts in any of `zones`, and whether there is one."""
    days, is_midnight = times // DAY, np.zeros(len(times), np.bool_)
    for zone in zones:
        local_days, time_of_day = np.divmod(times + get_utc_offsets(times, zone), DAY)
        days, is_midnight = np.where(time_of_day == 0, local_days, days), is_midnight | (time_of_day == 0)
    return days, is_midnight


def _compute_day_starts(calendar: Calendar, days: Ints, zone: str) -> Ints:
    """Return each day's midnight, or its session's open if that is earlier. `zone` is for a 24/7 venue."""
    if calendar.is_always_open:
        local = pl.Series(days).cast(pl.Date).cast(pl.Datetime("ns")).dt.offset_by("12h")
        return local.dt.replace_time_zone(zone).dt.truncate("1d").to_physical().to_numpy()
    midnights = calendar.to_midnight(days)
    sessions = calendar.get_sessions(int(midnights.min()), int(midnights.max()))
    starts: Ints = np.minimum(midnights, sessions.open[np.searchsorted(sessions.day, days)])
    return starts
