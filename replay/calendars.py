"""Trading calendars: the bounds of a venue's days, sessions, bars and buckets.

Every method takes and returns arrays of UTC nanoseconds. A "day" is a count of dates since 1970-01-01.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass
from functools import cache
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

# Lazy because it costs several times what Polars does, and most commands need no session.
lazy import exchange_calendars

from replay.arrays import Ints, Mask, get_codes
from replay.errors import InputError, format_hint
from replay.timeframes import Timeframe
from replay.times import DAY, EARLIEST, HOUR, LATEST

ALWAYS_OPEN = "24/7"
_ALIASES = {
    code: calendar
    for calendar, codes in {
        "XNYS": "US OPRA AMEX NYSEARCA ARCA XNGS XNMS XNCM XBOS XPSX XCIS XCHI BATY EDGA EDGX IEXG MEMX EPRL",
        "CMES": "XCME XCBT XNYM XCEC GLBX GLOBEX CME_MINI CBOT_MINI COMEX_MINI NYMEX_MINI",
        "IEPA": "IFUS",
        "XBOM": "XNSE NSE",
        "XSHG": "XSHE SZSE BJSE",
        "XTKS": "XJPX",
        "XKRX": "XKOS KRX KOSPI KOSDAQ",
        "XTAI": "TWSE ROCO TPEX",
        "XHKG": "SEHK",
        "XTSE": "TSXV XCNQ NEOE",
        "XETR": "XETRA",
        "XEUR": "EUREX",
        "XMIL": "MTAA",
        "XSWX": "XVTX",
        "XMOS": "MISX MOEX",
        "XIST": "BIST",
        "XJSE": "JSE",
        "XNZE": "NZX",
        "BVMF": "B3 BMFBOVESPA",
    }.items()
    for code in codes.split()
}
"""Exchange codes that exchange-calendars lacks, each with a calendar that has the same hours."""
OVERNIGHT_LEAD_NS = 3 * HOUR
"""The overnight session of US stocks opens this long before the midnight that starts its trade date."""
_FIRST_OVERNIGHT_DATE_NS = 20_794 * DAY
"""2026-12-07, the first trade date with an overnight session."""
_FIRST_MONDAY = 4
_PADDING_DAYS = 730
"""Building a calendar is slow whatever its length, so each covers more than the requested range."""


def get_venue(instrument: str) -> str:
    return instrument.partition(":")[0]


def get_utc_offsets(ts: Ints, zone: str) -> Ints:
    """Return the UTC offset of `zone` in nanoseconds at each `ts`."""
    wall = pl.Series(ts).cast(pl.Datetime("ns", zone)).dt.replace_time_zone(None)
    offsets: Ints = wall.to_physical().to_numpy() - ts
    return offsets


def get_trade_date_start(midnight: pl.Expr) -> pl.Expr:
    """Return when trading for the date at `midnight` starts: in New York, at 21:00 on the day before."""
    local = midnight.cast(pl.Datetime("ns", "America/New_York"))
    has_overnight = (midnight >= _FIRST_OVERNIGHT_DATE_NS) & (local.dt.time().to_physical() == 0)
    return midnight - has_overnight.cast(pl.Int64) * OVERNIGHT_LEAD_NS


def _add_periods(days: Ints, timeframe: Timeframe) -> Ints:
    if timeframe.unit != "mo":
        return days + timeframe.ns // DAY
    moved = pl.Series(days).cast(pl.Date).dt.offset_by(timeframe.name)
    return moved.cast(pl.Int64).to_numpy()


def _compute_period_start(days: Ints, timeframe: Timeframe) -> Ints:
    """Return the first day of each day's period. Weeks start on Monday and months on the 1st."""
    if timeframe.unit == "mo":
        months = days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
        first = (months - months % timeframe.count).astype("datetime64[M]")
        return first.astype("datetime64[D]").astype(np.int64)
    return days - (days - (_FIRST_MONDAY if timeframe.unit == "w" else 0)) % (timeframe.ns // DAY)


@dataclass(frozen=True)
class Sessions:
    """Consecutive sessions. One without a break has `break_start == break_end == close`."""

    day: Ints
    open: Ints
    break_start: Ints
    break_end: Ints
    close: Ints


def _extract_sessions(rules: Any) -> Sessions:
    """Return the sessions of `rules`, an `exchange_calendars.ExchangeCalendar`."""
    close = rules.closes_nanos
    has_break = rules.break_starts_nanos > rules.opens_nanos
    break_start = np.minimum(np.where(has_break, rules.break_starts_nanos, close), close)
    break_end = np.minimum(np.where(has_break, rules.break_ends_nanos, close), close)
    return Sessions(rules.sessions_nanos // DAY, rules.opens_nanos, break_start, break_end, close)


class Calendar:
    """A venue that never closes, on UTC."""

    name = ALWAYS_OPEN
    zone = "UTC"
    is_always_open = True

    def to_midnight(self, days: Ints) -> Ints:
        return days * DAY

    def to_day(self, ts: Ints) -> Ints:
        return ts // DAY

    def to_trade_date_start(self, days: Ints) -> Ints:
        """Return each day's midnight, or the earlier open of its overnight session in US stocks."""
        midnights = self.to_midnight(days)
        if self.name != "XNYS" or midnights.max(initial=0) < _FIRST_OVERNIGHT_DATE_NS:
            return midnights
        return pl.select(get_trade_date_start(pl.lit(pl.Series(midnights)))).to_series().to_numpy()

    def get_sessions(self, first: int, last: int) -> Sessions:
        """Return at least the sessions from time `first` to time `last`, and one on either side."""
        day = np.arange(first // DAY - 1, last // DAY + 2)
        close = (day + 1) * DAY
        return Sessions(day, day * DAY, close, close, close)

    def compute_close(self, ts: Ints, timeframe: Timeframe) -> Ints:
        if timeframe.unit == "mo":
            # East of Greenwich, a month starts on the last UTC day of the month before.
            days, time_of_day = np.divmod(ts, DAY)
            end_days, eastern_end_days = _add_periods(days, timeframe), _add_periods(days + 1, timeframe) - 1
            end_days = np.where(time_of_day > 0, np.maximum(end_days, eastern_end_days), end_days)
            return end_days * DAY + time_of_day
        return ts + timeframe.ns

    def is_gap(self, ts: Ints, next_ts: Ints, timeframe: Timeframe) -> Mask:
        """Return whether a bar, or on a session venue a session, is missing between `ts` and `next_ts`."""
        return next_ts >= self.compute_close(self.compute_close(ts, timeframe), timeframe)

    def is_regular_hours(self, ts: Ints) -> Mask:
        return np.ones(len(ts), dtype=np.bool_)

    def find_next_open(self, times: Ints) -> Ints:
        """Return each of `times` if it is within a session, and otherwise the next open."""
        times = times.copy()
        if len(closed := np.flatnonzero(~self.is_regular_hours(times))):
            sessions = self.get_sessions(int(times[closed].min()), int(times[closed].max()))
            reopenings = sessions.break_end[sessions.break_end < sessions.close]
            opens = np.sort(np.concatenate([sessions.open, reopenings, [LATEST]]))
            times[closed] = opens[np.searchsorted(opens, times[closed])]
        return times

    def compute_buckets(self, ts: Ints, timeframe: Timeframe, extended: bool = False) -> tuple[Ints, Ints]:
        """Return the start and the close of the constructed bar that contains each `ts`."""
        if not timeframe.is_intraday:
            start = _compute_period_start(ts // DAY, timeframe) * DAY
            return start, self.compute_close(start, timeframe)
        if DAY % timeframe.ns == 0 or timeframe.ns > DAY:
            start = ts // timeframe.ns * timeframe.ns
            return start, start + timeframe.ns
        start = ts - ts % DAY % timeframe.ns
        return start, np.minimum(start + timeframe.ns, (ts // DAY + 1) * DAY)


_UNKNOWN_VENUE_CALENDAR = Calendar()


class SessionCalendar(Calendar):
    """A venue with sessions, from exchange-calendars."""

    is_always_open = False

    def __init__(self, name: str) -> None:
        self.name = name
        recent = exchange_calendars.get_calendar(name)
        self._rules, self.zone, sessions = type(recent), str(recent.tz), _extract_sessions(recent)
        self._loaded = int(sessions.day[0]), int(sessions.day[-1]), sessions
        lowest, highest = recent.bound_min(), recent.bound_max()
        self._known_days = (
            lowest.value // DAY if lowest else EARLIEST,
            highest.value // DAY if highest else LATEST,
        )

    def to_midnight(self, days: Ints) -> Ints:
        naive = pl.Series(days * DAY).cast(pl.Datetime("ns"))
        # Some zones have skipped midnight for summer time; their day began at 01:00.
        midnights, fallbacks = (
            times.dt.replace_time_zone(self.zone, ambiguous="earliest", non_existent="null")
            for times in (naive, naive.dt.offset_by("1h"))
        )
        return midnights.fill_null(fallbacks).cast(pl.Int64).to_numpy()

    def to_day(self, ts: Ints) -> Ints:
        return pl.Series(ts).cast(pl.Datetime("ns", self.zone)).dt.date().cast(pl.Int64).to_numpy()

    def get_sessions(self, first: int, last: int) -> Sessions:
        first_day, last_day = first // DAY - 40, last // DAY + 40
        loaded_first, loaded_last, sessions = self._loaded
        if first_day < loaded_first or last_day > loaded_last:
            first_day = min(first_day - _PADDING_DAYS, loaded_first)
            last_day = max(last_day + _PADDING_DAYS, loaded_last)
            sessions = self._build_sessions(first_day, last_day)
            self._loaded = first_day, last_day, sessions
        return sessions

    def _build_sessions(self, first_day: int, last_day: int) -> Sessions:
        """Return the sessions in [`first_day`, `last_day`]. Outside `_known_days` each lasts a whole day."""
        start, end = max(first_day, self._known_days[0]), min(last_day, self._known_days[1])
        rules = self._rules(start=np.datetime64(start, "D"), end=np.datetime64(end, "D"))
        days = np.r_[first_day:start, end + 1 : last_day + 1]
        days = days[np.is_busday(days.astype("datetime64[D]"), rules.weekmask)]
        closes = self.to_midnight(days + 1)
        assumed = Sessions(days, self.to_midnight(days), closes, closes, closes)
        known = _extract_sessions(rules)
        indices = np.searchsorted(known.day, days)
        columns = zip(astuple(known), astuple(assumed), strict=True)
        return Sessions(*(np.insert(old, indices, new) for old, new in columns))

    def _get_covering_sessions(self, ts: Ints, ahead_ns: int = 0) -> Sessions:
        return self.get_sessions(int(ts.min()), int(ts.max()) + ahead_ns)

    def compute_close(self, ts: Ints, timeframe: Timeframe) -> Ints:
        if timeframe.is_intraday or not len(ts):
            return ts + timeframe.ns
        times, inverse = np.unique(ts, return_inverse=True)
        sessions = self._get_covering_sessions(times, timeframe.ns)
        first_day = self.to_day(times)
        end_day = _add_periods(first_day, timeframe)
        last = np.maximum(np.searchsorted(sessions.day, end_day) - 1, 0)
        # A period without a session, or with unknown sessions, gets the later time: the period's end.
        has_session = (sessions.day[last] >= first_day) & (sessions.day[last] < end_day)
        has_session &= (end_day > self._known_days[0]) & (end_day <= self._known_days[1] + 1)
        closes: Ints = np.where(has_session, sessions.close[last], self.to_midnight(end_day))[inverse]
        return closes

    def is_gap(self, ts: Ints, next_ts: Ints, timeframe: Timeframe) -> Mask:
        if not len(ts):
            return np.zeros(0, dtype=np.bool_)
        close = self.compute_close(ts, timeframe)
        sessions = self._get_covering_sessions(np.array([ts.min(), next_ts.max()]))
        next_close: Ints = np.append(sessions.close, LATEST)[np.searchsorted(sessions.open, close)]
        return next_close <= next_ts

    def is_regular_hours(self, ts: Ints) -> Mask:
        if not len(ts):
            return np.zeros(0, dtype=np.bool_)
        sessions = self._get_covering_sessions(ts)
        edges = np.column_stack([sessions.open, sessions.break_start, sessions.break_end, sessions.close])
        is_inside: Mask = np.searchsorted(edges.ravel(), ts, side="right") % 2 == 1
        return is_inside

    def compute_buckets(self, ts: Ints, timeframe: Timeframe, extended: bool = False) -> tuple[Ints, Ints]:
        """Align intraday buckets to the open and end them by the close, or outside a session by midnight.

        With `extended`, no bucket spans the start of a trade date.
        """
        if not len(ts):
            return ts, ts
        sessions = self._get_covering_sessions(ts, timeframe.ns)
        index = np.maximum(np.searchsorted(sessions.open, ts, side="right") - 1, 0)
        is_regular = (ts >= sessions.open[index]) & (ts < sessions.close[index])
        day = (
            sessions.day[index]
            if is_regular.all()
            else np.where(is_regular, sessions.day[index], self.to_day(ts))
        )
        days, inverse = np.unique(day, return_inverse=True)
        next_trade_date = self.to_trade_date_start(days + 1)[inverse] if extended else LATEST
        is_overnight = ts >= next_trade_date
        if not timeframe.is_intraday:
            if is_overnight.any():
                days, inverse = np.unique(day + is_overnight, return_inverse=True)
            first_day = _compute_period_start(days, timeframe)
            start = self.to_midnight(first_day)
            if extended:
                return start[inverse], self.to_trade_date_start(_add_periods(first_day, timeframe))[inverse]
            return start[inverse], self.compute_close(start, timeframe)[inverse]
        day_start, day_end = self.to_midnight(days)[inverse], self.to_midnight(days + 1)[inverse]
        if extended:
            day_start = np.where(is_overnight, next_trade_date, day_start)
            day_end = np.where(is_overnight, day_end, next_trade_date)
        next_open = np.append(sessions.open, LATEST)[np.searchsorted(sessions.open, ts, side="right")]
        previous_close = np.where(ts >= sessions.close[index], sessions.close[index], day_start)
        origin = np.where(is_regular, sessions.open[index], np.maximum(previous_close, day_start))
        limit = np.where(is_regular, sessions.close[index], np.minimum(next_open, day_end))
        start = ts - (ts - origin) % timeframe.ns
        return start, np.minimum(start + timeframe.ns, limit)


def normalize_calendar_name(name: str) -> str:
    """Return the canonical name of a calendar. Raise `InputError` if `name` is unknown."""
    known = exchange_calendars.get_calendar_names()
    name = _ALIASES.get(name.upper(), name)
    match = {candidate.upper(): candidate for candidate in known}.get(name.upper())
    if match is None:
        raise InputError(f"unknown calendar {name!r}{format_hint(name, known)}")
    return str(exchange_calendars.resolve_alias(match))


@cache
def find_calendar_name(venue: str) -> str | None:
    """Return the calendar name of an exchange code, or None for any other `venue`."""
    try:
        return normalize_calendar_name(venue)
    except InputError:
        return None


def get_default_calendar_name(venue: str) -> str:
    return find_calendar_name(venue) or ALWAYS_OPEN


@cache
def load_calendar(name: str) -> Calendar:
    return Calendar() if name == ALWAYS_OPEN else SessionCalendar(name)


def resolve_calendar(instrument: str, calendars: Mapping[str, str]) -> Calendar:
    """Return the calendar of an instrument or a venue. `calendars` are a lake's stored names by venue."""
    venue = get_venue(instrument)
    name = calendars.get(venue) or find_calendar_name(venue)
    return _UNKNOWN_VENUE_CALENDAR if name is None else load_calendar(name)


def require_known_venue(venue: str, calendar: Calendar) -> Calendar:
    """Return `calendar`. Raise `InputError` if it is the default of `resolve_calendar` for `venue`."""
    if calendar is _UNKNOWN_VENUE_CALENDAR:
        hint = format_hint(venue, [*exchange_calendars.get_calendar_names(), *_ALIASES])
        raise InputError(f"venue {venue!r} is neither in the lake nor an exchange code{hint}")
    return calendar


type CalendarResolver = Callable[[str], Calendar]


def group_by_calendar(
    instruments: pl.Series | pa.Array, get_calendar: CalendarResolver
) -> Iterator[tuple[Calendar, Mask]]:
    """Yield each calendar that `instruments` use, with a mask over `instruments`, which has no nulls."""
    if isinstance(instruments, pl.Series):
        instruments = instruments.cast(pl.String).to_arrow()
    names = instruments.dictionary_encode()
    venues = pc.replace_substring_regex(names.dictionary, "(?s):.*", "").dictionary_encode()
    indices: dict[Calendar, int] = {}
    by_venue = [
        indices.setdefault(get_calendar(name), len(indices)) for name in venues.dictionary.to_pylist()
    ]
    by_row = np.array(by_venue, np.int16).take(get_codes(venues)).take(get_codes(names))
    return ((calendar, mask) for calendar, index in indices.items() if (mask := by_row == index).any())
