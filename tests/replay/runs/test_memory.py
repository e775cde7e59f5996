"""What a following broker holds does not grow with the events that it has had, but only with its fills."""

import gc
import shutil
import sys
from types import FunctionType, ModuleType

import numpy as np
import polars as pl
import pytest

import ingest
import replay
from ingest.live.recorder import FeedBatch
from replay.times import MINUTE, SECOND, to_ns
from tests.support.helpers import ManualClock

START = to_ns("2024-01-01")
NAMES = [f"SIM:{index}" for index in range(30)]
NO_FLUSH = ingest.FlushPolicy(age_ns=2**62)
FLUSH_MINUTES = 20
MAX_GROWTH_BYTES = 14_000
"""Less than 4 bytes for each event. The lake's list of files varies by a part of it."""
MAX_BYTES_PER_FILL = 1_500


@pytest.fixture(autouse=True)
def _lower_limits(monkeypatch):
    """Make the bounded logs fill within the first few batches."""
    monkeypatch.setattr("replay.backtest.broker.order_log.MAX_WITHDRAWN_ORDERS", 10)
    monkeypatch.setattr("replay.backtest.broker.exchange._MAX_SUPERSEDED_REVIEWS", 10)
    monkeypatch.setattr("replay.backtest.ledger.prices._MAX_HISTORY_ROWS", 10)


def compute_reachable_bytes(*roots):
    """Return the size of the objects and arrays that `roots` refer to, without modules and classes."""
    visited, pending = {}, list(roots)
    while pending:
        if id(item := pending.pop()) in visited or isinstance(item, type | ModuleType):
            continue
        visited[id(item)] = item
        pending += (item.__closure__ or ()) if isinstance(item, FunctionType) else gc.get_referents(item)
        if isinstance(item, np.ndarray):
            pending.append(item.base)
    return sum(
        item.estimated_size() if isinstance(item, pl.DataFrame | pl.Series) else sys.getsizeof(item)
        for item in visited.values()
    )


def record_minute(recorder, clock, minute):
    """Record a quote and a bar of each instrument."""
    clock.now, price = START + minute * MINUTE + SECOND, 100.0 + minute % 2
    quotes = {"ts": clock.now, "bid": price, "ask": price + 0.1}
    bars = {"ts": START + (minute - 1) * MINUTE, "timeframe": "1m"}
    bars |= dict.fromkeys(["open", "high", "low", "close"], price)
    frames = {"quote": quotes, "bar": bars}
    recorder.record_all(
        [FeedBatch(kind, pl.DataFrame({"instrument": NAMES} | frames[kind])) for kind in frames]
    )


def quote_and_cancel(broker, quote):
    for order in broker.get_open_orders(quote.instrument):
        broker.cancel_order(order)
    broker.submit_order(quote.instrument, 1, limit_price=quote.bid / 2)


def trade_round_trips(broker, quote):
    broker.submit_order(quote.instrument, -broker.get_position(quote.instrument).quantity or 1)


def measure_run(broker, lake, handler):
    """A strategy that records its own market, a minute at a time, and prints its size and its fills."""
    events, clock, fill_count = iter(broker), ManualClock(START), 0
    with ingest.Recorder(lake, clock=clock, flush=NO_FLUSH) as recorder:
        for minute in range(1, 4 * FLUSH_MINUTES + 1):
            record_minute(recorder, clock, minute)
            if is_flushed := minute % FLUSH_MINUTES == 0:
                recorder.flush()
            for event in events:
                fill_count += event.kind == "fill"
                if event.kind == "quote":
                    assert len(broker.stream.get_window(event.instrument, "close", 5)) == min(minute, 5)
                    globals()[handler](broker, event)
                elif event.kind == "bar" and event.instrument == max(NAMES):
                    break
            if is_flushed:
                print(compute_reachable_bytes(broker, events), fill_count, file=sys.stderr)


@pytest.mark.parametrize("handler", ["quote_and_cancel", "trade_round_trips"])
def test_a_paper_run_grows_only_by_its_fills(cli, lake, tmp_path, monkeypatch, handler):
    # A checkpoint keeps its result, and its time depends on the wall clock.
    monkeypatch.setattr("replay.runs.paper.CHECKPOINT_INTERVAL_SECONDS", 10**6)
    with ingest.Recorder(lake, clock=ManualClock(START)):
        pass
    parameters = f"--param=lake={lake}", f"--param=handler={handler}"
    flags = "--lake", lake, "--from", "2024-01-01", "--follow", "--out", tmp_path / "out"
    result = cli("replay", "run", f"{__file__}:measure_run", *parameters, *flags)
    assert result.status == 0, result.err
    samples = [list(map(int, line.split())) for line in result.err.splitlines() if line[0].isdigit()]
    size_growth, fill_count = np.subtract(samples[3], samples[0])
    assert fill_count == 3 * FLUSH_MINUTES * len(NAMES) * (handler == "trade_round_trips")
    assert size_growth < MAX_GROWTH_BYTES + MAX_BYTES_PER_FILL * fill_count


@pytest.mark.slow
@pytest.mark.parametrize("uses_window", [False, True])
def test_a_broker_on_a_topic_keeps_only_what_its_reads_need_and_its_lake_lacks(
    lake, tmp_path, topic, uses_window
):
    """Windows need the bars that the copy lacks, so then the copy is updated, always one round late."""
    clock, sizes, copy, minutes = ManualClock(START), [], tmp_path / "copy", iter(range(1, 99))

    def publish_minutes(count):
        with ingest.Recorder(lake, clock=clock, flush=NO_FLUSH) as recorder:
            for _ in range(count):
                record_minute(recorder, clock, next(minutes))
        replay.publish(replay.Lake(lake).stream(START, clock.now), topic.url)

    def update_copy():
        shutil.copytree(lake, copy, ignore=shutil.ignore_patterns("_journal"), dirs_exist_ok=True)

    publish_minutes(1)
    update_copy()
    broker = replay.SimulatedBroker(replay.Topic(topic.url, copy).stream(clock.now, replay.LIVE))
    events = iter(broker)
    for _ in range(4):
        if uses_window:
            update_copy()
        for count in (10, 1):
            publish_minutes(count)
            for event in events:
                # At first this looks the name up in the lake.
                assert broker.get_position(max(NAMES)).quantity == 0
                if uses_window and event.kind == "bar":
                    closes = broker.stream.get_window(event.instrument, "close", 2)
                    assert closes.tolist() == [201 - event.close, event.close]
                if event.kind == "bar" and (event.available_at, event.instrument) == (clock.now, max(NAMES)):
                    break
        sizes.append(compute_reachable_bytes(broker, events))
    # What the consumer has prefetched varies too.
    assert sizes[3] - sizes[0] < 3 * MAX_GROWTH_BYTES
