"""Observes every socket message. ccxt's `watch` methods return only the latest state after a burst."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ccxt import NetworkError
from ccxt.async_support.base.ws.order_book import OrderBook
from ccxt.async_support.base.ws.order_book_side import OrderBookSide

type Listener = Callable[[Any, Any, Any], None]
"""Takes ccxt's connection, a ticker or book, and the raw message or None. An error resets the connection."""

if TYPE_CHECKING:
    _Client = Any
else:
    _Client = object


class TrackedSide(OrderBookSide):  # type: ignore[misc]
    """One side of a book, which tracks its changes. Method names are ccxt's."""

    def __init__(self, deltas: Any = (), depth: int | None = None) -> None:
        self.changes: dict[float, float] = {}
        """The new size by price."""
        self.was_cleared = False
        super().__init__(deltas, depth)

    def storeArray(self, delta: Any) -> None:
        self.changes[delta[0]] = delta[1] or 0.0
        super().storeArray(delta)

    def remove_index(self, level: Any) -> None:
        self.changes[level[0]] = 0.0

    def clear(self) -> None:
        self.was_cleared = True
        super().clear()


class _TrackedBids(TrackedSide):
    side = True


class TapMixin(_Client):  # type: ignore[misc]
    """Passes each ticker and book to the listener of its symbol. Overriding methods' names are ccxt's."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.listeners: dict[str, Listener] = {}
        self._message: Any = None

    def order_book(self, snapshot: Any = None, depth: int | None = None) -> Any:
        snapshot = snapshot or {}
        bids, asks = (
            _TrackedBids(snapshot.get("bids", ()), depth),
            TrackedSide(snapshot.get("asks", ()), depth),
        )
        book = OrderBook(snapshot | {"bids": bids, "asks": asks})
        # A handler truncates the book where the protocol requires it. `watch` would also drop valid levels.
        book.limit = lambda: book if self._message is None else OrderBook.limit(book)
        return book

    def client(self, url: str) -> Any:
        connection = super().client(url)
        if "resolve" not in vars(connection):

            def resolve(result: Any, message_hash: str) -> Any:
                self.notify_listeners(connection, result, self._message)
                return type(connection).resolve(connection, result, message_hash)

            connection.resolve, connection.last_sequence = resolve, None
        return connection

    def route_message(self, connection: Any, message: Any) -> None:
        self._message = message
        try:
            if (key := self.quirks.connection_sequence_key) and key in message:
                previous, connection.last_sequence = connection.last_sequence, message[key]
                if previous not in (None, message[key] - 1):
                    raise NetworkError(f"message {message[key]} follows message {previous}")
            super().route_message(connection, message)
        except Exception as error:
            # An error would otherwise end ccxt's receive loop, and leave its watchers waiting.
            connection.reset(error)
        finally:
            self._message = None

    def notify_listeners(self, connection: Any, result: Any, message: Any) -> None:
        if connection.error or not isinstance(result, dict):
            return
        for item in (result,) if "symbol" in result else result.values():
            if isinstance(item, dict) and (listener := self.listeners.get(str(item.get("symbol")))):
                try:
                    listener(connection, item, message)
                except Exception as error:
                    connection.reset(error)
