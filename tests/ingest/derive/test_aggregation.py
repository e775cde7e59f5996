import polars as pl
import pytest

import ingest
import replay
from replay import InputError
from replay.times import MINUTE, to_ns, to_text
from tests.support.helpers import compute_digest, make_bars, read_events


def read_bars(lake, timeframe, **filters):
    return read_events(lake, kinds="bar", timeframes=timeframe, **filters)


def read_spans(lake, timeframe):
    return [
        (to_text(bar.ts)[5:16], to_text(bar.available_at)[5:16], bar.parts)
        for bar in read_bars(lake, timeframe)
    ]


def make_session_bars(start, count, instrument="US:A", timeframe="1m"):
    return make_bars([100 + index % 9 for index in range(count)], start, timeframe, instrument)


def test_constructed_bar_excludes_inputs_after_its_close(lake):
    ingest.aggregate(lake, "5m")
    ingest.append(
        lake, "bar", make_bars(range(1, 8), "2024-01-01T09:55", "1m"), clock=lambda: to_ns("2024-01-01T10:02")
    )
    assert [(bar.ts, bar.high, bar.source) for bar in read_bars(lake, "5m")] == [
        (to_ns("2024-01-01T09:55"), 5, "constructed")
    ]
    ingest.append(lake, "funding", pl.DataFrame({"instrument": ["SIM:B"], "ts": "2024-01-01", "rate": 0.1}))
    assert read_spans(lake, "5m")[1] == ("01-01T10:00", "01-01T10:05", 2)
    assert [flag.check for flag in read_events(lake, kinds="flag")] == ["partial"]


def test_buckets_move_with_daylight_saving(lake):
    ingest.append(
        lake, "bar", pl.concat(make_session_bars(f"2008-03-{day}T13:00", 150) for day in ("07", "10"))
    )
    ingest.aggregate(lake, "1h")
    assert [start for start, *_ in read_spans(lake, "1h")] == ["03-07T14:30", "03-10T13:30", "03-10T14:30"]


def test_a_half_days_bar_ends_at_its_early_close(lake):
    ingest.append(
        lake,
        "bar",
        pl.concat(
            [make_session_bars("2015-12-24T14:30", 210), make_bars([999], "2015-12-24T18:47", "1m", "US:A")]
        ),
    )
    ingest.aggregate(lake, ["1d", "4h"])
    assert read_spans(lake, "1d") == [("12-24T05:00", "12-24T18:00", 210)]
    assert read_spans(lake, "4h") == [("12-24T14:30", "12-24T18:00", 210)]
    assert read_bars(lake, "1d")[0].high == 108
    ingest.aggregate(lake, "1d", extended_hours=True)
    assert read_spans(lake, "1d") == [("12-24T05:00", "12-25T05:00", 211)]
    assert read_spans(lake, "4h")[1] == ("12-24T18:00", "12-24T22:00", 1)


def test_buckets_count_from_the_open_also_before_the_calendars_default_range(lake):
    ingest.append(lake, "bar", make_session_bars("1998-01-05T14:20", 18))
    ingest.aggregate(lake, "4m")
    assert read_spans(lake, "4m") == [("01-05T14:30", "01-05T14:34", 4), ("01-05T14:34", "01-05T14:38", 4)]


def test_a_lunch_break_is_outside_regular_hours_and_no_gap(lake):
    ingest.append(lake, "bar", make_session_bars("2024-03-04T01:30", 390, "XHKG:5"))
    ingest.aggregate(lake, "1d")
    assert read_spans(lake, "1d") == [("03-03T16:00", "03-04T08:00", 330)]


def test_weeks_start_on_monday_and_months_on_the_first(lake):
    ingest.append(lake, "bar", make_bars([1], "2026-09-02", "1d"))
    ingest.aggregate(lake, ["1w", "1mo"])
    assert read_spans(lake, "1w") + read_spans(lake, "1mo") == [
        ("08-31T00:00", "09-07T00:00", 1),
        ("09-01T00:00", "10-01T00:00", 1),
    ]


def test_a_week_of_daily_stock_bars_closes_with_its_last_session(lake):
    days = ["2024-03-25", "2024-03-26", "2024-03-27", "2024-03-28"]
    ingest.append(
        lake,
        "bar",
        make_bars([1, 2, 3, 4], timeframe="1d", instrument="US:A").with_columns(ts=pl.Series(days)),
    )
    ingest.aggregate(lake, "1w")
    assert read_spans(lake, "1w") == [("03-25T04:00", "03-28T20:00", 4)]


def test_a_weekend_or_holiday_is_no_gap_but_a_missing_session_is(lake):
    days = ["2024-03-28", "2024-04-01", "2024-04-03"]
    ingest.append(
        lake, "bar", make_bars([1, 2, 3], timeframe="1d", instrument="US:A").with_columns(ts=pl.Series(days))
    )
    assert [(flag.check, to_text(flag.ts)[:10]) for flag in read_events(lake, kinds="flag")] == [
        ("gap", day) for day in days[1:]
    ]


def test_a_date_written_as_midnight_utc_is_that_session(lake):
    ingest.append(lake, "bar", make_bars([1], "2024-04-02T00:00Z", "1d", "US:A"))
    assert read_spans(lake, "1d") == [("04-02T04:00", "04-02T20:00", None)]


def test_sums_are_those_of_the_decimals(lake):
    ingest.append(
        lake,
        "bar",
        make_bars(
            [1] * 4, volume=[0.1, 0.2, 3e19, 9e19], quote_volume=[66768830.34010008, 0.1, 1.0, None], trades=2
        ),
    )
    ingest.aggregate(lake, "2h")
    assert [(bar.volume, bar.quote_volume, bar.trades) for bar in read_bars(lake, "2h")] == [
        (0.3, 66768830.44010008, 4),
        (1.2e20, None, 4),
    ]


def test_bars_are_constructed_from_trades(lake):
    times = [
        "2024-01-01T00:00:10Z",
        "2024-01-01T00:00:10Z",
        "2024-01-01T00:00:59.999Z",
        "2024-01-01T00:01:00Z",
    ]
    trades = {
        "instrument": "X:A",
        "ts": times,
        "trade_id": [10, 9, 11, 12],
        "price": [1.1, 3.0, 2.0, 5.0],
        "size": 0.1,
    }
    ingest.append(lake, "trade", pl.DataFrame(trades))
    ingest.aggregate(lake, "1m")
    assert [
        (bar.open, bar.high, bar.low, bar.close, bar.volume, bar.quote_volume, bar.trades)
        for bar in read_bars(lake, "1m")
    ] == [
        (3.0, 3.0, 1.1, 2.0, 0.3, 0.61, 3),
        (5.0, 5.0, 5.0, 5.0, 0.1, 0.5, 1),
    ]


def test_correction_revises_constructed_bar_at_its_own_time(lake):
    ingest.append(lake, "bar", make_bars([1, 2]))
    ingest.aggregate(lake, "2h")
    ingest.append(lake, "bar", make_bars([1, 5]), clock=lambda: to_ns("2024-02-01"))
    assert [
        (bar.close, bar.revision, to_text(bar.available_at))
        for bar in read_bars(lake, "2h", sources="constructed")
    ] == [
        (2, 0, "2024-01-01T02:00:00Z"),
        (5, 1, "2024-02-01T00:00:00Z"),
    ]


@pytest.mark.parametrize(
    ("timeframe", "cause"),
    [("30m", "30m bars cannot be made"), ("90m", "90m bars cannot"), ("1x", "'1x'"), ("1d", "straddle")],
)
def test_unconstructible_timeframe_fails_without_a_commit(cli, lake, timeframe, cause):
    ingest.append(lake, "bar", make_session_bars("2024-03-04T14:00", 7, timeframe="1h"))
    result = cli("ingest", "aggregate", "--timeframe", timeframe, "--lake", lake)
    assert (result.status, cause in result.err, replay.Lake(lake).version) == (1, True, 0)


def test_hourly_bars_on_the_sessions_grid_make_a_day(lake):
    ingest.append(lake, "bar", make_session_bars("2024-03-04T14:30", 7, timeframe="1h"))
    ingest.aggregate(lake, "1d")
    assert read_spans(lake, "1d") == [("03-04T05:00", "03-04T21:30", 7)]


def test_calendar_option_is_validated_and_persisted(lake):
    with pytest.raises(InputError, match="unknown calendar 'XNYZ'"):
        ingest.append(lake, "bar", make_bars([1]), calendar="XNYZ")
    ingest.append(lake, "bar", make_bars([1], "2024-04-02", "1d", "MINE:A"), calendar="xlon")
    ingest.append(lake, "bar", make_bars([1], "2024-04-03", "1d", "MINE:A"))
    assert [close for _, close, _ in read_spans(lake, "1d")] == ["04-02T15:30", "04-03T15:30"]


def test_our_fifteen_minute_bars_equal_the_exchanges(cli, samples, tmp_path):
    files = sorted(samples.glob("binance/futures/BTCUSDT-1m-*"))
    assert cli("ingest", "files", *files, "--venue", "BINANCEUSDM", "--lake", tmp_path / "ours").status == 0
    assert cli("ingest", "aggregate", "--lake", tmp_path / "ours").status == 0
    cli(
        "ingest",
        "files",
        samples / "oracles/BTCUSDT-15m-2022-05.csv",
        "--venue",
        "BINANCEUSDM",
        "--lake",
        tmp_path / "theirs",
    )
    columns = ["available_at", "ts", "open", "high", "low", "close", "volume", "quote_volume", "trades"]
    ours, theirs = (
        replay.Lake(tmp_path / name).read("bar", as_of="now", timeframe="15m")[columns]
        for name in ("ours", "theirs")
    )
    assert len(theirs) == 26
    assert ours.filter(pl.col("ts").is_in(theirs["ts"].implode())).equals(theirs)


def test_real_outages_are_flagged_without_adding_bars(cli, samples, lake):
    files = sorted(samples.glob("binance/spot/*-2021-*"))
    cli("ingest", "files", *files, "--venue", "BINANCE", "--lake", lake)
    gaps = [to_text(flag.ts)[:13] for flag in read_events(lake, kinds="flag") if flag.check == "gap"]
    assert gaps == ["2021-02-11T03", "2021-02-11T05", "2021-03-06T01", "2021-03-06T03"]
    assert compute_digest(lake, kinds="bar").count == sum(
        len(file.read_text().splitlines()) for file in files
    )


def test_a_session_that_opens_the_evening_before_makes_one_daily_bar(tmp_path):
    frame = make_session_bars("2024-06-10T22:00", 24, "CMES:ES", "1h")
    ingest.append(tmp_path / "bulk", "bar", frame)
    for lake in ("bulk", "pieces"):
        ingest.aggregate(tmp_path / lake, "1d")
    for piece in frame.iter_slices(5):
        ingest.append(tmp_path / "pieces", "bar", piece)
    assert (
        read_spans(tmp_path / "bulk", "1d")
        == read_spans(tmp_path / "pieces", "1d")
        == [("06-11T05:00", "06-11T21:00", 23)]
    )


def test_weekly_bar_uses_source_availability_and_skips_placeholder_bars(lake):
    days = pl.Series([f"2024-06-{day}" for day in range(24, 30)])
    volumes = pl.Series([10.0] * 5 + [0.0])
    ingest.append(
        lake,
        "bar",
        make_bars(range(1, 7), timeframe="1d", instrument="US:A").with_columns(ts=days, volume=volumes),
        source="polygon",
    )
    ingest.aggregate(lake, "1w")
    assert read_spans(lake, "1w") == [("06-24T04:00", "06-29T00:00", 5)]


def make_bars_at(times, instrument, timeframe="1m", **columns):
    """Return flat bars at `times`, with closes that count up from 1."""
    bars = make_bars(range(1, len(times) + 1), timeframe=timeframe, instrument=instrument, **columns)
    return bars.with_columns(ts=pl.Series(times))


def load_both_ways(tmp_path, bars, timeframes):
    """Return a lake that aggregated `bars` at once, after comparing it with one that got them one by one."""
    bulk, incremental = tmp_path / "bulk", tmp_path / "incremental"
    ingest.append(bulk, "bar", bars)
    for lake in (bulk, incremental):
        ingest.aggregate(lake, timeframes)
    for bar in bars.iter_slices(1):
        ingest.append(incremental, "bar", bar)
    assert compute_digest(bulk, kinds="bar") == compute_digest(incremental, kinds="bar")
    return bulk


def test_intraday_bars_of_a_special_session_count_in_every_timeframe(tmp_path):
    times = ["2023-11-10T09:15", "2023-11-12T18:15", "2023-11-12T18:16", "2023-11-13T09:15"]
    lake = load_both_ways(
        tmp_path, make_bars_at([f"{time}+05:30" for time in times], "NSE:A"), ["5m", "1d", "1w"]
    )
    assert read_spans(lake, "5m")[1] == ("11-12T12:45", "11-12T12:50", 2)
    assert read_spans(lake, "1d")[1] == ("11-11T18:30", "11-12T18:30", 2)
    assert [(to_text(bar.available_at)[5:16], bar.close, bar.volume) for bar in read_bars(lake, "1w")] == [
        ("11-10T10:00", 1, 10),
        ("11-12T12:46", 2, 20),
        ("11-12T12:47", 3, 30),
        ("11-17T10:00", 4, 10),
    ]


def test_trades_of_a_special_session_count_in_their_week(lake):
    trades = {"instrument": "NSE:A", "ts": ["2023-11-10T04:00Z", "2023-11-12T13:00Z"], "price": [1.0, 2.0]}
    ingest.append(lake, "trade", pl.DataFrame(trades | {"size": 1.0}))
    ingest.aggregate(lake, "1w")
    assert [(bar.close, bar.volume) for bar in read_bars(lake, "1w")] == [(1, 1), (2, 2)]


@pytest.mark.parametrize(
    ("time", "volume"),
    [("2024-03-09T12:00-05:00", 0.0), ("2024-03-09T03:00-05:00", 10.0), ("2024-03-10T20:00-04:00", 10.0)],
)
def test_placeholder_or_overnight_bar_on_a_weekend_is_no_special_session(lake, time, volume):
    ingest.append(lake, "bar", make_bars_at(["2024-03-08T15:00Z", time], "US:A", volume=[10.0, volume]))
    ingest.aggregate(lake, ["1d", "1w"])
    assert [bar.parts for bar in read_bars(lake, ["1d", "1w"])] == [1, 1]


def test_daily_option_bar_covers_trading_until_five_in_new_york(tmp_path):
    times = [f"2024-06-07T{time}-04:00" for time in ("15:58", "16:10", "16:59", "17:00")]
    bars = pl.concat(make_bars_at(times, name) for name in ("OPRA:SPY240920C00500000", "US:SPY"))
    lake = load_both_ways(tmp_path, bars, ["1h", "1d", "1w"])
    for timeframe in ("1d", "1w"):
        assert [
            (bar.instrument[:2], to_text(bar.available_at), bar.close) for bar in read_bars(lake, timeframe)
        ] == [
            ("US", "2024-06-07T20:00:00Z", 1),
            ("OP", "2024-06-07T21:00:00Z", 3),
        ]
    assert read_spans(lake, "1h") == [("06-07T19:30", "06-07T20:00", 1)] * 2


def test_daily_option_bar_is_not_stored_before_five_in_new_york(lake):
    ingest.aggregate(lake, "1d", clock=lambda: to_ns("2024-06-07"))
    bars = make_bars_at(["2024-06-07T19:58Z", "2024-06-07T20:10Z"], "OPRA:SPY240920C00500000")
    ingest.append(lake, "bar", bars, clock=lambda: to_ns("2024-06-07T20:30"))
    assert read_bars(lake, "1d") == []
    ingest.append(lake, "bar", make_bars([1]))
    assert read_spans(lake, "1d")[-1] == ("06-07T04:00", "06-07T21:00", 2)


def test_trades_are_used_while_vendor_bars_are_missing(lake):
    start = to_ns("2024-01-01")
    ticks = {"instrument": "SIM:A", "price": [2.0, 3.0, 4.0], "size": 1.0}
    ticks |= {"ts": [start + minute * MINUTE for minute in (0, 1, 4)]}
    ingest.append(lake, "trade", pl.DataFrame(ticks))
    ingest.append(lake, "bar", make_bars([2], timeframe="1m"))
    ingest.append(
        lake, "bar", make_bars([None, 3, None, None, 4], timeframe="1m"), known_at="2024-01-01T01:00"
    )
    ingest.aggregate(lake, "5m")
    assert [
        ((bar.available_at - start) // MINUTE, bar.close, bar.volume)
        for bar in read_events(lake, kinds="bar", timeframes="5m")
    ] == [(5, 4, 3), (60, 4, 30)]
