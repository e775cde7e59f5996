"""Converts a vendor's bar timestamps to each bar's `ts` and the end of its span.

`Calendar.compute_close` is the earliest end of a bar. Where the timestamps allow a later end, the bar is not
available before that.

For daily and longer bars, a timestamp late in the day may close that date's bar or open the next session's.
The weekdays of its series decide: opens occur on Sundays, and closes on Fridays. If they do not decide, the
bar keeps its date and is available when the later of the two spans ends.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import polars as pl

from replay.arrays import Ints, Mask
from replay.calendars import Calendar, get_utc_offsets
from replay.kinds import UTC_NS
from replay.parsing.column_parser import ColumnParser, ParsedTimes
from replay.timeframes import Timeframe
from replay.times import DAY, EARLIEST, HOUR, LATEST, MINUTE, get_zone

MOVED_TO_NEXT_SESSION = "bars stamped after the close filed under the next session (see --stamp close)"
DELAYED = "bars with an ambiguous time delayed to the end of the next session (see --stamp)"

_NIGHT_OPEN_HOURS = {"XHKG": 17, "XKRX": 18, "XMOS": 19, "XSHG": 21, "XTAI": 15, "XTKS": 16.5}
"""Local opens of night sessions that the calendars lack. Unlike other opens, they occur on Fridays too."""
_DAYLIGHT_SAVING_ZONES = (
    "America/New_York America/Los_Angeles Europe/London Australia/Sydney Pacific/Auckland"
)
"""Zones whose clock changes can lengthen a bar, if neither `tz` nor the next timestamp gives its end."""
_ZONED_MIDNIGHT = r"^\s*([0-9-]{10})[Tt ]00:00(:00(\.0+)?)?[+-]"

type BarTimes = tuple[Ints, Ints | None]
"""Each bar's `ts` and span end. None, or an end before `compute_close`, means `compute_close`."""


@dataclass(frozen=True)
class BarTimeParser:
    instruments: pl.Series | str
    """Identifies each row's series."""
    timeframe: Timeframe
    calendar: Calendar
    tz: str | None
    has_open_times: bool
    counts: Counter[str]

    def parse_times(self, parser: ColumnParser) -> BarTimes:
        """Parse the column `ts`, or else `close_time`."""
        timeframe, calendar = self.timeframe, self.calendar
        column = "ts" if "ts" in parser.frame else "close_time"
        session_dates = not timeframe.is_intraday and (column == "ts" or not calendar.is_always_open)
        times = parser.parse_times(column, calendar, self.tz, session_dates)
        if times.ns.null_count():
            parser.reject_nulls(times.ns.is_null(), column)
        if column == "close_time":
            return self._convert_closes(times)
        ts = times.ns.to_numpy()
        if calendar.is_always_open:
            return ts, self._extend_over_clock_changes(times)
        if timeframe.is_intraday:
            return ts, self._extend_over_breaks(ts)
        if times.instants is None or ((timestamps := times.instants.to_numpy()) == ts).all():
            return ts, self._extend_over_closures(ts)
        is_midnight = self._find_eastern_midnights(parser.frame[column], timestamps)
        ts, ends, holiday_ends = self._assign_sessions(ts, timestamps, is_midnight)
        if timeframe.ns == DAY and (holiday_ends > EARLIEST).any():
            # Futures exchanges settle a holiday's trades on the next day, so vendors give one bar for both.
            is_merged = self._find_next_times(ts) > holiday_ends
            ends = np.maximum(ends, np.where(is_merged, holiday_ends, ends))
        later_ends = self._extend_over_closures(ts)
        return ts, ends if later_ends is None else np.maximum(ends, later_ends)

    def _find_eastern_midnights(self, cells: pl.Series, timestamps: Ints) -> Mask:
        """Return a mask of the `cells` that are their zone's midnight, of a later date than the venue's."""
        zone = getattr(cells.dtype, "time_zone", None) or get_zone(self.tz or self.calendar.zone).key
        wall = timestamps + get_utc_offsets(timestamps, zone)
        days = pl.Series(np.where(wall % DAY == 0, wall // DAY, EARLIEST))
        if not cells.dtype.is_temporal() and not cells.dtype.is_numeric():
            dates = cells.cast(pl.String).str.extract(_ZONED_MIDNIGHT).str.to_date("%Y-%m-%d", strict=False)
            days = dates.cast(pl.Int64).fill_null(days)
        venue_days = self.calendar.to_day(timestamps) if (days > EARLIEST).any() else EARLIEST
        return days.to_numpy() > venue_days

    def _convert_closes(self, times: ParsedTimes) -> BarTimes:
        """Convert `close_time` values to `BarTimes`. A date is the bar's last day."""
        closes, timeframe, calendar = times.ns.to_numpy(), self.timeframe, self.calendar
        if not timeframe.is_intraday and not calendar.is_always_open:
            ts = closes if timeframe.name == "1d" else calendar.compute_buckets(closes, timeframe, True)[0]
            return ts, None if times.instants is None else times.instants.to_numpy()
        # Vendors close a bar at its last second or millisecond, or at the next one's open.
        precision = min(timeframe.ns, MINUTE)
        ends = -(-closes // precision) * precision
        span_ends = None
        if not timeframe.is_intraday:
            day_lengths = times.is_date.to_numpy() * DAY
            span_ends = ends = ends + day_lengths
            if self.tz:
                zone = get_zone(self.tz).key
                span_ends = ends + get_utc_offsets(ends - day_lengths, zone) - get_utc_offsets(ends, zone)
        if timeframe.unit == "mo":
            starts = pl.Series(ends).cast(UTC_NS).dt.offset_by(f"-{timeframe.name}")
            return starts.to_physical().to_numpy(), span_ends
        ts = ends - timeframe.ns
        if calendar.is_always_open or timeframe.ns <= MINUTE:
            return ts, span_ends
        # A session's last bar may be cut short, and then starts where the one before it closed.
        previous_ends = -self._find_next_times(-ends)
        is_short = previous_ends > ts
        short_ends, is_regular_hours = ends[is_short], calendar.is_regular_hours
        is_short[is_short] = is_regular_hours(short_ends - 1) & ~is_regular_hours(short_ends)
        return np.where(is_short, previous_ends, ts), None

    def _extend_over_clock_changes(self, times: ParsedTimes) -> Ints | None:
        """Return span ends on a 24/7 venue, where a bar gains an hour when its local clock goes back."""
        ts, timeframe, tz = times.ns.to_numpy(), self.timeframe, self.tz
        if timeframe.ns <= HOUR:
            return None
        zones = [get_zone(tz).key] if tz else []
        if (ts % min(timeframe.ns, DAY)).any():
            zones += _DAYLIGHT_SAVING_ZONES.split()
        if not zones:
            return None
        closes = self.calendar.compute_close(ts, timeframe)
        next_ts = self._find_next_times(ts)
        has_successor = next_ts <= closes + HOUR
        ends = np.where(has_successor, next_ts, closes)
        unbounded = np.flatnonzero(~has_successor)
        for zone in zones:
            setback = get_utc_offsets(ts[unbounded], zone) - get_utc_offsets(closes[unbounded], zone)
            ends[unbounded] = np.maximum(ends[unbounded], closes[unbounded] + setback)
        if tz and not timeframe.is_intraday:
            # A date is stored as midnight UTC, but the day that it names ends at midnight in `tz`.
            offsets = get_utc_offsets(closes - get_utc_offsets(closes, zones[0]), zones[0])
            ends = np.where(times.is_date.to_numpy(), closes - offsets, ends)
        return ends

    def _extend_over_breaks(self, ts: Ints) -> Ints | None:
        """Return span ends for vendors that count only trading time, whose bars continue after a break."""
        if (bar_ns := self.timeframe.ns) <= MINUTE:
            return None
        sessions = self.calendar.get_sessions(int(ts.min()), int(ts.max()))
        has_break = sessions.break_start < sessions.close
        # Bars on a grid that every break starts on are never interrupted.
        break_starts = sessions.break_start[has_break]
        if not len(break_starts) or not ((break_starts % bar_ns).any() or (ts % bar_ns).any()):
            return None
        index = np.searchsorted(sessions.break_start, ts, side="right").clip(max=len(has_break) - 1)
        break_start, break_end = sessions.break_start[index], sessions.break_end[index]
        is_interrupted = has_break[index] & (ts < break_start) & (break_start < ts + bar_ns)
        if not is_interrupted.any():
            return None
        ends = np.minimum(ts + bar_ns + break_end - break_start, sessions.close[index])
        ends = np.minimum(ends, self._find_next_times(ts))
        return np.where(is_interrupted & (ends > break_end), ends, EARLIEST)

    def _extend_over_closures(self, ts: Ints) -> Ints | None:
        """Return span ends of multi-day bars that count sessions, not dates. The next bar bounds each."""
        if self.timeframe.unit != "d" or self.timeframe.count == 1:
            return None
        sessions = self.calendar.get_sessions(int(ts.min()), int(ts.max()) + 2 * self.timeframe.ns)
        starts = self.calendar.to_midnight(sessions.day)
        next_indices = np.searchsorted(starts, self._find_next_times(ts))
        stops = np.minimum(np.searchsorted(starts, ts) + self.timeframe.count, next_indices)
        return sessions.close.take(stops - 1, mode="clip")

    def _assign_sessions(self, dates: Ints, timestamps: Ints, is_midnight: Mask) -> tuple[Ints, Ints, Ints]:
        """Return each bar's `ts`, its span end, and its end if it merges a holiday with the next day.

        `dates` are the local midnights before `timestamps`. `is_midnight` marks those written as the next
        date's midnight, in a zone east of the venue's. The third array is `EARLIEST` without a holiday.
        """
        calendar, timeframe = self.calendar, self.timeframe
        distinct, inverse = np.unique(timestamps, return_inverse=True)
        rows = _classify_timestamps(distinct, calendar)
        if not (is_midnight.any() or (rows["is_late"] | rows["is_sunday"] | rows["is_evening_open"]).any()):
            ts = calendar.to_midnight(rows["day"].to_numpy())[inverse]
            return ts, timestamps, np.full(len(dates), EARLIEST)
        rows = rows[inverse].with_columns(
            instrument=pl.lit(self.instruments), has_time=timestamps != dates, is_midnight=is_midnight
        )
        rows = _infer_conventions(rows, timeframe, self.has_open_times).drop("instrument")
        columns = {column.name: column.to_numpy() for column in rows}
        is_moved, is_ambiguous = columns["is_moved"], columns["is_ambiguous"]
        is_mid_session = columns["is_mid_session"]
        next_days = np.where(is_midnight | is_mid_session, columns["day"] + 1, columns["next_day"])
        ts = calendar.to_midnight(np.where(is_moved, next_days, columns["day"]))

        ends = timestamps.copy()
        is_opening = is_moved | is_ambiguous | is_mid_session
        closes = calendar.compute_close(calendar.to_midnight(next_days[is_opening]), timeframe)
        wall_ends = calendar.to_day(closes - 1) * DAY + columns["time"][is_opening]
        wall_ends -= get_utc_offsets(closes, calendar.zone)
        # The span runs to the timestamp's time of day on its last date, unless it is a whole session.
        wall_ends[columns["is_evening_open"][is_opening]] = EARLIEST
        ends[is_opening] = np.where(is_mid_session[is_opening], wall_ends, np.maximum(closes, wall_ends))
        moved_count = int((is_moved & ~columns["is_evening_open"]).sum())
        self.counts.update(+Counter({MOVED_TO_NEXT_SESSION: moved_count, DELAYED: int(is_ambiguous.sum())}))
        return ts, ends, np.where(is_moved | is_ambiguous, columns["holiday_end"], EARLIEST)

    def _find_next_times(self, times: Ints) -> Ints:
        """Return for each row the next greater time in its series, or `LATEST`."""
        rows = pl.DataFrame({"time": times}).with_columns(instrument=pl.lit(self.instruments))
        distinct = rows.unique().sort("instrument", "time")
        is_same_series = pl.col("instrument") == pl.col("instrument").shift(-1)
        distinct = distinct.with_columns(next=pl.when(is_same_series).then(pl.col("time").shift(-1)))
        rows = rows.join(distinct, ["instrument", "time"], how="left", maintain_order="left")
        return rows["next"].fill_null(LATEST).to_numpy()


def _classify_timestamps(timestamps: Ints, calendar: Calendar) -> pl.DataFrame:
    """Return a row for each timestamp that relates it to the sessions of `calendar`. Times are local."""
    sessions = calendar.get_sessions(int(timestamps.min()), int(timestamps.max()))
    days, times = np.divmod(timestamps + get_utc_offsets(timestamps, calendar.zone), DAY)
    is_utc_day_end = timestamps % DAY >= DAY - MINUTE
    days = np.where(is_utc_day_end, timestamps // DAY, days)
    is_day_end = is_utc_day_end | (times >= DAY - MINUTE)
    opens, closes = (
        edge + get_utc_offsets(edge, calendar.zone) - sessions.day * DAY
        for edge in (sessions.open, sessions.close)
    )
    # Vendors use the usual closing time on a half day too.
    usual_closes = np.lib.stride_tricks.sliding_window_view(np.pad(closes, 2, "edge"), 5).max(axis=1)
    own, following = (np.searchsorted(sessions.day, days + offset) for offset in (0, 1))
    own_open, own_close = opens[own], closes[own]
    is_session, is_overnight = sessions.day[own] == days, own_open <= 0
    is_weekend, is_before_weekend = (
        ~np.isin((days + offset)[:, None] + [-7, 0, 7], sessions.day).any(axis=1) for offset in (0, 1)
    )
    is_at_close = (np.abs(times - own_close) <= MINUTE) | (np.abs(times - usual_closes[own]) <= MINUTE)
    night_open = _NIGHT_OPEN_HOURS.get(calendar.name, np.inf) * HOUR
    is_night_open = (times >= night_open) & (times <= night_open + HOUR // 2)
    is_holiday = (opens[following] < 0) & (closes[following] < usual_closes[following])
    is_holiday &= sessions.day[following + 1] == sessions.day[following] + 1
    columns = {
        "day": days,
        "time": times,
        "next_day": sessions.day[following],
        "is_session": is_session,
        "is_sunday": is_weekend & ~is_before_weekend,
        "is_friday": is_before_weekend & ~is_weekend & ~is_night_open,
        # A calendar with evening opens covers products that open at many times of the morning.
        "is_late": ~is_day_end & (times > np.where(own_open < 0, DAY // 2, own_open + HOUR)),
        "can_be_close": times >= np.where(is_overnight, DAY // 2, own_close - HOUR),
        "is_at_open": np.abs(times - own_open) <= MINUTE,
        "is_at_close": is_at_close & is_session & ~is_overnight,
        "is_after_close": ~is_session | (times >= own_close - MINUTE),
        "is_evening_open": ~is_day_end & (timestamps >= sessions.open[following]),
        "holiday_end": np.where(is_holiday, sessions.close[following + 1], EARLIEST),
    }
    return pl.DataFrame(columns)


def _infer_conventions(rows: pl.DataFrame, timeframe: Timeframe, has_open_times: bool) -> pl.DataFrame:
    """Add `is_moved`, `is_ambiguous` and `is_mid_session` to the output of `_classify_timestamps`."""
    column = pl.col
    # A bar on a closed date, at another time of day than the rest of its series, is of a special session.
    usual_times = column("time").filter("is_session")
    is_usual_time = column("time").is_between(usual_times.min() - 2 * HOUR, usual_times.max() + 2 * HOUR)
    is_regular = column("is_session") | column("is_evening_open") | is_usual_time.over("instrument")
    rows = rows.with_columns(has_time=column("has_time") & is_regular.fill_null(True))

    # A series that includes no weekend follows the other series with the same time of day.
    sundays, fridays = ((column(name) & column("has_time")).sum() for name in ("is_sunday", "is_friday"))
    vote = (sundays > 2 * fridays).cast(pl.Int8) - ((fridays > 0) & (sundays == 0)).cast(pl.Int8)
    has_votes = (sundays + fridays > 0).over("instrument", "is_late")
    vote = pl.when(has_votes).then(vote.over("instrument", "is_late")).otherwise(vote.over("time"))
    rows = rows.with_columns(vote=vote)

    is_open_series = column("vote") > 0
    allows_closes = pl.lit(timeframe.ns == DAY and not has_open_times)
    is_close_series = (column("vote") < 0) & allows_closes
    is_close = is_close_series | (column("is_at_close") & allows_closes)
    is_declared_open = column("is_late") & column("is_after_close") & pl.lit(has_open_times)
    is_open = column("is_evening_open") | column("is_midnight")
    is_open |= (is_open_series & ~column("is_at_open")) | is_declared_open
    is_moved = column("has_time") & ~is_close_series & is_open
    is_ambiguous = is_open_series | (column("is_late") & ~is_close)
    return rows.with_columns(
        is_moved=is_moved,
        is_ambiguous=column("has_time") & ~is_moved & is_ambiguous,
        is_mid_session=column("has_time") & is_close_series & column("is_late") & ~column("can_be_close"),
    )
