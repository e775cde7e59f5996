"""Keeps a backtest's marks on disk, since a long tape has more of them than the rest of its state."""

import heapq
import pickle
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from replay.arrays import Ints
from replay.backtest.ledger.prices import Marks, merge_marks
from replay.backtest.ledger.time_queue import TimeQueue

_MAX_MEMORY_BYTES = 2**20
_SAMPLE_STEP = 1_000


class MarkSpool:
    """Blocks of marks, in the order of `known_at`. Pickling it copies its content."""

    def __init__(self, content: bytes = b"") -> None:
        self._file = SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.close)
        self._file.write(content)
        self.samples: list[Ints] = []
        """For each block, every `_SAMPLE_STEP`th `known_at`, starting with the first."""
        self.min_times: Ints | None = None
        """By security. A mark with an earlier time is skipped when it is read."""

    def __reduce__(self) -> tuple[Any, ...]:
        self._file.seek(0)
        return MarkSpool, (self._file.read(),), {"samples": self.samples, "min_times": self.min_times}

    def append(self, marks: Marks) -> None:
        if len(marks.known_at):
            self.samples.append(marks.known_at[::_SAMPLE_STEP].copy())
            narrow = marks._replace(securities=marks.securities.astype(np.int32))
            pickle.dump(narrow, self._file, pickle.HIGHEST_PROTOCOL)

    def __iter__(self) -> Iterator[Marks]:
        """Only one iteration can be in progress, and nothing can be appended after it starts."""
        self._file.seek(0)
        for _ in self.samples:
            marks = pickle.load(self._file)
            marks = marks._replace(securities=marks.securities.astype(np.int64))
            yield (
                marks
                if self.min_times is None
                else marks.take(marks.times >= self.min_times[marks.securities])
            )


def iter_mark_chunks(spools: Sequence[MarkSpool], end: int, chunk_rows: int) -> Iterator[tuple[int, Marks]]:
    """Yield the merged `spools` in chunks, each with the time up to which it is complete."""
    samples = np.sort(np.concatenate([[end], *(block for spool in spools for block in spool.samples)]))
    step, readers = chunk_rows // _SAMPLE_STEP, list(map(iter, spools))
    starts = ([(block.item(0), index) for block in spool.samples] for index, spool in enumerate(spools))
    unread = deque(heapq.merge(*starts))
    queues: list[tuple[int, TimeQueue]] = []
    for until in np.unique(np.append(samples[step::step].clip(max=end), end)).tolist():
        while unread and unread[0][0] <= until:
            index = unread.popleft()[1]
            queues.append((index, TimeQueue(*next(readers[index]))))
        queues.sort(key=lambda item: item[0])
        parts = [Marks(*due) for _, queue in queues if (due := queue.pop_until(until))]
        queues = [item for item in queues if len(item[1].get_columns()[0])]
        yield until, merge_marks(parts)
