"""Decodes messages in bulk into batches of complete instants."""

from collections.abc import Callable, Iterator
from itertools import compress
from typing import NoReturn

import numpy as np
import polars as pl
import polars.selectors as cs

from replay.columnar.batch import Batch
from replay.columnar.rows import Rows
from replay.errors import InputError
from replay.kinds import FIELDS, Kind, PartitionKey
from replay.live.kafka.errors import SequenceError, TopicError, build_foreign_error
from replay.live.kafka.sequence import MessageBatch
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST, to_text

_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%.fZ"


def _raise_error(error: TopicError) -> NoReturn:
    raise error


class BatchAssembler:
    """Buffers each instant until a seal or a later event shows that it is complete."""

    def __init__(self, topic: str, on_error: Callable[[TopicError], None] = _raise_error) -> None:
        """`on_error` is called for a malformed or late message. If it returns, the message is dropped."""
        self._topic, self._on_error = topic, on_error
        self.until = EARLIEST
        self._buffered: list[pl.DataFrame] = []
        self._kinds: dict[str, Kind] = {}

    def add(self, messages: MessageBatch) -> Batch:
        """Return the instants that `messages` complete."""
        previous_until = self.until
        if messages.values:
            self._kinds = messages.kinds
            self._buffer_messages(messages.values, messages.offsets, list(self._kinds.values()))
        if self.until == previous_until:
            return Batch({}, previous_until)
        frame = pl.concat(self._buffered, how="diagonal")
        complete_count = int(np.searchsorted(frame["available_at"].to_numpy(), self.until, side="right"))
        self._buffered = [frame.slice(complete_count)] if complete_count < len(frame) else []
        return Batch(dict(_split_partitions(frame.slice(0, complete_count), self._kinds)), self.until)

    def _buffer_messages(self, values: list[bytes], offsets: list[int], kinds: list[Kind]) -> None:
        if (frame := _decode_messages(values, kinds)) is not None:
            self._buffered.append(self._validate_order(frame, offsets))
        elif middle := len(values) // 2:
            self._buffer_messages(values[:middle], offsets[:middle], kinds)
            self._buffer_messages(values[middle:], offsets[middle:], kinds)
        else:
            self._on_error(build_foreign_error(self._topic, offsets[0], "it is no event in the jsonl format"))

    def _validate_order(self, frame: pl.DataFrame, offsets: list[int]) -> pl.DataFrame:
        """Advance `until`, and return `frame` without seals and out-of-order events."""
        times, is_event = frame["available_at"].to_numpy(), (frame["kind"] != "seal").to_numpy()
        watermarks = np.maximum.accumulate(np.append(self.until, times - is_event))
        is_late = is_event & (times <= watermarks[:-1])
        for index in np.flatnonzero(is_late)[:1]:
            event = f"the event at offset {offsets[index]} of {self._topic}"
            reason = f"available_at is {to_text(times[index])}, the watermark {to_text(watermarks[index])}"
            self._on_error(SequenceError(f"{event} is out of order: {reason}"))
        self.until = int(watermarks[-1])
        is_kept = is_event & ~is_late
        return frame if is_kept.all() else frame.filter(is_kept)


def _decode_messages(values: list[bytes], kinds: list[Kind]) -> pl.DataFrame | None:
    """Return a row for each value, or None if one is neither a seal nor a valid event of `kinds`."""
    built_in_kinds = [kind for kind in kinds if not kind.is_custom]
    if len(built_in_kinds) == len(kinds):
        return _decode_with_one_schema(values, kinds)
    # A label has a type only within one user-defined kind, so each is decoded separately.
    messages, is_built_in = pl.Series(values, dtype=pl.Binary), pl.repeat(True, len(values), eager=True)
    groups = []
    for kind in (kind for kind in kinds if kind.is_custom):
        groups.append((is_kind := messages.bin.starts_with(f'{{"kind":"{kind.name}"'.encode()), [kind]))
        is_built_in &= ~is_kind
    frames = []
    for mask, group in [*groups, (is_built_in, built_in_kinds)]:
        if mask.any():
            if (frame := _decode_with_one_schema(list(compress(values, mask.to_list())), group)) is None:
                return None
            frames.append(frame.with_columns(index=mask.arg_true()))
    return pl.concat(frames, how="diagonal").sort("index").drop("index")


def _decode_with_one_schema(values: list[bytes], kinds: list[Kind]) -> pl.DataFrame | None:
    fields = {name: field for kind in kinds for name, field in kind.fields.items()}
    fields["available_at"] = FIELDS["available_at"]
    schema = {field.label: pl.String() if field.is_time else field.polars_type for field in fields.values()}
    try:
        frame = pl.read_ndjson(b"\n".join(values), schema={"kind": pl.String()} | schema)
        frame.columns = ["kind", *fields]
        frame = frame.with_columns(_parse_times(frame[name]) for name in fields if fields[name].is_time)
        for timeframe in frame["timeframe"].unique().drop_nulls() if "timeframe" in fields else ():
            parse_timeframe(timeframe)
    except pl.exceptions.PolarsError, TypeError, InputError:
        return None
    is_valid = frame["kind"] == "seal"
    for kind in kinds:
        is_kind = frame["kind"] == kind.name
        for name, field in kind.fields.items():
            if not field.is_optional and frame[name].has_nulls():
                is_kind &= frame[name].is_not_null()
        is_valid |= is_kind
    return frame if len(frame) == len(values) == is_valid.sum() else None


def _parse_times(texts: pl.Series) -> pl.Series:
    """Parse each run of equal `texts` once, since parsing dominates the cost of decoding."""
    starts = texts.ne_missing(texts.shift()).scatter(0, True)
    parsed = texts.filter(starts).str.to_datetime(_TIME_FORMAT, time_unit="ns", cache=False)
    return parsed.to_physical().gather(starts.cum_sum() - 1)


def _split_partitions(frame: pl.DataFrame, kinds: dict[str, Kind]) -> Iterator[tuple[PartitionKey, Rows]]:
    if frame.is_empty():
        return
    columns = frame.select(cs.by_name("kind", "timeframe", require_all=False))
    keys = [column.name for column in columns if not column.eq_missing(column[0]).all()]
    for part in frame.partition_by(keys) if keys else [frame]:
        kind = kinds[part["kind"][0]]
        partition = PartitionKey(kind, part["timeframe"][0] if kind.has_timeframe else "")
        yield partition, Rows.from_frame(part.select(cs.by_name(kind.columns, require_all=False)).rechunk())
