"""`replay serve` as a real process on loopback, and a lake with something of everything that it shows."""

import signal
from contextlib import contextmanager

import polars as pl

import ingest
from tests.support.helpers import make_bars, spawn_command

MARKUP = "SIM:<img src=x onerror=alert(1)>[a]&amp;"


def build_sample_lake(lake):
    """SIM:A lacks its 02:00 bar, has its 04:00 bar corrected at 06:30, and splits the next day."""
    closes = [10, 11, None, 13, 14, *range(15, 40)]
    ingest.append(
        lake, "bar", pl.concat([make_bars(closes), make_bars([1, 2], instrument=MARKUP)]), source="<b>x</b>"
    )
    ingest.append(lake, "bar", make_bars([14.5], "2024-01-01T04:00"), known_at="2024-01-01T06:30")
    split = {"instrument": ["SIM:A"], "ts": "2024-01-02", "action": "split", "ratio": 2.0}
    ingest.append(lake, "corporate_action", pl.DataFrame(split), known_at="2024-01-01T12:00")
    return lake


def add_other_kinds(lake):
    """Add an event of each tick kind to SIM:TICKS, which has no bars, and a market-wide user-defined one."""
    book = {"bid_prices": [9.0, 8.0], "bid_sizes": [1.0, 1.0], "ask_prices": [11.0], "ask_sizes": [1.0]}
    for kind, fields in {
        "trade": {"price": 10.0, "size": 0.1 + 0.2},
        "quote": {"bid": 9.0, "bid_size": 2.0},
        "book": book | {"is_snapshot": True},
        "mark_price": {"price": 10.5, "index_price": 10.25},
        "open_interest": {"quantity": 70.0},
    }.items():
        ingest.append(
            lake, kind, pl.DataFrame([{"ts": "2023-12-31T23:00Z"} | fields]), instrument="SIM:TICKS"
        )
    ingest.define_kind(lake, "gap", {"headline": str, "story_id": int})
    story = {"ts": "2023-12-31T23:00Z", "available_at": "2023-12-31T23:00Z", "story_id": 2**53 + 1}
    ingest.append(lake, "gap", pl.DataFrame([story | {"headline": "<img src=x> rates rise"}]))


@contextmanager
def spawn_server(lake, port=0):
    """Yield the server's process and address, and kill the process afterwards."""
    with spawn_command("replay", "serve", "--port", port, "--lake", lake) as server:
        try:
            yield server, server.stderr.readline().decode().split()[-1]
        finally:
            server.kill()


@contextmanager
def serve_lake(lake, *options, expected_stderr=b""):
    """Yield the server's address. Assert that it exits cleanly and logs only `expected_stderr`."""
    with spawn_command("replay", "serve", "--port", 0, "--lake", lake, *options) as server:
        try:
            yield server.stderr.readline().decode().split()[-1]
        finally:
            server.send_signal(signal.SIGINT)
        assert (server.communicate(timeout=60)[1], server.returncode) == (expected_stderr, 130)
