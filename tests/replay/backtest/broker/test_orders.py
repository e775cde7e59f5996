"""Order types, time in force, the options, and bad input."""

import math
from decimal import Decimal

import pytest

import ingest
import replay
from replay.backtest.broker import SimulatedBroker, order_log
from replay.times import DAY, HOUR, MINUTE, SECOND, to_ns
from tests.support.helpers import make_bars
from tests.support.hourly_recording import record_bars
from tests.support.strategies import (
    NAME,
    START,
    cancel_all,
    create_rising_lake,
    get_hour,
    list_fills,
    list_updates,
    run_script,
    store_bars,
    store_ticks,
    submit,
)
from tests.support.trading import store_tuples


@pytest.fixture(scope="module")
def rising_lake(tmp_path_factory):
    return create_rising_lake(tmp_path_factory, 30)


def test_fill_comes_just_before_its_bar_and_is_in_the_account(rising_lake):
    broker, seen = SimulatedBroker(replay.Lake(rising_lake).stream(START, get_hour(2)), cash=1000), []
    for item in broker:
        seen.append((item.kind, broker.stream.now, broker.get_position(NAME).quantity, broker.cash))
        if len(seen) == 1:
            broker.submit_order(NAME, 2)
    assert seen == [
        ("bar", get_hour(1), 0, 1000),
        ("fill", get_hour(2), 2, 798),
        ("bar", get_hour(2), 2, 798),
    ]
    assert broker.equity == 798 + 2 * 102


def test_costs_and_latency_apply_to_a_market_order(rising_lake):
    options = {"fee_bps": 10, "fee_per_order": 1, "slippage_bps": 100, "latency": "1ms"}
    _, items = run_script(rising_lake, {get_hour(1): submit(-1500)}, **options)
    expected = [(-1000, 100.98, 1 + 100.98), (-500, 101.97, 101.97 / 2)]
    assert list_fills(items, "quantity", "price", "fee") == [pytest.approx(row) for row in expected]


def test_slippage_does_not_cross_a_limit(rising_lake):
    _, items = run_script(rising_lake, {get_hour(1): submit(1, limit_price=101.5)}, slippage_bps=100)
    assert list_fills(items) == [(1, 101.5)]


@pytest.mark.parametrize(("hour", "is_filled"), [(2, False), (2.5, True)])
def test_cancellation_counts_from_the_next_bars_start(rising_lake, hour, is_filled):
    _, items = run_script(
        rising_lake, {get_hour(1): submit(-1, limit_price=102.5), get_hour(hour): cancel_all}
    )
    assert (list_fills(items), list_updates(items)) == (
        ([(-1, 102.5)], []) if is_filled else ([], [("cancelled", -1)])
    )


@pytest.mark.parametrize(
    ("terms", "status", "hour"),
    [
        ({"time_in_force": "day"}, "expired", 24),
        ({"time_in_force": "ioc"}, "cancelled", 2),
        ({"expires_at": "2024-01-01T05:30"}, "expired", 6),
    ],
)
def test_order_that_ends_is_an_update_and_an_unfilled_row(rising_lake, terms, status, hour):
    broker, items = run_script(rising_lake, {get_hour(1): submit(1, limit_price=50, **terms)})
    (update,) = (item for item in items if item.kind == "order_update")
    assert (update.status, update.available_at) == (status, get_hour(hour))
    assert broker.get_result().unfilled.select("status", "reason").rows() == [(status, update.reason)]


def test_day_order_after_the_close_lasts_through_the_next_session(lake):
    bars = [
        ("US:A", day, 10.0, 10.0, low, 10.0)
        for day, low in [("2024-01-05", 8.0), ("2024-01-08", 9.0), ("2024-01-09", 7.0)]
    ]
    store_tuples(lake, "bar", "instrument ts open high low close", *bars, timeframe="1d")

    def submit_two(broker):
        for price in (9.5, 8.5):
            broker.submit_order("US:A", 1, limit_price=price, time_in_force="day")

    _, items = run_script(lake, {"2024-01-05T21:00": submit_two}, "2024-01-05", "2024-01-10")
    assert list_fills(items, "price", "ts") == [(9.5, to_ns("2024-01-08T14:30"))]
    assert [item.available_at for item in items if item.kind == "order_update"] == [to_ns("2024-01-08T21:00")]


def test_market_order_expires_where_prices_stop(lake):
    store_ticks(lake, "trade", "price size", (1, 10.0, 5.0), (8 * DAY // MINUTE, 20.0, 5.0))
    script = {
        get_hour(1): submit(1),
        START + 7 * DAY + 2 * MINUTE: lambda broker: broker.set_target_weights({NAME: 1}),
    }
    broker, items = run_script(lake, script, end="2024-01-12")
    assert (list_fills(items), list_updates(items)) == ([], [("rejected", None), ("expired", 1)])
    assert broker.get_result().unfilled["status"].to_list() == ["expired", "rejected"]


def test_market_order_lasts_through_a_holiday_longer_than_its_timeout(lake):
    name, days = "XSHG:600000", {"2024-09-30": 10.0, "2024-10-08": 11.0}
    bars = [(name, day, *[price] * 4) for day, price in days.items()]
    store_tuples(lake, "bar", "instrument ts open high low close", *bars, timeframe="1d")
    _, items = run_script(lake, {"2024-09-30T07:00": submit(1, name)}, "2024-09-30", "2024-10-12")
    assert list_fills(items) == [(1, 11)]


def test_quote_from_before_a_split_fills_no_later_order(lake):
    store_ticks(lake, "quote", "bid ask", (1439, 699.0, 700.0), (1445, 99.0, 100.0))
    store_tuples(lake, "corporate_action", "instrument ts action ratio", (NAME, "2024-01-02", "split", 7.0))
    assert list_fills(run_script(lake, {START + 1441 * MINUTE: submit(70)})[1]) == [(70, 100)]


def test_one_sided_quote_fills_only_against_its_side(lake):
    store_ticks(lake, "quote", "bid ask", (1, 9.0, None), (3, None, 10.0), (5, 7.0, 8.0))
    script = {START + 2 * MINUTE: submit(1), START + 4 * MINUTE: submit(-1)}
    assert list_fills(run_script(lake, script)[1]) == [(1, 10), (-1, 7)]


def test_order_after_an_emptied_quote_waits_for_the_next(lake, tmp_path):
    rows = [f"{START + minute * MINUTE},{sides}\n" for minute, sides in ((1, "9,10"), (2, ","), (5, "7,8"))]
    (path := tmp_path / "quotes.csv").write_text("".join(["ts,bid,ask\n", *rows]))
    ingest.import_files(lake, path, instrument=NAME)
    assert list_fills(run_script(lake, {START + 3 * MINUTE: submit(1)})[1]) == [(1, 8)]


def test_stored_synthetic_bar_fills_nothing(lake):
    rows = [(NAME, get_hour(1), *[10.0] * 4)]
    store_tuples(lake, "bar", "instrument ts open high low close", *rows, timeframe="1h", source="synthetic")
    store_bars(lake, 12, first_hour=2)
    assert list_fills(run_script(lake, {get_hour(1): submit(1)})[1]) == [(1, 12)]


def test_withdrawn_orders_are_not_unfilled_and_only_the_latest_are_kept(rising_lake, monkeypatch):
    monkeypatch.setattr(order_log, "MAX_WITHDRAWN_ORDERS", 2)
    script = {
        get_hour(1): submit(1, stop_loss=50, take_profit=103.5),
        get_hour(5): lambda broker: [broker.submit_order(NAME, 1, limit_price=50) for _ in "ab"],
        get_hour(6): cancel_all,
    }
    result = run_script(rising_lake, script)[0].get_result()
    expected = [(1, "filled"), (3, "filled"), (4, "cancelled"), (5, "cancelled")]
    assert result.orders.select("order_id", "status").rows() == expected
    assert (len(result.unfilled), result.summary["unfilled"]) == (0, 0)
    assert "omits 1 earlier" in repr(result)


def test_many_replaced_orders_do_not_lose_an_expiry(lake):
    store_ticks(lake, "quote", "bid ask", *((minute, 9.0, 10.0) for minute in range(1, 1200)))
    broker, order = SimulatedBroker(replay.Lake(lake).stream(START, "2024-01-03")), None
    for item in broker:
        if item.kind == "quote":
            cancel_all(broker)
            order = broker.submit_order(NAME, 1, limit_price=5, time_in_force="day")
    assert broker.get_result().unfilled.select("order_id", "status").rows() == [(order.id, "expired")]


def test_weights_of_an_instant_that_the_loop_left_are_unfilled_rows(rising_lake):
    broker = SimulatedBroker(replay.Lake(rising_lake).stream(START, "2024-01-02"))
    next(iter(broker))
    broker.set_target_weights({NAME: 0.5})
    assert broker.get_result().unfilled.select("instrument", "weight").rows() == [(NAME, 0.5)]


def test_orders_before_trading_start_are_rejected(rising_lake):
    script = {get_hour(1): submit(1), get_hour(3): submit(2)}
    broker, items = run_script(rising_lake, script, trading_start=get_hour(3))
    assert (list_fills(items), list_updates(items)) == ([(2, 103)], [("rejected", 1)])
    assert broker.get_result().summary["from"] == "2024-01-01T03:00:00Z"


def test_exits_grow_with_partial_fills_and_end_with_the_position(rising_lake):
    exits = []
    script = {
        get_hour(1): submit(1500, stop_loss=50, take_profit=500),
        get_hour(4): lambda broker: exits.extend(order.quantity for order in broker.get_open_orders()),
        get_hour(5): submit(-1500),
    }
    broker, items = run_script(rising_lake, script)
    assert exits == [-1500, -1500]
    assert list_updates(items) == [("cancelled", -1500)] * 2
    assert broker.get_open_orders() == []


def test_exit_is_live_in_the_bar_of_an_entry_at_the_open(rising_lake):
    _, items = run_script(rising_lake, {get_hour(1): submit(1, stop_loss=100)})
    assert list_fills(items, "price", "ts") == [(101, get_hour(1)), (100, get_hour(1))]


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize(
    ("entry", "bar", "exit_prices", "ambiguous_count"),
    [
        ({"limit_price": 0}, (2, 3, -6, 1), [-5], 0),
        ({"limit_price": 0}, (12, 12, -6, 1), [-5], 1),
        ({"limit_price": 0}, (12, 12, -4, 1), [], 0),
        ({"stop_price": 0}, (-8, 1, -8, -6), [-5], 0),
        ({"stop_price": 0}, (-8, 1, -8, 1), [], 0),
        ({"stop_price": 2, "limit_price": 0}, (1, 3, -6, -1), [], 0),
        ({"stop_price": 2, "limit_price": 0}, (3, 3, -6, -1), [-5], 0),
    ],
)
def test_stop_loss_fills_in_the_bar_of_a_later_entry_only_if_it_must_have_followed(
    lake, side, entry, bar, exit_prices, ambiguous_count
):
    """Prices are offsets from 100, and a sell's are mirrored."""
    terms = {
        name: 100 + side * offset for name, offset in (entry | {"stop_loss": -5, "take_profit": 10}).items()
    }
    prices = [100 + side * offset for offset in bar]
    store_bars(lake, 100, (prices[0], max(prices), min(prices), prices[3]))
    broker, items = run_script(lake, {get_hour(1): submit(side, **terms)})
    assert list_fills(items) == [(side, 100), *((-side, 100 + side * offset) for offset in exit_prices)]
    assert broker.get_result().summary["ambiguous_fills"] == ambiguous_count


def test_market_order_that_lacks_volume_expires_as_partly_filled(lake):
    store_bars(lake, 10, 10)
    result = run_script(lake, {get_hour(1): submit(1500)}, end="2024-01-10")[0].get_result()
    expected = [(500, "expired: not filled in full within 7 days or two bars")]
    assert result.unfilled["quantity", "reason"].rows() == expected


@pytest.mark.parametrize(("first_volume", "price"), [(5, 12), (0, 11)])
def test_bar_without_volume_fills_only_if_the_series_has_shown_none(lake, first_volume, price):
    store_bars(lake, (10, 10, 10, 10, first_volume), (11, 11, 11, 11, 0), (12, 12, 12, 12, 5))
    _, items = run_script(lake, {get_hour(1): submit(1)}, max_volume_fraction=None)
    assert list_fills(items) == [(1, price)]


def test_late_print_and_average_price_print_fill_nothing(lake):
    rows = [(5, 5, 10.0, None), (4, 6, 5.0, None), (7, 7, 6.0, "2"), (8, 8, 7.0, None)]
    rows = [
        (NAME, START + ts * MINUTE, START + at * MINUTE, price, 1.0, text) for ts, at, price, text in rows
    ]
    store_tuples(lake, "trade", "instrument ts available_at price size conditions", *rows, source="polygon")
    _, items = run_script(lake, {START + MINUTE: submit(1, limit_price=9)})
    assert list_fills(items, "ts") == [(START + 8 * MINUTE,)]


def test_quote_sizes_limit_the_fills_and_latency_chooses_the_quote(lake):
    quotes = (1, 9.0, 10.0, 3.0), (2, 10.0, 11.0, 3.0), (4, 11.0, 12.0, 9.0)
    store_ticks(lake, "quote", "bid ask ask_size", *quotes)
    _, items = run_script(
        lake, {START + MINUTE: lambda broker: [broker.submit_order(NAME, 2) for _ in "ab"]}, latency="90s"
    )
    assert list_fills(items, "order_id", "quantity", "price") == [(1, 2, 11), (2, 1, 11), (2, 1, 12)]


def test_orders_of_one_instant_meet_their_quotes_in_order_of_submission(lake):
    rows = [(name, get_hour(1), 10.0, 10.0) for name in ("SIM:A", "SIM:B")]
    store_tuples(lake, "quote", "instrument ts bid ask", *rows)
    script = {
        get_hour(1): submit(100, "SIM:B"),
        get_hour(2): lambda broker: [
            broker.submit_order(*terms) for terms in (("SIM:B", -100), ("SIM:A", 100))
        ],
    }
    _, items = run_script(lake, script, cash=1000, max_leverage=1)
    assert list_fills(items, "instrument", "quantity") == [("SIM:B", 100), ("SIM:B", -100), ("SIM:A", 100)]


def test_order_in_a_loop_over_the_stream_itself_raises(rising_lake):
    broker = SimulatedBroker(replay.Lake(rising_lake).stream(START, get_hour(3)))
    for _ in broker.stream:
        for call in (submit(1), lambda broker: broker.set_target_weights({NAME: 1})):
            with pytest.raises(replay.InputError, match="iterate the broker"):
                call(broker)
    broker.submit_order(NAME, 1)
    assert len(list_fills(broker)) == 1


def test_decimals_are_numbers(rising_lake):
    script = {get_hour(1): submit(Decimal("1.5"), limit_price=Decimal("100.5"))}
    broker, items = run_script(rising_lake, script, cash=Decimal(1000), fee_per_order=Decimal("0.25"))
    assert (list_fills(items), broker.cash) == ([(1.5, 100.5)], 1000 - 1.5 * 100.5 - 0.25)
    with pytest.raises(replay.InputError, match="quantity must be a finite number"):
        broker.submit_order(NAME, Decimal("NaN"))


@pytest.mark.parametrize(("year", "note_count"), [(2020, 1), (2024, 0)])
def test_result_notes_a_window_without_prices(rising_lake, year, note_count):
    broker, _ = run_script(rising_lake, {}, f"{year}-01-01", f"{year}-01-02")
    assert sum("had no prices" in note for note in broker.get_result().notes) == note_count


def test_list_of_names_raises_input_error(rising_lake):
    broker = SimulatedBroker(replay.Lake(rising_lake).stream(START, get_hour(2)))
    for call in (broker.get_position, broker.get_open_orders, lambda name: broker.submit_order(name, 1)):
        with pytest.raises(replay.InputError, match="instrument must be a name"):
            call([NAME])
    with pytest.raises(replay.InputError, match="instrument must be a name"):
        broker.stream.get_window([NAME], "close", 1)
    with pytest.raises(replay.InputError, match="must each be one name"):
        broker.stream.get_window(NAME, ["open", "close"], 1)


@pytest.mark.parametrize(("trade_minute", "kinds"), [(2000, None), (5, "quote")])
def test_ask_triggers_a_stop_where_there_are_no_trades(lake, trade_minute, kinds):
    store_ticks(lake, "trade", "price size", (trade_minute, 10.0, 5.0))
    store_ticks(lake, "quote", "bid ask", (1, 9.0, 10.0), (3, 10.0, 11.5))
    _, items = run_script(lake, {START + MINUTE: submit(1, stop_price=11)}, filters={"kinds": kinds})
    assert list_fills(items) == [(1, 11.5)]


@pytest.mark.parametrize(("fill_kind", "expected"), [(None, "quote"), ("trade", "trade"), ("bar", "bar 1h")])
def test_finest_kind_fills_unless_fill_kind_chooses(lake, fill_kind, expected):
    store_bars(lake, 10, 11, 12)
    store_ticks(lake, "trade", "price size", (1, 20.0, 5.0), (70, 21.0, 5.0))
    store_ticks(lake, "quote", "bid ask", (1, 29.0, 30.0))
    broker, items = run_script(lake, {get_hour(1): submit(1)}, fill_kind=fill_kind)
    assert list_fills(items) == [(1, {"quote": 30, "trade": 21, "bar 1h": 11}[expected])]
    assert broker.get_result().summary["fill"] == expected


@pytest.mark.parametrize(("late_ns", "prices"), [(SECOND // 20, [11, 13]), (11 * SECOND, [12, 14])])
def test_bar_that_arrives_a_moment_late_gives_the_backfills_fills(lake, late_ns, prices):
    record_bars(lake, make_bars([10, 11, 12, 13, 14, 15]), late_ns)
    broker = SimulatedBroker(replay.Lake(lake).stream(START, "2024-01-02", kinds="bar"))
    for item in broker:
        if item.kind == "bar" and item.close in (10, 12):
            broker.submit_order(NAME, 1)
    result = broker.get_result()
    assert result.fills["price"].to_list() == prices
    assert result.summary["late_bar_fills"] == (2 if prices[0] == 11 else 0)


def test_expiry_timed_by_a_late_bar_excludes_the_bar_that_has_just_started(lake):
    record_bars(lake, make_bars([10, 10, 5, 5]), SECOND // 20)
    broker = SimulatedBroker(replay.Lake(lake).stream(START, "2024-01-02", kinds="bar"))
    items = iter(broker)
    bar = next(items)
    order = broker.submit_order(NAME, 1, limit_price=7, expires_at=bar.available_at + HOUR)
    assert (list_fills(items), order.status) == ([], "expired")


@pytest.mark.parametrize("kind", ["bar", "trade"])
def test_rebalance_sells_before_it_buys(lake, kind):
    for name, offset in (("SIM:A", 1), ("SIM:B", 2)):
        if kind == "bar":
            store_bars(lake, 10, 10, 10, 10, 10, instrument=name)
        else:
            rows = [(name, get_hour(hour) + offset * MINUTE, 10.0, 1000.0) for hour in range(5)]
            store_tuples(lake, "trade", "instrument ts price size", *rows)
    script = {
        get_hour(1): lambda broker: broker.set_target_weights({"SIM:B": 1}),
        get_hour(2): lambda broker: broker.set_target_weights({"SIM:A": 1}),
    }
    _, items = run_script(lake, script, cash=1000, max_leverage=1)
    assert list_fills(items, "instrument", "quantity") == [("SIM:B", 100), ("SIM:B", -100), ("SIM:A", 100)]
    assert list_updates(items) == []


def test_weights_count_earlier_market_orders_and_replace_those_of_their_instant(rising_lake):
    def trade(broker):
        broker.submit_order(NAME, 3)
        broker.set_target_weights({NAME: 1})
        broker.set_target_weights({NAME: 0.5})
        broker.submit_order(NAME, 1)

    _, items = run_script(rising_lake, {get_hour(1): trade}, cash=2020)
    assert list_fills(items, "quantity") == [(3,), (7,), (1,)]


def test_ruin_liquidates_and_rejects_later_orders(lake):
    store_bars(lake, 100, 100, 90, 120, 120)
    script = {get_hour(1): submit(250, take_profit=110), get_hour(4): submit(1)}
    broker, items = run_script(lake, script, cash=1000)
    assert list_fills(items, "quantity", "origin") == [(250, "order"), (-250, "liquidation")]
    assert list_updates(items) == [("cancelled", -250), ("rejected", 1)]
    assert broker.get_result().summary["ruined_at"] == "2024-01-01T03:00:00Z"


def test_borrow_rate_charges_a_short_position(rising_lake):
    broker, _ = run_script(rising_lake, {get_hour(1): submit(-100)}, borrow_rate=0.1)
    assert broker.get_result().summary["borrow_cost"] > 0


@pytest.mark.parametrize("action", [cancel_all, submit(1), lambda broker: broker.set_target_weights({})])
def test_listener_cannot_change_orders(rising_lake, action):
    def add_listener(broker):
        broker.submit_order(NAME, 1)
        broker.add_listener(lambda activity: action(broker))

    with pytest.raises(replay.InputError, match="a listener cannot submit or cancel orders"):
        run_script(rising_lake, {get_hour(1): add_listener})


def test_listener_sees_requests_and_results_in_order(rising_lake):
    seen = []
    script = {
        get_hour(1): lambda broker: broker.add_listener(seen.append),
        get_hour(2): submit(1, stop_loss=50),
        get_hour(4): cancel_all,
    }
    run_script(rising_lake, script)
    expected = [
        ("order_request", 1),
        ("fill", 1),
        ("order_request", 2),
        ("cancel_request", 2),
        ("order_update", 2),
    ]
    assert [(item.kind, item.order_id) for item in seen] == expected


@pytest.mark.parametrize(
    ("instrument", "quantity", "terms", "message"),
    [
        (NAME, 0, {}, "quantity must not be 0"),
        (NAME, math.nan, {}, "quantity must be a finite number"),
        (NAME, 1e308, {}, "quantity must be a finite number within"),
        (NAME, "1", {}, "quantity must be a finite number"),
        (NAME, 1, {"limit_price": math.inf}, "limit_price must be a finite number"),
        (NAME, 1, {"stop_loss": 110, "take_profit": 90}, "stop_loss=110.0 must be below take_profit=90.0"),
        (NAME, -1, {"limit_price": 100, "stop_loss": 90}, "stop_loss=90.0 must be above limit_price=100.0"),
        (NAME, 1, {"time_in_force": "fok"}, "time_in_force must be"),
        (NAME, 1, {"time_in_force": "ioc", "stop_price": 1}, "cannot wait"),
        (NAME, 1, {"expires_at": "2023-01-01"}, "is not after the stream's clock"),
        ("SIM:AA", 1, {}, "did you mean 'SIM:A'"),
        (None, 1, {}, "instrument must be a name"),
    ],
)
def test_invalid_order_raises_at_the_call(rising_lake, instrument, quantity, terms, message):
    broker = SimulatedBroker(replay.Lake(rising_lake).stream(START, "2024-01-02"))
    with pytest.raises(replay.InputError, match=message):
        broker.submit_order(instrument, quantity, **terms)
    assert broker.get_result().orders.is_empty()


@pytest.mark.parametrize(
    "options",
    [
        {"cash": 0},
        {"slippage_bps": -1},
        {"max_volume_fraction": 2},
        {"max_leverage": 0},
        {"latency": "soon"},
        {"fill_kind": "funding"},
        {"fill_kind": "quote"},
        {"trading_start": "2030-01-01"},
    ],
)
def test_invalid_option_raises_an_error_that_names_it(rising_lake, options):
    with pytest.raises(replay.InputError, match=next(iter(options))):
        SimulatedBroker(replay.Lake(rising_lake).stream(START, "2024-01-02"), **options)


def test_second_loop_raises(rising_lake):
    broker, _ = run_script(rising_lake, {})
    with pytest.raises(replay.InputError, match="one loop"):
        list(broker)
