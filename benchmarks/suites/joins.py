"""`join_as_of` of rows at random times, beside DuckDB's `ASOF JOIN`, which ignores corrections."""

from collections.abc import Iterator

import duckdb
import numpy as np
import polars as pl
from polars.testing import assert_series_equal

import replay
from benchmarks.bench import Bench, Workload
from benchmarks.report import ResultRow, at_least, to_rate
from benchmarks.timing import make_trial
from benchmarks.workloads import START_NS, make_instrument_names

ROW_COUNT = 1_000_000
_QUERY = """
    SELECT rows.index, rows.time, rows.instrument, bars.close FROM rows
    ASOF LEFT JOIN read_parquet($path) AS bars
    ON rows.instrument = bars.instrument AND rows.time >= bars.available_at
"""


def run(bench: Bench) -> Iterator[ResultRow]:
    for name, workload in bench.workloads.items():
        yield _measure_workload(bench, name, workload)


def _measure_workload(bench: Bench, name: str, workload: Workload) -> ResultRow:
    shape, random, row_count = workload.shape, np.random.default_rng(0), round(ROW_COUNT * bench.scale)
    times = START_NS + random.integers(0, shape.bars_per_instrument * shape.bar_ns, row_count)
    names = make_instrument_names(shape.instruments).gather(random.integers(0, shape.instruments, row_count))
    rows = pl.DataFrame({"time": times, "instrument": names}).with_row_index()
    path = bench.create_directory() / "bars.parquet"
    workload.bars.with_columns(available_at=pl.col("ts") + shape.bar_ns).write_parquet(path)

    def join_lake() -> pl.DataFrame:
        return replay.Lake(workload.lake).join_as_of(rows, "bar", timeframe=shape.timeframe, columns="close")

    def join_parquet() -> pl.DataFrame:
        """Return the rows in any order, which spares DuckDB a sort."""
        with duckdb.connect() as connection:
            return connection.register("rows", rows).sql(_QUERY, params={"path": str(path)}).pl()

    assert_series_equal(join_lake()["close"], join_parquet().sort("index")["close"], check_exact=True)
    ours, peer = bench.time_trials(make_trial(join_lake), make_trial(join_parquet))
    against_duckdb = at_least(2), to_rate(row_count, peer), "DuckDB `ASOF JOIN`"
    return ResultRow(f"`join_as_of`, {name}", to_rate(row_count, ours), *against_duckdb)
