import re
from datetime import UTC, datetime

import polars as pl
import pytest

import ingest
import replay
from replay.times import to_ns, to_text
from tests.support.helpers import ALL_TIME, make_bars
from tests.support.trading import generate_tape, store_trades, store_tuples

NOON = to_ns("2024-01-02T12:00")
AT_NOON = datetime(2024, 1, 2, 12, tzinfo=UTC)


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    """A file for each day's trades, and one of bars."""
    lake, tape = tmp_path_factory.mktemp("operations") / "lake", generate_tape(600)
    for day in tape.with_columns(day=pl.col("ts") // (86400 * 10**9)).partition_by("day", include_key=False)[
        :3
    ]:
        ingest.append(lake, "trade", day)
    ingest.append(lake, "bar", make_bars([100, 101, 102], instrument="SIM:Z"))
    return replay.Lake(lake)


def parse_plan_counts(plan, label):
    return [
        int(n.replace(",", ""))
        for n in re.search(rf"{label}: reads (\S+) of (\S+), skips (\S+)", plan).groups()
    ]


@pytest.mark.parametrize(
    ("condition", "test", "files"),
    [
        ("size >= 250 and price < 100", lambda e: e.kind == "trade" and e.size >= 250 and e.price < 100, 3),
        ("close > 100", lambda e: e.kind == "bar" and e.close > 100, 1),
        ("price is null", lambda e: e.kind == "bar", 4),
        ("kind = 'bar' or ts >= '2024-01-03'", lambda e: e.kind == "bar" or e.ts >= to_ns("2024-01-03"), 2),
        ("'2024-01-02T13:00+01:00' > available_at", lambda e: e.available_at < NOON, 3),
        (
            "ts between '2024-01-02' and timestamp '2024-01-02 12:00:00'",
            lambda e: to_ns("2024-01-02") <= e.ts <= NOON,
            1,
        ),
        ("instrument like '%Z'", lambda e: e.instrument == "SIM:Z", 1),
        ("instrument not in ('SIM:Z', 'SIM:S00')", lambda e: e.instrument not in ("SIM:Z", "SIM:S00"), 3),
        ("not ts < '2024-01-02T12:00'", lambda e: e.ts >= NOON, 4),
        ("timeframe = '1h'", lambda e: e.kind == "bar", 1),
        ("false", lambda e: False, 0),
        (pl.col("ts") > AT_NOON, lambda e: e.ts > NOON, 2),
        (pl.col("ts").is_between(AT_NOON, pl.col("available_at")), lambda e: e.ts >= NOON, 2),
        (pl.col("ts").dt.hour() == 1, lambda e: to_text(e.ts)[11:13] == "01", 4),
        (
            pl.any_horizontal(pl.col("close", "price") > 101),
            lambda e: getattr(e, "close", 0) > 101 or getattr(e, "price", 0) > 101,
            4,
        ),
    ],
)
def test_where_equals_a_filter_on_events_and_skips_files(market, condition, test, files):
    stream = market.stream(**ALL_TIME)
    narrowed = stream.where(condition)
    assert list(narrowed) == list(filter(test, stream))
    assert parse_plan_counts(narrowed.explain(), "files") == [files, 4, 4 - files]


def test_where_can_test_some_kinds_and_pass_the_others(market):
    stream = market.stream(**ALL_TIME)
    narrowed = stream.where("size > 400", kinds="trade").where("instrument <> 'SIM:S00'")
    assert list(narrowed) == [
        e for e in stream if getattr(e, "size", 999) > 400 and e.instrument != "SIM:S00"
    ]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("price > avg(price)", "looks at other rows"),
        (pl.col("price").shift(-1) > pl.col("price"), "looks at other rows"),
        (pl.col("price").max().over("instrument") > 1, "looks at other rows"),
        (pl.col("price").drop_nulls() > 1, "looks at other rows"),
        (pl.len() > 1, "looks at other rows"),
        ("prize > 1", "did you mean 'price'"),
        ("price +", "cannot evaluate"),
        ("price > 'high'", "cannot evaluate"),
        ("price", "is no condition"),
        ("price > 1 typo", "is no condition"),
        ("ts > 1704067200", "looks like seconds"),
        (True, "SQL text or a Polars expression"),
    ],
)
def test_invalid_condition_raises_before_iteration(market, condition, message):
    with pytest.raises(replay.InputError, match=message):
        market.stream(**ALL_TIME).where(condition)


def test_columns_are_chosen_and_computed_in_stream_order(market):
    stream = market.stream(**ALL_TIME)
    shaped = (
        stream.with_columns("price * size as value", last=pl.coalesce("price", "close"))
        .where("last > 100.5")
        .select("kind", "instrument", "value", one=pl.lit(1))
    )
    assert shaped.collect().rows() == [
        (e.kind, e.instrument, e.price * e.size if e.kind == "trade" else None, 1)
        for e in stream
        if (e.price if e.kind == "trade" else e.close) > 100.5
    ]
    assert list(shaped) == shaped.collect().to_dicts()
    assert stream.select(one=pl.lit(1)).collect().height == stream.collect().height == len(list(stream))
    assert stream.select(pl.col("^pri.*$")).collect().equals(stream.collect().select("price"))
    assert stream.where("false").select("ts").collect().schema == {"ts": pl.Datetime("ns", "UTC")}
    with pytest.raises(replay.InputError, match="looks at other rows"):
        stream.with_columns(next=pl.col("price").shift(-1))


def test_a_later_where_is_pushed_down_unless_its_column_has_changed(market):
    trades = market.stream(**ALL_TIME, kinds="trade")
    pushed = trades.select("ts", "price").where("ts >= '2024-01-03'")
    assert parse_plan_counts(pushed.explain(), "files")[0] == 1
    doubled = trades.with_columns(price="price * 2").where("price > 202")
    assert len(doubled.collect()) == len(list(trades.where("price > 101"))) > 0

    read, total, skipped = parse_plan_counts(trades.select("price").explain(), "bytes")
    assert (
        read + skipped
        == total
        == sum(file.size for files in market.get_snapshot().base.files.values() for file in files)
    )
    assert read < parse_plan_counts(trades.explain(), "bytes")[0] < total


@pytest.mark.parametrize(("day", "open_time"), [("2024-01-10", 14), ("2024-07-10", 13)])
def test_regular_hours_follow_daylight_saving_time(lake, day, open_time):
    times = [
        f"{day}T{open_time}:29:59.999Z",
        f"{day}T{open_time}:30:00Z",
        f"{day}T{open_time + 6}:59:59.999Z",
        f"{day}T{open_time + 7}:00:00Z",
    ]
    store_trades(lake, *[(name, time, 1.0) for name in ("XNAS:A", "SIM:A") for time in times])
    ingest.append(
        lake, "bar", make_bars([1] * 15, start=f"{day}T{open_time}:00", timeframe="30m", instrument="XNAS:A")
    )
    ingest.append(lake, "bar", make_bars([1], start=day, timeframe="1d", instrument="XNAS:A"))
    kept = list(replay.Lake(lake).stream(**ALL_TIME).regular_hours())

    assert [to_text(e.ts) for e in kept if e.kind == "trade" and e.instrument == "XNAS:A"] == times[1:3]
    assert sum(e.instrument == "SIM:A" for e in kept) == 4
    assert [e.timeframe for e in kept if e.kind == "bar"] == ["30m"] * 13 + ["1d"]


@pytest.mark.parametrize("import_count", [1, 2])
def test_tied_trades_keep_their_order_when_their_ids_are_not_selected(lake, monkeypatch, import_count):
    monkeypatch.setattr("replay.lake.writer.SLICE_ROWS", 500)
    tape = (
        generate_tape(4000, instruments=2).drop("available_at").with_columns(pl.col("ts") // 10**13 * 10**13)
    )
    for offset in range(import_count):
        ingest.append(lake, "trade", tape.gather_every(import_count, offset))
    stream = replay.Lake(lake).stream(**ALL_TIME)
    assert stream.select("price").collect()["price"].to_list() == [trade.price for trade in stream]


def test_operations_are_restricted_to_universe_members(lake):
    ingest.append(lake, "trade", generate_tape(300, instruments=3))
    store_tuples(lake, "universe", "instrument ts universe member", ("SIM:S01", "2024-01-02", "few", True))
    stream = replay.Lake(lake).stream(**ALL_TIME, kinds="trade", universe="few")
    expected = [(trade.instrument, trade.size) for trade in stream if trade.size > 100]
    assert stream.where("size > 100").select("instrument", "size").collect().rows() == expected
    assert {name for name, _ in expected} == {"SIM:S01"}
