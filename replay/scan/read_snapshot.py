"""A lake's events as one reader sees them, fixed when the read began."""

import heapq
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, repeat
from operator import attrgetter

import polars as pl

from replay.calendars import Calendar, get_default_calendar_name, get_venue, resolve_calendar
from replay.columnar.rows import Rows
from replay.custom_kinds import merge_kinds
from replay.kinds import Kind, PartitionKey, get_kind
from replay.lake.files import DataFile, StorageClass
from replay.lake.log import Snapshot
from replay.lake.state import merge_catalogs
from replay.lake.unflushed import UnflushedEvents, UnflushedPartition
from replay.scan.merge import SortedRun, iter_chunk_runs, iter_file_runs, iter_lookup_runs
from replay.scan.selection import Selection
from replay.times import EARLIEST, LATEST


@dataclass(frozen=True)
class ReadSnapshot:
    """One version's backfilled events, plus the recorded ones: those of `latest`, then `unflushed`."""

    base: Snapshot
    latest: Snapshot
    unflushed: Mapping[PartitionKey, Rows] = field(default_factory=dict)
    watermark_ns: int = 0
    before_prunes: tuple[Snapshot, ...] = ()
    """The version before each prune since `base`. Each supplies the recorded events that it contains."""
    stored_until: int = LATEST
    """The files' events after this time are excluded."""

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        """The built-in and user-defined kinds by name, in tie order."""
        stored = self.latest.state.settings.kinds
        recorded = [key.kind for key in self.unflushed if key.kind.is_custom]
        return merge_kinds([*stored.values(), *recorded]) if recorded else stored

    def get_kind(self, name: str) -> Kind:
        return get_kind(name, self.kinds)

    def _with_latest_kind(self, partition: PartitionKey) -> PartitionKey:
        """Return `partition` with the fields that were added to a user-defined kind after `base`."""
        return PartitionKey(self.kinds[partition.kind.name]) if partition.kind.is_custom else partition

    @cached_property
    def partitions(self) -> list[PartitionKey]:
        stored = (key for each in (self.base, *self.before_prunes, self.latest) for key in each.files)
        return sorted(map(self._with_latest_kind, {*stored, *self.unflushed}), key=attrgetter("sort_key"))

    @cached_property
    def can_have_flags(self) -> bool:
        return any(partition.kind.name == "flag" for partition in self.partitions)

    @cached_property
    def unflushed_partitions(self) -> dict[PartitionKey, UnflushedPartition]:
        """An object is replaced whenever the rows of its partition change."""
        return UnflushedEvents.from_rows(self.unflushed).partitions

    @cached_property
    def catalog(self) -> pl.DataFrame:
        """Bounds on the `ts` of every series ever stored, for any `as_of`. See `CATALOG_SCHEMA`."""
        parts = [chunk.catalog for each in self.unflushed_partitions.values() for chunk in each.chunks]
        return merge_catalogs(self.latest.catalog, *parts) if parts else self.latest.catalog

    @cached_property
    def calendar_names(self) -> dict[str, str]:
        """By venue, including the venues that occur only in the journal."""
        chunks = (chunk for each in self.unflushed_partitions.values() for chunk in each.chunks)
        names = {name for chunk in chunks for name in chunk.instruments}
        defaults = {venue: get_default_calendar_name(venue) for venue in set(map(get_venue, names))}
        return defaults | self.latest.state.settings.calendars

    def get_calendar(self, instrument: str) -> Calendar:
        return resolve_calendar(instrument, self.calendar_names)

    def resolve_names(self, selection: Selection) -> Selection:
        """Return `selection`, in which a glob that equals a stored name selects only that instrument."""
        if selection.instruments is None or not selection.instruments.globs:
            return selection
        return replace(selection, instruments=selection.instruments.resolve_names(self.catalog["instrument"]))

    def validate_selection(self, selection: Selection) -> None:
        """Raise `InputError` for an instrument that the lake has never stored. Warn of such a timeframe."""
        if selection.instruments is not None and not all(map(self._has_name, selection.instruments.patterns)):
            selection.instruments.require_known(self.catalog["instrument"])
        stored_timeframes = {partition.timeframe for partition in self.partitions}
        for timeframe in sorted((selection.timeframes or set()) - stored_timeframes):
            advice = f"`ingest aggregate --timeframe {timeframe}` makes them from shorter ones"
            self.base.storage.warn_once(f"the lake has no {timeframe} bars yet; {advice}")

    def _has_name(self, name: str) -> bool:
        chunks = (chunk for each in self.unflushed_partitions.values() for chunk in each.chunks)
        return name in self.latest.instruments or any(name in chunk.instruments for chunk in chunks)

    def select_files(self, selection: Selection) -> list[DataFile]:
        return [file for _, _, files in self.find_segments(selection) for file in files]

    def find_segments(self, selection: Selection) -> list[tuple[int, int, list[DataFile]]]:
        """Return the ranges (start, end] of `available_at`, each with the files that supply it."""
        bounds = [EARLIEST - 1, *(each.state.flush_watermark_ns for each in self.before_prunes), LATEST]
        sources = [(self.base, StorageClass.BACKFILLED, EARLIEST - 1, LATEST)]
        sources += zip((*self.before_prunes, self.latest), repeat(StorageClass.RECORDED), bounds, bounds[1:])
        segments = []
        for snapshot, storage_class, start, end in sources:
            is_visible = storage_class is StorageClass.RECORDED or not selection.as_recorded
            selected = [
                file
                for partition, files in snapshot.files.items()
                if is_visible and selection.matches_partition(partition)
                for file in files
                if file.storage_class is storage_class
                and file.last_at > start
                and file.first_at <= self.stored_until
                and selection.overlaps_bounds(partition, file)
            ]
            segments.append((start, min(end, self.stored_until), selected))
        return segments

    def iter_runs(
        self,
        selection: Selection,
        start: int,
        end: int,
        columns: Collection[str] | None = None,
        use_cache: bool = False,
    ) -> Iterator[SortedRun]:
        """Return the selected events in (start, end]. `columns` must cover the selection and the order.

        With `use_cache`, a selection of a few instruments keeps the row groups that it decodes, and its runs
        have no defined order.
        """
        names = selection.instruments.get_lookup_names() if use_cache and selection.instruments else None
        storage = self.base.storage
        iter_stored_runs = partial(iter_lookup_runs, names=names) if names else iter_file_runs
        sources = [
            iter_stored_runs(storage, files, selection, max(start, after), min(end, until), columns)
            for after, until, files in self.find_segments(selection)
            if files and max(start, after) < min(end, until)
        ]
        sources += [
            iter_chunk_runs(key, each.chunks, selection, start, end, names)
            for key, each in self.unflushed_partitions.items()
            if selection.matches_partition(key)
        ]
        runs = heapq.merge(*sources, key=attrgetter("first_at")) if len(sources) > 1 else chain(*sources)
        return (
            run._replace(partition=self._with_latest_kind(run.partition))
            if run.partition.kind.is_custom
            else run
            for run in runs
        )
