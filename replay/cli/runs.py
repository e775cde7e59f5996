"""`replay run`, `replay verify-run` and `replay sweep`."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import polars as pl
import polars.selectors as cs
from cyclopts import Parameter

from replay.backtest.config import DEFAULT_CASH
from replay.backtest.output import validate_output_directory
from replay.backtest.summary import format_value
from replay.cli.app import FormatOption
from replay.cli.backtest import print_result
from replay.cli.output import resolve_format, write_frame
from replay.cli.stream import StreamOptions
from replay.errors import InputError, sanitize_line
from replay.runs import verification
from replay.runs.directory import RunDirectory
from replay.runs.paper import RunRequest, execute_run
from replay.runs.strategies import StrategyError, StrategyFile
from replay.runs.sweep import run_sweep
from replay.times import parse_time, to_text

_TABLE_METRICS = "profit", "return", "sharpe", "max_drawdown", "win_rate", "fills", "fees"

RegularHoursOption = Annotated[bool, Parameter(help="Use only the prices within the venue's sessions.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class BrokerOptions:
    cash: float = DEFAULT_CASH
    """The starting cash."""
    fee_bps: float = 0.0
    """Charged on the value of each fill."""
    maker_fee_bps: float | None = None
    """Charged instead on an order that rested and filled at its limit."""
    fee_per_order: float = 0.0
    """Charged on each order's first fill."""
    slippage_bps: float = 0.0
    """Worsens the price of each fill but a maker's."""
    latency: str = "0"
    """The delay of orders and cancellations, such as 50ms."""
    max_volume_fraction: float | Literal["none"] = 1.0
    """The share of a trade, quote or bar that orders may take, or none for no limit."""
    max_leverage: float | None = None
    """The limit on the gross value of positions, as a multiple of equity."""
    borrow_rate: float = 0.0
    """The yearly cost of short positions and negative cash, such as 0.03."""
    haircut: float = 0.0
    """The share of the last price that a delisting takes, from 0 to 1."""
    fill_kind: str | None = None
    """The kind of prices that fills orders, such as bar. Default: each instrument's finest."""
    trading_start: str | None = None
    """Earlier events only warm the strategy up: ISO 8601, or "now"."""
    every: str | None = None
    """The interval of the equity curve. Default: from 1m to 1d, by the length of the window."""

    def to_keywords(self, tz: str | None) -> dict[str, Any]:
        """Return the keywords of `SimulatedBroker`, as JSON values."""
        keywords = {name: value for name, value in asdict(self).items() if value is not None}
        if self.max_volume_fraction == "none":
            keywords["max_volume_fraction"] = None
        if self.trading_start is not None:
            keywords["trading_start"] = to_text(parse_time(self.trading_start, "--trading-start", tz))
        return keywords


def run(
    strategy: str,
    /,
    *,
    out: Path,
    param: list[str] | None = None,
    options: StreamOptions = StreamOptions(),  # noqa: B008
    regular_hours: RegularHoursOption = False,
    kafka: str | None = None,
    broker_options: BrokerOptions = BrokerOptions(),
    format: FormatOption = None,
) -> None:
    """Run a strategy on history, or on paper with --follow. The same command resumes a paper run.

    Parameters
    ----------
    strategy
        FILE:FUNCTION, a function of a broker.
    out
        The directory for report.html, the tables and the order log.
    param
        NAME=VALUE, a keyword of the function. Repeatable.
    kafka
        Read the topic at kafka://host:port/topic. With --lake, history comes from the lake.
    """
    validate_output_directory(out)
    options.to_keywords()
    flags = _collect_flags(replace(options, lake=None, speed=None)) | _collect_flags(broker_options)
    with _print_traceback(), _redirect_prints(format):
        request = RunRequest(
            strategy=StrategyFile.load(strategy),
            open_stream=partial(options.open_stream, kafka),
            broker_options=broker_options.to_keywords(options.tz),
            parameters=_split_parameters(param),
            flags=flags | ({"--regular-hours": True} if regular_hours else {}),
            regular_hours=regular_hours,
            lake=options.lake,
            kafka=kafka,
        )
        result = execute_run(request, RunDirectory(out), _print_message)
    print_result(result, out, format, is_paper_run=options.follow)


def verify_run(
    directory: Path,
    /,
    *,
    latest: bool = False,
    strategy: str | None = None,
    lake: Annotated[str | None, Parameter(env_var="REPLAY_LAKE")] = None,
) -> int:
    """Repeat a run. Exits with 1 at the first order or fill that differs from its log.

    Parameters
    ----------
    directory
        The --out of `replay run`.
    latest
        Run on the lake as it is now, and name the version that first changed the input.
    strategy
        FILE:FUNCTION. Default: the run's own.
    lake
        Read this lake. Default: the lake or topic that the run read.
    """
    with _print_traceback():
        outcome = verification.verify_run(RunDirectory(directory), lake=lake, target=strategy, latest=latest)
    for message in outcome.messages:
        _print_message(message)
    return 0 if outcome.is_reproduced else 1


def sweep(
    strategy: str,
    /,
    *,
    param: list[str] | None = None,
    options: StreamOptions = StreamOptions(),  # noqa: B008
    regular_hours: RegularHoursOption = False,
    broker_options: BrokerOptions = BrokerOptions(),
    workers: int | None = None,
    scheduler: str | None = None,
    format: FormatOption = None,
) -> int:
    """Run a strategy for each combination of parameters. Exits with 1 if any of them fails.

    Parameters
    ----------
    strategy
        FILE:FUNCTION, a function of a broker.
    param
        NAME=VALUE,VALUE: the values of one keyword of the function. Repeatable.
    workers
        Run on this many local processes.
    scheduler
        Run on the Dask scheduler at this address.
    """
    if options.follow:
        raise InputError("a sweep runs on history: give --to instead of --follow")
    with _print_traceback(), _redirect_prints(format):
        file = StrategyFile.load(strategy)
    grid = {
        name: [file.parse_parameter(name, text.strip()) for text in _split_values(texts)]
        for name, texts in _split_parameters(param).items()
    }
    stream = replace(options.open_stream(), timers=file.timers)
    keywords = broker_options.to_keywords(options.tz)
    stream = stream.regular_hours() if regular_hours else stream
    with _redirect_prints(format):
        rows = run_sweep(file.function, stream, grid, workers=workers, scheduler=scheduler, **keywords)
    if resolve_format(format) == "table":
        texts = [[format_value(name, value) for value in rows[name]] for name in _TABLE_METRICS]
        write_frame(rows.select(cs.by_name(*grid), *map(pl.Series, _TABLE_METRICS, texts)), "table")
    else:
        write_frame(rows, format)
    failure_count = rows["error"].count()
    subject = f"{len(rows):,} combination{'s' * (len(rows) > 1)} on version {stream.version}"
    _print_message(f"{subject}, of which {failure_count:,} failed")
    return 1 if failure_count else 0


def _split_parameters(arguments: list[str] | None) -> dict[str, str]:
    texts: dict[str, str] = {}
    for argument in arguments or ():
        name, separator, text = argument.partition("=")
        if not (separator and name.isidentifier()):
            raise InputError(f"--param must be NAME=VALUE, such as fast=5, not {argument!r}")
        if name in texts:
            raise InputError(f"--param {name} is given twice")
        texts[name] = text
    return texts


def _split_values(text: str) -> list[str]:
    """Split `text` at the commas outside brackets, so that a value can be a tuple, a list or a dict."""
    values, depth = [""], 0
    for char in text:
        depth += (char in "([{") - (char in ")]}")
        if char == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += char
    return values


def _collect_flags(options: StreamOptions | BrokerOptions) -> dict[str, Any]:
    """Return the options that differ from their defaults, by flag."""
    return {
        "--from" if field.name == "start" else f"--{field.name.replace('_', '-')}": (
            sorted(set(value)) if isinstance(value, list) else value
        )
        for field in fields(options)
        if (value := getattr(options, field.name)) != field.default
    }


def _print_message(message: str) -> None:
    print(f"replay: {sanitize_line(message)}", file=sys.stderr, flush=True)


@contextmanager
def _redirect_prints(format: FormatOption) -> Iterator[None]:
    """Send a strategy's prints to standard error, also in workers, if they would corrupt `format`."""
    with ExitStack() as stack:
        if resolve_format(format) != "table":
            stack.callback(os.close, saved_descriptor := os.dup(1))
            stack.callback(os.dup2, saved_descriptor, 1)
            os.dup2(2, 1)
            stack.enter_context(redirect_stdout(sys.stderr))
        yield


@contextmanager
def _print_traceback() -> Iterator[None]:
    """Print the traceback of a `StrategyError`, which then ends the command as any error does."""
    try:
        yield
    except StrategyError as error:
        print(error.traceback_text, file=sys.stderr)
        raise
