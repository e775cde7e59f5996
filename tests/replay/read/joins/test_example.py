import runpy
from datetime import date
from pathlib import Path

import polars as pl
import pytest

import ingest
from tests.support.helpers import make_bars
from tests.support.reference_rows import append_rows, make_membership, make_split, to_tuples

EXAMPLE = Path(__file__).parents[4] / "examples" / "training_set.py"


def test_training_set_has_the_features_known_at_each_month_end(lake, tmp_path):
    closes = [(100 + day) / (2 if day >= 45 else 1) for day in range(70)]
    ingest.append(lake, "bar", make_bars(closes, timeframe="1d"))
    ingest.append(lake, "bar", make_bars([5] * 70, timeframe="1d", instrument="SIM:B"))
    append_rows(lake, "corporate_action", make_split("SIM:A", "2024-02-15", 2))
    append_rows(
        lake, "universe", make_membership("SIM:A", "2024-01-01"), make_membership("SIM:B", "2024-02-10")
    )
    year = {"period_start": "2023-01-01", "ts": "2023-12-31", "announced": "2024-02-05"}
    append_rows(
        lake, "fundamental", year | {"metric": "eps", "unit": "USD/shares", "value": 8.0}, instrument="SIM:A"
    )
    ingest.define_kind(lake, "signal", fields={"score": float})
    append_rows(lake, "signal", {"instrument": "SIM:A", "ts": "2024-01-20", "score": 0.7}, lag="1d")

    path, main = tmp_path / "rows.parquet", runpy.run_path(EXAMPLE)["main"]
    main(date(2024, 1, 1), date(2024, 3, 1), universe="top", days=20, metric="eps", lake=lake, out=path)
    rows = to_tuples(
        pl.read_parquet(path), "time", "instrument", "momentum", "eps", "score", "forward_return"
    )
    assert rows == [
        pytest.approx(("2024-02-01T00:00:00Z", "SIM:A", 130 / 110 - 1, None, 0.7, 160 / 131 - 1)),
        pytest.approx(("2024-03-01T00:00:00Z", "SIM:A", 159 / 139 - 1, 4, None, None)),
        ("2024-03-01T00:00:00Z", "SIM:B", 0, None, None, None),
    ]
