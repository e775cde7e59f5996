"""Validates that each message continues the stream of its predecessor."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from replay.kinds import Kind
from replay.live.kafka.errors import SequenceError, TopicError
from replay.live.kafka.messages import Record, Seal, StreamDescriptor, decode_message, parse_headers


@dataclass
class MessageBatch:
    """Consecutive valid messages, and the error that followed them, if any."""

    values: list[bytes] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    kinds: dict[str, Kind] = field(default_factory=dict)
    """A superset of the event kinds in `values`, by name, each with its latest definition."""
    seal: Seal | None = None
    """The latest seal, in this batch or an earlier one."""
    seal_offset: int = -1
    error: TopicError | None = None


class SequenceValidator:
    """After an error, validation continues from the message that caused it."""

    def __init__(self, stream: StreamDescriptor | None = None) -> None:
        self.descriptor = stream
        self._seal: tuple[Seal | None, int] = None, -1
        self._kinds: dict[str, Kind] = {}
        self._definition_headers: dict[bytes, tuple[tuple[str, bytes], ...]] = {}
        """For each kind so far, the `definition` header of its latest event, if it has one."""
        self._epoch: bytes | None = None
        self._next_sequence = 0
        self._duplicates_until = 0

    def append_records(self, records: list[Record], batches: list[MessageBatch]) -> None:
        """Append `records` to the last of `batches`. An error starts a new batch."""
        messages, remaining = batches[-1], iter(records)
        while (record := self._accept_consecutive(remaining, messages)) is not None:
            try:
                if self.is_new(record):
                    messages.values.append(record.value)
                    messages.offsets.append(record.offset)
            except TopicError as error:
                self._annotate_batch(messages).error = error
                batches.append(messages := MessageBatch())
        self._annotate_batch(messages)

    def _annotate_batch(self, messages: MessageBatch) -> MessageBatch:
        messages.kinds, (messages.seal, messages.seal_offset) = self._kinds, self._seal
        return messages

    def _accept_consecutive(self, records: Iterator[Record], messages: MessageBatch) -> Record | None:
        """The fast path: append `records` while each is the next event, of a known kind. Return any other."""
        expected, definitions = self._next_sequence, self._definition_headers
        if self._epoch is None or expected < self._duplicates_until:
            return next(records, None)
        epoch_header, values, offsets = ("epoch", self._epoch), messages.values, messages.offsets
        try:
            for record in records:
                headers = record.headers
                (kind_key, name), epoch, (sequence_key, number) = headers[:3]
                if (
                    kind_key != "kind"
                    or epoch != epoch_header
                    or sequence_key != "sequence"
                    or int(number) != expected
                    or definitions[name] != headers[3:]
                ):
                    return record
                values.append(record.value)
                offsets.append(record.offset)
                expected += 1
        except KeyError, TypeError, ValueError:
            return record
        finally:
            self._next_sequence = expected
        return None

    def is_new(self, record: Record) -> bool:
        """Return False for a duplicate, which only a consumer of uncommitted messages receives."""
        name, epoch, sequence, kind = parse_headers(record)
        seal = None if kind else decode_message(record)
        last_epoch = epoch if self._epoch is None else int(self._epoch)
        expected = sequence if self._epoch is None else self._next_sequence
        location = f"at offset {record.offset} of {record.topic}"
        if epoch < last_epoch:
            raise SequenceError(f"a publisher of epoch {epoch} wrote after epoch {last_epoch}, {location}")
        self._epoch, self._next_sequence = b"%d" % epoch, sequence + (seal is None)
        if isinstance(seal, Seal):
            previous, self.descriptor = self.descriptor, seal.stream or self.descriptor
            if previous and self.descriptor and not previous.is_same_stream(self.descriptor):
                self._duplicates_until = 0
                raise SequenceError(f"another stream, of lake {self.descriptor.lake_id}, begins {location}")
        if sequence > max(expected, self._duplicates_until):
            raise SequenceError(f"the events numbered {expected} to {sequence - 1} are missing {location}")
        if sequence < expected:
            if epoch == last_epoch:
                raise SequenceError(f"event number {sequence} comes where {expected} was due, {location}")
            self._duplicates_until = max(self._duplicates_until, expected)
        if isinstance(seal, Seal):
            self._seal = seal, record.offset
        elif kind:
            self._definition_headers[name] = tuple(item for item in record.headers if item[0] == "definition")
            if kind.name not in self._kinds or len(kind.fields) > len(self._kinds[kind.name].fields):
                # A copy, since another thread decodes earlier batches.
                self._kinds = self._kinds | {kind.name: kind}
        return sequence >= self._duplicates_until
