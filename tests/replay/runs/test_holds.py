"""A vacuum keeps what a stopped paper run needs."""

import gc
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ingest
from ingest import upkeep
from tests.ingest.live.test_recording import make_read_only
from tests.support.helpers import make_bars
from tests.support.s3_server import serve_s3

STRATEGY = """
import os, signal

def trade(broker):
    for event in broker:
        if event.kind == "bar" and event.close < 100:
            broker.submit_order("SIM:A", 1)
        elif event.kind == "trade":
            return broker.submit_order("SIM:A", event.price)
        elif event.kind == "caught_up" and "TEST_RESUMED" not in os.environ:
            signal.raise_signal(signal.SIGTERM)
"""


@pytest.fixture
def command(bars, tmp_path, write_strategy):
    flags = "--from", "2024-01-01", "--follow", "--lake", bars, "--out", tmp_path / "paper run"
    return "replay", "run", write_strategy(STRATEGY), *flags


def test_a_stopped_run_survives_a_prune_and_a_vacuum_until_its_hold_is_deleted(
    cli, bars, command, monkeypatch
):
    def run_vacuum():
        # This ends the leases of the commands that ran in this process.
        gc.collect()
        return cli("ingest", "vacuum", "--keep", "0", "--lake", bars).err

    assert cli(*command).status == 0
    with ingest.Recorder(bars) as recorder:
        recorder.record("trade", [{"instrument": "SIM:A", "ts": time.time_ns(), "price": 7, "size": 9}])
    del recorder
    upkeep.prune(bars, ["bar", "trade"], before="now", apply=True)
    [_, hold] = run_vacuum().strip().split(f"\nkept for the paper run in {command[-1]} until you delete ")

    monkeypatch.setenv("TEST_RESUMED", "1")
    assert cli(*command).rows[0]["fills"] == 2
    assert "all 5 logged" in cli("replay", "verify-run", command[-1]).err
    Path(hold).unlink()
    assert "paper run" not in run_vacuum()
    assert "vacuumed" in cli("replay", "verify-run", command[-1]).err


def test_a_hold_on_s3_outlasts_its_run_and_the_vacuum_says_so(cli, bars, command, monkeypatch):
    with serve_s3(monkeypatch) as s3:
        lake = s3.create_lake_uri()
        ingest.append(lake, "bar", make_bars([100, 99, 101]))
        assert cli(*(lake if each == bars else each for each in command)).status == 0
        upkeep.prune(lake, "bar", before="now", apply=True)
        shutil.rmtree(command[-1])
        result = upkeep.vacuum(lake, keep="0")
    assert (0 in result.versions, list(result.holds.values())) == (False, [command[-1]])
    assert f"{command[-1]} (not found on this machine) until you delete {lake}/_holds/" in str(result)


def test_a_run_on_history_holds_nothing(cli, bars, command):
    assert cli(*(each if each != "--follow" else "--to=2024-01-02" for each in command)).status == 0
    upkeep.prune(bars, "bar", before="now", apply=True)
    gc.collect()
    assert 0 in upkeep.vacuum(bars, keep="0").versions


def test_a_run_on_a_read_only_lake_warns_and_goes_on(bars, command):
    with make_read_only(bars) as prefix:
        process = subprocess.run([*prefix, sys.executable, "-m", *command], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert f"unless it is given --cursor {command[-1] / 'cursor.json'}" in process.stderr
