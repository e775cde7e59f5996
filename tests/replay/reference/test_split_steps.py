"""A large split that the stored prices do not show is never applied silently."""

from contextlib import nullcontext

import polars as pl
import pytest

import ingest
import replay
from replay.backtest import backtest
from replay.times import to_ns
from tests.support.helpers import make_bars
from tests.support.reference_rows import append_rows, make_rename, make_split

SPLIT = make_split("SIM:A", "2024-01-03", 4, announced="2023-12-01")


def append_closes(lake, closes, start="2024-01-01", timeframe="1d", instrument="SIM:A", **columns):
    bars = make_bars(closes, start, timeframe, instrument)
    ingest.append(lake, "bar", bars.with_columns(pl.DataFrame(columns)))


def read_closes(lake, as_of="now", **options):
    return replay.Lake(lake).read("bar", as_of=as_of, adjust="splits", **options)["close"].to_list()


@pytest.mark.parametrize("ratio", [1.5, 4.0, 0.1])
@pytest.mark.parametrize(
    ("timeframe", "start"), [("1h", "2024-01-02T22:00"), ("1d", "2024-01-01"), ("1w", "2023-12-25")]
)
def test_split_without_a_price_step_raises_on_adjusted_read(lake, ratio, timeframe, start):
    append_closes(lake, [100, 101, 104, 106.5], start, timeframe)
    append_rows(lake, "corporate_action", SPLIT | {"ratio": ratio})
    for options in ({}, {"end": "2024-01-03"}):
        with pytest.raises(replay.InputError, match=r"SIM:A has a split .* from 101 to 104.*preadjusted"):
            read_closes(lake, **options)
    assert replay.Lake(lake).read("bar", as_of="now")["close"].to_list() == [100, 101, 104, 106.5]


def test_split_applies_until_a_later_bar_is_available(lake):
    append_rows(lake, "corporate_action", SPLIT)
    append_closes(lake, [100, 100, 104, 105])
    assert read_closes(lake, "2024-01-03T12:00") == [25, 25]
    assert read_closes(lake, start="2024-01-03") == [104, 105]
    with pytest.raises(replay.InputError, match="preadjusted"):
        read_closes(lake, "2024-01-04")


def test_missing_step_makes_only_that_instruments_earlier_values_null(lake, get_warnings):
    append_closes(lake, [100, 101, 104])
    append_closes(lake, [100, 100, 25], instrument="SIM:B")
    append_rows(lake, "corporate_action", SPLIT, SPLIT | {"instrument": "SIM:B"})
    assert read_closes(lake, instruments="SIM:B") == [25, 25, 25]
    assert not get_warnings()
    bars = replay.Lake(lake).read("bar", as_of="now", adjust="all")
    assert bars["close"].to_list() == [None, 25, None, 25, 104, 25]
    assert bars["volume"].null_count() == 2
    assert "SIM:A has a split" in get_warnings()


def test_rename_imported_last_exposes_a_missing_step(lake):
    append_closes(lake, [100, 101, 104], instrument="SIM:B")
    append_rows(lake, "corporate_action", SPLIT)
    append_rows(lake, "instrument", make_rename("SIM:A", "SIM:B", "2024-01-01"))
    with pytest.raises(replay.InputError, match="SIM:B has a split"):
        read_closes(lake)


def test_recorded_split_is_checked(lake):
    append_closes(lake, [100, 101, 104])
    with ingest.Recorder(lake) as recorder:
        recorder.record("corporate_action", [make_split("SIM:A", "2024-01-03", 4)])
    with pytest.raises(replay.InputError, match="preadjusted"):
        read_closes(lake)


def test_bars_are_compared_at_any_distance(lake):
    append_closes(lake, [100, 101], "2021-01-01")
    append_closes(lake, [104], "2025-01-01")
    append_rows(lake, "corporate_action", SPLIT)
    with pytest.raises(replay.InputError, match="from 101 to 104"):
        read_closes(lake)


def test_trades_and_constructed_bars_are_checked(lake):
    times = [to_ns(f"2024-01-0{day}T10:00") for day in (2, 3, 4)]
    ingest.append(lake, "trade", pl.DataFrame({"ts": times, "price": 100.0, "size": 1.0}), instrument="SIM:A")
    append_rows(lake, "corporate_action", SPLIT)
    ingest.aggregate(lake, "1d")
    for kind in ("trade", "bar"):
        with pytest.raises(replay.InputError, match="preadjusted"):
            replay.Lake(lake).read(kind, as_of="now", adjust="splits")


def test_step_on_days_that_start_after_midnight_is_accepted(lake):
    append_closes(lake, [100, 100, 25, 25], "2024-01-01T05:00")
    append_rows(lake, "corporate_action", SPLIT)
    assert read_closes(lake) == [25] * 4


def test_zero_volume_bars_are_skipped(lake):
    append_closes(lake, [100, 100, 100, 100, 25], volume=[10.0, 10, 0, 0, 10])
    append_rows(lake, "corporate_action", SPLIT)
    assert read_closes(lake, "2024-01-05")[:2] == read_closes(lake)[:2] == [25, 25]


def test_step_between_a_months_high_and_low_is_accepted(lake):
    months = pl.DataFrame({"ts": ["2023-12-01", "2024-01-01", "2024-02-01"], "close": [100.0, 90, 90]})
    months = months.with_columns(open=pl.Series([100.0, 100, 90]), high=102.0, low=pl.Series([99.0, 67, 89]))
    ingest.append(lake, "bar", months, instrument="SIM:A", timeframe="1mo")
    append_rows(lake, "corporate_action", SPLIT | {"ratio": 1.5})
    assert read_closes(lake) == pytest.approx([100 / 1.5, 90, 90])


def test_step_before_the_overnight_session_is_accepted(lake):
    append_closes(lake, [100, 100], "2024-01-02T20:58", "1m", "US:A")
    append_closes(lake, [25, 25], "2024-01-03T04:58", "1m", "US:A")
    append_closes(lake, [25, 25], "2024-01-03T14:30", "1m", "US:A")
    append_rows(lake, "corporate_action", SPLIT | {"instrument": "US:A"})
    assert read_closes(lake)[0] == 25


def test_splits_between_the_same_two_bars_are_combined(lake):
    append_closes(lake, [100, 100])
    append_closes(lake, [100, 100], "2024-03-01")
    append_rows(lake, "corporate_action", SPLIT, make_split("SIM:A", "2024-02-27", 0.25))
    assert read_closes(lake) == [100] * 4


@pytest.mark.parametrize(
    ("sell_time", "is_held"), [("2024-01-01T12:00Z", False), ("2024-01-03T12:00Z", True)]
)
def test_backtest_raises_only_if_it_holds_across_the_ex_date(lake, sell_time, is_held):
    append_closes(lake, [100, 101, 104, 106.5])
    append_rows(lake, "corporate_action", SPLIT)
    orders = pl.DataFrame({"time": ["2023-12-31T23:00Z", sell_time], "quantity": [1.0, -1.0]})
    orders = orders.with_columns(instrument=pl.lit("SIM:A"))
    with pytest.raises(replay.InputError, match="preadjusted") if is_held else nullcontext():
        result = backtest(lake, orders, start="2023-12-31", end="2024-01-06", cash=100)
        assert result.equity["equity"][-1] == 101
