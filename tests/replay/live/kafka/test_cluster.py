"""A cluster of three nodes, with SCRAM. It takes a minute to start, so it needs `REPLAY_TEST_CLUSTER=1`."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import ingest
import replay
from replay.live.kafka import Topic, TopicError, publish
from tests.support.helpers import read_events
from tests.support.kafka import (
    START,
    LocalBroker,
    RawTopicClient,
    add_hours,
    find_free_ports,
    get_hour_ns,
    wait_until,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("REPLAY_TEST_CLUSTER"), reason="REPLAY_TEST_CLUSTER is not set"),
]
REPLICATION = [
    "default.replication.factor=3",
    "min.insync.replicas=2",
    "offsets.topic.replication.factor=3",
    "transaction.state.log.replication.factor=3",
    "transaction.state.log.min.isr=2",
]


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    voters = dict(enumerate(find_free_ports(3), 1))
    nodes = {id: LocalBroker(tmp_path_factory.mktemp("node"), id, voters, REPLICATION) for id in voters}
    with ExitStack() as stack:
        for node in nodes.values():
            node.spawn_process()
            stack.callback(node.kill_process)
        for node in nodes.values():
            node.wait_until_ready()
        yield nodes


def describe_partition(topic):
    [description] = topic.run_admin(lambda admin: admin.describe_topics([topic.name]))
    return description["partitions"][0]


def test_no_event_is_lost_or_repeated_when_the_leader_is_killed(nodes, lake, start_command):
    topic = RawTopicClient(",".join(node.servers for node in nodes.values()), "market")
    add_hours(lake, 1, 3)
    publisher = start_command(
        "replay", "publish", topic.url, "--lake", lake, "--from", "2024-01-01", "--follow"
    )
    received = []

    def receive_events():
        for event in Topic(topic.url).stream(START, replay.LIVE):
            if event.kind != "caught_up":
                received.append(event)
            if getattr(event, "price", 0) < 0:
                return

    def record_trades(count, price=1.0):
        """Record while the cluster recovers, and wait until the subscriber has every event."""
        for _ in range(count):
            recorder.record(
                "trade", [{"instrument": "SIM:A", "ts": time.time_ns(), "price": price, "size": 1}]
            )
            time.sleep(0.02)
        wait_until(lambda: len(received) >= len(read_events(lake)) or subscriber.done(), 180)

    with ThreadPoolExecutor() as pool, ingest.Recorder(lake) as recorder:
        subscriber = pool.submit(receive_events)
        record_trades(50)
        leaders = set()
        while len(leaders) < 2:
            leaders.add(leader := describe_partition(topic)["leader"])
            nodes[leader].kill_process()
            record_trades(100)
            nodes[leader].start()
            wait_until(lambda: len(describe_partition(topic)["isr"]) == 3)
        record_trades(1, price=-1.0)
        subscriber.result(60)
    assert publisher.poll() is None
    assert received == read_events(lake)
    assert len(topic.read_events()) == len(received)


@pytest.mark.parametrize("mechanism", ["SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_scram_accepts_only_the_right_password(nodes, lake, tmp_path, monkeypatch, mechanism):
    (authorities := tmp_path / "ca.pem").write_text(
        "".join(node.certificate.read_text() for node in nodes.values())
    )
    settings = {
        "SASL_MECHANISM": mechanism,
        "SASL_USERNAME": "ann",
        "SASL_PASSWORD": LocalBroker.PASSWORD,
    }
    for name, value in (settings | {"SSL_CA_LOCATION": str(authorities)}).items():
        monkeypatch.setenv(f"REPLAY_KAFKA_{name}", value)
    add_hours(lake, 1, 3)
    url = f"kafka://{nodes[1].secure_servers}/{mechanism}"
    assert publish(replay.Lake(lake).stream(START, get_hour_ns(3)), url) == 3
    assert list(Topic(url).stream(START, get_hour_ns(3))) == read_events(lake)

    monkeypatch.setenv("REPLAY_KAFKA_SASL_PASSWORD", "wrong")
    with pytest.raises(TopicError, match="Authentication failed"):
        list(Topic(url).stream(START, get_hour_ns(3)))
