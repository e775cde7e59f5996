"""A picklable scan of a fixed snapshot, which reads only the columns that it needs."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from replay.columnar.batch import Batch
from replay.events import MARKET_WIDE
from replay.kinds import PartitionKey
from replay.lake.files import DataFile, RowGroup, read_footer
from replay.scan.conditions import get_conditions
from replay.scan.merge import merge_runs
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.stream.markers import Items
from replay.stream.universe import restrict_to_universe
from replay.times import to_text


@dataclass(frozen=True)
class Scan:
    """The events in (start, end]. Columns outside `requested_columns` may be null."""

    snapshot: ReadSnapshot
    selection: Selection
    start: int
    end: int
    requested_columns: Collection[str] | None = None

    @cached_property
    def files(self) -> list[DataFile]:
        files = self.snapshot.select_files(self.selection)
        return [file for file in files if file.last_at > self.start and file.first_at <= self.end]

    @cached_property
    def instruments(self) -> list[str]:
        """The sorted names that the scan can return, except `MARKET_WIDE`."""
        kinds = self.selection.kinds
        series = self.snapshot.catalog
        series = series.filter(series["instrument"] != MARKET_WIDE)
        if kinds is not None and "bar" not in kinds:
            series = series.filter(series["kind"].is_in(kinds))
        selected = self.selection.instruments
        return [name for name in series["instrument"].unique().sort() if selected is None or name in selected]

    @cached_property
    def columns(self) -> set[str] | None:
        """The requested columns, and those that the selection and the order need. None for all."""
        if self.requested_columns is None or self.selection.universe is not None:
            return None
        columns = {*self.requested_columns, "available_at", "instrument", "ts", "revision"}
        if self.selection.sources is not None:
            columns.add("source")
        columns.update(*(condition.columns for condition in get_conditions(self.selection)))
        for partition in filter(self.selection.matches_partition, self.snapshot.partitions):
            if not partition.kind.spec.sequence_field or self._needs_ids_for_order(partition):
                columns.update(partition.kind.primary_key)
            columns.update([field.name for field in partition.kind.fields.values() if field.label in columns])
        return columns

    def _needs_ids_for_order(self, partition: PartitionKey) -> bool:
        """Return False if the files are disjoint and unrevised, so the expensive ids need not be read."""
        files = [file for file in self.files if file.partition == partition]
        files.sort(key=lambda file: file.first_at)
        return (
            partition in self.snapshot.unflushed
            or any(file.max_revision for file in files)
            or any(after.first_at <= before.last_at for before, after in pairwise(files))
        )

    def select_row_groups(self, file: DataFile) -> list[RowGroup]:
        return [
            row_group
            for time_slice in read_footer(self.snapshot.base.storage, file.path).index.slices
            if time_slice.last_at > self.start and time_slice.first_at <= self.end
            for row_group in time_slice.row_groups
            if self.selection.overlaps_bounds(file.partition, row_group)
        ]

    def iter_items(self) -> Items:
        """Return the batches, of which the last one reaches `end` and may be empty."""

        def read_items(selection: Selection) -> Items:
            runs = self.snapshot.iter_runs(selection, self.start, self.end, self.columns)
            yield from merge_runs(runs, self.end)

        return restrict_to_universe(
            read_items, self.snapshot, self.selection, self.start, is_within_snapshot=True
        )

    def iter_batches(self) -> Iterator[Batch]:
        return (item for item in self.iter_items() if isinstance(item, Batch) and len(item))

    def explain(self, steps: Iterable[object] = ()) -> str:
        """Format the plan and then `steps`, with the files and bytes that the scan reads and skips."""
        base, selection, defaults = self.snapshot.base, self.selection, Selection().filters
        all_files = self.snapshot.select_files(Selection())
        sizes = [size for file in self.files if (size := self._count_read_bytes(file)) is not None]
        total = sum(file.size for file in all_files)
        filters = {name: value for name, value in selection.filters.items() if value != defaults[name]}
        lines = [
            f"scan {base.storage.name}, version {base.version}",
            f"  available in ({to_text(self.start)}, {to_text(self.end)}]",
            *(f"  {name}: {format_list(value, 8)}" for name, value in filters.items()),
            *(f"  {condition}" for condition in get_conditions(selection)),
            f"  columns: {'all' if self.columns is None else format_list(sorted(self.columns), 40)}",
            f"  files: reads {len(sizes):,} of {len(all_files):,}, skips {len(all_files) - len(sizes):,}",
            f"  bytes: reads {sum(sizes):,} of {total:,}, skips {total - sum(sizes):,}",
        ]
        return "\n".join([*lines, *map(str, steps)])

    def _count_read_bytes(self, file: DataFile) -> int | None:
        """Return the size of `file` minus the skipped column chunks, or None if no row of it is read."""
        if not (selected_groups := {row_group.index for row_group in self.select_row_groups(file)}):
            return None
        metadata = read_footer(self.snapshot.base.storage, file.path).metadata
        skipped: int = sum(
            metadata.row_group(group).column(index).total_compressed_size
            for group in range(metadata.num_row_groups)
            for index, name in enumerate(metadata.schema.names)
            if group not in selected_groups or (self.columns is not None and name not in self.columns)
        )
        return file.size - skipped


def format_list(value: object, max_count: int) -> str:
    if not isinstance(value, list):
        return str(value)
    suffix = f" and {len(value) - max_count:,} more" if len(value) > max_count else ""
    return ", ".join(value[:max_count]) + suffix
