"""Tiny markets and scripted strategies for the tests of the simulated broker."""

import replay
from replay.backtest.broker import SimulatedBroker
from replay.times import HOUR, MINUTE, to_ns
from tests.support.trading import store_tuples

START = to_ns("2024-01-01")
NAME = "SIM:A"


def get_hour(hour):
    return START + int(hour * HOUR)


def store_bars(lake, *bars, instrument=NAME, first_hour=0):
    """Store hourly bars of open, high, low, close and optionally volume. One number is a flat bar."""
    bars = [(*bar, 1000)[:5] if isinstance(bar, tuple) else (bar, bar, bar, bar, 1000) for bar in bars]
    rows = [(instrument, get_hour(first_hour + index), *map(float, bar)) for index, bar in enumerate(bars)]
    store_tuples(lake, "bar", "instrument ts open high low close volume", *rows, timeframe="1h")


def create_rising_lake(tmp_path_factory, hour_count):
    """Return a lake of hourly bars whose open is 100 plus the hour, low 2 less, and high and close 1 more."""
    lake = tmp_path_factory.mktemp("broker") / "lake"
    store_bars(lake, *((100 + hour, 101 + hour, 98 + hour, 101 + hour) for hour in range(hour_count)))
    return lake


def store_ticks(lake, kind, columns, *rows):
    """Store `rows`, each of which begins with its minute after `START`."""
    rows = [(NAME, START + minute * MINUTE, *values) for minute, *values in rows]
    store_tuples(lake, kind, f"instrument ts {columns}", *rows)


def run_script(lake, script, start="2024-01-01", end="2024-01-03", filters=None, **options):
    """Call each function of `script` on a timer at its key. Return the broker and its items."""
    timers = [replay.at(time, str(index)) for index, time in enumerate(script)]
    actions = list(script.values())
    broker = SimulatedBroker(
        replay.Lake(lake).stream(start, end, timers=timers, **(filters or {})), **options
    )
    items = []
    for item in broker:
        items.append(item)
        if item.kind == "timer":
            actions[int(item.name)](broker)
    return broker, items


def submit(quantity, instrument=NAME, **terms):
    return lambda broker: broker.submit_order(instrument, quantity, **terms)


def cancel_all(broker):
    for order in broker.get_open_orders():
        broker.cancel_order(order)


def list_fills(items, *fields):
    fields = fields or ("quantity", "price")
    return [tuple(getattr(item, name) for name in fields) for item in items if item.kind == "fill"]


def list_updates(items):
    return [(item.status, item.quantity) for item in items if item.kind == "order_update"]
