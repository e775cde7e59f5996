"""The cost of the `downtime` check, which compares each gap with the other instruments of its venue."""

from collections.abc import Iterator

import numpy as np
import polars as pl

import ingest
import replay
from benchmarks.bench import Bench
from benchmarks.equality import require_equal
from benchmarks.replays import open_full_stream
from benchmarks.report import ResultRow, at_most, to_duration
from benchmarks.workloads import RandomWalk

DAY_COUNT = 365
PEER_COUNT = 4
BARS_PER_DAY = 24 * 60


def run(bench: Bench) -> Iterator[ResultRow]:
    day_count = max(2, round(DAY_COUNT * bench.scale))
    walk = RandomWalk(1 + PEER_COUNT, "1m")
    bars, *peers = walk.generate_bars(day_count * BARS_PER_DAY).partition_by("instrument")
    minutes = np.random.default_rng(0).integers(1, BARS_PER_DAY - 1, day_count)
    bars = bars.filter(~pl.int_range(pl.len()).is_in(np.arange(day_count) * BARS_PER_DAY + minutes))

    checked_lake = bench.create_directory() / "lake"
    ingest.append(checked_lake, "bar", pl.concat(peers))
    ingest.configure(unchecked_lake := bench.copy_lake(checked_lake), disable="downtime")
    (checked, unchecked), results = bench.time_appends(bars, checked_lake, unchecked_lake)
    # No peer shares a gap, so the check must add no flag.
    require_equal(*(open_full_stream(lake).digest() for lake in results), label="the digest")
    flags = replay.Lake(results[0]).read("flag", as_of="now")
    require_equal(len(flags.filter(check="gap")), 2 * day_count, "the number of `gap` flags")
    yield ResultRow(
        f"`append` of {day_count} days of 1m bars with a gap in each, beside {PEER_COUNT} instruments",
        to_duration(checked),
        at_most(2),
        to_duration(unchecked),
        "`downtime` off",
    )
