import hashlib
import io
import json
import random
import subprocess
import threading
import time
import zipfile

import pytest

import replay
from replay.times import DAY, HOUR, to_ns, to_text
from tests.support.binance_archive import BinanceArchive, make_kline_rows
from tests.support.helpers import compute_digest, read_events, spawn_command
from tests.support.web_server import MockResponse, WebServer


@pytest.fixture
def archive():
    with BinanceArchive().run_in_thread() as server:
        yield server


@pytest.fixture
def run_binance(cli, archive, lake):
    def run(start, end, *extra, data_arguments=("--timeframe", "1h"), symbols=("BTCUSDT",), lake=lake):
        symbol_arguments = [word for symbol in symbols for word in ("--symbol", symbol)]
        common = ["--endpoint", archive.url, "--lake", lake, "--rate", 10_000]
        return cli(
            "ingest",
            "binance",
            *data_arguments,
            *symbol_arguments,
            "--from",
            start,
            "--to",
            end,
            *common,
            *extra,
        )

    return run


def read_bar_times(lake, **filters):
    return [bar.ts for bar in read_events(lake, kinds="bar", **filters)]


def list_hours(start, end):
    return list(range(to_ns(start), to_ns(end), HOUR))


def test_whole_months_come_from_monthly_files_and_the_rest_from_daily_ones(archive, run_binance, lake):
    archive.publish_file("2024-02", make_kline_rows("2024-02-01", 29 * 24))
    archive.publish_days("2024-01-31", "2024-03-01", "2024-03-02")
    assert run_binance("2024-01-31T12:00", "2024-03-02").status == 0
    assert archive.pop_downloads() == [f"BTCUSDT-1h-2024-{part}.zip" for part in ("01-31", "02", "03-01")]
    assert read_bar_times(lake) == list_hours("2024-01-31T12:00", "2024-03-02")
    first = read_events(lake, kinds="bar")[0]
    assert (first.instrument, first.available_at, first.trades) == ("BINANCE:BTCUSDT", first.ts + HOUR, 7)

    rerun = run_binance("2024-01-31T12:00", "2024-03-02")
    assert archive.pop_downloads() == ["BTCUSDT-1h-2024-03-01.zip"]
    assert rerun.err == "nothing to store; 24 already stored\n"
    assert run_binance("2024-01-31T12:00", "2024-03-03", "--overlap", "0").status == 0
    assert archive.pop_downloads() == ["BTCUSDT-1h-2024-03-02.zip"]


def test_the_overlap_picks_up_a_correction(archive, run_binance, lake):
    archive.publish_days("2024-01-01")
    run_binance("2024-01-01", "2024-01-02")
    archive.publish_file(
        "2024-01-01",
        make_kline_rows("2024-01-01", 23) + make_kline_rows("2024-01-01T23:00", 1, price_offset=0.5),
    )
    assert "1 corrections" in run_binance("2024-01-01", "2024-01-02").err
    assert [bar.revision for bar in read_events(lake, kinds="bar")] == [0] * 24 + [1]


def test_a_bar_on_which_the_daily_and_monthly_files_disagree_is_kept_twice_and_reported(
    archive, run_binance, lake
):
    archive.publish_days("2024-02-01", "2024-02-02")
    assert run_binance("2024-02-01", "2024-03-01").status == 0
    month = make_kline_rows("2024-02-01", 29 * 24)
    month[5] = make_kline_rows("2024-02-01T05:00", 1, price_offset=0.25)[0]
    archive.publish_file("2024-02", month)
    result = run_binance("2024-02-01", "2024-03-01")

    assert result.status == 0
    assert "conflict: binance-monthly (BTCUSDT-1h-2024-02.zip) and binance-daily disagree" in result.err
    assert "BINANCE:BTCUSDT at 2024-02-01T05:00:00Z" in result.err
    assert "pending" not in result.err
    old, new = (bar for bar in read_events(lake, kinds="bar") if bar.ts == to_ns("2024-02-01T05:00"))
    assert (old.source, new.source, new.revision) == ("binance-daily", "binance-monthly", 1)
    assert new.close == old.close + 0.25


def test_a_day_that_is_not_published_stays_pending_until_the_next_run(archive, run_binance, lake):
    archive.publish_days("2024-01-01", "2024-01-03")
    result = run_binance("2024-01-01", "2024-01-04")
    assert result.status == 0
    assert "pending, not published: BINANCE:BTCUSDT 1h klines, 2024-01-02 to 2024-01-03" in result.err
    archive.publish_days("2024-01-02")
    archive.pop_downloads()
    assert "pending" not in run_binance("2024-01-01", "2024-01-04", "--overlap", "0").err
    assert archive.pop_downloads() == ["BTCUSDT-1h-2024-01-02.zip"]
    assert read_bar_times(lake) == list_hours("2024-01-01", "2024-01-04")


def test_yesterday_is_pending_even_for_a_new_symbol(run_binance):
    result = run_binance(to_text(time.time_ns() - DAY)[:10], "now")
    assert (result.status, "pending" in result.err) == (0, True)


def test_file_with_next_day_times_is_named_in_the_error(archive, run_binance, lake):
    archive.publish_days("2024-01-01", "2024-01-03")
    archive.publish_file("2024-01-02", make_kline_rows("2024-01-03", 24, price_offset=1))
    result = run_binance("2024-01-01", "2024-01-04")
    assert result.status == 1
    assert "BTCUSDT-1h-2024-01-02.zip, line 1: 2024-01-03T00:00:00Z is outside" in result.err
    assert read_bar_times(lake) == list_hours("2024-01-01", "2024-01-02") + list_hours(
        "2024-01-03", "2024-01-04"
    )


@pytest.mark.parametrize("fault", ["checksum", "cut short", "server error"])
def test_failed_download_affects_only_its_symbol_until_the_next_run(archive, run_binance, lake, fault):
    [path] = archive.publish_days("2024-01-01")
    archive.publish_days("2024-01-01", symbol="币安人生USDT")
    responses = {
        "checksum": MockResponse(archive.files[path] + b" "),
        "cut short": MockResponse(archive.files[path], cut_at=100),
        "server error": MockResponse(b"\x1b[2Jdown", 503),
    }
    archive.intercept = lambda request: responses[fault] if request.path == path else None
    symbols = ["BTCUSDT", "币安人生USDT"]
    result = run_binance("2024-01-01", "2024-01-02", "--retries", "0", symbols=symbols)
    assert result.status == 1
    assert "failed: BINANCE:BTCUSDT" in result.err
    assert "\x1b" not in result.err
    assert {bar.instrument for bar in read_events(lake)} == {"BINANCE:币安人生USDT"}

    archive.intercept = lambda request: None
    assert run_binance("2024-01-01", "2024-01-02", symbols=symbols).status == 0
    assert len(read_bar_times(lake)) == 48


def test_a_symbol_that_has_no_files_fails(archive, run_binance, lake):
    archive.publish_days("2024-01-01")
    result = run_binance("2024-01-01", "2024-01-02", symbols=["BTCUSTD", "btcusdt"])
    assert (result.status, len(read_bar_times(lake))) == (1, 24)
    assert "BINANCE:BTCUSTD 1h klines: the vendor has no file" in result.err


def test_transient_failures_are_retried(archive, run_binance, lake):
    archive.publish_days("2024-01-01")
    archive.enqueue_responses(
        MockResponse(status=429, headers={"Retry-After": "0"}), MockResponse(b"ab" * 32, cut_at=3)
    )
    result = run_binance("2024-01-01", "2024-01-02")
    assert (result.status, result.err.splitlines()[0]) == (0, "version 0: 24 bar")


def test_a_redirect_is_not_followed(archive, run_binance):
    with WebServer().run_in_thread() as other_server:
        archive.intercept = lambda request: MockResponse(status=302, headers={"Location": other_server.url})
        assert "HTTP 302" in run_binance("2024-01-01", "2024-01-02").err
        assert other_server.requests == []


def test_fill_gaps_fetches_only_the_days_with_gaps(archive, run_binance, lake):
    archive.publish_days("2024-01-01", "2024-01-03")
    day = make_kline_rows("2024-01-02", 24)
    archive.publish_file("2024-01-02", day[:3] + day[5:9] + day[10:])
    run_binance("2024-01-01", "2024-01-04")
    archive.publish_days("2024-01-02")
    archive.pop_downloads()
    assert run_binance("2024-01-01", "2024-01-04", "--fill-gaps", "--overlap", "0").status == 0
    assert archive.pop_downloads() == ["BTCUSDT-1h-2024-01-02.zip"]
    assert replay.Lake(lake).gaps(as_of="now").is_empty()


def test_real_futures_files_are_backfilled(archive, run_binance, lake, samples):
    for name, data, period in (
        ("fundingRate-2024-01", "fundingRate", "2024-01"),
        ("1m-2022-05-05", "1m", "2022-05-05"),
    ):
        rows = (samples / f"binance/futures/BTCUSDT-{name}.csv").read_text().splitlines()
        archive.publish_file(period, rows, data=data, market="futures/um")
    assert run_binance("2024-01-02", "2024-01-04", "--market", "um", data_arguments=["funding"]).status == 0
    assert (
        run_binance("2022-05-05", "2022-05-06", "--market", "um", data_arguments=["--timeframe", "1m"]).status
        == 0
    )
    settled = [event.ts for event in read_events(lake, kinds="funding", instruments="BINANCEUSDM:BTCUSDT")]
    assert settled == list_hours("2024-01-02", "2024-01-04")[::8]
    assert len(read_bar_times(lake, instruments="BINANCEUSDM:BTCUSDT")) == 1440


def test_single_and_aggregated_trades_are_never_both_stored(archive, run_binance, lake):
    ms = to_ns("2024-01-01T10:00") // 10**6
    singles = [f"{number},100,1,100,{ms + number},True,True" for number in (1, 2)]
    archive.publish_file("2024-01-01", singles, data="trades")
    archive.publish_file("2024-01-01", [f"1,100,2,1,2,{ms + 1},True,True"], data="aggTrades")
    assert run_binance("2024-01-01", "2024-01-02", data_arguments=["trades"]).status == 0
    assert [(trade.trade_id, trade.side) for trade in read_events(lake)] == [("1", "sell"), ("2", "sell")]
    assert "--replace" in run_binance("2024-01-01", "2024-01-02", data_arguments=["aggTrades"]).err
    assert run_binance("2024-01-01", "2024-01-02", "--replace", data_arguments=["aggTrades"]).status == 0
    assert [(trade.trade_id, trade.size) for trade in read_events(lake)] == [("a1", 2)]


def test_a_trade_file_may_hold_some_rows_of_another_day_but_not_only_those(archive, run_binance, lake):
    times = [to_ns(f"2024-01-0{day}T10:00") // 10**6 for day in (1, 2, 4)]
    rows = [f"{number},100,1,100,{ms},False,True" for number, ms in enumerate(times)]
    for day, day_rows in (("01", rows[:2]), ("02", rows[1:2]), ("03", rows[2:])):
        archive.publish_file(f"2024-01-{day}", day_rows, data="trades")
    result = run_binance("2024-01-01", "2024-01-04", data_arguments=["trades"])
    assert "BTCUSDT-trades-2024-01-03.zip, line 1" in result.err
    assert [trade.trade_id for trade in read_events(lake)] == ["0", "1"]


def test_undo_reverts_the_coverage(archive, run_binance, cli, lake):
    archive.publish_days("2024-01-01", "2024-01-02")
    run_binance("2024-01-01", "2024-01-02")
    run_binance("2024-01-01", "2024-01-03")
    expected_digest = compute_digest(lake)
    assert cli("ingest", "undo", 1, "--lake", lake).err == "version 2: no new events; 24 rows taken back\n"
    archive.pop_downloads()
    run_binance("2024-01-01", "2024-01-03", "--overlap", "0")
    assert (archive.pop_downloads(), compute_digest(lake)) == (["BTCUSDT-1h-2024-01-02.zip"], expected_digest)


@pytest.mark.parametrize(
    ("data_arguments", "extra", "cause"),
    [
        ([], [], "give --timeframe"),
        (["--timeframe", "7m"], [], "no 7m bars"),
        (["funding"], [], "--market um"),
        (["--timeframe", "1h"], ["--symbol", "../x"], "is not a symbol"),
        (["--timeframe", "1h"], ["--workers", "0"], "--workers"),
        (["--timeframe", "1h"], ["--overlap", "soon"], "--overlap"),
    ],
)
def test_invalid_arguments_fail_before_any_request(archive, run_binance, data_arguments, extra, cause):
    result = run_binance("2024-01-01", "2024-01-02", *extra, data_arguments=data_arguments)
    assert (result.status, archive.requests) == (1, [])
    assert cause in result.err


def test_a_backfill_killed_at_random_points_ends_as_an_uninterrupted_one(
    archive, run_binance, lake, tmp_path
):
    symbols = ["AUSDT", "BUSDT"]
    for symbol in symbols:
        archive.publish_days(*(f"2024-01-{day:02}" for day in range(1, 13) if day != 5), symbol=symbol)
    run_binance("2024-01-01", "2024-01-13", symbols=symbols, lake=tmp_path / "whole")
    command = ["binance", "--symbol", symbols[0], "--symbol", symbols[1], "--timeframe", "1h", "--lake", lake]
    command += [
        "--from",
        "2024-01-01",
        "--to",
        "2024-01-13",
        "--endpoint",
        archive.url,
        "--commit-every",
        "0",
    ]
    rng = random.Random(5)
    for _ in range(3):
        reached, remaining = threading.Event(), iter(range(rng.randint(12, 16)))
        archive.intercept = lambda request, remaining=remaining, reached=reached: (
            reached.set() if next(remaining, None) is None else None
        )
        with spawn_command("ingest", *command, "--workers", 2, stderr=subprocess.DEVNULL) as process:
            assert reached.wait(60)
            time.sleep(rng.random() / 20)
            process.kill()
    assert 0 < len(read_bar_times(lake)) < 2 * 11 * 24
    assert run_binance("2024-01-01", "2024-01-13", symbols=symbols).status == 0
    assert compute_digest(lake) == compute_digest(tmp_path / "whole")


@pytest.mark.parametrize("fault", ["checksum", "no zip", "two files"])
def test_daily_files_stand_in_for_a_corrupt_monthly_one(archive, run_binance, lake, fault):
    path, buffer = archive.publish_file("2024-02", make_kline_rows("2024-02-01", 29 * 24)), io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as content:
        for offset in (0, 1):
            rows = make_kline_rows("2024-02-01", 29 * 24, offset)
            content.writestr(f"{offset}/BTCUSDT-1h-2024-02.csv", "\n".join(rows))
    archive.files[path] = buffer.getvalue() if fault == "two files" else archive.files[path][:-100]
    if fault != "checksum":
        archive.files[f"{path}.CHECKSUM"] = hashlib.sha256(archive.files[path]).hexdigest().encode()
    archive.publish_days(*(f"2024-02-{day:02}" for day in range(1, 29)))
    assert (
        "failed: BINANCE:BTCUSDT 1h klines, 2024-02-01 to 2024-03-01"
        in run_binance("2024-02-01", "2024-03-01").err
    )
    archive.publish_days("2024-02-29")
    result = run_binance("2024-02-01", "2024-03-01")
    assert (result.status, "fetched from binance-daily instead" in result.err) == (0, True)
    assert read_bar_times(lake) == list_hours("2024-02-01", "2024-03-01")


@pytest.mark.parametrize("index", [0, 5])
def test_stray_rows_of_a_zip_are_rejected(archive, run_binance, lake, index):
    rows = make_kline_rows("2024-01-01", 24)
    rows[index] = rows[index].replace(",5,", ",five,")
    rows += make_kline_rows("2024-01-01T23:00", 1, price_offset=1) + make_kline_rows("2023-06-01", 1)
    archive.publish_file("2024-01-01", rows)
    result = run_binance("2024-01-01", "2024-01-02")
    assert (result.status, "4 invalid rows rejected" in result.err, len(read_bar_times(lake))) == (
        0,
        True,
        22,
    )
    [path] = lake.glob("_rejected/*")
    assert {json.loads(line)["row"] for line in path.read_text().splitlines()} == {rows[index], *rows[23:]}


def test_flat_bars_after_a_delisting_are_flagged(archive, run_binance, lake):
    times = [ts // 10**6 for ts in list_hours("2024-01-01T04:00", "2024-01-02")]
    flat = [f"{ms},99,99,99,99,0,{ms + 3_599_999},0,0,0,0,0" for ms in times]
    archive.publish_file("2024-01-01", make_kline_rows("2024-01-01", 4) + flat)
    run_binance("2024-01-01", "2024-01-02")
    assert [(flag.check, flag.ts // 10**6) for flag in read_events(lake, kinds="flag")] == [
        ("stale", ms) for ms in times[11:]
    ]


def test_quotes_mark_prices_and_open_interest_are_backfilled(archive, run_binance, lake):
    start = to_ns("2024-01-01")
    ms, minute = start // 10**6, 60 * 10**9
    quotes = ["update_id,best_bid_price,best_bid_qty,best_ask_price,best_ask_qty,transaction_time,event_time"]
    quotes += [f"{number},{number},2,101,3,{ms + 1},{ms + 4}" for number in (99, 98)]
    metrics = ["create_time,symbol,sum_open_interest,sum_open_interest_value,count_long_short_ratio"]
    metrics += [*["2024-01-01 00:00:00,BTCUSDT,7.5,750,1"] * 2, "2024-01-01 00:05:00,BTCUSDT,,,"]
    marks = [
        f"{ms + hour * 3_600_000},1,9,1,{hour},0,{ms + hour * 3_600_000 + 3_599_999},0,60,0,0,0"
        for hour in (2, 23)
    ]
    archive.publish_file("2024-01-01", quotes, data="bookTicker", market="futures/um")
    archive.publish_file("2024-01-01", metrics, data="metrics", market="futures/um")
    archive.publish_file("2024-01-01", marks, market="futures/um", klines="markPriceKlines")
    for arguments in (["bookTicker"], ["metrics"], ["markPriceKlines", "--timeframe", "1h"]):
        for end in ("2024-01-01T12:00", "2024-01-02"):
            assert run_binance("2024-01-01", end, "--market", "um", data_arguments=arguments).status == 0
    first, second, interest, *marks = read_events(lake)
    assert (first.bid, second.bid, second.ask_size, second.available_at) == (98, 99, 3, start + 4 * 10**6)
    assert (interest.instrument, interest.quantity, interest.value) == ("BINANCEUSDM:BTCUSDT", 7.5, 750)
    assert (interest.ts, interest.available_at) == (start, start + 5 * minute)
    assert [(mark.kind, mark.price, mark.ts, mark.available_at) for mark in marks] == [
        ("mark_price", hour, start + (hour + 1) * HOUR, start + (hour + 1) * HOUR) for hour in (2, 23)
    ]


def test_coin_margined_contracts_are_inverse_and_counted_in_contracts(archive, run_binance, lake):
    symbols = ["BTCUSD_PERP", "ETHUSD_240329"]
    for day in ("2024-01-01", "2024-01-02"):
        for symbol in symbols:
            archive.publish_file(day, make_kline_rows(day, 24), symbol, market="futures/cm")
    for end in ("2024-01-02", "2024-01-03"):
        assert run_binance("2024-01-01", end, "--market", "cm", symbols=symbols).status == 0
    assert [
        (terms.available_at, terms.multiplier, terms.currency, terms.is_inverse)
        for terms in read_events(lake, kinds="instrument")
    ] == [(to_ns("2024-01-01"), size, "USD", True) for size in (100, 10)]
    assert {(bar.volume, bar.quote_volume) for bar in read_events(lake, kinds="bar")} == {(5, None)}
