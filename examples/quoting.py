"""A market maker that keeps one bid and one offer resting, for history and live.

replay run examples/quoting.py:quote_both_sides --from 2024-01-01 --to 2024-01-04 --kind quote --out run
replay run examples/quoting.py:quote_both_sides --from now --follow --kind quote --out paper
"""

import replay


async def quote_both_sides(
    broker: replay.SimulatedBroker,
    instrument: str = "SIM:ETH",
    size: float = 1.0,
    spread_bps: float = 10.0,
    max_position: float = 5.0,
) -> None:
    """Quote `spread_bps` wide around the mid price, shifted against the position so that it shrinks."""
    orders: dict[int, replay.Order] = {}
    async for event in broker:
        if not isinstance(event, replay.Quote) or event.instrument != instrument:
            continue
        if event.bid is None or event.ask is None:
            continue
        position = broker.get_position(instrument).quantity
        mid = (event.bid + event.ask) / 2
        half_spread = mid * spread_bps / 20_000
        center = mid - half_spread * position / max_position
        for side in (1, -1):
            price = round(center - side * half_spread, 2)
            if (order := orders.get(side)) and order.status == "open":
                # An order can fill until its cancellation takes effect, so a later quote replaces it.
                if abs(order.limit_price - price) > half_spread:
                    broker.cancel_order(order)
            elif side * position + size <= max_position:
                orders[side] = broker.submit_order(instrument, side * size, limit_price=price)
