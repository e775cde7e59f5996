"""Market orders give one result in `backtest` and the broker, however the reference events arrive."""

from random import Random

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import ingest
import replay
from replay.backtest import backtest
from replay.backtest.broker import SimulatedBroker
from replay.times import DAY, ParsedTime
from tests.support.company_market import DAY_COUNT, START, CompanyMarket, get_time
from tests.support.incremental_source import remove_history

WINDOW = {"start": ParsedTime(START), "end": ParsedTime(get_time(DAY_COUNT + 8))}
ACCOUNT = {"cash": 10_000.0, "fee_bps": 5, "haircut": 0.25, "borrow_rate": 0.1}
FILL_COLUMNS = ["order_time", "fill_time", "origin", "instrument", "quantity", "price", "fee"]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 7))]


def write_market(lake, seed):
    market, random = CompanyMarket(seed), Random(seed)
    market.write(lake)
    funding = [
        {"instrument": bar["instrument"], "ts": (ts := bar["ts"] + DAY // 3), "rate": random.gauss(0, 0.01)}
        | {"available_at": ts + random.choice([0, DAY // 24, 2 * DAY])}
        for bar in random.sample(market.rows["bar"], 12)
    ]
    ingest.append(lake, "funding", pl.DataFrame(funding))


def run_broker(stream, seed, amount):
    """Trade at random on the symbols of the bars so far. Return the result and the orders."""
    broker = SimulatedBroker(stream, max_volume_fraction=None, **ACCOUNT)
    random, symbols, rows = Random(seed), [], []
    for event in broker:
        if event.kind == "bar":
            symbols = [*symbols[-5:], event.instrument]
        if (
            event.kind != "bar"
            or random.random() < 0.6
            or (amount == "weight" and rows and rows[-1][0] == event.available_at)
        ):
            continue
        if amount == "weight":
            values = {symbol: random.uniform(-0.4, 0.6) for symbol in random.choices(symbols, k=2)}
            broker.set_target_weights(values)
        else:
            values = {random.choice(symbols): random.choice([-7.0, -3.0, 3.0, 7.0])}
            broker.submit_order(*next(iter(values.items())))
        rows += [(event.available_at, *item) for item in values.items()]
    orders = pl.DataFrame(rows, ["time", "instrument", amount], orient="row")
    return broker.get_result(), orders.with_columns(pl.col("time").cast(pl.Datetime("ns", "UTC")))


def assert_same_result(result, expected):
    fills, expected_fills = (each.fills[FILL_COLUMNS].sort(FILL_COLUMNS) for each in (result, expected))
    assert len(fills) > 10
    assert_frame_equal(fills, expected_fills, rel_tol=1e-9)
    assert_frame_equal(result.equity, expected.equity, rel_tol=1e-9)
    assert_frame_equal(result.positions, expected.positions, rel_tol=1e-9)
    for name in ("max_drawdown", "peak_leverage", "dividends", "funding_cost", "borrow_cost", "profit"):
        assert result.summary[name] == pytest.approx(expected.summary[name], rel=1e-9), name
    assert result.instruments["profit"].sum() == pytest.approx(result.summary["profit"])


@pytest.mark.parametrize("seed", SEEDS)
def test_broker_equals_backtest(lake, seed):
    write_market(lake, seed)
    stream = replay.Lake(lake).stream(**WINDOW, kinds="bar")
    for amount in ("quantity", "weight"):
        result, orders = run_broker(stream, seed, amount)
        assert_same_result(result, backtest(lake, orders, **WINDOW, **ACCOUNT, dates_at="start"))
    assert_same_result(run_broker(remove_history(stream), seed, "weight")[0], result)
