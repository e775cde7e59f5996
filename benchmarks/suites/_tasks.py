"""Runs a backtest's tasks one after another in this process, to measure what each worker would do."""

import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import polars as pl

from replay.backtest import engine
from replay.stream.shards import ShardExecutor, Task

IO_COUNTERS = Path("/proc/self/io")


class TaskCost(NamedTuple):
    read_bytes: int
    cpu_seconds: float


def _get_read_bytes() -> int:
    """Return the bytes that this process has asked the kernel to read, from the page cache or not."""
    return int(IO_COUNTERS.read_text().split()[1])


def measure_tasks(run: Callable[[], pl.DataFrame], worker_count: int) -> tuple[pl.DataFrame, list[TaskCost]]:
    """Return the result of the backtest `run` as planned for `worker_count` workers, and each task's cost."""
    costs = []

    def run_task(serialized: bytes) -> Any:
        read_bytes, started = _get_read_bytes(), time.process_time()
        result = pickle.loads(serialized).run()
        costs.append(TaskCost(_get_read_bytes() - read_bytes, time.process_time() - started))
        return result

    def run_tasks[T](tasks: Sequence[Task[T]], *_: object) -> list[T]:
        return [run_task(pickle.dumps(task)) for task in tasks]

    with patch.object(
        engine, "open_executor", lambda *_: nullcontext(ShardExecutor(worker_count, run_tasks))
    ):
        return run(), costs
