"""The definition of a stream, without the state of any iteration."""

import reprlib
from collections.abc import Collection, Generator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from replay.columnar.batch import Batch
from replay.columnar.digest import Digest
from replay.errors import InputError, LakeError
from replay.kinds import KINDS, Kind, build_union_fields
from replay.lake.forks import require_unforked
from replay.scan.conditions import (
    AndCondition,
    RegularHoursCondition,
    WhereCondition,
    build_event_schema,
    get_conditions,
    parse_predicate,
)
from replay.scan.selection import Expression, OneOrMore, Selection
from replay.stream.cursor import Cursor
from replay.stream.lake_reader import LakeReader
from replay.stream.markers import Items, Timer
from replay.stream.pacing import Pace, emit_idle_markers
from replay.stream.scan import Scan
from replay.stream.source import EventSource, LakeSource
from replay.stream.timers import Schedule, insert_timers
from replay.times import LATEST, to_text


@dataclass(repr=False)
class StreamQuery:
    """The events of `source` that match `selection` and are available in (start, end], and their markers."""

    source: EventSource
    selection: Selection
    start: int
    end: int
    follow: bool = False
    pace: Pace | None = None
    timers: tuple[Schedule, ...] = ()
    quiet_after_ns: int | None = None
    resume_cursor: Cursor | None = None

    def __post_init__(self) -> None:
        if self.start > self.end:
            start, end = to_text(self.start), to_text(self.end)
            raise InputError(f"the window is reversed: it starts at {start} and ends at {end}")
        self.selection.select_kinds(self.source.kinds)

    def __repr__(self) -> str:
        unfiltered, terms = Selection().filters, [f"version={self.version}"]
        terms += (
            f"{name}={reprlib.repr(value)}"
            for name, value in self.selection.filters.items()
            if value != unfiltered[name]
        )
        if conditions := get_conditions(self.selection):
            terms.append(f"conditions={len(conditions)}")
        if self.timers:
            terms.append(f"timers={reprlib.repr([timer.name for timer in self.timers])}")
        end = "LIVE" if self.is_endless else to_text(self.end)
        return f"<Stream from {to_text(self.start)} to {end}: {', '.join(terms)}>"

    @property
    def kinds(self) -> list[Kind]:
        """The kinds that the stream selects, in tie order."""
        return self.selection.select_kinds(self.source.kinds)

    @property
    def version(self) -> int:
        """The lake version that this stream reads."""
        return self.source.origin.version

    @property
    def is_fixed(self) -> bool:
        """Whether the stream is a whole window of events that a lake already stores."""
        return isinstance(self.source, LakeSource) and not self.follow and self.resume_cursor is None

    @property
    def is_endless(self) -> bool:
        return self.follow and self.end == LATEST

    def where(self, condition: Expression, *, kinds: OneOrMore = None) -> Self:
        """Return the stream of events for which `condition`, SQL text or a Polars expression, is true.

        It is evaluated row by row. A column that an event's kind lacks is null, so the event fails a test
        of it. With `kinds`, only those are tested and the others pass.
        """
        tested = Selection.from_filters(kinds)
        fields = build_union_fields(tested.select_kinds(self.source.kinds) if tested.kinds else self.kinds)
        predicate = parse_predicate(condition, build_event_schema(fields))
        instruments = self.build_scan().snapshot.catalog["instrument"].unique() if self.is_fixed else None
        return self._with_condition(WhereCondition(condition, predicate, fields, tested.kinds, instruments))

    def regular_hours(self) -> Self:
        """Return the stream without the trades, intraday bars and flags whose `ts` is outside a session."""
        # The condition is pickled for workers, which need the snapshot but not the source's lake.
        calendars = self.build_scan().snapshot if self.is_fixed else self.source
        return self._with_condition(RegularHoursCondition(calendars.get_calendar))

    def _with_condition(self, condition: WhereCondition | RegularHoursCondition) -> Self:
        combined = AndCondition((*get_conditions(self.selection), condition))
        return replace(self, selection=replace(self.selection, condition=combined))

    def build_scan(self, columns: Collection[str] | None = None) -> Scan:
        if not (self.is_fixed and isinstance(self.source, LakeSource)):
            raise InputError("this needs a window of a lake, not a live, resumed or Kafka stream")
        self.source.lake.require_open()
        return Scan(self.source.snapshot, self.selection, self.start, self.end, columns)

    def get_lake(self, now: int, kind: str) -> LakeReader:
        """Return the lake for a read of `kind` as of `now`."""
        # A read also uses flags and reference events, but ticks only if it returns them.
        kinds = frozenset(name for name, other in KINDS.items() if name == kind or not other.is_tick)
        return self.source.get_lake(now, kinds)

    def iter_items(self) -> Items:
        """Return the batches and markers. An empty batch only advances time."""
        require_unforked()
        cursor = self.resume_cursor
        # A cursor can be inside an instant, so that instant is read again.
        after = max(cursor.at - 1, self.start) if cursor else self.start
        items = self.source.iter_items(self.selection, after, max(self.end, after), self.follow)
        if self.quiet_after_ns is not None:
            items = emit_idle_markers(items, self.quiet_after_ns)
        if self.timers:
            items = insert_timers(items, self.timers, after, self.source.get_calendar, self.follow)
        if cursor:
            items = _skip_to_cursor(items, cursor)
        return self.pace.delay_items(items) if self.pace else items

    def iter_first(self, count: int) -> Generator[Batch]:
        """Yield the first `count` events, without pacing."""
        for item in replace(self, pace=None, timers=(), follow=False).iter_items() if count else ():
            if isinstance(item, Batch):
                yield item.slice(0, count)
                if (count := count - len(item)) <= 0:
                    return

    def digest(self) -> Digest:
        """Return the count of the events and a hash of their content and order.

        A resumed stream includes the events before its cursor.
        """
        batches = (item for item in self.iter_items() if isinstance(item, Batch))
        initial = self.resume_cursor.digest if self.resume_cursor else Digest()
        return reduce(Digest.with_batch, batches, initial)


def _skip_to_cursor(items: Items, cursor: Cursor) -> Items:
    event_count, timer_count = cursor.events_at, cursor.timers_at
    for item in items:
        if isinstance(item, Timer) and item.available_at == cursor.at and timer_count:
            timer_count -= 1
            continue
        if isinstance(item, Batch) and item.until >= cursor.at and event_count:
            if np.searchsorted(item.times, cursor.at, side="right") < event_count:
                raise LakeError(f"the events at the cursor's time, {to_text(cursor.at)}, are no longer there")
            item, event_count = item.slice(event_count, len(item)), 0
        yield item
