"""The exceptions and the logger of the Kafka transport."""

import logging

from replay.errors import InputError, LakeError

log = logging.getLogger("replay")


class TopicError(LakeError):
    """The topic is unreachable, or lacks the requested events."""


class UnreachableError(TopicError):
    """The broker did not respond. A stream that has started retries after this error."""


class SequenceError(TopicError):
    """Events are missing or out of order on the topic."""


def build_foreign_error(topic: str, offset: int, reason: object) -> TopicError:
    return TopicError(f"the message at offset {offset} of {topic} is foreign: {reason}")


def validate_message_size(subject: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InputError(f"{subject} takes {size:,} bytes, and max.message.bytes allows {max_bytes:,}")
