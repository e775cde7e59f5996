"""Indexes the open orders, so that most events need no matching."""

import math
from dataclasses import dataclass, field
from operator import attrgetter

from replay.backtest.broker.orders import Order
from replay.backtest.ledger import StreamLedger
from replay.events import Bar, Event, Quote, Trade
from replay.reference.validity import NEVER

type IdleRange = tuple[float, float, int]
"""The prices between which, and the time before which, no open order of a symbol can change."""


@dataclass(slots=True)
class OrderGroup:
    """The open orders of one security, oldest first."""

    security: int
    symbols: list[str]
    created_at: int
    """When the first order for the security was submitted."""
    by_id: dict[int, Order] = field(default_factory=dict)
    review_at: int = NEVER


class OpenOrders:
    def __init__(self, ledger: StreamLedger) -> None:
        self._ledger = ledger
        self.groups: dict[int, OrderGroup] = {}
        self.watched: dict[str, int] = {}
        """For each symbol with open orders, the number of securities that have them."""
        self.idle_ranges: dict[str, IdleRange] = {}

    def list_orders(self, security: int | None = None) -> list[Order]:
        if security is not None:
            return list(group.by_id.values()) if (group := self.groups.get(security)) else []
        orders = (order for group in self.groups.values() for order in group.by_id.values())
        return sorted(orders, key=attrgetter("id"))

    def add_order(self, order: Order) -> OrderGroup:
        if (group := self.groups.get(security := order.security)) is None:
            symbols = self._ledger.lookups.list_symbols(security)
            group = self.groups[security] = OrderGroup(security, symbols, order.submitted_at)
        if not group.by_id:
            for symbol in group.symbols:
                self.watched[symbol] = self.watched.get(symbol, 0) + 1
        group.by_id[order.id] = order
        if self.idle_ranges:
            self.clear_idle_ranges(group)
        return group

    def remove_order(self, order: Order) -> None:
        group = self.groups[order.security]
        del group.by_id[order.id]
        if not group.by_id:
            for symbol in group.symbols:
                if count := self.watched.pop(symbol) - 1:
                    self.watched[symbol] = count

    def reindex_group(self, group: OrderGroup) -> None:
        """Update `group` after a rename."""
        for order in (orders := sorted(group.by_id.values(), key=attrgetter("id"))):
            self.remove_order(order)
        group.symbols = self._ledger.lookups.list_symbols(group.security)
        for order in orders:
            self.add_order(order)

    def clear_idle_ranges(self, group: OrderGroup) -> None:
        for symbol in group.symbols:
            self.idle_ranges.pop(symbol, None)

    def set_idle_range(self, symbol: str, orders: list[Order]) -> None:
        """Record the range of `orders`, each of which waits for the price to reach its stop or its limit."""
        low, high = -math.inf, math.inf
        for order in orders:
            is_stop = order.stop_price is not None and not order.is_triggered
            if (price := order.stop_price if is_stop else order.limit_price) is None:
                return
            if is_stop == (order.quantity > 0):
                high = min(high, price)
            else:
                low = max(low, price)
        if self.watched[symbol] == 1:
            self.idle_ranges[symbol] = low, high, min(order.ends_at for order in orders)


def is_idle(event: Event, idle_range: IdleRange) -> bool:
    """Return True only if `event` cannot change the orders of `idle_range`."""
    low, high, until = idle_range
    if event.available_at >= until:
        return False
    if type(event) is Bar:
        return event.low > low and event.high < high
    if type(event) is Trade:
        return low < event.price < high
    if type(event) is Quote and event.bid is not None and event.ask is not None:
        return low < event.bid < high and low < event.ask < high
    return False
