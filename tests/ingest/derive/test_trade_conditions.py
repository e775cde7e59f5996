import polars as pl
import pytest

import ingest
import replay
from replay.reference.trade_conditions import CAN_FILL, can_fill
from replay.times import to_ns
from tests.support.helpers import compute_digest, read_events

TRADES = [
    ("09:00:00", 90, "12"),
    ("09:30:00", 104, "10"),
    ("09:30:01", 100, "17,41"),
    ("09:30:02", 100, "16"),
    ("11:00:00", 50, "2"),
    ("11:00:01", 60, "14,37"),
    ("15:59:59", 101, None),
    ("16:00:00.2", 80, "12"),
    ("16:00:01", 102, "8,41"),
    ("16:00:02", 102, "15"),
]


def to_new_york_ns(text):
    return to_ns(text, tz="America/New_York")


def append_trades(lake, trades, source="polygon", day="2024-01-03"):
    rows = [(to_new_york_ns(f"{day}T{time}"), float(price), codes) for time, price, codes in trades]
    frame = pl.DataFrame(rows, ["ts", "price", "conditions"], orient="row").with_columns(size=10)
    ingest.append(lake, "trade", frame, instrument="US:A", source=source)


def read_bars(lake, timeframe, as_of="now"):
    bars = replay.Lake(lake).read("bar", as_of=as_of, timeframe=timeframe)
    return bars.select("open", "high", "low", "close", "volume").rows()


def test_update_rules_decide_the_prices_and_the_auction_closes_the_day(lake, tmp_path):
    for target, parts in ((lake, [TRADES]), (tmp_path / "parts", [TRADES[:8], TRADES[8:]])):
        ingest.aggregate(target, ["1m", "1d"])
        for part in parts:
            append_trades(target, part)
    assert read_bars(lake, "1d") == [(100, 104, 100, 102, 60)]
    assert read_bars(lake, "1d", to_new_york_ns("2024-01-03T16:00:00.5")) == [(100, 104, 100, 101, 50)]
    assert read_bars(lake, "1m") == [(100, 104, 100, 100, 20), (101, 102, 101, 102, 20)]
    assert compute_digest(lake) == compute_digest(tmp_path / "parts")


def test_the_same_codes_from_another_source_have_no_effect(lake):
    ingest.aggregate(lake, ["1d"])
    append_trades(lake, TRADES, "user")
    assert read_bars(lake, "1d") == [(104, 104, 50, 101, 60)]


def test_extended_hours_bars_start_their_day_with_the_overnight_session(lake):
    ingest.aggregate(lake, ["2h", "1d"], extended_hours=True)
    append_trades(lake, [("15:00", 100, "0"), ("19:00", 101, "12"), ("21:30", 25, "12")], day="2026-12-08")
    append_trades(lake, [("10:00", 26, "0")], day="2026-12-09")
    assert read_bars(lake, "1d") == [(100, 101, 100, 101, 20), (25, 26, 25, 26, 20)]
    assert read_events(lake, kinds="bar", timeframe="2h")[2].ts == to_new_york_ns("2026-12-08T21:00")


@pytest.mark.parametrize(
    ("source", "conditions", "expected"),
    [
        ("polygon", None, True),
        ("polygon", "12", True),
        ("polygon", "209", True),
        ("polygon", "2", False),
        ("polygon", "14, 37", False),
        ("polygon", "38", False),
        ("user", "2", True),
    ],
)
def test_only_a_market_price_can_fill(source, conditions, expected):
    trades = pl.DataFrame({"source": [source], "conditions": [conditions]})
    assert trades.select(CAN_FILL).item() == can_fill(source, conditions) == expected
