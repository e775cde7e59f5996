import asyncio
import subprocess
import sys

import pytest
from faststream import FastStream
from faststream.kafka import KafkaBroker, TopicPartition

from replay import Event
from replay.live.kafka.faststream import Decoder
from tests.support.helpers import read_events
from tests.support.kafka import CHECKOUT, add_hours, publish_hours


def receive_events(topic, count, batch=False):
    """Return what a handler receives, until it has `count` events or the application stops."""
    broker, received_events = KafkaBroker(topic.servers, logger=None), []
    app = FastStream(broker, logger=None)

    @broker.subscriber(
        partitions=[TopicPartition(topic.name, 0)],
        decoder=Decoder(),
        auto_offset_reset="earliest",
        batch=batch,
    )
    async def handle_content(content: list[Event] if batch else Event):
        received_events.extend(content if batch else [content])
        if len(received_events) >= count:
            app.exit()

    asyncio.run(asyncio.wait_for(app.run(), 60))
    return received_events


@pytest.mark.parametrize("batch", [False, True])
def test_a_handler_gets_each_typed_event_once_even_from_aborted_transactions(lake, new_topic, batch):
    add_hours(lake, 1, 20)
    complete, topic = new_topic(), new_topic()
    publish_hours(lake, complete, 1, 20)
    publish_hours(lake, topic, 1, 10)
    topic.write_records(complete.read_events()[10:15], die_in_transaction=True)
    publish_hours(lake, topic, 1, 20)
    assert receive_events(topic, 20, batch) == read_events(lake)


def test_a_gap_stops_the_application(lake, new_topic, caplog):
    add_hours(lake, 1, 10)
    original, copy = new_topic(), new_topic()
    publish_hours(lake, original, 1, 10)
    records = original.read_events()
    copy.create_topic()
    copy.write_records(records[:4] + records[5:])
    assert receive_events(copy, 9) == read_events(lake)[:4]
    assert "the events numbered 4 to 4 are missing" in caplog.text


def test_the_example_prints_bars(lake, topic):
    add_hours(lake, 1, 3)
    publish_hours(lake, topic, 1, 3)
    command = [sys.executable, CHECKOUT / "examples/faststream_app.py", topic.servers, topic.name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as app:
        line = app.stdout.readline()
        app.kill()
    assert line == "2024-01-01T01:00:00Z 'SIM:A' closed at 101.0\n"
