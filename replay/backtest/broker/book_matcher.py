"""Matches orders against order books: a marketable order walks the levels, and a resting one queues."""

import math
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from replay.arrays import Mask
from replay.backtest.broker.matchers import (
    Match,
    MatchSettings,
    Print,
    StandingPriceMatcher,
    is_marketable,
    match_resting,
)
from replay.backtest.broker.orders import Order
from replay.backtest.ledger.holdings import ROUNDING
from replay.book.order_book import OrderBook
from replay.columnar.rows import Rows
from replay.events import BookUpdate, Trade
from replay.kinds import BOOK, PartitionKey

type TakenSizes = dict[float, tuple[float, float]]
"""By price: the size that a level shows, and how much of it orders have taken."""


class BookPrint(Print[BookUpdate], kw_only=True):
    """The sizes that orders take stay taken until the exchange shows another size at that price."""

    book: OrderBook
    taken: dict[int, TakenSizes]
    """By the side of the orders."""
    level: tuple[float, float] = (math.nan, 0.0)
    """The price and the size of the level that was matched last."""

    def consume_size(self, side: int, size: float) -> None:
        price, shown_size = self.level
        self.taken[side][price] = shown_size, self.get_taken_size(side, price) + size

    def get_taken_size(self, side: int, price: float) -> float:
        return self.taken[side].get(price, (0.0, 0.0))[1]

    def iter_levels(self, side: int) -> Iterator[tuple[float, float]]:
        """Iterate the prices and sizes that an order of `side` takes from, up to one that is untouched."""
        prices, sizes = self.book.get_side("ask" if side > 0 else "bid", len(self.taken[side]) + 1)
        return zip(prices.data, sizes.data, strict=True)


class BookMatcher(StandingPriceMatcher[BookUpdate]):
    def __init__(self, partition: PartitionKey, settings: MatchSettings) -> None:
        super().__init__(partition, settings)
        self._books: dict[tuple[str, int, int], OrderBook] = {}
        """The book after each event that has not been accepted yet, by primary key."""
        self._prints: dict[str, BookPrint] = {}
        self._queues: dict[int, float] = {}
        """By order id, the size that must trade at its limit first, in the shares of its submission."""

    def add_books(self, rows: Rows, books: Iterable[OrderBook]) -> None:
        keys = zip(*map(rows.iter_values, BOOK.primary_key), strict=True)
        items = zip(keys, books, rows.iter_values("revision"), strict=True)
        self._books.update((key, book) for key, book, revision in items if not revision)

    def prepare_rows(self, rows: Rows) -> Mask:
        return np.ones(len(rows), np.bool_)

    def accept_event(self, event: BookUpdate) -> BookPrint:
        name, time = event.instrument, min(event.ts, event.available_at)
        taken: dict[int, TakenSizes] = {1: {}, -1: {}}
        if previous := self._prints.get(name):
            # A message with an older `ts` still changes the current book.
            time, taken = max(time, previous.time), previous.taken
            _drop_changed_levels(taken[1], event.ask_prices, event.ask_sizes, event.is_snapshot)
            _drop_changed_levels(taken[-1], event.bid_prices, event.bid_sizes, event.is_snapshot)
        book = self._books.pop((name, event.ts, event.ordinal))
        self.latest[name] = event
        source = self._prints[name] = BookPrint(event, time, math.inf, book=book, taken=taken)
        return source

    def _get_print(self, event: BookUpdate) -> BookPrint:
        return self._prints[event.instrument]

    def match_order(self, order: Order, source: Print[BookUpdate] | Print[Trade]) -> Match | None:
        """Return one level's match. The exchange calls again until the order is filled or gets none."""
        if not isinstance(source, BookPrint):
            return self._match_trade(order, cast("Print[Trade]", source))
        book, side = source.book, order.side
        best_price = book.best_ask if side > 0 else book.best_bid
        if not book.is_valid or self._awaits_trigger(order, book.instrument, best_price):
            return None
        match_price = match_resting if order.is_resting else _match_marketable
        if best_price is not None and match_price(order, best_price):
            for price, shown_size in source.iter_levels(side):
                if (match := match_price(order, price)) is None:
                    break
                match.size = min(self._limit_size(shown_size), shown_size) - source.get_taken_size(
                    side, price
                )
                if match.size > ROUNDING * shown_size:
                    source.level = price, shown_size
                    return match
        if order.limit_price is not None and not order.is_resting:
            prices, sizes = book.get_side("bid" if side > 0 else "ask", None)
            order.is_resting = True
            self._queues[order.id] = float(sizes[prices == order.limit_price].sum()) / order.split_factor
        return None

    def _match_resting_trade(self, order: Order, source: Print[Trade]) -> Match | None:
        trade = source.event
        if not (
            order.is_resting and (current := self._prints.get(trade.instrument)) and current.book.is_valid
        ):
            return None
        if match := match_resting(order, trade.price):
            self._queues.pop(order.id, None)
            return match
        if trade.price != order.limit_price or trade.side == ("buy" if order.side > 0 else "sell"):
            return None
        queue_ahead = self._queues.get(order.id, 0.0) * order.split_factor
        self._queues[order.id] = max(queue_ahead - trade.size, 0.0) / order.split_factor
        # Older orders at this price may have taken part of the trade.
        limit = self._limit_size(trade.size)
        taken_size = limit - source.get_size(order.side) if limit < math.inf else 0.0
        size = trade.size - queue_ahead - taken_size
        return Match(trade.price, is_maker=True, size=size) if size > ROUNDING * trade.size else None


def _match_marketable(order: Order, price: float) -> Match | None:
    return Match(price) if is_marketable(order, price) else None


def _drop_changed_levels(
    taken: TakenSizes, prices: list[float], sizes: list[float], is_snapshot: bool
) -> None:
    if taken:
        new_sizes = dict(zip(prices, sizes, strict=True))
        for price in list(taken) if is_snapshot else taken.keys() & new_sizes.keys():
            if new_sizes.get(price) != taken[price][0]:
                del taken[price]
