"""A scan condition with each instrument's own ranges of `ts`."""

from bisect import bisect_left, bisect_right
from dataclasses import replace

import numpy as np
import polars as pl

from replay.arrays import Ints, Mask, mark_run_starts
from replay.columnar.rows import Rows, to_arrow_strings
from replay.kinds import PartitionKey
from replay.lake.files import DataFile, RowGroup
from replay.scan.selection import Selection
from replay.times import EARLIEST, LATEST


class WindowCondition:
    """From rows of `instrument`, `first_ts` and `last_ts`, both included. An instrument may have several."""

    def __init__(self, windows: pl.DataFrame) -> None:
        windows = windows.sort("instrument")
        self._names: list[str] = windows["instrument"].to_list()
        self._first, self._last = windows["first_ts"].to_numpy(), windows["last_ts"].to_numpy()
        codes = windows["instrument"].rle_id().cast(pl.Int64).to_numpy()
        starts = np.flatnonzero(mark_run_starts(codes))
        self._distinct = to_arrow_strings(windows["instrument"].gather(starts))
        # The code -1, for any other instrument, finds an empty range at the end.
        self._lowest = np.append(np.minimum.reduceat(self._first, starts), 1)
        self._highest = np.append(np.maximum.reduceat(self._last, starts), 0)
        self._edges = np.unique([self._first, self._last + 1])
        self._opens = np.sort(self._compute_sort_keys(codes, self._first))
        self._closes = np.sort(self._compute_sort_keys(codes, self._last + 1))

    def _compute_sort_keys(self, codes: Ints, ts: Ints) -> Ints:
        """Return integers that sort by instrument, then by position among the windows' edges."""
        return codes * (len(self._edges) + 1) + np.searchsorted(self._edges, ts, side="right")

    def can_match(self, partition: PartitionKey, bounds: DataFile | RowGroup) -> bool:
        first = bisect_left(self._names, bounds.first_instrument)
        indices = slice(first, bisect_right(self._names, bounds.last_instrument))
        overlaps = (self._first[indices] <= bounds.last_ts) & (self._last[indices] >= bounds.first_ts)
        return bool(overlaps.any())

    def compute_mask(self, partition: PartitionKey, rows: Rows) -> Mask:
        ts = rows.get_numpy("ts")
        codes = rows.find_indices("instrument", self._distinct).astype(np.int64)
        mask: Mask = (ts >= self._lowest.take(codes)) & (ts <= self._highest.take(codes))
        if len(self._distinct) < len(self._names):
            keys = self._compute_sort_keys(codes[mask], ts[mask])
            open_count = np.searchsorted(self._opens, keys, side="right")
            mask[mask.copy()] = open_count > np.searchsorted(self._closes, keys, side="right")
        return mask


def restrict_to_windows(selection: Selection, windows: pl.DataFrame) -> Selection:
    """Return `selection` with `windows` instead of its instruments and its range of `ts`."""
    if windows.is_empty():
        return replace(selection, first_ts=LATEST, last_ts=EARLIEST)
    first_ts, last_ts = windows.select(pl.col("first_ts").min(), pl.col("last_ts").max()).row(0)
    condition = WindowCondition(windows)
    return replace(selection, instruments=None, first_ts=first_ts, last_ts=last_ts, condition=condition)
