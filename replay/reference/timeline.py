"""Step functions of time, looked up for many keys at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replay.arrays import Ints, expand_ranges


class KeyedTimeline:
    """For each key, values that apply from their times on. Of two with one time, the later input applies."""

    def __init__(self, keys: Ints, times: Ints, values: NDArray[Any]) -> None:
        self._times = np.unique(times)
        encoded = self._encode_keys(keys, times)
        order = np.argsort(encoded, kind="stable")
        self._sorted, self._keys, self._values = encoded[order], keys[order], values[order]
        self._is_key = np.append(np.bincount(keys) > 0, False)

    def find_stops(self, keys: Ints, times: Ints) -> Ints:
        """Return for each query how many inputs are at or before it, in the order of key and then time."""
        encoded = self._encode_keys(keys, times)
        if len(self._sorted) and self._sorted[0] >= 0 and self._sorted[-1] < 2 * len(keys):
            # With this many queries, a table of every result is faster than a search for each.
            encoded += 1
            return np.bincount(self._sorted + 1).cumsum().take(encoded, mode="clip")
        return self._sorted.searchsorted(encoded, side="right")

    def _encode_keys(self, keys: Ints, times: Ints) -> Ints:
        return keys * (len(self._times) + 1) + self._times.searchsorted(times, side="right")

    def lookup_values(self, keys: Ints, times: Ints, defaults: NDArray[Any]) -> NDArray[Any]:
        """Return the value of each key at its time, or its entry in `defaults` if none applies yet."""
        if not len(self._keys):
            return defaults
        candidates = self._is_key.take(keys, mode="clip").nonzero()[0]
        if len(candidates) < len(keys):
            values = defaults.copy()
            values[candidates] = self.lookup_values(
                *(each.take(candidates) for each in (keys, times, defaults))
            )
            return values
        found = self.find_stops(keys, times) - 1
        has_begun = (found >= 0) & (self._keys.take(found) == keys)
        return np.where(has_begun, self._values.take(found).astype(defaults.dtype, copy=False), defaults)

    def find_between(self, keys: Ints, starts: Ints, ends: Ints) -> tuple[Ints, NDArray[Any]]:
        """Return for each value with a time in (`starts`, `ends`] its query's index, and the values."""
        rows, indices = expand_ranges(self.find_stops(keys, starts), self.find_stops(keys, ends))
        return rows, self._values[indices]
