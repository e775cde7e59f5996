"""`read(last=50)` of one instrument after another, beside ArcticDB's `tail`.

On a stream each call is one bar later than the previous one. `tail` has no such time, and reads the end.
"""

import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice

import polars as pl

import replay
from benchmarks.bench import Bench, Workload
from benchmarks.equality import require_same_rows
from benchmarks.peers.arcticdb_store import VERSION, ArcticStore, measure_workloads
from benchmarks.report import ResultRow, SkippedRow, at_most, to_duration
from benchmarks.timing import make_trial
from benchmarks.workloads import START_NS, make_instrument_names

LAST = 50
CALL_COUNT = 500


def run(bench: Bench) -> Iterator[ResultRow | SkippedRow]:
    return measure_workloads(bench, "`read(last=50)` beside ArcticDB", _measure_workload)


def _measure_workload(bench: Bench, name: str, workload: Workload, store: ArcticStore) -> Iterator[ResultRow]:
    shape, lake = workload.shape, replay.Lake(workload.lake)
    call_count = min(CALL_COUNT, shape.bars_per_instrument // 2)
    all_names = make_instrument_names(shape.instruments).to_list()
    names = list(islice(cycle(all_names[:: max(shape.instruments // call_count, 1)]), call_count))
    first_count = shape.bars_per_instrument - call_count + 1
    start = START_NS + (first_count - 1) * shape.bar_ns

    def read_lake() -> list[pl.DataFrame]:
        return [lake.read("bar", as_of="now", instruments=instrument, last=LAST) for instrument in names]

    def read_stream() -> tuple[float, list[pl.DataFrame]]:
        """Return the seconds in `read` alone, and its results."""
        stream, seconds, frames = lake.stream(start, "now", kinds="bar", instruments=names[0]), 0.0, []
        for _, instrument in zip(stream, names, strict=True):
            started = time.perf_counter()
            frames.append(stream.read("bar", instruments=instrument, last=LAST))
            seconds += time.perf_counter() - started
        return seconds, frames

    require_same_rows(pl.concat(read_lake()), store.read_bars("tail", names))
    bars = workload.bars.partition_by("instrument", as_dict=True)
    expected = [bars[each,].head(count).tail(LAST) for count, each in enumerate(names, first_count)]
    require_same_rows(pl.concat(read_stream()[1]), pl.concat(expected))

    with lake:
        times = bench.time_trials(
            make_trial(read_lake), lambda: read_stream()[0], partial(store.time_reads, "tail", names)
        )
    on_lake, on_stream, peer = (to_duration(seconds / call_count) for seconds in times)
    against_peer = at_most(0.5), peer, f"ArcticDB {VERSION} `tail`"
    yield ResultRow(f"`read(last=50)` of one instrument, {name}", on_lake, *against_peer)
    yield ResultRow(f"`stream.read(last=50)` of one instrument, {name}", on_stream, *against_peer)
