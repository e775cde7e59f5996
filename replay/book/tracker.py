"""Follows the books of a stream's instruments, and reads one book as of a time."""

from collections.abc import Callable, Collection, Iterator
from itertools import chain, compress, islice, repeat

import numpy as np

from replay.book.continuity import Continuity
from replay.book.invalidations import InvalidationCache, Invalidations
from replay.book.late_snapshots import NO_MESSAGES
from replay.book.loading import BookLoader, split_by_instrument
from replay.book.order_book import BookHistory, BookState, Invalidation, OrderBook
from replay.columnar.rows import Rows
from replay.errors import InputError, format_hint
from replay.kinds import BOOK
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection

type SnapshotGetter = Callable[[int, bool], ReadSnapshot]
"""Returns a snapshot with the stream's book events up to a time. The flag is `get_lake`'s `is_lookup`."""

_EVENT_KEY = [*BOOK.primary_key, "revision"]


class BookTracker:
    """Without `get_snapshot`, a book has only the messages that the tracker is given."""

    def __init__(
        self,
        get_snapshot: SnapshotGetter | None,
        get_invalidations: Callable[[int], Invalidations],
        selection: Selection,
    ) -> None:
        self._get_snapshot, self._get_invalidations = get_snapshot, get_invalidations
        self._selection = selection
        self._states: dict[str, BookState] = {}

    def _create_loader(self, names: Collection[str], time: int, is_lookup: bool = True) -> BookLoader:
        assert self._get_snapshot is not None
        return BookLoader(self._get_snapshot(time, is_lookup), names, self._selection)

    def apply_messages(self, rows: Rows) -> Iterator[OrderBook]:
        """Return the book after each of `rows`, which are all the next messages of their instruments."""
        times, (parts, part_indices) = rows.get_numpy("available_at"), split_by_instrument(rows)
        if self._get_snapshot and (new_names := parts.keys() - self._states.keys()):
            start = int(times[0]) - 1
            self._states |= self._create_loader(new_names, start).load_states(start)
        invalidations = self._get_invalidations(int(times[-1]))
        books = [self._apply_part(name, part, invalidations.get(name, [])) for name, part in parts.items()]
        return books[0] if len(books) == 1 else map(next, map(books.__getitem__, part_indices.data))

    def _apply_part(self, name: str, rows: Rows, invalidations: list[Invalidation]) -> Iterator[OrderBook]:
        """An instant with a correction reloads the book, since later messages may overwrite its levels."""
        times, first = rows.get_numpy("available_at"), 0
        runs: list[Iterator[OrderBook]] = []

        def apply_until(stop: int) -> None:
            if stop > first:
                history = BookHistory(self._states.get(name, BookState()), rows.slice(first, stop))
                runs.append(islice(history.iter_books(name, invalidations), 1, None))
                self._states[name] = history.get_final_state()

        for time in dict.fromkeys(times[rows.get_numpy("revision") > 0].tolist()):
            start, stop = times.searchsorted([time, time + 1]).tolist()
            apply_until(start)
            state = BookState(Continuity(gap_at=time))
            if self._get_snapshot:
                state = self._create_loader([name], time).load_states(time)[name]
            self._states[name], first = state, stop
            runs.append(
                repeat(
                    next(BookHistory(state, NO_MESSAGES, time).iter_books(name, invalidations)), stop - start
                )
            )
        apply_until(len(rows))
        return chain(*runs)

    def find_books(self, rows: Rows) -> Iterator[OrderBook]:
        """Yield the book after each of `rows`, between which a filter may have left out messages."""
        if self._get_snapshot is None:
            raise InputError(
                "a filtered stream lacks book messages, so open the topic as Topic(url, lake=...)"
            )
        times, names = rows.get_numpy("available_at"), rows.get_distinct("instrument")
        tracker = BookTracker(self._get_snapshot, self._get_invalidations, self._selection)
        selected = rows.to_frame(_EVENT_KEY)
        starts, end = dict.fromkeys(names, int(times[0]) - 1), int(times[-1])
        for messages in self._create_loader(names, end, is_lookup=False).iter_messages(starts, end):
            matches = messages.to_frame(_EVENT_KEY).with_row_index().join(selected, _EVENT_KEY, how="semi")
            is_selected = np.zeros(len(messages), np.bool_)
            is_selected[matches["index"].to_numpy()] = True
            yield from compress(tracker.apply_messages(messages), is_selected.data)


def read_order_book(snapshot: ReadSnapshot, instrument: str, as_of: int) -> OrderBook:
    if not isinstance(instrument, str):
        raise InputError(f"instrument must be one name, such as 'BINANCE:BTCUSDT', not {instrument!r}")
    names = snapshot.catalog.filter(kind=BOOK.name)["instrument"]
    if instrument not in names:
        raise InputError(f"the lake has no book events of {instrument!r}{format_hint(instrument, names)}")
    state = BookLoader(snapshot, [instrument], Selection()).load_states(as_of)[instrument]
    invalidations = InvalidationCache().get_invalidations(snapshot).get(instrument, [])
    return next(BookHistory(state, NO_MESSAGES, as_of).iter_books(instrument, invalidations))
