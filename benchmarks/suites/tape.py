"""A backtest of a million orders on 50 million trades, beside a Polars script that sorts and joins them."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import ingest
import replay
from benchmarks.bench import Bench
from benchmarks.equality import require_equal, require_same_rows
from benchmarks.processes import with_peak_memory
from benchmarks.report import Measurement, ResultRow, SkippedRow, at_least, at_most, to_memory, to_rate
from benchmarks.suites._tape import count_fills, run_backtest, run_peer_script
from benchmarks.suites._tasks import IO_COUNTERS, measure_tasks
from benchmarks.timing import make_trial
from benchmarks.workloads import HOUR_NS, START_NS, make_instrument_names

TRADES, ORDERS, INSTRUMENTS, DAYS = 50_000_000, 1_000_000, 1_000, 25
WORKERS = 64
DAY_NS = 24 * HOUR_NS
QUOKKA = Measurement(10.4, "MB/s")
"""Its published run: 400 GB of Parquet in 10 minutes on 64 vCPUs."""


def run(bench: Bench) -> Iterator[ResultRow | SkippedRow]:
    directory, days = bench.create_directory(), max(2, round(DAYS * bench.scale))
    trades = _write_inputs(directory, days, round(TRADES * bench.scale / days), round(ORDERS * bench.scale))
    ours, script = (
        partial(run_backtest, directory, START_NS, START_NS + days * DAY_NS),
        partial(run_peer_script, directory),
    )
    order = ["order_time", "instrument", "quantity"]
    require_same_rows(ours().sort(order), (expected := script()).sort(order))

    our_seconds, script_seconds = bench.time_trials(make_trial(ours), make_trial(script))
    yield ResultRow(
        "backtest, tape",
        to_rate(trades, our_seconds),
        at_least(1.5),
        to_rate(trades, script_seconds),
        "Polars script",
    )

    count, peak_bytes = with_peak_memory(partial(count_fills, ours))
    require_equal(count, len(expected), "fills")
    yield ResultRow("memory of a backtest, tape", to_memory(peak_bytes), at_most(500, absolute=True))

    size = sum(
        file.size for file in replay.Lake(directory / "lake").stream(START_NS, "now").build_scan().files
    )
    speed = Measurement(size / 1e6 / our_seconds / (os.process_cpu_count() or 1), "MB/s")
    yield ResultRow("Parquet covered a core, tape", speed, at_least(1), QUOKKA, "Quokka as published, on S3")
    yield from _measure_tasks(ours)


def _measure_tasks(run_ours: Callable[[], pl.DataFrame]) -> Iterator[ResultRow | SkippedRow]:
    measure = f"bytes read by {WORKERS} workers, tape"
    if not IO_COUNTERS.exists():
        yield SkippedRow(measure, f"skipped: this system has no {IO_COUNTERS}")
        return
    expected, one_pass = measure_tasks(run_ours, 1)
    fills, costs = measure_tasks(run_ours, WORKERS)
    require_same_rows(fills, expected)
    ours, peer = (to_memory(sum(cost.read_bytes for cost in each)) for each in (costs, one_pass))
    yield ResultRow(measure, ours, at_most(1.2), peer, "one pass")
    seconds = [cost.cpu_seconds for cost in costs]
    share = Measurement(100 * max(seconds) / sum(seconds), "%")
    yield ResultRow("the largest task's share of their CPU time, tape", share, at_most(3, absolute=True))


def _write_inputs(directory: Path, days: int, trades_per_day: int, orders: int) -> int:
    """Write the lake, the same trades as one file per day, and the orders. Return the trade count."""
    random, names = np.random.default_rng(8), make_instrument_names(INSTRUMENTS)
    activity = random.permutation(1 / np.arange(1, INSTRUMENTS + 1))
    levels = np.full(INSTRUMENTS, np.log(100))
    (directory / "plain").mkdir()
    for day in range(days):
        indices = random.choice(INSTRUMENTS, trades_per_day, p=activity / activity.sum())
        steps = random.normal(0, 0.0002, trades_per_day)
        walk = pl.DataFrame({"index": indices, "step": steps}).select(pl.col("step").cum_sum().over("index"))
        # No two trades share a time, as the script would break a tie at random.
        times = np.sort(random.integers(1, DAY_NS - trades_per_day, trades_per_day)) + np.arange(
            trades_per_day
        )
        trades = pl.DataFrame(
            {
                "instrument": names.gather(indices),
                "ts": START_NS + day * DAY_NS + times,
                "trade_id": pl.int_range(day * trades_per_day, (day + 1) * trades_per_day, eager=True).cast(
                    pl.String
                ),
                "price": np.exp(levels[indices] + walk["step"].to_numpy()).round(2),
                "size": random.lognormal(1, 1, trades_per_day).round(3) + 0.001,
            }
        )
        levels += np.bincount(indices, steps, INSTRUMENTS)
        ingest.append(directory / "lake", "trade", trades)
        trades.write_parquet(directory / "plain" / f"{day:03}.parquet")
    pl.DataFrame(
        {
            "time": START_NS + np.sort(random.integers(1, days * DAY_NS, orders)),
            "instrument": names.gather(random.integers(0, INSTRUMENTS, orders)),
            "quantity": random.integers(1, 100, orders) * random.choice([-1.0, 1.0], orders),
        }
    ).write_parquet(directory / "orders.parquet")
    return days * trades_per_day
