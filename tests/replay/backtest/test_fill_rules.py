"""Late bars, expiry, and the prints that fill no order."""

import polars as pl
import pytest

import ingest
import replay
from replay.backtest import Orders, backtest
from replay.times import DAY, MINUTE, SECOND, to_ns
from tests.support.trading import make_orders, store_trades, store_tuples

START = to_ns("2024-01-01")
YEAR = {"start": START, "end": "2025-01-01"}


def store_bars(lake, timeframe, times, volumes=100.0, delay_ns=None):
    """Store bars of SIM:A that open at 10, 11 and so on."""
    price = pl.int_range(pl.len()) + 10.0
    bars = pl.DataFrame({"ts": times, "volume": volumes, "instrument": "SIM:A", "timeframe": timeframe})
    if delay_ns is not None:
        bars = bars.with_columns(available_at=pl.col("ts") + MINUTE + delay_ns)
    ingest.append(lake, "bar", bars.with_columns(open=price, high=price, low=price, close=price))


def backtest_minutes(lake, delay_ns, order_delay_ns=None, **options):
    """Buy when each of the first two of six minute bars arrives, `delay_ns` after its close."""
    store_bars(lake, "1m", [START + index * MINUTE for index in range(6)], delay_ns=delay_ns)
    times = [START + index * MINUTE + (order_delay_ns or delay_ns) for index in (1, 2)]
    orders = pl.DataFrame({"time": times, "instrument": "SIM:A", "quantity": 1})
    return backtest(lake, orders, start=START, end=START + DAY, **options)


@pytest.mark.parametrize(
    ("options", "prices"),
    [
        ({}, [11, 12]),
        ({"latency": "1ms"}, [12, 13]),
        ({"latency": "1m"}, [12, 13]),
        ({"latency": "59990ms"}, [12, 13]),
        ({"hold": "1s"}, [11, 12, 12, 13]),
    ],
)
def test_recorded_and_backfilled_bars_give_the_same_fills(tmp_path, options, prices):
    backfilled, recorded = (backtest_minutes(tmp_path / str(ns), ns, **options) for ns in (0, SECOND // 20))
    assert recorded.fills["price"].to_list() == backfilled.fills["price"].to_list() == prices
    assert recorded.fills["fill_time"].equals(backfilled.fills["fill_time"])
    assert backfilled.summary["late_bar_fills"] == 0


@pytest.mark.parametrize(
    ("delay_ns", "order_delay_ns", "prices", "count"),
    [
        (6 * SECOND, None, [11, 12], 2),
        (6 * SECOND + 1, 1, [12, 13], 0),
        (SECOND, 6 * SECOND + 1, [12, 13], 0),
        (0, 1, [12, 13], 0),
    ],
)
def test_a_late_bar_is_tolerated_up_to_a_tenth_of_its_length(lake, delay_ns, order_delay_ns, prices, count):
    result = backtest_minutes(lake, delay_ns, order_delay_ns)
    assert result.fills["price"].to_list() == prices
    assert result.summary["late_bar_fills"] == result.fills["assumptions"].eq("late_bar").sum() == count


def test_a_close_that_waits_for_a_missing_bar_does_not_delay_its_orders(lake):
    store_bars(lake, "1m", [START + index * MINUTE for index in range(4)])
    stream = replay.Lake(lake).stream(START, START + DAY, kinds="bar", instruments="SIM:*")
    orders = Orders(stream)
    for close in stream.closes("1m"):
        if close.available_at > close.time:
            orders.place("SIM:A", 1)
    assert orders.backtest().fills.select("price", "assumptions").rows() == [(11, "late_bar")]


def test_an_order_and_its_closing_order_last_through_a_long_holiday(lake):
    name, days = "XSHG:600000", {"2024-09-30": 10.0, "2024-10-08": 11.0, "2024-10-09": 12.0}
    bars = [(name, day, *[price] * 4) for day, price in days.items()]
    store_tuples(lake, "bar", "instrument ts open high low close", *bars, timeframe="1d")
    orders = make_orders(("2024-09-30T01:00", name, 1), ("2024-09-30T07:00", name, 2))
    fills = backtest(lake, orders, **YEAR, hold="1h").fills.select("quantity", "price")
    assert sorted(fills.rows()) == [(-2, 12), (-1, 11), (1, 10), (2, 11)]


def test_a_stored_synthetic_bar_fills_nothing(lake):
    for hour, source in ((1, "synthetic"), (2, "vendor")):
        bar = "SIM:A", f"2024-01-01T0{hour}:00", *[float(hour)] * 4
        store_tuples(lake, "bar", "instrument ts open high low close", bar, timeframe="1h", source=source)
    result = backtest(lake, make_orders(("2024-01-01T00:30", "SIM:A", 1)), **YEAR)
    assert result.fills["price"].to_list() == [2]


def test_an_order_expires_after_seven_days_and_has_no_closing_order(lake):
    store_trades(lake, ("SIM:A", "2024-01-10T00:00", 5.0), ("SIM:A", "2024-01-10T02:00", 6.0))
    orders = make_orders(("2024-01-02T23:59", "SIM:A", 1), ("2024-01-03T00:00", "SIM:A", 0.5))
    result = backtest(lake, orders, **YEAR, hold="1h")
    assert result.fills["quantity"].to_list() == [0.5, -0.5]
    assert result.unfilled.select("quantity", "status").rows() == [(1, "expired")]
    assert result.orders["status"].to_list() == ["expired", "filled", "filled"]


@pytest.mark.parametrize("start", ["2024-01-01", "2024-01-03"])
def test_a_bar_without_volume_fills_nothing_once_its_series_has_had_volume(lake, start):
    store_bars(lake, "1d", [START + index * DAY for index in range(5)], [5.0, 0.0, 0.0, 0.0, 5.0])
    result = backtest(lake, make_orders(("2024-01-03", "SIM:A", 1)), **YEAR | {"start": start})
    assert result.fills["price"].to_list() == [14]


@pytest.mark.parametrize("volume", [0.0, None])
def test_a_series_that_has_had_no_volume_fills_orders(lake, volume):
    store_bars(lake, "1d", [START + index * DAY for index in range(3)], [volume, volume, 5.0])
    result = backtest(lake, make_orders(("2024-01-02", "SIM:A", 1)), **YEAR)
    assert result.fills.select("price", "assumptions").rows() == [(11, None)]


@pytest.mark.parametrize(("source", "price", "value"), [("polygon", 10, 10), ("other", 1, 2)])
def test_an_average_price_print_neither_fills_nor_prices(lake, source, price, value):
    rows = [
        ("2024-01-02T15:00Z", 1.0, "2"),
        ("2024-01-02T15:01Z", 10.0, "14"),
        ("2024-01-02T15:02Z", 2.0, "2"),
    ]
    trades = [("US:A", source, 1.0, *row) for row in rows]
    store_tuples(lake, "trade", "instrument source size ts price conditions", *trades)
    result = backtest(lake, make_orders(("2024-01-02T14:00", "US:A", 1)), **YEAR)
    assert (result.fills["price"].item(), result.equity["positions"][-1]) == (price, value)


@pytest.mark.parametrize("fill", ["next-trade", "vwap", "next-open"])
def test_a_fill_larger_than_its_print_is_counted(lake, fill):
    store_trades(lake, ("SIM:A", "2024-01-02T00:01", 10.0, 100.0))
    store_bars(lake, "1d", [START + DAY])
    orders = make_orders(("2024-01-02", "SIM:A", 100), ("2024-01-02", "SIM:A", -101))
    result = backtest(lake, orders, **YEAR, fill=fill)
    assert result.fills["assumptions"].to_list() == [None, "oversized"]
    assert result.summary["oversized_fills"] == 1


def test_an_order_and_a_price_last_two_bars_if_that_is_longer(lake):
    store_bars(lake, "1mo", [to_ns(f"2024-{month:02}-01") for month in (1, 2, 3, 9)])
    orders = make_orders(("2024-02-15", "SIM:A", 0.5), ("2024-04-15", "SIM:A", 0.25), amount="weight")
    result = backtest(lake, orders, **YEAR, cash=100)
    assert result.fills.select("quantity", "price").rows() == [(5, 12)]
    assert (result.unfilled["status"].item(), result.summary["stale_positions"]) == ("expired", 1)


def test_an_expired_weight_is_ordered_again_and_none_is_sized_on_a_stale_price(lake):
    store_bars(lake, "1d", [START + days * DAY for days in (0, 100, 101)])
    times = [START + days * DAY for days in (1, 50, 101)]
    result = backtest(
        lake, pl.DataFrame({"time": times, "instrument": "SIM:A", "weight": 1}), **YEAR, cash=110
    )
    assert result.orders["status"].to_list() == ["expired", "rejected", "filled"]
    assert "2024-01-01" in result.unfilled["reason"][1]
    assert result.fills["quantity"].to_list() == [10]


@pytest.mark.parametrize("price", [-20.0, 0.0])
def test_a_weight_at_a_price_not_above_zero_is_rejected_with_that_price(lake, price):
    store_trades(lake, ("SIM:A", "2024-01-02T00:00", price), ("SIM:A", "2024-01-04T00:00", 10.0))
    result = backtest(lake, make_orders(("2024-01-03", "SIM:A", 0.5), amount="weight"), **YEAR)
    assert f"{price:g}" in result.unfilled["reason"].item()


def test_a_position_whose_closing_order_expires_is_closed_by_a_later_rebalance(lake):
    store_bars(lake, "1d", [START + days * DAY for days in (0, 1, 100)])
    store_trades(lake, ("SIM:B", "2024-01-01T01:00", 1.0))
    rows = [("2024-01-02", "SIM:A", 1), *[(date, "SIM:B", 0) for date in ("2024-01-05", "2024-04-09")]]
    result = backtest(lake, make_orders(*rows, amount="weight"), **YEAR, cash=100, fill="next-open")
    assert result.orders.select("quantity", "status").rows() == [
        (10, "filled"),
        (-10, "expired"),
        (-10, "filled"),
    ]
