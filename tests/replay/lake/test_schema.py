"""A commit adds to the Delta schema the columns that the kinds have gained."""

import json
import shutil
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable

import ingest
import replay
from replay.kinds import KINDS
from replay.lake.storage import Storage
from replay.lake.verify import verify
from tests.support.helpers import ALL_TIME, make_bars
from tests.support.s3_server import serve_s3

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format-1"
FUNDING = pl.DataFrame({"instrument": ["SIM:A"], "ts": "2023-06-01", "rate": 0.01, "interval": "8h"})


def read_entry(lake, version):
    return [json.loads(line) for line in (lake / f"_delta_log/{version:020}.json").read_text().splitlines()]


def rewrite_schema(lake, edit):
    """Rewrite the first log entry, as if a release with other columns had created the lake."""
    actions = read_entry(lake, 0)
    metadata = next(action["metaData"] for action in actions if "metaData" in action)
    schema = json.loads(metadata["schemaString"])
    metadata["schemaString"] = json.dumps(schema | {"fields": edit(schema["fields"])})
    (lake / f"_delta_log/{0:020}.json").write_text("\n".join(map(json.dumps, actions)))


def drop_interval(fields):
    return [field for field in fields if field["name"] != "interval"]


def get_digests(lake, version_count):
    return [replay.Lake(lake, version).stream(**ALL_TIME).digest() for version in range(version_count)]


def scan_intervals(lake):
    table = pl.scan_delta(str(lake), storage_options={"allow_http": "true"} if "://" in str(lake) else None)
    return table.filter(kind="funding", rate=0.01).select("interval").collect().to_series().to_list()


@pytest.fixture
def old_lake(lake):
    shutil.copytree(FIXTURE, lake)
    rewrite_schema(lake, drop_interval)
    assert "interval" not in pl.scan_delta(str(lake)).collect_schema()
    return lake


def test_the_next_commit_adds_the_column_in_its_own_entry(old_lake):
    version_count = replay.Lake(old_lake).version + 1
    digests = get_digests(old_lake, version_count)
    ingest.append(old_lake, "funding", FUNDING)

    entry = read_entry(old_lake, version_count)
    assert any("metaData" in action for action in entry)
    assert any("_meta/state-" in action.get("add", {}).get("path", "") for action in entry)
    assert "configure columns" not in replay.Lake(old_lake).versions()["action"]
    assert scan_intervals(old_lake) == ["8h"]
    assert get_digests(old_lake, version_count) == digests
    assert verify(old_lake).problems == {}


def test_a_checkpoint_keeps_the_column_and_the_table_properties(old_lake):
    metadata = DeltaTable(old_lake).metadata()
    ingest.append(old_lake, "funding", FUNDING)
    while not list(old_lake.glob("_delta_log/*.checkpoint.parquet")):
        version = ingest.append(
            old_lake, "bar", make_bars([1], instrument=f"SIM:{replay.Lake(old_lake).version}")
        ).version

    assert not any("metaData" in action for action in read_entry(old_lake, version))
    checkpoint = pl.read_parquet(next(old_lake.glob("_delta_log/*.checkpoint.parquet")))
    stored = checkpoint["metaData"].drop_nulls().item()
    assert ('"interval"' in stored["schemaString"], stored["id"]) == (True, metadata.id)
    assert DeltaTable(old_lake).metadata().configuration == metadata.configuration
    assert scan_intervals(old_lake) == ["8h"]
    assert verify(old_lake).problems == {}


def test_a_commit_that_removes_data_files_adds_the_column_first(lake, cli):
    ingest.append(lake, "bar", make_bars([1, 2]))
    ingest.append(lake, "bar", make_bars([3], instrument="SIM:B"))
    rewrite_schema(lake, drop_interval)
    assert cli("ingest", "undo", 1, "--lake", lake).status == 0

    assert replay.Lake(lake).versions()["action"].to_list()[2:] == ["configure columns", "undo 1"]
    digests = get_digests(lake, 4)
    assert digests[2:] == [digests[1], digests[0]]
    assert "interval" in pl.scan_delta(str(lake)).collect_schema()
    assert verify(lake).problems == {}


def test_a_catalog_in_two_files_is_kept(lake, monkeypatch):
    monkeypatch.setattr("replay.lake.log._MAX_RECENT_SERIES", 2)
    ingest.append(lake, "bar", pl.concat(make_bars([1], instrument=f"SIM:{name}") for name in "ABC"))
    rewrite_schema(lake, drop_interval)
    ingest.append(lake, "funding", FUNDING)
    assert replay.Lake(lake).read("bar", as_of="now", instruments="SIM:C")["close"].to_list() == [1]
    assert verify(lake).problems == {}


def test_the_column_is_added_on_s3(lake, monkeypatch):
    ingest.append(lake, "bar", make_bars([1, 2]))
    rewrite_schema(lake, drop_interval)
    with serve_s3(monkeypatch) as s3:
        uri = s3.create_lake_uri()
        for file in Storage(lake).list_files():
            Storage(uri).write(file.path, pa.py_buffer((lake / file.path).read_bytes()))
        assert ingest.append(uri, "funding", FUNDING).version == 1
        assert scan_intervals(uri) == ["8h"]
        assert get_digests(uri, 1) == get_digests(lake, 1)
        assert verify(uri).problems == {}


def test_a_column_of_a_later_release_stays(old_lake):
    rewrite_schema(old_lake, lambda fields: [*fields, fields[-1] | {"name": "later"}])
    ingest.append(old_lake, "funding", FUNDING)
    assert {"later", "interval"} <= set(pl.scan_delta(str(old_lake)).collect_schema())


def test_a_type_clash_names_the_column_and_commits_nothing(old_lake):
    rewrite_schema(old_lake, lambda fields: [*fields, fields[-1] | {"name": "interval", "type": "long"}])
    version = replay.Lake(old_lake).version
    message = "column 'interval' has the type string in the kind funding, but long in the lake"
    with pytest.raises(replay.LakeError, match=message):
        ingest.append(old_lake, "funding", FUNDING)
    assert replay.Lake(old_lake).version == version


def test_a_lake_with_an_unknown_kind_asks_for_an_upgrade(old_lake, monkeypatch):
    monkeypatch.delitem(KINDS, "fundamental")
    with pytest.raises(replay.LakeError, match="unknown kind 'fundamental'; upgrade pit-replay"):
        replay.Lake(old_lake)


def test_a_file_with_an_unknown_column_asks_for_an_upgrade(lake, monkeypatch):
    ingest.append(lake, "funding", FUNDING)
    monkeypatch.delitem(KINDS["funding"].fields, "interval")
    with pytest.raises(replay.LakeError, match="unknown column 'interval'; upgrade pit-replay"):
        list(replay.Lake(lake).stream(**ALL_TIME))
