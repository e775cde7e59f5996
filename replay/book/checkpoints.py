"""Checkpoints: books at some times, from which reads start. They are no events.

A checkpoint is a row of the kind `book` in a file of `StorageClass.CHECKPOINT`. It holds the book as of its
`available_at`, and its `source` holds the `Continuity` as JSON. It depends only on the instrument's events
from its `ts`, which is the start of the last snapshot's lookback, to its own `available_at`.

Each version lists the checkpoints that are right for its own files. So to use them with other files, in a
commit or in a read that combines versions, it is enough to exclude those that a differing file overlaps.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa

from replay.arrays import Mask, to_arrow, to_numpy
from replay.book.continuity import Continuity
from replay.book.late_snapshots import get_lookback_start
from replay.book.order_book import BookState
from replay.book.sides import Levels
from replay.columnar.rows import Rows
from replay.kinds import BOOK, PartitionKey
from replay.lake.files import DataFile, StorageClass, read_footer, read_row_groups
from replay.lake.log import Snapshot
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection

BOOKS = PartitionKey(BOOK)


class Checkpoint(NamedTuple):
    available_at: int
    state: BookState


class Change(NamedTuple):
    """The events of `instruments` may differ from `first_at` to `last_at`, both included."""

    first_at: int
    last_at: int
    includes_instrument: Callable[[str], bool]


def encode_checkpoints(checkpoints: Sequence[tuple[str, Checkpoint]]) -> Rows:
    headers = [
        (
            name,
            time,
            get_lookback_start(state.continuity.snapshot_at),
            msgspec.json.encode(state.continuity).decode(),
        )
        for name, (time, state) in checkpoints
    ]
    rows = Rows.from_frame(
        pl.DataFrame(headers, ["instrument", "available_at", "ts", "source"], orient="row")
    )
    levels = zip(*((*state.bids, *state.asks) for _, (_, state) in checkpoints), strict=True)
    lists = {
        name: pa.LargeListArray.from_arrays(
            to_arrow(np.cumsum([0, *map(len, parts)])), to_arrow(np.concatenate(parts))
        )
        for name, parts in zip(BOOK.list_columns, levels, strict=True)
    }
    rows = Rows(len(rows), rows.arrays | lists, rows.constants)
    return rows.with_constants(revision=0, retracted=False, ordinal=0, is_snapshot=True)


def list_event_files(files: Mapping[PartitionKey, list[DataFile]]) -> set[DataFile]:
    return {file for file in files.get(BOOKS, ()) if file.storage_class is not StorageClass.REPEATED}


def find_stale_rows(checkpoints: Rows, changes: Iterable[Change]) -> Mask:
    """Return a mask: true for the `checkpoints` that depend on a changed event."""
    since, until = checkpoints.get_numpy("ts"), checkpoints.get_numpy("available_at")
    is_stale = np.zeros(len(checkpoints), np.bool_)
    for change in changes:
        if (overlaps := (since <= change.last_at) & (until >= change.first_at)).any():
            is_stale |= overlaps & checkpoints.map_strings("instrument", change.includes_instrument, np.bool_)
    return is_stale


def list_snapshot_changes(snapshot: ReadSnapshot, selection: Selection) -> list[Change]:
    """Return where the book events of `snapshot` may differ from those of its latest version's files."""
    stored = list_event_files(snapshot.latest.files)
    segments = snapshot.find_segments(Selection(frozenset([BOOK.name]), as_recorded=selection.as_recorded))
    visible = {file for _, _, files in segments for file in files}
    complete = {
        file
        for start, end, files in segments
        for file in files
        if start < file.first_at <= file.last_at <= end
    }
    differing = (stored | visible) - (stored & complete)
    if selection.sources is not None:
        differing |= stored
    if not selection.revisions:
        differing |= {file for file in stored if file.max_revision}
    changes = list(map(_describe_file, differing))
    if rows := snapshot.unflushed.get(BOOKS):
        times = rows.get_numpy("available_at")
        changes.append(Change(int(times[0]), int(times[-1]), lambda _: True))
    return changes


def _describe_file(file: DataFile) -> Change:
    return Change(
        file.first_at, file.last_at, lambda name: file.first_instrument <= name <= file.last_instrument
    )


def find_checkpoints(
    version: Snapshot,
    earliest: Mapping[str, int],
    as_of: int,
    changes: Collection[Change],
    is_usable: Callable[[str, int, Continuity], bool],
) -> dict[str, Checkpoint]:
    """Return the last usable checkpoint of each instrument, after its time in `earliest`, up to `as_of`."""
    found: dict[str, Checkpoint] = {}
    bounds, names = dict(earliest), InstrumentFilter(earliest, literal=True)
    files = (file for file in version.checkpoint_files if file.first_at <= as_of)
    for file in sorted(files, key=attrgetter("last_at"), reverse=True):
        if file.last_at <= min(bounds.values()):
            break
        if not names.overlaps(file.first_instrument, file.last_instrument):
            continue
        for time_slice in reversed(read_footer(version.storage, file.path).index.slices):
            if time_slice.first_at > as_of or time_slice.last_at <= min(bounds.values()):
                continue
            for group in time_slice.row_groups:
                if not names.overlaps(group.first_instrument, group.last_instrument):
                    continue
                rows = read_row_groups(version.storage, file.path, [group])
                is_current = ~find_stale_rows(rows, changes)
                headers = zip(*map(rows.iter_values, ("instrument", "available_at", "source")), strict=True)
                for index, (name, time, text) in reversed(list(enumerate(headers))):
                    if is_current[index] and bounds.get(name, as_of) < time <= as_of:
                        continuity = msgspec.json.decode(text, type=Continuity)
                        if is_usable(name, time, continuity):
                            bounds[name] = time
                            found[name] = Checkpoint(time, _decode_state(continuity, rows, index))
    return found


def _decode_state(continuity: Continuity, rows: Rows, index: int) -> BookState:
    lists = [to_numpy(rows.get_array(name)[index].values).copy() for name in BOOK.list_columns]
    return BookState(continuity, Levels(*lists[:2]), Levels(*lists[2:]))
