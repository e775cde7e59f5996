"""Reads, checks, the pipeline and backtests agree on which company an action has, and on its effect."""

from itertools import permutations

import numpy as np
import polars as pl
import pytest

import ingest
from ingest.pipeline import run_pipeline
from ingest.undo import undo
from replay import InputError, Lake
from replay.backtest import backtest
from tests.support.helpers import compute_digest, make_bars, read_events
from tests.support.reference_rows import (
    append_rows,
    make_dividend,
    make_listing,
    make_rename,
    make_split,
    to_tuples,
)
from tests.support.trading import make_orders

SYMBOL_ORDERS = pytest.mark.parametrize(("old", "new"), [("S:AAA", "S:ZZZ"), ("S:ZZZ", "S:AAA")])


def add_daily_bars(lake, instrument, start, closes):
    ingest.append(lake, "bar", make_bars(closes, start, "1d", instrument))


def read_closes(lake, as_of="now", **filters):
    return Lake(lake).read("bar", as_of=as_of, adjust="all", **filters)["close"].to_list()


def read_exported_closes(lake, symbol):
    gold = run_pipeline(lake, "stocks_daily", "2024-01-01", "2024-01-31", skip_ingest=True).gold
    return np.fromfile(gold / "features" / symbol / "close.day.bin", "<f4")[1:].tolist()


def compute_final_equity(lake, instrument):
    """Buy 10 shares at the open of 2024-01-02 with 1000 in cash, and hold them."""
    result = backtest(
        lake,
        make_orders(("2024-01-01T12:00", instrument, 10)),
        start="2024-01-01",
        end="2024-01-20",
        cash=1000,
    )
    return result.equity["equity"][-1]


def test_dividends_of_one_ex_date_add_up(lake):
    add_daily_bars(lake, "S:A", "2024-01-01", [100, 100, 80])
    special = make_dividend("S:A", "2024-01-03", 15, subtype="special")
    append_rows(lake, "corporate_action", make_dividend("S:A", "2024-01-03", 5), special)
    assert read_closes(lake) == pytest.approx([80] * 3)
    assert read_exported_closes(lake, "a") == pytest.approx([100] * 3)
    assert compute_final_equity(lake, "S:A") == 1000


def test_dividends_that_add_up_to_the_price_are_rejected(lake):
    add_daily_bars(lake, "S:A", "2024-01-01", [100, 100])
    append_rows(lake, "corporate_action", make_dividend("S:A", "2024-01-03", 60))
    with pytest.raises(InputError, match=r"dividend of 110 .* last close of 100"):
        append_rows(lake, "corporate_action", make_dividend("S:A", "2024-01-03", 50, subtype="special"))


@SYMBOL_ORDERS
@pytest.mark.parametrize(
    ("old_listings", "new_listings"),
    [
        ([{"amount": 1.0}], [{"amount": 1.0}, {"amount": 1.0, "subtype": "special"}]),
        ([{"amount": 1.0}], [{"amount": 1.0, "subtype": "special"}]),
        ([{"amount": 1.0, "action_id": "a"}], [{"amount": 1.0, "action_id": name} for name in "bc"]),
        ([{"amount": 2.0, "source": "a"}], [{"amount": 2.001, "source": "b"}]),
    ],
)
def test_dividend_under_two_symbols_applies_once(lake, old, new, old_listings, new_listings):
    add_daily_bars(lake, old, "2024-01-01", [100, 100])
    add_daily_bars(lake, new, "2024-01-03", [100, 98])
    append_rows(lake, "instrument", make_rename(old, new, "2024-01-03"))
    for symbol, listings in ((old, old_listings), (new, new_listings)):
        rows = [
            make_dividend(symbol, "2024-01-04", 0, announced="2023-12-20") | fields for fields in listings
        ]
        append_rows(lake, "corporate_action", *rows)
    assert read_closes(lake) == pytest.approx([98] * 4)
    assert read_exported_closes(lake, new[2:].lower()) == pytest.approx([100] * 2)
    assert compute_final_equity(lake, old) == 1000


def test_duplicate_listing_applies_after_the_other_is_retracted(lake):
    add_daily_bars(lake, "S:X", "2024-01-01", [100, 100])
    add_daily_bars(lake, "S:Y", "2024-01-03", [100, 25])
    append_rows(lake, "instrument", make_rename("X", "S:Y", "2024-01-03"))
    first = make_split("S:X", "2024-01-04", 4)
    append_rows(
        lake, "corporate_action", first | {"announced": "2023-12-20"}, make_split("S:Y", "2024-01-04", 4)
    )
    append_rows(lake, "corporate_action", first | {"retracted": True}, known_at="2024-01-10")
    assert read_closes(lake, "2024-01-09") == read_closes(lake) == [25] * 4
    assert compute_final_equity(lake, "S:X") == 1000


def test_action_stays_with_its_company_through_a_correction_and_a_reuse_of_its_symbol(lake):
    add_daily_bars(lake, "S:X", "2024-01-01", [100, 100])
    add_daily_bars(lake, "S:Y", "2024-01-03", [100, 98])
    append_rows(lake, "instrument", make_rename("X", "S:Y", "2024-01-03"))
    append_rows(lake, "corporate_action", make_dividend("S:X", "2024-01-04", 1, announced="2023-12-20"))
    append_rows(lake, "corporate_action", make_dividend("S:X", "2024-01-04", 2), known_at="2024-01-10")
    assert read_closes(lake, "2024-01-09") == pytest.approx([99, 99, 99, 98])
    assert read_closes(lake) == pytest.approx([98] * 4)
    assert compute_final_equity(lake, "S:X") == 1000
    assert to_tuples(Lake(lake).latest("corporate_action", as_of="now"), "instrument", "amount") == [
        ("S:Y", 2)
    ]

    append_rows(
        lake, "instrument", make_listing("S:Y", "2024-02-01", "delisted"), make_listing("S:Y", "2024-03-01")
    )
    assert read_closes(lake) == pytest.approx([98] * 4)


def add_renamed_bars(lake):
    """Store 40 days of S:NEW from 2024-01-01, which fall to a quarter on 2024-02-05."""
    add_daily_bars(
        lake, "S:NEW", "2024-01-01", [(100 + day % 2) / (4 if day >= 35 else 1) for day in range(40)]
    )


def add_old_split(lake):
    append_rows(lake, "corporate_action", make_split("S:OLD", "2024-02-05", 4, announced="2023-12-01"))


def add_rename(lake, **options):
    append_rows(lake, "instrument", make_rename("OLD", "S:NEW", "2024-01-01"), **options)


def read_outliers(lake, as_of="now"):
    return to_tuples(Lake(lake).read("flag", as_of=as_of).filter(check="outlier"), "ts")


def test_split_announced_under_the_previous_symbol_is_no_outlier_in_any_import_order(tmp_path):
    digests = set()
    for index, steps in enumerate(permutations([add_renamed_bars, add_old_split, add_rename])):
        for step in steps:
            step(lake := tmp_path / str(index))
        assert read_events(lake, kinds="flag") == []
        digests.add(compute_digest(lake))
    assert len(digests) == 1


def test_outlier_is_retracted_when_the_rename_becomes_known(lake):
    add_renamed_bars(lake)
    add_old_split(lake)
    add_rename(lake, known_at="2024-03-01")
    assert [len(read_outliers(lake, as_of)) for as_of in ("2024-02-29", "2024-03-01")] == [1, 0]


def test_outlier_returns_when_the_rename_is_undone(lake):
    add_renamed_bars(lake)
    add_old_split(lake)
    add_rename(lake)
    undo(lake, Lake(lake).version)
    assert len(read_outliers(lake)) == 1


def test_split_makes_no_outlier_of_preadjusted_prices(lake, tmp_path):
    make_bars([100 + day % 2 for day in range(40)], timeframe="1d").write_parquet(
        tmp_path / "adjusted.parquet"
    )
    ingest.import_files(lake, tmp_path / "adjusted.parquet", preadjusted=True)
    append_rows(lake, "corporate_action", make_split("SIM:A", "2024-02-05", 4))
    assert read_events(lake, kinds="flag") == []


def test_moneyness_applies_a_split_announced_under_the_previous_symbol(lake):
    days = pl.Series(["2024-03-05", "2024-03-06"])
    for name, closes in (("US:NEW", [800, 200]), ("OPRA:NEW240315P00200000", [1, 2])):
        frame = make_bars(closes, timeframe="1d", instrument=name).with_columns(ts=days)
        ingest.append(lake, "bar", frame, source="polygon", lag="0s" if name.startswith("OPRA") else "6h")
    append_rows(lake, "instrument", make_rename("OLD", "US:NEW", "2024-03-01"))
    append_rows(lake, "corporate_action", make_split("US:OLD", "2024-03-06", 4, announced="2024-02-01"))
    report = run_pipeline(lake, "options_daily", *days, skip_ingest=True, skip_convert=True)
    assert pl.read_parquet(report.silver).sort("ts")["moneyness"].to_list() == [None, 1.0]


@pytest.mark.parametrize("timeframe", ["1w", "1mo"])
@pytest.mark.parametrize(
    "action", [make_dividend("S:A", "2024-01-03", 1), make_split("S:A", "2024-01-03", 2)]
)
def test_action_before_the_first_close_adjusts_no_timeframe(lake, timeframe, action):
    append_rows(lake, "corporate_action", action)
    add_daily_bars(lake, "S:A", "2024-01-03", [100, 110, 90, 105, 95] * 7)
    add_daily_bars(lake, "S:B", "2024-01-01", [10] * 37)
    ingest.aggregate(lake, timeframe)
    raw = Lake(lake).read("bar", as_of="now", timeframe=timeframe)
    assert set(raw["instrument"]) == {"S:A", "S:B"}
    assert Lake(lake).read("bar", as_of="now", timeframe=timeframe, adjust="all").equals(raw)


def test_dividend_above_the_price_affects_only_its_own_instrument(lake, get_warnings):
    append_rows(
        lake, "corporate_action", make_dividend("S:A", "2024-01-02", 6), make_dividend("S:B", "2024-01-02", 1)
    )
    add_daily_bars(lake, "S:A", "2024-01-01", [5, 4])
    add_daily_bars(lake, "S:B", "2024-01-01", [10, 9])
    assert read_closes(lake) == [None, 9, 4, 9]
    assert "S:A's dividend of 6" in get_warnings()
    assert read_exported_closes(lake, "b") == pytest.approx([10, 10])
    assert read_exported_closes(lake, "a") == pytest.approx([5, np.nan], nan_ok=True)
