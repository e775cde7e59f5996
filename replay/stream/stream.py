"""`Stream`: the ways to iterate a query, and the reads that are bound to its clock."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from itertools import islice, takewhile
from typing import Any, Self

import polars as pl

from replay.arrays import Floats
from replay.book.order_book import OrderBook
from replay.book.tracker import read_order_book
from replay.columnar.batch import Batch
from replay.errors import InputError
from replay.events import Event
from replay.kinds import BOOK, Kind, build_union_fields
from replay.lake.forks import require_unforked
from replay.lake.writer import ROW_GROUPS_PER_SLICE
from replay.scan.conditions import RegularHoursCondition, WhereCondition
from replay.scan.selection import Expression, Selection
from replay.stream.books import generate_book_chunks
from replay.stream.clock import ChunkFactory, Iteration, StreamClock, SyncAsyncIterable
from replay.stream.close_barrier import BarCloseBarrier, Close
from replay.stream.cursor import Cursor, StreamPosition
from replay.stream.markers import Marker
from replay.stream.pacing import Pace
from replay.stream.projection import Projection, ProjectionPlan
from replay.stream.query import StreamQuery
from replay.stream.shards import OperatorLike, run_transform
from replay.stream.source import EventSource
from replay.stream.timers import Schedule
from replay.stream.window import WindowCache
from replay.timeframes import parse_timeframe
from replay.times import LATEST, DurationLike, ParsedTime, TimeLike, parse_duration, to_ns


class Live(Enum):
    LIVE = "live"


LIVE = Live.LIVE
"""As the `end` of a stream: follow the recorder after the stored events."""


class Instant(list[Event | Marker]):
    """All the events that share one `available_at`, in stream order; or one marker."""

    __slots__ = ()

    @property
    def available_at(self) -> int:
        """The time that the items share."""
        return self[0].available_at


@dataclass(repr=False)
class Stream(StreamQuery):
    """The events available in (start, end], in stream order.

    It can be iterated any number of times, with `for` or `async for`. `now`, `cursor`, `read` and `sql`
    refer to the running iteration, also one of a stream derived from this one, or else to the last one.
    """

    clock: StreamClock = field(init=False, repr=False, compare=False, default_factory=StreamClock)

    @classmethod
    def from_arguments(
        cls,
        source: EventSource,
        selection: Selection,
        start: TimeLike,
        end: TimeLike | Live,
        *,
        follow: bool = False,
        speed: float | Pace | None = None,
        timers: Iterable[Schedule] = (),
        quiet_after: DurationLike | None = None,
        resume_cursor: Cursor | None = None,
    ) -> Self:
        """Parse the arguments that `Lake.stream` describes."""
        return cls(
            source,
            selection,
            to_ns(start, "start"),
            LATEST if end is LIVE else to_ns(end, "end"),
            follow or end is LIVE,
            speed if speed is None or isinstance(speed, Pace) else Pace(speed),
            tuple(timers),
            None if quiet_after is None else parse_duration(quiet_after, "quiet_after"),
            resume_cursor,
        )

    def __copy__(self) -> Self:
        """Return a copy with its own clock."""
        return replace(self)

    def _with_condition(self, condition: WhereCondition | RegularHoursCondition) -> Self:
        derived = super()._with_condition(condition)
        derived.clock = StreamClock(self.clock)
        return derived

    def _build_iterable[T](
        self, deliver: Callable[[StreamPosition, Batch | Marker], Iterable[T]]
    ) -> SyncAsyncIterable[T]:
        def generate_chunks(iteration: Iteration) -> Iterator[ChunkFactory[T]]:
            for item in iteration.stream.iter_items():
                yield partial(deliver, iteration.position, item)

        return SyncAsyncIterable(self, self.clock, generate_chunks)

    def __iter__(self) -> Iterator[Event | Marker]:
        return iter(self._build_iterable(_deliver_events))

    def __aiter__(self) -> AsyncIterator[Event | Marker]:
        return aiter(self._build_iterable(_deliver_events))

    def batches(self) -> SyncAsyncIterable[Batch]:
        """Iterate the events as columns, without markers. No batch is empty, and none splits an instant."""
        return self._build_iterable(partial(_deliver_batch, self.source.kinds))

    def instants(self) -> SyncAsyncIterable[Instant]:
        """Iterate the events grouped by `available_at`."""
        return self._build_iterable(_deliver_instants)

    def closes(self, timeframe: str, wait: DurationLike = "5s") -> SyncAsyncIterable[Close]:
        """Step once for each close, when every subscribed bar has arrived or `wait` of stream time is over.

        The subscribed instruments are those that the stream names and, with patterns or no filter, those
        whose bars it has delivered. A close that their calendars expect has a step even without bars.
        """
        parsed_timeframe, wait_ns = parse_timeframe(timeframe), parse_duration(wait, "wait")

        def generate_chunks(iteration: Iteration) -> Iterator[ChunkFactory[Close]]:
            items = iteration.stream.iter_items()
            barrier = BarCloseBarrier(iteration.stream, parsed_timeframe, wait_ns, iteration.position)
            iteration.get_barrier_state, iteration.close_step_ns = barrier.get_state, parsed_timeframe.ns
            for item in items:
                yield partial(takewhile, lambda _: not iteration.is_superseded, barrier.iter_closes(item))

        return SyncAsyncIterable(self, self.clock, generate_chunks)

    def iter_books(self) -> SyncAsyncIterable[OrderBook]:
        """Iterate the `OrderBook` after each `book` event, wherever the stream starts.

        `where`, `regular_hours` and `universe` select the books to deliver. Each still has every message.
        """
        if BOOK not in self.kinds:
            raise InputError(f"iter_books needs 'book' among kinds={sorted(self.selection.kinds or ())}")
        return SyncAsyncIterable(self, self.clock, generate_book_chunks)

    def _to_projection(self) -> Projection:
        require_unforked()
        return Projection(self, self.clock, ProjectionPlan(build_union_fields(self.kinds)))

    def select(self, *columns: Expression | Iterable[Expression], **named: Expression) -> Projection:
        """Project the events to these columns or row-by-row expressions. Other columns are not read."""
        return self._to_projection().select(*columns, **named)

    def with_columns(self, *columns: Expression | Iterable[Expression], **named: Expression) -> Projection:
        """Project the events to all their columns and these row-by-row expressions."""
        return self._to_projection().with_columns(*columns, **named)

    def collect(self) -> pl.DataFrame:
        """Return every event as one frame, in stream order."""
        return self._to_projection().collect()

    def explain(self) -> str:
        """Return the plan, with the files and bytes that it reads and skips. Only footers are read."""
        return self.build_scan().explain()

    def transform(
        self,
        operator: OperatorLike,
        *,
        by: str | None = "instrument",
        shards: int = ROW_GROUPS_PER_SLICE,
        workers: int | None = None,
        scheduler: Any = None,
    ) -> pl.DataFrame:
        """Run a stateful operator over each shard of instruments, and return the results as one frame.

        `operator` is a class, a factory function, or an instance to copy. Each shard gets its own:
        `process(batch)` is called with the shard's batches in order, then `finish()`, and each returns a
        frame or None. The result is ordered by its `instrument` column, if it has one.

        It runs in this process, on `workers` local processes, or on the Dask `scheduler` (an address or a
        client), with the same result. A shard may be run more than once.
        """
        return run_transform(self.build_scan(), None, operator, by, shards, workers, scheduler)

    def get_iteration(self) -> Iteration:
        """Return the iteration that the clock refers to: before the first, one that has delivered nothing."""
        if (iteration := self.clock.get_open_iteration() or self.clock.last) is None:
            iteration = self.clock.last = Iteration(self, self.clock.lineage)
        return iteration

    @property
    def now(self) -> int:
        """The stream's clock: the time of the item that was delivered last."""
        return self.get_iteration().now

    @property
    def caught_up(self) -> bool:
        """Whether the loop has passed the stored events, and is live."""
        return self.get_iteration().position.caught_up

    def read(self, kind: str, **filters: Any) -> pl.DataFrame:
        """Run `Lake.read` as of the stream's clock. The result is the same live and in replay."""
        iteration = self.get_iteration()
        lake = iteration.stream.get_lake(iteration.now, kind)
        return lake.read(kind, as_of=ParsedTime(iteration.now), **filters)

    def read_book(self, instrument: str, *, depth: int | None = 10) -> pl.DataFrame:
        """Run `Lake.read_book` as of the stream's clock. The result is the same live and in replay."""
        iteration = self.get_iteration()
        snapshot = iteration.stream.get_lake(iteration.now, BOOK.name).get_snapshot()
        return read_order_book(snapshot, instrument, iteration.now).get_levels(depth)

    def get_window(
        self,
        instrument: str,
        field: str,
        count: int,
        timeframe: str | None = None,
        *,
        kind: str | None = None,
    ) -> Floats:
        """Return the last `count` values of `field` at the clock, oldest first, as a read-only array.

        They equal those of `read(last=count, adjust="splits")`, but come from memory. A null is NaN, and a
        shorter series gives a shorter array. `timeframe` and `kind` are needed only where the stream's
        filters and `field` leave a choice.
        """
        iteration = self.clock.get_open_iteration() or self.get_iteration()
        key = field, timeframe, kind
        try:
            cache = iteration.window_caches.get(key)
        except TypeError:
            raise InputError(f"field, timeframe and kind must each be one name, not {key}") from None
        if cache is None:
            cache = iteration.window_caches[key] = WindowCache(iteration.stream, iteration.position, *key)
        return cache.get_values(instrument, count)

    def sql(self, query: str, **window: TimeLike) -> pl.DataFrame:
        """Run `Lake.sql` as of the stream's clock."""
        iteration = self.get_iteration()
        lake = iteration.stream.source.get_lake(iteration.now)
        return lake.sql(query, as_of=ParsedTime(iteration.now), **window)

    @property
    def cursor(self) -> Cursor:
        """The position after the item that was delivered last. `Lake.resume` continues from it."""
        clock = self.clock
        iteration = clock.get_open_iteration() or clock.last_with_cursor or Iteration(self, clock.lineage)
        if self.selection.condition or not iteration.has_cursor:
            raise InputError(
                "an iteration through `where`, `regular_hours`, `select` or `with_columns` has no cursor, "
                "because a cursor cannot store those operations"
            )
        digest = iteration.position.compute_digest(self.iter_first)
        return Cursor(
            *self.source.origin,
            self.selection.filters,
            self.start,
            *iteration.position.position,
            digest.count,
            f"{digest.hash:016x}",
            iteration.get_barrier_state and iteration.get_barrier_state(),
        )


def _deliver_events(position: StreamPosition, item: Batch | Marker) -> Iterable[Event | Marker]:
    return position.track_events(item) if isinstance(item, Batch) else [position.track_marker(item)]


def _deliver_batch(kinds: dict[str, Kind], position: StreamPosition, item: Batch | Marker) -> list[Batch]:
    if isinstance(item, Marker):
        position.track_marker(item)
        return []
    item.known_kinds = kinds
    return [position.track_batch(item)] if len(item) else []


def _deliver_instants(position: StreamPosition, item: Batch | Marker) -> Iterable[Instant]:
    if isinstance(item, Marker):
        return [Instant([position.track_marker(item)])]
    events = position.track_events(item)
    # An instant is empty only after `StreamPosition.truncate_batch`.
    return takewhile(len, (Instant(islice(events, size)) for size in item.find_instants()[1]))
