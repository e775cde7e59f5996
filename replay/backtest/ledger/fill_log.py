"""The fills that the ledger has booked, which it keeps in order to restate positions."""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replay.arrays import Floats, Ints
from replay.backtest.ledger.notices import Closing

_DTYPES = [np.int64] * 6 + [np.float64] * 5
_RECORD_TYPE = np.dtype([("integers", np.int64, 5), ("floats", np.float64, 8)])

pack_fill = struct.Struct("5q8d").pack
"""Takes the fields of `Fills` but `booked_securities`, then the exposure, units and cash after the fill."""


class Fills(NamedTuple):
    """The columns of the ledger's fills, in the order of `known_at`. A restatement changes them in place."""

    known_at: Ints
    orders: Ints
    order_times: Ints
    times: Ints
    booked_securities: Ints
    """As booked, whereas `securities` follows late renames."""
    securities: Ints
    shares: Floats
    prices: Floats
    fees: Floats
    units: Floats
    costs: Floats


def unpack_fills(records: bytearray) -> tuple[Fills, Floats, Floats, Floats]:
    """Return the fills in concatenated results of `pack_fill`, and the three columns that follow them."""
    table = np.frombuffer(records, _RECORD_TYPE)
    integers, (*amounts, exposures, units, balances) = table["integers"].T, table["floats"].T
    return Fills._make([*integers, integers[-1], *amounts]), exposures, units, balances


@dataclass
class ClosingFill:
    """A fill that the ledger made itself. A restatement changes its `units` and `cost`."""

    notice: Closing
    units: float
    cost: float


class FillLog:
    def __init__(self) -> None:
        self._buffers: list[NDArray[Any]] = [np.empty(0, dtype) for dtype in _DTYPES]
        self._count = 0

    def reallocate_columns(self, capacity: int = 0) -> None:
        """Move to new buffers, so that later changes affect no earlier result of `get_fills`."""
        for index, buffer in enumerate(self._buffers):
            self._buffers[index] = np.empty(max(capacity, len(buffer)), buffer.dtype)
            self._buffers[index][: self._count] = buffer[: self._count]

    def extend(self, *columns: Any) -> None:
        if (stop := self._count + len(columns[0])) > len(self._buffers[0]):
            self.reallocate_columns(2 * stop)
        for buffer, column in zip(self._buffers, columns, strict=True):
            buffer[self._count : stop] = column
        self._count = stop

    def get_fills(self) -> Fills:
        return Fills._make(buffer[: self._count] for buffer in self._buffers)
