import os
import signal
import sys
from subprocess import PIPE, Popen

import polars as pl
import pytest

import ingest
import replay
from replay.errors import InputError
from replay.times import to_ns
from tests.support.helpers import make_bars

ROW = pl.int_range(pl.len())


def trades(count, **columns):
    frame = pl.DataFrame({"ts": to_ns("2024-01-02") + pl.int_range(count, eager=True)})
    return frame.with_columns(**({"instrument": pl.lit("X:A"), "price": 1.0, "size": 1.0} | columns))


@pytest.mark.parametrize(
    ("kind", "frame", "options", "message"),
    [
        ("trade", trades(1, instrument=pl.lit("X:" + "é" * 500)), {}, "longer than 1,000 bytes"),
        ("trade", trades(1), {"source": "s" * 1001}, "--source .* longer than 1,000 bytes"),
        ("trade", trades(1), {"instrument": "X:\ud800"}, "--instrument .* not Unicode"),
        ("trade", trades(1), {"venue": 5}, "--venue 5 is not Unicode"),
        ("trade", trades(1), {"lag": "7301d"}, "limit of 20 years"),
        ("trade", trades(1001, instrument=pl.format("V{}:A", ROW)), {}, "limit of 1,000 venues"),
        ("trade", trades(1, ts=pl.lit("2240-01-01")), {}, "out of range"),
        ("trade", trades(1, ts=pl.lit("1699-12-31")), {}, "out of range"),
        ("trade", trades(1, price=1e31), {}, "beyond the limit"),
        ("trade", trades(150_000, conditions=pl.lit("c" * 999)), {}, "limit of 100 MB of text"),
        (
            "bar",
            make_bars([1] * 101).with_columns(timeframe=pl.format("{}s", ROW + 1)),
            {},
            "limit of 100 timeframes",
        ),
    ],
)
def test_a_frame_past_a_limit_is_refused(lake, kind, frame, options, message):
    with pytest.raises(InputError, match=message):
        ingest.append(lake, kind, frame, **options)
    with pytest.raises(replay.LakeError, match="no lake"):
        replay.Lake(lake)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"instrument": pl.format("X:{}", ROW)}, "limit of 300 instruments"),
        ({"ts": to_ns("2024-01-02")}, "limit of 300 trade rows with one ts, at 2024-01-02T00:00:00Z"),
    ],
)
def test_counts_run_across_the_batches_of_an_import(lake, monkeypatch, columns, message):
    for name in ("limits.MAX_INSTRUMENTS", "limits.MAX_ROWS_PER_TS"):
        monkeypatch.setattr(f"ingest.{name}", 300)
    for name, value in {
        "transaction.spool.MAX_BUFFERED_ROWS": 100,
        "commit.imports.MAX_BUFFERED_ROWS": 100,
        "transaction.spool._SAMPLE_INTERVAL_ROWS": 5,
    }.items():
        monkeypatch.setattr(f"ingest.{name}", value)
    with pytest.raises(InputError, match=message):
        ingest.append(lake, "trade", trades(400, **columns))
    assert ingest.append(lake, "trade", trades(300, **columns)).added["trade"] == 300


@pytest.mark.parametrize("instrument", ["X:A", "US:A"])
@pytest.mark.parametrize("day", ["1701-01-03", "2239-01-03"])
def test_the_first_and_last_years_can_be_stored(lake, instrument, day):
    split = pl.DataFrame({"instrument": [instrument], "ts": day, "action": "split", "ratio": 2.0})
    ingest.append(lake, "corporate_action", split)
    assert replay.Lake(lake).read("corporate_action", as_of="now")["ts"].dt.year().to_list() == [int(day[:4])]


SPILLER = """
import sys, ingest.transaction.spool, ingest.commit.imports
from ingest.delivery import Delivery, Options
from tests.support.helpers import make_bars
ingest.transaction.spool.MAX_BUFFERED_ROWS = 8
def deliveries():
    yield from [Delivery("bar", make_bars([1] * 8))] * 3
    print(flush=True)
    input()
ingest.commit.imports.store_batches(sys.argv[1], deliveries(), Options(), "spill")
"""


def test_a_killed_import_leaves_nothing_in_the_temporary_directory(lake, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    environment = os.environ | {"TMPDIR": str(scratch)}
    with Popen([sys.executable, "-c", SPILLER, lake], stdin=PIPE, stdout=PIPE, env=environment) as writer:
        assert writer.stdout.readline()
        writer.send_signal(signal.SIGKILL)
    assert list(scratch.iterdir()) == []
