"""The recorder applies the same rules as imports, and its lake can be read without write access."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from itertools import islice

import polars as pl
import pytest

import ingest
import replay
from ingest.live.lines import create_lines_feed
from ingest.live.recorder import FeedBatch
from replay.times import DAY, HOUR, SECOND, to_ns
from tests.support.helpers import ManualClock, make_bars, read_events

START = to_ns("2024-01-01")


def make_trade(second, name="X:A", aggregated=False):
    row = {"instrument": name, "ts": START + second * SECOND, "price": 1.0, "size": 1.0}
    return row | (
        {"trade_id": f"a{second}", "conditions": "aggregated"} if aggregated else {"trade_id": second}
    )


def test_an_action_that_the_lake_has_under_another_id_is_not_recorded_again(lake):
    ingest.append(lake, "bar", make_bars([100, 100, 25, 25], timeframe="1d"))
    split = {"instrument": "SIM:A", "ts": "2024-01-03", "action": "split", "ratio": 2.0}
    dividend = {"instrument": "SIM:A", "ts": "2024-01-02", "action": "dividend", "amount": 50.0}
    ingest.append(lake, "corporate_action", pl.DataFrame([split]), source="first")
    version = replay.Lake(lake).versions()["version"].max()
    with ingest.Recorder(lake) as recorder:
        recorder.record("corporate_action", [split | {"action_id": "S1"}, dividend], "second")
        recorder.record("corporate_action", [dividend | {"action_id": "D1"}], "third")
    actions = read_events(lake, kinds="corporate_action")
    assert [(action.action, action.source) for action in actions] == [
        ("split", "first"),
        ("dividend", "second"),
    ]
    assert actions[:1] == list(
        replay.Lake(lake, version=version).stream(START, "now", kinds="corporate_action")
    )
    assert replay.Lake(lake).read("bar", as_of="now", adjust="all")["close"].to_list() == [25, 50, 25, 25]


def test_a_split_listed_for_a_later_date_retracts_the_earlier_one(lake):
    split = {"instrument": "SIM:A", "action": "split", "ratio": 2.0}
    ingest.append(lake, "corporate_action", pl.DataFrame([split | {"ts": "2024-01-03"}]))
    with ingest.Recorder(lake) as recorder:
        recorder.record("corporate_action", [split | {"ts": "2024-01-05"}])
    assert [((action.ts - START) // DAY, action.retracted) for action in read_events(lake)] == [
        (2, False),
        (2, True),
        (4, False),
    ]


def test_single_and_aggregated_trades_of_one_series_are_never_both_recorded(lake):
    ingest.append(
        lake, "trade", pl.DataFrame([make_trade(1, aggregated=True), make_trade(2, aggregated=True)])
    )
    with ingest.Recorder(lake) as recorder:
        recorder.record("trade", [make_trade(2), make_trade(3), make_trade(3, "X:B", aggregated=True)])
        recorder.record("trade", [make_trade(4, aggregated=True), make_trade(4), make_trade(4, "X:B")])
        recorder.record("trade", [make_trade(5, "X:B", aggregated=True)])
    assert sorted((event.instrument, event.trade_id) for event in read_events(lake, as_recorded=True)) == [
        ("X:A", "3"),
        ("X:A", "4"),
        ("X:B", "a3"),
        ("X:B", "a5"),
    ]
    rejected = list(map(json.loads, (lake / "_journal/rejected.jsonl").read_text().splitlines()))
    assert [entry["input"]["trade_id"] for entry in rejected] == ["2", "a4", "4"]
    assert "X:A would have both single and aggregated trades" in rejected[0]["error"]


@pytest.mark.parametrize("column", ["received", "Received", " AVAILABLE_AT"])
def test_availability_columns_of_a_feed_are_ignored(lake, column):
    batches = [
        FeedBatch("trade", [row], "live") for row in (make_trade(1) | {column: START + SECOND}, make_trade(2))
    ]
    with ingest.Recorder(lake, clock=lambda: START + DAY) as recorder:
        recorder.record_all(batches)
    assert [(event.trade_id, (event.available_at - START) // DAY) for event in read_events(lake)] == [
        ("1", 1),
        ("2", 1),
    ]


def test_a_recent_announcement_reaches_followers_though_its_instrument_is_not_recorded(lake):
    clock = ManualClock(START)
    with ingest.Recorder(lake, clock=clock) as recorder:
        recorder.record("trade", [make_trade(0)])
        clock.now += 10 * DAY
        recorder.seal()
        follower = iter(replay.Lake(lake).stream(clock.now, replay.LIVE))
        next(follower)
        clock.now += HOUR
        listings = {"instrument": ["X:OLD", "X:NEW"], "ts": [START + DAY, START + 9 * DAY], "state": "listed"}
        ingest.append(lake, "instrument", pl.DataFrame(listings), clock=clock)
        split = {"instrument": ["X:OLD"], "ts": START + 9 * DAY, "action": "split", "ratio": 2.0}
        ingest.append(lake, "corporate_action", pl.DataFrame(split), clock=clock)
        assert [
            (event.instrument, (event.available_at - START) // HOUR) for event in read_events(lake)[1:]
        ] == [
            ("X:OLD", 24),
            ("X:OLD", 216),
            ("X:NEW", 241),
        ]
        assert list(islice(follower, 1)) == read_events(lake)[-1:]


@contextmanager
def make_read_only(lake):
    """Yield a command prefix that makes root, too, obey the file permissions."""
    subprocess.run(["chmod", "-R", "a-w", lake], check=True)
    try:
        yield ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    finally:
        subprocess.run(["chmod", "-R", "u+w", lake], check=True)


FOLLOWER = """
import os, sys, replay
assert not os.access(sys.argv[1] + "/_journal", os.W_OK)
lake = replay.Lake(sys.argv[1])
for _ in sys.stdin:
    print(*lake.read("trade", as_of="now")["trade_id"], flush=True)
"""


def test_a_recorded_lake_is_read_without_write_access_before_during_and_after_a_recording(lake):
    with ingest.Recorder(lake) as recorder:
        recorder.record("trade", [make_trade(1)])

    def read_trade_ids():
        print(file=reader.stdin, flush=True)
        return reader.stdout.readline().split()

    with make_read_only(lake) as prefix:
        command = [*prefix, sys.executable, "-c", FOLLOWER, lake]
        reader = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert read_trade_ids() == ["1"]
    with reader:
        with ingest.Recorder(lake) as recorder:
            recorder.record("trade", [make_trade(2)])
            with make_read_only(lake):
                assert read_trade_ids() == ["1", "2"]
            recorder.record("trade", [make_trade(3)])
        with make_read_only(lake):
            assert read_trade_ids() == ["1", "2", "3"]


def test_a_bar_that_waits_for_its_close_is_not_lost_when_recording_stops(lake):
    clock = ManualClock(START + HOUR - SECOND)
    with ingest.Recorder(lake, clock=clock) as recorder:
        recorder.record("bar", make_bars([1]))
        clock.now += SECOND
    clock.now += HOUR - SECOND
    with ingest.Recorder(lake, clock=clock) as recorder:
        recorder.record("bar", make_bars([None, 2], instrument="SIM:B"))
    assert [bar.instrument for bar in read_events(lake)] == ["SIM:A"]
    rejected = json.loads((lake / "_journal/rejected.jsonl").read_text())
    assert (rejected["input"]["close"], "had not closed" in rejected["error"]) == (2, True)


async def test_unreadable_input_raises_input_error(lake, tmp_path):
    with (
        (tmp_path / "feed.jsonl").open("wb") as unreadable,
        pytest.raises(replay.InputError, match="cannot read"),
    ):
        await ingest.record(lake, create_lines_feed(unreadable.fileno()))


def test_buckets_that_were_open_at_a_restart_are_built_for_every_instrument(lake):
    clock = ManualClock(START)
    ingest.aggregate(lake, ["1m", "5m"], clock=clock)
    with ingest.Recorder(lake, clock=clock) as recorder:
        for second, name in ((1, "X:A"), (2, "X:B"), (70, "X:C"), (71, "X:D"), (72, "X:C")):
            clock.now = START + second * SECOND
            recorder.record("trade", [make_trade(second, name)])
    clock.now += HOUR
    with ingest.Recorder(lake, clock=clock):
        pass
    assert sorted((bar.instrument, bar.timeframe, bar.volume) for bar in read_events(lake, kinds="bar")) == [
        (name, timeframe, volume)
        for name, volume in {"X:A": 1, "X:B": 1, "X:C": 2, "X:D": 1}.items()
        for timeframe in ("1m", "5m")
    ]


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_row_that_only_fills_a_null_field_is_recorded_as_a_revision(lake, is_imported):
    trade = make_trade(1)
    if is_imported:
        ingest.append(lake, "trade", pl.DataFrame([trade]))
    with ingest.Recorder(lake) as recorder:
        for fields in ({}, {"side": "buy"}, {"side": "buy"}, {}, {"exchange": "N"}):
            recorder.record("trade", [trade | fields])
    assert [(event.revision, event.side, event.exchange) for event in read_events(lake)] == [
        (0, None, None),
        (1, "buy", None),
        (2, "buy", "N"),
    ]


def test_a_feed_that_is_never_idle_is_flushed_every_five_minutes(lake):
    now = START
    with ingest.Recorder(lake, clock=lambda: now) as recorder:
        for second in range(0, 14 * 60, 5):
            now = START + second * SECOND
            recorder.record("trade", [make_trade(second)])
    # Two flushes by age, and one at the end.
    assert len(replay.Lake(lake).versions().filter(action="record")) in (2, 3)
