"""Turns target weights into market orders."""

from collections.abc import Mapping

import numpy as np

from replay.backtest.broker.exchange import Exchange
from replay.backtest.broker.orders import Order
from replay.backtest.ledger import StreamLedger
from replay.backtest.ledger.holdings import ROUNDING


class Rebalancer:
    """Holds the weights of `time` until every price of that instant is known."""

    def __init__(self, exchange: Exchange, ledger: StreamLedger) -> None:
        self._exchange, self._ledger = exchange, ledger
        self.weights: dict[str, float] | None = None
        self.time = exchange.now
        self._order_count = 0
        """Later orders are in addition to the weights."""

    def set_weights(self, weights: dict[str, float]) -> None:
        exchange = self._exchange
        self.weights, self.time, self._order_count = weights, exchange.now, exchange.order_log.count

    def list_unsized_orders(self) -> list[Order]:
        """Return the pending weights as the orders that a result lists."""
        numbered = enumerate((self.weights or {}).items(), self._exchange.order_log.count + 1)
        return [Order(order_id, self.time, name, 0.0, weight=weight) for order_id, (name, weight) in numbered]

    def submit_orders(self) -> None:
        exchange, weights, self.weights, earlier_orders = self._exchange, self.weights or {}, None, []
        for order in exchange.open_orders.list_orders():
            if order.weight is not None and order.submitted_at == self.time:
                exchange.withdraw_order(order, "replaced by later weights")
            elif order.id <= self._order_count:
                earlier_orders.append(order)
        for order, is_reduction in _build_orders(weights, earlier_orders, self._ledger, self.time):
            exchange.submit_order(order)
            if is_reduction and order.status == "open":
                exchange.reduction_ids.add(order.id)


def _build_orders(
    weights: Mapping[str, float], open_orders: list[Order], ledger: StreamLedger, now: int
) -> list[tuple[Order, bool]]:
    """Return the orders that reach `weights`, reductions first, each with whether it is one.

    The market orders among `open_orders` count as filled, so that nothing is bought twice. An order's
    quantity is 0 if there is no price to size it with.
    """
    pending: dict[int, float] = {}
    for order in open_orders:
        if order.is_market and order.cancel_requested_at > now:
            pending[order.security] = pending.get(order.security, 0.0) + order.remaining_quantity
    named = {ledger.get_security(name, now, now): weight for name, weight in weights.items()}
    targets = dict.fromkeys([*ledger.list_held_securities(), *pending], 0.0) | named
    securities, values = np.array(list(targets), np.int64), np.array(list(targets.values()), np.float64)
    quantities = np.where(values == 0, 0.0, ledger.size_weights(securities, values, now))
    orders = []
    for (security, weight), target in zip(targets.items(), quantities.tolist(), strict=True):
        position = ledger.get_position(security).quantity
        change = target - position - pending.get(security, 0.0)
        if not abs(change) <= ROUNDING * max(abs(target), abs(position)):
            quantity = 0.0 if np.isnan(change) else change
            order = Order(0, now, ledger.lookups.get_symbol(security, now), quantity, security, weight=weight)
            orders.append((order, quantity * position < 0))
    return sorted(orders, key=lambda item: (not item[1], item[0].instrument))
