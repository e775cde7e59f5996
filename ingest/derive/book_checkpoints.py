"""Keeps the checkpoints of order books right for the files of each version."""

from collections import Counter
from collections.abc import Iterator

from ingest.transaction.transaction import Transaction
from replay.book.checkpoints import (
    BOOKS,
    Change,
    Checkpoint,
    encode_checkpoints,
    find_stale_rows,
    list_event_files,
)
from replay.book.late_snapshots import NO_MESSAGES
from replay.book.loading import BookLoader, split_by_instrument
from replay.book.order_book import BookHistory
from replay.columnar.order import sort_rows
from replay.columnar.rows import Rows
from replay.kinds import BOOK
from replay.lake import writer
from replay.lake.files import StorageClass, read_file
from replay.lake.log import Snapshot
from replay.lake.state import merge_catalogs
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.times import EARLIEST

MIN_INTERVAL_ROWS = 50_000
"""A book gets a checkpoint once a read would decode this row weight since the last one."""
MIN_INTERVAL_BOOKS = 8
"""And this many times the book's own levels, which bounds the space that checkpoints take."""


def update_book_checkpoints(transaction: Transaction) -> None:
    """Replace the checkpoints that depend on a changed file, and add those that are due.

    It compares files, so it needs no knowledge of the operation. `transaction` must be flushed.
    """
    files = list_event_files(transaction.base.files) ^ list_event_files(transaction.files)
    if not files:
        return
    names, changes = set[str](), []
    for file in files:
        file_names = read_file(transaction.storage, file.path, ["instrument"]).get_distinct("instrument")
        names |= file_names
        changes.append(Change(file.first_at, file.last_at, file_names.__contains__))
    start, end = min(file.first_at for file in files), max(file.last_at for file in files)
    end = max(end, _remove_stale_checkpoints(transaction, changes))
    pending: list[tuple[str, Checkpoint]] = []
    level_count = 0
    for name, checkpoint in _compute_checkpoints(transaction, names, start, end):
        pending.append((name, checkpoint))
        level_count += 1 + len(checkpoint.state.bids.prices) + len(checkpoint.state.asks.prices)
        if level_count >= writer.SLICE_ROWS * writer.SLICES_PER_FILE // 2:
            _write_checkpoints(transaction, encode_checkpoints(pending))
            pending, level_count = [], 0
    if pending:
        _write_checkpoints(transaction, encode_checkpoints(pending))


def _write_checkpoints(transaction: Transaction, rows: Rows) -> None:
    files = writer.write_rows(transaction.storage, BOOKS, StorageClass.CHECKPOINT, sort_rows(BOOK, rows))
    transaction.written_paths += [file.path for file in files]
    transaction.checkpoint_files += files


def _remove_stale_checkpoints(transaction: Transaction, changes: list[Change]) -> int:
    """Return the time of the last checkpoint that was removed."""
    last_at = EARLIEST
    for file in list(transaction.checkpoint_files):
        if any(file.first_ts <= change.last_at and file.last_at >= change.first_at for change in changes):
            rows = read_file(transaction.storage, file.path)
            if (is_stale := find_stale_rows(rows, changes)).any():
                last_at = max(last_at, int(rows.get_numpy("available_at")[is_stale].max()))
                transaction.checkpoint_files.remove(file)
                _write_checkpoints(transaction, rows.filter(~is_stale))
    return last_at


def _compute_checkpoints(
    transaction: Transaction, names: set[str], start: int, end: int
) -> Iterator[tuple[str, Checkpoint]]:
    """Yield the checkpoints that are due from `start` to `end`, for the instruments `names`."""
    version = Snapshot(
        transaction.storage,
        transaction.state,
        transaction.files,
        checkpoint_files=transaction.checkpoint_files,
    )
    snapshot = ReadSnapshot(version, version)
    # An uncommitted version has no state file to read the catalog from.
    vars(snapshot)["catalog"] = merge_catalogs(transaction.base.catalog, transaction.build_catalog_rows())
    loader = BookLoader(snapshot, names, Selection())
    checkpoints = loader.find_checkpoints(start - 1)
    states = {name: checkpoint.state for name, checkpoint in checkpoints.items()}
    costs = Counter[str]()
    for rows in loader.iter_messages({name: item.available_at for name, item in checkpoints.items()}, end):
        parts, time = split_by_instrument(rows)[0], int(rows.get_numpy("available_at")[-1])
        corrected = {name for name, part in parts.items() if part.get_numpy("revision").any()}
        if corrected:
            states |= BookLoader(snapshot, corrected, Selection()).load_states(time)
        # A read of one instrument decodes a whole row group.
        min_cost = rows.weight // writer.ROW_GROUPS_PER_SLICE
        for name, part in parts.items():
            if name not in corrected:
                states[name] = BookHistory(states[name], part).get_final_state()
            costs[name] += max(part.weight, min_cost)
            level_count = len(states[name].bids.prices) + len(states[name].asks.prices)
            if name in corrected or costs[name] >= max(MIN_INTERVAL_ROWS, MIN_INTERVAL_BOOKS * level_count):
                del costs[name]
                yield name, Checkpoint(time, states[name]._replace(recent=NO_MESSAGES))
