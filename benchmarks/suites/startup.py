"""The wait for a first event as the lake grows, and for a whole small `replay` command."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench, Workload
from benchmarks.equality import require_equal
from benchmarks.processes import run_command
from benchmarks.replays import open_full_stream, time_first_event
from benchmarks.report import ResultRow, at_most, to_duration
from benchmarks.timing import make_trial
from benchmarks.workloads import START_NS
from replay.times import to_text

BARE_IMPORTS = "import pyarrow.parquet, polars"
SMALL_WINDOW_BARS = 2


def run(bench: Bench) -> Iterator[ResultRow]:
    for name, workload in bench.workloads.items():
        yield _measure_first_event(bench, name, workload)
    yield _measure_command(bench, bench.deep)


def _measure_first_event(bench: Bench, name: str, workload: Workload) -> ResultRow:
    small, large = workload.lake, workload.tenfold_lake
    require_equal(next(iter(open_full_stream(large))), next(iter(open_full_stream(small))), "the first event")
    times = bench.time_trials(lambda: time_first_event(large), lambda: time_first_event(small))
    at_tenfold, at_onefold = map(to_duration, times)
    return ResultRow(
        f"first event at 10x the lake, {name}", at_tenfold, at_most(1.5), at_onefold, "ours at 1x"
    )


def _measure_command(bench: Bench, workload: Workload) -> ResultRow:
    shape = workload.shape
    start = START_NS + shape.bars_per_instrument // 2 * shape.bar_ns
    window = "--from", to_text(start), "--to", to_text(start + SMALL_WINDOW_BARS * shape.bar_ns)
    command = Path(sys.executable).with_name("replay"), "--lake", workload.lake, "--kind", "bar", *window
    require_equal(
        len(run_command(*command).splitlines()), SMALL_WINDOW_BARS * shape.instruments, "lines printed"
    )

    times = bench.time_trials(
        make_trial(lambda: run_command(*command)),
        make_trial(lambda: run_command(sys.executable, "-c", BARE_IMPORTS)),
    )
    ours, imports = map(to_duration, times)
    return ResultRow("whole `replay` command, small window", ours, at_most(2), imports, f"`{BARE_IMPORTS}`")
