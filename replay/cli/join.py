"""The command that joins facts to a file of times and instruments."""

from typing import Annotated

from cyclopts import Parameter

from replay.api import Lake
from replay.cli.app import DEFAULT_LAKE, FormatOption, LakeOption, SourcesOption, VersionOption, ZoneOption
from replay.cli.output import write_frame
from replay.errors import InputError
from replay.kinds import UTC_NS
from replay.parsing.tables.format_options import FormatOptions
from replay.read.adjust import Adjust
from replay.read.fundamentals import Period
lazy from replay.parsing.tables.reader import read_table
lazy from replay.read.joins.inputs import parse_row_times


def join(
    file: str,
    kind: str,
    /,
    *,
    column: Annotated[list[str] | None, Parameter(alias="--columns")] = None,
    timeframe: str | None = None,
    metric: str | None = None,
    period: Period | None = None,
    series: list[str] | None = None,
    source: SourcesOption = None,
    offset: int = 0,
    adjust: Adjust | None = None,
    max_age: str | None = None,
    format_options: Annotated[FormatOptions | None, Parameter(name="*")] = None,
    tz: ZoneOption = None,
    format: FormatOption = None,
    version: VersionOption = None,
    lake: LakeOption = DEFAULT_LAKE,
) -> None:
    """Add to each row of a file the latest fact that was known at the row's time.

    Parameters
    ----------
    file
        A table with the columns time and instrument, such as CSV or Parquet.
    kind
        Such as bar, quote or fundamental.
    column
        A field to add, or FIELD=NAME to rename it. Repeat it for several. By default, all value fields.
    timeframe
        The timeframe of bars, if an instrument has several.
    metric
        The metric of fundamentals.
    period
        The period of fundamentals. ttm is the trailing twelve months.
    series
        FIELD=VALUE selects a series by another field, as in unit=USD, or by a key field of your own kind.
    offset
        Take the fact that is this many before the latest.
    adjust
        Scale for the splits, or the splits and dividends, that were known at the row's time.
    max_age
        Leave out a fact whose ts is more than this before the row's time, such as 5d.
    """
    parser = read_table(file, format_options, times=["time"], texts=["instrument"])
    for name in ("time", "instrument"):
        if name not in parser.frame:
            raise InputError(f"{file} has no column {name!r}")
    rows = parser.frame.with_columns(
        parse_row_times(parser, tz).cast(UTC_NS), parser.parse_strings("instrument")
    )
    # The parser's line numbers displace a file's own column `line`.
    displaced = [label for label in rows.columns if parser.headers.get(label) == "line"]
    fields = (field for text in column or () for field in text.split(","))
    joined = Lake(lake, version).join_as_of(
        rows.drop("line").rename(dict.fromkeys(displaced[:1], "line")),
        kind,
        columns=column
        and {field: name or field for field, _, name in (text.partition("=") for text in fields)},
        timeframe=timeframe,
        metric=metric,
        period=period,
        series={field: value for field, _, value in (text.partition("=") for text in series or ())},
        sources=source,
        offset=offset,
        adjust=adjust,
        max_age=max_age,
    )
    write_frame(joined, format)
