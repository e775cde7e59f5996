"""The fill rules that `backtest` and the simulated broker share."""

from collections.abc import Collection
from enum import IntFlag

from replay.kinds import BAR
from replay.reference.lookback import iter_lookbacks
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.stream.scan import Scan
from replay.times import DAY, EARLIEST, SECOND

MAX_LATE_BAR_TOLERANCE_NS = 10 * SECOND
MAX_AMOUNT = 1e18
"""The limit on an order's numbers, which keeps their products finite."""
EXPIRED_REASON = "expired: no price to fill at within 7 days or two bars"


class Assumption(IntFlag):
    """What a fill assumes beyond its data."""

    AMBIGUOUS = 1
    """One bar reached both exits, and the stop is assumed to have come first."""
    LATE_BAR = 2
    """The order came just after the bar's start, and counts as at its start."""
    OVERSIZED = 4
    """The fill is larger than its trade or bar."""


def compute_late_bar_tolerance(bar_ns: int) -> int:
    """Return how late a bar of `bar_ns` may arrive, and how long after its start an order may be placed.

    A recorded bar arrives a moment after the next one opens. So if the preceding bar's `available_at` minus
    its close is in (0, tolerance], an order placed in (start, start + tolerance] counts as placed at the
    bar's start. Latency is added after that, so that recorded and backfilled bars give the same fills.
    """
    return min(MAX_LATE_BAR_TOLERANCE_NS, bar_ns // 10)


def can_assume_late_bars(step_ns: int) -> bool:
    """Return whether the rule for late bars applies to all orders of a loop over closes of `step_ns`.

    A step that waits for a missing bar comes just after the next bars have started. A shorter step within the
    tolerance may instead hold prices from after their start. `step_ns` is 0 for any other loop.
    """
    return step_ns > MAX_LATE_BAR_TOLERANCE_NS


def find_series_with_volume(
    snapshot: ReadSnapshot, symbols: Collection[str], timeframe: str, end: int
) -> set[str]:
    """Return those of `symbols` that have a bar of `timeframe` with volume, available by `end`.

    In such a series a bar with a volume of 0 fills no order. Other series, such as indices, have no volume.
    """
    found = set[str]()
    for lookback_ns in iter_lookbacks(DAY):
        if len(found) == len(symbols) or end <= EARLIEST:
            break
        instruments = InstrumentFilter(set(symbols) - found, literal=True)
        selection = Selection(frozenset([BAR.name]), instruments, frozenset([timeframe]))
        start = max(end - lookback_ns, EARLIEST)
        for batch in Scan(snapshot, selection, start, end, ["volume"]).iter_batches():
            (rows,) = batch.partitions.values()
            found |= rows.filter(rows.get_series("volume").to_numpy() > 0).get_distinct("instrument")
        end = start
    return found
