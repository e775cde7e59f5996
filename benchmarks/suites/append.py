"""`append`, which stamps, finds duplicates, runs the checks and syncs, beside pyarrow, which only writes."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

import polars as pl

import ingest
import replay
from benchmarks.bench import Bench
from benchmarks.equality import require_same_rows
from benchmarks.peers import scripts
from benchmarks.report import ResultRow, at_least, at_most, to_duration, to_rate
from benchmarks.timing import Trial, make_trial_with_setup

EARLIER_APPENDS = 500
APPENDS_PER_TRIAL = 5
"""A trial is their median, so that one lucky commit does not set the figure."""


class GrowingLake:
    """A copy of a lake of deep's bars, `lengths` times as long as deep, that gains a bar at a time."""

    def __init__(self, bench: Bench, lake: Path, length_factor: int = 1) -> None:
        self._lake, self._walk = bench.copy_lake(lake), bench.deep.create_walk()
        for _ in range(length_factor):
            self._walk.generate_bars(bench.deep.shape.bars_per_instrument)
        self._start_ns = self._walk.end_ns
        self._appended: list[pl.DataFrame] = []
        self.append: Trial = make_trial_with_setup(
            self._generate_next_bars, lambda bars: ingest.append(self._lake, "bar", bars)
        )

    def _generate_next_bars(self) -> pl.DataFrame:
        self._appended.append(self._walk.generate_bars(1))
        return self._appended[-1]

    def run_trial(self) -> float:
        return median(self.append() for _ in range(APPENDS_PER_TRIAL))

    def require_nothing_lost(self) -> None:
        stored = replay.Lake(self._lake).read("bar", as_of="now", start=self._start_ns)
        require_same_rows(stored, pl.concat(self._appended))


def run(bench: Bench) -> Iterator[ResultRow]:
    deep = bench.deep
    require_same_rows(replay.Lake(deep.lake).read("bar", as_of="now"), deep.bars.sort("ts", "instrument"))
    # Splitting and converting are left out of pyarrow's time.
    tables = [part.to_arrow() for part in scripts.split_by_instrument(deep.bars)]
    peer_trial = make_trial_with_setup(
        bench.create_directory, lambda directory: scripts.write_with_pyarrow(tables, directory)
    )

    our_trial = make_trial_with_setup(
        bench.create_directory, lambda directory: ingest.append(directory / "lake", "bar", deep.bars)
    )
    ours, pyarrow = (
        to_rate(deep.shape.bar_count, seconds) for seconds in bench.time_trials(our_trial, peer_trial)
    )
    yield ResultRow("`append`, deep", ours, at_least(0.5), pyarrow, "pyarrow")
    yield from _measure_small_appends(bench, peer_trial)


def _measure_small_appends(bench: Bench, peer_trial: Trial) -> Iterator[ResultRow]:
    deep, earlier_appends = bench.deep, max(1, round(EARLIER_APPENDS * bench.scale))
    aged = GrowingLake(bench, deep.lake)
    for _ in range(earlier_appends):
        aged.append()
    lakes = {
        "deep": GrowingLake(bench, deep.lake),
        f"after {earlier_appends} such appends": aged,
        "10x the lake": GrowingLake(bench, deep.tenfold_lake, length_factor=10),
    }
    pyarrow, *times = bench.time_trials(peer_trial, *(lake.run_trial for lake in lakes.values()))
    for (case, lake), seconds in zip(lakes.items(), times, strict=True):
        lake.require_nothing_lost()
        measure = f"`append` of one bar to {deep.shape.instruments} instruments, {case}"
        yield ResultRow(
            measure, to_duration(seconds), at_most(0.25), to_duration(pyarrow), "pyarrow writing all of deep"
        )
