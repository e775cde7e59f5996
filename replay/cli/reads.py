"""The commands that show what was known at one time."""

from dataclasses import dataclass
from typing import Any

import polars as pl
from cyclopts import Parameter

from replay.api import Lake
from replay.cli.app import (
    DEFAULT_LAKE,
    AsOfOption,
    FormatOption,
    InstrumentsOption,
    LakeOption,
    SourcesOption,
    TimeframesOption,
    VersionOption,
    ZoneOption,
)
from replay.cli.output import write_frame
from replay.read.adjust import Adjust
from replay.read.fundamentals import Period
from replay.read.request import FillMethod
from replay.times import parse_time


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    as_of: AsOfOption
    tz: ZoneOption = None
    format: FormatOption = None
    version: VersionOption = None
    lake: LakeOption = DEFAULT_LAKE

    def open_lake(self) -> Lake:
        return Lake(self.lake, self.version)

    def parse_times(self, start: str | None = None, end: str | None = None) -> dict[str, Any]:
        """Return the keyword `as_of`, and `start` and `end` if they are given."""
        bounds = {name: text for name, text in {"start": start, "end": end}.items() if text is not None}
        times = {name: parse_time(text, f"--{name}", self.tz) for name, text in bounds.items()}
        return times | {"as_of": parse_time(self.as_of, "--as-of", self.tz)}


def read(
    kind: str,
    /,
    *,
    options: ReadOptions,
    instrument: InstrumentsOption = None,
    timeframe: TimeframesOption = None,
    source: SourcesOption = None,
    start: str | None = None,
    end: str | None = None,
    universe: str | None = None,
    last: int | None = None,
    adjust: Adjust | None = None,
    fill: FillMethod | None = None,
    follow_renames: bool | None = None,
    metric: list[str] | None = None,
    period: Period | None = None,
) -> None:
    """Show the facts of one kind as they were known at a time.

    Parameters
    ----------
    kind
        Such as bar, trade, funding, corporate_action or flag.
    start
        Only facts whose ts is at or after this time.
    end
        Only facts whose ts is before this time.
    universe
        Only the members of this universe at --as-of, with their whole history.
    last
        Only this many of the last facts of each series.
    adjust
        Scale prices, sizes or per-share figures for splits, or for splits and dividends.
    fill
        Add a flat bar at the previous close for each missing one, with the source synthetic.
    follow_renames
        Give each company's facts under its name at --as-of. Implied by --last and --universe.
    metric
        Only the fundamentals of this metric. Repeat it for several.
    period
        Only the fundamentals of this period. ttm is the trailing twelve months.
    """
    frame = options.open_lake().read(
        kind,
        instruments=instrument,
        timeframe=timeframe,
        sources=source,
        universe=universe,
        last=last,
        adjust=adjust,
        fill=fill,
        follow_renames=follow_renames,
        metric=metric,
        period=period,
        **options.parse_times(start, end),
    )
    write_frame(frame, options.format)


def read_book(instrument: str, /, *, options: ReadOptions, depth: int = 10) -> None:
    """Show an order book as it was known at a time.

    Parameters
    ----------
    instrument
        Such as BINANCE:BTCUSDT.
    depth
        The number of levels on each side.
    """
    write_frame(
        options.open_lake().read_book(instrument, depth=depth, **options.parse_times()), options.format
    )


def sql(query: str, /, *, options: ReadOptions, start: str | None = None, end: str | None = None) -> None:
    """Query what was known at a time.

    Parameters
    ----------
    query
        DuckDB SQL. Each kind is a view, as in: select * from bar
    start
        The views hold only facts whose ts is at or after this time, and the rest is not read.
    end
        The views hold only facts whose ts is before this time.
    """
    frame = options.open_lake().sql(query, **options.parse_times(start, end))
    if options.format != "parquet":
        # A time without a zone, as AT TIME ZONE gives, must not be printed as UTC.
        frame = frame.with_columns(pl.col(pl.Datetime("ns")).dt.to_string("%Y-%m-%dT%H:%M:%S%.f"))
    write_frame(frame, options.format)


def gaps(
    *,
    options: ReadOptions,
    instrument: InstrumentsOption = None,
    timeframe: TimeframesOption = None,
    start: str | None = None,
    end: str | None = None,
) -> None:
    """List the ranges in which the calendar expects bars that are missing.

    Parameters
    ----------
    start
        Only missing bars that open at or after this time.
    end
        Only missing bars that open before this time.
    """
    times = options.parse_times(start, end)
    frame = options.open_lake().gaps(instruments=instrument, timeframe=timeframe, **times)
    write_frame(frame, options.format)


def stats(*, options: ReadOptions, instrument: InstrumentsOption = None, by_instrument: bool = False) -> None:
    """Summarise what was known at a time: counts and coverage by kind, timeframe, source and check.

    Parameters
    ----------
    by_instrument
        A row for each instrument too.
    """
    frame = options.open_lake().stats(
        instruments=instrument, by_instrument=by_instrument, **options.parse_times()
    )
    write_frame(frame, options.format)


def chain(underlying: str, /, *, options: ReadOptions) -> None:
    """Show the options on an underlying as they stood at a time.

    Parameters
    ----------
    underlying
        Such as US:AAPL.
    """
    write_frame(options.open_lake().chain(underlying, **options.parse_times()), options.format)
