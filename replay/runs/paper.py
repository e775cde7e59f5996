"""Starts or resumes a run, and keeps its directory current."""

import logging
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import polars as pl

from replay.backtest.broker import Activity, SimulatedBroker
from replay.backtest.output import CURSOR_NAME
from replay.backtest.result import Result
from replay.backtest.summary import format_value
from replay.errors import InputError, LakeError
from replay.lake.holds import add_hold
from replay.runs.checker import DivergenceError, RunChecker
from replay.runs.directory import Manifest, MarkerRecord, Record, RunDirectory
from replay.runs.strategies import StrategyFile
from replay.stream.cursor import Cursor
from replay.stream.markers import CaughtUp, Marker
from replay.stream.scan import format_list
from replay.stream.source import LakeSource
from replay.stream.stream import Stream
from replay.times import EARLIEST, LATEST, parse_duration, to_ns, to_text
lazy from replay.live.kafka.topic import TopicSource

CHECKPOINT_INTERVAL_SECONDS = 2.0
STATUS_INTERVAL_SECONDS = 60.0
QUIET_AFTER = "5s"
_MAX_SHOWN_POSITIONS = 5
_MAX_DEFAULT_POINTS = 2_000
_MAX_CHECKPOINT_TIME_FRACTION = 0.05
"""Writing the results takes longer as a run grows, so the interval grows too."""


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    strategy: StrategyFile
    open_stream: Callable[[], Stream]
    """Called only for a new run."""
    broker_options: dict[str, Any]
    parameters: dict[str, str] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)
    """As in `Manifest`."""
    regular_hours: bool = False
    lake: str | None = None
    kafka: str | None = None
    """Where a resumed run reads. With neither, it reads where it did before."""


def execute_run(request: RunRequest, directory: RunDirectory, show_status: Callable[[str], None]) -> Result:
    """Resume the following run that `directory` holds, or else start a run there."""
    strategy = request.strategy
    parameters = strategy.parse_parameters(request.parameters)
    with directory.acquire_lock():
        manifest = directory.load_manifest()
        if manifest and manifest.follow:
            _validate_same_arguments(manifest, request, directory)
            if manifest.source_hash != strategy.source_hash:
                message = "%s has changed; the run goes on only if it repeats the logged orders"
                logging.getLogger("replay").warning(message, strategy.path.name)
            lake, kafka = request.lake, request.kafka
            location = (lake, kafka) if lake or kafka else (manifest.lake, manifest.kafka)
            stream = manifest.open_stream(*location, timers=strategy.timers, quiet_after=QUIET_AFTER)
            manifest.lake, manifest.kafka = _get_locations(stream)
            manifest.strategy, manifest.source_hash = strategy.target, strategy.source_hash
            show_status(f"resuming {directory} from {to_text(stream.start)}")
        else:
            stream = replace(request.open_stream(), timers=strategy.timers)
            # Invalid options must raise before the directory is bound to them.
            SimulatedBroker(stream, **request.broker_options)
            directory.create_run(manifest := _build_manifest(request, stream))
            stream = manifest.filter_stream(stream)
        if manifest.follow:
            _hold_version(stream, directory)
        try:
            return _PaperRun(stream, manifest, directory, show_status).execute(strategy, parameters)
        except DivergenceError as error:
            raise InputError(
                f"cannot resume {directory}, which is unchanged: {error}. Restore the strategy, or give "
                "another --out"
            ) from error


def _hold_version(stream: Stream, directory: RunDirectory) -> None:
    """Keep a vacuum from deleting what a restart needs, if the lake can be written."""
    if (history := stream.source.history) is None:
        return
    version = stream.source.origin.version
    try:
        add_hold(history.lake.log.storage, version, directory.path.resolve())
    except LakeError as error:
        logging.getLogger("replay").warning(
            "%s. So a vacuum can delete version %d, which this run needs in order to resume, unless it is "
            "given --cursor %s",
            *(error, version, directory.path / CURSOR_NAME),
        )


def _validate_same_arguments(manifest: Manifest, request: RunRequest, directory: RunDirectory) -> None:
    def collect_arguments(
        function: str, flags: Mapping[str, Any], texts: Mapping[str, str]
    ) -> dict[str, Any]:
        return {"the function": function, **flags} | {f"--param {name}": text for name, text in texts.items()}

    stored = collect_arguments(manifest.function_name, manifest.flags, manifest.parameters)
    given = collect_arguments(request.strategy.function_name, request.flags, request.parameters)
    if "--every" in given:
        # A default is not among the flags, and this one has varied.
        stored.setdefault("--every", manifest.broker_options["every"])
    changes = [
        f"{name} was {stored.get(name, 'unset')} and is now {given.get(name, 'unset')}"
        for name in stored | given
        if stored.get(name) != given.get(name)
    ]
    if changes:
        raise InputError(
            f"{directory} holds a paper run with other arguments: {', '.join(changes)}. Repeat them, or give "
            "another --out"
        )


def _get_locations(stream: Stream) -> tuple[str | None, str | None]:
    """Return the lake and the topic that `stream` reads."""
    source = stream.source
    lake = source.history.lake.log.storage.uri if source.history else None
    is_topic = not isinstance(source, LakeSource) and isinstance(source, TopicSource)
    return lake, str(source.address) if is_topic else None  # type: ignore[attr-defined]


def get_complete_until(stream: Stream) -> int:
    """Return the time after which a recorder can still add to the events of `stream`."""
    if stream.follow or stream.source.origin.pinned or not isinstance(stream.source, LakeSource):
        return LATEST
    snapshot = stream.source.snapshot
    return max(snapshot.watermark_ns, snapshot.latest.state.commit_watermark_ns)


def _choose_equity_interval(request: RunRequest, stream: Stream) -> str:
    """Return the shortest interval that gives few enough points, so that a short run has a curve too."""
    trading_start = request.broker_options.get("trading_start")
    start = max(stream.start, to_ns(trading_start) if trading_start else EARLIEST)
    duration_ns = (time.time_ns() if stream.is_endless else stream.end) - start
    # At one minute, an endless run would reach the curve's limit within two years.
    intervals = ("5m", "1h") if stream.is_endless else ("1m", "5m", "1h")
    return next(
        (each for each in intervals if duration_ns <= _MAX_DEFAULT_POINTS * parse_duration(each, "every")),
        "1d",
    )


def _build_manifest(request: RunRequest, stream: Stream) -> Manifest:
    lake, kafka = _get_locations(stream)
    return Manifest(
        strategy=request.strategy.target,
        source_hash=request.strategy.source_hash,
        parameters=request.parameters,
        flags=request.flags,
        broker_options={"every": _choose_equity_interval(request, stream)} | request.broker_options,
        lake=lake,
        kafka=kafka,
        start_cursor=replace(stream).cursor,
        regular_hours=request.regular_hours,
        end=stream.end,
        follow=stream.follow,
        complete_until=get_complete_until(stream),
    )


class _PaperRun(RunChecker):
    """Logs an item's activities once the strategy has had all of it.

    So the log never holds the orders of a step that raised, or of the `finally` blocks after it.
    """

    def __init__(
        self, stream: Stream, manifest: Manifest, directory: RunDirectory, show_status: Callable[[str], None]
    ) -> None:
        cursor, self._log = directory.load_cursor(), directory.open_log()
        super().__init__(stream, manifest.broker_options, self._log, cursor.at if cursor else EARLIEST)
        self._manifest, self._directory, self._show_status = manifest, directory, show_status
        self._pending_records: list[Record] = []
        self._last_result: Result
        self._is_live = self._is_stop_requested = self._is_manifest_saved = False
        self._checkpoint_due = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
        self._status_due, self._shown_counts = 0.0, (0, 0)

    def execute(self, strategy: StrategyFile, parameters: Mapping[str, Any]) -> Result:
        with self._handle_signals():
            has_returned = self.run_strategy(strategy.function, parameters)
        if not has_returned:
            return self._last_result
        if self._processed_until == EARLIEST and self.broker.stream.now == self.broker.stream.start:
            logging.getLogger("replay").warning("%s returned before any event", strategy.function_name)
        self._save_checkpoint(is_finished=True)
        return self._last_result

    @contextmanager
    def _handle_signals(self) -> Iterator[None]:
        """Stop a live run between two items. A second signal, or one during history, stops it at once."""

        def request_stop(*_: object) -> None:
            if self._is_stop_requested or not self._is_live:
                self._is_stopped, self._stop_cause = True, KeyboardInterrupt()
                raise KeyboardInterrupt
            self._is_stop_requested = True

        numbers = (signal.SIGINT, signal.SIGTERM) if self._manifest.follow else ()
        previous_handlers = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def _add_activity(self, activity: Activity) -> None:
        self._pending_records.append(activity)

    def _accept_marker(self, marker: Marker, is_new: bool) -> bool:
        time_text = to_text(marker.available_at)
        if is_caught_up := isinstance(marker, CaughtUp):
            self._is_live, self._checkpoint_due = True, 0.0
            check_text = f"; all {self.matched_count:,} logged records match" * (self._expected is None)
            self._show_status(f"caught up at {time_text}{check_text if self.matched_count else ''}")
        else:
            self._show_status(f"the source is quiet: nothing sealed since {time_text}")
        if is_new:
            name = "caught_up" if is_caught_up else "quiet"
            self._pending_records.append(MarkerRecord(marker.available_at, name))  # type: ignore[arg-type]
        return is_new

    def _complete_item(self) -> None:
        if self._is_stopped:
            self.stop_loop()
        if self._pending_records:
            self._flush_records(is_durable=self._is_live)
        is_stopping = self._is_stop_requested
        is_due = is_stopping or time.monotonic() >= self._checkpoint_due
        if self._manifest.follow and is_due and self.is_log_reproduced:
            self._save_checkpoint(is_finished=False)
            self._show_account()
        elif is_stopping:
            self.stop_loop(KeyboardInterrupt())
        if is_stopping:
            self.stop_loop()

    def _flush_records(self, is_durable: bool) -> None:
        # A changed strategy becomes the run's own when it first adds to the directory.
        if not self._is_manifest_saved:
            self._manifest.is_finished, self._is_manifest_saved = False, True
            self._directory.save_manifest(self._manifest)
        self._log.append_records(self._pending_records, is_durable)
        self._pending_records.clear()

    def _save_checkpoint(self, is_finished: bool) -> None:
        started_at = time.process_time()
        # The log first: the cursor states that it is complete up to the cursor's time.
        self._flush_records(is_durable=True)
        self._directory.save_cursor(self._get_cursor())
        self._last_result = self.broker.get_result()
        self._directory.write_result(self._last_result, self._manifest.heading)
        if is_finished:
            self._manifest.is_finished = True
            self._directory.save_manifest(self._manifest)
        interval = (time.process_time() - started_at) / _MAX_CHECKPOINT_TIME_FRACTION
        self._checkpoint_due = time.monotonic() + max(interval, CHECKPOINT_INTERVAL_SECONDS)

    def _get_cursor(self) -> Cursor:
        """A filtered stream has no cursor, so its run saves one with only the time, and an empty digest."""
        stream, manifest = self.broker.stream, self._manifest
        if manifest.regular_hours:
            return msgspec.structs.replace(manifest.start_cursor, at=stream.now)
        return stream.cursor

    def _show_account(self) -> None:
        result, broker = self._last_result, self.broker
        counts = len(result.fills), len(result.orders)
        if counts == self._shown_counts and time.monotonic() < self._status_due:
            return
        self._shown_counts, self._status_due = counts, time.monotonic() + STATUS_INTERVAL_SECONDS
        amounts = {"equity": broker.equity, "profit": result.summary["profit"], "cash": broker.cash}
        rows = result.positions.filter(pl.col("time") == result.equity["time"].max())
        positions = [
            f"{name} {format_value('quantity', quantity)}"
            for name, quantity in rows.select("instrument", "quantity").iter_rows()
        ]
        fields = [
            result.summary["to"],
            *(f"{name} {value:z,.2f}" for name, value in amounts.items()),
            f"fills {len(result.fills):,}",
            f"open orders {len(broker.get_open_orders()):,}",
            f"positions: {format_list(positions, _MAX_SHOWN_POSITIONS) or 'none'}",
        ]
        self._show_status("  ".join(fields))
