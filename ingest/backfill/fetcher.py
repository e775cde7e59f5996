"""Rate limiting and retries of requests to a vendor."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import stamina
from rich.progress import Progress

from replay.errors import ReplayError, emit_warning

MAX_PAUSE_SECONDS = 900

_LONG_FETCH = timedelta(minutes=1)
_BACKOFF: dict[str, Any] = {"wait_initial": 0.2, "wait_max": 20.0, "wait_jitter": 0.2}


class VendorError(ReplayError):
    """A vendor rejected a request or sent an invalid response. Nothing from that response was stored."""


class TransientError(VendorError):
    """A retryable failure. `retry_after` is the delay in seconds that the vendor requested."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class NotPublishedError(VendorError):
    """The vendor has no such file, perhaps not yet. Its span stays pending."""


@dataclass(frozen=True)
class RejectedRow:
    row: str
    reason: str
    """The error, which describes the first of the rows that were rejected together."""
    line: int | None = None


class RateLimiter:
    """Spaces the requests of all threads evenly."""

    def __init__(self, per_second: float | None) -> None:
        self.interval_seconds = 1 / per_second if per_second else 0.0
        self._next_request_time = 0.0
        self._lock = threading.Lock()
        self.stop_event = threading.Event()

    def acquire(self) -> None:
        while not self.stop_event.is_set():
            with self._lock:
                delay = self._next_request_time - time.monotonic()
                if delay <= 0:
                    self._next_request_time = time.monotonic() + self.interval_seconds
                    return
            self.stop_event.wait(delay)

    def pause_requests(self, seconds: float) -> None:
        with self._lock:
            self._next_request_time = max(self._next_request_time, time.monotonic() + seconds)


@dataclass(frozen=True)
class Fetcher:
    """The resources that the engine provides to one `Series.fetch` call."""

    directory: Path
    """The directory for downloads. It is deleted once they are stored."""
    rate_limiter: RateLimiter
    max_attempts: int
    now: int = field(default_factory=time.time_ns)
    """The start time of this fetch."""
    rejected_rows: list[RejectedRow] = field(default_factory=list)
    workers: int = 1
    """The maximum number of concurrent requests in `fetch_each`."""
    progress: Progress = field(default_factory=lambda: Progress(disable=True))

    def reject_row(self, row: str, reason: str) -> None:
        """Record the text of a `row` that `fetch` cannot convert. The engine decides if they are too many."""
        self.rejected_rows.append(RejectedRow(row, reason))

    def call[T](self, request: Callable[[], T]) -> T:
        """Call `request` within the rate limit, and retry it after each `TransientError`."""
        for attempt in stamina.retry_context(self._compute_backoff, self.max_attempts, None, **_BACKOFF):
            with attempt:
                self.rate_limiter.acquire()
                self.check_running()
                result = request()
        return result

    def fetch_each[K, T](self, fetch: Callable[[K], T], keys: Collection[K], label: str) -> dict[K, T]:
        """Call `fetch`, which makes one request, for each of `keys`. `label` names the results."""
        duration = timedelta(seconds=round(len(keys) * self.rate_limiter.interval_seconds))
        if duration > _LONG_FETCH:
            emit_warning(
                f"{label} need {len(keys):,} requests, which take at least {duration} "
                "at this --rate, and nothing is stored before the last; give --symbol to fetch fewer"
            )
        task_id = self.progress.add_task(label, total=len(keys), visible=len(keys) > self.workers)
        results = {}
        try:
            with ThreadPoolExecutor(self.workers) as pool:
                for key, result in zip(keys, pool.map(fetch, keys), strict=True):
                    results[key] = result
                    self.progress.advance(task_id)
        finally:
            self.progress.remove_task(task_id)
        return results

    def check_running(self) -> None:
        """Raise `VendorError` if the backfill was stopped. Long downloads call this between chunks."""
        if self.rate_limiter.stop_event.is_set():
            raise VendorError("the backfill was stopped")

    def _compute_backoff(self, error: BaseException) -> bool | float:
        if not isinstance(error, TransientError):
            return False
        if error.retry_after is None:
            return True
        if error.retry_after > MAX_PAUSE_SECONDS:
            self.rate_limiter.stop_event.set()
            raise VendorError(f"{error}; the vendor asks for a pause of {error.retry_after:,.0f} s")
        # The limit applies to the account or IP address, so every thread must wait.
        self.rate_limiter.pause_requests(error.retry_after)
        return 0.0
