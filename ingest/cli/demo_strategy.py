"""The strategy that `ingest demo` runs."""

import replay

TIMERS = [replay.every("2h")]


def trade_trend(broker: replay.SimulatedBroker, bar_count: int = 120) -> None:
    """At each timer, buy what is above its average and not yet held, with a stop and a target."""
    for event in broker:
        if event.kind != "timer":
            continue
        for instrument in ("SIM:ACME", "SIM:BTC", "SIM:ETH"):
            closes = broker.stream.get_window(instrument, "close", bar_count)
            price = closes[-1]
            if price > closes.mean() and not broker.get_position(instrument).quantity:
                quantity = round(0.1 * broker.equity / price, 2)
                broker.submit_order(instrument, quantity, stop_loss=0.99 * price, take_profit=1.015 * price)
