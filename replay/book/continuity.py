"""Decides which messages apply to a book, and where it has a gap."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from replay.arrays import Ints, Mask, to_numpy
from replay.book.late_snapshots import MIN_UPDATE_ID, OrderedMessages, get_lookback_start, has_sequences
from replay.columnar.rows import Rows
from replay.times import EARLIEST, LATEST

NO_GAP = LATEST + 1
NO_SNAPSHOT = EARLIEST
_JUMP_WEIGHT = 4


class Continuity(Struct, frozen=True):
    """What the messages since the last snapshot imply for the next one. Checkpoints store it."""

    gap_at: int = NO_SNAPSHOT
    """The `available_at` from which the book is invalid, or `NO_GAP`."""
    snapshot_at: int = EARLIEST
    snapshot_ts: int = EARLIEST
    first_ts: int = LATEST
    last_ts: int = EARLIEST
    """With `first_ts`, bounds the messages whose corrections can change the book."""
    sequence: int | None = None
    has_updates: bool = False
    has_jumps: bool = False
    counter_score: int = 0
    """Above 0 if `sequence` counts messages. A step of 1 adds 1, and a jump subtracts `_JUMP_WEIGHT`."""


class CheckedMessages(NamedTuple):
    continuity: Continuity
    is_applied: Mask
    """For each message. The other arrays begin with one more entry, for the time before the first."""
    gap_times: Ints
    snapshot_ts: Ints


def check_messages(initial: Continuity, recent: Rows, messages: OrderedMessages) -> CheckedMessages:
    """Follow the sequence numbers of one instrument's `messages`, which come after `recent`."""
    rows = messages.rows
    times, ts, is_applied = rows.get_numpy("available_at"), rows.get_numpy("ts"), ~rows.get_numpy("retracted")
    is_snapshot = rows.get_numpy("is_snapshot") & is_applied
    offsets = to_numpy(rows.get_array("bid_prices").offsets) + to_numpy(rows.get_array("ask_prices").offsets)
    is_gap = is_snapshot & (np.diff(offsets) == 0)
    is_gap[messages.unusable_snapshots] = True
    sequence_state: tuple[int | None, bool, bool, int] = None, True, False, 0
    if initial.sequence is not None or has_sequences(rows):
        sequence_state = _check_sequences(initial, rows, is_snapshot, is_applied, is_gap)

    # Index 0 stands for `initial`.
    indices = np.arange(len(rows) + 1)
    snapshots = np.maximum.accumulate(indices * np.append(False, is_snapshot))
    gaps = np.flatnonzero(np.append(initial.gap_at != NO_GAP, is_gap))
    first_gaps = np.append(gaps, len(indices)).take(np.searchsorted(gaps, snapshots))
    all_times = np.append(initial.gap_at, times)
    gap_times = np.where(first_gaps <= indices, all_times.take(first_gaps, mode="clip"), NO_GAP)
    snapshot_ts = np.append(initial.snapshot_ts, ts).take(snapshots)
    last = int(snapshots[-1])
    snapshot_at = int(times[last - 1]) if last else initial.snapshot_at
    used_ts = np.append(recent.get_numpy("ts"), ts)[
        np.append(recent.get_numpy("available_at"), times) >= get_lookback_start(snapshot_at)
    ]
    continuity = Continuity(
        int(gap_times[-1]),
        snapshot_at,
        int(snapshot_ts[-1]),
        int(used_ts.min(initial=LATEST if last else initial.first_ts)),
        int(used_ts.max(initial=EARLIEST if last else initial.last_ts)),
        *sequence_state,
    )
    return CheckedMessages(continuity, is_applied & (gap_times[1:] == NO_GAP), gap_times, snapshot_ts)


def _check_sequences(
    initial: Continuity, rows: Rows, is_snapshot: Mask, is_applied: Mask, is_gap: Mask
) -> tuple[int | None, bool, bool, int]:
    """Set `is_gap` where a message is missing, and clear `is_applied` where a snapshot includes the update.

    Return the last four fields of `Continuity`.
    """
    last, has_updates = initial.sequence, initial.has_updates
    has_jumps, counter_score = initial.has_jumps, initial.counter_score
    indices = np.flatnonzero(is_applied)
    numbered = rows.select(["sequence", "previous_sequence"]).filter(is_applied)
    columns = numbered.iter_values("sequence"), numbered.iter_values("previous_sequence")
    for index, is_reset, sequence, previous in zip(
        indices.data, is_snapshot[indices].data, *columns, strict=True
    ):
        if is_reset or last is None:
            last, has_updates, has_jumps = sequence, not is_reset, False
            counter_score = 1 if (sequence or 0) < MIN_UPDATE_ID else -1
            continue
        if last in (previous, sequence):
            pass
        elif sequence is None:
            is_gap[index] = previous is not None
        elif sequence < last and not has_updates:
            is_applied[index] = False
            continue
        elif previous is not None:
            # The first update may overlap the snapshot, which is harmless because sizes are absolute.
            is_gap[index] = has_updates or previous > last
        else:
            is_jump = sequence != last + 1
            has_jumps |= is_jump
            is_gap[index] = sequence < last or (has_jumps and counter_score > 0)
            counter_score += -_JUMP_WEIGHT if is_jump else 1
        last, has_updates = sequence, True
    return last, has_updates, has_jumps, counter_score
