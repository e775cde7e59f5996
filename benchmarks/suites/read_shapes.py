"""The read side on unusual shapes, beside our own rate on deep."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import polars as pl

import ingest
import replay
from benchmarks.bench import Bench
from benchmarks.equality import require_same_rows
from benchmarks.replays import open_full_stream
from benchmarks.report import ResultRow, at_least, to_rate
from benchmarks.timing import consume_events, make_trial
from benchmarks.workloads import RandomWalk, generate_option_bars
from replay.times import LATEST

CONTRACTS = 100_000
CORRECTED_EVERY = 51

_READ_METHODS: dict[str, tuple[Callable[[Path], object], float]] = {
    "`for`": (lambda lake: consume_events(open_full_stream(lake)), 0.5),
    "`read`": (lambda lake: replay.Lake(lake).read("bar", as_of=LATEST), 0.25),
    "`stats`": (lambda lake: replay.Lake(lake).stats(as_of=LATEST), 0.15),
    "`sql`": (
        lambda lake: replay.Lake(lake).sql("select avg(close) from bar group by instrument", as_of=LATEST),
        0.25,
    ),
}


def run(bench: Bench) -> Iterator[ResultRow]:
    deep, contracts = bench.deep, max(round(CONTRACTS * bench.scale), 10)
    corrections = deep.bars.gather_every(CORRECTED_EVERY).with_columns(pl.col("volume") + 1)
    shapes = {
        "one instrument": [RandomWalk(1, "1m").generate_bars(deep.shape.bar_count)],
        f"{contracts:,} option contracts": [generate_option_bars(contracts, days=5)],
        f"deep with {len(corrections):,} corrections": [deep.bars, corrections],
    }
    for shape, (bars, *later) in shapes.items():
        lake = bench.create_directory() / "lake"
        ingest.append(lake, "bar", bars)
        for frame in later:
            ingest.append(lake, "bar", frame)
            bars = bars.update(frame, on=["instrument", "ts"])
        require_same_rows(replay.Lake(lake).read("bar", as_of=LATEST), bars.sort("ts", "instrument"))
        for method, (work, bound) in _READ_METHODS.items():
            ours, baseline = bench.time_trials(
                make_trial(partial(work, lake)), make_trial(partial(work, deep.lake))
            )
            yield ResultRow(
                f"{method}, {shape}",
                to_rate(len(bars), ours),
                at_least(bound),
                to_rate(deep.shape.bar_count, baseline),
                "deep",
            )
