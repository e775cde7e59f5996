"""An acknowledged row is durable and in arrival order, whatever the host process does."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import ingest
import replay
from replay.lake import journal
from replay.lake.database import connect_database
from replay.lake.verify import verify
from replay.times import DAY, HOUR, SECOND, to_ns
from tests.support.helpers import ManualClock, make_bars, read_events
from tests.support.interrupts import PACKAGE_DIRECTORIES, call_with_interrupt
from tests.support.schedules import read_rejected_rows, simulate_crash

START = to_ns("2024-01-01")
NO_FLUSH = ingest.FlushPolicy(instants=2**62, age_ns=2**62)
INGEST_DIRECTORY, REPLAY_DIRECTORY = PACKAGE_DIRECTORIES
SCRIPT_PRELUDE = """
import os, random, shutil, signal, subprocess, sys, threading, time
from pathlib import Path
import ingest, replay
lake = Path(sys.argv[1])
NO_FLUSH = ingest.FlushPolicy(instants=2**62, age_ns=2**62)

def record_trade(recorder, index):
    row = {"instrument": "X:A", "ts": "2024-01-01T00:00:00Z", "trade_id": index, "price": 1, "size": 1}
    recorder.record("trade", [row])

def read_files():
    for path in (lake / "_journal").iterdir():
        path.open("rb").close()
"""


def make_trade(index):
    return {"instrument": "X:A", "ts": START, "trade_id": index, "price": 1.0, "size": 1.0}


def read_trade_ids(lake):
    return [int(event.trade_id) for event in read_events(lake, kinds="trade")]


def start_script(script, lake):
    command = [sys.executable, "-c", SCRIPT_PRELUDE + script, lake]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run_until_killed(script, lake):
    with start_script(script, lake) as process:
        output = process.communicate()[0]
    assert process.returncode == -signal.SIGKILL
    return output


def test_rows_acknowledged_between_real_signals_survive_a_kill(lake):
    script = """
is_armed, interrupt_count, index, delays = False, 0, 0, random.Random(1)

def raise_interrupt(*_):
    global interrupt_count
    if is_armed:
        interrupt_count += 1
        raise KeyboardInterrupt

signal.signal(signal.SIGALRM, raise_interrupt)
with ingest.Recorder(lake, flush=ingest.FlushPolicy(instants=60)) as recorder:
    record_trade(recorder, 0)
    while interrupt_count < 200:
        index, previous_count = index + 1, interrupt_count
        try:
            is_armed = True
            signal.setitimer(signal.ITIMER_REAL, 10 ** delays.uniform(-3.5, -2))
            record_trade(recorder, index)
            is_armed = False
        except BaseException:  # A native library may raise another type for the interrupt.
            is_armed = False
            assert interrupt_count > previous_count
        else:
            print(index, flush=True)
    record_trade(recorder, index + 1)
    print(index + 1, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    acknowledged_ids, stored_ids = set(map(int, run_until_killed(script, lake).split())), read_trade_ids(lake)
    assert acknowledged_ids <= set(stored_ids)
    assert stored_ids == sorted(set(stored_ids))


def test_an_interrupt_at_each_point_of_a_commit_loses_no_acknowledged_row(lake):
    prefixes = f"{REPLAY_DIRECTORY}lake/", f"{INGEST_DIRECTORY}live/", f"{INGEST_DIRECTORY}commit/"
    interrupts, acknowledged_ids = [], []
    with (
        ingest.Recorder(lake, flush=NO_FLUSH) as recorder,
        closing(replay.Lake(lake).journal_cache.journal) as journal,
    ):
        for point_index in count():
            recorder.record("trade", [make_trade(2 * point_index)])
            acknowledged_ids.append(2 * point_index)
            assert journal.read_watermarks().recorder_ns == recorder.get_last_seal()
            record = partial(recorder.record, "trade", [make_trade(2 * point_index + 1)])
            if not (interrupt := call_with_interrupt(record, point_index, prefixes)):
                break
            interrupts.append(interrupt)
            # Another writer is not kept waiting.
            journal.trim_events(0)
        stored_ids = read_trade_ids(lake)
    assert len(interrupts) > 100
    assert set(acknowledged_ids) <= set(stored_ids)
    assert read_trade_ids(lake) == stored_ids == sorted(set(stored_ids))


@pytest.mark.parametrize("function_name", ["_validate_batch", "_flush_if_due"])
def test_an_interrupt_before_or_after_the_commit_stores_a_feeds_rows_once(lake, function_name):
    def raise_interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name == function_name:
            raise KeyboardInterrupt

    async def put_rows(inbox):
        await inbox.put("trade", [make_trade(None)] * 3)
        sys.setprofile(raise_interrupt)

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(ingest.record(lake, put_rows))
    assert len(read_events(lake)) == 3


def test_rows_survive_a_kill_after_the_recording_process_copied_its_lake(lake):
    script = """
with ingest.Recorder(lake, flush=NO_FLUSH) as recorder:
    for index in range(10):
        record_trade(recorder, index)
        if index == 4:
            shutil.copytree(lake, lake.with_name("copy"))
            subprocess.run([sys.executable, "-m", "replay", "verify", "--lake", lake], check=True)
            query = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('SELECT * FROM marks')"
            subprocess.run([sys.executable, "-c", query + "; c.close()", lake / "_journal/journal.db"])
    os.kill(os.getpid(), signal.SIGKILL)
"""
    run_until_killed(script, lake)
    assert read_trade_ids(lake) == list(range(10))


def test_a_follower_that_opens_the_journals_files_sees_every_row_across_restarts(lake):
    script = """
def read_files_repeatedly():
    while True:
        read_files()
        time.sleep(0.001)

for event in replay.Lake(lake).stream("2000-01-01", replay.LIVE):
    if event.kind == "trade":
        print(event.trade_id, flush=True)
        if event.trade_id == "0":
            threading.Thread(target=read_files_repeatedly, daemon=True).start()
"""
    with ingest.Recorder(lake):
        pass
    with start_script(script, lake) as follower, ExitStack() as resources:
        resources.callback(follower.kill)
        for first_id in (0, 100, 200):
            with ingest.Recorder(lake) as recorder:
                for index in range(first_id, first_id + 100):
                    recorder.record("trade", [make_trade(index)])
                    assert int(follower.stdout.readline()) == index


def test_writers_exclude_each_other_after_the_files_were_opened_within_a_transaction(lake):
    script = """
def read_clock():
    if is_armed:
        read_files()
        print(flush=True)
        sys.stdin.readline()
    return time.time_ns()

is_armed = False
with ingest.Recorder(lake, clock=read_clock, flush=NO_FLUSH) as recorder:
    is_armed = True
    record_trade(recorder, 1)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    with start_script(script, lake) as process:
        # The second reading of the clock is the stamp, within the transaction.
        process.stdout.readline()
        print(file=process.stdin, flush=True)
        process.stdout.readline()
        importer = threading.Thread(target=ingest.append, args=[lake, "bar", make_bars([1])])
        importer.start()
        importer.join(1)
        assert importer.is_alive()
        process.communicate()
    importer.join()
    assert ([event.kind for event in read_events(lake)], verify(lake).problems) == (["bar", "trade"], {})


def test_a_forked_child_keeps_no_lock_of_a_killed_recorder(lake):
    script = """
def read_clock():
    global remaining_count
    remaining_count -= 1
    if remaining_count == 0:
        if os.fork():
            os.kill(os.getpid(), signal.SIGKILL)
        print(flush=True)
        sys.stdin.read()
        os._exit(0)
    return time.time_ns()

remaining_count = -1
with ingest.Recorder(lake, clock=read_clock, flush=NO_FLUSH) as recorder:
    record_trade(recorder, 1)
    remaining_count = 2
    record_trade(recorder, 2)
"""
    with start_script(script, lake) as process:
        process.stdout.readline()
        assert process.wait() == -signal.SIGKILL
        with ingest.Recorder(lake) as recorder:
            recorder.record("trade", [make_trade(3)])
    assert read_trade_ids(lake) == [1, 3]


def test_sigint_interrupts_a_flush_that_waits_for_the_write_lock(lake):
    script = """
from replay.lake.storage import Storage

def send_interrupt():
    while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "wait_for_flush":
        time.sleep(0.01)
    time.sleep(0.1)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

signal.alarm(60)
with ingest.Recorder(lake) as recorder, Storage(lake).acquire_write_lock():
    record_trade(recorder, 1)
    threading.Thread(target=send_interrupt).start()
    try:
        recorder.flush()
    except KeyboardInterrupt:
        print("interrupted")
"""
    with start_script(script, lake) as process:
        assert (process.communicate()[0], process.returncode) == ("interrupted\n", 0)
    assert read_trade_ids(lake) == [1]


def test_threads_that_share_a_recorder_keep_their_own_order(lake):
    def record_trades(first_id):
        for index in range(first_id, first_id + 20):
            recorder.record("trade", [make_trade(index)])

    with ingest.Recorder(lake, flush=ingest.FlushPolicy(instants=15)) as recorder:
        threads = [threading.Thread(target=record_trades, args=[first_id]) for first_id in (0, 20, 40)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(read_trade_ids(lake), key=lambda index: index // 20) == list(range(60))


def test_a_bar_that_waits_for_its_close_survives_a_crash(lake):
    clock = ManualClock(START + HOUR - SECOND)
    with ExitStack() as resources:
        resources.enter_context(ingest.Recorder(lake, clock=clock)).record("bar", make_bars([1]))
        simulate_crash(resources)
    assert read_events(lake) == []
    clock.now += 2 * SECOND
    with ingest.Recorder(lake, clock=clock):
        assert [(bar.close, bar.available_at) for bar in read_events(lake)] == [(1, clock.now)]


@pytest.mark.parametrize(
    "batches",
    [
        [(list, "a", 0.1), (pl.DataFrame, "a", 0.2)],
        [(pl.DataFrame, "a", 0.1), (list, "a", 0.2), (pl.DataFrame, "a", 0.1)],
        [(list, "a", 0.1), (list, "b", 0.2), (list, "a", 0.3)],
        [(list, "a", 0.3), (list, "a", 0.1), (list, "a", 0.3), (list, "a", 0.2)],
    ],
)
async def test_revisions_of_a_row_are_stored_in_arrival_order(lake, batches):
    async def put_rows(inbox):
        for convert, source, rate in batches:
            await inbox.put("funding", convert([{"instrument": "X:A", "ts": START, "rate": rate}]), source)

    await ingest.record(lake, put_rows)
    assert [(event.source, event.rate) for event in read_events(lake)] == [batch[1:] for batch in batches]


async def test_alternating_sources_are_parsed_in_two_batches_and_keep_their_order(lake, monkeypatch):
    async def put_rows(inbox):
        for index in range(20):
            row = {"instrument": "X:A", "ts": START, "rate": "?" if index == 7 else str(index)}
            await inbox.put("funding", [row], "ab"[index % 2])

    batch_counts, record_all = [], ingest.Recorder.record_all

    def count_batches(recorder, batches):
        batch_counts.append(len(batches))
        record_all(recorder, batches)

    monkeypatch.setattr(ingest.Recorder, "record_all", count_batches)
    await ingest.record(lake, put_rows)
    assert sum(batch_counts) == 2
    expected = [("ab"[index % 2], index) for index in range(20) if index != 7]
    assert [(event.source, event.rate) for event in read_events(lake)] == expected


@pytest.mark.parametrize("is_frame", [False, True])
async def test_a_feed_may_reuse_the_rows_that_it_has_put(lake, is_frame):
    async def put_rows(inbox):
        row, prices = make_trade(0), np.zeros(1)
        for index in range(5):
            row["trade_id"], row["price"], prices[0] = index, index + 1.0, index + 1.0
            await inbox.put("trade", pl.DataFrame(row | {"price": prices}) if is_frame else [row])

    await ingest.record(lake, put_rows)
    assert [event.price for event in read_events(lake)] == [1, 2, 3, 4, 5]


def test_an_array_under_a_recorded_frame_may_be_reused_before_the_flush(lake):
    prices = np.array([1.0, 2.0])
    with ingest.Recorder(lake) as recorder:
        recorder.record("trade", pl.DataFrame(make_trade(0) | {"trade_id": ["1", "2"], "price": prices}))
        prices[:] = 9
    assert [event.price for event in read_events(lake)] == [1, 2]


def test_a_trade_with_a_future_ts_waits_without_delaying_other_rows(lake):
    clock = ManualClock(START + HOUR - 6 * SECOND)
    start = clock.now
    with ingest.Recorder(lake, clock=clock) as recorder:
        for index, lead_seconds in enumerate([5, 8, 0]):
            recorder.record("trade", [make_trade(index) | {"ts": start + lead_seconds * SECOND}])
        # This bar is 6 s before its close, so it is unfinished.
        recorder.record("bar", make_bars([1]))
        assert [(event.trade_id, event.available_at - start) for event in read_events(lake)] == [("2", 4)]
        assert recorder.get_release_delay_ns() == 5 * SECOND
        clock.now += 7 * SECOND
        recorder.seal()
    assert [(event.trade_id, event.available_at) for event in read_events(lake)[1:]] == [("0", clock.now)]
    assert [row["trade_id"] for row in read_rejected_rows(lake)] == ["1"]


@pytest.mark.parametrize("is_crash", [False, True])
def test_a_trade_that_waits_for_its_ts_is_recorded_after_a_stop(lake, is_crash):
    clock = ManualClock(START - 4 * SECOND)
    with ExitStack() as resources:
        resources.enter_context(ingest.Recorder(lake, clock=clock)).record("trade", [make_trade(1)])
        if is_crash:
            simulate_crash(resources)
    clock.now -= 5 * SECOND
    with ingest.Recorder(lake, clock=clock):
        pass
    assert [(event.trade_id, event.available_at) for event in read_events(lake)] == [("1", START)]


def test_a_recorder_stops_without_a_watermark_ahead_of_the_system_clock(lake):
    with ingest.Recorder(lake) as recorder:
        recorder.record("trade", [make_trade(1) | {"ts": time.time_ns() + SECOND}])
    [trade] = read_events(lake)
    assert trade.ts <= trade.available_at <= time.time_ns()


def shift_clock(monkeypatch, name, shift_ns):
    read_clock = getattr(time, name)
    monkeypatch.setattr(time, name, lambda *arguments: read_clock(*arguments) + shift_ns)


@pytest.mark.parametrize("step_ns", [365 * DAY, -365 * DAY])
def test_a_jump_of_the_wall_clock_stops_the_recorder_before_it_stamps(lake, monkeypatch, step_ns):
    with ingest.Recorder(lake) as recorder:
        recorder.record("trade", [make_trade(1)])
        with monkeypatch.context() as patches:
            shift_clock(patches, "time_ns", step_ns)
            with pytest.raises(replay.LakeError, match=r"clock jumped by [+-]31,536,000 s"):
                recorder.seal()
    with ingest.Recorder(lake) as recorder:
        recorder.record("trade", [make_trade(2)])
    assert replay.Lake(lake).read("trade", as_of="now")["trade_id"].to_list() == ["1", "2"]


@pytest.mark.parametrize("is_running", [False, True])
def test_a_restart_does_not_accept_a_clock_jump(lake, monkeypatch, is_running):
    with monkeypatch.context() as patches:
        with suppress(replay.LakeError), ingest.Recorder(lake) as recorder:
            shift_clock(patches, "time_ns", is_running * 365 * DAY)
            recorder.seal()
        shift_clock(patches, "time_ns", (not is_running) * 365 * DAY)
        for _ in range(2):
            with pytest.raises(replay.LakeError, match="clock jumped"), ingest.Recorder(lake):
                pass
    with ingest.Recorder(lake) as recorder:
        recorder.record("trade", [make_trade(1)])
    assert len(replay.Lake(lake).read("trade", as_of="now")) == 1


def test_deleting_the_baseline_accepts_a_clock_jump(lake, monkeypatch):
    with ingest.Recorder(lake):
        pass
    shift_clock(monkeypatch, "time_ns", HOUR)
    with pytest.raises(replay.LakeError, match=f"delete {lake}/_journal/clock.json"), ingest.Recorder(lake):
        pass
    (lake / "_journal/clock.json").unlink()
    with ingest.Recorder(lake) as recorder:
        recorder.record("trade", [make_trade(1)])
    assert read_trade_ids(lake) == [1]


@pytest.mark.parametrize("has_jumped", [False, True])
def test_a_reboot_resets_the_baseline_unless_the_clock_had_jumped(lake, tmp_path, monkeypatch, has_jumped):
    boot_id_path = tmp_path / "boot_id"
    monkeypatch.setattr("ingest.live.clock._BOOT_ID_PATH", boot_id_path)
    boot_id_path.write_text("first")
    with suppress(replay.LakeError), ingest.Recorder(lake) as recorder:
        shift_clock(monkeypatch, "time_ns", has_jumped * DAY)
        recorder.seal()
    boot_id_path.write_text("second")
    shift_clock(monkeypatch, "clock_gettime_ns", -HOUR)
    expectation = pytest.raises(replay.LakeError, match="clock jumped") if has_jumped else nullcontext()
    with expectation, ingest.Recorder(lake) as recorder:
        recorder.record("trade", [make_trade(1)])
    assert read_trade_ids(lake) == ([] if has_jumped else [1])


def test_a_suspension_and_a_small_step_are_no_clock_jump(lake, monkeypatch):
    with ingest.Recorder(lake) as recorder:
        shift_clock(monkeypatch, "time_ns", DAY)
        shift_clock(monkeypatch, "clock_gettime_ns", DAY)
        recorder.record("trade", [make_trade(1)])
        shift_clock(monkeypatch, "time_ns", -2 * SECOND)
        recorder.record("trade", [make_trade(2)])
    assert read_trade_ids(lake) == [1, 2]


@pytest.mark.parametrize("name", ["journal.db", "journal.db-wal", "journal.db-shm"])
def test_no_row_is_acknowledged_into_a_deleted_file(lake, name):
    with ExitStack() as resources:
        recorder = resources.enter_context(ingest.Recorder(lake))
        (lake / "_journal" / name).unlink()
        with pytest.raises(replay.LakeError, match=f"{name} was deleted or replaced"):
            recorder.record("trade", [make_trade(1)])
        simulate_crash(resources)


def test_a_follower_whose_journal_was_replaced_fails(lake):
    with ingest.Recorder(lake) as recorder:
        recorder.record("trade", [make_trade(1)])
    follower = iter(replay.Lake(lake).stream(START, replay.LIVE, quiet_after="1s"))
    assert next(follower).trade_id == "1"
    next(follower)
    shutil.rmtree(lake / "_journal")
    with ingest.Recorder(lake) as recorder:
        recorder.record("trade", [make_trade(2)])
        with pytest.raises(replay.LakeError, match="deleted or replaced"):
            next(follower)
    assert read_trade_ids(lake) == [1, 2]


@pytest.mark.parametrize("size", [0, 50, 5_000])
def test_the_advice_for_a_truncated_journal_recovers_the_lake(lake, cli, size):
    with ingest.Recorder(lake) as recorder:
        recorder.record("trade", [make_trade(1)])
    os.truncate(lake / "_journal/journal.db", size)
    for arguments in (["replay", "--from", "2000-01-01", "--to", "now"], ["ingest", "live", "--simulate"]):
        result = cli(*arguments, "--lake", lake)
        assert (result.status, "move the directory _journal out of the lake" in result.err) == (1, True)
    (lake / "_journal").rename(lake.with_name("damaged"))
    with ingest.Recorder(lake) as recorder:
        recorder.record("trade", [make_trade(2)])
    assert (read_trade_ids(lake), verify(lake).problems) == ([1, 2], {})


def test_connections_request_a_full_sync():
    with closing(connect_database(":memory:")) as connection:
        assert connection.execute("PRAGMA fullfsync").fetchone() == (1,)


@pytest.mark.skipif(sys.platform != "linux", reason="lists /proc/self/fd")
def test_a_journal_leaves_no_descriptor_and_takes_any_path(tmp_path):
    lake = tmp_path / "a #b?c%20"
    with ingest.Recorder(lake) as recorder:
        recorder.record("trade", [make_trade(1)])
        assert len(replay.Lake(lake).read("trade", as_of="now")) == 1
    open_paths = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    assert [path for path in open_paths if path.startswith(f"{lake}/_journal")] == []
    assert not (lake / "_journal/journal.db-wal").exists()


@pytest.mark.parametrize("auto_vacuum", ["FULL", "INCREMENTAL"])
def test_a_flush_trims_every_instant_and_stopping_shrinks_the_journal(lake, monkeypatch, auto_vacuum):
    monkeypatch.setattr(journal, "_TRIM_INSTANTS", 4)
    with ingest.Recorder(lake):
        pass

    def execute_query(query):
        with closing(connect_database(lake / "_journal/journal.db")) as connection:
            return connection.execute(query).fetchall()

    execute_query(f"PRAGMA auto_vacuum = {auto_vacuum}")
    with ingest.Recorder(lake, flush=NO_FLUSH) as recorder:
        for start in range(0, 2_000, 100):
            recorder.record("trade", [make_trade(index) for index in range(start, start + 100)])
            if start == 900:
                recorder.flush()
        recorder.flush()
        assert execute_query("SELECT count(*) FROM instants") == [(0,)]
        assert execute_query("PRAGMA freelist_count") != [(0,)]
    assert execute_query("PRAGMA freelist_count") == [(0,)]
    assert read_trade_ids(lake) == list(range(2_000))


def test_recording_stops_after_its_event_loop_closed_during_a_flush(tmp_path):
    script = """
import asyncio
from replay.lake.storage import Storage

async def feed(inbox):
    with Storage(lake).acquire_write_lock():
        row = {"instrument": "X:A", "ts": "2024-01-01T00:00:00Z", "trade_id": 1, "price": 1, "size": 1}
        await inbox.put("trade", [row])
        while await inbox.last_ts("trade", "X:A") is None:
            await asyncio.sleep(0)
        loop.stop()
        await asyncio.Event().wait()

loop = asyncio.new_event_loop()
recording = ingest.record(lake, feed, flush=ingest.FlushPolicy(instants=1))
recording_task = loop.create_task(recording)
loop.run_forever()
[feed_task] = asyncio.all_tasks(loop) - {recording_task}
loop.close()
feed_task.get_coro().close()  # This releases the lock, for which the flush waits.
try:
    recording.close()
except RuntimeError as error:
    print(error)
"""
    lake = tmp_path / "lake"
    command = [sys.executable, "-c", SCRIPT_PRELUDE + script, lake]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert result.stdout == "Event loop is closed\n"
    assert read_trade_ids(lake) == [1]
