"""The mapping from a file's columns to event fields."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import polars as pl

type KindFrame = tuple[str, pl.DataFrame]
"""A kind's name, and rows of that kind."""


@dataclass
class Layout:
    name: str
    kind: str | None
    """None if the rows have a `kind` column."""
    columns: dict[str, str]
    """For each field, the label of the column that holds it."""
    source: str = "user"
    constants: dict[str, str] = field(default_factory=dict)
    """Fields with one value for the whole file, such as a symbol taken from its name."""
    convert: Callable[[pl.DataFrame], Iterable[KindFrame]] | None = None
    """Converts normalized rows to frames of events."""
    other_kinds: tuple[str, ...] = ()
    """The kinds that `convert` yields besides `kind`, and that `ParseOptions.kind` may select."""
    batch_key: str | None = None
    """A field whose runs of equal values `convert` must get whole."""
    skipped_labels: list[str] = field(default_factory=list)
    """Columns that the user has declared irrelevant."""
    empty_labels: list[str] = field(default_factory=list)
    """Columns that must be empty, since a value there means that cells have shifted."""
    period: tuple[int, int] | None = None
    """The [start, end) range of `ts` that the file's name states."""
    has_intervals: bool = False
    """The rows are membership intervals."""
    is_export: bool = False
    """Written by `replay`: numeric times are nanoseconds, and a leading apostrophe escapes a formula."""
