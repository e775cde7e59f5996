"""Backfills and live feeds through ccxt's real client for each exchange."""

from dataclasses import replace

import polars as pl
import pytest

import ingest
from ingest.backfill import backfill
from ingest.sources.ccxt import series
from ingest.sources.ccxt.quirks import _QUIRKS, Quirks
from replay.times import to_text
from tests.ingest.sources.ccxt.recording import (
    MS,
    POLLING,
    read_recorded,
    record_exchange,
    wait_for_events,
    wait_until,
)
from tests.support.exchange_protocols import (
    DAY_MS,
    FUNDING_RATE,
    HOUR_MS,
    MINUTE_MS,
    VOLUME,
    Bitget,
    Bybit,
    Coinbase,
    Deribit,
    Gate,
    Hyperliquid,
    Kraken,
    Kucoin,
    MockTrade,
    Okx,
    serve_protocol,
)
from tests.support.exchange_server import get_now_ms
from tests.support.helpers import make_bars, read_events

TODAY_MS = get_now_ms() // DAY_MS * DAY_MS


@pytest.fixture
def server(request):
    with serve_protocol(request.param) as server:
        yield server


def parametrize_server(*server_classes):
    return pytest.mark.parametrize("server", server_classes, indirect=True)


def run_backfill(lake, server, kinds, start_days, end_days=0, timeframe="1h", symbol=None, **options):
    """Backfill between two ages in days."""
    all_series = series(
        server.name, [symbol or server.symbol], kinds=kinds, timeframes=[timeframe], endpoint=server.url
    )
    start, end = ((TODAY_MS - days * DAY_MS) * MS for days in (start_days, end_days))
    return backfill(lake, all_series, start, end, options=ingest.Options(**options))


def read_times(lake, kind):
    return [event.ts // MS for event in read_events(lake, kinds=kind)]


@pytest.mark.parametrize(
    ("server", "attributes"),
    [
        (Bybit, ("BYBIT:BTCUSD.P", 1, "USD", True)),
        (Okx, ("OKX:BTC-USDT-SWAP", 0.01, "USDT", False)),
        (Kraken, ("KRAKEN:XXBTZUSD", None, "USD", False)),
        (Coinbase, ("COINBASE:BTC-USD", None, "USD", False)),
        (Hyperliquid, ("HYPERLIQUID:BTCUSDC.P", 1, "USDC", False)),
        (Deribit, ("DERIBIT:BTC-PERPETUAL", 10, "USD", True)),
    ],
    indirect=["server"],
)
def test_backfill_stores_volumes_in_contracts_and_settled_rates(server, lake, attributes):
    assert run_backfill(lake, server, None, 25).failures == []

    hours = range(TODAY_MS - 25 * DAY_MS, TODAY_MS, HOUR_MS)
    bars = read_events(lake, kinds="bar")
    assert [(bar.ts // MS, bar.close, bar.volume) for bar in bars] == [(hour, 101, VOLUME) for hour in hours]
    settlements = hours[:: server.funding_step_ms // HOUR_MS] if ":" in server.symbol else []
    funding = read_events(lake, kinds="funding")
    assert [(event.ts // MS, event.rate) for event in funding] == [
        (time, FUNDING_RATE) for time in settlements
    ]
    [market] = read_events(lake, kinds="instrument")
    assert (market.instrument, market.multiplier, market.currency, market.is_inverse) == attributes


@parametrize_server(Gate, Kucoin)
def test_volume_that_ccxt_returns_in_contracts_is_unchanged(server, lake):
    assert run_backfill(lake, server, ["bar"], 1, symbol="BTC/USDT:USDT").failures == []
    assert [bar.volume for bar in read_events(lake, kinds="bar")] == [VOLUME] * 24


@parametrize_server(Kraken, Coinbase, Deribit)
def test_backfill_stores_every_trade_with_its_size_in_contracts(server, lake):
    start_ms = TODAY_MS - DAY_MS
    times = [start_ms - 500, *range(start_ms, start_ms + 30_000, 125), start_ms + HOUR_MS - 250]
    server.trades = [MockTrade(number, time) for number, time in enumerate(times)]
    all_series = series(server.name, [server.symbol], kinds=["trade"], endpoint=server.url)

    assert backfill(lake, all_series, start_ms * MS, (start_ms + HOUR_MS) * MS).failures == []
    assert [(trade.ts // MS, trade.size) for trade in read_events(lake)] == [(time, 3) for time in times[1:]]


@parametrize_server(Hyperliquid)
def test_market_with_an_index_for_its_id_is_named_by_its_pair(server, lake):
    assert run_backfill(lake, server, ["instrument"], 1, symbol="HYPEUSDC").failures == []
    assert [event.instrument for event in read_events(lake)] == ["HYPERLIQUID:HYPEUSDC"]


@parametrize_server(Okx)
def test_expired_funding_is_a_failure_and_is_not_covered(server, lake, cli):
    server.funding_since_ms = TODAY_MS - 90 * DAY_MS
    start, kept, end = (to_text((TODAY_MS - days * DAY_MS) * MS)[:10] for days in (365, 90, 0))
    arguments = (
        "okx",
        "--symbol",
        server.symbol,
        "--kind",
        "funding",
        "--endpoint",
        server.url,
        "--lake",
        lake,
    )

    result = cli("ingest", "ccxt", *arguments, "--from", start, "--to", end)
    assert result.status == 1
    assert f"no longer keeps {start} to {kept}" in result.err
    assert len(read_times(lake, "funding")) == 270
    assert "no longer keeps" in run_backfill(lake, server, ["funding"], 200, 199).failures[0]

    server.funding_since_ms = 0
    assert run_backfill(lake, server, ["funding"], 365).failures == []
    assert len(read_times(lake, "funding")) == 3 * 365


@parametrize_server(Hyperliquid, Gate, Kraken, Okx)
@pytest.mark.slow
def test_expired_candles_are_a_failure_and_the_rest_are_stored(server, lake):
    server.max_candles = min(server.max_candles, 10_000)
    kept_days = server.max_candles // 24

    [failure] = run_backfill(lake, server, ["bar"], kept_days + 5, kept_days - 5).failures

    assert "no longer keeps" in failure
    times = read_times(lake, "bar")
    assert 0 <= times[0] - (get_now_ms() // HOUR_MS - server.max_candles) * HOUR_MS <= 12 * HOUR_MS
    assert times == list(range(times[0], TODAY_MS - (kept_days - 5) * DAY_MS, HOUR_MS))


@parametrize_server(Okx)
@pytest.mark.parametrize("end_days", [0, 20])
def test_time_before_a_listing_is_no_failure_and_is_covered(server, lake, end_days):
    server.listed_ms = TODAY_MS - 3 * DAY_MS + 22 * HOUR_MS
    assert run_backfill(lake, server, ["bar", "funding"], 60, end_days).failures == []

    server.listed_ms = 0
    run_backfill(lake, server, ["bar"], 60, end_days)
    assert min(read_times(lake, "bar")) >= TODAY_MS - 21 * DAY_MS


@parametrize_server(Okx)
def test_range_for_which_a_server_shows_nothing_is_requested_again(server, lake):
    server.listed_ms = 2**62
    assert run_backfill(lake, server, ["bar"], 10).failures == []
    server.listed_ms = 0
    run_backfill(lake, server, ["bar"], 10)
    assert len(read_times(lake, "bar")) == 240


@parametrize_server(Bitget)
@pytest.mark.parametrize(("start_days", "end_days"), [(10, 0), (90, 20)])
def test_funding_is_paged_by_page_number(server, lake, start_days, end_days):
    server.funding_since_ms = TODAY_MS - 120 * DAY_MS
    assert run_backfill(lake, server, ["funding"], start_days, end_days).failures == []
    expected = range(TODAY_MS - start_days * DAY_MS, TODAY_MS - end_days * DAY_MS, 8 * HOUR_MS)
    assert read_times(lake, "funding") == list(expected)


@parametrize_server(Deribit)
def test_range_stored_in_ccxts_unit_must_be_replaced(server, lake, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(_QUIRKS, "deribit", Quirks())
        run_backfill(lake, server, ["funding"], 2)

    assert "--replace" in run_backfill(lake, server, ["funding"], 2).failures[0]
    assert run_backfill(lake, server, ["funding"], 2, replace=True).failures == []
    assert run_backfill(lake, server, ["funding"], 2).failures == []
    assert [(event.rate, event.revision) for event in read_events(lake)] == [(FUNDING_RATE, 0)] * 48


def store_bar(lake, server, open_ms, timeframe="1h"):
    ingest.append(
        lake, "bar", make_bars([100.0], open_ms * MS, instrument=server.instrument, timeframe=timeframe)
    )


def read_bars(lake):
    return [(bar.timeframe, bar.ts // MS, bar.close, bar.volume) for bar in read_recorded(lake, "bar")]


@parametrize_server(Bybit, Okx, Kraken, Hyperliquid)
@pytest.mark.slow
async def test_socket_candle_is_recorded_when_the_next_opens(server, lake, get_hour_open):
    store_bar(lake, server, get_hour_open(3))
    server.listed_ms = 2**62
    async with record_exchange(lake, server, timeframes=["1h"]):
        await wait_until(lambda: server.is_subscribed(server.topics["bar"]))
        for age, close in [(2, 102), (2, 103), (1, 104), (0, 105)]:
            server.push_candle(get_hour_open(age), close)
        await wait_for_events(lake, "bar", 2)
    assert read_bars(lake) == [("1h", get_hour_open(2), 103, VOLUME), ("1h", get_hour_open(1), 104, VOLUME)]


@parametrize_server(Kraken)
async def test_each_timeframe_gets_its_own_candles(server, lake, get_hour_open):
    start_ms, server.listed_ms = get_hour_open(1), 2**62
    for timeframe in ("1m", "5m"):
        store_bar(lake, server, start_ms - HOUR_MS, timeframe)
    async with record_exchange(lake, server, timeframes=["1m", "5m"]):
        await wait_until(lambda: server.is_subscribed("ohlc1") and server.is_subscribed("ohlc5"))
        # Minute 2 is followed by no adjacent candle, so its length is unverified.
        for minutes, offset in [(1, 0), (1, 1), (1, 2), (1, 5), (5, 0), (5, 5)]:
            server.push_candle(start_ms + offset * MINUTE_MS, 100 + minutes, minutes)
        await wait_for_events(lake, "bar", 3)
    assert sorted(read_bars(lake)) == [
        ("1m", start_ms, 101, VOLUME),
        ("1m", start_ms + MINUTE_MS, 101, VOLUME),
        ("5m", start_ms, 105, VOLUME),
    ]


@parametrize_server(Okx)
async def test_series_is_polled_if_the_sockets_days_are_not_utc_days(server, lake, caplog):
    today_ms = get_now_ms() // DAY_MS * DAY_MS
    store_bar(lake, server, today_ms - 4 * DAY_MS, "1d")
    server.listed_ms = 2**62
    async with record_exchange(lake, server, timeframes=["1d"], catch_up="5d", polling=POLLING):
        await wait_until(lambda: server.is_subscribed("candle1D"))
        for age in (2, 1):
            server.push_candle(today_ms - age * DAY_MS - 8 * HOUR_MS, 105, "candle1D")
        await wait_until(lambda: "not on the UTC grid of 1d" in caplog.text)
        server.listed_ms = today_ms - 2 * DAY_MS
        await wait_for_events(lake, "bar", 2)
    assert read_bars(lake) == [("1d", today_ms - age * DAY_MS, 101, VOLUME) for age in (2, 1)]


@parametrize_server(Coinbase)
async def test_timeframe_that_the_socket_lacks_is_polled(server, lake, get_hour_open, caplog):
    store_bar(lake, server, get_hour_open(2))
    server.listed_ms = get_hour_open(1)
    async with record_exchange(lake, server, timeframes=["1h"]):
        await wait_for_events(lake, "bar", 1)
    assert read_bars(lake) == [("1h", get_hour_open(1), 101, VOLUME)]
    assert "reconnecting" not in caplog.text


async def assert_trades_are_recorded_once(server, lake):
    start_ms = get_now_ms() // 1000 * 1000 - 60_000
    earlier = {"ts": [start_ms * MS], "trade_id": ["0"], "price": [1.0], "size": [1.0]}
    ingest.append(lake, "trade", pl.DataFrame(earlier), instrument=server.instrument)
    trades = [MockTrade(number, start_ms + 1000 + number // 2 * 250, 100 + number) for number in range(1, 6)]
    server.trades, topic = trades[:3], server.topics.get("trade")
    async with record_exchange(lake, server, trades=True, polling=replace(POLLING, recheck_ns=100 * MS)):
        await wait_for_events(lake, "trade", 3)
        if topic:
            await wait_until(lambda: server.is_subscribed(topic))
            for trade in trades[1:4]:
                server.push_trade(trade)
            await wait_for_events(lake, "trade", 4)
        server.trades = trades
        await wait_until(lambda: read_recorded(lake, "trade")[-1].price == 105)
    recorded = sorted((trade.ts // MS, trade.price, trade.size) for trade in read_recorded(lake, "trade"))
    assert recorded == [trade[1:] for trade in trades]


@parametrize_server(Bybit, Okx, Kraken, Coinbase, Hyperliquid, Kucoin)
@pytest.mark.slow
async def test_trade_from_both_the_socket_and_a_poll_is_recorded_once(server, lake):
    await assert_trades_are_recorded_once(server, lake)


@parametrize_server(Kucoin)
async def test_polled_trade_without_the_sockets_id_is_recorded_once(server, lake, monkeypatch):
    monkeypatch.setitem(_QUIRKS, "kucoin", Quirks())
    await assert_trades_are_recorded_once(server, lake)


@parametrize_server(Bybit, Okx, Kraken, Coinbase, Hyperliquid)
@pytest.mark.slow
async def test_every_quote_of_a_burst_is_recorded_in_order(server, lake):
    quotes = [((99, size), (101, 2)) for size in range(1, 30)]
    async with record_exchange(lake, server, quotes=True):
        await wait_until(lambda: server.is_subscribed(server.topics["quote"]))
        for bid, ask in quotes:
            server.push_quote(bid, ask)
        await wait_for_events(lake, "quote", len(quotes))
    assert [
        ((quote.bid, quote.bid_size), (quote.ask, quote.ask_size)) for quote in read_recorded(lake, "quote")
    ] == quotes


@parametrize_server(Bybit, Okx, Hyperliquid)
@pytest.mark.slow
async def test_mark_prices_and_open_interest_are_recorded(server, lake):
    async with record_exchange(lake, server, mark_price=True, open_interest=True):
        await wait_until(lambda: server.is_subscribed(server.topics["mark_price"]))
        for price in (100.5, 100.25):
            server.push_mark_price(price)
        await wait_for_events(lake, "mark_price", 2)
        await wait_for_events(lake, "open_interest", 1)
    assert [event.price for event in read_recorded(lake, "mark_price")] == [100.5, 100.25]
    assert [event.quantity for event in read_recorded(lake, "open_interest")] == [900]


@parametrize_server(Kraken)
@pytest.mark.parametrize(
    ("flag", "cause"), [("--mark-price", "only derivatives"), ("--open-interest", "cannot record")]
)
def test_kind_that_no_market_has_is_an_error(server, lake, cli, flag, cause):
    result = cli(
        "ingest",
        "live",
        "--ccxt",
        "kraken",
        "--symbol",
        "BTC/USD",
        flag,
        "--endpoint",
        server.url,
        "--lake",
        lake,
    )
    assert result.status == 1
    assert cause in result.err


GAP = (True, {}, {})


def read_book_messages(lake):
    return [
        (
            event.is_snapshot,
            dict(zip(event.bid_prices, event.bid_sizes, strict=True)),
            dict(zip(event.ask_prices, event.ask_sizes, strict=True)),
        )
        for event in read_recorded(lake, "book")
    ]


async def push_snapshot(server, sequence, bids, asks):
    await wait_until(lambda: server.is_subscribed(server.topics["book"]))
    server.push_book(sequence, bids, asks, is_snapshot=True)


@parametrize_server(Bybit, Okx, Kraken, Coinbase)
async def test_lost_book_message_is_a_gap_that_a_new_snapshot_ends(server, lake):
    topic = server.topics["book"]
    async with record_exchange(lake, server, book=True, quotes=True):
        await push_snapshot(server, 10, [(99, 1), (98, 2)], [(101, 3)])
        first_socket = server.sockets[topic]
        server.push_book(11, [(99, 0)], [])
        server.push_book(12, [], [(102, 4.5)])
        server.push_book(14, [(97, 5)], [])
        await wait_until(lambda: server.sockets[topic] is not first_socket)
        await push_snapshot(server, 20, [(96, 6)], [(103, 7)])
        server.push_book(21, [(96, 8)], [])
        await wait_for_events(lake, "book", 6)

    assert read_book_messages(lake) == [
        (True, {99: 1, 98: 2}, {101: 3}),
        (False, {99: 0}, {}),
        (False, {}, {102: 4.5}),
        GAP,
        (True, {96: 6}, {103: 7}),
        (False, {96: 8}, {}),
        GAP,
    ]
    if server.name in ("bybit", "okx"):
        sequences = [(event.previous_sequence, event.sequence) for event in read_recorded(lake, "book")]
        assert sequences[:3] == [(None, 10), (10, 11), (11, 12)]


@parametrize_server(Hyperliquid, Bybit)
async def test_closed_socket_is_a_gap(server, lake):
    async with record_exchange(lake, server, book=True):
        await push_snapshot(server, 1, [(99, 1)], [(101, 2)])
        await push_snapshot(server, 1, [(98, 1)], [(101, 2)])
        server.close_socket(server.topics["book"])
        await push_snapshot(server, 5, [(97, 1)], [(101, 2)])
        await wait_for_events(lake, "book", 4)
    first, second, third = ((True, {price: 1}, {101: 2}) for price in (99, 98, 97))
    assert read_book_messages(lake) == [first, second, GAP, third, GAP]


@parametrize_server(Kraken)
async def test_level_that_leaves_the_subscribed_depth_is_deleted(server, lake):
    async with record_exchange(lake, server, book=True):
        await push_snapshot(server, 1, [(99, 1)], [(price, 1) for price in range(101, 201)])
        server.push_book(2, [], [(100.5, 2)])
        await wait_for_events(lake, "book", 2)
    assert read_book_messages(lake)[1] == (False, {}, {100.5: 2, 200: 0})


@parametrize_server(Bybit)
async def test_update_of_an_empty_book_is_recorded_as_a_snapshot(server, lake):
    async with record_exchange(lake, server, book=True):
        await push_snapshot(server, 1, [], [])
        server.push_book(2, [(99, 1)], [])
        await wait_for_events(lake, "book", 2)
    assert read_book_messages(lake) == [GAP, (True, {99: 1}, {}), GAP]
