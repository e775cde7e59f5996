"""Quotes, book updates, mark prices and open interest go through every interface."""

import io
import json
import shutil
from pathlib import Path

import polars as pl
import pytest

import ingest
import replay
from replay import InputError
from replay.cli import main

TS = "2024-01-02T14:30:00Z"
WINDOW = ("2024-01-01", "now")
BOOK = {
    "is_snapshot": [True, False, False],
    "bid_prices": [[100.0, 99.5], [], [100.0]],
    "bid_sizes": [[1.0, 2.0], [], [0.0]],
    "ask_prices": [[101.0], [101.5], []],
    "ask_sizes": [[3.0], [4.0], []],
    "sequence": [7, 8, 9],
}
COLUMNS = {
    "quote": {"bid": [101.0, None, 99.0], "ask": [100.0, 102.0, None]},
    "book": BOOK,
    "mark_price": {"price": [3.0, 1.0, 2.0], "index_price": [None, 1.5, 2.5]},
    "open_interest": {"quantity": [30.0, 10.0, 20.0]},
}


def build_rows(columns):
    return pl.DataFrame(columns).with_columns(instrument=pl.lit("X:A"), ts=pl.lit(TS))


def get_columns(events, names):
    return {name: [getattr(event, name) for event in events] for name in names}


def append_all(lake):
    for kind, columns in COLUMNS.items():
        ingest.append(lake, kind, build_rows(columns))


@pytest.mark.parametrize("kind", COLUMNS)
def test_rows_of_one_timestamp_keep_their_order_and_are_stored_once(lake, kind):
    for _ in range(2):
        ingest.append(lake, kind, build_rows(COLUMNS[kind]))
    reader = replay.Lake(lake)
    assert get_columns(list(reader.stream(*WINDOW)), COLUMNS[kind]) == COLUMNS[kind]
    assert reader.read(kind, as_of="now")[list(COLUMNS[kind])].to_dict(as_series=False) == COLUMNS[kind]
    assert pl.scan_delta(str(lake)).filter(kind=kind).collect()[list(COLUMNS[kind])].height == 3


@pytest.mark.parametrize("kind", COLUMNS)
def test_recorded_rows_are_the_same_before_and_after_a_flush(lake, kind):
    with ingest.Recorder(lake) as recorder:
        for row in build_rows(COLUMNS[kind]).to_dicts():
            recorder.record(kind, [row])
        unflushed = list(replay.Lake(lake).stream(*WINDOW))
    assert get_columns(unflushed, COLUMNS[kind]) == COLUMNS[kind]
    assert list(replay.Lake(lake).stream(*WINDOW)) == unflushed


def test_trades_precede_the_quotes_and_book_updates_of_their_instant(lake):
    append_all(lake)
    ingest.append(lake, "trade", build_rows({"price": [100.0], "size": [1.0]}))
    kinds = dict.fromkeys(event.kind for event in replay.Lake(lake).stream(*WINDOW))
    assert list(kinds) == ["trade", "quote", "book", "mark_price", "open_interest"]


def test_released_lake_takes_the_kinds_and_keeps_its_digest(lake):
    shutil.copytree(Path(__file__).parent / "fixtures" / "format-1", lake)
    expected = replay.Lake(lake).stream("2000-01-01", "now").digest()
    append_all(lake)
    old_kinds = [kind for kind in replay.kinds.KINDS if kind not in COLUMNS]
    assert replay.Lake(lake).stream("2000-01-01", "now", kinds=old_kinds).digest() == expected


def test_book_digest_depends_on_the_order_and_side_of_levels(tmp_path):
    swapped_sides = {"bid_prices": BOOK["ask_prices"], "bid_sizes": BOOK["ask_sizes"]}
    swapped_sides |= {"ask_prices": BOOK["bid_prices"], "ask_sizes": BOOK["bid_sizes"]}
    digests = set()
    for index, changes in enumerate([{}, {}, {"bid_sizes": [[2.0, 1.0], [], [0.0]]}, swapped_sides]):
        ingest.append(tmp_path / str(index), "book", build_rows(BOOK | changes))
        digests.add(replay.Lake(tmp_path / str(index)).stream(*WINDOW).digest())
    assert len(digests) == 3


def test_every_output_format_holds_the_book_levels(lake, capsysbinary):
    append_all(lake)

    def run_command(output_format, *arguments):
        assert main([*arguments, "--lake", str(lake), "--format", output_format]) == 0
        return io.BytesIO(capsysbinary.readouterr().out)

    for arguments in (["--from", "2024-01-01", "--to", "now"], ["read", "book", "--as-of", "now"]):
        rows = map(json.loads, run_command("jsonl", *arguments))
        assert [row["bid_prices"] for row in rows if "bid_prices" in row] == BOOK["bid_prices"]
        frame = pl.read_parquet(run_command("parquet", *arguments))
        assert frame["bid_prices"].drop_nulls().to_list() == BOOK["bid_prices"]
        frame = pl.read_csv(run_command("csv", *arguments))
        assert list(map(json.loads, frame["bid_prices"].drop_nulls())) == BOOK["bid_prices"]
        assert b"99.5" in run_command("table", *arguments).read()


def test_topic_delivers_the_same_events(lake, topic):
    append_all(lake)
    assert (
        main(["publish", topic.url, "--lake", str(lake), "--from", "2024-01-01", "--to", "2024-02-01"]) == 0
    )
    assert list(replay.Topic(topic.url).stream("2024-01-01", "2024-02-01")) == list(
        replay.Lake(lake).stream(*WINDOW)
    )


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("quote", {"bid_size": [1.0, 1.0, -1.0]}, "row 3, column bid_size: '-1.0' is negative"),
        ("book", {"ask_sizes": [[3.0], [-4.0], []]}, "row 2, column ask_sizes: .* holds a negative size"),
        ("book", {"bid_sizes": [[1.0], [], [0.0]]}, "row 1, column bid_sizes: .* differs in length"),
        ("book", {"ask_prices": ["[101]", "[x]", "[]"]}, "row 2, column ask_prices: 'x' is not a number"),
        ("book", {"ask_prices": [[101.0], [None], []]}, "row 2, column ask_prices: .* is no value"),
        (
            "book",
            {"ask_prices": [[1.0], [1.0] * 100_001, []]},
            "row 2, column ask_prices: .* limit of 100,000",
        ),
    ],
)
def test_invalid_row_raises_with_its_position(lake, kind, changes, message):
    with pytest.raises(InputError, match=message):
        ingest.append(lake, kind, build_rows(COLUMNS[kind] | changes))


def store_quotes(lake, rows, interface):
    if interface == "append":
        return ingest.append(lake, "quote", rows)
    rows.write_csv(path := lake.parent / "quotes.csv")
    return ingest.import_files(lake, path, kind="quote")


@pytest.mark.parametrize("interface", ["append", "files"])
def test_quote_with_neither_side_is_stored(lake, interface):
    columns = {"bid": [99.0, None], "ask": [100.0, None]}
    store_quotes(lake, build_rows(columns), interface)
    assert get_columns(list(replay.Lake(lake).stream(*WINDOW)), columns) == columns


@pytest.mark.parametrize("interface", ["append", "files"])
def test_side_with_zero_price_and_size_is_null(lake, interface):
    columns = {"bid": [0.0, 0.0, 0.0], "bid_size": [0.0, None, 5.0], "ask": [1.0, 1.0, 1.0]}
    store_quotes(lake, build_rows(columns), interface)
    expected = columns | {"bid": [None, None, 0.0], "bid_size": [None, None, 5.0]}
    assert get_columns(list(replay.Lake(lake).stream(*WINDOW)), columns) == expected


@pytest.mark.parametrize("other_bid", [0.0, 0.5])
def test_empty_side_does_not_depend_on_other_rows(lake, other_bid):
    columns = {"bid": [None, other_bid], "bid_size": [0.0, 5.0], "ask": [1.0, 1.0]}
    store_quotes(lake, build_rows(columns), "append")
    assert [quote.bid_size for quote in replay.Lake(lake).stream(*WINDOW)] == [None, 5.0]


@pytest.mark.parametrize("interface", ["append", "files"])
def test_quotes_without_a_column_for_either_side_raise(lake, interface):
    with pytest.raises(InputError, match="no column bid or ask"):
        store_quotes(lake, build_rows({"buy": [99.0], "sell": [100.0]}), interface)
