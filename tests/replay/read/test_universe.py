from itertools import islice, pairwise

import polars as pl
import pytest

import ingest
from replay import LIVE, Batch, InputError, Lake
from replay.scan.merge import merge_runs
from replay.scan.selection import Selection
from replay.stream.universe import restrict_to_universe
from replay.times import HOUR, to_ns
from tests.support.helpers import ALL_TIME, ManualClock, make_bars, read_events
from tests.support.reference_rows import append_rows, make_listing, make_membership, make_rename, to_tuples

START = to_ns("2024-01-01")


def get_time(hour):
    return f"2024-01-01T{hour:02}:00:00Z"


def list_hours(stream, instrument):
    return [
        (e.available_at - START) // HOUR for e in stream if e.kind == "bar" and e.instrument == instrument
    ]


def list_members(lake, hour):
    return Lake(lake).universe("top", as_of=get_time(hour))["instrument"].to_list()


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    lake = tmp_path_factory.mktemp("index") / "lake"
    ingest.append(lake, "bar", pl.concat(make_bars(range(1, 15), instrument=f"S:{name}") for name in "ABCD"))
    append_rows(
        lake,
        "universe",
        make_membership("S:A", get_time(8)),
        make_membership("S:A", get_time(10), False, available_at=get_time(9)),
        make_membership("S:A", get_time(12)),
        make_membership("S:B", get_time(2), available_at=get_time(5)),
        make_membership("S:B", get_time(7), False),
        make_membership("S:C", get_time(3), available_at=get_time(1)),
        make_membership("S:C", get_time(3), available_at=get_time(6), retracted=True),
        make_membership("S:D", get_time(1), universe="other"),
    )
    append_rows(lake, "instrument", make_listing("S:B", get_time(7), "delisted"))
    return lake


def test_stream_omits_events_between_exit_and_reentry(index):
    assert list_hours(read_events(index, universe="top"), "S:A") == [8, 9, 12, 13, 14]


def test_membership_applies_once_available_and_effective_and_until_retracted(index):
    stream = read_events(index, universe="top")
    assert [list_hours(stream, name) for name in ("S:B", "S:C", "S:D")] == [[5, 6], [3, 4, 5], []]
    for hour in range(1, 14):
        now = [e.instrument for e in stream if e.kind == "bar" and e.available_at == START + hour * HOUR]
        assert list_members(index, hour) == now


def test_stream_includes_its_memberships_and_member_delistings(index):
    stream = read_events(index, universe="top")
    assert [event.universe for event in stream if event.kind == "universe"] == ["top"] * 7
    assert [event.state for event in stream if event.kind == "instrument"] == ["delisted"]


@pytest.mark.parametrize(
    "filters", [{"kinds": "bar"}, {"instruments": "S:C"}, {"revisions": False}, {"start": get_time(9)}]
)
def test_other_filters_do_not_affect_membership(index, filters):
    whole = read_events(index, universe="top")
    assert read_events(index, universe="top", **filters) == [
        event for event in read_events(index, **filters) if event in whole
    ]


@pytest.mark.parametrize("step", [HOUR // 2, HOUR, 5 * HOUR])
def test_batch_boundaries_do_not_affect_membership(index, step):
    snapshot = Lake(index).get_snapshot()

    def split_batches(selection):
        [whole] = merge_runs(snapshot.iter_runs(selection, START, START + 99 * HOUR), START + 99 * HOUR)
        for edges in pairwise(range(START, START + 21 * HOUR, step)):
            yield whole.slice_window(*edges)

    batches = restrict_to_universe(split_batches, snapshot, Selection(universe="top"), START)
    assert [event for batch in batches for event in batch] == read_events(index, universe="top")


def test_resumed_stream_has_the_same_members(index):
    whole = read_events(index, universe="top")
    for count in range(1, len(whole), 2):
        stream = Lake(index).stream(**ALL_TIME, universe="top")
        before = list(islice(stream, count))
        assert before + list(Lake(index).resume(stream.cursor, ALL_TIME["end"])) == whole


def test_memberships_missing_from_the_snapshot_are_read_from_the_stream(lake):
    ingest.append(lake, "bar", make_bars(range(1, 7), instrument="S:A"))
    append_rows(lake, "universe", make_membership("S:B", get_time(0)))
    early = Lake(lake).get_snapshot()
    append_rows(
        lake, "universe", make_membership("S:A", get_time(2)), make_membership("S:A", get_time(5), False)
    )
    late = Lake(lake).get_snapshot()

    def follow_stream(start):
        def iter_source(selection):
            yield Batch({}, start)
            yield from merge_runs(late.iter_runs(selection, start, START + 9 * HOUR), START + 9 * HOUR)

        batches = restrict_to_universe(
            iter_source, early, Selection.from_filters("bar", universe="top"), start, lambda: late
        )
        return list_hours([event for batch in batches for event in batch], "S:A")

    assert follow_stream(START) == [2, 3, 4]
    assert follow_stream(START + 3 * HOUR) == [4]


def test_read_returns_the_full_history_of_current_members(index):
    frame = Lake(index).read("bar", as_of=get_time(5), universe="top")
    assert sorted(frame["instrument"].value_counts().rows()) == [("S:B", 5), ("S:C", 5)]
    assert len(Lake(index).read("bar", as_of=get_time(5), universe="top", instruments="S:[AB]")) == 5
    assert Lake(index).read("bar", as_of=get_time(7), universe="top").is_empty()
    assert to_tuples(Lake(index).latest("bar", as_of=get_time(9), universe="top"), "instrument", "close") == [
        ("S:A", 9)
    ]


def test_future_exit_is_not_listed_among_members(index):
    assert to_tuples(Lake(index).universe("top", as_of=get_time(9)), "instrument", "ts", "member") == [
        ("S:A", get_time(8), True)
    ]


@pytest.mark.parametrize(
    "restated", [[], [make_membership("S:X", get_time(3), False), make_membership("S:Y", get_time(3))]]
)
def test_membership_follows_a_rename_and_not_the_name(lake, restated):
    ingest.append(lake, "bar", make_bars([1, 2, None, None, 50, 51], instrument="S:X"))
    ingest.append(lake, "bar", make_bars([4, 5, 6, 7], get_time(3), instrument="S:Y"))
    append_rows(lake, "instrument", make_rename("S:X", "S:Y", get_time(3)), make_listing("S:X", get_time(4)))
    append_rows(
        lake,
        "universe",
        make_membership("S:X", get_time(0)),
        make_membership("S:Y", get_time(7), False),
        *restated,
    )
    assert [list_members(lake, hour) for hour in (2, 3, 6, 7)] == [["S:X"], ["S:Y"], ["S:Y"], []]
    assert [event.close for event in read_events(lake, universe="top", kinds="bar")] == [1, 2, 4, 5, 6]
    assert Lake(lake).read("bar", as_of=get_time(6), universe="top")["close"].to_list() == [1, 2, 4, 5, 6]


def test_unknown_universe_is_an_error(index):
    with pytest.raises(InputError, match="no universe 'Top'; did you mean 'top'"):
        read_events(index, universe="Top")
    with pytest.raises(InputError, match="no universe 'Top'"):
        Lake(index).universe("Top", as_of="now")


def test_follower_and_replay_apply_recorded_memberships(lake):
    clock = ManualClock(START)
    append_rows(lake, "universe", make_membership("S:B", get_time(0)), clock=clock)
    with ingest.Recorder(lake, clock=clock) as recorder:
        follower = iter(Lake(lake).stream(START, LIVE, kinds="bar", universe="top"))
        seen = [next(follower)]
        for hour in range(1, 7):
            clock.now = START + hour * HOUR
            recorder.record(
                "bar",
                pl.concat(make_bars([1], get_time(hour - 1), instrument=name) for name in ("S:A", "S:B")),
            )
            if hour == 1:
                recorder.record(
                    "universe",
                    [make_membership("S:A", get_time(3)), make_membership("S:A", get_time(5), False)],
                )
            seen += islice(follower, 2 if hour in (3, 4) else 1)
        assert (
            to_tuples(Lake(lake).latest("bar", as_of=get_time(4), universe="top"), "ts")
            == [(get_time(3),)] * 2
        )
    assert list_hours(seen[1:], "S:A") == [3, 4]
    assert seen[1:] == read_events(lake, kinds="bar", universe="top")
    assert seen[1:] == read_events(lake, kinds="bar", universe="top", as_recorded=True)


def test_follower_with_future_start_applies_earlier_memberships(lake):
    clock = ManualClock(START)
    append_rows(lake, "universe", make_membership("S:B", get_time(0)), clock=clock)
    with ingest.Recorder(lake, clock=clock) as recorder:
        follower = iter(Lake(lake).stream(get_time(2), LIVE, kinds="bar", universe="top"))
        next(follower)
        clock.now = START + HOUR
        recorder.record("universe", [make_membership("S:A", get_time(1))])
        clock.now = START + 3 * HOUR
        recorder.record(
            "bar", pl.concat(make_bars([1], get_time(2), instrument=name) for name in ("S:A", "S:B"))
        )
        assert next(follower).instrument == "S:A"
