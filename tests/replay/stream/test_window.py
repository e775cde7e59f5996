"""`get_window` equals `read(last=count, adjust="splits")` at every step."""

from random import Random
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest

import ingest
from replay import InputError, Lake, Topic, every
from replay.stream import window
from replay.times import DAY, HOUR, SECOND, to_ns
from tests.support import company_market, markets

START = to_ns("2024-01-01")


def read_values(stream, kind, instrument, field, count, **filters):
    frame = stream.read(kind, instruments=instrument, last=count, adjust="splits", **filters)
    return frame[field].cast(pl.Float64).to_numpy()


def append_bars(lake, closes, instrument="X:A", timeframe="1d", step_ns=DAY):
    prices = dict.fromkeys(["open", "high", "low", "close"], np.array(closes, float))
    ts = START + step_ns * np.arange(len(closes))
    ingest.append(
        lake, "bar", pl.DataFrame({"instrument": instrument, "ts": ts, "timeframe": timeframe} | prices)
    )


def append_split(lake, day, ratio):
    split = {"instrument": "X:A", "action": "split", "ratio": ratio, "ts": START + day * DAY}
    ingest.append(lake, "corporate_action", pl.DataFrame([split]))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(window, "_BLOCK_ROWS", 7)
    monkeypatch.setattr("replay.scan.merge.MIN_BATCH_ROWS", 1)
    monkeypatch.setattr("replay.lake.writer.SLICE_ROWS", 8)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 3, 4))])
def test_window_equals_a_read_through_corrections_and_late_splits(lake, small_blocks, seed):
    markets.prepare_lake(lake, ())
    markets.store_rows(lake, markets.generate_market(Random(seed), disorder_rate=0.2))
    stream = Lake(lake).stream(markets.START + 3 * HOUR, "now")
    events = (event for event in stream if event.kind in ("bar", "corporate_action"))
    pairs = [
        (
            stream.get_window(name, "close", 4, "1h"),
            read_values(stream, "bar", name, "close", 4, timeframe="1h"),
        )
        for name in (event.instrument for event in events)
    ]
    assert len(pairs) > 10
    assert [list(actual) for actual, _ in pairs] == [list(expected) for _, expected in pairs]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1,))])
def test_window_equals_a_read_through_renames(lake, small_blocks, seed):
    company_market.CompanyMarket(seed).write(lake)
    stream = Lake(lake).stream(START + 2 * DAY, START + 40 * DAY, kinds="bar", follow=seed == 1)
    for event in stream:
        if event.kind != "bar":
            break
        try:
            expected = read_values(stream, "bar", event.instrument, "close", 6)
        except InputError:
            continue
        np.testing.assert_array_equal(stream.get_window(event.instrument, "close", 6), expected)


def test_trades_of_one_timestamp_are_ordered_by_id_whenever_they_arrive(lake):
    trades = {"trade_id": ["1", "3", "2", "10"], "price": [1.0, 3.0, 2.0, 10.0], "size": 1.0, "ts": START}
    arrivals = {"instrument": "X:A", "available_at": START + SECOND * np.arange(1, 5)}
    ingest.append(lake, "trade", pl.DataFrame(trades | arrivals))
    stream = Lake(lake).stream(START, "now")
    windows = [list(stream.get_window("X:A", "price", 3)) for _ in stream]
    assert windows == [[1], [1, 3], [1, 2, 3], [2, 3, 10]]


def test_window_reaches_before_the_start_and_outside_the_filter(lake):
    append_bars(lake, [100, 102, 52, 53])
    append_bars(lake, [1, 2, 3, 4], "X:B")
    append_split(lake, 2, 2.0)
    stream = Lake(lake).stream(START + DAY + HOUR, START + 4 * DAY, instruments="X:B", timers=[every("1d")])
    windows = [list(stream.get_window("X:A", "close", 3)) for event in stream if event.kind == "timer"]
    assert windows == [[50, 51], [50, 51, 52], [51, 52, 53]]
    assert list(stream.get_window("X:A", "close", 9)) == [50, 51, 52, 53]
    assert not stream.get_window("X:A", "close", 9).flags.writeable
    assert np.isnan(stream.get_window("X:A", "volume", 2)).all()


def test_window_on_a_topic_equals_that_on_the_lake(lake, topic, cli):
    append_bars(lake, [100, 102, 52, 53])
    append_split(lake, 2, 2.0)
    cli("replay", "publish", topic.url, "--lake", lake, "--from", "2024-01-01", "--to", "2024-01-06")
    stream = Topic(topic.url, lake=lake).stream("2024-01-01", "2024-01-06", kinds="bar")
    windows = [list(stream.get_window("X:A", "close", 2)) for _ in stream]
    assert windows == [[100], [50, 51], [51, 52], [52, 53]]


@pytest.mark.parametrize("count", [2.0, None, True])
def test_invalid_count_raises_for_a_cached_window(lake, count):
    append_bars(lake, [1, 2])
    stream = Lake(lake).stream(START, "now", kinds="bar")
    for _ in stream:
        stream.get_window("X:A", "close", 3)
        with pytest.raises(InputError, match="count must be a whole number"):
            stream.get_window("X:A", "close", count)


def test_split_without_a_price_step_raises(lake):
    append_bars(lake, [100, 102, 104, 106])
    append_split(lake, 2, 4.0)
    stream = Lake(lake).stream(START, "now", kinds="bar")
    with pytest.raises(InputError, match="preadjusted"):
        [stream.get_window("X:A", "close", 3) for _ in stream]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("X:A", "close", 2), "X:A has bars of 1h, 1d: give get_window a timeframe"),
        (("X:A", "closing", 2), "'closing' is none"),
        (("X:A", "close", 0, "1d"), "count must be a whole number above zero, not 0"),
        ((None, "close", 2, "1d"), "instrument must be a name"),
        (("X:Z", "close", 2, "1d"), "never held the instrument 'X:Z'"),
    ],
)
def test_invalid_argument_raises(lake, arguments, message):
    append_bars(lake, [1, 2])
    append_bars(lake, [1, 2], timeframe="1h", step_ns=HOUR)
    with pytest.raises(InputError, match=message):
        Lake(lake).stream("2024-02-01", "now").get_window(*arguments)


def test_window_is_complete_after_an_interrupted_call(lake, small_blocks, monkeypatch):
    append_bars(lake, range(1, 41))
    stream, windows, failure_count = Lake(lake).stream(START, "now", kinds="bar"), [], 0
    for bar in stream:
        with monkeypatch.context() as patch:
            patch.setattr(window, "merge_sorted", Mock(side_effect=KeyboardInterrupt))
            try:
                stream.get_window(bar.instrument, "close", 1)
            except KeyboardInterrupt:
                failure_count += 1
        windows += list(stream.get_window(bar.instrument, "close", 1))
    assert (windows, failure_count > 1) == (list(range(1, 41)), True)
