"""`OrderBook`, and the history of one instrument's book through a run of messages."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
from msgspec import Struct

from replay.arrays import Floats, Mask
from replay.book.continuity import NO_GAP, NO_SNAPSHOT, Continuity, check_messages
from replay.book.late_snapshots import NO_MESSAGES, extend_recent_messages, repeat_early_updates
from replay.book.sides import NO_LEVELS, Levels, SideHistory
from replay.columnar.rows import Rows
from replay.errors import InputError, InvalidBookError
from replay.kinds import BOOK
from replay.times import to_text

type Side = Literal["bid", "ask"]

SIDES: tuple[Side, Side] = ("bid", "ask")


class BookState(NamedTuple):
    """A book at one time. The default is the book before any message."""

    continuity: Continuity = Continuity()
    bids: Levels = NO_LEVELS
    asks: Levels = NO_LEVELS
    recent: Rows = NO_MESSAGES
    """The last messages of a feed with sequence numbers, for a late snapshot. Checkpoints omit them."""


class Invalidation(NamedTuple):
    """In [`since`, `until`) of the clock, a book is invalid if its snapshot precedes `effective_at`."""

    since: int
    until: int
    effective_at: int
    cause: str


class OrderBook(Struct, frozen=True, gc=False, eq=False):
    """An instrument's book after one message. It never changes, so it can be kept.

    `best_bid` and `best_ask` are None where the side is empty or the book is invalid.
    """

    instrument: str
    available_at: int
    best_bid: float | None
    best_ask: float | None
    is_valid: bool
    _history: BookHistory
    _index: int

    def __repr__(self) -> str:
        prices = f"{self.best_bid} / {self.best_ask}" if self.is_valid else "invalid"
        return f"<OrderBook of {self.instrument} at {to_text(self.available_at)}: {prices}>"

    def get_side(self, side: Side, depth: int | None = 10) -> Levels:
        """Return the `prices` and `sizes` of the best `depth` levels of `side`, as NumPy arrays."""
        if side not in SIDES:
            raise InputError(f"side must be 'bid' or 'ask', not {side!r}")
        if depth is not None and not (isinstance(depth, Integral) and depth > 0):
            raise InputError(f"depth must be a whole number above 0, not {depth!r}")
        if not self.is_valid:
            problem = f"the book of {self.instrument} is invalid at {to_text(self.available_at)}"
            raise InvalidBookError(f"{problem}: {self._history.explain_invalid(self._index)}")
        return self._history.get_levels(self._index, side, depth)

    def get_levels(self, depth: int | None = 10) -> pl.DataFrame:
        """Return `side`, `price` and `size` of the best `depth` bids and then asks, or of all for None.

        Raise `InvalidBookError` unless `is_valid`.
        """
        bids, asks = (self.get_side(side, depth) for side in SIDES)
        prices, sizes = map(np.append, bids, asks)
        sides = ["bid"] * len(bids.prices) + ["ask"] * len(asks.prices)
        return pl.DataFrame(
            [pl.Series("side", sides, pl.String), pl.Series("price", prices), pl.Series("size", sizes)]
        )


class BookHistory:
    """Index 0 is `initial` at the time `start`, and index N follows the Nth of `rows`."""

    def __init__(self, initial: BookState, rows: Rows, start: int = NO_SNAPSHOT) -> None:
        self._times = np.append(start, rows.get_numpy("available_at"))
        ordered = repeat_early_updates(initial.recent, rows)
        checked = check_messages(initial.continuity, initial.recent, ordered)
        self._continuity = checked.continuity
        self._recent = NO_MESSAGES
        if checked.continuity.sequence is not None:
            self._recent = extend_recent_messages(initial.recent, rows)
        self._gap_times = checked.gap_times.take(ordered.counts)
        self._snapshot_ts = checked.snapshot_ts.take(ordered.counts)
        self._steps = np.append(0, np.cumsum(checked.is_applied)).take(ordered.counts)
        self._invalidations: list[tuple[Invalidation, np.ndarray]] = []
        applied = ordered.rows.select(["is_snapshot", *BOOK.list_columns]).filter(checked.is_applied)
        is_snapshot = np.append(False, applied.get_numpy("is_snapshot"))
        snapshot_steps = np.maximum.accumulate(np.arange(len(is_snapshot)) * is_snapshot)
        self._sides = {
            side: SideHistory(
                side == "bid",
                levels,
                applied.get_array(f"{side}_prices"),
                applied.get_array(f"{side}_sizes"),
                snapshot_steps,
            )
            for side, levels in zip(SIDES, (initial.bids, initial.asks), strict=True)
        }

    def get_levels(self, index: int, side: Side, depth: int | None) -> Levels:
        return self._sides[side].get_levels(self._steps[index], depth)

    def get_final_state(self) -> BookState:
        if self._continuity.gap_at != NO_GAP:
            return BookState(self._continuity, recent=self._recent)
        bids, asks = (self.get_levels(-1, side, None) for side in SIDES)
        return BookState(self._continuity, bids, asks, self._recent)

    def compute_best_prices(self, invalidations: Iterable[Invalidation]) -> tuple[Mask, Floats, Floats]:
        """Return whether the book is valid at each index, and its best bid and ask, or NaN for none."""
        times, is_valid = self._times, self._gap_times == NO_GAP
        for item in invalidations:
            applies = (times >= item.since) & (times < item.until)
            if (mask := applies & (self._snapshot_ts < item.effective_at)).any():
                self._invalidations.append((item, mask))
                is_valid &= ~mask
        best_prices = (side.compute_best_prices().take(self._steps) for side in self._sides.values())
        bids, asks = (np.where(is_valid, prices, np.nan) for prices in best_prices)
        return is_valid, bids, asks

    def iter_books(self, instrument: str, invalidations: Iterable[Invalidation]) -> Iterator[OrderBook]:
        """Return the book at each index."""
        times, (is_valid, *sides) = self._times, self.compute_best_prices(invalidations)
        best_prices: list[Iterable[float | None]] = []
        for prices in sides:
            has_nulls = np.isnan(prices).any()
            best_prices.append(pl.Series(prices, nan_to_null=True).to_list() if has_nulls else prices.data)
        bids, asks = best_prices
        indices = range(len(times))
        return map(
            OrderBook, repeat(instrument), times.data, bids, asks, is_valid.data, repeat(self), indices
        )

    def explain_invalid(self, index: int) -> str:
        gap_at = int(self._gap_times[index])
        if gap_at == NO_SNAPSHOT:
            return "it has had no snapshot"
        if gap_at != NO_GAP:
            return f"its messages have a gap at {to_text(gap_at)}, and no snapshot has followed"
        item = next(item for item, mask in self._invalidations if mask[index])
        return f"no snapshot has followed the {item.cause} at {to_text(item.effective_at)}"
