"""A moving-average crossover with a stop, for history and live.

replay run examples/crossover.py:trade_crossover --from 2024-01-01 --to 2024-01-04 --kind bar --out run
replay run examples/crossover.py:trade_crossover --from now --follow --kind bar --out paper
"""

import numpy as np

import replay


def trade_crossover(
    broker: replay.SimulatedBroker, fast: int = 20, slow: int = 120, stop: float = 0.01, weight: float = 0.1
) -> None:
    """Buy `weight` of equity when the fast average crosses above the slow one.

    Sell when it crosses back, or at a loss of `stop`.
    """
    for event in broker:
        # A correction of an earlier bar is already in the window, and is no new signal.
        if not isinstance(event, replay.Bar) or event.revision:
            continue
        closes = broker.stream.get_window(event.instrument, "close", slow + 1, event.timeframe)
        if len(closes) <= slow:
            continue
        # `talib.SMA(closes, fast)` would take the same array.
        was_above = np.mean(closes[-fast - 1 : -1]) > np.mean(closes[:-1])
        is_above = np.mean(closes[-fast:]) > np.mean(closes[1:])
        if was_above == is_above:
            continue
        quantity = broker.get_position(event.instrument).quantity
        orders = broker.get_open_orders(event.instrument)
        if is_above and not quantity and not orders:
            size = round(weight * broker.equity / event.close, 6)
            broker.submit_order(event.instrument, size, stop_loss=(1 - stop) * event.close)
        elif not is_above and quantity > 0 and not any(order.is_market for order in orders):
            # The cancellation of the stop and the sale both count from the next bar.
            for order in orders:
                broker.cancel_order(order)
            broker.submit_order(event.instrument, -quantity)
