import gzip
import json
from datetime import date

import pytest

from ingest import Options
from ingest.sources.polygon import backfill_flat_files
from replay.times import to_ns
from tests.support.helpers import read_events
from tests.support.polygon_server import make_aggregate_row, serve_flat_files
from tests.support.s3_server import SECRET
from tests.support.web_server import MockResponse, WebServer

TRADES = (
    "ticker,conditions,correction,exchange,id,participant_timestamp,price,sequence_number,sip_timestamp,"
    "size,tape,trf_id,trf_timestamp"
)


@pytest.fixture
def flat_files(monkeypatch):
    with serve_flat_files(monkeypatch) as bucket:
        yield bucket


@pytest.fixture
def run_polygon(cli, lake, flat_files):
    return lambda data, start, end, *extra: cli(
        "ingest", "polygon", data, "--from", start, "--to", end, "--lake", lake, *extra
    )


def publish_days(flat_files, *days):
    return [
        flat_files.publish_day(day, [make_aggregate_row(name, day) for name in ("BCPC", "BCpC", "NA")])
        for day in days
    ]


def test_trading_days_are_fetched_once_and_kept_raw(flat_files, run_polygon, lake, tmp_path):
    keys = publish_days(flat_files, "2024-01-12", "2024-01-16")
    failures = iter([True])
    flat_files.s3.should_fail = lambda request: next(failures, False)
    result = backfill_flat_files(
        lake, "stocks_daily", date(2024, 1, 12), date(2024, 1, 17), landing=tmp_path / "raw"
    )
    assert (result.failures, list(map(str, *result.pending.values()))) == (
        [],
        ["2024-01-17T05:00:00Z to 2024-01-18T05:00:00Z"],
    )
    assert set(flat_files.pop_downloads()) == {"2024-01-12", "2024-01-16", "2024-01-17"}
    assert b"BCpC" in gzip.decompress((tmp_path / "raw" / keys[0]).read_bytes())
    assert [(bar.instrument, bar.ts, bar.available_at, bar.high) for bar in read_events(lake)[:3]] == [
        (f"US:{name}", to_ns("2024-01-12T05:00"), to_ns("2024-01-13T01:00"), 11)
        for name in ("BCPC", "BCpC", "NA")
    ]

    publish_days(flat_files, "2024-01-17")
    assert run_polygon("stocks_daily", "2024-01-12", "2024-01-18").status == 0
    assert (flat_files.pop_downloads(), len(read_events(lake))) == (["2024-01-16", "2024-01-17"], 9)


def test_the_overlap_reaches_back_over_a_weekend(flat_files, run_polygon):
    publish_days(flat_files, "2024-01-04", "2024-01-05")
    run_polygon("stocks_daily", "2024-01-04", "2024-01-08")
    flat_files.pop_downloads()
    run_polygon("stocks_daily", "2024-01-04", "2024-01-08")
    assert flat_files.pop_downloads() == ["2024-01-05"]


def test_day_is_pending_until_its_file_is_final(flat_files, lake):
    publish_days(flat_files, "2024-01-04")
    for now, bars in (("2024-01-05T15:59", 0), ("2024-01-05T16:00", 3)):
        options = Options(clock=lambda now=now: to_ns(now))
        result = backfill_flat_files(
            lake, "stocks_daily", date(2024, 1, 4), date(2024, 1, 4), options=options
        )
        assert (result.added["bar"], bool(result.pending), result.failures) == (bars, not bars, [])


def test_misdated_and_truncated_files_are_named_in_the_errors(flat_files, run_polygon, lake):
    publish_days(flat_files, "2019-08-13")
    flat_files.publish_day("2019-08-12", [make_aggregate_row("NA", "2019-08-13", close=99)])
    flat_files.publish_day(
        "2019-08-14", [make_aggregate_row(f"T{n}", "2019-08-14") for n in range(500)], cut_at=-20
    )
    result = run_polygon("stocks_daily", "2019-08-12", "2019-08-15")
    assert result.status == 1
    assert "2019-08-12.csv.gz, line 2: 2019-08-13T04:00:00Z is outside" in result.err
    assert "2019-08-14.csv.gz" in result.err
    assert [bar.close for bar in read_events(lake)] == [10] * 3


def test_option_minute_bars_are_backfilled(flat_files, run_polygon, lake, samples):
    header, *rows = (
        (samples / "polygon/flat/options_minute_candlesticks_example.csv").read_text().splitlines()
    )
    rows = [row for row in rows if int(row.split(",")[6]) < to_ns("2023-03-14T04:00")]
    flat_files.publish_day("2023-03-13", rows, "us_options_opra/minute_aggs_v1", header)
    assert run_polygon("options_minute", "2023-03-13", "2023-03-14").status == 0
    bars = read_events(lake, kinds="bar")
    assert (len(bars), bars[0].instrument, bars[0].close) == (len(rows), "OPRA:SPY230327P00390000", 11.82)


def test_trades_of_chosen_tickers_include_a_late_print_of_the_day_before(flat_files, run_polygon, lake):
    made, received = to_ns("2024-01-03T20:00"), to_ns("2024-01-04T15:00")
    rows = [f'{name},"12,37",0,4,1,{made},10.5,7,{received},2.5,1,0,0' for name in ("A", "B")]
    flat_files.publish_day("2024-01-04", rows, "us_stocks_sip/trades_v1", TRADES)
    assert run_polygon("stocks_trades", "2024-01-04", "2024-01-05", "--symbol", "B").status == 0
    assert [(trade.instrument, trade.ts, trade.available_at) for trade in read_events(lake)] == [
        ("US:B", made, received)
    ]
    assert run_polygon("stocks_trades", "2024-01-04", "2024-01-05", "--overlap", "0").status == 0
    assert len(read_events(lake)) == 2


@pytest.mark.parametrize(
    ("status", "code"), [(403, "InvalidAccessKeyId"), (403, "Forbidden"), (307, "Redirect")]
)
def test_http_error_neither_prints_nor_forwards_the_keys(run_polygon, status, code):
    with WebServer().run_in_thread() as server, WebServer().run_in_thread() as other_server:
        server.intercept = lambda request: MockResponse(
            f"<Code>{code}</Code>{request.headers['Authorization']} {SECRET}".encode(),
            status,
            {"Location": other_server.url},
        )
        result = run_polygon("stocks_daily", "2024-01-02", "2024-03-01", "--endpoint", server.url)
    assert (result.status, other_server.requests) == (1, [])
    assert code in result.err
    assert "of-the-test" not in result.err
    assert len(server.requests) < 10


def test_missing_keys_are_named(run_polygon, monkeypatch, flat_files):
    for vendor in ("POLYGON", "MASSIVE"):
        monkeypatch.delenv(f"{vendor}_S3_SECRET_ACCESS_KEY", raising=False)
    assert "set POLYGON_S3_SECRET_ACCESS_KEY" in run_polygon("stocks_daily", "2024-01-02", "2024-01-03").err
    assert flat_files.pop_downloads() == []


MINUTES = "us_stocks_sip/minute_aggs_v1"
OVERNIGHT_TIMES = ["2026-12-13T21:00", "2026-12-14T09:30", "2026-12-14T21:00", "2026-12-15T09:30"]


@pytest.mark.parametrize(
    "file_days", [(14, 14, 15, 15), (13, 14, 14, 15)], ids=["trade date", "calendar date"]
)
def test_either_cut_of_the_overnight_session_loads_whole(flat_files, run_polygon, lake, file_days):
    for day in set(file_days):
        times = [time for time, file_day in zip(OVERNIGHT_TIMES, file_days, strict=True) if file_day == day]
        flat_files.publish_day(f"2026-12-{day}", [make_aggregate_row("A", time) for time in times], MINUTES)
    for start, end, *extra in (("12", "16"), ("14", "15", "--replace"), ("15", "16", "--replace")):
        result = run_polygon("stocks_minute", f"2026-12-{start}", f"2026-12-{end}", *extra)
        assert (result.status, "pending" in result.err, "rejected" in result.err) == (0, False, False)
        assert [bar.ts for bar in read_events(lake, kinds="bar")] == [
            to_ns(time, tz="America/New_York") for time in OVERNIGHT_TIMES
        ]


@pytest.mark.parametrize(
    "stray",
    [
        "X,1,2,2,3,1,-62135596800000000,1",
        "X,1,2",
        "X,1,oops,2,3,1,1704344400000000000,1",
        make_aggregate_row("X", "2024-01-05"),
    ],
)
def test_a_stray_row_is_rejected_and_many_fail_the_day(flat_files, run_polygon, lake, stray):
    for day, stray_count in (("2024-01-03", 30), ("2024-01-04", 1)):
        valid = [make_aggregate_row(f"T{number}", day) for number in range(40)]
        flat_files.publish_day(day, [stray] * stray_count + valid)
    result = run_polygon("stocks_daily", "2024-01-03", "2024-01-05")
    assert (result.status, "; 1 invalid rows rejected" in result.err) == (1, True)
    assert [bar.ts for bar in read_events(lake)] == [to_ns("2024-01-04T05:00")] * 40
    [path] = lake.glob("_rejected/*.jsonl")
    assert (json.loads(path.read_text())["row"], str(path) in result.err) == (stray, True)
    flat_files.pop_downloads()
    run_polygon("stocks_daily", "2024-01-03", "2024-01-05", "--overlap", "0")
    assert flat_files.pop_downloads() == ["2024-01-03"]


def test_quotes_are_available_at_their_sip_time_and_a_zero_price_is_no_side(flat_files, run_polygon, lake):
    ts = to_ns("2024-01-04T15:00")
    header = "ticker,ask_exchange,ask_price,ask_size,bid_exchange,bid_price,bid_size,"
    stocks = [
        f'A,8,{ask},{size},11,{bid},300,"1,81",,{ts},{number},{ts + number},1,0'
        for number, (bid, ask, size) in enumerate([(10, 10.5, 200), (10, 0.0, 0), (0, 0, 0)], 1)
    ]
    columns = "conditions,indicators,participant_timestamp,sequence_number,sip_timestamp,tape,trf_timestamp"
    flat_files.publish_day("2024-01-04", stocks, "us_stocks_sip/quotes_v1", header + columns)
    options = [f"O:A240119C00400000,309,1.5,2,309,1.25,4,7,{ts + 9}"]
    flat_files.publish_day(
        "2024-01-04", options, "us_options_opra/quotes_v1", header + "sequence_number,sip_timestamp"
    )
    for data_type in ("stocks_quotes", "options_quotes"):
        assert run_polygon(data_type, "2024-01-04", "2024-01-05").status == 0
    assert [
        (quote.instrument, quote.ts - ts, quote.available_at - ts, quote.bid, quote.ask, quote.ask_size)
        for quote in read_events(lake)
    ] == [
        ("US:A", 0, 1, 10, 10.5, 200),
        ("US:A", 0, 2, 10, None, None),
        ("US:A", 0, 3, None, None, None),
        ("OPRA:A240119C00400000", 9, 9, 1.25, 1.5, 2),
    ]
