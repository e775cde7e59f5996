"""When a market order expires, in backtests and in forward returns."""

from collections.abc import Callable

from replay.arrays import Ints
from replay.times import DAY

MIN_ORDER_TIMEOUT_NS = 7 * DAY
HOLIDAY_MARGIN_NS = DAY
"""A market order lasts until at least this long after the first open that is this long after its arrival."""


def compute_order_timeout(bar_ns: int = 0) -> int:
    """Return how long a market order stays open after its arrival. `bar_ns` is 0 for ticks.

    A print at exactly that time still fills it. It is also the greatest age of a price that sizes a weight.
    """
    return max(MIN_ORDER_TIMEOUT_NS, 2 * bar_ns)


def compute_earliest_expiries(arrivals: Ints, find_next_open: Callable[[Ints], Ints]) -> Ints:
    """Return the time until which each order stays open, even if a holiday outlasts its timeout."""
    return find_next_open(arrivals + HOLIDAY_MARGIN_NS) + HOLIDAY_MARGIN_NS
