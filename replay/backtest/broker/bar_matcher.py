"""Matches orders against bars, of which only the open, the extremes and the close are known."""

from typing import cast

import numpy as np

from replay.arrays import Ints, Mask, mark_run_starts
from replay.backtest.broker.matchers import (
    BarTimes,
    Match,
    Matcher,
    MatchSettings,
    Print,
    find_first_rows,
    is_marketable,
    is_waiting_for_stop,
    trigger_stop,
)
from replay.backtest.broker.orders import Order
from replay.backtest.rules import compute_late_bar_tolerance
from replay.columnar.rows import Rows
from replay.events import Bar
from replay.kinds import PartitionKey
from replay.read.gaps import SYNTHETIC
from replay.reference.order_expiry import compute_order_timeout
from replay.reference.validity import NEVER
from replay.timeframes import parse_timeframe

_MIN_SHARING_BARS = 200
"""The mean number of bars in an instant from which they share a `BarTimes`."""


class BarMatcher(Matcher[Bar]):
    def __init__(self, partition: PartitionKey, settings: MatchSettings) -> None:
        super().__init__(partition, settings)
        self._timeframe = parse_timeframe(partition.timeframe)
        self.bar_ns, self.timeout_ns = self._timeframe.ns, compute_order_timeout(self._timeframe.ns)
        self._is_intraday, self._min_wait_ns = self._timeframe.is_intraday, 0
        self._tolerance_ns = compute_late_bar_tolerance(self.bar_ns)
        self._first_volumes: dict[str, tuple[int, int]] = {}
        """The `available_at` and `ts` of each instrument's first bar with volume."""

    def prepare_rows(self, rows: Rows) -> Mask:
        is_new = ~rows.map_strings("instrument", self._first_volumes.__contains__, np.bool_)
        if is_new.any():
            first = rows.take(find_first_rows(rows, is_new & (rows.get_series("volume").to_numpy() > 0)))
            times = zip(first.iter_values("available_at"), first.iter_values("ts"), strict=True)
            self._first_volumes.update(zip(first.iter_values("instrument"), times, strict=True))
        return super().prepare_rows(rows)

    def find_shared_times(self, rows: Rows) -> tuple[list[BarTimes], Ints] | None:
        """The last bars of thousands of instruments would not fit in the processor's cache."""
        ts, available_at = rows.get_numpy("ts"), rows.get_numpy("available_at")
        starts = np.flatnonzero(mark_run_starts(ts) | mark_run_starts(available_at))
        if not self._is_intraday or len(starts) * _MIN_SHARING_BARS > len(rows):
            return None
        indices = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))
        is_synthetic = rows.map_strings("source", {SYNTHETIC}.__contains__, np.bool_)
        indices[is_synthetic | (rows.get_series("volume").to_numpy() == 0)] = -1
        return list(map(BarTimes, ts[starts].tolist(), available_at[starts].tolist())), indices

    def get_span(self, bar: Bar) -> tuple[int, int]:
        """Return the start and the close of `bar`."""
        if self._is_intraday:
            return bar.ts, bar.ts + self.bar_ns
        return self.settings.sessions.get_bar_span(bar, self._timeframe)

    def accept_event(self, event: Bar) -> Print[Bar] | None:
        previous = self.latest.get(event.instrument)
        if previous is not None and event.ts <= previous.ts:
            return None
        self.latest[event.instrument] = event
        start = event.ts
        if not self._is_intraday:
            start, close = self.get_span(event)
            # A bar without a known start may have opened before any order.
            if start >= close:
                return None
        return (
            None
            if self._is_empty(event)
            else Print(event, start, self._limit_size(event.volume or None), previous)
        )

    def find_coverage_end(self, instrument: str) -> int:
        return self.get_span(self.latest[instrument])[1] - 1

    def has_print_after(self, instrument: str, time: int) -> bool:
        bar = self.latest.get(instrument)
        if bar is None or self.get_span(bar)[0] <= time:
            return False
        return isinstance(bar, BarTimes) or not self._is_empty(bar)

    def _is_empty(self, bar: Bar) -> bool:
        return bar.source == SYNTHETIC or (bar.volume == 0 and self._has_shown_volume(bar))

    def _has_shown_volume(self, bar: Bar) -> bool:
        position = bar.available_at, bar.ts
        is_shown = self._first_volumes.get(bar.instrument, position) < position
        return is_shown or self.settings.had_volume(bar.instrument, bar.timeframe)

    def _apply_late_bar_rule(self, order: Order, start: int, previous: Bar | None) -> None:
        """Move a submission, cancellation or expiry from just after `start` to it, if `previous` was late."""
        is_submitted = order.origin == "order" and 0 < order.submitted_at - start <= self._tolerance_ns
        is_cancelled = 0 < order.cancel_requested_at - start <= self._tolerance_ns
        is_expiring = order.expires_at is not None and 0 < order.expires_at - start <= self._tolerance_ns
        if not (is_submitted or is_cancelled or is_expiring):
            return
        delay_ns = previous.available_at - self.get_span(previous)[1] if previous else 0
        if self.settings.assumes_late_bars or 0 < delay_ns <= self._tolerance_ns:
            if is_submitted:
                order.arrives_at = start + self.settings.latency_ns
            if is_cancelled:
                order.ends_at = min(order.ends_at, start + self.settings.latency_ns)
            if is_expiring:
                order.ends_at = min(order.ends_at, start)

    def is_eligible(self, order: Order, source: Print[Bar]) -> bool:
        if order.arrives_at > source.time or order.ends_at < NEVER:
            self._apply_late_bar_rule(order, source.time, cast(Bar | None, source.previous))
        return Matcher.is_eligible(self, order, source)

    def find_final_time(self, order: Order) -> int:
        """Return the order's end time or, if a bar can still start before that, when the bar is overdue."""
        if (bar := self.latest.get(order.instrument)) is None:
            return self.get_end_time(order) + self.bar_ns
        next_start = close = self.get_span(bar)[1]
        if not self._is_intraday:
            next_start = self.settings.sessions.find_next_bar_start(bar, close)
        self._apply_late_bar_rule(order, next_start, bar)
        if (end := self.get_end_time(order)) <= max(next_start, order.arrives_at):
            return end
        return end + self.bar_ns + max(bar.available_at - close, 0) + self._tolerance_ns

    def match_order(self, order: Order, source: Print[Bar]) -> Match | None:
        bar, limit = source.event, order.limit_price
        if limit is None and (order.stop_price is None or order.is_triggered):
            return Match(bar.open, False, True)
        side = order.side
        high, low = (bar.high, bar.low) if side > 0 else (bar.low, bar.high)
        if is_stop := is_waiting_for_stop(order):
            stop, sibling = cast(float, order.stop_price), order.sibling
            target = sibling.limit_price if sibling and self.is_eligible(sibling, source) else None
            is_at_open = side * (bar.open - stop) >= 0
            reaches_target = not is_at_open and target is not None and side * (low - target) < 0
            if reaches_target and side * (bar.open - cast(float, target)) <= 0:
                return None
            if not trigger_stop(order, high):
                return None
            if is_marketable(order, price := bar.open if is_at_open else stop):
                return Match(price, is_at_open=is_at_open, is_ambiguous=reaches_target, later_price=bar.close)
            # After a trigger within the bar, only the close is known to have come later.
            low = low if is_at_open else bar.close
        limit = cast(float, limit)
        if side * (low - limit) >= 0:
            return None
        if not is_stop and is_marketable(order, bar.open):
            return Match(bar.open, is_maker=bar.open == limit, is_at_open=True)
        return None if order.time_in_force == "ioc" else Match(limit, is_maker=True, later_price=low)
