"""A position in a stream: stored as a `Cursor` with the digest before it, and tracked during an iteration."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import compress, repeat
from pathlib import Path
from typing import Any, Self, Union

import msgspec
import numpy as np

from replay.columnar.batch import Batch
from replay.columnar.digest import Digest, Hashes
from replay.custom_kinds import CustomEvent, KindDefinition, build_custom_kind, list_definitions
from replay.errors import InputError
from replay.events import TIE_ORDER, Bar, Event
from replay.lake.storage import sync_descriptor
from replay.stream.markers import CaughtUp, Marker, Timer
from replay.times import to_text


class BarrierState(msgspec.Struct, frozen=True):
    """The checkpoint of a `BarCloseBarrier`."""

    last_close_ns: int = msgspec.field(name="stepped")
    subscribed: list[str] = msgspec.field(name="expected")
    open_closes: list[tuple[int, int, list[Bar]]] = msgspec.field(name="waiting")
    """Each close that has bars but no step yet, the end of its wait, and those bars."""
    latest_bars: list[tuple[str, int, bool, int]] = msgspec.field(name="latest", default_factory=list)
    """Each venue's latest bar: its `ts`, whether it was constructed, and its lag after the close."""
    unsubscribe_times: dict[str, int] = msgspec.field(name="leaving", default_factory=dict)
    """When instruments are no longer subscribed."""
    empty_steps: int = 0
    extended_venues: list[str] = msgspec.field(name="extended", default_factory=list)
    """The venues that have delivered a bar outside regular hours."""
    last_nonempty_ns: int | None = msgspec.field(name="filled", default=None)
    """The last close whose step had bars, if it differs from `last_close_ns`."""
    buffered_events: list[Any] = msgspec.field(name="held", default_factory=list)
    """The next step's `events` so far. Non-empty only between steps, as when a window has ended."""
    first_closes: dict[str, int] = {}
    """The first close of each venue's schedule."""
    kind_definitions: list[KindDefinition] = []
    """Those of the user-defined events in `buffered_events`."""

    def __post_init__(self) -> None:
        """Convert decoded `buffered_events` to their classes, or collect the definitions to do that."""
        if any(isinstance(event, dict) for event in self.buffered_events):
            classes = (build_custom_kind(definition).event_class for definition in self.kind_definitions)
            events = msgspec.convert(self.buffered_events, list[Union[*TIE_ORDER, Timer, *classes]])  # type: ignore[valid-type]
            msgspec.structs.force_setattr(self, "buffered_events", events)
        else:
            definitions = {
                item.__definition__ for item in self.buffered_events if isinstance(item, CustomEvent)
            }
            latest = list_definitions(map(build_custom_kind, definitions))
            msgspec.structs.force_setattr(self, "kind_definitions", latest)


class Cursor(msgspec.Struct, frozen=True):
    lake_id: str
    version: int
    pinned: bool
    filters: dict[str, Any]
    start: int
    at: int
    """The stream's clock."""
    events_at: int
    """The count of events delivered at `at`. The rest of that instant follows the cursor."""
    timers_at: int
    count: int
    hash: str
    barrier_state: BarrierState | None = msgspec.field(name="closing", default=None)

    def __repr__(self) -> str:
        return f"<Cursor at {to_text(self.at)}: version={self.version}, count={self.count}>"

    @property
    def digest(self) -> Digest:
        """The digest of the events up to the cursor."""
        return Digest(self.count, int(self.hash, 16))

    def dumps(self) -> str:
        """Return the cursor as JSON."""
        return msgspec.json.encode(self).decode()

    @classmethod
    def loads(cls, text: str | bytes) -> Self:
        """Parse the JSON of `dumps`."""
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise InputError(f"this is no cursor: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replace `path` atomically, so that a crash leaves the old cursor or the new."""
        temporary_path = Path(f"{os.fspath(path)}.new")
        with temporary_path.open("w", encoding="utf-8") as file:
            file.write(self.dumps())
            file.flush()
            sync_descriptor(file.fileno())
        temporary_path.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read the file that `save` wrote."""
        return cls.loads(Path(path).read_bytes())


class StreamPosition:
    """The position of one iteration. It is computed on demand, so it costs nothing for each event."""

    def __init__(self, at: int, digest: Digest | None, events_at: int = 0, timers_at: int = 0) -> None:
        """Without a `digest`, none is maintained until `compute_digest` is called."""
        self.caught_up = False
        self._digest, self._count = digest, digest.count if digest else 0
        self._base_position = at, events_at, timers_at
        self._batch = Batch({}, at)
        self._set_remaining(0)
        self._cumulative_terms: Hashes | None = None
        self._clock_values: memoryview | None = None
        """The clock, by the number of the batch's events that remain."""

    def track_events(self, batch: Batch) -> Iterator[Event]:
        """Return the events of `batch`, counted as they are consumed."""
        return self.count_items(batch, batch)

    def count_items[T](self, batch: Batch, items: Iterable[T]) -> Iterator[T]:
        """Return `items`, one for each event of `batch`, counted as they are consumed."""
        return compress(items, self.start_batch(batch))

    def track_batch(self, batch: Batch) -> Batch:
        self.start_batch(batch)
        self._set_remaining(0)
        return batch

    def track_marker(self, marker: Marker) -> Marker:
        self.advance_clock(marker.available_at)
        self.start_batch(Batch({}, marker.available_at))
        at, events_at, timers_at = self._base_position
        self._base_position = at, events_at, timers_at + isinstance(marker, Timer)
        self.caught_up |= isinstance(marker, CaughtUp)
        return marker

    def advance_clock(self, time: int) -> None:
        """Advance the clock to `time`, which precedes the next event."""
        if time > self.now:
            self._base_position = time, 0, 0
            # In place, since a new array for each call would cost as much as the batch is long.
            assert self._clock_values is not None
            self._clock_values[self._count_remaining()] = time

    def truncate_batch(self) -> None:
        """End the iterator over the current batch, without changing the position."""
        self._batch = self._batch.slice(0, self._consumed_count)
        deque(self._remaining, maxlen=0)
        self._clock_values = None

    def start_batch(self, batch: Batch) -> Iterator[bool]:
        """Return an iterator from which the caller takes one item for each event that it delivers."""
        self._base_position, self._clock_values = self.position, None
        self._count += len(self._batch)
        if self._digest is not None:
            self._digest = self._digest.with_batch(self._batch)
        self._batch, self._cumulative_terms = batch, None
        self._set_remaining(len(batch))
        return self._remaining

    def _set_remaining(self, count: int) -> None:
        self._remaining = repeat(True, count)
        self._count_remaining = self._remaining.__length_hint__

    @property
    def _consumed_count(self) -> int:
        return len(self._batch) - self._count_remaining()

    @property
    def now(self) -> int:
        """The clock."""
        if (values := self._clock_values) is None:
            at = self._base_position[0]
            values = self._clock_values = np.append(at, self._batch.times.clip(at))[::-1].data
        return values[self._count_remaining()]

    @property
    def until(self) -> int:
        """The time up to which the source has supplied all events."""
        return self._batch.until

    @property
    def position(self) -> tuple[int, int, int]:
        """The clock, and how many events and timers were delivered at that time."""
        if not (consumed_count := self._consumed_count):
            return self._base_position
        at = int(self._batch.times[consumed_count - 1])
        if at < self._base_position[0]:
            return self._base_position
        earlier_count = self._base_position[1] if at == self._base_position[0] else 0
        return at, earlier_count + consumed_count - int(self._batch.times.searchsorted(at)), 0

    def compute_digest(self, iter_first: Callable[[int], Iterable[Batch]]) -> Digest:
        """Return the digest of the delivered events. `iter_first(count)` replays the first `count`."""
        if self._digest is None:
            self._digest = reduce(Digest.with_batch, iter_first(self._count), Digest())
        if not (consumed_count := self._consumed_count):
            return self._digest
        if self._cumulative_terms is None:
            self._cumulative_terms = self._digest.compute_terms(self._batch).cumsum(dtype=np.uint64)
        return self._digest.with_terms(consumed_count, int(self._cumulative_terms[consumed_count - 1]))
