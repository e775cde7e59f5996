"""The close times of a venue's bars, from its calendar and the alignment of one bar."""

from bisect import bisect_right
from contextlib import suppress

import numpy as np

from replay.arrays import Ints
from replay.calendars import Calendar
from replay.errors import InputError
from replay.timeframes import Timeframe
from replay.times import DAY, LATEST

NO_CLOSE = LATEST + 1


class BarSchedule:
    """The closes of the bars that overlap regular hours. Vendors align bars to the open or the clock."""

    def __init__(self, calendar: Calendar, timeframe: Timeframe, ts: int, is_constructed: bool) -> None:
        self._calendar, self._timeframe = calendar, timeframe
        self._is_constructed, self._ts = is_constructed, ts
        self._is_session_bucketed = is_constructed and timeframe.is_intraday
        self._has_equal_bars = timeframe.is_intraday or (calendar.is_always_open and timeframe.unit != "mo")
        self._is_periodic = self._has_equal_bars and not self._is_session_bucketed
        self._cached_from, self._closes = NO_CLOSE, [NO_CLOSE]
        self._last_result = NO_CLOSE, NO_CLOSE

    def matches_bar(self, ts: int, is_constructed: bool) -> bool:
        is_aligned = not self._is_periodic or (ts - self._ts) % self._timeframe.ns == 0
        return is_aligned and is_constructed == self._is_constructed

    def compute_close(self, ts: int) -> int:
        if self._is_periodic:
            return ts + self._timeframe.ns
        if ts != self._last_result[0]:
            self._last_result = ts, int(self._compute_closes(np.array([ts]))[0])
        return self._last_result[1]

    def find_next_close(self, time: int) -> int:
        """Return the first close after `time`."""
        if not self._cached_from <= time < self._closes[-1]:
            self._cached_from, self._closes = time, self._list_closes_after(time)
        return self._closes[bisect_right(self._closes, time)]

    def _compute_closes(self, opens: Ints) -> Ints:
        if self._is_session_bucketed:
            return self._calendar.compute_buckets(opens, self._timeframe)[1]
        return self._calendar.compute_close(opens, self._timeframe)

    def _list_closes_after(self, time: int) -> list[int]:
        """Return a non-empty run of consecutive closes after `time`, or `[NO_CLOSE]`."""
        length_ns = self._timeframe.ns
        # An `InputError` means that the calendar has no sessions that far ahead.
        with suppress(InputError):
            # The longest holidays last about two weeks, and a calendar returns 40 days on either side.
            for lookahead_ns in (min(64 * length_ns, 32 * DAY), 4 * DAY, 32 * DAY):
                opens = self._list_opens(time - length_ns, time + length_ns + lookahead_ns)
                closes = self._compute_closes(opens)
                if len(closes := closes[closes > time]):
                    unique_closes: list[int] = np.unique(closes).tolist()
                    return unique_closes
        return [NO_CLOSE]

    def _list_opens(self, first: int, last: int) -> Ints:
        """Return the `ts` of the bars in the sessions that overlap [first, last]."""
        calendar, length_ns = self._calendar, self._timeframe.ns
        if calendar.is_always_open and self._is_periodic:
            return first - (first - self._ts) % length_ns + length_ns * np.arange(256)
        sessions = calendar.get_sessions(first, last)
        session_indices = np.flatnonzero((sessions.close > first) & (sessions.open <= last))
        if not self._has_equal_bars:
            shift = self._ts % DAY if calendar.is_always_open else 0
            return calendar.compute_buckets(sessions.open[session_indices], self._timeframe)[0] + shift
        starts_at_open = self._is_session_bucketed or self._is_aligned_to_open()
        parts = [np.zeros(0, np.int64)]
        for index in session_indices:
            start = sessions.open[index]
            start -= 0 if starts_at_open else (start - self._ts) % length_ns
            opens = np.arange(start, sessions.close[index], length_ns)
            break_start, break_end = sessions.break_start[index], sessions.break_end[index]
            parts.append(opens[(opens < break_start) | (opens + length_ns > break_end)])
        return np.concatenate(parts)

    def _is_aligned_to_open(self) -> bool:
        opens = self._calendar.get_sessions(self._ts, self._ts).open
        latest = opens.take(opens.searchsorted(self._ts, side="right") - 1, mode="clip")
        return bool((self._ts - latest) % self._timeframe.ns == 0)
