"""Detects look-ahead in a function by running it again on truncated input."""

from collections.abc import Callable

import numpy as np
import polars as pl

from replay.errors import InputError
from replay.kinds import with_datetimes
from replay.times import HOUR, to_ns

_MAX_CUTS = 400

type RowFunction = pl.Expr | Callable[[pl.DataFrame], pl.Series | pl.DataFrame | pl.Expr]


class LookAheadError(InputError):
    """A function's result for a row changed with rows that it may not read."""


def assert_no_lookahead(
    function: RowFunction,
    frame: pl.DataFrame | None = None,
    *,
    lag: int = 0,
    window: int | None = None,
    name: str = "the function",
) -> None:
    """Raise `LookAheadError` if a row's result depends on a row more than `lag` after it.

    `function` returns one result for each row of `frame`, whose rows are in time order (default: simulated
    bars). With `window`, it may not depend on a row more than that many before, either. Passing is evidence
    and no proof: look-ahead that this data does not trigger is not detected.
    """
    frame = generate_sample_bars(400) if frame is None else frame

    def evaluate_rows(rows: pl.DataFrame) -> pl.DataFrame:
        result = function if isinstance(function, pl.Expr) else function(rows)
        if isinstance(result, pl.Expr):
            result = rows.with_columns(_result=result)["_result"]
        table = result if isinstance(result, pl.DataFrame) else pl.Series(result).to_frame()
        if len(table) != len(rows):
            raise InputError(f"{name} gave {len(table)} results for {len(rows)} rows")
        return table

    expected = evaluate_rows(frame)
    for cut in np.unique(np.linspace(1, len(frame) - 1, min(len(frame), _MAX_CUTS)).astype(int)).tolist():
        final_count = max(cut - lag, 0)
        actual = evaluate_rows(frame.head(cut)).head(final_count)
        if (row := _find_first_difference(actual, expected.head(final_count))) is not None:
            raise LookAheadError(
                f"{name} looks ahead: its result for row {row} changes without the rows from {cut} on"
            )
        if window is not None:
            actual = evaluate_rows(frame.slice(cut)).slice(window)
            if (row := _find_first_difference(actual, expected.slice(cut + window))) is not None:
                raise LookAheadError(
                    f"{name} reads more than its window of {window} rows back, at row {cut + window + row}"
                )


def _find_first_difference(actual: pl.DataFrame, expected: pl.DataFrame) -> int | None:
    for left, right in zip(actual, expected, strict=True):
        if (is_equal := left.eq_missing(right)).all():
            continue
        if left.dtype.is_float():
            # Rolling sums round differently with what precedes them.
            is_equal |= left.is_close(right, rel_tol=1e-9, abs_tol=1e-12).fill_null(False)
        if not is_equal.all():
            return int((~is_equal).arg_true()[0])
    return None


def generate_sample_bars(count: int, step_ns: int = HOUR) -> pl.DataFrame:
    """Return `count` seeded bars with jumps, flat runs and low volume, which trigger most rules."""
    random = np.random.default_rng(0)
    steps = random.standard_t(1.5, count).clip(-60, 60) * 0.01 * (np.arange(count) % 50 > 15)
    close = np.round(100 * np.exp(np.cumsum(steps - steps.mean() * (steps != 0))), 4)
    opens = np.append(close[0], close[:-1])
    volume = np.round(random.lognormal(4, 2, count) * (random.random(count) > 0.05), 3)
    bars = {
        "instrument": "SIM:SAMPLE",
        "ts": to_ns("2024-01-01") + np.arange(count) * step_ns,
        "open": opens,
        "high": np.maximum(opens, close) * (1 + random.exponential(0.01, count)),
        "low": np.minimum(opens, close) / (1 + random.exponential(0.01, count)),
        "close": close,
        "volume": volume,
        "quote_volume": volume * close,
        "trades": np.ceil(volume).astype(np.int64),
    }
    return with_datetimes(pl.DataFrame(bars))
