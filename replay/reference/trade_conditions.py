"""Polygon's consolidated update rules: what a trade's `conditions` allow it to update.

A trade with several conditions follows the strictest. The codes have no meaning in any other source.
"""

from functools import lru_cache

import polars as pl

SOURCE = "polygon"

CANCELLATIONS = frozenset({201, 203, 205, 207})
"""Options: messages that cancel an earlier trade."""
_OFFICIAL_PRICES = frozenset({15, 16})
"""An exchange's official close and open, which repeat an auction's print."""
_CORRECTED_CLOSE = 38

NO_HIGH_LOW = CANCELLATIONS | _OFFICIAL_PRICES | {2, 7, 13, 20, 21, 29, 37, 52, 53, 247}
"""Also average price, cash sale, late extended hours, next day, price variation, seller, odd lot,
contingent, qualified contingent, and the options' compression."""
NO_OPEN_CLOSE = NO_HIGH_LOW | {5, 10, 22, 32, 33, 202, 206}
"""Also trades that are derivatively priced or reported out of sequence."""
NO_VOLUME = CANCELLATIONS | _OFFICIAL_PRICES | {_CORRECTED_CLOSE}
EXTENDED_HOURS = frozenset({12, 248})
"""These update prices only outside the regular session."""
CLOSING_AUCTION = frozenset({8, 19, _CORRECTED_CLOSE})
"""These belong to the regular session, although they are timestamped after its close."""

_NO_FILL = NO_OPEN_CLOSE | NO_VOLUME


def match_conditions(codes: frozenset[int]) -> pl.Expr:
    """Return a mask over the columns `source` and `conditions`: true for a trade with any of `codes`."""
    has_code = pl.col("conditions").cast(pl.String).str.contains(rf"\b(?:{'|'.join(map(str, codes))})\b")
    return ((pl.col("source") == SOURCE) & has_code).fill_null(False)


CAN_FILL = ~match_conditions(_NO_FILL)
"""True for a trade that can fill an order: one that updates both the last price and the volume."""


@lru_cache(maxsize=2**12)
def can_fill(source: str, conditions: str | None) -> bool:
    """Return `CAN_FILL` for one trade."""
    if source != SOURCE or conditions is None:
        return True
    return bool(pl.DataFrame({"source": [source], "conditions": [conditions]}).select(CAN_FILL).item())
