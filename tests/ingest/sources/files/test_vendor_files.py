import gzip

import pytest

import replay
from ingest.reconcile import aggregated_trades
from ingest.sources.files import import_files
from replay.times import DAY, HOUR, MINUTE, to_ns
from tests.support.helpers import read_events

KLINE_HEADER = (
    "open_time,open,high,low,close,volume,close_time,quote_volume,count,"
    "taker_buy_volume,taker_buy_quote_volume,ignore\n"
)
AGGREGATES = "ticker,volume,open,close,high,low,window_start,transactions\n"
OPTION_TRADES = "ticker,conditions,correction,exchange,price,sip_timestamp,size\n"


def make_klines(day, unit_ns, count):
    opens = range(to_ns(day) // unit_ns, (to_ns(day) + count * MINUTE) // unit_ns, MINUTE // unit_ns)
    return "".join(f"{ts},10,12,9,11,2.5,{ts + MINUTE // unit_ns - 1},27.5,7,1,11,0\n" for ts in opens)


def test_binance_samples_and_actions_ingest_and_replay(cli, lake, samples):
    assert cli("ingest", "files", samples / "binance/spot", "--venue", "BINANCE", "--lake", lake).status == 0
    assert (
        cli("ingest", "files", samples / "binance/futures", "--venue", "BINANCEUSDM", "--lake", lake).status
        == 0
    )
    assert "19 corporate_action" in cli("ingest", "files", samples / "actions.csv", "--lake", lake).err

    first = cli("replay", "--from", "2021-01-01", "--to", "2021-01-01T01:00", "--lake", lake).rows
    assert [
        (bar["instrument"], bar["timeframe"], bar["close"], bar["trades"], bar["source"]) for bar in first
    ] == [("BINANCE:BTCUSDT", "1h", 28995.13, 58389, "binance")]
    stream = read_events(lake)
    assert [event.available_at for event in stream] == sorted(event.available_at for event in stream)
    assert sum(event.kind == "bar" for event in stream) == 2165 + 11808
    funding = [event for event in stream if event.kind == "funding"]
    assert len(funding) == 186
    assert {(event.ts % (8 * HOUR), event.available_at - event.ts, event.interval) for event in funding} == {
        (0, 5 * MINUTE, "8h")
    }
    assert any(event.kind == "flag" and event.ts == to_ns("2021-02-11T05:00") for event in stream)
    (split,) = (event for event in stream if getattr(event, "action", None) == "split")
    assert (split.instrument, split.ratio, split.available_at) == ("US:AAPL", 7, to_ns("2014-06-09T04:00"))


def test_the_change_to_microseconds_gives_consecutive_minutes(write_file, import_events):
    days = {
        "2024-12-31": make_klines("2024-12-31", 10**6, 1440),
        "2025-01-01": make_klines("2025-01-01", 10**3, 1440),
    }
    files = [write_file(rows, f"BTCUSDT-1m-{day}.csv") for day, rows in days.items()]
    bars = import_events(files, venue="BINANCE")
    assert [bar.ts for bar in bars] == list(range(to_ns("2024-12-31"), to_ns("2025-01-02"), MINUTE))
    assert {bar.available_at - bar.ts for bar in bars} == {MINUTE}
    assert (
        import_events(write_file("".join(days.values()), "BTCUSDT-1m-2025-01.csv"), venue="BINANCE") == bars
    )


def test_a_header_changes_no_event(write_file, import_events):
    rows = make_klines("2024-01-01", 10**6, 3)
    bare = import_events(write_file(rows, "ETHUSDT-1m-2024-01-01.csv"), venue="BINANCE")
    assert [(bar.instrument, bar.high, bar.volume, bar.quote_volume) for bar in bare] == [
        ("BINANCE:ETHUSDT", 12, 2.5, 27.5)
    ] * 3
    assert (
        import_events(write_file(KLINE_HEADER + rows, "ETHUSDT-1m-2024-01-01.csv"), venue="BINANCE") == bare
    )
    assert import_events(write_file(rows, "renamed.csv"), instrument="BINANCE:ETHUSDT") == bare


def test_binance_files_need_their_market_and_keep_their_symbols(write_file, import_error):
    files = [
        write_file(make_klines("2024-01-01", 10**6, 1), f"{symbol}-1m-2024-01.csv")
        for symbol in ("AAA", "BBB")
    ]
    assert "--venue BINANCE" in import_error(files)
    assert "--venue rather than --instrument" in import_error(files, instrument="BINANCE:AAA")


def test_coin_margined_volume_is_in_contracts(write_file, import_events):
    (bar,) = import_events(
        write_file(make_klines("2024-01-01", 10**6, 1), "BTCUSD_PERP-1m-2024-01.csv"), venue="BINANCECOINM"
    )
    assert (bar.volume, bar.quote_volume) == (2.5, None)


def test_shuffled_trades_come_in_order_and_each_id_once(write_file, import_events):
    day = to_ns("2024-01-01") // 10**6
    later = day + DAY // 10**6
    ids_and_times = [(20, later), (9, day), (21, later), (10, day), (9, day), (11, day), (20, later)]
    rows = "".join(f"{id},1.5,2,3,{ts},{id % 2 == 0},True\n" for id, ts in ids_and_times)
    trades = import_events(write_file(rows, "BTCUSDT-trades-2024-01.csv"), venue="BINANCE")
    assert [(trade.trade_id, trade.side) for trade in trades] == [
        ("9", "buy"),
        ("10", "sell"),
        ("11", "buy"),
        ("20", "sell"),
        ("21", "buy"),
    ]


@pytest.mark.parametrize(
    "header", ["", "agg_trade_id,price,quantity,first_trade_id,last_trade_id,transact_time,is_buyer_maker\n"]
)
def test_aggregated_trades_get_prefixed_ids(write_file, import_events, header):
    path = write_file(f"{header}5,1.5,2,70,72,1704067200001,true\n", "BTCUSDT-aggTrades-2024-01-01.csv")
    (trade,) = import_events(path, venue="BINANCEUSDM")
    assert (trade.trade_id, trade.price, trade.size, trade.side) == (
        f"{aggregated_trades.PREFIX}5",
        1.5,
        2,
        "sell",
    )
    assert trade.ts == to_ns("2024-01-01T00:00:00.001")


def test_single_and_aggregate_trades_do_not_count_a_fill_twice(write_file, import_error):
    single = write_file("70,1.5,2,3,1704067200001,true\n", "BTCUSDT-trades-2024-01-01.csv")
    aggregate = write_file("5,1.5,2,70,70,1704067200001,true\n", "BTCUSDT-aggTrades-2024-01-01.csv")
    assert "each fill twice" in import_error([single, aggregate], venue="BINANCEUSDM")


def test_polygon_days_are_known_in_the_evening_and_na_is_a_ticker(write_file, import_events):
    midnight = to_ns("2024-01-02T05:00")
    rows = f"{AGGREGATES}NA,10.5,2,3,4,1,{midnight},6\nO:SPY240119C00400000,1,2,3,4,1,{midnight},1\n"
    option, stock = import_events(write_file(gzip.compress(rows.encode()), "2024-01-02.csv.gz"))
    assert (stock.instrument, stock.timeframe, stock.close, stock.high, stock.trades) == (
        "US:NA",
        "1d",
        3,
        4,
        6,
    )
    assert stock.available_at == to_ns("2024-01-03T01:00")
    assert (option.instrument, option.available_at) == ("OPRA:SPY240119C00400000", to_ns("2024-01-02T22:00"))


def test_polygon_file_with_next_day_times_is_rejected(write_file, import_error):
    path = write_file(f"{AGGREGATES}A,1,2,3,4,1,{to_ns('2019-08-13T04:00')},6\n", "2019-08-12.csv")
    assert "2019-08-12.csv, line 2" in import_error(path)


def test_polygon_trades_are_available_at_their_sip_time(write_file, lake):
    ts = to_ns("2024-01-02T15:00:00.000000001")
    rows = (
        "ticker,conditions,correction,exchange,id,participant_timestamp,price,sequence_number,sip_timestamp,"
        "size,tape,trf_id,trf_timestamp\n"
        f'A,"12,37",0,4,1,{ts},10.5,7,{ts + HOUR},3,1,201,0\n'
        f"A,,8,4,1,{ts},10.6,8,{ts + HOUR},3,1,202,0\n"
        f"A,,1,4,1,{ts},10.7,10,{ts + HOUR},3,1,202,0\n"
        f"A,,10,4,1,{ts},10.6,9,{ts + 2 * HOUR},3,1,202,0\n"
    )
    assert "1 records of cancellations" in str(import_files(lake, write_file(rows)))
    assert [
        (trade.instrument, trade.ts, trade.available_at, trade.price, trade.conditions, trade.retracted)
        for trade in read_events(lake)
    ] == [
        ("US:A", ts, ts + HOUR, 10.5, "12,37", False),
        ("US:A", ts, ts + HOUR, 10.6, None, False),
        ("US:A", ts, to_ns("2024-01-03T05:00"), 10.6, None, True),
        ("US:A", ts, to_ns("2024-01-03T05:00"), 10.7, None, False),
    ]


def test_an_option_cancellation_retracts_the_last_equal_trade(write_file, lake):
    ts = to_ns("2024-01-02T15:00")
    rows = [f"O:A240119C00400000,{code},0,302,1.5,{ts + code},1\n" for code in (201, 202, 203, 205, 207, 209)]
    assert "4 records of cancellations" in str(import_files(lake, write_file(OPTION_TRADES + "".join(rows))))
    assert [(trade.conditions, trade.available_at - ts, trade.retracted) for trade in read_events(lake)] == [
        ("202", 202, False),
        ("202", 203, True),
        ("209", 209, False),
    ]


def test_a_voided_option_trade_is_retracted_at_the_days_end(write_file, lake):
    ts = to_ns("2024-01-02T15:00")
    rows = "".join(f"O:A240119C00400000,209,{code},302,{price},{ts},1\n" for code, price in ((0, 1), (8, 2)))
    path = write_file(OPTION_TRADES + rows)
    import_files(lake, path)
    assert [
        (trade.trade_id, trade.price, trade.available_at, trade.retracted) for trade in read_events(lake)
    ] == [("0", 1, ts, False), ("1", 2, ts, False), ("1", 2, to_ns("2024-01-03T05:00"), True)]
    assert import_files(lake, path).version is None


def test_databento_fixed_point_prices_and_receive_times_are_parsed(write_file, import_events):
    ts, header = to_ns("2024-01-02"), "ts_event,rtype,publisher_id,open,high,low,close,volume,symbol\n"
    for price in ("190940000000", "190.940000000"):
        (bar,) = import_events(
            write_file(f"{header}{ts},35,2,{price},{price},{price},{price},7,A\n"), venue="US"
        )
        assert (bar.timeframe, bar.close, bar.ts, bar.available_at) == ("1d", 190.94, ts + 5 * HOUR, ts + DAY)
    header = "ts_recv,ts_event,rtype,publisher_id,action,side,price,size,symbol\n"
    rows = "".join(f"{ts + 9},{ts},0,2,T,{side},190940000000,3,A\n" for side in "BAN")
    assert [
        (trade.available_at, trade.price, trade.side)
        for trade in import_events(write_file(header + rows), venue="US")
    ] == [(ts + 9, 190.94, side) for side in ("buy", "sell", None)]


def test_polygon_sample_files_are_parsed_or_require_an_epoch(samples, import_events, import_error):
    minutes = import_events(samples / "polygon/flat/options_minute_candlesticks_example.csv")
    assert {(bar.instrument, bar.timeframe) for bar in minutes} == {("OPRA:SPY230327P00390000", "1m")}
    assert "--epoch" in import_error(samples / "polygon/flat/stocks_minute_candlesticks_example.csv")


def test_malformed_option_symbol_is_named_in_the_error(write_file, import_error):
    path = write_file(
        "symbol,ts,price,size\nSPY240119C00400000,2024-01-02T15:00Z,1,1\nSPY241319C004,2024-01-02T15:00Z,1,1\n"
    )
    assert "line 3, column symbol: 'SPY241319C004' is no OCC option symbol" in import_error(
        path, venue="OPRA"
    )


def test_companyfacts_are_fundamentals(samples, lake, import_error):
    path = samples / "sec/lpa_facts.json"
    assert "--instrument" in import_error(path)
    import_files(lake, path, instrument="US:LPA")
    figures = replay.Lake(lake).read("fundamental", as_of="2025-01-01")
    assert 0.048 in figures.filter(figures["metric"].str.contains("BasicEarningsLossPerShare"))["value"]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ([100250, 100000], [100250, 100000]),
        ([100000, 200000], [0.0001, 0.0002]),
        ([50000, 6700000], [0.00005, 0.0067]),
    ],
)
def test_databento_whole_prices_are_distinguished_from_fixed_point(write_file, import_events, written, read):
    header, ts = "ts_recv,ts_event,rtype,publisher_id,side,price,size,symbol\n", to_ns("2024-01-02")
    rows = "".join(f"{ts + index},{ts + index},0,2,B,{price},3,A\n" for index, price in enumerate(written))
    assert [trade.price for trade in import_events(write_file(header + rows), venue="GLBX")] == read


@pytest.mark.parametrize("other", ["ex_date", "ex_dividend_date", "funding_time"])
@pytest.mark.parametrize("own", ["date", "timestamp"])
def test_another_kinds_time_does_not_date_a_bar(write_file, import_events, own, other):
    path = write_file(f"{own},open,high,low,close,{other}\n2024-01-09,1,1,1,1,2024-01-02\n")
    (bar,) = import_events(path, instrument="SIM:A", timeframe="1d")
    assert bar.ts == to_ns("2024-01-09")
