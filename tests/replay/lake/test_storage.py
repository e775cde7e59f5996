import itertools
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest

import ingest
import replay
from replay.lake.storage import Storage
from tests.support.helpers import ALL_TIME, compute_digest, make_bars, read_events
from tests.support.s3_server import SECRET, serve_s3


@pytest.fixture
def s3(monkeypatch):
    with serve_s3(monkeypatch) as server:
        yield server


@pytest.fixture
def mock_s3(monkeypatch):
    with serve_s3(monkeypatch, needs_mock=True) as server:
        yield server


def is_data_read(request):
    return request.method == "GET" and "kind=bar" in request.path


@pytest.mark.parametrize("remote", [False, True])
def test_files_are_written_listed_read_and_deleted(s3, lake, remote):
    storage = Storage(s3.create_lake_uri() if remote else lake)
    assert (storage.list_files(), storage.has_table(), storage.directory is None) == ([], False, remote)
    storage.write("kind=bar/a.parquet", pa.py_buffer(b"12345"))
    storage.write("_raw/deep/b.gz", pa.py_buffer(b"6"))

    assert [file[:2] for file in storage.list_files()] == [("_raw/deep/b.gz", 1), ("kind=bar/a.parquet", 5)]
    assert abs(storage.list_files("_raw")[0].modified_ns - time.time_ns()) < 3600e9
    with storage.open("kind=bar/a.parquet") as file:
        assert file.read_at(2, 1) == b"23"

    storage.delete("kind=bar/a.parquet")
    storage.delete("kind=bar/a.parquet")
    assert [file.path for file in storage.list_files()] == ["_raw/deep/b.gz"]
    with pytest.raises(FileNotFoundError):
        storage.open("kind=bar/a.parquet")


def test_a_lake_on_s3_returns_the_local_stream_by_ranged_reads(mock_s3, lake, cli):
    remote = mock_s3.create_lake_uri()
    for location in (lake, remote):
        ingest.append(location, "bar", make_bars([1, 2, None, 4]))
        ingest.append(location, "bar", make_bars([5, 6], instrument="SIM:B"))

    assert compute_digest(remote) == compute_digest(lake)
    assert len(replay.Lake(remote, version=0).read("bar", as_of="now")) == 3
    result = cli("replay", "--lake", remote, "--from", "2024-01-01", "--to", "now", "--format", "digest")
    assert result.out.strip() == str(compute_digest(lake))
    ranges = [span for method, path, span in mock_s3.requests if method == "GET" and "kind=bar" in path]
    assert ranges
    assert all(ranges)


def test_writers_that_race_on_s3_all_commit(s3):
    remote, names = s3.create_lake_uri(), ["SIM:A", "SIM:B", "SIM:C"]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: ingest.append(remote, "bar", make_bars([1, 2], instrument=name)), names))

    assert replay.Lake(remote).version == 2
    assert [event.instrument for event in read_events(remote)] == names * 2


def test_transient_s3_errors_are_retried(mock_s3):
    remote, request_numbers = mock_s3.create_lake_uri(), itertools.count()
    mock_s3.should_fail = lambda request: next(request_numbers) % 3 == 0
    ingest.append(remote, "bar", make_bars([1, 2, 3]))
    assert [event.close for event in read_events(remote)] == [1, 2, 3]


def test_persistent_s3_errors_fail_the_replay(mock_s3, cli, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    remote = mock_s3.create_lake_uri()
    ingest.append(remote, "bar", make_bars([1, 2, 3]))
    mock_s3.should_fail = is_data_read
    with pytest.raises(replay.LakeError, match=r"cannot read s3://.*kind=bar"):
        list(replay.Lake(remote).stream(**ALL_TIME))

    mock_s3.should_fail = lambda request: True
    result = cli("replay", "--lake", remote, "--from", "2024-01-01", "--to", "now")
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert "cannot read the lake" in result.err
    assert SECRET not in result.err


def test_credentials_are_not_pickled_with_a_lake(s3):
    storage = Storage(s3.create_lake_uri())
    assert SECRET.encode() not in pickle.dumps(storage)
    assert pickle.loads(pickle.dumps(storage)).uri == storage.uri


@pytest.mark.parametrize(
    "location", ["s3://", "s3://key:hush@desk/lake", "s3://desk/a b", Path("s3://desk/lake")]
)
def test_a_malformed_address_raises_before_any_request(mock_s3, location):
    with pytest.raises(replay.InputError, match="s3://bucket/prefix") as error:
        replay.Lake(location)
    assert "hush" not in str(error.value)
    assert mock_s3.requests == []
