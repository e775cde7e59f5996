"""Repeats a run from its start, and checks each order and fill against the run's log."""

from collections import deque
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NoReturn

import msgspec

from replay.backtest.broker import Activity, SimulatedBroker
from replay.columnar.batch import Batch
from replay.errors import ReplayError
from replay.runs.directory import OrderLog
from replay.runs.strategies import Strategy, call_strategy
from replay.stream.markers import CaughtUp, Items, Marker, Quiet
from replay.stream.query import StreamQuery
from replay.stream.stream import Stream
from replay.times import EARLIEST, LATEST, to_text


class DivergenceError(ReplayError):
    """A repeated run differs from its log."""

    def __init__(self, matched_count: int, logged: Activity | None, repeated: Activity | None) -> None:
        self.time = min(activity.available_at for activity in (logged, repeated) if activity)
        super().__init__(
            f"the run differs at {to_text(self.time)}, after {matched_count:,} equal records: the log has "
            f"{format_record(logged)}, and the repeated run has {format_record(repeated)}"
        )


def format_record(record: Any) -> str:
    """Return an activity or an event as text, without its unset fields."""
    if record is None:
        return "nothing more"
    fields = ", ".join(
        f"{name}={to_text(value) if name in ('available_at', 'ts', 'expires_at') else value}"
        for name, value in msgspec.structs.asdict(record).items()
        if value is not None and value is not False
    )
    return f"{record.kind}({fields})"


class _LoopStopped(BaseException):
    """Unwinds the strategy. It is no `Exception`, so that the strategy's handlers let it pass."""


class RunChecker:
    """Drives one strategy. Subclasses decide what happens beyond the end of the log.

    The log has every activity before `logged_until`. Activities after `compare_until` are not compared.
    """

    def __init__(
        self,
        stream: Stream,
        broker_options: Mapping[str, Any],
        log: OrderLog,
        logged_until: int,
        compare_until: int = LATEST,
    ) -> None:
        self.broker = _ObservedBroker(stream, **broker_options)
        self.broker.checker = self
        self.broker.add_listener(self._check_activity)
        self.matched_count = 0
        self._logged_until, self._compare_until = min(logged_until, compare_until), compare_until
        self._activities = (each for each in log.iter_activities() if each.available_at <= compare_until)
        self._expected = next(self._activities, None)
        self._markers = deque(log.markers)
        self._has_logged_caught_up = any(isinstance(marker, CaughtUp) for marker in log.markers)
        self._processed_until = EARLIEST
        self._is_stopped = False
        self._stop_cause: BaseException | None = None

    @property
    def is_log_reproduced(self) -> bool:
        return self._expected is None and not self._markers and self._processed_until >= self._logged_until

    def run_strategy(self, strategy: Strategy, parameters: Mapping[str, Any]) -> bool:
        """Return whether `strategy` returned, as opposed to being stopped by `stop_loop`."""
        try:
            call_strategy(strategy, self.broker, parameters)
        except BaseException:
            # The strategy may wrap `_LoopStopped`, or fail while it unwinds.
            if not self._is_stopped:
                raise
        if self._stop_cause:
            raise self._stop_cause
        if not self._is_stopped and self._expected:
            raise DivergenceError(self.matched_count, self._expected, None)
        return not self._is_stopped

    def stop_loop(self, cause: BaseException | None = None) -> NoReturn:
        """Unwind the strategy, ignoring its later orders. `run_strategy` then raises `cause`."""
        if not self._is_stopped:
            self._is_stopped, self._stop_cause = True, cause
        raise _LoopStopped

    def _check_activity(self, activity: Activity) -> None:
        if self._is_stopped or activity.available_at > self._compare_until:
            return
        if self._expected is None and activity.available_at >= self._logged_until:
            self._add_activity(activity)
        elif activity == self._expected:
            self._expected, self.matched_count = next(self._activities, None), self.matched_count + 1
        else:
            self.stop_loop(DivergenceError(self.matched_count, self._expected, activity))

    def read_stream(self, query: StreamQuery) -> Items:
        """Yield the items of `query`, and check the log after the strategy has had each."""
        try:
            with closing(query.iter_items()) as items:
                for item in self._replace_markers(items):
                    yield item
                    self._processed_until = item.until if isinstance(item, Batch) else item.available_at
                    if self._expected and self._expected.available_at < self._processed_until:
                        raise DivergenceError(self.matched_count, self._expected, None)
                    self._complete_item()
        except (ReplayError, OSError) as error:
            self.stop_loop(error)

    def _replace_markers(self, items: Items) -> Items:
        """Put `CaughtUp` and `Quiet` where the log has them: after the events and timers of their time."""
        markers = self._markers
        for item in items:
            if isinstance(item, CaughtUp | Quiet):
                while markers and markers[0].available_at <= item.available_at:
                    yield markers.popleft()
                is_new = not markers and not (isinstance(item, CaughtUp) and self._has_logged_caught_up)
                if self._accept_marker(item, is_new):
                    yield item
                continue
            until = item.until if isinstance(item, Batch) else item.available_at
            while markers and (time := markers[0].available_at) < until:
                if isinstance(item, Batch):
                    yield item.slice_window(EARLIEST - 1, time)
                    item = item.slice_window(time, until)
                yield markers.popleft()
            yield item

    def _add_activity(self, activity: Activity) -> None:
        """Handle an activity beyond the end of the log."""

    def _accept_marker(self, marker: Marker, is_new: bool) -> bool:
        """Return whether to deliver the source's own `marker`. It `is_new` if the log does not cover it."""
        return False

    def _complete_item(self) -> None:
        """Act between two items, when the strategy has had all the events up to `_processed_until`."""


class _ObservedBroker(SimulatedBroker):
    checker: RunChecker

    def _read_stream(self, query: StreamQuery) -> Items:
        return self.checker.read_stream(query)
