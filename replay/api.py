"""`Lake`: the entry point for reads and streams."""

import logging
import time
from collections.abc import Iterable
from typing import Any

import polars as pl

from replay.book.tracker import read_order_book
from replay.errors import InputError, LakeError
from replay.lake.forks import require_unforked
from replay.lake.memos import read_memo
from replay.lake.storage import Location, Storage
from replay.read.joins.queries import JoinQueries
from replay.read.reads import resolve_timeframes
from replay.scan.selection import OneOrMore, Selection
from replay.stream.cursor import Cursor
from replay.stream.lake_reader import LakeReader
from replay.stream.pacing import Pace
from replay.stream.panel import build_panel
from replay.stream.source import HEARTBEAT_INTERVAL_SECONDS, LakeSource, check_instruments
from replay.stream.stream import Live, Stream
from replay.stream.timers import Schedule
from replay.stream.timers import every as build_periodic_timer
from replay.times import DurationLike, ParsedTime, TimeLike, to_ns


class Lake(LakeReader, JoinQueries):
    """A lake to read. It is a context manager, and can be pickled.

    Pinned to a `version`, it never changes. Otherwise each call sees the latest version and the events
    recorded since. With `wait`, the constructor blocks until the lake exists.
    """

    def __init__(self, location: Location, version: int | str | None = None, *, wait: bool = False) -> None:
        require_unforked()
        super().__init__(storage := Storage(location))
        if self.log.load_latest().version < 0:
            if not wait:
                raise LakeError(f"no lake at {storage.name}; `ingest files` or `ingest demo` makes one")
            logging.getLogger("replay").warning("waiting for a lake at %s", storage.name)
            while self.log.load_latest().version < 0:
                time.sleep(HEARTBEAT_INTERVAL_SECONDS)
        self.is_pinned = version is not None
        self._base_snapshot = None if version is None else self.log.resolve_version(version)

    def __repr__(self) -> str:
        version = f", version={self._base_snapshot.version}" if self.is_pinned and self._base_snapshot else ""
        return f"Lake({self.log.storage.name!r}{version})"

    def versions(self) -> pl.DataFrame:
        """Return each version with its commit time, operation, event count and tags."""
        self.require_open()
        return self.log.versions()

    def memo(self, memo_hash: str) -> bytes:
        """Return the archived OCC memo that an option adjustment links to."""
        return read_memo(self.log.storage, memo_hash)

    def read_book(self, instrument: str, *, as_of: TimeLike, depth: int | None = 10) -> pl.DataFrame:
        """Return `side`, `price` and `size` of the best `depth` bids and then asks, or of all for None.

        Raise `InvalidBookError` before the first snapshot, and from a gap until the next snapshot.
        """
        return read_order_book(self.get_snapshot(), instrument, to_ns(as_of, "as_of")).get_levels(depth)

    def build_panel(
        self,
        start: TimeLike,
        end: TimeLike,
        *,
        every: DurationLike | Schedule,
        universe: str | None = None,
        instruments: OneOrMore = None,
    ) -> pl.DataFrame:
        """Return a row of `time` and `instrument` for each member of `universe` at each time.

        The times are those at which a timer fires in a stream of (`start`, `end`]: `every` is a period of
        `replay.every`, or any timer. `instruments` narrows the universe, or without one lists the names.
        """
        snapshot = self.get_snapshot()
        selection = snapshot.resolve_names(Selection.from_filters(instruments=instruments))
        snapshot.validate_selection(selection)
        schedule = every if isinstance(every, Schedule) else build_periodic_timer(every)
        window = to_ns(start, "start"), to_ns(end, "end")
        return build_panel(snapshot, *window, schedule, universe, selection.instruments)

    def stream(
        self,
        start: TimeLike,
        end: TimeLike | Live,
        *,
        kinds: OneOrMore = None,
        instruments: OneOrMore = None,
        timeframes: OneOrMore = None,
        timeframe: OneOrMore = None,
        sources: OneOrMore = None,
        universe: str | None = None,
        revisions: bool = True,
        as_recorded: bool = False,
        follow: bool = False,
        speed: float | Pace | None = None,
        timers: Iterable[Schedule] = (),
        quiet_after: DurationLike | None = None,
    ) -> Stream:
        """Return the events that became available after `start`, up to and including `end`.

        `end=LIVE` follows the recorder, and so does `follow`, until `end` is sealed.
        `instruments` takes names and glob patterns. `timeframes`, or `timeframe`, restricts bars and flags.
        `universe` keeps the events of its members at each moment.
        `revisions=False` keeps only revision 0 of each fact, and `as_recorded` only the recorded events.
        `speed` paces history at a multiple of real time. `timers` adds `Timer` markers, and `quiet_after`
        a `Quiet` marker when the recorder has been idle for that long.
        """
        timeframes = resolve_timeframes(timeframe, timeframes)
        filters = kinds, instruments, timeframes, sources, revisions, as_recorded, universe
        selection = Selection.from_filters(*filters)
        return self._create_stream(
            selection, start, end, follow=follow, speed=speed, timers=timers, quiet_after=quiet_after
        )

    def resume(self, cursor: Cursor, end: TimeLike | Live, **options: Any) -> Stream:
        """Return the rest of the stream that `cursor` came from, ignoring later backfills.

        The keywords are `follow`, `speed`, `timers` and `quiet_after`, as in `stream`.
        """
        lake, selection = self._open_cursor_version(cursor), Selection.from_filters(**cursor.filters)
        return lake._create_stream(selection, ParsedTime(cursor.start), end, resume_cursor=cursor, **options)

    def reproduce(self, cursor: Cursor) -> Stream:
        """Return the stream that `cursor` came from, up to its time. It covers the first `count` events."""
        source = self._open_cursor_version(cursor)._create_source()
        selection = Selection.from_filters(**cursor.filters)
        return Stream.from_arguments(source, selection, ParsedTime(cursor.start), ParsedTime(cursor.at))

    def _open_cursor_version(self, cursor: Cursor) -> Lake:
        self.require_open()
        if cursor.lake_id != self.log.load_latest().state.lake_id:
            raise InputError(f"the cursor belongs to another lake than {self.log.storage.name}")
        base = self.log.load_version(cursor.version, history_only=not cursor.pinned)
        return self._with_base_snapshot(base, cursor.pinned)

    def _create_source(self) -> LakeSource:
        snapshot = self.get_snapshot()
        return LakeSource(self._with_base_snapshot(snapshot.base, self.is_pinned), snapshot)

    def _create_stream(
        self, selection: Selection, start: TimeLike, end: TimeLike | Live, **options: Any
    ) -> Stream:
        source = self._create_source()
        # A cursor's filters are already resolved.
        if not options.get("resume_cursor"):
            selection = source.snapshot.resolve_names(selection)
        stream = Stream.from_arguments(source, selection, start, end, **options)
        if stream.follow and self.is_pinned:
            raise InputError("a pinned version never changes, so it cannot be followed")
        check_instruments(source.snapshot, selection, stream.follow)
        return stream
