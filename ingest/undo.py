"""Reverts an import, in a new version."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np

from ingest.commit.lake_writer import open_writer
from ingest.delivery import Report
from ingest.derive import derive_events
from ingest.derive.pruned import find_pruned_rows
from ingest.parsing.availability import CLAMPED, clamp_to_span_ends
from ingest.reconcile import relocation, rewrite
from ingest.reconcile.actions import reselect_actions
from ingest.transaction import coverage
from ingest.transaction.history import get_key_columns
from ingest.transaction.matching import compute_group_ids, compute_semi_join_mask, concat_rows, diff_rows
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.api import Lake
from replay.calendars import get_venue
from replay.columnar.rows import Rows
from replay.errors import InputError
from replay.kinds import ACTION, PartitionKey
from replay.lake.files import StorageClass
from replay.lake.log import DeltaLog, Snapshot
from replay.lake.state import LakeState
from replay.lake.storage import Location
from replay.read.fundamentals import FUNDAMENTAL
from replay.times import EARLIEST, LATEST, Clock
from replay.traits import AT_FILING

_COUNT_LABELS = {
    "removed": "rows taken back",
    "restored": "rows restored",
    "kept": "rows kept, as their facts were recorded live",
}
_PRUNED = "rows not restored, as their time has been pruned"
_SERIES_KEY = ("instrument", "ts")
_NON_IMPORT_ACTION = re.compile("aggregate|compact|configure|define|prune|record|start|tag|universe|vacuum")


def undo(lake: Location, version: int | str, *, clock: Clock = time.time_ns) -> Report:
    """Remove the rows that `version` imported, and restore those that it replaced.

    Later revisions of their facts are renumbered, what derives from them is rebuilt, and a backfill will
    fetch their time again. Every earlier version stays as it was. An undo can itself be undone.
    """
    version = Lake(lake, version).version
    with open_writer(lake, clock) as writer:
        _require_import(writer.log, version)
        after = writer.log.load_version(version)
        before = writer.log.load_version(version - 1) if version else Snapshot(after.storage)
        revert = partial(_revert_version, before=before, after=after)
        return writer.commit(f"undo {version}", revert, backdate=True)


def _require_import(log: DeltaLog, version: int) -> None:
    actions: dict[int, str | None] = dict(log.versions().select("version", "action").iter_rows())
    if _NON_IMPORT_ACTION.match(actions[version] or ""):
        raise InputError(f"version {version} is no import ({actions[version]}), so it cannot be undone")
    for later, action in actions.items():
        if action == f"undo {version}":
            raise InputError(f"version {version} was already undone, by version {later}")


def _revert_version(transaction: Transaction, before: Snapshot, after: Snapshot) -> None:
    counts = Counter[str]()
    _revert_coverage(transaction.state, before.state, after.state)
    _restore_calendars(transaction, before.state, after.state)
    for partition, imported, replaced in _diff_versions(*map(transaction.open_snapshot, (before, after))):
        if partition.kind is FUNDAMENTAL:
            version = transaction.open_snapshot(after)
            imported, replaced = relocation.follow_moved_filings(transaction, version, imported, replaced)
        restorations = _prepare_restored(transaction, partition, imported, replaced, after.state)
        counts += rewrite.rewrite_history(transaction, partition, imported, restorations)
        if partition.kind is ACTION and len(changed := concat_rows([imported, restorations])):
            reselect_actions(transaction, changed)
        # Another backfill may have found these rows stored, and so covered their time.
        if transaction.state.feature_metadata.coverage:
            removed = imported.filter(~compute_semi_join_mask(imported, replaced, _SERIES_KEY))
            _remove_row_coverage(transaction, partition, removed)
        transaction.flush(force=False)
    transaction.report.counts.update({_COUNT_LABELS[name]: count for name, count in counts.items()})
    current, old, new = (side.state.feature_metadata for side in (transaction, before, after))
    for name in current.__struct_fields__:
        if name != "coverage" and getattr(current, name) == getattr(new, name):
            setattr(current, name, getattr(old, name))
    # Copies that the undone version merged are restored, and each was imported under its own symbol.
    relocation.rebuild_reassigned_filings(transaction, merges_copies=False)
    derive_events(transaction)
    transaction.report.added.clear()
    _revert_settings(transaction, before.state, after.state)


def _prepare_restored(
    transaction: Transaction, partition: PartitionKey, imported: Rows, replaced: Rows, undone: LakeState
) -> Rows:
    """Return the `replaced` rows outside pruned time, with none available before its span's end.

    A row that `imported` only filled in never left the lake, so it keeps its time.
    """
    if not len(replaced):
        return replaced
    rows = replaced.filter(~find_pruned_rows(transaction, partition, replaced, undone))
    transaction.report.counts[_PRUNED] += len(replaced) - len(rows)
    key, stored_times = [*get_key_columns(partition.kind), "available_at"], rows.get_numpy("available_at")
    clamped = clamp_to_span_ends(transaction.settings, partition, rows, is_derived=False)
    is_filled_in = compute_semi_join_mask(rows, imported, key)
    times = np.where(is_filled_in, stored_times, clamped.get_numpy("available_at"))
    if not (delayed_count := int((times > stored_times).sum())):
        return rows
    transaction.report.counts[CLAMPED] += delayed_count
    # Of the revisions that now share one time, the last one is kept.
    latest_first = rows.with_numpy(available_at=times).take(np.argsort(-stored_times))
    return latest_first.take(np.unique(compute_group_ids([latest_first], key)[0]))


def _diff_versions(before: Transaction, after: Transaction) -> Iterator[tuple[PartitionKey, Rows, Rows]]:
    """Yield the rows that `after` added and removed, ignoring rows that only moved between files."""
    for partition in sorted({*before.files, *after.files}, key=lambda partition: partition.sort_key):
        files = {*before.files.get(partition, ())} ^ {*after.files.get(partition, ())}
        files = {file for file in files if file.storage_class is not StorageClass.RECORDED}
        series = after.get_series_spans(partition)
        if not files or not len(series):
            continue
        if partition.kind.is_ts_fixed:
            first_ts, last_ts = min(file.first_ts for file in files), max(file.last_ts for file in files)
            series = series.clip_bounds(first_ts, last_ts)
        for part in before.split_spans(partition, series):
            for chunk in after.split_spans(partition, part):
                new, old = (rewrite.load_imported_rows(side, partition, chunk) for side in (after, before))
                yield partition, *diff_rows(new, old, rewrite.get_identity_columns(partition.kind))


def _revert_coverage(state: LakeState, before: LakeState, after: LakeState) -> None:
    for key in coverage.list_coverage_keys(after):
        new, old = coverage.get_coverage(after, key), coverage.get_coverage(before, key)
        coverage.remove_coverage(state, key, coverage.subtract_spans(new, old))


def _remove_row_coverage(transaction: Transaction, partition: PartitionKey, rows: Rows) -> None:
    if not len(rows):
        return
    spans = Spans.from_rows(rows)
    if partition.kind.spec.availability == AT_FILING:
        # Filings are covered by their own dates, which are not those of their periods.
        spans = spans.with_bounds(EARLIEST, LATEST)
    uncovered: dict[str, list[coverage.Span]] = {}
    for name, first_ts, last_ts in zip(spans.instruments, spans.first_ts, spans.last_ts, strict=True):
        for instrument in (name, f"{get_venue(name)}:*"):
            uncovered.setdefault(instrument, []).append(coverage.Span(int(first_ts), int(last_ts) + 1))
    for key in coverage.list_coverage_keys(transaction.state):
        is_same_partition = (key.kind, key.timeframe) == (partition.kind.name, partition.timeframe)
        if is_same_partition and key.instrument in uncovered:
            coverage.remove_coverage(transaction.state, key, uncovered[key.instrument])


def _revert_entry[T](current: dict[str, T], before: dict[str, T], after: dict[str, T], key: str) -> None:
    """Restore the entry of `key` from `before`, unless it has changed since `after`."""
    if current.get(key) == after.get(key):
        if key in before:
            current[key] = before[key]
        else:
            current.pop(key, None)


def _restore_calendars(transaction: Transaction, before: LakeState, after: LakeState) -> None:
    """Restore the calendars that `after` removed, since the restored rows were stamped by them."""
    for venue in before.settings.calendars.keys() - after.settings.calendars:
        name = before.settings.calendars[venue]
        if transaction.settings.calendars.setdefault(venue, name) != name:
            raise InputError(f"the rows of {venue} cannot come back: its calendar is no longer {name}")


def _revert_settings(transaction: Transaction, before: LakeState, after: LakeState) -> None:
    """Revert the lags that the import set, and the calendars of venues that now have no rows."""
    old, new = before.settings, after.settings
    for key in old.lags_ns.keys() | new.lags_ns.keys():
        _revert_entry(transaction.settings.lags_ns, old.lags_ns, new.lags_ns, key)
    for venue in new.calendars.keys() - old.calendars:
        if not any(_has_venue_rows(transaction, partition, venue) for partition in transaction.partitions):
            _revert_entry(transaction.settings.calendars, old.calendars, new.calendars, venue)


def _has_venue_rows(transaction: Transaction, partition: PartitionKey, venue: str) -> bool:
    series = transaction.get_series_spans(partition)
    spans = series.filter(np.array([get_venue(name) == venue for name in series.instruments], np.bool_))
    parts = transaction.split_spans(partition, spans)
    return any(len(transaction.load_rows(partition, part)) for part in parts)
