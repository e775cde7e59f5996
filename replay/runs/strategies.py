"""Loads a strategy from a file, parses its parameters, and calls it."""

import asyncio
import inspect
import runpy
import sys
import traceback
from annotationlib import Format
from ast import literal_eval
from collections.abc import Callable, Collection, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import msgspec

from replay.backtest.broker import SimulatedBroker
from replay.errors import InputError, ReplayError, format_hint
from replay.stream.timers import Schedule
from replay.times import to_text

type Strategy = Callable[..., Any]
"""A function or coroutine function of a broker and keyword parameters."""

_SCALAR_TYPES: dict[str, Any] = {
    **{scalar.__name__: scalar for scalar in (str, int, float, bool)},
    **{f"{scalar.__name__} | None": scalar | None for scalar in (str, int, float, bool)},
}
_JSON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}


class StrategyError(ReplayError):
    """A strategy, or its file, raised `error`."""

    def __init__(self, subject: str, error: BaseException) -> None:
        super().__init__(f"{subject}: {type(error).__name__}: {error}")
        trace = traceback.TracebackException.from_exception(error)
        # The frames that only call the strategy are left out.
        while trace.stack and _is_caller_frame(trace.stack[0].filename):
            del trace.stack[0]
        self.traceback_text = "".join(trace.format()).rstrip()


def _is_caller_frame(filename: str) -> bool:
    return filename in (__file__, "<frozen runpy>") or Path(filename).parent == Path(asyncio.__file__).parent


@dataclass(frozen=True)
class StrategyFile:
    path: Path
    function_name: str
    function: Strategy
    timers: tuple[Schedule, ...]
    """The file's `TIMERS`."""
    source_hash: str

    @classmethod
    def load(cls, target: str) -> Self:
        """Execute the file that `target`, as FILE:FUNCTION, names. It can import the modules beside it."""
        file_name, _, function_name = target.rpartition(":")
        if not file_name or not function_name.isidentifier():
            raise InputError(f"give the strategy as FILE:FUNCTION, such as strategy.py:trade, not {target!r}")
        if not (path := Path(file_name).expanduser().resolve()).is_file():
            raise InputError(f"there is no strategy file at {file_name}")
        source_hash = sha256(path.read_bytes()).hexdigest()
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        try:
            names = runpy.run_path(str(path))
        except (Exception, SystemExit) as error:
            raise StrategyError(f"cannot load {file_name}", error) from error
        if not callable(function := names.get(function_name)):
            hint = format_hint(function_name, (name for name, value in names.items() if callable(value)))
            raise InputError(f"{file_name} has no function {function_name!r}{hint}")
        timers = names.get("TIMERS", ())
        if not (isinstance(timers, list | tuple) and all(isinstance(timer, Schedule) for timer in timers)):
            raise InputError(f'TIMERS in {file_name} must be a list, such as [replay.every("1h")]')
        return cls(path, function_name, function, tuple(timers), source_hash)

    @property
    def target(self) -> str:
        return f"{self.path}:{self.function_name}"

    def parse_parameters(self, texts: Mapping[str, str]) -> dict[str, Any]:
        validate_parameters(self.function, texts)
        return {name: self.parse_parameter(name, text) for name, text in texts.items()}

    def parse_parameter(self, name: str, text: str) -> Any:
        """Return `text` as the parameter's annotated type, or else as a Python literal if it is one."""
        if parameter := _get_signature(self.function).parameters.get(name):
            if scalar_type := _SCALAR_TYPES.get(parameter.annotation):
                # JSON's syntax for numbers lacks .5, +1 and 1_000.
                is_number = parameter.annotation.startswith(("int", "float"))
                literal = _parse_literal(text) if is_number else text
                try:
                    return msgspec.convert(literal, scalar_type, strict=False)
                except msgspec.ValidationError:
                    raise InputError(f"--param {name} must be {parameter.annotation}, not {text!r}") from None
            if isinstance(parameter.default, str):
                return text
        return _parse_literal(text)


def _parse_literal(text: str) -> Any:
    try:
        return literal_eval(_JSON_CONSTANTS.get(text, text))
    except ValueError, SyntaxError, TypeError:
        return text


def _get_signature(strategy: Strategy) -> inspect.Signature:
    return inspect.signature(strategy, annotation_format=Format.STRING)


def validate_parameters(strategy: Strategy, names: Collection[str]) -> None:
    """Raise `InputError` unless `strategy` can be called with a broker and the keywords `names`."""
    if (
        not callable(strategy)
        or inspect.isgeneratorfunction(strategy)
        or inspect.isasyncgenfunction(strategy)
    ):
        raise InputError(f"a strategy must be a function of a broker, without yield, not {strategy!r}")
    signature = _get_signature(strategy)
    try:
        signature.bind(None, **dict.fromkeys(names))
    except TypeError as error:
        label = getattr(strategy, "__name__", "the strategy")
        raise InputError(f"cannot call {label}({', '.join(signature.parameters)}): {error}") from None


def _run_coroutine(coroutine: Coroutine[Any, Any, object]) -> None:
    """Run `coroutine` to its end, on another thread if this one has a running loop, as in a notebook."""
    if not _has_running_loop():
        asyncio.run(coroutine)
        return
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    with ThreadPoolExecutor(1) as executor:
        try:
            executor.submit(asyncio.run, task, loop_factory=lambda: loop).result()
        finally:
            # Only this thread gets a `KeyboardInterrupt`. The loop is closed if `task` has ended.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(task.cancel)


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def call_strategy(strategy: Strategy, broker: SimulatedBroker, parameters: Mapping[str, Any]) -> None:
    """Run `strategy` until it returns. Raise `StrategyError`, with the stream's time, if it raises."""
    try:
        if inspect.iscoroutine(coroutine := strategy(broker, **parameters)):
            _run_coroutine(coroutine)
    except (Exception, SystemExit) as error:
        raise StrategyError(f"the strategy failed at {to_text(broker.stream.now)}", error) from error
