"""One module per suite, found by its file name. Each defines `run(bench)`, which yields its rows."""

import pkgutil
from collections.abc import Callable, Iterator
from importlib import import_module

from benchmarks.bench import Bench
from benchmarks.report import ResultRow, SkippedRow

type Suite = Callable[[Bench], Iterator[ResultRow | SkippedRow]]


def list_suites() -> list[str]:
    """Return the suite names. A module whose name starts with an underscore is not a suite."""
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


def load_suite(name: str) -> Suite:
    return import_module(f"{__name__}.{name}").run
