"""`ingest backup` copies a lake consistently while it is recorded."""

import shutil
import threading
from itertools import count

import pytest

import ingest
import replay
from replay.lake.verify import verify
from tests.support.helpers import compute_digest, make_bars, read_events, spawn_command


def record_trade(recorder, index):
    row = {"instrument": "X:A", "ts": "2024-01-01T00:00:00Z", "trade_id": index, "price": 1.0, "size": 1.0}
    recorder.record("trade", [row])


def test_backups_that_span_flushes_hold_every_row_acknowledged_before_them(lake, tmp_path):
    acknowledged_ids, stop = [], threading.Event()

    def record_trades():
        for index in count():
            record_trade(recorder, index)
            acknowledged_ids.append(index)
            if stop.wait(0.02):
                return

    minimum_counts = {}
    with ingest.Recorder(lake, flush=ingest.FlushPolicy(instants=5)) as recorder:
        thread = threading.Thread(target=record_trades)
        thread.start()
        try:
            with spawn_command("ingest", "backup", tmp_path / "command", "--lake", lake) as process:
                assert process.communicate()[1].startswith(b"copied version")
            minimum_counts["command"] = 1
            for name in "abc":
                minimum_counts[name] = len(acknowledged_ids)
                ingest.backup(lake, tmp_path / name)
        finally:
            stop.set()
            thread.join()
    recorded_events = read_events(lake)
    assert len(recorded_events) == len(acknowledged_ids)
    for name, minimum_count in minimum_counts.items():
        copied_events = read_events(tmp_path / name)
        assert copied_events == recorded_events[: max(len(copied_events), minimum_count)]
        assert verify(tmp_path / name).problems == {}


def test_a_backup_has_the_versions_and_the_journal_and_can_be_recorded_into(lake, tmp_path):
    ingest.append(lake, "bar", make_bars([1, 2]))
    ingest.tag(lake, "history")
    with ingest.Recorder(lake) as recorder:
        record_trade(recorder, 1)
        report = ingest.backup(lake, copy := tmp_path / "copy")
        assert (compute_digest(copy), report.version) == (compute_digest(lake), replay.Lake(lake).version)
        with ingest.Recorder(copy) as second_recorder:
            record_trade(second_recorder, 2)
    assert [event.trade_id for event in read_events(copy, kinds="trade")] == ["1", "2"]
    assert len(replay.Lake(copy, "history").read("bar", as_of="now")) == 2


def test_a_backup_overwrites_nothing_and_needs_a_lake(lake, tmp_path, cli):
    assert "no lake at" in cli("ingest", "backup", tmp_path / "copy", "--lake", lake).err
    ingest.append(lake, "bar", make_bars([1]))
    assert cli("ingest", "backup", tmp_path / "copy", "--lake", lake).status == 0
    assert "is not an empty directory" in cli("ingest", "backup", tmp_path / "copy", "--lake", lake).err
    assert "is inside the lake" in cli("ingest", "backup", lake / "copy", "--lake", lake).err
    assert compute_digest(tmp_path / "copy") == compute_digest(lake)


def test_the_error_of_a_plain_copy_that_spans_a_flush_names_the_backup_command(lake, tmp_path):
    with ingest.Recorder(lake) as recorder:
        record_trade(recorder, 1)
        shutil.copytree(lake, copy := tmp_path / "copy", ignore=shutil.ignore_patterns("_journal"))
    shutil.copytree(lake / "_journal", copy / "_journal")
    with pytest.raises(replay.LakeError, match="ingest backup"):
        read_events(copy)
