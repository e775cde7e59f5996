"""`import_files` of many small CSV files, beside Polars, which only converts them to Parquet."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from zipfile import ZipFile

import polars as pl

import ingest
import replay
from benchmarks.bench import Bench
from benchmarks.equality import require_same_rows
from benchmarks.report import ResultRow, at_most, to_duration
from benchmarks.timing import make_trial_with_setup, measure_best_times
from benchmarks.workloads import RandomWalk

FILE_COUNT = 2_000
BARS_PER_FILE = 250
MAX_REPEATS = 2
TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"


def run(bench: Bench) -> Iterator[ResultRow]:
    file_count, loose = max(2, round(FILE_COUNT * bench.scale)), bench.create_directory()
    bars = RandomWalk(file_count, "1h").generate_bars(BARS_PER_FILE).drop("timeframe")
    bars = bars.with_columns(pl.col("ts").cast(pl.Datetime("ns", "UTC")))
    for index, part in enumerate(bars.partition_by("instrument")):
        part.write_csv(loose / f"{index:04}.csv", datetime_format=TIME_FORMAT)
    archive = Path(shutil.make_archive(str(bench.create_directory() / "bars"), "zip", loose))
    expected = bars.sort("ts", "instrument")

    for name, path in {"loose": loose, "zipped": archive}.items():
        directories = [bench.create_directory() for _ in range(2)]
        trials = (
            make_trial_with_setup(partial(_clear_directory, directory), partial(convert, path))
            for directory, convert in zip(directories, (_import_files, _convert_with_polars), strict=True)
        )
        ours, peer = measure_best_times(trials, min(bench.repeats, MAX_REPEATS))
        require_same_rows(replay.Lake(directories[0] / "lake").read("bar", as_of="now"), expected)
        require_same_rows(pl.read_parquet(directories[1] / "bars.parquet").sort("ts", "instrument"), expected)
        against_polars = at_most(3), to_duration(peer), "Polars `scan_csv` to Parquet"
        yield ResultRow(f"{file_count:,} small CSV files, {name}", to_duration(ours), *against_polars)


def _clear_directory(directory: Path) -> Path:
    shutil.rmtree(directory)
    directory.mkdir()
    return directory


def _import_files(path: Path, output_directory: Path) -> None:
    ingest.import_files(output_directory / "lake", path)


def _convert_with_polars(path: Path, output_directory: Path) -> None:
    if path.is_dir():
        frame = pl.scan_csv(path / "*.csv")
    else:
        with ZipFile(path) as archive:
            frame = pl.scan_csv([archive.read(name) for name in archive.namelist()])
    # `try_parse_dates` is several times slower, as it infers the format for each file.
    frame = frame.with_columns(pl.col("ts").str.to_datetime(TIME_FORMAT, time_unit="ns", time_zone="UTC"))
    frame.sink_parquet(output_directory / "bars.parquet")
