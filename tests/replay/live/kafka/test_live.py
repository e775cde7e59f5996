"""A recorder, a publisher and their readers, through crashes. They have a broker of their own to kill."""

import json
import subprocess
import time
from itertools import count, islice

import pytest

import replay
from replay.live.kafka import Topic, publish
from tests.support.helpers import compute_digest, read_events
from tests.support.kafka import (
    START,
    LocalBroker,
    RawTopicClient,
    add_hours,
    get_hour_ns,
    require_programs,
    wait_until,
)


@pytest.fixture(scope="module")
def own_broker(broker, tmp_path_factory):
    """Asks for the shared broker only so as to be skipped with the other Kafka tests."""
    require_programs("java", "mvn", "openssl")
    own = LocalBroker(tmp_path_factory.mktemp("broker"))
    try:
        own.start()
        yield own
    finally:
        own.kill_process()


def iter_until_last_trade(stream):
    for event in stream:
        yield event
        if getattr(event, "trade_id", None) == "last":
            return


@pytest.mark.slow
def test_lake_follower_and_topic_agree_across_a_killed_publisher_and_broker(own_broker, lake, start_command):
    topic, numbers = RawTopicClient(own_broker.servers, "market"), count()
    add_hours(lake, 1, 400)
    recorder = start_command("ingest", "live", "--stdin", "--lake", lake, stdin=subprocess.PIPE)

    def record_trades(ids):
        expected_count = compute_digest(lake).count + len(ids)
        for name in ids:
            trade = {
                "instrument": "SIM:A",
                "ts": time.time_ns(),
                "trade_id": str(name),
                "price": 1.1,
                "size": 2,
            }
            recorder.stdin.write(json.dumps({"kind": "trade", **trade}).encode() + b"\n")
        recorder.stdin.flush()
        wait_until(lambda: compute_digest(lake).count == expected_count)

    def start_publisher():
        return start_command(
            "replay", "publish", topic.url, "--lake", lake, "--from", "2024-01-01", "--follow"
        )

    first = start_publisher()
    streams = [
        source.stream(START, replay.LIVE)
        for source in (replay.Lake(lake), Topic(topic.url), Topic(topic.url, lake))
    ]
    readers = [
        (event for event in iter_until_last_trade(stream) if event.kind != "caught_up") for stream in streams
    ]
    record_trades(list(islice(numbers, 100)))
    seen = [list(islice(reader, 500)) for reader in readers]

    own_broker.kill_process()
    record_trades(list(islice(numbers, 100)))
    own_broker.start()
    for events_so_far, reader in zip(seen, readers, strict=True):
        events_so_far.append(next(reader))
        assert events_so_far[500].trade_id == "100"
    assert first.poll() is None

    record_trades(list(islice(numbers, 100)))
    first.kill()
    record_trades([*islice(numbers, 100), "last"])
    start_publisher()
    for events_so_far, reader, stream in zip(seen, readers, streams, strict=True):
        assert events_so_far + list(reader) == read_events(lake)
        assert (stream.cursor.digest, stream.caught_up) == (compute_digest(lake), True)
    assert Topic(topic.url).stream(START, "2200-01-01").digest() == compute_digest(lake)
    assert len(topic.read_events()) == 801


@pytest.mark.slow
def test_tls_and_sasl_come_from_a_file_and_are_never_printed(
    own_broker, lake, tmp_path, start_command, monkeypatch
):
    add_hours(lake, 1, 3)
    settings = (
        f"sasl.username=ann\nsasl.password={own_broker.PASSWORD}\nssl.ca.location={own_broker.certificate}"
    )
    (tmp_path / "kafka.properties").write_text(settings)
    monkeypatch.setenv("REPLAY_KAFKA_CONFIG", str(tmp_path / "kafka.properties"))
    url = f"kafka://{own_broker.secure_servers}/private"
    assert publish(replay.Lake(lake).stream(START, get_hour_ns(3)), url) == 3
    assert list(Topic(url).stream(START, get_hour_ns(3))) == read_events(lake)

    monkeypatch.setenv("REPLAY_KAFKA_SASL_PASSWORD", "hunter2")
    rejected_tap = start_command("replay", "tap", url)
    [message] = rejected_tap.communicate(timeout=60)[1].decode().splitlines()
    assert (rejected_tap.returncode, "Authentication failed" in message, "hunter2" in message) == (
        1,
        True,
        False,
    )
