"""Runs feeds into a recorder."""

import asyncio
from collections import Counter
from contextlib import suppress
from functools import partial
from operator import length_hint
from typing import Any

import polars as pl

from ingest.delivery import Report
from ingest.live.feed import Feed, Records, copy_records
from ingest.live.recorder import FeedBatch, Recorder
from ingest.transaction.spool import compute_weight
from replay.columnar.rows import LIST_VALUES_PER_ROW
from replay.kinds import KINDS
from replay.lake.storage import Location
from replay.times import SECOND

HEARTBEAT_SECONDS = 0.1
MAX_QUEUED_ROWS = 100_000


def _compute_weight(kind: str, rows: Records) -> int:
    """Return the `Rows.weight` of `rows`, which are not validated yet."""
    if isinstance(rows, pl.DataFrame):
        return compute_weight(rows)
    columns = KINDS[kind].list_columns if kind in KINDS else ()
    lists = (row.get(name) for name in columns for row in rows if isinstance(row, dict))
    return len(rows) + sum(map(length_hint, lists)) // LIST_VALUES_PER_ROW


class _BatchQueue:
    """Joins all lists of one kind and source, because parsing has a high fixed cost for each batch."""

    def __init__(self) -> None:
        self.row_count = self.weight = 0
        self._frames: list[FeedBatch] = []
        self._lists: dict[tuple[str, str], tuple[list[Any], list[int]]] = {}

    def add_rows(self, kind: str, rows: Records, source: str) -> None:
        positions = range(self.row_count, self.row_count + len(rows))
        self.row_count = positions.stop
        self.weight += _compute_weight(kind, rows)
        if isinstance(rows, list):
            joined_rows, joined_positions = self._lists.setdefault((kind, source), ([], []))
            joined_rows += rows
            joined_positions += positions
        else:
            self._frames.append(FeedBatch(kind, rows, source, positions))

    def get_batches(self) -> list[FeedBatch]:
        """Return the batches, with `positions` only if they are needed to restore the arrival order."""
        batches = self._frames + [
            FeedBatch(kind, rows, source, positions)
            for (kind, source), (rows, positions) in self._lists.items()
        ]
        counts = Counter(batch.kind for batch in batches)
        if any(counts[kind] > 1 for kind, _ in self._lists):
            return batches
        return [batch._replace(positions=()) for batch in batches]


class _QueueInbox:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.set_aside = recorder, recorder.set_aside
        self._has_capacity = asyncio.Event()
        self.wakeup_event = asyncio.Event()
        self._queue = _BatchQueue()

    async def put(self, kind: str, rows: Records, source: str = "live") -> None:
        while self._queue.weight >= MAX_QUEUED_ROWS:
            self._has_capacity.clear()
            await self._has_capacity.wait()
        self._queue.add_rows(kind, copy_records(rows), source)
        self.wakeup_event.set()

    async def last_ts(self, kind: str, instrument: str, timeframe: str = "") -> int | None:
        return self._recorder.last_ts(kind, instrument, timeframe)

    def record_batches(self) -> None:
        """Record all queued rows. If an interrupt prevents the commit, they stay queued."""
        last_seal = self._recorder.get_last_seal()
        try:
            self._recorder.record_all(self._queue.get_batches())
            self._queue = _BatchQueue()
        except BaseException:
            if self._recorder.get_last_seal() != last_seal:
                self._queue = _BatchQueue()
            raise
        self._has_capacity.set()
        self.wakeup_event.clear()


def _set_event(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    """Set `event` from another thread, unless `loop` is closed. An error would end the flush thread."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(event.set)


async def record(lake: Location, *feeds: Feed, stop: asyncio.Event | None = None, **options: Any) -> Report:
    """Record `feeds` until all have ended, one has failed or `stop` is set, and then flush.

    `options` are those of `Recorder`.
    """
    with Recorder(lake, **options) as recorder:
        inbox = _QueueInbox(recorder)
        # A heartbeat then loads the flushed version, so that the next rows do not wait for that.
        recorder.set_flush_callback(partial(_set_event, asyncio.get_running_loop(), inbox.wakeup_event))
        tasks = [asyncio.ensure_future(feed(inbox)) for feed in feeds]
        for task in tasks:
            task.add_done_callback(lambda _: inbox.wakeup_event.set())
        try:
            while not (stop and stop.is_set()) and not all(task.done() for task in tasks):
                timeout = min(max(recorder.get_release_delay_ns() / SECOND, 0.001), HEARTBEAT_SECONDS)
                with suppress(TimeoutError):
                    await asyncio.wait_for(inbox.wakeup_event.wait(), timeout)
                # On the event loop: a thread would contend with the feeds for the GIL at every call.
                inbox.record_batches()
                await asyncio.sleep(0)
                for task in tasks:
                    if task.done():
                        task.result()
        finally:
            for task in tasks:
                task.cancel()
            try:
                await asyncio.gather(*tasks, return_exceptions=True)
            finally:
                inbox.record_batches()
        while recorder.has_early_bars:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            recorder.seal()
    return recorder.report
