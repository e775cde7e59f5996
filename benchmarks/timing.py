"""Times the sides of a comparison alternately, so that transient load affects them equally."""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterable

type Trial = Callable[[], float]
"""Runs the workload once and returns the measured seconds."""


def time_call(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def make_trial(work: Callable[[], object]) -> Trial:
    return lambda: time_call(work)


def make_trial_with_setup[T](prepare: Callable[[], T], work: Callable[[T], object]) -> Trial:
    """Return a trial that times `work` on a new result of `prepare`, which is not timed."""

    def run_trial() -> float:
        prepared = prepare()
        return time_call(lambda: work(prepared))

    return run_trial


def measure_best_times(trials: Iterable[Trial], repeats: int) -> list[float]:
    """Return the best time of each trial, excluding a first round that warms caches and imports."""
    times: dict[Trial, deque[float]] = {trial: deque(maxlen=repeats) for trial in trials}
    for _ in range(1 + repeats):
        for trial, seconds in times.items():
            gc.collect()
            seconds.append(trial())
    return [min(seconds) for seconds in times.values()]


def consume_events(events: Iterable[object]) -> None:
    """Iterate over `events` as a strategy would, with an empty loop body."""
    for _ in events:
        pass
