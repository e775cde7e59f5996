"""Creates ccxt clients that filter no rows out of a response, and translates ccxt's errors."""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import ccxt
lazy from ccxt import async_support, pro

from ingest.backfill import TransientError, VendorError
from ingest.backfill.fetcher import RateLimiter
from ingest.backfill.http import parse_retry_after
from ingest.sources.ccxt.binance import BinanceMixin
from ingest.sources.ccxt.quirks import Quirks, get_quirks
from ingest.sources.ccxt.response_limits import BlockingLimitMixin, StreamingLimitMixin
from replay.errors import InputError, ReplayError, format_hint, sanitize_line
from replay.times import SECOND

type Exchange = Any
"""An instance of one of ccxt's classes, which carry no usable types."""

_MAX_MESSAGE_LENGTH = 300


class UnsupportedError(VendorError):
    """The exchange does not provide a series in this way, so retrying is useless."""


class _RawResponseMixin:
    """Mixed into every client. Method names are ccxt's."""

    quirks: Quirks
    clock_lead_ns = 0
    """A lower bound on how far the local clock is ahead of the exchange's."""

    def on_rest_response(
        self, code: int, reason: str, url: str, method: str, headers: Mapping[str, str], *rest: Any
    ) -> Any:
        values = {name.lower(): value for name, value in headers.items()}
        if code >= 400 and "retry-after" in values:
            retry_after = parse_retry_after(values["retry-after"])
            message = f"HTTP {code}, with a request to wait {retry_after or 0:,.0f} s"
            raise TransientError(message, retry_after)
        with suppress(KeyError, ValueError):
            # `Date` is truncated to the second, and `Age` is the time that the response spent in a cache.
            response_time = parsedate_to_datetime(values["date"]).timestamp() + 1 + int(values.get("age", 0))
            self.clock_lead_ns = max(time.time_ns() - int(response_time) * SECOND, 0)
        return super().on_rest_response(code, reason, url, method, headers, *rest)  # type: ignore[misc]

    # ccxt drops the rows before `since`, which are the only evidence that a server ignored it.
    def filter_by_since_limit(self, rows: Any, since: Any = None, *rest: Any, **kwargs: Any) -> Any:
        if since is None:
            return super().filter_by_since_limit(rows, since, *rest, **kwargs)  # type: ignore[misc]
        return list(rows or ())

    def filter_by_symbol_since_limit(
        self, rows: Any, symbol: Any = None, since: Any = None, *rest: Any, **kwargs: Any
    ) -> Any:
        rest, kwargs = (rest, kwargs) if since is None else ((), {})
        return super().filter_by_symbol_since_limit(rows, symbol, None, *rest, **kwargs)  # type: ignore[misc]

    def parse_ohlcv(self, ohlcv: Any, market: Any = None) -> Any:
        return self.restore_volume(super().parse_ohlcv(ohlcv, market), ohlcv, market)  # type: ignore[misc]

    def parse_ws_ohlcv(self, ohlcv: Any, market: Any = None) -> Any:
        return self.restore_volume(super().parse_ws_ohlcv(ohlcv, market), ohlcv, market)  # type: ignore[misc]

    def restore_volume(self, candle: list[Any], raw: Any, market: Any) -> list[Any]:
        """Replace an inverse market's volume in the base asset, which converts to no exact contract count."""
        if (
            (keys := self.quirks.inverse_volume_keys)
            and market
            and market["inverse"]
            and not market["option"]
        ):
            candle[5] = ccxt.Exchange.safe_float(raw, keys[isinstance(raw, dict)])
        return candle

    # ccxt drops the quote volume from candles that come as columns.
    def convert_trading_view_to_ohlcv(self, columns: Any, *rest: Any, **kwargs: Any) -> Any:
        candles = super().convert_trading_view_to_ohlcv(columns, *rest, **kwargs)  # type: ignore[misc]
        for candle, cost in zip(candles, columns.get("cost", ()), strict=False):
            candle.append(cost)
        return candles


class _ThrottleMixin:
    """Serializes `throttle`, since ccxt's own releases all waiting threads at once."""

    rateLimit: float

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._rate_limiter, self._throttle_lock = RateLimiter(None), threading.Lock()
        super().__init__(config)  # type: ignore[call-arg]

    def throttle(self, cost: float | None = None) -> None:
        with self._throttle_lock:
            self._rate_limiter.acquire()
            self._rate_limiter.pause_requests(self.rateLimit * (cost or 1) / 1000)


def create_blocking_client(name: str, endpoint: str | None) -> Exchange:
    """Return a client for backfills. Threads may share it, and then share its rate limit."""
    base = getattr(ccxt, _parse_exchange_id(name))
    return _create_client(base, endpoint, _ThrottleMixin, BlockingLimitMixin)


def create_streaming_client(name: str, endpoint: str | None, *mixins: type) -> Exchange:
    """Return an asynchronous client for live feeds, with WebSockets where ccxt supports them."""
    exchange_id = _parse_exchange_id(name)
    module = pro if exchange_id in pro.exchanges else async_support
    return _create_client(getattr(module, exchange_id), endpoint, *mixins, StreamingLimitMixin)


def _parse_exchange_id(name: str) -> str:
    if name.lower() not in ccxt.exchanges:
        raise InputError(f"ccxt knows no exchange {name!r}{format_hint(name, ccxt.exchanges)}")
    return name.lower()


def _create_client(base: type, endpoint: str | None, *mixins: type) -> Exchange:
    vendor_mixins = [BinanceMixin] if base.__name__.startswith("binance") else []
    endpoint = endpoint or os.environ.get("REPLAY_CCXT_ENDPOINT") or None
    via_proxy = endpoint is None
    config = {"requests_trust_env": via_proxy, "aiohttp_trust_env": via_proxy, "timeout_on_exit": 0}
    attributes = {"quirks": get_quirks(base)}
    exchange = type(base.__name__, (*mixins, *vendor_mixins, _RawResponseMixin, base), attributes)(config)
    if endpoint is not None:
        # Error messages include URLs, so `endpoint` must contain no password.
        if "@" in endpoint or not endpoint.startswith(("http://", "https://")):
            raise InputError("--endpoint must be an http:// or https:// address, without a user or password")
        exchange.urls["api"] = _rewrite_urls(exchange.urls["api"], endpoint.rstrip("/"))
    return exchange


def _rewrite_urls(urls: Any, endpoint: str) -> Any:
    """Replace the scheme and host of each URL in the nested `urls` with `endpoint`."""
    if isinstance(urls, dict):
        return {name: _rewrite_urls(url, endpoint) for name, url in urls.items()}
    if not isinstance(urls, str):
        return urls
    url = urlsplit(urls)
    if not url.scheme.startswith("ws"):
        return endpoint + url.path
    # ccxt distinguishes an exchange's sockets by host name, so the host stays in the path.
    return f"ws{endpoint.removeprefix('http')}/{url.hostname}{url.path}"


@contextmanager
def wrap_vendor_errors() -> Iterator[None]:
    """Convert any error of a ccxt call to `VendorError`. Its parsers raise anything on malformed input."""
    try:
        yield
    except ReplayError:
        raise
    except Exception as error:
        text = sanitize_line(f"{type(error).__name__}: {error}"[:_MAX_MESSAGE_LENGTH])
        if isinstance(error, ccxt.NotSupported):
            raise UnsupportedError(text) from None
        raise (TransientError if isinstance(error, ccxt.OperationFailed) else VendorError)(text) from None
