"""The state of a run's orders, the ways in which they end, and the messages about them."""

from collections import deque
from collections.abc import Callable

from replay.backtest.broker.open_orders import OpenOrders, OrderGroup
from replay.backtest.broker.order_log import OrderLog
from replay.backtest.broker.orders import Activity, Fill, Order, OrderUpdate, Status
from replay.backtest.ledger import StreamLedger
from replay.backtest.ledger.holdings import ROUNDING
from replay.times import EARLIEST


class OrderManager:
    def __init__(self, ledger: StreamLedger, start: int) -> None:
        self._ledger, self.now = ledger, start
        self.due_at = EARLIEST
        """An event that is available after this time must wait for scheduled work."""
        self.open_orders, self.order_log = OpenOrders(ledger), OrderLog()
        self.messages: deque[Fill | OrderUpdate] = deque()
        self.listeners: list[Callable[[Activity], object]] = []
        self.reduction_ids: set[int] = set()
        """The open orders by which `set_target_weights` reduces positions."""

    def _publish_message(self, message: Fill | OrderUpdate) -> None:
        self.messages.append(message)
        if self.listeners:
            self._notify_listeners(message)

    def _notify_listeners(self, activity: Activity) -> None:
        for listener in self.listeners:
            listener(activity)

    def close_order(self, order: Order, status: Status, reason: str | None = None) -> None:
        self.open_orders.remove_order(order)
        if order.weight is not None:
            self.reduction_ids.discard(order.id)
        if order.exits:
            order.exits = None
        if sibling := order.sibling:
            order.sibling = sibling.sibling = None
        if reason is None:
            order.status = status
        else:
            self._report_end(order, status, reason)

    def withdraw_order(self, order: Order, reason: str) -> None:
        """Cancel an order that is no longer needed, so that it does not count as unfilled."""
        self.order_log.mark_withdrawn(order)
        self.close_order(order, "cancelled", reason)

    def _report_end(self, order: Order, status: Status, reason: str) -> None:
        order.status, order.reason = status, reason
        self._publish_message(
            OrderUpdate(
                self.now, order.instrument, order.remaining_quantity or None, order.id, status, reason
            )
        )

    def _cancel_spent_exits(self, group: OrderGroup) -> None:
        """An exit never opens a position."""
        position = self._ledger.get_position(group.security).quantity
        for order in list(group.by_id.values()):
            if order.parent_id is not None and -order.side * position <= ROUNDING * abs(order.quantity):
                self.withdraw_order(order, "the position is closed")

    def _refresh_orders(self, security: int) -> None:
        for order in self.open_orders.list_orders(security):
            order.instrument = self._ledger.lookups.get_symbol(security, self.now)
            order.apply_split_factor(
                self._ledger.lookups.get_split_factor(security, order.submitted_at, self.now, self.now)
            )
            current, submitted = (
                self._ledger.lookups.get_multiplier_ratio(security, time, self.now)
                for time in (self.now, order.submitted_at)
            )
            order.apply_multiplier_ratio(current / submitted)
