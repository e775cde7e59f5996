"""The wire format: one message for each event, and seals, which carry the watermark.

Every message has the headers `kind`, `epoch` and `sequence`. The epoch increases with each publisher that
takes over the topic. The sequence counts the preceding events, so it is the same in every epoch.
An event of a user-defined kind also has the header `definition`, so that any consumer can start at it.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from operator import add
from typing import Any, Literal, NamedTuple

import msgspec
import polars as pl

from replay.columnar.batch import Batch
from replay.columnar.text import render_json_lines, render_lines
from replay.custom_kinds import CustomKind, KindDefinition, build_custom_kind
from replay.errors import InputError
from replay.events import Event
from replay.kinds import KINDS, Kind
from replay.live.kafka.errors import TopicError, build_foreign_error, validate_message_size
from replay.stream.source import StreamOrigin
from replay.times import to_ns, to_text

FORMAT_VERSION = 1
SEAL = b"seal"
_SLICE_EVENTS = 2_048
_BUILT_IN_KINDS = {name.encode(): kind for name, kind in KINDS.items()}

type Record = Any
"""aiokafka's `ConsumerRecord`."""
type Message = tuple[bytes | None, bytes, list[tuple[str, bytes]]]
type PublisherState = Literal["history", "live", "idle", "ended"]


class StreamDescriptor(msgspec.Struct, frozen=True):
    """Identifies the stream that a topic holds."""

    format: int
    lake_id: str
    version: int
    pinned: bool
    filters: dict[str, Any]
    start: int
    calendars: dict[str, str]
    commit_watermark_ns: int | None = msgspec.field(name="stamped_until", default=None)
    """The writer's clock at `version`. It distinguishes that version from a copy's own of the same number."""
    prefix_digest: str | None = None
    """The digest of the stream up to `start`, which a lake of another version must match to supply it."""
    kind_definitions: list[KindDefinition] = []
    """The user-defined kinds that the publisher knows so far."""
    venues: dict[str, list[str]] = {}
    """By kind of the lake's catalog, the venues that had series when the publisher started."""

    @property
    def origin(self) -> StreamOrigin:
        return StreamOrigin(self.lake_id, self.version, self.pinned)

    def is_same_stream(self, other: StreamDescriptor) -> bool:
        return (self.origin, self.filters, self.start) == (other.origin, other.filters, other.start)


class Seal(msgspec.Struct, frozen=True, tag_field="kind", tag="seal", omit_defaults=True):
    """Every event up to `available_at` is on the topic. A seal ends each transaction."""

    available_at: int
    state: PublisherState
    """Replaying history, caught up with a running recorder, caught up with a stopped one, or finished."""
    last_event_at: int | None
    """The stream has no event between this time and the seal, even before the topic's start."""
    complete_to: int | None = None
    """When the publisher ended, the lake held no further event up to this time."""
    stream: StreamDescriptor | None = None


_SEAL_TIME_KEYS = {"available_at", "last_event_at", "complete_to", "start", "stamped_until"}


def _convert_times(fields: dict[str, Any], convert: Any, kind: Kind | None = None) -> dict[str, Any]:
    """Apply `convert` to the times of an event of `kind`, or else of a seal."""
    keys = {field.label for field in kind.fields.values() if field.is_time} if kind else _SEAL_TIME_KEYS
    changed = {name: convert(fields[name]) for name in fields.keys() & keys if fields[name] is not None}
    if kind is None and "stream" in fields:
        changed["stream"] = _convert_times(fields["stream"], convert)
    return fields | changed


def encode_seal(seal: Seal, epoch: int, sequence: int) -> Message:
    value = msgspec.json.encode(_convert_times(msgspec.to_builtins(seal), to_text))
    return None, value, [("kind", SEAL), ("epoch", b"%d" % epoch), ("sequence", b"%d" % sequence)]


def encode_events(batch: Batch, epoch: int, sequence: int, max_bytes: int) -> Iterator[Message]:
    keys = render_lines(batch, lambda _, rows: rows.get_series("instrument"))
    values = render_json_lines(batch)
    sizes = keys.str.len_bytes() + values.str.len_bytes()
    definitions = [_encode_definition(partition.kind) for partition in batch.partitions]
    if any(definitions):
        lengths = [sum(len(name) + len(value) for name, value in headers) for headers in definitions]
        sizes += pl.Series(lengths).gather(batch.partition_indices)
    for index in (sizes > max_bytes).arg_true()[:1]:
        [event] = batch.slice(index, index + 1)
        subject = f"the {event.kind} event of {event.instrument[:100]!r} at {to_text(event.available_at)}"
        validate_message_size(subject, sizes[index], max_bytes)
    sequence_numbers = pl.int_range(sequence, sequence + len(batch), eager=True).cast(pl.String)
    kinds = [("kind", partition.kind.name.encode()) for partition in batch.partitions]
    epoch_header, indices = ("epoch", b"%d" % epoch), batch.partition_indices.data
    headers: Iterator[list[tuple[str, bytes]]] = (
        [kinds[index], epoch_header, ("sequence", number)]
        for index, number in zip(indices, _to_bytes(sequence_numbers), strict=True)
    )
    if any(definitions):
        headers = map(add, headers, map(definitions.__getitem__, indices))
    return zip(_to_bytes(keys), _to_bytes(values), headers, strict=True)


def _encode_definition(kind: Kind) -> list[tuple[str, bytes]]:
    """Return the headers that the events of `kind` have besides the usual three."""
    return [("definition", msgspec.json.encode(kind.definition))] if isinstance(kind, CustomKind) else []


@lru_cache(maxsize=1024)
def _decode_definition(content: bytes) -> Kind | None:
    try:
        return build_custom_kind(msgspec.json.decode(content, type=KindDefinition))
    except msgspec.MsgspecError, KeyError, TypeError, ValueError:
        return None


def _to_bytes(texts: pl.Series) -> Iterator[bytes]:
    """Create the objects in slices as they are consumed, so that they reuse memory that is in the cache."""
    binary, starts = texts.cast(pl.Binary), range(0, len(texts), _SLICE_EVENTS)
    return chain.from_iterable(binary.slice(start, _SLICE_EVENTS).to_list() for start in starts)


class MessageHeaders(NamedTuple):
    kind: bytes
    epoch: int
    sequence: int
    event_kind: Kind | None
    """None for a seal."""


def parse_headers(record: Record) -> MessageHeaders:
    headers = dict(record.headers)
    try:
        name, epoch, sequence = headers["kind"], int(headers["epoch"]), int(headers["sequence"])
    except KeyError, TypeError, ValueError:
        reason = "it lacks the headers kind, epoch and sequence"
        raise build_foreign_error(record.topic, record.offset, reason) from None
    kind = _decode_definition(headers["definition"]) if "definition" in headers else _BUILT_IN_KINDS.get(name)
    if name != (kind.name.encode() if kind else SEAL):
        raise build_foreign_error(record.topic, record.offset, "its kind is unknown to this release")
    return MessageHeaders(name, epoch, sequence, kind)


def decode_message(record: Record) -> Event | Seal:
    """Decode a single message. Raise `TopicError` if it is foreign or has a newer format."""
    name, _, _, kind = parse_headers(record)
    try:
        fields = msgspec.json.decode(record.value or b"", type=dict)
        if fields.get("kind") != name.decode():
            raise build_foreign_error(record.topic, record.offset, "its header and its value differ in kind")
        content_type: type[Event | Seal] = kind.event_class if kind else Seal
        content = msgspec.convert(_convert_times(fields, to_ns, kind), content_type)
    except (msgspec.MsgspecError, InputError, AttributeError, UnicodeError) as error:
        raise build_foreign_error(record.topic, record.offset, error) from None
    if isinstance(content, Seal) and content.stream and content.stream.format > FORMAT_VERSION:
        raise TopicError(f"{record.topic} has format {content.stream.format}; upgrade pit-replay")
    return content
