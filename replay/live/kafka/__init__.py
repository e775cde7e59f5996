"""The stream on a Kafka topic. Importing this imports aiokafka."""

from replay.live.kafka.errors import TopicError
from replay.live.kafka.publisher import publish
from replay.live.kafka.topic import Topic

__all__ = ["Topic", "TopicError", "publish"]
