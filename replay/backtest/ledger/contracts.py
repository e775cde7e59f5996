"""The terms of each security's contract: its multiplier, whether it is inverse, and its currency."""

import numpy as np
import polars as pl

from replay.backtest.ledger.time_queue import TimeQueue
from replay.backtest.securities import Securities
from replay.options import STANDARD_MULTIPLIER
from replay.reference.validity import NEVER

_CHANGE_SCHEMA = pl.Schema({"time": int, "security": int, "multiplier": float, "is_inverse": bool})


class Contracts:
    """A security has its multiplier at the start, or else its first. Later ones are ignored."""

    def __init__(self, securities: Securities) -> None:
        listings = securities.listing_intervals.filter(pl.col("instrument").is_in(securities.symbols))
        listings = securities.assign_securities(listings).sort("ts", maintain_order=True)
        currencies = listings.select("security", pl.col("currency").str.to_uppercase()).drop_nulls()
        self.currencies: dict[int, str] = dict(currencies.iter_rows())
        self.default_multipliers = np.where(securities.venues == "OPRA", STANDARD_MULTIPLIER, 1.0)
        self.resized_symbols: dict[int, str] = {}
        """By each security whose multiplier changes."""

        defaults = pl.Series(self.default_multipliers).gather(listings["security"])
        listings = listings.with_columns(pl.col("is_inverse").fill_null(False), default=defaults)
        is_custom = (pl.col("multiplier") != pl.col("default")) | pl.col("is_inverse")
        groups = listings.filter(is_custom.any().over("security")).group_by("security", maintain_order=True)
        changes = [
            change for (key,), group in groups for change in self._list_changes(securities, key, group)
        ]
        frame = pl.DataFrame(changes, _CHANGE_SCHEMA, orient="row")
        self.changes = TimeQueue(*(column.to_numpy() for column in frame))
        """The terms of each security from the time at which they become known."""

    def _list_changes(
        self, securities: Securities, security: int, group: pl.DataFrame
    ) -> list[tuple[int, int, float, bool]]:
        rows, start = group["since", "until", "ts", "multiplier", "is_inverse"].rows(), securities.start
        changes, current = [], (self.default_multipliers.item(security), False)
        resized_at, resized = securities.multiplier_ratios.changes
        times = [*(time for row in rows for time in row[:2]), *resized_at[resized == security].tolist()]
        for time in sorted({max(time, start) for time in times} - {NEVER}):
            known = [row[2:] for row in rows if row[0] <= time < row[1]]
            sizes = [(ts, size) for ts, size, _ in known if size and size > 0] or [(start, current[0])]
            if security in resized and any(size for _, size, _ in known):
                sizes = [
                    (ts, _remove_adjustments(securities, security, size, ts, time)) for ts, size in sizes
                ]
            initial = next((size for ts, size in reversed(sizes) if ts <= start), sizes[0][1])
            if (terms := (initial, any(is_inverse for *_, is_inverse in known))) != current:
                changes.append((time, security, *(current := terms)))
            if sizes[-1][1] != initial:
                self.resized_symbols[security] = group["instrument"][0]
        return changes


def _remove_adjustments(securities: Securities, security: int, multiplier: float, ts: int, now: int) -> float:
    """Return the original multiplier of an option that is listed with `multiplier` at `ts`."""
    ratio = securities.scale_premiums(np.array([security]), np.ones(1), np.array([ts]), now).item()
    return float(f"{multiplier / ratio:.12g}")
