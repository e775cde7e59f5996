"""Loopback servers for all vendors, with sample data for the manual's commands."""

import json
import re
from contextlib import contextmanager
from datetime import date

from replay.times import to_ns
from tests.support.binance_archive import BinanceArchive
from tests.support.exchange_server import make_agg_trade, make_kline, serve_exchange
from tests.support.polygon_server import make_aggregate_row, serve_flat_files, serve_rest_api
from tests.support.web_server import MockResponse, WebServer

FIGURE = {"end": "2022-12-31", "val": 5, "filed": "2023-02-01", "form": "10-K", "accn": "1"}
COMPANYFACTS = json.dumps({"cik": 1, "facts": {"us-gaap": {"Assets": {"units": {"USD": [FIGURE]}}}}}).encode()


def to_ms(time):
    return to_ns(time) // 10**6


class GeneratedArchive(BinanceArchive):
    """Generates any requested file, with the first bar or settlement of its period."""

    def handle_request(self, request):
        pattern = r"/data/(.+)/(?:monthly|daily)/.+/(\w+)-(\w+)-([\d-]+)\.zip"
        market, symbol, data, period = re.match(pattern, request.path).groups()
        if request.path not in self.files:
            start = to_ms(f"{period}-01"[:10])
            rows = (
                ["calc_time,funding_interval_hours,last_funding_rate", f"{start},8,0.0001"]
                if data == "fundingRate"
                else [",".join(map(str, make_kline(start, interval=data)))]
            )
            self.publish_file(period, rows, symbol, data, market)
        return super().handle_request(request)


class MockEdgar(WebServer):
    def handle_request(self, request):
        tickers = {"0": {"cik_str": 1, "ticker": "AAPL"}, "1": {"cik_str": 2, "ticker": "BRK-B"}}
        return MockResponse(COMPANYFACTS if "companyfacts" in request.path else json.dumps(tickers).encode())


class BlockingProxy(WebServer):
    """Rejects requests for other hosts, in case a client has an endpoint that is not overridden."""

    def handle_request(self, request):
        return MockResponse(b"the tests reach no other host", 403)


def load_polygon_samples(flat, rest):
    for day in (date(2024, 1, number) for number in range(2, 32)):
        if day.weekday() < 5:
            flat.publish_day(str(day), [make_aggregate_row("AAPL", str(day))])
            flat.publish_day(
                str(day), [make_aggregate_row("AAPL", f"{day}T09:30")], "us_stocks_sip/minute_aggs_v1"
            )
    split = {"ticker": "AAPL", "execution_date": "2024-01-10", "split_from": 1, "split_to": 2}
    dividend = {"ticker": "AAPL", "ex_dividend_date": "2024-01-17", "cash_amount": 0.2}
    rest.tables["/stocks/v1/splits"], rest.tables["/stocks/v1/dividends"] = [split], [dividend]
    rest.tables["/v3/reference/tickers"] = [{"ticker": "AAPL", "active": True, "type": "CS"}]


def load_exchange_samples(exchange):
    # A live feed starts at the exchange's present, so with this it need not wait for a minute to end.
    exchange.clock_lag_seconds = 120
    start = to_ms("2024-01-01")
    for api in ("api", "fapi"):
        for symbol in ("BTCUSDT", "ETHUSDT"):
            for interval in ("1m", "1h", "1d"):
                exchange.add_klines([make_kline(start, interval=interval)], symbol, api, interval)
            exchange.funding[api, symbol][start] = 0.0001
            exchange.trades[api, symbol] = [make_agg_trade(1, to_ms("2025-06-02T14:30") * 1000)]


@contextmanager
def serve_vendors(monkeypatch):
    """Serve all vendors, and set their endpoint variables. Yield the exchange and the archive."""
    with (
        serve_flat_files(monkeypatch) as flat,
        serve_rest_api(monkeypatch) as rest,
        serve_exchange() as exchange,
        GeneratedArchive().run_in_thread() as archive,
        MockEdgar().run_in_thread() as edgar,
        BlockingProxy().run_in_thread() as proxy,
    ):
        load_polygon_samples(flat, rest)
        load_exchange_samples(exchange)
        monkeypatch.setenv("REPLAY_CCXT_ENDPOINT", exchange.url)
        monkeypatch.setenv("BINANCE_ARCHIVE_ENDPOINT", archive.url)
        monkeypatch.setenv("REPLAY_SEC_ENDPOINT", edgar.url)
        for name, value in (("http_proxy", proxy.url), ("https_proxy", proxy.url), ("no_proxy", "127.0.0.1")):
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        yield exchange, archive
