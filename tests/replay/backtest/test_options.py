"""Option adjustments and expiries, in `backtest`, the simulated broker and forward returns."""

import polars as pl
import pytest

import replay
from replay.backtest import backtest
from tests.replay.backtest.test_ledger_rules import run  # noqa: F401 (a fixture)
from tests.support.reference_rows import append_rows, make_listing, make_rename, make_split
from tests.support.trading import make_orders, store_trades, store_tuples, to_text_rows

OLD = "OPRA:X240119C00090000"
WINDOW = {"start": "2024-01-08", "end": "2024-01-22", "cash": 10_000}
BUY = "2024-01-09T10:00", OLD, 2
FOUR_FOR_ONE = {"strike_divisor": 4.0, "contract_multiplier": 4.0}
THREE_FOR_TWO = {"new_root": "X1", "strike_divisor": 1.5, "multiplier": 150.0, "deliverables": "150 X"}
LARGER = "OPRA:X1240119C00060000"
CASES = {
    # The memo, the split, the new symbol, the contracts for each old one, and their multiplier.
    "more contracts": (FOUR_FOR_ONE, 4, "OPRA:X240119C00022500", 4, 100),
    "only a divisor": ({"strike_divisor": 2.0}, 2, "OPRA:X240119C00045000", 2, 100),
    "larger contracts": (THREE_FOR_TWO, 1.5, LARGER, 1, 150),
    "reverse split": ({"new_root": "X1", "deliverables": "10 X"}, 0.1, "OPRA:X1240119C00090000", 1, 100),
    "only a root": ({"new_root": "X1"}, 0.1, "OPRA:X1240119C00090000", 1, 100),
}


def store_closes(lake, instrument, closes):
    """Store a flat daily bar for each day of January 2024 in `closes`."""
    rows = [
        (instrument, "1d", f"2024-01-{day:02}", *[float(close)] * 4, 99.0) for day, close in closes.items()
    ]
    store_tuples(lake, "bar", "instrument timeframe ts open high low close volume", *rows)


def store_memo(lake, terms, ts="2024-01-11", announced="2024-01-03", memo="1"):
    row = {"instrument": "US:X", "memo": memo, "ts": ts, "announced": announced}
    append_rows(lake, "option_adjustment", row | terms)


def store_case(lake, name, **memo_options):
    """An old contract is worth 1,200 until the adjustment, 1,500 from the next day, and 3,000 at expiry."""
    terms, split, symbol, contracts, multiplier = CASES[name]
    store_closes(lake, OLD, {8: 12, 9: 12, 10: 12})
    store_closes(lake, symbol, dict.fromkeys([12, 16, 17], 1500 / contracts / multiplier))
    store_closes(lake, "US:X", {10: 100, 11: 100 / split, 19: 120 / split})
    append_rows(lake, "corporate_action", make_split("US:X", "2024-01-11", split))
    store_memo(lake, terms, **memo_options)
    return symbol, contracts, multiplier


def get_position(result, day):
    rows = result.positions.filter(pl.col("time").dt.day() == day)
    return rows.select("instrument", "quantity", "price", "value").rows()


def compute_label(lake, horizon, symbol=OLD, as_of="now"):
    rows = make_orders((BUY[0], symbol, 1)).drop("quantity")
    labels = replay.Lake(lake).join_forward_returns(rows, horizon=horizon, as_of=as_of, tz="UTC", haircut=0.5)
    return to_text_rows(labels, "forward_return", "label_available_at")[0]


@pytest.mark.parametrize("name", CASES)
def test_position_follows_an_adjustment_and_settles_on_its_terms(lake, run, name):  # noqa: F811
    symbol, contracts, multiplier = store_case(lake, name)
    result, scale = run(BUY, **WINDOW), contracts * multiplier
    assert get_position(result, 10) == [(OLD, 2, 12, 2400)]
    assert get_position(result, 12) == [(symbol, 2 * contracts, 1200 / scale, pytest.approx(2400))]
    assert get_position(result, 13) == [(symbol, 2 * contracts, 1500 / scale, pytest.approx(3000))]
    settlement = result.fills["instrument", "quantity", "price", "origin"].row(-1)
    assert settlement == (symbol, -2 * contracts, pytest.approx(3000 / scale), "expiry")
    assert (result.summary["profit"], result.summary["max_drawdown"]) == pytest.approx((3600, 0))
    assert symbol in replay.Lake(lake).chain("US:X", as_of="2024-01-12")["instrument"]


@pytest.mark.parametrize("name", CASES)
def test_labels_equal_a_backtest_of_the_same_holding(lake, name):
    store_case(lake, name)
    for horizon, expected in (("7d", 0.25), ("10d", 1.5)):
        result = backtest(lake, make_orders(BUY), hold=horizon, **WINDOW)
        assert (compute_label(lake, horizon)[0], result.summary["profit"] / 2400) == pytest.approx(
            [expected] * 2
        )


@pytest.mark.parametrize(("close", "expected"), [(96, -0.5), (80, -1), (None, -1)])
def test_label_settles_at_expiry_and_is_null_until_then(lake, close, expected):
    store_closes(lake, OLD, {9: 12, 18: 11})
    append_rows(lake, "instrument", make_listing(OLD, "2024-01-19T21:00Z", "delisted"))
    if close:
        store_tuples(
            lake, "trade", "instrument ts price size", ("US:X", "2024-01-19T20:59Z", float(close), 1.0)
        )
    assert compute_label(lake, "30d") == (expected, "2024-01-19T22:00:00Z")
    assert compute_label(lake, "30d", as_of="2024-01-19T21:30Z") == (None, None)


@pytest.mark.parametrize("listed_at", [None, "2024-01-11", "2023-06-01"])
@pytest.mark.parametrize("has_old_contract", [False, True])
def test_adjusted_contract_trades_with_the_new_multiplier(lake, run, listed_at, has_old_contract):  # noqa: F811
    store_closes(lake, LARGER, {11: 10, 12: 10, 16: 12})
    store_memo(lake, THREE_FOR_TWO)
    if has_old_contract:
        store_closes(lake, OLD, {10: 15})
    if listed_at:
        append_rows(lake, "instrument", make_listing(LARGER, listed_at, multiplier=150.0))
    result = run(("2024-01-12T10:00", LARGER, 1), ("2024-01-16T10:00", LARGER, -1), fee_bps=100, **WINDOW)
    assert result.fills["fee"].to_list() == pytest.approx([15, 18])
    assert result.instruments["profit", "traded_value"].row(0) == pytest.approx((300 - 33, 3300))


def test_former_symbol_is_another_contract(lake, run):  # noqa: F811
    higher = "OPRA:X240119C00180000"
    store_closes(lake, higher, {8: 2, 9: 2, 10: 2})
    store_closes(lake, OLD, {8: 12, 9: 12, 10: 12, 11: 1, 12: 1})
    store_memo(lake, {"strike_divisor": 2.0})
    result = run(BUY, (BUY[0], higher, 1), ("2024-01-12T10:00", OLD, 5), **WINDOW)
    assert get_position(result, 13) == [("OPRA:X240119C00045000", 4, 6, 2400), (OLD, 7, 1, 700)]


@pytest.mark.parametrize("name", ["more contracts", "larger contracts"])
def test_late_memo_applies_once_it_is_known(lake, run, name):  # noqa: F811
    symbol, contracts, _ = store_case(lake, name, announced="2024-01-14T12:00Z")
    result = run(BUY, **WINDOW)
    assert get_position(result, 13) == [(OLD, 2, 12, 2400)]
    assert get_position(result, 15) == [
        (symbol, 2 * contracts, pytest.approx(3000 / 2 / contracts / CASES[name][4]), 3000)
    ]
    assert result.summary["profit"] == pytest.approx(3600)


@pytest.mark.parametrize(
    "announced", ["2024-01-03", "2024-01-11T14:00Z", "2024-01-11T16:00Z", "2024-01-14T12:00Z"]
)
@pytest.mark.parametrize("name", ["more contracts", "larger contracts", "same symbol", "stock"])
def test_vwap_across_an_adjustment_is_in_the_terms_of_its_end(lake, name, announced):
    """An original contract trades at 1,200 before the adjustment, and twice at 1,500 after it."""
    old = "US:X" if name == "stock" else OLD
    others = {"same symbol": ({"multiplier": 150.0}, 1, OLD, 1, 150), "stock": ({}, 2, old, 2, 1)}
    terms, split, symbol, contracts, multiplier = (CASES | others)[name]
    scale, old_price = contracts * multiplier, 12.0 if terms else 1200.0
    later = [(symbol, f"2024-01-11T{hour}:00Z", 1500 / scale, float(contracts)) for hour in (15, 17)]
    store_trades(lake, (old, "2024-01-10T15:00Z", old_price), *later)
    if terms:
        store_memo(lake, terms, announced=announced)
    else:
        append_rows(lake, "corporate_action", make_split(old, "2024-01-11", split, announced=announced))
    window = WINDOW | {"end": "2024-01-16"}
    result = backtest(lake, make_orders(("2024-01-10T14:00", old, 1)), fill="vwap", span="30h", **window)
    # A trade under a new symbol counts only if the memo was known when it printed.
    counted = 2 if symbol == old else sum(announced < ts for _, ts, *_ in later)
    cost = (1200 + 1500 * counted) / (1 + counted)
    assert result.fills["price"].to_list() == pytest.approx([cost / scale])
    value = get_position(result, 15)[0][-1]
    assert result.summary["profit"] == pytest.approx(
        value - cost * result.fills["quantity"].item() / contracts
    )


def test_weight_closes_the_adjusted_position(lake, run):  # noqa: F811
    store_case(lake, "larger contracts")
    result = run((BUY[0], OLD, 0.24), ("2024-01-16T10:00", "US:X", 0), amount="weight", **WINDOW)
    assert result.fills["instrument", "quantity", "price"].rows() == [(OLD, 2, 12), (LARGER, -2, 10)]
    assert result.summary["profit"] == pytest.approx(600)


def test_contract_delivers_cash_and_other_shares(lake, run):  # noqa: F811
    store_closes(lake, OLD, {8: 12, 9: 12})
    store_closes(lake, "US:X", {19: 80})
    store_closes(lake, "US:Y", {19: 40})
    store_memo(lake, {"new_root": "X1", "deliverables": "100 X + 50 Y + $1,250.00 cash"})
    assert run(BUY, **WINDOW).fills["price"].to_list() == pytest.approx([12, 80 + 20 + 12.5 - 90])
    assert compute_label(lake, "30d")[0] == pytest.approx(22.5 / 12 - 1)


def test_contract_follows_a_rename_of_its_underlying_and_a_later_memo(lake, run):  # noqa: F811
    store_closes(lake, OLD, {8: 12, 9: 12})
    store_closes(lake, "US:X", {9: 100})
    store_closes(lake, "US:Y", {19: 60})
    append_rows(lake, "instrument", make_rename("US:X", "US:Y", "2024-01-11"))
    store_memo(lake, {"instrument": "US:Y", "strike_divisor": 2.0}, "2024-01-17")
    settlement = run(BUY, **WINDOW).fills["instrument", "quantity", "price"].row(-1)
    assert settlement == ("OPRA:Y240119C00045000", -4, 15)
    assert compute_label(lake, "30d")[0] == pytest.approx(1.5)


@pytest.mark.parametrize("instruments", [None, [OLD]])
@pytest.mark.parametrize("name", ["more contracts", "larger contracts"])
def test_broker_restates_open_orders_and_the_average_price(lake, name, instruments):
    symbol, contracts, multiplier = store_case(lake, name)
    timers = [replay.at(BUY[0]), replay.at("2024-01-12T10:00")]
    stream = replay.Lake(lake).stream(WINDOW["start"], WINDOW["end"], instruments=instruments, timers=timers)
    broker, scale = replay.SimulatedBroker(stream), contracts * multiplier
    for _ in (event for event in broker if event.kind == "timer"):
        if not broker.get_open_orders():
            broker.submit_order(OLD, 2, take_profit=13.5)
            continue
        assert broker.get_position(symbol) == (2 * contracts, 1200 / scale)
        (order,) = broker.get_open_orders()
        assert (order.instrument, order.quantity, order.limit_price) == (symbol, -2 * contracts, 1350 / scale)
    assert broker.get_result().summary["profit"] == pytest.approx(600)


def test_broker_prices_the_new_symbol_that_its_filter_omits(lake):
    symbol, *_ = store_case(lake, "larger contracts")
    stream = replay.Lake(lake).stream("2024-01-08", "2024-01-18", instruments=OLD, timers=[replay.at(BUY[0])])
    broker = replay.SimulatedBroker(stream)
    for _ in (event for event in broker if event.kind == "timer"):
        broker.submit_order(OLD, 2)
    assert get_position(broker.get_result(), 13) == [(symbol, 2, 10, 3000)]


@pytest.mark.parametrize(
    ("revision", "expected"),
    [
        ({"deliverables": "100 X"}, ("OPRA:X240119C00045000", 4, 6, 2400)),
        ({"strike_divisor": 4.0}, ("OPRA:X240119C00022500", 8, 3, 2400)),
        ({"retracted": True}, (OLD, 2, 12, 2400)),
    ],
)
def test_revised_memo_restates_the_position(lake, run, revision, expected):  # noqa: F811
    store_closes(lake, OLD, {8: 12, 9: 12, 10: 12})
    store_memo(lake, terms := {"strike_divisor": 2.0})
    store_memo(lake, terms | revision | {"available_at": "2024-01-14T12:00Z"})
    result = run(BUY, **WINDOW)
    assert get_position(result, 13) == [("OPRA:X240119C00045000", 4, 6, 2400)]
    assert get_position(result, 15) == [expected]
