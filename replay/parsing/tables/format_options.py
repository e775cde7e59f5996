"""Options for the notation that cannot be inferred from a file."""

from dataclasses import dataclass
from typing import Literal

type DateOrder = Literal["dmy", "mdy", "ymd"]
type EpochUnit = Literal["s", "ms", "us", "ns", "excel"]


@dataclass(frozen=True, kw_only=True)
class FormatOptions:
    date_order: DateOrder | None = None
    """How to read a date such as 01/02/2024."""
    epoch: EpochUnit | None = None
    """The unit of times that are numbers. Needed only outside 1980 to 2100, or for a spreadsheet's days."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, where a number such as 1,234 is ambiguous."""
    encoding: str = "utf-8"
    """The encoding of text files, such as utf-16 or cp1252."""
    sheet: str | None = None
    """The name of the sheet to read, where a workbook has several."""
