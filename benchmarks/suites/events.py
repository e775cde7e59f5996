"""One Python object per event: `for` beside the Polars script, and `async for` beside our `for`."""

import asyncio
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, Workload
from benchmarks.equality import require_equal, require_same_bars
from benchmarks.peers import scripts
from benchmarks.replays import open_full_stream
from benchmarks.report import ResultRow, at_least, to_rate
from benchmarks.timing import consume_events, make_trial

TARGETS = {"deep": 1.7, "wide": 2}


def run(bench: Bench) -> Iterator[ResultRow]:
    for name, workload in bench.workloads.items():
        yield from _measure_workload(bench, name, workload)


def _measure_workload(bench: Bench, name: str, workload: Workload) -> Iterator[ResultRow]:
    lake = workload.lake
    script_events = partial(scripts.iter_events, workload.plain_files, workload.shape.bar_ns)
    require_same_bars(open_full_stream(lake), script_events())
    asyncio.run(_require_async_equals_sync(lake))

    times = bench.time_trials(
        make_trial(lambda: consume_events(open_full_stream(lake))),
        make_trial(lambda: asyncio.run(_consume_async(lake))),
        make_trial(lambda: consume_events(script_events())),
    )
    ours, ours_async, script = (to_rate(workload.shape.bar_count, seconds) for seconds in times)
    yield ResultRow(f"`for`, {name}", ours, at_least(TARGETS[name]), script, "Polars script")
    yield ResultRow(f"`async for`, {name}", ours_async, at_least(0.55), ours, "our `for`")


async def _consume_async(lake: Path) -> None:
    async for _ in open_full_stream(lake):
        pass


async def _require_async_equals_sync(lake: Path) -> None:
    expected = iter(open_full_stream(lake))
    async for event in open_full_stream(lake):
        require_equal(event, next(expected, None), "an event of `async for`")
    require_equal(None, next(expected, None), "the end of `async for`")
