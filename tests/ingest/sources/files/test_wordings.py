"""Header synonyms and value aliases, for each kind."""

from collections import Counter

import pytest

from ingest.commit.imports import parse_batch
from ingest.delivery import Options
from ingest.sources.files import ParseOptions, read_files
from replay.errors import InputError
from replay.lake.state import Settings
from replay.times import to_ns

JANUARY, JUNE = to_ns("2024-01-02"), to_ns("2024-06-03")


@pytest.fixture
def parse_rows(write_file):
    def parse_rows(content, *fields, **parse_options):
        options = Options(venue="X", timeframe="1d")
        return [
            row
            for batch in read_files(write_file(content, "A.csv"), options, ParseOptions(**parse_options))
            for _, frame in parse_batch(batch, options, Settings(), to_ns("2030-01-01"), Counter())
            for row in frame.select(fields).rows()
        ]

    return parse_rows


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Ex Date,Action,Ratio\n2024-01-02,Stock Split,3-for-2\n", ("split", 1.5, None)),
        ("Ex Date,Ratio\n2024-01-02,1 for 10\n", ("split", 0.1, None)),
        ("Ex/EFF Date,Type,Cash Amount\n2024-01-02,Cash,$0.24\n", ("dividend", None, 0.24)),
        ("ex_dividend_date,cash_amount\n2024-01-02,0.24\n", ("dividend", None, 0.24)),
    ],
)
def test_action_headers_and_values_are_normalized(parse_rows, content, expected):
    assert parse_rows(content, "action", "ratio", "amount") == [expected]


def test_ambiguous_ratio_raises_input_error(parse_rows):
    with pytest.raises(InputError, match="line 2, column ratio: '4:1' is not a number"):
        parse_rows("ex_date,ratio\n2024-01-02,4:1\n")


def test_action_columns_in_a_bar_file_are_imported(parse_rows):
    header = "timestamp,open,high,low,close,adjusted_close,dividend_amount,split_coefficient\n"
    assert parse_rows(f"{header}2024-01-02,1,1,1,1,9,0.0,4.0\n", "ts") == [(JANUARY,)] * 2


def test_sides_percentages_and_states_are_normalized(parse_rows):
    trades = "time,price,qty,side\n" + "".join(f"2024-01-02,1,1,{side}\n" for side in ("B", "s", "unknown"))
    assert parse_rows(trades, "side") == [("buy",), ("sell",), (None,)]
    assert parse_rows("fundingTime,Funding Rate\n2024-01-02,-0.0125%\n", "ts", "rate") == [
        (JANUARY, -0.000125)
    ]
    assert parse_rows("Date,Status\n2024-01-02,Halted\n", "state") == [("halted",)]


def test_open_time_takes_precedence_over_timestamp(parse_rows):
    content = (
        'timeOpen,open,high,low,close,volume,timestamp\n2024-01-02,1.5,2,1,2,"12,34,567",2024-01-02T23:59Z\n'
    )
    assert parse_rows(content, "ts", "volume") == [(JANUARY, 1_234_567)]


def test_period_end_takes_precedence_over_date(parse_rows):
    content = "date,end,metric,unit,value,filed\n2024-06-03,2024-01-02,sales,USD,5,2024-06-03\n"
    assert parse_rows(content, "ts") == [(JANUARY,)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [('"BRK B, C",-', ["BRK B", "C"]), ("\"['A', 'NA']\",[]", ["A", "NA"]), ("A B,N/A", ["A", "B"])],
)
def test_ticker_lists_are_split(parse_rows, cells, expected):
    changes = parse_rows(
        f"Date,Added Ticker,Removed Ticker\n2024-01-02,{cells}\n", "instrument", "member", name="top"
    )
    assert changes == [(f"X:{ticker}", True) for ticker in expected]


@pytest.mark.parametrize(
    ("header", "open_end"),
    [("start,end", "9999-12-31"), ("Date added,Date removed", "Present"), ("added,removed", "")],
)
def test_open_ended_interval_has_no_exit(parse_rows, header, open_end):
    content = f"ticker,{header}\nA,2024-01-02,{open_end}\nB,2024-01-02,2024-06-03\n"
    assert parse_rows(content, "instrument", "ts", "member", name="top") == [
        ("X:A", JANUARY, True),
        ("X:B", JANUARY, True),
        ("X:B", JUNE, False),
    ]
