"""Reads the events that a stream's filter leaves out."""

from replay.columnar.batch import Batch
from replay.scan.selection import Selection
from replay.stream.query import StreamQuery
from replay.times import EARLIEST


class Feed:
    """A second reader of a stream's source, which is read in step with the stream."""

    def __init__(self, query: StreamQuery, selection: Selection, start: int, end: int) -> None:
        self._items = query.source.iter_items(selection, start, end, query.follow)
        self._buffered = Batch({}, start)

    def read_until(self, until: int) -> Batch:
        """Return the next events up to `until`, which the source must have reached."""
        batches = [self._buffered]
        while batches[-1].until < until:
            if isinstance(item := next(self._items, Batch({}, until)), Batch):
                batches.append(item)
        last = batches[-1]
        self._buffered, batches[-1] = last.slice_window(until, last.until), last.slice_window(EARLIEST, until)
        return merge_batches(batches, until)


def merge_batches(batches: list[Batch], until: int) -> Batch:
    return Batch.from_runs((run for batch in batches for run in batch.partitions.items()), until)
