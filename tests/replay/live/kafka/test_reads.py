"""Reads bound to a topic's stream equal those of a replay, whichever copy of the lake the subscriber has."""

import pickle
import re
import shutil
from dataclasses import replace
from itertools import islice
from random import Random

import polars as pl
import pytest

import ingest
import replay
from ingest import upkeep
from ingest.undo import undo
from replay.backtest import Orders
from replay.live.kafka import Topic, TopicError, publish
from replay.times import HOUR, SECOND
from tests.replay.stream.test_clock import record_bars
from tests.support import markets
from tests.support.helpers import ManualClock, make_bars
from tests.support.kafka import START, add_hours, get_hour_ns, publish_hours
from tests.support.schedules import run_schedule


def read_at_clock(stream):
    return [
        stream.now,
        stream.read("bar").rows(),
        stream.read("bar", last=1).rows(),
        stream.read("trade").rows(),
        stream.sql("SELECT timeframe, count(*), max(close) FROM bar GROUP BY 1 ORDER BY 1").rows(),
    ]


def collect_closes(stream, **filters):
    return [stream.read("bar", last=2, **filters)["close"].to_list() for _ in stream]


@pytest.fixture(params=["older version", "same version"])
def stale_copy(request, lake, tmp_path, topic):
    """A copy with 4 bars of a lake that has 13, all published."""
    clock = ManualClock(START)
    record_bars(lake, clock, range(1, 5))
    copy = shutil.copytree(lake, tmp_path / "copy")
    if request.param == "same version":
        publish_hours(lake, topic, 1, 4)
    record_bars(lake, clock, range(5, 14))
    publish_hours(lake, topic, 1, 14)
    return copy


@pytest.mark.parametrize("start", [0, 9])
def test_reads_with_an_older_copy_equal_replay(lake, topic, stale_copy, start):
    options = {"start": get_hour_ns(start), "end": get_hour_ns(14), "timers": [replay.every("7h")]}
    expected, actual = (
        [read_at_clock(stream), *(read_at_clock(stream) for _ in stream)]
        for stream in (replay.Lake(lake).stream(**options), Topic(topic.url, stale_copy).stream(**options))
    )
    assert actual == expected
    assert len(actual[-1][1]) == 13


async def test_reads_see_what_the_subscribers_filter_excludes(lake, topic, stale_copy):
    stream = Topic(topic.url, stale_copy).stream(START, get_hour_ns(14), timeframe="1h")
    stream = pickle.loads(pickle.dumps(stream))
    list(stream)
    assert [len(stream.read("bar")) async for _ in stream.where("close IN (2, 7, 12)")] == [2, 7, 12]
    assert [len(stream.read("bar")) for _ in stream.select("close")] == list(range(1, 14))


def test_a_backtest_uses_the_topics_events(lake, topic, stale_copy):
    fills = []
    for source in (replay.Lake(lake), Topic(topic.url, stale_copy)):
        stream = source.stream(START, get_hour_ns(14))
        orders = Orders(stream)
        for bar in islice(stream, 8):
            orders.place(bar.instrument, 1)
        fills.append(orders.backtest(cash=1000).fills.rows())
    assert (fills[1], len(fills[1])) == (fills[0], 8)


def test_a_follower_adds_new_events_to_its_reads(lake, topic, stale_copy):
    stream = Topic(topic.url, stale_copy).stream(START, replay.LIVE)
    events = (item for item in stream if item.kind == "bar")
    assert [len(stream.read("bar")) for _ in islice(events, 13)] == list(range(1, 14))
    # The earlier events are now only in the subscriber's memory.
    topic.expire_before(topic.read_events()[-1].offset)
    record_bars(lake, ManualClock(get_hour_ns(14)), [14, 15])
    publish_hours(lake, topic, 1, 16)
    assert [len(stream.read("bar")) for _ in islice(events, 2)] == [14, 15]


def test_a_gap_between_the_copy_and_the_topic_is_an_error(topic, stale_copy):
    topic.expire_before(topic.read_events()[8].offset)
    stream = Topic(topic.url, stale_copy).stream(get_hour_ns(10), get_hour_ns(14))
    with pytest.raises(TopicError, match="does not hold them all"):
        collect_closes(stream)


@pytest.mark.parametrize(
    ("published", "read", "message"),
    [
        ({"instruments": "SIM:A"}, lambda stream: stream.read("bar"), "all instruments"),
        ({"instruments": "SIM:A"}, lambda stream: stream.read("bar", instruments="SIM:B"), "SIM:B"),
        ({"instruments": "SIM:A"}, lambda stream: stream.sql("FROM bar"), "all instruments"),
        ({"kinds": ["bar", "flag"]}, lambda stream: stream.read("trade", last=1), "trade"),
        ({"kinds": ["bar", "flag"]}, lambda stream: stream.sql("FROM funding"), "funding"),
        ({"kinds": ["bar", "flag"]}, lambda stream: stream.read("bar", adjust="all"), "kinds="),
        ({"kinds": "bar"}, lambda stream: stream.read("bar"), "flag"),
        ({"timeframes": "1h"}, lambda stream: stream.read("bar", timeframe="1d"), "1d"),
        ({"revisions": False}, lambda stream: stream.read("bar"), "every revision"),
    ],
)
def test_what_the_topics_filter_excludes_is_an_error(lake, tmp_path, topic, published, read, message):
    ingest.append(lake, "bar", pl.concat([make_bars([1, 2]), make_bars([1, 2], instrument="SIM:B")]))
    copy = shutil.copytree(lake, tmp_path / "copy")
    add_hours(lake, 3, 5)
    publish_hours(lake, topic, 1, 5, **published)
    stale, current, replayed = (
        source.stream(START, get_hour_ns(5))
        for source in (Topic(topic.url, copy), Topic(topic.url, lake), replay.Lake(lake))
    )
    for stream in (stale, current, replayed):
        list(stream)
    with pytest.raises(replay.InputError, match=f"this read needs .*{message}"):
        read(stale)
    assert read(current).equals(read(replayed))


def test_a_read_within_the_topics_filter_equals_replay(lake, tmp_path, topic):
    ingest.append(lake, "bar", pl.concat([make_bars([1, 2]), make_bars([1, 2], instrument="SIM:B")]))
    copy = shutil.copytree(lake, tmp_path / "copy")
    add_hours(lake, 3, 5)
    filters = {"instruments": "SIM:A", "timeframes": "1h"}
    publish_hours(lake, topic, 1, 5, kinds=["bar", "flag"], **filters)
    expected = collect_closes(replay.Lake(lake).stream(START, get_hour_ns(5), **filters), **filters)
    assert collect_closes(Topic(topic.url, copy).stream(START, get_hour_ns(5)), **filters) == expected


def test_copy_with_its_own_versions_reads_from_the_topic(lake, topic, stale_copy):
    for number in range(3):
        upkeep.tag(stale_copy, f"tag-{number}")
    stream = Topic(topic.url, stale_copy).stream(START, get_hour_ns(14))
    assert [len(stream.read("bar")) for _ in stream] == list(range(1, 14))


@pytest.mark.parametrize("change", ["backfill", "reimport"])
@pytest.mark.parametrize("is_expired", [False, True])
def test_copy_that_differs_before_the_topic_raises_topic_error(lake, tmp_path, topic, change, is_expired):
    ingest.append(lake, "bar", make_bars(range(1, 7)))
    copy = shutil.copytree(lake, tmp_path / "copy")
    if change == "backfill":
        ingest.append(lake, "bar", make_bars([1, 2], instrument="SIM:B"))
    else:
        undo(lake, replay.Lake(lake).version)
        ingest.append(lake, "bar", make_bars([1.5, *range(2, 7)]))
    publish_hours(lake, topic, 4, 6)
    if is_expired:
        topic.expire_before(topic.read_events()[1].offset)
    with pytest.raises(TopicError, match="does not hold them all"):
        Topic(topic.url, copy).stream(START, get_hour_ns(6))
    stream = Topic(topic.url, copy).stream(get_hour_ns(5), get_hour_ns(6))
    assert [bar.close for bar in stream] == [6]
    with pytest.raises(TopicError, match="does not hold them all"):
        stream.read("bar")


def test_older_copy_supplies_the_events_before_the_topic(lake, tmp_path, topic):
    add_hours(lake, 1, 4)
    copy = shutil.copytree(lake, tmp_path / "copy")
    add_hours(lake, 5, 6)
    publish_hours(lake, topic, 4, 6)
    stream = Topic(topic.url, copy).stream(START, get_hour_ns(6))
    assert [len(stream.read("bar")) for _ in stream] == [1, 2, 3, 4, 5, 6]


def test_topic_without_a_digest_is_read_and_gains_one_when_continued(lake, tmp_path, new_topic, caplog):
    add_hours(lake, 1, 4)
    copy = shutil.copytree(lake, tmp_path / "copy")
    add_hours(lake, 5, 6)
    ingest.append(lake, "bar", make_bars([1], instrument="SIM:B"))
    original, topic = new_topic(), new_topic()
    publish_hours(lake, original, 4, 5)
    topic.create_topic()
    topic.write_records(
        replace(record, value=re.sub(rb',"(stamped_until|prefix_digest)":"[^"]*"', b"", record.value))
        for record in original.read_records()
    )
    assert len(list(Topic(topic.url, lake).stream(START, get_hour_ns(5)))) == 6
    assert not caplog.text
    assert len(list(Topic(topic.url, copy).stream(START, get_hour_ns(5)))) == 5
    assert "restart its publisher" in caplog.text
    assert publish_hours(lake, topic, 4, 6) == 3
    with pytest.raises(TopicError, match="does not hold them all"):
        Topic(topic.url, copy).stream(START, get_hour_ns(6))


def test_upkeep_of_the_subscribers_lake_does_not_change_its_reads(lake, topic, stale_copy):
    for directory in (stale_copy, lake):
        stream, row_counts = Topic(topic.url, directory).stream(START, get_hour_ns(14)), []
        for _ in stream:
            if len(row_counts) == 2:
                upkeep.prune(
                    directory,
                    "bar",
                    before=get_hour_ns(8),
                    apply=True,
                    clock=ManualClock(get_hour_ns(13) + 2 * SECOND),
                )
                upkeep.vacuum(directory, keep="0")
            row_counts.append(len(stream.read("bar")))
        assert row_counts == list(range(1, 14))


@pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 13))]
)
def test_reads_over_kafka_equal_replay_on_live_schedules(seed, lake, tmp_path, topic):
    """The topic begins during the schedule or after it. The subscriber's copy is from a random step."""
    copies = []

    class CopyingRandom(Random):
        def choices(self, *arguments, **options):
            """A schedule calls this before each step."""
            if not copies and seed % 2:
                publish(replay.Lake(lake).stream(markets.START, markets.START + HOUR), topic.url)
            copies.append(shutil.copytree(lake, tmp_path / f"copy-{len(copies)}"))
            return super().choices(*arguments, **options)

    random = CopyingRandom(seed)
    end = run_schedule(lake, random, 10, markets.TIMEFRAMES if seed % 4 == 0 else (), with_reads=False).end
    publish(replay.Lake(lake).stream(markets.START, end), topic.url)
    options = {"start": markets.START, "end": end, "timers": [replay.every("5h")]}
    replayed = replay.Lake(lake).stream(**options)
    expected = [(instant, read_at_clock(replayed)) for instant in replayed.instants()]
    for directory in (random.choice(copies), lake):
        stream = Topic(topic.url, directory).stream(**options)
        assert [(instant, read_at_clock(stream)) for instant in stream.instants()] == expected
