"""`batches()` as Arrow tables, beside the Polars script's one sorted frame."""

from collections.abc import Iterator

import polars as pl

from benchmarks.bench import Bench, Workload
from benchmarks.equality import require_same_rows
from benchmarks.replays import iter_bar_tables
from benchmarks.report import ResultRow, at_least, to_rate
from benchmarks.timing import consume_events, make_trial

TARGETS = {"deep": 2.5, "wide": 6}


def run(bench: Bench) -> Iterator[ResultRow]:
    for name, workload in bench.workloads.items():
        yield _measure_workload(bench, name, workload)


def _measure_workload(bench: Bench, name: str, workload: Workload) -> ResultRow:
    require_same_rows(
        pl.concat(map(pl.DataFrame, iter_bar_tables(workload.lake))), workload.run_peer_script()
    )

    times = bench.time_trials(
        make_trial(lambda: consume_events(iter_bar_tables(workload.lake))),
        make_trial(workload.run_peer_script),
    )
    ours, script = (to_rate(workload.shape.bar_count, seconds) for seconds in times)
    return ResultRow(f"`batches()`, {name}", ours, at_least(TARGETS[name]), script, "Polars script")
