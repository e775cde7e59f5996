"""A columnar queue of rows in time order."""

import sys
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from replay.arrays import Ints, is_sorted
from replay.reference.validity import NEVER

type Columns = list[NDArray[Any]]


class TimeQueue:
    """The first column is the time. Rows that are added later must not be earlier."""

    def __init__(self, times: Ints, *columns: NDArray[Any]) -> None:
        order = slice(None) if is_sorted(times) else np.argsort(times, kind="stable")
        self._columns = [column[order] for column in (times, *columns)]
        self._chunks: list[Columns] = []

    @classmethod
    def create_empty(cls, *dtypes: type) -> Self:
        """`dtypes` are those of the columns after the time."""
        return cls(*(np.zeros(0, dtype) for dtype in (np.int64, *dtypes)))

    def copy(self) -> Self:
        """Return an independent queue of the same rows, which shares the arrays."""
        return type(self)(*self.get_columns())

    def extend(self, *columns: NDArray[Any]) -> None:
        self._chunks.append(list(columns))

    def append(self, *values: float) -> None:
        self._chunks.append(
            [np.array([value], column.dtype) for value, column in zip(values, self._columns, strict=True)]
        )

    def get_columns(self) -> Columns:
        """Return the columns of the remaining rows, not copied."""
        if self._chunks:
            chunks, self._chunks = [self._columns] * bool(len(self._columns[0])) + self._chunks, []
            # Each column's parts are released before the next is concatenated, to limit peak memory.
            parts = ([chunk.pop(0) for chunk in chunks] for _ in range(len(self._columns)))
            self._columns = chunks[0] if len(chunks) == 1 else list(map(np.concatenate, parts))
        return self._columns

    def get_next_time(self) -> int:
        times = (self.get_columns() if self._chunks else self._columns)[0]
        return times.item(0) if len(times) else NEVER

    def pop_until(self, time: int, limit: int = sys.maxsize) -> Columns:
        """Remove and return the columns of at most `limit` rows up to and including `time`, or `[]`."""
        if self.get_next_time() > time:
            return []
        columns = self._columns
        stop = min(int(columns[0].searchsorted(time, side="right")), limit)
        self._columns = [column[stop:] for column in columns]
        return [column[:stop] for column in columns]
