import polars as pl
import pytest

import ingest
from ingest.pipeline import run_pipeline
from replay import InputError, Lake
from tests.support.helpers import make_bars
from tests.support.reference_rows import (
    append_rows,
    make_dividend,
    make_listing,
    make_rename,
    make_split,
    to_tuples,
)


def append_daily_bars(lake, instrument, start, closes):
    ingest.append(lake, "bar", make_bars(closes, start, "1d", instrument))


def read_closes(lake, *columns, as_of="now", **filters):
    return to_tuples(Lake(lake).read("bar", as_of=as_of, **filters), *columns or ("instrument", "close"))


@pytest.fixture(scope="module")
def reused_symbol_lake(tmp_path_factory):
    """X becomes Y on the 3rd and splits on the 4th. Another company takes X on the 10th, and splits too."""
    lake = tmp_path_factory.mktemp("reused") / "lake"
    append_daily_bars(lake, "S:X", "2024-01-01", [100, 102, *[None] * 7, 30, 10])
    append_daily_bars(lake, "S:Y", "2024-01-03", [104, 53])
    first, second = (
        make_listing("S:X", "2020-01-01", permanent_id="1", type="stock"),
        make_listing("S:X", "2024-01-10"),
    )
    append_rows(
        lake, "instrument", first, make_rename("S:X", "S:Y", "2024-01-03", announced="2023-12-01"), second
    )
    append_rows(
        lake, "corporate_action", make_split("S:Y", "2024-01-04", 2), make_split("S:X", "2024-01-11", 3)
    )
    return lake


def test_last_follows_one_company(reused_symbol_lake):
    assert read_closes(reused_symbol_lake, instruments="S:Y", last=3) == [
        ("S:Y", 102),
        ("S:Y", 104),
        ("S:Y", 53),
    ]
    assert read_closes(reused_symbol_lake, instruments="S:X", last=3) == [("S:X", 30), ("S:X", 10)]
    assert read_closes(reused_symbol_lake, last=9) == read_closes(reused_symbol_lake, follow_renames=True)
    assert read_closes(reused_symbol_lake, instruments="S:Y", follow_renames=True) == read_closes(
        reused_symbol_lake, instruments="S:Y", last=9
    )


def test_rename_counts_only_once_it_is_in_effect(reused_symbol_lake):
    assert to_tuples(
        Lake(reused_symbol_lake).latest("bar", as_of="2024-01-02T12:00"), "instrument", "close"
    ) == [("S:X", 100)]
    assert to_tuples(
        Lake(reused_symbol_lake).latest("bar", as_of="2024-01-03T12:00"), "instrument", "close"
    ) == [("S:Y", 102)]


def test_each_company_is_adjusted_by_its_own_actions(reused_symbol_lake):
    assert read_closes(reused_symbol_lake, instruments="S:X", adjust="splits") == [
        ("S:X", 50),
        ("S:X", 51),
        ("S:X", 10),
        ("S:X", 10),
    ]
    assert read_closes(reused_symbol_lake, "close", instruments="S:Y", last=4, adjust="all") == [
        (50,),
        (51,),
        (52,),
        (53,),
    ]


def test_time_between_two_holders_is_no_gap(reused_symbol_lake):
    assert Lake(reused_symbol_lake).gaps(as_of="now").is_empty()
    assert read_closes(reused_symbol_lake, fill="previous") == read_closes(reused_symbol_lake)


def test_instrument_returns_attributes_as_of_a_time(reused_symbol_lake):
    def read_description(name, as_of):
        return to_tuples(
            Lake(reused_symbol_lake).instrument(name, as_of=as_of), "instrument", "state", "type"
        )

    first = [("S:X", "listed", "stock"), ("S:Y", "renamed", "stock")]
    assert read_description("S:X", "2024-01-02") == first[:1]
    assert read_description("S:Y", "2024-01-02") == []
    assert read_description("S:X", "2024-01-05") == read_description("S:Y", "now") == first
    assert read_description("S:X", "now") == [("S:X", "listed", None)]
    with pytest.raises(InputError, match="never held the instrument 'S:Z'"):
        read_description("S:Z", "now")


def test_actions_adjust_bars_under_a_former_symbol(lake):
    append_daily_bars(lake, "S:X", "2024-01-01", [100, 100])
    append_rows(lake, "instrument", make_rename("X", "S:Y", "2024-01-03"))
    actions = (
        make_dividend("S:Y", "2024-01-03", 10),
        make_split("S:X", "2024-01-05", 2, announced="2023-12-20"),
    )
    append_rows(lake, "corporate_action", *actions)
    assert read_closes(lake, "close", adjust="all") == [(45,), (45,)]


def test_action_that_is_listed_under_both_names_applies_once(lake):
    append_daily_bars(lake, "S:X", "2024-01-01", [100, 100])
    append_daily_bars(lake, "S:Y", "2024-01-03", [45])
    append_rows(lake, "instrument", make_rename("X", "S:Y", "2024-01-03"))
    for name in ("S:X", "S:Y"):
        append_rows(
            lake, "corporate_action", make_split(name, "2024-01-03", 2), make_dividend(name, "2024-01-03", 10)
        )
    assert read_closes(lake, "close", adjust="all") == [(45,)] * 3

    report = run_pipeline(lake, "stocks_daily", "2024-01-01", "2024-01-03", skip_ingest=True)
    assert pl.read_parquet(report.silver)["return_1"].exp()[-1] == pytest.approx(0.9)


@pytest.mark.parametrize("new", ["S:A", "S:Z"])
def test_figure_that_is_restated_after_a_rename_replaces_the_old_one(lake, new):
    append_rows(lake, "instrument", make_rename("X", new, "2024-03-01"))
    figure = {"ts": "2023-12-31", "metric": "eps", "unit": "USD"}
    for name, value, filed in (("S:X", 1.0, "2024-02-01"), (new, 0.5, "2024-05-01")):
        append_rows(lake, "fundamental", {"instrument": name, "value": value, "announced": filed, **figure})
    for as_of, value in (("2024-04-01", 1.0), ("2024-06-01", 0.5)):
        figures = Lake(lake).read("fundamental", as_of=as_of, instruments=new, follow_renames=True)
        assert to_tuples(figures, "instrument", "value") == [(new, value)]
        assert Lake(lake).latest("fundamental", as_of=as_of).equals(figures)


def test_plain_read_keeps_the_figures_of_two_holders_apart(lake):
    append_rows(
        lake, "instrument", make_rename("S:A", "S:B", "2024-03-01"), make_listing("S:A", "2024-04-01")
    )
    figure = {"instrument": "S:A", "ts": "2023-12-31", "metric": "eps", "unit": "USD"}
    for value, filed in ((1.0, "2024-01-15"), (0.0, "2024-02-01"), (-7.0, "2024-05-01")):
        append_rows(lake, "fundamental", figure | {"value": value, "announced": filed})
    append_rows(lake, "fundamental", figure | {"value": -7.0, "retracted": True}, known_at="2024-07-01")
    for as_of, expected in (("2024-04-15", [0]), ("2024-06-01", [0, -7.0]), ("now", [0])):
        assert Lake(lake).read("fundamental", as_of=as_of, instruments="S:A")["value"].to_list() == expected
        assert Lake(lake).sql("SELECT value FROM fundamental", as_of=as_of)["value"].to_list() == expected


def test_retraction_after_a_rename_removes_the_former_holders_figure(lake):
    append_rows(lake, "instrument", make_rename("S:A", "S:B", "2024-03-01"))
    figure = {"instrument": "S:A", "ts": "2023-12-31", "metric": "eps", "unit": "USD", "value": 1.0}
    append_rows(lake, "fundamental", figure | {"announced": "2024-02-01"})
    append_rows(lake, "fundamental", figure | {"retracted": True}, known_at="2024-07-01")
    assert Lake(lake).read("fundamental", as_of="now").is_empty()
    assert Lake(lake).latest("fundamental", as_of="now").is_empty()


def test_new_rename_invalidates_the_cached_symbol_map(lake):
    def read_symbols():
        return Lake(lake).latest("bar", as_of="2100-01-01")["instrument"].to_list()

    append_daily_bars(lake, "S:X", "2024-01-01", [1])
    append_rows(lake, "instrument", make_listing("S:X", "2020-01-01"))
    assert read_symbols() == ["S:X"]
    append_rows(lake, "instrument", make_rename("S:X", "S:Y", "2024-02-01"))
    assert read_symbols() == ["S:Y"]
    with ingest.Recorder(lake) as recorder:
        recorder.record("instrument", [make_rename("S:Y", "S:Z", "2024-03-01")])
        assert read_symbols() == ["S:Z"]


def test_two_companies_can_swap_names(lake):
    append_daily_bars(lake, "S:A", "2024-01-01", [1, 20])
    append_daily_bars(lake, "S:B", "2024-01-01", [10, 2])
    append_rows(
        lake, "instrument", make_rename("S:A", "S:B", "2024-01-02"), make_rename("S:B", "S:A", "2024-01-02")
    )
    assert read_closes(lake, last=2) == [("S:A", 10), ("S:B", 1), ("S:A", 20), ("S:B", 2)]


@pytest.mark.parametrize(("ids", "expected"), [(("1", "2"), [3]), ((None, None), [3]), (("1", "1"), [1, 3])])
def test_listing_after_a_delisting_is_a_new_company_unless_its_id_is_the_same(lake, ids, expected):
    append_daily_bars(lake, "S:X", "2024-01-01", [1, None, 3])
    old, new = (
        make_listing("S:X", ts, permanent_id=id)
        for ts, id in zip(("2020-01-01", "2024-01-03"), ids, strict=True)
    )
    append_rows(lake, "instrument", old, make_listing("S:X", "2024-01-02", "delisted"), new)
    assert Lake(lake).read("bar", as_of="now", last=5)["close"].to_list() == expected
