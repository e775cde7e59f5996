"""Samples a topic for the monitor. Errors that would stop a subscriber are reported instead."""

from collections.abc import Generator

from replay.columnar.batch import Batch
from replay.live.kafka.batches import BatchAssembler
from replay.live.kafka.connection import Connection
from replay.live.kafka.errors import SequenceError, TopicError
from replay.live.kafka.publisher import PUBLISHER_TIMEOUT_SECONDS
from replay.live.kafka.reader import TopicReader, open_reader
from replay.live.kafka.sequence import MessageBatch, SequenceValidator
from replay.live.kafka.settings import TopicAddress
from replay.monitor.stream_monitor import MonitorStatus, StreamSample
from replay.times import EARLIEST

LOOKBACK_MESSAGES = 50_000
_STATUS: dict[str, MonitorStatus] = {"history": "replaying", "live": "live", "idle": "recorder stopped"}


def watch_topic(url: str) -> Generator[StreamSample]:
    """Follow the topic, from `LOOKBACK_MESSAGES` before its end in order to find the active instruments."""
    with Connection(TopicAddress.from_url(url)) as connection:
        reader = open_reader(connection, wait=True)
        while True:
            offsets = reader.get_offset_range()
            try:
                yield from _iter_samples(reader, offsets[-LOOKBACK_MESSAGES:])
            except SequenceError as error:
                yield StreamSample(Batch({}, EARLIEST), "connecting", sequence_errors=(str(error),))


def _iter_samples(reader: TopicReader, history: range) -> Generator[StreamSample]:
    errors: list[TopicError] = []
    assembler = BatchAssembler(reader.address.topic, errors.append)
    for messages in reader.follow_messages(history.start, SequenceValidator()):
        batch = assembler.add(messages)
        breaks = tuple(str(error) for error in [*errors, messages.error] if error)
        is_historical = bool(messages.offsets) and messages.offsets[0] < history.stop
        yield StreamSample(batch, _get_status(reader, messages, history.stop), is_historical, breaks)
        errors.clear()


def _get_status(reader: TopicReader, messages: MessageBatch, live_offset: int) -> MonitorStatus:
    seal = messages.seal
    if not reader.is_reachable:
        return "broker unreachable"
    if seal and seal.state == "ended":
        return "publisher finished"
    if reader.idle_seconds > PUBLISHER_TIMEOUT_SECONDS:
        return "publisher stopped"
    # An old seal does not show that its publisher still runs.
    return _STATUS[seal.state] if seal and messages.seal_offset >= live_offset else "connecting"
