"""Seeded schedules on an injected clock: whatever happens, replay is what the followers saw."""

import tempfile
from functools import reduce
from pathlib import Path
from random import Random

import pytest

import replay
from replay import Digest
from tests.support import model
from tests.support.helpers import ALL_TIME
from tests.support.markets import START, THRESHOLDS, TIMEFRAMES
from tests.support.schedules import ClockBoundReader, read_rejected_rows, run_schedule

SCHEDULES = 200


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(first, SCHEDULES, 20), marks=[pytest.mark.slow] if first else [])
        for first in range(20)
    ],
)
def test_replay_is_what_followers_saw(seeds, monkeypatch):
    monkeypatch.setattr("replay.stream.source.HEARTBEAT_INTERVAL_SECONDS", 0)
    interrupt_count = 0
    for seed in seeds:
        random = Random(seed)
        timeframes = TIMEFRAMES if seed % 4 == 0 else ()
        with_reads = seed % 3 == 0
        with tempfile.TemporaryDirectory() as directory:
            result = run_schedule(Path(directory), random, 10, timeframes, with_reads)
            followers, end = result.followers, result.end
            interrupt_count += len(result.interrupts)
            stream = replay.Lake(directory).stream(**ALL_TIME)
            replayed = list(stream)
            assert replayed == sorted(replayed, key=model.get_sort_key)
            for follower in followers:
                follower.read_until(end)
                assert follower.seen == replayed, seed
            assert reduce(Digest.with_batch, stream.batches(), Digest()).count == len(replayed)
            check_histories(replayed, end, timeframes, seed)
            check_acknowledged_rows(
                result.acknowledged_rows, replayed, read_rejected_rows(Path(directory)), seed
            )
            if with_reads:
                replay_reader = ClockBoundReader(replay.Lake(directory).stream(START, end))
                replay_reader.read_until_count(len(replayed))
                assert result.reader.results == replay_reader.results != {}, seed
    assert interrupt_count > 0


def check_acknowledged_rows(acknowledged_rows, replayed, rejected_rows, seed):
    """Assert that each acknowledged row was stored or rejected. A null field keeps its stored value."""
    for kind, row in acknowledged_rows:
        is_stored = any(
            event.kind == kind and all(value in (None, getattr(event, name)) for name, value in row.items())
            for event in replayed
        )
        assert is_stored or row in rejected_rows, (seed, row)


def check_histories(replayed, end, timeframes, seed):
    """Assert that revisions are consecutive, and that the final derived events match the model."""
    revisions = {}
    for event in replayed:
        assert event.revision == revisions.get(model.get_primary_key(event), -1) + 1, seed
        revisions[model.get_primary_key(event)] = event.revision
    final = model.fold_events(replayed, end)
    vendor_events = [event for event in final if event.source not in ("check", "constructed")]
    derived = {
        model.get_primary_key(event): event for event in final if event.source in ("check", "constructed")
    }
    expected = {
        model.get_primary_key(event): event
        for event in model.derive_events(vendor_events, end, THRESHOLDS, timeframes, set())
    }
    assert derived.keys() == expected.keys(), seed
    for key, event in expected.items():
        assert model.is_same_value(event, derived[key]), seed
