"""The same three bars, saved in many ways."""

from collections import Counter

import pytest

from ingest.commit.imports import parse_batch
from ingest.delivery import Options
from ingest.sources.files import ParseOptions, read_files
from replay.errors import InputError
from replay.lake.state import Settings
from replay.parsing.tables import table
from replay.times import DAY, HOUR, to_ns

PLAIN = """time,open,high,low,close,volume
2024-01-31 13:00,1234.5,1240,1230,1235.25,1000
2024-01-31 14:00,1234.5,1240,1230,1235.25,1000
2024-01-31 15:00,1234.5,1240,1230,1235.25,1000
"""
HEADER, *ROWS = PLAIN.splitlines(keepends=True)
FIRST_TS = to_ns("2024-01-31T13:00")
EXPECTED = [(FIRST_TS + index * HOUR, "1h", 1234.5, 1235.25, 1000) for index in range(3)]


@pytest.fixture
def parse_bars(write_file):
    def parse_bars(content, instrument="X:A", timeframe=None, tz=None, counts=None, **parse_options):
        options = Options(instrument=instrument, timeframe=timeframe, tz=tz)
        return sorted(
            row
            for batch in read_files(write_file(content), options, ParseOptions(**parse_options), counts)
            for _, frame in parse_batch(batch, options, Settings(), to_ns("2030-01-01"), Counter())
            for row in frame.select("ts", "timeframe", "open", "close", "volume").rows()
        )

    return parse_bars


def make_csv(*times):
    return HEADER + "".join(f'"{time}",1,1,1,1,1\n' for time in times)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", "\r\r\n"),
        "\ufeff" + PLAIN.rstrip(),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", "|"),
        PLAIN.replace(",", ", "),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace(",", ";").replace(".", ",").replace(";1", ";1."),
        "".join('"' + line.replace(",", '";"') + '"\n' for line in PLAIN.splitlines()),
        PLAIN.replace("1234.5", '"$1,234.50"').replace("1000", '"1,000"'),
        PLAIN.replace("\n", ",\n"),
        "Prices of A\n\nExported,2024-02-01\n" + PLAIN + ",,,,,\n  \nDownloaded from our site on Friday\n",
        HEADER.upper() + "".join(reversed(ROWS)),
        HEADER + ROWS[0] + HEADER + ROWS[1] + ROWS[2],
        PLAIN.replace("time", "Date,Time").replace(" 1", ",1"),
        PLAIN.replace("time", "date,time").replace("-", "").replace(" 1", ",1").replace(":00", "0000"),
        "".join(",".join(reversed(line.split(","))) + "\n" for line in PLAIN.splitlines()),
        PLAIN.replace("time", ""),
    ],
)
def test_csv_dialects_parse_to_the_same_bars(parse_bars, content):
    assert parse_bars(content) == EXPECTED


@pytest.mark.parametrize(
    "time",
    [
        "2024-01-31T13:00:00Z",
        "2024-01-31 08:00:00-05:00",
        "2024/01/31 18:30 +0530",
        "2024.01.31 13:00:00",
        "31.01.2024 14:00:00.000 GMT+0100",
        "1/31/2024 1:00 PM",
        "1/31/24 13:00",
        "31-Jan-2024 13:00",
        "Wed, January 31, 2024 13:00 UTC",
        "2024-01-31 01-PM",
        "20240131 13:00",
        "202401311300",
        "1706706000",
        "1706706000.0",
        "1706706000000",
        "1,706,706,000,000",
        "1706706000000000",
        "1706706000000000000",
    ],
)
def test_time_formats_parse_to_the_same_instant(parse_bars, time):
    assert parse_bars(make_csv(time), timeframe="1h")[0][0] == FIRST_TS


@pytest.mark.parametrize(
    ("content", "message", "options", "ts"),
    [
        (
            make_csv("01/02/2024"),
            "line 2, column time: '01/02/2024'.*--date-order",
            {"date_order": "dmy"},
            "2024-02-01",
        ),
        (make_csv("24/01/02"), "--date-order", {"date_order": "ymd"}, "2024-01-02"),
        (make_csv("86400000"), "no plausible unit.*--epoch", {"epoch": "s"}, "1972-09-27"),
        (make_csv("45322.5"), "--epoch", {"epoch": "excel"}, "2024-01-31T12:00"),
        (
            make_csv("2024-01-31").replace(",1\n", ',"1,000"\n'),
            "--decimal",
            {"decimal": "point"},
            "2024-01-31",
        ),
        (make_csv("2024-01-31").encode("utf-16"), "--encoding", {"encoding": "utf-16"}, "2024-01-31"),
        (
            ("Société\n" + make_csv("2024-01-31")).encode("cp1252"),
            "--encoding",
            {"encoding": "cp1252"},
            "2024-01-31",
        ),
    ],
)
def test_ambiguous_input_error_names_the_resolving_option(parse_bars, content, message, options, ts):
    with pytest.raises(InputError, match=message):
        parse_bars(content, timeframe="1d")
    assert parse_bars(content, timeframe="1d", **options)[0][0] == to_ns(ts)


def test_later_row_determines_the_date_order(parse_bars):
    assert parse_bars(make_csv("01/02/2024", "13/02/2024"), timeframe="1d")[0][0] == to_ns("2024-02-01")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2024-01-31 16:00,1,2,x,1,1", "line 8, column low: 'x' is not a number"),
        ("2024-01-31 16:00,1,2,,1,1", "line 8, column low: an empty cell"),
        ("2024-02-30 16:00,1,2,1,1,1", "line 8, column time: '2024-02-30 16:00'"),
        ("1.70671E+12,1,2,1,1,1", "line 8, column time"),
        ("2024-01-31 16:00,1,2,1", "line 8, column close: the row has 4 cells"),
        ("2024-01-31 16:00,1,2,1,1,1,000", "line 8, column 7: the row has 7 cells"),
        ('2024-01-31 16:00,1,2,1,1,"1\n2024-01-31 17:00,1,2,1,1,1', "line 8: a quotation mark"),
    ],
)
@pytest.mark.parametrize("block_chars", [60, 2**20])
def test_a_bad_row_is_named_by_its_line(parse_bars, monkeypatch, block_chars, row, message):
    monkeypatch.setattr(table, "BLOCK_CHARS", block_chars)
    with pytest.raises(InputError, match=f"rows.csv, {message}"):
        parse_bars(f"Title\n\n{HEADER}{ROWS[0]}\n{ROWS[1]}{ROWS[2]}{row}\n", timeframe="1h")


def test_lines_are_counted_through_quoted_line_breaks(parse_bars):
    rows = 'ts,open,high,low,close,note\n2024-01-01,1,1,1,1,"a\n\nb"\n2024-01-02,1,1,1,x,\n'
    with pytest.raises(InputError, match="line 5, column close"):
        parse_bars(rows)


def test_decimal_commas_are_parsed_without_a_header(parse_bars):
    rows = "".join(ROWS).replace(",", ";").replace("0;", "0,0;").replace(":00,0", ":00").replace(".", ",")
    assert parse_bars("Prices, hourly, in EUR\n" + rows.replace("\n", ",0\n"), columns=HEADER) == EXPECTED


def test_truncated_first_row_is_not_skipped_as_a_title(parse_bars):
    with pytest.raises(InputError):
        parse_bars("2024-01-31 12:00,12\n" + "".join(ROWS), columns=HEADER)


def test_rows_without_prices_are_skipped_and_counted(parse_bars):
    counts = Counter()
    assert (
        parse_bars(PLAIN + "2024-01-31 16:00,,,,,0\n2024-01-31 17:00,null,null,null,null,\n", counts=counts)
        == EXPECTED
    )
    assert +counts == {"rows without prices skipped": 2}


def test_columns_map_by_position_or_by_header(parse_bars):
    german = "Zeit,Erster,Hoch,Tief,Schluss,Stücke\n" + "".join(ROWS)
    assert parse_bars(german, columns="ts,open,high,low,close,volume") == EXPECTED
    assert (
        parse_bars(german, columns="ts=Zeit,open=Erster,high=Hoch,low=Tief,close=Schluss,volume=6")
        == EXPECTED
    )
    assert parse_bars(PLAIN.replace("close", "Settle"), columns="close=settle") == EXPECTED
    with pytest.raises(InputError, match="did you mean 'close'"):
        parse_bars(german, columns="ts,open,high,low,clsoe,volume")
    with pytest.raises(InputError, match="two columns for close"):
        parse_bars(PLAIN.replace("volume", "Close"))


@pytest.mark.parametrize(
    ("time", "options", "ts"),
    [
        ("2024-01-31 14:00", {"timeframe": "1h"}, "2024-01-31T13:00"),
        ("2024-01-31 13:59:59.999", {"timeframe": "1h"}, "2024-01-31T13:00"),
        ("2024-02-01 00:00", {"timeframe": "1d"}, "2024-01-31"),
        ("2024-01-31", {"timeframe": "1d"}, "2024-01-31"),
        ("2024-02-29", {"timeframe": "1mo"}, "2024-02-01"),
        ("2024-01-31 16:00-05:00", {"timeframe": "1d", "instrument": "US:A"}, "2024-01-31T05:00"),
        ("2024-02-02", {"timeframe": "1w", "instrument": "US:A"}, "2024-01-29T05:00"),
    ],
)
def test_close_times_are_converted_to_open_times(parse_bars, time, options, ts):
    assert parse_bars(make_csv(time), stamp="close", **options)[0][0] == to_ns(ts)


@pytest.mark.parametrize(
    ("days", "timeframe"),
    [([0, 1, 2, 5], "1d"), ([0, 7, 14, 21], "1w"), ([0, 31, 60, 91], "1mo"), ([0, 0.25, 0.5, 2], "6h")],
)
def test_timeframe_is_inferred_from_time_deltas(parse_bars, days, timeframe):
    assert (
        parse_bars(make_csv(*(to_ns("2024-01-01") + int(day * 4) * DAY // 4 for day in days)))[0][1]
        == timeframe
    )


@pytest.mark.parametrize("minutes", [[0], [0, 5], [0, 2, 4, 7], [0, 1, 6, 11, 16]])
def test_irregular_time_deltas_require_a_timeframe(parse_bars, minutes):
    with pytest.raises(InputError, match="--timeframe"):
        parse_bars(make_csv(*(f"2024-01-01 00:{minute:02}" for minute in minutes)))
