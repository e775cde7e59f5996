"""The five promises, on seeded markets, against the plain-Python model."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from random import Random

import msgspec
import polars as pl
import pytest

import ingest
import replay
from ingest.commit.lake_writer import open_writer
from ingest.transaction import compaction
from replay.times import HOUR, MINUTE
from tests.support import markets, model
from tests.support.helpers import ALL_TIME, read_events
from tests.support.markets import (
    START,
    THRESHOLDS,
    TIMEFRAMES,
    define_news,
    generate_news_and_quotes,
    generate_trades,
    prepare_lake,
    store_rows,
)


def run_with_seeds(count):
    """`make test` runs the first quarter of the seeds, and `make test-slow` the rest."""
    seeds = [pytest.param(seed, marks=[pytest.mark.slow] * (4 * seed >= count)) for seed in range(count)]
    return pytest.mark.parametrize("seed", seeds)


def generate_market(random, hours=24, **options):
    return markets.generate_market(random, hours, **options) + generate_news_and_quotes(random, hours)


@contextmanager
def create_temporary_lake(timeframes=TIMEFRAMES):
    with tempfile.TemporaryDirectory() as directory:
        prepare_lake(Path(directory), timeframes)
        define_news(directory)
        yield Path(directory)


@pytest.fixture(autouse=True)
def _shrink_size_limits(monkeypatch):
    """Shrink slices, row groups, chunks and batches, so that small markets cross every boundary."""
    for target, value in {
        "replay.lake.writer.SLICE_ROWS": 24,
        "replay.lake.writer.MIN_ROW_GROUP_ROWS": 4,
        "replay.scan.merge.MIN_BATCH_ROWS": 7,
        "ingest.transaction.bar_loading.MAX_CHUNK_ROWS": 70,
        "ingest.derive.segments._CHUNK_ROWS": 100,
        "ingest.derive.flags.PREFILTER_BAR_COUNT": 0,
    }.items():
        monkeypatch.setattr(target, value)


@run_with_seeds(25)
def test_stream_equals_the_model(seed):
    random = Random(seed)
    rows = generate_market(random, 36, disorder_rate=random.choice([0, 0.05, 0.3]))
    with create_temporary_lake() as lake:
        store_rows(lake, rows)
        assert read_events(lake) == model.build_stream(rows, THRESHOLDS, TIMEFRAMES)


@run_with_seeds(10)
def test_later_rows_do_not_change_earlier_events(seed):
    random = Random(seed)
    rows, cutoff = generate_market(random), START + random.randrange(3 * 60, 26 * 60) * MINUTE
    with create_temporary_lake() as full_lake, create_temporary_lake() as past_lake:
        store_rows(full_lake, rows)
        store_rows(
            past_lake, [(kind, row) for kind, row in rows if model.compute_available_at(kind, row) <= cutoff]
        )
        assert read_events(past_lake, end=cutoff) == read_events(full_lake, end=cutoff)


@run_with_seeds(12)
def test_ingest_order_does_not_matter(seed):
    random = Random(seed)
    rows = generate_market(random, 30, disorder_rate=random.choice([0.05, 0.2]))
    if random.random() < 0.5:
        random.shuffle(rows)
    boundaries = sorted(random.sample(range(1, len(rows)), 4))
    batches = [
        rows[max(start - 3, 0) : stop]
        for start, stop in zip([0, *boundaries], [*boundaries, len(rows)], strict=True)
    ]
    random.shuffle(batches)
    with create_temporary_lake(timeframes=()) as lake:
        for index, batch_rows in enumerate([*batches, batches[0]]):
            store_rows(lake, batch_rows)
            if index == seed % 5 and len(replay.Lake(lake).read("bar", as_of="now", timeframe="1h")):
                ingest.aggregate(lake, TIMEFRAMES)
        ingest.aggregate(lake, TIMEFRAMES)
        assert read_events(lake) == model.build_stream(rows, THRESHOLDS, TIMEFRAMES)


@run_with_seeds(3)
def test_row_by_row_import_equals_bulk_import(seed):
    rows = generate_market(Random(seed), 10)
    with create_temporary_lake() as lake:
        for kind, row in sorted(rows, key=lambda pair: model.compute_available_at(*pair)):
            store_rows(lake, [(kind, row)], clock=lambda: model.compute_available_at(kind, row))  # noqa: B023
        store_rows(lake, rows[:1])
        assert read_events(lake) == model.build_stream(rows, THRESHOLDS, TIMEFRAMES)


@run_with_seeds(8)
def test_read_equals_the_folded_stream(seed):
    random = Random(seed)
    rows = generate_market(random, disorder_rate=0.3) + generate_trades(random)
    with create_temporary_lake() as lake:
        store_rows(lake, rows)
        events = read_events(lake)
        for as_of in (random.choice(events).available_at - random.randrange(2) for _ in range(3)):
            for kind in ("bar", "trade", "funding", "corporate_action", "flag", "quote", "news"):
                frame = replay.Lake(lake).read(kind, as_of=as_of)
                read = (
                    frame.drop("flags", strict=False).with_columns(pl.col(pl.Datetime).cast(pl.Int64)).rows()
                )
                folded = [event for event in model.fold_events(events, as_of) if event.kind == kind]
                assert sorted(read, key=repr) == sorted(map(msgspec.structs.astuple, folded), key=repr)
            flags = [event for event in model.fold_events(events, as_of) if event.kind == "flag"]
            for bar in (
                replay.Lake(lake)
                .read("bar", as_of=as_of)
                .with_columns(pl.col("ts").cast(pl.Int64))
                .iter_rows(named=True)
            ):
                key = bar["instrument"], bar["timeframe"], bar["ts"]
                assert bar["flags"] == sorted(
                    flag.check for flag in flags if (flag.instrument, flag.timeframe, flag.ts) == key
                )


@run_with_seeds(6)
async def test_every_iteration_interface_gives_the_same_events(seed):
    random = Random(seed)
    rows = generate_market(random) + generate_trades(random)
    random.shuffle(rows)
    with create_temporary_lake(timeframes=()) as lake:
        for index in range(3):
            store_rows(lake, rows[index::3])
        expected = model.build_stream(rows, THRESHOLDS)
        stream = replay.Lake(lake).stream(**ALL_TIME)
        assert list(stream) == [event async for event in stream] == expected
        instants = [instant async for instant in stream.instants()]
        assert [event for instant in instants for event in instant] == expected
        assert [instant.available_at for instant in instants] == sorted(
            {event.available_at for event in expected}
        )
        for kind in {event.kind for event in expected}:
            table_events = [
                stream.source.kinds[kind].event_class(**row)
                for batch in stream.batches()
                for row in batch.table(kind).to_pylist()
            ]
            assert table_events == [event for event in expected if event.kind == kind]
        cutoff = START + random.randrange(24) * HOUR
        assert read_events(lake, end=cutoff) + read_events(lake, start=cutoff) == expected


@run_with_seeds(5)
def test_pinned_version_replays_the_same_after_ingests_and_compaction(seed):
    random = Random(seed)
    rows = generate_market(random)
    random.shuffle(rows)
    with create_temporary_lake() as lake:
        version = store_rows(lake, rows[::2]).version
        before = read_events(lake)
        store_rows(lake, rows[1::2])
        digest = replay.Lake(lake).stream(**ALL_TIME).digest()
        with open_writer(lake) as writer:
            writer.commit("compact", compaction.compact_files)
        assert list(replay.Lake(lake, version=version).stream(**ALL_TIME)) == before
        assert replay.Lake(lake).stream(**ALL_TIME).digest() == digest
