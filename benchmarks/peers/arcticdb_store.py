"""ArcticDB on LMDB. It keeps no availability times, revisions or flags."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from benchmarks.bench import Bench, Workload
from benchmarks.peers.environment import SendCommand, install_peer, start_driver
from benchmarks.report import ResultRow, SkippedRow

VERSION = "7.4.0"


@dataclass(frozen=True)
class ArcticStore:
    """`method` is "tail" (50 rows) or "read" for one call on each of `symbols`, or "read_batch"."""

    directory: Path
    send_command: SendCommand

    def time_reads(self, method: str, symbols: Sequence[str]) -> float:
        return float(self.send_command(" ".join(["time", method, *symbols])))

    def read_bars(self, method: str, symbols: Sequence[str]) -> pl.DataFrame:
        self.send_command(" ".join(["save", method, *symbols]))
        return pl.read_parquet(self.directory / "result.parquet")


@contextmanager
def _open_store(python: Path, directory: Path, bars: pl.DataFrame) -> Iterator[ArcticStore]:
    stored = bars.drop("timeframe").with_columns(pl.col("ts").cast(pl.Datetime("ns")))
    stored.write_parquet(directory / "bars.parquet")
    with start_driver(python, "arcticdb_driver.py", directory) as send_command:
        yield ArcticStore(directory, send_command)


def measure_workloads(
    bench: Bench, label: str, measure: Callable[[Bench, str, Workload, ArcticStore], Iterator[ResultRow]]
) -> Iterator[ResultRow | SkippedRow]:
    """Yield the rows of `measure` for each workload, or one row with `label` if ArcticDB is unavailable."""
    try:
        python = install_peer("arcticdb", f"arcticdb=={VERSION}", "pyarrow")
    except ChildProcessError as error:
        yield SkippedRow(label, f"skipped: {error}")
        return
    for name, workload in bench.workloads.items():
        with _open_store(python, bench.create_directory(), workload.bars) as store:
            yield from measure(bench, name, workload, store)
