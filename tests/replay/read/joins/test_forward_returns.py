from datetime import UTC, date, datetime
from random import Random

import polars as pl
import pytest

import ingest
from replay import InputError, Lake
from replay.backtest import backtest
from replay.times import DAY, HOUR, to_ns
from tests.support.helpers import make_bars
from tests.support.reference_rows import (
    append_rows,
    make_dividend,
    make_listing,
    make_rename,
    make_split,
    to_tuples,
)

END = "2024-03-01"


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    """US:A splits, pays dividends and becomes US:B. US:D is delisted. SIM:P has funding."""
    lake = tmp_path_factory.mktemp("forward") / "lake"
    days = [day for day in range(2, 32) if date(2024, 1, day).weekday() < 5 and day != 15]
    bars = []
    for day in days:
        prices = {"US:B" if day >= 17 else "US:A": (100 + day) / (2 if day >= 9 else 1)}
        prices |= {"US:D": 50 - day} if day < 11 else {"US:A": 7 + day} if day >= 22 else {}
        for name, price in prices.items():
            values = {"open": float(price), "high": price + 1.0, "low": float(price), "close": price + 0.5}
            bars.append({"instrument": name, "ts": f"2024-01-{day:02}", **values})
    append_rows(lake, "bar", *bars, timeframe="1d")
    ingest.append(lake, "bar", make_bars(range(100, 130), timeframe="1d", instrument="SIM:P"))
    rates = [{"instrument": "SIM:P", "ts": f"2024-01-{day:02}T00:00Z", "rate": day / 1000} for day in days]
    append_rows(lake, "funding", *rates)
    marks = [{"instrument": "SIM:P", "ts": f"2024-01-{day:02}T22:00Z", "price": 150.0} for day in (3, 8)]
    append_rows(lake, "mark_price", *marks)
    append_rows(
        lake,
        "corporate_action",
        make_dividend("US:A", "2024-01-04", 1),
        make_split("US:A", "2024-01-09", 2),
        make_dividend("US:A", "2024-01-09", 3),
        make_dividend("US:B", "2024-01-19", 2, announced="2024-01-30T09:00Z"),
    )
    append_rows(
        lake,
        "instrument",
        make_rename("US:A", "US:B", "2024-01-17T05:00Z", announced="2024-01-18T12:00Z"),
        make_listing("US:A", "2024-01-22T05:00Z"),
        make_listing("US:D", "2024-01-11T05:00Z", "delisted"),
    )
    return Lake(lake)


@pytest.mark.parametrize(
    ("instrument", "time", "exit_instrument", "exit_time", "exit_quantity"),
    [
        ("US:A", "2024-01-02T14:30Z", "US:A", "2024-01-09T14:30Z", 2),
        ("US:A", "2024-01-04T01:00Z", "US:A", "2024-01-11T01:00Z", 2),
        ("US:A", "2024-01-12T21:00Z", "US:B", "2024-01-19T21:00Z", 1),
        ("US:A", "2024-01-17T21:00Z", "US:B", "2024-01-24T21:00Z", 1),
        ("US:A", "2024-01-23T01:00Z", "US:A", "2024-01-30T01:00Z", 1),
        ("US:D", "2024-01-05T01:00Z", "US:D", "2024-01-12T01:00Z", 1),
        ("SIM:P", "2024-01-03T00:00Z", "SIM:P", "2024-01-10T00:00Z", 1),
    ],
)
def test_return_equals_a_backtest(market, instrument, time, exit_instrument, exit_time, exit_quantity):
    orders = {"time": [time, exit_time], "instrument": [instrument, exit_instrument]}
    orders = pl.DataFrame(orders | {"quantity": [1, -exit_quantity]})
    result = backtest(market, orders, start="2024-01-01", end=END, fill="next-open", cash=1000, haircut=0.3)
    labels = market.join_forward_returns(orders.head(1), horizon="1w", as_of=END, haircut=0.3)
    profit = result.equity["equity"][-1] - 1000
    assert labels["forward_return"][0] == pytest.approx(profit / result.fills["price"][0])


def test_label_is_available_with_its_last_input(market):
    times = ["2024-01-02", "2024-01-12T21:00Z", "2024-01-05", "2024-01-12", "2024-01-29", None]
    rows = pl.DataFrame({"time": times, "instrument": ["US:A", "US:A", "US:D", "US:D", "US:B", "US:B"]})
    labels = market.join_forward_returns(rows, horizon="1w", as_of=END)
    expected = ["2024-01-09T21:00:00Z", "2024-01-30T09:00:00Z", "2024-01-11T05:00:00Z", None, None, None]
    assert [time for (time,) in to_tuples(labels, "label_available_at")] == expected
    assert labels["forward_return"].is_null().to_list() == [time is None for time in expected]

    for as_of, count in (("2024-01-09T20:59Z", 0), ("2024-01-09T21:00Z", 1), ("2020-01-01", 0)):
        assert market.join_forward_returns(rows, horizon="1w", as_of=as_of)["forward_return"].count() == count
    assert market.join_forward_returns(rows.clear(), horizon="1w", as_of=END).schema == labels.schema


@pytest.mark.parametrize(
    ("kind", "event", "revision"),
    [
        ("corporate_action", make_dividend("SIM:A", "2024-01-03", 5), {"retracted": True}),
        ("corporate_action", make_dividend("SIM:A", "2024-01-03", 5, action_id="a"), {"ts": "2024-01-09"}),
        ("funding", {"instrument": "SIM:A", "ts": "2024-01-03T00:00Z", "rate": 0.1}, {"retracted": True}),
        ("instrument", make_listing("SIM:A", "2024-01-03T00:00Z", "delisted"), {"retracted": True}),
        ("instrument", make_rename("SIM:A", "SIM:B", "2024-01-03T00:00Z"), {"retracted": True}),
    ],
)
def test_label_is_not_available_before_an_event_in_the_holding_is_withdrawn(lake, kind, event, revision):
    ingest.append(lake, "bar", make_bars(range(100, 110), timeframe="1d"))
    append_rows(lake, kind, event, known_at="2024-01-03T00:00Z")
    append_rows(lake, kind, event | revision, known_at="2024-01-20T00:00Z")
    rows = pl.DataFrame({"time": ["2024-01-01", "2024-01-04"], "instrument": "SIM:A"})
    labels = Lake(lake).join_forward_returns(rows, horizon="3d", as_of=END)
    assert labels["forward_return"].to_list() == pytest.approx([103 / 100 - 1, 106 / 103 - 1])
    assert to_tuples(labels, "label_available_at") == [("2024-01-20T00:00:00Z",), ("2024-01-08T00:00:00Z",)]


def test_label_uses_a_corrected_price_from_when_it_is_known(lake):
    ingest.append(lake, "bar", make_bars([100, 110], timeframe="1d"))
    ingest.append(lake, "bar", make_bars([88], timeframe="1d"), known_at="2024-01-20T00:00Z")
    rows = pl.DataFrame({"time": ["2024-01-01"], "instrument": "SIM:A"})
    for as_of, entry_price, day in (("2024-01-19", 100, "03"), (END, 88, "20")):
        labels = Lake(lake).join_forward_returns(rows, horizon="1d", as_of=as_of)
        expected = 110 / entry_price - 1, f"2024-01-{day}T00:00:00Z"
        assert to_tuples(labels, "forward_return", "label_available_at") == [expected]


def test_months_are_calendar_months_and_the_exit_waits_for_an_open(lake):
    closes = [10, *[None] * 28, 12, *[None] * 5, 15]
    ingest.append(lake, "bar", make_bars(closes, start="2020-01-31", timeframe="1d"))
    rows = pl.DataFrame({"time": [datetime(2020, 1, 31, tzinfo=UTC)], "instrument": "SIM:A"})
    for horizon, expected in (("1mo", 0.2), ("30d", 0.5)):
        labels = Lake(lake).join_forward_returns(rows, horizon=horizon, as_of="now")
        assert labels["forward_return"][0] == pytest.approx(expected)


def test_split_without_a_price_step_nulls_only_the_returns_that_span_it(lake, get_warnings):
    ingest.append(lake, "bar", make_bars([10, 11, 11, 11, 11], timeframe="1d"))
    append_rows(lake, "corporate_action", make_split("SIM:A", "2024-01-03", 4))
    rows = pl.DataFrame({"time": ["2024-01-01", "2024-01-02", "2024-01-03"], "instrument": "SIM:A"})
    labels = Lake(lake).join_forward_returns(rows, horizon="1d", as_of="now")
    assert labels["forward_return"].to_list() == pytest.approx([0.1, None, 0])
    assert "has a split of ratio 4" in get_warnings()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": "0"}, "horizon must be above"),
        ({"horizon": "1M"}, "ambiguous"),
        ({"haircut": 2}, "haircut"),
    ],
)
def test_invalid_argument_is_named(market, options, message):
    rows = pl.DataFrame({"time": ["2024-01-02"], "instrument": "US:A"})
    with pytest.raises(InputError, match=message):
        market.join_forward_returns(rows, **{"horizon": "1d", "as_of": END} | options)


def write_revised_market(lake, seed):
    """Write SIM:A, later SIM:B, and SIM:D, which is delisted. Any row can be late, corrected or retracted."""
    random, start = Random(seed), to_ns("2024-01-01")

    def append_revisions(kind, rows, correction, **options):
        revisions = []
        for row in rows:
            available_at = row["ts"] + DAY + random.choice([0, 0, 0, 6 * DAY])
            revisions.append(row | {"available_at": available_at, "retracted": False})
            while random.random() < 0.3:
                available_at += random.randrange(1, 9) * DAY
                change = random.choice([correction, {"retracted": True}, {"retracted": True}])
                revisions.append(row | {"available_at": available_at, "retracted": False} | change)
        append_rows(lake, kind, *revisions, **options)

    def list_days(step):
        names = [
            (day, name) for day in range(0, 24, step) for name in ("SIM:A" if day < 12 else "SIM:B", "SIM:D")
        ]
        return [
            {"instrument": name, "ts": start + day * DAY}
            for day, name in names
            if name != "SIM:D" or day < 15
        ]

    def make_prices():
        return dict.fromkeys(["open", "high", "low", "close"], random.uniform(90, 110))

    bars = [row | make_prices() | {"volume": random.choice([0, 1, 1, 1])} for row in list_days(1)]
    append_revisions("bar", bars, {"volume": 0}, timeframe="1d")
    append_revisions("funding", [row | {"rate": 0.01} for row in list_days(4)], {"rate": 0.02})
    append_revisions(
        "mark_price", [row | {"price": 95.0, "ordinal": 0} for row in list_days(3)], {"price": 96.0}
    )
    dividends = [make_dividend(row["instrument"], row["ts"], 1) for row in list_days(7)]
    append_revisions("corporate_action", dividends, {"amount": 2.0})
    listings = [
        make_rename("SIM:A", "SIM:B", start + 12 * DAY),
        make_listing("SIM:D", start + 15 * DAY, "delisted"),
    ]
    append_revisions("instrument", listings, {"name": "Corrected"})
    times = pl.DataFrame({"time": range(start, start + 20 * DAY, 30 * HOUR)})
    return times.join(pl.DataFrame({"instrument": ["SIM:A", "SIM:B", "SIM:D"]}), how="cross")


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_label_as_of_its_availability_equals_the_label(lake, seed):
    rows = write_revised_market(lake, seed)
    labels = Lake(lake).join_forward_returns(rows, horizon="2d", as_of="now").drop_nulls()
    assert len(labels) > 10
    for (available_at,), expected in labels.group_by("label_available_at"):
        actual = Lake(lake).join_forward_returns(expected[rows.columns], horizon="2d", as_of=available_at)
        assert actual["forward_return"].to_list() == pytest.approx(expected["forward_return"].to_list())


@pytest.mark.parametrize("retracted_day", ["2024-01-01", "2024-01-03"])
def test_retracted_entry_or_exit_delays_the_label(lake, retracted_day):
    ingest.append(lake, "bar", make_bars([100, 101, 102, 103], timeframe="1d"))
    retraction = make_bars([1], start=retracted_day, timeframe="1d", retracted=True)
    ingest.append(lake, "bar", retraction, known_at="2024-01-20T00:00Z")
    rows = pl.DataFrame({"time": ["2024-01-01"], "instrument": "SIM:A"})
    labels = Lake(lake).join_forward_returns(rows, horizon="2d", as_of=END)
    assert to_tuples(labels, "label_available_at") == [("2024-01-20T00:00:00Z",)]


def test_label_is_null_where_a_backtest_leaves_an_order_unfilled(lake):
    closes = [10, 11, 12, 13, 14, *[None] * 12, 20, 21, 22, 23]
    bars = make_bars(closes, start="2024-01-15", timeframe="1d")
    # The first bar fills, since the series has had no volume yet. The third does not.
    bars = bars.with_columns(volume=pl.when(pl.col("open").is_in([10.0, 12.0])).then(0.0).otherwise(1.0))
    ingest.append(lake, "bar", bars)
    days = [1, 7, 8, 15, 17, 19, 24, 25, 32]
    rows = pl.DataFrame({"time": [to_ns("2023-12-31") + day * DAY for day in days], "instrument": "SIM:A"})
    expected = []
    for time in rows["time"]:
        orders = pl.DataFrame({"time": [time, time + 2 * DAY], "instrument": "SIM:A", "quantity": [1, -1]})
        prices = backtest(Lake(lake), orders, start="2024-01-01", end=END, fill="next-open").fills["price"]
        expected.append(prices[1] / prices[0] - 1 if len(prices) == 2 else None)
    assert expected == pytest.approx([None, None, 0, 0.3, 1 / 13, None, None, 0, 0.1])
    labels = Lake(lake).join_forward_returns(rows, horizon="2d", as_of=END)
    assert labels["forward_return"].to_list() == pytest.approx(expected)
