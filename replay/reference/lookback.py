"""Backward searches in time: the as-of join, and the window lengths of a growing scan."""

from collections.abc import Iterator

import polars as pl

from replay.times import EARLIEST, LATEST


def join_previous(left: pl.DataFrame, right: pl.DataFrame, time: str, start: str, *key: str) -> pl.DataFrame:
    """Join each `left` row to the last `right` row of its `key` whose `start` is at or before its `time`.

    Both frames must ascend in those columns within each `key`. Polars cannot check that for groups.
    """
    return left.join_asof(right, left_on=time, right_on=start, by=key, check_sortedness=False)


def iter_lookbacks(initial_ns: int, growth_factor: int = 8) -> Iterator[int]:
    """Yield window lengths from `initial_ns` on, each `growth_factor` times the last and at most `LATEST`.

    It stops once adjacent windows of these lengths cover [`EARLIEST`, `LATEST`]. The growth keeps the number
    of scans logarithmic in the distance to the result.
    """
    lookback_ns, remaining_ns = initial_ns, LATEST - EARLIEST
    while remaining_ns >= 0:
        yield (lookback_ns := min(lookback_ns, LATEST))
        remaining_ns -= lookback_ns
        lookback_ns *= growth_factor
