"""Follows the series that exchanges keep no history of: quotes, books, mark prices and open interest."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from ingest.backfill import VendorError
from ingest.live.feed import Inbox
from ingest.parsing.availability import MAX_CLOCK_SKEW_NS
from ingest.sources.ccxt.channels import SOURCE, RequestRunner, Row
from ingest.sources.ccxt.client import Exchange, wrap_vendor_errors
from ingest.sources.ccxt.followers import PollingConfig
from ingest.sources.ccxt.markets import Market
from ingest.sources.ccxt.quirks import MILLISECOND
from replay.errors import InputError
from replay.times import SECOND
lazy from ingest.sources.ccxt.tap import TrackedSide

_FINAL_PUT_TIMEOUT_SECONDS = 1

log = logging.getLogger(__name__)


class TickFollower(ABC):
    """Follows one kind of one market."""

    kind: ClassVar[str]
    methods: ClassVar[tuple[str, ...]]
    """The ccxt methods that provide the kind, best first."""
    is_for_contracts: ClassVar[bool] = False

    def __init__(
        self,
        exchange: Exchange,
        market: Market,
        run_request: RequestRunner,
        inbox: Inbox,
        polling: PollingConfig,
    ) -> None:
        self.exchange, self.market, self.inbox, self.polling = exchange, market, inbox, polling
        self.run_request, self.method = run_request, self.get_method(exchange)
        self.label = f"{market.instrument} {self.kind}"
        self._last_ts = 0
        self._rows: list[Row] = []
        self._wakeup_event = asyncio.Event()

    @classmethod
    def get_method(cls, exchange: Exchange) -> str:
        """Return the best of `methods` that `exchange` has. Raise `InputError` if it has none."""
        for method in cls.methods:
            if exchange.has.get(method):
                return method
        raise InputError(f"{exchange.id} cannot record {cls.kind}: ccxt has no {cls.methods[0]} for it")

    async def run(self) -> None:
        self._last_ts = await self.inbox.last_ts(self.kind, self.market.instrument) or 0
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._receive_with_retries())
                while await self._wakeup_event.wait():
                    self._wakeup_event.clear()
                    await self._put_rows()
        finally:
            self.handle_disconnect()
            # A stopping recorder no longer drains a full queue.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._put_rows(), _FINAL_PUT_TIMEOUT_SECONDS)

    @abstractmethod
    async def receive_rows(self) -> None:
        """Call `add_row` for each update, until a `VendorError`."""

    def handle_disconnect(self) -> None:  # noqa: B027
        """Called when updates stop."""

    def add_row(self, timestamp_ms: int | None, values: Row) -> None:
        """Queue a row. Its `ts` never decreases, since the rows of one instant are replayed in `ts` order."""
        now = time.time_ns()
        ts = int(timestamp_ms) * MILLISECOND if timestamp_ms else now
        # The recorder rejects a row from the future, which would leave a book wrong.
        self._last_ts = max(self._last_ts, min(ts, now + MAX_CLOCK_SKEW_NS - SECOND))
        self._rows.append({"instrument": self.market.instrument, "ts": self._last_ts, **values})
        self._wakeup_event.set()

    async def _put_rows(self) -> None:
        if rows := self._rows[:]:
            await self.inbox.put(self.kind, rows, SOURCE)
            del self._rows[: len(rows)]

    async def _receive_with_retries(self) -> None:
        failures = 0
        while True:
            started_at = time.monotonic_ns()
            try:
                await self.receive_rows()
            except (VendorError, asyncio.CancelledError) as error:
                # ccxt cancels the waiters of a connection that it closes.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                self.handle_disconnect()
                failures = 1 if time.monotonic_ns() - started_at > self.polling.max_retry_ns else failures + 1
                log.warning("%s: reconnecting after %s", self.label, error)
                await asyncio.sleep(self.polling.compute_backoff_ns(failures) / SECOND)


class OpenInterestFollower(TickFollower):
    kind, methods, is_for_contracts = "open_interest", ("fetchOpenInterest",), True

    async def receive_rows(self) -> None:
        params = self.exchange.quirks.open_interest_params
        while True:
            item = await self.run_request(
                lambda: self.exchange.fetch_open_interest(self.market.symbol, {**params})
            )
            with wrap_vendor_errors():
                amount, value = item["openInterestAmount"], item["openInterestValue"]
                # Without an amount, ccxt's value is an inverse market's quote amount or Deribit's size.
                quantity = (
                    self.market.to_contracts(value) if amount is None else self.market.convert_size(amount)
                )
                if amount is None and not self.market.is_inverse:
                    value = None
            if not item["timestamp"] or item["timestamp"] * MILLISECOND > self._last_ts:
                self.add_row(item["timestamp"], {"quantity": quantity, "value": value})
            await asyncio.sleep(self.polling.recheck_ns / SECOND)


class _SocketFollower(TickFollower):
    """Needs a client with `TapMixin` that serves only this kind, since ccxt's caches are keyed by symbol."""

    _connection: Any = None

    @abstractmethod
    def handle_item(self, item: Any, message: Any) -> None:
        """Convert ccxt's ticker or book. `message` is the raw message, if it is known."""

    def get_arguments(self) -> tuple[Any, ...]:
        return ([self.market.symbol] if self.method == "watchBidsAsks" else self.market.symbol,)

    async def receive_rows(self) -> None:
        symbol = self.market.symbol
        self.exchange.listeners[symbol], self._connection = self._handle_notification, None
        try:
            with wrap_vendor_errors():
                while not (self._connection and self._connection.error):
                    result = await getattr(self.exchange, self.method)(*self.get_arguments(), params={})
                    if self._connection is None:
                        # The result has another symbol, such as that of the market that this one aliases.
                        self.handle_item(result.get(symbol, result), None)
                raise self._connection.error
        finally:
            del self.exchange.listeners[symbol]

    def _handle_notification(self, connection: Any, item: Any, message: Any) -> None:
        self._connection = connection
        self.handle_item(item, message)


class _TickerFollower(_SocketFollower):
    _last_ticker: Any = None
    _last_values: Row | None = None

    @abstractmethod
    def parse_ticker(self, ticker: Any) -> Row: ...

    def handle_item(self, item: Any, message: Any) -> None:
        if "bid" not in item:
            return
        values = self.parse_ticker(item)
        # ccxt resolves one message several times, and a general ticker also reports changes of other fields.
        is_repeat = values == self._last_values and (
            item is self._last_ticker or self.method == "watchTicker"
        )
        self._last_ticker, self._last_values = item, values
        if not is_repeat:
            self.add_row(item["timestamp"], values)


class QuoteFollower(_TickerFollower):
    kind, methods = "quote", ("watchBidsAsks", "watchTicker")

    def parse_ticker(self, ticker: Any) -> Row:
        sizes = {f"{side}_size": self.market.convert_size(ticker[f"{side}Volume"]) for side in ("bid", "ask")}
        return {"bid": ticker["bid"], "ask": ticker["ask"], **sizes}

    def add_row(self, timestamp_ms: int | None, values: Row) -> None:
        # ccxt also has None for a field that the exchange's ticker lacks, so this is no emptied book.
        if values["bid"] is None and values["ask"] is None:
            self.inbox.set_aside(
                values, f"the ticker of {self.market.instrument} has neither a bid nor an ask"
            )
        else:
            super().add_row(timestamp_ms, values)


class MarkPriceFollower(_TickerFollower):
    kind, methods, is_for_contracts = "mark_price", ("watchMarkPrice", "watchTicker"), True

    def parse_ticker(self, ticker: Any) -> Row:
        return {"price": ticker["markPrice"], "index_price": ticker["indexPrice"]}


class BookFollower(_SocketFollower):
    kind, methods = "book", ("watchOrderBook",)
    _book: Any = None
    """ccxt's book, while the recorded events reproduce it."""
    _sequence: int | None = None
    _is_empty = False

    def get_arguments(self) -> tuple[Any, ...]:
        return self.market.symbol, self.exchange.quirks.book_depth

    def handle_disconnect(self) -> None:
        if self._book is not None:
            self._add_levels(None, {}, {}, is_snapshot=True)
        self._book = self._sequence = None
        if self._connection:
            self.exchange.orderbooks.pop(self.market.symbol, None)
            # Only a new subscription gets a snapshot on every exchange.
            self._connection.reset(VendorError(f"a gap in {self.label}"))

    def handle_item(self, item: Any, message: Any) -> None:
        if "bids" not in item:
            return
        quirks, sides = self.exchange.quirks, (item["bids"], item["asks"])
        previous, sequence = None, item["nonce"] if quirks.get_book_sequences else None
        if quirks.get_book_sequences and message:
            previous, sequence = quirks.get_book_sequences(message)
        if quirks.is_book_valid and message and not quirks.is_book_valid(message, item, self.market.details):
            raise VendorError("the book differs from the exchange's checksum")

        is_tracked = all(isinstance(side, TrackedSide) for side in sides)
        if (
            not is_tracked
            or any(side.was_cleared for side in sides)
            or (item is not self._book and previous is None)
        ):
            self._add_snapshot(item, sequence)
        elif any(side.changes for side in sides) or sequence != self._sequence:
            self._add_update(item, previous, sequence)
        self._sequence = sequence
        for side in sides if is_tracked else ():
            side.changes, side.was_cleared = {}, False

    def _add_snapshot(self, book: Any, sequence: int | None) -> None:
        # A book of single orders has several entries for one price.
        bids, asks = defaultdict[float, float](float), defaultdict[float, float](float)
        for sizes, side in ((bids, book["bids"]), (asks, book["asks"])):
            for price, size, *_ in side:
                sizes[price] += size
        self._add_levels(book["timestamp"], bids, asks, is_snapshot=True, sequence=sequence)
        self._book, self._is_empty = book, not (bids or asks)

    def _add_update(self, book: Any, previous: int | None, sequence: int | None) -> None:
        expected = self._sequence
        # The first update after a REST snapshot overlaps it, which is harmless as sizes are absolute.
        if (
            previous is not None
            and previous != expected
            and not previous < (expected or 0) <= (sequence or 0)
        ):
            raise VendorError(f"update {sequence} follows update {previous}, but the book is at {expected}")
        if self._is_empty:
            # An empty snapshot reads as a gap, which only another snapshot ends.
            self._add_snapshot(book, sequence)
        else:
            changes = book["bids"].changes, book["asks"].changes
            self._add_levels(book["timestamp"], *changes, sequence=sequence, previous_sequence=expected)

    def _add_levels(
        self,
        timestamp_ms: int | None,
        bids: Mapping[float, float],
        asks: Mapping[float, float],
        *,
        is_snapshot: bool = False,
        sequence: int | None = None,
        previous_sequence: int | None = None,
    ) -> None:
        row: Row = {"is_snapshot": is_snapshot, "sequence": sequence, "previous_sequence": previous_sequence}
        for name, sizes in (("bid", bids), ("ask", asks)):
            row[f"{name}_prices"] = list(map(float, sizes))
            row[f"{name}_sizes"] = list(map(self.market.convert_size, map(float, sizes.values())))
        self.add_row(timestamp_ms, row)
