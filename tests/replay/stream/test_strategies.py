"""What a strategy needs, and that it behaves the same live and in replay."""

import asyncio
from contextlib import aclosing
from itertools import islice, takewhile
from random import Random
from threading import Event

import polars as pl
import pytest

import ingest
import replay
from ingest.commit.imports import store_batches
from ingest.delivery import Delivery, Options
from replay import Bar, CaughtUp, Cursor, InputError, Pace, Quiet, Timer
from replay.times import HOUR, MINUTE, SECOND, to_ns, to_text
from tests.support.helpers import ALL_TIME, ManualClock, compute_digest, make_bars, read_events

START = to_ns("2024-01-01")


def make_hourly_bar(hour, close=1.0, instrument="SIM:A", **more):
    return make_bars([close], START + hour * HOUR, instrument=instrument, **more)


def test_follower_receives_history_then_caught_up_then_recorded_events(lake):
    clock = ManualClock(START + 2 * HOUR + SECOND)
    ingest.append(lake, "bar", make_bars([1, 2]), clock=clock)
    with ingest.Recorder(lake, clock=clock) as recorder:
        clock.now += HOUR
        recorder.record("bar", make_hourly_bar(2, 3))
        stream = replay.Lake(lake).stream(START, replay.LIVE)
        follower = iter(stream)
        seen = list(islice(follower, 4))
        clock.now += HOUR
        recorder.record("bar", make_hourly_bar(3, 4))
        seen.append(next(follower))
        assert [getattr(item, "close", "caught up") for item in seen] == [1, 2, 3, "caught up", 4]
        assert (stream.now, stream.caught_up, stream.cursor.digest) == (clock.now, True, compute_digest(lake))
        assert stream.read("bar")["close"].to_list() == [1, 2, 3, 4]
    assert [bar.close for bar in read_events(lake, as_recorded=True)] == [3, 4]


def test_trades_are_delivered_and_replayed_in_the_order_of_arrival(lake):
    with ingest.Recorder(lake) as recorder:
        for second in (1, 3, 2, 2):
            recorder.record(
                "trade", [{"instrument": "X:A", "ts": START + second * SECOND, "price": 1, "size": 1}]
            )
    assert [((trade.ts - START) // SECOND, trade.trade_id) for trade in read_events(lake)] == [
        (1, "0"),
        (3, "0"),
        (2, "0"),
        (2, "1"),
    ]


def test_a_bar_is_never_recorded_before_its_close(lake):
    clock = ManualClock(START + HOUR - 10 * SECOND)
    with ingest.Recorder(lake, clock=clock) as recorder:
        recorder.record("bar", make_hourly_bar(0, 1))
        clock.now += 9 * SECOND
        recorder.record("bar", make_hourly_bar(0, 2))
        assert read_events(lake) == []
        clock.now += SECOND
        recorder.seal()
    assert [(bar.close, bar.revision, bar.available_at) for bar in read_events(lake)] == [
        (2, 0, START + HOUR)
    ]


def test_constructed_bar_is_available_with_its_last_input_or_after_the_grace_period(lake):
    clock = ManualClock(START)
    ingest.aggregate(lake, "2h", clock=clock)
    with ingest.Recorder(lake, clock=clock, grace="10s") as recorder:
        for seconds, hour in ((3601, 0), (7202, 1), (10_801, 2), (14_405, None), (14_411, None), (14_430, 3)):
            clock.now = START + seconds * SECOND
            recorder.seal() if hour is None else recorder.record("bar", make_hourly_bar(hour))
    told = [
        ((e.available_at - START) // SECOND, getattr(e, "parts", "partial"), e.retracted)
        for e in read_events(lake, timeframes="2h")
    ]
    assert told == [
        (7202, 2, False),
        (14_411, 1, False),
        (14_411, "partial", False),
        (14_430, 2, False),
        (14_430, "partial", True),
    ]


def test_import_into_a_recorded_range_adds_only_announcements(lake):
    clock = ManualClock(START + HOUR + SECOND)
    with ingest.Recorder(lake, clock=clock) as recorder:
        recorder.record("bar", make_hourly_bar(0))
        clock.now += 2 * HOUR
        recorder.record("bar", make_hourly_bar(2))
        follower = iter(replay.Lake(lake).stream(clock.now, replay.LIVE, kinds=["bar", "corporate_action"]))
        assert isinstance(next(follower), CaughtUp)

        clock.now += MINUTE
        archive = ingest.append(lake, "bar", make_bars([1, 1, 1], trades=5), clock=clock)
        assert (archive.added.total(), "1 held back" in str(archive)) == (0, True)
        split = {
            "instrument": ["SIM:A"],
            "action": "split",
            "ex_date": "2024-02-01",
            "ratio": 2,
            "announced": "2024-01-01T02:00Z",
        }
        ingest.append(lake, "corporate_action", pl.DataFrame(split), clock=clock)
        ingest.append(lake, "bar", make_hourly_bar(0, 9), clock=clock)
        events = list(islice(follower, 2))
        assert [(event.kind, event.revision, event.available_at // SECOND) for event in events] == [
            ("corporate_action", 0, clock.now // SECOND),
            ("bar", 1, clock.now // SECOND),
        ]
        ingest.append(lake, "bar", make_hourly_bar(1), clock=clock, backdate=True)
        recorder.seal()
    assert [bar.available_at for bar in read_events(lake, kinds="bar") if bar.ts == START + HOUR] == [
        START + 2 * HOUR
    ]
    assert replay.Lake(lake).read("flag", as_of="now").is_empty()


def test_an_import_and_the_recorder_never_both_store_a_fact(lake):
    clock = ManualClock(START + 9 * HOUR)
    with ingest.Recorder(lake, clock=clock) as recorder:
        store_batches(
            lake,
            [Delivery("bar", make_bars([1, 2]))],
            Options(clock=clock),
            "test",
            on_commit=lambda transaction: recorder.record("bar", make_hourly_bar(1, 2)),
        )
        recorder.record("bar", make_hourly_bar(0, 1))
    assert [(bar.close, bar.revision) for bar in read_events(lake)] == [(1, 0), (2, 0)]


def rank_each_close(stream, steps):
    return [
        (close.time, max(close, key=lambda bar: bar.close).instrument, len(close), close.missing)
        for close in islice(stream.closes("1h"), steps)
    ]


@pytest.mark.parametrize("named", [True, False])
def test_closes_are_equal_on_a_backfill_and_on_a_feed_with_jitter(tmp_path, named):
    random, names = Random(3), [f"SIM:{at}" for at in range(10)]
    hours = [
        [make_hourly_bar(hour, random.random(), name) for name in names if (hour, name) != (2, "SIM:4")]
        for hour in range(4)
    ]
    ingest.append(tmp_path / "backfilled", "bar", pl.concat(bar for hour in hours for bar in hour))
    clock = ManualClock(START)
    with ingest.Recorder(tmp_path / "live", clock=clock) as recorder:
        live = replay.Lake(tmp_path / "live").stream(START, replay.LIVE, instruments=names if named else None)
        for hour, arrivals in enumerate(hours):
            clock.now = START + (hour + 1) * HOUR
            for bar in random.sample(arrivals, len(arrivals)):
                clock.now += random.randrange(SECOND // 3)
                recorder.record("bar", bar)
        decided = rank_each_close(live, 4)
    assert decided == rank_each_close(
        replay.Lake(tmp_path / "backfilled").stream(**ALL_TIME, instruments=names if named else None), 9
    )
    assert [(count, missing) for *_, count, missing in decided] == [
        (10, []),
        (10, []),
        (9, ["SIM:4"]),
        (10, []),
    ]


def test_closes_resume_from_a_cursor_without_stepping_twice(lake):
    late = make_hourly_bar(1, instrument="SIM:B", available_at=START + 2 * HOUR + MINUTE)
    ingest.append(
        lake,
        "bar",
        pl.concat([make_bars([1, 1, 1]), make_hourly_bar(0, instrument="SIM:B"), late], how="diagonal"),
    )
    stream = replay.Lake(lake).stream(**ALL_TIME)
    steps = [(close, stream.now, stream.cursor) for close in stream.closes("1h")]
    assert [(now - close.time, close.missing) for close, now, _ in steps] == [
        (5 * SECOND, []),
        *[(5 * SECOND, ["SIM:B"])] * 2,
    ]
    assert list(replay.Lake(lake).resume(Cursor.loads(steps[1][2].dumps()), "now").closes("1h")) == [
        steps[2][0]
    ]


def test_timers_fire_after_the_data_of_their_instant(lake):
    ingest.append(lake, "bar", make_bars([1, 2], "2024-07-03T16:00"))
    timers = [
        replay.every("1h", name="hourly"),
        replay.session_close("US", "-5m", name="closing"),
        replay.at("2024-07-03T17:00", "once"),
    ]
    stream = replay.Lake(lake).stream("2024-07-03T16:00", "2024-07-03T18:00", timers=timers)
    assert [(to_text(stream.now)[11:16], getattr(item, "name", "bar")) for item in stream] == [
        ("16:55", "closing"),
        ("17:00", "bar"),
        ("17:00", "hourly"),
        ("17:00", "once"),
        ("18:00", "bar"),
        ("18:00", "hourly"),
    ]
    assert stream.digest() == stream.cursor.digest == compute_digest(lake)


def test_timers_fire_live_when_only_time_passes(lake):
    clock = ManualClock(START + SECOND)
    with ingest.Recorder(lake, clock=clock) as recorder:
        follower = iter(
            replay.Lake(lake).stream(START, replay.LIVE, timers=[replay.every("1m")], quiet_after="50ms")
        )
        assert isinstance(next(follower), CaughtUp)
        clock.now += MINUTE
        recorder.seal()
        assert next(follower) == Timer(START + MINUTE, "every 1m")
    assert next(follower) == Quiet(clock.now)


def test_a_cursor_resumes_at_every_point_even_inside_an_instant(lake):
    ingest.append(lake, "bar", pl.concat(make_bars([1, None, 3], instrument=name) for name in ("X:A", "X:B")))
    timers = [replay.every("1h"), replay.every("3h")]
    stream = replay.Lake(lake).stream(START, START + 4 * HOUR, timers=timers)
    whole, cursors = zip(*((item, stream.cursor) for item in stream), strict=True)
    for at, cursor in enumerate(cursors):
        resumed = replay.Lake(lake).resume(cursor, START + 4 * HOUR, timers=timers)
        assert tuple(resumed) == whole[at + 1 :]
        assert resumed.cursor == cursors[-1]


def test_a_cursor_reproduces_its_run_whatever_is_backdated_later(cli, lake, tmp_path):
    clock, saved = ManualClock(START + HOUR), tmp_path / "cursor.json"
    ingest.append(lake, "bar", make_hourly_bar(0), clock=clock)
    with ingest.Recorder(lake, clock=clock) as recorder:
        stream = replay.Lake(lake).stream(START, replay.LIVE)
        for hour in (1, 3):
            clock.now = START + (hour + 1) * HOUR + SECOND
            recorder.record("bar", make_hourly_bar(hour))
        seen = list(islice(stream, 2))
        stream.cursor.save(saved)
        ingest.append(
            lake,
            "bar",
            pl.concat([make_hourly_bar(2), make_bars([5, 6], instrument="SIM:NEW")]),
            backdate=True,
            clock=clock,
        )
        recorder.seal()
        resumed = replay.Lake(lake).resume(Cursor.load(saved), replay.LIVE)
        seen += takewhile(lambda item: not isinstance(item, CaughtUp), resumed)
        resumed.cursor.save(saved)
    assert [(item.ts - START) // HOUR for item in seen if isinstance(item, Bar)] == [0, 1, 3]
    result = cli("replay", "--cursor", saved, "--lake", lake)
    assert (result.status, len(result.rows), "confirmed" in result.err) == (0, len(seen), True)
    saved.write_text(saved.read_text().replace(resumed.cursor.hash, "0" * 16))
    assert "not reproduced" in cli("replay", "--cursor", saved, "--lake", lake).err
    ingest.append(tmp_path / "other", "bar", make_hourly_bar(0))
    with pytest.raises(InputError, match="another lake"):
        replay.Lake(tmp_path / "other").resume(resumed.cursor, "now")


def test_at_speed_five_a_minute_takes_twelve_seconds(lake):
    ingest.append(lake, "bar", make_bars([1, 2, 3], timeframe="1m"))
    wall = ManualClock(0.0)
    stream = replay.Lake(lake).stream(
        **ALL_TIME, speed=Pace(5, wall, lambda seconds: setattr(wall, "now", wall.now + seconds))
    )
    assert [wall.now for _ in stream] == pytest.approx([0, 12, 24])
    assert stream.cursor.digest == compute_digest(lake)


async def test_a_users_feed_reaches_an_async_follower_that_can_be_cancelled(lake):
    stop, seen = asyncio.Event(), asyncio.Queue()

    async def run_feed(inbox):
        for price in range(10**9):
            await inbox.put(
                "trade",
                [{"instrument": "X:A", "ts": START, "trade_id": price, "price": price, "size": 1}],
                "mine",
            )
            await asyncio.sleep(0.001)

    async def follow_stream():
        reader = await asyncio.to_thread(replay.Lake, lake, wait=True)
        async for item in reader.stream(START, replay.LIVE):
            seen.put_nowait(item)

    recording, following = (
        asyncio.create_task(ingest.record(lake, run_feed, stop=stop)),
        asyncio.create_task(follow_stream()),
    )
    items = []
    while len(items) < 20 or not any(isinstance(item, CaughtUp) for item in items[:-5]):
        items.append(await asyncio.wait_for(seen.get(), 60))
    following.cancel()
    stop.set()
    report = await recording
    trades = [item for item in items if not isinstance(item, CaughtUp)]
    assert (trades, len(items) - len(trades)) == (read_events(lake)[: len(trades)], 1)
    assert report.added["trade"] == compute_digest(lake).count


def test_journal_size_and_file_count_stay_bounded(lake):
    clock, sizes = ManualClock(START), []
    with ingest.Recorder(lake, clock=clock) as recorder:
        paused = iter(replay.Lake(lake).stream(START, replay.LIVE))
        next(paused)
        for step in range(60):
            clock.now += SECOND
            recorder.record(
                "trade", pl.DataFrame({"instrument": "X:A", "ts": clock.now, "price": range(5), "size": 1})
            )
            recorder.flush()
            snapshot = replay.Lake(lake).get_snapshot()
            sizes.append((sum(map(len, snapshot.base.files.values())), len(snapshot.unflushed), step))
        assert max(files for files, *_ in sizes) < 10
        assert not any(unflushed_count for _, unflushed_count, _ in sizes)
        assert list(islice(paused, 300)) == read_events(lake)


def test_bars_constructed_later_from_recorded_ones_wait_for_their_last_input(lake):
    clock = ManualClock(START)
    with ingest.Recorder(lake, clock=clock) as recorder:
        for hour in (0, 1):
            clock.now = START + (hour + 1) * HOUR + SECOND
            recorder.record("bar", make_hourly_bar(hour))
    ingest.aggregate(lake, "2h", clock=clock)
    assert [(bar.parts, bar.available_at) for bar in read_events(lake, timeframes="2h")] == [(2, clock.now)]


def test_closes_end_with_the_session_and_with_the_window(lake):
    ingest.append(lake, "bar", make_bars([1], "2024-06-10T19:30", "30m", "US:A"))
    ingest.aggregate(lake, "1h")
    (close,) = replay.Lake(lake).stream("2024-06-10", "2024-06-10T20:00").closes("1h")
    assert close.time == close.available_at == to_ns("2024-06-10T20:00")


def test_row_before_the_first_year_of_its_calendar_is_recorded(lake):
    ingest.aggregate(lake, "2h")
    with ingest.Recorder(lake) as recorder:
        recorder.record(
            "bar", pl.concat([make_bars([1], "1980-01-01", instrument="XSHG:1"), make_hourly_bar(0)])
        )
    assert {event.instrument for event in read_events(lake)} == {"SIM:A", "XSHG:1"}
    assert recorder.report.counts["set aside"] == 0


def test_announcement_does_not_change_flags_of_earlier_bars(lake):
    with ingest.Recorder(lake, clock=ManualClock(START + 9 * HOUR)) as recorder:
        recorder.record("bar", make_bars([1, None, 2]))
        recorder.record(
            "corporate_action", [{"instrument": "SIM:A", "action": "split", "ts": "2024-02-01", "ratio": 2}]
        )
    assert [flag.retracted for flag in read_events(lake, kinds="flag")] == [False, False]


async def test_a_step_that_times_out_loses_nothing(lake):
    with ingest.Recorder(lake) as recorder:
        events = aiter(replay.Lake(lake).stream("now", replay.LIVE, kinds="trade"))
        assert isinstance(await anext(events), CaughtUp)
        for price in (1, 2):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(events), 0.02)
            recorder.record("trade", [{"instrument": "X:A", "ts": START, "price": price, "size": 1}])
            assert (await asyncio.wait_for(anext(events), 30)).price == price


@pytest.mark.parametrize("steps", [lambda stream: stream, replay.Stream.instants, replay.Stream.batches])
@pytest.mark.parametrize("timers", [[], [replay.at(START + MINUTE)]])
async def test_a_step_that_times_out_leaves_the_cursor_where_it_was(lake, monkeypatch, steps, timers):
    ingest.append(lake, "bar", make_hourly_bar(0))
    stream, late = replay.Lake(lake).stream(START, START + HOUR, timers=timers), Event()
    items = stream.iter_items()

    def delay_chunk(_):
        late.wait(30)
        yield from items

    monkeypatch.setattr(replay.Stream, "iter_items", delay_chunk)
    events = aiter(steps(stream))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(events), 0.02)
    before = stream.cursor
    late.set()
    await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
    assert stream.cursor == before
    assert await anext(events)


async def test_an_async_stream_can_be_closed(lake):
    ingest.append(lake, "bar", make_bars([1, 1]))
    async with aclosing(aiter(replay.Lake(lake).stream(**ALL_TIME))) as events:
        await anext(events)
    assert await anext(events, None) is None
