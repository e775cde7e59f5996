"""Ranked universes, by example and against the rule written out in plain Python."""

import random
import statistics
from datetime import UTC, datetime

import polars as pl
import pytest

import ingest
import replay
from replay.times import DAY, HOUR, to_ns, to_text
from tests.support.helpers import compute_digest, make_bars, read_events

START = to_ns("2024-01-01")
END = to_ns("2024-06-20")


def make_clock(time):
    return lambda: to_ns(time)


def append_daily_bars(lake, volumes, days=100, start="2024-01-01", **options):
    """Append flat bars at a price of 1. A volume is one number, or one for each day."""
    frames = [
        make_bars(
            [1.0] * days, start, "1d", name, pl.Series(each, dtype=pl.Float64) if type(each) is list else each
        )
        for name, each in volumes.items()
    ]
    return ingest.append(lake, "bar", pl.concat(frames), **options)


def read_changes(lake):
    return [
        (to_text(event.ts)[5:10], event.instrument.partition(":")[2], event.member, event.rank, event.reason)
        for event in read_events(lake, kinds="universe")
    ]


def append_listing(lake, instrument, ts, state, **fields):
    ingest.append(
        lake, "instrument", pl.DataFrame([{"instrument": instrument, "ts": ts, "state": state, **fields}])
    )


def test_the_most_liquid_enter_at_the_month_start_and_leave_when_they_stop_trading(lake, cli):
    append_daily_bars(lake, {"SIM:A": 5.0, "SIM:B": 9.0, "SIM:C": 5.0}, days=45)
    assert cli("ingest", "universe", "top", "--top", 2, "--lake", lake).status == 0
    assert read_changes(lake) == [
        ("02-01", "A", True, 2, "rank"),
        ("02-01", "B", True, 1, "rank"),
        ("03-01", "A", False, None, "ineligible"),
        ("03-01", "B", False, None, "ineligible"),
    ]
    assert all(event.available_at == event.ts for event in read_events(lake, kinds="universe"))
    assert ingest.universe(lake, "top", 2).version is None


def test_a_member_is_kept_while_it_ranks_within_the_buffer(lake):
    fading = [100.0] * 31 + [6.5] * 29 + [5.5] * 40
    append_daily_bars(lake, {"SIM:F": fading} | {f"SIM:S{n}": float(n) for n in range(5, 11)})
    ingest.universe(lake, "top", 4, clock=make_clock("2024-04-05"))
    assert read_changes(lake)[4:] == [("04-01", "F", False, 6, "rank"), ("04-01", "S7", True, 4, "rank")]


def test_new_bars_update_universe_but_corrections_keep_past_memberships(lake):
    ingest.universe(lake, "top", 1, clock=make_clock("2024-01-01"))
    append_daily_bars(lake, {"SIM:A": 5.0, "SIM:B": 9.0}, days=31, clock=make_clock("2024-02-01T01:00"))
    append_daily_bars(lake, {"SIM:B": 1.0}, days=31, known_at="2024-02-02", clock=make_clock("2024-02-02"))
    assert read_changes(lake) == [("02-01", "B", True, 1, "rank")]


def test_due_rebalance_runs_with_the_next_commit(lake):
    append_daily_bars(lake, {"SIM:A": 5.0}, days=30, clock=make_clock("2024-01-31"))
    ingest.universe(lake, "top", 1, clock=make_clock("2024-01-31T01:00"))
    assert read_changes(lake) == []
    status = pl.DataFrame({"instrument": "SIM:A", "ts": ["2024-02-02"], "state": "halted"})
    ingest.append(lake, "status", status, clock=make_clock("2024-02-03"))
    assert read_changes(lake) == [("02-01", "A", True, 1, "rank")]


def test_a_delisting_ends_membership_at_its_own_time(lake):
    append_daily_bars(lake, {"SIM:A": 5.0, "SIM:B": 9.0}, days=70)
    append_listing(lake, "SIM:B", "2024-02-27", "delisted", announced="2024-01-20")
    ingest.universe(lake, "top", 1, clock=make_clock("2024-03-05"))
    assert read_changes(lake)[1:] == [
        ("02-27", "B", False, None, "delisted"),
        ("03-01", "A", True, 1, "rank"),
    ]
    members = [
        replay.Lake(lake).universe("top", as_of=day)["instrument"].to_list()
        for day in ("2024-02-26", "2024-02-27")
    ]
    assert members == [["SIM:B"], []]


def test_membership_and_history_follow_a_rename_and_not_a_reused_ticker(lake):
    append_daily_bars(lake, {"SIM:X": 9.0}, days=45)
    append_daily_bars(lake, {"SIM:Y": 9.0, "SIM:X": 99.0}, days=20, start="2024-02-15")
    append_daily_bars(lake, {"SIM:A": 5.0}, days=65)
    append_listing(lake, "SIM:Y", "2024-02-15", "renamed", previous_id="SIM:X")
    ingest.universe(lake, "top", 1, clock=make_clock("2024-03-05"))
    assert read_changes(lake) == [
        ("02-01", "X", True, 1, "rank"),
        ("02-15", "X", False, None, "renamed"),
        ("02-15", "Y", True, None, "renamed"),
    ]
    assert replay.Lake(lake).universe("top", as_of="2024-02-16")["instrument"].to_list() == ["SIM:Y"]


def test_ranking_filters_by_venue_and_type_and_counts_sessions(lake):
    days = pl.date_range(pl.date(2023, 12, 26), pl.date(2024, 1, 31), eager=True)
    days = days.filter(days.dt.weekday() < 6)
    for name, volume, type in (("XNAS:A", 1, "stock"), ("XNAS:E", 2, "etf"), ("XNYS:B", 3, "stock")):
        ingest.append(
            lake,
            "bar",
            make_bars([1.0] * len(days), timeframe="1d", instrument=name, volume=volume).with_columns(
                ts=days
            ),
        )
        append_listing(lake, name, "2023-12-26", "changed", type=type)
    ingest.universe(lake, "top", 5, venue="XNAS", type="stock", clock=make_clock("2024-02-05"))
    [event] = read_events(lake, kinds="universe")
    assert (event.instrument, to_text(event.ts)) == ("XNAS:A", "2024-02-01T05:00:00Z")


def test_finer_bars_and_trades_add_up_to_days_and_quote_volume_comes_first(lake):
    ingest.append(lake, "bar", make_bars([2.0] * 24 * 31, instrument="SIM:HOURS", volume=1.0))
    ingest.append(
        lake, "bar", make_bars([9.0] * 31, timeframe="1d", instrument="SIM:HOURS", volume=5.0).head(3)
    )
    ingest.append(
        lake, "bar", make_bars([9.0] * 31, timeframe="1d", instrument="SIM:QUOTED", quote_volume=47.0)
    )
    times = [START + step * 12 * HOUR for step in range(62)]
    ingest.append(
        lake, "trade", pl.DataFrame({"instrument": "SIM:TRADES", "ts": times, "price": 7.0, "size": 3.5})
    )
    ingest.universe(lake, "top", 3, every="1w", clock=make_clock("2024-02-06"))
    assert [(day, name, rank) for day, name, _, rank, _ in read_changes(lake)] == [
        ("02-05", "HOURS", 2),
        ("02-05", "QUOTED", 3),
        ("02-05", "TRADES", 1),
    ]


def test_defining_a_name_again_rebuilds_it_and_leaves_other_universes(lake):
    append_daily_bars(lake, {"SIM:A": 5.0, "SIM:B": 9.0})
    for name, top in (("one", 2), ("two", 2), ("one", 1)):
        ingest.universe(lake, name, top, clock=make_clock("2024-02-05"))
    members = [(event.universe, event.instrument) for event in read_events(lake, kinds="universe")]
    assert sorted(members) == [("one", "SIM:B"), ("two", "SIM:A"), ("two", "SIM:B")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["top", "--top", "0"], "--top is a count from 1"),
        (["", "--top", "1"], "cannot name a universe"),
        (["top", "--top", "1", "--every", "1h"], "--every is a number of days"),
        (["top", "--top", "1", "--venue", "SIN"], "did you mean 'SIM'"),
        (["top", "--top", "1", "--type", "stock"], "gives the type 'stock'"),
        (["index", "--top", "1"], "'index' was imported"),
    ],
)
def test_invalid_definition_fails(lake, cli, arguments, message):
    append_daily_bars(lake, {"SIM:A": 5.0})
    ingest.append(
        lake,
        "universe",
        pl.DataFrame({"instrument": "SIM:A", "ts": [START], "universe": "index", "member": True}),
    )
    result = cli("ingest", "universe", *arguments, "--lake", lake)
    assert result.status == 1
    assert message in result.err
    assert replay.Lake(lake).version == 1


def generate_market(seed):
    """Return daily bars with gaps, late prints, revisions and ties, and some delistings."""
    rng, prints, delistings = random.Random(seed), [], []
    for number in range(12):
        name, level, presence = f"SIM:S{number}", rng.randint(1, 6), rng.choice([0.65, 0.9, 1])
        for day in range(rng.choice([0, 0, 1, 2, 25, 50]), rng.choice([90, 170, 170])):
            level = rng.randint(1, 6) if rng.random() < 0.03 else level
            known = START + (day + 1 + (rng.randint(1, 40) if rng.random() < 0.1 else 0)) * DAY
            for revision in range((rng.random() < presence) * rng.choice([1] * 9 + [2])):
                prints.append((name, START + day * DAY, known + revision * 9 * DAY, level + 7.0 * revision))
        if rng.random() < 0.3:
            ts = START + rng.randint(35, 150) * DAY
            delistings.append((name, ts, ts + rng.randint(-20, 20) * DAY))
    return [row for row in prints if row[2] <= END], delistings


def rank_model_instruments(prints, delistings, now):
    known = {(name, ts): volume for name, ts, time, volume in prints if time <= now}
    delisted = {name for name, *times in delistings if max(times) <= now}
    medians = {}
    for name in {name for name, ts in known if ts <= now - 30 * DAY} - delisted:
        window = [volume for (own, ts), volume in known.items() if own == name and ts >= now - 30 * DAY]
        if len(window) >= 20:
            medians[name] = statistics.median(window)
    return sorted(medians, key=lambda name: (-medians[name], name))


def compute_model_memberships(prints, delistings, top):
    rebalances = [to_ns(datetime(2024, month, 1, tzinfo=UTC)) for month in range(1, 7)]
    members, history = set(), []
    for now in sorted({*rebalances, *(max(times) for _, *times in delistings if max(times) <= END)}):
        after = members - {name for name, *times in delistings if max(times) <= now}
        order = rank_model_instruments(prints, delistings, now) if now in rebalances else []
        if now in rebalances:
            after &= set(order[: int(1.3 * top)])
            after |= set([name for name in order if name not in after][: top - len(after)])
        for name in sorted(members ^ after):
            history.append((now, name, name in after, order.index(name) + 1 if name in order else None))
        members = after
    return history


def store_market(lake, prints, delistings, now=END):
    if prints:
        frame = pl.DataFrame(prints, ["instrument", "ts", "available_at", "volume"], orient="row")
        prices = dict.fromkeys(["open", "high", "low", "close"], 1.0)
        ingest.append(lake, "bar", frame.with_columns(**prices), timeframe="1d", clock=lambda: now)
    if delistings:
        frame = pl.DataFrame(delistings, ["instrument", "ts", "available_at"], orient="row")
        ingest.append(lake, "instrument", frame.with_columns(state=pl.lit("delisted")), clock=lambda: now)


def define_ranked_universe(lake, now=END):
    ingest.configure(
        lake, disable=["invalid", "gap", "outlier", "bad_print", "stale", "downtime"], clock=lambda: now
    )
    ingest.universe(lake, "top", 4, clock=lambda: now)
    return lake


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_ingest_gives_the_models_memberships_and_none_depends_on_the_future(tmp_path, seed):
    (prints, delistings), rng = generate_market(seed), random.Random(seed)
    whole = tmp_path / "whole"
    store_market(whole, prints, delistings)
    ingest.universe(whole, "top", 4, clock=lambda: END)
    history = [(e.available_at, e.instrument, e.member, e.rank) for e in read_events(whole, kinds="universe")]
    assert history == compute_model_memberships(prints, delistings, 4)
    assert len(history) > 6

    shuffled = define_ranked_universe(tmp_path / "shuffled")
    pieces = [
        ([], delistings),
        *(([row for row in prints if row[1] // (45 * DAY) % 3 == n], []) for n in range(3)),
    ]
    for piece in [*rng.sample(pieces, 4), (rng.sample(prints, 50), [])]:
        store_market(shuffled, *piece)
    assert compute_digest(shuffled, kinds="universe") == compute_digest(whole, kinds="universe")

    cut = rng.choice(history[4:])[0]
    truncated = define_ranked_universe(tmp_path / "truncated", cut)
    store_market(truncated, *([row for row in rows if row[2] <= cut] for rows in (prints, delistings)), cut)
    assert compute_digest(truncated, kinds="universe", end=cut) == compute_digest(
        whole, kinds="universe", end=cut
    )


def test_backfill_revises_recorded_rebalance_through_the_journal(lake):
    append_daily_bars(lake, {"SIM:A": 5.0, "SIM:B": 9.0}, days=30, clock=make_clock("2024-01-31"))
    ingest.universe(lake, "top", 1, clock=make_clock("2024-01-31"))
    now = to_ns("2024-01-31T01:00")
    with ingest.Recorder(lake, clock=lambda: now) as recorder:
        for name in ("SIM:A", "SIM:B"):
            recorder.record("status", [{"instrument": name, "ts": now, "state": "open"}])
        now = to_ns("2024-02-01T00:00:01")
        recorder.seal()
        assert read_changes(lake) == [("02-01", "B", True, 1, "rank")]
        recorder.record("instrument", [{"instrument": "SIM:B", "ts": "2024-02-03", "state": "delisted"}])
        now = to_ns("2024-02-03T00:00:01")
        recorder.seal()
    recorded = read_events(lake, kinds="universe", as_recorded=True)
    assert [(to_text(event.available_at), event.member) for event in recorded] == [
        ("2024-02-01T00:00:01Z", True),
        ("2024-02-03T00:00:01Z", False),
    ]

    append_daily_bars(lake, {"SIM:C": 99.0}, days=30, clock=make_clock("2024-02-04"))
    history = read_events(lake, kinds="universe", instruments="SIM:B")
    assert history[:2] == recorded
    assert [(event.retracted, to_text(event.available_at)[:10]) for event in history[2:]] == [
        (True, "2024-02-04")
    ] * 2
    assert replay.Lake(lake).read("universe", as_of="2024-02-05")["instrument"].to_list() == ["SIM:C"]
