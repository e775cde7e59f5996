import jquantstats
import numpy as np
import polars as pl
import pytest

import ingest
from replay.backtest import backtest
from replay.calendars import resolve_calendar
from replay.times import to_ns
from tests.support.trading import (
    TAPE_WINDOW,
    generate_orders,
    generate_tape,
    make_orders,
    store_trades,
    store_tuples,
)

WEEK = {"start": "2024-01-01", "end": "2024-01-08", "cash": 1000}


@pytest.mark.parametrize(("venue", "sessions_per_year"), [("US", 252), ("SIM", 365)])
def test_ratios_equal_those_of_jquantstats_on_the_venues_sessions(lake, venue, sessions_per_year):
    sessions = resolve_calendar(venue, {}).get_sessions(to_ns("2023-01-01"), to_ns("2024-01-01"))
    dates = pl.Series(sessions.day).cast(pl.Date)
    dates = dates.filter(dates.dt.year() == 2023)
    prices = 100 * np.cumprod(1 + np.random.default_rng(3).normal(0.001, 0.02, len(dates)))
    bars = pl.DataFrame({"ts": dates} | dict.fromkeys(["open", "high", "low", "close"], prices))
    ingest.append(lake, "bar", bars.with_columns(instrument=pl.lit(f"{venue}:A"), timeframe=pl.lit("1d")))
    orders = pl.DataFrame({"time": dates[:1], "instrument": f"{venue}:A", "quantity": 1})
    options = {"start": "2023-01-01", "end": "2024-01-01", "cash": prices[0], "dates_at": "start"}
    result = backtest(lake, orders, **options, every="7d")

    returns = pl.DataFrame({"date": dates, "A": np.append(0, prices[1:] / prices[:-1] - 1)})
    assert result.returns["date"].to_list() == dates.to_list()
    assert result.returns["return"].to_list() == pytest.approx(returns["A"].to_list())
    stats = jquantstats.Data.from_returns(returns, date_col="date").stats
    methods = {"sharpe": stats.sharpe, "sortino": stats.sortino, "volatility": stats.volatility}
    for name, method in (methods | {"annual_return": stats.cagr}).items():
        assert result.summary[name] == pytest.approx(method(periods=sessions_per_year)["A"]), name
    assert result.summary["max_drawdown"] == pytest.approx(stats.max_drawdown()["A"])


def test_a_round_trip_runs_from_flat_to_flat_through_a_split_and_a_reversal(lake):
    prices = [10.0, 12.0, 7.0, 8.0, 9.0]
    store_trades(lake, *[("SIM:A", f"2024-01-0{day}T12:00", price) for day, price in enumerate(prices, 1)])
    store_tuples(
        lake, "corporate_action", "instrument ts action ratio", ("SIM:A", "2024-01-03", "split", 2.0)
    )
    quantities = [10, 10, -50, 10, 1]
    orders = make_orders(
        *[(f"2024-01-0{day}T11:00", "SIM:A", size) for day, size in enumerate(quantities, 1)]
    )
    result = backtest(lake, orders, **WEEK, fee_bps=100)
    trips = result.round_trips.select("quantity", "entry_price", "exit_price", "fees", "profit")
    assert trips.rows() == [pytest.approx((40, 5.5, 7, 5, 55)), pytest.approx((-10, 7, 8, 1.5, -11.5))]
    assert result.summary["win_rate"] == 0.5
    assert result.summary["profit"] == pytest.approx(55 - 11.5 - 0.09)
    mean_equity = np.mean([1000, *result.returns["equity"]])
    assert result.summary["turnover"] == pytest.approx((100 + 120 + 350 + 80 + 9) / mean_equity)


def test_a_round_trip_at_one_price_is_no_win(lake):
    store_trades(lake, *[("SIM:A", f"2024-01-0{day}T12:00", 78.3) for day in (1, 2, 3)])
    for quantities in ([0.1, 0.2, -0.3], [-0.1, -0.2, 0.3]):
        rows = [(f"2024-01-0{day}T11:00", "SIM:A", size) for day, size in enumerate(quantities, 1)]
        result = backtest(lake, make_orders(*rows), **WEEK)
        assert (result.round_trips["profit"].to_list(), result.summary["win_rate"]) == ([0], 0)


def test_round_trips_and_instruments_add_up_to_the_profit(lake):
    tape = generate_tape(2000, instruments=5)
    ingest.append(lake, "trade", tape)
    orders = generate_orders(tape.head(1000), 200).with_columns(pl.col("quantity") / 7)
    closing = orders.group_by("instrument").agg(time=pl.lit(tape["ts"][1500]), quantity=-pl.sum("quantity"))
    result = backtest(lake, pl.concat([orders, closing], how="diagonal"), **TAPE_WINDOW, fee_bps=3)
    profit = pytest.approx(result.summary["profit"])
    assert (result.round_trips["profit"].sum(), result.instruments["profit"].sum()) == (profit, profit)
    assert result.round_trips["exit_time"].is_sorted()
    assert (result.returns["return"] + 1).product() - 1 == pytest.approx(result.summary["return"])


def test_a_run_without_fills_has_no_ratios(lake, tmp_path):
    store_trades(lake, ("SIM:A", "2024-01-01T12:00", 1.0))
    result = backtest(lake, make_orders(), **WEEK)
    assert [result.summary[name] for name in ("sharpe", "sortino", "win_rate", "turnover")] == [None] * 3 + [
        0
    ]
    result.write(tmp_path / "run")
    assert "n/a" in (tmp_path / "run/report.html").read_text()
