"""Two writers, a recorder, compaction and a follower on one lake, killed at random."""

import itertools
import multiprocessing
import random
import time

import pytest

import ingest
import replay
from replay.times import HOUR, to_ns
from tests.support.helpers import make_bars, read_events

KILL_COUNT = 200
START = to_ns("2000-01-01")


def write_bars(lake, progress, instrument):
    for index in itertools.count(progress.value):
        ingest.append(
            lake, "bar", make_bars([100 + index % 3] * 2, START + 2 * index * HOUR, instrument=instrument)
        )
        progress.value = index + 1


def record_trades(lake, progress):
    with ingest.Recorder(lake, flush=ingest.FlushPolicy(instants=10)) as recorder:
        for index in itertools.count(progress.value):
            recorder.record(
                "trade",
                [{"instrument": "X:T", "ts": START + index, "trade_id": 0, "price": index, "size": 1}],
            )
            progress.value = index + 1
            time.sleep(0.01)


def compact_lake(lake, progress):
    while True:
        ingest.compact(lake)
        progress.value += 1
        time.sleep(0.3)


def follow_trades(lake, progress):
    cursor_path = lake.parent / "cursor.json"
    cursor = replay.Cursor.load(cursor_path)
    stream = replay.Lake(lake).resume(cursor, replay.LIVE)
    trades = (event for event in stream if event.kind == "trade")
    for index, trade in enumerate(trades, cursor.count):
        assert trade.price == index
        stream.cursor.save(cursor_path)
        progress.value = index + 1


@pytest.mark.slow
def test_nothing_is_lost_repeated_or_reordered(cli, lake):
    with ingest.Recorder(lake):
        replay.Lake(lake).stream(START, replay.LIVE, kinds="trade").cursor.save(lake.parent / "cursor.json")
    # Forked from a server that has done the imports, so that each process mostly uses the lake.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["exchange_calendars", "ingest", "pytest", __name__])
    roles = [(write_bars, "A:A"), (write_bars, "B:B"), (record_trades,), (compact_lake,), (follow_trades,)]
    counts = [context.RawValue("q") for _ in roles]

    def start_process(role):
        target, *arguments = roles[role]
        process = context.Process(target=target, args=(lake, counts[role], *arguments), daemon=True)
        process.start()
        return process

    def kill_process(process):
        process.kill()
        process.join()
        assert process.exitcode == -9

    processes, generator = [start_process(role) for role in range(len(roles))], random.Random(5)
    try:
        for kill_count in range(10 * KILL_COUNT):
            if kill_count >= KILL_COUNT and all(count.value for count in counts):
                break
            time.sleep(generator.random() / 4)
            role = generator.randrange(len(roles))
            kill_process(processes[role])
            processes[role] = start_process(role)
    finally:
        for process in processes:
            process.kill()
            process.join()

    assert all(count.value for count in counts)
    for instrument, progress in zip(("A:A", "B:B"), counts, strict=False):
        stored = read_events(lake, kinds="bar", instruments=instrument)
        assert [bar.ts for bar in stored] == [START + index * HOUR for index in range(len(stored))]
        assert len(stored) in (2 * progress.value, 2 * progress.value + 2)
    prices = [trade.price for trade in read_events(lake, kinds="trade")]
    assert prices == list(range(len(prices)))
    assert len(prices) >= max(counts[2].value, counts[4].value)
    assert cli("replay", "--cursor", lake.parent / "cursor.json", "--lake", lake).status == 0
    assert cli("replay", "verify", "--lake", lake).status == 0
