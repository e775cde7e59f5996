"""Closing, pickling and forking a lake."""

import gc
import multiprocessing
import pickle
import subprocess
import sys
from operator import methodcaller
from pathlib import Path

import pytest

import ingest
import replay
from ingest import upkeep
from replay.times import HOUR, to_ns
from tests.support.helpers import ManualClock, make_bars

START = to_ns("2024-01-01")
END = START + 9 * HOUR


@pytest.fixture
def recorded_lake(lake):
    """Three backfilled bars, and one in the journal of a running recorder."""
    clock = ManualClock(START + 4 * HOUR)
    ingest.append(lake, "bar", make_bars([1, 2, 3]), clock=clock)
    with ingest.Recorder(lake, clock=clock) as recorder:
        recorder.record("bar", make_bars([4], START + 3 * HOUR))
        yield lake


def count_descriptors():
    return len(list(Path("/dev/fd").iterdir()))


def count_bars(lake):
    reader = lake if isinstance(lake, replay.Lake) else replay.Lake(lake)
    return len(reader.read("bar", as_of=END, last=9))


def test_a_dropped_lake_holds_no_descriptors(recorded_lake):
    def handle_request():
        reader = replay.Lake(recorded_lake)
        stream = reader.stream(START, END).where("close > 0")
        return count_bars(reader), [len(stream.read("bar")) for _ in stream.closes("1h")][-1]

    handle_request()
    gc.disable()
    try:
        descriptor_count = count_descriptors()
        assert [handle_request() for _ in range(10)] == [(4, 4)] * 10
        assert count_descriptors() <= descriptor_count
    finally:
        gc.enable()


def test_closing_releases_descriptors_and_versions(recorded_lake):
    count_bars(recorded_lake)
    descriptor_count = count_descriptors()
    with replay.Lake(recorded_lake) as reader, replay.Lake(recorded_lake, 0) as pinned:
        stream = reader.stream(START, END)
        assert (len(list(stream)), count_bars(pinned)) == (4, 3)
        assert count_descriptors() > descriptor_count
    assert count_descriptors() <= descriptor_count
    reader.close()
    for use in (lambda: count_bars(pinned), lambda: list(stream), lambda: stream.read("bar"), stream.collect):
        with pytest.raises(replay.LakeError, match="is closed"):
            use()


def test_closing_lets_a_vacuum_delete_the_version(lake):
    ingest.append(lake, "bar", make_bars([1]))
    with replay.Lake(lake, 0):
        ingest.append(lake, "bar", make_bars([2], START + HOUR))
        assert upkeep.vacuum(lake, keep="0").in_use == [0]
    assert upkeep.vacuum(lake, keep="0").versions == [0]


def test_a_pickled_stream_keeps_its_version_and_starts_its_own_clock(recorded_lake):
    timers = [replay.every("2h"), replay.at(START + HOUR), replay.session_close("SIM")]
    stream = replay.Lake(recorded_lake).stream(START, END, timers=timers).where("close > 1").regular_hours()
    expected = [(item, len(stream.read("bar"))) for item in stream]
    pickled = pickle.dumps(stream)
    ingest.append(recorded_lake, "bar", make_bars([7], instrument="SIM:B"), clock=ManualClock(END))
    copy = pickle.loads(pickled)
    assert copy.now == START
    assert [(item, len(copy.read("bar"))) for item in copy] == expected


def test_lakes_and_streams_work_in_spawned_processes(recorded_lake):
    reader = replay.Lake(recorded_lake)
    stream = reader.stream(START, END)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(count_bars, [reader, replay.Lake(recorded_lake, 0)]) == [4, 3]
        assert pool.map(methodcaller("digest"), [stream]) == [stream.digest()]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_raises_instead_of_hanging(recorded_lake):
    reader = replay.Lake(recorded_lake)
    stream = reader.stream(START, END, instruments="SIM:A").where("close > 1")
    calls = [
        (count_bars, recorded_lake),
        (count_bars, reader),
        (list, stream),
        (methodcaller("collect"), stream),
    ]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for function, argument in calls:
            with pytest.raises(replay.LakeError, match=r"forked.*'spawn'"):
                pool.apply_async(function, [argument]).get(30)
    assert count_bars(reader) == 4


def run_script(script, lake):
    path = lake.with_name("script.py")
    path.write_text(f"import multiprocessing, polars as pl, replay\nPATH = {str(lake)!r}\n{script}")
    return subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=100)


def test_a_module_level_lake_works_in_forkserver_workers(recorded_lake):
    script = """
lake = replay.Lake(PATH)

def count_bars(as_of):
    return len(lake.read("bar", as_of=as_of))

def open_lake():
    replay.Lake(PATH)

if __name__ == "__main__":
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        print(pool.map_async(count_bars, ["2025-01-01"]).get(60), count_bars("2025-01-01"))
        pool.apply_async(open_lake).get(30)
"""
    result = run_script(script, recorded_lake)
    assert result.stdout == "[4] 4\n"
    # Opening a log needs Delta's runtime, which the server process started.
    assert "LakeError: cannot use a lake in a process forked" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads thread names from /proc")
@pytest.mark.parametrize("uses_polars", [False, True])
def test_a_forked_child_raises_only_if_its_parent_started_threads(recorded_lake, uses_polars):
    script = f"""
def count_bars():
    return len(replay.Lake(PATH).read("bar", as_of="2025-01-01"))

if {uses_polars}:
    pl.DataFrame(dict(a=range(100_000))).group_by(pl.col("a") % 7).len()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(count_bars).get(60))
"""
    result = run_script(script, recorded_lake)
    assert (result.stdout, "LakeError" in result.stderr) == (("", True) if uses_polars else ("4\n", False))
