from itertools import islice

import polars as pl
import pytest

import ingest
import replay
from replay.backtest import Orders, backtest
from tests.support.helpers import make_bars
from tests.support.trading import make_orders, store_trades, store_tuples, to_text_rows

WEEK = {"start": "2024-01-01", "end": "2024-01-06", "cash": 1000}


def make_weights(*rows):
    return make_orders(*rows, amount="weight")


def store_split(lake, ex_date, ratio, name="SIM:A"):
    store_tuples(lake, "corporate_action", "instrument ts action ratio", (name, ex_date, "split", ratio))


def test_a_position_keeps_its_value_through_a_split_and_a_day_without_trades(lake):
    store_trades(lake, ("SIM:A", "2024-01-01T10:00", 100.0), ("SIM:A", "2024-01-04T10:00", 50.0))
    store_split(lake, "2024-01-03", 2.0)
    result = backtest(
        lake, make_orders(("2024-01-01T09:00", "SIM:A", 5), ("2024-01-04T09:00", "SIM:A", -10)), **WEEK
    )
    assert result.equity["equity"].to_list() == [1000] * 6
    assert result.equity["positions"].to_list() == [0, 500, 500, 500, 0, 0]


def test_open_orders_and_vwaps_allow_for_a_split(lake):
    store_trades(lake, ("SIM:A", "2024-01-01T10:00", 70.0, 1.0), ("SIM:A", "2024-01-02T10:00", 12.0, 7.0))
    store_split(lake, "2024-01-02", 7.0)
    pending = backtest(
        lake, make_orders(("2024-01-01T11:00", "SIM:A", 2), ("2024-01-02T09:00", "SIM:A", 29)), **WEEK
    )
    assert pending.fills.select("quantity", "price").rows() == [(14, 12), (29, 12)]
    spanning = backtest(lake, make_orders(("2024-01-01T09:00", "SIM:A", 2)), **WEEK, fill="vwap", span="2d")
    assert spanning.fills.select("quantity", "price").rows() == [(14, 11)]


@pytest.mark.parametrize(("bought", "sold", "earned"), [(1, 3, 20), (3, 4, 0), (1, 2, 0)])
def test_a_dividend_is_earned_by_holding_into_the_ex_date(lake, bought, sold, earned):
    ingest.append(lake, "bar", make_bars([50] * 5, timeframe="1d"))
    store_tuples(
        lake, "corporate_action", "instrument ts action amount", ("SIM:A", "2024-01-03", "dividend", 2.0)
    )
    result = backtest(
        lake, make_orders((f"2024-01-0{bought}", "SIM:A", 10), (f"2024-01-0{sold}", "SIM:A", -10)), **WEEK
    )
    assert (result.summary["dividends"], result.summary["final_equity"]) == (earned, 1000 + earned)


def test_funding_is_charged_before_the_fills_of_its_instant(lake):
    ingest.append(lake, "bar", make_bars([100, 200, 400, 800], timeframe="8h"))
    rates = [("SIM:A", time, 0.01) for time in ("2024-01-01T08:00", "2024-01-01T16:00", "2024-01-02T00:00")]
    store_tuples(lake, "funding", "instrument ts rate", *rates)
    result = backtest(
        lake, make_orders(("2024-01-01T08:00", "SIM:A", -1), ("2024-01-02T00:00", "SIM:A", 1)), **WEEK
    )
    assert result.summary["funding"] == 2 + 4
    assert result.summary["final_equity"] == 1000 + 6 - 600
    assert result.summary["max_drawdown"] == pytest.approx(-0.594)


def test_positions_and_orders_follow_a_rename_and_not_the_name(lake):
    store_trades(
        lake,
        ("SIM:X", "2024-01-01T10:00", 10.0),
        ("SIM:X", "2024-01-03T09:00", 999.0),
        ("SIM:Y", "2024-01-03T10:00", 12.0),
        ("SIM:X", "2024-01-04T10:00", 998.0),
    )
    store_tuples(
        lake, "instrument", "instrument ts state previous_id", ("SIM:Y", "2024-01-02", "renamed", "SIM:X")
    )
    orders = make_orders(
        ("2024-01-01T09:00", "SIM:X", 5), ("2024-01-01T11:00", "SIM:X", -1), ("2024-01-04", "SIM:X", 1)
    )
    result = backtest(lake, orders, **WEEK)
    fills = [("SIM:X", 5, 10), ("SIM:Y", -1, 12), ("SIM:X", 1, 998)]
    assert result.fills.select("instrument", "quantity", "price").rows() == fills
    assert result.equity["equity"].to_list() == [1000, 1000, 1000, 1010, 1010, 1010]


def test_a_delisting_closes_the_position_less_the_haircut(lake):
    store_trades(
        lake, *[("SIM:A", f"2024-01-0{day}T10:00", price) for day, price in [(1, 10.0), (2, 8.0), (4, 1.0)]]
    )
    store_tuples(lake, "instrument", "instrument ts state", ("SIM:A", "2024-01-03", "delisted"))
    orders = make_orders(("2024-01-01T09:00", "SIM:A", 10), ("2024-01-02T11:00", "SIM:A", -10))
    result = backtest(lake, orders, **WEEK, haircut=0.25)
    assert to_text_rows(result.fills, "fill_time", "quantity", "price", "origin")[1:] == [
        ("2024-01-03T00:00:00Z", -10, 6, "delisting")
    ]
    assert result.equity["equity"].to_list() == [1000, 1000, 980, 960, 960, 960]
    assert result.unfilled["reason"].to_list() == ["delisted first"]


def test_a_contracts_multiplier_scales_its_value_and_fee(lake):
    store_trades(lake, ("SIM:A", "2024-01-01T10:00", 2.0), ("SIM:A", "2024-01-02T10:00", 3.0))
    store_tuples(
        lake, "instrument", "instrument ts state multiplier", ("SIM:A", "2023-01-01", "listed", 100.0)
    )
    result = backtest(lake, make_orders(("2024-01-01", "SIM:A", 1)), **WEEK, fee_bps=100)
    assert (result.fills["fee"].item(), result.summary["final_equity"]) == (2, 1098)


def test_weights_are_sized_on_what_was_known_and_replace_the_portfolio(lake):
    ingest.append(lake, "bar", make_bars([10, 20, 40, 40, 40], timeframe="1d"))
    ingest.append(lake, "bar", make_bars([5, 5, 5, 4, 4], timeframe="1d", instrument="SIM:B"))
    ingest.append(lake, "bar", make_bars([7], start="2024-01-04", timeframe="1d", instrument="SIM:NEW"))
    orders = make_weights(
        ("2024-01-02", "SIM:A", 0.5), ("2024-01-02", "SIM:NEW", 0.5), ("2024-01-04", "SIM:B", -1)
    )
    result = backtest(lake, orders, **WEEK | {"start": "2024-01-02"})
    assert result.fills.select("instrument", "quantity", "price").rows() == [
        ("SIM:A", 50, 20),
        ("SIM:A", -50, 40),
        ("SIM:B", -400, 4),
    ]
    assert result.unfilled.select("instrument", "weight", "reason").rows() == [
        ("SIM:NEW", 0.5, "no price known at the order's time")
    ]


def test_a_weight_is_not_bought_twice_while_its_order_is_open(lake):
    store_trades(lake, ("SIM:A", "2023-12-29T10:00", 20.0), ("SIM:A", "2024-01-04T10:00", 10.0))
    store_split(lake, "2023-12-31", 2.0)
    result = backtest(lake, make_weights(("2024-01-02", "SIM:A", 1), ("2024-01-03", "SIM:A", 1)), **WEEK)
    assert result.fills["quantity"].to_list() == [100]
    assert result.unfilled.is_empty()


def test_days_end_at_the_venues_midnight(lake):
    store_trades(lake, ("XNYS:A", "2024-01-02T15:00Z", 10.0), ("XNYS:A", "2024-01-03T00:30Z", 11.0))
    result = backtest(
        lake,
        make_orders(("2024-01-02T09:00", "XNYS:A", 1)),
        start="2024-01-02",
        end="2024-01-04",
        tz="America/New_York",
    )
    assert to_text_rows(result.equity, "time", "positions") == [
        (f"2024-01-0{d}T05:00:00Z", v) for d, v in [(2, 0), (3, 11), (4, 11)]
    ]


def test_a_strategy_orders_at_the_streams_clock_on_the_streams_version(lake):
    ingest.append(lake, "bar", make_bars([10, 11, 12, 13]))
    stream = replay.Lake(lake).stream("2024-01-01", "2024-01-02", kinds="bar")
    quantities, portfolio = Orders(stream), Orders(stream)
    with pytest.raises(replay.InputError, match="delivered nothing yet"):
        quantities.place("SIM:A", 1)
    for bar in stream:
        if bar.close == 11:
            quantities.place(bar.instrument, 2)
        portfolio.rebalance({bar.instrument: 1} if bar.close == 10 else {})
    ingest.append(lake, "bar", make_bars([99], start="2024-01-01T04:00"))

    result = quantities.backtest(cash=100)
    assert to_text_rows(result.fills, "order_time", "price") == [("2024-01-01T02:00:00Z", 12)]
    assert (result.version, result.summary["final_equity"]) == (0, 102)
    assert portfolio.backtest(cash=100).fills.select("quantity", "price").rows() == [(10, 11), (-10, 12)]


@pytest.fixture
def stream(lake):
    ingest.append(lake, "bar", make_bars([1, 2, 3, 4, 5]))
    return replay.Lake(lake).stream("2024-01-01", "2024-01-02", kinds="bar")


def test_later_loop_without_orders_keeps_the_orders_and_warns(stream, get_warnings):
    orders = Orders(stream)

    def run_strategy(threshold):
        for bar in stream:
            if bar.close > threshold:
                orders.place(bar.instrument, 1)

    run_strategy(2)
    assert len(orders.frame()) == 3
    run_strategy(100)
    assert len(orders.frame()) == 3
    assert "from an earlier loop" in get_warnings()
    run_strategy(3)
    assert len(orders.frame()) == 2


@pytest.mark.parametrize("step_count", [1, 5])
def test_order_outside_a_loop_joins_the_orders_and_never_predates_them(stream, step_count):
    orders = Orders(stream)
    for bar in stream:
        orders.place(bar.instrument, 1)
    assert len(list(islice(stream, step_count))) == step_count
    orders.place("SIM:A", -5)
    hours = orders.frame().select(pl.col("time").dt.hour(), "quantity").rows()
    assert hours == [(1, 1), (2, 1), (3, 1), (4, 1), (5, 1), (5, -5)]


def test_preadjusted_bars_get_no_split_and_no_dividend(lake, tmp_path, get_warnings):
    make_bars([50.0] * 5, timeframe="1d").write_parquet(tmp_path / "adjusted.parquet")
    ingest.import_files(lake, tmp_path / "adjusted.parquet", preadjusted=True)
    store_split(lake, "2024-01-04", 2.0)
    store_tuples(
        lake, "corporate_action", "instrument ts action amount", ("SIM:A", "2024-01-05", "dividend", 1.0)
    )
    result = backtest(lake, make_orders(("2024-01-02", "SIM:A", 10)), **WEEK)
    assert (len(result.fills), set(result.equity["equity"])) == (1, {1000})
    assert "the vendor had adjusted them: the prices of 'SIM:A'" in get_warnings()


def test_an_option_is_for_a_hundred_shares_unless_the_lake_says_otherwise(lake):
    name = "OPRA:X240119C00100000"
    store_trades(lake, (name, "2024-01-02T15:00Z", 1.0), (name, "2024-01-03T15:00Z", 2.0))
    orders = make_orders(("2024-01-02T09:00", name, 1))
    assert backtest(lake, orders, **WEEK).summary["final_equity"] == 1100
    store_tuples(lake, "instrument", "instrument ts state multiplier", (name, "2023-01-03", "listed", 10.0))
    assert backtest(lake, orders, **WEEK).summary["final_equity"] == 1010


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (("SIM:Y", "2024-01-02", "renamed", "X"), "renamed to SIM:Y"),
        (("SIM:X", "2024-01-02", "delisted", None), "delisted first"),
    ],
)
def test_order_for_an_unassigned_symbol_is_rejected(lake, event, reason, is_listed):
    prints = [(1, 100.0), (4, 7.0), (5, 8.0)]
    store_trades(lake, *[("SIM:X", f"2024-01-0{day}T10:00", price) for day, price in prints])
    listing = [("SIM:X", "2024-01-04", "listed", None)] * is_listed
    store_tuples(lake, "instrument", "instrument ts state previous_id", event, *listing)
    orders = make_orders(("2024-01-01", "SIM:X", 1), ("2024-01-03", "SIM:X", -1), ("2024-01-05", "SIM:X", 2))
    result = backtest(lake, orders, **WEEK)
    assert result.fills.filter(origin="order").select("quantity", "price").rows() == [(1, 100), (2, 8)]
    assert result.unfilled.select("quantity", "reason").rows() == [(-1, reason)]


def test_a_later_multiplier_does_not_rewrite_the_past(lake, get_warnings):
    store_trades(lake, ("SIM:A", "2024-01-01T10:00", 2.0), ("SIM:A", "2024-01-02T10:00", 3.0))
    sizes = [("2022-01-01", 5.0), ("2023-01-01", 2.0), ("2024-01-05", 10.0)]
    store_tuples(
        lake, "instrument", "instrument state ts multiplier", *(("SIM:A", "changed", *row) for row in sizes)
    )
    assert backtest(lake, make_orders(("2024-01-01", "SIM:A", 1)), **WEEK).equity["equity"][2] == 1002
    assert "multiplier of 'SIM:A' changes" in get_warnings()


@pytest.mark.parametrize("where", ["close > open", "volume > 5"])
def test_bars_cannot_be_chosen_by_what_followed_their_open(lake, where):
    ingest.append(lake, "bar", make_bars([10, 11, 12]))
    orders = make_orders(("2024-01-01", "SIM:A", 1))
    with pytest.raises(replay.InputError, match="is not yet known"):
        backtest(lake, orders, **WEEK, where=where)
    assert backtest(lake, orders, **WEEK, where="open > 11").fills["price"].to_list() == [12]


def test_an_action_that_is_listed_under_both_names_of_a_company_applies_once(lake):
    store_trades(lake, ("SIM:X", "2024-01-01T10:00", 10.0), ("SIM:Y", "2024-01-03T10:00", 4.0))
    store_tuples(
        lake, "instrument", "instrument ts state previous_id", ("SIM:Y", "2024-01-03", "renamed", "SIM:X")
    )
    for name in ("SIM:X", "SIM:Y"):
        store_split(lake, "2024-01-03", 2.0, name)
        dividends = [(name, "2024-01-04", "2024-01-02", "dividend", of, 0.5) for of in ("regular", "special")]
        store_tuples(lake, "corporate_action", "instrument ts announced action subtype amount", *dividends)
    result = backtest(lake, make_orders(("2024-01-01T09:00", "SIM:X", 5)), **WEEK)
    assert result.equity["equity"][-1] == 1000
