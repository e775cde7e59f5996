"""User-defined checks."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import pairwise

import numpy as np
import polars as pl

from ingest.derive.checks import CheckInput, CheckRule, build_default_rules
from ingest.lookahead import assert_no_lookahead, generate_sample_bars
from replay.arrays import Mask
from replay.errors import InputError
from replay.kinds import with_datetimes
from replay.lake.state import Settings

BUILT_IN = tuple(Settings().checks)
MAX_WINDOW_BARS = 10_000

type CheckFunction = pl.Expr | Callable[[pl.DataFrame], pl.Series | pl.Expr]

_VALUE_COLUMNS = ("open", "high", "low", "close", "volume", "quote_volume", "trades")
_REGISTERED: dict[str, CheckRule] = {}


def _evaluate_frame(function: CheckFunction, frame: pl.DataFrame) -> pl.Series:
    result = function if isinstance(function, pl.Expr) else function(frame)
    flagged = frame.with_columns(_flag=result if isinstance(result, pl.Expr) else pl.Series(result))["_flag"]
    if flagged.dtype != pl.Boolean:
        raise InputError(f"a check must return true or false for each bar, not {flagged.dtype}")
    return flagged.fill_null(False)


def _evaluate_by_company(function: CheckFunction, bars: CheckInput) -> Mask:
    """Evaluate `function` separately on each company's bars in each segment."""
    rows, indices, is_first = bars.timeline.rows, bars.segments.row_indices, bars.position == 0
    rows = rows if indices is None else rows.take(indices)
    frame = with_datetimes(rows.to_frame(["instrument", "ts", *_VALUE_COLUMNS]))
    if isinstance(function, pl.Expr):
        return _evaluate_frame(function.over(pl.Series(np.cumsum(is_first))), frame).to_numpy()
    bounds = pairwise([*np.flatnonzero(is_first).tolist(), len(frame)])
    return pl.concat(_evaluate_frame(function, frame[start:stop]) for start, stop in bounds).to_numpy()


def register_check(name: str, function: CheckFunction, *, lag: int | None = None, window: int = 168) -> None:
    """Register a check in this process. `configure(lake, enable=[name])` enables it for a lake.

    `function` is a Polars expression, or a function of one series' bars in order of `ts`, that is true for
    each bar to flag. It may read `window` earlier bars and `lag` later ones; its flag is released `lag`
    bar lengths after the close. Raise `LookAheadError` if it reads further on simulated bars.
    """
    label = f"the check {name!r}"
    if lag is None:
        raise InputError(f"{label} declares no lag: pass lag=N, the number of later bars that it reads")
    if name in BUILT_IN or not name.isidentifier():
        raise InputError(f"check name {name!r} must be an identifier other than {', '.join(BUILT_IN)}")
    if not all(isinstance(count, int) and 0 <= count <= MAX_WINDOW_BARS for count in (lag, window)):
        raise InputError(f"{lag=} and {window=} of {label} must be bar counts from 0 to {MAX_WINDOW_BARS:,}")
    sample_bars = generate_sample_bars(2 * (window + lag) + 200)
    assert_no_lookahead(partial(_evaluate_frame, function), sample_bars, lag=lag, window=window, name=label)
    predicate = partial(_evaluate_by_company, function)
    _REGISTERED[name] = CheckRule(name, predicate, _VALUE_COLUMNS, lookback=window, lookahead=lag, lag=lag)


def resolve_rules(settings: Settings) -> list[CheckRule]:
    """Return the rules of the enabled single-series checks. Raise `InputError` if one is not registered."""
    custom_names = [name for name in settings.checks if name not in BUILT_IN]
    if not _REGISTERED.keys() >= {*custom_names}:
        # Only the user's environment names code to run, never the lake.
        for module in filter(None, os.environ.get("REPLAY_CHECKS", "").split(",")):
            try:
                import_module(module.strip())
            except ImportError as error:
                raise InputError(f"cannot import {module!r}, which REPLAY_CHECKS names: {error}") from error
    for name in custom_names:
        if name not in _REGISTERED:
            raise InputError(
                f"the check {name!r} is not registered: call ingest.register_check, or name a module "
                f"that does in REPLAY_CHECKS (the built-in checks are {', '.join(BUILT_IN)})"
            )
    built_in = [rule for rule in build_default_rules(settings.thresholds) if rule.check in settings.checks]
    return [*built_in, *(_REGISTERED[name] for name in custom_names)]
