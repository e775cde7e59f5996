import polars as pl
import pytest

import ingest
from replay import Lake, ReplayWarning
from replay.times import HOUR, to_ns
from tests.support.helpers import ManualClock, make_bars
from tests.support.reference_rows import append_rows, make_dividend, to_tuples


def test_last_returns_the_requested_count_or_warns(lake, recwarn):
    ingest.append(lake, "bar", make_bars([None if hour % 7 == 3 else hour + 1 for hour in range(300)]))
    ingest.append(lake, "bar", make_bars([1, 2], start="2024-02-01", instrument="SIM:LATER"))
    frame = Lake(lake).read("bar", as_of="2024-01-20", last=144)
    assert (len(frame), frame["close"][-1], len(recwarn)) == (144, 300, 0)

    assert len(Lake(lake).read("bar", as_of="2024-01-02", last=144)) == 21
    assert str(recwarn.pop(ReplayWarning).message) == (
        "asked for the last 144 of each bar series, but there are only 21 of 'SIM:A 1h'"
    )
    assert Lake(lake).read("bar", as_of="2024-01-02", last=144, instruments="SIM:LATER").is_empty()
    assert str(recwarn.pop(ReplayWarning).message).endswith("only 0 of 'SIM:LATER'")


def test_reads_in_a_loop_warn_once_at_the_callers_line(lake):
    ingest.append(lake, "bar", make_bars([1, 2, 3]))
    stream = Lake(lake).stream("2024-01-01", "now")
    with pytest.warns(ReplayWarning) as caught:
        assert [len(stream.read("bar", last=50)) for _ in stream] == [1, 2, 3]
    assert [warning.filename for warning in caught] == [__file__]


def test_command_prints_a_warning_as_one_line(lake, cli):
    ingest.append(lake, "bar", make_bars([1]))
    result = cli("replay", "read", "bar", "--as-of", "now", "--last", 2, "--lake", lake)
    assert (
        result.err == "replay: asked for the last 2 of each bar series, but there are only 1 of 'SIM:A 1h'\n"
    )


def test_stream_read_uses_the_stream_clock(lake):
    ingest.append(lake, "bar", make_bars([1, 2, 3, 4]))
    stream = Lake(lake).stream("2024-01-01T01:00", "2024-01-02")
    assert [stream.read("bar", last=2)["close"].to_list() for _ in stream.closes("1h")] == [
        [1, 2],
        [2, 3],
        [3, 4],
    ]


def test_last_opens_only_the_required_files(lake):
    ingest.append(lake, "bar", make_bars([5], start="2020-01-01", instrument="SIM:GONE"))
    for month in (1, 2, 3, 4):
        ingest.append(lake, "bar", make_bars(range(1, 25), start=f"2024-0{month}-01"))
    snapshot = Lake(lake).get_snapshot()
    for partition, files in snapshot.base.files.items():
        for file in files:
            if partition.kind.name == "bar" and file.last_instrument == "SIM:A" and file != files[-2]:
                (lake / file.path).unlink()
    assert to_tuples(Lake(lake).latest("bar", as_of="2024-03-02"), "instrument", "close") == [
        ("SIM:GONE", 5),
        ("SIM:A", 24),
    ]
    assert len(Lake(lake).read("bar", as_of="2024-03-02", instruments="SIM:A", last=24)) == 24


def test_latest_returns_each_metric_and_skips_retractions(lake):
    figures = [("eps", "2023-12-31", 1.0), ("eps", "2024-03-31", 2.0), ("sales", "2023-12-31", 9.0)]
    rows = [
        {
            "instrument": "US:A",
            "metric": metric,
            "unit": "USD",
            "ts": end,
            "value": value,
            "announced": "2024-05-01",
        }
        for metric, end, value in figures
    ]
    append_rows(lake, "fundamental", *rows)
    append_rows(
        lake,
        "corporate_action",
        make_dividend("US:A", "2024-02-01", 1),
        make_dividend("US:A", "2024-05-01", 2),
    )
    append_rows(
        lake,
        "corporate_action",
        make_dividend("US:A", "2024-05-01", 2, retracted=True),
        known_at="2024-06-01",
    )
    assert to_tuples(Lake(lake).latest("fundamental", as_of="now"), "metric", "value") == [
        ("sales", 9),
        ("eps", 2),
    ]
    amounts = [
        Lake(lake).latest("corporate_action", as_of=day)["amount"] for day in ("2024-05-15", "2024-06-15")
    ]
    assert pl.concat(amounts).to_list() == [2, 1]


def test_unflushed_events_are_included(lake):
    clock = ManualClock(to_ns("2024-01-01T02:00"))
    ingest.append(lake, "bar", make_bars([1, 2]), clock=clock)
    with ingest.Recorder(lake, clock=clock) as recorder:
        clock.now += 2 * HOUR
        recorder.record("bar", make_bars([4], "2024-01-01T03:00"))
        assert Lake(lake).read("bar", as_of="now", last=2)["close"].to_list() == [2, 4]
        assert Lake(lake).gaps(as_of="now")["missing"].to_list() == [1]
        assert Lake(lake).stats(as_of="now").filter(kind="bar")["count"].sum() == 3
        assert Lake(lake).sql("select sum(close) from bar", as_of="now").item() == 7
