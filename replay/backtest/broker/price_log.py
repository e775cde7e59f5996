"""Recent prices, which show what a position was worth at the time of a fill that became known later."""

from collections.abc import Callable

import numpy as np

from replay.arrays import Ints
from replay.backtest.ledger.prices import NO_MARKS, Marks, drop_superseded, find_last_marks, merge_marks
from replay.reference.timeline import KeyedTimeline
from replay.times import MINUTE

_FULL_HISTORY_NS = 5 * MINUTE
"""Of the prices that are older than this, only the last of each minute is kept."""
_MIN_COMPACTED_ROWS = 10_000
_MAX_PARTS = 500


def round_lookup_time(time: int, now: int) -> int:
    """Return the latest time up to `time` at which a lookup does not depend on when the log was compacted."""
    return time if time >= now - _FULL_HISTORY_NS else time // MINUTE * MINUTE


class PriceLog:
    """`find_earliest_lookups(now)` returns, by security, the earliest time that can still be looked up."""

    def __init__(self, find_earliest_lookups: Callable[[int], Ints]) -> None:
        self._find_earliest_lookups = find_earliest_lookups
        self._parts = [NO_MARKS]
        self._rows_until_compaction = _MIN_COMPACTED_ROWS
        self._timeline: KeyedTimeline | None = None

    def add_marks(self, marks: Marks, now: int) -> None:
        if self._rows_until_compaction < 0 or len(self._parts) > _MAX_PARTS:
            self._compact_marks(now)
        self._parts.append(marks)
        self._rows_until_compaction -= len(marks.times)
        self._timeline = None

    def _merge_parts(self) -> Marks:
        self._parts = [drop_superseded(merge_marks(self._parts))]
        return self._parts[0]

    def _compact_marks(self, now: int) -> None:
        marks, earliest = self._merge_parts(), self._find_earliest_lookups(now) - _FULL_HISTORY_NS
        minutes = np.maximum(-(-marks.times // MINUTE), earliest[marks.securities] // MINUTE)
        is_last = find_last_marks(marks, minutes)
        self._parts = [kept := marks.take(is_last | (minutes > (now - _FULL_HISTORY_NS) // MINUTE))]
        self._rows_until_compaction = max(len(kept.times), _MIN_COMPACTED_ROWS)

    def find_marks(self, securities: Ints, time: int) -> Marks:
        """Return the last mark up to `time` of each of `securities` that has one.

        Each must have a known price from after `time`. That implies that its earlier marks are known too.
        """
        if self._timeline is None:
            marks = self._merge_parts()
            self._timeline = KeyedTimeline(marks.securities, marks.times, np.arange(len(marks.times)))
        count = len(securities)
        rows = self._timeline.lookup_values(securities, np.full(count, time), np.full(count, -1))
        return self._parts[0].take(rows[rows >= 0])
