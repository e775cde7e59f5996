"""Cuts order matching into shards, by time and by instrument, and merges their results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from replay.arrays import Ints, Mask
from replay.backtest.ledger import MarkSpool
from replay.backtest.matching import FILL_SCHEMA, MatchingContext
from replay.backtest.tapes import BarStates, TapeBuilder
from replay.lake.files import read_footer
from replay.lake.writer import ROW_GROUPS_PER_SLICE, SLICE_ROWS, SLICES_PER_FILE
from replay.scan.selection import InstrumentFilter
from replay.stream.scan import Scan
from replay.stream.shards import ShardExecutor, split_instruments
from replay.times import EARLIEST

MAX_READ_AMPLIFICATION = 1.2
"""Bounds the rows read, relative to one pass: a time slice that spans several windows is read by each."""


class Matches(NamedTuple):
    fills: pl.DataFrame
    """In `FILL_SCHEMA`."""
    marks: list[MarkSpool]
    """Each security's marks are in the order of `known_at`."""


class _ShardResult(NamedTuple):
    matches: Any
    """An item of the argument of `Matcher.merge_results`."""
    marks: MarkSpool
    priced_at: Ints
    bar_states: BarStates


@dataclass(frozen=True)
class _Shard:
    """The securities `is_owned` within the window `scan`, of a run that begins at `run_start`."""

    scan: Scan
    run_start: int
    context: MatchingContext
    requests: Ints
    is_owned: Mask
    bar_states: BarStates

    def run(self) -> _ShardResult:
        context, scan, securities = self.context, self.scan, self.context.securities
        bar_states = self.bar_states.copy()
        builder = TapeBuilder(securities, scan.snapshot, self.run_start, context.config, bar_states)
        window_start = scan.start if scan.start > self.run_start else None
        matcher = context.matcher_type(context, self.requests, self.is_owned, builder, window_start)
        instruments = InstrumentFilter(securities.list_symbols(np.flatnonzero(self.is_owned)), literal=True)
        for batch in replace(scan, selection=replace(scan.selection, instruments=instruments)).iter_batches():
            matcher.process_batch(batch)
        return _ShardResult(matcher.finish(), matcher.marks, matcher.priced_at, bar_states)


def match_orders(
    executor: ShardExecutor, scan: Scan, context: MatchingContext, requests: Ints, selected: Ints
) -> Matches:
    """Fill `requests`, and price the `selected` securities. The result does not depend on `executor`."""
    securities, worker_count = context.securities, executor.max_workers
    components = securities.compute_remap_components()
    is_selected = np.isin(components, components[selected])
    requests = context.matcher_type.prepare_requests(context, requests)
    # An order that closes a fill may be due in a later window, which takes a second pass over the tape.
    has_second_pass = context.config.hold_ns is not None and context.config.fill != "vwap"
    can_cut = worker_count > (2 * ROW_GROUPS_PER_SLICE if has_second_pass else 1)
    windows, group_count = _plan_windows(scan, worker_count) if can_cut else ([scan], 1)
    # A late rename moves open orders, which only a shard that holds all of the time can follow.
    is_remapped = np.isin(components, components[[remap.source for remap in securities.remaps]])
    is_cut = is_selected & ~is_remapped & (len(windows) > 1)

    uncut_count = min(worker_count, ROW_GROUPS_PER_SLICE)
    parts = [_match_windows(executor, [scan], uncut_count, context, requests, is_selected & ~is_cut)]
    opening_context = replace(context, closes_fills=False)
    parts.append(_match_windows(executor, windows, group_count, opening_context, requests, is_cut))
    if has_second_pass and len(fills := parts[-1].fills):
        closings = context.build_closing_requests(*fills.select("order", "security", "time").to_numpy().T)
        closings = closings.take(np.argsort(closings[2], kind="stable"), axis=1)
        closed = _match_windows(executor, windows, group_count, opening_context, closings, is_cut)
        parts.append(closed._replace(marks=[]))
    return Matches(pl.concat(part.fills for part in parts), [marks for part in parts for marks in part.marks])


def _plan_windows(scan: Scan, worker_count: int) -> tuple[list[Scan], int]:
    """Return consecutive windows with about equal rows, and the number of shards for each."""
    extents = [(file.last_at, file.first_at, file.row_count) for file in scan.files]
    if len(extents) < SLICES_PER_FILE * worker_count:
        footers = (read_footer(scan.snapshot.base.storage, file.path) for file in scan.files)
        extents = [
            (each.last_at, each.first_at, sum(group.row_count for group in each.row_groups))
            for each in chain.from_iterable(footer.index.slices for footer in footers)
            if each.last_at > scan.start and each.first_at <= scan.end
        ]
    lasts, firsts, row_counts = np.array(sorted(extents), np.int64).reshape(-1, 3).T
    total_rows, count = max(int(row_counts.sum()), 1), worker_count
    while True:
        indices = (np.cumsum(row_counts) - row_counts // 2) * count // total_rows
        cuts = np.unique(lasts[:-1][(np.diff(indices) > 0) & (lasts[:-1] < scan.end)])
        read_counts = 1 + cuts.searchsorted(lasts) - cuts.searchsorted(firsts)
        if row_counts @ read_counts <= MAX_READ_AMPLIFICATION * total_rows:
            break
        count = count * 3 // 4
    bounds = [scan.start, *cuts.tolist(), scan.end]
    windows = [replace(scan, start=start, end=end) for start, end in pairwise(bounds)]
    # Shards of one window share the row groups at their edges, so a small window stays whole.
    max_groups = min(worker_count // len(windows), total_rows // len(windows) // SLICE_ROWS)
    return windows, min(max(max_groups, 1), ROW_GROUPS_PER_SLICE)


def _build_shards(
    window: Scan, run_start: int, context: MatchingContext, requests: Ints, is_selected: Mask, count: int
) -> Iterator[_Shard]:
    """Yield at most `count` shards by instrument. Securities that a late rename links share one."""
    securities = context.securities
    components, offset = securities.compute_remap_components(), 0
    for group in split_instruments(window, securities.symbols, count):
        is_owned = is_selected & (components >= offset) & (components < offset + len(group))
        offset += len(group)
        owned = requests if (mask := is_owned[requests[1]]).all() else requests.compress(mask, axis=1)
        if is_owned.any():
            yield _Shard(window, run_start, context, owned, is_owned, BarStates(len(securities.symbols)))


def _match_windows(
    executor: ShardExecutor,
    windows: Sequence[Scan],
    group_count: int,
    context: MatchingContext,
    requests: Ints,
    is_selected: Mask,
) -> Matches:
    """Run every shard as if no event preceded it, then correct for the state that earlier windows leave."""
    if not is_selected.any():
        return Matches(FILL_SCHEMA.to_frame(), [])
    shards: list[_Shard] = []
    for window in windows:
        earliest = context.matcher_type.find_earliest_request_time(context, window)
        first = 0 if window is windows[0] else requests[2].searchsorted(earliest)
        stop = None if window is windows[-1] else requests[2].searchsorted(window.end)
        shards += _build_shards(
            window, windows[0].start, context, requests[:, first:stop], is_selected, group_count
        )
    results = executor.run(shards)

    bar_states, repeats = BarStates(len(context.securities.symbols)), {}
    for index, (shard, result) in enumerate(zip(shards, results, strict=True)):
        if result.bar_states.depends_on(bar_states):
            repeats[index] = replace(shard, bar_states=bar_states.copy())
        bar_states.update(result.bar_states)
    for index, repeated in zip(repeats, executor.run(list(repeats.values())), strict=True):
        results[index] = repeated

    # A late print is no mark if an earlier window had a later price.
    priced_at = np.full(len(is_selected), EARLIEST)
    for shard, result in zip(shards, results, strict=True):
        result.marks.min_times = priced_at if shard.scan is not windows[0] else None
        priced_at = np.maximum(priced_at, result.priced_at)
    fills = context.matcher_type.merge_results(context, [result.matches for result in results])
    return Matches(fills, [result.marks for result in results])
