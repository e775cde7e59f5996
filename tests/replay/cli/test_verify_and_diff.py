import shutil

import pytest

import ingest
import replay
from replay.lake.memos import write_memo
from replay.lake.storage import Storage
from replay.lake.verify import verify
from replay.scan import merge
from replay.stream.diff import diff
from replay.times import HOUR, to_ns
from tests.support.helpers import ALL_TIME, ManualClock, make_bars, read_events

START = to_ns("2024-01-01")


@pytest.fixture(scope="module")
def intact_lake(tmp_path_factory):
    """A lake with a checkpoint, a memo and a journal."""
    lake, clock = tmp_path_factory.mktemp("whole"), ManualClock(START + 24 * HOUR)
    for hour in range(11):
        ingest.append(lake, "bar", make_bars([hour + 1], START + hour * HOUR), clock=clock)
    with ingest.Recorder(lake, clock=clock) as recorder:
        recorder.record("trade", [{"instrument": "SIM:A", "ts": clock.now, "price": 3.0, "size": 1.0}])
    write_memo(Storage(lake), b"a memo")
    return lake


def invert_byte(path):
    content = bytearray(path.read_bytes())
    content[5] ^= 0xFF
    path.write_bytes(content)


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "emptied": lambda path: path.write_bytes(b""),
    "altered": invert_byte,
}


def test_intact_lake_passes_verification(intact_lake, cli):
    result = cli("replay", "verify", "--lake", intact_lake)
    assert (result.status, result.out) == (0, "")
    assert result.err.endswith("of 12 versions: all whole\n")
    assert (verify(intact_lake, 0).files, verify(intact_lake, 0).problems) == (2, {})


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "pattern",
    [
        "kind=trade/*",
        "kind=bar/*",
        "kind=_meta/*",
        "_delta_log/*02.json",
        "_delta_log/*10.json",
        "_journal/journal.db",
    ],
)
def test_a_damaged_file_is_named(intact_lake, lake, cli, pattern, damage):
    shutil.copytree(intact_lake, lake)
    path = max(lake.glob(pattern), key=lambda path: path.stat().st_mtime_ns)
    DAMAGE[damage](path)
    result = cli("replay", "verify", "--lake", lake)
    assert result.status == 1
    assert path.relative_to(lake).as_posix() in [row["path"] for row in result.rows]


@pytest.mark.parametrize("pattern", ["_memos/*", "_delta_log/*.checkpoint.parquet"])
def test_a_truncated_memo_or_checkpoint_is_named(intact_lake, lake, pattern):
    shutil.copytree(intact_lake, lake)
    DAMAGE["truncated"](path := next(lake.glob(pattern)))
    assert path.relative_to(lake).as_posix() in verify(lake).problems


def test_a_bound_altered_in_the_log_is_found(lake):
    ingest.append(lake, "bar", make_bars([1, 2]))
    entry = next(lake.glob("_delta_log/*.json"))
    entry.write_text(entry.read_text().replace(str(START + 2 * HOUR), str(START + HOUR)))
    assert list(verify(lake).problems.values()) == ["whole, but what the log says of it was altered"]


def test_diff_shows_the_first_event_that_differs(lake, tmp_path, cli):
    ingest.append(lake, "bar", make_bars([1, 2, 3]))
    ingest.append(tmp_path / "other", "bar", make_bars([1, 2.5, 3.5]))
    result = cli("replay", "diff", lake, f"{tmp_path}/other@0")
    assert (result.status, result.err) == (1, "the streams differ after 1 equal events\n")
    assert [(row["ts"], row["close"]) for row in result.rows] == [
        ("2024-01-01T01:00:00Z", 2),
        ("2024-01-01T01:00:00Z", 2.5),
    ]
    assert cli("replay", "diff", lake, tmp_path / "other", "--to", "2024-01-01T01:00").status == 0


def test_diff_reports_where_a_version_ends(lake, cli):
    ingest.append(lake, "bar", make_bars([1, 2]))
    ingest.append(lake, "bar", make_bars([7], START + 5 * HOUR, instrument="SIM:B"))
    result = cli("replay", "diff", 0, "--lake", lake)
    assert ([row["close"] for row in result.rows], "where '0' ends" in result.err) == ([7], True)
    assert cli("replay", "diff", 0, 1, "--instrument", "SIM:A", "--lake", lake).status == 0
    assert cli("replay", "diff", 0, 1, "--instrument", "SIM:B", "--lake", lake).rows == [
        result.rows[0] | {"side": "1"}
    ]
    assert "no tag 'typo'" in cli("replay", "diff", "typo", "--lake", lake).err


def test_diff_does_not_depend_on_batches(intact_lake, lake, monkeypatch):
    monkeypatch.setattr(merge, "MIN_BATCH_ROWS", 1)
    ingest.append(lake, "bar", make_bars([*range(1, 11), 99]))
    difference = diff(*(replay.Lake(lake_path).stream(**ALL_TIME) for lake_path in (intact_lake, lake)))
    assert difference == (10, read_events(intact_lake)[10], read_events(lake)[10])
