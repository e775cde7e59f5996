import polars as pl
import pytest

import ingest
import replay
from replay.times import to_ns

THURSDAYS = ["2022-02-24", "2022-03-03"]


def build_bars(times, timeframe, instrument="X:A"):
    prices = dict.fromkeys(["open", "high", "low", "close", "volume"], 1.0)
    return pl.DataFrame({"instrument": instrument, "timeframe": timeframe, "ts": times} | prices)


def count_bars(lake):
    return len(replay.Lake(lake).read("bar", as_of="now"))


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(
    ("instrument", "timeframe", "times"),
    [
        ("X:A", "1w", ["2022-02-24", "2022-02-28", "2022-03-03"]),
        ("US:A", "1w", ["2022-02-24", "2022-02-28"]),
        ("X:A", "1mo", ["2022-01-01", "2022-01-15"]),
        ("X:A", "1d", ["2022-01-01T00:00Z", "2022-01-01T12:00Z"]),
    ],
)
def test_overlapping_bars_in_one_import_raise_input_error(lake, instrument, timeframe, times, replace):
    with pytest.raises(replay.InputError, match=f"{timeframe} bar of {instrument} .* overlaps the imported"):
        ingest.append(lake, "bar", build_bars(times, timeframe, instrument), replace=replace)


@pytest.mark.parametrize(
    ("instrument", "timeframe", "times"),
    [
        ("US:A", "1w", ["2024-01-08", "2024-01-16", "2024-01-22"]),
        ("US:A", "1w", ["2024-03-22", "2024-03-28", "2024-04-05"]),
        ("US:A", "1mo", ["2024-01-02", "2024-02-01", "2024-03-01"]),
        ("X:A", "1mo", ["2024-01-31T16:00Z", "2024-02-29T16:00Z", "2024-03-31T16:00Z"]),
        ("X:A", "1d", ["2024-03-09T05:00Z", "2024-03-10T05:00Z", "2024-03-11T04:00Z"]),
    ],
)
def test_bars_shifted_by_holidays_or_time_zones_are_stored(lake, instrument, timeframe, times):
    ingest.append(lake, "bar", build_bars(times, timeframe, instrument))
    assert count_bars(lake) == 3


@pytest.mark.parametrize("step", [1, -1])
def test_short_first_bar_of_a_session_overlaps_no_bar_on_the_hour(lake, step):
    for times in [["2024-06-03T13:30Z"], ["2024-06-03T14:00Z", "2024-06-03T15:00Z"]][::step]:
        ingest.append(lake, "bar", build_bars(times, "1h", "US:A"))
    assert count_bars(lake) == 3
    with pytest.raises(replay.InputError, match="overlaps the stored"):
        ingest.append(lake, "bar", build_bars(["2024-06-03T14:30Z"], "1h", "US:A"))


def test_recorder_rejects_only_the_bar_that_overlaps_a_stored_one(lake):
    ingest.append(lake, "bar", build_bars(THURSDAYS, "1w"))
    with ingest.Recorder(lake, clock=lambda: to_ns("2022-03-14T00:00:01Z")) as recorder:
        recorder.record("bar", build_bars(["2022-03-07"] * 2, "1w", ["X:A", "X:B"]))
    bars = replay.Lake(lake).read("bar", as_of="now")
    assert bars["instrument"].to_list() == ["X:A", "X:A", "X:B"]
