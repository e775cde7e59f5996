"""The built-in checks that evaluate a bar against its own series, vectorized over many segments."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np

from ingest.derive.segments import AsOfSegments, RevisionTimeline
from replay.arrays import Floats, Ints, Mask
from replay.calendars import Calendar
from replay.lake.state import Thresholds
from replay.timeframes import Timeframe


@dataclass
class CheckInput:
    """The bars of `segments`. No result may depend on a bar in another segment."""

    timeline: RevisionTimeline
    segments: AsOfSegments
    calendar: Calendar
    timeframe: Timeframe
    thresholds: Thresholds
    split_ratios: Floats | None
    """The product of the known splits since the previous close. NaN on the first bar of another company."""

    def __getitem__(self, name: str) -> Floats:
        """Return a numeric column, with NaN for null."""
        rows = self.timeline.rows
        values = rows.get_series(name).to_numpy() if rows.get_array(name).null_count else rows.get_numpy(name)
        return self.segments.take(values)

    @cached_property
    def ts(self) -> Ints:
        return self.segments.take(self.timeline.ts)

    @cached_property
    def close(self) -> Floats:
        return self["close"]

    @cached_property
    def segment_position(self) -> Ints:
        """Return the number of bars that precede each bar in its segment."""
        return np.arange(len(self.ts)) - np.repeat(self.segments.offsets[:-1], np.diff(self.segments.offsets))

    @cached_property
    def position(self) -> Ints:
        """Return the number of bars of the same company that precede each bar in its segment."""
        if self.split_ratios is None or not (is_reassigned := np.isnan(self.split_ratios)).any():
            return self.segment_position
        indices = np.arange(len(self.ts))
        return np.minimum(self.segment_position, indices - np.maximum.accumulate(indices * is_reassigned))

    @cached_property
    def evaluated(self) -> Mask:
        """Return a mask of the bars to evaluate. The others are their context."""
        segments, spans, sizes = self.segments, self.timeline.spans, np.diff(self.segments.offsets)
        is_inside: Mask = self.ts >= np.repeat(spans.first_ts[segments.series], sizes)
        is_inside &= self.ts <= np.repeat(spans.last_ts[segments.series], sizes)
        return is_inside if segments.evaluated is None else is_inside & segments.evaluated

    @cached_property
    def after_gap(self) -> Mask:
        # Calendar lookups are slow, so only the intervals adjacent to an evaluated bar are looked up.
        indices = np.flatnonzero((self.evaluated | np.roll(self.evaluated, 1)) & (self.position > 0))
        gaps = np.zeros(len(self.ts), np.bool_)
        gaps[indices] = self.calendar.is_gap(self.ts[indices - 1], self.ts[indices], self.timeframe)
        return gaps

    @cached_property
    def returns(self) -> Floats:
        """Return log returns: NaN for a company's first bar, infinite where the logarithm is undefined."""
        adjusted = self.close if self.split_ratios is None else self.close * self.split_ratios
        previous = np.roll(self.close, 1)
        with np.errstate(all="ignore"):
            returns: Floats = np.log(adjusted / previous)
        undefined = np.flatnonzero(np.isnan(returns))
        returns[undefined] = np.where(adjusted[undefined] == previous[undefined], 0, np.inf)
        returns[self.position == 0] = np.nan
        return returns

    @cached_property
    def _windows(self) -> tuple[Floats, Floats, Ints]:
        """Return each squared return, and the sum and the count of those in the preceding window."""
        squares = self.returns * self.returns
        is_finite = np.isfinite(squares)
        window_start = np.arange(len(squares)) - np.minimum(self.position, self.thresholds.window)

        def sum_windows(values: Ints | Mask) -> Ints:
            # Integer totals may overflow, but their differences are still exact.
            totals = np.zeros(len(values) + 1, np.int64)
            np.cumsum(values, out=totals[1:])
            return totals[:-1] - totals.take(window_start)

        # Summed in fixed point to 2**-72, so that a window's sum does not depend on what precedes it.
        scaled = np.where(is_finite, squares, 0.0) * 2.0**26
        high = scaled.astype(np.int64)
        low = ((scaled - high) * 2.0**46).astype(np.int64)
        return squares, sum_windows(high) * 2.0**-26 + sum_windows(low) * 2.0**-72, sum_windows(is_finite)

    @cached_property
    def outliers(self) -> Mask:
        squares, total, count = self._windows
        with np.errstate(invalid="ignore"):
            is_extreme: Mask = squares * count > self.thresholds.outlier_sigmas**2 * total
        return is_extreme & (count >= self.thresholds.min_returns) & (total > 0)

    @cached_property
    def possible_outliers(self) -> Mask:
        """Return the outlier candidates. Earlier returns can only increase a window's sum."""
        squares, total, _ = self._windows
        return squares * self.thresholds.window > self.thresholds.outlier_sigmas**2 * total


@dataclass(frozen=True)
class CheckRule:
    """One condition under which a check flags bars."""

    check: str
    predicate: Callable[[CheckInput], Mask]
    columns: tuple[str, ...]
    """The value columns that `predicate` reads."""
    lookback: int = 0
    """The number of earlier bars that it reads."""
    lookahead: int = 0
    """The number of later bars that it reads. No bar is flagged until they are available."""
    lag: int = 0
    """The minimum number of bar lengths between a bar's close and its flag."""
    prefilter: Callable[[CheckInput], Mask] | None = None
    """Selects the bars that earlier history could get flagged. Only their series load the full `lookback`."""


def _find_invalid(bars: CheckInput) -> Mask:
    opens, high, low = bars["open"], bars["high"], bars["low"]
    return (high < opens) | (high < bars.close) | (low > opens) | (low > bars.close) | (bars["volume"] < 0)


def _find_bad_prints(bars: CheckInput) -> Mask:
    flagged, ratios, thresholds = np.zeros(len(bars.ts), np.bool_), bars.split_ratios, bars.thresholds
    indices = np.flatnonzero((bars.outliers & bars.evaluated)[:-1])
    if len(indices):
        splits = 1.0 if ratios is None else ratios[indices] * ratios[indices + 1]
        with np.errstate(all="ignore"):
            net_returns = np.abs(np.log(bars.close[indices + 1] * splits / bars.close[indices - 1]))
        volume = bars["volume"]
        is_reversed = net_returns < thresholds.bad_print_reversal * np.abs(bars.returns[indices])
        for index in indices[is_reversed].tolist():
            window = volume[index - min(bars.position[index], thresholds.window) : index]
            window = window[~np.isnan(window)]
            flagged[index] = len(window) and volume[index] < thresholds.bad_print_volume * np.median(window)
    return flagged


def _find_stale(bars: CheckInput) -> Mask:
    # Zero counts, since vendors go on with flat bars without volume after a delisting.
    has_volume = bars["volume"] >= 0
    is_repeated = (bars.close == np.roll(bars.close, 1)) & has_volume & np.roll(has_volume, 1)
    indices = np.flatnonzero(is_repeated & (bars.position > 0))
    distance = bars.thresholds.stale_bars - 2
    flagged = np.zeros(len(has_volume), np.bool_)
    flagged[indices[distance:]] = indices[distance:] - indices[: max(len(indices) - distance, 0)] == distance
    return flagged


def _find_stale_candidates(bars: CheckInput) -> Mask:
    """Return the bars that have their segment's first close, as only their run can start before it."""
    is_equal: Mask = bars.close == bars.close.take(np.arange(len(bars.ts)) - bars.position)
    return is_equal


def build_default_rules(thresholds: Thresholds) -> list[CheckRule]:
    window, prefilter, columns = thresholds.window + 1, attrgetter("possible_outliers"), ("close", "volume")
    return [
        CheckRule("invalid", _find_invalid, ("open", "high", "low", *columns)),
        CheckRule("gap", attrgetter("after_gap"), (), lookback=1),
        CheckRule("gap", lambda bars: np.roll(bars.after_gap, -1), (), lookahead=1),
        CheckRule("outlier", attrgetter("outliers"), ("close",), lookback=window, prefilter=prefilter),
        CheckRule("bad_print", _find_bad_prints, columns, window, lookahead=1, lag=2, prefilter=prefilter),
        CheckRule("stale", _find_stale, columns, thresholds.stale_bars, prefilter=_find_stale_candidates),
    ]
