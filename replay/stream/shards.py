"""Runs a stateful operator over shards of instruments, in this process, on local cores or on Dask."""

import logging
import pickle
import traceback
from annotationlib import Format, get_annotations
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, as_completed
from contextlib import closing, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from itertools import pairwise
from numbers import Integral
from types import FunctionType
from typing import Any, NamedTuple, Protocol

import numpy as np
import polars as pl
import pyarrow as pa
lazy import cloudpickle
lazy from loky import BrokenProcessPool, ProcessPoolExecutor

from replay.columnar.batch import Batch
from replay.errors import InputError, ReplayError
from replay.events import MARKET_WIDE
from replay.lake.writer import ROW_GROUPS_PER_SLICE
from replay.scan.conditions import wrap_polars_errors
from replay.scan.selection import InstrumentFilter
from replay.stream.scan import Scan, format_list

type OperatorLike = Operator | Callable[[], Operator]

MAX_WORKERS = 1024
MAX_ATTEMPTS = 4
_CONNECT_TIMEOUT_SECONDS = 10
_SAMPLED_FILES = 8


class Operator(Protocol):
    """Each call returns a Polars frame, an Arrow table or None."""

    def process(self, batch: Any, /) -> Any: ...

    def finish(self) -> Any: ...


class OperatorError(ReplayError):
    """A user's operator raised. The message holds its traceback."""

    def __init__(self, message: str, instruments: list[str]) -> None:
        super().__init__(message, instruments)
        self.instruments = instruments
        """The smallest failing set that was found: one instrument, unless the error needs several."""

    def __str__(self) -> str:
        return str(self.args[0])


class _OperatorRaisedError(Exception):
    """The operator raised on the events up to `args[0]`."""


@dataclass(frozen=True)
class Shard:
    scan: Scan
    instruments: list[str]
    make_operator: Callable[[], Operator]
    project: Callable[[Batch], Batch | pl.DataFrame] | None = None

    def run(self) -> list[pl.DataFrame]:
        try:
            return list(self._iter_results())
        except _OperatorRaisedError as failure:
            names, error = self._bisect_failure(failure)
        summary = format_list(names, 5) or "no instrument"
        trace = "".join(traceback.format_exception(error)).rstrip()
        raise OperatorError(f"the operator failed on {summary}:\n{trace}", names) from error

    def _iter_results(self) -> Iterator[pl.DataFrame]:
        try:
            operator = self.make_operator()
        except Exception as error:
            raise _OperatorRaisedError(self.scan.start) from error
        selection = replace(self.scan.selection, instruments=InstrumentFilter(self.instruments, literal=True))
        for batch in replace(self.scan, selection=selection).iter_batches():
            batch.known_kinds = self.scan.snapshot.kinds
            if len(projected := batch if self.project is None else self.project(batch)):
                yield from _call_operator(batch.until, operator.process, projected)
        yield from _call_operator(self.scan.end, operator.finish)

    def _bisect_failure(self, failure: _OperatorRaisedError) -> tuple[list[str], BaseException | None]:
        """Bisect the instruments, since a batch contains many, and return the failing ones and the error."""
        names, error = self.instruments, failure.__cause__
        scan = replace(self.scan, end=failure.args[0])

        def reproduce_error(instruments: list[str]) -> BaseException | None:
            try:
                for _ in replace(self, scan=scan, instruments=instruments)._iter_results():
                    pass
            except _OperatorRaisedError as repeated:
                # An operator may fail in another way on a half, such as one that has no events.
                if _get_error_signature(repeated.__cause__) == _get_error_signature(error):
                    return repeated.__cause__
            return None

        if len(names) > 1 and reproduce_error([]):
            return names, error
        while len(names) > 1:
            for half in names[: len(names) // 2], names[len(names) // 2 :]:
                if half_error := reproduce_error(half):
                    names, error = half, half_error
                    break
            else:
                break
        return names, error


def _get_error_signature(error: BaseException | None) -> tuple[object, ...]:
    frames = traceback.extract_tb(error.__traceback__) if error else []
    return type(error), *((frame.filename, frame.lineno) for frame in frames)


def _call_operator(until: int, method: Callable[..., Any], *arguments: object) -> list[pl.DataFrame]:
    try:
        result = method(*arguments)
        if not isinstance(result, pl.DataFrame | pa.Table | None):
            raise TypeError(f"an operator returns a Polars frame, an Arrow table or None, not {type(result)}")
    except Exception as error:
        raise _OperatorRaisedError(until) from error
    return [] if result is None else [pl.DataFrame(result)]


def split_instruments(scan: Scan, names: list[str], count: int) -> list[list[str]]:
    """Split the sorted `names` into at most `count` ranges with about equal rows, as row groups are."""
    if count == 1 or len(names) < 2:
        return [names]
    row_counts = np.ones(len(names))
    files = sorted(scan.files, key=lambda file: (file.first_at, file.last_at, file.row_count))
    for file in files[:: len(files) // _SAMPLED_FILES + 1]:
        for row_group in scan.select_row_groups(file):
            first = bisect_left(names, row_group.first_instrument)
            stop = bisect_right(names, row_group.last_instrument)
            row_counts[first:stop] += row_group.row_count / max(stop - first, 1)
    shard_indices = ((np.cumsum(row_counts) - row_counts / 2) * count / row_counts.sum()).astype(np.int64)
    boundaries = [0, *(np.flatnonzero(np.diff(shard_indices)) + 1), len(names)]
    return [names[first:stop] for first, stop in pairwise(boundaries)]


def run_transform(
    scan: Scan,
    project: Callable[[Batch], pl.DataFrame] | None,
    operator: OperatorLike,
    by: str | None = "instrument",
    shards: int = ROW_GROUPS_PER_SLICE,
    workers: int | None = None,
    scheduler: Any = None,
) -> pl.DataFrame:
    """Implement `Stream.transform`. The shards and their batches do not depend on the executor."""
    if by not in ("instrument", None):
        raise InputError(f'a transform is by "instrument", or by None for one operator, not by {by!r}')
    _require_count(shards, "shards")
    make_operator = _to_operator_factory(operator)
    groups = split_instruments(scan, scan.instruments, shards if by else 1)
    with open_executor(workers, scheduler) as executor:
        results = executor.run([Shard(scan, names, make_operator, project) for names in groups])
    frames = [*results[0], *(_drop_market_wide(frame) for frames in results[1:] for frame in frames)]
    # A frame built from empty lists has unreliable column types.
    frames = [frame for frame in frames if len(frame)] or frames[:1]
    if not frames:
        return pl.DataFrame()
    with wrap_polars_errors("the operator's results as one frame"):
        result = pl.concat(frames, how="diagonal_relaxed", rechunk=True)
    if by is None or by not in result:
        return result
    return result.sort(pl.col(by).cast(pl.String), maintain_order=True)


def _drop_market_wide(frame: pl.DataFrame) -> pl.DataFrame:
    """Drop the market-wide results of a shard. Every shard receives those events, and the first reports."""
    if "instrument" not in frame:
        return frame
    return frame.filter(frame["instrument"].cast(pl.String).ne_missing(MARKET_WIDE))


def _to_operator_factory(operator: Any) -> Callable[[], Operator]:
    is_operator = all(callable(getattr(operator, name, None)) for name in ("process", "finish"))
    if is_operator and not isinstance(operator, type):
        return partial(deepcopy, operator)
    if is_operator or (callable(operator) and not isinstance(operator, type)):
        return operator  # type: ignore[no-any-return]
    raise InputError(f"an operator has the methods process(batch) and finish(), and {operator!r} does not")


def _require_count(value: object, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= MAX_WORKERS:
        raise InputError(f"{name} is a count from 1 to {MAX_WORKERS:,}, not {value!r}")


class Task[T](Protocol):
    """It has no side effects, so a lost one is run again."""

    def run(self) -> T: ...


type ResultCallback[T] = Callable[[int, T], None]


class TaskRunner(Protocol):
    def __call__[T](self, tasks: Sequence[Task[T]], on_result: ResultCallback[T] = ..., /) -> list[T]:
        """Return each task's result. `on_result(index, result)` is called as each completes."""


class ShardExecutor(NamedTuple):
    max_workers: int
    run: TaskRunner


class WorkerDiedError(ReplayError):
    """Workers died repeatedly, so some tasks have no result."""


@contextmanager
def open_executor(workers: int | None, scheduler: Any) -> Iterator[ShardExecutor]:
    """Yield an executor. `scheduler` is the address of a Dask scheduler, or a client of one."""
    if workers is not None and scheduler is not None:
        raise InputError("give workers or a scheduler, not both")
    if workers is not None:
        _require_count(workers, "workers")
        yield ShardExecutor(workers, partial(_collect_results, partial(_run_on_processes, workers)))
    elif scheduler is None:
        yield ShardExecutor(1, partial(_collect_results, _run_in_process))
    else:
        with _connect_to_dask(scheduler) as client:
            if not (thread_count := sum(client.nthreads().values())):
                logging.getLogger("replay").warning("the scheduler has no workers yet; waiting for one")
            yield ShardExecutor(
                max(thread_count, 1), partial(_collect_results, partial(_run_on_dask, client))
            )


def _connect_to_dask(scheduler: Any) -> Any:
    """Return a context manager for a client. It does not close a client that the caller passed."""
    if isinstance(scheduler, str) and not scheduler.strip():
        raise InputError("the scheduler's address is empty")
    try:
        from distributed import Client
    except ImportError:
        raise InputError('a scheduler needs Dask: in the clone, pip install ".[cluster]"') from None
    if isinstance(scheduler, Client):
        return nullcontext(scheduler)
    try:
        return Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from error


def _collect_results(
    run_tasks: Callable[[Sequence[Task[Any]]], Generator[tuple[int, Any]]],
    tasks: Sequence[Task[Any]],
    on_result: ResultCallback[Any] = lambda index, result: None,
) -> list[Any]:
    """`run_tasks` yields each task's index and result, in the order of completion."""
    results: list[Any] = [None] * len(tasks)
    with closing(run_tasks(tasks)) as completions:
        for index, result in completions:
            results[index] = result
            on_result(index, result)
    return results


def _resolve_annotations(function: FunctionType) -> None:
    """Make the annotations strings if one names an undefined type, since cloudpickle evaluates them."""
    try:
        get_annotations(function)
    except NameError:
        function.__annotations__ = get_annotations(function, format=Format.STRING)


def _serialize_tasks(tasks: Sequence[Task[Any]]) -> list[bytes]:
    class TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, FunctionType):
                _resolve_annotations(value)
            return super().reducer_override(value)

    def serialize_task(task: Task[Any]) -> bytes:
        TaskPickler(buffer := BytesIO()).dump(task)
        return buffer.getvalue()

    try:
        return [serialize_task(task) for task in tasks]
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(f"the operator or strategy cannot be sent to another process: {error}") from error


def _run_serialized(task: bytes) -> Any:
    return pickle.loads(task).run()


def _run_in_process(tasks: Sequence[Task[Any]]) -> Generator[tuple[int, Any]]:
    return ((index, task.run()) for index, task in enumerate(tasks))


def _run_on_processes(max_workers: int, tasks: Sequence[Task[Any]]) -> Generator[tuple[int, Any]]:
    pending, failure_count = dict(enumerate(_serialize_tasks(tasks))), 0
    while pending:
        pool = ProcessPoolExecutor(min(max_workers, len(pending)))
        try:
            futures = {pool.submit(_run_serialized, task): index for index, task in pending.items()}
            for future in as_completed(futures):
                result, failure_count = future.result(), 0
                del pending[futures[future]]
                yield futures[future], result
        except BrokenProcessPool as error:
            if (failure_count := failure_count + 1) == MAX_ATTEMPTS:
                message = f"workers died {MAX_ATTEMPTS} times in a row; is memory short?"
                raise WorkerDiedError(message) from error
        finally:
            pool.shutdown(kill_workers=True)


def _run_on_dask(client: Any, tasks: Sequence[Task[Any]]) -> Generator[tuple[int, Any]]:
    import distributed

    serialized = _serialize_tasks(tasks)
    futures = {
        client.submit(_run_serialized, task, pure=False): index for index, task in enumerate(serialized)
    }
    try:
        for future in distributed.as_completed(futures, loop=client.loop):  # type: ignore[no-untyped-call]
            yield futures[future], future.result()
    except distributed.KilledWorker as error:
        raise WorkerDiedError("every worker that took one task died; is memory short?") from error
    except CancelledError as error:
        raise ReplayError(f"the scheduler gave up the run: {error}") from error
    finally:
        for future in futures:
            future.release()
