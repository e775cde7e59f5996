import json

import polars as pl
import pytest

from replay import InputError, Lake
from tests.support.reference_rows import append_rows, make_rename, make_split, to_tuples

EARNINGS = [
    ("2023-01-01", "2023-03-31", 2.0, "2023-05-01"),
    ("2023-04-01", "2023-06-30", 3.0, "2023-08-01"),
    ("2023-07-01", "2023-09-30", 2.5, "2023-11-01"),
    ("2023-01-01", "2023-09-30", 7.5, "2023-11-01"),
    ("2023-01-01", "2023-12-31", 10.25, "2024-02-01"),
    ("2024-01-01", "2024-03-31", 4.0, "2024-05-01"),
]


def append_figures(lake, figures, metric="eps", unit="USD/shares", instrument="US:A"):
    rows = [
        {"period_start": start, "ts": end, "value": float(value), "announced": f"{filed}T12:00Z"}
        | {"metric": metric, "unit": unit}
        for start, end, value, filed in figures
    ]
    append_rows(lake, "fundamental", *rows, instrument=instrument)
    return Lake(lake)


def read_values(lake, as_of="now", **options):
    return lake.read("fundamental", as_of=as_of, **options)["value"].to_list()


def test_each_period_length_is_a_series(lake):
    reader = append_figures(lake, EARNINGS)
    append_figures(lake, [(None, "2023-12-31", 99, "2024-02-01")], "assets", "USD")
    assert reader.latest("fundamental", as_of="now", metric="eps")["value"].to_list() == [7.5, 10.25, 4]
    assert read_values(reader, last=2, metric="eps") == [7.5, 2.5, 10.25, 4]
    assert read_values(reader, period="instant") == [99]
    assert read_values(reader, period="year") == [10.25]
    rows = pl.DataFrame({"time": ["2024-06-01"], "instrument": "US:A"})
    with pytest.raises(InputError, match=r"US:A has several series, which differ in metric \(assets, eps\)"):
        reader.join_as_of(rows, "fundamental")
    with pytest.raises(InputError, match="differ in period"):
        reader.join_as_of(rows, "fundamental", metric="eps")


def test_fourth_quarter_is_known_with_both_of_its_terms(lake):
    reader = append_figures(lake, [*EARNINGS, ("2023-01-01", "2023-09-30", 7, "2024-03-01")])
    assert read_values(reader, "2024-02-01T11:59Z", period="quarter") == [2, 3, 2.5]
    for as_of, value, filed in (("2024-02-02", 2.75, "2024-02-01"), ("2024-04-01", 3.25, "2024-03-01")):
        quarter = reader.latest("fundamental", as_of=as_of, period="quarter")
        expected = "2023-10-01T04:00:00Z", f"{filed}T12:00:00Z", value, "derived"
        [(start, *rest)] = to_tuples(quarter, "period_start", "available_at", "value", "source")
        assert (start[:10], *rest) == (expected[0][:10], *expected[1:])


@pytest.mark.parametrize("omitted_index", [None, 2, 3])
def test_quarters_and_trailing_years_come_from_any_sufficient_figures(lake, omitted_index):
    reader = append_figures(lake, [row for index, row in enumerate(EARNINGS) if index != omitted_index])
    if omitted_index == 2:
        append_figures(lake, [("2023-01-01", "2023-06-30", 5, "2023-08-01")])
    assert read_values(reader, period="quarter") == [2, 3, 2.5, 2.75, 4]
    assert read_values(reader, period="ttm") == [10.25, 12.25]
    assert read_values(reader, period="ttm", start="2024-02-01") == [12.25]


def test_trailing_year_of_half_yearly_reports(lake):
    halves = [("2023-01-01", "2023-06-30", 4, "2023-08-01"), ("2024-01-01", "2024-06-30", 7, "2024-08-01")]
    assert read_values(append_figures(lake, [*halves, EARNINGS[4]]), period="ttm") == [10.25, 13.25]


def test_terms_from_either_side_of_a_split_and_a_rename_are_in_the_same_shares(lake):
    append_figures(lake, EARNINGS[:4])
    append_figures(lake, [("2023-01-01", "2023-12-31", 5, "2024-02-01")], instrument="US:B")
    append_figures(lake, [("2023-07-01", "2023-09-30", 100, "2023-11-01")], "count", "shares")
    append_figures(lake, [("2023-07-01", "2023-09-30", 250, "2023-11-01")], "income", "USD")
    append_rows(lake, "instrument", make_rename("US:A", "US:B", "2023-12-01"))
    splits = make_split("US:B", "2024-01-10", 2), make_split("US:B", "2024-06-10", 5)
    append_rows(lake, "corporate_action", *splits)
    reader, options = Lake(lake), {"period": "quarter", "instruments": "US:B", "follow_renames": True}
    assert read_values(reader, metric="eps", **options) == [2, 3, 2.5, 1.25]
    assert read_values(reader, "2024-03-01", metric="eps", adjust="splits", **options) == [1, 1.5, 1.25, 1.25]
    assert read_values(reader, last=1, adjust="all", **options) == [1000, 250, 0.25]


def test_share_counts_are_not_added(lake):
    reader = append_figures(lake, EARNINGS, "count", "shares")
    assert read_values(reader, period="quarter") == [2, 3, 2.5, 4]
    assert read_values(reader, period="ttm") == [10.25]


def test_command_selects_by_metric_and_period(lake, cli):
    append_figures(lake, EARNINGS)
    options = "--lake", lake, "--as-of", "now", "--metric", "eps", "--period", "ttm", "--last", 1
    assert json.loads(cli("replay", "read", "fundamental", *options).out)["value"] == 12.25


def test_invalid_filter_is_named(lake):
    reader = append_figures(lake, EARNINGS)
    assert read_values(reader, metric="other", period="ttm", adjust="splits") == []
    with pytest.raises(InputError, match="period must be one of instant, quarter, year, ttm, not 'annual'"):
        read_values(reader, period="annual")
    with pytest.raises(InputError, match="select fundamentals, not bar"):
        reader.latest("bar", as_of="now", metric="eps")


def test_sec_sample_shows_each_restatement_from_its_filing(lake, cli, samples):
    cli("ingest", "files", samples / "sec/lpa_facts.json", "--instrument", "US:LPA", "--lake", lake)
    rows = pl.DataFrame({"time": ["2024-04-26", "2024-06-01", "2025-06-01"], "instrument": "US:LPA"})
    options = {"metric": "BasicEarningsLossPerShare", "period": "ttm", "columns": "value"}
    assert Lake(lake).join_as_of(rows, "fundamental", **options)["value"].to_list() == [None, 0.019, -0.94]
    previous = Lake(lake).join_as_of(rows, "fundamental", offset=1, **options)
    assert previous["value"].to_list() == [None, 0.048, 0.11]
