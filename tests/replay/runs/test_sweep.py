import asyncio
import os
import signal
import threading
from contextlib import closing

import numpy as np
import polars as pl
import pytest

import ingest
import replay
from tests.support.dask_cluster import start_dask_cluster
from tests.support.helpers import make_bars

GRID = {"size": [1, 0, 2], "limit": [100, 98.5]}


def make_strategy():
    """Return a local function, which is sent to workers by value."""

    async def trade(broker, size, limit=100):
        if size < 0:
            os._exit(1)
        async for event in broker:
            if event.kind == "bar" and event.close < limit:
                broker.submit_order(event.instrument, size)

    return trade


@pytest.fixture
def stream(bars):
    return replay.Lake(bars).stream("2024-01-01", "2024-01-02")


def test_each_combination_has_a_row_and_a_failure_loses_no_other(stream, bars, caplog):
    ingest.append(bars, "bar", make_bars([500], start="2024-01-01T06:00"))
    rows = replay.run_sweep(make_strategy(), stream, GRID, fee_per_order=0.5)
    assert rows.select("size", "limit", "profit", "fills", "version").rows() == [
        (1, 100, 2, 2, 0),
        (1, 98.5, 0.5, 1, 0),
        (0, 100, None, None, 0),
        (0, 98.5, None, None, 0),
        (2, 100, 5, 2, 0),
        (2, 98.5, 1.5, 1, 0),
    ]
    assert "failed at 2024-01-01T04:00:00Z: InputError: quantity" in rows["error"][3]
    assert ("size=0, limit=98.5: the strategy" in caplog.text, caplog.text.count("Traceback")) == (True, 1)


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({"size": []}, {}, "at least one value"),
        ({"size": "12"}, {}, "at least one value"),
        ({"size": [1], "other": [1]}, {}, "unexpected keyword argument 'other'"),
        ({"fees": [1]}, {}, "name of a result column"),
        (GRID, {"cash": 0}, "cash"),
    ],
)
def test_invalid_arguments_raise_before_any_run(stream, grid, options, message):
    with pytest.raises(replay.InputError, match=message):
        replay.run_sweep(make_strategy(), stream, grid, **options)


def test_the_command_gives_the_same_rows_on_workers(cli, bars, write_strategy):
    window = "--from", "2024-01-01", "--to", "2024-01-02", "--lake", bars
    command = "replay", "sweep", write_strategy(), *window, "--param", "size=0,2", "--param", "label=1"
    result = cli(*command)
    assert (result.status, "of which 1 failed" in result.err) == (1, True)
    assert [(row["size"], row["label"], row["profit"]) for row in result.rows] == [
        (0, "1", None),
        (2, "1", 6),
    ]
    assert cli(*command, "--workers", "1").rows == result.rows
    assert cli(*command, "--format", "table").out.splitlines()[2].split()[:3] == ["2", "1", "6.00"]


def test_workers_take_undefined_annotations_and_values_with_commas(cli, bars, write_strategy):
    target = write_strategy("""
        def get_size(sizes: Sequence[int]):
            return sum(sizes)

        def trade(broker: replay.SimulatedBroker, sizes):
            for event in broker:
                if event.kind == "bar" and event.close < 100:
                    broker.submit_order(event.instrument, get_size(sizes))
    """)
    window = "--from", "2024-01-01", "--to", "2024-01-02", "--lake", bars
    result = cli("replay", "sweep", target, *window, "--param", "sizes=(1,1), [1,2]", "--workers", "1")
    assert [(row["sizes"], row["profit"]) for row in result.rows] == [("(1, 1)", 6), ("[1, 2]", 9)]


@pytest.mark.slow
def test_a_combination_that_kills_its_worker_loses_no_other(stream, monkeypatch):
    monkeypatch.setattr("replay.stream.shards.MAX_ATTEMPTS", 1)
    rows = replay.run_sweep(make_strategy(), stream, {"size": [-1, 1]}, workers=1)
    assert (rows["profit"].to_list(), "workers died" in rows["error"][0]) == ([None, 3], True)


@pytest.mark.slow
def test_dask_gives_the_same_rows(stream, tmp_path):
    with start_dask_cluster(tmp_path, count=1) as scheduler:
        rows = replay.run_sweep(make_strategy(), stream, GRID, scheduler=scheduler)
    assert rows.equals(replay.run_sweep(make_strategy(), stream, GRID))


async def test_an_async_strategy_is_swept_inside_a_running_loop(bars):
    async def buy_each_bar(broker, is_active):
        async for event in broker:
            if is_active and event.kind == "bar":
                broker.submit_order(event.instrument, 1)

    stream = replay.Lake(bars).stream("2024-01-01", "2024-01-02")
    rows = replay.run_sweep(buy_each_bar, stream, {"is_active": np.array([False, True])})
    assert rows.select("is_active", "fills").rows() == [(False, 0), (True, 5)]


def test_a_refused_result_fails_only_its_combination(lake):
    def buy_at_start(broker, name):
        broker.submit_order(name, 1)
        list(broker)

    for name in ("SIM:A", "SIM:B"):
        ingest.append(lake, "bar", make_bars([100, 101, 102, 103, 104], timeframe="1d", instrument=name))
    split = {"instrument": "SIM:A", "ts": "2024-01-03", "action": "split", "ratio": 4.0}
    ingest.append(lake, "corporate_action", pl.DataFrame([split]))
    stream = replay.Lake(lake).stream("2024-01-01", "2024-01-06")
    rows = replay.run_sweep(buy_at_start, stream, {"name": ["SIM:A", "SIM:B"]})
    assert ("preadjusted" in rows["error"][0], rows["profit"].to_list()) == (True, [None, 4])


def test_an_interrupt_inside_a_running_loop_cancels_the_async_strategy(stream):
    async def wait_forever(broker):
        await asyncio.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await asyncio.Event().wait()

    async def run_cell():
        replay.run_sweep(wait_forever, stream, {})

    # Unlike `asyncio.run`, this keeps the default handler of SIGINT, as a notebook does.
    with closing(asyncio.new_event_loop()) as loop, pytest.raises(KeyboardInterrupt):
        loop.run_until_complete(run_cell())
