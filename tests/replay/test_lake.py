import gc
import os
from datetime import UTC, date, datetime
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest

import ingest
import replay
from ingest.transaction import compaction
from replay import InputError, LakeError
from replay.times import to_ns
from tests.support.helpers import ALL_TIME, compute_digest, make_bars, read_events


def test_overlapping_imports_store_each_bar_once(lake):
    bars = make_bars(range(1, 16), timeframe="1d")
    ingest.append(lake, "bar", bars[:10])
    report = ingest.append(lake, "bar", bars[4:])
    assert (report.added["bar"], report.counts["already stored"]) == (5, 6)
    assert [bar.close for bar in read_events(lake)] == list(range(1, 16))


@pytest.mark.slow
def test_memory_and_open_files_do_not_grow_with_the_file_count(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "auto_compact", lambda transaction: None)
    monkeypatch.setattr("replay.lake.writer.SLICE_ROWS", 20)
    monkeypatch.setattr("replay.lake.writer.SLICES_PER_FILE", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("replay.scan.merge.MAX_RUNS_PER_BATCH", 16)

    def measure_peaks(files):
        lake, frame = (
            tmp_path / str(files),
            make_bars([100 + index % 7 for index in range(files * 10)], "2010-01-01"),
        )
        ingest.append(lake, "bar", frame)
        ingest.append(lake, "funding", frame.select("instrument", "ts", rate="close"))
        assert len(list(lake.glob("kind=[bf]*/*"))) == files
        gc.collect()
        before = pa.total_allocated_bytes()
        samples = [
            (pa.total_allocated_bytes() - before, len(list(Path("/dev/fd").iterdir())))
            for _ in replay.Lake(lake).stream(**ALL_TIME).batches()
        ]
        return map(max, zip(*samples, strict=True))

    (few_bytes, few_files), (many_bytes, many_files) = measure_peaks(50), measure_peaks(5_000)
    assert many_bytes < few_bytes + 2**20
    assert many_files <= few_files + 3


def test_small_and_overlapping_files_are_merged_automatically(lake, monkeypatch):
    monkeypatch.setattr(compaction, "_SMALL_ROWS", 20)
    for index in range(17):
        ingest.append(lake, "bar", make_bars([1], to_ns("2024-01-01") + index * 3600 * 10**9))
        ingest.append(
            lake,
            "funding",
            make_bars(range(30), instrument=f"X:{index}").select("instrument", "ts", rate="close"),
        )
    files = replay.Lake(lake).get_snapshot().base.files
    assert {
        partition.kind.name: len(group) for partition, group in files.items() if partition.kind.name != "flag"
    } == {
        "bar": 3,
        "funding": 3,
    }
    assert compute_digest(lake, kinds=["bar", "funding"]).count == 17 * 31


def test_polars_opens_the_lake_as_a_delta_table(lake):
    ingest.append(lake, "bar", make_bars([1, None, 3]))
    table = pl.scan_delta(str(lake)).select("kind", "close", "check").collect()
    assert sorted(table.rows(), key=str) == [
        ("bar", 1, None),
        ("bar", 3, None),
        ("flag", None, "gap"),
        ("flag", None, "gap"),
    ]


@pytest.mark.parametrize("damage", ["delete", "truncate", "flip a page", "flip the footer"])
def test_a_damaged_file_is_a_named_error(lake, damage):
    ingest.append(lake, "bar", make_bars([100 + index / 100 for index in range(2000)]))
    (file,) = lake.glob("kind=bar/*")
    content = bytearray(file.read_bytes())
    content[{"flip a page": len(content) // 2, "flip the footer": -40}.get(damage, 0)] ^= 1
    file.unlink() if damage == "delete" else file.write_bytes(
        content[:-9] if damage == "truncate" else content
    )
    with pytest.raises(LakeError, match=file.name):
        read_events(lake)


def test_an_emptied_log_file_raises_lake_error(lake):
    for day in ("01", "02", "03"):
        ingest.append(lake, "bar", make_bars([1], f"2024-01-{day}", "1d"))
    (lake / "_delta_log" / f"{1:020}.json").write_text("")
    with pytest.raises(LakeError, match="damaged"):
        replay.Lake(lake)


def test_a_newer_format_raises_lake_error(lake, monkeypatch):
    ingest.append(lake, "bar", make_bars([1]))
    monkeypatch.setattr("replay.lake.state.FORMAT_VERSION", 0)
    with pytest.raises(LakeError, match="upgrade"):
        replay.Lake(lake)


def test_many_series_keep_their_catalog_out_of_small_commits(lake):
    names = [f"X:{index}" for index in range(5_000)]
    ingest.append(lake, "funding", pl.DataFrame({"instrument": names, "ts": "2024-01-01", "rate": 0.1}))
    ingest.append(lake, "funding", pl.DataFrame({"instrument": ["X:new"], "ts": "2024-01-01", "rate": 0.1}))
    assert len(list(lake.glob("kind=_meta/catalog-*"))) == 1
    assert len(read_events(lake, instruments=["X:new", "X:4999"])) == 2


def test_an_open_lake_sees_new_versions_and_a_stream_keeps_its_own(lake):
    ingest.append(lake, "bar", make_bars([1]))
    reader = replay.Lake(lake)
    stream = reader.stream(**ALL_TIME)
    ingest.append(lake, "bar", make_bars([1, 2]))
    assert (len(list(stream)), len(list(reader.stream(**ALL_TIME)))) == (1, 2)
    assert reader.versions().select("version", "action", "events").rows() == [
        (0, "append bar", 1),
        (1, "append bar", 2),
    ]
    with pytest.raises(LakeError, match="no version 7"):
        replay.Lake(lake, version=7)


@pytest.mark.parametrize(
    "time",
    [
        "2024-01-01",
        "2024-01-01T01:00+01:00",
        "2024-01-01 00:00:00z",
        date(2024, 1, 1),
        datetime(2024, 1, 1, tzinfo=UTC),
        1704067200 * 10**9,
    ],
)
def test_each_time_format_parses_to_the_same_instant(time):
    assert to_ns(time) == 1704067200 * 10**9


@pytest.mark.parametrize(
    ("time", "cause"),
    [
        (datetime.fromisoformat("2024-01-01T00:00"), "naive"),
        (1704067200, "seconds"),
        (1704067200000, "milliseconds"),
        ("01/02/2024", "ISO 8601"),
        (None, "ISO 8601"),
    ],
)
def test_ambiguous_times_raise_input_error(time, cause):
    with pytest.raises(InputError, match=cause):
        to_ns(time)
