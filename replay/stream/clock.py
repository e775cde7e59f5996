"""A stream's iterations, with `for` or `async for`, and which one `now`, `cursor` and reads refer to."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

from replay.columnar.digest import Digest
from replay.errors import InputError
from replay.stream.cursor import BarrierState, StreamPosition
from replay.stream.query import StreamQuery
from replay.stream.window import WindowCache

type ChunkFactory[T] = Callable[[], Iterable[T]]
"""Calling it may advance the stream's clock and cursor, so only the consumer calls it."""
type Lineage = tuple[object, ...]
"""One token for each stream, from a root stream to the one that was derived from it."""

_AMBIGUITY_HINT = "exhaust or delete the other iterators, or call `stream(...)` for each concurrent loop"


class Iteration:
    """The state of one loop over a stream."""

    def __init__(self, query: StreamQuery, lineage: Lineage, has_cursor: bool = True) -> None:
        self.stream = replace(query, source=query.source.begin_iteration(query.end, query.follow))
        """A private copy, whose source retains what this iteration's reads need."""
        self.lineage, self.consumer_id = lineage, _get_consumer_id()
        self.has_cursor = has_cursor and query.selection.condition is None
        self.get_barrier_state: Callable[[], BarrierState] | None = None
        self.close_step_ns = 0
        """The timeframe of `Stream.closes`, or 0 for any other loop."""
        self.window_caches: dict[tuple[str, str | None, str | None], WindowCache] = {}
        self.is_open = self.is_confirmed = self.is_superseded = False
        if cursor := query.resume_cursor:
            digest = cursor.digest if self.has_cursor else None
            self.position = StreamPosition(cursor.at, digest, cursor.events_at, cursor.timers_at)
        else:
            digest = Digest() if query.follow and self.has_cursor else None
            self.position = StreamPosition(query.start, digest)

    @property
    def now(self) -> int:
        return self.position.now

    def require_not_superseded(self) -> None:
        if self.is_superseded:
            reason = "a later one has taken the clock"
            raise InputError(f"this iterator cannot continue, because {reason}: {_AMBIGUITY_HINT}")


class StreamClock:
    """Tracks the iterations of a stream. `parent` is the clock of the stream that it was derived from."""

    def __init__(self, parent: StreamClock | None = None) -> None:
        self._parent = parent
        self.lineage: Lineage = (*(parent.lineage if parent else ()), object())
        self._open: list[Iteration] = parent._open if parent else []
        """The open iterations of all the streams that share a root with this one, oldest first."""
        self.last: Iteration | None = None
        """The iteration that ended last, of this stream or of one derived from it."""
        self.last_with_cursor: Iteration | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return StreamClock, ()

    def open_iteration(self, iteration: Iteration) -> None:
        iteration.require_not_superseded()
        if not iteration.is_open:
            iteration.is_open = True
            self._open.append(iteration)

    def close_iteration(self, iteration: Iteration) -> None:
        if not iteration.is_open:
            return
        if iteration.has_cursor:
            self.last_with_cursor = iteration
        clock: StreamClock | None = self
        while clock:
            clock.last, clock = iteration, clock._parent
        self._remove_iteration(iteration)

    def _remove_iteration(self, iteration: Iteration) -> None:
        iteration.is_open = False
        with suppress(ValueError):
            self._open.remove(iteration)

    def get_open_iteration(self) -> Iteration | None:
        """Return the newest open iteration, and supersede the older ones that are at another time.

        A running loop cannot be told from an abandoned iterator. So raise `InputError` if the newest is
        already ahead of an older one when it first uses the clock, and when a superseded one steps again.
        """
        match self._open:
            case [iteration]:
                return iteration
        if len(iterations := self._open.copy()) < 2:
            return iterations[0] if iterations else None
        *older, newest = candidates = self._filter_candidates(iterations)
        if not newest.is_confirmed and any(iteration.now < newest.now for iteration in older):
            reason = f"{len(candidates)} iterations are open"
            raise InputError(f"the stream's clock is ambiguous, because {reason}: {_AMBIGUITY_HINT}")
        newest.is_confirmed |= bool(older)
        for iteration in older:
            if iteration.now != newest.now:
                iteration.is_superseded = True
                iteration.position.truncate_batch()
                self._remove_iteration(iteration)
        return newest

    def _filter_candidates(self, iterations: list[Iteration]) -> list[Iteration]:
        """Drop the iterations of sibling streams, which may run side by side with this stream's own.

        One that the caller opened later and that is behind stays, since it may be the running loop.
        """
        own = next((each for each in reversed(iterations) if each.lineage == self.lineage), None)
        if own is None:
            return iterations
        later = iterations[iterations.index(own) :]
        return [
            each
            for each in iterations
            if self.lineage[-1] in each.lineage
            or each.lineage[-1] in self.lineage
            or (each in later and each.now < own.now and each.consumer_id == _get_consumer_id())
        ]


def _get_consumer_id() -> int:
    """Return the id of the current asyncio task, or else of the current thread."""
    try:
        return id(asyncio.current_task())
    except RuntimeError:
        return threading.get_ident()


@dataclass(eq=False, repr=False)
class SyncAsyncIterable[T]:
    """Items that arrive in chunks. Generating a chunk may block, so `async for` does that on a thread.

    An iteration is open on the clock from its first step until its iterator is exhausted, fails or is freed.
    """

    _query: StreamQuery
    _clock: StreamClock
    _generate_chunks: Callable[[Iteration], Iterator[ChunkFactory[T]]]
    has_cursor: bool = True
    _started_iterator: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        if self._started_iterator:
            return self._started_iterator
        iteration = Iteration(self._query, self._clock.lineage, self.has_cursor)
        return chain.from_iterable(_expand_chunks(self._clock, iteration, self._generate_chunks(iteration)))

    def __repr__(self) -> str:
        return f"<Iterable over {self._query!r}>"

    def __next__(self) -> T:
        self._started_iterator = iter(self)
        return next(self._started_iterator)

    def __aiter__(self) -> AsyncIterator[T]:
        iteration = Iteration(self._query, self._clock.lineage, self.has_cursor)
        return _AsyncChunkIterator(self._clock, iteration, self._generate_chunks(iteration))


def _expand_chunks[T](
    clock: StreamClock, iteration: Iteration, chunks: Iterator[ChunkFactory[T]]
) -> Generator[Iterable[T]]:
    clock.open_iteration(iteration)
    try:
        for chunk in chunks:
            iteration.require_not_superseded()
            yield chunk()
            iteration.require_not_superseded()
    finally:
        clock.close_iteration(iteration)


class _AsyncChunkIterator[T]:
    """Not an async generator, which is slower and ends silently after a timeout on one step."""

    def __init__(self, clock: StreamClock, iteration: Iteration, chunks: Iterator[ChunkFactory[T]]) -> None:
        self._clock, self._iteration, self._chunks = clock, iteration, chunks
        self._items: Iterator[T] = iter(())
        self._chunk_task: asyncio.Task[ChunkFactory[T] | None] | None = None

    def __aiter__(self) -> Self:
        return self

    def __del__(self) -> None:
        self._clock.close_iteration(self._iteration)

    async def __anext__(self) -> T:
        for item in self._items:
            return item
        self._clock.open_iteration(self._iteration)
        try:
            while True:
                if (task := self._chunk_task) is None:
                    task = self._chunk_task = asyncio.create_task(asyncio.to_thread(next, self._chunks, None))
                chunk = await asyncio.shield(task)
                self._iteration.require_not_superseded()
                if chunk is None:
                    raise StopAsyncIteration
                if self._chunk_task is task:
                    self._items, self._chunk_task = iter(chunk()), None
                for item in self._items:
                    return item
        except BaseException:
            # A cancelled task's traceback keeps this iterator alive. Another step opens the iteration again.
            self._clock.close_iteration(self._iteration)
            raise

    async def aclose(self) -> None:
        """Drop the chunk generator without closing it, since a thread may still be running it."""
        self._chunks, self._items, self._chunk_task = iter(()), iter(()), None
        self._clock.close_iteration(self._iteration)
