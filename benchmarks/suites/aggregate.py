"""Six timeframes from wide's minute bars, with reading and writing included on both sides."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

import ingest
import replay
from benchmarks.bench import Bench
from benchmarks.equality import require_same_rows
from benchmarks.peers import scripts
from benchmarks.report import ResultRow, at_least, to_rate
from benchmarks.timing import make_trial, make_trial_with_setup

TIMEFRAMES = ["5m", "15m", "30m", "1h", "4h", "1d"]


def run(bench: Bench) -> Iterator[ResultRow]:
    wide, output_directory = bench.wide, bench.create_directory()
    # One file, since a file per instrument would cost the peer more than its six passes.
    source = bench.create_directory() / "1m.parquet"
    wide.bars.drop("timeframe").write_parquet(source, compression="zstd")
    lakes: list[Path] = []

    def copy_lake() -> Path:
        lakes.append(bench.copy_lake(wide.lake))
        return lakes[-1]

    times = bench.time_trials(
        make_trial_with_setup(copy_lake, lambda lake: ingest.aggregate(lake, timeframes=TIMEFRAMES)),
        make_trial(lambda: scripts.aggregate_bars(source, TIMEFRAMES, output_directory)),
    )
    for timeframe in TIMEFRAMES:
        constructed = replay.Lake(lakes[-1]).read("bar", as_of="now", timeframe=timeframe)
        expected = pl.read_parquet(output_directory / f"{timeframe}.parquet").sort("ts", "instrument")
        # We sum volumes exactly; Polars sums floats.
        require_same_rows(constructed, expected, exact=False)

    ours, polars = (to_rate(wide.shape.bar_count, seconds) for seconds in times)
    yield ResultRow(
        "`aggregate` into six timeframes, wide", ours, at_least(0.5), polars, "six `group_by` passes"
    )
