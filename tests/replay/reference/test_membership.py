from random import Random

import pytest

import replay
from replay.reference.membership import MembershipTracker
from replay.times import DAY, to_ns
from tests.support.reference_rows import append_rows, make_membership, make_rename


@pytest.mark.parametrize("tickers", ["ABC", "CBA"])
@pytest.mark.parametrize("is_next_holder_a_member", [True, False])
def test_exit_under_a_reused_symbol_ends_one_membership(lake, tickers, is_next_holder_a_member):
    """The exit is the new holder's if that is a member. Otherwise the list has kept a former symbol."""
    reused, renamed, other = (f"SIM:{ticker}" for ticker in tickers)
    append_rows(
        lake,
        "instrument",
        make_rename(reused, renamed, "2024-01-04"),
        make_rename(other, reused, "2024-01-04"),
    )
    members = [reused, other] if is_next_holder_a_member else [reused]
    entries = [make_membership(symbol, "2024-01-01") for symbol in members]
    append_rows(lake, "universe", *entries, make_membership(reused, "2024-01-06", False))
    actual = replay.Lake(lake).universe("top", as_of="2024-01-07")["instrument"].to_list()
    assert actual == ([renamed] if is_next_holder_a_member else [])


@pytest.mark.parametrize("seed", range(3))
def test_advancing_tracker_equals_one_built_at_each_time(lake, seed):
    """Daily snapshots, with late and revised rows and a rename, are applied one instant at a time."""
    random, start = Random(seed), to_ns("2024-01-01")
    rows = [
        make_membership(f"SIM:{ticker}", start + day * DAY, random.random() < 0.6, announced=announced)
        for day in range(12)
        for ticker in "ABC"
        for delay in random.choice([[0], [0], [0], [3], [0, 2]])
        for announced in [start + (day + delay) * DAY + 1]
    ]
    append_rows(lake, "universe", *rows)
    append_rows(lake, "instrument", make_rename("SIM:A", "SIM:B", "2024-01-06"))
    snapshot = replay.Lake(lake).get_snapshot()
    tracker, members = MembershipTracker.from_snapshot(snapshot, "top", start), set()
    for time in range(start + 1, start + 16 * DAY, DAY):
        for change in tracker.advance_to(time):
            assert change.member == (change.instrument not in members)
            members ^= {change.instrument}
        assert tracker.members == MembershipTracker.from_snapshot(snapshot, "top", time).members
        assert members == tracker.members.keys()
