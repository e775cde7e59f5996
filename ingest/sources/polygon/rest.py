"""Polygon's REST API: its pagination, and the bars of one ticker."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import batched
from typing import Annotated
from urllib.parse import quote, urlencode, urlsplit

import msgspec
import numpy as np
import polars as pl

from ingest.backfill import Fetched, Fetcher, Series, Span, VendorError
from ingest.backfill.http import MAX_RESPONSE_BYTES, HttpClient, validate_secret, validate_size
from ingest.backfill.series import get_day_span, split_by_session_day
from ingest.delivery import Delivery
from ingest.parsing.availability import POLYGON_DAY_END_NS
from ingest.sources.polygon.common import OPTIONS, SOURCE, STOCKS, get_env_setting, parse_ticker
from replay.calendars import Calendar, load_calendar
from replay.errors import InputError
from replay.parsing.json_decoding import JsonError, decode_json
from replay.timeframes import parse_timeframe
from replay.times import HOUR, LATEST, MINUTE, to_text

ENDPOINT = "https://api.massive.com"
MAX_PAGES = 10_000
MAX_ROWS = 250_000
"""Limits all pages of one request. The pieces of a series have far fewer rows."""

_DELAY_NS = 15 * MINUTE
"""The data delay of most subscriptions. A bar that closed more recently may be incomplete."""
_DAILY = parse_timeframe("1d")
_UNITS = {"s": ("second", 1), "m": ("minute", 40), "h": ("hour", 40), "d": ("day", 2_500)}
"""The vendor's name for each timeframe unit, and the number of sessions per download."""


class _ResultPage(msgspec.Struct):
    status: str = "OK"
    results: list[msgspec.Raw] | None = None
    next_url: str | None = None
    error: str = ""
    message: str = ""
    adjusted: bool = False


def create_client(endpoint: str | None = None, key: str | None = None) -> HttpClient:
    """Return a client. `endpoint` defaults to POLYGON_ENDPOINT, and `key` to POLYGON_API_KEY."""
    key = validate_secret(key or get_env_setting("API_KEY"), "POLYGON_API_KEY")
    endpoint = endpoint or get_env_setting("ENDPOINT") or ENDPOINT
    return HttpClient(endpoint, lambda url: {"Authorization": f"Bearer {key}"}, [key])


@dataclass(frozen=True, kw_only=True)
class RestSeries(Series):
    client: HttpClient = field(kw_only=False)
    source: str = SOURCE
    venue: str = STOCKS

    def parse_response[T](self, path: str, body: bytes, response_type: type[T]) -> T:
        try:
            return decode_json(body, response_type)
        except JsonError as error:
            message = f"{path} gave a reply that cannot be read: {error}"
            raise VendorError(self.client.mask_secrets(message)) from None

    def fetch_all_pages[Row](
        self, path: str, query: Mapping[str, object], record_type: type[Row], fetcher: Fetcher
    ) -> list[Row]:
        """Return the valid records of all pages. An empty page may still link to a next one."""
        parameters = {name: value for name, value in query.items() if value is not None}
        target, visited, rows = f"{quote(path, safe='/:')}?{urlencode(parameters)}", set[str](), list[Row]()
        size, decoder = 0, msgspec.json.Decoder(record_type)
        while target not in visited and len(visited) < MAX_PAGES:
            visited.add(target)
            body = self.client.get(target, fetcher)
            validate_size(MAX_RESPONSE_BYTES, f"{path}, with all its pages,", size := size + len(body))
            page = self.parse_response(path, body, _ResultPage)
            if page.status not in ("OK", "DELAYED"):
                message = f"{path}: {page.status} {page.error or page.message}"
                raise VendorError(self.client.mask_secrets(message)[:300])
            if page.adjusted:
                raise VendorError(f"{path} gave adjusted prices, although raw ones were requested")
            if len(rows) + len(fetcher.rejected_rows) + len(records := page.results or ()) > MAX_ROWS:
                raise VendorError(f"{path} gave more than the limit of {MAX_ROWS:,} rows")
            for record in records:
                try:
                    rows.append(decoder.decode(record))
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    texts = (
                        bytes(record).decode(errors="replace"),
                        f"{path}: a record cannot be read: {error}",
                    )
                    fetcher.reject_row(*map(self.client.mask_secrets, texts))
            if not page.next_url:
                return rows
            target = _strip_host(page.next_url, path)
        raise VendorError(f"the pages of {path} never end")


def _strip_host(link: str, path: str) -> str:
    """Return the path and query of `link`, so that the API key is never sent to a host from a response."""
    try:
        parts = urlsplit(link)
    except ValueError:
        raise VendorError(f"{path} gave a next_url that is no URL") from None
    return quote(f"/{parts.path.lstrip('/')}?{parts.query}", safe="/?:=&%+,")


def format_date(ts: int) -> str:
    """Return the date of `ts` in New York."""
    return to_text(get_day_span(ts, load_calendar("XNYS")).start)[:10]


def format_ceiling_date(ts: int) -> str:
    """Return the first date that begins in New York at or after `ts`."""
    return to_text(get_day_span(ts - 1, load_calendar("XNYS")).end)[:10]


def build_bar_series(client: HttpClient, tickers: Iterable[str], timeframes: Iterable[str]) -> list[Series]:
    periods = [parse_timeframe(name) for name in timeframes]
    for period in periods:
        # The vendor aligns other timeframes to the start of each request, and weeks to Sunday.
        if period.name != "1d" and HOUR % period.ns:
            advice = f"`ingest aggregate` makes {period.name}"
            raise InputError(f"fetch 1d bars or a length that divides an hour; {advice}")
    return [
        _BarSeries(client, kind="bar", venue=venue, symbol=symbol, timeframe=period.name)
        for venue, symbol in map(parse_ticker, tickers)
        for period in periods
    ]


_Count = Annotated[int, msgspec.Meta(ge=0, le=LATEST // 10**6)]


class _BarRecord(msgspec.Struct, gc=False):
    t: _Count
    o: float
    h: float
    l: float  # noqa: E741
    c: float
    v: float | None = None
    n: _Count | None = None


_BAR_SCHEMA = {"ts": pl.Int64} | dict.fromkeys(["open", "high", "low", "close", "volume"], pl.Float64)
_BAR_SCHEMA["trades"] = pl.Int64


class _BarSeries(RestSeries):
    def pieces(self, span: Span, calendar: Calendar) -> Iterable[Span]:
        session_count = _UNITS[parse_timeframe(self.timeframe).unit][1]
        groups = batched(
            split_by_session_day(span, calendar, self.timeframe != "1d"), session_count, strict=False
        )
        return (Span(days[0].start, days[-1].end) for days in groups)

    def complete_until(self, now: int) -> int:
        return now - _DELAY_NS - min(parse_timeframe(self.timeframe).ns, POLYGON_DAY_END_NS)

    def fetch(self, span: Span, fetcher: Fetcher) -> Fetched:
        period = parse_timeframe(self.timeframe)
        ticker = f"O:{self.symbol}" if self.venue == OPTIONS else self.symbol
        # The vendor may file an evening's bars under their trade date, which is the next.
        last_ts = span.end - 1
        trade_date_end = load_calendar("XNYS").compute_buckets(np.array([last_ts]), _DAILY, extended=True)[1]
        last_ts = max(last_ts, int(trade_date_end[0]) - 1) if period.is_intraday else last_ts
        dates = f"{format_date(span.start)}/{format_date(last_ts)}"
        path = f"/v2/aggs/ticker/{ticker}/range/{period.count}/{_UNITS[period.unit][0]}/{dates}"
        query = {"adjusted": "false", "sort": "asc", "limit": 50_000}
        bars = self.fetch_all_pages(path, query, _BarRecord, fetcher)
        constants = {"instrument": pl.lit(self.instrument), "timeframe": pl.lit(period.name)}
        frame = pl.DataFrame(list(map(msgspec.structs.astuple, bars)), _BAR_SCHEMA, orient="row")
        frame = frame.with_columns(pl.col("ts") * 10**6, **constants)
        frame = frame.filter(pl.col("ts") < self.complete_until(fetcher.now))
        return Fetched(lambda: [Delivery("bar", frame, path, SOURCE)])
