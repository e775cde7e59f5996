"""The accounting rules that hold for both `backtest` and the simulated broker."""

import polars as pl
import pytest

import ingest
import replay
from replay.backtest import backtest
from replay.backtest.broker import SimulatedBroker
from replay.times import to_ns
from tests.support.helpers import make_bars
from tests.support.incremental_source import remove_history
from tests.support.reference_rows import append_rows, make_dividend, make_listing, make_split
from tests.support.trading import make_orders, store_trades, store_tuples, to_text_rows

PUT = "OPRA:X240119P00100000"


def run_backtest(lake, orders, start, end, **options):
    return backtest(lake, orders, start=start, end=end, **options)


def run_broker(lake, orders, start, end, wrap_stream=lambda stream: stream, **options):
    stream = wrap_stream(replay.Lake(lake).stream(start, end, timers=[replay.every("1h")]))
    broker = SimulatedBroker(stream, max_volume_fraction=None, **options)
    pending = {
        time: group for (time,), group in orders.group_by(orders["time"].map_elements(to_ns, pl.Int64))
    }
    for item in broker:
        if (due := pending.pop(item.available_at, None)) is None:
            continue
        if "weight" in due:
            broker.set_target_weights(dict(due["instrument", "weight"].rows()))
        else:
            for instrument, quantity in due["instrument", "quantity"].rows():
                broker.submit_order(instrument, quantity)
    assert not pending
    return broker.get_result()


def run_broker_without_history(*arguments, **options):
    return run_broker(*arguments, wrap_stream=remove_history, **options)


@pytest.fixture(
    params=[run_backtest, run_broker, pytest.param(run_broker_without_history, marks=pytest.mark.slow)]
)
def run(request, lake):
    def run_orders(*rows, amount="quantity", start="2024-01-01", end="2024-01-03", cash=1000, **options):
        return request.param(lake, make_orders(*rows, amount=amount), start, end, cash=cash, **options)

    return run_orders


def store_inverse_contract(lake, closes):
    append_rows(lake, "instrument", make_listing("SIM:A", "2023-01-01", multiplier=100.0, is_inverse=True))
    ingest.append(lake, "bar", make_bars(closes))


@pytest.mark.parametrize("side", [1, -1])
def test_inverse_contract_earns_its_size_times_the_return(lake, run, side):
    store_inverse_contract(lake, [40_000, 40_000, 44_000])
    result = run(("2024-01-01T01:00", "SIM:A", side), fee_bps=100)
    assert result.fills["fee"].to_list() == [1]
    assert result.summary["final_equity"] == pytest.approx(1000 + 10 * side - 1)


def test_closed_inverse_position_no_longer_depends_on_the_price(lake, run):
    store_inverse_contract(lake, [100, 100, 200, 400, 50, 1000])
    quantities = {1: 1, 2: 1, 3: -1, 4: -1}
    result = run(*((f"2024-01-01T0{hour}:00", "SIM:A", quantity) for hour, quantity in quantities.items()))
    entry_price = 2 / (1 / 100 + 1 / 200)
    profit = 100 * (400 / entry_price - 1) + 100 * (50 / entry_price - 1)
    assert result.summary["final_equity"] == pytest.approx(1000 + profit)
    assert result.round_trips["profit"].to_list() == pytest.approx([profit])
    assert result.equity["positions"][-1] == 0


def test_inverse_contract_is_sized_and_funded_on_its_size(lake, run):
    store_inverse_contract(lake, [40_000, 40_000, 44_000, 44_000])
    store_tuples(lake, "funding", "instrument ts rate", ("SIM:A", "2024-01-01T04:00", 0.01))
    result = run(("2024-01-01T01:00", "SIM:A", 0.5), amount="weight")
    assert result.fills["quantity"].to_list() == [5]
    assert result.summary["funding_cost"] == pytest.approx(5)


@pytest.mark.parametrize(("close", "settlement"), [(90.0, 10), (120.0, 0), (None, 0)])
def test_option_settles_at_its_intrinsic_value(lake, run, close, settlement):
    store_trades(lake, (PUT, "2024-01-18T14:45Z", 3.0), (PUT, "2024-01-18T15:30Z", 2.0))
    if close:
        store_trades(lake, ("US:X", "2024-01-19T20:59Z", close), ("US:X", "2024-01-19T21:30Z", 50.0))
    result = run(("2024-01-18T15:00", PUT, 1), start="2024-01-18", end="2024-01-22", haircut=0.5)
    fills = to_text_rows(result.fills, "fill_time", "quantity", "price", "origin")
    assert fills[1:] == [("2024-01-19T22:00:00Z", -1, settlement, "expiry")]
    assert result.equity["cash", "positions"].row(-1) == (800 + 100 * settlement, 0)
    assert any(PUT in note for note in result.notes) == (close is None)


def test_split_of_the_underlying_does_not_move_an_option_into_the_money(lake, run):
    store_trades(lake, (PUT, "2024-01-17T14:45Z", 3.0), (PUT, "2024-01-17T15:30Z", 2.0))
    store_trades(lake, ("US:X", "2024-01-19T20:59Z", 24.0))
    append_rows(lake, "corporate_action", make_split("US:X", "2024-01-18", 4))
    result = run(("2024-01-17T15:00", PUT, 1), start="2024-01-17", end="2024-01-22")
    assert result.fills["price"].to_list() == [2, 4]


@pytest.mark.parametrize("every", ["1d", "1h", "7m"])
def test_ruin_between_equity_points_liquidates_and_ends_trading(lake, run, every):
    ingest.append(lake, "bar", make_bars([100, 100, 95, 100, 110, 120]))
    result = run(("2024-01-01T01:00", "SIM:A", 250), ("2024-01-01T04:00", "SIM:A", 1), every=every)
    fills = to_text_rows(result.fills, "fill_time", "quantity", "price", "origin")
    assert fills[1:] == [("2024-01-01T03:00:00Z", -250, 95, "liquidation")]
    metrics = [
        result.summary[name] for name in ("ruined_at", "final_equity", "max_drawdown", "peak_leverage")
    ]
    assert metrics == ["2024-01-01T03:00:00Z", -250, -1.25, 25]
    assert result.unfilled["reason"].to_list() == ["the account was liquidated"]


@pytest.mark.parametrize("every", ["1d", "10s"])
def test_drawdown_on_trades_is_judged_each_minute(lake, run, every):
    prices = {"01:00:05": 100.0, "01:01:05": 200.0, "01:02:05": 1.0, "01:02:55": 50.0, "01:03:05": 100.0}
    store_trades(
        lake,
        ("SIM:A", "2024-01-01T00:30", 100.0),
        *(("SIM:A", f"2024-01-01T{time}", price) for time, price in prices.items()),
    )
    result = run(("2024-01-01T01:00", "SIM:A", 10), end="2024-01-01T05:00", every=every)
    assert result.summary["max_drawdown"] == -0.75


def test_funding_uses_the_mark_price_where_there_is_one(lake, run):
    for name in ("SIM:A", "SIM:B"):
        ingest.append(lake, "bar", make_bars([100] * 10, instrument=name))
        store_tuples(lake, "funding", "instrument ts rate", (name, "2024-01-01T08:00", 0.01))
    marks = ("SIM:A", "2024-01-01T07:59", 200.0), ("SIM:A", "2024-01-01T08:01", 900.0)
    store_tuples(lake, "mark_price", "instrument ts price", *marks)
    result = run(("2024-01-01T01:00", "SIM:A", 1), ("2024-01-01T01:00", "SIM:B", 1))
    assert dict(result.instruments["instrument", "funding_cost"].rows()) == {"SIM:A": 2, "SIM:B": 1}


def test_different_known_currencies_are_refused(lake, run):
    for name, currency in [("SIM:A", "USD"), ("SIM:B", None), ("SIM:C", "EUR")]:
        ingest.append(lake, "bar", make_bars([10, 10], instrument=name))
        if currency:
            append_rows(lake, "instrument", make_listing(name, "2023-01-01", currency=currency))
    assert len(run(("2024-01-01T01:00", "SIM:A", 1), ("2024-01-01T01:00", "SIM:B", 1)).fills) == 2
    with pytest.raises(replay.InputError, match="SIM:C is quoted in EUR and SIM:A in USD"):
        run(("2024-01-01T01:00", "SIM:A", 1), ("2024-01-01T01:00", "SIM:C", 1))


@pytest.mark.parametrize(("quantity", "borrowed"), [(-5, 500), (5, 0), (15, 500)])
def test_short_positions_and_negative_cash_pay_the_borrow_rate(lake, run, quantity, borrowed):
    ingest.append(lake, "bar", make_bars([100] * 3))
    result = run(("2024-01-01T01:00", "SIM:A", quantity), end="2024-01-02T12:00", borrow_rate=0.365)
    assert result.summary["borrow_cost"] == pytest.approx(borrowed / 1000)
    assert result.summary["final_equity"] == pytest.approx(1000 - borrowed / 1000)


def test_stale_price_is_reported_and_sizes_no_weight(lake, run):
    ingest.append(lake, "bar", make_bars([10, 10]))
    weights = ("2024-01-01T01:00", "SIM:A", 0.5), ("2024-01-09T01:00", "SIM:A", 1)
    result = run(*weights, amount="weight", end="2024-01-10")
    assert result.unfilled["reason"].to_list() == ["the last price is stale: 10 on 2024-01-01"]
    assert result.positions["is_stale"].to_list() == [False] * 7 + [True] * 2
    assert result.summary["stale_positions"] == 1


def test_weight_at_a_negative_price_is_rejected_with_that_price(lake, run):
    store_trades(lake, ("SIM:A", "2024-01-01T00:30", -20.0), ("SIM:A", "2024-01-01T01:30", 10.0))
    result = run(("2024-01-01T01:00", "SIM:A", 0.5), amount="weight")
    assert result.unfilled["reason"].to_list() == ["a weight needs a positive price, and the last is -20"]


def test_profits_by_instrument_include_payments_and_fees(lake, run):
    ingest.append(lake, "bar", make_bars([100, 100, 55, 60], timeframe="1d"))
    ingest.append(lake, "bar", make_bars([10, 10, 12, 13], timeframe="1d", instrument="SIM:B"))
    actions = make_split("SIM:A", "2024-01-03", 2), make_dividend("SIM:A", "2024-01-04", 1)
    append_rows(lake, "corporate_action", *actions)
    orders = ("2024-01-02T00:00", "SIM:A", 2), ("2024-01-02T00:00", "SIM:B", -10)
    result = run(*orders, end="2024-01-05", fee_bps=100)
    assert result.instruments["instrument", "profit"].rows() == [("SIM:A", 40 + 4 - 2), ("SIM:B", -30 - 1)]
    last_positions = result.positions["instrument", "quantity", "price", "value"].tail(2)
    assert last_positions.rows() == [("SIM:A", 4, 60, 240), ("SIM:B", -10, 13, -130)]


def test_action_applies_from_the_overnight_session_before_its_ex_date(lake, run):
    prices = {"19:30": 100.0, "20:30": 100.0, "20:59": 100.0}
    store_trades(lake, *(("US:A", f"2026-12-08T{time}Z", price) for time, price in prices.items()))
    store_trades(lake, ("US:A", "2026-12-09T02:30Z", 25.0), ("US:A", "2026-12-09T15:00Z", 25.0))
    append_rows(lake, "corporate_action", make_split("US:A", "2026-12-09", 4))
    orders = ("2026-12-08T20:00", "US:A", 1), ("2026-12-09T02:00", "US:A", 1)
    result = run(*orders, start="2026-12-08", end="2026-12-10", every="1h")
    assert set(result.equity["equity"]) == {1000}
    assert result.positions["quantity"][-1] == 5


def test_later_daily_bars_do_not_expire_an_order_on_weekly_bars(lake, run):
    series = [("1w", "01-01"), ("1w", "01-22"), ("1d", "03-01")]
    rows = [("SIM:A", timeframe, f"2024-{day}", *[10.0] * 4) for timeframe, day in series]
    store_tuples(lake, "bar", "instrument timeframe ts open high low close", *rows)
    result = run(("2024-01-10", "SIM:A", 1), start="2024-01-07", end="2024-02-01")
    assert to_text_rows(result.fills, "fill_time") == [("2024-01-22T00:00:00Z",)]


def test_later_bars_of_a_second_add_no_earlier_check_for_ruin(lake, run):
    """A hedged account has no equity for the 2 seconds between the two bars of one minute."""
    columns = "instrument timeframe ts available_at open high low close"
    rows = [
        (name, "1m", f"2024-01-01T01:0{minute}", f"2024-01-01T01:0{minute + 1}:0{delay}", *[price] * 4)
        for minute, price in enumerate([100.0, 90.0])
        for name, delay in (("SIM:A", 1), ("SIM:B", 3))
    ]
    rows += [
        (name, "1m", "2024-01-01T00:00", "2024-01-01T00:01", *[100.0] * 4) for name in ("SIM:A", "SIM:B")
    ]
    later = ("SIM:A", "1s", "2024-01-01T05:00", "2024-01-01T05:00:01", *[90.0] * 4)
    store_tuples(lake, "bar", columns, *rows, later)
    result = run(("2024-01-01T01:00", "SIM:A", 200), ("2024-01-01T01:00", "SIM:B", -200))
    assert (len(result.fills), result.summary["ruined_at"], result.summary["profit"]) == (2, None, 0)
