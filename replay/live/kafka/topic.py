"""The subscriber: the public `Topic`, and the event source of its streams."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from replay.api import Lake
from replay.calendars import Calendar, resolve_calendar
from replay.columnar.batch import Batch
from replay.custom_kinds import build_custom_kind, merge_kinds
from replay.errors import InputError
from replay.kinds import Kind
from replay.lake.storage import Location
from replay.live.kafka import coverage
from replay.live.kafka.batches import BatchAssembler
from replay.live.kafka.connection import Connection
from replay.live.kafka.coverage import EventBuffer, OtherVersion, TopicSnapshot
from replay.live.kafka.errors import SequenceError, TopicError, UnreachableError, log
from replay.live.kafka.messages import FORMAT_VERSION, Seal, StreamDescriptor
from replay.live.kafka.reader import OpenTopic, TopicHead, TopicReader, open_reader
from replay.live.kafka.sequence import SequenceValidator
from replay.live.kafka.settings import TopicAddress
from replay.read.reads import resolve_timeframes
from replay.scan.selection import InstrumentFilter, Selection
from replay.stream.cursor import Cursor
from replay.stream.lake_reader import LakeReader
from replay.stream.markers import CaughtUp, Items
from replay.stream.source import ALL_KINDS, LakeSource, StreamOrigin, check_instruments
from replay.stream.stream import LIVE, Live, Stream
from replay.stream.universe import restrict_to_universe
from replay.timeframes import Timeframe
from replay.times import EARLIEST, LATEST, ParsedTime, TimeLike, to_text

PUBLISHER_WAIT_SECONDS = 5
BROKER_TIMEOUT_SECONDS = 120
"""Timeouts of a stream that does not follow. A follower waits indefinitely."""


class Topic:
    """The topic at kafka://host:port/topic. With a `lake`, history comes from there."""

    def __init__(self, url: str, lake: Lake | Location | None = None) -> None:
        self.address = TopicAddress.from_url(url)
        self._lake = lake if lake is None or isinstance(lake, Lake) else Lake(lake)

    def __repr__(self) -> str:
        return f"Topic({str(self.address)!r})"

    def stream(self, start: TimeLike, end: TimeLike | Live, **options: Any) -> Stream:
        """As `Lake.stream`. Filters default to the publisher's, and may only narrow them."""
        options["timeframes"] = resolve_timeframes(options.pop("timeframe", None), options.get("timeframes"))
        filters = {name: options.pop(name) for name in Selection().filters if name in options}
        return self._create_stream(Selection.from_filters(**filters), start, end, **options)

    def resume(self, cursor: Cursor, end: TimeLike | Live, **options: Any) -> Stream:
        """As `Lake.resume`, for a cursor from this topic or from the lake version that it holds."""
        selection, start = Selection.from_filters(**cursor.filters), ParsedTime(cursor.start)
        stream = self._create_stream(selection, start, end, resume_cursor=cursor, **options)
        if stream.source.origin != (cursor.lake_id, cursor.version, cursor.pinned):
            raise InputError(f"the cursor belongs to another lake or version than {self.address} holds")
        if stream.selection.filters != cursor.filters:
            raise InputError(f"the cursor's stream has events that the filters of {self.address} leave out")
        return stream

    def _create_stream(
        self, requested: Selection, start: TimeLike, end: TimeLike | Live, **options: Any
    ) -> Stream:
        follow = end is LIVE or options.get("follow", False)
        with Connection(self.address) as connection:
            reader = open_reader(connection, wait=follow)
            if (head := reader.wait_for_head() if follow else reader.read_head()) is None:
                fallback = self._get_fallback_source(reader)
                return Stream.from_arguments(fallback, requested, start, end, **options)
            source = self._create_source(head)
            if source.history and not options.get("resume_cursor"):
                requested = source.history.snapshot.resolve_names(requested)
            requested.select_kinds(source.kinds)
            url, has_lake = str(self.address), bool(self._lake)
            selection = coverage.resolve_selection(requested, head.descriptor, url, has_lake)
            stream = Stream.from_arguments(source, selection, start, end, **options)
            if source.history:
                check_instruments(source.history.snapshot, requested, follow)
            after = max(stream.resume_cursor.at - 1, stream.start) if stream.resume_cursor else stream.start
            source.plan_switch(reader.open_topic(head), after, stream.end, follow)
            return stream

    def _create_source(self, head: TopicHead) -> TopicSource:
        lake, stream = self._lake, head.descriptor
        if lake is None:
            return TopicSource(self.address, stream, None, head.seal)
        coverage.require_same_lake(lake, stream, self.address)
        is_same_version = coverage.has_version(lake, stream)
        if is_same_version and not lake.is_pinned:
            return TopicSource(self.address, stream, coverage.open_published_source(lake, stream), head.seal)
        history = coverage.get_lake_source(lake)
        other_version = None if is_same_version else OtherVersion(history, stream)
        return TopicSource(self.address, stream, history, head.seal, other_version)

    def _get_fallback_source(self, reader: TopicReader) -> LakeSource | TopicSource:
        if self._lake is None and reader.get_offset_range().start:
            raise TopicError(f"retention has removed every event of {self.address}; read them from a lake")
        log.warning("%s is empty%s", self.address, ", so all comes from the lake" * bool(self._lake))
        if self._lake:
            return coverage.get_lake_source(self._lake)
        descriptor = StreamDescriptor(FORMAT_VERSION, "", -1, True, {}, EARLIEST, {})
        return TopicSource(self.address, descriptor, None)


@dataclass(frozen=True)
class TopicSource:
    address: TopicAddress
    descriptor: StreamDescriptor
    history: LakeSource | None
    seal: Seal | None = None
    """The topic's last seal when the stream was created."""
    other_version: OtherVersion | None = None
    """None if `history` reads the topic's lake version."""
    buffer: EventBuffer | None = None
    """Set only in an iteration's copy, which adds each batch to it."""
    lookup_buffer: EventBuffer | None = None
    """Likewise, but it gains events only when a lookup needs them."""

    @property
    def origin(self) -> StreamOrigin:
        return self.descriptor.origin

    @property
    def kinds(self) -> dict[str, Kind]:
        published = map(build_custom_kind, self.descriptor.kind_definitions)
        return merge_kinds([*published, *(self.history.kinds.values() if self.history else ())])

    def require_events(self, selection: Selection, consumer: str = "the broker") -> None:
        unset = Selection().filters
        for name, value in selection.filters.items():
            setting = self.descriptor.filters.get(name, unset[name])
            if setting == unset[name] or (name == "timeframes" and "bar" not in (selection.kinds or ["bar"])):
                continue
            if value == unset[name] or not coverage.is_filter_covered(name, setting, value):
                requirement = (
                    f"the events that {name} leaves out" if value == unset[name] else f"{name}={value}"
                )
                raise InputError(
                    f"{consumer} needs {requirement}, but {self.address} was published with "
                    f"{name}={setting}; widen the publisher's filter"
                )

    def get_calendar(self, instrument: str) -> Calendar:
        return resolve_calendar(instrument, self.descriptor.calendars)

    def find_venues(self, kinds: Collection[str], instruments: InstrumentFilter | None) -> set[str]:
        if self.history:
            return self.history.find_venues(kinds, instruments)
        venues = {venue for kind in kinds for venue in self.descriptor.venues.get(kind, ())}
        # A venue's names sort between these two bounds.
        return {
            each for each in venues if instruments is None or instruments.overlaps(f"{each}:", f"{each};")
        }

    def get_bars_end(self, timeframe: Timeframe) -> int:
        times = [self.history.get_bars_end(timeframe)] if self.history else []
        if self.seal and self.seal.state == "live":
            times.append(self.seal.available_at)
        elif self.seal and self.seal.last_event_at and not self.history:
            times.append(self.seal.last_event_at)
        return max(times, default=EARLIEST)

    def begin_iteration(self, end: int, follow: bool) -> Self:
        history = self.history and self.history.begin_iteration(end, follow)
        return replace(self, history=history, buffer=EventBuffer(end), lookup_buffer=EventBuffer())

    def get_lake(self, now: int, kinds: frozenset[str] = ALL_KINDS, *, is_lookup: bool = False) -> LakeReader:
        if self.history is None:
            raise InputError("a topic holds only the stream; for reads, open it as Topic(url, lake=...)")
        history, buffer = self.history, self.buffer or EventBuffer()
        lake, now = history.lake, min(now, buffer.end)
        if not self.other_version and self._get_coverage(history) < now:
            history = LakeSource(lake, lake.get_snapshot())
        covered_until = self._get_coverage(history)
        for each in filter(None, (self.buffer, self.lookup_buffer)):
            each.drop_covered(history.snapshot, covered_until)
        if covered_until >= now:
            return lake.with_snapshot(history.snapshot)
        if is_lookup and not kinds <= buffer.kinds:
            buffer = self.lookup_buffer or buffer
        if buffer.until < now or not kinds <= buffer.kinds:
            replace(self, history=history, buffer=buffer)._fill_buffer(history, buffer, now, kinds)
        assert buffer.base is not None
        stored, partitions = buffer.base, buffer.get_partitions()
        # The lake's journal supplies the events up to `buffer.start`, and the topic the later ones.
        journal = Batch(stored.unflushed, buffer.start).slice_window(EARLIEST, buffer.start)
        rows = Batch.from_runs([*journal.partitions.items(), *partitions.items()], buffer.until).partitions
        contents = stored.base, stored.latest, rows, buffer.until, stored.before_prunes, buffer.start
        return lake.with_snapshot(TopicSnapshot(*contents, address=self.address, descriptor=self.descriptor))

    def _get_coverage(self, history: LakeSource) -> int:
        """Return the time up to which `history` has all the publisher's events, regardless of filters."""
        if self.other_version:
            return EARLIEST
        return LATEST if self.descriptor.pinned else coverage.get_coverage(history, self.descriptor)

    def _fill_buffer(self, history: LakeSource, buffer: EventBuffer, now: int, kinds: frozenset[str]) -> None:
        """Fetch the events between the lake's end and `now`. The iteration buffers later ones itself."""
        with Connection(self.address) as connection:
            topic = self._open_topic(connection)
            is_reset = not kinds <= buffer.kinds
            start = self._get_coverage(history) if is_reset else buffer.until
            switch_time = self.plan_switch(topic, start, LATEST, True)
            if is_reset or switch_time > start:
                buffer.reset(history.snapshot, switch_time, kinds | buffer.kinds)
            if switch_time < (end := max(now, buffer.received_until)):
                for _ in self._iter_topic_items(topic, Selection(), switch_time, end, False):
                    pass

    def _open_topic(self, connection: Connection) -> OpenTopic:
        reader = open_reader(connection, wait=False)
        head = reader.read_head()
        if head is None or not head.descriptor.is_same_stream(self.descriptor):
            raise TopicError(f"{self.address} no longer holds the stream that it held")
        return reader.open_topic(head)

    def plan_switch(self, topic: OpenTopic, start: int, end: int, follow: bool) -> int:
        """Return the time up to which the lake supplies (start, end]. Raise `TopicError` for a gap."""
        seal = topic.head.seal
        switch_time = coverage.find_switch_time(self.history, self.other_version, topic, start)
        if not follow and seal.complete_to is not None and max(seal.complete_to, switch_time) < end:
            raise self._build_incomplete_error(seal)
        return min(switch_time, end)

    def _build_incomplete_error(self, seal: Seal) -> TopicError:
        return TopicError(
            f"{self.address} cannot give the whole window: its publisher has stopped at "
            f"{to_text(seal.complete_to or seal.available_at)}, so end there, or follow it"
        )

    def iter_items(self, selection: Selection, start: int, end: int, follow: bool) -> Items:
        if not self.descriptor.lake_id:
            # The topic was empty when the stream was made.
            yield Batch({}, end)
            return
        with Connection(self.address) as connection:
            topic = self._open_topic(connection)
            if not self.history or selection.universe == self.descriptor.filters["universe"]:
                yield from self._iter_lake_then_topic(topic, selection, start, end, follow)
                return
            # Resolve the members at a time that the lake covers, and track changes from there.
            resolved_at = min(start, self.plan_switch(topic, EARLIEST, end, follow))
            read_items = partial(self._iter_lake_then_topic, topic, start=resolved_at, end=end, follow=follow)
            for item in restrict_to_universe(read_items, self.history.snapshot, selection, resolved_at):
                if isinstance(item, Batch):
                    yield Batch(item.slice_window(start, end).partitions, max(item.until, start))
                else:
                    yield CaughtUp(max(item.available_at, start))

    def _iter_lake_then_topic(
        self, topic: OpenTopic, selection: Selection, start: int, end: int, follow: bool
    ) -> Items:
        switch_time = self.plan_switch(topic, start, end, follow)
        if self.history and switch_time > start:
            # The lake applies the universe only if the publisher did.
            scanned = selection if self.descriptor.filters["universe"] else replace(selection, universe=None)
            yield from self.history.iter_items(scanned, start, switch_time, False)
        if switch_time < end:
            yield from self._iter_topic_items(topic, selection, switch_time, end, follow)
            return
        yield Batch({}, end)
        if follow:
            yield CaughtUp(end)

    def _iter_topic_items(
        self, topic: OpenTopic, selection: Selection, position: int, end: int, follow: bool
    ) -> Items:
        reader, head, offset = topic.reader, topic.head, topic.oldest.offset
        if position > self.descriptor.start:
            offset = reader.find_offset_before(position, offset, head.offset)
        assembler, start = BatchAssembler(self.address.topic), position
        started_at, reachable_at, is_caught_up = time.time_ns(), time.monotonic(), False
        for messages in reader.follow_messages(offset, SequenceValidator(self.descriptor)):
            batch = assembler.add(messages)
            seal = messages.seal if messages.seal_offset >= head.offset else None
            is_new_seal = messages.seal_offset > head.offset
            until = min(max(batch.until, position), end)
            batch = Batch(batch.slice_window(position, until).partitions, until)
            if self.buffer:
                self.buffer.add_batch(position, batch)
            if seal and _is_window_complete(seal, is_new_seal, end, started_at, follow):
                if self.buffer and self.buffer.end == end:
                    self.buffer.end = until
                until = end
            yield Batch(batch.map_rows(selection.filter_rows).partitions, until)
            position = until
            if follow and not is_caught_up and (position == end or (seal and seal.state != "history")):
                is_caught_up = True
                yield CaughtUp(position)
            if position == end:
                return
            # Reading starts before the window, where foreign messages are ignored.
            if messages.error and (assembler.until >= start or isinstance(messages.error, SequenceError)):
                raise messages.error
            now = time.monotonic()
            reachable_at = now if reader.is_reachable else reachable_at
            if not follow and now - reachable_at > BROKER_TIMEOUT_SECONDS:
                raise UnreachableError(f"Kafka at {self.address.servers} has stopped answering")
            if not follow and seal and reader.idle_seconds > PUBLISHER_WAIT_SECONDS:
                raise self._build_incomplete_error(seal)


def _is_window_complete(seal: Seal, is_new_seal: bool, end: int, started_at: int, follow: bool) -> bool:
    """Whether the window ends at `seal`, as it would on a lake whose watermark is before `end`."""
    if seal.complete_to is not None:
        return end <= (min(seal.complete_to, started_at) if follow else seal.complete_to)
    return not follow and (seal.available_at >= started_at or (is_new_seal and seal.state == "idle"))
