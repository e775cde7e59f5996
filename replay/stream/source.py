"""The protocol of a stream's event source, and its implementation for a lake."""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol, Self

import polars as pl

from replay.calendars import Calendar, get_venue
from replay.columnar.batch import Batch
from replay.errors import InputError, emit_warning
from replay.kinds import KINDS, Kind
from replay.lake.journal_cache import require_flushed
from replay.lake.leases import Lease
from replay.scan.merge import merge_runs
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.stream.lake_reader import LakeReader
from replay.stream.markers import CaughtUp
from replay.stream.markers import Items as Items
from replay.stream.scan import Scan
from replay.stream.universe import restrict_to_universe
from replay.timeframes import Timeframe

POLL_SECONDS = 0.001
HEARTBEAT_INTERVAL_SECONDS = 0.1
ALL_KINDS = frozenset(KINDS)


class StreamOrigin(NamedTuple):
    """Identifies the data that a cursor refers to."""

    lake_id: str
    version: int
    pinned: bool
    """Whether events recorded after that version are excluded."""


class EventSource(Protocol):
    @property
    def origin(self) -> StreamOrigin: ...

    @property
    def kinds(self) -> dict[str, Kind]:
        """The kinds that were defined when the stream was created, by name, in tie order."""

    @property
    def history(self) -> LakeSource | None:
        """The source of the events before the window, if any."""

    def iter_items(self, selection: Selection, start: int, end: int, follow: bool) -> Items:
        """Yield the events in (start, end] as batches of whole instants, of which the last reaches `end`.

        With `follow`, yield one `CaughtUp` and then wait for events. While waiting, yield an empty batch
        every `HEARTBEAT_INTERVAL_SECONDS`, so that the consumer can be cancelled.
        """

    def require_events(self, selection: Selection, consumer: str = "the broker") -> None:
        """Raise an `InputError` that names `consumer` if `iter_items` would omit events of `selection`."""

    def get_calendar(self, instrument: str) -> Calendar: ...

    def find_venues(self, kinds: Collection[str], instruments: InstrumentFilter | None) -> set[str]:
        """Return the venues on which `instruments` have series of `kinds`, which are those of the catalog."""

    def get_bars_end(self, timeframe: Timeframe) -> int:
        """Return the end of the data. Up to that time, a close without bars is an outage."""

    def begin_iteration(self, end: int, follow: bool) -> Self:
        """Return a copy for one iteration, whose `get_lake` agrees with its `iter_items`."""

    def get_lake(self, now: int, kinds: frozenset[str] = ALL_KINDS, *, is_lookup: bool = False) -> LakeReader:
        """Return a lake that contains the iteration's events of `kinds` up to `now`.

        A lookup is not repeated as the clock advances, so the source need not keep later events for it.
        """


@dataclass(frozen=True)
class LakeSource:
    """One version of a lake, plus the recorded events."""

    lake: LakeReader
    snapshot: ReadSnapshot
    follower_lease: Lease | None = None
    """Only an iteration that follows has one. It protects recorded events from a vacuum."""

    @property
    def origin(self) -> StreamOrigin:
        state = self.snapshot.base.state
        return StreamOrigin(state.lake_id, state.version, self.lake.is_pinned)

    @property
    def kinds(self) -> dict[str, Kind]:
        return self.snapshot.kinds

    @property
    def history(self) -> LakeSource:
        return self

    def require_events(self, selection: Selection, consumer: str = "the broker") -> None:
        """A lake has no filter."""

    def get_calendar(self, instrument: str) -> Calendar:
        return self.snapshot.get_calendar(instrument)

    def find_venues(self, kinds: Collection[str], instruments: InstrumentFilter | None) -> set[str]:
        names = self.snapshot.catalog.filter(pl.col("kind").is_in(list(kinds)))["instrument"].unique()
        return {get_venue(name) for name in names if instruments is None or name in instruments}

    def get_bars_end(self, timeframe: Timeframe) -> int:
        opens = self.snapshot.catalog.filter(timeframe=timeframe.name)["last_ts"].to_numpy()
        last_close = int(opens.max(initial=0)) + timeframe.ns
        return max(self.snapshot.watermark_ns, self.snapshot.latest.state.flush_watermark_ns, last_close)

    def begin_iteration(self, end: int, follow: bool) -> Self:
        self.lake.require_open()
        if not follow or self.lake.is_pinned:
            return self
        latest = self.lake.log.load_latest()
        return replace(self, follower_lease=Lease(latest.storage, latest.version, latest.meta_paths["state"]))

    def get_lake(self, now: int, kinds: frozenset[str] = ALL_KINDS, *, is_lookup: bool = False) -> LakeReader:
        return self.lake if self.follower_lease else self.lake.with_snapshot(self.snapshot)

    def iter_items(self, selection: Selection, start: int, end: int, follow: bool) -> Items:
        self.lake.require_open()
        if not follow:
            return Scan(self.snapshot, selection, start, end).iter_items()
        read_items = partial(self._follow_journal, start=start, end=end)
        return restrict_to_universe(read_items, self.snapshot, selection, start, self.lake.get_snapshot)

    def _follow_journal(self, selection: Selection, start: int, end: int) -> Items:
        snapshot = self.lake.get_snapshot()
        now = min(max(snapshot.watermark_ns, snapshot.base.state.commit_watermark_ns, start), end)
        yield from merge_runs(snapshot.iter_runs(selection, start, now), now)
        yield CaughtUp(now)
        # A backfill can date rows after the watermark. They are merged in when time reaches them.
        future_batches = merge_runs(snapshot.iter_runs(selection, now, end), end)
        future_runs = [run for batch in future_batches for run in batch.partitions.items()]
        last_heartbeat = time.monotonic()
        while now < end:
            for batch in self._read_recorded_after(now, selection):
                if future_runs:
                    batch = Batch.from_runs([*batch.partitions.items(), *future_runs], batch.until)
                if future_runs or batch.until > end:
                    batch = batch.slice_window(now, min(batch.until, end))
                if batch.until > now or time.monotonic() - last_heartbeat > HEARTBEAT_INTERVAL_SECONDS:
                    now, last_heartbeat = batch.until, time.monotonic()
                    yield batch
                else:
                    time.sleep(POLL_SECONDS)

    def _read_recorded_after(self, now: int, selection: Selection) -> Iterable[Batch]:
        self.lake.require_open()
        page = self.lake.journal_cache.journal.read_page(now)
        if page.watermarks.trimmed_ns <= now:
            runs = [(partition, selection.filter_rows(partition, rows)) for partition, rows in page.runs]
            yield Batch.from_runs(runs, page.until)
            return
        snapshot = self.lake.get_snapshot()
        require_flushed(snapshot.latest, page.watermarks.trimmed_ns)
        flushed_ns = snapshot.latest.state.flush_watermark_ns
        runs_after = snapshot.iter_runs(replace(selection, as_recorded=True), now, flushed_ns)
        yield from merge_runs(runs_after, flushed_ns)


@contextmanager
def warn_if_following(follow: bool) -> Iterator[None]:
    """With `follow`, turn an `InputError` about an unknown name into a warning: it may be recorded later."""
    try:
        yield
    except InputError as error:
        if not follow:
            raise
        emit_warning(f"{error} (following it anyway, as it may yet be recorded)")


def check_instruments(snapshot: ReadSnapshot, selection: Selection, follow: bool) -> None:
    with warn_if_following(follow):
        snapshot.validate_selection(selection)
