"""The first event in which two streams differ, found a batch at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replay.columnar.batch import Batch
from replay.columnar.digest import Digest
from replay.errors import InputError
from replay.events import Event
from replay.stream.stream import Stream


class Difference(NamedTuple):
    position: int
    """The count of equal events before the difference."""
    left: Event | None
    right: Event | None
    """None where that stream has ended."""


def diff(left: Stream, right: Stream) -> Difference | None:
    """Return the first difference, or None if the streams have the same events in the same order."""
    if left.follow or right.follow:
        raise InputError("a stream that follows the recorder has no end to compare")
    readers = _HashReader(iter(left.batches())), _HashReader(iter(right.batches()))
    position = 0
    while count := min(len(reader.get_next_hashes()) for reader in readers):
        unequal = np.flatnonzero(readers[0].get_next_hashes()[:count] != readers[1].get_next_hashes()[:count])
        equal_count = int(unequal[0]) if len(unequal) else count
        position += equal_count
        for reader in readers:
            reader.index += equal_count
        if equal_count < count:
            break
    events = [reader.get_next_event() for reader in readers]
    return Difference(position, *events) if any(events) else None


class _HashReader:
    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches, self._batch = batches, Batch({}, 0)
        self._hashes, self._count = np.zeros(0, np.uint64), 0
        self.index = 0

    def get_next_hashes(self) -> np.typing.NDArray[np.uint64]:
        """Return the hashes of the next events: an empty array at the end."""
        if self.index == len(self._hashes) and (batch := next(self._batches, None)):
            self._batch, self._hashes, self.index = batch, Digest(self._count).compute_terms(batch), 0
            self._count += len(batch)
        return self._hashes[self.index :]

    def get_next_event(self) -> Event | None:
        if not len(self.get_next_hashes()):
            return None
        return next(iter(self._batch.slice(self.index, self.index + 1)))
