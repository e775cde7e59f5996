import json

import polars as pl
import pytest
from aiohttp import web

import ingest
from ingest.backfill import backfill
from ingest.sources.ccxt import series
from replay.times import HOUR, MINUTE, SECOND, to_ns
from tests.support.exchange_server import get_now_ms, make_agg_trade, make_kline, select_oldest_page
from tests.support.helpers import compute_digest, read_events

DAY_MS = to_ns("2024-01-01") // 10**6
ONE_DAY = ("--from", "2024-01-01", "--to", "2024-01-02")


def to_ms(time):
    return to_ns(time) // 10**6


def make_minute_klines(numbers):
    return [make_kline(DAY_MS + 60_000 * number, 100 + number % 50) for number in numbers]


@pytest.fixture
def run_backfill(cli, exchange, lake):
    def run(*arguments, name="binance", symbol="BTC/USDT", span=ONE_DAY):
        common = ("--symbol", symbol, "--endpoint", exchange.url, "--lake", lake)
        return cli("ingest", "ccxt", name, *common, *span, *arguments)

    return run


def run_backfill_at(now, lake, exchange, start="2024-01-01T12:00"):
    all_series = series("binance", ["BTC/USDT"], kinds=["bar"], endpoint=exchange.url)
    return backfill(lake, all_series, start, "2024-01-02", options=ingest.Options(clock=lambda: to_ns(now)))


def test_a_bar_is_available_at_its_close_whatever_close_time_the_vendor_gives(exchange, run_backfill, lake):
    exchange.add_klines([make_kline(to_ms("2024-01-01T10:00"), 101.5)])
    exchange.trades["api", "BTCUSDT"] = [make_agg_trade(8, to_ms("2024-01-01T10:00:30") * 1000 + 123)]
    span = ("--from", "2024-01-01T10:00", "--to", "2024-01-01T11:00")

    assert run_backfill("--kind", "bar", "--kind", "trade", span=span).status == 0

    trade, bar = read_events(lake)
    assert (trade.available_at, trade.trade_id) == (to_ns("2024-01-01T10:00:30.000123"), "a8")
    assert (trade.price, trade.size, trade.side, trade.conditions) == (100.0, 0.5, "sell", "aggregated")
    assert (bar.instrument, bar.available_at) == ("BINANCE:BTCUSDT", to_ns("2024-01-01T10:01"))
    assert (bar.close, bar.volume, bar.quote_volume, bar.trades) == (101.5, 2.5, 250.25, 7)


def test_unfinished_candle_is_dropped_and_later_stored_as_revision_zero(exchange, lake):
    exchange.add_klines([*make_minute_klines([720, 721]), make_kline(to_ms("2024-01-01T12:02"), 1.0)])
    assert run_backfill_at("2024-01-01T12:02:20", lake, exchange).counts["unfinished bars dropped"] == 1
    assert [bar.ts for bar in read_events(lake)] == [to_ns("2024-01-01T12:00"), to_ns("2024-01-01T12:01")]

    exchange.add_klines([make_kline(to_ms("2024-01-01T12:02"), 2.0)])
    run_backfill_at("2024-01-01T12:03:20", lake, exchange)

    last = read_events(lake)[-1]
    assert (last.close, last.revision, last.available_at) == (2.0, 0, to_ns("2024-01-01T12:03"))


def test_a_candle_is_unfinished_until_the_exchanges_clock_has_passed_its_close(exchange, lake):
    exchange.add_klines(make_minute_klines([720, 721]))
    exchange.clock_lag_seconds = 30
    run_backfill_at("2024-01-01T12:02:20", lake, exchange)
    assert [bar.ts for bar in read_events(lake)] == [to_ns("2024-01-01T12:00")]


def test_funding_is_stored_as_it_settled_and_a_second_source_adds_none(exchange, run_backfill, lake):
    times = ["00:00", "08:00", "09:00", "10:00:00.020"]
    exchange.funding["fapi", "BTCUSDT"] = {to_ms(f"2024-01-01T{time}"): 0.0001 for time in times}
    assert run_backfill("--kind", "funding", name="binanceusdm", symbol="BTCUSDT").status == 0
    duplicate = {"instrument": ["BINANCEUSDM:BTCUSDT"], "ts": ["2024-01-01T10:00Z"], "rate": [0.0001]}
    ingest.append(lake, "funding", pl.DataFrame(duplicate))

    assert [(event.ts, event.available_at - event.ts, event.rate) for event in read_events(lake)] == [
        (to_ns("2024-01-01") + hours * HOUR, 5 * MINUTE, 0.0001) for hours in (0, 8, 9, 10)
    ]


def select_from_rounded_start(rows, start, end, limit):
    return select_oldest_page(rows, start // 3_600_000 * 3_600_000, end, limit)


def select_after_start(rows, start, end, limit):
    return select_oldest_page(rows, start + 1, end, limit)


def select_ignoring_end(rows, start, end, limit):
    return select_oldest_page(rows, start, 2**62, limit)


def select_within_one_page(rows, start, end, limit):
    return select_oldest_page(rows, start, min(end, start + limit * 60_000 - 1), limit)


def select_newest_in_range(rows, start, end, limit):
    return select_oldest_page(rows, start, end, None)[-limit:]


def select_before_end(rows, start, end, limit):
    return select_oldest_page(rows, 0, end, None)[-limit:]


def select_newest(rows, start, end, limit):
    return rows[-limit:]


def select_oldest(rows, start, end, limit):
    return rows[:limit]


@pytest.mark.parametrize("page_size", [100, 1_000])
@pytest.mark.parametrize(
    "select_page",
    [
        select_oldest_page,
        select_from_rounded_start,
        select_after_start,
        select_ignoring_end,
        select_within_one_page,
        select_newest_in_range,
    ],
)
def test_each_paging_scheme_returns_exactly_the_requested_candles(
    exchange, run_backfill, lake, select_page, page_size
):
    minute_numbers = [*range(-30, 250), *range(700, 800), *range(2_100, 2_400, 7), *range(2_700, 3_000)]
    exchange.add_klines(make_minute_klines(minute_numbers))
    exchange.select_page, exchange.page_size = select_page, page_size

    result = run_backfill("--kind", "bar", span=("--from", "2024-01-01T00:10:30", "--to", "2024-01-03"))

    assert result.status == 0, result.err
    stored = [(bar.ts - to_ns("2024-01-01")) // MINUTE for bar in read_events(lake, kinds="bar")]
    assert stored == [number for number in minute_numbers if 10 < number < 2_880]


def test_a_server_that_reads_only_the_end_is_paged_backwards(exchange, run_backfill, lake):
    exchange.add_klines(make_minute_klines([*range(-200, 1_400), *range(1_500, 2_000)]))
    exchange.select_page, exchange.page_size = select_before_end, 300
    assert run_backfill("--kind", "bar").status == 0
    assert len(read_events(lake, kinds="bar")) == 1_400


@pytest.mark.parametrize("select_page", [select_newest, select_oldest])
def test_a_server_that_ignores_the_start_is_an_error_and_covers_nothing(
    exchange, run_backfill, lake, select_page
):
    exchange.add_klines(make_minute_klines(range(2_000)))
    exchange.select_page = select_page

    result = run_backfill("--kind", "bar")
    assert result.status == 1
    assert "ignores the start time" in result.err

    exchange.select_page = select_oldest_page
    assert run_backfill("--kind", "bar").status == 0
    assert len(read_events(lake, kinds="bar")) == 1_440


def test_a_server_that_fills_from_the_present_is_an_error(exchange, run_backfill):
    exchange.add_klines(make_minute_klines(range(3_000)))
    exchange.select_page = lambda rows, start, end, limit: select_newest_in_range(rows, start, 2**62, limit)
    result = run_backfill("--kind", "bar")
    assert result.status == 1
    assert "gives only its newest page" in result.err


def test_server_with_only_recent_candles_fails_with_the_missing_range(exchange, run_backfill, lake):
    exchange.add_klines(make_minute_klines(range(1_200, 1_500)))
    exchange.select_page = select_ignoring_end
    result = run_backfill("--kind", "bar")
    assert result.status == 1
    assert len(read_events(lake, kinds="bar")) == 240
    assert "no longer keeps 2024-01-01 to 2024-01-01T20:00:00Z" in result.err


def test_stray_candle_is_rejected_to_a_file_and_the_others_are_stored(exchange, run_backfill, lake):
    klines = make_minute_klines(range(300))
    klines[7][4] = None
    exchange.add_klines(klines)
    result = run_backfill("--kind", "bar")
    assert (result.status, len(read_events(lake, kinds="bar"))) == (0, 299)
    assert "1 invalid rows rejected" in result.err
    assert len(list((lake / "_rejected").iterdir())) == 1


def test_candles_of_another_length_are_not_stored(exchange, run_backfill, lake):
    exchange.add_klines(make_minute_klines(range(300)), interval="1h")
    result = run_backfill("--kind", "bar", "--timeframe", "1h")
    assert (result.status, lake.exists()) == (1, False)
    assert "candles 60 s apart as 1h bars" in result.err


def test_throttling_errors_and_a_transient_empty_page_are_retried(exchange, run_backfill, lake):
    exchange.add_klines(make_minute_klines(range(900)))
    responses = [
        web.Response(status=429, headers={"Retry-After": "0"}),
        web.json_response([]),
        web.Response(status=503),
    ]
    exchange.intercept = lambda request: responses.pop(0) if responses and "klines" in request.path else None
    assert run_backfill("--kind", "bar").status == 0
    assert len(read_events(lake, kinds="bar")) == 900


def test_rerun_requests_only_the_overlap_and_stores_its_correction(exchange, run_backfill, lake):
    exchange.add_klines(make_minute_klines(range(1_440)))
    run_backfill()
    before = compute_digest(lake)
    assert "nothing to store" in run_backfill("--overlap", "10m").err
    assert compute_digest(lake) == before

    exchange.requests.clear()
    exchange.add_klines([make_kline(to_ms("2024-01-01T23:55"), 107.0)])
    run_backfill("--overlap", "10m")

    assert [int(query["startTime"]) for query in exchange.list_queries("klines")] == [
        to_ms("2024-01-01T23:49")
    ]
    last = read_events(lake, kinds="bar")[-1]
    assert (last.ts, last.close, last.revision) == (to_ns("2024-01-01T23:55"), 107.0, 1)


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (lambda: web.json_response({"code": -1121, "msg": "Invalid symbol."}, status=400), "Invalid symbol"),
        (lambda: web.json_response([[DAY_MS, "1", None]]), "is no value"),
        (lambda: web.json_response([["soon"]]), "TypeError"),
    ],
)
def test_failing_or_unknown_symbol_does_not_affect_others(exchange, run_backfill, lake, response, cause):
    exchange.add_klines(make_minute_klines(range(3)))
    exchange.intercept = lambda request: response() if request.query.get("symbol") == "ETHUSDT" else None

    result = run_backfill("--symbol", "ETH/USDT", "--symbol", "BTC/USTD", "--kind", "bar")

    assert result.status == 1
    assert cause in result.err
    assert "no market 'BTC/USTD'; did you mean 'BTC/USDT'?" in result.err
    assert [bar.instrument for bar in read_events(lake)] == ["BINANCE:BTCUSDT"] * 3


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((), {"name": "binanse"}, "did you mean 'binance'?"),
        (("--timeframe", "7m"), {}, "binance has no 7m bars; it has 1s, 1m, 3m"),
        (("--kind", "trades"), {}, "did you mean 'trade'?"),
        (("--kind", "funding"), {}, "no funding history for BTC/USDT"),
        ((), {"symbol": "NOPE"}, "has no market 'NOPE'"),
    ],
)
def test_invalid_arguments_print_a_one_line_error(run_backfill, lake, arguments, options, cause):
    result = run_backfill(*arguments, **options)
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert cause in result.err
    assert not lake.exists()


def test_spot_and_perpetual_markets_of_one_id_are_different_instruments(exchange, run_backfill, lake):
    for api, symbol, close in (("api", "BTCUSDT", 1), ("fapi", "BTCUSDT", 2), ("dapi", "BTCUSD_PERP", 3)):
        exchange.add_klines([make_kline(DAY_MS, close)], symbol, api)

    run_backfill("--symbol", "BTC/USDT:USDT", "--symbol", "BTC/USD:BTC", "--kind", "bar", symbol="BTCUSDT")
    run_backfill("--kind", "bar", name="binanceusdm", symbol="BTC/USDT")
    run_backfill("--symbol", "BTC/USDT:USDT", "--kind", "bar", name="aster")

    assert [(bar.instrument, bar.close, bar.volume, bar.quote_volume) for bar in read_events(lake)] == [
        ("ASTER:BTCUSDT", 1, 2.5, None),
        ("ASTER:BTCUSDT.P", 2, 2.5, None),
        ("BINANCE:BTCUSDT", 1, 2.5, 250.25),
        ("BINANCECOINM:BTCUSD_PERP", 3, 2.5, None),
        ("BINANCEUSDM:BTCUSDT", 2, 2.5, 250.25),
    ]


def test_archive_and_api_bars_have_equal_keys_and_values(exchange, run_backfill, cli, lake, samples):
    file = samples / "binance/futures/BTCUSDT-1m-2022-05-05.csv"
    rows = [line.split(",") for line in file.read_text().splitlines()]
    exchange.add_klines([[int(row[0]), *row[1:8], int(row[8]), *row[9:]] for row in rows], api="fapi")
    span = ("--from", "2022-05-05", "--to", "2022-05-06")
    assert "1,440 bar" in run_backfill("--kind", "bar", name="binanceusdm", span=span).err
    before = compute_digest(lake)

    result = cli("ingest", "files", file, "--instrument", "BINANCEUSDM:BTCUSDT", "--lake", lake)

    assert "1,440 already stored" in result.err
    assert compute_digest(lake) == before


def test_archive_and_api_aggregated_trades_are_equal(exchange, run_backfill, cli, lake, tmp_path):
    time_us = to_ms("2025-06-02T00:00:01") * 1000 + 866
    exchange.trades["api", "BTCUSDT"] = [make_agg_trade(4, time_us), make_agg_trade(5, time_us)]
    run_backfill("--kind", "trade", span=("--from", "2025-06-02", "--to", "2025-06-02T01:00"))
    file = tmp_path / "BTCUSDT-aggTrades-2025-06-02.csv"
    file.write_text(f"4,100.0,0.5,12,14,{time_us},True,True\n5,100.0,0.5,15,17,{time_us},False,True\n")

    result = cli("ingest", "files", file, "--instrument", "BINANCE:BTCUSDT", "--lake", lake)

    assert "2 already stored" in result.err
    assert len(read_events(lake)) == 2


def test_recorded_replies_of_binance_us_are_read(exchange, run_backfill, lake, samples):
    methods = json.loads((samples / "ccxt/binanceus.excerpt.json").read_text())["methods"]
    [trade] = methods["fetchTrades"][0]["httpResponse"]
    exchange.trades["api", "BTCUSDT"] = [trade | {"a": int(trade["a"]), "T": int(trade["T"]) * 1000}]
    exchange.add_klines(methods["fetchOHLCV"][0]["httpResponse"], interval="1h")
    span = ("--from", "2024-03-13T10:00", "--to", "2024-03-13T12:00")

    run_backfill("--kind", "bar", "--kind", "trade", "--timeframe", "1h", name="binanceus", span=span)

    trade, bar = read_events(lake)
    assert (trade.trade_id, trade.ts, trade.side) == ("a26872407", to_ns("2024-03-13T10:59:11.703"), "buy")
    assert (bar.instrument, bar.close, bar.trades) == ("BINANCEUS:BTCUSDT", 73347.62, 55)


def test_monthly_candles_close_with_their_months(exchange, run_backfill, lake):
    opens = [f"2023-{month:02d}-01" for month in range(1, 6)]
    exchange.add_klines([make_kline(to_ms(day), interval="1M") for day in opens], interval="1M")
    run_backfill("--kind", "bar", "--timeframe", "1mo", span=("--from", "2023-01-01", "--to", "2023-05-01"))
    assert [bar.available_at for bar in read_events(lake, kinds="bar")] == [to_ns(day) for day in opens[1:]]


TRADE_HOURS = ("--from", "2024-01-01", "--to", "2024-01-01T04:00")


def test_more_trades_in_a_millisecond_than_a_page_holds_all_arrive(exchange, run_backfill, lake):
    seconds = [-1, 0, *[5] * 130, 3_599, 3_600, 3 * 3_600 + 5, 4 * 3_600]
    trades = [
        make_agg_trade(number, (DAY_MS + second * 1000) * 1000) for number, second in enumerate(seconds)
    ]
    exchange.trades["fapi", "BTCUSDT"], exchange.page_size = trades, 50

    assert run_backfill("--kind", "trade", name="binanceusdm", span=TRADE_HOURS).status == 0

    assert {trade.trade_id: trade.ts for trade in read_events(lake)} == {
        f"a{trade['a']}": trade["T"] * 1000 for trade in trades[1:-1]
    }


@pytest.mark.parametrize("select_page", [select_oldest_page, select_after_start, select_newest_in_range])
def test_trades_that_are_paged_by_time_arrive_once_each(exchange, run_backfill, lake, select_page):
    trades = [make_agg_trade(number, (DAY_MS + number // 7 * 90_000) * 1000) for number in range(400)]
    exchange.trades["api", "BTCUSDT"], exchange.page_size, exchange.select_page = trades, 30, select_page
    assert run_backfill("--kind", "trade", name="aster", span=TRADE_HOURS).status == 0
    assert [trade.ts for trade in read_events(lake)] == [trade["T"] * 1000 for trade in trades]


def test_past_hour_fails_on_an_exchange_with_only_latest_trades(exchange, run_backfill):
    exchange.trades["api", "BTCUSDT"] = [
        make_agg_trade(n, (get_now_ms() - 60_000 + n) * 1000) for n in range(10)
    ]
    result = run_backfill("--kind", "trade", name="coinsph", span=TRADE_HOURS)
    assert result.status == 1
    assert "ignores the start time" in result.err


def test_aggregated_trades_are_rejected_beside_single_trades(exchange, run_backfill, lake):
    single = {"ts": [to_ns("2024-01-01") + SECOND], "trade_id": ["5"], "price": [100.0], "size": [0.5]}
    ingest.append(lake, "trade", pl.DataFrame(single), instrument="BINANCE:BTCUSDT")
    exchange.trades["api", "BTCUSDT"] = [make_agg_trade(5, (DAY_MS + 1000) * 1000)]

    result = run_backfill("--kind", "trade", span=TRADE_HOURS)

    assert result.status == 1
    assert "both single and aggregated trades" in result.err
    assert [trade.trade_id for trade in read_events(lake)] == ["5"]


def test_a_markets_attributes_are_known_from_when_they_were_fetched(exchange, run_backfill, lake):
    start_ns = get_now_ms() * 10**6
    for exchange.tick_size in ("0.1", "0.1", "0.5"):
        assert (
            run_backfill("--kind", "instrument", name="binancecoinm", symbol="BTCUSD_PERP", span=()).status
            == 0
        )

    stored = read_events(lake)
    assert [(event.type, event.tick_size, event.lot_size, event.multiplier) for event in stored] == [
        ("swap", 0.1, 0.001, 100),
        ("swap", 0.5, 0.001, 100),
    ]
    assert all(event.available_at >= event.ts >= start_ns for event in stored)
