"""The vendor plug-in interface: one `Series` subclass for each type of data that a vendor serves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import ClassVar

import numpy as np

from ingest.backfill.fetcher import Fetcher
from ingest.delivery import Delivery
from ingest.transaction.coverage import CoverageKey, Span
from ingest.transaction.transaction import Transaction
from replay.calendars import Calendar
from replay.kinds import get_kind
from replay.timeframes import parse_timeframe
from replay.times import DAY

_TASK_BARS = 50_000


@dataclass(frozen=True)
class Fetched:
    """One downloaded span of a series."""

    read: Callable[[], Iterable[Delivery]]
    """Returns the rows, without using the network. It may be called more than once."""
    until: int | None = None
    """The end of the vendor's data, if more of the span may be published later."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """Added to the report, such as rows that were skipped."""
    on_commit: Callable[[Transaction], None] | None = None
    """An additional change to the transaction that stores the rows."""
    since: int | None = None
    """The start of what the vendor showed that it holds. Earlier time gets no coverage."""
    unavailable: Sequence[Span] = ()
    """The parts of the span that the vendor no longer keeps. They get no coverage, and count as failures."""
    remove_lines: Callable[[set[int]], dict[int, str]] | None = None
    """For a file: removes the lines with these numbers from later reads, and returns their text."""
    record_count: int = 0
    """The number of valid records, if `read` returns fewer rows."""


@dataclass(frozen=True, kw_only=True)
class Series(ABC):
    """One kind of event from one source, for one symbol or a whole venue."""

    source: str
    kind: str
    venue: str
    symbol: str | None = None
    """The symbol as stored, without the venue. None if one fetch returns all the venue's symbols."""
    timeframe: str = ""
    variant: str = ""
    """Distinguishes otherwise equal series, such as a source's splits and its dividends."""
    is_snapshot: bool = False
    """True for a vendor's current list: every run fetches all of it, and it has no coverage."""
    fallback: Series | None = None
    """Fetches the spans that this series does not plan or has not published."""
    overdue_ns: int = 7 * DAY
    """A series of which nothing is published this long after its time is assumed not to exist."""

    clips: ClassVar[bool] = True
    """Whether the engine drops the rows whose `ts` is outside the fetched span."""

    @abstractmethod
    def fetch(self, span: Span, fetcher: Fetcher) -> Fetched:
        """Download `span`, making each request through `fetcher.call`. Must be thread-safe.

        A `ReplayError` fails only this span.
        """

    def pieces(self, span: Span, calendar: Calendar) -> Iterable[Span]:
        """Split `span` into the spans that are fetched and stored atomically. Omitted time is skipped."""
        if get_kind(self.kind).is_tick:
            return split_by_session_day(span, calendar, include_eves=True)
        step = self.bar_length_ns * _TASK_BARS or 3650 * DAY
        return (Span(start, min(start + step, span.end)) for start in range(span.start, span.end, step))

    def complete_until(self, now: int) -> int:
        """Return the `ts` before which a response at `now` is complete. Later rows get no coverage."""
        return now - self.bar_length_ns

    @property
    def bar_length_ns(self) -> int:
        return parse_timeframe(self.timeframe).ns if self.timeframe else 0

    @property
    def instrument(self) -> str:
        return f"{self.venue}:{self.symbol or '*'}"

    @property
    def key(self) -> CoverageKey:
        return CoverageKey(self.source, self.variant, self.kind, self.timeframe, self.instrument)

    @property
    def label(self) -> str:
        return " ".join(filter(None, [self.instrument, self.timeframe, self.variant or self.kind]))


# Every symbol of a run requests the same days.
@lru_cache(maxsize=2**12)
def get_day_span(ts: int, calendar: Calendar) -> Span:
    """Return the venue's day that contains `ts`."""
    return Span(*calendar.to_midnight(calendar.to_day(np.array([ts])) + np.arange(2)).tolist())


@lru_cache(maxsize=16)
def split_by_session_day(span: Span, calendar: Calendar, include_eves: bool = False) -> tuple[Span, ...]:
    """Return the part of `span` within each of the venue's days that has a session.

    `include_eves` adds the days on whose evening the next day's trading starts, such as Sundays.
    """
    sessions = calendar.get_sessions(*span)
    dates = sessions.day
    if include_eves:
        starts = np.minimum(sessions.open, calendar.to_trade_date_start(dates))
        dates = np.union1d(dates, calendar.to_day(starts))
    days = map(Span, calendar.to_midnight(dates).tolist(), calendar.to_midnight(dates + 1).tolist())
    return tuple(part for day in days if not (part := day.intersect_span(span)).is_empty)
