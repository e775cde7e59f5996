"""How orders are read: their files, their times and their other columns."""

from datetime import UTC, date, datetime

import polars as pl
import pytest

import replay
from replay import InputError
from replay.backtest import Orders, backtest, orders
from replay.calendars import resolve_calendar
from replay.times import to_ns, to_text
from tests.support.trading import store_trades, store_tuples, to_text_rows

BAR = "instrument timeframe ts open high low close volume"
WEEK = {"start": "2024-01-01", "end": "2024-01-08"}


def parse_orders(source, **options):
    return orders.parse_orders(source, lambda name: resolve_calendar(name, {}), **options)


@pytest.fixture
def parse_text(tmp_path):
    def parse_text(text, **options):
        (tmp_path / "orders.csv").write_bytes(text.encode())
        return parse_orders(tmp_path / "orders.csv", **options)

    return parse_text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("@,SIM:A,1\n\nsoon,SIM:A,1", "line 4, column time: 'soon' is not a date or time"),
        ("2024-02-30T00:00:00Z,SIM:A,1", "line 2, column time: '2024-02-30T00:00:00Z' is not"),
        ("@,SIM:A,nan", "line 2, column weight: .* is not a number"),
        ("@,SIM:A,1e19", "line 2, column weight: .* is not a number such as"),
        ("@,,1", "line 2, column instrument: an empty cell"),
        (",SIM:A,1", "line 2, column time: an empty cell"),
        ("@,SIM:A,1\n@,SIM:A,0", "line 3, column instrument: 'SIM:A' has a second weight"),
    ],
)
def test_an_invalid_cell_is_named_by_line_and_column(parse_text, rows, message):
    with pytest.raises(InputError, match=message):
        parse_text(f"time,instrument,weight\n{rows}\n".replace("@", "2024-01-01T10:00"))


@pytest.mark.parametrize(
    "time", ["20240701", "20240701T093000Z", "2024-07-01 09:30", date(2024, 7, 1), 17 * 10**17]
)
def test_a_time_is_parsed_as_the_arguments_of_a_backtest_are(time):
    frame = pl.DataFrame({"time": [time], "instrument": "SIM:A", "quantity": 1})
    parsed = parse_orders(frame, tz="Asia/Tokyo", dates_at="start")
    assert parsed.rows() == [(to_ns(time, tz="Asia/Tokyo"), "SIM:A", 1.0)]


@pytest.mark.parametrize(
    "text",
    [
        "time;instrument;quantity\n2024-02-13 14:00:00;US:A;1500\n2024-02-14 14:00:00;US:A;-250,5\n",
        'My orders\n\nTime,Instrument,Quantity\n2024/02/13 14:00,US:A,"1,500"\n2024/02/14 14:00,US:A,-250.5',
        "\ufefftime\tinstrument\tquantity\r\n2/13/24 2:00 PM\t US:A \t1500\r\n2/14/24 2:00 PM\tUS:A\t(250.5)",
        "time,instrument,quantity\n1707832800,US:A,1500\n1707919200,US:A,-250.5\n",
    ],
)
def test_a_file_is_read_as_an_import_reads_it(parse_text, text):
    expected = [(to_ns("2024-02-13T14:00"), "US:A", 1500), (to_ns("2024-02-14T14:00"), "US:A", -250.5)]
    assert parse_text(text).rows() == expected


def test_too_many_orders_are_refused(monkeypatch):
    monkeypatch.setattr(orders, "MAX_ORDERS", 2)
    with pytest.raises(InputError, match="there are 3 orders, and the limit is 2"):
        parse_orders(pl.DataFrame({"time": "2024-01-01T10:00", "instrument": "SIM:A", "quantity": [1, 2, 3]}))


@pytest.mark.parametrize(
    "time", ["2024-01-03", date(2024, 1, 3), datetime(2024, 1, 3, tzinfo=UTC), "2024-01-03T05:00Z"]
)
def test_an_order_timed_by_its_daily_bar_needs_the_start_or_the_end_of_the_day(lake, time):
    store_tuples(lake, "bar", BAR, *[("US:A", "1d", f"2024-01-0{d}", d, 9.0, 1.0, 8.0, 1.0) for d in (3, 4)])
    frame = pl.DataFrame({"time": [time], "instrument": "US:A", "quantity": 1})
    with pytest.raises(InputError, match=r"row 1, column time: .* --dates-at end"):
        backtest(lake, frame, **WEEK)
    prices = [backtest(lake, frame, **WEEK, dates_at=at).fills["price"].item() for at in ("start", "end")]
    assert prices == [3, 4]


@pytest.mark.parametrize(
    ("instrument", "start", "end"),
    [
        ("SIM:A", "2024-01-03T00:00:00Z", "2024-01-04T00:00:00Z"),
        ("XASX:A", "2024-01-02T13:00:00Z", "2024-01-03T13:00:00Z"),
        ("XCME:ES", "2024-01-02T23:00:00Z", "2024-01-03T23:00:00Z"),
    ],
)
def test_a_date_is_the_day_of_the_instruments_venue(parse_text, instrument, start, end):
    text = f"time,instrument,quantity\n2024-01-03,{instrument},1"
    assert [to_text(parse_text(text, dates_at=at)["time"][0]) for at in ("start", "end")] == [start, end]


def test_the_weights_of_one_date_stay_one_portfolio_across_venues(parse_text):
    parsed = parse_text("time,instrument,weight\n2024-01-03,US:A,.5\n2024-01-03,SIM:A,.5", dates_at="end")
    assert parsed["time"].to_list() == [to_ns("2024-01-04T05:00")] * 2


def test_a_midnight_among_other_times_or_on_a_venue_without_sessions_is_exact(parse_text):
    text = "time,instrument,quantity\n2024-01-03T00:00Z,US:A,1\n2024-01-03T15:00Z,US:A,1"
    assert parse_text(text, dates_at="end").equals(parse_text(text))
    assert parse_text("time,instrument,quantity\n2024-01-03T00:00Z,SIM:A,1")["time"][0] == to_ns("2024-01-03")


def format_rows(header, *rows):
    return "\n".join([f"time,instrument,{header}", *(f"2024-01-03T10:00,SIM:{row}" for row in rows)])


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("quantity,action,order_type,limit_price", "5,BUY,MKT,", "2,SELL,Market,"),
        ("quantity,Side", "5,b", "-2,Sell Short"),
        ("quantity,direction", "5,1", "2,-1"),
        ("quantity,Type", "5,Buy", "2,Sell"),
        ("quantity,what", "5,buy", "2,sell"),
        ("weight,side", "5,long", "2,short"),
        ("quantity,note,score", "5,stop and think,1", "-2,,2"),
    ],
)
def test_a_side_column_gives_the_sign(parse_text, header, first, second):
    assert parse_text(format_rows(header, f"A,{first}", f"B,{second}")).to_series(2).to_list() == [5, -2]


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        (
            "quantity,action,order_type,limit_price",
            "1,SELL,LIMIT,500",
            "order_type: 'LIMIT' would be ignored",
        ),
        ("quantity,Lmt Price", "1,500", "Lmt Price: '500' would be ignored"),
        ("quantity,price", "1,500", "market orders only"),
        ("quantity,stop_loss", "1,9", "market orders only"),
        ("quantity,tif", "1,DAY", "market orders only"),
        ("quantity,how", "1,limit", "market orders only"),
        ("quantity,is_buy", "1,false", "market orders only"),
        ("quantity,side", "-1,buy", "contradicts the negative quantity"),
        ("quantity,side,action", "1,long,sell", "contradicts an earlier"),
        ("quantity,action", "1,close", "'close' is neither buy nor sell"),
        ("quantity,side", "1,", "an empty cell is neither"),
        ("weight,side", "1,sell", "neither long nor short"),
    ],
)
def test_a_column_that_would_change_an_order_is_refused(parse_text, header, row, message):
    with pytest.raises(InputError, match=message):
        parse_text(format_rows(header, f"A,{row}"))


@pytest.fixture(scope="module")
def mixed_lake(tmp_path_factory):
    """Two bars on Tuesday, then on Wednesday a bar and a trade before the open and after it."""
    lake = tmp_path_factory.mktemp("mixed") / "lake"
    opens = {
        "2024-01-02T20:58Z": 1.0,
        "2024-01-02T20:59Z": 2.0,
        "2024-01-03T09:45Z": 3.0,
        "2024-01-03T14:30Z": 4.0,
    }
    store_tuples(
        lake, "bar", BAR, *[("US:A", "1m", ts, price, 9.0, 1.0, 3.0, 9.0) for ts, price in opens.items()]
    )
    trades = [
        ("2024-01-02T20:59Z", 10.0, 500.0),
        ("2024-01-03T09:45Z", 30.0, 1.0),
        ("2024-01-03T14:30Z", 40.0, 500.0),
    ]
    store_trades(lake, *[("US:A", *trade) for trade in trades])
    return replay.Lake(lake)


@pytest.mark.parametrize(
    ("filters", "narrow", "options", "price"),
    [
        ({}, lambda stream: stream, {}, 30),
        ({}, lambda stream: stream.regular_hours(), {}, 40),
        ({}, lambda stream: stream.regular_hours(), {"regular_hours": False}, 30),
        ({"kinds": "bar"}, lambda stream: stream, {}, 3),
        ({"timeframes": "1m"}, lambda stream: stream.regular_hours(), {}, 4),
        ({"timeframes": "1m"}, lambda stream: stream, {"fill": "next-trade"}, 30),
        ({}, lambda stream: stream.where("kind = 'bar'"), {}, 3),
        ({"kinds": "trade"}, lambda stream: stream.where("size >= 100").where("price > 0"), {}, 40),
        ({"kinds": "bar"}, lambda stream: stream.where("close > open"), {}, 3),
        ({"kinds": "bar"}, lambda stream: stream.where("open <> 3"), {}, 4),
    ],
)
def test_orders_fill_on_the_prices_that_their_stream_selects(mixed_lake, filters, narrow, options, price):
    stream = narrow(mixed_lake.stream(**WEEK, **filters, timers=[replay.at("2024-01-03T00:00Z")]))
    strategy = Orders(stream)
    for event in stream:
        if isinstance(event, replay.Timer):
            strategy.place("US:A", 1)
    assert to_text_rows(strategy.backtest(**options).fills, "order_time", "price") == [
        ("2024-01-03T00:00:00Z", price)
    ]
