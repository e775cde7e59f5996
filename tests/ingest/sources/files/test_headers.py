"""Which columns an import reads, which it names as ignored, and which make it stop."""

import re

import pandas as pd
import polars as pl
import pytest

import ingest
import replay
from ingest.sources.files import import_files
from replay.errors import InputError
from replay.times import to_ns
from tests.support.helpers import read_events

BARS = "date,open,high,low,close,{}\n2024-01-02,10,11,9,10,2\n2024-01-03,5,6,4,5,3\n"


def get_advice(message):
    """Return the values of `--columns` that an error message advises."""
    return re.findall("--columns '(.*?)'", message)


def test_stooq_requires_preadjusted(write_file, import_events, import_error):
    path = write_file(
        "<TICKER>,<PER>,<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>,<OPENINT>\n"
        "ACME.US,D,20240102,000000,24.5,24.9,24.3,24.756,4081,0\n"
    )
    assert "--preadjusted" in import_error(path, venue="US")
    (bar,) = import_events(path, venue="US", preadjusted=True)
    assert (bar.instrument, bar.timeframe, bar.ts, bar.close) == (
        "US:ACME",
        "1d",
        to_ns("2024-01-02T05:00"),
        24.756,
    )
    assert "Stooq" in import_error(write_file(BARS.format("volume"), "acme_us_d.csv"), instrument="US:ACME")


def test_tiingo_actions_are_stored(write_file, lake):
    rows = [("02", 100, 0, 1), ("03", 99, 1, 1), ("04", 24.75, 0, 4), ("05", 25, 0, 1)]
    lines = [f"2024-01-{day}{f',{price}' * 4},500,7,{cash},{ratio}\n" for day, price, cash, ratio in rows]
    path = write_file("date,close,high,low,open,volume,adjClose,divCash,splitFactor\n" + "".join(lines))
    assert import_files(lake, path, instrument="US:ACME").notes == ["ignored columns: adjClose"]
    bars = replay.Lake(lake).read("bar", as_of="now", adjust="all")
    assert bars["close"].to_list() == pytest.approx([24.75, 24.75, 24.75, 25])


def test_trade_is_available_at_its_local_timestamp(write_file, import_events):
    path = write_file(
        "exchange,symbol,timestamp,local_timestamp,id,side,price,amount\n"
        "somex,A,1704153600100000,1704153600350000,t1,sell,50.5,3\n"
    )
    assert import_events(path, venue="X")[0].available_at == to_ns("2024-01-02T00:00:00.35")


@pytest.mark.parametrize("header", ["Total Traded Quantity", "TOTTRDQTY", "qty", "Vol."])
def test_volume_synonyms_are_read(write_file, import_events, header):
    assert [bar.volume for bar in import_events(write_file(BARS.format(header)), instrument="X:A")] == [2, 3]


@pytest.mark.parametrize(
    ("header", "field"), [("No. of Shares", "volume"), ("Div", "dividend"), ("Bonus Ratio", "split")]
)
def test_significant_column_stops_the_import_and_both_answers_work(
    write_file, import_events, import_error, header, field
):
    path = write_file(BARS.format(header))
    read, skip = get_advice(import_error(path, instrument="X:A"))
    assert read == f"{field}={header}"
    events = import_events(path, instrument="X:A", columns=read)
    name = {"dividend": "amount", "split": "ratio"}.get(field, field)
    assert [getattr(event, name) for event in events if hasattr(event, name)] == [2, 3]
    assert [bar.volume for bar in import_events(path, instrument="X:A", columns=skip)] == [None, None]


def test_unknown_receipt_time_stops_the_import(write_file, import_events, import_error):
    path = write_file("ts,price,size,Arrival\n2024-01-02T10:00:00Z,1,1,2024-01-02T10:00:01Z\n")
    read, _ = get_advice(import_error(path, instrument="X:A"))
    assert import_events(path, instrument="X:A", columns=read)[0].available_at == to_ns("2024-01-02T10:00:01")


@pytest.mark.parametrize("header", ["Volatility", "Dividend Yield", "Divergence", "Shares Outstanding"])
def test_other_column_is_named_as_ignored(write_file, lake, header):
    report = import_files(lake, write_file(BARS.format(header)), instrument="US:A")
    assert report.notes == [f"ignored columns: {header}"]


@pytest.mark.parametrize("tz", [None, "America/New_York"])
def test_naive_midnights_in_parquet_are_dates(tmp_path, import_events, tz):
    frame = pl.read_csv((BARS.format("volume") + "2024-01-04,5,6,4,5,3\n").encode())
    frame = frame.with_columns(pl.col("date").str.to_datetime())
    frame.write_parquet(path := tmp_path / "a.parquet")
    bar = import_events(path, instrument="US:A", tz=tz)[0]
    assert (bar.timeframe, bar.ts) == ("1d", to_ns("2024-01-02T05:00"))


def test_row_numbers_are_not_times(write_file, import_events, import_error):
    content = ",ts_code,{},open,high,low,close\n0,A.SH,20240104,1,2,1,2\n1,A.SH,20240103,1,1,1,1\n"
    bars = import_events(write_file(content.format("trade_date")), instrument="XSHG:A")
    assert [bar.close for bar in bars] == [1, 2]
    assert "--columns ts=HEADER" in import_error(path := write_file(content.format("Tag")))
    assert import_events(path, instrument="XSHG:A", columns="ts=Tag") == bars


def test_price_is_the_close_and_volumes_may_have_suffixes(write_file, import_events):
    rows = zip((2, 3, 4), ("", "980.50K", "1.25M"), strict=True)
    lines = [f'"Jan 0{day}, 2024","1,230.5",1220,1240,1210,{volume},0.8%\n' for day, volume in rows]
    bars = import_events(
        write_file("Date,Price,Open,High,Low,Vol.,Change %\n" + "".join(lines)), instrument="X:A"
    )
    assert [(bar.close, bar.volume) for bar in bars] == [
        (1230.5, None),
        (1230.5, 980_500),
        (1230.5, 1_250_000),
    ]


def test_series_of_one_symbol_are_stored_apart_as_the_error_advises(write_file, import_events, import_error):
    path = write_file(
        "SYMBOL,SERIES,OPEN,HIGH,LOW,CLOSE,TIMESTAMP\nA,EQ,1,1,1,1,02-JAN-2024\nA,N1,9,9,9,9,02-JAN-2024\n"
    )
    (columns,) = get_advice(import_error(path, venue="XBOM", timeframe="1d"))
    bars = import_events(path, venue="XBOM", timeframe="1d", columns=columns)
    assert [(bar.instrument, bar.close) for bar in bars] == [("XBOM:A.EQ", 1), ("XBOM:A.N1", 9)]


def test_download_grouped_by_ticker_is_unpivoted(write_file, import_events, import_error):
    path = write_file(
        "Ticker,A,A,A,A,B,B,B,B\nPrice,Open,High,Low,Close,Open,High,Low,Close\nDate,,,,,,,,\n"
        "2024-01-02 00:00:00+00:00,1,1,1,1,5,5,5,5\n2024-01-03 00:00:00+00:00,2,2,2,2,6,6,6,6\n"
    )
    assert "--preadjusted" in import_error(path, venue="US")
    bars = import_events(path, venue="US", preadjusted=True)
    assert [(bar.instrument, bar.close) for bar in bars] == [
        ("US:A", 1),
        ("US:B", 5),
        ("US:A", 2),
        ("US:B", 6),
    ]


def test_empty_adjusted_close_does_not_mark_prices_as_adjusted(write_file, import_events):
    path = write_file(BARS.format("volume,Adj Close").replace("2\n", "2,\n").replace("3\n", "3,\n"))
    assert [bar.close for bar in import_events(path, instrument="X:A")] == [10, 5]


def test_times_may_end_in_a_zone_name(write_file, import_events, import_error):
    content = "Date,price,size\n20240102 09:30:00 US/Eastern,1,1\n20240702 09:30:00 {},1,1\n"
    trades = import_events(write_file(content.format("America/Chicago")), instrument="US:A")
    assert [trade.ts for trade in trades] == [to_ns("2024-01-02T14:30"), to_ns("2024-07-02T14:30")]
    assert "line 3, column Date" in import_error(write_file(content.format("US/Middle")), instrument="US:A")


def build_frame(index_name="Date", **columns):
    index = pd.DatetimeIndex(["2024-01-02", "2024-01-03"], name=index_name)
    return pd.DataFrame(dict.fromkeys(["Open", "High", "Low", "Close"], (10.0, 5.0)) | columns, index=index)


@pytest.mark.parametrize("index_name", ["Date", None])
def test_append_reads_the_headers_of_files_and_names_the_others(lake, index_name):
    frame = build_frame(index_name, Vol=[7, 8], Note=["a", "b"])
    assert ingest.append(lake, "bar", frame, instrument="US:A", timeframe="1d").notes == [
        "ignored columns: Note"
    ]
    bar = read_events(lake)[0]
    assert (bar.ts, bar.close, bar.volume) == (to_ns("2024-01-02T05:00"), 10, 7)


def test_append_stores_actions_and_stops_at_a_significant_column(lake):
    frame, options = build_frame(splitFactor=[1, 2], Shares=[7, 8]), {"instrument": "US:A", "timeframe": "1d"}
    with pytest.raises(InputError, match="Shares looks like a volume"):
        ingest.append(lake, "bar", frame, **options)
    ingest.append(lake, "bar", frame, columns="volume=Shares", **options)
    assert replay.Lake(lake).read("bar", as_of="now", adjust="splits")["volume"].to_list() == [14, 8]


def test_advice_for_a_header_with_a_comma_works_in_the_command(cli, write_file, import_error, lake):
    path = write_file(BARS.format('"Volume, lots"'))
    _, skip = get_advice(import_error(path, instrument="US:A"))
    assert cli("ingest", "files", path, "--instrument", "US:A", "--columns", skip, "--lake", lake).status == 0
    assert [bar.close for bar in read_events(lake, kinds="bar")] == [10, 5]


@pytest.mark.parametrize(
    ("header", "ts", "received"),
    [
        ("ts_init", "1704189600000000000", "1704189600250000000"),
        ("time_coinapi", "2024-01-02T10:00:00.0000000", "2024-01-02T10:00:00.2500000"),
        ("collected_at", "1704189600000", "2024-01-02 10:00:00.25+00:00"),
    ],
)
def test_receipt_time_is_detected_by_its_values(
    write_file, import_events, import_error, header, ts, received
):
    path = write_file(f"ts,price,size,{header}\n{ts},1,1,{received}\n")
    read, skip = get_advice(import_error(path, instrument="X:A"))
    for columns, expected in ((read, "2024-01-02T10:00:00.25"), (skip, "2024-01-02T10:00")):
        assert import_events(path, instrument="X:A", columns=columns)[0].available_at == to_ns(expected)


def test_other_times_and_long_numbers_are_not_receipt_times(write_file, lake):
    header = "ts,price,size,copy,expiry,order_number,note"
    row = "1704189600000,1,1,2024-01-02 10:00:00,2024-03-15 08:00:00,3300000000,see 12345678901"
    report = import_files(lake, write_file(f"{header}\n{row}\n"), instrument="US:A")
    assert report.notes == ["ignored columns: copy, expiry, order_number, note"]


def test_adjustment_factor_is_not_advised_as_a_split(write_file, import_events, import_error):
    path = write_file(BARS.format("adj_factor"))
    message = import_error(path, instrument="X:A")
    assert get_advice(message) == ["-=adj_factor"]
    assert "--preadjusted" in message
    for options in ({"columns": "-=adj_factor"}, {"preadjusted": True}):
        assert [event.kind for event in import_events(path, instrument="X:A", **options)] == ["bar", "bar"]


@pytest.mark.parametrize("header", ["Capital Gains", "Special Dividend"])
def test_second_dividend_column_stops_the_import(write_file, import_events, import_error, header):
    path = write_file(BARS.format(f"Dividends,{header}").replace(",2\n", ",0,0\n").replace(",3\n", ",1,2\n"))
    (skip,) = get_advice(import_error(path, instrument="X:A"))
    events = import_events(path, instrument="X:A", columns=skip)
    assert [event.amount for event in events if event.kind == "corporate_action"] == [1]


def test_yahoo_file_with_an_added_column_is_not_stored_as_raw(write_file, import_events, import_error):
    header = "Date,Open,High,Low,Close,Adj Close,Volume,Return"
    path = write_file(f"{header}\n2024-01-02,10,11,9,10,9,5,0\n2024-01-03,10,11,9,10,9,5,0\n")
    (skip,) = get_advice(import_error(path, instrument="X:A"))
    assert len(import_events(path, instrument="X:A", columns=skip)) == 2
    assert len(import_events(path, instrument="X:A", preadjusted=True)) == 2


@pytest.mark.parametrize("step", [1, -1])
def test_download_with_unnamed_header_rows_is_unpivoted(write_file, import_events, import_error, step):
    header = "\n".join([",Open,High,Low,Close" * 2, ",A" * 4 + ",B" * 4][::step])
    path = write_file(f"{header}\nDate{',' * 8}\n2024-01-02,2,3,1,2,5,6,4,5\n2024-01-03,2,3,1,3,5,6,4,6\n")
    assert "--preadjusted" in import_error(path, venue="US")
    bars = import_events(path, venue="US", preadjusted=True)
    assert [(bar.instrument, bar.close) for bar in bars] == [
        ("US:A", 2),
        ("US:B", 5),
        ("US:A", 3),
        ("US:B", 6),
    ]


def test_append_ignores_columns_without_a_text_form(lake):
    frame = pl.DataFrame({"ts": ["2024-01-02T15:00Z"], "price": [1.0], "size": [1.0], "raw": [b"\xff"]})
    report = ingest.append(
        lake, "trade", frame.with_columns(recv_delay=pl.duration(seconds=1)), instrument="US:A"
    )
    assert report.notes == ["ignored columns: raw, recv_delay"]
