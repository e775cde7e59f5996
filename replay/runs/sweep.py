"""Runs a strategy once for each combination of parameters."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from itertools import product
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from replay.backtest.broker import SimulatedBroker
from replay.errors import InputError
from replay.runs.strategies import Strategy, StrategyError, call_strategy, validate_parameters
from replay.stream.shards import ShardExecutor, WorkerDiedError, open_executor
from replay.stream.stream import Stream

_AMOUNTS = "profit return annual_return volatility sharpe sortino max_drawdown turnover peak_leverage"
_METRIC_SCHEMA = pl.Schema(
    dict.fromkeys([*_AMOUNTS.split(), "win_rate", "fees", "final_equity"], pl.Float64)
    | dict.fromkeys(["fills", "unfilled", "round_trips", "ambiguous_fills", "version"], pl.Int64)
    | {"error": pl.String}
)


class _Outcome(NamedTuple):
    metrics: dict[str, Any]
    traceback_text: str = ""


@dataclass(frozen=True)
class _Combination:
    strategy: Strategy
    stream: Stream
    broker_options: dict[str, Any]
    parameters: dict[str, Any]

    def run(self) -> _Outcome:
        broker = SimulatedBroker(copy(self.stream), **self.broker_options)
        try:
            # A copy, as in a worker, since the strategy may change a list that other combinations share.
            call_strategy(self.strategy, broker, deepcopy(self.parameters))
            return _Outcome(broker.get_result().summary)
        except StrategyError as error:
            return _Outcome({"error": str(error)}, error.traceback_text)
        except InputError as error:
            # A result can be refused for what it traded, such as a position across an invalid split.
            return _Outcome({"error": str(error)})


def run_sweep(
    strategy: Strategy,
    stream: Stream,
    grid: Mapping[str, Iterable[Any]],
    *,
    workers: int | None = None,
    scheduler: Any = None,
    progress: bool = True,
    **broker_options: Any,
) -> pl.DataFrame:
    """Call `strategy(broker, **parameters)` for each combination of `grid`, and return a row of metrics each.

    Each gets its own `SimulatedBroker(stream, **broker_options)`, on the stream's one version. A combination
    that raises, or whose worker dies, is logged, and its row has an `error` instead of metrics.

    It runs in this process, on `workers` local processes, or on the Dask `scheduler`, with the same result.
    `progress` shows a bar if standard error is a terminal.
    """
    values_by_name = _parse_grid(grid)
    validate_parameters(strategy, values_by_name)
    if not (isinstance(stream, Stream) and stream.is_fixed):
        raise InputError(
            "a sweep needs a window of a lake, from `Lake.stream`: not a live, resumed or Kafka stream"
        )
    # Invalid options raise here, once.
    SimulatedBroker(stream, **broker_options)
    combinations = [
        _Combination(strategy, stream, broker_options, dict(zip(values_by_name, values, strict=True)))
        for values in product(*values_by_name.values())
    ]
    outcomes: dict[int, _Outcome] = {}
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    is_shown = progress and (console.is_terminal or console.is_jupyter)
    with (
        open_executor(workers, scheduler) as executor,
        Progress(*columns, console=console, transient=True, disable=not is_shown) as bar,
    ):
        task_id = bar.add_task("sweep", total=len(combinations))

        def add_outcome(index: int, outcome: _Outcome) -> None:
            outcomes[index] = outcome
            bar.advance(task_id)

        _run_combinations(executor, dict(enumerate(combinations)), add_outcome)
    ordered = [outcomes[index] for index in range(len(combinations))]
    _log_failures(combinations, ordered)
    rows = [
        [(outcome.metrics | {"version": stream.version}).get(name) for name in _METRIC_SCHEMA]
        for outcome in ordered
    ]
    parameter_columns = [
        _build_column(name, [each.parameters[name] for each in combinations]) for name in values_by_name
    ]
    return pl.DataFrame([*parameter_columns, *pl.DataFrame(rows, _METRIC_SCHEMA, orient="row")])


def _parse_grid(grid: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping):
        raise InputError(f'grid must map parameters to their values, as in {{"fast": [5, 10]}}, not {grid!r}')
    values_by_name = {}
    for name, values in grid.items():
        if name in _METRIC_SCHEMA:
            raise InputError(f"the parameter {name!r} has the name of a result column; rename it")
        is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes)
        values_by_name[name] = list(values) if is_list else []
        if not values_by_name[name]:
            raise InputError(f"grid[{name!r}] must be a list of at least one value, not {values!r}")
    return values_by_name


def _run_combinations(
    executor: ShardExecutor, pending: dict[int, _Combination], add_outcome: Callable[[int, _Outcome], None]
) -> None:
    """Run and remove all of `pending`. Bisect the rest when workers die, to find the combination at fault."""
    indices = list(pending)

    def complete_combination(position: int, outcome: _Outcome) -> None:
        del pending[indices[position]]
        add_outcome(indices[position], outcome)

    try:
        executor.run(list(pending.values()), complete_combination)
    except WorkerDiedError as error:
        if len(indices) == 1:
            complete_combination(0, _Outcome({"error": str(error)}))
        items = list(pending.items())
        for half in filter(None, (items[: len(items) // 2], items[len(items) // 2 :])):
            _run_combinations(executor, dict(half), add_outcome)


def _log_failures(combinations: Sequence[_Combination], outcomes: Sequence[_Outcome]) -> None:
    """Name each combination that failed, and show each distinct traceback once."""
    shown_tracebacks = {""}
    for combination, (metrics, traceback_text) in zip(combinations, outcomes, strict=True):
        if error := metrics.get("error"):
            label = ", ".join(f"{name}={value!r}" for name, value in combination.parameters.items())
            details = "" if traceback_text in shown_tracebacks else f"\n{traceback_text}"
            shown_tracebacks.add(traceback_text)
            logging.getLogger("replay").warning("%s: %s%s", label or "without parameters", error, details)


def _build_column(name: str, values: list[Any]) -> pl.Series:
    """Return `values` as numbers or booleans if all are, and otherwise as text."""
    values = [value.item() if isinstance(value, np.bool_) else value for value in values]
    present = [value for value in values if value is not None]
    if all(isinstance(value, Real) for value in present):
        return pl.Series(name, values, strict=False)
    return pl.Series(name, [None if value is None else str(value) for value in values], pl.String)
