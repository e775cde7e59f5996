"""The recorder's CPU time for a minute of feed, late in a recording beside early in one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

import ingest
import replay
from benchmarks.bench import Bench
from benchmarks.equality import require_same_rows
from benchmarks.report import ResultRow, at_most, to_duration
from benchmarks.workloads import START_NS, RandomWalk

INSTRUMENT_COUNT = 50
EARLIER_MINUTES = 3_000
MINUTES_PER_TRIAL = 40
MINUTES_PER_FLUSH = 5
"""The recorder's default. The benchmark waits for each flush, as its clock outruns the flush thread."""


class _Recording:
    """A recorder of 1m bars, whose clock is at the close of the last bar."""

    def __init__(self, lake: Path) -> None:
        self._walk, self._now = RandomWalk(INSTRUMENT_COUNT, "1m"), START_NS
        self.recorder = ingest.Recorder(lake, clock=lambda: self._now)
        self.frames: list[pl.DataFrame] = []

    def record_minutes(self, minute_count: int) -> float:
        """Return the CPU seconds of all threads for each minute."""
        self.frames.append(bars := self._walk.generate_bars(minute_count))
        minutes = bars.partition_by("ts")
        started = time.process_time()
        for index, minute in enumerate(minutes, 1):
            self._now += 60 * 10**9
            self.recorder.record("bar", minute)
            if index % MINUTES_PER_FLUSH == 0:
                self.recorder.flush()
        return (time.process_time() - started) / minute_count


@contextmanager
def _open_recording(bench: Bench) -> Iterator[_Recording]:
    """Yield a recording into a new lake, and check afterwards that the lake has every bar."""
    recording = _Recording(lake := bench.create_directory() / "lake")
    with recording.recorder:
        yield recording
    expected = pl.concat(recording.frames).sort("ts", "instrument")
    require_same_rows(replay.Lake(lake).read("bar", as_of="now"), expected)


def run(bench: Bench) -> Iterator[ResultRow]:
    earlier_minutes = max(1, round(EARLIER_MINUTES * bench.scale))
    late_seconds = early_seconds = 0.0
    with _open_recording(bench) as aged:
        aged.record_minutes(earlier_minutes)
        # The mean counts, since the best trial would leave out the occasional compaction.
        for _ in range(bench.repeats):
            late_seconds += aged.record_minutes(MINUTES_PER_TRIAL) / bench.repeats
            with _open_recording(bench) as new:
                early_seconds += new.record_minutes(MINUTES_PER_TRIAL) / bench.repeats
    yield ResultRow(
        f"The recorder's CPU for a minute of {INSTRUMENT_COUNT} bars, after {earlier_minutes:,} minutes",
        to_duration(late_seconds),
        at_most(1.2),
        to_duration(early_seconds),
        f"its first {MINUTES_PER_TRIAL} minutes",
    )
