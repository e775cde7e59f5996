import polars as pl
import pytest

import ingest
from replay.backtest import backtest
from tests.support.helpers import make_bars
from tests.support.reference_rows import append_rows, make_listing, make_rename, make_split


def get_equity_of_one_share(lake, symbol, **options):
    orders = pl.DataFrame({"time": ["2024-01-01T12:00Z"], "instrument": symbol, "quantity": 1.0})
    result = backtest(lake, orders, start="2024-01-01", end="2024-01-08", cash=10, **options)
    return result.equity["equity"].to_list()


@pytest.mark.parametrize(("haircut", "proceeds"), [(0, 10), (0.5, 5)])
def test_split_reported_after_a_delisting_corrects_the_proceeds(lake, haircut, proceeds):
    append_rows(lake, "instrument", make_listing("SIM:A", "2024-01-05", "delisted"))
    append_rows(lake, "corporate_action", make_split("SIM:A", "2024-01-04", 2, announced="2024-01-06T12:00Z"))
    ingest.append(lake, "bar", make_bars([10, 10, 10, 5], timeframe="1d"))
    assert get_equity_of_one_share(lake, "SIM:A", haircut=haircut)[-3:] == [proceeds / 2, proceeds, proceeds]


@pytest.mark.parametrize(("old", "new"), [("SIM:A", "SIM:B"), ("SIM:B", "SIM:A")])
def test_split_under_both_symbols_applies_once_after_a_late_rename(lake, old, new):
    append_rows(lake, "instrument", make_rename(old, new, "2024-01-04", announced="2024-01-06T12:00Z"))
    append_rows(lake, "corporate_action", make_split(old, "2024-01-05", 2), make_split(new, "2024-01-05", 2))
    frames = (
        make_bars([10] * 3, timeframe="1d", instrument=old),
        make_bars([10, 5, 5, 5], "2024-01-04", "1d", new),
    )
    ingest.append(lake, "bar", pl.concat(frames))
    assert get_equity_of_one_share(lake, old) == [10] * 8
