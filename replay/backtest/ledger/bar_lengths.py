"""The shortest bars that each security has had so far, which set its timeout and its checks for ruin."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import polars as pl

from replay.arrays import Ints, resize_array
from replay.backtest.securities import Securities
from replay.events import CONSTRUCTED
from replay.reference.order_expiry import compute_order_timeout
from replay.reference.validity import NEVER
from replay.scan.selection import Selection
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST, LATEST, MINUTE


def get_check_step(bar_ns: int) -> int:
    """Return the interval at which an account is checked on bars of `bar_ns`, which is 0 for ticks."""
    return min(bar_ns or MINUTE, MINUTE)


class BarLengths:
    def __init__(self) -> None:
        self._count = 0
        self._first_times: dict[int, Ints] = {}
        """By length, when each security first had such a bar."""

    @classmethod
    def read(cls, securities: Securities, selection: Selection) -> Self:
        """Use the selected series of each security's first and last symbol. Its first one always counts."""
        snapshot, indices, lengths = securities.snapshot, np.arange(len(securities)), cls()
        lengths.resize(len(indices))
        timeframes = {key.timeframe for key in snapshot.partitions if selection.matches_partition(key)} - {""}
        pairs = [(name, parse_timeframe(name).ns) for name in timeframes]
        selected = pl.DataFrame(pairs, {"timeframe": pl.String, "bar_ns": pl.Int64}, orient="row")
        symbols = pl.concat(
            pl.select(securities.get_symbols(indices, np.full(len(indices), time)), security=indices)
            for time in (EARLIEST, LATEST)
        )
        series = snapshot.catalog.filter(pl.col("kind").is_in(["bar", CONSTRUCTED]))
        series = series.join(selected, "timeframe").join(symbols, "instrument")
        close = pl.col("first_ts") + pl.col("bar_ns")
        since = pl.when(close > close.min().over("security")).then(close).otherwise(EARLIEST)
        for (bar_ns,), rows in series.with_columns(since=since).sort("since").group_by("bar_ns"):
            lengths.add_bars(bar_ns, rows["security"].to_numpy(), rows["since"].to_numpy())
        return lengths

    def resize(self, count: int) -> None:
        self._count = count
        self._first_times = {
            key: resize_array(times, count, NEVER) for key, times in self._first_times.items()
        }

    def add_bars(self, bar_ns: int, securities: Ints, known_at: Ints) -> None:
        """Record bars of `bar_ns`, or ticks if it is 0, in the order of `known_at`."""
        first_times = self._first_times.setdefault(bar_ns, np.full(self._count, NEVER))
        if len(known_at) and (is_later := first_times > known_at[0]).any():
            rows = is_later[securities]
            np.minimum.at(first_times, securities[rows], known_at[rows])

    def compute_timeouts(self, securities: Ints, times: Ints | int) -> Ints:
        """Return the timeout of each of `securities`, from its shortest bars by `times`."""
        timeouts = np.full(len(securities), compute_order_timeout())
        for bar_ns in sorted(self._first_times, reverse=True):
            timeouts[self._first_times[bar_ns][securities] <= times] = compute_order_timeout(bar_ns)
        return timeouts

    def group_by_check_step(self, securities: Ints, times: Ints) -> Iterator[tuple[Ints, int]]:
        """Yield the `times` of prices whose timeframe is unknown, by the step of their shortest bars."""
        for bar_ns in sorted(self._first_times):
            if (step_ns := get_check_step(bar_ns)) < MINUTE:
                has_bars = self._first_times[bar_ns][securities] <= times
                yield times[has_bars], step_ns
                securities, times = securities[~has_bars], times[~has_bars]
        yield times, MINUTE
