"""Turns a stream's `book` events into order books."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import repeat

from replay.book.checkpoints import BOOKS
from replay.book.invalidations import REFERENCE_KINDS, InvalidationCache, InvalidationFeed, Invalidations
from replay.book.order_book import OrderBook
from replay.book.tracker import BookTracker
from replay.columnar.batch import Batch
from replay.kinds import BOOK
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.stream.clock import ChunkFactory, Iteration
from replay.stream.cursor import StreamPosition
from replay.stream.feed import Feed
from replay.stream.markers import Marker
from replay.stream.query import StreamQuery
from replay.times import EARLIEST

_BOOK_KINDS = frozenset([BOOK.name])


def create_book_tracker(query: StreamQuery, selection: Selection) -> BookTracker:
    """Return a tracker for the messages of `selection` after the start of `query`."""
    source = query.source
    if source.history is not None:
        cache = InvalidationCache()

        def get_snapshot(time: int, is_lookup: bool) -> ReadSnapshot:
            return source.get_lake(time, _BOOK_KINDS, is_lookup=is_lookup).get_snapshot()

        def get_invalidations(time: int) -> Invalidations:
            return cache.get_invalidations(source.get_lake(time, REFERENCE_KINDS).get_snapshot())

        return BookTracker(get_snapshot, get_invalidations, selection)
    # Only a lake has checkpoints, so a topic without one is read from its beginning.
    source.require_events(Selection(REFERENCE_KINDS, selection.instruments), "an order book without `lake=`")
    feed = InvalidationFeed(Feed(query, Selection(REFERENCE_KINDS), EARLIEST, query.end).read_until)
    selection = replace(selection, kinds=_BOOK_KINDS)
    tracker = BookTracker(None, feed.get_invalidations, selection)
    _apply_items(tracker, source.iter_items(selection, EARLIEST, query.start, False))
    return tracker


def _apply_items(tracker: BookTracker, items: Iterable[Batch | Marker]) -> None:
    for item in items:
        if isinstance(item, Batch) and BOOKS in item.partitions:
            tracker.apply_messages(item.partitions[BOOKS])


def generate_book_chunks(iteration: Iteration) -> Iterator[ChunkFactory[OrderBook]]:
    query, selection = iteration.stream, iteration.stream.selection
    is_filtered = selection.condition is not None or selection.universe is not None
    cursor = query.resume_cursor
    start = max(cursor.at - 1, query.start) if cursor else query.start
    tracker = create_book_tracker(replace(query, start=start, end=max(start, query.end)), selection)
    if cursor and not is_filtered:
        # A cursor can be inside an instant.
        instant = replace(query, start=start, end=cursor.at, resume_cursor=None)
        _apply_items(tracker, instant.iter_first(cursor.events_at))
    get_books = tracker.find_books if is_filtered else tracker.apply_messages
    for item in query.iter_items():
        rows = item.partitions.get(BOOKS) if isinstance(item, Batch) else None
        yield partial(_deliver_books, iteration.position, item, get_books(rows) if rows else iter(()))


def _deliver_books(
    position: StreamPosition, item: Batch | Marker, books: Iterator[OrderBook]
) -> Iterable[OrderBook]:
    if isinstance(item, Marker):
        position.track_marker(item)
        return []
    sources = [books if key == BOOKS else repeat(None) for key in item.partitions]
    by_event = (
        sources[0] if len(sources) == 1 else map(next, map(sources.__getitem__, item.partition_indices.data))
    )
    return filter(None, position.count_items(item, by_event))
