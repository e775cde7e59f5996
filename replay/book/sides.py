"""One side of a book through a run of messages, computed with array operations."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from replay.arrays import Floats, Ints, to_arrow, to_numpy


class Levels(NamedTuple):
    """The levels of one side, best first."""

    prices: Floats
    sizes: Floats


NO_LEVELS = Levels(np.zeros(0), np.zeros(0))


class SideHistory:
    """Step 0 is `initial`, and step N follows the Nth message. A price's rank is 0 for the best in the run.

    `snapshot_steps` has, for each step, the last snapshot's step up to it, or 0.
    """

    def __init__(
        self, is_bid: bool, initial: Levels, prices: pa.Array, sizes: pa.Array, snapshot_steps: Ints
    ) -> None:
        offsets = to_numpy(prices.offsets)
        self._offsets = np.append(0, offsets - offsets[0] + len(initial.prices))
        self._sizes = np.append(initial.sizes, to_numpy(sizes.flatten()))
        self._snapshot_steps = snapshot_steps
        all_prices = np.append(initial.prices, to_numpy(prices.flatten()))
        # Adding 0 turns -0.0 into 0.0, which Arrow would encode as different prices.
        all_prices += 0.0
        encoded = to_arrow(all_prices).dictionary_encode()
        distinct = to_numpy(encoded.dictionary)
        order = np.argsort(-distinct if is_bid else distinct)
        self._prices = distinct.take(order)
        # NumPy sorts 16-bit integers in linear time.
        ranks = np.empty(len(order), np.min_scalar_type(len(order)))
        ranks[order] = np.arange(len(order))
        self._ranks = ranks.take(to_numpy(encoded.indices))
        self._step, self._sizes_by_rank = -1, np.zeros(len(order))

    def get_levels(self, step: int, depth: int | None = None) -> Levels:
        """Return the best `depth` levels, or all. Calls with ascending steps apply each message once."""
        first_step = self._step + 1
        if not self._snapshot_steps[step] <= self._step <= step:
            first_step = int(self._snapshot_steps[step])
            self._sizes_by_rank[:] = 0
        changes = slice(self._offsets[first_step], self._offsets[step + 1])
        # Of several assignments to one rank, the last remains.
        self._sizes_by_rank[self._ranks[changes]] = self._sizes[changes]
        self._step = step
        ranks = np.flatnonzero(self._sizes_by_rank > 0)[:depth]
        return Levels(self._prices.take(ranks), self._sizes_by_rank.take(ranks))

    def compute_best_prices(self) -> Floats:
        """Return the best price at each step, or NaN where the side is empty."""
        step_count = len(self._snapshot_steps)
        steps, order = np.arange(step_count), np.argsort(self._ranks, kind="stable")
        ranks, starts = self._ranks.take(order), np.repeat(steps, np.diff(self._offsets)).take(order)
        # A size lasts until the next snapshot or the next change at its price.
        stops = np.searchsorted(self._snapshot_steps, steps, side="right").take(starts)
        np.minimum(stops[:-1], starts[1:], out=stops[:-1], where=ranks[1:] == ranks[:-1])
        shown = np.flatnonzero((self._sizes > 0).take(order) & (stops > starts))
        minimums = np.full((step_count.bit_length(), step_count), len(self._prices), ranks.dtype)
        best_ranks = _compute_range_minimums(
            minimums, starts.take(shown), stops.take(shown), ranks.take(shown)
        )
        best_prices: Floats = np.append(self._prices, np.nan).take(best_ranks)
        return best_prices


def _compute_range_minimums(table: Ints, starts: Ints, stops: Ints, values: Ints) -> Ints:
    """Return for each index the least of the `values` whose range [start, stop) contains it.

    `table` is a sparse table, filled with the default: entry (k, i) applies to [i, i + 2**k).
    """
    exponents = np.frexp(stops - starts)[1].astype(np.int64) - 1
    row_offsets = exponents * table.shape[1]
    np.minimum.at(table.reshape(-1), row_offsets + starts, values)
    np.minimum.at(table.reshape(-1), row_offsets + stops - (1 << exponents), values)
    for exponent in reversed(range(len(table) - 1)):
        row, wider_row, width = table[exponent], table[exponent + 1], 1 << exponent
        np.minimum(row, wider_row, out=row)
        np.minimum(row[width:], wider_row[:-width], out=row[width:])
    minimums: Ints = table[0]
    return minimums
