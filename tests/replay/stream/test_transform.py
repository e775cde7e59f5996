import os
import signal
import subprocess
import sys
import threading
from collections import Counter

import polars as pl
import pytest
from distributed import Client

import ingest
import replay
from replay.backtest import backtest
from replay.stream.shards import OperatorError
from tests.support.dask_cluster import start_dask_cluster
from tests.support.s3_server import serve_s3
from tests.support.trading import TAPE_WINDOW, generate_orders, generate_tape, store_tuples

TAPE = generate_tape(20_000, late_share=0.05)


def make_volume_operator(inject_fault=lambda frame: None):
    """Defined in a function, so that it is pickled by value, like a script's class."""

    class Volumes:
        def __init__(self):
            self.totals, self.batches = Counter(), 0

        def process(self, batch):
            frame = batch.frame("trade")
            inject_fault(frame)
            self.batches += 1
            self.totals.update(dict(frame.group_by("instrument").agg(pl.col("size").sum()).rows()))
            return frame.filter(pl.col("size") > 497).select("instrument", "trade_id")

        def finish(self):
            frame = pl.DataFrame({"instrument": list(self.totals), "volume": list(self.totals.values())})
            return frame.with_columns(batches=self.batches, neighbours=len(self.totals))

    return Volumes


def make_operator_that_exits_once(token):
    def inject_fault(frame):
        if "SIM:S03" in frame["instrument"] and not token.exists():
            token.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    return inject_fault


def make_failing_operator():
    def divide_by_zero(frame):
        if "SIM:S07" in frame["instrument"]:
            return 1 / 0
        return None

    return divide_by_zero


def fill_lake(lake):
    ingest.append(lake, "trade", TAPE)
    store_tuples(
        lake, "instrument", "instrument ts state previous_id", ("SIM:S11", "2024-01-02", "renamed", "SIM:S01")
    )
    return replay.Lake(lake)


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    return fill_lake(tmp_path_factory.mktemp("transform") / "lake")


@pytest.fixture
def trades(market):
    return market.stream(**TAPE_WINDOW, kinds="trade")


def assert_same_backtest(expected_lake, lake, **where):
    terms = TAPE_WINDOW | {
        "fill": "vwap",
        "span": "1h",
        "hold": "5h",
        "where": "size > 9",
        "regular_hours": True,
    }
    given = generate_orders(TAPE, 200)
    ours, expected = backtest(lake, given, **terms, **where), backtest(expected_lake, given, **terms)
    assert len(expected.fills) > 300
    assert all(
        getattr(ours, name).equals(getattr(expected, name)) for name in ("fills", "unfilled", "equity")
    )


def test_each_instrument_reaches_one_operator_whole_and_in_order(trades):
    result = trades.transform(make_volume_operator())
    totals = TAPE.group_by("instrument").agg(pl.col("size").sum()).sort("instrument")
    assert result.drop_nulls("volume").select("instrument", "volume").rows() == totals.rows()
    large = sorted((e for e in trades if e.size > 497), key=lambda e: e.instrument)
    assert result["trade_id"].drop_nulls().to_list() == [e.trade_id for e in large]
    assert (
        result["neighbours"].max()
        < 12
        == trades.transform(make_volume_operator()(), by=None)["neighbours"].max()
    )


def test_an_operator_gets_the_frames_of_a_projection(trades):
    class Largest:
        def process(self, frame):
            assert frame.columns == ["instrument", "value"]
            return frame.filter(pl.col("value") > 50_000).to_arrow()

        def finish(self):
            return None

    result = trades.select("instrument", value="price * size").transform(Largest)
    assert len(result) == (TAPE["price"] * TAPE["size"] > 50_000).sum() > 0


def test_a_transform_reads_the_version_that_its_stream_began_with(lake):
    ingest.append(lake, "trade", TAPE.head(10))
    stream = replay.Lake(lake).stream(**TAPE_WINDOW)
    backfill = make_volume_operator(lambda frame: ingest.append(lake, "trade", TAPE.head(50)))
    assert stream.transform(backfill)["volume"].sum() == TAPE["size"].head(10).sum()


def test_operator_error_has_the_traceback_and_instrument(trades):
    with pytest.raises(
        OperatorError, match=r"(?s)failed on SIM:S07:.*in divide_by_zero.*ZeroDivision"
    ) as failure:
        trades.transform(make_volume_operator(make_failing_operator()), shards=2)
    assert failure.value.instruments == ["SIM:S07"]


def test_local_workers_return_the_same_results_after_a_kill(market, trades, tmp_path):
    result = trades.transform(
        make_volume_operator(make_operator_that_exits_once(tmp_path / "killed")), workers=2
    )
    assert (tmp_path / "killed").exists()
    assert result.equals(trades.transform(make_volume_operator()))
    assert_same_backtest(market, market, workers=2)


def test_a_script_without_a_main_guard_can_use_workers(market, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import replay
class Faulty:
    def process(self, batch):
        assert "SIM:S02" not in batch.frame("trade")["instrument"], "bad luck"
    def finish(self): ...
lake = replay.Lake({market.log.storage.uri!r})
lake.stream("2024-01-01", "now", kinds="trade").transform(Faulty, workers=1)
""")
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=False
    )
    assert "the operator failed on SIM:S02" in done.stderr
    assert "AssertionError: bad luck" in done.stderr


@pytest.mark.slow
def test_dask_workers_on_s3_return_the_same_results_after_a_kill(market, trades, tmp_path, monkeypatch):
    with serve_s3(monkeypatch) as s3, start_dask_cluster(tmp_path) as address:
        remote = fill_lake(s3.create_lake_uri())
        assert_same_backtest(market, remote, scheduler=address)
        stream = remote.stream(**TAPE_WINDOW, kinds="trade")
        with Client(address, set_as_default=False) as client:
            with pytest.raises(OperatorError, match=r"(?s)failed on SIM:S07:.*ZeroDivision"):
                stream.transform(make_volume_operator(make_failing_operator()), shards=4, scheduler=client)
            result = stream.transform(
                make_volume_operator(make_operator_that_exits_once(tmp_path / "killed")), scheduler=client
            )
    assert (tmp_path / "killed").exists()
    assert result.equals(trades.transform(make_volume_operator()))


def test_invalid_transform_arguments_raise_input_error(market, trades):
    lock = threading.Lock()
    for operator, options, message in [
        (dict, {}, "has the methods"),
        (make_volume_operator(), {"by": "day"}, "not by 'day'"),
        (make_volume_operator(), {"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "not both"),
        (make_volume_operator(lambda frame: lock), {"workers": 1}, "cannot be sent"),
    ]:
        with pytest.raises(replay.InputError, match=message):
            trades.transform(operator, **options)
    with pytest.raises(replay.InputError, match="not a live"):
        market.stream("2024-01-01", replay.LIVE).transform(make_volume_operator())
