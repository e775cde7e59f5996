"""Validates the frame that a join extends, and attaches the joined columns to it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from replay.calendars import Calendar
from replay.errors import InputError, emit_warning, format_hint
from replay.parsing.column_parser import ColumnParser
from replay.parsing.frames import to_polars_frame
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter
from replay.timeframes import Step

_ENDS_WITH_TIME_OF_DAY = r"(?i)[ t][0-9:.,]+\s*$"
_TEXT_TYPES = (pl.String, pl.Categorical, pl.Enum)


def parse_row_times(parser: ColumnParser, tz: str | None) -> pl.Series:
    """Return the column `time` in nanoseconds. A time of day needs an offset or `tz`."""
    if tz is None and isinstance((cells := parser.frame["time"]).dtype, _TEXT_TYPES):
        is_naive = cells.cast(pl.String).str.strip_chars().str.contains(_ENDS_WITH_TIME_OF_DAY)
        parser.reject_rows(
            is_naive, "time", "is a naive time; give it an offset such as Z, or pass tz (--tz)"
        )
    return parser.parse_times("time", Calendar(), tz).ns


def shift_times(times: pl.Expr, step: Step, sign: int = 1) -> pl.Expr:
    """Return the nanoseconds `times` moved by `step`. Months count on the UTC calendar."""
    if step.months:
        return times.cast(pl.Datetime("ns")).dt.offset_by(f"{sign * step.months}mo").cast(pl.Int64)
    return times + sign * step.ns


@dataclass(frozen=True)
class JoinInput:
    frame: pl.DataFrame
    keys: pl.DataFrame
    """For each row that has a time and an instrument: its index `row`, `time`, and `symbol` in `symbols`."""
    symbols: pl.Series
    """The distinct instruments."""

    @classmethod
    def from_frame(cls, rows: Any, tz: str | None, added_columns: Collection[str], advice: str) -> Self:
        """Parse `rows`. `advice` ends the error for a column of `added_columns` that it already has."""
        frame = to_polars_frame(rows, "rows")
        for name in ("time", "instrument"):
            if name not in frame:
                raise InputError(f"the rows have no column {name!r}{format_hint(name, frame.columns)}")
        for name in added_columns:
            if name in frame:
                raise InputError(f"the rows already have a column {name!r}; {advice}")
        instruments = frame["instrument"]
        if instruments.count() and not isinstance(instruments.dtype, _TEXT_TYPES):
            raise InputError(f"instruments are text such as XNAS:AAPL, not {instruments.dtype}")
        parser = ColumnParser(frame.select("time").with_row_index("line", 1), "the rows", {}, "row")
        keys = pl.DataFrame([parse_row_times(parser, tz), instruments.cast(pl.String)])
        keys = keys.with_row_index("row").drop_nulls()
        encoded = keys["instrument"].to_arrow(compat_level=pl.CompatLevel.newest()).dictionary_encode()
        keys = keys.select("row", "time", symbol=pl.Series(encoded.indices))
        return cls(frame, keys, pl.Series("instrument", encoded.dictionary, pl.String))

    def check_symbols(self, snapshot: ReadSnapshot) -> None:
        """Warn of the instruments that the lake has never held. Raise `InputError` if that is all of them."""
        known = snapshot.catalog["instrument"]
        unknown = self.symbols.filter(~self.symbols.is_in(known.implode()))
        if len(unknown) == len(self.symbols):
            InstrumentFilter(unknown, literal=True).require_known(known)
        elif len(unknown):
            more = f" and {len(unknown) - 1:,} more" * (len(unknown) > 1)
            emit_warning(f"the lake has never held the instrument {unknown.min()!r}{more}")

    def attach_columns(self, matches: pl.DataFrame, columns: Iterable[pl.Expr]) -> pl.DataFrame:
        """Return `frame` with `columns` of the `matches` for each `row`, or with nulls if there is none."""
        # A last row of nulls is cheaper to gather than null indices.
        values = matches.select(columns)
        values = pl.concat([values, values.clear(1)], rechunk=True)
        indices = np.full(len(self.frame), len(matches), np.uint32)
        indices[matches["row"].to_numpy()] = np.arange(len(matches), dtype=np.uint32)
        return self.frame.hstack(values[pl.Series(indices)])
