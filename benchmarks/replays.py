"""The ways to replay a whole lake. Memory probes import this, so it must not import the write side."""

import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

import replay
from replay.stream.stream import Stream

STREAM_START = "2000-01-01T00:00:00Z"


def open_full_stream(lake: Path) -> Stream:
    """Open `lake` and stream all of it. Opening counts, since a peer's time includes finding its files."""
    return replay.Lake(lake).stream(start=STREAM_START, end="now")


def iter_bar_tables(lake: Path) -> Iterator[pa.Table]:
    """Yield the bar tables. A batch is lazy, so only building its table compares with a peer's work."""
    return (batch.table("bar") for batch in open_full_stream(lake).batches() if "bar" in batch.kinds)


def count_bars(lake: Path) -> int:
    return sum(event.kind == "bar" for event in open_full_stream(lake))


def time_first_event(lake: Path) -> float:
    started = time.perf_counter()
    # A loop keeps the iterator alive, so that closing it stays out of the time.
    for _ in open_full_stream(lake):
        return time.perf_counter() - started
    raise AssertionError(f"{lake} has no events")
