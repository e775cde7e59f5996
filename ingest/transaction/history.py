"""Steps that imported and derived events share: grouping by primary key, numbering and storing revisions."""

import numpy as np
import polars as pl

from ingest.transaction.matching import compute_group_ids, diff_rows
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import ROW_CLASSES, Transaction
from replay.arrays import Ints, Mask
from replay.columnar.rows import Rows
from replay.events import CONSTRUCTED
from replay.kinds import Kind, PartitionKey
from replay.lake.files import StorageClass

type RowsByStorageClass = dict[StorageClass, Rows]


def get_key_columns(kind: Kind) -> list[str]:
    """Return the columns that identify a fact within its partition."""
    return [name for name in kind.primary_key if name != "timeframe"]


def filter_vendor_rows(events: Rows) -> Rows:
    """Return the events that were not constructed."""
    return events.filter(events.map_strings("source", CONSTRUCTED.__ne__, np.bool_))


def load_by_storage_class(
    transaction: Transaction, partition: PartitionKey, spans: Spans
) -> RowsByStorageClass:
    """Return every row of the facts that may lie within `spans`."""
    spans = spans.cover_revisions(partition.kind)
    return {member: transaction.load_rows(partition, spans, [member]) for member in ROW_CLASSES}


def assign_key_ids(kind: Kind, rows: Rows, stored: RowsByStorageClass) -> tuple[Ints, RowsByStorageClass]:
    """Return each row's key id, and the rows of `stored` that share a key, with a `key_id` column.

    A key id is the index of the first of `rows` with that primary key.
    """
    key_ids, *stored_ids = compute_group_ids([rows, *stored.values()], get_key_columns(kind))
    return key_ids, {
        storage_class: part.with_numpy(key_id=ids).filter(ids < len(rows))
        for (storage_class, part), ids in zip(stored.items(), stored_ids, strict=True)
    }


def to_keyed_frame(kind: Kind, rows: Rows) -> pl.DataFrame:
    """Return rows from `assign_key_ids` as a frame."""
    key_ids = pl.Series("key_id", rows.get_numpy("key_id") if len(rows) else [], pl.Int64)
    return rows.to_frame(kind.columns).hstack([key_ids])


def find_duplicate_keys(kind: Kind, incoming: Rows, stored: Rows) -> Mask:
    """Return a mask over `incoming`: true where the primary key occurs again in either input."""
    key_ids = compute_group_ids([incoming, stored], get_key_columns(kind))
    return np.bincount(np.concatenate(key_ids)).take(key_ids[0]) > 1


def is_first_of_key(kind: Kind) -> pl.Expr:
    """Return a mask for a frame sorted by primary key: true for the first row of each key."""
    return pl.any_horizontal(pl.col(name).ne_missing(pl.col(name).shift()) for name in get_key_columns(kind))


def is_changed_revision(kind: Kind) -> pl.Expr:
    """Return a mask for a frame sorted by key and time: true where a row differs from the previous one."""
    changed = pl.any_horizontal(pl.col(name).ne_missing(pl.col(name).shift()) for name in kind.value_columns)
    still_retracted = pl.col("retracted") & pl.col("retracted").shift(fill_value=False)
    return is_first_of_key(kind) | (changed & ~still_retracted)


def assign_revisions(kind: Kind, events: pl.DataFrame) -> pl.DataFrame:
    """Set `revision` in a frame sorted by key and time."""
    index = pl.int_range(pl.len())
    return events.with_columns(revision=index - pl.when(is_first_of_key(kind)).then(index).forward_fill())


def subtract_frames(kind: Kind, left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
    return left.join(right, kind.columns, how="anti", nulls_equal=True) if len(left) and len(right) else left


def replace_frame(
    transaction: Transaction, partition: PartitionKey, old: pl.DataFrame, new: pl.DataFrame
) -> None:
    columns = partition.kind.columns
    replace_rows(transaction, partition, Rows.from_frame(old[columns]), Rows.from_frame(new[columns]))


def replace_rows(
    transaction: Transaction,
    partition: PartitionKey,
    old: Rows,
    new: Rows,
    storage_class: StorageClass = StorageClass.BACKFILLED,
) -> list[Spans]:
    """Replace `old` with `new`, writing only the rows that differ, and return the spans of those."""
    removed, added = diff_rows(old, new, partition.kind.columns)
    transaction.remove_rows(partition, removed, storage_class)
    transaction.add_rows(partition, added, storage_class)
    if storage_class is not StorageClass.REPEATED:
        transaction.report.added[partition.kind.name] += max(len(added) - len(removed), 0)
    return [Spans.from_rows(rows) for rows in (removed, added) if len(rows)]
