"""Orders fill on a coarser kind while the finest one has stopped."""

import pytest

import ingest
from tests.support.helpers import make_bars
from tests.support.strategies import (
    NAME,
    get_hour,
    list_fills,
    list_updates,
    run_script,
    store_bars,
    store_ticks,
    submit,
)
from tests.support.trading import store_tuples


def list_fill_kinds(lake, script, **options):
    return run_script(lake, script, **options)[0].get_result().fills["price", "fill_kind"].rows()


def test_orders_fill_on_bars_between_two_spans_of_trades(lake):
    store_bars(lake, *range(100, 110))
    store_ticks(lake, "trade", "price size", (10, 50.0, 9.0), (20, 51.0, 9.0), (400, 52.0, 9.0))
    script = {get_hour(hour): submit(1) for hour in (0.25, 0.5, 3.5, 6)}
    expected = [(51, "trade"), (101, "bar 1h"), (104, "bar 1h"), (52, "trade")]
    assert list_fill_kinds(lake, script) == expected
    assert list_fill_kinds(lake, script, fill_kind="trade") == [(51, "trade"), *[(52, "trade")] * 3]


def test_bar_without_volume_does_not_replace_trades(lake):
    store_bars(lake, 100, (100, 100, 100, 100, 0), 100)
    store_ticks(lake, "trade", "price size", (10, 50.0, 9.0), (150, 52.0, 9.0))
    assert list_fill_kinds(lake, {get_hour(0.5): submit(1)}) == [(52, "trade")]


def test_order_that_expires_within_a_bar_waits_for_it(lake):
    store_bars(lake, 100, 100, (100, 100, 90, 95))
    store_ticks(lake, "trade", "price size", (10, 100.0, 9.0))
    _, items = run_script(lake, {get_hour(2): submit(1, limit_price=92, expires_at=get_hour(2.5))})
    assert (list_fills(items), list_updates(items)) == ([(1, 92)], [])


def test_longer_bars_follow_shorter_ones(lake):
    ingest.append(lake, "bar", make_bars([50, 51], timeframe="1m"))
    store_bars(lake, 101, 102, 103, first_hour=1)
    assert list_fill_kinds(lake, {get_hour(1.5): submit(1)}) == [(102, "bar 1h")]


@pytest.mark.parametrize(("hour", "expected"), [(20, (51, "quote")), (30, (131, "bar 1h"))])
def test_quote_stays_in_force_for_a_day_of_bars(lake, hour, expected):
    store_bars(lake, *range(100, 140))
    store_ticks(lake, "quote", "bid ask", (10, 50.0, 51.0))
    assert list_fill_kinds(lake, {get_hour(hour + 0.5): submit(1)}) == [expected]


@pytest.mark.parametrize("start", ["2024-01-01", "2024-01-02"])
def test_quotes_trigger_a_stop_once_trades_have_stopped(lake, start):
    store_ticks(lake, "trade", "price size", (10, 50.0, 9.0))
    store_ticks(lake, "quote", "bid ask", *((day * 1440 + 10, 50.0, 60.0 + day) for day in range(12)))
    fills = list_fill_kinds(lake, {get_hour(25): submit(1, stop_price=55)}, start=start, end="2024-01-13")
    assert fills == [(67, "quote")]


@pytest.mark.parametrize("has_earlier_trade", [False, True])
def test_late_trade_from_within_a_used_bar_fills_nothing(lake, has_earlier_trade):
    store_bars(lake, 105, 105, (105, 105, 95, 95))
    trades = [(0.1, 0.1, 105.0)] * has_earlier_trade + [
        (2.1, 3.1, 105.0),
        (2.2, 3.2, 104.0),
        (3.5, 4.5, 103.0),
    ]
    rows = [(NAME, get_hour(hour), get_hour(known_hour), price, 9.0) for hour, known_hour, price in trades]
    store_tuples(lake, "trade", "instrument ts available_at price size", *rows)
    _, items = run_script(lake, {get_hour(2): submit(1, limit_price=100, take_profit=102)})
    assert list_fills(items, "ts", "price") == [(get_hour(2), 100), (get_hour(3.5), 102)]
