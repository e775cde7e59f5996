"""Converts a user's in-memory table to a Polars frame."""

import re
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from replay.errors import InputError

_FRACTIONAL_HOUR_OFFSET = re.compile(r"[+-][0-9]{2}:?(?!00)[0-9]{2}")


def to_polars_frame(table: Any, label: str, *, keep_midnights: bool = False) -> pl.DataFrame:
    """Return `table` as a Polars frame, with a pandas index that is named or holds times as columns.

    `label` names the argument in errors. `convert_offset_zone` describes `keep_midnights`.
    """
    try:
        if type(table).__module__.partition(".")[0] == "pandas" and table.ndim == 2:
            if table.index.dtype.kind == "M" and table.index.name is None:
                table = table.rename_axis("__index_level_0__")
            table = table.reset_index() if any(table.index.names) else table
            table = pa.Table.from_pandas(table.rename(columns=str), preserve_index=False)
        if isinstance(table, pa.Table | pa.RecordBatch | pa.RecordBatchReader):
            table = pa.table(table)
            columns = [convert_offset_zone(column, keep_midnights=keep_midnights) for column in table.columns]
            table = pa.table(columns, table.column_names)
        return table.collect() if isinstance(table, pl.LazyFrame) else pl.DataFrame(table)
    except (TypeError, ValueError, pa.ArrowException, pl.exceptions.PolarsError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{label} must be a Polars, pandas or Arrow frame: {reason}") from None


def convert_offset_zone(column: pa.Array | pa.ChunkedArray, *, keep_midnights: bool) -> Any:
    """Return `column`, converted to UTC if it holds times in a zone such as +05:30, which Polars lacks.

    With `keep_midnights`, a column of local midnights becomes ISO 8601 text, since they can stand for dates.
    """
    dtype = column.type
    if not (pa.types.is_timestamp(dtype) and _FRACTIONAL_HOUR_OFFSET.fullmatch(dtype.tz or "")):
        return column
    if keep_midnights and column.equals(pc.floor_temporal(column, unit="day")):
        return pc.strftime(column, f"%Y-%m-%dT00:00:00{dtype.tz}")
    return column.cast(pa.timestamp(dtype.unit, "UTC"))
