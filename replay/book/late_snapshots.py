"""Snapshots that were fetched separately, and arrived after updates that continue them."""

from typing import NamedTuple

import numpy as np
import polars as pl

from replay.arrays import Ints
from replay.columnar.rows import Rows
from replay.times import EARLIEST, SECOND

LOOKBACK_NS = 10 * SECOND
LOOKBACK_MESSAGES = 1_000
"""With `LOOKBACK_NS`, limits the earlier messages that a snapshot is compared with."""
MIN_UPDATE_ID = 1_000_000
"""A lower `sequence` is taken to count messages, and to restart with a new connection."""
NO_MESSAGES = Rows(0, {}, {})

_HEADER_COLUMNS = ["is_snapshot", "retracted", "sequence", "previous_sequence"]


class OrderedMessages(NamedTuple):
    rows: Rows
    counts: Ints
    """For no input message and then after each one, how many of `rows` apply."""
    unusable_snapshots: list[int]
    """The indices in `rows` of the snapshots that are older than the lookback."""


def get_lookback_start(time: int) -> int:
    return max(time - LOOKBACK_NS, EARLIEST)


def has_sequences(rows: Rows) -> bool:
    return "sequence" in rows.arrays or "sequence" in rows.constants


def _find_lookback_index(times: Ints, time: int) -> int:
    return max(int(times.searchsorted(get_lookback_start(time))), len(times) - LOOKBACK_MESSAGES)


def extend_recent_messages(recent: Rows, rows: Rows) -> Rows:
    """Return the last of `recent` and `rows`, which a later snapshot may need."""
    if not len(rows):
        return recent
    time, parts = int(rows.get_numpy("available_at")[-1]), []
    for part in filter(len, (recent, rows)):
        if (first_index := _find_lookback_index(part.get_numpy("available_at"), time)) < len(part):
            # `take` copies, whereas a slice would keep the whole batch in memory.
            parts.append(part.take(np.arange(first_index, len(part))))
    return Rows.concat(parts)


def repeat_early_updates(recent: Rows, rows: Rows) -> OrderedMessages:
    """Return `rows` with each snapshot followed by the earlier updates that have a higher `sequence`."""
    counts = np.arange(len(rows) + 1)
    # A snapshot that no message precedes cannot be late.
    if not (has_sequences(rows) and rows.get_numpy("is_snapshot")[0 if len(recent) else 1 :].any()):
        return OrderedMessages(rows, counts, [])
    messages = Rows.concat([recent, rows]) if len(recent) else rows
    headers = messages.to_frame(_HEADER_COLUMNS).with_row_index().filter(~pl.col("retracted"))
    is_snapshot, sequence = pl.col("is_snapshot"), pl.col("sequence")
    is_late = is_snapshot & ~is_snapshot.shift() & (sequence < sequence.shift())
    late = headers.filter(is_late, pl.col("index") >= len(recent))
    if late.is_empty():
        return OrderedMessages(rows, counts, [])
    times, unusable = messages.get_numpy("available_at"), []
    indices, insertion_indices = list[int](), list[int]()
    for index, snapshot_sequence in late.select("index", "sequence").iter_rows():
        first_index = _find_lookback_index(times[:index], int(times[index]))
        earlier = headers.filter(pl.col("index").is_between(first_index, index - 1))
        early_indices = _find_early_updates(earlier, snapshot_sequence)
        if early_indices is None:
            unusable.append(index - len(recent) + len(indices))
        else:
            indices += early_indices
            insertion_indices += [index + 1 - len(recent)] * len(early_indices)
    order = np.insert(np.arange(len(recent), len(messages)), insertion_indices, indices)
    ordered = messages.take(order).with_numpy(available_at=np.maximum.accumulate(times.take(order)))
    return OrderedMessages(ordered, counts + np.searchsorted(insertion_indices, counts, "right"), unusable)


def _find_early_updates(earlier: pl.DataFrame, snapshot_sequence: int) -> list[int] | None:
    """Return the `index` of the updates that continue a snapshot, or None if some may precede `earlier`.

    The list is empty if the numbering has restarted.
    """
    indices: list[int] = []
    predecessor: int | None = snapshot_sequence
    can_restart = True
    for index, is_snapshot, _, sequence, previous in earlier.reverse().iter_rows():
        if sequence is not None and sequence < snapshot_sequence + (not is_snapshot):
            return indices[::-1]
        if is_snapshot or sequence is None:
            predecessor = None
            break
        indices.append(index)
        predecessor = sequence - 1 if previous is None else previous
        # With `previous_sequence`, the next update shows whether any is missing.
        can_restart = previous is not None or snapshot_sequence < MIN_UPDATE_ID
    if predecessor is not None and predecessor <= snapshot_sequence:
        return indices[::-1]
    return [] if can_restart else None
