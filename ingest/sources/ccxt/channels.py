"""The ccxt request and the row conversion for bars, funding and trades."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np

from ingest.backfill import Span, VendorError
from ingest.reconcile import aggregated_trades
from ingest.sources.ccxt.binance import BinanceMixin
from ingest.sources.ccxt.client import Exchange, wrap_vendor_errors
from ingest.sources.ccxt.markets import Market
from ingest.sources.ccxt.quirks import MILLISECOND
from replay.calendars import Calendar
from replay.errors import InputError
from replay.timeframes import Timeframe, parse_timeframe
from replay.times import DAY, EARLIEST, HOUR, SECOND

SOURCE = "ccxt"
FINALIZATION_DELAY_NS = 2 * SECOND
"""The time that an exchange may take to finalize a candle, or to list a trade."""

type Row = dict[str, Any]
"""Keyed by event field name."""
type RequestRunner = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Runs a blocking or asynchronous client call, and returns its result."""

_MAX_CANDLES = 1_000
_DEFAULT_CANDLES = 100
_MIN_MICROSECONDS = 10**14
_FUNDING_PAGE_ROWS = 100


class Channel(ABC):
    """One series of one market."""

    kind: ClassVar[str]
    method: ClassVar[str]
    timeframe = variant = ""
    step_ns = MILLISECOND
    """The minimum difference between two distinct `ts`."""
    limit: int | None = None
    """The rows per request. None uses the exchange's default."""
    window_ns: int
    """The time range per request."""
    end_resolution_ns = MILLISECOND
    is_converted = False
    """Whether values differ from ccxt's, which release 0.2.0 stored."""

    def __init__(self, exchange: Exchange, market: Market) -> None:
        self.exchange, self.market = exchange, market
        self.label = " ".join(filter(None, [market.instrument, self.timeframe, self.kind]))
        # Where ccxt does not handle `until`, it forwards it, and the exchange may reject the request.
        # No flag says which methods handle it, so the method's code is inspected.
        code = getattr(exchange, self.method).__code__
        self._takes_until = "until" in f"{code.co_names} {code.co_consts}"

    async def fetch_page(self, run_request: RequestRunner, span: Span, limit: int | None = None) -> list[Row]:
        """Return one response's rows, oldest first. They may omit rows of `span`, and include others."""
        span = Span(max(span.start, self.get_earliest_ts()), span.end)
        if span.is_empty:
            return []
        end = span.end - 1 + self.end_resolution_ns - MILLISECOND
        until = {"until": end // MILLISECOND} if self._takes_until else {}
        since_ms = max(span.start // MILLISECOND, 1)
        response = await run_request(lambda: self._call_api(since_ms, limit or self.limit, dict(until)))
        return self.parse_rows(response)

    def get_earliest_ts(self) -> int:
        """Return the time before which the exchange is known to keep nothing."""
        return EARLIEST

    def filter_closed(self, rows: list[Row], now: int) -> list[Row]:
        """Return the `rows` that are final at `now`. Only a bar can be unfinished."""
        return rows

    def parse_rows(self, response: Sequence[Any]) -> list[Row]:
        with wrap_vendor_errors():
            return sorted(map(self._parse_row, response), key=itemgetter("ts"))

    @abstractmethod
    def _call_api(self, since_ms: int, limit: int | None, params: dict[str, Any]) -> Any: ...

    @abstractmethod
    def _parse_row(self, item: Any) -> Row: ...


class BarChannel(Channel):
    kind, method = "bar", "fetch_ohlcv"

    def __init__(self, exchange: Exchange, market: Market, timeframe: Timeframe) -> None:
        self.timeframe, self.period = timeframe.name, timeframe
        super().__init__(exchange, market)
        self.interval = get_ccxt_interval(exchange, timeframe)
        self.step_ns = 28 * DAY * timeframe.count if timeframe.unit == "mo" else timeframe.ns
        features = (exchange.features or {}).get(market.details["type"]) or {}
        features = features.get(market.details["subType"]) or features
        features = features.get("fetchOHLCV") or {}
        self.limit = min(features.get("limit") or _DEFAULT_CANDLES, _MAX_CANDLES)
        self.window_ns = self.limit * self.step_ns
        self._volume_unit = (
            "contracts" if market.quirks.has_volume_in_contracts else features.get("volume", "base")
        )
        is_scaled = market.is_inverse or market.contract_size != 1 or self._volume_unit == "quote"
        self.is_converted = is_scaled and self._volume_unit != "contracts"

    def get_earliest_ts(self) -> int:
        max_candles = self.market.quirks.max_candles
        return max(time.time_ns() - max_candles * self.period.ns, EARLIEST) if max_candles else EARLIEST

    async def fetch_page(self, run_request: RequestRunner, span: Span, limit: int | None = None) -> list[Row]:
        rows = await super().fetch_page(run_request, span, limit)
        # The median ignores the single candles that some exchanges shift after an outage.
        gaps = np.diff(np.unique([row["ts"] for row in rows]))
        if len(gaps) > 1 and (gap_ns := np.median(gaps)) < self.step_ns:
            raise VendorError(
                f"the exchange sent candles {gap_ns / SECOND:,.0f} s apart as {self.timeframe} bars"
            )
        return rows

    def is_on_grid(self, ts: int) -> bool:
        """Return whether a bar of the timeframe opens at `ts` in UTC."""
        return bool(Calendar().compute_buckets(np.array([ts]), self.period)[0][0] == ts)

    def compute_close(self, ts: int) -> int:
        return int(Calendar().compute_close(np.array([ts]), self.period)[0])

    def filter_closed(self, rows: list[Row], now: int) -> list[Row]:
        last_open = now - self.period.ns
        return [row for row in rows if row["ts"] <= last_open or self.compute_close(row["ts"]) <= now]

    def _call_api(self, since_ms: int, limit: int | None, params: dict[str, Any]) -> Any:
        return self.exchange.fetch_ohlcv(self.market.symbol, self.interval, since_ms, limit, params)

    def _parse_row(self, item: Any) -> Row:
        extras = item[6:8] if isinstance(self.exchange, BinanceMixin) else (None, None)
        names = ("open", "high", "low", "close", "volume", "quote_volume", "trades")
        return {
            "instrument": self.market.instrument,
            "timeframe": self.timeframe,
            "ts": int(item[0]) * MILLISECOND,
            **dict(zip(names, (*item[1:5], self._convert_volume(item[5]), *extras), strict=True)),
        }

    def _convert_volume(self, volume: float | None) -> float | None:
        """Return a contract market's `volume` in contracts, or None if that needs each trade's price."""
        market = self.market
        if not self.is_converted:
            return volume
        if market.is_inverse and market.quirks.inverse_volume_keys:
            return market.convert_size(volume)
        return (
            market.to_contracts(volume)
            if self._volume_unit == ("quote" if market.is_inverse else "base")
            else None
        )


class FundingChannel(Channel):
    kind, method = "funding", "fetch_funding_rate_history"
    window_ns = 30 * DAY

    def __init__(self, exchange: Exchange, market: Market) -> None:
        super().__init__(exchange, market)
        self.is_converted = bool(market.quirks.funding_rate_key)
        self._page_key = market.quirks.funding_page_keys.get(market.details["subType"])
        if self._page_key:
            # Every request starts from the newest page, so more windows would only repeat pages.
            self.window_ns = 3650 * DAY

    async def fetch_page(self, run_request: RequestRunner, span: Span, limit: int | None = None) -> list[Row]:
        if self._page_key is None:
            return await super().fetch_page(run_request, span, limit)
        rows: list[Row] = []
        for number in count(1):
            request = partial(self._call_api, 1, _FUNDING_PAGE_ROWS, {self._page_key: number})
            page = self.parse_rows(await run_request(request))
            # A settlement between two requests shifts the pages by one row.
            older = [row for row in page if not rows or row["ts"] < rows[0]["ts"]]
            rows = older + rows
            if not older or rows[0]["ts"] <= span.start:
                break
        return [row for row in rows if span.start <= row["ts"] < span.end]

    @staticmethod
    def is_supported(exchange: Exchange, market: Market) -> bool:
        return bool(market.details["swap"] and exchange.has.get("fetchFundingRateHistory"))

    def _call_api(self, since_ms: int, limit: int | None, params: dict[str, Any]) -> Any:
        return self.exchange.fetch_funding_rate_history(self.market.symbol, since_ms, limit, params)

    def _parse_row(self, item: Any) -> Row:
        ts = int(item["timestamp"]) * MILLISECOND
        key = self.market.quirks.funding_rate_key
        rate = float(item["info"][key]) if key else item["fundingRate"]
        return {"instrument": self.market.instrument, "ts": ts, "rate": rate}


class TradeChannel(Channel):
    kind, method = "trade", "fetch_trades"
    window_ns = HOUR

    def __init__(self, exchange: Exchange, market: Market) -> None:
        super().__init__(exchange, market)
        self.is_aggregated = isinstance(exchange, BinanceMixin) and not market.details["option"]
        self.limit, self.variant = (
            (1_000, "aggTrades") if self.is_aggregated else (market.quirks.trade_limit, "")
        )
        self.end_resolution_ns = market.quirks.trade_end_resolution_ns
        self.is_converted = market.convert_size(1) != 1
        self._id_key = market.quirks.spot_trade_id_key if market.details["spot"] else None

    async def fetch_next_page(self, run_request: RequestRunner, rows: Sequence[Row]) -> list[Row]:
        """Return the aggregated trades after `rows`. Paging by id loses none within a millisecond."""
        last_id = max(int(row["trade_id"].removeprefix(aggregated_trades.PREFIX)) for row in rows)
        response = await run_request(lambda: self._call_api(None, self.limit, {"fromId": last_id + 1}))
        return self.parse_rows(response)

    def _call_api(self, since_ms: int | None, limit: int | None, params: dict[str, Any]) -> Any:
        return self.exchange.fetch_trades(self.market.symbol, since_ms, limit, params)

    def _parse_row(self, item: Any) -> Row:
        trade_id = str(item["info"][self._id_key]) if self._id_key else item["id"]
        if is_aggregated := self.is_aggregated and item["info"].get("e") != "trade":
            trade_id = f"{aggregated_trades.PREFIX}{int(item['info']['a'])}"
        timestamp = int(item["timestamp"])
        return {
            "instrument": self.market.instrument,
            "ts": timestamp * (1000 if timestamp >= _MIN_MICROSECONDS else MILLISECOND),
            "trade_id": trade_id,
            "price": item["price"],
            "size": self.market.convert_size(item["amount"]),
            "side": item["side"] if item["side"] in ("buy", "sell") else None,
            "conditions": aggregated_trades.CONDITION if is_aggregated else None,
        }


def list_intervals(exchange: Exchange) -> dict[Timeframe, str]:
    """Return ccxt's name for each timeframe that `exchange` supports."""
    intervals = {}
    for interval in (exchange.timeframes or {}) if exchange.has.get("fetchOHLCV") else ():
        with suppress(InputError):
            intervals[parse_timeframe(interval.replace("M", "mo"))] = interval
    return intervals


def get_ccxt_interval(exchange: Exchange, timeframe: Timeframe) -> str:
    """Return ccxt's name for `timeframe`. Raise `InputError` if `exchange` does not support it."""
    intervals = list_intervals(exchange)
    if timeframe not in intervals:
        names = ", ".join(supported.name for supported in sorted(intervals)) or "no bars at all"
        raise InputError(f"{exchange.id} has no {timeframe.name} bars; it has {names}")
    return intervals[timeframe]
