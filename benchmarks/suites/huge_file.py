"""A day of trades sorted by ticker, as Polygon publishes it, beside Polars converting it to Parquet."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import replay
from benchmarks.bench import Bench
from benchmarks.equality import require_equal
from benchmarks.processes import with_peak_memory
from benchmarks.report import ResultRow, at_least, at_most, to_memory, to_rate
from benchmarks.timing import time_call
from ingest.sources.files import import_files
from replay.times import HOUR, to_ns

TRADES = 30_000_000
TICKERS = 1_000
OPEN_NS = to_ns("2024-01-02T14:30:00Z")
SESSION_NS = 13 * HOUR // 2
MAX_REPEATS = 2

_CONDITIONS = pl.Series([None, "37", "12,37", "14,37,41"])


def run(bench: Bench) -> Iterator[ResultRow]:
    directory = bench.create_directory()
    source, lake, converted = directory / "trades.csv", directory / "lake", directory / "trades.parquet"
    count = write_trades(source, round(TRADES * bench.scale))
    ours, polars, peak = [], [], 0
    # Each side has a new process, so that neither inherits the other's heap.
    for _ in range(min(bench.repeats, MAX_REPEATS)):
        shutil.rmtree(lake, ignore_errors=True)
        seconds, peak_bytes = with_peak_memory(partial(_time_ingest, source, lake))
        ours.append(seconds)
        peak = max(peak, peak_bytes)
        polars.append(with_peak_memory(partial(_time_conversion, source, converted))[0])
    require_equal(_hash_lake(lake), _hash_file(converted), "the count and hash of the trades")
    shutil.rmtree(directory)

    measure = f"`ingest files`, {count / 1e6:.3g} million trades sorted by ticker"
    yield ResultRow(
        measure, to_rate(count, min(ours)), at_least(0.25), to_rate(count, min(polars)), "Polars to Parquet"
    )
    yield ResultRow("memory of that ingest", to_memory(peak), at_most(1_500, absolute=True))


def write_trades(path: Path, trades: int) -> int:
    """Write trades with a Zipf distribution over tickers, and return the row count."""
    random = np.random.default_rng(1)
    activity = random.permutation(1 / np.arange(1, TICKERS + 1))
    counts = random.multinomial(trades, activity / activity.sum())
    with path.open("wb") as file:
        for number, count in enumerate(counts):
            received = OPEN_NS + np.sort(random.integers(0, SESSION_NS, count))
            columns = {
                "ticker": pl.Series([f"T{number:04}"]).new_from_index(0, count),
                "conditions": _CONDITIONS.gather(random.integers(0, len(_CONDITIONS), count)),
                "correction": np.zeros(count, np.int64),
                "exchange": random.integers(1, 22, count),
                "id": np.arange(count),
                "participant_timestamp": received - random.integers(10**4, 10**6, count),
                "price": (100 * np.exp(random.normal(0, 1e-4, count).cumsum())).round(2),
                "sequence_number": random.integers(1, 50, count).cumsum(),
                "sip_timestamp": received,
                "size": random.geometric(0.01, count),
                "tape": np.full(count, 3),
                "trf_id": np.zeros(count, np.int64),
                "trf_timestamp": np.zeros(count, np.int64),
            }
            pl.DataFrame(columns).write_csv(file, include_header=number == 0)
    return int(counts.sum())


def _time_ingest(source: Path, lake: Path) -> float:
    # Both sides leave out their imports, and ours would load these on first use.
    import duckdb  # noqa: F401
    import exchange_calendars  # noqa: F401

    return time_call(lambda: import_files(lake, source))


def _time_conversion(source: Path, target: Path) -> float:
    rows = pl.scan_csv(source, schema_overrides={"conditions": pl.String, "price": pl.Float64})
    return time_call(lambda: rows.sink_parquet(target))


def _hash_rows(rows: pl.LazyFrame) -> tuple[int, int]:
    """Return the row count and a sum of hashes, which is independent of the order."""
    hashes = pl.struct(pl.all()).hash() // 2**32
    return rows.select(pl.len(), hashes.sum().alias("hash")).collect(engine="streaming").row(0)


def _hash_file(path: Path) -> tuple[int, int]:
    return _hash_rows(
        pl.scan_parquet(path).select(
            available_at="sip_timestamp",
            instrument="US:" + pl.col("ticker"),
            ts="participant_timestamp",
            price="price",
            size=pl.col("size").cast(pl.Float64),
            conditions="conditions",
        )
    )


def _hash_lake(lake: Path) -> tuple[int, int]:
    names = ["available_at", "instrument", "ts", "price", "size", "conditions"]
    batches = replay.Lake(lake).stream(start=OPEN_NS - HOUR, end=OPEN_NS + SESSION_NS).batches()
    parts = [_hash_rows(batch.get_rows("trade").to_frame(names).lazy()) for batch in batches]
    return sum(count for count, _ in parts), sum(hashes for _, hashes in parts)
