"""The changes that the ledger reports, so that open orders can follow them."""

from typing import NamedTuple

LIQUIDATED_REASON = "the account was liquidated"


class Split(NamedTuple):
    """A split of `security` took effect, or was reported late, corrected or retracted."""

    time: int
    security: int


class Rename(NamedTuple):
    """`security` has a new symbol."""

    time: int
    security: int


class Remap(NamedTuple):
    """A late rename: the orders for `source` since `effective_at` belong to `target`."""

    time: int
    effective_at: int
    source: int
    target: int


class Closing(NamedTuple):
    """The ledger closed the position in `security` with a fill of `quantity`, which is 0 if it was flat."""

    time: int
    security: int
    origin: str
    """delisting, expiry or liquidation."""
    quantity: float
    price: float


class Ruin(NamedTuple):
    """Equity was at or below zero, and every position has been liquidated."""

    time: int


type Notice = Split | Rename | Remap | Closing | Ruin
