"""Seeded markets and orders, against a plain-Python model, against `backtest`, and on a truncated lake."""

import random
from dataclasses import dataclass

import polars as pl
import pytest

import ingest
import replay
from replay.backtest import backtest
from replay.backtest.broker import SimulatedBroker
from replay.times import HOUR
from tests.support.strategies import START, get_hour, list_fills

NAMES = ["SIM:A", "SIM:B", "SIM:C"]
HOUR_COUNT = 120
END = get_hour(HOUR_COUNT + 1)
CASH, FEE_BPS, MAKER_FEE_BPS, FRACTION = 100_000, 5, 1, 0.5
OPTIONS = {"cash": CASH, "fee_bps": FEE_BPS, "maker_fee_bps": MAKER_FEE_BPS, "max_volume_fraction": FRACTION}


def generate_market(kind):
    """Whole prices, so that many touch an order's, and small volumes, so that many orders wait."""
    generator, rows = random.Random(0), []
    for name in NAMES:
        price = 200.0
        for hour in range(HOUR_COUNT):
            path = [price := price + generator.randint(-3, 3) for _ in range(4)]
            row = {"instrument": name, "ts": get_hour(hour)}
            if kind == "bar":
                prices = {"open": path[0], "high": max(path), "low": min(path), "close": price}
                rows.append(row | prices | {"timeframe": "1h", "volume": generator.randint(2, 20) * 2.0})
            else:
                rows.append(
                    row
                    | {"ts": row["ts"] + HOUR // 2, "price": price, "size": generator.randint(1, 20) * 2.0}
                )
    return pl.DataFrame(rows)


@pytest.fixture(scope="module", params=["bar", "trade"])
def market(request, tmp_path_factory):
    lake, frame = tmp_path_factory.mktemp("broker") / "lake", generate_market(request.param)
    ingest.append(lake, request.param, frame)
    return replay.Lake(lake), request.param, frame


def choose_terms(generator, price, can_attach_exits):
    side = generator.choice([-1, 1])
    terms = {"quantity": side * generator.randint(1, 10)}
    for name in ("limit_price", "stop_price"):
        if generator.random() < 0.4:
            terms[name] = price + generator.randint(-4, 4)
    if can_attach_exits and generator.random() < 0.5:
        terms |= {
            "stop_loss": price - side * generator.randint(5, 7),
            "take_profit": price + side * generator.randint(5, 7),
        }
    return terms


def trade_randomly(account, generator, event):
    """`account` is a broker or the model."""
    price, orders = (
        event.close if event.kind == "bar" else event.price,
        account.get_open_orders(event.instrument),
    )
    if orders and generator.random() < 0.3:
        account.cancel_order(generator.choice(orders))
    if generator.random() < 0.5:
        account.submit_order(event.instrument, **choose_terms(generator, price, True))


@dataclass(eq=False)
class ModelOrder:
    instrument: str
    quantity: float
    limit_price: float | None = None
    stop_price: float | None = None
    stop_loss: float | None = None
    take_profit: float | None = None
    entry: object = None


class Model:
    """The manual's rules, with a sell turned into a buy by negating the prices."""

    def __init__(self):
        self.orders, self.fills, self.cash = [], [], CASH
        self.positions, self.prices = dict.fromkeys(NAMES, 0), {}

    def get_open_orders(self, instrument):
        return [order for order in self.orders if order.instrument == instrument]

    def cancel_order(self, order):
        self.orders.remove(order)

    def submit_order(self, instrument, **terms):
        self.orders.append(ModelOrder(instrument, **terms))

    def list_exits(self, entry):
        return [order for order in self.orders if entry and order.entry is entry]

    def find_price(self, order, event, opening_price):
        """Return the price, whether it is a maker's, whether it is the open, and the worst later price."""
        sign = 1 if order.quantity > 0 else -1
        limit = None if order.limit_price is None else sign * order.limit_price
        path = [event.open, event.high, event.low, event.close] if event.kind == "bar" else [event.price] * 4
        first, last, high, low = (
            sign * (opening_price or path[0]),
            sign * path[3],
            *sorted((sign * path[1], sign * path[2]))[::-1],
        )
        if order.stop_price is not None:
            stop = sign * order.stop_price
            targets = [sign * each.limit_price for each in self.list_exits(order.entry) if each.limit_price]
            if high < stop or any(low < target and first <= target for target in targets):
                return None
            order.stop_price = None
            if limit is None or max(first, stop) <= limit:
                return sign * max(first, stop), False, first >= stop, sign * last
            later = low if first >= stop else last
            return (
                (sign * limit, True, False, sign * later) if later < limit and event.kind == "bar" else None
            )
        if limit is None:
            return sign * first, False, True, None
        price = min(first, limit) if event.kind == "bar" else limit
        return (sign * price, price == limit, price == first, sign * low) if low < limit else None

    def process_event(self, event):
        name, volume = event.instrument, FRACTION * (event.volume if event.kind == "bar" else event.size)
        self.prices[name] = event.close if event.kind == "bar" else event.price
        queue = [(order, None) for order in self.get_open_orders(name)]
        while queue:
            order, opening_price = queue.pop(0)
            found = order in self.orders and self.find_price(order, event, opening_price)
            if not found or not volume:
                continue
            price, is_maker, is_open, later_price = found
            size = min(abs(order.quantity), volume, abs(self.positions[name]) if order.entry else volume)
            quantity, volume = size if order.quantity > 0 else -size, volume - size
            self.cash -= quantity * price + size * price * (MAKER_FEE_BPS if is_maker else FEE_BPS) / 10_000
            self.positions[name] += quantity
            self.fills.append((event.available_at, name, quantity, price))
            for each in self.list_exits(order.entry) or [order]:
                each.quantity -= quantity
            if exits := self.list_exits(order):
                for each in exits:
                    each.quantity -= quantity
            elif order.stop_loss:
                exits = [
                    ModelOrder(name, -quantity, stop_price=order.stop_loss, entry=order),
                    ModelOrder(name, -quantity, limit_price=order.take_profit, entry=order),
                ]
                self.orders += exits
                if event.kind == "bar" and is_open:
                    queue += [(each, None) for each in exits]
                elif event.kind == "bar" and quantity * (later_price - order.stop_loss) <= 0:
                    queue.insert(0, (exits[0], price))
            self.orders = [
                each
                for each in self.orders
                if each.quantity and not (each.entry and each.quantity * self.positions[each.instrument] >= 0)
            ]

    def get_equity(self):
        return self.cash + sum(self.positions[name] * price for name, price in self.prices.items())


def run_randomly(stream, kind, seed):
    """Return the fills and order updates, and the equity after each instant's last event."""
    broker, generator, messages, equity = SimulatedBroker(stream, **OPTIONS), random.Random(seed), [], []
    for item in broker:
        if item.kind in ("fill", "order_update"):
            messages.append(item)
        elif item.kind == kind:
            trade_randomly(broker, generator, item)
            equity += [broker.equity] * (item.instrument == NAMES[-1])
    return messages, equity, broker


@pytest.mark.parametrize("seed", range(5))
def test_fills_and_equity_equal_the_models(market, seed):
    lake, kind, _ = market
    stream = lake.stream(START, END, kinds=kind)
    model, generator, expected_equity = Model(), random.Random(seed), []
    for event in stream:
        model.process_event(event)
        trade_randomly(model, generator, event)
        expected_equity += [model.get_equity()] * (event.instrument == NAMES[-1])
    messages, equity, broker = run_randomly(stream, kind, seed)
    assert len(model.fills) > 100
    assert list_fills(messages, "available_at", "instrument", "quantity", "price") == model.fills
    assert equity == pytest.approx(expected_equity, rel=1e-12)
    assert broker.get_result().summary["final_equity"] == pytest.approx(model.get_equity(), rel=1e-12)


def test_results_do_not_depend_on_where_batches_are_cut(market):
    lake, kind, _ = market
    whole = run_randomly(lake.stream(START, END), kind, 0)
    cut = run_randomly(lake.stream(START, END, timers=[replay.every("70m")]), kind, 0)
    assert cut[:2] == whole[:2]
    assert cut[2].get_result().summary == whole[2].get_result().summary


def test_truncating_the_lake_changes_nothing_earlier(market, lake):
    whole_lake, kind, frame = market
    cutoff = get_hour(70)
    ingest.append(lake, kind, frame.filter(pl.col("ts") < cutoff))
    truncated, whole = (
        run_randomly(each.stream(START, END), kind, 1) for each in (replay.Lake(lake), whole_lake)
    )
    assert [item for item in truncated[0] if item.available_at <= cutoff] == [
        item for item in whole[0] if item.available_at <= cutoff
    ]
    assert truncated[1] == whole[1][:70]
    assert truncated[2].get_result().equity.head(3).equals(whole[2].get_result().equity.head(3))


@pytest.mark.parametrize("amount", ["quantity", "weight"])
def test_market_orders_give_the_result_of_backtest(market, amount):
    lake, kind, _ = market
    options, generator, orders = {"cash": CASH, "fee_bps": FEE_BPS, "latency": "10m"}, random.Random(2), []
    broker = SimulatedBroker(lake.stream(START, END), max_volume_fraction=None, **options)
    for item in broker:
        if item.kind != kind or item.instrument != NAMES[0] or generator.random() < 0.6:
            continue
        amounts = {name: generator.uniform(-0.5, 0.5) for name in generator.sample(NAMES, 2)}
        orders += [(item.available_at, *row) for row in amounts.items()]
        if amount == "weight":
            broker.set_target_weights(amounts)
        else:
            for name, quantity in amounts.items():
                broker.submit_order(name, quantity)
    frame = pl.DataFrame(orders, ["time", "instrument", amount], orient="row")
    result, expected = broker.get_result(), backtest(lake, frame, start=START, end=END, **options)
    fills, expected_fills = (
        each.fills.sort("fill_time", "instrument", "order_time") for each in (result, expected)
    )
    assert fills.select("fill_time", "instrument", "price").equals(
        expected_fills.select("fill_time", "instrument", "price")
    )
    assert fills["quantity"].to_list() == pytest.approx(expected_fills["quantity"].to_list())
    assert result.equity["equity"].to_list() == pytest.approx(expected.equity["equity"].to_list(), rel=1e-12)
    assert result.summary["max_drawdown"] == pytest.approx(expected.summary["max_drawdown"])
