"""Closes at which bars are missing."""

from itertools import islice

import polars as pl
import pytest

import ingest
import replay
from replay.stream import close_barrier
from replay.times import HOUR, MINUTE, SECOND, to_ns, to_text
from tests.support.helpers import ALL_TIME, ManualClock, make_bars
from tests.support.trading import store_tuples

START = to_ns("2024-01-01")
BOTH = ["SIM:A", "SIM:B"]


def list_steps(lake, timeframe="1h", **options):
    stream = replay.Lake(lake).stream(**(ALL_TIME | options))
    return [(to_text(close.time)[5:16], len(close), close.missing) for close in stream.closes(timeframe)]


@pytest.mark.parametrize("instruments", [None, BOTH])
def test_close_without_bars_has_a_step_with_its_timers(lake, instruments):
    ingest.append(lake, "bar", pl.concat(make_bars([1, None, None, 1], instrument=name) for name in BOTH))
    timers = [replay.at("2024-01-01T01:30", "in the outage"), replay.at("2024-01-09T05:30", "after the data")]
    stream = replay.Lake(lake).stream(**ALL_TIME, kinds="bar", instruments=instruments, timers=timers)
    given, cursors = zip(*((close, stream.cursor) for close in stream.closes("1h")), strict=True)
    assert [((c.time - START) // HOUR, len(c), c.missing, [e.name for e in c.events]) for c in given] == [
        (1, 2, [], []),
        (2, 0, BOTH, ["in the outage"]),
        (3, 0, BOTH, []),
        (4, 2, [], []),
        (198, 0, BOTH, ["after the data"]),
    ]
    assert given[1].available_at == START + 2 * HOUR + 5 * SECOND
    for at, cursor in enumerate(cursors):
        rest = replay.Lake(lake).resume(replay.Cursor.loads(cursor.dumps()), ALL_TIME["end"], timers=timers)
        assert tuple(rest.closes("1h")) == given[at + 1 :]


def test_windows_split_in_an_outage_yield_the_same_steps(lake):
    ingest.append(lake, "bar", make_bars([1, None, None, None, 1]))
    halves = [
        list_steps(lake, instruments="SIM:A", **{edge: "2024-01-01T03:00"}) for edge in ("end", "start")
    ]
    assert [len(half) for half in halves] == [3, 2]
    assert halves[0] + halves[1] == list_steps(lake, instruments="SIM:A")


def test_outage_yields_the_same_steps_live_and_in_replay(lake):
    clock = ManualClock(START)
    with ingest.Recorder(lake, clock=clock) as recorder:
        clock.now += HOUR + SECOND
        recorder.record("bar", make_bars([1]))
        live = iter(replay.Lake(lake).stream(START, replay.LIVE, instruments="SIM:A").closes("1h"))
        seen = [next(live)]
        clock.now += 2 * HOUR + MINUTE
        recorder.seal()
        seen += islice(live, 2)
    expected = [(START + HOUR + SECOND, []), *[(START + n * HOUR + 5 * SECOND, ["SIM:A"]) for n in (2, 3)]]
    replayed = replay.Lake(lake).stream(START, clock.now, instruments="SIM:A").closes("1h")
    for run in (seen, replayed):
        assert [(close.available_at, close.missing) for close in run] == expected


def test_a_closed_venue_is_neither_missing_nor_waited_for(lake):
    friday = make_bars([1, None, 1], "2024-01-05T18:00", instrument="US:A")
    ingest.append(lake, "bar", pl.concat([friday, make_bars([1] * 71, "2024-01-05T18:00")]))
    stream = replay.Lake(lake).stream(**ALL_TIME, instruments=["US:A", "SIM:A"])
    lacking = [close for close in stream.closes("1h") if close.missing or close.available_at > close.time]
    assert [(to_text(close.time)[5:16], close.missing) for close in lacking] == [
        (time, ["US:A"]) for time in ("01-05T20:00", "01-08T15:00", "01-08T16:00", "01-08T17:00")
    ]


@pytest.mark.parametrize(
    ("name", "timeframe", "opens", "empty"),
    [
        ("US:A", "4h", ["03-08T18:30", "03-11T17:30"], ["03-11T17:30"]),
        ("US:A", "1h", ["07-03T15:00", "07-05T14:00"], ["07-03T17:00", "07-05T14:00"]),
        ("US:A", "1h", ["07-03T23:00", "07-05T13:00"], []),
        ("XHKG:1", "30m", ["01-02T03:00", "01-02T05:30"], ["01-02T04:00", "01-02T05:30"]),
        ("US:A", "1d", ["01-11T05:00", "01-16T05:00"], ["01-12T21:00"]),
        ("US:A", "1w", ["03-18T04:00", "04-01T04:00"], ["03-28T20:00"]),
        ("SIM:A", "1d", ["01-01T16:00", "01-03T16:00"], ["01-03T16:00"]),
        ("SIM:A", "1mo", ["01-01T00:00", "03-01T00:00"], ["03-01T00:00"]),
    ],
)
def test_empty_closes_follow_the_calendar_and_the_vendors_alignment(lake, name, timeframe, opens, empty):
    ingest.append(lake, "bar", pl.concat(make_bars([1], f"2024-{ts}", timeframe, name) for ts in opens))
    given = list_steps(lake, timeframe, kinds="bar")
    assert ([time for time, count, _ in given if not count], len(given)) == (empty, len(empty) + 2)


def test_constructed_bars_are_expected_from_the_open_to_the_close(lake):
    opens = ["2024-06-10T17:30", "2024-06-11T15:30"]
    ingest.append(lake, "bar", pl.concat(make_bars([1], ts, "30m", "US:A") for ts in opens))
    ingest.aggregate(lake, "2h")
    assert [step[:2] for step in list_steps(lake, "2h", timeframes="2h")] == [
        ("06-10T19:30", 1),
        ("06-10T20:00", 0),
        ("06-11T15:30", 0),
        ("06-11T17:30", 1),
    ]


def test_lagging_feed_keeps_its_bars_in_their_steps(lake):
    days = [f"2024-07-0{day}" for day in (2, 3, 8)]
    rows = [make_bars([1], f"{d}T04:00", "1d", "US:A", available_at=to_ns(d) + 24 * HOUR) for d in days]
    ingest.append(lake, "bar", pl.concat(rows))
    assert [step[:2] for step in list_steps(lake, "1d", instruments="US:A")] == [
        ("07-02T20:00", 1),
        ("07-03T17:00", 1),
        ("07-05T20:00", 0),
        ("07-08T20:00", 1),
    ]


@pytest.mark.parametrize("event", [("SIM:B", "delisted", None), ("SIM:C", "renamed", "B")])
@pytest.mark.parametrize("announced", ["2024-01-01T00:30", "2024-01-01T02:00"])
def test_delisting_or_rename_ends_a_subscription(lake, event, announced):
    ingest.append(lake, "bar", pl.concat([make_bars([1] * 3), make_bars([1] * 2, instrument="SIM:B")]))
    columns = "instrument state previous_id ts available_at"
    store_tuples(lake, "instrument", columns, (*event, "2024-01-01T02:00", announced))
    assert [step[1:] for step in list_steps(lake)] == [(2, []), (2, []), (1, [])]


def test_empty_steps_in_a_long_gap_are_limited(lake, monkeypatch):
    monkeypatch.setattr(close_barrier, "MAX_EMPTY_STEPS", 3)
    ingest.append(lake, "bar", pl.concat([make_bars([1]), make_bars([1], "2025-01-01")]))
    assert [count for _, count, _ in list_steps(lake, kinds="bar")] == [1, 0, 0, 0, 1]


def test_barrier_waits_for_a_venue_in_its_extended_hours(lake):
    names = ["XNAS:A", "XNYS:B"]
    late = pl.col("ts") + HOUR + SECOND * (1 + (pl.col("instrument") == "XNYS:B").cast(pl.Int64))
    both = pl.concat(make_bars([1] * 4, "2024-01-02T09:00", instrument=name) for name in names)
    rows = both.filter((pl.col("ts") < to_ns("2024-01-02T12:00")) | (pl.col("instrument") == "XNAS:A"))
    ingest.append(lake, "bar", rows.with_columns(available_at=late))
    stream = replay.Lake(lake).stream("2024-01-02T10:30", "2024-01-03", kinds="bar", instruments=names)
    given, cursors = zip(*((close, stream.cursor) for close in stream.closes("1h")), strict=True)
    assert [(list(c.bars), c.missing, c.available_at - c.time) for c in given[:3]] == [
        (names, [], 2 * SECOND),
        (names, [], 2 * SECOND),
        (["XNAS:A"], [], 5 * SECOND),
    ]
    rest = replay.Lake(lake).resume(replay.Cursor.loads(cursors[0].dumps()), "2024-01-03")
    assert tuple(rest.closes("1h")) == given[1:]


def test_window_loads_each_venues_schedule_from_earlier_bars(lake):
    days = [make_bars([1], "2024-01-09T05:00", "1d", "US:A"), make_bars([1, 1, 1], "2024-01-09", "1d")]
    ingest.append(lake, "bar", pl.concat(days))
    given = list_steps(
        lake, "1d", instruments=["US:A", "SIM:A"], start="2024-01-10T12:00", end="2024-01-11T12:00"
    )
    assert given == [("01-10T21:00", 0, ["US:A"]), ("01-11T00:00", 1, [])]


def test_delayed_bars_reopen_closes_with_empty_steps(lake):
    clock = ManualClock(START + HOUR)
    with ingest.Recorder(lake, clock=clock) as recorder:
        recorder.record("bar", make_bars([1]))
        clock.now += 2 * HOUR + MINUTE
        recorder.record("bar", make_bars([None, 2, 3]))
    stream = replay.Lake(lake).stream(START, START + 3 * HOUR + 2 * MINUTE, instruments="SIM:A")
    given, cursors = zip(*((close, stream.cursor) for close in stream.closes("1h")), strict=True)
    hours = [((close.time - START) // HOUR, [bar.close for bar in close]) for close in given]
    assert hours == [(1, [1]), (2, []), (3, []), (2, [2]), (3, [3])]
    for at, cursor in enumerate(cursors):
        assert tuple(replay.Lake(lake).resume(cursor, stream.end).closes("1h")) == given[at + 1 :]


@pytest.mark.parametrize("other", [[], ["trade"]])
def test_timers_follow_the_step_of_their_instant(lake, other):
    ingest.append(lake, "bar", make_bars([1, None, 1]))
    store_tuples(lake, "trade", "instrument ts price size", ("SIM:A", "2024-01-01T01:30", 1, 1))
    timers = [replay.at("2024-01-01T01:10", "before"), replay.at("2024-01-01T02:00:05", "as the wait ends")]
    stream = replay.Lake(lake).stream(**ALL_TIME, instruments="SIM:A", kinds=["bar", *other], timers=timers)
    names = [[event.name for event in close.events if event.kind == "timer"] for close in stream.closes("1h")]
    assert names == [[], ["before"], ["as the wait ends"]]


@pytest.mark.parametrize("edge", ["2024-01-01T00:45", "2024-01-01T02:45"])
def test_cursor_between_steps_keeps_buffered_events(lake, edge):
    ingest.append(lake, "bar", make_bars([1] * 4))
    store_tuples(
        lake,
        "trade",
        "instrument ts price size",
        *(("SIM:A", START + n * HOUR + SECOND, 1, 1) for n in range(4)),
    )
    timers = [replay.every("1h", "30m")]
    first = replay.Lake(lake).stream(START, edge, instruments="SIM:A", timers=timers)
    given = list(first.closes("1h"))
    rest = replay.Lake(lake).resume(
        replay.Cursor.loads(first.cursor.dumps()), START + 4 * HOUR, timers=timers
    )
    whole = replay.Lake(lake).stream(START, rest.end, instruments="SIM:A", timers=timers)
    assert [*given, *rest.closes("1h")] == list(whole.closes("1h"))


def test_a_cursor_from_before_the_first_step_adds_no_closes_before_the_first_bar(lake):
    def read_until(seconds):
        raise KeyboardInterrupt

    ingest.append(lake, "bar", make_bars([1, 1], "2024-01-01T05:00"))
    window = {"start": START, "end": START + 8 * HOUR}
    stream = replay.Lake(lake).stream(**window, speed=replay.Pace(1, lambda: 0, read_until))
    with pytest.raises(KeyboardInterrupt):
        next(stream.closes("1h"))
    assert stream.cursor.count == 1
    rest = replay.Lake(lake).resume(replay.Cursor.loads(stream.cursor.dumps()), stream.end)
    assert list(rest.closes("1h")) == list(replay.Lake(lake).stream(**window).closes("1h"))


def test_a_timeframe_without_bars_warns(lake):
    ingest.append(lake, "bar", make_bars([100, 101]))
    stream = replay.Lake(lake).stream("2024-01-01", "2024-01-02")
    with pytest.warns(UserWarning, match="the lake has no 4h bars"):
        assert list(stream.closes("4h")) == []
