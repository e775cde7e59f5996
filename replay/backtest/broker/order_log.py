"""Numbers a run's orders, and keeps those that its result lists."""

from collections import deque

from replay.backtest.broker.orders import Order

MAX_WITHDRAWN_ORDERS = 10_000


class OrderLog:
    """Of the orders withdrawn without a fill it keeps only the latest, so that memory use is bounded."""

    def __init__(self) -> None:
        self.count = 0
        self.by_id: dict[int, Order] = {}
        self._withdrawn_ids: deque[int] = deque()

    def add_order(self, order: Order) -> None:
        order.id = self.count = self.count + 1
        self.by_id[order.id] = order

    def mark_withdrawn(self, order: Order) -> None:
        order.is_withdrawn = True
        if not order.filled_quantity:
            self._withdrawn_ids.append(order.id)
            if len(self._withdrawn_ids) > MAX_WITHDRAWN_ORDERS:
                del self.by_id[self._withdrawn_ids.popleft()]
