"""A stream's clock, and the reads bound to it, belong to one iteration and to its lake version."""

import asyncio
from itertools import islice, product

import polars as pl
import pytest

import ingest
import replay
from ingest import upkeep
from replay.backtest import Orders
from replay.times import HOUR, SECOND, to_ns
from tests.support.helpers import ALL_TIME, ManualClock, make_bars

START = to_ns("2024-01-01")
ITERATORS = {
    "events": iter,
    "instants": lambda stream: iter(stream.instants()),
    "closes": lambda stream: iter(stream.closes("1h")),
    "where": lambda stream: iter(stream.where("close > 0")),
    "regular_hours": lambda stream: iter(stream.regular_hours().where("close > 0")),
    "select": lambda stream: iter(stream.select("close")),
    "filtered_rows": lambda stream: iter(stream.with_columns(double="2 * close").where("double > 0")),
}


@pytest.fixture
def stream(lake):
    ingest.append(lake, "bar", make_bars([1, 2, 3, 4, 5]))
    return replay.Lake(lake).stream(START, START + 5 * HOUR, kinds="bar", instruments="SIM:A")


def record_bars(lake, clock, hours):
    """Records the bar that closes at each of `hours`, and flushes them."""
    with ingest.Recorder(lake, clock=clock) as recorder:
        for hour in hours:
            clock.now = START + hour * HOUR + SECOND
            recorder.record("bar", make_bars([hour], START + (hour - 1) * HOUR))


def prune_bars(lake, clock, hour):
    upkeep.prune(lake, "bar", before=START + hour * HOUR, apply=True, clock=clock)


@pytest.mark.parametrize("iterate", ITERATORS.values(), ids=ITERATORS)
def test_earlier_and_nested_iterations_do_not_move_the_clock(stream, iterate):
    list(stream)
    row_counts = []
    for _ in iterate(stream):
        assert len(list(stream)) == len(list(iterate(stream))) == len(stream.collect()) == 5
        next(iterate(stream))
        list(stream.batches())
        row_counts.append((len(stream.read("bar")), stream.sql("SELECT count(*) FROM bar").item()))
    assert row_counts == [(count, count) for count in range(1, 6)]


async def test_async_iterations_own_the_clock_too(stream):
    row_counts = []
    async for _ in stream.where("close > 0"):
        assert len([event async for event in stream]) == 5
        async for _ in stream.batches():
            break
        row_counts.append(len(stream.read("bar")))
    assert row_counts == [1, 2, 3, 4, 5]


async def test_a_cancelled_iteration_releases_the_clock(stream, lake):
    follower = replay.Lake(lake).stream(START, replay.LIVE)
    iterator = aiter(follower)
    for _ in range(6):
        await anext(iterator)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(iterator), 0.01)
    assert [len(follower.read("bar")) for _ in islice(follower, 2)] == [1, 2]


def test_the_cursor_is_that_of_the_running_iteration(stream):
    assert [(len(list(stream)), stream.cursor.count) for _ in stream] == [(5, count) for count in range(1, 6)]
    for iterator in (ITERATORS["where"], ITERATORS["select"]):
        for _ in iterator(stream):
            with pytest.raises(replay.InputError, match="has no cursor"):
                _ = stream.cursor


def test_two_open_iterations_make_the_clock_an_error(stream):
    for _ in stream:
        ahead = iter(stream)
        list(islice(ahead, 4))
        with pytest.raises(replay.InputError, match="2 iterations are open"):
            stream.read("bar")
        del ahead
        assert len(stream.read("bar")) == 1
        break


@pytest.mark.parametrize("iterate", ITERATORS.values(), ids=ITERATORS)
@pytest.mark.parametrize("start_iterator", ITERATORS.values(), ids=ITERATORS)
@pytest.mark.parametrize("step_count", [1, 4])
def test_suspended_iterator_does_not_affect_a_later_loop(stream, start_iterator, iterate, step_count):
    suspended = start_iterator(stream)
    list(islice(suspended, step_count))
    assert [len(stream.read("bar")) for _ in iterate(stream)] == [1, 2, 3, 4, 5]
    assert stream.now == START + 5 * HOUR


@pytest.mark.parametrize(("read_index", "loop_index"), list(product(range(3), repeat=2)))
def test_suspended_batches_of_a_related_stream_do_not_leak(stream, read_index, loop_index):
    streams = [stream, stream.where("close > 0"), stream.regular_hours()]
    batches = streams[read_index].batches()
    next(batches)
    assert [len(streams[read_index].read("bar")) for _ in streams[loop_index]] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("iterate", ITERATORS.values(), ids=ITERATORS)
@pytest.mark.parametrize("step_count", [1, 4])
def test_superseded_iterator_raises_on_its_next_step(stream, iterate, step_count):
    outer = iterate(stream)
    list(islice(outer, step_count))
    assert [len(stream.read("bar")) for _ in islice(stream, 2)] == [1, 2]
    with pytest.raises(replay.InputError, match="cannot continue"):
        next(outer)


async def test_superseded_async_iterator_raises_on_its_next_step(stream):
    outer = aiter(stream)
    await anext(outer)
    assert [len(stream.read("bar")) async for _ in stream] == [1, 2, 3, 4, 5]
    with pytest.raises(replay.InputError, match="cannot continue"):
        await anext(outer)


def test_iterators_at_the_same_time_share_the_clock(stream):
    pairs = zip(stream, stream.select("close"), strict=True)
    assert [len(stream.read("bar")) for _ in pairs] == [1, 2, 3, 4, 5]


async def test_sibling_streams_in_separate_tasks_keep_their_own_clocks(stream):
    async def count_rows(derived):
        return [await asyncio.sleep(0, len(derived.read("bar"))) async for _ in derived]

    tasks = count_rows(stream.where("close > 3")), count_rows(stream.where("close < 3"))
    assert await asyncio.gather(*tasks) == [[4, 5], [1, 2]]


@pytest.mark.parametrize("name", ["where", "select"])
def test_cursor_is_unchanged_by_a_later_filtered_loop(stream, name):
    list(islice(stream, 3))
    expected = stream.cursor
    list(ITERATORS[name](stream))
    assert (stream.cursor, stream.cursor.count) == (expected, 3)


def test_follower_uses_the_24_7_calendar_for_a_venue_without_events(stream, lake, get_warnings):
    timers = [replay.session_close("BINANCE", "-5m")]
    ingest.append(lake, "bar", make_bars([6], START + 24 * HOUR))
    follower = replay.Lake(lake).stream(START + 5 * HOUR, replay.LIVE, timers=timers)
    assert next(iter(follower)) == replay.Timer(to_ns("2024-01-01T23:55"), "BINANCE close")
    assert "'BINANCE' is neither in the lake" in get_warnings()
    with pytest.raises(replay.InputError, match="'BINANCE' is neither in the lake"):
        list(replay.Lake(lake).stream(**ALL_TIME, timers=timers))


def test_derived_streams_keep_their_own_clocks(stream):
    low, high = stream.where("close < 3"), stream.where("close > 3")
    row_counts = [(len(low.read("bar")), len(high.read("bar"))) for _ in zip(low, high, strict=True)]
    assert row_counts == [(1, 4), (2, 5)]
    assert [len(high.read("bar")) for _ in stream] == [1, 2, 3, 4, 5]


def test_the_clock_stays_where_a_loop_was_left(stream):
    list(stream)
    next(iter(stream.where("close > 1")))
    assert stream.now == START + 2 * HOUR
    stream.collect()
    stream.digest()
    assert stream.now == START + 2 * HOUR


def test_the_clock_of_a_projection_skips_filtered_rows(stream):
    projection = stream.with_columns(parity=pl.col("close") % 2).where("parity = 0")
    assert [len(stream.read("bar")) for _ in projection] == [2, 4]
    assert [len(stream.read("bar")) for _ in projection.batches()] == [4]


def test_running_a_loop_twice_does_not_double_the_orders(stream):
    orders = Orders(stream)
    for _ in range(2):
        for bar in stream.where("close < 3"):
            list(stream)
            orders.place(bar.instrument, 1)
    assert orders.frame()["time"].to_physical().to_list() == [START + HOUR, START + 2 * HOUR]
    assert orders.backtest(cash=100).fills["price"].to_list() == [2, 3]


@pytest.mark.parametrize("follow", [False, True])
def test_upkeep_does_not_change_an_open_streams_reads(lake, follow):
    clock = ManualClock(START)
    record_bars(lake, clock, range(1, 4))
    record_bars(lake, clock, range(4, 6))
    stream = replay.Lake(lake).stream(START, clock.now, kinds="bar", follow=follow)
    orders, row_counts = Orders(stream), []
    for _ in islice(stream, 5):
        upkeep.compact(lake, clock=clock)
        prune_bars(lake, clock, 5)
        upkeep.vacuum(lake, keep="0")
        orders.place("SIM:A", 1)
        row_counts.append((len(stream.read("bar")), stream.sql("SELECT count(*) FROM bar").item()))
    assert row_counts == [(count, count) for count in range(1, 6)]
    assert len(orders.backtest(cash=100).fills) >= 3
    assert replay.Lake(lake).read("bar", as_of="now").is_empty()


def test_a_window_does_not_read_what_was_recorded_after_it_was_opened(lake):
    clock = ManualClock(START)
    record_bars(lake, clock, [1, 2])
    stream = replay.Lake(lake).stream(START, START + 9 * HOUR, timers=[replay.at(START + 9 * HOUR)])
    record_bars(lake, clock, [3])
    assert [len(stream.read("bar")) for _ in stream] == [1, 2, 2]


def test_a_slow_follower_receives_and_reads_events_that_were_pruned_meanwhile(lake):
    clock = ManualClock(START)
    record_bars(lake, clock, [1])
    with replay.Lake(lake) as reader:
        stream = reader.stream(START, replay.LIVE, kinds="bar")
        iterator = iter(stream)
        assert [item.kind for item in islice(iterator, 2)] == ["bar", "caught_up"]
        for first in (2, 5):
            record_bars(lake, clock, range(first, first + 3))
            upkeep.compact(lake, clock=clock)
            prune_bars(lake, clock, first + 1)
            upkeep.vacuum(lake, keep="0")
        observed = [(bar.close, stream.read("bar")["close"].to_list()) for bar in islice(iterator, 6)]
        assert observed == [(last, list(range(1, last + 1))) for last in range(2, 8)]
    upkeep.vacuum(lake, keep="0")
    assert len(list(lake.glob("kind=bar/*.parquet"))) == 1


@pytest.mark.parametrize("protection", ["no vacuum", "tag", "cursor"])
def test_a_followers_cursor_reproduces_after_a_prune(lake, protection):
    clock = ManualClock(START)
    record_bars(lake, clock, [1, 2])
    with replay.Lake(lake) as reader:
        stream = reader.stream(START, replay.LIVE, kinds="bar")
        record_bars(lake, clock, range(3, 11))
        delivered, cursor = list(islice(stream, 10)), stream.cursor
    if protection == "tag":
        upkeep.tag(lake, "before-pruning", clock=clock)
    prune_bars(lake, clock, 6)
    if protection != "no vacuum":
        upkeep.vacuum(lake, keep="0", cursors=[cursor] if protection == "cursor" else [])
    reproduced = replay.Lake(lake).reproduce(cursor)
    assert (list(reproduced), reproduced.digest()) == (delivered, cursor.digest)
    assert len(reproduced.read("bar")) == 10
    assert replay.Lake(lake).stream(**ALL_TIME, kinds="bar").digest().count == 4


@pytest.mark.parametrize("name", ["timeframe", "timeframes"])
def test_streams_and_reads_take_the_timeframe_under_either_name(stream, lake, name):
    ingest.append(lake, "bar", make_bars([7, None, 9], timeframe="4h"))
    reader, options = replay.Lake(lake), {"as_of": "now", name: "4h"}
    assert [bar.close for bar in reader.stream(**ALL_TIME, kinds="bar", **{name: "4h"})] == [7, 9]
    assert reader.read("bar", **options)["close"].to_list() == [7, 9]
    assert reader.latest("bar", **options)["close"].to_list() == [9]
    assert reader.history("bar", "SIM:A", START, **options)["close"].to_list() == [7]
    assert (len(reader.gaps(**options)), len(reader.gaps(**options | {name: "1h"}))) == (1, 0)
    with pytest.raises(replay.InputError, match="not both"):
        reader.stream(**ALL_TIME, timeframe="1h", timeframes="4h")
