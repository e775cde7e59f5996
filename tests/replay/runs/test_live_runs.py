"""Paper runs as real processes, beside a real recorder and publisher."""

import json
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

import replay
from replay.times import to_text
from tests.support.helpers import spawn_command
from tests.support.kafka import wait_until

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples"
QUOTING = EXAMPLES / "quoting.py:quote_both_sides", "--param=spread_bps=0.5", "--param=size=0.1"
CROSSOVER = (
    EXAMPLES / "crossover.py:trade_crossover",
    "--param=fast=1",
    "--param=slow=2",
    "--param=weight=1e-4",
    "--kind=bar",
)


@pytest.fixture
def spawn():
    """Return a function that starts a command, which is killed at the end of the test."""
    with ExitStack() as stack:

        def start_process(*arguments):
            process = stack.enter_context(spawn_command(*arguments, stdout=subprocess.DEVNULL, stderr=None))
            stack.callback(process.kill)
            return process

        yield start_process


def read_activities(directory):
    path = directory / "order_log.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [record for record in map(json.loads, lines) if record["kind"] != "marker"]


def wait_for_fills(process, directory, after=0):
    """Wait until the run has logged two fills later than the time `after`, and return the last one's time."""

    def get_fill_times():
        assert process.poll() is None
        fills = (each for each in read_activities(directory) if each["kind"] == "fill")
        return [fill["available_at"] for fill in fills if fill["available_at"] > after][1:]

    return wait_until(get_fill_times)[-1]


def wait_for_cursor(path, after):
    wait_until(lambda: path.exists() and replay.Cursor.load(path).at > after)


def test_one_strategy_trades_alike_live_on_kafka_after_a_kill_and_in_replay(
    spawn, cli, lake, topic, tmp_path
):
    recorder = spawn("ingest", "live", "--simulate", "--timeframe", "1s", "--lake", lake)
    wait_until(lambda: (lake / "_delta_log").exists())
    reader = replay.Lake(lake, wait=True)
    start = to_text(next(iter(reader.stream("2024-01-01", replay.LIVE, kinds="quote").batches())).until)
    follow = "--from", start, "--follow"
    spawn("replay", "publish", topic.url, "--from", "2024-01-01", "--follow", "--lake", lake)
    commands = {
        "live": (*QUOTING, *follow, "--lake", lake),
        "killed": (*QUOTING, *follow, "--lake", lake),
        "kafka": (*QUOTING, *follow, "--kafka", topic.url),
        "crossover": (*CROSSOVER, *follow, "--lake", lake),
    }

    def start_run(name):
        return spawn("replay", "run", *commands[name], "--out", tmp_path / name)

    runs = {name: start_run(name) for name in commands}
    for name in ("killed", "kafka"):
        wait_for_fills(runs[name], tmp_path / name)
        wait_until((tmp_path / name / "report.html").exists)
        runs[name].kill()
        runs[name].wait()
        runs[name] = start_run(name)
    end = wait_for_fills(runs["killed"], tmp_path / "killed", after=reader.get_snapshot().watermark_ns)
    for name, process in runs.items():
        wait_for_fills(process, tmp_path / name, after=0 if name == "crossover" else end)
        wait_for_cursor(tmp_path / name / "cursor.json", end)
        process.send_signal(signal.SIGTERM)
    assert [process.wait(90) for process in runs.values()] == [0] * 4
    recorder.kill()

    window = "--from", start, "--to", to_text(end), "--lake", lake
    assert cli("replay", "run", *QUOTING, *window, "--out", tmp_path / "replay").status == 0
    expected = read_activities(tmp_path / "replay")
    assert sum(record["kind"] == "fill" for record in expected) >= 4
    for name in ("live", "killed", "kafka"):
        activities = read_activities(tmp_path / name)
        assert [record for record in activities if record["available_at"] <= end] == expected, name
        fill_count = sum(record["kind"] == "fill" for record in activities)
        assert len((tmp_path / name / "fills.csv").read_text().splitlines()) == 1 + fill_count
    for arguments in (*([tmp_path / name] for name in commands), [tmp_path / "kafka", "--lake", lake]):
        verification = cli("replay", "verify-run", *arguments)
        assert verification.status == 0, verification.err
