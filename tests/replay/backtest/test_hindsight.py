"""A backtest up to any moment depends on nothing that became known later."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import ingest
import replay
from replay.backtest import backtest
from replay.times import DAY, HOUR, to_ns
from tests.support.helpers import ManualClock, make_bars
from tests.support.trading import make_orders, store_trades, store_tuples, to_text_rows

START = to_ns("2024-01-01")
WEEK = {"start": START, "end": START + 6 * DAY, "cash": 1000}
ACTION = "instrument action_id ts action ratio amount available_at retracted"
LISTING = "instrument ts state previous_id multiplier available_at retracted"


def get_day_ns(number):
    return START + round(number * DAY)


def store_daily_trades(lake, name, *prices):
    """A trade at 10:00 of each day that has a price."""
    store_trades(
        lake, *[(name, get_day_ns(index) + 10 * HOUR, float(p)) for index, p in enumerate(prices) if p]
    )


def make_daily_orders(*rows, amount="quantity"):
    return make_orders(*[(f"2024-01-0{1 + index}", *rest) for index, *rest in rows], amount=amount)


def test_late_split_restates_positions_only_once_known(lake):
    store_daily_trades(lake, "SIM:A", 100, 100, 50, 50, 50, 50)
    store_tuples(
        lake,
        "corporate_action",
        ACTION,
        ("SIM:A", "s", get_day_ns(2), "split", 2.0, None, get_day_ns(4.5), False),
        ("SIM:A", "d", get_day_ns(3), "dividend", None, 1.0, get_day_ns(0), False),
    )
    result = backtest(lake, make_daily_orders((1, "SIM:A", 0.5), (3, "SIM:A", 1), amount="weight"), **WEEK)
    assert result.fills.select("quantity", "price").rows() == [(5, 100), (10, 50)]
    assert result.equity["equity"].to_list() == [1000, 1000, 1000, 750, 755, 1010, 1010]
    assert result.equity["positions"][-1] == 20 * 50


def test_retracted_actions_apply_until_their_retraction(lake):
    store_daily_trades(lake, "SIM:A", *[10] * 6)
    facts = [
        ("SIM:A", "d", get_day_ns(2), "dividend", None, 1.0),
        ("SIM:A", "s", get_day_ns(3), "split", 2.0, None),
    ]
    rows = [(*fact, get_day_ns(0), False) for fact in facts]
    store_tuples(
        lake,
        "corporate_action",
        ACTION,
        *rows,
        (*facts[0], get_day_ns(3.5), True),
        (*facts[1], get_day_ns(4.5), True),
    )
    result = backtest(lake, make_daily_orders((0, "SIM:A", 10)), **WEEK)
    assert result.equity["equity"].to_list() == [1000, 1000, 1000, 1010, 1100, 1000, 1000]


def test_a_rename_reported_late_joins_the_two_names_when_known(lake):
    store_daily_trades(lake, "SIM:X", 10, 10)
    store_daily_trades(lake, "SIM:Y", 0, 0, 20, 20, 30, 30)
    store_tuples(
        lake, "instrument", LISTING, ("SIM:Y", get_day_ns(2), "renamed", "X", None, get_day_ns(4.25), False)
    )
    orders = make_daily_orders((0, "SIM:X", 5), (2, "SIM:X", -1), (2, "SIM:Y", 2), (4, "SIM:Y", 3))
    result = backtest(lake, orders, **WEEK)
    fills = [("SIM:X", 5, 10), ("SIM:Y", 2, 20), ("SIM:Y", -1, 30), ("SIM:Y", 3, 30)]
    assert result.fills.select("instrument", "quantity", "price").rows() == fills
    assert result.equity["positions"].to_list() == [0, 50, 50, 90, 90, 270, 270]


def test_a_dividend_announced_under_a_former_name_is_paid(lake):
    store_daily_trades(lake, "SIM:X", 10)
    store_tuples(
        lake, "instrument", LISTING, ("SIM:Y", get_day_ns(2), "renamed", "X", None, get_day_ns(2), False)
    )
    store_tuples(
        lake,
        "corporate_action",
        ACTION,
        ("SIM:X", "d", get_day_ns(3), "dividend", None, 1.0, get_day_ns(1), False),
    )
    assert backtest(lake, make_daily_orders((0, "SIM:X", 10)), **WEEK).summary["dividends"] == 10


def test_a_delisting_reported_late_closes_the_position_when_known(lake):
    store_daily_trades(lake, "SIM:A", 10, 8)
    store_tuples(
        lake, "instrument", LISTING, ("SIM:A", get_day_ns(2), "delisted", None, None, get_day_ns(3.5), False)
    )
    result = backtest(lake, make_daily_orders((0, "SIM:A", 10)), **WEEK, haircut=0.5)
    assert to_text_rows(result.fills, "fill_time", "price")[1] == ("2024-01-04T12:00:00Z", 4)
    assert result.equity["equity"].to_list() == [1000, 1000, 980, 980, 940, 940, 940]


def test_a_multiplier_reported_late_scales_a_quantity_from_then_on_and_never_a_weight(lake):
    store_daily_trades(lake, "SIM:A", 10, 10, 11, 11, 11, 11)
    store_tuples(
        lake, "instrument", LISTING, ("SIM:A", get_day_ns(-9), "listed", None, 50.0, get_day_ns(3.5), False)
    )
    bought = backtest(lake, make_daily_orders((1, "SIM:A", 1)), **WEEK)
    assert bought.equity["equity"].to_list()[3:5] == [1001, 1050]
    weighted = backtest(lake, make_daily_orders((1, "SIM:A", 1), amount="weight"), **WEEK)
    assert weighted.equity["equity"].to_list()[3:5] == [1100, 1100]


def test_funding_is_owed_at_the_settlement_and_paid_when_the_rate_and_the_fill_are_known(lake):
    ingest.append(lake, "bar", make_bars([100] * 3, timeframe="1d"))
    store_tuples(
        lake,
        "funding",
        "instrument ts rate",
        ("SIM:A", get_day_ns(0.5), 0.01),
        ("SIM:A", get_day_ns(2), 0.02),
    )
    result = backtest(lake, make_daily_orders((0, "SIM:A", 1), (2, "SIM:A", -1)), **WEEK, every="12h")
    assert result.equity["equity"].to_list()[:7] == [1000, 1000, 999, 999, 999, 997, 997]


@pytest.fixture(scope="module")
def revised_market(tmp_path_factory):
    """Six days in which every kind of fact arrives on time, arrives late, is corrected and is retracted."""
    lake, random = tmp_path_factory.mktemp("unruly") / "lake", np.random.default_rng(5)
    days = dict.fromkeys("ABCDM", (0, 6)) | {"X": (0, 2), "Y": (2, 6), "P": (0, 6), "Q": (2, 3)}
    candles = pl.concat(
        make_bars(random.uniform(40, 60, 4 * (last - first)).round(2), get_day_ns(first), "6h", f"SIM:{name}")
        for name, (first, last) in days.items()
    )
    ingest.append(lake, "bar", candles)
    trades = candles.select("instrument", pl.col("ts") + HOUR, price="open", size=1.0)
    delays = pl.Series(random.integers(0, 2, len(trades)) * 8 * HOUR)
    ingest.append(lake, "trade", trades.with_columns(available_at=pl.col("ts") + delays))
    store_tuples(
        lake,
        "corporate_action",
        ACTION,
        ("SIM:A", "1", get_day_ns(1), "split", 1.3, None, get_day_ns(2.6), False),
        ("SIM:A", "2", get_day_ns(2), "dividend", None, 1.0, get_day_ns(0), False),
        ("SIM:A", "2", get_day_ns(2), "dividend", None, 2.0, get_day_ns(3.1), False),
        ("SIM:B", "3", get_day_ns(2), "split", 1.2, None, get_day_ns(0), False),
        ("SIM:B", "3", get_day_ns(3), "split", 0.7, None, get_day_ns(4.1), False),
        ("SIM:Y", "4", get_day_ns(3), "split", 1.4, None, get_day_ns(2.5), False),
        ("SIM:Y", "5", get_day_ns(3), "dividend", None, 1.0, get_day_ns(4.7), False),
    )
    store_tuples(
        lake,
        "instrument",
        LISTING,
        ("SIM:Y", get_day_ns(2), "renamed", "X", None, get_day_ns(3.6), False),
        ("SIM:Q", get_day_ns(2), "renamed", "P", None, get_day_ns(1), False),
        ("SIM:Q", get_day_ns(2), "renamed", "P", None, get_day_ns(3.9), True),
        ("SIM:C", get_day_ns(2), "delisted", None, None, get_day_ns(3.2), False),
        ("SIM:D", get_day_ns(3), "delisted", None, None, get_day_ns(1), False),
        ("SIM:D", get_day_ns(3), "delisted", None, None, get_day_ns(4.4), True),
        ("SIM:M", get_day_ns(1), "listed", None, 10.0, get_day_ns(2.2), False),
        ("SIM:M", get_day_ns(1), "listed", None, 5.0, get_day_ns(4.2), False),
    )
    rates = [("SIM:M", get_day_ns(index / 3), 0.01, get_day_ns(index / 3) + HOUR) for index in range(1, 18)]
    store_tuples(
        lake,
        "funding",
        "instrument ts rate available_at",
        *rates,
        ("SIM:M", get_day_ns(1), -0.05, get_day_ns(3.3)),
    )
    orders = pl.DataFrame(
        [
            (get_day_ns(index / 4), f"SIM:{name}", random.uniform(-0.1, 0.2))
            for index in range(24)
            for name in days
        ],
        ["time", "instrument", "amount"],
        orient="row",
    )
    return replay.Lake(lake), orders.sample(fraction=0.7, seed=1)


@pytest.mark.parametrize(
    ("amount", "fill_options"),
    [
        ("weight", {"fill": "next-open"}),
        ("weight", {"fill": "next-trade"}),
        ("weight", {"fill": "vwap", "span": "8h"}),
        ("quantity", {"fill": "next-open", "hold": "15h", "latency": "1h"}),
    ],
)
def test_an_earlier_end_changes_no_decision_and_no_equity(revised_market, amount, fill_options):
    lake, orders = revised_market

    def run(end):
        options = WEEK | fill_options | {"end": end, "every": "3h", "fee_bps": 10, "haircut": 0.3}
        return backtest(lake, orders.rename({"amount": amount}), **options)

    full_result = run(get_day_ns(6))
    assert full_result.summary["dividends"] * full_result.summary["funding"]
    for end in (
        get_day_ns(1),
        get_day_ns(2),
        get_day_ns(2.375),
        get_day_ns(3),
        get_day_ns(3.5),
        get_day_ns(4),
        get_day_ns(4.625),
    ):
        partial_result = run(end)
        assert_frame_equal(
            partial_result.equity,
            full_result.equity.head(len(partial_result.equity)),
            rel_tol=1e-12,
            abs_tol=1e-9,
        )
        keys = ["order_time", "instrument", "fill_time", "origin", pl.col("quantity").round(9)]
        # A mean moves with each late print.
        keys += ["price"] * (fill_options["fill"] != "vwap")
        assert set(partial_result.fills.select(keys).rows()) <= set(full_result.fills.select(keys).rows())


def test_a_late_print_changes_a_vwap_from_when_it_is_known(lake):
    prints = [
        (get_day_ns(0.1), 10.0, get_day_ns(0.1)),
        (get_day_ns(0.2), 20.0, get_day_ns(1.5)),
        (get_day_ns(0.9), 15.0, get_day_ns(0.9)),
    ]
    store_tuples(
        lake, "trade", "instrument size ts price available_at", *[("SIM:A", 1.0, *row) for row in prints]
    )
    result = backtest(lake, make_daily_orders((0, "SIM:A", 10)), **WEEK, fill="vwap", span="12h", fee_bps=100)
    assert result.fills.select("price", "fee").rows() == [(15, 1.5)]
    assert result.equity["equity"].to_list()[:3] == [1000, 1049, 998.5]


def test_default_fill_does_not_depend_on_the_end(lake):
    ingest.append(lake, "bar", make_bars([10] * 40, timeframe="1d"))
    store_trades(lake, ("SIM:A", get_day_ns(30), 10.0))
    runs = [
        backtest(lake, make_daily_orders((1, "SIM:A", 1)), start=START, end=get_day_ns(end))
        for end in (5, 35)
    ]
    assert [run.summary["fill"] for run in runs] == ["next-open"] * 2


def test_events_still_in_the_journal_count_unless_a_version_is_pinned(lake):
    orders, clock = make_daily_orders((1, "SIM:A", 1)), ManualClock(get_day_ns(1))
    ingest.append(lake, "bar", make_bars([10], timeframe="1d"), clock=clock)
    with ingest.Recorder(lake, clock=clock) as recorder:
        clock.now += DAY
        recorder.record("bar", make_bars([12], get_day_ns(1), "1d"))
        result = backtest(lake, orders, **WEEK, workers=2)
        assert (result.fills["price"].to_list(), result.summary["recorded_since"]) == ([12], True)
        assert backtest(replay.Lake(lake, result.version), orders, **WEEK).fills.is_empty()
    flushed = backtest(lake, orders, **WEEK)
    assert (flushed.equity.equals(result.equity), flushed.summary["recorded_since"]) == (True, False)
