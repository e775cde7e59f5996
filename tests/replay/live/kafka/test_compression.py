import pytest

from replay.live.kafka import Topic
from tests.support.helpers import read_events
from tests.support.kafka import START, add_hours, get_hour_ns, publish_hours


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_a_topic_that_the_broker_compresses_is_readable(lake, topic, codec):
    topic.create_topic(**{"compression.type": codec})
    add_hours(lake, 1, 3)
    publish_hours(lake, topic, 1, 3)
    assert list(Topic(topic.url).stream(START, get_hour_ns(3))) == read_events(lake)
