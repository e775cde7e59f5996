"""Computes a live stream's rates, delay, silent instruments, flags, corrections and sequence errors."""

import time
from collections import Counter, deque
from collections.abc import Callable, Generator
from heapq import nsmallest
from typing import Any, Literal, NamedTuple

import msgspec

from replay.api import Lake
from replay.columnar.batch import Batch
from replay.columnar.rows import Rows
from replay.columnar.text import build_event_frame
from replay.kinds import FLAG, KINDS, PartitionKey
from replay.reference.symbol_intervals import qualify_previous_id
from replay.stream.markers import CaughtUp
from replay.stream.stream import LIVE
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST, LATEST, MINUTE, SECOND, to_ns, to_text

MAX_RECENT_EVENTS = 10
MAX_SILENT_INSTRUMENTS = 100
STOPPED_AFTER_NS = 2 * SECOND

type MonitorStatus = Literal[
    "connecting",
    "live",
    "replaying",
    "no recorder",
    "recorder stopped",
    "publisher stopped",
    "publisher finished",
    "broker unreachable",
]


class StreamSample(NamedTuple):
    """A batch of a stream, with the status of its source."""

    batch: Batch
    status: MonitorStatus
    is_historical: bool = False
    """Whether the batch predates the monitor, and is therefore excluded from the rates."""
    sequence_errors: tuple[str, ...] = ()


class MonitorReport(msgspec.Struct):
    time: str
    status: MonitorStatus
    sealed: str | None
    events: int
    """Since the tap began."""
    rates: dict[str, float]
    """Events per second since the last report, by kind."""
    delay_seconds: float | None
    """The maximum delay from `available_at` to the monitor since the last report."""
    silent_count: int
    silent: dict[str, float]
    """The instruments that are overdue, with the seconds since their last trade or bar, longest first."""
    flags: list[dict[str, Any]]
    corrections: list[dict[str, Any]]
    break_count: int
    breaks: list[str]


class StreamMonitor:
    def __init__(self, silent_after_ns: int, clock: Callable[[], int] = time.time_ns) -> None:
        self._silent_after_ns, self._clock = silent_after_ns, clock
        self._interval_start, self._watermark_ns = clock(), EARLIEST
        self._status: MonitorStatus = "connecting"
        self._counts: Counter[str] = Counter()
        self._event_count = self._break_count = 0
        self._delay_ns: int | None = None
        self._last_print_at: dict[str, int] = {}
        self._step_ns: dict[str, int] = {}
        """An instrument's shortest bar, or zero if it has trades."""
        self._flags: list[dict[str, Any]] = []
        self._corrections: list[dict[str, Any]] = []
        self._breaks: deque[str] = deque(maxlen=MAX_RECENT_EVENTS)

    def add_sample(self, sample: StreamSample) -> None:
        batch = sample.batch
        self._status, self._watermark_ns = sample.status, max(self._watermark_ns, batch.until)
        self._breaks.extend(sample.sequence_errors)
        self._break_count += len(sample.sequence_errors)
        if sample.is_historical:
            self._interval_start = self._clock()
        elif len(batch):
            self._event_count += len(batch)
            self._delay_ns = max(self._delay_ns or 0, self._clock() - int(batch.times[0]))
        for partition, rows in batch.partitions.items():
            if not sample.is_historical:
                self._counts[partition.kind.name] += len(rows)
            self._track_activity(partition, rows)
            if partition.kind is FLAG:
                self._flags = _merge_recent(self._flags, partition, rows)
            else:
                revised = rows.filter(rows.get_numpy("revision") > 0)
                self._corrections = _merge_recent(self._corrections, partition, revised)

    def _track_activity(self, partition: PartitionKey, rows: Rows) -> None:
        if partition.kind.spec.price_fields:
            step = parse_timeframe(partition.timeframe).ns if partition.timeframe else 0
            prints = rows.select(["instrument", "available_at"]).filter(rows.get_numpy("revision") == 0)
            names, times = prints.iter_values("instrument"), prints.iter_values("available_at")
            for name, last in dict(zip(names, times, strict=True)).items():
                if last > self._last_print_at.get(name, EARLIEST):
                    self._last_print_at[name] = last
                if step < self._step_ns.get(name, LATEST):
                    self._step_ns[name] = step
        elif partition.kind is KINDS["instrument"]:
            for name, state, previous in rows.to_frame(["instrument", "state", "previous_id"]).iter_rows():
                if state == "delisted":
                    self._last_print_at.pop(name, None)
                elif state == "renamed" and previous:
                    self._last_print_at.pop(qualify_previous_id(name, previous), None)

    def build_report(self) -> MonitorReport:
        """Return the report, and start the next interval over which rates are measured."""
        now = self._clock()
        seconds = max(now - self._interval_start, 1) / SECOND
        # Use the stream's watermark, so that a stopped recorder does not make every instrument silent.
        deadline = self._watermark_ns - self._silent_after_ns
        prints = self._last_print_at.items()
        silent = [(last, name) for name, last in prints if last + self._step_ns[name] < deadline]
        longest = nsmallest(MAX_SILENT_INSTRUMENTS, silent)
        report = MonitorReport(
            to_text(now - now % 10**6),
            self._status,
            to_text(self._watermark_ns) if self._watermark_ns > EARLIEST else None,
            self._event_count,
            {
                kind: round(self._counts[kind] / seconds, 2)
                for kind in [*KINDS, *sorted(self._counts)]
                if kind in self._counts
            },
            None if self._delay_ns is None else round(self._delay_ns / SECOND, 4),
            len(silent),
            {name: round((self._watermark_ns - last) / SECOND, 1) for last, name in longest},
            list(self._flags),
            list(self._corrections),
            self._break_count,
            list(self._breaks),
        )
        self._interval_start, self._delay_ns = now, None
        self._counts = Counter(dict.fromkeys(self._counts, 0))
        return report


def _merge_recent(recent: list[dict[str, Any]], partition: PartitionKey, rows: Rows) -> list[dict[str, Any]]:
    """Return the last `MAX_RECENT_EVENTS` events of `recent` and `rows`."""
    if not len(rows):
        return recent
    frame = build_event_frame(partition.kind, rows.slice(max(len(rows) - MAX_RECENT_EVENTS, 0), len(rows)))
    return sorted(recent + frame.to_dicts(), key=lambda row: to_ns(row["available_at"]))[-MAX_RECENT_EVENTS:]


def watch_lake(lake: Lake, lookback_ns: int = 5 * MINUTE) -> Generator[StreamSample]:
    """Follow the recorder, from `lookback_ns` before its watermark to find the active instruments."""
    start = (lake.journal_cache.journal.read_watermarks().recorder_ns or time.time_ns()) - lookback_ns
    is_historical = True
    for item in lake.stream(start, LIVE).iter_items():
        is_historical &= not isinstance(item, CaughtUp)
        # Other writers also advance the watermark, so only `recorder_ns` shows whether it is running.
        recorder_ns = lake.journal_cache.journal.read_watermarks().recorder_ns
        if isinstance(item, Batch) and not recorder_ns:
            yield StreamSample(Batch(item.partitions, EARLIEST), "no recorder", is_historical)
        elif isinstance(item, Batch):
            is_running = time.time_ns() - recorder_ns < STOPPED_AFTER_NS
            yield StreamSample(item, "live" if is_running else "recorder stopped", is_historical)
