"""What the suites of one run share: its settings, scratch space, and the workloads as stored."""

import shutil
import tempfile
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import polars as pl

import ingest
from benchmarks.peers import scripts
from benchmarks.timing import Trial, make_trial_with_setup, measure_best_times
from benchmarks.workloads import DEEP, WIDE, RandomWalk, WorkloadShape


@dataclass
class Workload:
    """A shape's bars, stored on first use. Suites share the directories: copy one before writing to it."""

    shape: WorkloadShape
    directory: Path

    def create_walk(self) -> RandomWalk:
        return RandomWalk(self.shape.instruments, self.shape.timeframe)

    @cached_property
    def bars(self) -> pl.DataFrame:
        return self.create_walk().generate_bars(self.shape.bars_per_instrument)

    @cached_property
    def lake(self) -> Path:
        ingest.append(self.directory / "lake", "bar", self.bars)
        return self.directory / "lake"

    @cached_property
    def tenfold_lake(self) -> Path:
        """Return a lake with the same bars, then nine times as many after them."""
        lake, walk = self.directory / "tenfold", self.create_walk()
        for _ in range(10):
            ingest.append(lake, "bar", walk.generate_bars(self.shape.bars_per_instrument))
        return lake

    @cached_property
    def plain_files(self) -> Path:
        """Return a directory with one file per instrument, for the Polars script."""
        directory = self.directory / "plain"
        directory.mkdir()
        scripts.write_with_polars(scripts.split_by_instrument(self.bars), directory)
        return directory

    def run_peer_script(self) -> pl.DataFrame:
        """Run the Polars script, which returns every bar in stream order."""
        return scripts.read_sorted_bars(self.plain_files, self.shape.bar_ns)


class Bench:
    def __init__(self, directory: Path, scale: float, repeats: int) -> None:
        self._directory, self.scale, self.repeats = directory, scale, repeats
        self.deep = Workload(DEEP.with_scale(scale), self.create_directory())
        self.wide = Workload(WIDE.with_scale(scale), self.create_directory())
        self.workloads = {"deep": self.deep, "wide": self.wide}

    def create_directory(self) -> Path:
        """Create an empty directory that lasts until the run ends."""
        return Path(tempfile.mkdtemp(dir=self._directory))

    def copy_lake(self, lake: Path) -> Path:
        return shutil.copytree(lake, self.create_directory() / "lake")

    def time_trials(self, *trials: Trial) -> list[float]:
        """Run `trials` alternately, and return the best time of each in seconds."""
        return measure_best_times(trials, self.repeats)

    def time_appends(self, bars: pl.DataFrame, *lakes: Path) -> tuple[list[float], list[Path]]:
        """Append `bars` to new copies of `lakes`. Return the best time and the last copy of each."""
        copies: dict[Path, Path] = {}

        def copy_lake(lake: Path) -> Path:
            copies[lake] = self.copy_lake(lake)
            return copies[lake]

        append_bars = partial(ingest.append, kind="bar", frame=bars)
        trials = (make_trial_with_setup(partial(copy_lake, lake), append_bars) for lake in lakes)
        return self.time_trials(*trials), list(copies.values())
