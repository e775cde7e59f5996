import runpy
from datetime import date
from pathlib import Path

import polars as pl
import pytest

import ingest
from tests.support.helpers import make_bars
from tests.support.trading import store_tuples

EXAMPLES = Path(__file__).parents[3] / "examples"


def load_example_main(example):
    return runpy.run_path(EXAMPLES / f"{example}.py")["main"]


def test_momentum_holds_the_strongest_liquid_instrument_of_each_month(lake, tmp_path):
    days = range(150)
    closes = {
        "SIM:EARLY": [100 + min(day, 140 - day) for day in days],
        "SIM:LATE": [(100 + max(day - 70, 0)) / (2 if day >= 80 else 1) for day in days],
        "SIM:THIN": [100 + 5 * day for day in days],
    }
    volumes = {"SIM:EARLY": 1000.0, "SIM:LATE": 1000.0, "SIM:THIN": 1.0}
    market = [
        make_bars(closes[name], timeframe="1d", instrument=name, volume=volumes[name]) for name in closes
    ]
    ingest.append(lake, "bar", pl.concat(market))
    store_tuples(
        lake, "corporate_action", "instrument ts action ratio", ("SIM:LATE", "2024-03-21", "split", 2.0)
    )
    ingest.universe(lake, "liquid", 2)

    out = tmp_path / "out"
    load_example_main("momentum")(
        date(2024, 3, 1), date(2024, 4, 20), universe="liquid", days=20, count=1, lake=lake, out=out
    )

    fills = pl.read_csv(out / "fills.csv")
    assert fills.select("fill_time", "instrument", pl.col("quantity").sign(), "price").rows() == [
        ("2024-03-02T00:00:00Z", "SIM:EARLY", 1, 161),
        ("2024-04-02T00:00:00Z", "SIM:EARLY", -1, 148),
        ("2024-04-02T00:00:00Z", "SIM:LATE", 1, 61),
    ]
    assert fills["quantity"][0] == pytest.approx(1e6 / 159)


def test_funding_carry_earns_the_funding_whatever_the_price_does(lake, tmp_path, capsys):
    names = ["PERP:RICH", "SPOT:RICH", "PERP:POOR", "SPOT:POOR", "PERP:UNHEDGED"]
    ingest.append(
        lake, "bar", pl.concat(make_bars([100] * 30 + [120] * 18, instrument=name) for name in names)
    )
    rates = {"PERP:RICH": 0.001, "PERP:POOR": 0.00001, "PERP:UNHEDGED": 0.01}
    times = [f"2024-01-0{day}T{hour:02}:00" for day in (1, 2) for hour in (0, 8, 16)][1:]
    store_tuples(
        lake,
        "funding",
        "instrument ts rate",
        *[(name, time, rates[name]) for name in rates for time in times],
    )

    out = tmp_path / "out"
    load_example_main("funding_carry")(
        "2024-01-01", "2024-01-03", perpetuals="PERP", spot="SPOT", count=1, lake=lake, out=out
    )

    fills = pl.read_csv(out / "fills.csv").select("instrument", "quantity")
    assert fills.rows() == [("PERP:RICH", -5000), ("SPOT:RICH", 5000)]
    assert pl.read_csv(out / "equity.csv")["equity"][-1] == pytest.approx(1e6 + 2 * 600 - 200)
    assert "funding cost -1,200.00" in " ".join(capsys.readouterr().out.split())
