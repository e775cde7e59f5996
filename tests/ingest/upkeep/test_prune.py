"""Pruning removes whole facts, and leaves what was derived from them as it is."""

import polars as pl
import pytest

import ingest
import replay
from ingest.upkeep import prune
from replay.times import DAY, HOUR, MINUTE, to_ns
from tests.support.helpers import ManualClock, compute_digest, make_bars, read_events

START = to_ns("2024-01-01")


def make_minute_bars(count, start=START, **columns):
    return make_bars([100 + at % 7 for at in range(count)], start, "1m", **columns)


def read_hourly_bars(lake, **filters):
    return [(event.ts - START) / HOUR for event in read_events(lake, **filters)]


def test_prune_only_previews_without_yes(lake, cli):
    ingest.append(lake, "bar", make_minute_bars(180))
    ingest.aggregate(lake, "1h")
    whole = compute_digest(lake)
    command = ["prune", "--kind", "bar", "--timeframe", "1m", "--before", "2024-01-01T02:00", "--lake", lake]
    preview = cli("ingest", *command)
    assert preview.rows == [
        {
            "kind": "bar",
            "timeframe": "1m",
            "source": "user",
            "events": 120,
            "first_ts": "2024-01-01T00:00:00Z",
            "last_ts": "2024-01-01T01:59:00Z",
        }
    ]
    assert ("nothing was changed" in preview.err, compute_digest(lake)) == (True, whole)
    assert cli("ingest", *command, "--yes").rows == preview.rows
    assert (read_hourly_bars(lake, timeframes="1m")[0], read_hourly_bars(lake, timeframes="1h")) == (
        2,
        [0, 1, 2],
    )
    assert replay.Lake(lake, 1).stream("2024-01-01", "now").digest() == whole
    assert cli("ingest", *command, "--yes").err == "nothing to remove\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--older-than", "1d"], "name the kinds"),
        (["--kind", "bar"], "either --older-than"),
        (["--kind", "bar", "--older-than", "1d", "--before", "now"], "either --older-than"),
        (["--kind", "bar", "--older-than", ""], "not a duration"),
        (["--kind", "corporate_action", "--older-than", "1d"], "cannot be pruned"),
        (["--kind", "trade", "--timeframe", "1m", "--older-than", "1d"], "bars and flags only"),
    ],
)
def test_invalid_arguments_remove_nothing(lake, cli, arguments, message):
    ingest.append(lake, "bar", make_minute_bars(3))
    result = cli("ingest", "prune", *arguments, "--yes", "--lake", lake)
    assert (result.status, message in result.err, len(read_events(lake))) == (1, True, 3)


def test_pruned_bar_loses_its_revisions_and_flags(lake):
    ingest.append(lake, "bar", make_bars([1, None, 3, 4]))
    ingest.append(lake, "bar", make_bars([9]))
    removed = prune(lake, "bar", older_than="2h", apply=True, clock=ManualClock(START + 4 * HOUR)).removed
    assert removed.select("kind", "events").rows() == [("bar", 2), ("flag", 1)]
    assert (read_hourly_bars(lake, kinds="bar"), read_hourly_bars(lake, kinds="flag")) == ([2, 3], [2])


def test_key_revised_by_another_source_is_kept(lake):
    ingest.append(lake, "bar", make_bars([1, 2]), source="a")
    ingest.append(lake, "bar", make_bars([3], START + 2 * HOUR), source="b")
    ingest.append(lake, "bar", make_bars([9], START + HOUR), source="b")
    prune(lake, "bar", before="now", sources="b", apply=True)
    assert replay.Lake(lake).read("bar", as_of="now")["close"].to_list() == [1, 9]
    prune(lake, "bar", before="now", sources="a", apply=True)
    assert [(event.close, event.revision) for event in read_events(lake)] == [(2, 0), (9, 1)]


def test_bars_constructed_from_pruned_inputs_are_not_rebuilt(lake):
    ingest.append(lake, "bar", make_minute_bars(300))
    ingest.aggregate(lake, ["1h"])
    coarse = read_events(lake, timeframes="1h")
    prune(lake, "bar", timeframes="1m", before="2024-01-01T02:30", apply=True)
    assert read_hourly_bars(lake, timeframes="1m")[0] == 2

    ingest.append(lake, "bar", make_bars([555], START + 30 * MINUTE, "1m"))
    ingest.aggregate(lake, ["1h"], extended_hours=True)
    ingest.configure(lake, thresholds={"stale_bars": 20})
    assert (read_events(lake, timeframes="1h"), read_events(lake, kinds="flag")) == (coarse, [])

    ingest.append(lake, "bar", make_bars([103], START + 179 * MINUTE, "1m"))
    assert [(bar.ts, bar.close) for bar in read_events(lake, timeframes="1h") if bar.revision] == [
        (START + 2 * HOUR, 103)
    ]


def test_a_new_timeframe_makes_no_bar_from_half_a_bucket(lake):
    ingest.append(lake, "bar", make_minute_bars(240))
    prune(lake, "bar", before="2024-01-01T01:30", apply=True)
    ingest.aggregate(lake, ["30m", "1h"])
    assert (read_hourly_bars(lake, timeframes="1h"), read_hourly_bars(lake, timeframes="30m")) == (
        [2, 3],
        [1.5, 2, 2.5, 3, 3.5],
    )


def test_pruned_range_raises_no_gap_flag(lake):
    ingest.append(lake, "bar", make_bars([1, 2, None, None, 5, 6, None, 8]), source="a")
    ingest.append(lake, "bar", make_bars([3, 4], START + 2 * HOUR), source="b")
    prune(lake, "bar", sources="b", before="now", apply=True)
    ingest.configure(lake, thresholds={"stale_bars": 20})
    assert read_hourly_bars(lake, kinds="flag") == [5, 7]


def test_a_real_gap_just_before_the_cutoff_stays_flagged(lake):
    ingest.append(lake, "bar", make_bars([1, 2, None, None, 5, 6]))
    prune(lake, "bar", before="2024-01-01T03:00", apply=True)
    ingest.configure(lake, thresholds={"stale_bars": 20})
    assert read_hourly_bars(lake, kinds="flag") == [4]


def test_prune_does_not_affect_derivation_of_later_imports(lake, tmp_path):
    other = make_minute_bars(120, instrument="SIM:B").filter(pl.int_range(pl.len()) != 5)
    for location in (lake, tmp_path / "unpruned"):
        ingest.append(location, "bar", make_minute_bars(180))
        ingest.aggregate(location, "1h")
        if location == lake:
            prune(lake, "bar", timeframes="1m", before="2024-01-01T02:00", apply=True)
        ingest.append(location, "bar", pl.concat([other, make_minute_bars(180)]))
        ingest.aggregate(location, "15m")
    assert compute_digest(lake) == compute_digest(tmp_path / "unpruned")


def test_recorded_trades_of_an_open_bucket_are_kept(lake):
    clock = ManualClock(START)
    ingest.aggregate(lake, "1h", clock=clock)
    with ingest.Recorder(lake, clock=clock) as recorder:

        def trade(minute):
            clock.now = START + minute * MINUTE
            recorder.record("trade", [{"instrument": "SIM:A", "ts": clock.now, "price": 1.0, "size": minute}])

        for minute in (10, 20, 70, 80):
            trade(minute)
        assert prune(lake, "trade", older_than="0", clock=clock).removed["events"].to_list() == [2]
        assert prune(lake, "trade", older_than="0", apply=True, clock=clock).removed["events"].to_list() == [
            2
        ]
        trade(90)
        trade(130)
    assert [bar.volume for bar in read_events(lake, kinds="bar")] == [30, 240]
    assert [event.size for event in read_events(lake, kinds="trade")] == [70, 80, 90, 130]


def test_a_ranked_universe_keeps_its_past_and_its_window(lake):
    clock = ManualClock(START + 200 * DAY)
    frames = [make_bars(range(1, 200), timeframe="1d", instrument=f"SIM:{name}") for name in "AB"]
    ingest.append(lake, "bar", pl.concat(frames), clock=clock)
    ingest.universe(lake, "top", 1, clock=clock)
    members = read_events(lake, kinds="universe")
    prune(lake, "bar", older_than="1d", apply=True, clock=clock)
    assert read_hourly_bars(lake, kinds="bar")[0] == 140 * 24
    ingest.append(lake, "bar", make_bars([1], timeframe="1d", instrument="SIM:C"), clock=clock)
    assert read_events(lake, kinds="universe") == members != []
