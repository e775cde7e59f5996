"""`for` beside csp, which replays one time-sorted Parquet file into a Python node. Both sum the closes."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from benchmarks.bench import Bench, Workload
from benchmarks.equality import require_equal
from benchmarks.peers.environment import install_peer, start_driver
from benchmarks.replays import open_full_stream
from benchmarks.report import ResultRow, SkippedRow, at_least, to_rate
from benchmarks.timing import make_trial
from replay.kinds import UTC_NS

VERSION = "0.19.1"


def run(bench: Bench) -> Iterator[ResultRow | SkippedRow]:
    try:
        python = install_peer("csp", f"csp=={VERSION}")
    except ChildProcessError as error:
        yield SkippedRow("`for` beside csp", f"skipped: {error}")
        return
    for name, workload in bench.workloads.items():
        yield _measure_workload(bench, name, workload, python)


def _sum_closes(lake: Path) -> tuple[int, float]:
    count, total = 0, 0.0
    for event in open_full_stream(lake):
        if event.kind == "bar":
            count += 1
            total += event.close
    return count, total


def _measure_workload(bench: Bench, name: str, workload: Workload, python: Path) -> ResultRow:
    path = bench.create_directory() / "bars.parquet"
    bars = workload.run_peer_script().with_columns(pl.col("available_at").cast(UTC_NS))
    bars.write_parquet(path, compression="zstd")
    expected = _sum_closes(workload.lake)

    with start_driver(python, "csp_driver.py", path) as send_command:

        def time_peer() -> float:
            seconds, count, total = send_command("replay").split()
            require_equal((int(count), float(total)), expected, "csp's bar count and sum of closes")
            return float(seconds)

        times = bench.time_trials(make_trial(lambda: _sum_closes(workload.lake)), time_peer)
    ours, peer = (to_rate(workload.shape.bar_count, seconds) for seconds in times)
    return ResultRow(f"`for` beside csp, {name}", ours, at_least(2), peer, f"csp {VERSION}")
