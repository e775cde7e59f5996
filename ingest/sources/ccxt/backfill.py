"""Builds the backfill series of an exchange."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ccxt
import polars as pl

from ingest.backfill import BackfillConfig, Fetched, Fetcher, Series, Span
from ingest.backfill.fetcher import RateLimiter
from ingest.commit.imports import merge_batch
from ingest.delivery import Delivery
from ingest.reconcile.aggregated_trades import validate_trade_type
from ingest.reconcile.revisions import CORRECTIONS
from ingest.sources.ccxt.channels import (
    FINALIZATION_DELAY_NS,
    SOURCE,
    BarChannel,
    Channel,
    FundingChannel,
    Row,
    TradeChannel,
    get_ccxt_interval,
)
from ingest.sources.ccxt.client import Exchange, create_blocking_client, wrap_vendor_errors
from ingest.sources.ccxt.markets import Market, find_markets, restrict_market_types
from ingest.sources.ccxt.paging import Pager
from ingest.sources.ccxt.retention import Retention, check_retention
from ingest.transaction.coverage import CoverageKey, get_coverage, remove_coverage
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.calendars import Calendar
from replay.errors import InputError, format_hint
from replay.kinds import KINDS, PartitionKey
from replay.scan.selection import as_tuple
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST, HOUR, LATEST, MINUTE
from replay.traits import UNFINISHED_BARS

SUPPORTED_KINDS = ("bar", "funding", "trade", "instrument")

_ROWS_IN_MEMORY = 50_000
_SNAPSHOT: dict[str, Any] = {"source": SOURCE, "kind": "instrument", "is_snapshot": True}
_ATTRIBUTES = ["type", "tick_size", "lot_size", "multiplier", "currency", "is_inverse"]


def series(
    exchange: str,
    symbols: Sequence[str],
    *,
    kinds: Sequence[str] | None = None,
    timeframes: Sequence[str] = ("1m",),
    endpoint: str | None = None,
    retries: int = BackfillConfig.retries,
) -> list[Series]:
    """Load the exchange's markets, and return the series to pass to `ingest.backfill.backfill`.

    `kinds` defaults to bars, market attributes, and funding where the market has it. An unknown symbol or
    an unsupported kind becomes a series that fails, so that the other series still run.
    """
    client = create_blocking_client(exchange, endpoint)
    symbols, kinds, timeframes = (as_tuple(names) or () for names in (symbols, kinds, timeframes))
    for kind in set(kinds).difference(SUPPORTED_KINDS):
        hint = format_hint(kind, SUPPORTED_KINDS)
        raise InputError(f"--kind is one of {', '.join(SUPPORTED_KINDS)}, not {kind!r}{hint}")
    selected_kinds = kinds or ("bar", "funding", "instrument")
    periods = [parse_timeframe(name) for name in timeframes] if "bar" in selected_kinds else []
    for period in periods:
        get_ccxt_interval(client, period)
    restrict_market_types(client, symbols)
    _call_exchange(Fetcher(Path(), RateLimiter(None), max(retries, 0) + 1), client.load_markets)
    markets, errors = find_markets(client, symbols)

    all_series: list[Series] = []
    for market in markets:
        venue, _, symbol = market.instrument.partition(":")
        channels: list[Channel] = [BarChannel(client, market, period) for period in periods]
        if "trade" in selected_kinds:
            channels.append(TradeChannel(client, market))
        if "funding" in selected_kinds and FundingChannel.is_supported(client, market):
            channels.append(FundingChannel(client, market))
        elif set(kinds) == {"funding"}:
            errors.append(f"{client.id} has no funding history for {market.symbol}")
        create = partial(_ChannelSeries, source=SOURCE, venue=venue, symbol=symbol)
        all_series += [
            create(kind=channel.kind, timeframe=channel.timeframe, variant=channel.variant, channel=channel)
            for channel in channels
        ]
        if "instrument" in selected_kinds:
            values = _get_market_attributes(client, market)
            all_series.append(_AttributeSeries(**_SNAPSHOT, venue=venue, symbol=symbol, values=values))
    if not all_series:
        raise InputError("; ".join(errors) or "give at least one --symbol")
    if errors:
        all_series.append(_FailingSeries(**_SNAPSHOT, venue=client.id.upper(), reason="; ".join(errors)))
    return all_series


def _call_exchange(fetcher: Fetcher, request: Callable[[], Any]) -> Any:
    return fetcher.call(wrap_vendor_errors()(request))


@dataclass(frozen=True, kw_only=True)
class _ChannelSeries(Series):
    channel: Channel

    @property
    def key(self) -> CoverageKey:
        return super().key._replace(variant="converted") if self.channel.is_converted else super().key

    def pieces(self, span: Span, calendar: Calendar) -> Iterable[Span]:
        if self.kind != "trade":
            return super().pieces(span, calendar)
        # Paging through a busy day takes many minutes, all of which one failure would lose.
        starts = range(span.start // HOUR * HOUR, span.end, HOUR)
        return (Span(start, start + HOUR).intersect_span(span) for start in starts)

    def fetch(self, span: Span, fetcher: Fetcher) -> Fetched:
        return asyncio.run(self._fetch_pages(span, fetcher))

    async def _fetch_pages(self, span: Span, fetcher: Fetcher) -> Fetched:
        async def run_request(request: Callable[[], Any]) -> Any:
            return _call_exchange(fetcher, request)

        channel, pager = self.channel, Pager(self.channel, run_request, lambda: fetcher.now)
        # Computed before the request: a candle that closes in transit is still unfinished in the response.
        finalized_until = fetcher.now - channel.exchange.clock_lead_ns - FINALIZATION_DELAY_NS
        requested, until = span.intersect_span(Span(span.start, finalized_until)), finalized_until
        if isinstance(channel, BarChannel):
            requested, until = span, finalized_until - channel.period.ns
        elif isinstance(channel, FundingChannel):
            # A settlement belongs to its minute, whatever its milliseconds.
            requested = Span(span.start, min(span.end + MINUTE, finalized_until))
            until = finalized_until - 5 * MINUTE

        files: list[Path] = []
        buffered: list[Row] = []
        unfinished_count, first_ts = 0, LATEST
        async for rows in pager.iter_pages(requested):
            first_ts = min(first_ts, rows[0]["ts"])
            finished = channel.filter_closed(rows, finalized_until)
            unfinished_count += len(rows) - len(finished)
            buffered += finished
            if len(buffered) >= _ROWS_IN_MEMORY:
                self._spill_rows(buffered, files, fetcher.directory)
        self._spill_rows(buffered, files, fetcher.directory)
        empty, retention = Span(span.start, min(first_ts, span.end, until)), Retention.KEPT
        if empty.end - empty.start >= channel.step_ns:
            retention = await check_retention(channel, empty, run_request, lambda: fetcher.now)
        if (
            retention is Retention.UNKNOWN
            and first_ts < LATEST
            and empty.end - empty.start > channel.window_ns
        ):
            # The rows start late, and no candle shows that the market was listed then.
            retention = Retention.EXPIRED

        def iter_batches() -> Iterator[Delivery]:
            for file in files:
                yield Delivery(self.kind, pl.read_ipc(file), f"{self.label}, {span}", SOURCE)

        def on_commit(transaction: Transaction) -> None:
            if self.variant and files:
                validate_trade_type(transaction, instrument=self.instrument, span=span)
            if channel.is_converted:
                self._validate_stored_units(transaction, span)

        since = None if retention is Retention.KEPT else empty.end
        unavailable = [empty] if retention is Retention.EXPIRED else []
        counts = {UNFINISHED_BARS: unfinished_count}
        return Fetched(iter_batches, until, counts, on_commit, since=since, unavailable=unavailable)

    def _validate_stored_units(self, transaction: Transaction, span: Span) -> None:
        """Raise `InputError` if converted values would be stored as late corrections of unconverted ones."""
        unconverted_key = super().key
        if not transaction.report.counts[CORRECTIONS]:
            remove_coverage(transaction.state, unconverted_key, [span])
        for stored in get_coverage(transaction.state, unconverted_key):
            if not stored.intersect_span(span).is_empty:
                raise InputError(
                    f"release 0.2.0 stored {stored} in another unit; fetch it again with --replace"
                )

    def _spill_rows(self, rows: list[Row], files: list[Path], directory: Path) -> None:
        if rows:
            files.append(directory / f"{len(files)}.arrow")
            with wrap_vendor_errors():
                frame = pl.DataFrame(rows, {name: KINDS[self.kind].polars_schema[name] for name in rows[0]})
            frame.write_ipc(files[-1])
            rows.clear()


def _get_market_attributes(exchange: Exchange, market: Market) -> Row:
    # A few exchanges state a number of significant digits instead, which is no fixed step.
    details = market.details
    precision = details["precision"] if exchange.precisionMode == ccxt.TICK_SIZE else {}
    lot_size = market.convert_size(precision.get("amount"))
    # An option's premium is in the asset that it settles in.
    currency = details["settle" if details["option"] else "quote"]
    values = (
        details["type"],
        precision.get("price"),
        lot_size,
        details["contractSize"],
        currency,
        market.is_inverse,
    )
    return dict(zip(_ATTRIBUTES, values, strict=True))


@dataclass(frozen=True, kw_only=True)
class _AttributeSeries(Series):
    """A market's current attributes. They are available from the fetch, and stored only if they changed."""

    values: Row

    def fetch(self, span: Span, fetcher: Fetcher) -> Fetched:
        return Fetched(list, on_commit=self._store_if_changed)

    def _store_if_changed(self, transaction: Transaction) -> None:
        partition, now = PartitionKey(KINDS[self.kind]), transaction.started_at
        spans = Spans.from_bounds([self.instrument], EARLIEST, LATEST, EARLIEST)
        stored = transaction.load_rows(partition, spans)
        if len(stored):
            events = stored.to_frame(partition.kind.columns).filter(~pl.col("retracted"), pl.col("ts") <= now)
            last = events.sort("ts", "revision").select(pl.col(_ATTRIBUTES).drop_nulls().last())
            if all(value in (None, last[name][0]) for name, value in self.values.items()):
                return
        row = {"instrument": self.instrument, "ts": now, "state": "changed", **self.values}
        merge_batch(transaction, Delivery(self.kind, pl.DataFrame([row]), self.label, SOURCE))


@dataclass(frozen=True, kw_only=True)
class _FailingSeries(Series):
    reason: str

    def fetch(self, span: Span, fetcher: Fetcher) -> Fetched:
        raise InputError(self.reason)
