"""Loads the bars that a change affects, in chunks of bounded size."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ingest.transaction.history import filter_vendor_rows
from ingest.transaction.matching import concat_rows
from ingest.transaction.spans import Spans, sort_by_series
from ingest.transaction.transaction import Transaction
from replay.arrays import Floats, Ints, Mask, mark_run_starts
from replay.calendars import Calendar, resolve_calendar
from replay.columnar.rows import Rows
from replay.kinds import PartitionKey
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST, LATEST

MAX_CHUNK_ROWS = 1_250_000

_GROWTH_FACTOR = 4
_REVISION_COLUMNS = ("available_at", "revision", "retracted", "source")


def group_spans_by_calendar(transaction: Transaction, spans: Spans) -> Iterator[tuple[Calendar, Spans]]:
    masks: dict[Calendar, Mask] = {}
    for venue, venue_slice in spans.iter_venue_slices():
        calendar = resolve_calendar(venue, transaction.settings.calendars)
        masks.setdefault(calendar, np.zeros(len(spans), np.bool_))[venue_slice] = True
    return ((calendar, spans.filter(mask)) for calendar, mask in masks.items())


def estimate_row_count(transaction: Transaction, partitions: Sequence[PartitionKey], spans: Spans) -> int:
    """Return an upper bound on the rows that a load of `spans` decodes. Only a large one is refined."""
    files = (file for key in partitions for file in transaction.files.get(key, ()))
    if (row_count := sum(file.row_count for file in filter(spans.overlaps_ts, files))) <= MAX_CHUNK_ROWS:
        return row_count
    slices = (groups for key in partitions for _, groups in transaction.iter_row_groups(key, spans))
    return sum(group.row_count for groups in slices for group in groups)


def split_into_chunks(
    transaction: Transaction,
    partitions: Sequence[PartitionKey],
    spans: Spans,
    min_width_ns: int,
    keep_instruments: bool = False,
) -> Iterator[Spans]:
    """Split `spans` by `ts` down to `min_width_ns`, and then by instrument unless `keep_instruments`."""
    if not len(spans):
        return
    first_ts, last_ts = spans.bounds
    row_count = estimate_row_count(transaction, partitions, spans.widen(min_width_ns // 2))
    if row_count > MAX_CHUNK_ROWS and last_ts - first_ts > 2 * min_width_ns:
        middle_ts = (first_ts + last_ts) // 2
        for start, end in ((first_ts, middle_ts), (middle_ts + 1, last_ts)):
            # No bar is available before its `ts`.
            since = np.where(spans.first_ts < start, np.maximum(spans.since, start), spans.since)
            half = replace(spans, since=since).clip_bounds(start, end)
            yield from split_into_chunks(transaction, partitions, half, min_width_ns, keep_instruments)
        return
    chunk_count = 1 if keep_instruments else -(-row_count // MAX_CHUNK_ROWS)
    chunk_ids = np.arange(len(spans)) * chunk_count // len(spans)
    for chunk_id in np.unique(chunk_ids):
        yield spans.filter(chunk_ids == chunk_id)
        transaction.flush(force=False)


def load_vendor_rows(
    transaction: Transaction,
    partition: PartitionKey,
    spans: Spans,
    value_columns: Collection[str] | None = None,
) -> Rows:
    """Return every revision within `spans` that is not constructed, ordered by series."""
    columns = None if value_columns is None else [*_REVISION_COLUMNS, *value_columns]
    return sort_by_series(filter_vendor_rows(transaction.load_rows(partition, spans, columns=columns)))


class BarContext(NamedTuple):
    rows: Rows
    affected: Spans
    """The bars whose derived events the change can alter."""
    start_ts: Ints
    """The `ts` from which each series was read, or EARLIEST if that includes its first bar."""


def load_context(
    transaction: Transaction,
    partition: PartitionKey,
    spans: Spans,
    bars_before: int,
    bars_after: int,
    history_bars: int = 0,
    history_ns: Floats | int = 0,
    value_columns: Collection[str] = (),
) -> BarContext:
    """Load the bars that a change in `spans` affects, if a rule reads `bars_before` and `bars_after` a bar.

    The result includes all the later bars that the rule needs, and earlier ones for at least `history_bars`
    and `history_ns`. Only bars that were never retracted, and are available by `spans.since`, are counted.
    """
    stored, bar_ns = get_stored_spans(transaction, partition, spans), parse_timeframe(partition.timeframe).ns
    margins_ns = np.empty((2, len(spans)))
    margins_ns[0] = np.maximum(history_ns, (history_bars + bars_after + 1.0) * bar_ns)
    margins_ns[1] = (bars_before + bars_after + 1.0) * bar_ns
    pending = np.ones(len(spans), np.bool_)
    affected_bounds, start_ts = np.empty((2, len(spans)), np.int64), np.empty(len(spans), np.int64)
    parts = []
    while pending.any():
        part = spans.filter(pending)
        first_ts = _shift_clamped(part.first_ts, -margins_ns[0, pending])
        last_ts = _shift_clamped(part.last_ts, margins_ns[1, pending])
        rows = load_vendor_rows(transaction, partition, part.with_bounds(first_ts, last_ts), value_columns)
        series = part.find_row_indices(rows)
        needed, affected = _compute_context_spans(rows, series, part, bars_before, bars_after, history_bars)
        first_ts[first_ts <= stored.first_ts[pending]] = EARLIEST
        start_ts[pending], affected_bounds[:, pending] = first_ts, (affected.first_ts, affected.last_ts)
        needs_later = (needed.last_ts > last_ts) & (last_ts < stored.last_ts[pending])
        is_short = np.array([needed.first_ts < first_ts, needs_later])
        is_complete = ~is_short.any(axis=0)
        parts.append(rows if is_complete.all() else rows.filter(is_complete.take(series)))
        margins_ns[:, pending] *= np.where(is_short, _GROWTH_FACTOR, 1)
        pending[pending] = ~is_complete
    rows = parts[0] if len(parts) == 1 else sort_by_series(concat_rows(parts))
    return BarContext(rows, spans.with_bounds(*affected_bounds), start_ts)


def extend_context(
    transaction: Transaction,
    partition: PartitionKey,
    context: BarContext,
    selected: Mask,
    min_extension_ns: float,
    value_columns: Collection[str],
) -> BarContext:
    """Return the `selected` series with their lookback doubled, or extended by `min_extension_ns` if more."""
    affected, end_ts = context.affected.filter(selected), context.start_ts[selected]
    extension_ns = np.maximum(affected.first_ts - end_ts.astype(np.float64), min_extension_ns)
    extension = affected.with_bounds(start_ts := _shift_clamped(end_ts, -extension_ns), end_ts - 1)
    earlier = load_vendor_rows(transaction, partition, extension, value_columns)
    loaded = context.rows.select({"instrument", "ts", *_REVISION_COLUMNS, *value_columns})
    loaded = loaded.filter(selected.take(context.affected.find_row_indices(loaded)))
    stored = get_stored_spans(transaction, partition, affected)
    start_ts = np.where(start_ts <= stored.first_ts, EARLIEST, start_ts)
    return BarContext(sort_by_series(concat_rows([earlier, loaded])), affected, start_ts)


def get_stored_spans(transaction: Transaction, partition: PartitionKey, spans: Spans) -> Spans:
    """Return the stored bounds of each series in `spans`. A missing series has `first_ts` > `last_ts`."""
    return transaction.get_series_spans(partition).align_to(spans)


def _shift_clamped(ts: Ints, offset_ns: Floats) -> Ints:
    """Return `ts + offset_ns`, clamped to [EARLIEST, LATEST]."""
    step = np.clip(offset_ns, -(2.0**62), 2.0**62).astype(np.int64)
    shifted: Ints = np.clip(ts, EARLIEST - np.minimum(step, 0), LATEST - np.maximum(step, 0)) + step
    return shifted


def _compute_context_spans(
    rows: Rows, series: Ints, spans: Spans, bars_before: int, bars_after: int, history_bars: int
) -> tuple[Spans, Spans]:
    """Return the spans to load and the affected spans. Each is unbounded where `rows` has too few bars."""
    ts, available_at, retracted = map(rows.get_numpy, ("ts", "available_at", "retracted"))
    is_counted = mark_run_starts(series, ts)
    if retracted.any():
        is_counted[is_counted] = ~np.logical_or.reduceat(retracted, np.flatnonzero(is_counted))
    if not is_counted.all():
        series, ts, available_at = series[is_counted], ts[is_counted], available_at[is_counted]
    is_known = available_at <= spans.since.take(series)
    is_earlier = is_known & (ts < spans.first_ts.take(series))
    earlier_offsets = np.searchsorted(series[is_earlier], np.arange(len(spans) + 1))
    earlier_ts = np.append(ts[is_earlier], EARLIEST)

    def step_back(bar_count: int) -> Ints:
        indices = earlier_offsets[1:] - bar_count
        indices[indices < earlier_offsets[:-1]] = -1
        return earlier_ts.take(indices) if bar_count else spans.first_ts

    def step_forward(start_ts: Ints, bar_count: int) -> Ints:
        # A late bar counts from its `available_at`: until then, no bar after that time existed either.
        later = np.flatnonzero(ts > start_ts.take(series))
        times = np.where(is_known.take(later), ts.take(later), available_at.take(later))
        times = np.append(times[np.lexsort([times, series[later]])], LATEST)
        offsets = np.searchsorted(series[later], np.arange(len(spans) + 1))
        indices = offsets[:-1] + bar_count - 1
        return times.take(np.where(indices < offsets[1:], indices, -1)) if bar_count else start_ts

    affected = spans.with_bounds(step_back(bars_after), step_forward(spans.last_ts, bars_before))
    needed_last_ts = step_forward(affected.last_ts, bars_after)
    return spans.with_bounds(step_back(bars_after + history_bars), needed_last_ts), affected
