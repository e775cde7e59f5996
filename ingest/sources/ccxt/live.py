"""Builds the live feed of an exchange."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import count
from typing import Any

from ingest.backfill import TransientError
from ingest.live.feed import Feed, Inbox
from ingest.sources.ccxt.channels import BarChannel, FundingChannel, TradeChannel, get_ccxt_interval
from ingest.sources.ccxt.client import Exchange, create_streaming_client, wrap_vendor_errors
from ingest.sources.ccxt.followers import Follower, PollingConfig, RevisableFollower, TradeFollower
from ingest.sources.ccxt.markets import Market, find_markets, restrict_market_types
from ingest.sources.ccxt.ticks import (
    BookFollower,
    MarkPriceFollower,
    OpenInterestFollower,
    QuoteFollower,
    TickFollower,
)
from replay.errors import InputError
from replay.scan.selection import as_tuple
from replay.timeframes import parse_timeframe
from replay.times import SECOND, DurationLike, parse_duration
lazy from ingest.sources.ccxt.tap import TapMixin

_POLL_SPACING_NS = SECOND
"""Binance limits requests for funding apart from all others, to 100 a minute."""

log = logging.getLogger(__name__)


def live_feed(
    exchange: str,
    symbols: Sequence[str],
    *,
    timeframes: Sequence[str] = ("1m",),
    trades: bool = False,
    quotes: bool = False,
    book: bool = False,
    mark_price: bool = False,
    open_interest: bool = False,
    catch_up: DurationLike = "1d",
    endpoint: str | None = None,
    polling: PollingConfig | None = None,
) -> Feed:
    """Return a feed of closed bars, funding where the market has it, and the kinds that are switched on.

    It runs until it is cancelled. For a stored series, it first fetches what was missed within `catch_up`.
    A failing symbol is logged and does not affect the others. `polling` sets the polling intervals.
    """
    symbols = as_tuple(symbols) or ()
    periods = sorted({parse_timeframe(name) for name in as_tuple(timeframes) or ()})
    catch_up_ns, polling = parse_duration(catch_up, "--catch-up"), polling or PollingConfig()
    probe_client = create_streaming_client(exchange, endpoint)
    for period in periods:
        get_ccxt_interval(probe_client, period)

    switches: dict[type[TickFollower], bool] = {
        QuoteFollower: quotes,
        BookFollower: book,
        MarkPriceFollower: mark_price,
        OpenInterestFollower: open_interest,
    }
    tick_types = [tick_type for tick_type, is_on in switches.items() if is_on]
    for tick_type in tick_types:
        tick_type.get_method(probe_client)

    async def run_feed(inbox: Inbox) -> None:
        async with create_streaming_client(exchange, endpoint) as client, AsyncExitStack() as stack:

            async def open_socket_client(*mixins: type) -> Exchange:
                """ccxt keys many subscriptions and caches by symbol alone, so each series needs a client."""
                socket_client = create_streaming_client(exchange, endpoint, *mixins)
                socket_client.set_markets_from_exchange(client)
                socket_client.throttle = client.throttle
                return await stack.enter_async_context(socket_client)

            run_request = _BackoffRunner()
            restrict_market_types(client, symbols)
            await _load_markets(client, run_request, polling)
            markets, errors = find_markets(client, symbols)
            if not markets:
                raise InputError("; ".join(errors) or "give at least one --symbol")
            for error in errors:
                log.warning("%s", error)

            perpetuals = [market for market in markets if FundingChannel.is_supported(client, market)]
            shared = run_request, inbox, catch_up_ns
            followers: list[Follower | TickFollower] = [
                RevisableFollower(
                    FundingChannel(client, market), client, *shared, _space_polls(polling, perpetuals)
                )
                for market in perpetuals
            ]
            for period in periods:
                socket_client = await open_socket_client()
                channels = [BarChannel(client, market, period) for market in markets]
                followers += [
                    RevisableFollower(channel, socket_client, *shared, polling) for channel in channels
                ]
            for market in markets if trades else ():
                followers.append(TradeFollower(TradeChannel(client, market), client, *shared, polling))
            for tick_type in tick_types:
                selected = [
                    market
                    for market in markets
                    if market.details["contract"] or not tick_type.is_for_contracts
                ]
                if not selected:
                    raise InputError(
                        f"only derivatives have a {tick_type.kind}, and every --symbol is a spot market"
                    )
                arguments = run_request, inbox, _space_polls(polling, selected)
                socket_client = await open_socket_client(TapMixin)
                followers += [tick_type(socket_client, market, *arguments) for market in selected]
            await _run_all(followers)

    return run_feed


def _space_polls(polling: PollingConfig, markets: Sequence[Market]) -> PollingConfig:
    return replace(polling, recheck_ns=max(polling.recheck_ns, (len(markets) - 1) * _POLL_SPACING_NS))


class _BackoffRunner:
    """A `RequestRunner` that applies one response's `Retry-After` to the requests of every series."""

    def __init__(self) -> None:
        self._resume_at = 0.0

    async def __call__(self, request: Callable[[], Any]) -> Any:
        while (pause := self._resume_at - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        try:
            with wrap_vendor_errors():
                return await request()
        except TransientError as error:
            self._resume_at = max(self._resume_at, time.monotonic() + (error.retry_after or 0))
            raise


async def _load_markets(client: Exchange, run_request: _BackoffRunner, polling: PollingConfig) -> None:
    for failures in count(1):
        try:
            await run_request(client.load_markets)
            return
        except TransientError as error:
            log.warning("%s: cannot list its markets yet: %s", client.id, error)
            await asyncio.sleep(polling.compute_backoff_ns(failures) / SECOND)


async def _run_all(followers: Sequence[Follower | TickFollower]) -> None:
    try:
        async with asyncio.TaskGroup() as tasks:
            for follower in followers:
                tasks.create_task(follower.run())
    except ExceptionGroup as group:
        # Followers retry vendor errors, so this is a lake error. Unwrap it for the user.
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None
