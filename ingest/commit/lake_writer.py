"""Commits a transaction as one version, atomically."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain

import stamina

from ingest.commit.journal_writer import JournalWriter
from ingest.commit.validation import validate_changes
from ingest.delivery import Report
from ingest.derive import derive_events
from ingest.derive.book_checkpoints import update_book_checkpoints
from ingest.transaction import compaction
from ingest.transaction.transaction import RecordedRange, Transaction
from replay.calendars import get_venue, resolve_calendar
from replay.columnar.batch import slice_window
from replay.lake.files import StorageClass
from replay.lake.journal import Journal
from replay.lake.journal_cache import JournalCache, JournalSnapshot
from replay.lake.log import ConflictError, DeltaLog
from replay.lake.state import Settings
from replay.lake.storage import Location, Storage
from replay.times import LATEST, Clock

type TransactionBody = Callable[[Transaction], None]


@dataclass(frozen=True)
class LakeWriter:
    """Commits to a lake whose write lock this process holds."""

    journal_cache: JournalCache
    clock: Clock

    @property
    def log(self) -> DeltaLog:
        return self.journal_cache.log

    @property
    def journal(self) -> Journal:
        return self.journal_cache.journal

    def commit(self, action: str, body: TransactionBody, backdate: bool = False) -> Report:
        """Run `body`, derive events and commit. `body` runs again after a conflict with another writer."""
        self.flush()
        transaction = self._commit_with_retries(action, body, backdate)
        is_due = any(due_ns <= transaction.now for due_ns, *_ in transaction.recomputes)
        if transaction.recorded_range is not None and (transaction.journal_rows or is_due):
            journal_writer = JournalWriter(self.log, self.journal, self.clock, by_recorder=False)
            frames = [(key, frame.with_row_index("line")) for key, frame in transaction.journal_rows]
            journal_writer.write_frames(frames)
            transaction.report.added += journal_writer.report.added
            transaction.report.version = self.flush() or transaction.report.version
        return transaction.report

    def flush(self) -> int | None:
        """Move the journal's events into the lake. Return the new version, or None if there were none."""
        if not self.journal.exists:
            return None
        transaction = self._commit_with_retries("record", body=None, backdate=False)
        self.journal.trim_events(self.log.load_latest().state.flush_watermark_ns)
        return transaction.report.version

    def _commit_with_retries(self, action: str, body: TransactionBody | None, backdate: bool) -> Transaction:
        """Without `body`, commit only the journal's events, from which nothing is left to derive."""
        is_flush = body is None
        for attempt in stamina.retry_context(on=ConflictError, attempts=20, timeout=None, wait_max=2.0):
            with attempt:
                snapshot = self.journal_cache.get_snapshot()
                transaction = self._begin_transaction(snapshot, backdate, is_flush)
                try:
                    if body is not None:
                        body(transaction)
                        validate_changes(transaction)
                        derive_events(transaction)
                    transaction.flush()
                    update_book_checkpoints(transaction)
                    compaction.auto_compact(transaction)
                except BaseException:
                    _discard_written_files(transaction)
                    raise
                try:
                    self._commit_transaction(action, transaction, snapshot.watermark_ns, is_flush)
                except ConflictError:
                    _discard_written_files(transaction)
                    raise
        return transaction

    def _begin_transaction(self, snapshot: JournalSnapshot, backdate: bool, is_flush: bool) -> Transaction:
        journal, recorded_range = self.journal, None
        if journal.exists and not is_flush:
            until = journal.read_watermarks().recorder_ns
            recorded_range = RecordedRange(
                until, journal.read_series_starts(snapshot.latest.state.settings.kinds)
            )
        now = max(self.clock(), snapshot.watermark_ns + 1)
        transaction = Transaction(snapshot.latest, now, recorded_range, backdate)
        calendars = transaction.settings.calendars
        for partition, rows in snapshot.unflushed.items():
            transaction.add_rows(partition, rows, StorageClass.RECORDED)
            transaction.state.flush_watermark_ns = snapshot.watermark_ns
            for venue in set(map(get_venue, rows.get_distinct("instrument"))):
                calendars[venue] = resolve_calendar(venue, calendars).name
        return transaction

    def _commit_transaction(
        self, action: str, transaction: Transaction, read_watermark_ns: int, is_flush: bool
    ) -> None:
        base, state = transaction.base, transaction.state
        state.recomputes = transaction.list_recomputes()
        files = list(chain(*transaction.files.values(), transaction.checkpoint_files))
        if set(files) == set(base.get_files_by_path().values()) and state == base.state:
            return
        checks_journal = not is_flush and self.journal.exists

        def commit_version() -> None:
            if checks_journal:
                self._validate_no_journal_conflict(transaction, read_watermark_ns)
                self.journal.append(transaction.now, {})
            watermark_ns = read_watermark_ns if is_flush else transaction.now
            state.commit_watermark_ns = max(state.commit_watermark_ns, watermark_ns)
            catalog_rows = transaction.build_catalog_rows()
            transaction.report.version = self.log.commit(base, files, state, catalog_rows, action)

        if checks_journal:
            # The recorder is blocked meanwhile, so that it and this commit each see the other.
            self.journal.write_atomically(commit_version)
        else:
            commit_version()

    def _validate_no_journal_conflict(self, transaction: Transaction, read_watermark_ns: int) -> None:
        """Raise `ConflictError` if a journal event after `read_watermark_ns` overlaps `transaction`."""
        for partition, rows in self.journal_cache.get_snapshot().unflushed.items():
            rows = slice_window(rows, read_watermark_ns, LATEST)
            for spans in transaction.backfilled.get(partition, ()):
                if count := len(spans.cover_revisions(partition.kind).find_contained_rows(rows)):
                    raise ConflictError(
                        f"{count:,} newly recorded {partition.kind.name} events overlap this import"
                    )


def _discard_written_files(transaction: Transaction) -> None:
    for path in transaction.written_paths:
        transaction.storage.delete(path)


def load_settings(lake: Location) -> Settings:
    """Return the settings of `lake`, or the defaults if it does not exist."""
    return DeltaLog(Storage(lake)).load_latest().state.settings


@contextmanager
def open_writer(lake: Location, clock: Clock = time.time_ns) -> Iterator[LakeWriter]:
    journal_cache = JournalCache(DeltaLog(Storage(lake)))
    with journal_cache.log.storage.acquire_write_lock(), closing(journal_cache.journal):
        yield LakeWriter(journal_cache, clock)
