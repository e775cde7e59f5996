"""`--replace`: clears the span of each file of an import, so that its rows become the initial revisions."""

from collections.abc import Sequence

import polars as pl

from ingest.delivery import Delivery
from ingest.reconcile import rewrite
from ingest.reconcile.offset_detection import FILE_SERIES_KEY, detect_offsets, select_boundary_rows
from ingest.transaction.matching import semi_join
from ingest.transaction.spans import Spans
from ingest.transaction.spool import Spool
from ingest.transaction.transaction import Transaction
from replay.calendars import get_trade_date_start
from replay.columnar.rows import Rows
from replay.errors import InputError
from replay.kinds import PartitionKey
from replay.reference.membership import MEMBERSHIPS
from replay.times import EARLIEST, LATEST

REPLACED = "stored rows replaced"
SKIPPED_RECORDED = "rows skipped, as their facts were recorded live and are never replaced"

_SCOPE_COLUMNS = ("action", "metric", "unit", "universe", "check")
"""A file replaces only rows with its own values in these columns, so splits replace no dividend."""
_PERIOD_SCHEMA = pl.Schema({"file": pl.Int32, "first_ts": pl.Int64, "last_ts": pl.Int64})
_OUTER_BOUNDS = pl.min("first_ts"), pl.max("last_ts")


def clear_replaced_rows(transaction: Transaction, spool: Spool, files: Sequence[Delivery]) -> None:
    """Remove the stored rows in each file's `period`, or else between its first and its last row."""
    period_rows = [(index, *_get_file_period(file)) for index, file in enumerate(files) if file.period]
    periods = pl.DataFrame(period_rows, _PERIOD_SCHEMA, orient="row")
    interval_files = [index for index, file in enumerate(files) if file.has_intervals]
    for partition in spool.partitions:
        if not len(transaction.get_series_spans(partition)):
            continue
        scope = ["instrument", *(name for name in _SCOPE_COLUMNS if name in partition.kind.fields)]
        groups = (chunk.group_by("file", *scope) for chunk in spool.iter_frames(partition))
        bounds = pl.concat(group.agg(first_ts=pl.min("ts"), last_ts=pl.max("ts")) for group in groups)
        bounds = bounds.group_by("file", *scope).agg(_OUTER_BOUNDS)
        if partition.kind.spec.is_market_data:
            _clear_shifted_copies(transaction, partition, spool, bounds)
        if not partition.kind.is_ts_fixed:
            # An action keeps its id when its date moves, so it may be stored outside the span.
            for chunk in spool.iter_frames(partition):
                stored = rewrite.load_imported_by_key(transaction, partition, chunk)
                _remove_rows(transaction, partition, stored)
        if partition == MEMBERSHIPS and interval_files:
            interval_ends = _compute_interval_ends(transaction, spool, interval_files)
            bounds = bounds.update(interval_ends, on=["file", *scope])
        _clear_spans(transaction, partition, scope, _apply_periods(bounds, periods))


def drop_recorded_facts(transaction: Transaction, partition: PartitionKey, rows: Rows) -> Rows:
    is_recorded = rewrite.find_immutable_rows(transaction, partition, rows)
    transaction.report.counts[SKIPPED_RECORDED] += int(is_recorded.sum())
    return rows.filter(~is_recorded)


def _get_file_period(file: Delivery) -> tuple[int, int]:
    starts, ends = zip(*filter(None, (file.period, file.requested_range)), strict=True)
    return max(starts), min(ends) - 1


def _apply_periods(bounds: pl.DataFrame, periods: pl.DataFrame) -> pl.DataFrame:
    """Return `bounds` with each file's period. An evening at its edge counts as far as the rows reach.

    The evening of an overnight session can be in the file of either adjacent day.
    """
    start, end = pl.col("first_ts_period"), pl.col("last_ts_period") + 1
    first_ts = pl.col("first_ts").clip(get_trade_date_start(start), start)
    last_ts = pl.col("last_ts").clip(get_trade_date_start(end) - 1, end - 1)
    joined = bounds.join(periods, "file", how="left", suffix="_period")
    return joined.with_columns(first_ts, last_ts).select(bounds.columns)


def _compute_interval_ends(transaction: Transaction, spool: Spool, files: list[int]) -> pl.DataFrame:
    """Return each file's `last_ts`: unbounded after an entry, up to the next stored entry after an exit."""
    scope = ["instrument", "universe"]
    rows = pl.concat(spool.iter_frames(MEMBERSHIPS)).filter(pl.col("file").is_in(files))
    last_rows = rows.sort("ts").unique(["file", *scope], keep="last")
    spans = rewrite.compute_spans(last_rows).with_bounds(EARLIEST, LATEST)
    stored = rewrite.load_imported_rows(transaction, MEMBERSHIPS, spans)
    entries = stored.to_frame([*scope, "ts", "member"]).filter("member").select(*scope, entry="ts")
    next_entry = pl.col("entry").filter(pl.col("entry") > pl.col("ts"), ~pl.col("member")).min()
    pairs = last_rows.join(entries, scope, how="left")
    return pairs.group_by("file", *scope).agg(last_ts=(next_entry - 1).fill_null(LATEST))


def _clear_spans(
    transaction: Transaction, partition: PartitionKey, scope: list[str], bounds: pl.DataFrame
) -> None:
    # A row is in some file's span if, of the spans that start by its `ts`, one ends at or after it.
    merged = bounds.sort("first_ts").select(*scope, "first_ts", pl.col("last_ts").cum_max().over(scope))
    spans = Spans.from_frame(bounds.group_by("instrument").agg(_OUTER_BOUNDS))
    for part in transaction.split_spans(partition, spans):
        stored = rewrite.load_imported_rows(transaction, partition, part)
        if len(scope) > 1 or len(bounds) > len(spans):
            rows = stored.to_frame([*scope, "ts"]).with_row_index().sort("ts")
            rows = rows.join_asof(merged, left_on="ts", right_on="first_ts", by=scope, check_sortedness=False)
            stored = stored.take(rows.filter(pl.col("ts") <= pl.col("last_ts"))["index"].to_numpy())
        _remove_rows(transaction, partition, stored)


def _clear_shifted_copies(
    transaction: Transaction, partition: PartitionKey, spool: Spool, bounds: pl.DataFrame
) -> None:
    """Remove the copies of the import's rows that a wrong time zone put outside `bounds`."""
    boundary_rows = select_boundary_rows(partition.kind, spool.iter_frames(partition))
    offsets = detect_offsets(transaction, partition, boundary_rows).join(bounds, FILE_SERIES_KEY)
    if offsets.is_empty():
        return
    identity = ["instrument", "ts", *partition.kind.required_values]
    for chunk in spool.iter_frames(partition):
        copies = (
            chunk.lazy()
            .select("file", "available_at", *identity)
            .join(offsets.lazy(), FILE_SERIES_KEY)
            .with_columns(pl.col("ts") + pl.col("shift"))
            .filter(~pl.col("ts").is_between("first_ts", "last_ts"))
            .collect()
        )
        for part in transaction.split_spans(partition, rewrite.compute_spans(copies)):
            stored = rewrite.load_imported_rows(transaction, partition, part)
            shifted = semi_join(stored, part.filter_rows(Rows.from_frame(copies)), identity)
            _remove_rows(transaction, partition, shifted)


def _remove_rows(transaction: Transaction, partition: PartitionKey, rows: Rows) -> None:
    is_closed = transaction.find_closed_rows(rows, partition if partition.kind.spec.is_market_data else None)
    if is_closed.any() and (is_closed & ~rewrite.find_immutable_rows(transaction, partition, rows)).any():
        raise InputError("--replace reaches into time that the recorder has closed; give --backdate too")
    transaction.report.counts[REPLACED] += rewrite.rewrite_history(transaction, partition, rows)["removed"]
