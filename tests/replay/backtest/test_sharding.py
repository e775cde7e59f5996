"""A tape that is cut by time gives the result of one pass."""

from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest

import ingest
from replay.backtest import backtest, engine
from replay.backtest.output import TABLE_NAMES
from replay.lake import writer
from replay.stream.shards import ShardExecutor
from replay.times import HOUR, SECOND, to_ns
from tests.support.dask_cluster import start_dask_cluster
from tests.support.trading import TAPE_WINDOW, generate_orders, generate_tape

CASES = [
    ("trades", "quantity", {}),
    ("trades", "quantity", {"hold": "5h", "latency": "2s"}),
    ("trades", "weight", {}),
    ("trades", "quantity", {"fill": "vwap", "span": "9h", "hold": "3h", "every": "1h"}),
    ("trades", "weight", {"fill": "vwap", "span": "30m"}),
    ("bars", "quantity", {}),
    ("bars", "quantity", {"hold": "5h", "latency": "2s"}),
    ("bars", "weight", {}),
]


def generate_bars():
    """Return hourly bars with gaps, half of them 2 seconds late. Some have no volume, as do all of S00."""
    random = np.random.default_rng(2)
    symbols, hours = np.divmod(np.flatnonzero(random.random(12 * 72) < 0.7), 72)
    ts, prices = to_ns("2024-01-01T01:00") + hours * HOUR, (100 + random.normal(0, 1, len(hours))).round(2)
    return pl.select(
        instrument=pl.Series([f"SIM:S{symbol:02}" for symbol in symbols]),
        timeframe=pl.lit("1h"),
        ts=ts,
        available_at=ts + HOUR + random.integers(0, 2, len(ts)) * 2 * SECOND,
        **dict.fromkeys(["open", "high", "low", "close"], prices),
        volume=random.integers(0, 3, len(ts)) * 100.0 * (symbols > 0),
    )


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Lakes of many small time slices, with late prints, and instruments that skip whole slices."""
    directory, bars = tmp_path_factory.mktemp("sliced"), generate_bars()
    tape = generate_tape(1200, instruments=40, late_share=0.3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "SLICE_ROWS", 60)
        ingest.append(directory / "trades", "trade", tape)
        ingest.append(directory / "bars", "bar", bars)
    return {
        "trades": (directory / "trades", generate_orders(tape, 400)),
        "bars": (directory / "bars", generate_orders(bars.with_columns(pl.col("ts") + 3 * SECOND), 900)),
    }


def select_inputs(inputs, name, amount):
    lake, orders = inputs[name]
    if amount == "weight":
        orders = orders.unique("time", maintain_order=True).select("time", "instrument", weight=pl.lit(0.5))
        orders = orders.gather_every(4)
    return lake, orders


def assert_same_result(result, expected):
    assert len(expected.fills) > 20
    assert result.summary == expected.summary
    assert [name for name in TABLE_NAMES if not getattr(result, name).equals(getattr(expected, name))] == []


@pytest.fixture
def shard_lists(monkeypatch):
    """Run `workers` in this process, and record the shards of each call."""
    calls = []

    def run_shards(shards):
        calls.append(shards)
        return [shard.run() for shard in shards]

    def open_executor(workers, _):
        return nullcontext(ShardExecutor(workers or 1, run_shards))

    monkeypatch.setattr(engine, "open_executor", open_executor)
    return calls


@pytest.mark.parametrize(("name", "amount", "options"), CASES)
def test_64_workers_share_a_tape_with_the_same_result(inputs, shard_lists, name, amount, options):
    lake, orders = select_inputs(inputs, name, amount)
    expected = backtest(lake, orders, **TAPE_WINDOW, **options)
    assert_same_result(backtest(lake, orders, **TAPE_WINDOW, **options, workers=64), expected)
    assert max(len({shard.scan.start for shard in shards}) for shards in shard_lists) > 8


def test_files_that_overlap_in_time_are_cut_by_instrument(tmp_path, shard_lists):
    tape = generate_tape(600)
    for part in tape.partition_by("instrument"):
        ingest.append(tmp_path, "trade", part)
    orders = generate_orders(tape, 100)
    result = backtest(tmp_path, orders, **TAPE_WINDOW, workers=64)
    shards = max(shard_lists, key=len)
    assert len({shard.scan.start for shard in shards}) <= 2 < len(shards)
    assert_same_result(result, backtest(tmp_path, orders, **TAPE_WINDOW))


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_result(inputs, tmp_path):
    with start_dask_cluster(tmp_path, thread_count=32) as address:
        for name, amount, options in CASES:
            lake, orders = select_inputs(inputs, name, amount)
            result = backtest(lake, orders, **TAPE_WINDOW, **options, scheduler=address)
            assert_same_result(result, backtest(lake, orders, **TAPE_WINDOW, **options))
