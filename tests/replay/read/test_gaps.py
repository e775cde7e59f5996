import polars as pl
import pytest

import ingest
from replay import InputError, Lake
from tests.support.helpers import make_bars
from tests.support.reference_rows import append_rows, make_split, to_tuples


def read_gaps(lake, **filters):
    return to_tuples(Lake(lake).gaps(**({"as_of": "now"} | filters)), "start", "end", "missing")


def append_bars(lake, instrument, timeframe, *starts, count=1):
    frames = [make_bars([1] * count, start, timeframe, instrument) for start in starts]
    ingest.append(lake, "bar", pl.concat(frames))


def test_nights_weekends_holidays_and_half_days_are_no_gaps(lake):
    append_bars(lake, "US:A", "1d", "2023-11-22", "2023-11-24", "2023-11-27")
    append_bars(lake, "US:A", "30m", "2023-11-22T14:30", "2023-11-27T14:30", count=13)
    append_bars(lake, "US:A", "30m", "2023-11-24T14:30", count=7)
    append_bars(lake, "US:A", "30m", "2023-11-22T23:00", "2023-11-27T10:00")
    assert read_gaps(lake) == []
    assert "synthetic" not in Lake(lake).read("bar", as_of="now", fill="previous")["source"]


@pytest.mark.parametrize("instrument", ["US:A", "SIM:A"])
def test_hour_of_downtime_is_a_gap_once_the_next_bar_is_known(lake, instrument):
    append_bars(lake, instrument, "1m", "2024-01-02T15:00", "2024-01-02T16:30", count=30)
    assert read_gaps(lake) == [("2024-01-02T15:30:00Z", "2024-01-02T16:30:00Z", 60)]
    assert read_gaps(lake, as_of="2024-01-02T16:30:59") == []
    assert read_gaps(lake, start="2024-01-02T15:40:01", end="2024-01-02T15:50") == [
        ("2024-01-02T15:41:00Z", "2024-01-02T15:50:00Z", 9)
    ]


@pytest.mark.parametrize(
    ("instrument", "timeframe", "stored", "expected"),
    [
        ("US:A", "1d", ("2024-01-11", "2024-01-17"), ("2024-01-12T05:00:00Z", "2024-01-16T21:00:00Z", 2)),
        ("US:A", "1w", ("2024-01-01", "2024-01-22"), ("2024-01-08T05:00:00Z", "2024-01-19T21:00:00Z", 2)),
        ("US:A", "1mo", ("2023-01-01", "2023-03-01"), ("2023-02-01T05:00:00Z", "2023-02-28T21:00:00Z", 1)),
        ("SIM:A", "1mo", ("2023-01-01", "2023-04-01"), ("2023-02-01T00:00:00Z", "2023-04-01T00:00:00Z", 2)),
        ("SIM:A", "1d", ("2024-01-05", "2024-01-08"), ("2024-01-06T00:00:00Z", "2024-01-08T00:00:00Z", 2)),
        # Summer time begins on the Sunday between.
        (
            "US:A",
            "1m",
            ("2008-03-07T20:58", "2008-03-10T13:31"),
            ("2008-03-07T20:59:00Z", "2008-03-10T13:31:00Z", 2),
        ),
        # Hours that count from midnight, not from the open.
        (
            "US:A",
            "1h",
            ("2024-01-02T20:00", "2024-01-03T16:00"),
            ("2024-01-03T14:00:00Z", "2024-01-03T16:00:00Z", 2),
        ),
        # Lunch is from 04:00 to 05:00.
        (
            "XHKG:5",
            "30m",
            ("2024-01-03T03:00", "2024-01-03T05:30"),
            ("2024-01-03T03:30:00Z", "2024-01-03T05:30:00Z", 2),
        ),
        (
            "XHKG:5",
            "4h",
            ("2024-01-02T05:30", "2024-01-04T01:30"),
            ("2024-01-03T01:30:00Z", "2024-01-03T09:30:00Z", 2),
        ),
    ],
)
def test_missing_bars_are_counted_on_the_calendar(lake, instrument, timeframe, stored, expected):
    append_bars(lake, instrument, timeframe, *stored)
    assert read_gaps(lake) == [expected]
    filled = Lake(lake).read("bar", as_of="now", fill="previous").filter(source="synthetic")
    assert (to_tuples(filled, "ts")[0][0], len(filled)) == (expected[0], expected[2])


def test_filled_bar_is_flat_at_the_previous_close_and_never_stored(lake):
    ingest.append(lake, "bar", make_bars([4, None, 6]).with_columns(high=pl.col("close") + 1))
    filled = Lake(lake).read("bar", as_of="now", fill="previous")
    assert to_tuples(filled, "available_at", "source", "open", "high", "low", "close", "volume", "flags")[
        1
    ] == (("2024-01-01T03:00:00Z", "synthetic", 4, 4, 4, 4, 0, []))
    assert len(Lake(lake).read("bar", as_of="now")) == 2


def test_fill_across_a_split_uses_the_adjusted_close(lake):
    ingest.append(lake, "bar", make_bars([100, None, None, 51], timeframe="1d"))
    append_rows(lake, "corporate_action", make_split("SIM:A", "2024-01-02", 2))
    frame = Lake(lake).read("bar", as_of="now", start="2024-01-03", fill="previous", adjust="splits")
    assert frame["close"].to_list() == [50, 51]


def test_oversized_fill_raises_unless_last_limits_it(lake):
    append_bars(lake, "SIM:A", "1s", "2014-01-01", "2024-01-01")
    with pytest.raises(InputError, match="more than 20,000,000 bars"):
        Lake(lake).read("bar", as_of="now", fill="previous")
    assert to_tuples(Lake(lake).read("bar", as_of="now", fill="previous", last=2), "ts") == [
        ("2023-12-31T23:59:59Z",),
        ("2024-01-01T00:00:00Z",),
    ]


def test_stats_separate_constructed_bars_and_exclude_later_events(lake):
    ingest.append(lake, "bar", make_bars([1, 2, None, 4]))
    ingest.append(lake, "bar", make_bars([7], "2024-02-01", instrument="SIM:LATER"))
    ingest.aggregate(lake, "2h")
    stats = Lake(lake).stats(as_of="2024-01-15")
    assert to_tuples(
        stats, "kind", "timeframe", "check", "constructed", "instruments", "count", "last_close"
    ) == [
        ("bar", "1h", None, False, 1, 3, 4),
        ("bar", "2h", None, True, 1, 2, 4),
        ("flag", "1h", "gap", False, 1, 2, None),
        ("flag", "2h", "partial", False, 1, 1, None),
    ]
    assert to_tuples(stats, "first_ts", "last_ts", "last_instrument")[0] == (
        ("2024-01-01T00:00:00Z", "2024-01-01T03:00:00Z", "SIM:A")
    )
    assert Lake(lake).stats(as_of="2023-01-01").is_empty()
