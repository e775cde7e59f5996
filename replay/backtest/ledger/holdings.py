"""Positions and their cost.

A position is counted in units, which splits do not change. Its value is its exposure times a unit's price.
"""

import math
from typing import Any

import numpy as np
import polars as pl

from replay.arrays import Floats, Ints, Mask, resize_array

ROUNDING = 1e-12
_MIN_VECTORIZED_FILLS = 100


class Holdings:
    def __init__(self, tracks_entry_prices: bool) -> None:
        """Entry prices depend on the order of fills, so tracking them rules out vectorized booking."""
        self._tracks_entry_prices = tracks_entry_prices
        self._units, self._entry_sums, self.exposures, self.costs, self.multipliers = np.zeros((5, 0))
        """`costs` is the net cash paid. An entry sum adds up units times prices, or for inverse contracts
        units divided by prices, over the open position."""
        self.is_inverse: Mask = np.zeros(0, np.bool_)
        self.resize(self.multipliers)

    def resize(self, default_multipliers: Floats) -> None:
        """Add flat positions, up to one for each of `default_multipliers`."""
        count = len(default_multipliers)
        self.multipliers = np.append(self.multipliers, default_multipliers[len(self.multipliers) :])
        self._units, self._entry_sums = (
            resize_array(self._units, count),
            resize_array(self._entry_sums, count),
        )
        self.exposures, self.costs = resize_array(self.exposures, count), resize_array(self.costs, count)
        self.is_inverse = resize_array(self.is_inverse, count)
        arrays = self._units, self._entry_sums, self.exposures, self.costs, self.multipliers, self.is_inverse
        self._views: tuple[memoryview[Any], ...] = tuple(array.data for array in arrays)
        """Single values are faster to read and write through these than through NumPy."""

    def get_units(self, securities: Ints | slice = slice(None)) -> Floats:
        """Return the positions, without the rounding residue of one that several fills closed."""
        return np.where(self.exposures[securities] == 0, 0.0, self._units[securities])

    def get_entry(self, security: int) -> tuple[float, float] | None:
        """Return the units and their average entry price, which is harmonic for an inverse contract."""
        positions, entry_sums, exposures, _, _, inverse_flags = self._views
        if not exposures[security]:
            return None
        units, entry_sum = positions[security], entry_sums[security]
        return units, units / entry_sum if inverse_flags[security] else entry_sum / units

    def compute_sorted_values(self, unit_prices: Floats) -> Floats:
        """Return the values of the open positions, sorted so that their sum is the same for any indices."""
        values = self.exposures * unit_prices
        values = values[values != 0]
        values.sort()
        return values

    def reset(self, securities: Ints) -> float:
        """Remove every fill of `securities`, and return their net cost."""
        cost = math.fsum(self.costs[securities].tolist())
        for array in (self._units, self._entry_sums, self.exposures, self.costs):
            array[securities] = 0
        return cost

    def add_fill(self, security: int, shares: float, price: float, unit_shares: float) -> tuple[float, ...]:
        """Return the exposure before the fill, the exposure and the units after it, and its cost.

        `unit_shares` is the number of shares in a unit.
        """
        positions, entry_sums, exposures, costs, multipliers, inverse_flags = self._views
        units, before, is_inverse = shares / unit_shares, positions[security], inverse_flags[security]
        previous_exposure, multiplier = exposures[security], multipliers[security]
        after, unit_price = before + units, price * unit_shares
        is_flat = abs(after) <= ROUNDING * abs(units)
        entry_term = 1 / unit_price if is_inverse else unit_price
        if is_flat:
            entry_sum = 0.0
        elif before * after <= 0:
            entry_sum = after * entry_term
        elif before * units > 0:
            entry_sum = entry_sums[security] + units * entry_term
        else:
            entry_sum = entry_sums[security] * after / before
        if is_inverse:
            # The position is the base asset that its contracts bought at their entry prices.
            exposure = entry_sum * multiplier
            cost = (exposure - previous_exposure) * unit_price
        else:
            exposure, cost = 0.0 if is_flat else after * multiplier, shares * price * multiplier
        positions[security], entry_sums[security], exposures[security] = after, entry_sum, exposure
        costs[security] += cost
        return previous_exposure, exposure, after, cost

    def add_fills(
        self, securities: Ints, shares: Floats, prices: Floats, unit_shares: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Return the last three results of `add_fill` for each row, bit for bit."""
        exposures, positions, costs = results = np.empty((3, len(securities)))
        is_scalar = self.is_inverse[securities]
        is_scalar |= self._tracks_entry_prices or len(securities) < _MIN_VECTORIZED_FILLS
        if is_scalar.any():
            columns = (column[is_scalar].tolist() for column in (securities, shares, prices, unit_shares))
            results[:, is_scalar] = np.array(list(map(self.add_fill, *columns))).T[1:]
        if len(rows := np.flatnonzero(~is_scalar)):
            owners, units, multipliers = securities[rows], shares[rows] / unit_shares[rows], self.multipliers
            after = self._accumulate_units(owners, units)
            is_flat = np.abs(after) <= ROUNDING * np.abs(units)
            self._units[owners] = positions[rows] = after
            self.exposures[owners] = exposures[rows] = np.where(is_flat, 0.0, after * multipliers[owners])
            costs[rows] = shares[rows] * prices[rows] * multipliers[owners]
            np.add.at(self.costs, owners, costs[rows])
        return exposures, positions, costs

    def _accumulate_units(self, securities: Ints, units: Floats) -> Floats:
        """Return the position after each fill of `units`."""
        traded = np.flatnonzero(np.bincount(securities))
        if len(traded) == len(securities):
            return self._units[securities] + units
        # Each sum starts from the current position, so that it does not depend on how fills are chunked.
        frame = pl.DataFrame(
            {"key": np.append(traded, securities), "units": np.append(self._units[traded], units)}
        )
        return frame.select(pl.col("units").cum_sum().over("key")).to_series().to_numpy()[len(traded) :]

    def close(self, security: int, unit_price: float) -> tuple[float, float]:
        """Close a position at `unit_price`, and return the units and the cost of that fill."""
        units, cost = -self._units.item(security), -self.exposures.item(security) * unit_price
        self._units[security] = self._entry_sums[security] = self.exposures[security] = 0
        self.costs[security] += cost
        return units, cost

    def compute_notionals(self, securities: Ints, quantities: Floats | float, prices: Floats) -> Floats:
        """Return signed values in the quote currency. An inverse contract's does not depend on its price."""
        sizes: Floats = np.where(self.is_inverse[securities], 1.0, prices)
        sizes *= quantities
        sizes *= self.multipliers[securities]
        return sizes
