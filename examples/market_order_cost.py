"""Measures what a market order costs, by its size: its average price against the midpoint, in basis points.

python examples/market_order_cost.py LAKE INSTRUMENT START END SIZE...
"""

import sys
from collections.abc import Sequence

import numpy as np
import polars as pl

import replay


def measure_costs(stream: replay.Stream, order_sizes: Sequence[float]) -> pl.DataFrame:
    """Return the mean and the highest cost of a buy of each size, over the books that could fill it."""
    quantities, costs = np.array(order_sizes), []
    for book in stream.iter_books():
        if book.best_bid is None or book.best_ask is None:
            continue
        prices, sizes = book.get_side("ask", None)
        depths, values = np.append(0, sizes.cumsum()), np.append(0, (prices * sizes).cumsum())
        average_prices = np.interp(quantities, depths, values, right=np.nan) / quantities
        costs.append(10_000 * (average_prices / ((book.best_bid + book.best_ask) / 2) - 1))
    frame = pl.DataFrame({"size": np.tile(quantities, len(costs)), "cost": np.ravel(costs)}, nan_to_null=True)
    cost = pl.col("cost")
    return frame.group_by("size", maintain_order=True).agg(
        mean_bps=cost.mean().round(2), max_bps=cost.max().round(2), fillable=cost.is_not_null().mean()
    )


if __name__ == "__main__":
    lake, instrument, start, end, *sizes = sys.argv[1:]
    stream = replay.Lake(lake).stream(start, end, kinds="book", instruments=instrument)
    print(measure_costs(stream, list(map(float, sizes))).write_csv(), end="")
