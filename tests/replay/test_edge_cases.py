"""Unusual names, times, offsets and sizes in the Python interface."""

import errno
import fcntl
import os
from datetime import timedelta
from types import SimpleNamespace

import polars as pl
import pytest

import ingest
import replay
from replay.times import to_ns, to_text
from tests.support.helpers import ALL_TIME, make_bars, read_events

NAMES = ["SIM:A*", "SIM:A?", "SIM:AB", "SIM:A[B]"]


def append_names(lake, names):
    ingest.append(lake, "bar", pl.concat(make_bars([1, 2], instrument=name) for name in names))


def test_a_stored_name_with_wildcards_selects_only_itself(lake):
    append_names(lake, NAMES)
    reader = replay.Lake(lake)
    for name in NAMES:
        assert {event.instrument for event in read_events(lake, instruments=name)} == {name}
        assert reader.read("bar", as_of="now", instruments=name)["instrument"].to_list() == [name] * 2
        assert reader.read("bar", as_of="now", instruments=name, last=1)["instrument"].to_list() == [name]
        assert reader.latest("bar", as_of="now", instruments=name)["instrument"].to_list() == [name]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("SIM:*", NAMES),
        ("SIM:A[*]", ["SIM:A*"]),
        ("*A[?]", ["SIM:A?"]),
        (["SIM:A*", "*B"], ["SIM:A*", "SIM:AB"]),
    ],
)
def test_globs_match_names_with_wildcards(lake, patterns, expected):
    append_names(lake, NAMES)
    assert {event.instrument for event in read_events(lake, instruments=patterns)} == set(expected)


@pytest.mark.parametrize("name", NAMES)
def test_a_cursor_keeps_a_name_literal(lake, name):
    append_names(lake, NAMES)
    stream = replay.Lake(lake).stream(**ALL_TIME, instruments=name)
    next(iter(stream))
    cursor = replay.Cursor.loads(stream.cursor.dumps())
    resumed = replay.Lake(lake).resume(cursor, "now")
    assert [(event.instrument, event.close) for event in resumed] == [(name, 2)]


def test_a_stream_near_1970_reads_and_resumes(lake):
    days = pl.Series(["1969-12-30", "1970-01-01", "1970-01-02"])
    ingest.append(lake, "bar", make_bars([1, 2, 3], timeframe="1d").with_columns(ts=days))
    stream = replay.Lake(lake).stream("1969-12-30", "1970-02-01", kinds="bar")
    counts = [(len(stream.read("bar")), len(stream.sql("from bar"))) for _ in stream]
    assert counts == [(1, 1), (2, 2), (3, 3)]
    next(iter(stream))
    cursor = replay.Cursor.loads(stream.cursor.dumps())
    assert [bar.close for bar in replay.Lake(lake).resume(cursor, "1970-02-01")] == [2, 3]
    assert [bar.close for bar in replay.Lake(lake).reproduce(cursor)] == [1]


def get_timer_times(lake, schedule, end="2024-01-03"):
    stream = replay.Lake(lake).stream("2024-01-02", end, timers=[schedule])
    return [to_text(item.available_at)[11:16] for item in stream if isinstance(item, replay.Timer)]


@pytest.mark.parametrize("offset", [0, "0", timedelta(0)])
def test_a_timer_accepts_a_zero_offset(lake, offset):
    ingest.append(lake, "bar", make_bars([1]))
    assert get_timer_times(lake, replay.every("12h", offset=offset)) == ["12:00", "00:00"]
    assert get_timer_times(lake, replay.session_open("US", offset)) == ["14:30"]


@pytest.mark.parametrize("offset", [5, -1.5, None])
def test_an_offset_without_a_unit_is_refused(offset):
    with pytest.raises(replay.InputError, match=r"offset .* is not a duration"):
        replay.every("1h", offset=offset)


@pytest.mark.parametrize("make_schedule", [replay.session_open, replay.session_close])
def test_a_session_timer_refuses_an_unknown_venue(lake, make_schedule):
    ingest.append(lake, "bar", make_bars([1]))
    with pytest.raises(replay.InputError, match=r"venue 'XNSY' is neither .* did you mean"):
        get_timer_times(lake, make_schedule("XNSY"))


def test_a_session_timer_accepts_exchange_codes_and_stored_venues(lake):
    ingest.append(lake, "bar", make_bars([1]))
    assert get_timer_times(lake, replay.session_close("XNYS")) == ["21:00"]
    assert get_timer_times(lake, replay.session_close("SIM")) == ["00:00"]


def test_a_session_timer_accepts_a_venue_that_only_the_journal_holds(lake):
    now = to_ns("2024-01-02T12:00")
    with ingest.Recorder(lake, clock=lambda: now) as recorder:
        recorder.record("trade", [{"instrument": "MINE:X", "ts": now, "price": 1.0, "size": 1.0}])
        assert get_timer_times(lake, replay.session_close("MINE")) == ["00:00"]


def test_one_row_past_the_limit_for_one_ts_is_refused(lake, monkeypatch):
    for name in (
        "limits.MAX_ROWS_PER_TS",
        "transaction.spool.MAX_BUFFERED_ROWS",
        "commit.imports.MAX_BUFFERED_ROWS",
    ):
        monkeypatch.setattr(f"ingest.{name}", 10_000)
    trades = pl.select(trade_id=pl.int_range(10_001).cast(pl.String)).with_columns(
        instrument=pl.lit("SIM:A"), ts=to_ns("2024-01-02"), price=1.0, size=1.0
    )
    with pytest.raises(replay.InputError, match="limit of 10,000 trade rows with one ts, at 2024-01-02"):
        ingest.append(lake, "trade", trades)
    assert not list(lake.rglob("*.parquet"))
    assert ingest.append(lake, "trade", trades[1:]).added["trade"] == 10_000


@pytest.mark.parametrize("is_supported", [True, False])
def test_on_macos_files_and_directories_get_a_full_sync(lake, monkeypatch, is_supported):
    full_syncs, plain_syncs = set(), set()

    def record_full_sync(descriptor, command):
        assert command == fcntl.F_FULLFSYNC
        if not is_supported:
            raise OSError(errno.ENOTSUP, "not supported")
        full_syncs.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr("replay.lake.storage.sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", record_full_sync)
    monkeypatch.setattr(os, "fsync", lambda descriptor: plain_syncs.add(os.fstat(descriptor).st_ino))
    ingest.append(lake, "bar", make_bars([1]))

    expected = {path.stat().st_ino for path in [lake, *lake.glob("kind=*"), *lake.glob("kind=*/*")]}
    assert (full_syncs, plain_syncs) == ((expected, set()) if is_supported else (set(), expected))
