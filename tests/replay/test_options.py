from datetime import date

import polars as pl
import pytest

from replay import InputError
from replay.options import extract_occ_root, occ_terms, parse_occ

GOOD = {
    "OPRA:O:SPY230327P00390000": ("SPY", date(2023, 3, 27), "put", 390.0),
    "O:A240119C00000570": ("A", date(2024, 1, 19), "call", 0.57),
    "OPRA:O240119C00055000": ("O", date(2024, 1, 19), "call", 55.0),
    "AAPL  240119C00150100": ("AAPL", date(2024, 1, 19), "call", 150.1),
    "PCAR1230217C00066670": ("PCAR", date(2023, 2, 17), "call", 66.67),
    "SPXW  991231P04500000": ("SPX", date(2099, 12, 31), "put", 4500.0),
}
BAD = ["", "US:AAPL", "AAPL240231C00150000", "AAPL240119X00150000", "AAPL240119C150", "240119C00150000"]


@pytest.mark.parametrize("symbol", GOOD)
def test_a_symbol_gives_its_terms(symbol):
    assert parse_occ(symbol) == GOOD[symbol]


@pytest.mark.parametrize("symbol", BAD)
def test_a_malformed_symbol_is_refused_by_name(symbol):
    with pytest.raises(InputError, match=f"'{symbol}' is no OCC option symbol"):
        parse_occ(symbol)


def test_the_expression_agrees_and_gives_null_for_a_malformed_symbol():
    frame = pl.DataFrame({"symbol": [*GOOD, *BAD]}).select(
        occ_terms(pl.col("symbol")), extract_occ_root(pl.col("symbol"))
    )
    assert [terms and tuple(terms.values()) for terms in frame["contract"]] == [
        *GOOD.values(),
        *[None] * len(BAD),
    ]
    assert frame["root"].head(len(GOOD)).to_list() == ["SPY", "A", "O", "AAPL", "PCAR1", "SPXW"]
