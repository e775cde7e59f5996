"""Peak resident memory of a process that replays a whole lake, interpreter and libraries included."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.equality import require_equal
from benchmarks.processes import with_peak_memory
from benchmarks.replays import count_bars
from benchmarks.report import Measurement, ResultRow, at_most, to_memory


def run(bench: Bench) -> Iterator[ResultRow]:
    for name, workload in bench.workloads.items():
        peak = _measure_peak_memory(workload.lake, workload.shape.bar_count)
        yield ResultRow(f"memory of a replay, {name}", peak, at_most(350, absolute=True))
        tenfold = _measure_peak_memory(workload.tenfold_lake, 10 * workload.shape.bar_count)
        yield ResultRow(f"memory at 10x the events, {name}", tenfold, at_most(1.2), peak, "ours at 1x")


def _measure_peak_memory(lake: Path, bars: int) -> Measurement:
    count, peak_bytes = with_peak_memory(partial(count_bars, lake))
    require_equal(count, bars, "bars replayed")
    return to_memory(peak_bytes)
