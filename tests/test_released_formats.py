"""Data as release 0.2.0 stored it. Every later release must pass these tests, and on the same files.

msgspec reads a renamed field as its default, with no error. So the tests check the behaviour that depends on
stored values, and also that whatever is written back has every stored key. The lakes are unedited, except
that `location` in each first log entry is `file:///lake/`.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import msgspec
import polars as pl
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from polars.testing import assert_frame_equal

import ingest
import replay
from ingest.backfill import BackfillConfig, Fetched, Series, backfill
from ingest.pipeline import run_pipeline
from replay.times import to_ns
from tests.support.helpers import ALL_TIME, ManualClock, compute_digest, make_bars, read_events

FIXTURES = Path(__file__).parent / "fixtures"
VERSIONS = [
    "14 751bddacd783aeff",
    "16 914151c1f43b7c48",
    "16 914151c1f43b7c48",
    "18 14e50c0864bd4084",
    "19 bd523cc4119034f1",
    "20 cd93556d14678202",
]
WITH_JOURNAL = "22 2c0d99ae859e8ec9"


@pytest.fixture
def released_lake(lake):
    return shutil.copytree(FIXTURES / "format-1", lake)


def compute_digests(lake):
    return [str(replay.Lake(lake, version).stream(**ALL_TIME).digest()) for version in range(len(VERSIONS))]


def read_closes(lake, timeframe, as_of="2024-02-01", **options):
    return replay.Lake(lake).read("bar", as_of=as_of, timeframe=timeframe, **options)["close"].to_list()


def test_every_version_the_tag_and_the_journal_replay_as_they_did(released_lake, cli):
    assert compute_digests(released_lake) == VERSIONS
    assert str(replay.Lake(released_lake, "first-prints").stream(**ALL_TIME).digest()) == VERSIONS[1]
    assert str(compute_digest(released_lake)) == WITH_JOURNAL
    assert cli("replay", "verify", "--lake", released_lake).status == 0


def test_every_kind_keeps_its_values(released_lake):
    expected = {
        "instrument": ("tick_size", 0.01),
        "status": ("state", "halted"),
        "corporate_action": ("ratio", 2),
        "option_adjustment": ("new_root", "A1"),
        "fundamental": ("value", 12.5),
        "trade": ("price", 100.25),
        "bar": ("available_at", to_ns("2024-01-01T01:00")),
        "funding": ("rate", 0.0001),
        "flag": ("check", "invalid"),
        "universe": ("universe", "index"),
    }
    first_events = {event.kind: event for event in reversed(read_events(released_lake))}
    assert {
        kind: (name, getattr(first_events[kind], name)) for kind, (name, _) in expected.items()
    } == expected


def test_revisions_constructed_bars_and_recordings_read_as_they_did(released_lake):
    assert read_closes(released_lake, "1h", "2024-01-01T04:00") == [100, 101, 102, 103]
    assert read_closes(released_lake, "1h") == [100, 101.5, 102, 103, 104, 105]
    assert read_closes(released_lake, "2h", adjust="splits") == [50.75, 51.5, 52.5]
    assert replay.Lake(released_lake).read("trade", as_of="2024-02-01")["trade_id"].to_list() == ["t1"]
    assert [bar.close for bar in read_events(released_lake, as_recorded=True, timeframes="1h")] == [104, 105]


def test_it_takes_new_rows_and_keeps_its_past(released_lake):
    before = read_events(released_lake)
    ingest.append(
        released_lake,
        "bar",
        make_bars([106.0, 107.0], "2024-01-01T06:00"),
        clock=lambda: to_ns("2024-01-01T09:00"),
    )
    assert read_closes(released_lake, "2h") == [101.5, 103, 105, 107]
    assert read_events(released_lake)[: len(before)] == before
    assert compute_digests(released_lake) == VERSIONS


def assert_contains(actual, expected):
    """Assert that `actual` equals `expected`, except that its dictionaries may have additional keys."""
    if not isinstance(expected, dict | list):
        assert actual == expected
    elif isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    else:
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)


# The lake's state


@pytest.fixture
def state_lake(lake):
    """A lake, last written at 2024-03-15T02:30:01, in which no field of the state has its default value."""
    return shutil.copytree(FIXTURES / "format-1-state", lake)


def make_clock(time="2024-03-15T02:31"):
    return ManualClock(to_ns(time))


def read_stored_state(lake):
    """Return the state from the Parquet footers of the newest version, as docs/format.md describes it."""
    footers = (pq.read_metadata(path).metadata for path in DeltaTable(lake).file_uris() if "=_meta" in path)
    [state] = filter(None, (json.loads(footer[b"replay.state"]) for footer in footers))
    return state


def test_commit_preserves_every_stored_state_key(state_lake):
    expected = read_stored_state(state_lake)
    ingest.tag(state_lake, "upgraded", clock=make_clock())
    actual = read_stored_state(state_lake)
    assert actual["version"] == expected.pop("version") + 1
    assert actual["stamped_until"] >= expected.pop("stamped_until")
    assert_contains(actual, expected)


def test_state_lake_has_its_released_digest(state_lake, cli):
    assert str(compute_digest(state_lake)) == "240 cd6ba1eaeb45ff0e"
    assert replay.Lake(state_lake, "released").version == 14
    assert cli("replay", "verify", "--lake", state_lake).status == 0


def test_stored_lag_delays_new_bars_of_its_source(state_lake):
    frame = make_bars([21.0], "2024-03-14T01:00", instrument="LATE:X")
    ingest.append(state_lake, "bar", frame, source="delayed", clock=make_clock())
    times = [bar.available_at for bar in read_events(state_lake, sources="delayed")]
    assert times == [to_ns("2024-03-14T01:15"), to_ns("2024-03-14T02:15")]


def test_stored_calendar_sets_the_availability_of_daily_bars(state_lake):
    ingest.append(
        state_lake, "bar", make_bars([49.0], "2024-03-13T04:00", "1d", "MINE:X"), clock=make_clock()
    )
    [bar] = read_events(state_lake, instruments="MINE:X", timeframes="1d")
    assert bar.available_at == to_ns("2024-03-13T20:00")


def test_stored_checks_and_thresholds_apply_to_new_bars(state_lake):
    """`gap` is disabled, and `stale_bars` is 3."""
    frame = make_bars([5, 5, 5, None, 6], "2024-03-10", instrument="SIM:FLAT")
    ingest.append(state_lake, "bar", frame, clock=make_clock())
    flags = read_events(state_lake, kinds="flag", instruments="SIM:FLAT", timeframes="1h")
    assert [(flag.check, flag.ts) for flag in flags] == [("stale", to_ns("2024-03-10T02:00"))]


def test_pending_bucket_is_constructed_by_the_first_commit_after_its_close(state_lake):
    filters = {"kinds": "bar", "instruments": "SIM:OPEN", "timeframes": "4h"}
    assert read_events(state_lake, **filters) == []
    ingest.append(state_lake, "bar", make_bars([1.0], "2024-03-15"), clock=make_clock("2024-03-15T05:00"))
    assert [(bar.open, bar.close) for bar in read_events(state_lake, **filters)] == [(100, 101)]


def test_stored_universe_definition_applies_to_later_rebalances(state_lake):
    """The definition is `top=1, venue="RANK", type="coin", every="1w"`, and RANK:C is not a coin."""
    clock = make_clock("2024-04-09")
    volumes = {"RANK:A": 50.0, "RANK:B": 9.0, "RANK:C": 99.0}
    frame = pl.concat(
        make_bars([10.0] * 25, "2024-03-15", "1d", name, volume) for name, volume in volumes.items()
    )
    ingest.append(state_lake, "bar", frame, clock=clock)
    memberships = read_events(state_lake, kinds="universe")
    assert [(event.instrument, event.member, event.ts) for event in memberships] == [
        ("RANK:B", True, to_ns("2024-02-05")),
        ("RANK:A", True, to_ns("2024-04-01")),
        ("RANK:B", False, to_ns("2024-04-01")),
    ]


def test_preadjusted_instrument_is_not_adjusted_again(state_lake):
    assert read_closes(state_lake, "1d", "2024-03-15", instruments="SIM:ADJUSTED", adjust="splits") == [
        25,
        26,
    ]


def test_bar_constructed_from_pruned_bars_is_not_rebuilt(state_lake):
    frame = make_bars([9.0], "2024-01-02T03:00", instrument="SIM:OLD")
    ingest.append(state_lake, "bar", frame, clock=make_clock())
    constructed = read_events(state_lake, kinds="bar", instruments="SIM:OLD", timeframes="4h")
    assert [(bar.open, bar.close, bar.parts) for bar in constructed] == [(1, 4, 4)]


def test_backfill_fetches_only_the_range_without_stored_coverage(state_lake):
    requested_spans = []

    class EmptySeries(Series):
        def fetch(self, span, fetcher):
            requested_spans.append(tuple(span))
            return Fetched(list)

    series = EmptySeries(source="vendor", kind="bar", venue="SIM", symbol="FETCHED", timeframe="1d")
    options = ingest.Options(clock=make_clock())
    backfill(state_lake, [series], "2024-03-01", "2024-03-05", BackfillConfig(overlap="0"), options)
    assert requested_spans == [(to_ns("2024-03-03"), to_ns("2024-03-05"))]


# Cursors

CURSORS = FIXTURES / "format-1-cursors"


@pytest.fixture
def cursor_lake(lake):
    return replay.Lake(shutil.copytree(CURSORS / "lake", lake))


@pytest.mark.parametrize("name", ["follower.json", "closes-waiting.json", "closes-held.json"])
def test_cursor_is_saved_with_every_stored_key(name, tmp_path):
    replay.Cursor.load(CURSORS / name).save(tmp_path / name)
    assert_contains(json.loads((tmp_path / name).read_text()), json.loads((CURSORS / name).read_text()))


def test_follower_cursor_resumes_inside_an_instant_without_later_backfills(cursor_lake, lake, cli):
    stream = cursor_lake.resume(replay.Cursor.load(CURSORS / "follower.json"), "2024-01-03")
    assert [(trade.instrument, trade.price) for trade in stream] == [
        ("SIM:B", 10),
        ("SIM:A", 11),
        ("SIM:B", 11),
    ]
    assert str(stream.digest()) == "6 fa2ec349e8f3d82d"
    result = cli("replay", "--lake", lake, "--cursor", CURSORS / "follower.json", "--format", "digest")
    assert (result.status, result.out.strip()) == (0, "3 4b7f78bcd4b2c4ae")


def resume_closes(lake, cursor_name, wait):
    """Return (close time, step time, instruments with bars, missing instruments, event kinds) per step."""
    cursor = replay.Cursor.load(CURSORS / cursor_name)
    stream = lake.resume(cursor, "2024-01-02T18:00", timers=[replay.at("2024-01-02T14:40")])
    return [
        (
            close.time,
            close.available_at,
            list(close.bars),
            close.missing,
            [event.kind for event in close.events],
        )
        for close in stream.closes("1h", wait=wait)
    ]


def parse_time(time):
    return to_ns(f"2024-01-02T{time}")


def test_closes_cursor_resumes_with_a_close_that_was_waiting(cursor_lake):
    """The cursor follows an empty step. It has every field set but `held`, which is empty after a step."""
    assert resume_closes(cursor_lake, "closes-waiting.json", "90m") == [
        (parse_time("14:00"), parse_time("15:30"), ["SIM:A"], ["SIM:B", "SIM:C"], ["funding", "timer"]),
        (parse_time("15:00"), parse_time("16:30"), ["SIM:A", "SIM:B", "SIM:C"], ["XNYS:D"], []),
        (parse_time("16:00"), parse_time("17:30"), ["SIM:A", "SIM:B"], ["XNYS:D"], []),
    ]


def test_closes_cursor_resumes_with_the_events_held_at_the_end_of_its_window(cursor_lake):
    assert resume_closes(cursor_lake, "closes-held.json", "5s") == [
        (
            parse_time("15:00"),
            parse_time("15:00:05"),
            ["SIM:A", "SIM:B", "SIM:C"],
            ["XNYS:D"],
            ["funding", "timer"],
        ),
        (parse_time("16:00"), parse_time("16:00:05"), ["SIM:A", "SIM:B"], ["XNYS:D"], []),
    ]


# The pipeline

PROGRESS_PATH = "output/_progress/stocks_daily.msgpack"


@pytest.fixture
def pipeline_directory(tmp_path):
    """A lake and its pipeline output. A correction of SIM:B has reached silver, but not gold."""
    return shutil.copytree(FIXTURES / "format-1-pipeline", tmp_path / "pipeline")


def run_daily_pipeline(directory, output_name="output", **options):
    lake, output = directory / "lake", directory / output_name
    return run_pipeline(
        lake, "stocks_daily", "2024-01-01", "2024-01-04", out=output, skip_ingest=True, **options
    )


def assert_equals_fresh_output(directory, report):
    expected = run_daily_pipeline(directory, "fresh")
    assert_frame_equal(pl.read_parquet(report.silver), pl.read_parquet(expected.silver))
    for path in [*expected.gold.rglob("*.bin"), *expected.gold.rglob("*.txt")]:
        assert (report.gold / path.relative_to(expected.gold)).read_bytes() == path.read_bytes(), path


def test_pipeline_progress_is_saved_with_every_stored_key(pipeline_directory):
    expected = msgspec.msgpack.decode((pipeline_directory / PROGRESS_PATH).read_bytes())
    assert run_daily_pipeline(pipeline_directory, skip_convert=True).enriched_days == 0
    assert_contains(msgspec.msgpack.decode((pipeline_directory / PROGRESS_PATH).read_bytes()), expected)


def test_pipeline_converts_only_the_corrected_instrument(pipeline_directory):
    report = run_daily_pipeline(pipeline_directory)
    assert (report.enriched_days, report.converted_series) == (0, 1)
    assert_equals_fresh_output(pipeline_directory, report)


def test_pipeline_extends_its_output_with_a_new_day(pipeline_directory):
    frame = make_bars([53.0], "2024-01-04", "1d")
    ingest.append(pipeline_directory / "lake", "bar", frame, clock=make_clock("2024-01-06"))
    report = run_daily_pipeline(pipeline_directory)
    assert report.enriched_days == 1
    assert_equals_fresh_output(pipeline_directory, report)


def test_pipeline_redoes_the_stale_day_of_an_interrupted_run(pipeline_directory):
    (pipeline_directory / "interrupted.msgpack").replace(pipeline_directory / PROGRESS_PATH)
    report = run_daily_pipeline(pipeline_directory)
    assert (report.enriched_days, report.converted_series) == (1, 1)
    assert_equals_fresh_output(pipeline_directory, report)


# Topics

TOPIC_START, TOPIC_END = "2023-01-01", "2024-01-01T05:30"


def load_messages():
    """Return the messages of the `format-1` lake's `SIM:*` stream from TOPIC_START to TOPIC_END."""
    return [
        SimpleNamespace(
            key=message["key"] and message["key"].encode(),
            headers=[(name, value.encode()) for name, value in message["headers"].items()],
            value=message["value"].encode(),
        )
        for message in map(json.loads, (FIXTURES / "format-1-topic.jsonl").read_text().splitlines())
    ]


@pytest.fixture
def released_topic(topic):
    topic.create_topic()
    topic.write_records(load_messages())
    return topic


def test_topic_replays_with_its_released_digest(released_topic):
    subscriber = replay.Topic(released_topic.url)
    assert str(subscriber.stream(TOPIC_START, TOPIC_END).digest()) == VERSIONS[-1]
    with pytest.raises(replay.TopicError, match="2024-01-01T05:30"):
        subscriber.stream(TOPIC_START, "2024-01-02")


def test_publisher_continues_a_released_topic(released_topic, released_lake):
    stream = replay.Lake(released_lake).stream(TOPIC_START, "2024-01-02", instruments="SIM:*")
    assert replay.publish(stream, released_topic.url) == 22
    assert str(replay.Topic(released_topic.url).stream(TOPIC_START, "2024-01-02").digest()) == WITH_JOURNAL


def test_publisher_writes_every_released_message_key(topic, released_lake):
    replay.publish(replay.Lake(released_lake).stream(TOPIC_START, TOPIC_END, instruments="SIM:*"), topic.url)
    # The number of seals between the first and the last depends on timing.
    actual, expected = (
        [
            [record.key, dict(record.headers), json.loads(record.value)]
            for record in [records[0], *(record for record in records if record.key), records[-1]]
        ]
        for records in (topic.read_records(), load_messages())
    )
    assert_contains(actual, expected)
