"""`ingest live`."""

import asyncio
import signal
import sys
from typing import Annotated

from cyclopts import Parameter

from ingest.live.feed import Feed
from ingest.live.lines import create_lines_feed
from ingest.live.run import record
from ingest.sources import simulated
from replay.cli.app import DEFAULT_LAKE, LakeOption
from replay.errors import InputError
lazy from ingest.sources.ccxt import live_feed


async def live(
    *,
    ccxt: str | None = None,
    symbol: list[str] | None = None,
    timeframe: list[str] | None = None,
    trades: bool = False,
    quotes: bool = False,
    book: bool = False,
    mark_price: bool = False,
    open_interest: bool = False,
    catch_up: str = "1d",
    endpoint: Annotated[str | None, Parameter(env_var="REPLAY_CCXT_ENDPOINT")] = None,
    stdin: bool = False,
    simulate: bool = False,
    grace: str | None = None,
    lake: LakeOption = DEFAULT_LAKE,
) -> None:
    """Record live feeds, any of which can run together. SIGINT and SIGTERM flush and stop.

    Parameters
    ----------
    ccxt
        An exchange's ccxt id, such as binanceusdm: its closed bars and funding.
    symbol
        A market of that exchange. Repeatable.
    timeframe
        The timeframe of the exchange's or the simulated bars. Repeatable. Default: 1m.
    trades
        Record the exchange's trades too.
    quotes
        Record its best bids and asks too.
    book
        Record its order book messages too, or the simulated market's.
    mark_price
        Record its derivatives' mark prices too.
    open_interest
        Record its derivatives' open interest too.
    catch_up
        How far back to fetch what was missed.
    endpoint
        The exchange's base URL, to override the built-in one.
    stdin
        JSON Lines as `replay` writes them, without available_at, until the input ends.
    simulate
        The demo's market, in real time.
    grace
        How long a constructed bar waits for its last input (at first 5s). The lake remembers it.
    """
    feeds: list[Feed] = []
    timeframes = timeframe or ["1m"]
    if bool(ccxt) != bool(symbol):
        raise InputError("--ccxt and --symbol go together")
    if ccxt and symbol:
        feed = live_feed(
            ccxt,
            symbol,
            timeframes=timeframes,
            trades=trades,
            quotes=quotes,
            book=book,
            mark_price=mark_price,
            open_interest=open_interest,
            catch_up=catch_up,
            endpoint=endpoint,
        )
        feeds.append(feed)
    if stdin:
        feeds.append(create_lines_feed(sys.stdin.fileno()))
    if simulate:
        feeds.append(simulated.create_live_feed(lake, timeframes, book=book))
    if not feeds:
        raise InputError("give a feed: --ccxt EXCHANGE --symbol SYMBOL, --stdin or --simulate")
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signal_number, stop.set)
    print(await record(lake, *feeds, stop=stop, grace=grace), file=sys.stderr)
