"""The same strategy in each kind of loop, on each source, and behind each filter."""

import asyncio
import math

import polars as pl
import pytest

import ingest
import replay
from replay.backtest.broker import SimulatedBroker
from replay.times import HOUR, MINUTE, SECOND
from tests.support.helpers import ManualClock, make_bars
from tests.support.strategies import (
    NAME,
    START,
    get_hour,
    list_fills,
    list_updates,
    run_script,
    store_bars,
    submit,
)
from tests.support.trading import store_tuples

END = get_hour(30)
CLOSES = [100 + 3 * (hour % 5) for hour in range(24)] + [50 + hour % 4 for hour in range(6)]
SPLIT = {"instrument": NAME, "ts": get_hour(24), "action": "split", "ratio": 2.0}


def trade_on_bar(broker, bar):
    if not broker.get_open_orders(NAME):
        broker.submit_order(NAME, 2, stop_loss=bar.close * 0.95, take_profit=bar.close * 1.04)


def run_strategy(stream, on_item=lambda item: None):
    """Return the broker's activity and final equity."""
    broker, activity = SimulatedBroker(stream, fee_bps=5), []
    broker.add_listener(activity.append)
    for item in broker:
        if item.kind == "bar":
            trade_on_bar(broker, item)
        on_item(item)
    assert len(list_fills(activity)) > 4
    return activity, broker.get_result().summary["final_equity"]


@pytest.fixture(scope="module")
def split_lake(tmp_path_factory):
    lake = tmp_path_factory.mktemp("broker") / "lake"
    ingest.append(lake, "bar", make_bars(CLOSES))
    store_tuples(lake, "corporate_action", "instrument ts action ratio", (NAME, "2024-01-02", "split", 2.0))
    return replay.Lake(lake)


def test_async_for_gives_the_items_of_for(split_lake):
    async def run_async():
        broker, items = SimulatedBroker(split_lake.stream(START, END, kinds="bar"), fee_bps=5), []
        async for item in broker:
            items.append(item)
            if item.kind == "bar":
                trade_on_bar(broker, item)
        return items

    expected = []
    run_strategy(split_lake.stream(START, END, kinds="bar"), expected.append)
    assert asyncio.run(run_async()) == expected


def test_closes_deliver_the_fills_of_for_among_their_events(split_lake):
    broker, events = SimulatedBroker(split_lake.stream(START, END, instruments=NAME), fee_bps=5), []
    for close in broker.closes("1h"):
        assert all(event.available_at == close.available_at for event in close.events)
        events += close.events
        trade_on_bar(broker, close.bars[NAME])
    activity, equity = run_strategy(split_lake.stream(START, END))
    assert [item for item in events if item.kind == "fill"] == [
        item for item in activity if item.kind == "fill"
    ]
    assert broker.equity == pytest.approx(equity)


def test_step_that_waits_for_a_missing_bar_does_not_delay_orders_or_cancellations(lake):
    store_bars(lake, 10, 11, 12, (13, 13, 1, 13))
    store_bars(lake, 20, instrument="SIM:B")
    broker = SimulatedBroker(replay.Lake(lake).stream(START, get_hour(4)))
    for close in broker.closes("1h"):
        assert close.available_at > close.time or close.time == get_hour(4)
        if close.time == get_hour(1):
            order = broker.submit_order(NAME, 1, limit_price=5)
        elif close.time == get_hour(3):
            broker.cancel_order(order)
        broker.submit_order(NAME, 1)
    result = broker.get_result()
    assert result.fills["price"].to_list() == [11, 12, 13]
    assert (order.status, result.summary["late_bar_fills"]) == ("cancelled", 3)


def test_step_of_a_second_does_not_fill_at_the_open_of_a_longer_bar_that_has_started(lake):
    store_bars(lake, 10, 11, 12)
    second_bar = "SIM:B", get_hour(1), 1.0, 1.0, 1.0, 1.0
    store_tuples(lake, "bar", "instrument ts open high low close", second_bar, timeframe="1s")
    broker = SimulatedBroker(replay.Lake(lake).stream(START, get_hour(3)))
    for close in broker.closes("1s", wait="0"):
        if close.bars:
            broker.submit_order(NAME, 1)
    assert broker.get_result().fills["price"].to_list() == [12]


def test_live_run_equals_its_replay(lake):
    rows = make_bars(CLOSES).to_dicts()
    clock = ManualClock(START + MINUTE)
    with ingest.Recorder(lake, clock=clock) as recorder:

        def record_next_bar(item):
            if item.kind in ("caught_up", "bar"):
                clock.now = rows[0]["ts"] + HOUR + SECOND if rows else END + HOUR
                if len(rows) == 10:
                    recorder.record("corporate_action", [SPLIT])
                recorder.record("bar", [rows.pop(0)] if rows else [])
                clock.now += SECOND
                recorder.seal()

        recorder.seal()
        stream = replay.Lake(lake).stream(START, END + MINUTE, kinds="bar", follow=True)
        live = run_strategy(stream, record_next_bar)
    assert live == run_strategy(replay.Lake(lake).stream(START, END + MINUTE, kinds="bar"))


@pytest.mark.parametrize("has_lake", [True, False])
def test_topic_gives_the_fills_of_its_lake(split_lake, topic, has_lake):
    replay.publish(split_lake.stream(START, END), topic.url)
    stream = replay.Topic(topic.url, split_lake if has_lake else None).stream(START, END, kinds="bar")
    assert run_strategy(stream) == run_strategy(split_lake.stream(START, END))


def test_messages_and_equity_do_not_depend_on_the_order_in_which_instruments_appear(lake, topic):
    """The lake has every instrument at the start. The topic reveals them in reverse alphabetical order."""
    names = [f"SIM:{letter}" for letter in "GFEDCBA"]
    for index, name in enumerate(names):
        closes = [100 + math.sin(hour + index) for hour in range(index, 20)]
        store_bars(lake, *closes, 1, instrument=name, first_hour=index)
    replay.publish(replay.Lake(lake).stream(START, END), topic.url)

    def list_activities(source):
        broker = SimulatedBroker(
            source.stream(START, END, timers=[replay.every("1h")]), cash=700, latency="1m"
        )
        broker.add_listener((activities := []).append)
        for timer in (item for item in broker if item.kind == "timer"):
            if timer.available_at == get_hour(8):
                orders = [broker.submit_order(name, 1, limit_price=0.5) for name in names]
                broker.set_target_weights(dict.fromkeys(names, 0.3))
            elif timer.available_at == get_hour(12):
                for order in orders:
                    broker.cancel_order(order)
            activities.append(broker.equity)
        return activities

    expected = list_activities(replay.Lake(lake))
    assert sum(getattr(each, "origin", None) == "liquidation" for each in expected) == len(names)
    assert list_activities(replay.Topic(topic.url)) == expected


def test_topic_without_corporate_actions_raises(split_lake, topic):
    replay.publish(split_lake.stream(START, END, kinds="bar"), topic.url)
    with pytest.raises(replay.InputError, match="corporate_action"):
        SimulatedBroker(replay.Topic(topic.url).stream(START, END))


def test_topic_that_begins_after_its_lake_needs_the_lake(split_lake, topic):
    replay.publish(split_lake.stream(get_hour(5), END), topic.url)
    with pytest.raises(replay.TopicError, match="earlier listings and corporate actions"):
        list(SimulatedBroker(replay.Topic(topic.url).stream(get_hour(5), END)))
    stream = replay.Topic(topic.url, split_lake).stream(get_hour(5), END)
    assert run_strategy(stream) == run_strategy(split_lake.stream(get_hour(5), END))


def test_instrument_that_leaves_the_universe_can_be_sold(lake):
    store_bars(lake, *range(100, 130))
    members = (NAME, "2023-12-01", "top", True), (NAME, "2024-01-02", "top", False)
    store_tuples(lake, "universe", "instrument ts universe member", *members)
    script = {get_hour(1): submit(1), get_hour(26): lambda broker: broker.set_target_weights({})}
    _, items = run_script(lake, script, filters={"universe": "top"})
    assert list_fills(items) == [(1, 101), (-1, 126)]
    assert max(item.available_at for item in items if item.kind == "bar") <= get_hour(24)


def test_stream_of_funding_trades_on_prices_that_it_does_not_deliver(lake):
    store_bars(lake, *range(100, 120))
    store_bars(lake, *range(200, 220), instrument="SIM:B")
    store_tuples(lake, "funding", "instrument ts rate", (NAME, get_hour(8), 0.01), (NAME, get_hour(16), 0.01))
    stream = replay.Lake(lake).stream(get_hour(8), END, kinds="funding", instruments=NAME)
    broker, items = SimulatedBroker(stream, cash=10_700), []
    for item in broker:
        items.append(item)
        if len(items) == 1:
            broker.set_target_weights({NAME: -1, "SIM:B": 207 / 10_700})
    assert [item.kind for item in items] == ["funding", "fill", "fill", "funding"]
    assert list_fills(items) == [(-100, 109), (pytest.approx(1), 209)]
    assert broker.equity == pytest.approx(10_700 - 100 * (119 - 109) + (219 - 209) + 100 * 115 * 0.01)


def test_where_hides_bars_from_the_strategy_and_not_from_its_stop(lake):
    store_bars(lake, 100, 100, (100, 100, 80, 85), 100)
    broker, items = SimulatedBroker(replay.Lake(lake).stream(START, END, kinds="bar").where("close > 90")), []
    for item in broker:
        items.append(item)
        if len(items) == 1:
            broker.submit_order(NAME, 1, stop_loss=95)
    assert [item.kind for item in items] == ["bar", "fill", "bar", "fill", "bar"]
    assert list_fills(items) == [(1, 100), (-1, 95)]


@pytest.mark.parametrize("has_stop", [True, False])
def test_position_follows_a_rename_out_of_the_filter(lake, has_stop):
    store_bars(lake, 100, 100, 100, first_hour=21)
    store_bars(lake, 100, 90, instrument="SIM:B", first_hour=24)
    store_tuples(
        lake, "instrument", "instrument ts state previous_id", ("SIM:B", "2024-01-02", "renamed", NAME)
    )
    script = {get_hour(22): submit(1, stop_loss=95 if has_stop else None), get_hour(25): submit(1)}
    broker, items = run_script(lake, script, filters={"instruments": NAME}, cash=1000)
    assert list_fills(items, "instrument", "price") == [(NAME, 100), ("SIM:B", 90)][: 1 + has_stop]
    assert list_updates(items) == [("rejected", 1)]
    assert broker.equity == 990


def test_delisting_closes_the_position_and_cancels_its_exits(lake):
    store_bars(lake, 100, 100, 104, first_hour=20)
    store_tuples(lake, "instrument", "instrument ts state", (NAME, "2024-01-02", "delisted"))
    broker, items = run_script(lake, {get_hour(21): submit(1, stop_loss=95)}, haircut=0.5)
    assert list_fills(items, "quantity", "price", "origin") == [(1, 100, "order"), (-1, 52, "delisting")]
    assert broker.get_result().unfilled["reason"].to_list() == ["delisted first"]


def test_bar_from_before_a_split_fills_in_the_shares_of_its_time(split_lake):
    _, items = run_script(
        split_lake.log.storage.name, {get_hour(23): submit(1, limit_price=120, stop_loss=80)}
    )
    assert list_fills(items) == [(1, CLOSES[23])]


@pytest.mark.parametrize(
    ("filters", "midnight_hour"),
    [({"kinds": "bar"}, 15), ({"instruments": "XTKS:*"}, 15), ({"instruments": "XTKS:A"}, 15), ({}, 0)],
)
def test_days_end_at_the_same_midnight_on_a_topic_and_on_its_lake(lake, topic, filters, midnight_hour):
    """Only Tokyo has bars. The venue with trades is in UTC."""
    bars = make_bars([100, 103, 101, 106], "2024-01-08T15:00", "1d", "XTKS:A")
    ingest.append(lake, "bar", bars)
    ingest.append(lake, "trade", bars.select("ts", instrument=pl.lit("SIM:A"), price=1, size=1))
    window = "2024-01-08", "2024-01-13"
    replay.publish(replay.Lake(lake).stream(*window), topic.url)
    results = []
    for source in (replay.Lake(lake), replay.Topic(topic.url)):
        broker = SimulatedBroker(source.stream(*window, **filters), cash=1000)
        for bar in (event for event in broker if event.kind == "bar"):
            broker.submit_order(bar.instrument, 1)
        results.append(broker.get_result())
    expected, actual = ((each.equity.rows(), each.returns.rows(), each.summary["sharpe"]) for each in results)
    assert actual == expected
    assert set(results[1].equity["time"][1:-1].dt.hour()) == {midnight_hour}
