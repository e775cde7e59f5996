"""Compaction, tags and the vacuum."""

import gc
import os
import sys
import time
from subprocess import PIPE, Popen

import pytest

import ingest
import replay
from ingest import upkeep
from ingest.commit.lake_writer import open_writer
from replay.lake.verify import verify
from replay.times import DAY, HOUR, to_ns
from tests.support.helpers import ALL_TIME, ManualClock, compute_digest, make_bars
from tests.support.s3_server import serve_s3


def append_three_days(lake):
    """Versions 0 to 2 add a day each, and version 3 merges their files."""
    for day in (1, 2, 3):
        ingest.append(lake, "bar", make_bars([100 + hour for hour in range(24)], start=f"2024-01-0{day}"))
    full_digest = compute_digest(lake)
    assert upkeep.compact(lake).version == 3
    gc.collect()
    return full_digest


def count_events(lake, version):
    return replay.Lake(lake, version).stream(**ALL_TIME).digest().count


def test_compaction_merges_files_and_changes_no_event(lake, cli):
    full_digest = append_three_days(lake)
    assert [len(files) for files in replay.Lake(lake).log.load_latest().files.values()] == [1]
    assert (compute_digest(lake), count_events(lake, 1)) == (full_digest, 48)
    assert cli("ingest", "compact", "--lake", lake).err == "nothing to merge\n"


@pytest.mark.parametrize(
    "command",
    [["compact"], ["vacuum"], ["tag", "a"], ["prune", "--kind", "bar", "--older-than", "1d", "--yes"]],
)
def test_missing_lake_is_not_created(lake, cli, command):
    result = cli("ingest", *command, "--lake", lake)
    assert (result.status, "no lake at" in result.err, lake.exists()) == (1, True, False)


def test_a_tag_names_a_version_until_it_is_moved_or_deleted(lake, cli):
    append_three_days(lake)
    assert cli("ingest", "tag", "paper", "--version", 0, "--lake", lake).err == "paper names version 0\n"
    assert count_events(lake, "paper") == 24
    assert "--move" in cli("ingest", "tag", "paper", "--lake", lake).err
    assert upkeep.tag(lake, "paper", 1, move=True) == 1
    assert [row["tags"] for row in cli("replay", "versions", "--lake", lake).rows[:3]] == [[], ["paper"], []]
    assert cli("ingest", "tag", "paper", "--delete", "--lake", lake).status == 0
    with pytest.raises(replay.LakeError, match="no tag 'paper'"):
        replay.Lake(lake, "paper")
    for name in ("12", "-1", "", "a b", "a@b", "\x1b[2J"):
        with pytest.raises(replay.InputError, match="is no tag"):
            upkeep.tag(lake, name)


def test_by_default_a_week_of_versions_is_kept(lake):
    full_digest = append_three_days(lake)
    assert upkeep.vacuum(lake, clock=ManualClock(time.time_ns() + 6 * DAY)).files == 0
    later = ManualClock(time.time_ns() + 8 * DAY)
    planned = upkeep.vacuum(lake, dry_run=True, clock=later)
    assert count_events(lake, 0) == 24
    gc.collect()
    vacuum_result = upkeep.vacuum(lake, clock=later)
    assert (
        (vacuum_result.files, vacuum_result.versions) == (planned.files, planned.versions) == (6, [0, 1, 2])
    )
    assert (len(list(lake.glob("kind=*/*"))), compute_digest(lake), verify(lake).problems) == (
        2,
        full_digest,
        {},
    )
    with pytest.raises(replay.LakeError, match="vacuumed"):
        replay.Lake(lake, 1)
    with pytest.raises(replay.LakeError, match="vacuumed"):
        upkeep.tag(lake, "late", 1)


def test_tags_and_cursors_keep_their_versions(lake, cli, tmp_path):
    append_three_days(lake)
    upkeep.tag(lake, "first", 0)
    replay.Lake(lake, 1).stream(**ALL_TIME).cursor.save(tmp_path / "cursor")
    gc.collect()
    result = cli("ingest", "vacuum", "--keep", 0, "--cursor", tmp_path / "cursor", "--lake", lake)
    assert result.err.startswith("deleted 3 files")
    assert (count_events(lake, "first"), count_events(lake, 1)) == (24, 48)


def test_a_running_stream_keeps_its_version(lake):
    append_three_days(lake)
    stream = replay.Lake(lake, 1).stream(**ALL_TIME)
    vacuum_result = upkeep.vacuum(lake, keep="0")
    assert (vacuum_result.in_use, vacuum_result.versions, stream.digest().count) == ([1], [0, 2], 48)
    del stream
    gc.collect()
    assert upkeep.vacuum(lake, keep="0").versions == [1]


def test_a_reader_in_another_process_keeps_its_version_until_it_dies(lake):
    append_three_days(lake)
    script = "import replay, sys; lake = replay.Lake(sys.argv[1], 0); print(flush=True); input()"
    with Popen([sys.executable, "-c", script, lake], stdin=PIPE, stdout=PIPE) as reader:
        reader.stdout.readline()
        assert upkeep.vacuum(lake, keep="0").in_use == [0]
        reader.kill()
    assert upkeep.vacuum(lake, keep="0").versions == [0]


def test_a_followers_cursor_outlives_the_vacuum_of_its_version(lake):
    clock = ManualClock(to_ns("2024-01-02"))
    ingest.append(lake, "bar", make_bars([1, 2]), clock=clock)
    with ingest.Recorder(lake, clock=clock) as recorder:
        stream = replay.Lake(lake).stream("2024-01-01", clock.now)
        list(stream)
        cursor = stream.cursor
        del stream
        clock.now += HOUR
        recorder.record("trade", [{"instrument": "SIM:A", "ts": clock.now, "price": 3.0, "size": 1.0}])
    del recorder
    gc.collect()
    assert cursor.version in upkeep.vacuum(lake, keep="0").versions
    assert replay.Lake(lake).resume(cursor, "now").digest() == compute_digest(lake)


def test_only_our_own_abandoned_files_are_deleted(lake):
    append_three_days(lake)
    ours = f"kind=bar/backfilled-1h-{'0' * 32}-00000000-0000000"
    strangers = ["kind=bar/notes.parquet", "_memos/a", "_journal/b", f"raw/{ours}0.parquet", "c.csv"]
    for name in [*strangers, f"{ours}1.parquet", f"{ours}2.parquet"]:
        (lake / name).parent.mkdir(parents=True, exist_ok=True)
        (lake / name).write_text("x")
        if not name.endswith("2.parquet"):
            os.utime(lake / name, (0, 0))
    logged = sorted(lake.glob("_delta_log/*"))
    upkeep.vacuum(lake, keep="0")
    assert all((lake / name).exists() for name in [*strangers, f"{ours}2.parquet"])
    assert (not (lake / f"{ours}1.parquet").exists(), sorted(lake.glob("_delta_log/*"))) == (True, logged)


def test_damaged_log_prevents_vacuum(lake):
    for hour in range(11):
        ingest.append(lake, "bar", make_bars([1], start=to_ns("2024-01-01") + hour * HOUR))
    (lake / "_delta_log" / f"{3:020}.json").write_text("")
    files = sorted(lake.glob("kind=*/*"))
    with pytest.raises(replay.LakeError, match="damaged"):
        upkeep.vacuum(lake, keep="0")
    assert sorted(lake.glob("kind=*/*")) == files


def test_old_files_stay_while_the_newest_version_lacks_one(lake):
    append_three_days(lake)
    [[merged]] = replay.Lake(lake).log.load_latest().files.values()
    (lake / merged.path).unlink()
    with pytest.raises(replay.LakeError, match="damaged"):
        upkeep.vacuum(lake, keep="0")
    assert count_events(lake, 2) == 72


def test_upkeep_works_on_s3(monkeypatch):
    with serve_s3(monkeypatch) as s3:
        full_digest = append_three_days(lake := s3.create_lake_uri())
        upkeep.tag(lake, "first", 0)
        assert upkeep.vacuum(lake, keep="0").versions == [1, 2, 3]
        assert (compute_digest(lake), count_events(lake, "first"), verify(lake).problems) == (
            full_digest,
            24,
            {},
        )


def test_vacuum_deletes_unused_checkpoints(lake):
    with open_writer(lake) as writer:
        for number in range(55):
            writer.commit(
                "configure", lambda transaction, n=number: setattr(transaction.settings, "grace_ns", n)
            )
    del writer
    upkeep.tag(lake, "early", 22)
    gc.collect()
    upkeep.vacuum(lake, keep="0")
    assert sorted(int(path.name[:20]) for path in lake.glob("_delta_log/*.parquet")) == [19, 39, 49]
    assert replay.Lake(lake, "early").get_snapshot().base.state.settings.grace_ns == 22
    assert (len(replay.Lake(lake).versions()), verify(lake).problems) == (56, {})
    with pytest.raises(replay.LakeError, match="vacuumed"):
        replay.Lake(lake, 12)
