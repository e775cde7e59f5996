"""A stream with an account attached: orders fill while the strategy's loop runs."""

from replay.backtest.broker.broker import SimulatedBroker
from replay.backtest.broker.orders import Activity, CancelRequest, Fill, Order, OrderRequest, OrderUpdate
from replay.backtest.ledger import Position

__all__ = [
    "Activity",
    "CancelRequest",
    "Fill",
    "Order",
    "OrderRequest",
    "OrderUpdate",
    "Position",
    "SimulatedBroker",
]
