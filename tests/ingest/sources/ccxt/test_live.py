import asyncio
import json
import signal

import polars as pl
import pytest
from aiohttp import web

import ingest
from ingest.sources.ccxt import PollingConfig, followers, live_feed
from replay.errors import InputError
from tests.ingest.sources.ccxt.recording import (
    MS,
    POLLING,
    read_recorded,
    record_exchange,
    wait_for_events,
    wait_until,
)
from tests.support.exchange_server import get_now_ms, make_agg_trade, make_kline
from tests.support.helpers import make_bars, spawn_command


@pytest.fixture
def run_recorder(exchange, lake):
    def run(name="binance", symbols=("BTC/USDT",), timeframes=("1h",), **options):
        return record_exchange(lake, exchange, name, symbols, timeframes=timeframes, **options)

    return run


def make_candle(open_ms, close=100.0):
    return make_kline(open_ms, close, "1h")


def store_bar(lake, open_ms, instrument="BINANCE:BTCUSDT"):
    frame = make_bars([100.0], open_ms * MS, instrument=instrument, volume=2.5).with_columns(
        high=9000.0, low=1.0
    )
    ingest.append(lake, "bar", frame)


def read_bar_history(lake):
    return [(bar.ts // MS, bar.close, bar.revision) for bar in read_recorded(lake, "bar")]


async def test_only_closed_candles_are_recorded_and_a_changed_one_is_a_revision(
    exchange, run_recorder, lake, get_hour_open
):
    store_bar(lake, get_hour_open(3))
    async with run_recorder():
        await wait_until(lambda: exchange.is_subscribed("btcusdt@kline_1h"))
        for age, close, closed in [(2, 1, False), (2, 2, True), (2, 2, True), (1, 3, True), (0, 4, False)]:
            exchange.push_kline(make_candle(get_hour_open(age), close), closed, interval="1h")
        await wait_for_events(lake, "bar", 2)
        exchange.push_kline(make_candle(get_hour_open(2), 5), True, interval="1h")
        await wait_for_events(lake, "bar", 3)

    assert read_bar_history(lake) == [
        (get_hour_open(2), 2, 0),
        (get_hour_open(1), 3, 0),
        (get_hour_open(2), 5, 1),
    ]
    assert {(bar.quote_volume, bar.trades, bar.source) for bar in read_recorded(lake, "bar")} == {
        (250.25, 7, "ccxt")
    }


async def test_without_a_closed_flag_a_later_candle_closes_the_one_before(
    exchange, run_recorder, lake, get_hour_open
):
    store_bar(lake, get_hour_open(4), "ASTER:BTCUSDT")
    stream = "btcusdt@kline_1h"
    async with run_recorder("aster"):
        await wait_until(lambda: exchange.is_subscribed(stream))
        for age, close in [(3, 1), (3, 2), (2, 3)]:
            exchange.push_kline(make_candle(get_hour_open(age), close), False, interval="1h")
        await wait_for_events(lake, "bar", 1)

        # The forming candle closes during the disconnect, so its last socket update is stale.
        exchange.drop_sockets()
        await wait_until(lambda: exchange.is_subscribed(stream))
        for age, close in [(1, 4), (0, 5)]:
            exchange.push_kline(make_candle(get_hour_open(age), close), False, interval="1h")
        await wait_for_events(lake, "bar", 2)

    assert read_bar_history(lake) == [(get_hour_open(3), 2, 0), (get_hour_open(1), 4, 0)]


async def test_missed_bars_are_recorded_first_after_a_disconnect(exchange, run_recorder, lake, get_hour_open):
    store_bar(lake, get_hour_open(5))
    stream = "btcusdt@kline_1h"
    async with run_recorder():
        await wait_until(lambda: exchange.is_subscribed(stream))
        exchange.push_kline(make_candle(get_hour_open(4)), True, interval="1h")
        await wait_for_events(lake, "bar", 1)
        exchange.drop_sockets()
        exchange.add_klines([make_candle(get_hour_open(age)) for age in (4, 3, 2)], interval="1h")
        await wait_until(lambda: exchange.is_subscribed(stream))
        exchange.push_kline(make_candle(get_hour_open(1)), True, interval="1h")
        await wait_for_events(lake, "bar", 4)

    assert read_bar_history(lake) == [(get_hour_open(age), 100, 0) for age in (4, 3, 2, 1)]


async def test_restart_fetches_only_the_catch_up_window(exchange, run_recorder, lake, get_hour_open, caplog):
    store_bar(lake, get_hour_open(50))
    exchange.add_klines([make_candle(get_hour_open(age)) for age in range(60)], interval="1h")
    start_ns = get_now_ms() * MS
    async with run_recorder(catch_up="5h"):
        await wait_for_events(lake, "bar", 5)

    assert read_bar_history(lake) == [(get_hour_open(age), 100, 0) for age in (5, 4, 3, 2, 1)]
    assert caplog.text.count("is left to a backfill") == 1
    assert min(bar.available_at for bar in read_recorded(lake, "bar")) > start_ns


async def test_an_exchange_without_sockets_is_polled_for_bars_and_corrections(
    exchange, run_recorder, lake, get_hour_open
):
    store_bar(lake, get_hour_open(3), "COINSPH:BTCUSDT")
    exchange.add_klines([make_candle(get_hour_open(age)) for age in (3, 2, 1, 0)], interval="1h")
    async with run_recorder("coinsph", polling=POLLING):
        await wait_for_events(lake, "bar", 2)
        exchange.add_klines([make_candle(get_hour_open(2), 99)], interval="1h")
        await wait_for_events(lake, "bar", 3)

    assert read_bar_history(lake) == [
        (get_hour_open(2), 100, 0),
        (get_hour_open(1), 100, 0),
        (get_hour_open(2), 99, 1),
    ]


async def test_a_new_series_starts_now_and_is_polled_at_each_close_while_sockets_fail(
    exchange, run_recorder, lake
):
    start_ns = get_now_ms()
    seconds = range(start_ns // 1000 - 100, start_ns // 1000 + 60)
    exchange.add_klines([make_kline(second * 1000, interval="1s") for second in seconds], interval="1s")
    exchange.accepts_sockets = False
    async with run_recorder(timeframes=["1s"]):
        await wait_for_events(lake, "bar", 2)

    first, second, *_ = read_recorded(lake, "bar")
    assert first.ts // MS > start_ns - 1000
    assert second.ts - first.ts == 1000 * MS


async def test_funding_is_recorded_where_the_market_has_it(exchange, run_recorder, lake, get_hour_open):
    stored = {"instrument": ["BINANCEUSDM:BTCUSDT"], "ts": [get_hour_open(17) * MS], "rate": [0.1]}
    ingest.append(lake, "funding", pl.DataFrame(stored))
    rates = exchange.funding["fapi", "BTCUSDT"] = {get_hour_open(17) + 4: 0.1, get_hour_open(9) + 1: 0.2}
    async with run_recorder(symbols=["BTC/USDT", "BTC/USDT:USDT"], polling=POLLING):
        await wait_for_events(lake, "funding", 1)
        rates[get_hour_open(1)] = -0.3
        await wait_for_events(lake, "funding", 2)

    assert [(event.instrument, event.ts // MS, event.rate) for event in read_recorded(lake, "funding")] == [
        ("BINANCEUSDM:BTCUSDT", get_hour_open(9), 0.2),
        ("BINANCEUSDM:BTCUSDT", get_hour_open(1), -0.3),
    ]


def make_past_trades(lake, count, instrument="BINANCE:BTCUSDT", per_ms=3):
    """Return trades from a minute ago, and store an earlier one from which the feed catches up."""
    first_us = (get_now_ms() - 60_000) * 1000
    earlier = {"ts": [first_us * 1000 - 10**9], "trade_id": ["0"], "price": [1.0], "size": [1.0]}
    ingest.append(lake, "trade", pl.DataFrame(earlier), instrument=instrument)
    return [make_agg_trade(number, first_us + number // per_ms * 1000 + 7) for number in range(1, count + 1)]


async def test_trades_are_recorded_once_across_disconnect_and_restart(exchange, run_recorder, lake):
    trades, listed, stream = make_past_trades(lake, 40), exchange.trades["api", "BTCUSDT"], "btcusdt@aggTrade"
    async with run_recorder(trades=True):
        await wait_until(lambda: exchange.is_subscribed(stream))
        listed += trades[:10]
        exchange.push_trades(trades[4:10])
        await wait_for_events(lake, "trade", 10)
        exchange.drop_sockets()
        listed += trades[10:30]
        await wait_until(lambda: exchange.is_subscribed(stream))
        exchange.push_trades(trades[21:30])
        await wait_for_events(lake, "trade", 30)
    listed += trades[30:]
    async with run_recorder(trades=True):
        await wait_for_events(lake, "trade", 40)

    assert sorted(
        (trade.trade_id, trade.ts, trade.revision) for trade in read_recorded(lake, "trade")
    ) == sorted((f"a{trade['a']}", trade["T"] * 1000, 0) for trade in trades)


async def test_a_burst_of_trades_in_any_order_is_all_delivered(exchange, run_recorder, lake):
    trades = make_past_trades(lake, 3_000, per_ms=1)
    trades[-2:] = reversed(trades[-2:])
    async with run_recorder(trades=True):
        await wait_until(lambda: exchange.is_subscribed("btcusdt@aggTrade"))
        exchange.push_trades(trades)
        await wait_for_events(lake, "trade", 3_000)
    assert len(read_recorded(lake, "trade")) == 3_000


async def test_trades_that_overflow_while_the_api_is_down_are_fetched_later(
    exchange, run_recorder, lake, monkeypatch
):
    monkeypatch.setattr(followers, "MAX_QUEUED_ROWS", 5)
    trades = exchange.trades["api", "BTCUSDT"] = make_past_trades(lake, 60)
    exchange.intercept = lambda request: web.Response(status=503) if "aggTrades" in request.path else None
    async with run_recorder(trades=True):
        await wait_until(lambda: exchange.is_subscribed("btcusdt@aggTrade"))
        for start in range(10, 60, 10):
            exchange.push_trades(trades[start : start + 10])
            await asyncio.sleep(0.02)
        exchange.intercept = lambda request: None
        await wait_for_events(lake, "trade", 60)
    assert len(read_recorded(lake, "trade")) == 60


async def test_polled_trades_without_ids_are_not_repeated(exchange, run_recorder, lake):
    trades = [trade | {"a": None} for trade in make_past_trades(lake, 12, "COINSPH:BTCUSDT", per_ms=4)]
    async with run_recorder("coinsph", polling=POLLING, trades=True):
        for count in (5, 6, 12):
            exchange.trades["api", "BTCUSDT"] = trades[:count]
            await wait_for_events(lake, "trade", count)
    request_count = len(exchange.list_queries("trades"))
    async with run_recorder("coinsph", polling=POLLING, trades=True):
        await wait_until(lambda: len(exchange.list_queries("trades")) > request_count + 6)

    assert [trade.ts // MS for trade in read_recorded(lake, "trade")] == [
        trade["T"] // 1000 for trade in trades
    ]


async def test_failing_and_unknown_symbols_do_not_affect_others(
    exchange, run_recorder, lake, get_hour_open, caplog
):
    for base in ("BTC", "ETH", "NEW"):
        store_bar(lake, get_hour_open(2), f"BINANCE:{base}USDT")
        exchange.add_klines([make_candle(get_hour_open(1))], f"{base}USDT", interval="1h")
    outages = [web.Response(status=503), web.Response(status=429, headers={"Retry-After": "0"})]
    responses = {"ETHUSDT": {"code": -1121, "msg": "Invalid symbol."}, "NEWUSDT": [["junk"]]}

    def intercept_request(request):
        response = responses.get(request.query.get("symbol"))
        return outages.pop() if outages else response and web.json_response(response)

    exchange.intercept = intercept_request
    async with run_recorder(symbols=["ETH/USDT", "NEW/USDT", "NOPE/USDT", "BTC/USDT"]):
        await wait_for_events(lake, "bar", 1)
        await wait_until(lambda: "Invalid symbol" in caplog.text and "TypeError" in caplog.text)
        del responses["ETHUSDT"]
        await wait_for_events(lake, "bar", 2)

    assert [bar.instrument for bar in read_recorded(lake, "bar")] == ["BINANCE:BTCUSDT", "BINANCE:ETHUSDT"]
    assert "binance has no market 'NOPE/USDT'" in caplog.text


async def test_feed_without_a_known_symbol_raises_input_error(exchange, lake):
    with pytest.raises(InputError, match="did you mean 'BTC/USDT'"):
        await ingest.record(lake, live_feed("binance", ["BTC/USTD"], endpoint=exchange.url))


def test_retries_back_off_with_jitter_up_to_a_limit():
    polling = PollingConfig()
    for failures, max_seconds in [(1, 1), (2, 2), (5, 16), (10_000, 60)]:
        waits = {polling.compute_backoff_ns(failures) / 1e9 for _ in range(20)}
        assert len(waits) > 1
        assert max_seconds / 2 <= min(waits) <= max(waits) <= max_seconds


async def test_the_command_records_for_a_follower_and_stops_cleanly(exchange, lake, get_hour_open):
    store_bar(lake, get_hour_open(3), "BINANCEUSDM:BTCUSDT")
    exchange.add_klines([make_candle(get_hour_open(2), 1)], api="fapi", interval="1h")
    feed = ("--ccxt", "binanceusdm", "--symbol", "BTCUSDT", "--timeframe", "1h", "--endpoint", exchange.url)
    with (
        spawn_command(
            "replay", "--from", get_now_ms() * MS, "--follow", "--kind", "bar", "--lake", lake
        ) as follower,
        spawn_command("ingest", "live", *feed, "--lake", lake) as recorder,
    ):
        try:
            await wait_until(lambda: exchange.is_subscribed("btcusdt@kline_1h"))
            exchange.push_kline(make_candle(get_hour_open(1), 2), True, interval="1h")
            await wait_for_events(lake, "bar", 2)
            closes = [json.loads(follower.stdout.readline())["close"] for _ in range(2)]
            recorder.send_signal(signal.SIGTERM)
            _, messages = recorder.communicate(timeout=30)
        finally:
            follower.kill()
            recorder.kill()

    assert (recorder.returncode, closes) == (0, [1, 2])
    assert messages.decode().count("\n") == 1
    assert read_bar_history(lake) == [(get_hour_open(2), 1, 0), (get_hour_open(1), 2, 0)]
