"""Converts index changes and membership intervals to universe events."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from ingest.sources.files.layout import KindFrame, Layout
from ingest.sources.files.parse_options import ParseOptions
from replay.errors import InputError
from replay.parsing.tables.table import InputTable

_NO_TICKER = r"^(\W*|#?N/A|n/a|nan|None|null)$"
_DATE = (
    r"(?i)^\s*((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
    r"((\d+(st|nd|rd|th)?[-/. ]\w+|[a-z]{3,9}[-/. ]+\d{1,2}(st|nd|rd|th)?),?[-/. ]\d{2,4}\b"
    r"|(19|20)\d\d[01]\d[0-3]\d([\sT]|(\d{4}|\d{6})?$))"
)
"""Matches the start of a date, even one that cannot be parsed."""


def configure_membership_layout(layout: Layout, table: InputTable, parse_options: ParseOptions) -> None:
    """Make `layout` emit universe events from a list of changes or of intervals."""
    if parse_options.name is not None:
        layout.columns.pop("universe", None)
        layout.constants["universe"] = parse_options.name
    elif "universe" not in layout.columns:
        raise InputError(f"{table.origin} does not name its universe: give --name")
    if "member" in layout.columns:
        return
    if "start" in layout.columns:
        layout.name, layout.has_intervals = "intervals of membership", True
        layout.convert = partial(_convert_intervals, origin=table.origin)
        if "end" not in layout.columns and not parse_options.columns:
            _validate_no_unmapped_dates(
                table.sample.drop(layout.columns.values(), strict=False), table.origin
            )
    elif layout.columns.keys() & {"add", "remove"}:
        layout.name, layout.convert = "index changes", _convert_changes


def _validate_no_unmapped_dates(unmapped: pl.DataFrame, origin: str) -> None:
    """Raise `InputError` if `unmapped` has dates. If they are the exits, no member would ever leave."""
    for column in unmapped:
        is_text = column.dtype == pl.String or column.dtype.is_integer()
        has_date_text = is_text and column.cast(pl.String).str.contains(_DATE).any()
        if has_date_text or (column.dtype.is_temporal() and column.count()):
            raise InputError(
                f"{origin} has no end_date, but dates under {column.name!r}: if each is the first day "
                f"outside, give --columns end=HEADER; if not, --columns start=HEADER reads only the starts"
            )


def _convert_changes(frame: pl.DataFrame) -> Iterator[KindFrame]:
    members = {column: member for column, member in (("add", True), ("remove", False)) if column in frame}
    frame = frame.with_columns(pl.col(*members).cast(pl.String))
    # If commas separate the tickers, a space is part of one, as in BRK B.
    has_commas = any(frame[column].str.contains("[,;]").any() for column in members)
    for column, member in members.items():
        symbols = pl.col(column).str.extract_all(r"[^,;\n]+" if has_commas else r"\S+")
        rows = frame.with_columns(instrument=symbols, member=member).explode("instrument")
        # A list may be written as Python prints it.
        rows = rows.with_columns(pl.col("instrument").str.strip_chars(" \t[]'\""))
        yield "universe", rows.filter(~pl.col("instrument").str.contains(_NO_TICKER))


def _convert_intervals(frame: pl.DataFrame, origin: str) -> Iterator[KindFrame]:
    """Yield entries and exits. `end` is exclusive, and a row's availability applies only to its entry."""
    entries = frame.with_columns(ts="start", member=True)
    if "end" not in frame or "instrument" not in frame or frame["end"].null_count() == len(frame):
        yield "universe", entries
        return
    start, end = (pl.col(name).cast(frame.schema["end"], strict=False) for name in ("start", "end"))
    for line in frame.filter(end <= start)["line"].head(1):
        raise InputError(f"{origin}, line {line}: the interval does not end after it starts")
    key = [name for name in ("instrument", "universe") if name in frame]
    # The exit from one of two overlapping intervals would cut the other short.
    previous_end, previous_line = (column.shift().over(key) for column in (end, pl.col("line")))
    overlaps = (start < previous_end).fill_null(True) & end.ne_missing(previous_end)
    ordered = frame.sort(start, "line").with_columns(other=previous_line)
    for line, other in ordered.filter(overlaps).select("line", "other").drop_nulls().head(1).rows():
        raise InputError(f"{origin}, line {line}: the interval overlaps that of line {other}; join the two")
    yield "universe", entries
    # An interval that ends where the next one starts is no exit.
    exits = frame.drop_nulls("end").join(frame.select(*key, end=start), [*key, "end"], how="anti")
    yield "universe", exits.select(*key, "line", ts="end", member=False)
