"""Cumulative split factors in the order learned.

A unit is one share at a start time. A position that is counted in units keeps its value across a split.
"""

import numpy as np
import polars as pl

from replay.arrays import Floats, Ints
from replay.reference.timeline import KeyedTimeline
from replay.reference.validity import NEVER
from replay.times import EARLIEST


class SplitTimeline:
    def __init__(self, splits: pl.DataFrame, security_count: int, start: int) -> None:
        """Index `splits` from `build_action_history`, whose `security` is below `security_count`."""
        splits = splits.filter(pl.col("until") > start)
        is_on_time = pl.col("since") <= pl.max_horizontal("ts", start)
        on_time = splits.filter(is_on_time).sort("ts", maintain_order=True)
        on_time = on_time.with_columns(pl.col("ratio").cum_prod().over("security"))
        self._on_time = KeyedTimeline(*(on_time[name].to_numpy() for name in ("security", "ts", "ratio")))
        securities, starts = np.arange(security_count), np.full(security_count, start)
        self._at_start = self._on_time.lookup_values(securities, starts, np.ones(security_count))

        ended = splits.filter(pl.col("until") < NEVER).with_columns(since="until", ratio=1 / pl.col("ratio"))
        late = pl.concat([splits.filter(~is_on_time), ended])
        securities, ex_dates, known_at = (late[name].to_numpy() for name in ("security", "ts", "since"))
        self._late_ratios = late["ratio"].to_numpy()
        self._late = KeyedTimeline(securities, ex_dates, np.arange(len(late)))
        self.late_splits = known_at, securities
        """The time and the security of each split that was reported or revised after its ex-date."""
        self.changes = (
            np.append(on_time["ts"].to_numpy(), known_at),
            np.append(on_time["security"].to_numpy(), securities),
        )
        """The time and the security of each change in the current shares of a unit."""
        self.ex_dates = splits["ts"].to_numpy(), splits["security"].to_numpy()

    def compute_unit_shares(self, securities: Ints, times: Ints, known_at: Ints | int = EARLIEST) -> Floats:
        """Return the shares in a unit at `times`. A late split counts only if it is known at `known_at`."""
        if not len(self.ex_dates[0]):
            return np.ones(len(securities))
        shares: Floats = self._on_time.lookup_values(securities, times, np.ones(len(securities)))
        if len(self._late_ratios):
            rows, late = self._late.find_between(securities, np.full(len(times), EARLIEST - 1), times)
            is_known = self.late_splits[0][late] <= np.broadcast_to(known_at, len(times))[rows]
            np.multiply.at(shares, rows[is_known], self._late_ratios[late[is_known]])
        at_start: Floats = self._at_start[securities]
        return shares / at_start
