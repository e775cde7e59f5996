"""Pruning: removes old keys with all their revisions, in a new version."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np
import polars as pl

from ingest.commit.lake_writer import load_settings
from ingest.derive.buckets import can_construct
from ingest.derive.liquidity import WINDOW_DAYS, get_turnover_series
from ingest.derive.pruned import record_prune
from ingest.derive.universe import get_universe_definitions
from ingest.transaction.bar_loading import group_spans_by_calendar
from ingest.transaction.history import filter_vendor_rows, get_key_columns
from ingest.transaction.matching import NO_ROWS, compute_semi_join_mask, concat_rows
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from ingest.upkeep.versions import open_existing_writer
from replay.api import Lake
from replay.arrays import Mask
from replay.columnar.rows import Rows
from replay.errors import InputError
from replay.events import CONSTRUCTED
from replay.kinds import BAR, FLAG, TRADE, UTC_NS, Kind, PartitionKey
from replay.lake.files import StorageClass, read_file, read_footer, read_row_groups
from replay.lake.storage import Location
from replay.scan.selection import OneOrMore, Selection
from replay.timeframes import parse_timeframe
from replay.times import DAY, EARLIEST, Clock, DurationLike, TimeLike, parse_duration, to_ns

_GROUP_SCHEMA = dict.fromkeys(["kind", "timeframe", "source"], pl.String)
_SUMMARY_SCHEMA = {**_GROUP_SCHEMA, **dict.fromkeys(["events", "first_ts", "last_ts"], pl.Int64)}
_BAR_KEY = ["instrument", "ts"]


@dataclass(frozen=True)
class PruneResult:
    removed: pl.DataFrame
    """A row for each kind, timeframe and source: the number of `events`, and their first and last `ts`."""
    version: int | None = None
    """The version without them. None if nothing was changed."""

    def __str__(self) -> str:
        count = self.removed["events"].sum()
        if not count:
            return "nothing to remove"
        if self.version is None:
            return f"would remove {count:,} events; nothing was changed (--yes removes them)"
        return f"version {self.version}: removed {count:,} events; `ingest vacuum` frees their space"


def prune(
    lake: Location,
    kinds: OneOrMore,
    *,
    older_than: DurationLike | None = None,
    before: TimeLike | None = None,
    timeframes: OneOrMore = None,
    sources: OneOrMore = None,
    apply: bool = False,
    clock: Clock = time.time_ns,
) -> PruneResult:
    """Report the events whose `ts` is `older_than` a duration or `before` a time. `apply` removes them.

    A key is removed with all its revisions, and only if all are from `sources`. A bar's flags are removed
    with it. Bars constructed from the removed events are kept unchanged.
    """
    selection = Selection.from_filters(kinds, None, timeframes, sources)
    _require_prunable(selection, load_settings(lake).kinds)
    now = clock()
    if before is None and older_than is not None:
        cutoff = now - parse_duration(older_than, "older_than (--older-than)")
    elif before is not None and older_than is None:
        cutoff = min(to_ns(before, "before (--before)"), now)
    else:
        raise InputError("pass either --older-than (older_than='90d') or --before (before='2024-01-01')")
    if not apply:
        snapshot = Lake(lake).get_snapshot()
        pruner = _Pruner(Transaction(snapshot.base, now), selection, cutoff, False, snapshot.unflushed)
        return PruneResult(pruner.prune_partitions())

    summaries = []

    def remove_events(transaction: Transaction) -> None:
        transaction.flush()
        summaries.append(_Pruner(transaction, selection, cutoff, True).prune_partitions())

    with open_existing_writer(lake, clock) as writer:
        # Recomputes that are due still need their inputs.
        writer.commit("prune: derive first", lambda transaction: None)
        version = writer.commit(f"prune {' '.join(sorted(selection.kinds or ()))}", remove_events).version
    return PruneResult(summaries[-1], version if len(summaries[-1]) else None)


def _require_prunable(selection: Selection, kinds: dict[str, Kind]) -> None:
    prunable = [name for name, kind in kinds.items() if kind.spec.is_prunable]
    if not selection.kinds:
        raise InputError(f"name the kinds (--kind) to prune: {', '.join(prunable)}")
    selected = selection.select_kinds(kinds)
    for kind in sorted(selection.kinds - {*prunable}):
        raise InputError(f"{kind} events cannot be pruned, since current reads depend on the oldest of them")
    if selection.timeframes is not None and not any(kind.has_timeframe for kind in selected):
        raise InputError("timeframes (--timeframe) selects bars and flags only; other kinds have none")


@dataclass
class _Pruner:
    transaction: Transaction
    selection: Selection
    cutoff: int
    should_apply: bool
    unflushed: Mapping[PartitionKey, Rows] = field(default_factory=dict)
    """Recorded events that are in no file yet. Only a preview has any."""
    _summaries: list[pl.DataFrame] = field(default_factory=list)

    def prune_partitions(self) -> pl.DataFrame:
        """Prune the selected partitions and the flags of their removed bars, and return the summary."""
        orphans: dict[PartitionKey, Rows] = {}
        for partition in sorted({*self.transaction.partitions, *self.unflushed}, key=attrgetter("sort_key")):
            is_selected = self.selection.matches_partition(partition) or partition in orphans
            if is_selected and (flagged := self._prune_partition(partition, orphans.get(partition))):
                orphans[PartitionKey(FLAG, partition.timeframe)] = flagged
        summary = pl.concat([pl.DataFrame(schema=_SUMMARY_SCHEMA), *self._summaries])
        totals = pl.sum("events"), pl.min("first_ts").cast(UTC_NS), pl.max("last_ts").cast(UTC_NS)
        return summary.group_by(list(_GROUP_SCHEMA), maintain_order=True).agg(totals)

    def _prune_partition(self, partition: PartitionKey, orphans: Rows | None) -> Rows:
        """Return the keys of the removed bars that have flags. Flags with a key in `orphans` are removed."""
        transaction, cutoffs = self.transaction, self._compute_cutoffs(partition)
        revised_keys = self._find_revised_keys(partition)
        flags, is_bar = PartitionKey(FLAG, partition.timeframe), partition.kind is BAR
        old_flags = self._iter_old_rows(flags, _BAR_KEY) if is_bar else ()
        flag_keys = concat_rows(rows.select(_BAR_KEY) for _, rows in old_flags)
        flagged, vendor_spans = list[Rows](), list[Spans]()

        def select_removed(storage_class: StorageClass, rows: Rows) -> Mask:
            """Return a mask of the `rows` to remove, and add those to the summary."""
            row_cutoffs = rows.map_strings("instrument", lambda name: cutoffs.get(name, EARLIEST), np.int64)
            mask: Mask = (rows.get_numpy("ts") < row_cutoffs) & self._is_selected(
                partition, rows, *revised_keys
            )
            if orphans is not None:
                mask |= compute_semi_join_mask(rows, orphans, _BAR_KEY)
            if storage_class is not StorageClass.REPEATED and (removed := rows.filter(mask)):
                self._summaries.append(_summarize_rows(partition, removed))
                flagged.append(
                    removed.select(_BAR_KEY).filter(compute_semi_join_mask(removed, flag_keys, _BAR_KEY))
                )
                if vendor_rows := filter_vendor_rows(removed):
                    vendor_spans[:] = [Spans.union([*vendor_spans, Spans.from_rows(vendor_rows)])]
            return mask

        if rows := self.unflushed.get(partition):
            select_removed(StorageClass.RECORDED, rows)
        for file in [file for file in transaction.files.get(partition, ()) if file.first_ts < self.cutoff]:
            rows = self._read_columns(file.path, [*partition.kind.primary_key, "source", "available_at"])
            if (is_removed := select_removed(file.storage_class, rows)).any() and self.should_apply:
                if not is_removed.all():
                    remaining = read_file(transaction.storage, file.path).filter(~is_removed)
                    transaction.write_files(partition, file.storage_class, remaining)
                transaction.drop_file(file)
        if self.should_apply and vendor_spans:
            record_prune(transaction, partition, self.cutoff, vendor_spans[0])
        return concat_rows(flagged)

    def _compute_cutoffs(self, partition: PartitionKey) -> dict[str, int]:
        """Return the cutoff by instrument, moved back to keep the inputs of future derived events."""
        transaction, settings, cutoff = self.transaction, self.transaction.settings, self.cutoff
        if get_universe_definitions(transaction) and partition in get_turnover_series(transaction):
            cutoff = min(cutoff, transaction.now - 2 * WINDOW_DAYS * DAY)
        series = transaction.get_series_spans(partition)
        if partition in self.unflushed:
            series = Spans.union([series, Spans.from_rows(self.unflushed[partition])])
        kinds = [partition.kind.name, CONSTRUCTED] if partition.kind is BAR else [partition.kind.name]
        catalog = transaction.base.catalog.filter(pl.col("kind").is_in(kinds), timeframe=partition.timeframe)
        cutoffs = dict.fromkeys([*catalog["instrument"], *series.instruments], cutoff)
        for target in map(parse_timeframe, settings.timeframes):
            if partition.kind in (BAR, TRADE) and can_construct(partition, target):
                old_series = series.filter(series.first_ts < cutoff)
                for calendar, spans in group_spans_by_calendar(transaction, old_series):
                    start = int(calendar.compute_buckets(np.array([cutoff]), target)[0][0])
                    cutoffs |= {name: min(cutoffs[name], start) for name in spans.instruments}
        return cutoffs

    def _is_selected(self, partition: PartitionKey, rows: Rows, revised_keys: Rows, kept_keys: Rows) -> Mask:
        sources, key = self.selection.sources, get_key_columns(partition.kind)
        if sources is None or not self.selection.matches_partition(partition):
            return np.full(len(rows), self.selection.matches_partition(partition))
        is_selected: Mask = rows.map_strings("source", sources.__contains__, np.bool_)
        is_selected |= compute_semi_join_mask(rows, revised_keys, key)
        return is_selected & ~compute_semi_join_mask(rows, kept_keys, key)

    def _find_revised_keys(self, partition: PartitionKey) -> tuple[Rows, Rows]:
        """Return the keys that have several rows, and those among them with an unselected source."""
        sources, key = self.selection.sources, get_key_columns(partition.kind)
        if sources is None:
            return NO_ROWS, NO_ROWS
        revised = concat_rows(
            rows.select(key).filter((rows.get_numpy("revision") > 0) | (storage is StorageClass.REPEATED))
            for storage, rows in self._iter_old_rows(partition, [*key, "revision"], only_revised=True)
        )
        unselected = (
            rows.filter(~rows.map_strings("source", sources.__contains__, np.bool_)).select(key)
            for storage_class, rows in (self._iter_old_rows(partition, [*key, "source"]) if revised else ())
            if storage_class is not StorageClass.REPEATED
        )
        return revised, concat_rows(
            rows.filter(compute_semi_join_mask(rows, revised, key)) for rows in unselected
        )

    def _iter_old_rows(
        self, partition: PartitionKey, columns: list[str], only_revised: bool = False
    ) -> Iterator[tuple[StorageClass, Rows]]:
        for file in self.transaction.files.get(partition, ()):
            has_revisions = file.max_revision or file.storage_class is StorageClass.REPEATED
            if file.first_ts < self.cutoff and (has_revisions or not only_revised):
                yield file.storage_class, self._read_columns(file.path, columns)
        if partition in self.unflushed:
            yield StorageClass.RECORDED, self.unflushed[partition]

    def _read_columns(self, path: str, columns: list[str]) -> Rows:
        storage = self.transaction.storage
        row_groups = [group for part in read_footer(storage, path).index.slices for group in part.row_groups]
        return read_row_groups(storage, path, row_groups, columns)


def _summarize_rows(partition: PartitionKey, rows: Rows) -> pl.DataFrame:
    by_source = rows.to_frame(["source", "ts"]).group_by("source")
    totals = by_source.agg(events=pl.len().cast(pl.Int64), first_ts=pl.min("ts"), last_ts=pl.max("ts"))
    timeframe = pl.lit(partition.timeframe or None, pl.String)
    totals = totals.with_columns(kind=pl.lit(partition.kind.name), timeframe=timeframe)
    return totals.sort("source").select(list(_SUMMARY_SCHEMA))
