from datetime import date

import polars as pl
import pytest

import ingest
from replay import InputError, Lake
from tests.support.helpers import make_bars, read_events
from tests.support.reference_rows import append_rows, make_listing, make_rename, to_tuples


def append_quote(lake, day, **prices):
    frames = [make_bars([price], day, "1d", f"OPRA:{symbol}") for symbol, price in prices.items()]
    ingest.append(lake, "bar", pl.concat(frames))


def read_chain(lake, as_of, *columns):
    return to_tuples(Lake(lake).chain("US:PCAR", as_of=as_of), *columns)


def test_chain_contains_known_unexpired_contracts(lake):
    append_quote(lake, "2023-01-03", PCAR230120C00100000=3, PCAR230217P00090000=1, PCARX230217P00090000=9)
    append_quote(lake, "2023-01-10", PCAR230217C00110000=2, PCAR230217P00090000=1.5)
    append_rows(lake, "instrument", make_listing("OPRA:PCAR230317C00100000", "2023-01-09"))
    assert read_chain(
        lake, "2023-01-05", "expiry", "right", "strike", "last_price", "multiplier", "deliverables"
    ) == [
        (date(2023, 1, 20), "call", 100, 3, 100, "100 PCAR"),
        (date(2023, 2, 17), "put", 90, 1, 100, "100 PCAR"),
    ]
    assert read_chain(lake, "2023-01-20T20:00", "last_price") == [(3,), (1.5,), (2,), (None,)]
    assert read_chain(lake, "2023-01-22", "strike") == [(90,), (110,), (100,)]
    assert read_chain(lake, "2022-01-01", "strike") == []
    with pytest.raises(InputError, match="never held 'US:PCRA', or an option on it; did you mean 'PCAR'"):
        Lake(lake).chain("US:PCRA", as_of="now")


def test_adjustment_changes_root_strike_and_deliverables(lake):
    append_quote(lake, "2023-02-07", PCAR230217C00100000=12, PCAR230217C00120000=1)
    append_quote(lake, "2023-02-08", PCAR1230217C00066670=8, PCAR230217C00075000=2)
    terms = {"new_root": "PCAR1", "strike_divisor": 1.5, "multiplier": 150.0, "deliverables": "150 PCAR"}
    memo = {"instrument": "US:PCAR", "memo": "51729", "ts": "2023-02-08", "announced": "2023-01-05", **terms}
    append_rows(lake, "option_adjustment", memo)
    columns = "instrument", "multiplier", "deliverables", "memo", "former_symbol", "last_price"
    assert read_chain(lake, "2023-02-08T04:00", "strike", "multiplier", "memo") == [
        (100, 100, None),
        (120, 100, None),
    ]
    assert read_chain(lake, "2023-02-09", *columns) == [
        ("OPRA:PCAR1230217C00066670", 150, "150 PCAR", "51729", "OPRA:PCAR230217C00100000", 8),
        ("OPRA:PCAR230217C00075000", 100, "100 PCAR", None, None, 2),
        ("OPRA:PCAR1230217C00080000", 150, "150 PCAR", "51729", "OPRA:PCAR230217C00120000", None),
    ]


def test_integer_split_divides_strikes_and_root_without_memo_has_null_terms(lake):
    append_quote(lake, "2023-02-07", PCAR230217C00100000=12, PCAR2230217C00010000=1)
    append_rows(
        lake,
        "option_adjustment",
        {"instrument": "US:PCAR", "memo": "1", "ts": "2023-02-08", "strike_divisor": 4.0},
    )
    assert read_chain(lake, "2023-02-09", "root", "strike", "multiplier") == [
        ("PCAR2", 10, None),
        ("PCAR", 25, 100),
    ]


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        (
            {"new_root": "PCAR1"},
            [
                ("PCAR1", 100, 100, None, None),
                ("PCAR", 100, 100, "100 PCAR", 2),
                ("PCAR1", 200, 100, None, None),
            ],
        ),
        ({"strike_divisor": 2.0}, [("PCAR", 50, 100, "100 PCAR", None), ("PCAR", 100, 100, "100 PCAR", 2)]),
    ],
)
def test_adjusted_contract_remains_when_its_former_symbol_is_reused(lake, terms, expected):
    append_quote(lake, "2023-02-07", PCAR230217C00100000=12, PCAR230217C00200000=1)
    append_quote(lake, "2023-02-09", PCAR230217C00100000=2)
    append_rows(
        lake, "option_adjustment", {"instrument": "US:PCAR", "memo": "1", "ts": "2023-02-08", **terms}
    )
    assert (
        read_chain(lake, "2023-02-10", "root", "strike", "multiplier", "deliverables", "last_price")
        == expected
    )


def test_chain_follows_a_rename_and_excludes_the_next_holder(lake, cli):
    append_quote(lake, "2023-01-03", OLD230317C00100000=3, OLD230317P00100000=4, OLD1230317C00050000=5)
    append_quote(lake, "2023-02-02", PCAR230317C00100000=6, PCAR1230317P00050000=7)
    append_quote(lake, "2023-02-09", OLD230317C00007000=1)
    append_rows(
        lake, "instrument", make_rename("OLD", "US:PCAR", "2023-02-01"), make_listing("US:OLD", "2023-02-08")
    )
    memo = {"instrument": "US:OLD", "memo": "1", "ts": "2023-01-02", "new_root": "OLD1", "multiplier": 150.0}
    append_rows(lake, "option_adjustment", memo)
    assert read_chain(lake, "2023-02-10", "instrument", "former_symbol", "multiplier", "last_price") == [
        ("OPRA:PCAR1230317C00050000", "OPRA:OLD1230317C00050000", 150, 5),
        ("OPRA:PCAR1230317P00050000", None, 150, 7),
        ("OPRA:PCAR230317C00100000", "OPRA:OLD230317C00100000", 100, 6),
        ("OPRA:PCAR230317P00100000", "OPRA:OLD230317P00100000", 100, 4),
    ]
    assert read_chain(lake, "2023-01-31", "strike") == []
    assert len(Lake(lake).chain("PCAR", as_of="2023-02-10")) == 4
    for as_of, strikes in (("2023-01-31", [50, 100, 100]), ("2023-02-10", [7])):
        result = cli("replay", "chain", "US:OLD", "--as-of", as_of, "--lake", lake)
        assert [row["strike"] for row in result.rows] == strikes


def test_padded_symbol_is_the_same_contract(tmp_path):
    for name, venue in (
        ("OPRA:X240119C00100000", None),
        ("OPRA:X     240119C00100000", None),
        ("X     240119C00100000", "OPRA"),
    ):
        ingest.append(
            tmp_path / "padded", "bar", make_bars([1.0], "2024-01-02T15:00", instrument=name), venue=venue
        )
    assert [event.instrument for event in read_events(tmp_path / "padded")] == ["OPRA:X240119C00100000"]
