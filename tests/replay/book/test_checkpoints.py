"""Books equal plain dictionaries whatever was done to the lake, and reads start from checkpoints."""

import random
from collections import defaultdict

import polars as pl
import pytest

import ingest
from ingest import upkeep
from ingest.undo import undo
from replay import InvalidBookError, Lake
from replay.book import loading
from replay.lake.verify import verify
from tests.support.books import NAME, ModelBook, build_message, build_snapshot, get_time, store_messages

NAMES = (NAME, "SIM:B")
SECONDS = 120


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    monkeypatch.setattr("replay.lake.writer.SLICE_ROWS", 64)
    monkeypatch.setattr("replay.scan.merge.MIN_BATCH_ROWS", 1)
    monkeypatch.setattr("ingest.derive.book_checkpoints.MIN_INTERVAL_ROWS", 1)
    monkeypatch.setattr("ingest.derive.book_checkpoints.MIN_INTERVAL_BOOKS", 0)


def generate_levels(rng, is_snapshot=False):
    sizes = [1, 2, 3] if is_snapshot else [0, 0, 1, 2, 3]
    return [{low + rng.randrange(8): rng.choice(sizes) for _ in range(rng.randrange(4))} for low in (90, 100)]


def generate_messages(rng):
    messages = []
    for name in NAMES:
        for second in range(1, SECONDS + 1):
            is_snapshot = second == 3 or rng.random() < 0.04
            numbers = {"sequence": 2 * second, "previous_sequence": 2 * second - 2 + (rng.random() < 0.01)}
            levels = generate_levels(rng, is_snapshot)
            messages.append(
                build_message(second, *levels, is_snapshot=is_snapshot, instrument=name, **numbers)
            )
    return messages


def compute_model_levels(events, name, as_of):
    """Fold each message in its latest revision, in the order of the first revisions."""
    latest, model = {}, ModelBook()
    for event in events:
        if event.instrument == name and event.available_at <= as_of:
            latest[event.ts, event.ordinal] = event
    for event in latest.values():
        if not event.retracted:
            model.apply_message({field: getattr(event, field) for field in event.__struct_fields__})
    return model.get_levels()


def read_levels(reader, name, as_of):
    try:
        return reader.read_book(name, as_of=as_of, depth=None).rows()
    except InvalidBookError:
        return None


def assert_books_equal_the_model(reader, rng):
    events = list(reader.stream(get_time(0), "now"))
    for name in sorted({event.instrument for event in events}):
        for as_of in (get_time(rng.uniform(0, SECONDS)), get_time(2 * SECONDS)):
            assert read_levels(reader, name, as_of) == compute_model_levels(events, name, as_of)
    start = get_time(rng.randrange(SECONDS))
    books = list(reader.stream(start, "now").iter_books())
    later = [event for event in events if event.available_at > start]
    for book, event in zip(books, later, strict=True):
        expected = compute_model_levels(events, event.instrument, event.available_at)
        assert (book.instrument, book.available_at) == (event.instrument, event.available_at)
        assert (book.get_levels(None).rows() if book.is_valid else None) == expected
        best_prices = {side: price for side, price, _ in reversed(expected or [])}
        assert (book.best_bid, book.best_ask) == (best_prices.get("bid"), best_prices.get("ask"))


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]
)
def test_books_equal_dictionaries_after_any_changes(lake, seed):
    rng = random.Random(seed)
    messages, parts = generate_messages(rng), defaultdict(list)
    for message in messages:
        parts[message["ts"] // (30 * 10**9), message["instrument"] * (seed % 2)].append(message)
    versions = []
    for part in rng.sample(list(parts.values()), len(parts)):
        versions.append(store_messages(lake, part).version)
        assert_books_equal_the_model(Lake(lake), rng)

    def change_levels(message):
        changed = build_message(0, *generate_levels(rng))
        return message | {name: values for name, values in changed.items() if isinstance(values, list)}

    def correct_messages():
        corrections = [
            change_levels(message)
            | {"ordinal": 0}
            | {"available_at": message["ts"] + rng.randrange(60) * 10**9 + 1, "retracted": rng.random() < 0.2}
            for message in rng.sample(messages, 8)
        ]
        store_messages(lake, corrections)

    changes = [
        correct_messages,
        lambda: store_messages(lake, list(map(change_levels, messages[40:50])), replace=True),
        lambda: undo(lake, rng.choice(versions)),
        lambda: upkeep.compact(lake),
        lambda: upkeep.prune(lake, kinds="book", before=get_time(20), apply=True),
    ]
    for change in [changes[0], *rng.sample(changes[1:], 4)]:
        change()
        assert_books_equal_the_model(Lake(lake), rng)
    assert_books_equal_the_model(Lake(lake, rng.choice(versions)), rng)
    upkeep.vacuum(lake, keep="0")
    assert_books_equal_the_model(Lake(lake), rng)
    assert not verify(lake).problems


def build_updates(first, stop):
    return [build_message(second, {second % 5: second}, {9: second}) for second in range(first, stop)]


def count_read_messages(lake, monkeypatch):
    """Return how many messages `read_book` applies, and the size of the best ask."""
    counts, history_class = [], loading.BookHistory
    with monkeypatch.context() as patch:
        patch.setattr(
            loading, "BookHistory", lambda state, rows: counts.append(len(rows)) or history_class(state, rows)
        )
        levels = Lake(lake).read_book(NAME, as_of="now")
    return sum(counts), levels["size"][-1]


def test_read_applies_only_the_messages_since_a_checkpoint(lake, monkeypatch):
    store_messages(lake, build_updates(300, 600))
    store_messages(lake, [build_snapshot(0, {1: 1}), *build_updates(1, 300)])
    count, size = count_read_messages(lake, monkeypatch)
    assert (count < 30, size) == (True, 599)
    with ingest.Recorder(lake) as recorder:
        recorder.record("book", build_updates(600, 700))
        recorder.flush()
        recorder.record("book", build_updates(700, 703))
        assert count_read_messages(lake, monkeypatch) == (3, 702)


def test_stream_ignores_the_checkpoints_of_a_later_backfill(lake):
    store_messages(lake, [build_snapshot(0, {1: 1}), *build_updates(100, 200)])
    stream = Lake(lake).stream(get_time(190), "now")
    cursor = stream.cursor
    store_messages(lake, [build_message(50, {7: 1})])
    assert {book.best_bid for book in Lake(lake).resume(cursor, "now").iter_books()} == {4}
    assert {book.best_bid for book in Lake(lake).stream(get_time(190), "now").iter_books()} == {7}


def test_checkpoints_are_no_events_and_are_verified(lake):
    store_messages(lake, [build_snapshot(0, {1: 1}), *build_updates(1, 50)])
    assert Lake(lake).stream(get_time(-1), "now").digest().count == 50
    assert Lake(lake).versions()["events"].to_list() == [50]
    assert pl.scan_delta(str(lake)).filter(kind="book").collect().height == 50
    path = next(lake.glob("kind=_checkpoint_book/*"))
    path.unlink()
    assert verify(lake).problems == {str(path.relative_to(lake)): "missing"}


def test_batches_are_bounded_by_levels(lake, monkeypatch):
    monkeypatch.setattr("replay.lake.writer.SLICE_ROWS", 5_000)
    store_messages(lake, [build_snapshot(second, dict.fromkeys(range(1, 1_000), 1)) for second in range(40)])
    assert [len(batch) for batch in Lake(lake).stream(get_time(-1), "now").batches()] == [5] * 8
