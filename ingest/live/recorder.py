"""The recorder: the one process that assigns `available_at` to live rows and advances the watermark."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from logging.handlers import RotatingFileHandler
from queue import SimpleQueue
from typing import Any, NamedTuple, Self, cast

import msgspec
import polars as pl
from filelock import FileLock, Timeout

from ingest.commit.imports import parse_batch
from ingest.commit.journal_writer import JournalWriter, PartitionFrames, Unflushed, concat_by_partition
from ingest.commit.lake_writer import LakeWriter, open_writer
from ingest.delivery import Delivery, Options, Report
from ingest.derive.custom import resolve_rules
from ingest.live.clock import CheckedClock
from ingest.live.feed import Records, copy_records
from ingest.live.trade_types import MIXED_TRADE_TYPES, TradeTypeFilter
from ingest.parsing.availability import MAX_CLOCK_SKEW_NS
from ingest.parsing.coercion import AVAILABILITY_COLUMNS, coerce_to_schema, with_stored_names
from ingest.reconcile.overlaps import OVERLAPPING_BAR, find_overlapping_bars
from ingest.transaction.transaction import Transaction
from replay.calendars import get_default_calendar_name, resolve_calendar
from replay.errors import InputError, LakeError
from replay.kinds import BAR, KINDS, TRADE, Kind, PartitionKey, get_kind, with_labels
from replay.lake.journal import Journal
from replay.lake.journal_cache import JournalCache
from replay.lake.log import DeltaLog
from replay.lake.storage import Location, Storage
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST, LATEST, MINUTE, SECOND, Clock, DurationLike, parse_duration

CLOCK_SKEW_TOLERANCE_NS = 2 * SECOND
"""A bar that arrives up to this long before its close waits for it. An earlier one is unfinished."""
REJECTED = "set aside"
_MAX_REJECTED_BYTES = 2**24
_IGNORED_COLUMNS = {*AVAILABILITY_COLUMNS, "line"}
_FUTURE_TS = f"has a ts more than {MAX_CLOCK_SKEW_NS // SECOND} s after the recorder's clock"

type FlushReply = SimpleQueue[BaseException | None]
"""Receives one item when its flush ends: the error, or None."""


class FlushPolicy(NamedTuple):
    """The journal is flushed to the lake when it reaches any of these limits."""

    events: int = 500_000
    instants: int = 5_000
    age_ns: int = 5 * MINUTE


class FeedBatch(NamedTuple):
    kind: str
    rows: Records
    source: str = "live"
    positions: Sequence[int] = ()
    """Each row's index in the arrival order. Set it for all batches of a call or for none."""


class Recorder:
    """Records rows as they arrive. Use it in a `with` block, and call `seal` while nothing arrives.

    `ingest.record` drives one from feeds. `grace` is how long a constructed bar waits for its last input; the
    lake stores it. `clock` replaces the system clock, and is not checked for jumps.
    """

    def __init__(
        self,
        lake: Location,
        *,
        grace: DurationLike | None = None,
        clock: Clock | None = None,
        flush: FlushPolicy = FlushPolicy(),  # noqa: B008
    ) -> None:
        self._lake, self._custom_clock, self._policy = lake, clock, flush
        self._grace_ns = None if grace is None else parse_duration(grace, "grace")
        self._counts = Counter[str]()
        self._trade_type_filter = TradeTypeFilter()
        self._event_count = self._instant_count = 0
        self._flush_reply: FlushReply | None = None
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            log = DeltaLog(Storage(self._lake))
            self._journal = journal = stack.enter_context(closing(Journal(log.storage)))
            if journal.path is None:
                raise InputError(f"recording needs a local lake, and {log.storage.name} is not one")
            directory = journal.path.parent
            try:
                stack.enter_context(FileLock(directory / "recorder.lock", blocking=False, thread_local=False))
            except Timeout:
                raise LakeError(f"another recorder is running on {log.storage.name}") from None
            self._clock = self._custom_clock or CheckedClock(directory / "clock.json")
            self._prepare_lake(log, journal)
            self._rejected_log = RotatingFileHandler(
                directory / "rejected.jsonl", "a", _MAX_REJECTED_BYTES, 1, "utf-8", delay=True
            )
            stack.callback(self._rejected_log.close)
            self._journal_writer = JournalWriter(log, journal, self._clock, by_recorder=True)
            self._writer = LakeWriter(JournalCache(DeltaLog(log.storage)), self._clock)
            self._flusher = stack.enter_context(closing(_Flusher(self._writer)))
            self._flushed_at = self._clock()
            flush_watermark_ns = log.load_latest().state.flush_watermark_ns
            self._instant_count = int(journal.read_watermarks().last_event_ns > flush_watermark_ns)
            self.seal()
            self._resources = stack.pop_all()
        return self

    def _prepare_lake(self, log: DeltaLog, journal: Journal) -> None:
        latest = log.load_latest()
        settings = latest.state.settings
        resolve_rules(settings)
        # Load the calendars now, so that the first events do not wait for them.
        get_default_calendar_name("")
        for venue in settings.calendars:
            with suppress(InputError):
                resolve_calendar(venue, settings.calendars).get_sessions(self._clock(), self._clock())
        if journal.exists and latest.version >= 0 and self._grace_ns in (None, settings.grace_ns):
            return

        def update_state(transaction: Transaction) -> None:
            if self._grace_ns is not None:
                transaction.settings.grace_ns = self._grace_ns
            if transaction.base.version < 0:
                transaction.state.commit_watermark_ns = transaction.now

        with open_writer(self._lake, self._clock) as writer:
            writer.commit("start recording", update_state)
            state = writer.log.load_latest().state
            watermark_ns = max(state.commit_watermark_ns, state.flush_watermark_ns)
            journal.create_database(watermark_ns, trimmed_ns=state.flush_watermark_ns)

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        with self._resources, self._lock:
            if not isinstance(error, LakeError | OSError):
                if self._journal_writer.early_rows:
                    self._drain_early_rows()
                self.flush()
                self._journal.release_free_pages()

    def _drain_early_rows(self) -> None:
        """Record the early rows that are complete at their `ts`, and reject the bars that are still open."""
        early_rows = self._journal_writer.early_rows
        last_ts = max((_get_last_ts(rows) for key, rows in early_rows if not key.timeframe), default=EARLIEST)
        if self._custom_clock is None:
            # A watermark ahead of the clock would delay the next recorder's events.
            time.sleep(max(last_ts - self._clock(), 0) / SECOND)
        self.record_all([], not_before=last_ts)
        for partition, frame in self._journal_writer.early_rows:
            self._reject_rows(partition, frame, "has a bar that had not closed when recording stopped")
        self._journal.replace_early_rows([])

    @property
    def report(self) -> Report:
        """The counts of what has been recorded so far."""
        written = self._journal_writer.report
        return Report(self._writer.log.load_latest().version, written.added, self._counts + written.counts)

    @property
    def has_early_bars(self) -> bool:
        """Whether any bar is waiting for its close."""
        with self._lock:
            return any(partition.timeframe for partition, _ in self._journal_writer.early_rows)

    def get_release_delay_ns(self) -> int:
        """Return the time until the next early row is due, or `LATEST` if there is none."""
        with self._lock:
            due_times = [frame[_get_due_column(key)].min() for key, frame in self._journal_writer.early_rows]
            return min(cast("list[int]", due_times)) - self._clock() if due_times else LATEST

    def get_last_seal(self) -> int:
        """Return the time of the recorder's last commit, to tell whether an interrupted call committed."""
        return self._journal.read_watermarks().recorder_ns

    def record(self, kind: str, rows: Records, source: str = "live") -> None:
        """Record `rows`, whose columns are the event's fields. On return they are durable."""
        self._load_kind(kind)
        # The transaction keeps a frame's buffers until the flush. Parsing copies other rows.
        rows = copy_records(rows) if isinstance(rows, pl.DataFrame) else rows
        self.record_all([FeedBatch(kind, rows, source)])

    def _load_kind(self, name: str) -> Kind:
        with self._lock:
            return KINDS.get(name) or get_kind(name, self._journal_writer.load_kinds())

    def seal(self) -> None:
        """Advance the followers' watermark to now, and release the early and derived events that are due."""
        self.record_all([])

    def record_all(self, batches: Sequence[FeedBatch], not_before: int = EARLIEST) -> None:
        """Record `batches` in one journal transaction, with an `available_at` of at least `not_before`."""
        with self._lock:
            if any(batch.kind not in KINDS for batch in batches):
                self._journal_writer.load_kinds()
            clock_time = self._clock()
            now = max(clock_time, self._journal_writer.transaction.now, not_before)
            frames: PartitionFrames = [part for batch in batches for part in self._validate_batch(batch, now)]
            if any(batch.positions for batch in batches):
                frames = [(partition, frame.sort("line")) for partition, frame in concat_by_partition(frames)]
            elif len({batch.kind for batch in batches}) < len(batches):
                # Rows of different batches may conflict, and must not share a line.
                lines = pl.int_range(1, pl.len() + 1, dtype=pl.Int64)
                frames = [(key, frame.with_columns(line=lines)) for key, frame in concat_by_partition(frames)]
            ready_rows, early_rows, stored_rows = [], [], self._journal_writer.early_rows
            max_ts = max(now, clock_time + MAX_CLOCK_SKEW_NS)
            for index, (partition, frame) in enumerate([*stored_rows, *frames]):
                column = _get_due_column(partition)
                if column and _get_last_ts(frame, column) > now:
                    if index >= len(stored_rows):
                        frame = self._reject_where(partition, frame, frame["ts"] > max_ts, _FUTURE_TS)
                    early_rows.append((partition, frame.filter(frame[column] > now)))
                    frame = frame.filter(frame[column] <= now)
                ready_rows.append((partition, self._reject_conflicts(partition, frame)))
            if count := self._journal_writer.write_frames(ready_rows, concat_by_partition(early_rows), now):
                self._event_count += count
                self._instant_count += 1
            self._flush_if_due(now)

    def last_ts(self, kind: str, instrument: str, timeframe: str = "") -> int | None:
        """Return the `ts` of the series' last stored event, or None if it has none."""
        partition = PartitionKey(self._load_kind(kind), timeframe and parse_timeframe(timeframe).name)
        with self._lock:
            spans = self._journal_writer.transaction.get_series_spans(partition)
            return int(spans.last_ts[spans.indices[instrument]]) if instrument in spans.indices else None

    def set_aside(self, row: Any, why: str) -> None:
        """Log that `row` cannot be recorded, and append it to `rejected.jsonl` in the journal's directory."""
        self._counts[REJECTED] += 1
        path = self._rejected_log.baseFilename
        logging.getLogger("ingest").warning("set aside in %s: %s", path, ascii(why)[1:-1])
        entry = msgspec.json.encode({"error": why, "input": row}, enc_hook=repr).decode()
        self._rejected_log.handle(logging.makeLogRecord({"msg": entry}))

    def _reject_rows(self, partition: PartitionKey, frame: pl.DataFrame, reason: str) -> None:
        for row in with_labels(frame[partition.kind.columns]).drop("available_at", "revision").to_dicts():
            self.set_aside({"kind": partition.kind.name, **row}, f"{row['instrument']} {reason}")

    def _reject_where(
        self, partition: PartitionKey, frame: pl.DataFrame, mask: pl.Series | None, reason: str
    ) -> pl.DataFrame:
        """Reject the rows of `frame` where `mask` is true, and return the others."""
        if mask is None or not mask.any():
            return frame
        self._reject_rows(partition, frame.filter(mask), reason)
        return frame.filter(~mask)

    def _reject_conflicts(self, partition: PartitionKey, frame: pl.DataFrame) -> pl.DataFrame:
        """Reject the rows that cannot coexist with the stored events, and return the others."""
        transaction = self._journal_writer.transaction
        if partition.kind is TRADE and len(frame):
            mismatches = self._trade_type_filter.find_mismatches(transaction, frame)
            return self._reject_where(partition, frame, mismatches, MIXED_TRADE_TYPES)
        if partition.kind is BAR and (overlaps := find_overlapping_bars(transaction, partition, frame)).any():
            return self._reject_where(partition, frame, pl.Series(overlaps), OVERLAPPING_BAR)
        return frame

    def _validate_batch(
        self, batch: FeedBatch, now: int, is_retry: bool = False
    ) -> Iterator[tuple[PartitionKey, pl.DataFrame]]:
        """Yield the valid rows of `batch`, typed. Bisection isolates and rejects each invalid row."""
        if not len(rows := batch.rows):
            return
        counts = Counter[str]()
        try:
            frames = self._parse_batch(batch, now, counts)
        except (InputError, pl.exceptions.PolarsError, TypeError, OverflowError) as error:
            if len(rows) > 1:
                for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
                    part = batch._replace(rows=rows[half], positions=batch.positions[half])
                    yield from self._validate_batch(part, now)
            elif not is_retry:
                # Polars turns an interrupt in one of its callbacks into a TypeError, even for a valid row.
                yield from self._validate_batch(batch, now, is_retry=True)
            else:
                self.set_aside(rows.to_dicts()[0] if isinstance(rows, pl.DataFrame) else rows[0], str(error))
        else:
            self._counts += counts
            yield from frames

    def _parse_batch(self, batch: FeedBatch, now: int, counts: Counter[str]) -> PartitionFrames:
        rows, settings = batch.rows, self._journal_writer.transaction.settings
        if not isinstance(rows, pl.DataFrame):
            rows = pl.from_dicts(rows, strict=False, infer_schema_length=None)
        kind = get_kind(batch.kind, settings.kinds)
        rows = with_stored_names(rows, kind, "the feed")
        if ignored_columns := [name for name in rows.columns if name.strip().lower() in _IGNORED_COLUMNS]:
            rows = rows.drop(ignored_columns)
        delivery = Delivery(batch.kind, rows, "the feed", batch.source)
        if kind.has_timeframe:
            # Without lags, a bar's `available_at` is its close, which is when it is due.
            settings = msgspec.structs.replace(settings, lags_ns={})
            frames = list(parse_batch(delivery, Options(), settings, now + CLOCK_SKEW_TOLERANCE_NS, counts))
        else:
            frames = [(key, frame) for key, _, frame in coerce_to_schema(delivery, Options(), settings)]
        if positions := batch.positions:
            lines = pl.Series(positions)
            return [(key, frame.with_columns(line=lines.gather(frame["line"] - 1))) for key, frame in frames]
        return frames

    def _flush_if_due(self, now: int) -> None:
        if self._flush_reply is not None:
            if self._flush_reply.empty():
                return
            reply, self._flush_reply = self._flush_reply, None
            wait_for_flush(reply)
        # Bars arrive on the minute, and a flush then would delay them.
        is_between_closes = 15 * SECOND <= now % MINUTE < 45 * SECOND
        writer = self._journal_writer
        if not self._instant_count:
            self._flushed_at = now
        elif (
            self._event_count >= self._policy.events
            or self._instant_count >= self._policy.instants
            # A flush raises the format, so that an older release refuses the lake and its journal.
            or writer.required_format > writer.transaction.base.state.format
            or (now - self._flushed_at >= self._policy.age_ns and is_between_closes)
        ):
            self._event_count, self._instant_count, self._flushed_at = 0, 0, now
            self._flush_reply = self._flusher.request_flush(self._journal_writer.get_unflushed())

    def set_flush_callback(self, callback: Callable[[], object]) -> None:
        """Call `callback` on another thread after each flush. The next commit loads the new version."""
        self._flusher.on_flushed = callback

    def flush(self) -> None:
        """Commit the journal's events to the lake, and wait for the commit."""
        with self._lock:
            reply = self._flusher.request_flush(self._journal_writer.get_unflushed())
        wait_for_flush(reply)
        self._event_count = self._instant_count = 0


class _Flusher:
    """The flush thread. It uses `SimpleQueue`: an interrupt can leave a `Future` or an executor locked."""

    def __init__(self, writer: LakeWriter) -> None:
        self._writer = writer
        self.on_flushed: Callable[[], object] = lambda: None
        self._requests = SimpleQueue[tuple[Unflushed, FlushReply] | None]()
        self._thread = threading.Thread(target=self._serve_requests, name="recorder-flush", daemon=True)
        self._thread.start()

    def request_flush(self, unflushed: Unflushed) -> FlushReply:
        reply: FlushReply = SimpleQueue()
        self._requests.put((unflushed, reply))
        return reply

    def close(self) -> None:
        """Wait for the requested flushes, and stop the thread."""
        self._requests.put(None)
        self._thread.join()

    def _serve_requests(self) -> None:
        with closing(self._writer.journal_cache.journal):
            while request := self._requests.get():
                self._serve_request(*request)
                del request
                self.on_flushed()

    def _serve_request(self, unflushed: Unflushed, reply: FlushReply) -> None:
        try:
            # Decoding the journal would hold the GIL and stall the recorder for a second.
            self._writer.journal_cache.set_unflushed(*unflushed)
            # An import may hold the write lock for long. Recording continues meanwhile.
            with self._writer.log.storage.acquire_write_lock():
                self._writer.flush()
        except BaseException as error:
            reply.put(error)
        else:
            reply.put(None)


def wait_for_flush(reply: FlushReply) -> None:
    if (error := reply.get()) is not None:
        raise error


def _get_due_column(partition: PartitionKey) -> str:
    """Return the column with the earliest time at which a row may be recorded, or "" for no such time."""
    if partition.timeframe:
        return "available_at"
    return "ts" if partition.kind.spec.availability.span == "instant" else ""


def _get_last_ts(frame: pl.DataFrame, column: str = "ts") -> int:
    return cast("int | None", frame.get_column(column).max()) or EARLIEST
