"""What the broker and `get_window` cost a loop, beside our `for`. The suite `nautilus` times a strategy."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

import replay
from benchmarks.bench import Bench, Workload
from benchmarks.equality import require_equal
from benchmarks.replays import count_bars, open_full_stream
from benchmarks.report import ResultRow, at_least, to_rate
from benchmarks.timing import consume_events, make_trial
from benchmarks.workloads import START_NS
from replay.arrays import Floats
from replay.backtest import Result
from replay.events import Bar

FAST_WEIGHT, SLOW_WEIGHT = 2 / 11, 2 / 51
"""Those of exponential averages over 10 and 50 bars."""
WINDOW_BARS = 50


def run(bench: Bench) -> Iterator[ResultRow]:
    for name, workload in bench.workloads.items():
        yield from _measure_workload(bench, name, workload)


def _measure_workload(bench: Bench, name: str, workload: Workload) -> Iterator[ResultRow]:
    lake, count = workload.lake, workload.shape.bar_count
    require_equal(sum(event.kind == "bar" for event in open_broker(workload)), count_bars(lake), "bars")
    last_closes = workload.bars.sort("ts").group_by("instrument").agg(pl.col("close").tail(WINDOW_BARS))
    windows = {instrument: window.tolist() for instrument, window in dict(iter_windows(lake)).items()}
    require_equal(windows, dict(last_closes.iter_rows()), "the last windows")

    plain, idle, windowed = bench.time_trials(
        make_trial(lambda: consume_events(open_full_stream(lake))),
        make_trial(lambda: consume_events(open_broker(workload))),
        make_trial(lambda: consume_events(iter_windows(lake))),
    )
    for measure, seconds, bound in (
        ("the broker with no open order", idle, 0.5),
        (f"`get_window` of {WINDOW_BARS} on every bar", windowed, 0.1),
    ):
        rate = to_rate(count, seconds)
        yield ResultRow(f"{measure}, {name}", rate, at_least(bound), to_rate(count, plain), "our `for`")


def open_broker(workload: Workload) -> replay.SimulatedBroker:
    """The window is that of the bars, as for Nautilus: the account is valued on each of its days."""
    end = START_NS + workload.shape.bars_per_instrument * workload.shape.bar_ns
    return replay.SimulatedBroker(replay.Lake(workload.lake).stream(START_NS, end))


def iter_windows(lake: Path) -> Iterator[tuple[str, Floats]]:
    """Yield each bar's instrument and its window of closes."""
    stream = open_full_stream(lake)
    for event in stream:
        if event.kind == "bar":
            yield event.instrument, stream.get_window(event.instrument, "close", WINDOW_BARS)


def trade_crossover(workload: Workload) -> Result:
    """Buy or sell one unit whenever an instrument's two averages cross."""
    broker, averages_by_instrument = open_broker(workload), dict[str, list[float]]()
    for event in broker:
        if type(event) is not Bar:
            continue
        close = event.close
        if (averages := averages_by_instrument.get(event.instrument)) is None:
            averages_by_instrument[event.instrument] = [close, close]
            continue
        fast, slow = averages
        was_above = fast > slow
        averages[0] = fast = fast + FAST_WEIGHT * (close - fast)
        averages[1] = slow = slow + SLOW_WEIGHT * (close - slow)
        if (fast > slow) is not was_above:
            broker.submit_order(event.instrument, -1 if was_above else 1)
    return broker.get_result()
