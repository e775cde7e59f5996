"""Books, quotes, mark prices and open interest from Binance's sockets."""

import asyncio
import gzip
import json
from bisect import bisect_right
from collections import defaultdict

import pytest
from aiohttp import web

import replay
from tests.ingest.sources.ccxt.recording import (
    MS,
    read_recorded,
    record_exchange,
    wait_for_events,
    wait_until,
)
from tests.support.exchange_server import get_now_ms

DEPTH, TICKER, TRADES = "btcusdt@depth@100ms", "btcusdt@bookTicker", "btcusdt@aggTrade"


def serve_snapshots(exchange):
    """Return a list of snapshots. A request for the book waits for the next one."""
    snapshots = []

    async def respond():
        await wait_until(lambda: snapshots)
        return web.json_response(snapshots.pop(0))

    exchange.intercept = lambda request: respond() if request.path.endswith("depth") else None
    return snapshots


def make_update(first_id, last_id, bid_size, is_futures):
    update = {"e": "depthUpdate", "E": get_now_ms(), "s": "BTCUSDT", "U": first_id, "u": last_id}
    return update | {"b": [["99", str(bid_size)]], "a": []} | ({"pu": first_id - 1} if is_futures else {})


@pytest.mark.parametrize("name", ["binance", "binanceusdm"])
async def test_updates_chain_from_the_rest_snapshot_and_a_gap_fetches_another(exchange, lake, name):
    snapshots, levels = serve_snapshots(exchange), {"bids": [["99", "1"]], "asks": [["101", "2"]]}

    def push_updates(*id_ranges):
        exchange.push_json(DEPTH, [make_update(*ids, ids[1], name != "binance") for ids in id_ranges])

    async with record_exchange(lake, exchange, name, ["BTCUSDT"], book=True):
        await wait_until(lambda: exchange.is_subscribed(DEPTH))
        push_updates((1, 4), (5, 12), (13, 15))
        snapshots.append({"lastUpdateId": 10} | levels)
        await wait_for_events(lake, "book", 3)
        push_updates((16, 17), (19, 20), (21, 22))
        await wait_until(lambda: len(exchange.list_queries("depth")) == 2)
        snapshots.append({"lastUpdateId": 30} | levels)
        await wait_for_events(lake, "book", 6)
        push_updates((29, 31))
        await wait_for_events(lake, "book", 7)

    events = read_recorded(lake, "book")
    assert [
        (event.is_snapshot, event.previous_sequence, event.sequence, event.bid_sizes) for event in events
    ] == [
        (True, None, 10, [1]),
        (False, 10, 12, [12]),
        (False, 12, 15, [15]),
        (False, 15, 17, [17]),
        (True, None, None, []),
        (True, None, 30, [1]),
        (False, 30, 31, [31]),
        (True, None, None, []),
    ]


async def test_mark_price_and_open_interest_are_recorded_for_derivatives_only(exchange, lake):
    now_ms, stream = get_now_ms(), "btcusdt@markPrice@1s"
    figure = {"symbol": "BTCUSDT", "openInterest": "12.5", "time": now_ms}
    exchange.intercept = lambda request: web.json_response(figure) if "openInterest" in request.path else None
    symbols = ["BTC/USDT", "BTC/USDT:USDT"]
    async with record_exchange(lake, exchange, "binance", symbols, mark_price=True, open_interest=True):
        await wait_until(lambda: exchange.is_subscribed(stream))
        exchange.push_json(
            stream, [{"e": "markPriceUpdate", "E": now_ms, "s": "BTCUSDT", "p": "100.5", "i": "100"}]
        )
        await wait_for_events(lake, "mark_price", 1)
        await wait_for_events(lake, "open_interest", 1)

    [mark], [interest] = read_recorded(lake, "mark_price"), read_recorded(lake, "open_interest")
    assert (mark.instrument, mark.ts, mark.price, mark.index_price) == (
        "BINANCEUSDM:BTCUSDT",
        now_ms * MS,
        100.5,
        100,
    )
    assert (interest.instrument, interest.quantity) == ("BINANCEUSDM:BTCUSDT", 12.5)


def iter_best_levels(events):
    """Yield each update's sequence number, with the best prices and sizes after it."""
    bids, asks = {}, {}
    for event in events:
        if event.is_snapshot:
            bids, asks = {}, {}
        for side, prices, sizes in (
            (bids, event.bid_prices, event.bid_sizes),
            (asks, event.ask_prices, event.ask_sizes),
        ):
            for price, size in zip(prices, sizes, strict=True):
                side[price] = size
                if not size:
                    del side[price]
        if not event.is_snapshot:
            yield event.sequence, (bid := max(bids), bids[bid], ask := min(asks), asks[ask])


@pytest.mark.slow
async def test_captured_messages_are_recorded_exactly(exchange, lake, samples):
    messages, snapshots = defaultdict(list), serve_snapshots(exchange)
    with gzip.open(samples / "books/spot_btcusdt_20240808.gz") as lines:
        for line in lines:
            message = json.loads(line.partition(b" ")[2])
            messages[message.get("stream", "snapshot")].append(message.get("data", message))
    tickers, trades, updates = messages[TICKER], messages["btcusdt@trade"], messages[DEPTH]

    async with record_exchange(lake, exchange, "binance", ["BTC/USDT"], trades=True, quotes=True, book=True):
        await wait_until(lambda: all(map(exchange.is_subscribed, (DEPTH, TICKER, TRADES))))
        exchange.push_json(DEPTH, updates[:10])
        snapshots += messages["snapshot"]
        streams = {DEPTH: updates[10:], TICKER: tickers, TRADES: trades}
        await asyncio.gather(*(asyncio.to_thread(exchange.push_json, *item) for item in streams.items()))
        for kind, count in {"quote": len(tickers), "trade": len(trades), "book": 3_450}.items():
            await wait_for_events(lake, kind, count)

    assert sorted(
        (int(trade.trade_id), trade.ts, trade.price, trade.size, trade.side)
        for trade in read_recorded(lake, "trade")
    ) == [
        (trade["t"], trade["T"] * MS, float(trade["p"]), float(trade["q"]), "sell" if trade["m"] else "buy")
        for trade in trades
    ]
    expected_quotes = [tuple(float(ticker[key]) for key in "bBaA") for ticker in tickers]
    quotes = read_recorded(lake, "quote")
    assert [(quote.bid, quote.bid_size, quote.ask, quote.ask_size) for quote in quotes] == expected_quotes

    events, ticker_ids = read_recorded(lake, "book"), [ticker["u"] for ticker in tickers]
    assert [event.ts // MS for event in events[1:-1]] == [update["E"] for update in updates[-3_449:]]
    assert list(iter_best_levels(events)) == [
        (update["u"], expected_quotes[bisect_right(ticker_ids, update["u"]) - 1])
        for update in updates[-3_449:]
    ]
    reader = replay.Lake(lake)
    books = list(reader.stream("2024-01-01", "now", kinds="book").iter_books())
    best_levels = [
        tuple(value for _, *level in book.get_levels(1).rows() for value in level) for book in books[1:-1]
    ]
    assert best_levels == [levels for _, levels in iter_best_levels(events)]
    assert reader.read_book(books[-2].instrument, as_of=books[-2].available_at).equals(books[-2].get_levels())
    assert not books[-1].is_valid
