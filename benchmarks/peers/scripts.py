"""Plain Polars and pyarrow scripts over one zstd Parquet file per instrument."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq


class PeerBar(NamedTuple):
    available_at: int
    instrument: str
    ts: int
    open: float
    high: float
    low: float
    close: float
    volume: float


def with_available_at(bars: pl.DataFrame, bar_ns: int) -> pl.DataFrame:
    """Return the fields of `PeerBar`, with each bar available at its close."""
    return bars.with_columns(available_at=pl.col("ts") + bar_ns).select(PeerBar._fields)


def split_by_instrument(bars: pl.DataFrame) -> list[pl.DataFrame]:
    """Return each file's rows, without the derivable columns that would slow the script down."""
    return bars.drop("timeframe").partition_by("instrument")


def write_with_polars(parts: Iterable[pl.DataFrame], directory: Path) -> None:
    for number, part in enumerate(parts):
        part.write_parquet(directory / f"{number:04}.parquet", compression="zstd")


def write_with_pyarrow(parts: Iterable[pa.Table], directory: Path) -> None:
    for number, part in enumerate(parts):
        pq.write_table(part, directory / f"{number:04}.parquet", compression="zstd")


def read_sorted_bars(directory: Path, bar_ns: int) -> pl.DataFrame:
    # The files are in instrument order, so a stable sort on one key will do. It is faster than two keys.
    bars = pl.scan_parquet(directory / "*.parquet").collect().sort("ts", maintain_order=True)
    return with_available_at(bars, bar_ns)


def iter_events(directory: Path, bar_ns: int) -> Iterator[PeerBar]:
    return map(PeerBar._make, read_sorted_bars(directory, bar_ns).iter_rows())


def aggregate_bars(source: Path, timeframes: Iterable[str], directory: Path) -> None:
    """Write one file per timeframe, each from one `group_by` pass."""
    bars = pl.read_parquet(source)
    for timeframe in timeframes:
        bucket = pl.col("ts").cast(pl.Datetime("ns")).dt.truncate(timeframe).cast(pl.Int64)
        bars.group_by("instrument", bucket).agg(
            pl.col("open").first(),
            pl.col("high").max(),
            pl.col("low").min(),
            pl.col("close").last(),
            pl.col("volume").sum(),
            parts=pl.len(),
        ).write_parquet(directory / f"{timeframe}.parquet", compression="zstd")
