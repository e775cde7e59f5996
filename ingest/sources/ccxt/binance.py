"""Restores the fields that ccxt drops from Binance's responses, so that they match Binance's archive."""

from typing import TYPE_CHECKING, Any

VENUES = {"linear": "BINANCEUSDM", "inverse": "BINANCECOINM"}
"""The venues of the futures markets that the ccxt id `binance` also lists."""

_MICROSECONDS = "MICROSECOND"

if TYPE_CHECKING:
    _Client = Any
else:
    _Client = object


class BinanceMixin(_Client):  # type: ignore[misc]
    """Adds the quote volume, the trade count and the closed flag to candles. Method names are ccxt's."""

    def describe(self) -> Any:
        # The REST API returns only aggregated trades, so the socket must subscribe to those too.
        options = {"watchTrades": {"name": "aggTrade"}}
        return self.deep_extend(super().describe(), {"options": options, "streaming": {"keepAlive": 20_000}})

    def parse_ohlcv(self, ohlcv: Any, market: Any = None) -> list[Any]:
        quote_volume = None if market["inverse"] else self.safe_number(ohlcv, 7)
        return [*super().parse_ohlcv(ohlcv, market), quote_volume, self.safe_integer(ohlcv, 8), None]

    def handle_ohlcv(self, client: Any, message: Any) -> None:
        super().handle_ohlcv(client, message)
        kline = message["k"]
        market = self.safe_market(kline["s"], None, None, "spot" if self.is_spot_url(client) else "contract")
        quote_volume = None if market["inverse"] else self.safe_number(kline, "q")
        candles = self.ohlcvs[market["symbol"]][self.find_timeframe(kline["i"])]
        candle = self.restore_volume(candles.hashmap[kline["t"]], kline, market)
        candle += [quote_volume, self.safe_integer(kline, "n"), kline["x"]]

    # ccxt applies the updates that arrived before the REST snapshot at once, and resolves only their result.
    def handle_order_book_message(self, client: Any, message: Any, book: Any) -> Any:
        book["timestamp"] = message["E"]
        self.notify_listeners(client, book, None)
        super().handle_order_book_message(client, message, book)
        self.notify_listeners(client, book, message)
        return book

    # The archive has spot trades in microseconds, and `ts` is part of a trade's primary key.
    def sign(self, path: str, api: Any, *rest: Any, **kwargs: Any) -> Any:
        request = super().sign(path, api, *rest, **kwargs)
        if (self.id, api, path) == ("binance", ["public"], "aggTrades"):
            request["headers"] = (request["headers"] or {}) | {"X-MBX-TIME-UNIT": _MICROSECONDS}
        return request

    def stream(self, type: str, subscription: str, *rest: Any) -> str:
        name: str = super().stream(type, subscription, *rest)
        is_spot_trades = (self.id, type) == ("binance", "spot") and subscription.startswith("multipleTrades")
        return f"{name}?timeUnit={_MICROSECONDS}" if is_spot_trades else name
