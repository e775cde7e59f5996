"""As-of reads: of everything, at the midpoint, and of one instrument."""

from collections.abc import Iterator

import polars as pl

import replay
from benchmarks.bench import Bench, Workload
from benchmarks.equality import require_same_rows
from benchmarks.report import ResultRow, at_least, at_most, to_duration, to_rate
from benchmarks.timing import make_trial
from benchmarks.workloads import START_NS, make_instrument_names

TARGETS = {"deep": 1.2, "wide": 3}


def run(bench: Bench) -> Iterator[ResultRow]:
    for name, workload in bench.workloads.items():
        yield from _measure_workload(bench, name, workload)


def _measure_workload(bench: Bench, name: str, workload: Workload) -> Iterator[ResultRow]:
    shape = workload.shape
    midpoint = START_NS + shape.bars_per_instrument // 2 * shape.bar_ns
    instrument = make_instrument_names(shape.instruments)[shape.instruments // 2]

    def read(as_of: int | str = "now", instruments: str | None = None) -> pl.DataFrame:
        return replay.Lake(workload.lake).read("bar", as_of=as_of, instruments=instruments)

    everything = workload.run_peer_script()
    first_half = everything.filter(pl.col("available_at") <= midpoint)
    require_same_rows(read(), everything)
    require_same_rows(read(midpoint), first_half)
    require_same_rows(read(instruments=instrument), everything.filter(instrument=instrument))

    whole, half, one, script = bench.time_trials(
        make_trial(read),
        make_trial(lambda: read(midpoint)),
        make_trial(lambda: read(instruments=instrument)),
        make_trial(workload.run_peer_script),
    )
    # Rates count the rows returned. Making the script filter too would only lower its rate.
    against_script = at_least(TARGETS[name]), to_rate(shape.bar_count, script), "Polars script"
    yield ResultRow(f"`read` of everything, {name}", to_rate(shape.bar_count, whole), *against_script)
    yield ResultRow(f"`read` at the midpoint, {name}", to_rate(first_half.height, half), *against_script)
    yield ResultRow(
        f"`read` of one instrument, {name}",
        to_duration(one),
        at_most(0.25),
        to_duration(whole),
        "reading all",
    )
