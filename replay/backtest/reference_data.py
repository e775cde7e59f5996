"""The listings, corporate actions, option adjustments and funding rates that a run's accounts need."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from replay.calendars import Calendar
from replay.columnar.batch import Batch
from replay.kinds import KINDS, PartitionKey
from replay.reference.corporate_actions import ACTION_FIELDS
from replay.reference.option_adjustments import ADJUSTMENT_FIELDS
from replay.reference.symbol_intervals import LISTING_FIELDS, qualify_previous_ids
from replay.reference.validity import compute_validity_intervals, get_revision_columns, read_revision_frame
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.times import EARLIEST

_FIELDS = {
    "instrument": [*LISTING_FIELDS, "multiplier", "currency", "is_inverse"],
    "corporate_action": ACTION_FIELDS,
    "funding": ["rate"],
    "option_adjustment": ADJUSTMENT_FIELDS,
}
_COLUMNS = {kind: get_revision_columns(KINDS[kind], fields) for kind, fields in _FIELDS.items()}


@dataclass(frozen=True)
class ReferenceData:
    snapshot: ReadSnapshot | None
    """None for a topic without a lake."""
    get_calendar: Callable[[str], Calendar]
    revisions: dict[str, pl.DataFrame]
    """Every revision, by kind."""

    @classmethod
    def create_empty(cls, snapshot: ReadSnapshot | None, get_calendar: Callable[[str], Calendar]) -> Self:
        frames = {
            kind: pl.DataFrame(schema=KINDS[kind].polars_schema).select(columns)
            for kind, columns in _COLUMNS.items()
        }
        return cls(snapshot, get_calendar, frames)

    def with_stored(
        self, kind: str, as_of: int, symbols: Collection[str] | None = None, first_ts: int = EARLIEST
    ) -> Self:
        """Return a copy with the snapshot's revisions of `kind` that are available at `as_of`."""
        if self.snapshot is None:
            return self
        instruments = None if symbols is None else InstrumentFilter(symbols, literal=True)
        selection = Selection(instruments=instruments, first_ts=first_ts)
        frame = read_revision_frame(self.snapshot, KINDS[kind], selection, as_of, _COLUMNS[kind])
        return replace(self, revisions=self.revisions | {kind: frame})

    def with_batch(self, batch: Batch) -> Self:
        """Return a copy with the revisions in `batch` appended, or `self` if it has none."""
        appended = {
            kind: pl.concat([self.revisions[kind], rows.to_frame(columns)], rechunk=True)
            for kind, columns in _COLUMNS.items()
            if (rows := batch.partitions.get(PartitionKey(KINDS[kind])))
        }
        return replace(self, revisions=self.revisions | appended) if appended else self

    def compute_intervals(self, kind: str, as_of: int) -> pl.DataFrame:
        """Return the validity intervals of `kind` that start by `as_of`."""
        intervals = compute_validity_intervals(KINDS[kind], self.revisions[kind], as_of)
        return qualify_previous_ids(intervals) if kind == "instrument" else intervals
