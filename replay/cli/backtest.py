"""`replay backtest`."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal

import polars as pl
from cyclopts import Parameter

from replay.api import Lake
from replay.backtest import backtest as run_backtest
from replay.backtest.config import DEFAULT_CASH
from replay.backtest.output import OUTPUT_FILES, discard_run, validate_output_directory
from replay.backtest.result import Result, write_result_files
from replay.backtest.summary import list_warnings
from replay.cli.app import DEFAULT_LAKE, FormatOption, LakeOption, VersionOption, ZoneOption
from replay.cli.output import resolve_format, write_frame
from replay.errors import InputError
from replay.parsing.tables.format_options import FormatOptions
from replay.times import parse_time


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class BacktestOptions:
    cash: float = DEFAULT_CASH
    """The starting cash."""
    fill: Literal["next-trade", "vwap", "next-open"] | None = None
    """Default: next-trade, or next-open if more of the instruments have bars than trades."""
    span: str | None = None
    """The duration of a vwap fill (default 5m)."""
    latency: str = "0"
    """From an order's time until it can fill, such as 50ms."""
    fee_bps: float = 0.0
    """Charged on the value of each fill."""
    hold: str | None = None
    """Close each fill with an opposite order this long after it, such as 5h."""
    haircut: float = 0.0
    """The share of the last price that a delisting takes, from 0 to 1."""
    borrow_rate: float = 0.0
    """The yearly cost of short positions and negative cash, such as 0.03."""
    where: str | None = None
    """SQL that selects the trades or bars to use, such as "size >= 100"."""
    regular_hours: bool = False
    """Use only the trades and intraday bars within the venue's sessions."""
    timeframe: list[str] | None = None
    """Use only these bars. Repeatable."""
    source: list[str] | None = None
    """Use only the trades or bars from these sources. Repeatable."""
    dates_at: Literal["start", "end"] | None = None
    """When in its day an order timed by a date was placed: end, if it uses that day's prices."""
    every: str = "1d"
    """The interval of the equity curve."""
    workers: int | None = None
    """Run on this many local processes."""
    scheduler: str | None = None
    """Run on the Dask scheduler at this address."""
    tz: ZoneOption = None


def backtest(
    orders: Path,
    /,
    *,
    start: Annotated[str, Parameter(name="--from")],
    to: str,
    out: Path,
    options: BacktestOptions = BacktestOptions(),
    format_options: Annotated[FormatOptions | None, Parameter(name="*")] = None,
    version: VersionOption = None,
    lake: LakeOption = DEFAULT_LAKE,
    format: FormatOption = None,
) -> None:
    """Fill a file of orders against the stream.

    Parameters
    ----------
    orders
        CSV, Excel, JSON or Parquet, with time,instrument,quantity or time,instrument,weight.
    start
        Use the events available after this time: ISO 8601, or "now".
    to
        Up to and including this time.
    out
        The directory for report.html, and fills.csv, equity.csv and the other tables.
    """
    if orders.resolve() in [(out / name).resolve() for name in OUTPUT_FILES]:
        raise InputError(f"the results would overwrite {orders}; choose another --out")
    validate_output_directory(out)
    keywords = asdict(options)
    keywords |= {"timeframes": keywords.pop("timeframe"), "sources": keywords.pop("source")}
    keywords |= {"start": parse_time(start, "--from", options.tz), "end": parse_time(to, "--to", options.tz)}
    with discard_run(out):
        result = run_backtest(Lake(lake, version), orders, format_options=format_options, **keywords)
        write_result_files(result, out)
    print_result(result, out, format)


def print_result(result: Result, out: Path, format: FormatOption, *, is_paper_run: bool = False) -> None:
    """Print the summary, and on standard error the warnings and the path of the report."""
    if resolve_format(format) == "table":
        print(result)
    else:
        write_frame(pl.DataFrame([result.summary]), format)
    for reason, names in result.unfilled.group_by("reason").agg("instrument").sort("reason").iter_rows():
        print(f"replay: {len(names):,} unfilled, first in {names[0]!r}: {reason}", file=sys.stderr)
    for warning in [*list_warnings(result.summary | {"unfilled": 0}), *result.notes]:
        print(f"replay: {warning}", file=sys.stderr)
    hint = f"--version {result.version} reproduces it"
    if is_paper_run or result.version is None:
        hint = f"`replay verify-run {out}` reproduces it"
    elif result.summary["recorded_since"]:
        hint = f"it has events recorded since version {result.version}, which the next version will hold"
    print(f"replay: wrote {out / 'report.html'}; {hint}", file=sys.stderr)
