"""The kinds that describe instruments rather than prices, through each import and read interface."""

import polars as pl
import pytest

import ingest
import replay
from replay.times import to_ns, to_text
from tests.support.helpers import compute_digest, make_bars, read_events

ANNOUNCED = "2024-03-01T12:00:00Z"
EFFECTIVE = "2024-03-04T00:00:00Z"
FIELDS = {
    "instrument": {"state": "renamed", "previous_id": "SIM:OLD", "permanent_id": "P1", "tick_size": 0.01},
    "status": {"state": "halted"},
    "fundamental": {"metric": "Revenues", "unit": "USD", "value": 12.5, "form": "10-K"},
    "option_adjustment": {"memo": "51729", "new_root": "A1", "strike_divisor": 1.5, "deliverables": "150 A"},
    "universe": {"universe": "index", "member": True, "rank": 3},
}


def build_rows(kind, **changes):
    row = {"instrument": "SIM:A", "ts": EFFECTIVE, "announced": ANNOUNCED} | FIELDS.get(kind, {}) | changes
    return pl.DataFrame([row])


def assert_visible_from(lake, kind, known):
    [event] = read_events(lake)
    assert (event.kind, event.available_at, to_text(event.ts)) == (kind, known, EFFECTIVE)
    assert {name: getattr(event, name) for name in FIELDS[kind]} == FIELDS[kind]
    reader = replay.Lake(lake)
    for as_of, expected in ((known - 1, []), (known, [FIELDS[kind]])):
        for frame in (reader.read(kind, as_of=as_of), reader.sql(f"select * from {kind}", as_of=as_of)):
            assert frame.select(*FIELDS[kind]).to_dicts() == expected


@pytest.mark.parametrize("kind", FIELDS)
def test_frame_and_file_give_one_event_available_at_its_announcement(tmp_path, lake, cli, kind):
    ingest.append(lake, kind, build_rows(kind), source="mine")
    assert_visible_from(lake, kind, to_ns(ANNOUNCED))

    build_rows(kind).write_csv(tmp_path / "rows.csv")
    other = tmp_path / "other"
    result = cli(
        "ingest", "files", tmp_path / "rows.csv", "--kind", kind, "--source", "mine", "--lake", other
    )
    assert result.status == 0, result.err
    assert compute_digest(other) == compute_digest(lake)


@pytest.mark.parametrize("kind", FIELDS)
def test_recorded_event_is_available_on_arrival(lake, kind):
    now = to_ns("2024-03-05")
    with ingest.Recorder(lake, clock=lambda: now) as recorder:
        now += 1000
        recorder.record(kind, build_rows(kind))
        assert_visible_from(lake, kind, now)
    assert_visible_from(lake, kind, now)


def build_action(action, **fields):
    return build_rows("corporate_action", action=action, **fields)


@pytest.mark.parametrize(
    ("kind", "frame", "message"),
    [
        ("corporate_action", build_action("split", ratio=0), "column ratio: '0' is not above zero"),
        ("corporate_action", build_action("split", ratio=-2), "column ratio: '-2' is not above zero"),
        ("corporate_action", build_action("dividend", amount=50.5), "SIM:A.* 50.5.* 50"),
        (
            "option_adjustment",
            build_rows("option_adjustment", strike_divisor=0),
            "strike_divisor: '0' is not above",
        ),
        (
            "option_adjustment",
            build_rows("option_adjustment", multiplier=-1),
            "multiplier: '-1' is not above",
        ),
        ("fundamental", build_rows("fundamental").drop("announced"), "no filing date"),
        ("bar", make_bars([1.0], instrument="OPRA:SPY230327X00390000"), "SPY230327X00390000"),
    ],
)
def test_invalid_row_raises_input_error_and_nothing_is_stored(lake, kind, frame, message):
    ingest.append(lake, "bar", make_bars([60.0, 50.0, 70.0], "2024-03-02", "1d"))
    before = set(lake.rglob("*.parquet"))
    with pytest.raises(replay.InputError, match=message):
        ingest.append(lake, kind, frame)
    assert set(lake.rglob("*.parquet")) == before


def test_dividend_is_validated_against_a_price_from_the_same_import(lake):
    deliveries = [
        ingest.delivery.Delivery("corporate_action", build_action("dividend", amount=50.5)),
        ingest.delivery.Delivery("bar", make_bars([60.0, 50.0, 70.0], "2024-03-02", "1d")),
    ]
    with pytest.raises(replay.InputError, match="SIM:A"):
        ingest.commit.imports.store_batches(lake, deliveries, ingest.Options(), "import")
    assert not list(lake.rglob("*.parquet"))


def test_dividend_below_the_price_or_without_one_is_stored(lake):
    ingest.append(lake, "bar", make_bars([40.0, 50.0, 1.0], "2024-03-02", "1d"))
    ingest.append(lake, "corporate_action", build_action("dividend", amount=49.0))
    ingest.append(lake, "corporate_action", build_action("dividend", amount=99.0, instrument="SIM:B"))
    assert [event.amount for event in read_events(lake, kinds="corporate_action")] == [49.0, 99.0]


def test_memberships_cannot_be_imported_into_a_ranked_universe(lake):
    ingest.universe(lake, "index", 5)
    with pytest.raises(replay.InputError, match="'index' is ranked"):
        ingest.append(lake, "universe", build_rows("universe"))
    assert read_events(lake) == []


def test_ids_formatted_by_pandas_or_spreadsheets_identify_one_company(tmp_path, lake):
    (tmp_path / "listings.csv").write_text(
        "symbol,date,state,permanent_id\nA,2020-01-15,listed,0012\n"
        "A,2021-01-15,changed,0012.0\nA,2022-01-15,changed,#N/A\n"
    )
    ingest.import_files(lake, [tmp_path / "listings.csv"], venue="SIM")
    assert replay.Lake(lake).instrument("SIM:A", as_of="now")["permanent_id"].to_list() == ["0012"] * 3


@pytest.mark.parametrize("ends", [("2021-01-15", "2022-01-15"), ("", "2022-01-15"), ("2021-01-15", "")])
def test_overlapping_membership_intervals_raise_input_error(tmp_path, lake, ends):
    (tmp_path / "index.csv").write_text("ticker,start,end\nA,2020-01-15,{}\nA,2020-06-15,{}\n".format(*ends))
    with pytest.raises(replay.InputError, match="line 3: the interval overlaps that of line 2"):
        ingest.import_files(lake, [tmp_path / "index.csv"], venue="SIM", name="index")


@pytest.mark.parametrize(
    "date",
    [
        "2021-01-15",
        "1/15/2021",
        "20210115",
        "15-Jan-2021",
        '"Jan 15, 2021"',
        '"Friday, January 15, 2021"',
        "Jan 15th 2021",
        "15th Jan 2021",
        "Jan-15-2021",
        "20210115 00:00",
    ],
)
def test_exits_under_an_unknown_header_are_not_ignored(tmp_path, lake, date):
    file = tmp_path / "index.csv"
    file.write_text(f"ticker,start,name,cik,left\nA,2020-01-15,3M Co,0000066740,{date}\n")
    with pytest.raises(replay.InputError, match="no end_date, but dates under 'left'"):
        ingest.import_files(lake, file, venue="SIM", name="index")
    for columns, members in (("start=start", [True]), ("end=left", [True, False])):
        ingest.import_files(lake, file, venue="SIM", name="index", columns=columns)
        assert [event.member for event in read_events(lake)] == members


def test_rename_needs_the_old_name(tmp_path, lake):
    file = tmp_path / "listings.csv"
    file.write_text("symbol,date,state,was\nB,2020-01-15,renamed,A\n")
    with pytest.raises(replay.InputError, match=r"line 2.*needs the old name"):
        ingest.import_files(lake, file, venue="SIM")
    file.write_text(file.read_text().replace("was", "Old Symbol"))
    ingest.import_files(lake, file, venue="SIM")
    assert [event.previous_id for event in read_events(lake)] == ["A"]
