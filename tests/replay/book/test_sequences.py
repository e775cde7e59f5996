"""Gaps that `sequence` alone shows, and snapshots that arrive after the updates that continue them."""

import pytest

from replay import InvalidBookError, Lake
from tests.support.books import NAME, build_message, build_snapshot, get_time, read_capture, store_messages

UPDATE_ID = 50_000_000_000


@pytest.fixture
def _checkpoint_each_commit(monkeypatch):
    monkeypatch.setattr("ingest.derive.book_checkpoints.MIN_INTERVAL_ROWS", 1)
    monkeypatch.setattr("ingest.derive.book_checkpoints.MIN_INTERVAL_BOOKS", 0)


def build_messages(numbers, offset):
    """Each number, with `s` for a snapshot, is also the price of the message's only bid."""
    return [
        build_message(
            second,
            {int(text.lstrip("s")): 1},
            is_snapshot="s" in text,
            sequence=offset + int(text.lstrip("s")),
        )
        for second, text in enumerate(numbers.split(), 1)
    ]


def list_bids(book):
    return book.get_side("bid", None).prices.tolist() if book.is_valid else None


@pytest.mark.usefixtures("_checkpoint_each_commit")
@pytest.mark.parametrize(
    ("numbers", "offset", "expected"),
    [
        ("s1 3 4", 0, [[1], None, None]),
        ("s1 2 3 5", UPDATE_ID, [[1], [2, 1], [3, 2, 1], None]),
        ("s2 1 3 7 6", UPDATE_ID, [[2], [2], [3, 2], [7, 3, 2], None]),
        ("2 7 9 s5 12", UPDATE_ID, [None, None, None, [9, 7, 5], [12, 9, 7, 5]]),
        ("9 s5 12", UPDATE_ID, [None, None, None]),
        ("s1 2 3 s2 4", 0, [[1], [2, 1], [3, 2, 1], [3, 2], [4, 3, 2]]),
        ("2 4 s2 5", 0, [None, None, None, None]),
        ("s1 2 3 s1 2", 0, [[1], [2, 1], [3, 2, 1], [1], [2, 1]]),
    ],
    ids=[
        "gap after the snapshot",
        "large counter",
        "update ids",
        "late snapshot",
        "snapshot before every update",
        "late snapshot of a valid book",
        "gap before a late snapshot",
        "restart",
    ],
)
def test_books_do_not_depend_on_the_start(lake, numbers, offset, expected):
    messages = build_messages(numbers, offset)
    store_messages(lake, messages[:3])
    if messages[3:]:
        store_messages(lake, messages[3:])
    for start in range(len(messages)):
        assert (
            list(map(list_bids, Lake(lake).stream(get_time(start), "now").iter_books())) == expected[start:]
        )


def test_jump_in_a_large_counter_is_found_by_the_later_steps(lake):
    store_messages(lake, build_messages("s1 3 4 5 6 7 8 9 10", UPDATE_ID))
    with pytest.raises(InvalidBookError, match="gap"):
        Lake(lake).read_book(NAME, as_of="now")


@pytest.mark.usefixtures("_checkpoint_each_commit")
def test_checkpoint_follows_changes_before_a_late_snapshot(lake):
    def read_bids():
        return Lake(lake).read_book(NAME, as_of="now")["price"].to_list()

    early = [build_message(1, {1: 1}, sequence=1), build_message(2, {2: 1}, sequence=2)]
    store_messages(lake, [build_snapshot(3, {1: 1}, sequence=1)])
    assert read_bids() == [1]
    store_messages(lake, early)
    assert read_bids() == [2, 1]
    store_messages(lake, [build_message(2, {7: 1}, sequence=2, ordinal=0, available_at=get_time(60))])
    assert read_bids() == [7, 1]


@pytest.mark.slow
@pytest.mark.parametrize("omitted", [(), ("previous_sequence",)])
def test_capture_in_the_order_received_equals_the_exchanges_ticker(lake, samples, omitted):
    path = samples / "books/spot_btcusdt_20240808.gz"
    store_messages(lake, [message | dict.fromkeys(omitted) for message in read_capture(path, "ts")[0]])
    books = list(Lake(lake).stream("2024-01-01", "now").iter_books())
    assert [book.is_valid for book in books[:3]] == [False] * 3
    assert [book.get_levels(1).drop("side").rows() for book in books[3:]] == [
        [ticker[:2], ticker[2:]] for ticker in read_capture(path)[1][-3_449:]
    ]


def test_repeated_message_is_no_gap(lake):
    updates = [
        build_message(second, {number: 1}, sequence=number, previous_sequence=number - 1)
        for second, number in enumerate([2, 2, 3], 2)
    ]
    store_messages(lake, [build_snapshot(1, {1: 1}, sequence=1), *updates])
    assert Lake(lake).read_book(NAME, as_of="now")["price"].to_list() == [3, 2, 1]
