"""Options for what cannot be inferred from a file."""

from dataclasses import dataclass
from typing import Literal

from replay.parsing.tables.format_options import FormatOptions


@dataclass(frozen=True, kw_only=True)
class ParseOptions(FormatOptions):
    kind: str | None = None
    """The kind of every row. By default it is inferred from the columns."""
    columns: str | None = None
    """Names in order, as date,time,open,high,low,close,-,volume, or pairs, as ts=Datum,close=5,-=Notiz."""
    stamp: Literal["open", "close"] | None = None
    """Which end of its bar a row's time marks."""
    name: str | None = None
    """The universe that the rows enter and leave."""
    preadjusted: bool = False
    """Store prices that are already adjusted as they are. Reads never adjust those instruments."""
    empty_side: Literal["unchanged", "none"] = "none"
    """What a quote's empty or zero side means: that it is unchanged, or that it has no orders."""
