"""Moves stored filings to the symbol that their company had, when the lake learns of a rename."""

import polars as pl

from ingest.reconcile.filings import LISTINGS, load_symbol_map, relocate_filings
from ingest.reconcile.rewrite import (
    find_immutable_rows,
    get_identity_columns,
    load_imported_by_key,
    load_imported_rows,
    rewrite_history,
)
from ingest.transaction.history import get_key_columns
from ingest.transaction.matching import anti_join, compare_rows, compute_semi_join_mask, semi_join
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.arrays import Mask
from replay.columnar.rows import Rows
from replay.kinds import PartitionKey
from replay.read.fundamentals import FUNDAMENTAL
from replay.times import EARLIEST, LATEST

MOVED = "filings moved to the symbol that their company had then"

_FILINGS = PartitionKey(FUNDAMENTAL)
_KEY = get_key_columns(FUNDAMENTAL)
_IDENTITY = get_identity_columns(FUNDAMENTAL)


def rebuild_reassigned_filings(transaction: Transaction, *, merges_copies: bool = True) -> None:
    """Rebuild the filings of each symbol whose holders `transaction` changes.

    A filing moves to the symbol that its `filer` had then. If that symbol has a copy of it, it moves only
    with `merges_copies`. A row that repeats the previous holder's value is an event, even if the listing is
    imported after it.
    """
    if _FILINGS not in transaction.partitions or LISTINGS not in transaction.changes:
        return
    old_map, new_map = map(load_symbol_map, (transaction.open_snapshot(transaction.base), transaction))
    intervals = pl.concat([old_map.intervals, new_map.intervals])
    symbols = intervals.unique(keep="none")["instrument"].unique().to_list()
    rows = load_imported_rows(transaction, _FILINGS, Spans.from_bounds(symbols, EARLIEST, LATEST, EARLIEST))
    if not len(rows):
        return
    relocated = relocate_filings(transaction, rows, old_map, new_map)
    is_moved = ~compare_rows(rows, relocated, ["instrument"])
    is_fixed = _find_fixed_rows(transaction, rows) | _find_fixed_rows(transaction, relocated)
    if not merges_copies:
        is_fixed |= is_moved & compute_semi_join_mask(relocated, rows, _IDENTITY)
    moved = rows.filter(is_moved & ~is_fixed)
    rewrite_history(transaction, _FILINGS, moved, relocated.filter(~is_fixed))
    transaction.report.counts[MOVED] += len(moved)


def remove_misplaced_copies(transaction: Transaction, filings: pl.DataFrame) -> None:
    """Remove the stored rows that equal `filings` but have no `filer`, which a rename could not move.

    `filings` have the symbol that the import was given, and it has stored them under an earlier one.
    """
    if filings.is_empty() or _FILINGS not in transaction.partitions:
        return
    unattributed = Rows.from_frame(filings.with_columns(filer=pl.lit(None, pl.String)))
    copies = semi_join(load_imported_by_key(transaction, _FILINGS, filings), unattributed, _IDENTITY)
    if len(copies):
        removals = copies.filter(~_find_fixed_rows(transaction, copies))
        transaction.report.counts[MOVED] += rewrite_history(transaction, _FILINGS, removals)["removed"]


def _find_fixed_rows(transaction: Transaction, rows: Rows) -> Mask:
    """Return a mask: true where a row's fact has a revision in the recorded range."""
    is_closed = compute_semi_join_mask(rows, rows.filter(transaction.find_closed_rows(rows)), _KEY)
    return is_closed | find_immutable_rows(transaction, _FILINGS, rows)


def follow_moved_filings(
    transaction: Transaction, version: Transaction, added: Rows, removed: Rows
) -> tuple[Rows, Rows]:
    """Return the filings that `version` added, under their current symbols, and those that it removed.

    Those that it only moved are omitted.
    """
    identity = [name for name in _IDENTITY if name != "instrument"]
    moves = semi_join(added.filter(added.get_series("filer").is_not_null().to_numpy()), removed, identity)
    maps = load_symbol_map(version), load_symbol_map(transaction.open_snapshot(transaction.base))
    added, removed = (anti_join(rows, moves, identity) for rows in (added, removed))
    return relocate_filings(transaction, added, *maps), removed
