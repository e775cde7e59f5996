"""The price at which an option settles."""

from collections.abc import Callable

import numpy as np
import polars as pl

from replay.arrays import Floats, Ints
from replay.backtest.ledger.prices import Marks
from replay.backtest.securities import Securities
from replay.options import extract_occ_root
from replay.reference.option_settlement import (
    SETTLEMENT_DELAY_NS,
    SETTLEMENT_LOOKBACKS_NS,
    compute_intrinsic_values,
)


def compute_intrinsic_value(
    securities: Securities,
    option: int,
    traded_at: int,
    now: int,
    read_marks: Callable[[Ints, int, int], Marks],
) -> float | None:
    """Return the value at expiry of `option` as known at `now`, or None if its underlying has no price."""
    expiry = securities.expires_at.item(option)
    close = expiry - SETTLEMENT_DELAY_NS

    def compute_share_values(name: str, times: Ints) -> Floats | None:
        names = securities.underlyings.find_symbols(name)
        underlyings = securities.resolve_securities(securities.to_indices(names), np.full(len(names), close))
        for lookback_ns in SETTLEMENT_LOOKBACKS_NS:
            marks = read_marks(underlyings, expiry - lookback_ns, expiry)
            marks = marks.take(np.isin(marks.securities, underlyings) & (marks.times <= close))
            if len(marks.times):
                row = np.argsort(marks.times, kind="stable")[-1]
                owners, times = marks.securities[[row, row]], np.append(marks.times[row], times)
                at_close, when_counted = securities.splits.compute_unit_shares(owners, times, expiry)
                return np.array([marks.prices[row] * at_close / when_counted])
        return None

    symbols = securities.get_symbols(np.array([option]), np.array([now]))
    root = pl.select(extract_occ_root(pl.lit(symbols))).item()
    deliverable = securities.options.get_deliverable(root, expiry, now)
    values = compute_intrinsic_values(
        symbols.item(), deliverable, np.array([traded_at]), compute_share_values
    )
    return None if values is None else values.item()
