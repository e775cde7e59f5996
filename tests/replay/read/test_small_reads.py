"""Reads of a few instruments use cached row groups and journal chunks, and must equal the full scan."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import ingest
from replay import Lake
from replay.lake import row_group_cache, unflushed, writer
from replay.lake.verify import verify
from replay.times import HOUR, MINUTE, to_ns
from tests.support.helpers import ManualClock, make_bars
from tests.support.reference_rows import append_rows, make_rename

NAMES = ["SIM:A", "SIM:B", "SIM:C", "SIM:D"]
START = to_ns("2024-01-01")


@pytest.fixture(autouse=True)
def use_small_parts(monkeypatch):
    monkeypatch.setattr(writer, "SLICE_ROWS", 60)
    monkeypatch.setattr(writer, "MIN_ROW_GROUP_ROWS", 25)
    monkeypatch.setattr(unflushed, "CHUNK_ROWS", 6)


def append_bars(lake, **options):
    closes = [None if hour % 11 == 5 else 100 + hour % 7 for hour in range(40)]
    ingest.append(lake, "bar", pl.concat(make_bars(closes, instrument=name) for name in NAMES), **options)


def assert_equal_to_full_scan(reader, kind, as_of):
    for follow_renames in (False, True):
        options = {"as_of": as_of, "follow_renames": follow_renames}
        everything = reader.read(kind, **options)
        for names in (["SIM:A"], ["SIM:B"], ["SIM:D"], ["SIM:A", "SIM:D"]):
            expected = everything.filter(pl.col("instrument").is_in(names))
            assert_frame_equal(reader.read(kind, instruments=names, **options), expected)
            for last in (1, 12):
                is_last = pl.int_range(pl.len(), 0, -1).over("instrument") <= last
                actual = reader.read(kind, instruments=names, last=last, **options)
                assert_frame_equal(actual, expected.filter(is_last))


def test_cached_reads_see_later_corrections_retractions_and_renames(lake):
    append_bars(lake)
    reader = Lake(lake)
    assert reader.read("bar", as_of="now", instruments="SIM:A", last=2)["flags"].list.contains("gap").all()
    assert_equal_to_full_scan(reader, "bar", "now")

    ingest.append(lake, "bar", make_bars([105], "2024-01-02T13:00", volume=3.0), known_at="2024-01-03")
    ingest.append(lake, "bar", make_bars([104], "2024-01-02T15:00", retracted=True), known_at="2024-01-04")
    append_rows(lake, "instrument", make_rename("SIM:B", "SIM:D", "2024-01-02"))
    assert reader.read("bar", as_of="now", instruments="SIM:A", last=1)["volume"].to_list() == [3]
    for as_of in ("2024-01-01T13:30", "2024-01-03", "now"):
        assert_equal_to_full_scan(reader, "bar", as_of)


def test_reads_follow_a_growing_journal_and_its_flush(lake):
    clock = ManualClock(START + 40 * HOUR)
    append_bars(lake, clock=clock)
    reader, prices = Lake(lake), []
    with ingest.Recorder(lake, clock=clock) as recorder:
        for step in range(9):
            clock.now += MINUTE
            # Every third instant has late trades.
            ts = clock.now - (step % 3 == 2) * 90 * 10**9
            prices.append((ts, step + 1.0))
            rows = {"instrument": NAMES, "ts": ts, "trade_id": str(step), "price": step + 1.0, "size": 1.0}
            recorder.record("trade", pl.DataFrame(rows))
            if step == 3:
                recorder.flush()
            actual = reader.read("trade", as_of="now", instruments="SIM:B", last=4)
            assert actual["price"].to_list() == [price for _, price in sorted(prices)[-4:]]
        assert_equal_to_full_scan(reader, "trade", "now")
        assert len(reader.stream(START, "now", kinds="trade").collect()) == 9 * len(NAMES)


def test_changing_a_result_does_not_change_the_next(lake):
    append_bars(lake)
    reader = Lake(lake)
    frame = reader.read("bar", as_of="now", instruments="SIM:A", last=3)
    expected = frame.rows()
    frame[0, "close"], frame[0, "source"] = -1.0, "other"
    frame.drop_in_place("flags")
    assert reader.read("bar", as_of="now", instruments="SIM:A", last=3).rows() == expected


def test_verify_reports_a_deleted_file_whose_rows_are_cached(lake):
    append_bars(lake)
    Lake(lake).read("bar", as_of="now", instruments="SIM:A")
    (path := next(lake.glob("kind=bar/*.parquet"))).unlink()
    assert verify(lake).problems == {f"kind=bar/{path.name}": "missing"}


def test_only_reads_fill_the_cache_and_close_empties_it(lake):
    append_bars(lake)
    with Lake(lake) as reader:

        def count_entries():
            return sum(key[0] is reader.log.storage for key in row_group_cache._CACHE)

        assert list(reader.stream(START, "now", instruments="SIM:A"))
        assert count_entries() == 0
        reader.read("bar", as_of="now", instruments="SIM:A")
        assert count_entries() > 0
    assert count_entries() == 0


@pytest.mark.filterwarnings("ignore::replay.errors.ReplayWarning")
def test_cached_reads_span_files_with_equal_different_and_only_constant_columns(lake):
    for hour, closes, volume in [(0, [1, 2], 5.0), (2, [3, 4], 5.0), (4, [5, 6], 7.0), (6, [6], 7.0)]:
        bars = (make_bars(closes, START + hour * HOUR, instrument=name, volume=volume) for name in NAMES)
        ingest.append(lake, "bar", pl.concat(bars))
    reader = Lake(lake)
    for _ in range(2):
        assert_equal_to_full_scan(reader, "bar", "now")
    assert reader.read("bar", as_of="now", instruments="SIM:B")["volume"].to_list() == [5] * 4 + [7] * 3


def test_corrections_that_arrive_together_are_ordered_by_instrument(lake):
    arrivals = [("SIM:B", 1, 2), ("SIM:A", 1, 3), ("SIM:A", 2, 4), ("SIM:B", 2, 4)]
    bars = (
        make_bars([close], instrument=name, available_at=START + hour * HOUR)
        for name, close, hour in arrivals
    )
    ingest.append(lake, "bar", pl.concat(bars))
    actual = Lake(lake).read("bar", as_of="now")["instrument", "close"].rows()
    assert actual == [("SIM:A", 2), ("SIM:B", 2)]
