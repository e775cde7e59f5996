"""Reads the bars of one pipeline data type, one range of days at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from ingest.pipeline.features import VALUES
from replay.arrays import Ints, Mask
from replay.calendars import Calendar
from replay.columnar.rows import Rows
from replay.events import CONSTRUCTED
from replay.kinds import BAR, PartitionKey
from replay.lake.files import DataFile, RowGroup
from replay.read.frames import iter_row_groups
from replay.reference.sessions import group_frame_by_calendar
from replay.reference.split_steps import read_missing_steps
from replay.reference.validity import read_revision_frame
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.timeframes import parse_timeframe
from replay.times import DAY, EARLIEST, LATEST

OPTIONS = "OPRA:"
REVISION_COLUMNS = ["instrument", "ts", "available_at", "revision", "retracted"]
BAR_COLUMNS = [*REVISION_COLUMNS, *VALUES]
CHUNK_ROWS = 500_000

_ONE_DAY = parse_timeframe("1d")
_IS_OPTION = pl.col("instrument").str.starts_with(OPTIONS)
_VENUE = pl.col("instrument").str.split_exact(":", 1).struct[0]


@dataclass(frozen=True)
class AssetClassFilter:
    """A scan condition that selects either options or all other instruments."""

    is_options: bool

    def can_match(self, partition: PartitionKey, part: DataFile | RowGroup) -> bool:
        first, last = (name[: len(OPTIONS)] for name in (part.first_instrument, part.last_instrument))
        return first <= OPTIONS <= last if self.is_options else not first == OPTIONS == last

    def compute_mask(self, partition: PartitionKey, rows: Rows) -> Mask:
        return rows.map_strings("instrument", lambda name: name.startswith(OPTIONS) == self.is_options, bool)


def hash_rows(*columns: str) -> pl.Expr:
    """Return a 36-bit hash of each row. Their sum fits in an Int64 and does not depend on row order."""
    return (pl.struct(columns).hash() // 2**28).cast(pl.Int64)


@dataclass(frozen=True)
class BarSource:
    """Days are numbered as in `replay.calendars`, and a bar belongs to the day of its session."""

    snapshot: ReadSnapshot
    timeframe: str
    is_options: bool

    def build_selection(self, first_ts: int = EARLIEST, last_ts: int = LATEST) -> Selection:
        bars = Selection(frozenset([BAR.name]), timeframes=frozenset([self.timeframe]))
        return replace(bars, first_ts=first_ts, last_ts=last_ts, condition=AssetClassFilter(self.is_options))

    @cached_property
    def series(self) -> pl.DataFrame:
        """Each `instrument`, with the bounds `first_ts` and `last_ts` on its bars."""
        is_bar = pl.col("kind").is_in([BAR.name, CONSTRUCTED])
        series = self.snapshot.catalog.filter(is_bar, self.is_options == _IS_OPTION, timeframe=self.timeframe)
        return series.group_by("instrument").agg(pl.min("first_ts"), pl.max("last_ts"))

    @cached_property
    def missing_steps(self) -> pl.DataFrame:
        """The splits that the bars do not show, from `find_missing_steps`."""
        missing_steps = read_missing_steps(self.snapshot, self.build_selection(), LATEST)
        return missing_steps.filter(self.is_options == _IS_OPTION)

    @cached_property
    def last_available_at(self) -> int:
        """An upper bound on the bars' `available_at`."""
        snapshot, selection = self.snapshot, self.build_selection()
        unflushed = (rows for key, rows in snapshot.unflushed.items() if selection.matches_partition(key))
        times = [int(rows.get_numpy("available_at").max(initial=EARLIEST)) for rows in unflushed]
        return max([EARLIEST, *times, *(file.last_at for file in snapshot.select_files(selection))])

    @cached_property
    def _venues(self) -> list[str]:
        return self.series.select(_VENUE.unique()).to_series().to_list()

    @cached_property
    def _calendars(self) -> set[Calendar]:
        return set(map(self.snapshot.get_calendar, self._venues))

    def filter_venues(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the rows of `frame` whose `instrument` is on a venue with bars."""
        return frame.filter(_VENUE.is_in(self._venues))

    def add_days(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Add each row's session `day`. The order of rows can change."""
        parts = [frame.clear().with_columns(day="ts")]
        for calendar, part in group_frame_by_calendar(self.snapshot, frame):
            times, indices = np.unique(part["ts"].to_numpy(), return_inverse=True)
            parts.append(part.with_columns(day=_to_session_days(calendar, times).take(indices)))
        return pl.concat(parts)

    def get_day_range(self, first_ts: int, last_ts: int) -> range:
        """Return the days that bars with a `ts` in [`first_ts`, `last_ts`] can belong to."""
        days = [_to_session_days(calendar, np.array([first_ts, last_ts])) for calendar in self._calendars]
        return range(np.min(days), np.max(days) + 1) if days else range(0)

    @cached_property
    def days(self) -> range:
        return self.get_day_range(*self.series.select(pl.min("first_ts"), pl.max("last_ts")).row(0))

    def get_ts_bounds(self, days: range) -> tuple[int, int]:
        """Return the first and last `ts` of `days` over all venues, both included."""
        bounds = []
        for calendar in self._calendars:
            start, end = calendar.to_midnight(np.array([days.start, days.stop])).tolist()
            sessions = calendar.get_sessions(start, end)
            bounds += [start, end, *sessions.open[sessions.day == days.start].tolist()]
        return min(bounds, default=days.start * DAY), max(bounds, default=days.stop * DAY) - 1

    def read_bars(self, selection: Selection) -> pl.DataFrame:
        return self.add_days(read_revision_frame(self.snapshot, BAR, selection, LATEST, BAR_COLUMNS))

    def read_days(self, days: range) -> pl.DataFrame:
        bars = self.read_bars(self.build_selection(*self.get_ts_bounds(days)))
        return bars.filter(pl.col("day").is_between(days.start, days.stop - 1))

    def split_days(self, days: set[int]) -> Iterator[range]:
        """Yield `days` as contiguous ranges of at most `CHUNK_ROWS` bars, or of one day."""
        ordered = np.array(sorted(days), np.int64)
        for run in np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1) if days else ():
            yield from self._split_in_halves(range(int(run[0]), int(run[-1]) + 1))

    def _split_in_halves(self, days: range) -> Iterator[range]:
        groups = iter_row_groups(self.snapshot, self.build_selection(*self.get_ts_bounds(days)), LATEST)
        if len(days) == 1 or sum(group.row_count for group in groups) <= CHUNK_ROWS:
            yield days
        else:
            yield from self._split_in_halves(days[: len(days) // 2])
            yield from self._split_in_halves(days[len(days) // 2 :])


def _to_session_days(calendar: Calendar, ts: Ints) -> Ints:
    return calendar.to_day(calendar.compute_buckets(ts, _ONE_DAY)[0])
