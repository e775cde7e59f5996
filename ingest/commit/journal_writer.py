"""Assigns `available_at` to arriving rows, derives events from them, and commits both to the journal."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from ingest.delivery import Report
from ingest.derive import derive_events
from ingest.reconcile.actions import deduplicate_actions
from ingest.reconcile.revisions import reconcile_rows
from ingest.transaction.history import get_key_columns
from ingest.transaction.journal_transaction import JournalTransaction
from ingest.transaction.spool import PROVENANCE
from replay.columnar.batch import Batch
from replay.columnar.rows import Rows
from replay.kinds import ACTION, Kind, PartitionKey
from replay.lake.journal import Journal, JournalWatermarks
from replay.lake.journal_cache import require_flushed
from replay.lake.log import DeltaLog
from replay.lake.state import get_required_format
from replay.times import EARLIEST, Clock

type PartitionFrames = Sequence[tuple[PartitionKey, pl.DataFrame]]
type Unflushed = tuple[dict[PartitionKey, list[Rows]], int]
"""The recorded events that the newest version lacks, and the time up to which they are complete."""


class JournalWriter:
    def __init__(self, log: DeltaLog, journal: Journal, clock: Clock, by_recorder: bool) -> None:
        self._log, self._journal, self._clock, self._by_recorder = log, journal, clock, by_recorder
        self.report = Report()
        """The counts of the committed calls of `write_frames`."""
        self.required_format = 1
        """The oldest lake format whose readers know every event that this writer has recorded."""
        self._is_stale = True
        """Whether to reload, as after a failed write: the transaction may hold rows that were rolled back."""
        self._reset_if_stale()

    def _reset_if_stale(self) -> None:
        if not self._is_stale:
            return
        self._transaction = JournalTransaction(self._log.load_latest())
        self._transaction.report = _copy_counts(self.report)
        series_starts = self._journal.read_series_starts(self._transaction.settings.kinds)
        self._series = {key: set(starts) for key, starts in series_starts.items()}
        self._early_rows: PartitionFrames = self._journal.read_early_rows() if self._by_recorder else []
        self._read_watermark_ns = self._transaction.base.state.flush_watermark_ns
        self._watermark_ns = -1
        self._are_recomputes_synced = False
        """Whether the journal has exactly the transaction's recomputes, so that only new ones are written."""
        self._is_stale = False

    @property
    def transaction(self) -> JournalTransaction:
        self._reset_if_stale()
        return self._transaction

    @property
    def early_rows(self) -> PartitionFrames:
        """The rows that arrived before their `ts` or close, and have no `available_at` yet."""
        self._reset_if_stale()
        return self._early_rows

    def write_frames(
        self, frames: PartitionFrames, early_rows: PartitionFrames = (), not_before: int = EARLIEST
    ) -> int:
        """Record `frames` atomically, advance the watermark even without rows, and return the event count.

        `available_at` is at least `not_before`. The same transaction replaces the stored `early_rows`.
        """
        groups = _split_by_unique_key(frames) or [[]]

        def write_instants() -> int:
            if early_rows or self._early_rows:
                self._journal.replace_early_rows(early_rows)
                self._early_rows = early_rows
            return sum(self._write_instant(group, not_before) for group in groups)

        self._reset_if_stale()
        # Set beforehand, because an exception handler can itself be interrupted.
        self._is_stale = True
        event_count = self._journal.write_atomically(write_instants)
        if event_count or frames:
            self.report = _copy_counts(self._transaction.report)
        self._is_stale = False
        return event_count

    def load_kinds(self) -> dict[str, Kind]:
        """Return the lake's kinds, and give the transaction those that were defined since its version."""
        settings = self.transaction.settings
        if self._log.has_newer_version(self._transaction.base.version):
            settings.kind_definitions = self._log.load_latest().state.settings.kind_definitions
        return settings.kinds

    def get_unflushed(self) -> Unflushed:
        return self.transaction.recorded_rows, self._read_watermark_ns

    def _write_instant(self, frames: PartitionFrames, not_before: int) -> int:
        watermarks, transaction = self._journal.read_watermarks(), self._transaction
        self._sync_with_journal(watermarks)
        now = max(self._clock(), watermarks.watermark_ns + 1, not_before)
        transaction.now = transaction.started_at = now
        for partition, frame in frames:
            rows = _with_arrival_time(frame, now)
            if partition.kind is ACTION and self._by_recorder:
                actions = deduplicate_actions(transaction, rows.to_frame([*ACTION.columns, *PROVENANCE]))
                reconcile_rows(transaction, partition, actions)
            else:
                reconcile_rows(transaction, partition, rows, has_unique_keys=True)
        self._are_recomputes_synced &= all(due_ns > now for due_ns, *_ in transaction.recomputes)
        derive_events(transaction)
        batch, transaction.new_rows = Batch.from_runs(transaction.new_rows, now, is_sorted=False), []
        self._journal.append(now, batch.partitions, self._by_recorder)
        for partition, recorded in batch.partitions.items():
            self.required_format = max(self.required_format, get_required_format(partition.kind, recorded))
        if self._by_recorder:
            self._register_series(batch)
        if not self._are_recomputes_synced:
            self._journal.write_recomputes(transaction.list_recomputes(), replace=True)
        elif transaction.new_recomputes:
            self._journal.write_recomputes(transaction.new_recomputes, replace=False)
        self._are_recomputes_synced, transaction.new_recomputes = True, []
        self._read_watermark_ns = self._watermark_ns = now
        return sum(rows.weight for rows in batch.partitions.values())

    def _sync_with_journal(self, watermarks: JournalWatermarks) -> None:
        """Load what other writers committed since the last instant."""
        transaction = self._transaction
        if self._log.has_newer_version(transaction.base.version):
            transaction.rebase(self._log.load_latest())
            self._are_recomputes_synced = False
            self._read_watermark_ns = max(self._read_watermark_ns, transaction.base.state.flush_watermark_ns)
        if watermarks.watermark_ns != self._watermark_ns:
            require_flushed(transaction.base, watermarks.trimmed_ns)
            transaction.add_recomputes(self._journal.read_recomputes())
            self._are_recomputes_synced = False
        while self._read_watermark_ns < watermarks.last_event_ns:
            page = self._journal.read_page(self._read_watermark_ns)
            for partition, rows in Batch.from_runs(page.runs, page.until).partitions.items():
                transaction.buffer_recorded(partition, rows)
            self._read_watermark_ns = page.until

    def _register_series(self, batch: Batch) -> None:
        for partition, rows in batch.partitions.items():
            known_instruments = self._series.setdefault(partition, set())
            # The dictionary may also hold other names, but is much faster to list.
            if known_instruments.issuperset(rows.get_array("instrument").dictionary.to_pylist()):
                continue
            if new_instruments := rows.get_distinct("instrument") - known_instruments:
                self._journal.add_series(partition, sorted(new_instruments), batch.until)
                known_instruments |= new_instruments


def _copy_counts(report: Report) -> Report:
    return Report(added=report.added.copy(), counts=report.counts.copy())


def _with_arrival_time(frame: pl.DataFrame, now: int) -> Rows:
    """Return `frame` as stamped rows, which are available at `now`."""
    rows, count = Rows.from_frame(frame).with_constants(available_at=now), len(frame)
    return rows.with_numpy(
        dated=np.ones(count, np.bool_), line=frame["line"].to_numpy(), file=np.zeros(count, np.int64)
    )


def concat_by_partition(frames: Iterable[tuple[PartitionKey, pl.DataFrame]]) -> PartitionFrames:
    """Return one frame for each partition that has rows, with the rows in their given order."""
    groups = defaultdict(list)
    for partition, frame in frames:
        if len(frame):
            groups[partition].append(frame)
    return [(key, group[0] if len(group) == 1 else pl.concat(group)) for key, group in groups.items()]


def _split_by_unique_key(frames: PartitionFrames) -> list[PartitionFrames]:
    """Return groups in which no primary key repeats, because each revision needs its own instant."""
    groups = defaultdict(list)
    for partition, frame in concat_by_partition(frames):
        key = get_key_columns(partition.kind)
        # Usually one column is unique, which is much faster to test than to count each key's occurrences.
        if any(frame[name].n_unique() == len(frame) for name in reversed(key)):
            groups[0].append((partition, frame))
            continue
        occurrence = pl.int_range(pl.len()).over(key)
        if sequence_field := partition.kind.spec.sequence_field:
            occurrence = pl.when(pl.col(sequence_field).is_null()).then(0).otherwise(occurrence)
        parts = frame.with_columns(group=occurrence).partition_by("group", as_dict=True, include_key=False)
        for (index,), part in parts.items():
            groups[index].append((partition, part))
    return [groups[index] for index in sorted(groups)]
