"""Groups a stream's bars into one step for each close, also for a close whose bars are missing."""

import heapq
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from replay.calendars import Calendar, get_venue
from replay.columnar.batch import Batch
from replay.events import CONSTRUCTED, Bar, Event, Instrument, Membership
from replay.reference.symbol_intervals import qualify_previous_id
from replay.scan.selection import Selection
from replay.stream.bar_schedule import NO_CLOSE, BarSchedule
from replay.stream.cursor import BarrierState, StreamPosition
from replay.stream.markers import Marker, Timer
from replay.stream.query import StreamQuery
from replay.timeframes import Timeframe
from replay.times import EARLIEST, LATEST, to_text

MAX_EMPTY_STEPS = 10_000
"""The limit on consecutive empty steps before `CaughtUp`: a recording may start years after a backfill."""


@dataclass
class Close:
    """The bars that closed at `time`. Iteration yields them, ordered by instrument."""

    time: int
    available_at: int
    """The stream's clock at this step: when the last bar arrived, or the wait timed out."""
    bars: dict[str, Bar] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    events: list[Event | Marker] = field(default_factory=list)
    """The other items since the last step: flags, funding, timers, and bars that missed their step."""

    def __iter__(self) -> Iterator[Bar]:
        return iter(self.bars.values())

    def __len__(self) -> int:
        return len(self.bars)

    def __repr__(self) -> str:
        contents = f"bars={reprlib.repr(list(self.bars))}, missing={reprlib.repr(self.missing)}"
        return f"<Close at {to_text(self.time)}: {contents}, {len(self.events):,} other events>"


class _VenueState:
    """A venue's subscribed instruments, and the schedule and lag of its latest bar."""

    def __init__(self, calendar: Calendar, timeframe: Timeframe) -> None:
        self.subscribed: set[str] = set()
        self.schedule: BarSchedule | None = None
        self.ts, self.is_constructed, self.close, self.lag_ns = EARLIEST, False, EARLIEST, 0
        self.first_close, self.has_extended_hours = NO_CLOSE, False
        self._calendar, self._timeframe = calendar, timeframe

    def observe_bar(self, ts: int, is_constructed: bool, available_at: int) -> int:
        """Return the bar's close. The first bar of a later close becomes the latest."""
        schedule = self.schedule
        if schedule is None or not schedule.matches_bar(ts, is_constructed):
            schedule = BarSchedule(self._calendar, self._timeframe, ts, is_constructed)
        close = schedule.compute_close(ts)
        if close > self.close:
            self.schedule, self.ts, self.is_constructed = schedule, ts, is_constructed
            self.close, self.lag_ns = close, available_at - close
            self.first_close = min(self.first_close, close)
            if not self._calendar.is_always_open and schedule.find_next_close(close - 1) != close:
                self.has_extended_hours = True
        return close

    def has_close_at(self, time: int) -> bool:
        if self.close == time:
            return True
        if (schedule := self.schedule) is None:
            ts = self._calendar.compute_buckets(np.array([time - 1]), self._timeframe)[0][0]
            schedule = BarSchedule(self._calendar, self._timeframe, int(ts), is_constructed=True)
        return schedule.find_next_close(time - 1) == time


class BarCloseBarrier:
    def __init__(
        self, stream: StreamQuery, timeframe: Timeframe, wait_ns: int, position: StreamPosition
    ) -> None:
        self._stream, self._timeframe, self._wait_ns, self._position = stream, timeframe, wait_ns, position
        self._data_end = LATEST if stream.follow else stream.source.get_bars_end(timeframe)
        if stream.is_fixed and (history := stream.source.history):
            # Warns if the lake has no bars of `timeframe`, since there would be no steps.
            history.snapshot.validate_selection(Selection(timeframes=frozenset([timeframe.name])))
        self._universe = stream.selection.universe
        self._venues: dict[str, _VenueState] = {}
        self._subscribed: dict[str, _VenueState] = {}
        self._unsubscribe_times: dict[str, int] = {}
        self._unsubscribe_queue: list[tuple[int, str]] = []
        self._open: dict[int, Close] = {}
        self._last_close_ns, self._empty_steps = EARLIEST, 0
        self._last_nonempty_ns = EARLIEST
        """The last close whose step had bars."""
        self._buffered_events: list[Event | Marker] = []
        self._clock, self._last_marker_ns = position.position[0], EARLIEST
        self._idle_until = EARLIEST
        """Before this time, only an event can make a step due."""
        instruments = stream.selection.instruments
        # With patterns, the instruments are learned from the stream, since the catalog would leak the future.
        self._is_subscription_complete = bool(instruments and not instruments.globs)
        if stream.resume_cursor and stream.resume_cursor.barrier_state:
            self._restore_state(stream.resume_cursor.barrier_state)
        elif instruments:
            self._subscribe_instruments(set(instruments.patterns) - set(instruments.globs))
            self._load_previous_bars()

    def _get_venue(self, name: str) -> _VenueState:
        if name not in self._venues:
            self._venues[name] = _VenueState(self._stream.source.get_calendar(name), self._timeframe)
        return self._venues[name]

    def _subscribe_instruments(self, names: Iterable[str]) -> None:
        for name in names:
            venue = self._subscribed[name] = self._get_venue(get_venue(name))
            venue.subscribed.add(name)

    def _load_previous_bars(self) -> None:
        """Load the last bars before the window, so that a window that begins in an outage has steps."""
        stream, timeframe = self._stream, self._timeframe
        if not (self._subscribed and (history := stream.source.history)):
            return
        kinds, timeframes = frozenset(["bar"]), frozenset([timeframe.name])
        selection = replace(stream.selection, kinds=kinds, timeframes=timeframes, revisions=False)
        for count in (2, 100, MAX_EMPTY_STEPS):
            start = max(stream.start - count * timeframe.ns, EARLIEST)
            items = history.iter_items(selection, start, stream.start, False)
            if batches := [item for item in items if isinstance(item, Batch) and len(item)][-1:]:
                for bar in batches[0].slice_window(int(batches[0].times[-1]) - timeframe.ns, LATEST):
                    venue = self._get_venue(get_venue(bar.instrument))
                    venue.observe_bar(bar.ts, bar.source == CONSTRUCTED, bar.available_at)
                return

    def _restore_state(self, state: BarrierState) -> None:
        self._last_close_ns, self._empty_steps = state.last_close_ns, state.empty_steps
        nonempty_ns = state.last_nonempty_ns
        self._last_nonempty_ns = state.last_close_ns if nonempty_ns is None else nonempty_ns
        self._is_subscription_complete |= state.last_close_ns > EARLIEST
        self._subscribe_instruments(state.subscribed)
        self._buffered_events = list(state.buffered_events)
        for time, deadline, bars in state.open_closes:
            self._open[time] = Close(time, deadline, {bar.instrument: bar for bar in bars})
        for name, ts, is_constructed, lag_ns in state.latest_bars:
            venue = self._get_venue(name)
            venue.observe_bar(ts, is_constructed, ts)
            venue.lag_ns, venue.first_close = lag_ns, state.first_closes.get(name, state.last_close_ns)
        for name in state.extended_venues:
            self._get_venue(name).has_extended_hours = True
        for name, ts in state.unsubscribe_times.items():
            self._schedule_unsubscribe(name, ts)

    def get_state(self) -> BarrierState:
        venues = {name: venue for name, venue in sorted(self._venues.items()) if venue.schedule}
        return BarrierState(
            last_close_ns=self._last_close_ns,
            subscribed=sorted(self._subscribed),
            open_closes=[(close.time, close.available_at, list(close)) for close in self._open.values()],
            latest_bars=[(name, each.ts, each.is_constructed, each.lag_ns) for name, each in venues.items()],
            unsubscribe_times=dict(self._unsubscribe_times),
            empty_steps=self._empty_steps,
            extended_venues=[name for name, venue in venues.items() if venue.has_extended_hours],
            last_nonempty_ns=self._last_nonempty_ns,
            buffered_events=[item for item in self._buffered_events if isinstance(item, Event | Timer)],
            first_closes={name: venue.first_close for name, venue in venues.items()},
        )

    def iter_closes(self, item: Batch | Marker) -> Iterator[Close]:
        if isinstance(item, Marker):
            # An instant's steps come before its markers, whether or not a batch has reached it.
            if item.available_at > self._last_marker_ns:
                yield from self._emit_due_closes(item.available_at, item.available_at >= self._stream.end)
            self._buffered_events.append(self._position.track_marker(item))
            self._last_marker_ns = item.available_at
            self._clock, self._idle_until = max(self._clock, item.available_at), EARLIEST
            return
        events = self._position.track_events(item)
        for time, size in zip(*item.find_instants(), strict=True):
            if time > self._idle_until:
                yield from self._emit_due_closes(time - 1)
            self._clock = time
            self._add_events(islice(events, size))
            yield from self._emit_due_closes(time)
        yield from self._emit_due_closes(item.until, is_window_end=item.until >= self._stream.end)

    def _add_events(self, events: Iterable[Event]) -> None:
        timeframe, subscribed = self._timeframe.name, self._subscribed
        last_venue, last_ts, last_source, close = None, EARLIEST, "", None
        for event in events:
            if not (type(event) is Bar and event.timeframe == timeframe):
                self._add_other_event(event)
                continue
            name = event.instrument
            venue = subscribed.get(name) or self._subscribe_from_bar(event)
            # Most bars have the same close as the previous one.
            if close is None or venue is not last_venue or event.ts != last_ts or event.source != last_source:
                last_venue, last_ts, last_source = venue, event.ts, event.source
                close = self._get_open_close(event, venue)
            if close is None:
                self._buffered_events.append(event)
            elif event.retracted:
                close.bars.pop(name, None)
            else:
                close.bars[name] = event

    def _subscribe_from_bar(self, bar: Bar) -> _VenueState:
        """Subscribe to the bar's instrument, unless the bar is a revision or predates an unsubscription."""
        name = bar.instrument
        venue = self._get_venue(get_venue(name))
        if bar.revision == 0 and bar.ts >= self._unsubscribe_times.get(name, EARLIEST):
            self._unsubscribe_times.pop(name, None)
            self._subscribe_instruments([name])
        return venue

    def _get_open_close(self, bar: Bar, venue: _VenueState) -> Close | None:
        """Return the bar's open close, or None if it is too late. A close with an empty step can reopen."""
        time = venue.observe_bar(bar.ts, bar.source == CONSTRUCTED, bar.available_at)
        if time not in self._open and time > self._last_nonempty_ns and bar.revision == 0:
            # If the feed's lag exceeds the wait, the wait starts at the first bar.
            start = time if bar.available_at <= time + self._wait_ns else bar.available_at
            self._open[time] = Close(time, start + self._wait_ns)
        return self._open.get(time)

    def _add_other_event(self, event: Event) -> None:
        self._buffered_events.append(event)
        if isinstance(event, Instrument) and event.state == "renamed" and event.previous_id:
            name = qualify_previous_id(event.instrument, event.previous_id)
        elif (isinstance(event, Instrument) and event.state == "delisted") or (
            isinstance(event, Membership) and event.universe == self._universe and not event.member
        ):
            name = event.instrument
        else:
            return
        if event.retracted:
            self._unsubscribe_times.pop(name, None)
        else:
            # A universe's stream ends before the bar that closes as its member leaves.
            self._schedule_unsubscribe(name, event.ts - isinstance(event, Membership))

    def _schedule_unsubscribe(self, name: str, ts: int) -> None:
        self._unsubscribe_times[name] = ts
        heapq.heappush(self._unsubscribe_queue, (ts, name))

    def _unsubscribe_before(self, time: int) -> None:
        while self._unsubscribe_queue and self._unsubscribe_queue[0][0] < time:
            ts, name = heapq.heappop(self._unsubscribe_queue)
            if self._unsubscribe_times.get(name) == ts and name in self._subscribed:
                self._subscribed.pop(name).subscribed.remove(name)

    def _emit_due_closes(self, now: int, is_window_end: bool = False) -> Iterator[Close]:
        """Yield the steps due by `now`. With `is_window_end`, waits end: no other window has these bars."""
        while True:
            first = self._open[min(self._open)] if self._open else None
            time = self._find_next_expected()
            if self._unsubscribe_queue:
                self._unsubscribe_before(min(time, now + 1, NO_CLOSE if first is None else first.time))
                time = self._find_next_expected()
            ready_at = NO_CLOSE if first is None else self._compute_ready_time(first, is_window_end)
            is_empty = first is None or time < first.time
            if is_empty and time <= now:
                ready_at = min(ready_at, self._compute_deadline(time, is_window_end))
            if ready_at > now:
                self._idle_until = min(time, ready_at)
                return
            close = Close(time, ready_at) if is_empty else self._open.pop(min(self._open))
            yield self._finalize_close(close, ready_at)

    def _find_next_expected(self) -> int:
        """Return the next close that has a step even without bars."""
        time = self._find_close_after(self._last_close_ns)
        if time <= self._data_end and self._empty_steps < MAX_EMPTY_STEPS:
            return time
        if not self._buffered_events:
            return NO_CLOSE
        return self._find_close_after(max(self._last_close_ns, self._buffered_events[0].available_at - 1))

    def _find_close_after(self, time: int) -> int:
        first, start = NO_CLOSE, self._stream.start
        for venue in self._venues.values():
            if venue.schedule and venue.subscribed:
                # Closes that were due before the window are excluded.
                after = max(time, venue.first_close, start - venue.lag_ns)
                first = min(first, venue.schedule.find_next_close(after))
        return first

    def _compute_deadline(self, time: int, is_window_end: bool) -> int:
        """Return the end of the wait for the close at `time`, which has no bars."""
        deadlines = []
        for venue in self._venues.values():
            if not (venue.schedule and venue.subscribed and venue.has_close_at(time)):
                continue
            if venue.lag_ns > self._wait_ns:
                # A late feed's delay varies, as on a half day.
                next_close = venue.schedule.find_next_close(time)
                deadlines.append(max(time + venue.lag_ns + self._wait_ns, next_close))
            else:
                limit = self._stream.end if is_window_end and not venue.lag_ns else LATEST
                deadlines.append(min(time + self._wait_ns, limit))
        return max(deadlines)

    def _find_incomplete_venues(self, close: Close) -> list[_VenueState]:
        """Return the venues that have `close` and lack a bar for it."""
        bars = close.bars.keys()
        return [
            venue
            for venue in self._venues.values()
            if not bars >= venue.subscribed
            and (venue.has_close_at(close.time) or not bars.isdisjoint(venue.subscribed))
        ]

    def _compute_ready_time(self, close: Close, is_window_end: bool) -> int:
        bars = close.bars.keys()
        if self._is_subscription_complete and not (
            any(venue.has_extended_hours and not bars >= venue.subscribed for venue in self._venues.values())
            or self._find_incomplete_venues(close)
        ):
            return self._clock
        return min(close.available_at, self._stream.end) if is_window_end else close.available_at

    def _finalize_close(self, close: Close, time: int) -> Close:
        if time > self._clock:
            self._clock = time
            self._position.advance_clock(time)
        close.available_at = self._clock
        for venue in self._find_incomplete_venues(close):
            close.missing += venue.subscribed.difference(close.bars)
        close.missing.sort()
        if (names := sorted(close.bars)) != list(close.bars):
            close.bars = {name: close.bars[name] for name in names}
        close.events, self._buffered_events = self._buffered_events, []
        self._last_close_ns, self._is_subscription_complete = max(self._last_close_ns, close.time), True
        self._last_nonempty_ns = close.time if close.bars else self._last_nonempty_ns
        self._empty_steps = 0 if close.bars or self._position.caught_up else self._empty_steps + 1
        return close
