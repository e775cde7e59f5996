import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

import ingest
import replay
from replay import InputError
from replay.times import to_ns
from tests.support.helpers import compute_digest, make_bars, read_events


def build_dividend(amount=1.0, announced="2024-01-02", **fields):
    return pl.DataFrame(
        {
            "instrument": ["X:A"],
            "action": "dividend",
            "ex_date": "2024-03-01",
            "amount": amount,
            "announced": announced,
            **fields,
        }
    )


def test_polars_arrow_and_pandas_frames_give_the_same_events(tmp_path):
    frame = make_bars([1.1, 2.2], volume=[None, 3.0]).with_columns(
        pl.col("ts").cast(pl.Datetime("ns", "UTC"))
    )
    input_frames = [
        frame,
        frame.lazy(),
        frame.to_arrow(),
        frame.to_pandas(),
        frame.to_pandas().set_index("ts"),
        frame.cast({pl.Float64: pl.Float32}),
    ]
    for index, input_frame in enumerate(input_frames):
        ingest.append(tmp_path / str(index), "bar", input_frame)
    assert len({compute_digest(tmp_path / str(index)) for index in range(len(input_frames))}) == 1


def test_two_values_for_one_key_and_time_raise_input_error(lake):
    with pytest.raises(
        InputError,
        match=r"lines 1 and 3, column open: two values for one bar of SIM:A at 2024-01-01T00:00:00Z",
    ):
        ingest.append(lake, "bar", pl.concat([make_bars([1, 2]), make_bars([5])]))
    assert not list(lake.rglob("*.parquet"))


def test_null_field_is_no_revision_and_a_later_import_fills_it(lake):
    ingest.append(lake, "bar", make_bars([1]))
    ingest.append(lake, "bar", make_bars([1], trades=7))
    assert ingest.append(lake, "bar", make_bars([1])).version is None
    ingest.append(lake, "bar", make_bars([2]))
    assert [(bar.close, bar.trades, bar.revision) for bar in read_events(lake)] == [(1, 7, 0), (2, 7, 1)]
    assert replay.Lake(lake, version=0).read("bar", as_of="now")["trades"].to_list() == [None]


def test_field_announced_later_does_not_change_earlier_revisions(lake):
    ingest.append(lake, "corporate_action", build_dividend())
    ingest.append(lake, "corporate_action", build_dividend(announced="2024-02-01", pay_date="2024-03-15"))
    assert [action.pay_date for action in read_events(lake)] == [None, to_ns("2024-03-15")]


def test_another_value_for_a_stored_time_is_a_correction_once(lake):
    for amount in (1.0, 2.0, 2.0, 1.0):
        ingest.append(lake, "corporate_action", build_dividend(amount), clock=lambda: to_ns("2024-06-01"))
    assert [(action.amount, action.available_at) for action in read_events(lake)] == [
        (1, to_ns("2024-01-03")),
        (2, to_ns("2024-06-01")),
    ]


def test_retraction_need_not_repeat_the_values(lake):
    ingest.append(lake, "corporate_action", build_dividend())
    ingest.append(lake, "corporate_action", build_dividend(None, "2024-02-01", retracted=True))
    assert [(action.amount, action.retracted) for action in read_events(lake)] == [(1, False), (1, True)]
    assert [
        len(replay.Lake(lake).read("corporate_action", as_of=day)) for day in ("2024-01-15", "2024-02-15")
    ] == [1, 0]


def test_trades_without_ids_are_numbered_and_never_revised(lake):
    trades = pl.DataFrame(
        {"instrument": "X:A", "ts": "2024-01-01T00:00:00Z", "price": [2.0, 1.0, 2.0], "size": 1.0}
    )
    ingest.append(lake, "trade", trades)
    assert ingest.append(lake, "trade", trades.sort("price")).version is None
    with pytest.raises(InputError, match="never revised"):
        ingest.append(lake, "trade", trades[:2])
    assert [(trade.trade_id, trade.price) for trade in read_events(lake)] == [("0", 2), ("1", 1), ("2", 2)]


def test_import_too_large_for_memory_gives_the_same_events(tmp_path, monkeypatch):
    frame = pl.concat(
        make_bars(
            [None if index % 97 == 5 else 100 + index % 13 for index in range(600)], instrument=f"X:{name}"
        )
        for name in "abc"
    )
    ingest.append(tmp_path / "whole", "bar", frame)
    for target in (
        "ingest.transaction.spool.MAX_BUFFERED_ROWS",
        "ingest.commit.imports.MAX_BUFFERED_ROWS",
        "ingest.transaction.transaction._BUFFER_ROWS",
        "ingest.transaction.bar_loading.MAX_CHUNK_ROWS",
    ):
        monkeypatch.setattr(target, 400)
    monkeypatch.setattr("ingest.transaction.spool._SAMPLE_INTERVAL_ROWS", 50)
    ingest.append(tmp_path / "spilled", "bar", frame)
    assert compute_digest(tmp_path / "spilled") == compute_digest(tmp_path / "whole")


def test_concurrent_writers_lose_no_rows(lake):
    with ThreadPoolExecutor(4) as pool:
        reports = list(
            pool.map(
                lambda index: ingest.append(lake, "bar", make_bars([1, 2], instrument=f"X:{index}")), range(8)
            )
        )
    assert sorted(report.version for report in reports) == list(range(8))
    assert compute_digest(lake).count == 16


WRITER_SCRIPT = """
import sys, ingest, replay
from tests.support.helpers import make_bars
frame = make_bars([100 + index % 5 for index in range(100_000)])
for index in range(replay.Lake(sys.argv[1]).version + 1, 10_000):
    ingest.append(sys.argv[1], "bar", frame[index * 10 : index * 10 + 10])
    print(flush=True)
"""


def test_killed_writer_leaves_the_last_complete_version(lake):
    ingest.append(lake, "bar", make_bars([100 + index % 5 for index in range(10)]))
    pauses = random.Random(1)
    for _ in range(6):
        with subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, lake], stdout=subprocess.PIPE) as writer:
            assert writer.stdout.readline()
            time.sleep(pauses.random() / 10)
            writer.kill()
        count = 10 * (replay.Lake(lake).version + 1)
        assert [bar.close for bar in read_events(lake)] == [100 + index % 5 for index in range(count)]
