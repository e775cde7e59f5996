import shutil
from datetime import date, datetime, timedelta

import polars as pl
import pytest

import ingest
from replay import InputError, Lake, LakeError
from replay.times import to_ns
from tests.support.helpers import make_bars
from tests.support.reference_rows import append_rows, to_tuples

NAMES = ["S:O'X", "S:NA", "S:NaN", "S:BCpC", "S:BCPC", "S:BTC/USDT:USDT", "S:平安", "S:a;b--"]
TICK = "2024-01-01T14:30:00.000000001Z"


@pytest.fixture(scope="module")
def stored_lake(tmp_path_factory):
    lake = tmp_path_factory.mktemp("sql") / "lake"
    ingest.append(lake, "bar", make_bars([1, 2, 3], trades=4))
    ingest.append(
        lake, "bar", pl.concat(make_bars([at + 1], "2024-02-01", "1d", name) for at, name in enumerate(NAMES))
    )
    append_rows(lake, "trade", {"instrument": "SIM:A", "ts": to_ns(TICK), "price": 1.0, "size": 2.0})
    return lake


def read_scalar(lake, query, as_of="2024-01-15"):
    frame = Lake(lake).sql(query, as_of=as_of)
    return to_tuples(frame, frame.columns[0])[0][0]


def test_query_excludes_events_after_as_of(stored_lake):
    assert read_scalar(stored_lake, "select max(close) from BAR", "2024-01-01T02:59") == 2
    assert read_scalar(stored_lake, "select count(*) from query_table('b' || 'ar')") == 3
    assert (
        read_scalar(stored_lake, "select count(*) from bar a join bar b using (ts) join bar c using (ts)")
        == 3
    )
    assert read_scalar(stored_lake, "select count(*) from funding") == 0


def test_start_and_end_narrow_every_view_and_skip_other_files(stored_lake, tmp_path, cli):
    lake = shutil.copytree(stored_lake, tmp_path / "lake")
    next(lake.glob("kind=bar/*-1d-*")).unlink()
    query = "select list(close) as closes, (select count(*) from trade) as trades from bar"
    window = ["--start", "2024-01-01T01:00", "--end", "2024-01-01T02:00"]
    assert cli("replay", "sql", query, "--as-of", "now", *window, "--lake", lake).rows == [
        {"closes": [2.0], "trades": 0}
    ]


@pytest.mark.parametrize(
    "query",
    [
        "from '{lake}/kind=bar/*.parquet'",
        "from read_parquet('{lake}/kind=bar/*.parquet')",
        "from glob('{lake}/*')",
        "from tables",
        "set enable_external_access = true",
        "select 1; select 2",
        "copy bar to '{lake}/copy.csv'",
        "create table t as from bar",
        "create table t as pivot bar on instrument using count(*)",
        "select nothing from bar",
        "selec 1",
        "select ['a'::blob]",
        "select 1::bignum",
        "",
    ],
)
def test_external_access_and_non_queries_raise_one_line_errors(stored_lake, query):
    with pytest.raises(InputError, match=r"\ASQL: [^\n]+\Z"):
        Lake(stored_lake).sql(query.format(lake=stored_lake), as_of="2024-01-01")


@pytest.mark.parametrize("name", NAMES)
def test_any_name_can_be_a_literal(stored_lake, name):
    query = f"select close from bar where instrument = '{name.replace("'", "''")}' and timeframe = '1d'"
    assert Lake(stored_lake).sql(query, as_of="now").rows() == [(NAMES.index(name) + 1,)]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("ts", TICK),
        ("max(available_at)", TICK),
        ("epoch_ns(ts)", to_ns(TICK)),
        ("epoch_ms(ts)", to_ns(TICK) // 10**6),
        ("epoch_ms(1704067200000)", "2024-01-01T00:00:00Z"),
        (f"ts = '{TICK}'", True),
        ("ts = '2024-01-01 14:30'", False),
        ("ts > '2024-01-01T16:00:00+02:00'", True),
        ("ts between date '2024-01-01' and timestamptz '2024-01-01 15:00Z'", True),
        ("ts - interval 1 hour", "2024-01-01T13:30:00.000000001Z"),
        ("ts - date_trunc('day', ts)", timedelta(hours=14.5)),
        ("time_bucket(interval 4 hours, ts)", "2024-01-01T12:00:00Z"),
        ("hour(ts at time zone 'America/New_York')", 9),
        ("(ts at time zone 'America/New_York')::time >= '09:30'", True),
        ("ts::date", date(2024, 1, 1)),
        ("date '2024-01-03' - ts::date", 2),
        ("date '2024-01-03' - 1", date(2024, 1, 2)),
        ("-price - size - 1", -4),
        ("price - null", None),
        ("null::interval", None),
        ("now()", "2024-01-15T00:00:00Z"),
        ("current_timestamp", "2024-01-15T00:00:00Z"),
        ("localtimestamp", "2024-01-15T00:00:00Z"),
        ("current_date", date(2024, 1, 15)),
        ("ts > now() - interval 14 days", True),
    ],
)
def test_times_keep_their_nanoseconds_and_their_zone(stored_lake, expression, expected):
    assert read_scalar(stored_lake, f"select {expression} from trade") == expected


def test_results_have_plain_types(stored_lake):
    frame = Lake(stored_lake).sql(
        "select sum(trades), min(ts) at time zone 'Asia/Tokyo' from bar", as_of="2024-01-15"
    )
    assert frame.dtypes == [pl.Int64, pl.Datetime("ns")]
    assert frame.row(0) == (12, datetime(2024, 1, 1, 9))  # noqa: DTZ001
    assert Lake(stored_lake).sql("select a.ts, b.ts from trade a, trade b", as_of="now").columns == [
        "ts",
        "ts_1",
    ]
    assert "trade" in str(Lake(stored_lake).sql("show tables", as_of="now").rows())
    with pytest.raises(InputError, match="cannot hold the column 'old'"):
        Lake(stored_lake).sql("select timestamp '1000-01-01' as old", as_of="now")


def test_pivot_is_one_query(stored_lake):
    query = "pivot (select ts, instrument, close from bar) on instrument using first(close) order by ts"
    assert Lake(stored_lake).sql(query, as_of="2024-01-15")["SIM:A"].to_list() == [1, 2, 3]


def test_query_reads_only_the_files_that_its_filter_can_match(stored_lake, lake):
    shutil.copytree(stored_lake, lake)
    for file in lake.glob("kind=bar/*-1d-*"):
        file.unlink()
    assert read_scalar(lake, "select count(*) from bar where timeframe = '1h'", "now") == 3
    assert (
        read_scalar(
            lake, "select count(*) from bar where instrument in ('SIM:A', 'SIM:B') and close > 1", "now"
        )
        == 2
    )
    with pytest.raises(LakeError, match="is missing"):
        read_scalar(lake, "select count(*) from bar", "now")
