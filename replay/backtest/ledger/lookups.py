"""Scalar lookups in `Securities`, which cache its vectorized ones."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from replay.arrays import Ints
from replay.backtest.securities import Securities


class _StepCache[T]:
    """Caches a function of a key and two times that is constant between each key's `boundaries`."""

    def __init__(self, compute: Callable[[Ints, Ints, Ints], T], *boundaries: tuple[Ints, Ints]) -> None:
        """Each of `boundaries` holds times, and their keys."""
        self._compute = compute
        self.boundaries: dict[int, list[int]] = {}
        times, keys = map(np.concatenate, zip(*boundaries, strict=True))
        for time, key in sorted(zip(times.tolist(), keys.tolist(), strict=True)):
            self.boundaries.setdefault(key, []).append(time)
        self._values: dict[tuple[int, int, int], T] = {}

    def get_value(self, key: int, time: int, now: int) -> T:
        boundaries = self.boundaries.get(key, ())
        step = key, bisect_right(boundaries, time), bisect_right(boundaries, now)
        if step not in self._values:
            self._values[step] = self._compute(np.array([key]), np.array([time]), np.array([now]))
        return self._values[step]


class ScalarLookups:
    """Each method returns a value at `time`, as known at `now`."""

    def __init__(self, securities: Securities) -> None:
        self._securities = securities
        splits, (symbols, changed_at, owners) = securities.splits, securities.symbol_changes
        self._unit_shares = _StepCache[float](
            lambda keys, times, now: splits.compute_unit_shares(keys, times, now).item(),
            splits.changes,
            splits.ex_dates,
        )
        ratios = securities.multiplier_ratios
        self._multiplier_ratios = _StepCache[float](
            lambda keys, times, now: ratios.compute_unit_shares(keys, times, now).item(),
            ratios.changes,
            ratios.ex_dates,
        )
        self.rescaled = {*self._unit_shares.boundaries, *self._multiplier_ratios.boundaries}
        """The securities that have a split or an adjustment at any time."""
        self._symbols = _StepCache[str](
            lambda keys, times, _: securities.get_symbols(keys, times).item(), (changed_at, owners)
        )
        remapped = [
            (time, securities.symbol_indices[symbol])
            for remap in securities.remaps
            for symbol in securities.list_symbols(np.array([remap.source, remap.target]))
            for time in (remap.effective_at, remap.known_at)
        ]
        times, keys = np.array(remapped, np.int64).reshape(-1, 2).T
        self._owners = _StepCache[int](
            lambda keys, times, now: securities.apply_remaps(
                securities.resolve_securities(keys, times), times, now
            ).item(),
            (changed_at, symbols),
            (times, keys),
        )
        self.sole_owners = {
            symbol: security
            for index, (symbol, security) in enumerate(
                zip(securities.symbols, securities.initial_securities.tolist(), strict=True)
            )
            if index not in self._owners.boundaries
        }
        """By each symbol that has had one security."""
        self.unassigned_intervals: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
        for symbol, *interval in securities.find_unassigned_intervals()[
            "instrument", "since", "until", "reason"
        ].rows():
            self.unassigned_intervals[symbol].append(tuple(interval))

    def get_owner(self, symbol: str, time: int, now: int) -> int:
        return self._owners.get_value(self._securities.symbol_indices[symbol], time, now)

    def get_symbol(self, security: int, now: int) -> str:
        return self._symbols.get_value(security, now, now)

    def list_symbols(self, security: int) -> list[str]:
        """Return every symbol of `security`. It can include future ones, so it is only for indexing."""
        if security not in self._symbols.boundaries:
            return [self._securities.get_first_symbol(security)]
        return self._securities.list_symbols(np.array([security]))

    def get_unit_shares(self, security: int, time: int, now: int) -> float:
        return self._unit_shares.get_value(security, time, now) if security in self.rescaled else 1.0

    def get_split_factor(self, security: int, since: int, until: int, now: int) -> float:
        """Return how many shares at `until` one share at `since` has become."""
        if security not in self.rescaled:
            return 1.0
        return self.get_unit_shares(security, until, now) / self.get_unit_shares(security, since, now)

    def get_multiplier_ratio(self, security: int, time: int, now: int) -> float:
        """Return an adjusted option's multiplier, divided by the original one that `Holdings` keeps."""
        return self._multiplier_ratios.get_value(security, time, now) if security in self.rescaled else 1.0

    def to_unit_price(self, security: int, price: float, time: int, now: int) -> float:
        """Convert a `price` in the shares of `time`."""
        unit_shares = self.get_unit_shares(security, time, now)
        return price * unit_shares * self.get_multiplier_ratio(security, time, now)
