"""`max_leverage` values the other positions at their prices at the time of the fill."""

from random import Random

import pytest
from polars.testing import assert_frame_equal

import ingest
import replay
from replay.backtest.broker import SimulatedBroker, price_log
from replay.times import HOUR, MINUTE, SECOND
from tests.support.helpers import make_bars
from tests.support.incremental_source import remove_history
from tests.support.strategies import START, get_hour, list_fills, run_script, store_bars, submit
from tests.support.trading import store_tuples

BAR_COLUMNS = "instrument timeframe ts available_at open high low close volume"


def test_leverage_values_other_positions_at_their_opens(lake):
    store_bars(lake, 10, 10, 10, instrument="SIM:A")
    store_bars(lake, 10, 10, (10, 12, 10, 12), instrument="SIM:B")
    script = {get_hour(1): submit(50, "SIM:B"), get_hour(2): submit(500, "SIM:A")}
    _, items = run_script(lake, script, cash=1000, max_leverage=2)
    assert list_fills(items, "instrument", "quantity") == [("SIM:B", 50), ("SIM:A", 150)]


@pytest.mark.parametrize("delays_ms", [(20, 10), (10, 20)])
def test_leverage_does_not_use_the_close_of_a_bar_that_arrived_earlier(lake, delays_ms):
    for name, last_close, delay_ms in zip(["SIM:A", "SIM:B"], [10.0, 12.0], delays_ms, strict=True):
        bars = make_bars([10, 10, last_close], instrument=name, volume=1000.0, open=10.0, low=10.0)
        ingest.append(lake, "bar", bars.with_columns(available_at=bars["ts"] + HOUR + delay_ms * 10**6))
    script = {get_hour(0.5): submit(50, "SIM:B"), get_hour(1.5): submit(500, "SIM:A")}
    _, items = run_script(lake, script, cash=1000, max_leverage=2)
    assert list_fills(items, "instrument", "quantity") == [("SIM:B", 50), ("SIM:A", 150)]


def store_prices(lake, kind, prices, instrument="SIM:B", step_ns=20 * MINUTE, delay_ns=0):
    """Store `prices` at intervals of `step_ns`, as trades, quotes or flat bars of the timeframe `kind`."""
    columns, column_count = {"trade": ("price", 1), "quote": ("bid ask", 2)}.get(kind, (None, 4))
    timed = [(START + index * step_ns, [float(price)] * column_count) for index, price in enumerate(prices)]
    if columns:
        rows = [(instrument, ts, ts + delay_ns, *values, 1000.0) for ts, values in timed]
        size_column = "size" if kind == "trade" else "ask_size"
        store_tuples(lake, kind, f"instrument ts available_at {columns} {size_column}", *rows)
    else:
        rows = [(instrument, kind, ts, ts + step_ns + delay_ns, *values, 1000.0) for ts, values in timed]
        store_tuples(lake, "bar", BAR_COLUMNS, *rows)


@pytest.mark.parametrize("kind", ["trade", "quote", "20m"])
@pytest.mark.parametrize("later_price", [6, 20])
def test_later_price_of_another_kind_does_not_size_a_fill(lake, kind, later_price):
    store_bars(lake, 10, 10, 10, instrument="SIM:A")
    store_prices(lake, kind, [10] * 5 + [12] * 2 + [later_price] * 3)
    script = {get_hour(0.5): submit(50, "SIM:B"), get_hour(1.5): submit(500, "SIM:A")}
    _, items = run_script(lake, script, cash=1000, max_leverage=2)
    assert list_fills(items, "instrument", "quantity") == [("SIM:B", 50), ("SIM:A", 160)]


@pytest.mark.parametrize("kind", ["1h", "trade"])
def test_later_price_does_not_size_a_fill_on_a_delayed_feed(lake, kind):
    store_prices(lake, kind, [10] * 4, "SIM:A", HOUR, delay_ns=2 * HOUR)
    store_prices(lake, kind, [10, 10, 12, 20, 30, 40], "SIM:B", HOUR)
    script = {get_hour(0.5): submit(50, "SIM:B"), get_hour(1.5): submit(500, "SIM:A")}
    _, items = run_script(lake, script, cash=1000, max_leverage=2)
    assert list_fills(items, "instrument", "quantity") == [("SIM:B", 50), ("SIM:A", 160)]


def test_position_that_was_opened_after_the_fill_counts_at_its_entry_price(lake):
    store_bars(lake, 10, 10, 10, instrument="SIM:A")
    store_prices(lake, "trade", [10] * 7 + [8, 20, 20])
    script = {get_hour(1.5): submit(500, "SIM:A"), get_hour(2.1): submit(50, "SIM:B")}
    _, items = run_script(lake, script, cash=1000, max_leverage=2)
    assert list_fills(items, "instrument", "quantity") == [("SIM:B", 50), ("SIM:A", 160)]


def trade_at_random(stream):
    broker, random = SimulatedBroker(stream, cash=1000, max_leverage=2), Random(0)
    for event in broker:
        if event.kind in ("bar", "trade") and random.random() < 0.3:
            broker.submit_order(random.choice(["SIM:A", "SIM:B", "SIM:C"]), random.choice([-15, 15]))
    return broker.get_result()


def test_fills_do_not_depend_on_when_prices_are_compacted(lake, monkeypatch):
    random = Random(0)
    prices = [random.uniform(95, 105) for _ in range(90)]
    store_prices(lake, "10m", prices[:4], "SIM:A", 10 * MINUTE, delay_ns=SECOND)
    store_prices(lake, "trade", prices, "SIM:B", 25 * SECOND)
    store_prices(lake, "trade", prices[::-2], "SIM:C", 47 * SECOND, delay_ns=6 * MINUTE)
    stream = replay.Lake(lake).stream("2024-01-01", "2024-01-02", instruments=["SIM:A", "SIM:B", "SIM:C"])
    expected = trade_at_random(stream)
    monkeypatch.setattr(price_log, "_MAX_PARTS", 0)
    assert_frame_equal(trade_at_random(remove_history(stream)).fills, expected.fills, check_exact=True)
    assert expected.unfilled["reason"].str.contains("max_leverage").sum() > 5
