"""`SimulatedBroker` on books, and the example that measures a market order's cost."""

import runpy
from pathlib import Path

import polars as pl
import pytest

import ingest
from tests.support.books import NAME, build_message, build_snapshot, get_time, store_messages
from tests.support.strategies import list_fills, list_updates, run_script, submit

SNAPSHOT = build_snapshot(1, {100: 100, 99: 50}, {101: 5, 102: 10, 103: 20})
EXAMPLE = Path(__file__).parents[3] / "examples" / "market_order_cost.py"


def store_trades(lake, *trades):
    rows = [(NAME, get_time(second), float(price), float(size), side) for second, price, size, side in trades]
    ingest.append(
        lake, "trade", pl.DataFrame(rows, ["instrument", "ts", "price", "size", "side"], orient="row")
    )


def run_orders(lake, orders, **options):
    return run_script(lake, {get_time(second): action for second, action in orders.items()}, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"start": get_time(2.5)},
        {"filters": {"kinds": "status"}},
        {"fill_kind": "book", "max_volume_fraction": None},
    ],
)
def test_market_order_walks_the_levels(lake, options):
    store_messages(lake, [SNAPSHOT, build_message(2, None, {102: 8})])
    broker, items = run_orders(lake, {3: submit(20)}, cash=10_000, **options)
    assert list_fills(items) == [(5, 101), (8, 102), (7, 103)]
    assert broker.equity == 10_000 - (505 + 816 + 721) + 20 * 100.5


def test_orders_take_a_level_once_until_its_size_changes(lake):
    store_messages(lake, [SNAPSHOT, build_message(4, {99: 1}), build_message(5, None, {101: 6})])
    _, items = run_orders(lake, {2: submit(8), 3: submit(30)})
    fills = [(5, 101, 2), (3, 102, 2), (7, 102, 3), (20, 103, 3), (3, 101, 5)]
    assert list_fills(items, "quantity", "price", "available_at") == [
        (*fill[:2], get_time(fill[2])) for fill in fills
    ]


def test_limit_order_takes_the_levels_within_its_limit_and_then_rests(lake):
    store_messages(lake, [SNAPSHOT, build_message(3, {99.5: 7}), build_message(4, {99.75: 1})])
    _, items = run_orders(lake, {2: submit(-110, limit_price=99.5)})
    assert list_fills(items, "quantity", "price", "is_maker") == [(-100, 100, False), (-1, 99.5, True)]


def test_resting_order_queues_behind_the_shown_size(lake):
    store_messages(lake, [SNAPSHOT, build_message(3, {100: 500})])
    store_trades(lake, (4, 100, 80, "sell"), (5, 100, 40, "buy"), (6, 100, 30, "sell"), (7, 100, 45, None))
    _, items = run_orders(lake, {2: submit(50, limit_price=100), 2.5: submit(50, limit_price=100)})
    assert list_fills(items, "order_id", "quantity", "available_at") == [
        (1, 10, get_time(6)),
        (1, 40, get_time(7)),
        (2, 5, get_time(7)),
    ]


def test_stop_walks_the_book_after_its_trade(lake):
    store_messages(lake, [SNAPSHOT, build_message(3, None, {101: 0})])
    store_trades(lake, (1, 100, 1, "sell"), (3, 101, 5, "buy"))
    _, items = run_orders(lake, {2: submit(12, stop_price=101)})
    assert list_fills(items) == [(10, 102), (2, 103)]


def test_invalid_book_fills_nothing(lake):
    store_messages(
        lake,
        [SNAPSHOT, build_snapshot(3), build_message(5, None, {90: 9}), build_snapshot(8, {104: 1}, {105: 9})],
    )
    store_trades(lake, (6, 95, 500, "sell"))
    orders = {2: submit(1, limit_price=100), 4: submit(2), 4.5: submit(3, time_in_force="ioc")}
    _, items = run_orders(lake, orders)
    assert list_fills(items, "quantity", "price", "available_at") == [(2, 105, get_time(8))]
    assert list_updates(items) == [("cancelled", 3)]


def test_example_measures_the_cost_by_size(lake, monkeypatch, capsys):
    store_messages(lake, [build_snapshot(1, {99: 1}, {101: 1, 103: 1}), build_message(2, None, {103: 3})])
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), str(lake), NAME, "2024-01-01", "now", "1", "4"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert (
        capsys.readouterr().out
        == "size,mean_bps,max_bps,fillable\n1.0,100.0,100.0,1.0\n4.0,250.0,250.0,0.5\n"
    )
