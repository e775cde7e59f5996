"""Monthly momentum: hold the members of a ranked universe that rose most, in equal parts.

ingest universe liquid --top 100
python examples/momentum.py 2020-01-01 2024-01-01 --universe liquid
"""

from datetime import date

import cyclopts
import polars as pl

import replay
from replay.backtest import Orders


def select_top_gainers(stream: replay.Stream, universe: str, days: int, count: int) -> list[str]:
    """Rank today's members by return, from the bars and corporate actions known at the stream's clock."""
    bars = stream.read("bar", universe=universe, timeframe="1d", last=days + 1, adjust="all")
    returns = bars.group_by("instrument").agg(
        gain=pl.col("close").last() / pl.col("close").first(), bars=pl.len()
    )
    ranked = returns.filter(pl.col("bars") > days).sort("gain", "instrument", descending=[True, False])
    return ranked["instrument"].head(count).to_list()


def main(
    start: date,
    end: date,
    *,
    universe: str,
    days: int = 60,
    count: int = 10,
    lake: str = "lake",
    out: str = "momentum",
) -> None:
    months = pl.date_range(start.replace(day=1), end, "1mo", eager=True)
    # By noon UTC the month's universe has taken effect in New York too, and its session is still to open.
    timers = [replay.at(f"{month}T12:00Z") for month in months]
    stream = replay.Lake(lake).stream(start, end, kinds="universe", timers=timers)
    orders = Orders(stream)
    for event in stream:
        if isinstance(event, replay.Timer):
            orders.rebalance(dict.fromkeys(select_top_gainers(stream, universe, days, count), 1 / count))

    result = orders.backtest(fill="next-open", timeframes="1d", fee_bps=5, haircut=0.3)
    result.write(out)
    print(result)


if __name__ == "__main__":
    cyclopts.run(main)
