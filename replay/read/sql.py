"""SQL over what was known at one moment."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow.fs import LocalFileSystem

from replay.arrays import Mask
from replay.columnar.rows import Rows
from replay.errors import InputError, ReplayError
from replay.kinds import Kind, PartitionKey, to_output_frame
from replay.lake.files import DataFile, RowGroup
from replay.read.frames import build_result_schema, get_result_columns, iter_row_groups, read_result_frame
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.times import DAY, to_text

# Files and Python variables would bypass `as_of`.
_SETTINGS = """
    SET TimeZone = 'UTC';
    SET enable_external_access = false;
    SET python_enable_replacements = false;
    SET enable_progress_bar = false;
    SET lock_configuration = true;
"""
# DuckDB lacks these for zoned nanosecond times. Each macro passes other types to the function that it hides.
_TIME_FUNCTIONS = """
    CREATE TEMP MACRO epoch_ms(t TIMESTAMPTZ_NS) AS epoch_ns(t) // 1_000_000,
        (t) AS system.main.epoch_ms(t);
    CREATE TEMP MACRO epoch_us(t TIMESTAMPTZ_NS) AS epoch_ns(t) // 1_000,
        (t) AS system.main.epoch_us(t);
    CREATE TEMP MACRO "-"(a TIMESTAMPTZ_NS, b TIMESTAMPTZ_NS)
        AS system.main."-"(a::TIMESTAMP_NS, b::TIMESTAMP_NS),
        (a DATE, b DATE) AS system.main."-"(a, b), (a, b) AS system.main."-"(a, b), (a) AS system.main."-"(a);
"""
_CLOCKS = {
    "TIMESTAMPTZ_NS": ("now", "get_current_timestamp", "transaction_timestamp"),
    "TIMESTAMP": ("current_localtimestamp",),
    "DATE": ("current_date", "today"),
}
# A PIVOT is parsed into several statements.
_QUERIES = (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN, duckdb.StatementType.MULTI)
_POLL_SECONDS = 0.05
_INTERVAL = np.dtype([("months", np.int32), ("days", np.int32), ("ns", np.int64)])
CHUNK_ROWS = 500_000


def run_query(snapshot: ReadSnapshot, sql: str, selection: Selection, as_of: int) -> pl.DataFrame:
    tables = {name: _KindDataset(snapshot, kind, selection, as_of) for name, kind in snapshot.kinds.items()}
    with duckdb.connect() as database:
        database.execute(_SETTINGS + _TIME_FUNCTIONS + _build_clock_macros(as_of))
        for name, table in tables.items():
            database.register(name, table)
        # A statement that holds a PIVOT has no distinguishing statement type.
        database.execute("BEGIN TRANSACTION READ ONLY")
        try:
            result = _execute_interruptibly(database, sql)
        except (duckdb.Error, OSError) as error:
            cause = next((table.error for table in tables.values() if table.error), None)
            raise cause or InputError(f"SQL: {' '.join(str(error).split('\n\nLINE')[0].split())}") from None
    return pl.DataFrame(map(_to_series, _deduplicate_names(result.column_names), result.columns))


def _execute_query(database: duckdb.DuckDBPyConnection, sql: str) -> pa.Table:
    statements = database.extract_statements(sql)
    is_query = len(statements) == 1 and statements[0].type in _QUERIES
    if not is_query or (relation := database.sql(sql)) is None:
        raise InputError("SQL: give one SELECT query")
    return relation.to_arrow_table()


def _execute_interruptibly(database: duckdb.DuckDBPyConnection, sql: str) -> pa.Table:
    """Run `sql` on a worker thread, since DuckDB blocks signal handlers on its calling thread."""
    with ThreadPoolExecutor(1, "sql") as executor:
        future = executor.submit(_execute_query, database, sql)
        try:
            return future.result()
        finally:
            # DuckDB discards an interrupt that arrives before a statement starts.
            while not future.done():
                database.interrupt()
                wait([future], _POLL_SECONDS)


def _build_clock_macros(as_of: int) -> str:
    """Return macros that make `now()` equal `as_of`, so that a query has one result live and in replay."""
    return "".join(
        f"CREATE TEMP MACRO {name}() AS '{to_text(as_of)}'::TIMESTAMPTZ_NS::{data_type};"
        for data_type, names in _CLOCKS.items()
        for name in names
    )


def _deduplicate_names(names: list[str]) -> list[str]:
    """Return `names` with a suffix on each duplicate, as from a join: the second `ts` becomes `ts_1`."""
    used_names, distinct = set(names), list[str]()
    for name in names:
        if name in distinct:
            candidates = (f"{name}_{count}" for count in range(1, len(names) + 1))
            name = next(new for new in candidates if new not in used_names)
            used_names.add(name)
        distinct.append(name)
    return distinct


def _build_column_error(name: str) -> InputError:
    return InputError(f"SQL: a result cannot hold the column {name!r}; cast it to VARCHAR")


def _contains_binary(data_type: pa.DataType) -> bool:
    if isinstance(data_type, pa.BaseExtensionType):
        return _contains_binary(data_type.storage_type)
    children = (data_type.field(index).type for index in range(data_type.num_fields))
    return pa.types.is_binary(data_type) or any(map(_contains_binary, children))


def _to_series(name: str, column: pa.ChunkedArray) -> pl.Series:
    if _contains_binary(column.type):
        raise _build_column_error(name)
    if pa.types.is_interval(column.type):
        return _convert_intervals(name, column.combine_chunks())
    try:
        if pa.types.is_timestamp(column.type):
            column = column.cast(pa.timestamp("ns", column.type.tz))
        series = pl.Series(name, column)
    except pa.ArrowInvalid, pl.exceptions.PolarsError, pl.exceptions.PanicException:
        raise _build_column_error(name) from None
    if series.dtype == pl.Decimal(38, 0):
        # DuckDB returns a sum of integers in this type.
        integers = series.cast(pl.Int64, strict=False)
        return integers if integers.null_count() == series.null_count() else series
    return series


def _convert_intervals(name: str, intervals: pa.Array) -> pl.Series:
    parts = np.frombuffer(intervals.buffers()[1] or b"", _INTERVAL, intervals.offset + len(intervals))
    frame = pl.DataFrame(parts[intervals.offset :]).cast(pl.Int128)
    # DuckDB too counts a month as 30 days when it converts an interval to a duration.
    ns = (pl.col("months") * 30 + pl.col("days")) * DAY + pl.col("ns")
    lengths = frame.select(pl.when(pl.Series(intervals.is_valid())).then(ns)).to_series()
    if (lengths.abs() >= 2**63).any():
        raise _build_column_error(name)
    return lengths.cast(pl.Int64).cast(pl.Duration("ns")).alias(name)


class _KindDataset(ds.Dataset):  # type: ignore[misc]
    """A kind as a table that DuckDB scans lazily, in the order of `read`, one range of `ts` at a time.

    DuckDB calls `scanner` with the columns and the filter of each reference in a query.
    """

    def __init__(self, snapshot: ReadSnapshot, kind: Kind, selection: Selection, as_of: int) -> None:
        self._snapshot, self._kind, self._as_of = snapshot, kind, as_of
        self._selection = replace(selection, kinds=frozenset([kind.name]))
        self.error: ReplayError | None = None
        """The exception that stopped a scan. DuckDB propagates only its message."""

    @property
    def schema(self) -> pa.Schema:
        return _get_arrow_schema(tuple(get_result_columns(self._kind)))

    def scanner(self, columns: list[str] | None = None, filter: ds.Expression | None = None) -> _Scanner:
        selected = columns or self.schema.names
        return _Scanner(pa.schema(map(self.schema.field, selected)), self._iter_batches(selected, filter))

    def _iter_batches(self, columns: list[str], predicate: ds.Expression | None) -> Iterator[pa.RecordBatch]:
        filtered = [name for name in self.schema.names if predicate is not None and name in str(predicate)]
        stored_names = dict(zip(self.schema.names, get_result_columns(self._kind), strict=True))
        needed = [stored_names[name] for name in dict.fromkeys([*columns, *filtered])]
        condition = None if predicate is None else _PushdownCondition(predicate, self.schema)
        try:
            for selection in self._split_selection(replace(self._selection, condition=condition)):
                frame = read_result_frame(self._snapshot, self._kind, selection, self._as_of, needed)
                table = _to_arrow_table(frame)
                matching = table if predicate is None else table.filter(predicate)
                yield from matching.select(columns).to_batches()
        except ReplayError as error:
            self.error = error
            raise

    def _split_selection(self, selection: Selection) -> list[Selection]:
        """Split `selection` into ranges of `ts` in which row groups of about `CHUNK_ROWS` rows start."""
        groups = iter_row_groups(self._snapshot, selection, self._as_of) if self._kind.is_ts_fixed else ()
        starts, row_count = [selection.first_ts], 0
        for first_ts, rows in sorted((group.first_ts, group.weight) for group in groups):
            if row_count >= CHUNK_ROWS and first_ts > starts[-1]:
                starts.append(first_ts)
                row_count = 0
            row_count += rows
        bounds = pairwise([*starts, selection.last_ts + 1])
        return [replace(selection, first_ts=first, last_ts=stop - 1) for first, stop in bounds]


def _to_arrow_table(frame: pl.DataFrame) -> pa.Table:
    return to_output_frame(frame).to_arrow(compat_level=pl.CompatLevel.oldest())


@cache
def _get_arrow_schema(columns: tuple[str, ...]) -> pa.Schema:
    return _to_arrow_table(build_result_schema(columns).to_frame()).schema


@dataclass(frozen=True)
class _Scanner:
    schema: pa.Schema
    batches: Iterator[pa.RecordBatch]

    def to_reader(self) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(self.schema, self.batches)


class _PushdownCondition:
    """Skips the parts whose instruments and timeframe, which no revision changes, cannot match a filter."""

    def __init__(self, predicate: ds.Expression, schema: pa.Schema) -> None:
        self._predicate, self._schema = predicate, schema
        self._is_satisfiable = cache(self._evaluate_bounds)

    def can_match(self, partition: PartitionKey, part: DataFile | RowGroup) -> bool:
        return self._is_satisfiable(partition.timeframe, part.first_instrument, part.last_instrument)

    def _evaluate_bounds(self, timeframe: str, first: str, last: str) -> bool:
        instrument, to_scalar = ds.field("instrument"), partial(pa.scalar, type=pa.large_string())
        guarantee = (instrument >= to_scalar(first)) & (instrument <= to_scalar(last))
        if timeframe:
            guarantee &= ds.field("timeframe") == to_scalar(timeframe)
        # Arrow evaluates a filter against a fragment's partition expression without opening its file.
        dataset = ds.FileSystemDataset.from_paths(
            ["unused"], self._schema, ds.ParquetFileFormat(), LocalFileSystem(), partitions=[guarantee]
        )
        return any(True for _ in dataset.get_fragments(self._predicate))

    def compute_mask(self, partition: PartitionKey, rows: Rows) -> Mask:
        return np.ones(len(rows), np.bool_)
