"""Backfills from Binance's public archive: a zip and a checksum for each symbol and month or day."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal
from urllib.parse import quote

import numpy as np
import polars as pl

from ingest.backfill import Fetched, Fetcher, NotPublishedError, Series, Span, VendorError
from ingest.backfill.http import HttpClient, HttpStatusError
from ingest.backfill.series import get_day_span, split_by_session_day
from ingest.commit.imports import merge_batch
from ingest.delivery import Delivery
from ingest.reconcile.aggregated_trades import validate_trade_type
from ingest.sources.downloads import wrap_download
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.calendars import Calendar
from replay.errors import InputError
from replay.kinds import KINDS, PartitionKey
from replay.timeframes import parse_timeframe
from replay.times import DAY, EARLIEST, to_text

ENDPOINT = "https://data.binance.vision"
REQUESTS_PER_SECOND = 50

MarketType = Literal["spot", "um", "cm"]
DataType = Literal["klines", "funding", "trades", "aggTrades", "bookTicker", "markPriceKlines", "metrics"]
ArchiveType = Literal["both", "monthly", "daily"]

_VENUES = {"spot": "BINANCE", "um": "BINANCEUSDM", "cm": "BINANCECOINM"}
"""ccxt's venue names, so that a bar has the same primary key from the archive and from the API."""
_KINDS = {"klines": "bar", "funding": "funding", "trades": "trade", "aggTrades": "trade"}
_KINDS |= {"bookTicker": "quote", "markPriceKlines": "mark_price", "metrics": "open_interest"}
_SPOT_DATA_TYPES = ("klines", "trades", "aggTrades")
_INTERVALS = "1s, 1m, 3m, 5m, 15m, 30m, 1h, 2h, 4h, 6h, 8h, 12h, 1d, 3d, 1w, 1mo"
_ARCHIVE_START_NS = 1_498_867_200 * 10**9
"""July 2017. The archive has nothing earlier."""
_MONTHLY_SOURCE, _DAILY_SOURCE = "binance-monthly", "binance-daily"
_UTC = Calendar()


def build_archive_series(
    client: HttpClient,
    symbols: Sequence[str],
    data: DataType = "klines",
    timeframes: Iterable[str] = (),
    market: MarketType = "spot",
    archive: ArchiveType = "both",
) -> list[Series]:
    """Return a series per symbol and timeframe: monthly files for whole months, daily files for the rest."""
    intervals = [parse_timeframe(name).name for name in timeframes]
    if market == "spot" and data not in _SPOT_DATA_TYPES:
        raise InputError(f"the spot market has no {data}; give --market um or --market cm")
    if bool(intervals) != (data in ("klines", "markPriceKlines")):
        raise InputError(f"{data} take no --timeframe" if intervals else "give --timeframe, such as 1m")
    if data == "metrics" and archive == "monthly":
        raise InputError("the archive has metrics in daily files only")
    all_series: list[Series] = []
    for interval in intervals or [""]:
        if interval and interval not in _INTERVALS.split(", "):
            raise InputError(f"the archive has no {interval} bars, only {_INTERVALS}")
        has_daily_files = parse_timeframe(interval).ns <= DAY if interval else data != "funding"
        if data == "markPriceKlines" and not has_daily_files:
            raise InputError(f"markPriceKlines take a --timeframe of at most 1d, not {interval}")
        if archive == "daily" and not has_daily_files:
            raise InputError(f"the archive has {interval or data} in monthly files only")
        for symbol in symbols:
            if not re.fullmatch(r"\w{1,40}", symbol):
                raise InputError(f"{symbol!r} is not a symbol as Binance writes it, such as BTCUSDT")
            daily = _ArchiveSeries(
                source=_DAILY_SOURCE,
                kind=_KINDS[data],
                venue=_VENUES[market],
                symbol=symbol.upper(),
                timeframe=interval,
                variant=data,
                client=client,
                market=market,
            )
            fallback = daily if has_daily_files and archive == "both" else None
            monthly = replace(daily, source=_MONTHLY_SOURCE, fallback=fallback, overdue_ns=45 * DAY)
            all_series.append(daily if archive == "daily" or data == "metrics" else monthly)
    return all_series


@dataclass(frozen=True, kw_only=True)
class _ArchiveSeries(Series):
    client: HttpClient
    market: MarketType

    clips = False

    @property
    def is_monthly(self) -> bool:
        return self.source == _MONTHLY_SOURCE

    def pieces(self, span: Span, calendar: Calendar) -> Iterator[Span]:
        span = Span(max(span.start, _ARCHIVE_START_NS), span.end)
        if not self.is_monthly:
            yield from split_by_session_day(span, _UTC)
            return
        while not span.is_empty:
            month = _get_month_span(span.start)
            if self.fallback is None or month.intersect_span(span) == month:
                yield month.intersect_span(span)
            span = Span(month.end, span.end)

    def fetch(self, span: Span, fetcher: Fetcher) -> Fetched:
        period = _get_month_span(span.start) if self.is_monthly else get_day_span(span.start, _UTC)
        data = "fundingRate" if self.kind == "funding" else self.variant
        date = to_text(period.start)[: 7 if self.is_monthly else 10]
        # Only the directory tells mark price klines from those of trades.
        path = fetcher.directory / data / f"{self.symbol}-{self.timeframe or data}-{date}.zip"
        path.parent.mkdir()
        market = "spot" if self.market == "spot" else f"futures/{self.market}"
        frequency = "monthly" if self.is_monthly else "daily"
        segments = ["data", market, frequency, data, self.symbol, self.timeframe, path.name]
        target = quote("/" + "/".join(filter(None, segments)))
        try:
            checksum = self.client.get(f"{target}.CHECKSUM", fetcher)
            checksum_match = re.match(rb"\s*([0-9a-fA-F]{64})\b", checksum)
            if checksum_match is None:
                raise VendorError(f"{path.name}.CHECKSUM holds no SHA-256")
            self.client.download_file(target, path, fetcher, checksum_match[1].decode().lower())
        except HttpStatusError as error:
            raise NotPublishedError(str(error)) if error.status == 404 else error from None

        # A bar that is longer than a day can begin in the month before.
        lookback_ns = length if self.timeframe and (length := parse_timeframe(self.timeframe).ns) > DAY else 0
        requested_range = None if span == period and not lookback_ns else span
        period = Span(period.start - lookback_ns, period.end)
        if self.kind == "mark_price":
            # The `ts` of a mark price is its kline's close.
            period = Span(period.start + self.bar_length_ns, period.end + self.bar_length_ns)
            requested_range = requested_range and Span(
                span.start + self.bar_length_ns, span.end + self.bar_length_ns
            )
        fetched = wrap_download(self, path, origin=path.name, period=period, requested_range=requested_range)
        return replace(fetched, on_commit=partial(self._complete_commit, span))

    def _complete_commit(self, span: Span, transaction: Transaction) -> None:
        if self.kind == "trade":
            validate_trade_type(transaction, self.instrument, span)
        if self.market == "cm":
            self._store_contract_terms(transaction)

    def _store_contract_terms(self, transaction: Transaction) -> None:
        """Store a COIN-M contract's terms, which never change, as known since the series' first row."""
        timeframe = self.timeframe if self.kind == "bar" else ""
        spans = transaction.get_series_spans(PartitionKey(KINDS[self.kind], timeframe))
        if (index := spans.indices.get(self.instrument)) is None:
            return
        first_ts = int(spans.first_ts[index])
        earlier = Spans.from_bounds([self.instrument], EARLIEST, first_ts, EARLIEST)
        stored = transaction.load_rows(PartitionKey(KINDS["instrument"]), earlier)
        if not (len(stored) and stored.get_series("is_inverse").any()):
            size = 100.0 if self.instrument.startswith(f"{self.venue}:BTCUSD_") else 10.0
            row = {"instrument": self.instrument, "ts": first_ts, "state": "changed"}
            terms = pl.DataFrame([row | {"multiplier": size, "currency": "USD", "is_inverse": True}])
            merge_batch(transaction, Delivery("instrument", terms, self.label, "binance"))


def _get_month_span(ts: int) -> Span:
    month = np.datetime64(ts, "ns").astype("datetime64[M]") + np.arange(2).astype("timedelta64[M]")
    return Span(*month.astype("datetime64[ns]").astype(np.int64).tolist())
