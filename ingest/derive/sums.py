"""Sums floats as their shortest decimal representations, so that order and grouping change no bit."""

from functools import cache

import numpy as np
import polars as pl

from replay.arrays import Ints

_SCALE = 18
_MAX_SCALED_SUM = 1e19


class ExactSums:
    def __init__(self, values: pl.Series) -> None:
        self._values = values
        self._get_scaled = cache(self._scale_values)

    def _scale_values(self, scale: int) -> pl.Series:
        decimals = self._values.cast(pl.String).cast(pl.Decimal(38, scale), strict=False)
        return decimals.to_physical().fill_null(0)

    def sum_segments(self, indices: Ints | None, offsets: Ints) -> pl.Series:
        """Sum the values at each range of `indices` (None for all) between two `offsets`. Nulls propagate."""

        def sum_integers(values: pl.Series) -> pl.Series:
            # Cumulative totals may overflow, but their differences are still exact.
            selected = values if indices is None else values.gather(indices)
            totals = pl.concat([values.clear(1).fill_null(0), selected.cum_sum()])
            return totals.gather(offsets[1:]) - totals.gather(offsets[:-1])

        def sum_decimals(scale: int) -> pl.Series:
            return (sum_integers(self._get_scaled(scale)).cast(pl.String) + f"e-{scale}").cast(pl.Float64)

        values = self._values
        if values.null_count() == len(values):
            return values.clear(len(offsets) - 1)
        result = sum_integers(values.fill_null(0)) if values.dtype.is_integer() else sum_decimals(_SCALE)
        max_value = np.abs(values.drop_nulls().to_numpy()).max()
        if values.dtype.is_float() and max_value * np.diff(offsets).max(initial=0) > _MAX_SCALED_SUM:
            # A float this large has no fractional digits to lose.
            unscaled = sum_decimals(0)
            result = unscaled.zip_with(unscaled.abs() > _MAX_SCALED_SUM, result)
        if values.null_count():
            result = result.set(sum_integers(values.is_null().cast(pl.Int64)) > 0, None)
        return result.alias(values.name)
