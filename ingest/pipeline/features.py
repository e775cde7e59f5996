"""Computes the built-in features of each bar, and custom ones that pass the look-ahead check."""

import hashlib
import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
import polars as pl

from ingest.lookahead import LookAheadError, assert_no_lookahead, generate_sample_bars
from replay.arrays import Ints, Mask
from replay.errors import InputError
from replay.kinds import BAR, UTC_NS
from replay.times import DAY, MINUTE

WINDOW = 20
USER_WINDOWS = (0, 20, 64, 256, 1_000, 1_500)
"""A custom feature's lookback is the first of these bar counts that suffices. The last covers any day of
minute bars."""

PRICES = ["open", "high", "low", "close"]
VALUES = [*PRICES, "volume", "quote_volume", "trades"]
OPTION_TERMS = pl.Schema(
    {"underlying": pl.String, "expiry": pl.Date, "right": pl.String, "strike": pl.Float64}
    | {"days_to_expiry": pl.Int64, "moneyness": pl.Float64}
)
_RESERVED_NAMES = {*BAR.fields, *OPTION_TERMS, "factor", "segment", "position", "day", "event"}
_TYPICAL_PRICE = (pl.col("high") + pl.col("low") + pl.col("close")) / 3


def mask_non_finite(value: pl.Expr) -> pl.Expr:
    return pl.when(value.is_finite()).then(value)


def _sum_window(terms: Iterable[pl.Expr]) -> pl.Expr:
    # Term by term: a running sum would round differently depending on the first row of a run.
    return reduce(operator.add, terms)


def mask_with_lookback(is_required: Mask, segment: Ints, lookback: int, day: Ints | None = None) -> Mask:
    """Return a mask of the required rows and the `lookback` rows before each in its `segment`.

    If `day` is given, the mask extends back to the start of the earliest such row's day.
    """
    row = np.arange(len(is_required))
    next_required = np.minimum.accumulate(np.where(is_required, row, len(row))[::-1])[::-1]
    first = next_required - lookback
    is_near = row >= first
    if day is not None:
        is_near |= day == day.take(first, mode="clip")
    mask: Mask = is_near & (np.append(segment, -1).take(next_required) == segment)
    return mask


def _with_vwap(bars: pl.DataFrame) -> pl.DataFrame:
    volume = pl.col("volume")
    sums = bars.select(volume, turnover=_TYPICAL_PRICE * volume, session=pl.struct("segment", "day").rle_id())
    sums = sums.select(pl.col("turnover", "volume").cum_sum().over("session"))
    return bars.hstack(sums.select(vwap=mask_non_finite(pl.col("turnover") / volume)))


def _add_default_features(bars: pl.DataFrame) -> pl.DataFrame:
    """Add the built-in features to concatenated series with each bar's `position` in its series."""
    close, volume, step = pl.col("close"), pl.col("volume"), pl.col("return_1")
    span = pl.col("high") - pl.col("low")

    def mask_warmup(count: int, value: pl.Expr) -> pl.Expr:
        return pl.when(pl.col("position") >= count).then(mask_non_finite(value))

    def compute_rolling_mean(value: pl.Expr) -> pl.Expr:
        return _sum_window(value.shift(lag) for lag in range(WINDOW)) / WINDOW

    log_returns = {count: (close / close.shift(count)).log() for count in (1, 5, WINDOW)}
    bars = bars.with_columns(
        **{f"return_{count}": mask_warmup(count, value) for count, value in log_returns.items()},
        open_to_close=mask_non_finite((close - pl.col("open")) / pl.col("open")),
        range=span,
        range_ratio=mask_non_finite(span / close),
        typical_price=_TYPICAL_PRICE,
        volume_ratio=mask_warmup(WINDOW - 1, volume / compute_rolling_mean(volume)),
        mean_trade_size=mask_non_finite(volume / pl.col("trades")),
    )
    squares = _sum_window((step.shift(lag) - pl.col("_mean")) ** 2 for lag in range(WINDOW))
    bars = bars.with_columns(_mean=compute_rolling_mean(step))
    return bars.with_columns(volatility=mask_warmup(WINDOW, (squares / (WINDOW - 1)).sqrt())).drop("_mean")


@dataclass(frozen=True)
class FeatureSet:
    is_intraday: bool
    is_options: bool
    custom: dict[str, pl.Expr]
    lookback: int
    """The number of earlier bars that a row can depend on, besides those of its session."""
    schema: pl.Schema
    """The features' names and types."""
    fingerprint: str
    """Changes whenever the features do."""

    @classmethod
    def from_expressions(cls, intraday: bool, options: bool, custom: Mapping[str, pl.Expr]) -> Self:
        sample = _generate_sample(2 * USER_WINDOWS[-1] + 200 if custom else 1, intraday)
        layout = {"segment": pl.lit(0), "position": pl.int_range(pl.len()), "day": pl.col("ts").dt.date()}
        sample = sample.with_columns(**layout)
        if options:
            sample = sample.with_columns(
                underlying=pl.lit("SAMPLE"),
                expiry=pl.col("day").max(),
                right=pl.lit("call"),
                strike=pl.lit(100.0),
                days_to_expiry=(pl.col("day").max() - pl.col("day")).dt.total_days(),
                moneyness=pl.col("close") / 100,
            )
        sample = _add_default_features(sample)
        sample = (_with_vwap(sample) if intraday else sample).drop(*layout)
        windows = [_infer_window(name, feature, sample) for name, feature in custom.items()]
        results = sample.with_columns(**custom)
        schema = pl.Schema({name: dtype for name, dtype in results.schema.items() if name not in BAR.fields})
        fingerprint = hashlib.sha256(repr((schema, list(map(str, custom.values())))).encode())
        if custom:
            fingerprint.update(results.select(*custom).write_json().encode())
        lookback = WINDOW + max(windows, default=0)
        return cls(intraday, options, dict(custom), lookback, schema, fingerprint.hexdigest())

    def compute_columns(self, bars: pl.DataFrame) -> pl.DataFrame:
        """Add the features, which are valid on the rows with an `event`. Other rows can be dropped."""
        if self.is_intraday:
            is_required, segment = bars["event"].is_not_null().to_numpy(), bars["segment"].to_numpy()
            bars = _with_vwap(bars).filter(mask_with_lookback(is_required, segment, self.lookback))
        bars = _add_default_features(bars)
        if not self.custom:
            return bars
        timed_bars = bars.with_columns(pl.col("ts").cast(UTC_NS))
        by_segment = {name: feature.over("segment") for name, feature in self.custom.items()}
        try:
            return bars.hstack(timed_bars.select(**by_segment))
        except pl.exceptions.PolarsError as error:
            message = f"a feature of {', '.join(self.custom)} failed: {_get_first_line(error)}"
            raise InputError(message) from error


def _generate_sample(count: int, intraday: bool) -> pl.DataFrame:
    """Return `count` bars at the smallest real spacing, since a feature can use time-based windows."""
    # A backward fill is detectable only where values are null.
    has_size = ~pl.int_range(pl.len()).is_between(30, 40)
    sizes = pl.when(has_size).then(pl.col("volume", "quote_volume", "trades")).name.keep()
    return generate_sample_bars(count, MINUTE if intraday else DAY).with_columns(sizes)


def _get_first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _infer_window(name: str, feature: pl.Expr, sample: pl.DataFrame) -> int:
    """Return the lookback of `feature` in bars.

    Raise `InputError` if it fails on `sample`, looks ahead or needs more than `USER_WINDOWS` allows.
    """
    label = f"the feature {name!r}"
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", str(name)) or name in _RESERVED_NAMES or name in sample:
        raise InputError(f"{name!r} cannot name a feature: use a-z, digits and _, and no built-in's name")
    if not isinstance(feature, pl.Expr):
        raise InputError(f"{label} is not a Polars expression")
    try:
        result = sample.with_columns(feature.alias(name))[name]
        if result.dtype.is_nested() or result.dtype == pl.Object:
            raise InputError(f"{label} returns {result.dtype}, not one plain value for each bar")
        for window in USER_WINDOWS:
            try:
                assert_no_lookahead(feature, sample, window=window, name=label)
            except LookAheadError:
                continue
            # An all-null result proves nothing, as when the window is longer than the sample.
            if result.null_count() < len(result):
                return window
        assert_no_lookahead(feature, sample, name=label)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{label} cannot be computed: {_get_first_line(error)}") from error
    raise InputError(
        f"{label} needs more than the limit of {USER_WINDOWS[-1]:,} earlier bars, or is null for every bar"
    )
