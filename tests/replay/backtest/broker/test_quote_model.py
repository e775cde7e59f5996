"""Seeded quotes, trades and orders, against a plain-Python model of the rules for quotes."""

import random
from dataclasses import dataclass

import pytest

import replay
from replay.backtest.broker import SimulatedBroker
from tests.support.strategies import NAME, START, list_fills, store_ticks


@pytest.fixture(scope="module")
def tick_lake(tmp_path_factory):
    """One event a minute. Some quotes are one-sided, and sizes are small, so that many orders wait."""
    generator, price, quotes, trades = random.Random(0), 200.0, [], []
    for minute in range(1, 600):
        price += generator.randint(-1, 1)
        if minute % 3 == 1:
            trades.append((minute, price + generator.randint(-2, 2), float(generator.randint(1, 9))))
            continue
        bid, ask = price - generator.randint(1, 3), price + generator.randint(1, 3)
        sides = generator.choices([(bid, ask), (bid, None), (None, ask)], [8, 1, 1])[0]
        quotes.append((minute, *sides, *(side and float(generator.randint(1, 9)) for side in sides)))
    lake = tmp_path_factory.mktemp("broker") / "lake"
    store_ticks(lake, "quote", "bid ask bid_size ask_size", *quotes)
    store_ticks(lake, "trade", "price size", *trades)
    return replay.Lake(lake)


@dataclass(eq=False)
class ModelOrder:
    quantity: float
    limit_price: float | None = None
    stop_price: float | None = None
    is_resting: bool = False

    @property
    def side(self):
        return 1 if self.quantity > 0 else -1


class Model:
    def __init__(self):
        self.orders, self.fills, self.prices, self.sizes, self.now = [], [], {}, {}, START

    def get_open_orders(self):
        return list(self.orders)

    def cancel_order(self, order):
        self.orders.remove(order)

    def submit_order(self, instrument, **terms):
        self.orders.append(order := ModelOrder(**terms))
        self.match_quote(order)

    def fill_order(self, order, price, available_size, is_maker):
        """Return the size that `order` takes."""
        if size := min(abs(order.quantity), available_size):
            self.fills.append((self.now, order.side * size, price, is_maker))
            order.quantity -= order.side * size
            self.orders = [each for each in self.orders if each.quantity]
        return size

    def match_quote(self, order):
        side, limit, was_resting = order.side, order.limit_price, order.is_resting
        if order.stop_price is not None or not self.prices:
            return
        order.is_resting = limit is not None
        if (price := self.prices[side]) is None:
            return
        if limit is None or side * (price - limit) < 0 or (price == limit and not was_resting):
            fill_price = limit if was_resting else price
            self.sizes[side] -= self.fill_order(order, fill_price, self.sizes[side], was_resting)

    def process_event(self, event):
        self.now = event.available_at
        if event.kind == "quote":
            self.prices, self.sizes = {1: event.ask, -1: event.bid}, {1: event.ask_size, -1: event.bid_size}
            for order in self.get_open_orders():
                self.match_quote(order)
            return
        size, triggered = event.size, []
        for order in self.get_open_orders():
            if order.stop_price is not None:
                triggered += [order] * (order.side * (event.price - order.stop_price) >= 0)
            elif order.limit_price is not None and order.side * (event.price - order.limit_price) < 0:
                size -= self.fill_order(order, order.limit_price, size, True)
        for order in triggered:
            order.stop_price = None
            self.match_quote(order)


def trade_randomly(account, generator, quote):
    if (orders := account.get_open_orders()) and generator.random() < 0.3:
        account.cancel_order(generator.choice(orders))
    terms = {"quantity": generator.choice([-1, 1]) * generator.randint(1, 6)}
    for name in ("limit_price", "stop_price"):
        if generator.random() < 0.5:
            terms[name] = (quote.bid or quote.ask) + generator.randint(-4, 4)
    account.submit_order(NAME, **terms)


@pytest.mark.parametrize("seed", range(5))
def test_fills_equal_the_models(tick_lake, seed):
    stream = tick_lake.stream(START, "2024-01-02")
    model, generator = Model(), random.Random(seed)
    for event in stream:
        model.process_event(event)
        if event.kind == "quote":
            trade_randomly(model, generator, event)
    broker, generator, items = SimulatedBroker(stream), random.Random(seed), []
    for item in broker:
        items.append(item)
        if item.kind == "quote":
            trade_randomly(broker, generator, item)
    assert len(model.fills) > 100
    assert list_fills(items, "available_at", "quantity", "price", "is_maker") == model.fills
