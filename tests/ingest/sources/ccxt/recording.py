"""Runs an exchange's live feed into a recorder, and reads what it recorded."""

import asyncio
from contextlib import asynccontextmanager

import ingest
from ingest.sources.ccxt import PollingConfig, live_feed
from replay.errors import LakeError
from replay.times import HOUR
from tests.support.helpers import read_events

MS = 10**6
SHORT_INTERVALS = {
    "finalization_delay_ns": 10 * MS,
    "trade_poll_ns": 30 * MS,
    "min_retry_ns": 20 * MS,
    "max_retry_ns": 200 * MS,
}
POLLING = PollingConfig(recheck_ns=50 * MS, **SHORT_INTERVALS)
SOCKET_ONLY = PollingConfig(recheck_ns=HOUR, **(SHORT_INTERVALS | {"trade_poll_ns": HOUR}))
"""Polls only at the start, after a disconnect and after a close."""


@asynccontextmanager
async def record_exchange(
    lake, server, name=None, symbols=None, polling=SOCKET_ONLY, timeframes=(), **options
):
    name, symbols = name or server.name, symbols or [server.symbol]
    feed = live_feed(name, symbols, timeframes=timeframes, endpoint=server.url, polling=polling, **options)
    stop = asyncio.Event()
    recorder = asyncio.create_task(ingest.record(lake, feed, stop=stop))
    try:
        yield
    finally:
        stop.set()
        await recorder


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


def read_recorded(lake, kind):
    try:
        return read_events(lake, kinds=kind, as_recorded=True)
    except LakeError:
        return []


async def wait_for_events(lake, kind, count):
    await wait_until(lambda: len(read_recorded(lake, kind)) >= count)
