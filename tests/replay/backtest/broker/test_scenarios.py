"""Faults that users of other engines have reported, each reduced to its right result."""

import zipfile

import polars as pl
import pytest

import ingest
import replay
from replay.backtest.broker import SimulatedBroker
from replay.times import HOUR, MINUTE, to_ns
from tests.support.strategies import (
    NAME,
    START,
    get_hour,
    list_fills,
    list_updates,
    run_script,
    store_bars,
    store_ticks,
    submit,
)
from tests.support.trading import store_tuples

FIRST_CLOSE = get_hour(1)
SECOND_MINUTE = START + 2 * MINUTE


@pytest.mark.parametrize("kind", ["trade", "quote", "bar"])
def test_order_before_mondays_data_fills_at_mondays_first_price(lake, kind):
    columns = {"trade": "price size", "quote": "bid ask", "bar": "open high low close"}[kind].split()
    prints = [("2024-01-05T20:59Z", 100.0), ("2024-01-08T14:31Z", 104.0)]
    rows = [("US:A", time, *[price] * len(columns)) for time, price in prints]
    options = {"timeframe": "1m"} if kind == "bar" else {}
    store_tuples(lake, kind, " ".join(["instrument", "ts", *columns]), *rows, **options)
    _, items = run_script(lake, {"2024-01-08T14:30": submit(1, "US:A")}, "2024-01-05", "2024-01-09")
    assert list_fills(items) == [(1, 104)]


@pytest.mark.parametrize(
    ("bar", "expected", "ambiguous_count"),
    [((100, 112, 94, 105), (-10, 95, "stop_loss"), 1), ((111, 112, 94, 105), (-10, 111, "take_profit"), 0)],
)
def test_bar_that_reaches_both_exits_fills_one(lake, bar, expected, ambiguous_count):
    store_bars(lake, 100, 100, bar, (100, 120, 80, 100))
    broker, items = run_script(lake, {FIRST_CLOSE: submit(10, stop_loss=95, take_profit=110)})
    assert list_fills(items, "quantity", "price", "origin") == [(10, 100, "order"), expected]
    assert broker.get_result().summary["ambiguous_fills"] == ambiguous_count
    assert (broker.get_position(NAME).quantity, broker.get_open_orders()) == (0, [])


def test_weight_is_cut_to_the_cash_after_a_gap(lake):
    store_bars(lake, 100, (101, 150, 101, 150))
    script = {FIRST_CLOSE: lambda broker: broker.set_target_weights({NAME: 1.0})}
    broker, items = run_script(lake, script, cash=10_000, max_leverage=1)
    assert list_fills(items) == [(pytest.approx(10_000 / 101), 101)]
    assert broker.cash == pytest.approx(0, abs=1e-6)
    (shortfall,) = broker.get_result().unfilled.to_dicts()
    assert shortfall["quantity"] == pytest.approx(100 - 10_000 / 101)
    assert "max_leverage=1" in shortfall["reason"]


@pytest.mark.parametrize(("bar", "price"), [((8, 12, 8, 11), 10), ((12, 13, 11, 11), 12)])
def test_stop_fills_at_its_price_or_at_a_worse_open(lake, bar, price):
    store_bars(lake, 8, bar)
    assert list_fills(run_script(lake, {FIRST_CLOSE: submit(1, stop_price=10)})[1]) == [(1, price)]


def test_limit_fills_at_a_better_open(lake):
    store_bars(lake, 101, (97, 103, 96, 102))
    assert list_fills(run_script(lake, {FIRST_CLOSE: submit(1, limit_price=100)})[1]) == [(1, 97)]


def test_trade_through_a_resting_limit_fills_it_at_the_limit_as_a_maker(lake):
    store_ticks(lake, "trade", "price size", (1, 101.0, 5.0), (3, 100.0, 5.0), (4, 97.0, 5.0))
    _, items = run_script(lake, {SECOND_MINUTE: submit(1, limit_price=100)}, fee_bps=100, maker_fee_bps=-10)
    assert list_fills(items, "price", "is_maker", "fee", "ts") == [(100, True, -0.1, START + 4 * MINUTE)]


def test_marketable_limit_fills_at_the_ask_as_a_taker(lake):
    store_ticks(lake, "quote", "bid ask", (1, 98.0, 99.0), (3, 90.0, 91.0))
    _, items = run_script(lake, {SECOND_MINUTE: submit(1, limit_price=100)}, fee_bps=100, maker_fee_bps=-10)
    assert list_fills(items, "price", "is_maker", "fee", "ts") == [(99, False, 0.99, SECOND_MINUTE)]


def test_touch_does_not_fill_a_limit(lake):
    store_bars(lake, 101, (101, 102, 100, 101), (101, 102, 99.99, 101))
    _, items = run_script(lake, {FIRST_CLOSE: submit(1, limit_price=100)})
    assert list_fills(items, "price", "ts") == [(100, get_hour(2))]


def test_orders_share_a_trade_oldest_first(lake):
    store_ticks(lake, "trade", "price size", (3, 10.0, 6.0), (4, 11.0, 6.0))
    _, items = run_script(lake, {SECOND_MINUTE: lambda broker: [broker.submit_order(NAME, 5) for _ in "ab"]})
    assert list_fills(items, "order_id", "quantity", "price") == [(1, 5, 10), (2, 1, 10), (2, 4, 11)]


def test_stop_limit_that_gaps_past_its_limit_rests_there(lake):
    store_bars(lake, 99, (101, 102, 100.55, 101), (100.60, 100.70, 99.80, 100))
    states = []
    script = {
        FIRST_CLOSE: submit(1, stop_price=100, limit_price=100.25),
        get_hour(2): lambda broker: states.extend(order.is_triggered for order in broker.get_open_orders()),
    }
    assert list_fills(run_script(lake, script)[1], "price", "ts") == [(100.25, get_hour(2))]
    assert states == [True]


@pytest.mark.parametrize("filters", [None, {"kinds": "bar"}])
def test_split_scales_the_position_and_its_stop(lake, filters):
    store_bars(lake, 700, 700, 700, 100, 100, first_hour=21)
    store_tuples(lake, "corporate_action", "instrument ts action ratio", (NAME, "2024-01-02", "split", 7.0))
    broker, items = run_script(lake, {get_hour(22): submit(10, stop_loss=630)}, filters=filters)
    assert list_fills(items) == [(10, 700)]
    assert list_updates(items) == []
    assert [(order.quantity, order.stop_price) for order in broker.get_open_orders()] == [(-70, 90)]
    assert tuple(broker.get_position(NAME)) == (70, 100)
    assert broker.get_result().summary["profit"] == 0
    assert any(item.kind == "corporate_action" for item in items) == (filters is None)


@pytest.mark.parametrize("earlier_minutes", [[-600], [1]])
def test_trade_and_not_a_wide_quote_triggers_a_stop(lake, earlier_minutes):
    store_ticks(lake, "quote", "bid ask", (1, 99.5, 100.5), (3, 98.0, 102.0))
    store_ticks(
        lake, "trade", "price size", *((minute, 100.0, 5.0) for minute in earlier_minutes), (5, 99.0, 5.0)
    )
    _, items = run_script(lake, {SECOND_MINUTE: submit(-1, stop_price=99)})
    assert list_fills(items, "price", "ts") == [(98, START + 5 * MINUTE)]


def test_later_trade_does_not_change_how_a_stop_was_triggered(lake):
    store_ticks(lake, "quote", "bid ask", (1, 99.5, 100.5), (3, 98.0, 102.0))
    _, expected = run_script(lake, {SECOND_MINUTE: submit(-1, stop_price=99)})
    store_ticks(lake, "trade", "price size", (5, 99.0, 5.0))
    _, items = run_script(lake, {SECOND_MINUTE: submit(-1, stop_price=99)})
    assert (
        list_fills(items, "price", "ts") == list_fills(expected, "price", "ts") == [(98, START + 3 * MINUTE)]
    )


def read_lean_seconds(path):
    with zipfile.ZipFile(path) as archive:
        text = archive.read(archive.namelist()[0])
    names = ["ms", "open", "high", "low", "close", "volume"]
    midnight = to_ns(f"{path.name[:4]}-{path.name[4:6]}-{path.name[6:8]}", tz="America/New_York")
    prices = pl.col("open", "high", "low", "close") / 10_000 * 0.8646266
    bars = pl.read_csv(text, has_header=False, new_columns=names)
    return bars.select(prices, "volume", ts=midnight + pl.col("ms") * 10**6)


def test_limit_fills_give_the_equity_that_lean_publishes(lake, samples):
    bars = pl.concat(map(read_lean_seconds, sorted((samples / "lean-spy-seconds").glob("*.zip"))))
    ingest.append(lake, "bar", bars, instrument="US:SPY", timeframe="1s")
    stream = replay.Lake(lake).stream("2013-10-07", "2013-10-12", kinds="bar", timers=[replay.every("1h")])
    broker = SimulatedBroker(stream.regular_hours(), cash=100_000, fee_per_order=1)
    close = None
    for event in broker:
        if event.kind == "bar":
            close = event.close
        elif event.kind == "timer" and 14 <= event.available_at // HOUR % 24 <= 20:
            quantity = 10 if event.available_at < to_ns("2013-10-09") else -10
            broker.submit_order("US:SPY", quantity, limit_price=close)
    result = broker.get_result()
    assert (len(result.orders), len(result.fills)) == (35, 34)
    assert result.summary["final_equity"] == pytest.approx(99_931.07, abs=0.005)
