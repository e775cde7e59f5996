"""`read_book`, `iter_books` and `replay read-book`."""

import asyncio
import random
from contextlib import suppress

import polars as pl
import pytest

import ingest
import replay
from ingest.sources import simulated
from replay import InputError, InvalidBookError, Lake
from replay.times import DAY
from tests.support.books import (
    NAME,
    START,
    build_message,
    build_snapshot,
    get_time,
    read_capture,
    store_messages,
)
from tests.support.helpers import ManualClock

WINDOW = ("2023-12-31", "now")
MESSAGES = [
    build_message(1, {98: 1}),
    build_snapshot(2, {99: 2, 100: 1}, {102: 4, 101: 3}),
    build_message(3, {100: 0}, {100.5: 5}),
    build_message(4, {99: 0}),
    build_snapshot(5),
    build_message(6, {97: 1}),
    build_snapshot(7, {90: 1}, {91: 1}),
]
BEST_PRICES = [None, (100, 101), (99, 100.5), (None, 100.5), None, None, (90, 91)]


def get_best_prices(book):
    return (book.best_bid, book.best_ask) if book.is_valid else None


def list_best_prices(stream):
    return list(map(get_best_prices, stream.iter_books()))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("books") / "lake"
    store_messages(path, MESSAGES)
    ingest.append(
        path, "trade", pl.DataFrame({"instrument": NAME, "ts": get_time(3), "price": 1.0, "size": 1.0})
    )
    return path


def test_read_book_returns_the_best_levels_first(stored):
    levels = Lake(stored).read_book(NAME, as_of=get_time(3.5), depth=2)
    assert levels.rows() == [("bid", 99, 2), ("ask", 100.5, 5), ("ask", 101, 3)]
    assert levels.columns == ["side", "price", "size"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"as_of": get_time(1)}, InvalidBookError, "no snapshot"),
        ({"as_of": get_time(6)}, InvalidBookError, "gap at 2024-01-01T00:00:05"),
        ({"depth": 0}, InputError, "depth must be"),
        ({"instrument": "SIM:B"}, InputError, "no book events of 'SIM:B'; did you mean 'SIM:A'"),
    ],
)
def test_read_book_names_the_cause_of_an_error(stored, arguments, error, message):
    with pytest.raises(error, match=message):
        Lake(stored).read_book(**{"instrument": NAME, "as_of": get_time(3)} | arguments)


def test_command_prints_the_levels(stored, cli):
    options = "--as-of", "2024-01-01T00:00:02Z", "--depth", 1, "--format", "csv", "--lake", stored
    assert cli("replay", "read-book", NAME, *options).out == "side,price,size\nbid,100.0,1.0\nask,101.0,3.0\n"


@pytest.mark.parametrize("start", range(7))
def test_stream_starts_anywhere(stored, start):
    assert list_best_prices(Lake(stored).stream(get_time(start), "now")) == BEST_PRICES[start:]


async def test_async_iteration_moves_the_clock(stored):
    stream = Lake(stored).stream(*WINDOW)
    delivered = [(get_best_prices(book), stream.now) async for book in stream.iter_books()]
    assert delivered == [(prices, get_time(index + 1)) for index, prices in enumerate(BEST_PRICES)]


def test_stream_reads_the_book_at_its_clock(stored):
    stream = Lake(stored).stream(*WINDOW, kinds="trade")
    assert [stream.read_book(NAME, depth=1)["price"].to_list() for _ in stream] == [[99, 100.5]]


def test_kept_books_do_not_change(stored):
    books = list(Lake(stored).stream(*WINDOW).iter_books())
    assert [books[index].get_levels(1)["price"].to_list() for index in (6, 2, 1)] == [
        [90, 91],
        [99, 100.5],
        [100, 101],
    ]


def test_negative_zero_is_the_same_price_as_zero(lake):
    store_messages(lake, [build_snapshot(1, {0.0: 1, -1: 1}, {1: 1}), build_message(2, {-0.0: 0})])
    assert list_best_prices(Lake(lake).stream(*WINDOW)) == [(0, 1), (-1, 1)]


def test_universe_selects_complete_books(lake):
    store_messages(lake, MESSAGES)
    membership = {"instrument": NAME, "universe": "u", "ts": get_time(2.5), "announced": get_time(2.5)}
    ingest.append(lake, "universe", pl.DataFrame(membership | {"member": True}))
    assert list_best_prices(Lake(lake).stream(*WINDOW, universe="u")) == BEST_PRICES[2:]


def test_filtered_stream_has_complete_books(stored):
    stream = Lake(stored).stream(*WINDOW, kinds="book").where(~pl.col("is_snapshot"))
    assert list_best_prices(stream) == [BEST_PRICES[index] for index in (0, 2, 3, 5)]


def test_stream_without_books_is_an_error(stored):
    with pytest.raises(InputError, match="needs 'book'"):
        Lake(stored).stream(*WINDOW, kinds="trade").iter_books()


def test_cursor_resumes_inside_an_instant(lake):
    store_messages(
        lake, [build_snapshot(1, {1: 1}), build_message(2, {2: 1}), build_message(2, None, {3: 1})]
    )
    stream = Lake(lake).stream(*WINDOW)
    books = iter(stream.iter_books())
    assert [next(books).best_bid, next(books).best_bid] == [1, 2]
    assert list_best_prices(Lake(lake).resume(stream.cursor, "now")) == [(2, 3)]


@pytest.mark.parametrize("has_lake", [False, True])
def test_topic_starts_anywhere(stored, topic, cli, has_lake):
    assert not cli(
        "replay", "publish", topic.url, "--lake", stored, "--from", "2024-01-01", "--to", "2024-02-01"
    ).status
    source = replay.Topic(topic.url, lake=stored) if has_lake else replay.Topic(topic.url)
    assert list_best_prices(source.stream(get_time(2), "2024-02-01")) == BEST_PRICES[2:]


def test_topic_completes_the_books_of_an_older_copy(lake, tmp_path, topic):
    with ingest.Recorder(lake, clock=(clock := ManualClock(START))) as recorder:
        for index, message in enumerate(MESSAGES):
            clock.now = message["ts"]
            recorder.record("book", [message])
            if index == 1:
                ingest.backup(lake, tmp_path / "copy")
    replay.publish(Lake(lake).stream(START, get_time(100)), topic.url)
    stream = replay.Topic(topic.url, tmp_path / "copy").stream(MESSAGES[2]["ts"], MESSAGES[-1]["ts"])
    assert list_best_prices(stream) == BEST_PRICES[3:]
    assert list_best_prices(stream.where(~pl.col("is_snapshot"))) == [BEST_PRICES[3], BEST_PRICES[5]]


def test_follower_starts_from_flushed_and_unflushed_messages(lake):
    with ingest.Recorder(lake) as recorder:
        recorder.record("book", [MESSAGES[1]])
        recorder.flush()
        recorder.record("book", [MESSAGES[2]])
        books = iter(Lake(lake).stream("now", replay.LIVE).iter_books())
        for message, expected in zip(MESSAGES[3:], BEST_PRICES[3:], strict=True):
            recorder.record("book", [message])
            assert get_best_prices(next(books)) == expected


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ([(None, 10), (10, 14), (14, 20)], [1, 2, 3]),
        ([(None, 10), (10, 14), (15, 20), (20, 21)], [1, 2, None, None]),
        ([(None, 10), (4, 8), (8, 14), (12, 20)], [1, 1, 3, None]),
        ([(None, 10), (11, 14)], [1, None]),
        ([(None, 10), (10, 3), (3, 4)], [1, 2, 3]),
        ([(None, 10), (None, 11), (None, 11), (None, 13)], [1, 2, 3, None]),
    ],
    ids=["chain", "broken chain", "overlap", "late snapshot", "reset", "counter"],
)
def test_sequence_numbers_find_gaps(lake, numbers, expected):
    messages = [
        build_message(
            index, {index: 1}, is_snapshot=index == 1, previous_sequence=previous, sequence=sequence
        )
        for index, (previous, sequence) in enumerate(numbers, 1)
    ]
    store_messages(lake, messages)
    for start in range(len(numbers)):
        assert [book.best_bid for book in Lake(lake).stream(get_time(start), "now").iter_books()] == expected[
            start:
        ]


REFERENCE_EVENTS = [
    ("corporate_action", {"instrument": NAME, "action": "split", "ratio": 2.0}, "split"),
    ("instrument", {"instrument": "SIM:B", "state": "renamed", "previous_id": NAME}, "rename"),
    ("instrument", {"instrument": NAME, "state": "delisted"}, "delisting"),
]


def store_reference_event(lake, kind, fields):
    store_messages(
        lake, [build_snapshot(1, {100: 1}), build_message(90_000, {50: 2}), build_snapshot(90_001, {50: 2})]
    )
    ingest.append(lake, kind, pl.DataFrame([fields | {"ts": START + DAY, "announced": START}]))


@pytest.mark.parametrize(("kind", "fields", "cause"), REFERENCE_EVENTS)
def test_book_needs_a_snapshot_after_a_reference_event(lake, kind, fields, cause):
    store_reference_event(lake, kind, fields)
    assert [book.best_bid for book in Lake(lake).stream(*WINDOW).iter_books()] == [100, None, 50]
    with pytest.raises(InvalidBookError, match=f"the {cause} at 2024-01-02"):
        Lake(lake).read_book(NAME, as_of=START + DAY)


@pytest.mark.parametrize(("kind", "fields", "cause"), REFERENCE_EVENTS)
def test_topic_without_a_lake_applies_reference_events(lake, topic, kind, fields, cause):
    store_reference_event(lake, kind, fields)
    replay.publish(Lake(lake).stream("2023-01-01", "2024-02-01"), topic.url)
    stream = replay.Topic(topic.url).stream(get_time(2), "2024-02-01", kinds="book", instruments=NAME)
    invalid, valid = stream.iter_books()
    assert valid.best_bid == 50
    with pytest.raises(InvalidBookError, match=f"the {cause} at 2024-01-02"):
        invalid.get_levels()


def test_follower_of_a_topic_without_a_lake_applies_a_recorded_delisting(lake, topic, start_command):
    with ingest.Recorder(lake) as recorder:
        recorder.record("book", [MESSAGES[1]])
        start_command("replay", "publish", topic.url, "--lake", lake, "--from", "2024-01-01", "--follow")
        books = iter(replay.Topic(topic.url).stream(START, replay.LIVE).iter_books())
        assert next(books).is_valid
        recorder.record("instrument", [{"instrument": NAME, "state": "delisted", "ts": get_time(2.5)}])
        recorder.record("book", [MESSAGES[2]])
        assert not next(books).is_valid


def test_topic_without_reference_events_needs_a_lake(stored, topic):
    replay.publish(Lake(stored).stream("2024-01-01", "2024-02-01", kinds="book"), topic.url)
    with pytest.raises(InputError, match=r"order book without `lake=` needs kinds=.*corporate_action"):
        list_best_prices(replay.Topic(topic.url).stream("2024-01-01", "2024-02-01"))
    assert list_best_prices(replay.Topic(topic.url, stored).stream("2024-01-01", "2024-02-01")) == BEST_PRICES


def get_best_levels(book):
    return tuple(float(values[0]) for side in ("bid", "ask") for values in book.get_side(side, 1))


@pytest.mark.slow
@pytest.mark.parametrize("omitted", [(), ("previous_sequence",)])
def test_capture_equals_the_exchanges_ticker(lake, samples, omitted):
    messages, tickers = read_capture(samples / "books/spot_btcusdt_20240808.gz")
    store_messages(lake, [message | dict.fromkeys(omitted) for message in messages])
    first = next(index for index, message in enumerate(messages) if message["is_snapshot"]) + 1
    assert len(messages) - first == 3_449
    reader = Lake(lake)
    assert reader.get_snapshot().latest.checkpoint_files
    for index in [first, *random.Random(1).sample(range(first, len(messages)), 5 if omitted else 50)]:
        books = list(reader.stream(messages[index]["ts"] - 1, "now").iter_books())
        assert list(map(get_best_levels, books)) == tickers[index:]
        assert list(map(get_best_prices, books)) == [ticker[::2] for ticker in tickers[index:]]
        bid, ask = reader.read_book(NAME, as_of=messages[index]["ts"], depth=1).rows()
        assert (*bid[1:], *ask[1:]) == tickers[index]


def test_capture_without_a_snapshot_is_invalid_throughout(lake, samples):
    messages, _ = read_capture(samples / "books/spot_btcusdt_20240809.gz")
    store_messages(lake, messages)
    assert list_best_prices(Lake(lake).stream(*WINDOW)) == [None] * len(messages)
    with pytest.raises(InvalidBookError, match="no snapshot"):
        Lake(lake).read_book(NAME, as_of="now")


async def test_simulated_feed_has_valid_books(lake):
    feed = simulated.create_live_feed(lake, book=True)
    with suppress(TimeoutError):
        await asyncio.wait_for(ingest.record(lake, feed), 1.5)
    books = list(Lake(lake).stream(*WINDOW).iter_books())
    assert {book.instrument for book in books} == set(simulated.PRICES)
    for book in books:
        assert book.best_bid < book.best_ask
        assert len(book.get_levels(None)) == 2 * simulated.BOOK_DEPTH
