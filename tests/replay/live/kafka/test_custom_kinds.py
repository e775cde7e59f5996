"""User-defined kinds on a topic, whose readers have neither the lake nor the user's code."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest

import ingest
import replay
from replay.live.kafka import Topic, publish
from replay.live.kafka.faststream import Decoder
from replay.monitor.stream_monitor import StreamMonitor
from replay.monitor.topic_samples import watch_topic
from replay.times import HOUR, MINUTE
from tests.support.helpers import compute_digest, read_events
from tests.support.kafka import START, add_hours


@pytest.fixture
def published_lake(lake, topic):
    """Bars, and two kinds whose `close` and `start` have different types."""
    add_hours(lake, 1, 3)
    ingest.define_kind(lake, "news", {"close": str, "timeframe": str, "start": "datetime?"})
    ingest.define_kind(lake, "signal", {"close": bool, "start": int})
    identity = {"instrument": ["SIM:A", None], "ts": [START, START + HOUR]}
    news = {"close": ["a\n", "b"], "timeframe": ["soon", "1h"], "start": [START + 1, None]}
    ingest.append(lake, "news", identity | news, lag="1h")
    ingest.append(lake, "signal", identity | {"close": [True, False], "start": [2**62 + 1, 0]}, lag="1h")
    publish(replay.Lake(lake).stream(START, START + 3 * HOUR), topic.url)
    return lake


def test_subscriber_reads_the_events_of_the_lake(published_lake, topic, cli):
    stream = Topic(topic.url).stream(START, START + 3 * HOUR)
    assert list(stream) == read_events(published_lake)
    assert stream.digest() == compute_digest(published_lake)
    narrowed = Topic(topic.url).stream(START, START + 3 * HOUR, kinds="news", instruments="SIM:B")
    assert narrowed.select("close").collect().rows() == [("b",)]
    with pytest.raises(replay.InputError, match="unknown kind 'nws'"):
        Topic(topic.url).stream(START, START + 3 * HOUR, kinds="nws")
    options = [
        "--from",
        START,
        "--to",
        START + 3 * HOUR,
        "--kind",
        "news",
        "--kind",
        "signal",
        "--format=csv",
    ]
    from_topic = cli("replay", *options, "--kafka", topic.url)
    assert (from_topic.status, from_topic.raw) == (0, cli("replay", *options, "--lake", published_lake).raw)


async def test_faststream_decoder_starts_at_any_message(published_lake, topic):
    records = await asyncio.to_thread(topic.read_events)
    decoded = [await Decoder()(SimpleNamespace(raw_message=record)) for record in records]
    assert decoded == read_events(published_lake)


def test_tap_counts_the_events(published_lake, topic):
    monitor = StreamMonitor(MINUTE)
    with closing(watch_topic(topic.url)) as samples:
        for sample in samples:
            monitor.add_sample(sample._replace(is_historical=False))
            if sample.status == "publisher finished":
                break
    report = monitor.build_report()
    assert (report.events, list(report.rates), report.breaks) == (7, ["bar", "news", "signal"], [])


def test_kind_is_defined_and_extended_while_it_is_published(lake, topic, start_command):
    with ingest.Recorder(lake) as recorder:
        start_command("replay", "publish", topic.url, "--lake", lake, "--from", "2024-01-01", "--follow")
        follower = iter(Topic(topic.url).stream(START, replay.LIVE))
        assert next(follower).kind == "caught_up"
        for fields, row in [({}, {}), ({"url": "str?"}, {"url": "u"})]:
            ingest.define_kind(lake, "news", {"headline": str} | fields)
            recorder.record("news", [{"ts": START, "headline": "h"} | row])
            event = next(follower)
            assert event == read_events(lake)[-1]
        assert (event.url, event.revision) == ("u", 1)
        recorder.seal()
        stream = Topic(topic.url).stream(START, event.available_at, kinds="news")
        assert stream.collect()["url"].to_list() == [None, "u"]
        assert stream.digest() == compute_digest(lake)
