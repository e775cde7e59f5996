import pytest

import ingest
from tests.support.helpers import make_bars
from tests.support.reference_rows import append_rows, make_membership, make_split


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    lake = tmp_path_factory.mktemp("reads") / "lake"
    ingest.append(lake, "bar", make_bars([100, 102, None, 52], timeframe="1d"))
    ingest.append(lake, "bar", make_bars([7], "2024-01-02", "1d", "OPRA:A240119C00050000"))
    append_rows(lake, "corporate_action", make_split("SIM:A", "2024-01-04", 2))
    append_rows(lake, "universe", make_membership("SIM:A", "2024-01-02"))
    return lake


@pytest.fixture
def replay(cli, stored):
    return lambda *arguments: cli("replay", *arguments, "--as-of", "2024-01-10", "--lake", stored)


def test_read_takes_the_options_of_the_method(replay):
    result = replay(
        "read", "bar", "--universe", "top", "--last", 3, "--adjust", "splits", "--fill", "previous"
    )
    assert [(row["close"], row["source"]) for row in result.rows] == [
        (51, "user"),
        (51, "synthetic"),
        (52, "user"),
    ]


def test_read_takes_times_in_a_zone(replay):
    window = "--start", "2024-01-01T19:00", "--end", "2024-01-01T19:01", "--tz", "America/New_York"
    assert [row["ts"] for row in replay("read", "bar", *window).rows] == ["2024-01-02T00:00:00Z"]


def test_gaps_are_listed(replay):
    assert replay("gaps", "--format", "csv").out.splitlines() == [
        "instrument,timeframe,start,end,missing",
        "SIM:A,1d,2024-01-03T00:00:00Z,2024-01-04T00:00:00Z,1",
    ]


def test_stats_are_listed(replay):
    rows = replay("stats", "--instrument", "SIM:*").rows
    assert {row["kind"]: row["count"] for row in rows} == {
        "corporate_action": 1,
        "bar": 3,
        "flag": 2,
        "universe": 1,
    }


def test_the_chain_is_listed(replay):
    [row] = replay("chain", "US:A").rows
    assert (row["expiry"], row["strike"], row["last_price"]) == ("2024-01-19", 50, 7)


def test_sql_prints_a_local_time_without_a_zone(replay):
    query = "select ts, ts at time zone 'Asia/Tokyo' as local, available_at - ts as wait from bar limit 1"
    assert (
        replay("sql", query, "--format", "csv").out.splitlines()[1]
        == "2024-01-01T00:00:00Z,2024-01-01T09:00:00,P1D"
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ("read", "bar", "--last", 0),
        ("read", "bar", "--adjust", "x"),
        ("gaps", "--timeframe", "x"),
        ("sql", "x"),
    ],
)
def test_bad_input_is_one_line(replay, arguments):
    result = replay(*arguments)
    assert (result.status > 0, result.out, result.err.count("\n")) == (True, "", 1)
