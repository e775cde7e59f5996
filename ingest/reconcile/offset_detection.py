"""Finds an import's rows stored at other times, as an earlier import in the wrong time zone leaves them."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from ingest.reconcile.rewrite import compute_spans, load_imported_rows
from ingest.transaction.spans import compute_series_order
from ingest.transaction.transaction import Transaction
from replay.arrays import Ints, mark_run_starts
from replay.columnar.rows import Rows
from replay.kinds import Kind, PartitionKey
from replay.times import DAY, HOUR, MINUTE

MAX_ZONE_OFFSET_NS = 26 * HOUR
"""The largest difference between two time zones."""
MAX_SHIFTED_ROWS = 5
FILE_SERIES_KEY = ["file", "instrument"]

_BOUNDARY_KEY = [*FILE_SERIES_KEY, "boundary"]
_BOUNDARY_ROWS = 48
_MIN_DUPLICATE_ROWS = 4
_ZONE_STEP_NS = 15 * MINUTE
_OFFSET_SCHEMA = pl.Schema(
    {"file": pl.Int32, "instrument": str, "shift": int, "matches": int, "is_copy": bool}
)


def select_boundary_rows(kind: Kind, chunks: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Return the first rows of each file's series with `boundary` -1, and the last rows with `boundary` 1."""
    columns, rows = [*FILE_SERIES_KEY, "ts", "available_at", *kind.required_values], pl.DataFrame()
    for chunk in chunks:
        rows = pl.concat([rows, chunk[columns]]) if len(rows) else chunk[columns]
        rows = rows[np.union1d(*_find_boundary_indices(rows))]
    first, last = _find_boundary_indices(rows)
    return pl.concat([rows[first].with_columns(boundary=-1), rows[last].with_columns(boundary=1)])


def _find_boundary_indices(frame: pl.DataFrame) -> tuple[Ints, Ints]:
    rows, files = Rows.from_frame(frame["instrument", "ts"]), frame["file"].to_numpy()
    order = np.arange(len(rows)) if (order := compute_series_order(rows)) is None else order
    order = order.take(np.argsort(files.take(order), kind="stable"))
    starts = np.flatnonzero(mark_run_starts(files.take(order), rows.rank_strings("instrument").take(order)))
    sizes = np.diff(starts, append=len(rows))
    positions = np.arange(len(rows)) - starts.repeat(sizes)
    return order[positions < _BOUNDARY_ROWS], order[positions + _BOUNDARY_ROWS >= sizes.repeat(sizes)]


def is_zone_offset(shift: pl.Expr) -> pl.Expr:
    return (shift % _ZONE_STEP_NS == 0) & (shift % DAY != 0)


def detect_offsets(
    transaction: Transaction, partition: PartitionKey, boundary_rows: pl.DataFrame
) -> pl.DataFrame:
    """Return the outward `shift` at which `boundary_rows` are stored, and the number of `matches`.

    Rows of market data are matched by their required values. Each side has its own shift, since daylight
    saving time may change between them. `is_copy` is true if the rows are also stored at their own `ts`.
    """
    # A value that repeats would match at any shift.
    distinct = boundary_rows.filter(pl.len().over(*_BOUNDARY_KEY, *partition.kind.required_values) == 1)
    if not (partition.kind.spec.is_market_data and partition.kind.required_values and len(distinct)):
        return _OFFSET_SCHEMA.to_frame()
    sides = distinct.partition_by("boundary")
    counts = pl.concat(part for side in sides for part in _count_offset_matches(transaction, partition, side))
    shift, matches, row_count = pl.col("shift"), pl.col("matches"), pl.col("row_count")
    likeliest_shift = shift.sort_by(matches, -shift.abs()).last().over(_BOUNDARY_KEY)
    # Daylight saving time may also change among the rows of one side.
    is_near = (shift - likeliest_shift).abs().is_in([0, HOUR])
    total = matches.sum().over(_BOUNDARY_KEY)
    # Periodic prices also match at their own `ts`, but at several other shifts too.
    is_full_copy = (total >= row_count) & (row_count >= _MIN_DUPLICATE_ROWS) & (pl.col("shift_count") <= 1)
    is_full_copy &= is_zone_offset(shift)
    return (
        counts.group_by(*_BOUNDARY_KEY, "shift")
        .agg(matches.sum())
        .join(distinct.group_by(_BOUNDARY_KEY).len("row_count"), _BOUNDARY_KEY)
        .with_columns(unshifted=(matches * (shift == 0)).sum().over(_BOUNDARY_KEY))
        .filter(shift != 0)
        .with_columns(is_near=is_near, shift_count=(2 * matches > row_count).sum().over(_BOUNDARY_KEY))
        .filter("is_near", shift * pl.col("boundary") > 0)
        .with_columns(is_copy=total <= 2 * pl.col("unshifted"))
        .filter(total > pl.max_horizontal(1, row_count / 2), ~pl.col("is_copy") | is_full_copy)
        .select(_OFFSET_SCHEMA.names())
    )


def find_shifted_series(
    base: Transaction, partition: PartitionKey, chunks: Iterable[pl.DataFrame]
) -> pl.DataFrame:
    """Return the offsets at which more than `MAX_SHIFTED_ROWS` rows of `chunks` are stored instead."""
    rows = select_boundary_rows(partition.kind, chunks)
    rows = rows.filter(pl.len().over(_BOUNDARY_KEY) > MAX_SHIFTED_ROWS)
    return detect_offsets(base, partition, rows).filter(pl.col("matches") > MAX_SHIFTED_ROWS, is_copy=False)


def _count_offset_matches(
    transaction: Transaction, partition: PartitionKey, rows: pl.DataFrame
) -> Iterator[pl.DataFrame]:
    """Yield how many of each boundary's `rows` are stored at each `shift`."""
    fingerprint, shift = ["instrument", *partition.kind.required_values], pl.col("ts_stored") - pl.col("ts")
    for part in transaction.split_spans(partition, compute_spans(rows).widen(MAX_ZONE_OFFSET_NS)):
        nearby = rows.filter(pl.col("ts").is_between(*part.widen(MAX_ZONE_OFFSET_NS).bounds)).lazy()
        stored = load_imported_rows(transaction, partition, part).to_frame(["ts", *fingerprint]).unique()
        pairs = nearby.join(stored.lazy(), fingerprint, suffix="_stored")
        pairs = pairs.filter(shift.abs() <= MAX_ZONE_OFFSET_NS)
        yield pairs.group_by(*_BOUNDARY_KEY, shift=shift).len("matches").collect()
