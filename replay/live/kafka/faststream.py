"""Typed events for FastStream's handlers. This needs the `faststream` extra."""

from typing import Any

from faststream.exceptions import SkipMessage, StopApplication

from replay.events import Event
from replay.live.kafka.errors import SequenceError, log
from replay.live.kafka.messages import Record, Seal, decode_message
from replay.live.kafka.sequence import SequenceValidator


class Decoder:
    """For `@broker.subscriber(topic, decoder=Decoder())`. Each subscriber needs one of its own.

    The handler gets each event once, as a `Bar`, a `Trade` and so on; with `batch=True`, a list of them.
    With `seals` it also gets each `Seal`. A gap in the events stops the application.
    """

    def __init__(self, *, seals: bool = False) -> None:
        self._content_types = (Event, Seal) if seals else (Event,)
        self._validator = SequenceValidator()
        self._offset = -1

    async def __call__(self, message: Any) -> Event | Seal | list[Event | Seal]:
        is_batch = isinstance(message.raw_message, tuple)
        records = message.raw_message if is_batch else [message.raw_message]
        contents = [decode_message(record) for record in records if self._is_new(record)]
        if not (contents := [content for content in contents if isinstance(content, self._content_types)]):
            raise SkipMessage
        return contents if is_batch else contents[0]

    def _is_new(self, record: Record) -> bool:
        if record.offset <= self._offset:
            # The consumer has rewound deliberately, as it does after a `nack`.
            self._validator = SequenceValidator(self._validator.descriptor)
        self._offset = record.offset
        try:
            return self._validator.is_new(record)
        except SequenceError as error:
            # FastStream would log any other exception and continue with the next message.
            log.error("%s", error)
            raise StopApplication(1) from error
