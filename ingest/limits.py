"""Limits on one import. Within them, its memory is bounded whatever its size."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
import polars as pl

from replay.arrays import Ints
from replay.errors import InputError
from replay.kinds import PartitionKey
from replay.times import to_text

MAX_INSTRUMENTS = 1_000_000
"""For each kind and timeframe."""
MAX_TIMEFRAMES = 100
"""Each has files of its own."""
MAX_VENUES = 1_000
"""In a lake, since every version lists their calendars."""
MAX_ROWS_PER_TS = 2_000_000
"""Rows that share a `ts` are compared in memory. So are all those of a kind whose `ts` can move."""
MAX_TEXT_BYTES_PER_ROW = 200
"""The mean, in bytes, once `TEXT_ALLOWANCE_BYTES` are used up. Memory is bounded by counting rows."""
TEXT_ALLOWANCE_BYTES = 100_000_000
MAX_CUSTOM_TEXT_BYTES = 2**16
"""For one value of a user-defined `str` field."""


class LimitChecker:
    """Counts an import's rows, text and instruments, and raises `InputError` above a limit."""

    def __init__(self) -> None:
        self._text_bytes = 0
        self._row_counts = Counter[PartitionKey]()
        self._instruments: dict[PartitionKey, pl.Series] = {}
        self._row_counts_by_ts: dict[PartitionKey, Counter[int]] = defaultdict(Counter)

    def check_frame(self, partition: PartitionKey, frame: pl.DataFrame) -> None:
        self._row_counts[partition] += len(frame)
        if not partition.kind.is_ts_fixed and self._row_counts[partition] > MAX_ROWS_PER_TS:
            raise _build_limit_error(f"{MAX_ROWS_PER_TS:,} {partition.kind.name} rows")
        self._text_bytes += sum(int(column.estimated_size()) for column in frame if column.dtype == pl.String)
        if self._text_bytes > TEXT_ALLOWANCE_BYTES + MAX_TEXT_BYTES_PER_ROW * self._row_counts.total():
            allowance = f"{TEXT_ALLOWANCE_BYTES // 10**6} MB of text"
            raise _build_limit_error(f"{allowance} and {MAX_TEXT_BYTES_PER_ROW} bytes more for each row")
        names = self._instruments.setdefault(partition, pl.Series(dtype=pl.String)).append(
            frame["instrument"]
        )
        if len(names) > MAX_INSTRUMENTS:
            names = self._instruments[partition] = names.unique()
            if len(names) > MAX_INSTRUMENTS:
                raise _build_limit_error(f"{MAX_INSTRUMENTS:,} instruments")

    def check_rows_per_ts(self, partition: PartitionKey, rows_by_ts: Mapping[int, int]) -> None:
        row_counts = self._row_counts_by_ts[partition]
        row_counts.update(rows_by_ts)
        for ts in rows_by_ts:
            if row_counts[ts] > MAX_ROWS_PER_TS:
                raise _build_rows_per_ts_error(partition, ts)


def check_rows_per_ts(partition: PartitionKey, ts: Ints) -> None:
    """Check `MAX_ROWS_PER_TS` on all rows of each `ts`. `LimitChecker` sees only a lower bound."""
    if len(ts) > MAX_ROWS_PER_TS:
        values, row_counts = np.unique(ts, return_counts=True)
        if row_counts.max() > MAX_ROWS_PER_TS:
            raise _build_rows_per_ts_error(partition, int(values[row_counts.argmax()]))


def _build_rows_per_ts_error(partition: PartitionKey, ts: int) -> InputError:
    return _build_limit_error(f"{MAX_ROWS_PER_TS:,} {partition.kind.name} rows with one ts, at {to_text(ts)}")


def _build_limit_error(limit: str) -> InputError:
    return InputError(f"the import passes the limit of {limit}")
