"""Loopback servers for the REST and WebSocket formats of exchanges other than Binance.

Each serves one market. Its candles are generated, each with a volume of `VOLUME` contracts.
"""

# ruff: noqa: RUF012

import asyncio
import json
import zlib
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import count
from typing import NamedTuple

from aiohttp import web

from tests.support.exchange_server import get_now_ms, serve_handler

MINUTE_MS, HOUR_MS, DAY_MS = 60_000, 3_600_000, 86_400_000
VOLUME = 7
FUNDING_RATE = 0.0001


class MockTrade(NamedTuple):
    id: int
    time_ms: int
    price: float = 100.5
    size: float = 3


def format_time(time_ms):
    return datetime.fromtimestamp(time_ms / 1000, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def format_levels(levels, *suffix):
    return [[str(price), str(size), *suffix] for price, size in levels]


class ProtocolServer:
    """A subclass gives `build_response`, and for sockets `parse_topics` and the `push_` methods."""

    max_candles = 10**9
    funding_step_ms = 8 * HOUR_MS

    def __init__(self):
        self.listed_ms = self.funding_since_ms = 0
        self.trades = []
        self.sockets = {}
        """The last socket that subscribed to each topic."""
        self.url = self.loop = None

    def list_candles(self, step_ms, start_ms, end_ms):
        """Return the opens within both inclusive bounds, with their prices as text."""
        now_ms = get_now_ms()
        first = max(
            -(-int(start_ms) // step_ms), self.listed_ms // step_ms, now_ms // step_ms - self.max_candles + 1
        )
        indices = range(first, min(int(end_ms), now_ms) // step_ms + 1)
        return [(index * step_ms, "100", "110", "90", "101") for index in indices]

    def list_funding_times(self, start_ms, end_ms):
        start_ms = max(int(start_ms), self.funding_since_ms)
        return [
            candle[0] for candle in ProtocolServer.list_candles(self, self.funding_step_ms, start_ms, end_ms)
        ]

    def is_subscribed(self, topic):
        return topic in self.sockets and not self.sockets[topic].closed

    def push(self, topic, *messages):
        async def send():
            for message in messages:
                await self.sockets[topic].send_json(message)

        asyncio.run_coroutine_threadsafe(send(), self.loop).result()

    def close_socket(self, topic):
        asyncio.run_coroutine_threadsafe(self.sockets.pop(topic).close(), self.loop)

    async def handle_request(self, request):
        if "Upgrade" in request.headers:
            socket = web.WebSocketResponse()
            await socket.prepare(request)
            async for message in socket:
                if "subscribe" in message.data:
                    self.sockets |= dict.fromkeys(self.parse_topics(json.loads(message.data)), socket)
            return socket
        query = await request.json() if request.can_read_body else request.query
        response = self.build_response(request.path, query)
        return response if isinstance(response, web.Response) else web.json_response(response)


class Bybit(ProtocolServer):
    name, symbol, instrument = "bybit", "BTC/USD:BTC", "BYBIT:BTCUSD.P"
    topics = {"bar": "kline.60", "trade": "publicTrade", "quote": "orderbook.1", "book": "orderbook.50"}
    topics["mark_price"] = "tickers"

    def build_response(self, path, query):
        rows, category = [], query["category"]
        if path.endswith("instruments-info") and category == "inverse" and "status" not in query:
            market = {"symbol": "BTCUSD", "contractType": "InversePerpetual", "status": "Trading"}
            market |= {"baseCoin": "BTC", "quoteCoin": "USD", "settleCoin": "BTC", "deliveryTime": "0"}
            rows = [
                market
                | {"priceFilter": {"tickSize": "0.5"}, "lotSizeFilter": {"minOrderQty": "1", "qtyStep": "1"}}
            ]
        elif path.endswith("kline"):
            step_ms = DAY_MS if query["interval"] == "D" else int(query["interval"]) * MINUTE_MS
            candles = self.list_candles(step_ms, query["start"], query["end"])
            rows = [[*map(str, candle), str(VOLUME), "0.0693"] for candle in reversed(candles)]
        elif path.endswith("funding/history"):
            times = reversed(self.list_funding_times(query["startTime"], query["endTime"]))
            rows = [
                {"symbol": "BTCUSD", "fundingRate": str(FUNDING_RATE), "fundingRateTimestamp": str(time)}
                for time in times
            ]
        elif path.endswith("recent-trade"):
            rows = [
                {
                    "execId": str(id),
                    "symbol": "BTCUSD",
                    "price": str(price),
                    "size": str(size),
                    "side": "Buy",
                    "time": str(time),
                }
                for id, time, price, size in reversed(self.trades)
            ]
        elif path.endswith("open-interest"):
            rows = [{"openInterest": "900", "timestamp": str(get_now_ms() // 300_000 * 300_000)}]
        result = {"category": category, "symbol": "BTCUSD", "list": rows[: int(query.get("limit", 500))]}
        return {"retCode": 0, "retMsg": "OK", "result": result}

    def parse_topics(self, command):
        return [topic.removesuffix(".BTCUSD") for topic in command["args"]]

    def _push_data(self, kind, data, type="snapshot"):
        topic = self.topics[kind]
        self.push(topic, {"topic": f"{topic}.BTCUSD", "type": type, "ts": get_now_ms(), "data": data})

    def push_candle(self, open_ms, close):
        prices = {"open": "100", "high": "110", "low": "90", "close": str(close)}
        self._push_data(
            "bar",
            [{"start": open_ms, "interval": "60", **prices, "volume": str(VOLUME), "turnover": "0.0693"}],
        )

    def push_trade(self, trade):
        fields = {"T": trade.time_ms, "s": "BTCUSD", "S": "Buy", "v": str(trade.size), "p": str(trade.price)}
        self._push_data("trade", [fields | {"i": str(trade.id), "BT": False}])

    def push_quote(self, bid, ask):
        self._push_data(
            "quote", {"s": "BTCUSD", "b": format_levels([bid]), "a": format_levels([ask]), "u": 1}
        )

    def push_book(self, sequence, bids, asks, is_snapshot=False):
        data = {"s": "BTCUSD", "b": format_levels(bids), "a": format_levels(asks), "u": sequence}
        self._push_data("book", data, "snapshot" if is_snapshot else "delta")

    def push_mark_price(self, price):
        self._push_data("mark_price", {"symbol": "BTCUSD", "markPrice": str(price), "indexPrice": "100"})


class Okx(ProtocolServer):
    name, symbol, instrument = "okx", "BTC/USDT:USDT", "OKX:BTC-USDT-SWAP"
    topics = {"bar": "candle1H", "quote": "bbo-tbt", "book": "books", "mark_price": "mark-price"}
    _ID = {"instId": "BTC-USDT-SWAP"}
    _VOLUMES = (str(VOLUME), "0.07", "7.07", "1")

    def build_response(self, path, query):
        rows = []
        start_ms, end_ms = int(query.get("before", 0)) + 1, int(query.get("after", 2**62)) - 1
        if path.endswith("instruments") and query["instType"] == "SWAP":
            market = {
                "instType": "SWAP",
                "uly": "BTC-USDT",
                "settleCcy": "USDT",
                "ctType": "linear",
                "state": "live",
            }
            rows = [self._ID | market | {"ctVal": "0.01", "ctMult": "1", "tickSz": "0.1", "lotSz": "1"}]
        elif path.endswith("candles"):
            step_ms = {"1m": MINUTE_MS, "1H": HOUR_MS, "1Dutc": DAY_MS, "1Wutc": 7 * DAY_MS}[query["bar"]]
            candles = reversed(self.list_candles(step_ms, start_ms, end_ms))
            rows = [[*map(str, candle), *self._VOLUMES] for candle in candles]
        elif path.endswith("funding-rate-history"):
            times = reversed(self.list_funding_times(start_ms, end_ms))
            rows = [
                self._ID | {"fundingRate": "0.5", "realizedRate": str(FUNDING_RATE), "fundingTime": str(time)}
                for time in times
            ]
        elif path.endswith("trades"):
            rows = [
                self._ID
                | {"tradeId": str(id), "px": str(price), "sz": str(size), "side": "buy", "ts": str(time)}
                for id, time, price, size in reversed(self.trades)
            ]
        elif path.endswith("open-interest"):
            rows = [self._ID | {"oi": "900", "oiCcy": "9", "oiUsd": "900", "ts": str(get_now_ms())}]
        return {"code": "0", "msg": "", "data": rows[: int(query.get("limit", 100))]}

    def parse_topics(self, command):
        return [argument["channel"] for argument in command["args"]]

    def _push_data(self, topic, data, **fields):
        self.push(topic, {"arg": {"channel": topic} | self._ID, "data": [data], **fields})

    def push_candle(self, open_ms, close, topic="candle1H"):
        self._push_data(topic, [str(open_ms), "100", "110", "90", str(close), *self._VOLUMES])

    def _build_levels(self, bids, asks):
        return {
            "bids": format_levels(bids, "0", "1"),
            "asks": format_levels(asks, "0", "1"),
            "ts": str(get_now_ms()),
        }

    def push_quote(self, bid, ask):
        self._push_data("bbo-tbt", self._build_levels([bid], [ask]))

    def push_book(self, sequence, bids, asks, is_snapshot=False):
        data = self._build_levels(bids, asks) | {
            "seqId": sequence,
            "prevSeqId": -1 if is_snapshot else sequence - 1,
        }
        self._push_data("books", data, action="snapshot" if is_snapshot else "update")

    def push_mark_price(self, price):
        self._push_data(
            "mark-price", self._ID | {"instType": "SWAP", "markPx": str(price), "ts": str(get_now_ms())}
        )


class Kraken(ProtocolServer):
    name, symbol, instrument = "kraken", "BTC/USD", "KRAKEN:XXBTZUSD"
    topics = {"bar": "ohlc60", "trade": "trade", "quote": "ticker", "book": "book"}
    max_candles = 720

    def build_response(self, path, query):
        result, since_ms = {}, int(query.get("since", 0)) * 1000
        if path.endswith("AssetPairs"):
            names = {
                "altname": "XBTUSD",
                "wsname": "XBT/USD",
                "base": "XXBT",
                "quote": "ZUSD",
                "status": "online",
            }
            result = {"XXBTZUSD": names | {"pair_decimals": 1, "lot_decimals": 8, "tick_size": "0.1"}}
        elif path.endswith("OHLC"):
            candles = self.list_candles(int(query["interval"]) * MINUTE_MS, since_ms + 1, 2**62)
            result = {
                "XXBTZUSD": [[time // 1000, *prices, "100.2", str(VOLUME), 4] for time, *prices in candles]
            }
        elif path.endswith("Trades"):
            trades = [trade for trade in self.trades if trade.time_ms >= since_ms]
            rows = [
                [str(price), str(size), time / 1000, "b", "m", "", id] for id, time, price, size in trades
            ]
            result = {"XXBTZUSD": rows[:1000], "last": "0"}
        return {"error": [], "result": result}

    def parse_topics(self, command):
        return [f"{command['params']['channel']}{command['params'].get('interval', '')}"]

    def _push_data(self, topic, data, type="update"):
        message = {
            "channel": topic.rstrip("0123456789"),
            "type": type,
            "data": [{"symbol": "BTC/USD"} | data],
        }
        self.push(topic, message)

    def push_candle(self, open_ms, close, minutes=60):
        fields = {"open": 100, "high": 110, "low": 90, "close": close, "volume": VOLUME}
        self._push_data(
            f"ohlc{minutes}", fields | {"interval_begin": format_time(open_ms), "interval": minutes}
        )

    def push_trade(self, trade):
        fields = {"side": "buy", "price": trade.price, "qty": trade.size, "ord_type": "market"}
        self._push_data("trade", fields | {"trade_id": trade.id, "timestamp": format_time(trade.time_ms)})

    def push_quote(self, bid, ask):
        self._push_data("ticker", dict(zip(("bid", "bid_qty", "ask", "ask_qty"), (*bid, *ask), strict=True)))

    def push_book(self, sequence, bids, asks, is_snapshot=False):
        """There is no sequence number, so a skipped one stands for a lost update that the checksum covers."""
        if is_snapshot:
            self._bids, self._asks = {}, {}
        elif sequence != self._sequence + 1:
            self._asks[100.1] = 1
        self._bids, self._asks, self._sequence = self._bids | dict(bids), self._asks | dict(asks), sequence
        sides = sorted(self._asks.items()), sorted(self._bids.items(), reverse=True)
        levels = [level for side in sides for level in [level for level in side if level[1]][:10]]
        text = "".join(f"{round(price * 10)}{round(size * 10**8)}" for price, size in levels)
        data = {"checksum": zlib.crc32(text.encode()), "timestamp": format_time(get_now_ms())}
        for name, side in (("bids", bids), ("asks", asks)):
            data[name] = [{"price": price, "qty": size} for price, size in side]
        self._push_data("book", data, "snapshot" if is_snapshot else "update")


class Coinbase(ProtocolServer):
    name, symbol, instrument = "coinbase", "BTC/USD", "COINBASE:BTC-USD"
    topics = {"trade": "market_trades", "quote": "ticker", "book": "level2"}
    _ID = {"product_id": "BTC-USD"}

    def __init__(self):
        super().__init__()
        self._message_numbers = count()

    def build_response(self, path, query):
        start_ms, end_ms = (int(query.get(name, 0)) * 1000 for name in ("start", "end"))
        if path.endswith("products") and "product_type" not in query:
            names = {"base_currency_id": "BTC", "quote_currency_id": "USD", "product_type": "SPOT"}
            return {"products": [self._ID | names | {"base_increment": "0.001", "price_increment": "0.1"}]}
        if path.endswith("candles"):
            step_ms = {"ONE_MINUTE": MINUTE_MS, "ONE_HOUR": HOUR_MS, "ONE_DAY": DAY_MS}[query["granularity"]]
            candles = [
                {
                    "start": str(time // 1000),
                    "open": open,
                    "high": high,
                    "low": low,
                    "close": close,
                    "volume": str(VOLUME),
                }
                for time, open, high, low, close in self.list_candles(step_ms, start_ms, end_ms)
            ]
            return {"candles": candles[::-1]}
        if path.endswith("ticker"):
            trades = [trade for trade in reversed(self.trades) if start_ms <= trade.time_ms <= end_ms]
            return {"trades": list(map(self._format_trade, trades[: min(int(query["limit"]), 100)]))}
        return {}

    def _format_trade(self, trade):
        fields = {
            "trade_id": str(trade.id),
            "price": str(trade.price),
            "size": str(trade.size),
            "side": "BUY",
        }
        return self._ID | fields | {"time": format_time(trade.time_ms)}

    def parse_topics(self, command):
        return [command["channel"]]

    def _push_event(self, topic, number, **event):
        header = {"channel": topic.replace("level2", "l2_data"), "timestamp": format_time(get_now_ms())}
        self.push(topic, header | {"sequence_num": number, "events": [{"type": "update"} | event]})

    def push_trade(self, trade):
        self._push_event("market_trades", 0, trades=[self._format_trade(trade)])

    def push_quote(self, bid, ask):
        names = ("best_bid", "best_bid_quantity", "best_ask", "best_ask_quantity")
        ticker = (
            self._ID
            | {"type": "ticker", "price": "100"}
            | dict(zip(names, map(str, (*bid, *ask)), strict=True))
        )
        self._push_event("ticker", next(self._message_numbers), tickers=[ticker])

    def push_book(self, sequence, bids, asks, is_snapshot=False):
        updates = [
            {"side": side, "price_level": str(price), "new_quantity": str(size)}
            for side, levels in (("bid", bids), ("offer", asks))
            for price, size in levels
        ]
        self._push_event(
            "level2", sequence, type="snapshot" if is_snapshot else "update", updates=updates, **self._ID
        )


class Hyperliquid(ProtocolServer):
    name, symbol, instrument = "hyperliquid", "BTC/USDC:USDC", "HYPERLIQUID:BTCUSDC.P"
    topics = {
        "bar": "candle",
        "trade": "trades",
        "quote": "bbo",
        "book": "l2Book",
        "mark_price": "activeAssetCtx",
    }
    max_candles, funding_step_ms = 5_000, HOUR_MS
    _CONTEXT = {"markPx": "100", "midPx": "100", "oraclePx": "100", "openInterest": "900"}
    _SPOT = {
        "tokens": [
            {"name": name, "index": index, "szDecimals": 2} for index, name in enumerate(("USDC", "HYPE"))
        ],
        "universe": [{"name": "@107", "index": 107, "tokens": [1, 0]}],
    }

    def build_response(self, path, query):
        match query["type"]:
            case "metaAndAssetCtxs":
                return [{"universe": [{"name": "BTC", "szDecimals": 5, "maxLeverage": 40}]}, [self._CONTEXT]]
            case "spotMeta":
                return self._SPOT
            case "spotMetaAndAssetCtxs":
                return [self._SPOT, []]
            case "candleSnapshot":
                interval, start_ms, end_ms = (
                    query["req"][name] for name in ("interval", "startTime", "endTime")
                )
                step_ms = {"1m": MINUTE_MS, "1h": HOUR_MS, "1d": DAY_MS}[interval]
                return [
                    self._format_candle(candle, interval)
                    for candle in self.list_candles(step_ms, start_ms, end_ms)
                ]
            case "fundingHistory":
                times = self.list_funding_times(query["startTime"], query["endTime"])[:500]
                return [{"coin": "BTC", "fundingRate": str(FUNDING_RATE), "time": time} for time in times]
            case "recentTrades":
                return list(map(self._format_trade, self.trades[:-11:-1]))
        return [None]

    def _format_candle(self, candle, interval):
        return dict(zip("tohlc", candle, strict=True)) | {"s": "BTC", "i": interval, "v": str(VOLUME), "n": 4}

    def _format_trade(self, trade):
        fields = {"px": str(trade.price), "sz": str(trade.size), "time": trade.time_ms, "tid": trade.id}
        return {"coin": "BTC", "side": "B"} | fields

    def _format_levels(self, levels):
        return [{"px": str(price), "sz": str(size), "n": 1} for price, size in levels]

    def parse_topics(self, command):
        return [command["subscription"]["type"]]

    def _push_data(self, topic, data):
        self.push(topic, {"channel": topic, "data": data})

    def push_candle(self, open_ms, close):
        self._push_data("candle", self._format_candle((open_ms, "100", "110", "90", str(close)), "1h"))

    def push_trade(self, trade):
        self._push_data("trades", [self._format_trade(trade)])

    def push_quote(self, bid, ask):
        self._push_data("bbo", {"coin": "BTC", "time": get_now_ms(), "bbo": self._format_levels([bid, ask])})

    def push_book(self, sequence, bids, asks, is_snapshot):
        levels = [self._format_levels(bids), self._format_levels(asks)]
        self._push_data("l2Book", {"coin": "BTC", "time": get_now_ms(), "levels": levels})

    def push_mark_price(self, price):
        self._push_data("activeAssetCtx", {"coin": "BTC", "ctx": self._CONTEXT | {"markPx": str(price)}})


class Gate(ProtocolServer):
    name, symbol = "gate", "BTC/USDT:USDT"
    max_candles = 10_000

    def build_response(self, path, query):
        if path.endswith("futures/usdt/contracts"):
            return [
                {
                    "name": "BTC_USDT",
                    "type": "direct",
                    "quanto_multiplier": "0.0001",
                    "order_price_round": "0.1",
                }
            ]
        if path.endswith("candlesticks"):
            step_ms = {"1m": MINUTE_MS, "1h": HOUR_MS, "1d": DAY_MS}[query["interval"]]
            start_ms, end_ms = int(query["from"]) * 1000, int(query["to"]) * 1000
            if start_ms < get_now_ms() - self.max_candles * step_ms:
                return web.json_response(
                    {"label": "INVALID_PARAM_VALUE", "message": "too long ago"}, status=400
                )
            candles = self.list_candles(step_ms, start_ms, end_ms)
            return [
                dict(zip("ohlc", prices, strict=True)) | {"t": time // 1000, "v": VOLUME}
                for time, *prices in candles
            ]
        return []


class Bitget(ProtocolServer):
    name, symbol = "bitget", "BTC/USDT:USDT"

    def build_response(self, path, query):
        rows = []
        if path.endswith("contracts") and query["productType"] == "USDT-FUTURES":
            market = {"symbol": "BTCUSDT", "baseCoin": "BTC", "quoteCoin": "USDT", "symbolType": "perpetual"}
            rows = [
                market
                | {
                    "supportMarginCoins": ["USDT"],
                    "pricePlace": "1",
                    "priceEndStep": "1",
                    "volumePlace": "3",
                    "sizeMultiplier": "0.001",
                }
            ]
        elif path.endswith("history-fund-rate"):
            size, number = int(query.get("pageSize", 20)), int(query.get("pageNo", 1))
            times = self.list_funding_times(0, 2**62)[::-1][(number - 1) * size : number * size]
            rows = [
                {"symbol": "BTCUSDT", "fundingRate": str(FUNDING_RATE), "fundingTime": str(time)}
                for time in times
            ]
        return {"code": "00000", "msg": "success", "data": rows}


class Deribit(ProtocolServer):
    name, symbol = "deribit", "BTC/USD:BTC"
    funding_step_ms = HOUR_MS

    def build_response(self, path, query):
        result, bounds = [], (query.get("start_timestamp"), query.get("end_timestamp"))
        if path.endswith("get_instruments"):
            market = {"instrument_name": "BTC-PERPETUAL", "kind": "future", "settlement_period": "perpetual"}
            market |= {
                "base_currency": "BTC",
                "counter_currency": "USD",
                "quote_currency": "USD",
                "settlement_currency": "BTC",
            }
            result = [
                market
                | {
                    "instrument_type": "reversed",
                    "contract_size": 10,
                    "min_trade_amount": 10,
                    "tick_size": 0.5,
                }
            ]
        elif path.endswith("chart_data"):
            candles = self.list_candles(HOUR_MS, *bounds)
            result = dict(
                zip(("ticks", "open", "high", "low", "close"), zip(*candles, strict=True), strict=False)
            )
            result |= {"volume": [0.693] * len(candles), "cost": [10 * VOLUME] * len(candles)}
        elif path.endswith("funding_rate_history"):
            rates = {"interest_1h": FUNDING_RATE, "interest_8h": 8 * FUNDING_RATE}
            result = [{"timestamp": time} | rates for time in self.list_funding_times(*bounds)]
        elif "trades" in path:
            trades = [
                {
                    "trade_id": str(id),
                    "timestamp": time,
                    "price": price,
                    "amount": 10 * size,
                    "direction": "buy",
                }
                for id, time, price, size in self.trades
                if int(bounds[0]) <= time <= int(bounds[1] or 2**62)
            ]
            result = {"trades": [trade | {"instrument_name": "BTC-PERPETUAL"} for trade in trades]}
        return {"jsonrpc": "2.0", "result": result}


class Kucoin(ProtocolServer):
    name, symbol, instrument = "kucoin", "BTC/USDT", "KUCOIN:BTC-USDT"
    topics = {"trade": "/market/match:BTC-USDT"}

    def build_response(self, path, query):
        data = []
        if path.endswith("symbols"):
            data = [
                {"symbol": "BTC-USDT", "baseCurrency": "BTC", "quoteCurrency": "USDT", "enableTrading": True}
            ]
        elif path.endswith("contracts/active"):
            market = {
                "symbol": "XBTUSDTM",
                "baseCurrency": "XBT",
                "quoteCurrency": "USDT",
                "settleCurrency": "USDT",
            }
            data = [
                market | {"multiplier": 0.001, "isInverse": False, "status": "Open", "nextFundingRateTime": 1}
            ]
        elif path.endswith("kline/query"):
            data = [[*candle, VOLUME] for candle in self.list_candles(HOUR_MS, query["from"], query["to"])]
        elif path.endswith("bullet-public"):
            server = {"endpoint": f"{self.url.replace('http', 'ws')}/socket", "pingInterval": 18_000}
            data = {"token": "public", "instanceServers": [server]}
        elif path.endswith("histories"):
            data = list(map(self._format_trade, self.trades))
        return {"code": "200000", "data": data}

    def _format_trade(self, trade):
        fields = {"sequence": str(trade.id), "price": str(trade.price), "size": str(trade.size)}
        return fields | {"side": "buy", "time": trade.time_ms * 10**6 + 400_000}

    def parse_topics(self, command):
        return [command["topic"]]

    def push_trade(self, trade):
        topic = self.topics["trade"]
        data = self._format_trade(trade) | {"symbol": "BTC-USDT", "type": "match", "tradeId": f"t{trade.id}"}
        self.push(topic, {"type": "message", "topic": topic, "subject": "trade.l3match", "data": data})


@contextmanager
def serve_protocol(server_class):
    server = server_class()
    with serve_handler(server.handle_request) as (server.url, server.loop):
        yield server
