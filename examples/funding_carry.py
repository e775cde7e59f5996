"""Funding carry: short the perpetuals that pay most, and hedge each with the same symbol's spot.

python examples/funding_carry.py 2024-01-01 2024-07-01 --perpetuals BINANCEUSDM --spot BINANCE
"""

from collections import Counter

import cyclopts

import replay
from replay.backtest import Orders

TWO_DAYS_NS = 2 * 86_400 * 10**9


def main(
    start: str,
    end: str,
    *,
    perpetuals: str = "BINANCEUSDM",
    spot: str = "BINANCE",
    count: int = 3,
    least_daily_rate: float = 0.0003,
    lake: str = "lake",
    out: str = "funding-carry",
) -> None:
    # Midnight's settlement is published five minutes later.
    daily = replay.every("1d", offset="10m")
    stream = replay.Lake(lake).stream(
        start, end, kinds="funding", instruments=f"{perpetuals}:*", revisions=False, timers=[daily]
    )
    orders, paid = Orders(stream), Counter[str]()
    for event in stream:
        if isinstance(event, replay.Funding):
            paid[event.instrument] += event.rate
        elif isinstance(event, replay.Timer):
            recent = stream.read("bar", instruments=f"{spot}:*", start=stream.now - TWO_DAYS_NS)
            trading = set(recent["instrument"])
            pairs = [
                (name, hedge)
                for name, rate in paid.most_common()
                if rate >= least_daily_rate and (hedge := f"{spot}:{name.partition(':')[2]}") in trading
            ]
            leg = 0.5 / count
            shorts = {name: -leg for name, _ in pairs[:count]}
            orders.rebalance(shorts | {hedge: leg for _, hedge in pairs[:count]})
            paid.clear()

    result = orders.backtest(fill="next-open", fee_bps=2)
    result.write(out)
    print(result)


if __name__ == "__main__":
    cyclopts.run(main)
