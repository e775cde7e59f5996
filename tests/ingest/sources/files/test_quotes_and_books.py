import io
import json
from compression import zstd
from datetime import date
from types import SimpleNamespace

import databento_dbn as dbn
import pytest

import ingest
import replay
from ingest.sources.files import file_reader
from replay.times import DAY, SECOND, to_ns
from tests.support.reference_rows import append_rows, make_split

TS = to_ns("2024-01-02")
TARDIS = "exchange,symbol,timestamp,local_timestamp"


@pytest.fixture(params=[1, 1000], ids=["chunked", "whole"])
def _chunk_rows(request, monkeypatch):
    monkeypatch.setattr(file_reader, "CHUNK_ROWS", request.param)


@pytest.fixture
def import_quotes(write_file, import_events):
    def import_quotes(*rows, **options):
        lines = "".join(f"{TS + index},{row}\n" for index, row in enumerate(rows))
        path = write_file(f"time,symbol,Bid,Bid Qty,Ask,Ask Qty\n{lines}")
        quotes = import_events(path, venue="X", **options)
        return [(quote.bid, quote.bid_size, quote.ask, quote.ask_size) for quote in quotes]

    return import_quotes


@pytest.mark.usefixtures("_chunk_rows")
def test_unchanged_side_keeps_the_instruments_earlier_value(import_quotes):
    rows = "A,1,10,2,20", "B,,,8,80", "A,1.5,,,", "A,,,,", "A,,,3,30", "A,0,0,3,5"
    assert import_quotes(*rows, empty_side="unchanged") == [
        (1, 10, 2, 20),
        (None, None, 8, 80),
        (1.5, None, 2, 20),
        (1.5, None, 3, 30),
        (1.5, None, 3, 5),
    ]


def test_empty_side_is_null_by_default(import_quotes):
    quotes = import_quotes("A,1,10,2,20", "A,,,3,30", "A,1,10,0,0")
    assert quotes == [(1, 10, 2, 20), (None, None, 3, 30), (1, 10, None, None)]


@pytest.mark.usefixtures("_chunk_rows")
@pytest.mark.parametrize(("last_row", "is_named"), [("0,3", True), ("1,3", False)])
def test_report_names_the_option_if_no_row_has_both_sides(write_file, lake, last_row, is_named):
    path = write_file(f"ts,bid,ask\n{TS},1,\n{TS + 1},,2\n{TS + 2},{last_row}\n")
    report = str(ingest.import_files(lake, path, instrument="X:A"))
    assert ("--empty-side unchanged" in report) == is_named
    assert ("3 quotes in a file" in report) == is_named


@pytest.mark.usefixtures("_chunk_rows")
def test_side_is_never_taken_from_a_later_row(write_file, import_events):
    path = write_file(f"ts,bid,ask\n{TS + 1},5,6\n{TS},1,\n")
    quotes = import_events(path, instrument="X:A", empty_side="unchanged")
    assert [(quote.bid, quote.ask) for quote in quotes] == [(1, None), (5, 6)]


@pytest.mark.parametrize(
    ("headers", "kind"),
    [
        ("price,size,bid,ask", "trade"),
        ("a,funding_rate,b,mark_price", "funding"),
        ("a,b,price,mark", "mark_price"),
    ],
)
def test_accompanying_columns_do_not_change_the_kind(write_file, import_events, headers, kind):
    (event,) = import_events(write_file(f"ts,{headers}\n{TS},1,2,3,4\n"), instrument="X:A")
    assert (event.kind, getattr(event, "price", 4)) == (kind, 1 if kind == "trade" else 4)


def write_tardis(write_file, headers, *rows):
    """Each row starts with its exchange time and its receipt time, in microseconds after `TS`."""
    lines = [f"x,A,{TS // 1000 + ts},{TS // 1000 + received},{cells}\n" for ts, received, cells in rows]
    return write_file(f"{TARDIS},{headers}\n{''.join(lines)}")


def test_tardis_quote_has_no_orders_on_an_empty_side(write_file, import_events):
    path = write_tardis(
        write_file, "ask_amount,ask_price,bid_price,bid_amount", (0, 5, "7,2,1,8"), (6, 9, "7,2,,")
    )
    quotes = [
        (one.available_at - TS, one.bid, one.bid_size, one.ask) for one in import_events(path, venue="X")
    ]
    assert quotes == [(5000, 1, 8, 2), (9000, None, None, 2)]


def test_row_with_neither_side_empties_the_quote(import_quotes):
    assert import_quotes("A,1,10,2,20", "A,,,,", "A,0,0,0,0") == [(1, 10, 2, 20), *[(None,) * 4] * 2]


def test_emptied_quote_replaces_the_latest(write_file, lake):
    rows = (0, 0, "7,2,1,8"), (10, 10, ",,,"), (10**7, 10**7, "7,5,4,8")
    path = write_tardis(write_file, "ask_amount,ask_price,bid_price,bid_amount", *rows)
    ingest.import_files(lake, path, venue="X")
    assert replay.Lake(lake).latest("quote", as_of=TS + SECOND).select("bid", "ask").rows() == [(None, None)]


def test_emptied_quote_is_no_price_in_the_check_of_a_split(write_file, lake):
    rows = f"{TS - 3},100,101\n{TS - 2},,\n{TS - 1},,\n{TS + 1},,\n{TS + 2},,\n{TS + 3},50,51\n"
    ingest.import_files(lake, write_file(f"ts,bid,ask\n{rows}"), instrument="X:A")
    append_rows(lake, "corporate_action", make_split("X:A", "2024-01-02", 2))
    quotes = replay.Lake(lake).read("quote", as_of="now", adjust="splits")
    assert quotes["bid"].to_list() == [50, None, None, None, None, 50]


def test_tardis_ticker_gives_mark_prices_and_open_interest(write_file, import_events):
    headers = "Funding Rate,Open Interest,last_price,index_price,mark_price"
    path = write_tardis(write_file, headers, (0, 5, "0.1,700,9,10,11"), (6, 9, "0.1,,9,10,12"))
    mark, interest, second_mark = import_events(path, venue="X")
    assert (mark.price, mark.index_price, interest.quantity, second_mark.price) == (11, 10, 700, 12)
    assert import_events(path, venue="X", kind="open_interest") == [interest]


def get_levels(update):
    return update.is_snapshot, update.bid_prices, update.bid_sizes, update.ask_prices, update.ask_sizes


@pytest.mark.usefixtures("_chunk_rows")
def test_rows_of_one_message_are_one_book_update(write_file, import_events):
    rows = [(0, 5, "true,ask,11,1"), (1, 5, "true,bid,10,2"), (0, 5, "true,bid,9,3"), (2, 5, "false,bid,9,4")]
    path = write_tardis(write_file, "is_snapshot,side,price,amount", *rows, (6, 9, "false,ask,11,0"))
    updates = import_events(path, venue="X")
    assert [(update.ts - TS, update.available_at - TS) for update in updates] == [
        (1000, 5000),
        (2000, 5000),
        (6000, 9000),
    ]
    assert list(map(get_levels, updates)) == [
        (True, [10, 9], [2, 3], [11], [1]),
        (False, [9], [4], [], []),
        (False, [], [], [11], [0]),
    ]


LEVELS = ",".join(
    f"{side}[{n}].{part}" for n in range(2) for side in ("asks", "bids") for part in ("price", "amount")
)


def test_empty_levels_of_a_snapshot_are_left_out(write_file, import_events):
    (update,) = import_events(write_tardis(write_file, LEVELS, (0, 5, '11,1,10,2,,,9,"3,000.5"')), venue="X")
    assert get_levels(update) == (True, [10, 9], [2, 3000.5], [11], [1])


@pytest.mark.parametrize(
    ("headers", "valid", "invalid", "message"),
    [
        (
            "is_snapshot,side,price,amount",
            "true,bid,1,1",
            "true,bid,2,-1",
            "amount: '-1.0' is a negative size",
        ),
        ("is_snapshot,side,price,amount", "true,bid,1,1", "true,mid,2,1", "side: 'mid'"),
        (LEVELS, "2,1,1,1,,,,", "2,1,1,-1,,,,", "bids[0].amount: '-1.0' is a negative size"),
        (LEVELS, "2,1,1,1,,,,", "2,1,1,1,3,,,", "asks[1].amount: an empty cell"),
        (
            "is_snapshot,bid_prices,bid_sizes,ask_prices,ask_sizes",
            "1,[1],[1],,",
            '1,"[1,2]",[1],,',
            "bid_sizes",
        ),
    ],
    ids=range(5),
)
def test_invalid_level_is_rejected_by_line(write_file, import_error, headers, valid, invalid, message):
    path = write_tardis(write_file, headers, (0, 5, valid), (0, 5, invalid))
    assert f"line 3, column {message}" in import_error(path, venue="X")


def encode_dbn(schema, records, end_date=date(2024, 1, 3)):
    mappings = [
        SimpleNamespace(
            raw_symbol=symbol,
            intervals=[SimpleNamespace(start_date=date(2024, 1, 2), end_date=end_date, symbol=number)],
        )
        for symbol, number in (("A", "1"), ("B", "2"))
    ]
    metadata = dbn.Metadata(
        "TEST", TS, dbn.SType.RAW_SYMBOL, dbn.SType.INSTRUMENT_ID, dbn.Schema(schema), mappings=mappings
    )
    return b"".join(map(bytes, [metadata, *records]))


def transcode(content, encoding, **options):
    with dbn.Transcoder(output := io.BytesIO(), encoding, dbn.Compression.NONE, **options) as transcoder:
        transcoder.write(content)
    return output.getvalue()


def build_update(index, action, levels, instrument_id=1):
    pairs = [
        dbn.BidAskPair(bid_px=bid, ask_px=ask, bid_sz=7 * (bid != dbn.UNDEF_PRICE), ask_sz=8)
        for bid, ask in levels
    ]
    fields = {
        "publisher_id": 1,
        "instrument_id": instrument_id,
        "ts_event": TS + index,
        "ts_recv": TS + index + 5,
    }
    fields |= {"price": 2 * 10**9, "size": 3, "action": action, "side": dbn.Side.ASK, "depth": 0}
    if len(pairs) == 1:
        return dbn.MBP1Msg(**fields, levels=pairs[0])
    return dbn.MBP10Msg(**fields, levels=pairs + [dbn.BidAskPair()] * (10 - len(pairs)))


def build_bar(publisher_id, price, volume, rtype=33, instrument_id=1):
    prices = {"open": price, "high": price + 2, "low": price - 1, "close": price + 1}
    prices = {name: value * 10**9 for name, value in prices.items()}
    return dbn.OHLCVMsg(rtype, publisher_id, instrument_id, TS, **prices, volume=volume)


ENCODERS = {
    "a.dbn": bytes,
    "a.dbn.zst": zstd.compress,
    "fixed.csv": lambda content: transcode(content, dbn.Encoding.CSV, pretty_px=False, pretty_ts=False),
    "fixed.json": lambda content: transcode(content, dbn.Encoding.JSON, pretty_px=False, pretty_ts=False),
    "pretty.json": lambda content: transcode(content, dbn.Encoding.JSON),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_databento_encodings_give_the_same_trades_quotes_and_books(write_file, import_events, name):
    top = [
        build_update(0, dbn.Action.TRADE, [(10**9, 2 * 10**9)]),
        build_update(9, dbn.Action.CANCEL, [(dbn.UNDEF_PRICE, 2 * 10**9)]),
    ]
    trade, *quotes = import_events(write_file(ENCODERS[name](encode_dbn("mbp-1", top)), name), venue="X")
    assert (trade.instrument, trade.available_at, trade.price, trade.side) == ("X:A", TS + 5, 2, "sell")
    assert [(quote.bid, quote.bid_size, quote.ask) for quote in quotes] == [(1, 7, 2), (None, None, 2)]
    depth = [build_update(0, dbn.Action.ADD, [(10**9, 2 * 10**9), (dbn.UNDEF_PRICE, 3 * 10**9)])]
    (update,) = import_events(write_file(ENCODERS[name](encode_dbn("mbp-10", depth)), name), venue="X")
    assert get_levels(update) == (True, [1], [7], [2, 3], [8, 8])


@pytest.mark.usefixtures("_chunk_rows")
def test_databento_bars_of_several_publishers_are_merged(write_file, import_events):
    content = encode_dbn(
        "ohlcv-1m", [build_bar(1, 10, 5), build_bar(1, 50, 1, instrument_id=2), build_bar(2, 20, 9)]
    )
    bars = import_events(write_file(content, "a.dbn"), venue="X")
    assert [(bar.open, bar.high, bar.low, bar.close, bar.volume) for bar in bars] == [
        (20, 22, 9, 21, 14),
        (50, 52, 49, 51, 1),
    ]


def test_databento_session_bars_are_daily(write_file, import_events):
    content = ENCODERS["fixed.csv"](encode_dbn("ohlcv-eod", [build_bar(1, 10, 5, rtype=36)]))
    (bar,) = import_events(write_file(content), venue="US")
    assert (bar.timeframe, bar.close, bar.available_at) == ("1d", 11, TS + DAY)


def test_databento_instruments_without_symbols_are_not_merged(write_file, import_events, import_error):
    records = [build_bar(1, 10, 5), build_bar(1, 50, 1, instrument_id=2)]
    one, two = (
        transcode(encode_dbn("ohlcv-1m", part), dbn.Encoding.CSV, map_symbols=False)
        for part in (records[:1], records)
    )
    assert import_events(write_file(one), instrument="X:A")[0].close == 11
    assert "map_symbols" in import_error(write_file(two), instrument="X:A")


def test_databento_orders_are_not_taken_for_trades(write_file, import_error):
    row = {"ts_event": TS, "rtype": 160, "publisher_id": 1, "price": 5, "size": 1}
    assert "rtype 160" in import_error(write_file(json.dumps(row), "a.json"), instrument="X:A")


def test_invalid_dbn_raises_input_error(write_file, import_error):
    content = encode_dbn("ohlcv-1m", [build_bar(1, 10, 5)] * 2)
    assert "truncated" in import_error(write_file(content[:-3], "a.dbn"), venue="X")
    assert "cannot be read as DBN" in import_error(write_file(content[:50], "a.dbn"), venue="X")


def test_vendors_sample_files_are_imported(samples, import_events):
    trade, quote, *_ = import_events(samples / "databento/GLBX.MDP3-tbbo.dbn.zst", venue="GLBX")
    assert (trade.instrument, trade.price, quote.bid, quote.ask) == ("GLBX:ESH1", 3702.75, 3702.5, 3702.75)
    (bar,) = import_events(samples / "databento/OPRA.PILLAR-ohlcv-1m.dbn.zst", venue="OPRA")
    assert (bar.instrument, bar.volume) == ("OPRA:AAPL250221C00250000", 189)
    kinds = {event.kind for event in import_events(samples / "tardis", venue="X")}
    assert kinds == {"quote", "book", "mark_price", "open_interest"}
