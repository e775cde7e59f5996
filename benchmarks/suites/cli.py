"""The `replay` command's output formats, run in this process so that imports do not count."""

from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import polars as pl

import replay
import replay.cli
from benchmarks.bench import Bench, Workload
from benchmarks.equality import require_equal, require_same_rows
from benchmarks.replays import STREAM_START, iter_bar_tables, open_full_stream
from benchmarks.report import ResultRow, at_least, to_rate
from benchmarks.timing import consume_events, make_trial

POLARS_FORMATS = {
    "jsonl": (pl.DataFrame.write_ndjson, pl.read_ndjson),
    "csv": (pl.DataFrame.write_csv, pl.read_csv),
}


def run(bench: Bench) -> Iterator[ResultRow]:
    for name, workload in bench.workloads.items():
        for text_format in POLARS_FORMATS:
            yield _measure_text(bench, name, workload, text_format)
        yield _measure_digest(bench, name, workload)


def _replay_to(output: Path, lake: Path, *options: str) -> None:
    with output.open("w") as file, redirect_stdout(file):
        status = replay.cli.main(["--lake", str(lake), "--from", STREAM_START, "--to", "now", *options])
    require_equal(status, 0, "the exit status")


def _measure_text(bench: Bench, name: str, workload: Workload, text_format: str) -> ResultRow:
    write, read_back = POLARS_FORMATS[text_format]
    our_file, their_file = bench.create_directory() / "ours", bench.create_directory() / "theirs"
    # Polars starts from rows in memory; our side also opens, reads and merges the lake.
    bars = replay.Lake(workload.lake).read("bar", as_of="now").drop("flags")
    rows = bars.select(pl.lit("bar").alias("kind"), pl.all()).rechunk()

    times = bench.time_trials(
        make_trial(lambda: _replay_to(our_file, workload.lake, "--kind", "bar", "--format", text_format)),
        make_trial(lambda: write(rows, their_file)),
    )
    # The two spell UTC differently, so the texts are compared as values.
    as_text = rows.cast({pl.Datetime: pl.String}).schema
    ours, theirs = (read_back(file, schema_overrides=as_text) for file in (our_file, their_file))
    require_same_rows(_with_times_parsed(ours), _with_times_parsed(theirs))
    our_file.unlink()
    their_file.unlink()

    our_rate, their_rate = (to_rate(rows.height, seconds) for seconds in times)
    return ResultRow(
        f"CLI to {text_format}, {name}", our_rate, at_least(0.6), their_rate, "Polars, writing only"
    )


def _with_times_parsed(rows: pl.DataFrame) -> pl.DataFrame:
    times = pl.col("available_at", "ts")
    return rows.with_columns(times.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="ns"))


def _measure_digest(bench: Bench, name: str, workload: Workload) -> ResultRow:
    lake, output = workload.lake, bench.create_directory() / "digest"
    times = bench.time_trials(
        make_trial(lambda: _replay_to(output, lake, "--format", "digest")),
        make_trial(lambda: consume_events(iter_bar_tables(lake))),
    )
    require_equal(output.read_text().strip(), str(open_full_stream(lake).digest()), "the printed digest")

    digest, batches = (to_rate(workload.shape.bar_count, seconds) for seconds in times)
    return ResultRow(f"CLI to digest, {name}", digest, at_least(0.5), batches, "our `batches()`")
