"""A loopback server for Binance's REST and WebSocket formats, which some other exchanges use too."""

import asyncio
import json
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from email.utils import formatdate

from aiohttp import web

STEP_MS = {"1s": 1_000, "1m": 60_000, "1h": 3_600_000, "1d": 86_400_000, "1M": 28 * 86_400_000}


def get_now_ms():
    return time.time_ns() // 10**6


@contextmanager
def serve_handler(handler):
    """Serve every path with an aiohttp `handler` in a thread. Yield the URL and the thread's event loop."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def start():
        runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.05)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    runner = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", loop
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def select_oldest_page(rows, start, end, limit):
    """Select a page from (time, row) pairs as Binance does."""
    return [pair for pair in rows if start <= pair[0] <= end][:limit]


def make_kline(open_ms, close=100.0, interval="1m"):
    last_ms = open_ms + STEP_MS[interval] - 1
    return [open_ms, "100.0", "9000.0", "1.0", str(close), "2.5", last_ms, "250.25", 7, "1.0", "100.0", "0"]


def make_agg_trade(number, time_us, price=100.0):
    fills = {"f": 3 * number, "l": 3 * number + 2}
    return {"a": number, "p": str(price), "q": "0.5", **fills, "T": time_us, "m": number % 2 == 0, "M": True}


class MockExchange:
    """Series are keyed by the API (api for spot, fapi or dapi for futures) and the market's id."""

    def __init__(self):
        self.klines = defaultdict(dict)
        self.funding = defaultdict(dict)
        self.trades = defaultdict(list)
        self.tick_size = "0.01"
        self.select_page = select_oldest_page
        self.page_size = 1_000
        self.intercept = lambda request: None
        """May return a response, or a coroutine for one, that replaces the normal one."""
        self.clock_lag_seconds = 0
        self.accepts_sockets = True
        self.requests = []
        self.subscriptions = []
        self.url = self.loop = None

    def add_klines(self, rows, symbol="BTCUSDT", api="api", interval="1m"):
        series = self.klines[api, symbol, interval] | {int(row[0]): row for row in rows}
        self.klines[api, symbol, interval] = dict(sorted(series.items()))

    def list_queries(self, path_suffix):
        return [request.query for request in self.requests if request.path.endswith(path_suffix)]

    def is_subscribed(self, stream):
        return any(name == stream and not socket.closed for name, socket, _ in self.subscriptions)

    def push_kline(self, row, closed, symbol="BTCUSDT", interval="1m"):
        fields = dict(zip("tohlcvTqnVQB", row, strict=True)) | {"s": symbol, "i": interval, "x": closed}
        message = {"e": "kline", "E": get_now_ms(), "s": symbol, "k": fields}
        self._push_messages(f"{symbol.lower()}@kline_{interval}", lambda request: [message])

    def push_trades(self, trades, symbol="BTCUSDT"):
        def build_messages(request):
            is_microseconds = request.query.get("timeUnit") == "MICROSECOND"
            return [
                {"e": "aggTrade", "E": get_now_ms(), "s": symbol} | _with_time_unit(row, is_microseconds)
                for row in trades
            ]

        self._push_messages(f"{symbol.lower()}@aggTrade", build_messages)

    def push_json(self, stream, messages):
        self._push_messages(stream, lambda request: messages)

    def drop_sockets(self):
        dropped, self.subscriptions = self.subscriptions, []
        for _, _, request in dropped:
            self.loop.call_soon_threadsafe(lambda request=request: request.protocol.force_close())

    def _push_messages(self, stream, messages):
        async def send():
            for name, socket, request in self.subscriptions:
                for message in messages(request) if name == stream and not socket.closed else ():
                    await socket.send_json(message)

        asyncio.run_coroutine_threadsafe(send(), self.loop).result()

    async def handle_request(self, request):
        if "Upgrade" in request.headers:
            return await self._handle_socket(request) if self.accepts_sockets else web.Response(status=503)
        self.requests.append(request)
        response = self.intercept(request)
        if asyncio.iscoroutine(response):
            response = await response
        if response is None:
            response = web.json_response(self._build_response(request))
        response.headers["Date"] = formatdate(time.time() - self.clock_lag_seconds, usegmt=True)
        return response

    async def _handle_socket(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            command = json.loads(message.data)
            await socket.send_json({"result": None, "id": command.get("id")})
            self.subscriptions += [(stream, socket, request) for stream in command["params"]]
        return socket

    def _build_response(self, request):
        _, api, *_, resource = request.path.split("/")
        api, query = api.replace("openapi", "api"), request.query
        if resource == "exchangeInfo":
            return {"symbols": [self._build_market(api, base) for base in ("BTC", "ETH", "NEW")]}
        symbol = query["symbol"]
        limit = min(int(query.get("limit", 100)), self.page_size)
        if resource == "klines":
            rows = [
                pair
                for pair in self.klines[api, symbol, query["interval"]].items()
                if pair[0] <= get_now_ms()
            ]
        elif resource == "fundingRate":
            rows = [
                (time, {"symbol": symbol, "fundingTime": time, "fundingRate": str(rate), "markPrice": ""})
                for time, rate in sorted(self.funding[api, symbol].items())
            ]
        elif resource == "trades":
            return [
                {"price": row["p"], "qty": row["q"], "time": row["T"] // 1000, "id": row["a"]}
                for row in self.trades[api, symbol][-limit:]
            ]
        else:
            is_microseconds = request.headers.get("X-MBX-TIME-UNIT") == "MICROSECOND"
            rows = [
                (row["T"] // 1000, _with_time_unit(row, is_microseconds))
                for row in self.trades[api, symbol]
                if row["a"] >= int(query.get("fromId", 0))
            ]
        start, end = int(query.get("startTime", 0)), int(query.get("endTime", 2**62))
        return [row for _, row in self.select_page(rows, start, end, limit)]

    def _build_market(self, api, base):
        quote = "USD" if api == "dapi" else "USDT"
        filters = [
            {"filterType": "PRICE_FILTER", "tickSize": self.tick_size},
            {"filterType": "LOT_SIZE", "stepSize": "0.001"},
        ]
        market = {"symbol": base + quote, "status": "TRADING", "baseAsset": base, "quoteAsset": quote}
        perpetual = {"contractType": "PERPETUAL", "deliveryDate": 4133404800000, "marginAsset": quote}
        inverse = {"symbol": f"{base}USD_PERP", "marginAsset": base, "contractSize": 100}
        return (
            market | {"filters": filters} | {"api": {}, "fapi": perpetual, "dapi": perpetual | inverse}[api]
        )


def _with_time_unit(trade, is_microseconds):
    return trade if is_microseconds else trade | {"T": trade["T"] // 1000}


@contextmanager
def serve_exchange():
    exchange = MockExchange()
    with serve_handler(exchange.handle_request) as (exchange.url, exchange.loop):
        yield exchange
