"""Both sides of the tape suite. A process that measures memory imports only this."""

from collections.abc import Callable
from pathlib import Path

import polars as pl

from replay.backtest import backtest


def run_backtest(directory: Path, start: int, end: int) -> pl.DataFrame:
    """Run the whole backtest, including the accounts and equity curve that the script omits."""
    return backtest(directory / "lake", directory / "orders.parquet", start=start, end=end, cash=1e9).fills


def run_peer_script(directory: Path) -> pl.DataFrame:
    trades = (
        pl.scan_parquet(directory / "plain").select("instrument", "price", fill_time="ts").sort("fill_time")
    )
    orders = pl.scan_parquet(directory / "orders.parquet").rename({"time": "order_time"}).sort("order_time")
    fills = orders.join_asof(
        trades,
        left_on="order_time",
        right_on="fill_time",
        by="instrument",
        strategy="forward",
        allow_exact_matches=False,
        check_sortedness=False,
    )
    return fills.drop_nulls("price").collect()


def count_fills(run_side: Callable[[], pl.DataFrame]) -> int:
    return len(run_side())
