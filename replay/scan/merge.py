"""Merges the slices of a version's files into batches, in bounded memory."""

import heapq
import os
import sys
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from replay.arrays import is_sorted
from replay.columnar.batch import Batch, slice_window
from replay.columnar.instrument_index import InstrumentIndex, select_instruments
from replay.columnar.order import argsort_times
from replay.columnar.rows import Rows
from replay.kinds import PartitionKey
from replay.lake.files import DataFile, RowGroup, read_footer, read_row_groups
from replay.lake.row_group_cache import find_cached_indexes, read_indexed_row_group
from replay.lake.storage import Storage
from replay.lake.unflushed import CHUNK_ROWS, Chunk
from replay.scan.selection import Selection
from replay.times import LATEST

PREFETCH_THREADS = 2
PREFETCH_RUNS = 3
PREFETCH_SMALL_RUNS = 16
"""The limit instead of `PREFETCH_RUNS` while the prefetched runs fit in one batch."""
MIN_BATCH_ROWS = 20_000
MAX_BATCH_ROWS = 300_000
MAX_RUNS_PER_BATCH = 256

_idle_pools: deque[ThreadPoolExecutor] = deque(maxlen=2)
"""Reused between scans: a new thread has a new heap, and paging that in costs a fifth of a short scan."""
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle_pools.clear)


def close_idle_pools() -> None:
    """End the threads that no scan is using, so that their heaps can be released."""
    with suppress(IndexError):
        while True:
            _idle_pools.pop().shutdown()


class SortedRun(NamedTuple):
    """Rows of one partition that `load` returns in stream order. None is available before `first_at`."""

    first_at: int
    partition: PartitionKey
    load: Callable[[], Rows]
    max_rows: int = MAX_BATCH_ROWS
    is_in_memory: bool = False
    """If so, `load` costs less than a hand-off to another thread."""


def _select_rows(partition: PartitionKey, rows: Rows, selection: Selection, start: int, end: int) -> Rows:
    """Filter `rows`, which are parts in stream order. Those of one time slice ascend in instrument."""
    rows = selection.filter_rows(partition, rows)
    if "instrument" not in rows.constants and not is_sorted(times := rows.get_numpy("available_at")):
        # A stable sort by time restores stream order.
        rows = rows.take(argsort_times(times))
    return slice_window(rows, start, end)


def iter_chunk_runs(
    partition: PartitionKey,
    chunks: Iterable[Chunk],
    selection: Selection,
    start: int,
    end: int,
    lookup_names: Sequence[str] | None = None,
) -> Iterator[SortedRun]:
    """Yield the `chunks` that can have selected events in (start, end]. See `iter_lookup_runs`."""

    def load(chunk: Chunk) -> Rows:
        # A larger chunk is no part of a journal's cache, so its index would be built for one read.
        if lookup_names is None or len(chunk.rows) > 2 * CHUNK_ROWS:
            return selection.filter_rows(partition, slice_window(chunk.rows, start, end))
        return _select_rows(partition, select_instruments([chunk.index], lookup_names), selection, start, end)

    for chunk in chunks:
        overlaps_ts = chunk.last_ts >= selection.first_ts and chunk.first_ts <= selection.last_ts
        if overlaps_ts and chunk.last_at > start and chunk.first_at <= end:
            yield SortedRun(chunk.first_at, partition, partial(load, chunk), len(chunk.rows), True)


def _select_slices(
    storage: Storage, file: DataFile, selection: Selection, start: int, end: int
) -> Iterator[tuple[int, list[RowGroup]]]:
    """Yield `first_at` and the selected row groups of each slice of `file` that overlaps (start, end]."""
    if file.last_at > start and file.first_at <= end:
        is_selected = partial(selection.overlaps_bounds, file.partition)
        for time_slice in read_footer(storage, file.path).index.slices:
            is_in_window = time_slice.last_at > start and time_slice.first_at <= end
            if is_in_window and (groups := list(filter(is_selected, time_slice.row_groups))):
                yield time_slice.first_at, groups


def iter_file_runs(
    storage: Storage,
    files: Iterable[DataFile],
    selection: Selection,
    start: int,
    end: int,
    columns: Collection[str] | None = None,
) -> Iterator[SortedRun]:
    """Yield the time slices with selected events in (start, end], by `first_at`. Footers are read lazily."""

    def load(file: DataFile, row_groups: list[RowGroup]) -> Rows:
        rows = read_row_groups(storage, file.path, row_groups, columns)
        return _select_rows(file.partition, rows, selection, start, end)

    tie_breaker = count()
    heap: list[tuple[int, int, DataFile | SortedRun]]
    heap = [(file.first_at, next(tie_breaker), file) for file in files]
    heapq.heapify(heap)
    while heap:
        item = heapq.heappop(heap)[2]
        if isinstance(item, SortedRun):
            yield item
            continue
        for first_at, groups in _select_slices(storage, item, selection, start, end):
            weight = sum(group.weight for group in groups)
            run = SortedRun(first_at, item.partition, partial(load, item, groups), weight)
            heapq.heappush(heap, (first_at, next(tie_breaker), run))


def iter_lookup_runs(
    storage: Storage,
    files: Iterable[DataFile],
    selection: Selection,
    start: int,
    end: int,
    columns: Collection[str] | None,
    names: Sequence[str],
) -> Iterator[SortedRun]:
    """Yield the events of `iter_file_runs` through the row group cache, with the runs in no defined order.

    `names` are the sorted instruments of `selection`. Consecutive cached slices are one run.
    """
    columns = None if columns is None else frozenset(columns)

    def select(file: DataFile, indexes: list[InstrumentIndex]) -> Rows:
        return _select_rows(file.partition, select_instruments(indexes, names), selection, start, end)

    def load(file: DataFile, row_groups: list[RowGroup]) -> Rows:
        return select(
            file, [read_indexed_row_group(storage, file.path, each, columns) for each in row_groups]
        )

    cached_runs: list[tuple[DataFile, list[InstrumentIndex]]] = []
    previous: DataFile | None = None
    for file in files:
        for first_at, groups in _select_slices(storage, file, selection, start, end):
            if not (indexes := find_cached_indexes(storage, file.path, groups, columns)):
                weight = sum(group.weight for group in groups)
                yield SortedRun(first_at, file.partition, partial(load, file, groups), weight)
                continue
            is_next = previous and previous.partition == file.partition and previous.last_at < file.first_at
            if not (previous is file or (is_next and cached_runs[-1][1][0].schema == indexes[0].schema)):
                cached_runs.append((file, []))
            cached_runs[-1][1].extend(indexes)
            previous = file
    for file, indexes in cached_runs:
        yield SortedRun(file.first_at, file.partition, partial(select, file, indexes), 0, True)


def prefetch_runs(runs: Iterable[SortedRun]) -> Generator[tuple[PartitionKey, Rows, int]]:
    """Yield each run's rows, prefetched on threads, with the `first_at` of the next run."""
    try:
        pool = _idle_pools.pop()
    except IndexError:
        pool = ThreadPoolExecutor(PREFETCH_THREADS, "replay-prefetch")
    prefetched: deque[tuple[SortedRun, Future[Rows] | None]] = deque()

    def pop_run() -> tuple[PartitionKey, Rows, int]:
        run, future = prefetched.popleft()
        rows = future.result() if future else run.load()
        return run.partition, rows, prefetched[0][0].first_at if prefetched else LATEST + 1

    def is_prefetch_full() -> bool:
        are_small = sum(run.max_rows for run, _ in prefetched) < MAX_BATCH_ROWS
        return len(prefetched) > (PREFETCH_SMALL_RUNS if are_small else PREFETCH_RUNS)

    try:
        for run in runs:
            # This thread would wait for the first run anyway, and a hand-off is much of a small read.
            is_inline = run.is_in_memory or (not prefetched and run.max_rows < MIN_BATCH_ROWS)
            prefetched.append((run, None if is_inline else pool.submit(run.load)))
            while is_prefetch_full():
                yield pop_run()
        while prefetched:
            yield pop_run()
    finally:
        if not [future for _, future in prefetched if future and not (future.cancel() or future.done())]:
            _idle_pools.append(pool)


def merge_runs(runs: Iterable[SortedRun], end: int) -> Generator[Batch]:
    """Yield batches of whole instants. The last one, which may be empty, reaches `end`."""
    buffered: list[tuple[PartitionKey, Rows]] = []
    new_rows = new_runs = 0
    for partition, rows, next_first in prefetch_runs(runs):
        buffered.append((partition, rows))
        new_rows, new_runs = new_rows + rows.weight, new_runs + 1
        if next_first <= end and (new_rows >= MIN_BATCH_ROWS or new_runs >= MAX_RUNS_PER_BATCH):
            yield from filter(len, _drain_batches(buffered, next_first - 1))
            new_rows = new_runs = 0
    yield from _drain_batches(buffered, end)


def _drain_batches(buffered: list[tuple[PartitionKey, Rows]], until: int) -> Iterator[Batch]:
    """Remove from `buffered` the rows available by `until`, and yield them in bounded batches."""
    step = 1_000
    long_runs = (slice_window(rows, -LATEST, until) for _, rows in buffered if rows.weight > step)
    samples = [rows.sample_values("available_at", step, step) for rows in long_runs]
    sampled_times = np.sort(np.concatenate(samples)) if samples else np.zeros(0, np.int64)
    boundaries = sampled_times[MAX_BATCH_ROWS // step :: MAX_BATCH_ROWS // step]
    for boundary in dict.fromkeys([*boundaries.tolist(), until]):
        batch = Batch.from_runs(
            [(partition, slice_window(rows, -LATEST, boundary)) for partition, rows in buffered], boundary
        )
        remainders = ((partition, slice_window(rows, boundary, LATEST)) for partition, rows in buffered)
        buffered[:] = [(partition, rows) for partition, rows in remainders if len(rows)]
        yield batch
