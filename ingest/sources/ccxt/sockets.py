"""Converts the WebSocket messages of one series to finished rows."""

from collections.abc import AsyncIterator, Callable
from itertools import pairwise
from typing import Any

from ingest.sources.ccxt.binance import BinanceMixin
from ingest.sources.ccxt.channels import BarChannel, Channel, Row, TradeChannel
from ingest.sources.ccxt.client import Exchange, UnsupportedError, wrap_vendor_errors
from ingest.sources.ccxt.quirks import MILLISECOND
from replay.times import to_text

type Watch = Callable[[], AsyncIterator[list[Row]]]
"""Yields a list of rows, possibly empty, for each message until the connection fails.

A message that arrives while no caller awaits is delivered only with the next, so the consumer must not block.
"""

_MAX_BURST_TRADES = 20_000


def create_watch(channel: Channel, exchange: Exchange) -> Watch | None:
    """Return a `Watch` for `channel` through the client `exchange`, or None if it has no usable socket."""
    if isinstance(channel, BarChannel) and exchange.has.get("watchOHLCV"):
        return lambda: _watch_closed_bars(channel, exchange)
    if (
        isinstance(channel, TradeChannel)
        and exchange.has.get("watchTrades")
        and exchange.quirks.has_trade_socket
    ):
        return lambda: _watch_trades(channel, exchange)
    return None


async def _watch_closed_bars(channel: BarChannel, exchange: Exchange) -> AsyncIterator[list[Row]]:
    symbol = channel.market.symbol
    # Discard the candle that was forming at the last disconnect, or it would appear closed.
    exchange.ohlcvs.get(symbol, {}).pop(channel.interval, None)
    forming: list[Any] = []
    while True:
        with wrap_vendor_errors():
            candles = [list(candle) for candle in await exchange.watch_ohlcv(symbol, channel.interval)]
            if isinstance(exchange, BinanceMixin):
                closed = [candle for candle in candles if candle[-1]]
                # ccxt reports an update of an older candle as one of the newest cached candle.
                exchange.ohlcvs[symbol][channel.interval].clear()
            else:
                by_time = {candle[0]: candle for candle in (*forming, *candles)}
                ordered = [by_time[time] for time in sorted(by_time)]
                closed, forming = _select_closed(channel, ordered), ordered[-1:]
        yield channel.parse_rows(closed)


def _select_closed(channel: BarChannel, candles: list[Any]) -> list[Any]:
    """Return the `candles` at whose close the next one opens, which shows their length. Others are polled.

    Raise `UnsupportedError` for a candle off the series' grid, such as a day in another time zone.
    """
    opens = [int(candle[0]) * MILLISECOND for candle in candles]
    for ts in opens if len(opens) > 1 else ():
        if not channel.is_on_grid(ts):
            raise UnsupportedError(
                f"its candle at {to_text(ts)} is not on the UTC grid of {channel.timeframe}"
            )
    pairs = zip(candles, pairwise(opens), strict=False)
    return [candle for candle, (ts, next_ts) in pairs if channel.compute_close(ts) == next_ts]


async def _watch_trades(channel: TradeChannel, exchange: Exchange) -> AsyncIterator[list[Row]]:
    symbol = channel.market.symbol
    exchange.options["tradesLimit"] = _MAX_BURST_TRADES
    while True:
        with wrap_vendor_errors():
            trades = list(await exchange.watch_trades(symbol, params={}))
            exchange.trades.get(symbol, []).clear()
        yield channel.parse_rows(trades)
