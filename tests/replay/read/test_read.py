import random
from datetime import datetime

import msgspec
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import ingest
from replay import InputError, Lake
from replay.kinds import KINDS
from replay.lake import writer
from replay.read import sql
from replay.scan import fold
from replay.scan.selection import Selection
from replay.times import HOUR, to_ns
from tests.support.helpers import ManualClock, make_bars, read_events
from tests.support.reference_rows import append_rows, make_dividend, to_tuples

START = to_ns("2024-01-01")
MOMENTS = [START + hours * HOUR for hours in (0, 7, 31, 64, 90, 400)]


@pytest.fixture(scope="module")
def revised_lake(tmp_path_factory):
    """Sparse series in many small slices, with corrections, retractions and late rows."""
    lake, generator = tmp_path_factory.mktemp("tangled") / "lake", random.Random(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "SLICE_ROWS", 40)
        patch.setattr(writer, "MIN_ROW_GROUP_ROWS", 10)
        for step in range(3):
            frames = [
                make_bars(
                    [generator.randint(1, 3) if generator.random() < share else None for _ in range(60)],
                    instrument=name,
                )
                for name, share in (("SIM:A", 0.9), ("SIM:B", 0.3), ("SIM:C", 0.04))
            ]
            frame = pl.concat([*frames, make_bars([1, 2 + step, None, 4], timeframe="4h")])
            trades = pl.DataFrame(
                {
                    "instrument": f"SIM:{generator.choice('AAAB')}",
                    "ts": START + generator.randrange(60) * HOUR,
                    "trade_id": str(generator.randrange(10**9)),
                    "price": 1.0,
                    "size": 2.0,
                }
                for _ in range(50)
            )
            options = {"known_at": START + (60 + 12 * step) * HOUR} if step else {}
            frame = frame.with_columns(
                retracted=pl.Series([generator.random() < 0.1 * step for _ in frame["ts"]])
            )
            ingest.append(lake, "bar", frame, source=f"s{step}", **options)
            ingest.append(lake, "trade", trades, **options)
    return Lake(lake)


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    monkeypatch.setattr(fold, "_MIN_CHUNK_ROWS", 1)


def fold_stream(lake, kind, as_of):
    last = {}
    for event in lake.stream("1971-01-01", as_of, kinds=kind):
        last[tuple(getattr(event, name) for name in KINDS[kind].primary_key)] = event
    return {msgspec.structs.astuple(event) for event in last.values() if not event.retracted}


@pytest.mark.parametrize("kind", ["bar", "trade", "flag"])
def test_read_equals_the_folded_stream(revised_lake, kind):
    for as_of in MOMENTS:
        frame = revised_lake.read(kind, as_of=as_of).with_columns(pl.col("ts", "available_at").cast(pl.Int64))
        expected = fold_stream(revised_lake, kind, as_of)
        assert sorted(frame.select(KINDS[kind].columns).rows()) == sorted(expected)
        assert frame["ts"].is_sorted()
        chunks = fold.iter_as_of(revised_lake.get_snapshot(), KINDS[kind], Selection(), as_of)
        assert sorted(
            row for _, rows in chunks for row in rows.to_frame(KINDS[kind].fields).rows()
        ) == sorted(expected)
    assert len(expected) > 20


@pytest.mark.parametrize("kind", ["bar", "trade"])
@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"instruments": "SIM:[BC]"},
        {"sources": "s1"},
        {"start": "2024-01-01T09:00", "end": "2024-01-02T16:00"},
    ],
)
def test_last_equals_the_tail_of_a_full_read(revised_lake, kind, filters):
    series = ["instrument", "timeframe"] if kind == "bar" else ["instrument"]
    for as_of, count in zip(MOMENTS, (2, 3, 1, 7, 10**30, 2), strict=True):
        whole = revised_lake.read(kind, as_of=as_of, **filters)
        expected = whole.filter(pl.int_range(pl.len(), 0, -1).over(series) <= min(count, 999))
        assert_frame_equal(revised_lake.read(kind, as_of=as_of, last=count, **filters), expected)


def test_gaps_and_fill_match_the_missing_hours(revised_lake):
    for as_of in MOMENTS[1:]:
        stored = revised_lake.read("bar", as_of=as_of, timeframe="1h")
        absent = set()
        for (name,), part in stored.group_by("instrument"):
            stored_ts = set(part["ts"].cast(pl.Int64))
            absent |= {
                (name, ts) for ts in range(min(stored_ts), max(stored_ts), HOUR) if ts not in stored_ts
            }
        for first, stop in ((START, START + 99 * HOUR), (START + 11 * HOUR, START + 29 * HOUR)):
            asked = {"as_of": as_of, "timeframe": "1h", "start": first, "end": stop}
            expected = sorted((name, ts) for name, ts in absent if first <= ts < stop)
            gaps = revised_lake.gaps(**asked).select(
                "instrument", pl.col("start", "end").cast(pl.Int64), "missing"
            )
            assert [(name, ts) for name, *span, _ in gaps.rows() for ts in range(*span, HOUR)] == expected
            assert gaps["missing"].sum() == len(expected)
            filled = revised_lake.read("bar", fill="previous", **asked)
            synthetic = filled.filter(source="synthetic").select("instrument", pl.col("ts").cast(pl.Int64))
            assert sorted(synthetic.rows()) == expected
        last_five = filled.filter(pl.int_range(pl.len(), 0, -1).over("instrument") <= 5)
        assert_frame_equal(revised_lake.read("bar", fill="previous", last=5, **asked), last_five)


def test_stats_count_the_rows_of_read(revised_lake):
    for as_of in MOMENTS:
        stats = revised_lake.stats(as_of=as_of, by_instrument=True).filter(kind="bar")
        key = ["timeframe", "source", "instrument"]
        expected = (
            revised_lake.read("bar", as_of=as_of)
            .group_by(key)
            .agg(pl.len(), (pl.col("revision") > 0).sum(), pl.min("ts"), pl.last("close"))
        )
        assert sorted(stats.select(*key, "count", "revised", "first_ts", "last_close").rows()) == sorted(
            expected.rows()
        )


@pytest.mark.parametrize("kind", ["bar", "trade", "flag", "funding"])
def test_sql_returns_the_rows_of_read_in_order(revised_lake, kind, monkeypatch):
    monkeypatch.setattr(sql, "CHUNK_ROWS", 30)
    for as_of in MOMENTS[2::2]:
        whole = revised_lake.read(kind, as_of=as_of)
        assert_frame_equal(revised_lake.sql(f"from {kind}", as_of=as_of), whole)
        some = revised_lake.sql(
            f"from {kind} where instrument in ('SIM:B', 'SIM:Z') and revision = 0", as_of=as_of
        )
        assert_frame_equal(some, whole.filter(instrument="SIM:B", revision=0))


def test_correction_applies_once_available_and_history_has_both_revisions(lake):
    ingest.append(lake, "bar", make_bars([1, 2]))
    ingest.append(lake, "bar", make_bars([1, 2.5]), clock=ManualClock(to_ns("2030-01-04")), source="second")
    closes = [Lake(lake).read("bar", as_of=day)["close"].to_list() for day in ("2030-01-03", "2030-01-04")]
    assert closes == [[1, 2], [1, 2.5]]
    assert Lake(lake).read("bar", as_of="2030-01-05", sources="user")["close"].to_list() == [1]

    def read_history(as_of):
        frame = Lake(lake).history("bar", "SIM:A", "2024-01-01T01:00", as_of=as_of)
        return to_tuples(frame, "available_at", "revision", "close")

    assert read_history("2030-01-05") == [("2024-01-01T02:00:00Z", 0, 2), ("2030-01-04T00:00:00Z", 1, 2.5)]
    assert read_history("2030-01-03") == read_history("2030-01-05")[:1]
    assert read_history("2024-01-01T01:59") == []


def test_history_finds_an_action_under_any_ex_date_that_it_had(lake):
    told = [
        ("2024-03-05", "2024-02-01", False),
        ("2024-03-12", "2024-02-10", False),
        ("2024-03-12", "2024-02-20", True),
    ]
    rows = [
        make_dividend("US:A", ex_date, 1, action_id="d", available_at=f"{day}T12:00Z", retracted=retracted)
        for ex_date, day, retracted in told
    ]
    append_rows(lake, "corporate_action", *rows, make_dividend("US:A", "2024-06-05", 1))
    history = Lake(lake).history("corporate_action", "US:A", "2024-03-05", as_of="now")
    assert to_tuples(history, "ts", "retracted") == [
        ("2024-03-05T05:00:00Z", False),
        ("2024-03-12T04:00:00Z", False),
        ("2024-03-12T04:00:00Z", True),
    ]
    assert Lake(lake).read("corporate_action", as_of="2024-02-15", end="2024-03-10").is_empty()


def test_window_includes_its_start_and_as_of_includes_its_instant(lake):
    ingest.append(lake, "bar", make_bars([1, 2, 3, 4]))
    read = Lake(lake).read
    assert read("bar", as_of="now", start="2024-01-01T01:00", end="2024-01-01T03:00")["close"].to_list() == [
        2,
        3,
    ]
    assert [len(read("bar", as_of=START + HOUR + ns)) for ns in (-1, 0)] == [0, 1]


def test_bars_carry_only_the_flags_released_by_then(lake):
    ingest.append(lake, "bar", make_bars([1, None, 3]))
    assert Lake(lake).read("bar", as_of="2024-01-01T02:59")["flags"].to_list() == [[]]
    assert Lake(lake).read("bar", as_of="2024-01-01T03:00")["flags"].to_list() == [["gap"], ["gap"]]
    assert [event.kind for event in read_events(lake)].count("flag") == 2


@pytest.mark.parametrize("kind", KINDS)
def test_empty_result_has_the_columns_of_its_kind(revised_lake, kind):
    for frame in (revised_lake.read(kind, as_of="2020-01-01"), revised_lake.latest(kind, as_of="2020-01-01")):
        assert frame.columns == KINDS[kind].columns + ["flags"] * (kind == "bar")
        assert (frame.height, frame.schema["ts"]) == (0, pl.Datetime("ns", "UTC"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "bars"}, "did you mean 'bar'"),
        ({"instruments": "A"}, "did you mean 'SIM:A'"),
        ({"as_of": datetime(2024, 1, 1)}, "naive"),  # noqa: DTZ001
        ({"as_of": 1_700_000_000}, "seconds or milliseconds"),
        ({"start": "2024-02-01", "end": "2024-01-01"}, "reversed"),
        ({"last": 0}, "above zero"),
        ({"last": 1.5}, "whole number"),
        ({"adjust": "dividends"}, "'splits' or 'all'"),
        ({"fill": "zero"}, "'previous'"),
        ({"kind": "funding", "adjust": "all"}, "only prices, sizes and fundamentals"),
        ({"kind": "trade", "fill": "previous"}, "only bars"),
        ({"universe": "top"}, "no universe 'top'"),
    ],
)
def test_invalid_argument_is_named_in_the_error(revised_lake, arguments, message):
    with pytest.raises(InputError, match=message):
        revised_lake.read(**({"kind": "bar", "as_of": "now"} | arguments))
