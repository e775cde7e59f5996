"""Plans what is missing, fetches it in threads, and commits each batch of data with its coverage."""

import shutil
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ingest.backfill import plan
from ingest.backfill.fetcher import Fetcher, NotPublishedError, RateLimiter, TransientError
from ingest.backfill.http import HttpStatusError
from ingest.backfill.plan import FetchTask
from ingest.backfill.rejections import RowFilter
from ingest.backfill.result import BackfillResult
from ingest.backfill.scratch import create_scratch_directory
from ingest.backfill.series import Fetched, Series
from ingest.commit.imports import store_batches
from ingest.delivery import Delivery, Options
from ingest.parsing.coercion import list_instruments
from ingest.reconcile.preadjusted import mark_preadjusted
from ingest.reconcile.revisions import HELD_BACK
from ingest.transaction.coverage import (
    CoverageKey,
    Span,
    add_coverage,
    get_coverage,
    merge_spans,
    subtract_spans,
)
from ingest.transaction.transaction import Transaction
from replay.api import Lake
from replay.calendars import Calendar, load_calendar, normalize_calendar_name, resolve_calendar
from replay.errors import InputError, ReplayError
from replay.kinds import BAR
from replay.lake.log import DeltaLog
from replay.lake.storage import Location, Storage
from replay.times import DAY, DurationLike, TimeLike, parse_duration

MAX_WORKERS = 64
MAX_CONSECUTIVE_FAILURES = 5
"""After this many adjacent spans fail at the server, the rest of their series is left to the next run."""

_MAX_FAILURE_GAP_NS = 4 * DAY
_BATCH_TASKS = 64
_BATCH_BYTES = 64 * 2**20


@dataclass(frozen=True, kw_only=True)
class BackfillConfig:
    workers: int = 4
    """The number of concurrent fetches."""
    rate: float | None = None
    """The maximum number of requests per second, over all workers. None is no limit."""
    retries: int = 5
    """The number of retries after a `TransientError`."""
    overlap: DurationLike = "1d"
    """The duration at the end of the covered range that is fetched again, for corrections."""
    fill_gaps: bool = False
    """Also fetch again what `replay gaps` lists."""
    commit_every: DurationLike = "10s"
    """The maximum time that a download waits for a batched commit."""
    progress: bool = False
    """Show a progress bar, if standard error is a terminal."""

    def __post_init__(self) -> None:
        if not 1 <= self.workers <= MAX_WORKERS:
            raise InputError(f"workers (--workers) must be from 1 to {MAX_WORKERS}, not {self.workers}")
        if self.rate is not None and not self.rate > 0:
            raise InputError(f"rate (--rate) must be above zero, not {self.rate}")
        if self.retries < 0:
            raise InputError(f"retries (--retries) must be at least 0, not {self.retries}")


class _Download(NamedTuple):
    task: FetchTask
    fetched: Fetched
    directory: Path
    requested_at: int
    rows: RowFilter


def backfill(
    lake: Location,
    series: Sequence[Series],
    start: TimeLike,
    end: TimeLike,
    config: BackfillConfig | None = None,
    options: Options | None = None,
) -> BackfillResult:
    """Store the rows of `series` with `ts` in [start, end), fetching only what the lake has not covered.

    Times without an offset are in `options.tz`, else the venue's zone. With `options.replace` everything
    is fetched again. A failed span does not stop the others: check the result's `failures`.
    """
    config, options, console = config or BackfillConfig(), options or Options(), Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    is_hidden = not (config.progress and console.is_terminal)
    progress = Progress(*columns, console=console, transient=True, disable=is_hidden)
    with create_scratch_directory() as scratch, progress:
        run = _BackfillRun(lake, config, options, scratch, progress)
        run.backfill_series(list({item.key: item for item in series}.values()), start, end)
    return run.result


class _BackfillRun:
    def __init__(
        self, lake: Location, config: BackfillConfig, options: Options, scratch: Path, progress: Progress
    ) -> None:
        self.lake, self.config, self.scratch, self.progress = lake, config, scratch, progress
        self.tz, self.options, self.now = options.tz, replace(options, tz=None), options.clock()
        self.log, self.rate_limiter = DeltaLog(Storage(lake)), RateLimiter(config.rate)
        self.commit_interval_seconds = parse_duration(config.commit_every, "--commit-every") / 1e9
        self.result = BackfillResult()
        self.consecutive_failures: dict[CoverageKey, list[Span]] = {}
        self.unpublished: dict[CoverageKey, list[Span]] = {}
        self.unavailable: dict[str, list[Span]] = {}
        self.deferred_failures: dict[CoverageKey, dict[Span, str]] = {}
        """The failures of series that have a fallback, which may still cover their spans."""
        self.responded_keys: set[CoverageKey] = set()
        # Validated once here, so that it does not fail every span.
        parse_duration(options.lag or "0", "--lag")

    def backfill_series(self, series: Sequence[Series], start: TimeLike, end: TimeLike) -> None:
        """Fetch `series`, then their fallbacks for the spans that they omit, lack or fail to deliver."""
        state = self.log.load_latest().state
        overlap_ns = parse_duration(self.config.overlap, "--overlap")
        should_fill = self.config.fill_gaps and state.version >= 0
        gaps = plan.find_gaps_by_series(Lake(self.lake), series, self.now) if should_fill else {}
        calendars = {venue: self._get_calendar(venue) for venue in {item.venue for item in series}}
        queue: list[tuple[Series, list[Span], list[Span]]] = []
        for item in series:
            calendar, refetched = calendars[item.venue], []
            requested = plan.parse_requested_span(start, end, calendar, self.tz)
            if not item.is_snapshot:
                requested = requested.intersect_span(Span(0, self.now))
                refetched = plan.compute_overlap(item, requested, state, calendar, overlap_ns)
                for gap in merge_spans(gaps.get((item.instrument, item.timeframe), ())):
                    refetched.append(plan.expand_gap(item, gap, calendar).intersect_span(requested))
            queue.append((item, [requested], refetched))

        while queue:
            tasks, plans = list[FetchTask](), []
            for item, spans, refetched in queue:
                missing = subtract_spans(spans, [] if self.options.replace else get_coverage(state, item.key))
                tasks += (planned := plan.plan_tasks(item, missing + refetched, calendars[item.venue]))
                if len(tasks) > plan.MAX_TASKS:
                    raise InputError(f"that is more than {plan.MAX_TASKS:,} downloads; ask for less at once")
                plans.append((item, missing, refetched, [task.span for task in planned]))
            self._fetch_and_store(sorted(tasks, key=lambda task: task.span))
            queue = []
            for item, missing, refetched, spans in plans:
                if item.fallback:
                    failed = self.deferred_failures.get(item.key, ())
                    tried = subtract_spans(spans, [*self.unpublished.pop(item.key, ()), *failed])
                    missing, refetched = subtract_spans(missing, tried), subtract_spans(refetched, tried)
                    queue.append((item.fallback, missing, refetched))
        self._report_missing_spans(series)

    def _get_calendar(self, venue: str) -> Calendar:
        if self.options.calendar is not None:
            return load_calendar(normalize_calendar_name(self.options.calendar))
        return resolve_calendar(venue, self.log.load_latest().state.settings.calendars)

    def _report_missing_spans(self, series: Sequence[Series]) -> None:
        state = self.log.load_latest().state
        for label, spans in self.unavailable.items():
            reasons = (f"{label}: the vendor no longer keeps {span}" for span in merge_spans(spans))
            self.result.failures += reasons
        for item in series:
            chain, covered = plan.list_fallback_chain(item), plan.get_chain_coverage(state, item)
            for link, fallback in pairwise(chain):
                for span, failure in self.deferred_failures.get(link.key, {}).items():
                    if subtract_spans([span], plan.get_chain_coverage(state, fallback)):
                        self.result.failures.append(failure)
                    else:
                        self.result.notes.append(f"fetched from {fallback.source} instead: {failure}")
            spans = subtract_spans(self.unpublished.get(chain[-1].key, ()), covered)
            exists = covered or any(link.key in self.responded_keys for link in chain)
            if spans and not exists and spans[0].start + chain[-1].overdue_ns < self.now:
                reason = f"the vendor has no file for {Span(spans[0].start, spans[-1].end)}"
                self.result.failures.append(f"{item.label}: {reason}; check the name and the dates")
            elif spans:
                self.result.pending[item.label] = spans

    def _fetch_and_store(self, tasks: Sequence[FetchTask]) -> None:
        progress_id = self.progress.add_task("backfill", total=len(tasks))
        batch, size_bytes, deadline = list[_Download](), 0, 0.0
        with ThreadPoolExecutor(self.config.workers, "backfill") as pool:
            try:
                for task, future in self._prefetch_tasks(pool, tasks):
                    if batch and not wait([future], max(deadline - time.monotonic(), 0)).done:
                        self._store_downloads(batch)
                    if download := self._collect_download(task, future):
                        if not batch:
                            size_bytes, deadline = 0, time.monotonic() + self.commit_interval_seconds
                        batch.append(download)
                        size_bytes += sum(path.stat().st_size for path in download.directory.rglob("*"))
                    is_full = len(batch) >= _BATCH_TASKS or size_bytes >= _BATCH_BYTES
                    if is_full or time.monotonic() >= deadline:
                        self._store_downloads(batch)
                    self.progress.advance(progress_id)
                self._store_downloads(batch)
            except BaseException:
                self.rate_limiter.stop_event.set()
                raise
        self.progress.remove_task(progress_id)

    def _prefetch_tasks(
        self, pool: ThreadPoolExecutor, tasks: Sequence[FetchTask]
    ) -> Iterator[tuple[FetchTask, Future[_Download]]]:
        """Yield `tasks` in order, with at most `workers` in flight so that downloads cannot accumulate."""
        submitted = (
            (task, pool.submit(self._download_task, task))
            for task in tasks
            if len(self.consecutive_failures.get(task.series.key, ())) < MAX_CONSECUTIVE_FAILURES
        )
        window = deque(islice(submitted, self.config.workers))
        while window:
            yield window.popleft()
            window.extend(islice(submitted, 1))

    def _download_task(self, task: FetchTask) -> _Download:
        directory = Path(mkdtemp(dir=self.scratch))
        max_attempts, now = self.config.retries + 1, self.options.clock()
        fetcher = Fetcher(
            directory,
            self.rate_limiter,
            max_attempts,
            now,
            workers=self.config.workers,
            progress=self.progress,
        )
        try:
            fetched = task.series.fetch(task.span, fetcher)
            rows = RowFilter(fetched, fetcher.rejected_rows, f"{task.series.label} {task.span}")
            return _Download(task, fetched, directory, fetcher.now, rows)
        except BaseException:
            shutil.rmtree(directory)
            raise

    def _collect_download(self, task: FetchTask, future: Future[_Download]) -> _Download | None:
        try:
            download = future.result()
        except NotPublishedError:
            self.unpublished.setdefault(task.series.key, []).append(task.span)
            return None
        except ReplayError as error:
            is_server_error = isinstance(error, TransientError | HttpStatusError)
            is_aborted = is_server_error and self._should_abort_series(task)
            self._record_failure(task, f"{error}{'; the rest of it is left to the next run' * is_aborted}")
            return None
        self.consecutive_failures.pop(task.series.key, None)
        self.responded_keys.add(task.series.key)
        for span in download.fetched.unavailable:
            self.unavailable.setdefault(task.series.label, []).append(span.intersect_span(task.span))
        return download

    def _should_abort_series(self, task: FetchTask) -> bool:
        failures = self.consecutive_failures.setdefault(task.series.key, [])
        # A rerun fetches failed days consecutively even if they are far apart, which must not abort it.
        if failures and task.span.start - failures[-1].end > _MAX_FAILURE_GAP_NS:
            failures.clear()
        failures.append(task.span)
        return len(failures) == MAX_CONSECUTIVE_FAILURES

    def _record_failure(self, task: FetchTask, reason: str) -> None:
        self.responded_keys.add(task.series.key)
        failure = f"{task.series.label}, {task.span}: {reason}"
        if task.series.fallback:
            self.deferred_failures.setdefault(task.series.key, {})[task.span] = failure
        else:
            self.result.failures.append(failure)

    def _store_downloads(self, batch: list[_Download]) -> None:
        """Commit `batch` and clear it."""
        groups: dict[tuple[str, str], list[_Download]] = {}
        for download in batch:
            series = download.task.series
            groups.setdefault((series.venue, series.timeframe), []).append(download)
        for (venue, timeframe), downloads in groups.items():
            self._commit_downloads(downloads, replace(self.options, venue=venue, timeframe=timeframe or None))
        for download in batch:
            shutil.rmtree(download.directory)
        batch.clear()

    def _commit_downloads(self, batch: Sequence[_Download], options: Options) -> None:
        """Commit `batch`. On `InputError`, bisect it to isolate the invalid download and its rows."""
        bar_instruments: set[str] = set()

        def iter_deliveries() -> Iterator[Delivery]:
            for task, _, _, requested_at, rows in batch:
                should_clip = task.series.clips and not task.series.is_snapshot
                for delivery in rows.iter_deliveries():
                    span = task.span if should_clip else delivery.requested_range
                    yield (delivery := replace(delivery, requested_range=span, fetched_at=requested_at))
                    if delivery.kind == BAR.name and len(delivery.frame):
                        bar_instruments.update(delivery.instruments or list_instruments(delivery, options))

        def on_commit(transaction: Transaction) -> None:
            mark_preadjusted(transaction, bar_instruments, False, options.replace)
            for task, fetched, _, requested_at, rows in batch:
                transaction.report.counts.update(fetched.counts)
                rows.store_rejected_rows(transaction.storage, transaction.report)
                if fetched.on_commit:
                    fetched.on_commit(transaction)
                # Rows that were held back must be fetched again by a run with `backdate`.
                if not task.series.is_snapshot and not transaction.report.counts[HELD_BACK]:
                    end = min(task.span.end, task.series.complete_until(requested_at))
                    end = end if fetched.until is None else min(end, fetched.until)
                    covered = Span(max(task.span.start, fetched.since or 0), end)
                    add_coverage(
                        transaction.state, task.series.key, subtract_spans([covered], fetched.unavailable)
                    )

        action = f"backfill {' '.join(sorted({download.task.series.source for download in batch}))}"
        retries: list[Sequence[_Download]] = []
        try:
            self.result.add_report(store_batches(self.lake, iter_deliveries(), options, action, on_commit))
        except InputError as error:
            if len(batch) > 1:
                retries = [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
            elif batch[0].rows.reject_lines(error):
                retries = [batch]
            else:
                self._record_failure(batch[0].task, batch[0].rows.describe_failure(error))
        # Outside the handler, whose traceback holds the frames of the failed commit in memory.
        for part in retries:
            self._commit_downloads(part, options)
