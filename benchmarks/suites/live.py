"""From arrival at the recorder to a follower in another process, beside a bare SQLite commit and poll."""

import asyncio
import multiprocessing
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import ingest
import replay
from benchmarks.bench import Bench
from benchmarks.report import ResultRow, at_least, at_most, to_duration, to_rate
from benchmarks.timing import consume_events, make_trial
from benchmarks.workloads import MINUTE_NS, RandomWalk, make_instrument_names
from ingest.commit.settings import DEFAULT_TIMEFRAMES

TRADES_PER_SECOND = 10_000
NAMES = make_instrument_names(50).to_list()


def run(bench: Bench) -> Iterator[ResultRow]:
    sqlite_delay = to_duration(
        _measure_sqlite_delay(bench.create_directory() / "bare.db", max(int(2_000 * bench.scale), 20))
    )
    peer = "SQLite commit and poll"
    trades = _measure_trade_delay(bench.create_directory(), max(20 * bench.scale, 0.1))
    yield ResultRow("live p99, 10,000 trades a second", to_duration(trades), at_most(8), sqlite_delay, peer)
    for name, timeframes, bound in (
        ("one timeframe", ["5m"], 40),
        ("six timeframes", DEFAULT_TIMEFRAMES, 120),
    ):
        bars = _measure_bar_delay(
            bench.create_directory(),
            timeframes,
            max(int(1_000 * bench.scale), 2),
            max(int(120 * bench.scale), 3),
        )
        yield ResultRow(
            f"live p99, 1,000 bars with checks and {name}",
            to_duration(bars),
            at_most(bound),
            sqlite_delay,
            peer,
        )

    count = max(int(2_000_000 * bench.scale), 1_000)
    stream = replay.Lake(bench.deep.lake).stream(0, "now", kinds="bar")
    (seconds,) = bench.time_trials(make_trial(lambda: consume_events(stream)))
    ours = to_rate(count, _time_sustained_feed(bench.create_directory(), count))
    yield ResultRow(
        "live, sustained",
        ours,
        at_least(0.05),
        to_rate(bench.deep.shape.bar_count, seconds),
        "our `for` on deep",
    )


@contextmanager
def _spawn_follower(work: Callable[..., None], *arguments: Any) -> Iterator[Connection]:
    """Start a follower process, and wait until it reports that it is ready."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=work, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield ours
    finally:
        process.kill()
        process.join()


def _poll_database(pipe: Connection, path: Path, count: int) -> None:
    delays: list[int] = []
    with closing(sqlite3.connect(path)) as database:
        pipe.send("ready")
        while len(delays) < count:
            rows = database.execute("SELECT sent FROM log WHERE rowid > ?", [len(delays)]).fetchall()
            delays += [time.time_ns() - sent for (sent,) in rows]
            time.sleep(0 if rows else 0.001)
    pipe.send(delays)


def _measure_sqlite_delay(path: Path, count: int) -> float:
    with closing(sqlite3.connect(path, autocommit=True)) as database:
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE log (sent)"
        )
        with _spawn_follower(_poll_database, path, count) as pipe:
            for _ in range(count):
                database.execute("INSERT INTO log VALUES (?)", [time.time_ns()])
                time.sleep(0.002)
            return _compute_p99(pipe.recv())


def _compute_p99(delays_ns: Any) -> float:
    return float(np.percentile(delays_ns, 99)) / 1e9


def _follow_lake(pipe: Connection, lake: Path, start: int) -> None:
    """Consume every event as a Python object, and record when each instant was complete."""
    stream, completions = replay.Lake(lake).stream(start, replay.LIVE), []
    for instant in stream.instants():
        if isinstance(instant[0], replay.CaughtUp):
            pipe.send("ready")
        elif instant[0].kind == "status":
            pipe.send((completions, stream.cursor.digest))
        else:
            completions.append((time.time_ns(), len(instant)))


def _record_and_follow(
    lake: Path, feed: ingest.Feed, clock: Callable[[], int] = time.time_ns
) -> tuple[Any, Any]:
    """Record `feed`, and return when the follower completed each instant, and its size."""
    start = clock()
    with ingest.Recorder(lake, clock=clock):
        pass
    with _spawn_follower(_follow_lake, lake, start) as pipe:
        asyncio.run(ingest.record(lake, feed, clock=clock))
        with ingest.Recorder(lake, clock=clock) as recorder:
            recorder.record("status", [{"instrument": "SIM:END", "ts": start, "state": "halted"}])
        completions, digest = pipe.recv()
    if digest != replay.Lake(lake).stream(start, "2200-01-01").digest():
        raise AssertionError("the follower's stream differs from the replay")
    return np.array(completions).T


def _make_trade(number: int, ts: int) -> dict[str, Any]:
    price, size = 100 + number % 97 / 100, 1.0 + number % 7
    return {
        "instrument": NAMES[number % len(NAMES)],
        "ts": ts,
        "trade_id": number,
        "price": price,
        "size": size,
    }


def _measure_trade_delay(lake: Path, seconds: float) -> float:
    arrivals: list[int] = []

    async def run_feed(inbox: ingest.Inbox) -> None:
        # A trade arrives when it is due, however late the recorder lets this feed run.
        due = (
            time.time_ns() + np.arange(int(seconds * TRADES_PER_SECOND)) * (10**9 // TRADES_PER_SECOND)
        ).tolist()
        while (sent := len(arrivals)) < len(due):
            await asyncio.sleep(0.001)
            arrivals.extend(due[sent : (time.time_ns() - due[0]) * TRADES_PER_SECOND // 10**9])
            await inbox.put("trade", [_make_trade(index, due[index]) for index in range(sent, len(arrivals))])

    times, sizes = _record_and_follow(lake, run_feed)
    return _compute_p99(np.repeat(times, sizes) - arrivals)


def _measure_bar_delay(lake: Path, timeframes: Sequence[str], instruments: int, close_count: int) -> float:
    """Return the p99 delay of minute bars, on a clock that skips ahead, with full check windows."""
    walk, sent = RandomWalk(instruments, "1m"), []
    history = walk.generate_bars(200)
    skew = walk.end_ns - time.time_ns()

    def get_time() -> int:
        return time.time_ns() + skew

    ingest.aggregate(lake, timeframes, clock=get_time)
    ingest.append(lake, "bar", history, clock=get_time)

    async def run_feed(inbox: ingest.Inbox) -> None:
        nonlocal skew
        for _ in range(close_count):
            bars = walk.generate_bars(1)
            skew += MINUTE_NS // 2
            await asyncio.sleep(0.25)
            skew = walk.end_ns - time.time_ns()
            sent.append(time.time_ns())
            await inbox.put("bar", bars)
            await asyncio.sleep(0.01)

    times, sizes = _record_and_follow(lake, run_feed, get_time)
    return _compute_p99(times[sizes >= instruments][:close_count] - sent)


def _time_sustained_feed(lake: Path, count: int) -> float:
    trades = pl.from_dicts([_make_trade(number, 10**18 + number) for number in range(count)])
    started = []

    async def run_feed(inbox: ingest.Inbox) -> None:
        started.append(time.time_ns())
        for part in trades.iter_slices(10_000):
            await inbox.put("trade", part)

    times, sizes = _record_and_follow(lake, run_feed)
    if sizes.sum() != count:
        raise AssertionError("the follower did not get every trade")
    return float(times[-1] - started[0]) / 1e9
