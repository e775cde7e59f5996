"""The price that a bar, a trade or a quote sets, and from when."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replay.arrays import Floats, Ints, Mask
from replay.calendars import Calendar, group_by_calendar
from replay.columnar.rows import Rows
from replay.kinds import PartitionKey
from replay.reference.sessions import compute_spans
from replay.reference.trade_conditions import CAN_FILL
from replay.timeframes import parse_timeframe

PRICE_KINDS = frozenset(["bar", "trade", "quote"])


class EventPrices(NamedTuple):
    rows: Rows
    """Without the trades that set no last price."""
    opened_at: Ints
    """The time that decides which company had the symbol."""
    times: Ints
    """A bar's close has the last time within the bar."""
    prices: Floats
    is_invalid: Mask


def extract_prices(
    partition: PartitionKey, rows: Rows, get_calendar: Callable[[str], Calendar]
) -> EventPrices:
    """Return the closes of bars, the midpoints of quotes, or the prices of trades or mark price events."""
    if "conditions" in rows.arrays or "conditions" in rows.constants:
        rows = rows.filter(rows.to_frame(["source", "conditions"]).select(CAN_FILL).to_series().to_numpy())
    known_at, ts = rows.get_numpy("available_at"), rows.get_numpy("ts")
    if not partition.timeframe:
        # An exchange's clock can run ahead, but no price is from after it was seen.
        times = np.minimum(ts, known_at)
    elif (timeframe := parse_timeframe(partition.timeframe)).is_intraday:
        times = ts + (timeframe.ns - 1)
    else:
        opens, closes = np.empty((2, len(ts)), np.int64)
        for calendar, mask in group_by_calendar(rows.get_array("instrument"), get_calendar):
            opens[mask], closes[mask] = compute_spans(calendar, timeframe, ts[mask], False)
        ts, times = np.minimum(opens, closes - 1), closes - 1
    if partition.timeframe:
        prices = rows.get_numpy("close")
    elif partition.kind.name in ("quote", "book"):
        # The broker adds the best prices after each book message as `bid` and `ask`.
        prices = ((rows.get_series("bid") + rows.get_series("ask")) / 2).to_numpy()
    else:
        prices = rows.get_numpy("price")
    return EventPrices(rows, ts, times, prices, rows.get_numpy("retracted") | np.isnan(prices))
