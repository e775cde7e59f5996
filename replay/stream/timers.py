"""Timers on the stream's clock, so that they fire alike in replay and live."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import count, repeat

import numpy as np

from replay.calendars import Calendar, CalendarResolver, require_known_venue
from replay.columnar.batch import Batch
from replay.stream.markers import Items, Timer
from replay.stream.source import warn_if_following
from replay.timeframes import parse_step
from replay.times import DAY, EARLIEST, DurationLike, TimeLike, parse_duration, to_ns


@dataclass(frozen=True)
class Schedule:
    name: str
    times: Callable[[int, CalendarResolver], Iterator[int]] = field(repr=False)
    """Generates the sorted times after a given one. Streams are pickled, so it cannot be a closure."""


def _parse_offset(offset: DurationLike) -> int:
    if isinstance(offset, timedelta):
        return parse_duration(abs(offset), "offset") * (-1 if offset.days < 0 else 1)
    text = str(offset).strip()
    return parse_duration(text.lstrip("+-"), "offset") * (-1 if text.startswith("-") else 1)


def every(period: DurationLike, offset: DurationLike = "0", name: str | None = None) -> Schedule:
    """Fire at each multiple of `period` since midnight UTC of 1970-01-01, shifted by `offset`.

    Weeks ("1w") start on Monday. Months ("1mo"), quarters ("1q") and years ("1y") start on the 1st.
    """
    step, offset_ns = parse_step(period, "period"), _parse_offset(offset)
    times = partial(_generate_periodic_times, step.ns, step.origin_ns + offset_ns)
    if step.months:
        times = partial(_generate_monthly_times, step.months, offset_ns)
    return Schedule(name or f"every {period}", times)


def at(time: TimeLike, name: str | None = None) -> Schedule:
    """Fire once, at `time`."""
    return Schedule(name or f"at {time}", partial(_generate_single_time, to_ns(time)))


def session_open(venue: str, offset: DurationLike = "0", name: str | None = None) -> Schedule:
    """Fire at each of a venue's opens, shifted by `offset`, such as "15m" or "-15m"."""
    times = partial(_generate_session_times, venue, "open", _parse_offset(offset))
    return Schedule(name or f"{venue} open", times)


def session_close(venue: str, offset: DurationLike = "0", name: str | None = None) -> Schedule:
    """Fire at each of a venue's closes, early ones included, shifted by `offset`."""
    times = partial(_generate_session_times, venue, "close", _parse_offset(offset))
    return Schedule(name or f"{venue} close", times)


def _generate_periodic_times(period_ns: int, offset_ns: int, after: int, _: object) -> Iterator[int]:
    return count(after - (after - offset_ns) % period_ns + period_ns, period_ns)


def _generate_monthly_times(months: int, offset_ns: int, after: int, _: object) -> Iterator[int]:
    last_month = int(np.datetime64((after - offset_ns) // DAY, "D").astype("datetime64[M]").astype(np.int64))
    for month in count(last_month - last_month % months + months, months):
        yield int(np.datetime64(month, "M").astype("datetime64[D]").astype(np.int64)) * DAY + offset_ns


def _generate_single_time(ns: int, after: int, _: object) -> Iterator[int]:
    return iter([ns] if ns > after else [])


def _generate_session_times(
    venue: str, edge: str, offset_ns: int, after: int, calendars: CalendarResolver
) -> Iterator[int]:
    calendar = calendars(venue)
    for start in count(after - offset_ns, 90 * DAY):
        edges = getattr(calendar.get_sessions(start, start + 90 * DAY), edge)
        yield from (edges[(edges > start) & (edges <= start + 90 * DAY)] + offset_ns).tolist()


def insert_timers(
    items: Items, schedules: Sequence[Schedule], after: int, calendars: CalendarResolver, follow: bool
) -> Items:
    """Insert each timer after the events of its instant. Timers of one instant keep their given order."""

    def get_calendar(venue: str) -> Calendar:
        with warn_if_following(follow):
            require_known_venue(venue, calendars(venue))
        return calendars(venue)

    timelines = [schedule.times(after, get_calendar) for schedule in schedules]
    queue = heapq.merge(*(zip(times, repeat(index)) for index, times in enumerate(timelines)))
    due = next(queue, None)
    for item in items:
        while isinstance(item, Batch) and due is not None and due[0] <= item.until:
            if len(item) and item.times[0] <= due[0]:
                yield item.slice_window(EARLIEST - 1, due[0])
                item = item.slice_window(due[0], item.until)
            yield Timer(due[0], schedules[due[1]].name)
            due = next(queue, None)
        yield item
