"""Turns batches of trades or bars into tapes: the prints that fill orders, and those that price positions."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from replay.arrays import Floats, Ints, Mask, is_sorted
from replay.backtest.config import BacktestConfig
from replay.backtest.ledger import find_step_ends
from replay.backtest.rules import compute_late_bar_tolerance, find_series_with_volume
from replay.backtest.securities import Securities
from replay.columnar.batch import Batch
from replay.columnar.rows import Rows
from replay.kinds import TRADE, PartitionKey
from replay.read.gaps import SYNTHETIC
from replay.reference.sessions import compute_bar_spans
from replay.reference.trade_conditions import CAN_FILL
from replay.scan.read_snapshot import ReadSnapshot
from replay.timeframes import parse_timeframe


@dataclass(frozen=True)
class Tape:
    """Prices in stream order, each with its security, its event time and its `available_at`."""

    securities: Ints
    times: Ints
    prices: Floats
    known_at: Ints
    sizes: Floats
    """NaN where unknown."""
    grace_ns: Ints | None = None
    """How long after a bar's start an order may arrive and still fill at its open."""

    def __len__(self) -> int:
        return len(self.times)

    @staticmethod
    def concatenate(tapes: Sequence[Tape]) -> Tape:
        names = [field.name for field in fields(Tape) if getattr(tapes[0], field.name) is not None]
        return Tape(*(np.concatenate([getattr(tape, name) for tape in tapes]) for name in names))

    def take(self, rows: Mask | Ints) -> Tape:
        if rows.dtype == np.bool_ and rows.all():
            return self
        securities, times, known_at = self.securities[rows], self.times[rows], self.known_at[rows]
        grace_ns = None if self.grace_ns is None else self.grace_ns[rows]
        return Tape(securities, times, self.prices[rows], known_at, self.sizes[rows], grace_ns)

    def extend_by_grace(self) -> Tape:
        """Return the tape with the latest time at which an order for each print may arrive."""
        if self.grace_ns is None or not self.grace_ns.any():
            return self
        return replace(self, times=self.times + self.grace_ns)

    @cached_property
    def _row_bits(self) -> int:
        return len(self).bit_length()

    @cached_property
    def _row_keys(self) -> NDArray[Any]:
        """The sorted pairs of security and row, each packed into one integer, which sorts fastest."""
        dtype = np.int32 if int(self.securities.max()) << self._row_bits < 2**31 else np.int64
        keys: NDArray[Any] = self.securities.astype(dtype)
        keys <<= self._row_bits
        keys |= np.arange(len(self), dtype=dtype)
        keys.sort()
        return keys

    @cached_property
    def security_order(self) -> Ints:
        rows: Ints = np.bitwise_and(self._row_keys, 2**self._row_bits - 1, dtype=np.int64)
        return rows

    @cached_property
    def time_order(self) -> Ints | None:
        """None if the rows are already sorted by time."""
        return None if is_sorted(self.times) else np.argsort(self.times, kind="stable")

    @cached_property
    def _sorted_times(self) -> Ints:
        return self.times if self.time_order is None else self.times.take(self.time_order)

    @cached_property
    def _keys(self) -> NDArray[Any]:
        """As `_row_keys`, but with the rank of the security's maximum time so far in place of the row."""
        if self.time_order is None:
            return self._row_keys
        ranks = np.empty(len(self), self._row_keys.dtype)
        ranks[self.time_order] = np.arange(len(self))
        keys: NDArray[Any] = self._row_keys & -(2**self._row_bits) | ranks.take(self.security_order)
        return np.maximum.accumulate(keys)

    def search_after(self, securities: Ints, times: Ints) -> Ints:
        """Return the index in `security_order` of each security's first print after `times`."""
        keys: Ints = securities << self._row_bits | np.searchsorted(self._sorted_times, times, side="right")
        narrow_keys: NDArray[Any] = keys.clip(max=self._keys.item(-1) + 1).astype(self._keys.dtype)
        indices: Ints = self._keys.searchsorted(narrow_keys)
        return indices

    def find_first_after(self, securities: Ints, times: Ints) -> Ints:
        """Return the row of each security's first print after `times`, or -1."""
        indices = self.search_after(securities, times)
        rows = self.security_order.take(indices, mode="clip")
        return np.where((indices < len(self)) & (self.securities[rows] == securities), rows, -1)

    def find_latest_rows(self, valuation_times: Ints, step_ns: int) -> Ints:
        """Return the sorted rows that are a security's latest price at one of `valuation_times`, at a
        multiple of `step_ns`, or at the tape's end."""
        first, stop = np.searchsorted(valuation_times, self.known_at[[0, -1]])
        stops = np.searchsorted(self.known_at, valuation_times[first:stop], side="right")
        stops = np.sort(np.append(stops, find_step_ends(self.known_at, step_ns)[1]), kind="stable")
        # For each row, the number of rows from it to the end of its period.
        keys = self._row_keys
        distances = stops.astype(keys.dtype).repeat(np.diff(stops, prepend=0))
        distances -= np.arange(len(self), dtype=keys.dtype)
        is_last = np.append(np.diff(keys) >= distances.take(self.security_order[:-1]), True)
        ranks = self._keys.compress(is_last) & 2**self._row_bits - 1
        is_latest = np.zeros(len(self), np.bool_)
        is_latest[ranks if self.time_order is None else self.time_order.take(ranks)] = True
        return np.flatnonzero(is_latest)


class TapeBuilder:
    """Builds the tapes of consecutive batches of a run that begins at `start`, and updates `bar_states`."""

    def __init__(
        self,
        securities: Securities,
        snapshot: ReadSnapshot,
        start: int,
        config: BacktestConfig,
        bar_states: BarStates,
    ) -> None:
        self._securities, self._snapshot, self._start = securities, snapshot, start
        self._config, self._bar_states = config, bar_states

    def build_tapes(self, batch: Batch) -> tuple[Tape, Tape]:
        """Return the prints that can fill an order, and those that can price a position.

        A correction does only the latter, and a retraction neither.
        """
        if (trades := batch.partitions.get(PartitionKey(TRADE))) is not None:
            return self._build_trade_tapes(trades)
        parts = [self._build_bar_columns(*item) for item in batch.partitions.items()]
        order = slice(None) if batch.order is None else batch.order
        columns = {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
        owners, known_at = columns["securities"], columns["known_at"]
        fills = Tape(
            owners, columns["starts"], columns["open"], known_at, columns["volume"], columns["grace"]
        )
        marks = Tape(owners, columns["closes"] - 1, columns["close"], known_at, columns["volume"])
        return fills.take(columns["can_fill"]), marks.take(columns["is_active"])

    def _resolve_securities(self, symbols: Ints, times: Ints, known_at: Ints) -> Ints:
        securities = self._securities
        return securities.apply_remaps(securities.resolve_securities(symbols, times), times, known_at)

    def _build_trade_tapes(self, rows: Rows) -> tuple[Tape, Tape]:
        if "conditions" in rows.arrays or "conditions" in rows.constants:
            codes = rows.to_frame(["source", "conditions"])
            rows = rows.filter(codes.select(CAN_FILL).to_series().to_numpy())
        known_at, ts = rows.get_numpy("available_at"), rows.get_numpy("ts")
        symbols = rows.find_indices("instrument", self._securities.keys).astype(np.int64)
        owners = self._resolve_securities(symbols, ts, known_at)
        # An exchange's clock can run ahead, but no trade is made after it was seen.
        tape = Tape(
            owners, np.minimum(ts, known_at), rows.get_numpy("price"), known_at, _get_sizes(rows, "size")
        )
        if rows.constants.get("revision") == 0 and rows.constants.get("retracted") is False:
            return tape, tape
        is_active = ~rows.get_numpy("retracted")
        return tape.take(is_active & (rows.get_numpy("revision") == 0)), tape.take(is_active)

    def _build_bar_columns(self, partition: PartitionKey, rows: Rows) -> dict[str, NDArray[Any]]:
        timeframe, series = (
            parse_timeframe(partition.timeframe),
            self._bar_states.get_series(partition.timeframe),
        )
        starts, closes = compute_bar_spans(partition, rows, self._snapshot)
        known_at, volumes = rows.get_numpy("available_at"), _get_sizes(rows, "volume")
        symbols = rows.find_indices("instrument", self._securities.keys).astype(np.int64)
        is_active = ~rows.get_numpy("retracted")
        initial = np.flatnonzero(is_active & (rows.get_numpy("revision") == 0))

        tolerance, delays = compute_late_bar_tolerance(timeframe.ns), (known_at - closes)[initial]
        grace = np.zeros(len(rows), np.int64)
        follows_late_bar = series.shift_lateness(symbols[initial], (delays > 0) & (delays <= tolerance))
        follows_late_bar = follows_late_bar | bool(self._config.assume_late_bars)
        # Latency counts from the start of the order's bar, so it may use up the tolerance.
        grace[initial] = follows_late_bar * max(tolerance - -self._config.latency_ns % timeframe.ns, 0)

        is_empty = np.zeros(len(rows), np.bool_)
        is_empty[initial] = self._find_empty_bars(partition.timeframe, symbols[initial], volumes[initial])
        is_empty |= rows.map_strings("source", lambda source: source == SYNTHETIC, np.bool_)
        can_fill = np.zeros(len(rows), np.bool_)
        # A bar without a known start may have opened before any order, so it fills none.
        can_fill[initial] = ((starts < closes) & ~is_empty)[initial]
        return {
            "securities": self._resolve_securities(symbols, np.minimum(starts, closes - 1), known_at),
            "starts": starts,
            "closes": closes,
            "known_at": known_at,
            "open": rows.get_numpy("open"),
            "close": rows.get_numpy("close"),
            "volume": np.where(volumes > 0, volumes, np.nan),
            "grace": grace,
            "can_fill": can_fill,
            "is_active": is_active,
        }

    def _find_empty_bars(self, timeframe: str, symbols: Ints, volumes: Floats) -> Mask:
        """Return a mask of the bars with a volume of 0 in a series that has had volume before."""
        series, is_zero = self._bar_states.get_series(timeframe), volumes == 0
        zero_symbols = np.unique(symbols[is_zero])
        if len(unknown := zero_symbols[~(series.has_volume | series.is_history_read)[zero_symbols]]):
            names = [self._securities.symbols[index] for index in unknown]
            found = find_series_with_volume(self._snapshot, names, timeframe, self._start)
            series.has_volume[unknown], series.is_history_read[unknown] = (
                [name in found for name in names],
                True,
            )
        first_traded = np.where(series.has_volume, -1, len(symbols))
        traded = np.flatnonzero(volumes > 0)
        np.minimum.at(first_traded, symbols[traded], traded)
        series.has_volume[symbols[traded]] = True
        is_empty: Mask = is_zero & (first_traded[symbols] < np.arange(len(symbols)))
        series.has_filling_zero[symbols[is_zero & ~is_empty]] = True
        return is_empty


class BarStates:
    """What earlier bars contribute to the fills of later ones, by timeframe."""

    def __init__(self, symbol_count: int) -> None:
        self._symbol_count, self._series = symbol_count, dict[str, _BarSeries]()

    def copy(self) -> BarStates:
        return deepcopy(self)

    def get_series(self, timeframe: str) -> _BarSeries:
        if timeframe not in self._series:
            self._series[timeframe] = _BarSeries(self._symbol_count)
        return self._series[timeframe]

    def depends_on(self, earlier: BarStates) -> bool:
        """Return whether these bars could have filled otherwise, had they followed those of `earlier`."""
        pairs = ((series, earlier.get_series(timeframe)) for timeframe, series in self._series.items())
        return any(
            (series.has_bar & before.was_late | series.has_filling_zero & before.has_volume).any()
            for series, before in pairs
        )

    def update(self, later: BarStates) -> None:
        for timeframe, after in later._series.items():
            series = self.get_series(timeframe)
            series.was_late[after.has_bar] = after.was_late[after.has_bar]
            series.has_volume |= after.has_volume


class _BarSeries:
    """What the bars of one timeframe have shown so far, by symbol."""

    def __init__(self, symbol_count: int) -> None:
        self.has_bar, self.was_late, self.is_history_read = np.zeros((3, symbol_count), np.bool_)
        self.has_volume, self.has_filling_zero = np.zeros((2, symbol_count), np.bool_)
        """The latter marks the symbols with a bar that can fill although its volume is 0."""

    def shift_lateness(self, symbols: Ints, is_late: Mask) -> Mask:
        """Return for each bar `is_late` of the preceding bar of its symbol."""
        self.has_bar[symbols] = True
        if not (is_late.any() or self.was_late.any()):
            return is_late
        bars = pl.DataFrame({"symbol": symbols, "is_late": is_late, "before": self.was_late[symbols]})
        last = bars.unique("symbol", keep="last")
        self.was_late[last["symbol"].to_numpy()] = last["is_late"].to_numpy()
        return (
            bars.select(pl.col("is_late").shift().over("symbol").fill_null(pl.col("before")))
            .to_series()
            .to_numpy()
        )


def _get_sizes(rows: Rows, name: str) -> Floats:
    """Return the column `name`, with NaN for a null."""
    return rows.get_series(name).to_numpy()
