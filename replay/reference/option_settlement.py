"""When an option with an OCC symbol settles, on which underlying, and at what value."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from replay.arrays import Floats, Ints
from replay.options import extract_occ_root, occ_terms, parse_occ, to_standard_root
from replay.reference.order_expiry import MIN_ORDER_TIMEOUT_NS
from replay.reference.validity import NEVER
from replay.times import DAY, EARLIEST, HOUR

SETTLEMENT_DELAY_NS = HOUR
"""An option settles at 17:00 in New York, when it stops trading, on its underlying's price at 16:00."""
SETTLEMENT_LOOKBACKS_NS = 2 * SETTLEMENT_DELAY_NS, MIN_ORDER_TIMEOUT_NS
"""How long before the expiry that price is searched for, in turn."""
OWN_UNDERLYING = ""


class Deliverable(NamedTuple):
    """What a contract delivers, divided by its multiplier.

    Shares are counted at the last trade of the option, within the given bounds. So a later split changes the
    value only through an adjustment.
    """

    shares: Mapping[str, float] = frozendict({OWN_UNDERLYING: 1.0})
    """By symbol, without a venue."""
    cash: float = 0.0
    min_counted_at: int = EARLIEST
    max_counted_at: int = NEVER

    @classmethod
    def from_earlier_shares(cls, adjusted_at: int) -> Self:
        """Return one share from before the splits on the date `adjusted_at`."""
        return cls(max_counted_at=adjusted_at - DAY)


def compute_intrinsic_values(
    symbol: str,
    deliverable: Deliverable,
    traded_at: Ints,
    compute_share_values: Callable[[str, Ints], Floats | None],
) -> Floats | None:
    """Return the value at expiry of the option `symbol` for each `traded_at`, or None if a price is missing.

    `compute_share_values(name, times)` returns the closing value of one share from each of `times`.
    """
    contract = parse_occ(symbol)
    counted_at = traded_at.clip(deliverable.min_counted_at, deliverable.max_counted_at)
    excess = np.full(len(traded_at), deliverable.cash - contract.strike)
    for name, count in deliverable.shares.items():
        if (values := compute_share_values(name or contract.underlying, counted_at)) is None:
            return None
        excess += count * values
    return np.maximum(excess if contract.right == "call" else -excess, 0.0)


def _get_term(name: str) -> pl.Expr:
    return occ_terms(pl.col("symbol")).struct.field(name)


def find_expiries(symbols: pl.Series) -> Ints:
    """Return the settlement time of each of `symbols`, or `NEVER` if it is not an option."""
    close = _get_term("expiry").cast(pl.Datetime("us")) + pl.duration(hours=16)
    times = close.dt.replace_time_zone("America/New_York").dt.epoch("ns") + SETTLEMENT_DELAY_NS
    return symbols.to_frame("symbol").select(times.fill_null(NEVER)).to_series().to_numpy()


def compute_closing_times(delisted_at: Ints, expires_at: Ints) -> Ints:
    """Return when each position ends. An option that is delisted on its last day still settles."""
    return np.where((expires_at < NEVER) & (delisted_at >= expires_at - DAY), expires_at, delisted_at)


def list_underlying_names(symbols: Iterable[str]) -> list[str]:
    """Return the underlyings, without a venue, of the options among `symbols`."""
    frame = pl.Series("symbol", list(symbols), pl.String).to_frame()
    return frame.select(_get_term("underlying").drop_nulls().unique()).to_series().to_list()


class Underlyings:
    """Finds among `symbols` those that an option's symbol or deliverables name, on any venue."""

    def __init__(self, symbols: Iterable[str]) -> None:
        self._symbols = symbols

    @cached_property
    def _by_root(self) -> dict[str, list[str]]:
        symbol = pl.col("symbol")
        frame = pl.Series("symbol", self._symbols, pl.String).unique().sort().to_frame()
        root = to_standard_root(symbol).str.strip_prefix("I:").alias("root")
        return dict(frame.filter(extract_occ_root(symbol).is_null()).group_by(root).agg(symbol).iter_rows())

    def find_symbols(self, name: str) -> pl.Series:
        return pl.Series("instrument", self._by_root.get(name.replace(".", ""), []), pl.String)
