"""Build a training set: each index member at each month's end, with three features and a label.

The lake needs daily bars, a universe, fundamentals, and a kind of your own with the field `score`:

    ingest define-kind signal --field score:float
    python examples/training_set.py 2015-01-01 2024-01-01 --universe sp500
"""

from datetime import date

import cyclopts
import polars as pl

import replay


def main(
    start: date,
    end: date,
    *,
    universe: str,
    days: int = 252,
    metric: str = "EarningsPerShareDiluted",
    signal: str = "signal",
    lake: str = "lake",
    out: str = "training_set.parquet",
) -> None:
    reader = replay.Lake(lake)
    rows = reader.build_panel(start, end, every="1mo", universe=universe)

    # Every feature is in the shares of the row's own time, so their ratios are valid.
    rows = reader.join_as_of(rows, "bar", timeframe="1d", columns="close", adjust="all", max_age="1w")
    rows = reader.join_as_of(
        rows, "bar", timeframe="1d", columns={"close": "past"}, adjust="all", offset=days
    )
    rows = reader.join_as_of(
        rows, "fundamental", metric=metric, period="ttm", columns={"value": "eps"}, adjust="splits"
    )
    rows = reader.join_as_of(rows, signal, columns="score", max_age="1mo")
    rows = rows.with_columns(
        momentum=pl.col("close") / pl.col("past") - 1, earnings_yield=pl.col("eps") / pl.col("close")
    )

    # To fit a model at some time, keep the rows whose `label_available_at` is not after it.
    rows = reader.join_forward_returns(rows, horizon="1mo", timeframe="1d", as_of="now")
    rows.drop("past").write_parquet(out)
    print(f"wrote {len(rows):,} rows to {out}, {rows['forward_return'].count():,} of them with a label")


if __name__ == "__main__":
    cyclopts.run(main)
