"""Restricts a stream to the members of a universe."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import polars as pl

from replay.arrays import Mask
from replay.columnar.batch import Batch
from replay.columnar.rows import Rows
from replay.events import MARKET_WIDE
from replay.kinds import PartitionKey
from replay.lake.files import DataFile, RowGroup
from replay.reference.membership import MEMBERSHIP, MEMBERSHIP_PARTITIONS, MembershipChange, MembershipTracker
from replay.reference.symbols import INSTRUMENT
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.stream.markers import Items


def restrict_to_universe(
    read_items: Callable[[Selection], Items],
    snapshot: ReadSnapshot,
    selection: Selection,
    start: int,
    refresh: Callable[[], ReadSnapshot] | None = None,
    *,
    is_within_snapshot: bool = False,
) -> Items:
    """Return the universe's events after `start`, and those of its members at each `available_at`.

    A follower may start after the watermark of `snapshot`. `refresh` then returns a snapshot that reaches it.
    `is_within_snapshot` says that `read_items` has no event that `snapshot` lacks, and so no new membership.
    """
    if (name := selection.universe) is None:
        return read_items(selection)
    extended = selection if is_within_snapshot else _MembershipSelection(**vars(selection))

    def filter_items(tracker: MembershipTracker) -> Items:
        is_behind = snapshot.watermark_ns < start
        with closing(read_items(extended)) as items:
            for item in items:
                if isinstance(item, Batch) and is_behind and refresh is not None and item.until > start:
                    tracker, is_behind = MembershipTracker.from_snapshot(refresh(), name, start), False
                yield _filter_members(item, tracker, selection) if isinstance(item, Batch) else item

    return filter_items(MembershipTracker.from_snapshot(snapshot, name, start))


@dataclass(frozen=True)
class _MembershipSelection(Selection):
    """A selection plus every event that can change the membership, so that recorded changes are seen."""

    def matches_partition(self, partition: PartitionKey) -> bool:
        return partition in MEMBERSHIP_PARTITIONS or super().matches_partition(partition)

    def overlaps_bounds(self, partition: PartitionKey, bounds: DataFile | RowGroup) -> bool:
        return partition in MEMBERSHIP_PARTITIONS or super().overlaps_bounds(partition, bounds)

    def filter_rows(self, partition: PartitionKey, rows: Rows) -> Rows:
        return rows if partition in MEMBERSHIP_PARTITIONS else super().filter_rows(partition, rows)


def _filter_members(batch: Batch, tracker: MembershipTracker, selection: Selection) -> Batch:
    for partition in MEMBERSHIP_PARTITIONS:
        if partition in batch.partitions:
            tracker.add_events(partition, batch.partitions[partition])
    changes = tracker.advance_to(batch.until)

    def filter_rows(partition: PartitionKey, rows: Rows) -> Rows:
        if partition in MEMBERSHIP_PARTITIONS and not len(rows := selection.filter_rows(partition, rows)):
            return rows
        keep = _compute_member_mask(rows, tracker, changes)
        if partition.kind is MEMBERSHIP:
            keep |= rows.map_strings("universe", tracker.name.__eq__, np.bool_)
        elif partition.kind is INSTRUMENT:
            # The delisting that ends a membership is delivered too.
            keep |= _compute_member_mask(rows, tracker, changes, earlier_ns=1)
        elif partition.kind.is_custom:
            keep |= rows.map_strings("instrument", MARKET_WIDE.__eq__, np.bool_)
        return rows.filter(keep)

    return batch.map_rows(filter_rows)


def _compute_member_mask(
    rows: Rows, tracker: MembershipTracker, changes: list[MembershipChange], earlier_ns: int = 0
) -> Mask:
    """Return a mask of the rows that were members at `available_at`. `tracker` has applied `changes`."""
    keep: Mask = rows.map_strings("instrument", tracker.members.__contains__, np.bool_)
    if changes:
        changed_names = {change.instrument for change in changes}
        indices = np.flatnonzero(rows.map_strings("instrument", changed_names.__contains__, np.bool_))
        columns = ["instrument", "available_at"]
        events = rows.select(columns).take(indices).to_frame(columns)
        next_changes = events.select("instrument", time=pl.col("available_at") - earlier_ns).join_asof(
            pl.DataFrame(changes, orient="row"),
            on="time",
            by="instrument",
            strategy="forward",
            allow_exact_matches=False,
            check_sortedness=False,
        )
        # Before its next change, an instrument's membership is the inverse of that change.
        keep[indices] = (~next_changes["member"]).fill_null(pl.Series(keep[indices])).to_numpy()
    return keep
