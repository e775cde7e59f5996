"""Scalar lookups in the venues' calendars, cached because each call to a calendar is vectorized."""

from bisect import bisect_left, bisect_right
from functools import cache, lru_cache

import numpy as np

from replay.calendars import Calendar, CalendarResolver
from replay.events import CONSTRUCTED, Bar
from replay.reference.order_expiry import HOLIDAY_MARGIN_NS
from replay.reference.sessions import compute_spans
from replay.reference.validity import NEVER
from replay.timeframes import Timeframe
from replay.times import DAY

_BLOCK_DAYS = 128
_BLOCK_NS = _BLOCK_DAYS * DAY


class SessionTimes:
    def __init__(self, get_calendar: CalendarResolver, has_extended_bars: bool) -> None:
        """With `has_extended_bars`, a constructed daily bar spans its whole day."""
        self._get_calendar, self._has_extended_bars = cache(get_calendar), has_extended_bars

    def _is_whole_day(self, bar: Bar) -> bool:
        return self._has_extended_bars and bar.source == CONSTRUCTED

    def get_bar_span(self, bar: Bar, timeframe: Timeframe) -> tuple[int, int]:
        """Return the start and the close of a daily or longer bar."""
        block, offset_ns = divmod(bar.ts, _BLOCK_NS)
        index, time_of_day = divmod(offset_ns, DAY)
        calendar, first_ts = self._get_calendar(bar.instrument), block * _BLOCK_NS + time_of_day
        return _compute_spans(calendar, timeframe, first_ts, self._is_whole_day(bar))[index]

    def find_next_bar_start(self, bar: Bar, close: int) -> int:
        """Return the earliest start of the daily or longer bar after `bar`, which closes at `close`."""
        calendar = self._get_calendar(bar.instrument)
        if calendar.is_always_open or self._is_whole_day(bar):
            return close
        opens = _list_edges(calendar, close // _BLOCK_NS)[0]
        return opens[bisect_left(opens, close)]

    def find_next_close(self, instrument: str, time: int) -> int:
        """Return the first session close after `time`. On a 24/7 venue, that is UTC's midnight."""
        closes = _list_edges(self._get_calendar(instrument), time // _BLOCK_NS)[1]
        return closes[bisect_right(closes, time)]

    def find_next_open(self, instrument: str, time: int) -> int:
        """Return `time` if it is within a session, and otherwise the next open."""
        opens, closes, _ = _list_edges(self._get_calendar(instrument), time // _BLOCK_NS)
        return max(opens[bisect_right(closes, time)], time)

    def find_earliest_timeout(self, instrument: str, arrives_at: int) -> int:
        """Return the time until which a market order stays open, even if a holiday outlasts its timeout."""
        return self.find_next_open(instrument, arrives_at + HOLIDAY_MARGIN_NS) + HOLIDAY_MARGIN_NS

    def find_next_halt(self, instrument: str, time: int) -> int:
        """Return the first close or break after `time`. Extended hours end at the venue's midnight."""
        if (calendar := self._get_calendar(instrument)).is_always_open:
            return NEVER
        halts = _list_edges(calendar, time // _BLOCK_NS)[2]
        return halts[bisect_right(halts, time)]


@lru_cache(maxsize=256)
def _compute_spans(
    calendar: Calendar, timeframe: Timeframe, first_ts: int, is_whole_day: bool
) -> list[tuple[int, int]]:
    """Return the spans of the bars whose `ts` is `first_ts`, a day later, and so on."""
    starts, closes = compute_spans(calendar, timeframe, first_ts + np.arange(_BLOCK_DAYS) * DAY, is_whole_day)
    return list(zip(starts.tolist(), closes.tolist(), strict=True))


@lru_cache(maxsize=256)
def _list_edges(calendar: Calendar, block: int) -> tuple[list[int], list[int], list[int]]:
    """Return the sorted opens, closes and halts from the start of `block` to beyond its end."""
    first, last = block * _BLOCK_NS, (block + 2) * _BLOCK_NS
    sessions = calendar.get_sessions(first, last)
    midnights = calendar.to_midnight(np.arange(first // DAY, last // DAY))
    halts = [sessions.break_start, sessions.close, midnights[~calendar.is_regular_hours(midnights)]]
    return sessions.open.tolist(), sessions.close.tolist(), np.unique(np.concatenate(halts)).tolist()
