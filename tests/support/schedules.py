"""Seeded schedules of recording, interrupts, crashes, imports and followers, on an injected clock."""

import json
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import NamedTuple

import ingest
import replay
from ingest.commit.lake_writer import open_writer
from ingest.transaction import compaction
from replay import Batch, CaughtUp
from replay.times import HOUR, SECOND
from tests.support.helpers import ManualClock, read_events
from tests.support.interrupts import call_with_interrupt
from tests.support.markets import (
    START,
    define_news,
    make_bar_row,
    make_news_row,
    make_quote_row,
    prepare_lake,
    store_rows,
)

MAX_INTERRUPT_INDEX = 1_200
"""About the number of points in one call of `Recorder.record`."""


class Follower:
    """Reads a few events at a time, and keeps them in `seen`."""

    def __init__(self, lake):
        self.lake, self.seen, self.markers = replay.Lake(lake), [], 0
        self.stream = self.lake.stream(START, replay.LIVE)
        self.items, self.cursor = self.stream.iter_items(), self.stream.cursor

    def read_until(self, time):
        for item in self.items:
            if isinstance(item, Batch):
                self.seen += item
                if item.until >= time:
                    return
            self.markers += isinstance(item, CaughtUp)


class ClockBoundReader:
    """Calls `stream.read` and `stream.sql` at the first event of each instant, and keeps the results."""

    def __init__(self, stream):
        self.stream, self.results, self.event_count = stream, {}, 0
        self.events = (item for item in stream if not isinstance(item, CaughtUp))

    def read_until_count(self, event_count):
        for event in islice(self.events, event_count - self.event_count):
            self.event_count += 1
            if self.stream.now not in self.results:
                self.results[self.stream.now] = (
                    self.stream.read("bar", timeframe="1h", last=2).rows(),
                    self.stream.sql("SELECT instrument, timeframe, ts, close FROM bar ORDER BY ALL").rows(),
                    self.stream.read("news").rows() if event.kind == "news" else None,
                )


class ScheduleResult(NamedTuple):
    followers: list[Follower]
    reader: ClockBoundReader
    acknowledged_rows: list[tuple[str, dict]]
    """The kind and the row, for each row of a call of `record` that returned."""
    interrupts: list[KeyboardInterrupt]
    """Kept as a debugger or a notebook keeps them, with the frames of their tracebacks."""
    end: int


def simulate_crash(resources):
    """Close the recorder without a flush, as a killed process does."""
    resources.__exit__(OSError, OSError(), None)


def read_rejected_rows(lake):
    path = lake / "_journal/rejected.jsonl"
    return [json.loads(line)["input"] for line in path.read_text().splitlines()] if path.exists() else []


def run_schedule(lake, random, steps, timeframes, with_reads=True):
    """Run one schedule. Without `with_reads`, the result's `reader` has read nothing."""
    clock = ManualClock(START + 4 * HOUR)
    prepare_lake(lake, timeframes, clock=clock)
    store_rows(
        lake,
        [("bar", make_bar_row(random, "SIM:A", "1h", START + hour * HOUR)) for hour in range(4)],
        clock=clock,
    )
    followers, sent_rows, hour = [Follower(lake)], [], 4
    reader = ClockBoundReader(replay.Lake(lake).stream(START, replay.LIVE))
    acknowledged_rows, interrupts = [], []
    policy = ingest.FlushPolicy(instants=random.choice([3, 1000]), age_ns=2**62)

    def call_recorder(function):
        """Return whether the call was acknowledged."""
        if random.random() < 0.6:
            function()
        elif interrupt := call_with_interrupt(function, random.randrange(MAX_INTERRUPT_INDEX)):
            interrupts.append(interrupt)
            return False
        return True

    def advance_reader():
        if with_reads:
            reader.read_until_count(len(read_events(lake)))

    def record_rows(kind, rows):
        if is_acknowledged := call_recorder(partial(recorder.record, kind, rows)):
            acknowledged_rows.extend((kind, row) for row in rows)
        return is_acknowledged

    with ExitStack() as resources:
        recorder = resources.enter_context(ingest.Recorder(lake, clock=clock, flush=policy))
        for _ in range(steps):
            clock.now += random.choice([0, 1, SECOND, 6 * SECOND, -SECOND // 2])
            match random.choices(
                [
                    "bars",
                    "again",
                    "correct",
                    "trade",
                    "crash",
                    "compact",
                    "follow",
                    "read",
                    "import",
                    "bad",
                    "news",
                    "quote",
                ],
                [6, 1, 2, 2, 1, 1, 1, 2, 1, 1, 3, 1],
            )[0]:
                case "bars":
                    hour += random.choice([1, 1, 1, 2])
                    # A bar that comes a second before its close waits for it.
                    clock.now = max(clock.now, START + hour * HOUR + random.choice([1, 1, -1]) * SECOND)
                    lag_hours = random.choice([1, 1, 1, 3])
                    rows = [
                        make_bar_row(random, name, "1h", START + (hour - lag_hours) * HOUR)
                        for name in ("SIM:A", "SIM:B")
                        if random.random() < 0.9
                    ]
                    if record_rows("bar", rows) and not recorder.has_early_bars:
                        sent_rows += rows
                case "again" if sent_rows:
                    record_rows("bar", sent_rows[-2:])
                case "correct" if sent_rows:
                    record_rows(
                        "bar",
                        [random.choice(sent_rows) | {"close": 77.0, "retracted": random.random() < 0.3}],
                    )
                case "trade":
                    trade = {
                        "instrument": "SIM:T",
                        "ts": START + random.randrange(3),
                        "price": 1.0,
                        "size": 1.0,
                    }
                    record_rows("trade", [trade] * 2) if not timeframes else call_recorder(recorder.seal)
                case "news":
                    # The first call defines the kind while the recorder and the followers run.
                    define_news(lake, clock=clock)
                    row = make_news_row(random, random.choice(["", "SIM:A"]), START, random.choice("ab"))
                    record_rows("news", [row])
                case "quote":
                    record_rows("quote", [make_quote_row(random, START + random.randrange(3))] * 2)
                case "bad":
                    record_rows("trade", [{"instrument": "SIM:T", "ts": clock.now, "price": "?", "size": 1}])
                case "crash":
                    simulate_crash(resources)
                    recorder = resources.enter_context(ingest.Recorder(lake, clock=clock, flush=policy))
                case "compact":
                    if random.random() < 0.5:
                        call_recorder(recorder.flush)
                    with open_writer(lake, clock) as writer:
                        writer.commit("compact", compaction.compact_files)
                case "follow":
                    followers.append(Follower(lake))
                case "read":
                    random.choice(followers).read_until(0)
                    advance_reader()
                case "import" if sent_rows:
                    store_rows(lake, [("bar", random.choice(sent_rows) | {"close": 88.0})], clock=clock)
        clock.now += 8 * HOUR
        recorder.seal()
        advance_reader()
        if random.random() < 0.5:
            simulate_crash(resources)
    return ScheduleResult(followers, reader, acknowledged_rows, interrupts, clock.now)
