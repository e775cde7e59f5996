"""Builds api.md from the public names' signatures and docstrings. `make docs` runs it."""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path

MODULES = ("replay", "replay.backtest", "ingest")
HEADER = """# API

Every public name of `replay`, `replay.backtest` and `ingest`. `make docs` builds this page from the docstrings.

A time argument is ISO 8601 text, a zoned datetime, integer nanoseconds or `"now"`. A duration is text such as `"15m"`, or a timedelta. An event's times are integer nanoseconds since 1970.
"""  # noqa: E501
INTERNAL_NAMES = {
    "Batch": "__init__ find_instants from_runs get_rows map_rows order partition_indices slice slice_window "
    "to_union_frame",
    "Digest": "compute_terms with_batch with_terms",
    "Lake": "from_reader get_snapshot require_open with_snapshot",
    "Order": "__init__ apply_multiplier_ratio apply_split_factor build_exits is_market side",
    "Pace": "delay_items",
    "Projection": "__init__",
    "Recorder": "get_last_seal get_release_delay_ns has_early_bars record_all set_flush_callback",
    "Stream": "__init__ build_scan from_arguments get_iteration get_lake is_endless is_fixed iter_first "
    "iter_items kinds",
}
"""By class: the members that other modules of the package call, and users do not."""


def format_call(name: str, target: Callable[..., object]) -> str:
    """Return a call of `target` with its parameters, but without annotations or injected functions."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(target, annotation_format=Format.STRING).parameters.values()
        if parameter.name != "self" and not inspect.isroutine(parameter.default)
    ]
    return name + re.sub(r"=<[^>]*>", "=...", str(inspect.Signature(parameters)))


def iter_entries(name: str, target: object) -> Iterator[tuple[str, str | None]]:
    """Yield the heading and the docstring of `target`, then of each of its public members."""
    if not inspect.isclass(target):
        yield (format_call(name, target), inspect.getdoc(target)) if callable(target) else (name, None)
        return
    internal_names = INTERNAL_NAMES.get(name, "").split()
    has_constructor = "__init__" not in internal_names and not issubclass(target, Exception | list)
    yield format_call(name, target) if has_constructor else name, inspect.getdoc(target)
    for member_name, member in inspect.getmembers_static(target):
        if member_name.startswith("_") or member_name in internal_names:
            continue
        if isinstance(member, property | cached_property):
            yield f"{name}.{member_name}", inspect.getdoc(member)
        elif inspect.isfunction(member) or isinstance(member, classmethod):
            method = getattr(target, member_name)
            yield format_call(f"{name}.{member_name}", method), inspect.getdoc(method)


def build_page() -> str:
    sections = [HEADER]
    for module in map(import_module, MODULES):
        for name in sorted(module.__all__, key=str.lower):
            sections.append(f"## {module.__name__}.{name}\n")
            for call, docstring in iter_entries(name, getattr(module, name)):
                sections.append(f"**`{call}`**\n\n{docstring or ''}".rstrip() + "\n")
    return "\n".join(sections)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(build_page())
