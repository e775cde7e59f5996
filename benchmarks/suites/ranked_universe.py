"""The cost of a ranked universe to an import of history, which can change every past rebalance."""

from collections.abc import Iterator

import polars as pl

import ingest
from benchmarks.bench import Bench
from benchmarks.equality import require_equal
from benchmarks.replays import open_full_stream
from benchmarks.report import ResultRow, at_most, to_duration
from benchmarks.workloads import START_NS, RandomWalk

INSTRUMENT_COUNT = 200
MEMBER_COUNT = 50
DAY_COUNT = 3_650


def run(bench: Bench) -> Iterator[ResultRow]:
    day_count = max(100, round(DAY_COUNT * bench.scale))
    history = RandomWalk(1 + INSTRUMENT_COUNT, "1h").generate_bars(day_count)
    history = history.with_columns(timeframe=pl.lit("1d"), ts=START_NS + (pl.col("ts") - START_NS) * 24)
    bars, *peers = history.partition_by("instrument")

    plain_lake = bench.create_directory() / "lake"
    ingest.append(plain_lake, "bar", pl.concat(peers))
    ingest.universe(ranked_lake := bench.copy_lake(plain_lake), "liquid", MEMBER_COUNT)
    (ranked, plain), results = bench.time_appends(bars, ranked_lake, plain_lake)
    ingest.universe(results[1], "liquid", MEMBER_COUNT)
    require_equal(*(open_full_stream(lake).digest() for lake in results), label="the digest")
    yield ResultRow(
        f"`append` of {day_count:,} daily bars of one instrument, with a universe ranked from {len(peers)}",
        to_duration(ranked),
        at_most(10),
        to_duration(plain),
        "no universe",
    )
