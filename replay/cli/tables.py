"""Lays text out to fit the terminal."""

import shutil
import textwrap
from collections.abc import Sequence
from typing import cast

import polars as pl

from replay.columnar.text import sanitize_controls

_SEPARATOR = "  "


def _get_terminal_width() -> int:
    """Return the terminal's width, or `$COLUMNS`. A pipe has no limit."""
    return shutil.get_terminal_size((2**31, 0)).columns


def wrap_lines(lines: pl.Series) -> pl.Series:
    """Break `lines` at spaces to fit the terminal, so that it does not break them inside a number."""
    if not (lines.str.len_chars() > (width := _get_terminal_width())).any():
        return lines
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
    return pl.Series(map(wrapper.fill, lines))


def render_table(cells: pl.DataFrame, dtypes: Sequence[pl.DataType]) -> pl.Series:
    """Return the lines of a table of text `cells`. The columns whose `dtypes` are numeric align right.

    If it is too wide, the constant columns are listed above it. If it still is, it is cut into blocks of
    columns, with row numbers.
    """
    table = pl.concat([pl.DataFrame([cells.columns], cells.schema, orient="row"), cells])
    columns = [
        (column.str.pad_start if dtype.is_numeric() else column.str.pad_end)(
            cast(int, column.str.len_chars().max())
        )
        for column, dtype in zip(table.select(sanitize_controls(pl.all())), dtypes, strict=True)
    ]
    width = _get_terminal_width()
    if _measure_width(columns) <= width:
        return _join_columns(columns)
    constants = [(column[0].strip(), column[1].strip()) for column in columns if _is_constant(column)]
    listed = "  ".join(f"{name}={value}" for name, value in constants if value)
    sections = [pl.Series([listed])] if listed else []
    if varying := [column for column in columns if not _is_constant(column)]:
        blocks = [varying] if _measure_width(varying) <= width else _split_columns(varying, width)
        sections += map(_join_columns, blocks)
    lines = pl.concat([pl.Series([""]), *(part for each in sections for part in (each, pl.Series([""])))])
    return wrap_lines(lines[1:-1])


def _is_constant(column: pl.Series) -> bool:
    return column[1:].n_unique() == 1


def _measure_width(columns: list[pl.Series]) -> int:
    return len(_SEPARATOR.join(column[0] for column in columns))


def _join_columns(columns: list[pl.Series]) -> pl.Series:
    return pl.select(
        pl.concat_str(map(pl.lit, columns), separator=_SEPARATOR).str.strip_chars_end()
    ).to_series()


def _split_columns(columns: list[pl.Series], width: int) -> list[list[pl.Series]]:
    row_count = len(columns[0]) - 1
    numbers = pl.Series(["#", *map(str, range(1, row_count + 1))]).str.pad_start(len(str(row_count)))
    blocks = [[numbers, columns[0]]]
    for column in columns[1:]:
        if _measure_width([*blocks[-1], column]) > width:
            blocks.append([numbers])
        blocks[-1].append(column)
    return blocks
