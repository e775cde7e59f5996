"""Which company a symbol, and a fact that is stored under it, belongs to."""

from itertools import permutations

import pytest

import ingest
from replay import Lake
from replay.backtest import backtest
from tests.support.helpers import make_bars, read_events
from tests.support.reference_rows import append_rows, make_listing, make_membership, make_rename, to_tuples
from tests.support.trading import make_orders


@pytest.mark.parametrize(
    ("old", "previous_id", "new"),
    [
        ("X:OLD/USDT:USDT", "OLD/USDT:USDT", "X:NEW/USDT:USDT"),
        ("X:OLD/USDT:USDT", "X:OLD/USDT:USDT", "X:NEW/USDT:USDT"),
        ("Y:OLD/USDT:USDT", "Y:OLD/USDT:USDT", "X:NEW/USDT:USDT"),
        ("X:OLD/USDT:USDT", "OLD/USDT:USDT", "X:NEW"),
        ("X:dex:OLD", "dex:OLD", "X:dex:NEW"),
        ("Y:OLD", "Y:OLD", "X:NEW"),
    ],
)
def test_rename_is_followed_when_a_symbol_contains_a_colon(lake, old, previous_id, new):
    ingest.append(lake, "bar", make_bars([1, 2], "2024-01-01", "1d", old))
    ingest.append(lake, "bar", make_bars([3], "2024-01-03", "1d", new))
    append_rows(lake, "instrument", make_rename(previous_id, new, "2024-01-03"))
    append_rows(lake, "universe", make_membership(old, "2024-01-01"))
    assert Lake(lake).read("bar", as_of="now", instruments=new, last=3)["close"].to_list() == [1, 2, 3]
    assert Lake(lake).universe("top", as_of="now")["instrument"].to_list() == [new]


def test_two_holders_of_a_symbol_keep_their_own_figures(lake):
    append_rows(lake, "instrument", make_rename("X", "S:Y", "2024-03-01"), make_listing("S:X", "2024-04-01"))
    figure = {"instrument": "S:X", "ts": "2023-12-31", "metric": "eps", "unit": "USD"}
    append_rows(lake, "fundamental", figure | {"value": 1.0, "announced": "2024-02-01"})
    append_rows(lake, "fundamental", figure | {"value": 7.0, "announced": "2024-05-01"})
    append_rows(lake, "fundamental", figure | {"value": 7.0, "retracted": True}, known_at="2024-07-01")

    def read_figures(as_of, **filters):
        return to_tuples(Lake(lake).latest("fundamental", as_of=as_of, **filters), "instrument", "value")

    assert read_figures("2024-06-01") == [("S:X", 7), ("S:Y", 1)]
    assert read_figures("2024-06-01", instruments="S:X") == [("S:X", 7)]
    assert read_figures("now") == [("S:Y", 1)]


def add_bars_of_two_holders(lake):
    closes = [100 + day % 2 for day in range(35)] + [None] * 3 + [30 + day % 2 for day in range(5)]
    ingest.append(lake, "bar", make_bars(closes, "2024-01-01", "1d", "S:X"))


def add_reassignment(lake, **options):
    append_rows(
        lake,
        "instrument",
        make_listing("S:X", "2024-02-05", "delisted"),
        make_listing("S:X", "2024-02-08"),
        **options,
    )


@pytest.mark.parametrize("steps", list(permutations([add_bars_of_two_holders, add_reassignment])))
def test_checks_do_not_compare_two_holders_of_a_symbol(lake, steps):
    for step in steps:
        step(lake)
    assert read_events(lake, kinds="flag") == []


def test_flags_between_two_holders_are_retracted_when_the_reassignment_becomes_known(lake):
    add_bars_of_two_holders(lake)
    add_reassignment(lake, known_at="2024-03-01")
    assert set(Lake(lake).read("flag", as_of="2024-02-29")["check"]) == {"gap", "outlier"}
    assert Lake(lake).read("flag", as_of="2024-03-01").is_empty()


def add_late_renames(lake, *pairs):
    append_rows(
        lake,
        "instrument",
        *(make_rename(*pair, "2024-01-04", announced="2024-01-05T12:00Z") for pair in pairs),
    )


def add_closes(lake, **series):
    for symbol, closes in series.items():
        ingest.append(lake, "bar", make_bars(closes, timeframe="1d", instrument=f"S:{symbol}"))


def compute_profit(lake, instrument, time="2024-01-01T12:00"):
    result = backtest(
        lake, make_orders((time, instrument, 1)), start="2024-01-01", end="2024-01-12", cash=100
    )
    return result.equity["equity"][-1] - 100


def test_positions_follow_a_late_swap_of_symbols(lake):
    add_late_renames(lake, ("S:A", "S:B"), ("S:B", "S:A"))
    add_closes(lake, A=[10, 10, 10, 50, 50, 50, 55], B=[50, 50, 50, 10, 10, 10, 12])
    assert [compute_profit(lake, symbol) for symbol in ("S:A", "S:B")] == [2, 5]


@pytest.mark.parametrize(("first", "second"), list(permutations("AB")))
def test_positions_follow_a_late_rename_into_a_released_symbol(lake, first, second):
    add_late_renames(lake, (first, f"S:{second}"), ("C", f"S:{first}"))
    closes = {first: [10, 10, 10, 50, 50, 50, 55], second: [None] * 3 + [10, 10, 10, 12]}
    add_closes(lake, C=[50, 50, 50], **closes)
    assert [compute_profit(lake, f"S:{symbol}") for symbol in (first, "C")] == [2, 5]


def test_positions_follow_a_rename_that_is_known_after_its_symbol_is_listed_again(lake):
    add_late_renames(lake, ("S:A", "S:B"))
    append_rows(lake, "instrument", make_listing("S:A", "2024-01-05"))
    add_closes(lake, A=[10, 10, 10, None, 50, 50, 55], B=[None] * 3 + [10, 10, 10, 12])
    assert compute_profit(lake, "S:A") == 2
    assert compute_profit(lake, "S:A", "2024-01-05T06:00") == 5


def test_order_after_a_late_swap_is_for_the_new_holder_of_its_symbol(lake):
    add_late_renames(lake, ("S:A", "S:B"), ("S:B", "S:A"))
    add_closes(lake, A=[10, 10, 10, 50, 50, 50, 55], B=[50, 50, 50, 10, 10, 10, 12])
    assert [compute_profit(lake, symbol, "2024-01-05T18:00") for symbol in ("S:A", "S:B")] == [5, 2]
