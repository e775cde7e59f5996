"""Removes imported rows from history, or restores them, as if they had never or always been stored."""

from collections import Counter

import numpy as np
import polars as pl

from ingest.reconcile.corrections import find_promoted_corrections, promote_corrections
from ingest.reconcile.revisions import rebuild_revisions, reconstruct_input_rows
from ingest.transaction.history import assign_key_ids, get_key_columns, load_by_storage_class, to_keyed_frame
from ingest.transaction.matching import NO_ROWS, anti_join, compute_semi_join_mask, concat_rows, semi_join
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.arrays import Mask
from replay.columnar.rows import Rows
from replay.events import CHECK_SOURCE, CONSTRUCTED, RANKED
from replay.kinds import Kind, PartitionKey
from replay.lake.files import StorageClass

_DERIVED_SOURCES = {"flag": CHECK_SOURCE, "universe": RANKED}


def compute_spans(frame: pl.DataFrame) -> Spans:
    return Spans.from_rows(Rows.from_frame(frame["instrument", "ts", "available_at"]))


def load_imported_rows(transaction: Transaction, partition: PartitionKey, spans: Spans) -> Rows:
    """Return the input rows of imports within `spans`, without derived or recorded events."""
    backfilled = transaction.load_rows(partition, spans, [StorageClass.BACKFILLED])
    repeated = transaction.load_rows(partition, spans, [StorageClass.REPEATED])
    rows = reconstruct_input_rows(partition.kind, backfilled, repeated)
    derived_source = _DERIVED_SOURCES.get(partition.kind.name, CONSTRUCTED)
    return rows.filter(rows.map_strings("source", derived_source.__ne__, np.bool_))


def load_imported_by_key(transaction: Transaction, partition: PartitionKey, keys: pl.DataFrame) -> Rows:
    """Return the input rows of imports, at any `ts`, that share a primary key with `keys`."""
    stored = load_imported_rows(transaction, partition, compute_spans(keys).cover_revisions(partition.kind))
    return semi_join(stored, Rows.from_frame(keys), get_key_columns(partition.kind))


def get_identity_columns(kind: Kind) -> list[str]:
    """Return the columns that identify an imported row, however its fact has been renumbered."""
    return [name for name in kind.columns if name != "revision"]


def find_immutable_rows(transaction: Transaction, partition: PartitionKey, rows: Rows) -> Mask:
    """Return a mask: true where followers may have received the row's fact, whose history cannot change."""
    spans, key = Spans.from_rows(rows).cover_revisions(partition.kind), get_key_columns(partition.kind)
    immutable = transaction.load_rows(partition, spans, transaction.immutable_classes, key)
    return compute_semi_join_mask(rows, immutable, key)


def rewrite_history(
    transaction: Transaction, partition: PartitionKey, removals: Rows, restorations: Rows = NO_ROWS
) -> Counter[str]:
    """Remove `removals`, add `restorations` that are not stored, and rebuild the revisions of their facts.

    Return the counts of rows `removed`, `restored`, and `kept` because their fact was recorded.
    """
    kind, key = partition.kind, get_key_columns(partition.kind)
    affected = concat_rows(rows.select({*key, "ts", "available_at"}) for rows in (removals, restorations))
    if not len(affected):
        return Counter()
    stored = load_by_storage_class(transaction, partition, Spans.from_rows(affected))
    key_ids, stored = assign_key_ids(kind, affected, stored)
    is_mutable = np.ones(len(affected), np.bool_)
    is_mutable[stored[StorageClass.RECORDED].get_numpy("key_id")] = False
    restorations = restorations.with_numpy(key_id=key_ids[len(removals) :])
    parts = restorations, stored[StorageClass.BACKFILLED], stored[StorageClass.REPEATED]
    restorations, backfilled, repeated = (rows.filter(is_mutable[rows.get_numpy("key_id")]) for rows in parts)
    inputs, identity = reconstruct_input_rows(kind, backfilled, repeated), get_identity_columns(kind)
    promoted = find_promoted_corrections(removals, inputs, identity)
    remaining = anti_join(inputs, concat_rows([removals, promoted]), identity)
    restorations = anti_join(restorations, remaining, [*key, "available_at"])
    history = promote_corrections(to_keyed_frame(kind, concat_rows([remaining, restorations])))
    rebuild_revisions(transaction, partition, history, backfilled, repeated)
    kept_count = int((~is_mutable[key_ids]).sum())
    return Counter(removed=len(inputs) - len(remaining), restored=len(restorations), kept=kept_count)
