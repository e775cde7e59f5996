"""Repeats a run without writing to it, and finds the version of the lake that changed its input."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import msgspec

from replay.api import Lake
from replay.backtest.output import MANIFEST_NAME
from replay.columnar.digest import Digest
from replay.errors import InputError, ReplayError
from replay.runs.checker import DivergenceError, RunChecker, format_record
from replay.runs.directory import Manifest, RunDirectory
from replay.runs.paper import get_complete_until
from replay.runs.strategies import StrategyError, StrategyFile
from replay.scan.selection import Selection
from replay.stream.cursor import Cursor
from replay.stream.diff import Difference, diff
from replay.stream.markers import CaughtUp, Marker
from replay.stream.stream import Stream
from replay.times import EARLIEST, LATEST, to_text


class Verification(NamedTuple):
    is_reproduced: bool
    messages: list[str]


class _Verifier(RunChecker):
    """Stops where the logged run was stopped, and never waits for the recorder."""

    def _accept_marker(self, marker: Marker, is_new: bool) -> bool:
        if isinstance(marker, CaughtUp) and marker.available_at < self.broker.stream.end:
            if self._expected:
                self.stop_loop(DivergenceError(self.matched_count, self._expected, None))
            self.stop_loop()
        return False

    def _complete_item(self) -> None:
        if self.is_log_reproduced:
            self.stop_loop()

    def verify(self, strategy: StrategyFile, manifest: Manifest) -> None:
        try:
            self.run_strategy(strategy.function, strategy.parse_parameters(manifest.parameters))
        except StrategyError:
            # The logged run may have ended with this very exception.
            if self._expected or self.broker.stream.now < self._logged_until:
                raise


def verify_run(
    directory: RunDirectory, *, lake: str | None = None, target: str | None = None, latest: bool = False
) -> Verification:
    """Repeat the run in `directory`, on `lake` or else on its own source, with its strategy or `target`."""
    if (manifest := directory.load_manifest()) is None:
        raise InputError(f"{directory} has no {MANIFEST_NAME}: give the --out of a `replay run`")
    if not (manifest.follow or manifest.is_finished):
        raise InputError(f"the run in {directory} has not finished, so it has no result to verify")
    # The cursor first, as the run may be going on: the log must be complete up to the cursor's time.
    cursor, log = directory.load_cursor() or manifest.start_cursor, directory.open_log()
    strategy = StrategyFile.load(target or manifest.strategy)
    lake, kafka = (lake, None) if lake or latest else (None, manifest.kafka)
    lake, original_cursor = lake or manifest.lake, manifest.start_cursor
    if latest:
        if lake is None:
            raise InputError("the run read only a topic, so --latest needs --lake")
        manifest.start_cursor = msgspec.structs.replace(original_cursor, version=Lake(lake).version)
    stream = manifest.open_stream(lake, kafka, timers=strategy.timers)

    messages, compare_until = [], LATEST
    if manifest.complete_until < min(get_complete_until(stream), stream.end):
        compare_until = manifest.complete_until
        messages.append(f"compared up to {to_text(compare_until)}, where the lake ended during the run")
    logged_until = LATEST if manifest.is_finished else cursor.at
    verifier = _Verifier(stream, manifest.broker_options, log, logged_until, compare_until)
    divergence = None
    try:
        verifier.verify(strategy, manifest)
    except DivergenceError as error:
        divergence = error

    if latest and lake:
        end = min(stream.end if manifest.is_finished and not stream.is_endless else cursor.at, compare_until)
        input_change = _find_input_change(Lake(lake), original_cursor, end, divergence)
        messages.append(input_change or "no later version of the lake changes the run's input")
        is_input_equal = input_change is None
    else:
        digest = reduce(Digest.with_batch, stream.iter_first(cursor.count), Digest())
        if not (is_input_equal := digest == cursor.digest):
            messages.append(f"the events differ: the run's digest is {cursor.digest}, and now it is {digest}")
    if divergence is None:
        count = verifier.matched_count
        conclusion = f"all {count:,} logged orders, cancellations, fills and updates are reproduced"
        return Verification(latest or is_input_equal, [*messages, conclusion])
    is_same_file = strategy.source_hash == manifest.source_hash
    if not is_same_file and strategy.target == manifest.strategy:
        messages.append(f"{strategy.path} has changed since the run")
    elif not is_same_file or strategy.function_name != manifest.function_name:
        messages.append(f"the run's own strategy is {manifest.strategy}")
    elif is_input_equal:
        messages.append(
            "the input and the strategy's file are the same: does it use the wall clock, an unseeded "
            "generator, the order of a set, or another file?"
        )
    return Verification(False, [str(divergence), *messages])


def _find_input_change(
    lake: Lake, start_cursor: Cursor, end: int, divergence: DivergenceError | None
) -> str | None:
    """Describe the first event up to `end` that differs since the run's version, and what committed it."""

    def open_stream(version: int, selection: Selection, start: int, until: int) -> Stream:
        stream = lake.reproduce(msgspec.structs.replace(start_cursor, version=version))
        return replace(stream, selection=selection, start=start, end=max(until, start))

    def find_difference(version: int, *scope: *tuple[Selection, int, int]) -> Difference | None:
        return diff(open_stream(start_cursor.version, *scope), open_stream(version, *scope))

    versions = range(start_cursor.version + 1, lake.version + 1)
    for selection, start, until in _iter_scopes(start_cursor, end, divergence) if versions else ():
        if (difference := find_difference(versions[-1], selection, start, until)) is None:
            continue
        time = min(event.available_at for event in (difference.left, difference.right) if event)
        scope = selection, max(start, time - 1), time
        try:
            index = bisect_left(versions, True, key=lambda each: bool(find_difference(each, *scope)))
            commit = lake.versions().filter(version=versions[index]).row(0, named=True)
            committed_at = f"{commit['committed_at']:%Y-%m-%dT%H:%M:%SZ}"
            cause = f"version {versions[index]} ({commit['action']}, committed at {committed_at})"
        except ReplayError:
            cause = f"a version after {start_cursor.version}, of which a vacuum has deleted some,"
        left, right = (
            format_record(event) if event and event.available_at == time else "no such event"
            for event in (difference.left, difference.right)
        )
        change = f"the run had {left}, and the lake has {right}"
        return f"{cause} first changed the input, at {to_text(time)}: {change}"
    return None


def _iter_scopes(
    start_cursor: Cursor, end: int, divergence: DivergenceError | None
) -> Iterator[tuple[Selection, int, int]]:
    """Yield the selections and windows to compare, narrowest first.

    The broker and the strategy's reads also use events outside the stream, which may explain a divergence.
    """
    selection = Selection.from_filters(**start_cursor.filters)
    if divergence is None:
        yield selection, start_cursor.start, end
        return
    yield selection, start_cursor.start, divergence.time
    yield Selection(instruments=selection.instruments), EARLIEST, divergence.time
    yield Selection(), EARLIEST, divergence.time
