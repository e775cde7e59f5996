"""The account and the result, read while the run goes on."""

import pickle

import pytest

import replay
from replay.backtest.broker import SimulatedBroker
from replay.times import SECOND
from tests.support.strategies import (
    NAME,
    START,
    create_rising_lake,
    get_hour,
    list_fills,
    run_script,
    store_bars,
    submit,
)
from tests.support.trading import store_tuples


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return create_rising_lake(tmp_path_factory, 72)


def test_earlier_result_keeps_the_orders_of_its_time(lake):
    broker = SimulatedBroker(replay.Lake(lake).stream(START, get_hour(3)))
    broker.submit_order(NAME, 2)
    earlier = broker.get_result()
    assert len(list(broker)) == 4
    assert earlier.orders["status", "filled_quantity"].rows() == [("open", 0)]
    assert broker.get_result().orders["status", "filled_quantity"].rows() == [("filled", 2)]


def test_result_can_be_pickled_before_its_orders_are_read(lake):
    broker = SimulatedBroker(replay.Lake(lake).stream(START, get_hour(3)))
    broker.submit_order(NAME, 2, stop_loss=50, take_profit=200)
    list(broker)
    orders = pickle.loads(pickle.dumps(broker.get_result())).orders
    assert orders["origin", "status"].rows() == [
        ("order", "filled"),
        ("stop_loss", "open"),
        ("take_profit", "open"),
    ]


def test_equity_changes_with_a_fill_in_the_same_instant(tmp_path):
    lake, seen = tmp_path / "lake", []
    for name in ("SIM:A", "SIM:B"):
        store_bars(lake, (100, 100, 100, 100), (100, 110, 100, 110), instrument=name)
    broker = SimulatedBroker(replay.Lake(lake).stream(get_hour(1) - 1, get_hour(2)), cash=1000)
    for event in broker:
        seen.append((event.kind, broker.equity))
        if len(seen) == 2:
            broker.submit_order("SIM:B", 1)
    assert seen[2:] == [("bar", 1000), ("fill", 1010), ("bar", 1010)]


def test_positions_are_listed_at_each_midnight_and_at_the_end(lake):
    broker = SimulatedBroker(replay.Lake(lake).stream(START, get_hour(60)))
    for event in broker:
        if event.kind == "bar" and event.available_at in (get_hour(1), get_hour(24), get_hour(50)):
            broker.submit_order(NAME, 1)
    positions = broker.get_result().positions
    assert positions["time"].dt.epoch("ns").to_list() == [get_hour(24), get_hour(48), get_hour(60)]
    assert positions["quantity", "price", "value"].rows() == [(1, 124, 124), (2, 148, 296), (3, 160, 480)]


def test_later_bars_of_a_second_do_not_change_the_earlier_checks_for_ruin(tmp_path):
    lake, prices = tmp_path / "lake", {1: 10.0, 70: 10.0, 130: 1.0, 140: 10.0}
    trades = [(NAME, START + second * SECOND, price, 1000.0) for second, price in prices.items()]
    store_tuples(lake, "trade", "instrument ts price size", *trades)
    bar = "SIM:B", get_hour(5), 10.0, 10.0, 10.0, 10.0
    store_tuples(lake, "bar", "instrument ts open high low close", bar, timeframe="1s")
    broker, items = run_script(lake, {START + 30 * SECOND: submit(200)}, cash=1000)
    assert list_fills(items) == [(200, 10)]
    assert broker.get_result().summary["max_drawdown"] == 0


def test_later_daily_bars_do_not_make_a_weekly_price_stale(tmp_path):
    lake, series = (
        tmp_path / "lake",
        [(NAME, "1w", 1), ("SIM:B", "1d", 16), (NAME, "1w", 22), (NAME, "1d", 30)],
    )
    rows = [(name, timeframe, f"2024-01-{day:02}", *[10.0] * 4) for name, timeframe, day in series]
    store_tuples(lake, "bar", "instrument timeframe ts open high low close", *rows)
    broker = SimulatedBroker(replay.Lake(lake).stream(START, "2024-02-10"), cash=1000)
    for event in broker:
        if event.instrument == "SIM:B":
            broker.set_target_weights({NAME: 0.5})
    result = broker.get_result()
    assert result.orders["quantity", "status"].rows() == [(50, "filled")]
    assert result.positions.filter("is_stale")["time"].dt.day().to_list() == [7, 8, 9, 10]


def test_bars_of_many_instruments_give_the_fills_of_a_few(tmp_path):
    """Among hundreds of instruments, the broker keeps only the times of the earlier bars."""
    lake, names = tmp_path / "lake", [f"SIM:S{index:03}" for index in range(300)]
    volumes = [5.0, 5.0, 0.0, 5.0, 5.0, 5.0]
    rows = [
        (name, get_hour(hour), get_hour(hour + 1) + SECOND, *[100.0 + hour] * 4, volume)
        for name in names
        for hour, volume in enumerate(volumes)
    ]
    store_tuples(lake, "bar", "instrument ts available_at open high low close volume", *rows, timeframe="1h")

    def run_strategy(instruments):
        broker = SimulatedBroker(replay.Lake(lake).stream(START, get_hour(7), instruments=instruments))
        for event in broker:
            if (
                event.kind == "bar"
                and event.instrument == names[1]
                and event.ts in (get_hour(1), get_hour(4))
            ):
                broker.submit_order(names[0], 1)
                broker.cancel_order(broker.submit_order(names[0], 1))
        result = broker.get_result()
        return result.fills["price", "assumptions"].rows(), result.orders["status"].to_list()

    expected = [(103, None), (105, "late_bar")], ["filled", "cancelled"] * 2
    assert run_strategy(names) == run_strategy(names[:2]) == expected
