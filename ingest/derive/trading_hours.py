"""Trading that constructed bars cover although the venue's calendar omits it."""

from collections.abc import Iterator, Sequence
from copy import replace
from functools import cache

import numpy as np

from ingest.parsing.availability import OPTIONS_DAY_END_NS
from ingest.transaction.bar_loading import group_spans_by_calendar
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.arrays import Ints, Mask
from replay.calendars import Calendar, SessionCalendar, Sessions
from replay.timeframes import Timeframe
from replay.times import DAY, HOUR

MAX_CLOSURE_NS = 14 * DAY
"""The longest time between two sessions that is allowed for."""

MAX_AUCTION_DELAY_NS = 2 * HOUR
"""A closing auction's print, or the correction of its price, comes at most this long after the close."""

_SPECIAL_SESSION_HOURS = np.array([8, 20])
"""Local time. Trading outside these hours is the overnight session of an adjacent date."""


class _OptionsCalendar(SessionCalendar):
    def get_sessions(self, first: int, last: int) -> Sessions:
        sessions = super().get_sessions(first, last)
        close = self.to_midnight(sessions.day) + OPTIONS_DAY_END_NS
        return replace(sessions, break_start=close, break_end=close, close=close)


_load_options_calendar = cache(_OptionsCalendar)


def group_by_bucket_calendar(
    transaction: Transaction, spans: Spans, targets: Sequence[Timeframe]
) -> Iterator[tuple[Calendar, Spans, Sequence[Timeframe]]]:
    """Yield each calendar that defines buckets, with the `spans` and `targets` that it applies to.

    An option's buckets of a day or longer close at `OPTIONS_DAY_END_NS`, like its vendors' daily bars.
    """
    for calendar, part in group_spans_by_calendar(transaction, spans):
        if calendar.name == "XNYS" and (option_slice := dict(part.iter_venue_slices()).get("OPRA")):
            is_option = np.zeros(len(part), np.bool_)
            is_option[option_slice] = True
            options, part = part.filter(is_option), part.filter(~is_option)
            for is_intraday, hours in ((True, calendar), (False, _load_options_calendar(calendar.name))):
                if selected := [target for target in targets if target.is_intraday == is_intraday]:
                    yield hours, options, selected
        if part:
            yield calendar, part, targets


def move_into_session(calendar: Calendar, ts: Ints) -> Ints:
    """Return `ts`, with those up to `MAX_AUCTION_DELAY_NS` after a close moved to the instant before it."""
    closes = calendar.get_sessions(int(ts.min()), int(ts.max())).close
    previous_close = closes[np.maximum(closes.searchsorted(ts, side="right") - 1, 0)]
    is_late = (previous_close <= ts) & (ts < previous_close + MAX_AUCTION_DELAY_NS)
    return np.where(is_late, previous_close - 1, ts)


def is_special_session(calendar: Calendar, ts: Ints) -> Mask:
    """Return a mask over `ts`: true in the daytime of a date on which `calendar` has no trading."""
    first_day, last_day = calendar.to_day(np.array([ts.min(), ts.max()]))
    sessions = calendar.get_sessions(int(ts.min()), int(ts.max()))
    days = np.arange(first_day, last_day + 1)
    days = days[~np.isin(days, sessions.day) & ~np.isin(days, calendar.to_day(sessions.open))]
    # Counted back from the end of the day, because daylight saving time changes in the early morning.
    bounds = calendar.to_midnight(days + 1)[:, None] - DAY + _SPECIAL_SESSION_HOURS * HOUR
    is_inside: Mask = np.searchsorted(bounds.ravel(), ts, side="right") % 2 == 1
    return is_inside
