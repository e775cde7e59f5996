"""Whole histories beside ArcticDB: each instrument in a loop, and everything in one call.

Both sides have their store open. Ours is opened anew for each run, so no row group is decoded beforehand.
"""

from collections.abc import Iterator
from functools import partial

import polars as pl

import replay
from benchmarks.bench import Bench, Workload
from benchmarks.equality import require_same_rows
from benchmarks.peers.arcticdb_store import VERSION, ArcticStore, measure_workloads
from benchmarks.report import ResultRow, SkippedRow, at_least, to_rate
from benchmarks.timing import make_trial_with_setup
from benchmarks.workloads import make_instrument_names

BATCH_TARGETS = {"deep": 1, "wide": 10}


def run(bench: Bench) -> Iterator[ResultRow | SkippedRow]:
    return measure_workloads(bench, "`read` beside ArcticDB", _measure_workload)


def _measure_workload(bench: Bench, name: str, workload: Workload, store: ArcticStore) -> Iterator[ResultRow]:
    names = make_instrument_names(workload.shape.instruments).to_list()
    open_lake = partial(replay.Lake, workload.lake)

    def read_each(lake: replay.Lake) -> list[pl.DataFrame]:
        with lake:
            return [lake.read("bar", as_of="now", instruments=instrument) for instrument in names]

    def read_all(lake: replay.Lake) -> pl.DataFrame:
        return lake.read("bar", as_of="now")

    require_same_rows(pl.concat(read_each(open_lake())), store.read_bars("read", names))
    require_same_rows(read_all(open_lake()).sort("instrument", "ts"), store.read_bars("read_batch", names))
    times = bench.time_trials(
        make_trial_with_setup(open_lake, read_each),
        partial(store.time_reads, "read", names),
        make_trial_with_setup(open_lake, read_all),
        partial(store.time_reads, "read_batch", names),
    )
    each, peer_each, whole, peer_whole = (to_rate(workload.shape.bar_count, seconds) for seconds in times)
    peer = f"ArcticDB {VERSION}"
    yield ResultRow(f"`read` of each instrument, {name}", each, at_least(1), peer_each, f"{peer} `read`")
    measure, target = f"`read` of everything beside ArcticDB, {name}", at_least(BATCH_TARGETS[name])
    yield ResultRow(measure, whole, target, peer_whole, f"{peer} `read_batch`")
