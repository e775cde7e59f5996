"""Shared test helpers: sample bars, a manual clock and command runners."""

import json
import subprocess
import sys
from importlib import import_module
from typing import NamedTuple

import polars as pl

import replay
from replay.timeframes import parse_timeframe
from replay.times import to_ns

ALL_TIME = {"start": "1971-01-01", "end": "2200-01-01"}


class CommandResult(NamedTuple):
    status: int
    raw: bytes
    err: str

    @property
    def out(self):
        return self.raw.decode()

    @property
    def rows(self):
        return [json.loads(line) for line in self.raw.splitlines()]


class ManualClock:
    """A clock that advances only when `now` is set."""

    def __init__(self, now):
        self.now = now

    def __call__(self):
        return self.now


def import_main(command):
    return import_module(f"{command}.cli").main


def spawn_command(command, *arguments, **options):
    """Start `replay` or `ingest` as a real process."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-m", command, *map(str, arguments)], **(pipes | options))


def make_bars(closes, start="2024-01-01", timeframe="1h", instrument="SIM:A", volume=10.0, **columns):
    """Return consecutive flat bars. A close of None omits that bar."""
    first, step = to_ns(start), parse_timeframe(timeframe).ns
    frame = pl.DataFrame(
        {
            "instrument": instrument,
            "timeframe": timeframe,
            "ts": [first + step * index for index in range(len(closes))],
            **dict.fromkeys(
                ["open", "high", "low", "close"], pl.Series(closes, dtype=pl.Float64, strict=False)
            ),
            "volume": volume,
            **columns,
        }
    )
    return frame.drop_nulls("close")


def read_events(lake, **filters):
    return list(replay.Lake(lake).stream(**(ALL_TIME | filters)))


def compute_digest(lake, **filters):
    return replay.Lake(lake).stream(**(ALL_TIME | filters)).digest()
