"""A publisher resumes after its topic's last seal, and is the topic's only writer."""

import signal

import pytest

import ingest
import replay
from replay.live.kafka import Topic, TopicError, publish
from tests.support.helpers import compute_digest, make_bars, read_events
from tests.support.kafka import START, add_hours, get_hour_ns, publish_hours, wait_until
from tests.support.reference_rows import append_rows


def test_publishing_again_adds_only_what_is_new_from_the_same_version(lake, topic):
    add_hours(lake, 1, 20)
    before = read_events(lake)
    assert publish_hours(lake, topic, 1, 10) == publish_hours(lake, topic, 1, 10) == 10
    ingest.append(lake, "bar", make_bars([5.0, 6.0] * 10, instrument="SIM:LATE"))
    assert publish_hours(lake, topic, 1, 20) == 20
    stream = Topic(topic.url).stream(START, get_hour_ns(20))
    assert (list(stream), stream.version) == (before, 0)
    headers = [dict(record.headers) for record in topic.read_events()]
    assert [int(header["sequence"]) for header in headers] == list(range(20))
    assert int(headers[0]["epoch"]) < int(headers[-1]["epoch"])


def test_a_window_that_ends_in_the_future_seals_nothing_that_may_yet_be_recorded(lake, topic):
    add_hours(lake, 1, 3)
    publish(replay.Lake(lake).stream(START, "2200-01-01"), topic.url)
    with ingest.Recorder(lake) as recorder:
        recorder.record("trade", [{"instrument": "SIM:A", "ts": get_hour_ns(4), "price": 1.0, "size": 1.0}])
    assert publish(replay.Lake(lake).stream(START, "2200-01-01"), topic.url) == 4
    assert Topic(topic.url).stream(START, read_events(lake)[-1].available_at).digest() == compute_digest(lake)


def test_aborted_transaction_is_not_delivered(lake, new_topic):
    add_hours(lake, 1, 20)
    complete, topic = new_topic(), new_topic()
    publish_hours(lake, complete, 1, 20)
    publish_hours(lake, topic, 1, 10)
    topic.write_records(complete.read_events()[10:15], die_in_transaction=True)
    assert publish_hours(lake, topic, 1, 20) == 20
    assert sum(record.key is not None for record in topic.read_records("read_uncommitted")) == 25
    assert list(Topic(topic.url).stream(START, get_hour_ns(20))) == read_events(lake)


def test_second_publisher_and_timed_out_publisher_are_fenced_off(
    lake, topic, start_command, cli, monkeypatch
):
    add_hours(lake, 1, 500)
    command = "replay", "publish", topic.url, "--lake", lake, "--from", "2024-01-01", "--to", "2025-01-01"
    first = start_command(*command, "--speed", 3600)
    wait_until(topic.read_events)

    monkeypatch.setattr("replay.live.kafka.publisher.PUBLISHER_TIMEOUT_SECONDS", 60)
    second = cli(*command)
    assert (second.status, "fenced off: another publisher is writing" in second.err) == (1, True)
    assert first.poll() is None

    first.send_signal(signal.SIGSTOP)
    monkeypatch.setattr("replay.live.kafka.publisher.PUBLISHER_TIMEOUT_SECONDS", 0)
    assert cli(*command).status == 0
    first.send_signal(signal.SIGCONT)
    assert first.wait(60) == 1
    assert (
        first.stderr.read().decode() == f"replay: fenced off: another publisher has taken over {topic.url}\n"
    )
    assert Topic(topic.url).stream(START, get_hour_ns(500)).digest() == compute_digest(lake)


def test_topic_of_another_stream_is_not_written(lake, tmp_path, topic):
    add_hours(lake, 1, 20)
    add_hours(tmp_path / "other", 1, 20)
    publish_hours(lake, topic, 5, 10, kinds="bar")
    count = len(topic.read_records())
    for stream, message in [
        (
            replay.Lake(tmp_path / "other").stream(get_hour_ns(4), get_hour_ns(20), kinds="bar"),
            "another lake",
        ),
        (replay.Lake(lake).stream(get_hour_ns(4), get_hour_ns(20)), r"with kinds=\['bar'\]"),
        (replay.Lake(lake).stream(START, get_hour_ns(20), kinds="bar"), "with its start at 2024-01-01T04"),
        (replay.Lake(lake, 0).stream(get_hour_ns(4), get_hour_ns(20), kinds="bar"), "with no version pinned"),
    ]:
        with pytest.raises(replay.InputError, match=message):
            publish(stream, topic.url)
    assert len(topic.read_records()) == count


def test_foreign_or_compacted_topic_raises_topic_error(lake, new_topic):
    add_hours(lake, 1, 3)
    used, compacted = new_topic(), new_topic()
    used.create_topic()
    used.write_records([b"hello"] * 3)
    with pytest.raises(TopicError, match="is foreign"):
        publish_hours(lake, used, 1, 3)
    compacted.create_topic(**{"cleanup.policy": "compact"})
    with pytest.raises(TopicError, match="is compacted"):
        publish_hours(lake, compacted, 1, 3)


def test_only_the_first_partition_of_an_existing_topic_is_used(lake, topic):
    add_hours(lake, 1, 3)
    topic.create_topic(partitions=3)
    publish_hours(lake, topic, 1, 3)
    assert len(topic.read_events()) == 3


def test_a_topics_own_stream_cannot_be_published(lake, topic):
    add_hours(lake, 1, 3)
    publish_hours(lake, topic, 1, 3)
    with pytest.raises(replay.InputError, match=r"only a stream as .* gives it"):
        publish(Topic(topic.url).stream(START, get_hour_ns(3)), topic.url)


def test_batches_fit_the_topic_and_an_event_that_cannot_is_refused_by_name(lake, topic, cli):
    topic.create_topic(**{"max.message.bytes": "2000"})
    add_hours(lake, 1, 30)
    memo = {
        "instrument": "SIM:A",
        "ts": get_hour_ns(31),
        "memo": "1",
        "deliverables": "x" * 1000,
        "new_root": "y" * 900,
    }
    append_rows(lake, "option_adjustment", memo)
    many = ["SIM:A", *(f"SIM:A{'*' * count}" for count in range(100))]
    with pytest.raises(replay.InputError, match="the list of the stream's filters takes 6,"):
        publish_hours(lake, topic, 1, 30, instruments=many)
    assert publish_hours(lake, topic, 1, 30) == 30
    result = cli("replay", "publish", topic.url, "--lake", lake, "--from", "2024-01-01", "--to", "now")
    assert (result.status, len(topic.read_events())) == (1, 30)
    assert "option_adjustment event of 'SIM:A' at 2024-01-02T07:00:00Z takes 2," in result.err
