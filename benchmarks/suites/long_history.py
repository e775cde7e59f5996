"""Reads whose cost must not grow faster than their input: a long universe, and a full journal."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import ingest
import replay
from benchmarks.bench import Bench
from benchmarks.equality import require_equal, require_same_rows
from benchmarks.report import ResultRow, at_most, to_duration
from benchmarks.timing import make_trial
from benchmarks.workloads import HOUR_NS, START_NS, RandomWalk, make_instrument_names
from ingest.live.recorder import FlushPolicy
from replay.stream.stream import Stream

DAY_NS = 24 * HOUR_NS
UNIVERSE_DAYS = 250
UNIVERSE_INSTRUMENTS = 100
UNFLUSHED_TRADES = 450_000
TRADES_PER_COMMIT = 1_000
CALL_COUNT = 200


def run(bench: Bench) -> Iterator[ResultRow]:
    yield _measure_universe(bench)
    yield _measure_journal(bench)


def _create_universe_lake(lake: Path, day_count: int) -> int:
    """Store a bar and a membership for each instrument and day. Return the number of members' bars."""
    bars = RandomWalk(UNIVERSE_INSTRUMENTS, "1h").generate_bars(day_count)
    bars = bars.with_columns(ts=START_NS + (pl.col("ts") - START_NS) * 24, timeframe=pl.lit("1d"))
    # A daily bar is available at the next midnight, when that day's membership applies.
    is_member = pl.Series(np.random.default_rng(0).random(len(bars)) < 0.9)
    members = bars.select("instrument", pl.col("ts") + DAY_NS, universe=pl.lit("index"), member=is_member)
    ingest.append(lake, "bar", bars)
    ingest.append(lake, "universe", members)
    return int(is_member.sum())


def _count_member_bars(lake: Path) -> int:
    return sum(map(len, replay.Lake(lake).stream(START_NS, "now", kinds="bar", universe="index").batches()))


def _measure_universe(bench: Bench) -> ResultRow:
    day_count, trials = max(round(UNIVERSE_DAYS * bench.scale), 2), []
    for factor in (1, 10):
        lake = bench.create_directory() / "lake"
        expected = _create_universe_lake(lake, factor * day_count)
        require_equal(_count_member_bars(lake), expected, "the members' bars")
        trials.append(make_trial(partial(_count_member_bars, lake)))
    short, long = map(to_duration, bench.time_trials(*trials))
    return ResultRow("`universe=` stream on daily snapshots, 10x the days", long, at_most(12), short, "1x")


def _start_follower(stack: ExitStack, bench: Bench, trade_count: int) -> Stream:
    """Record `trade_count` trades onto deep without a flush, and return a follower that has caught up."""
    path, names = bench.copy_lake(bench.deep.lake), make_instrument_names(bench.deep.shape.instruments)
    start = time.time_ns()
    recorder = stack.enter_context(ingest.Recorder(path, flush=FlushPolicy(age_ns=DAY_NS)))
    for first in range(0, trade_count, TRADES_PER_COMMIT):
        ids = np.arange(first, first + TRADES_PER_COMMIT)
        columns = {"instrument": names.gather(ids % len(names)), "trade_id": ids.astype(str)}
        recorder.record("trade", pl.DataFrame(columns | {"ts": time.time_ns(), "price": 100.0, "size": 1.0}))
    stream = stack.enter_context(replay.Lake(path)).stream(start, replay.LIVE, kinds="bar")
    next(iter(stream))
    unflushed = replay.Lake(path).get_snapshot().unflushed
    require_equal(sum(map(len, unflushed.values())), trade_count, "unflushed trades")
    return stream


def _read_last_bars(stream: Stream, names: list[str]) -> list[pl.DataFrame]:
    return [stream.read("bar", instruments=names[index % len(names)], last=20) for index in range(CALL_COUNT)]


def _measure_journal(bench: Bench) -> ResultRow:
    trade_count = max(round(UNFLUSHED_TRADES * bench.scale / TRADES_PER_COMMIT), 1) * TRADES_PER_COMMIT
    names = make_instrument_names(bench.deep.shape.instruments).to_list()
    with ExitStack() as stack:
        streams = [_start_follower(stack, bench, count) for count in (trade_count, 0)]
        reads = [partial(_read_last_bars, stream, names) for stream in streams]
        require_same_rows(*(pl.concat(read()) for read in reads))
        times = bench.time_trials(*map(make_trial, reads))
    full, empty = (to_duration(seconds / CALL_COUNT) for seconds in times)
    measure = f"`stream.read(last=20)` beside {trade_count:,} unflushed trades"
    return ResultRow(measure, full, at_most(1.5), empty, "an empty journal")
