"""Updates constructed bars, and their `partial` flags, for the events that changed."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa

from ingest.derive.buckets import BucketInputs, can_construct, iter_bucket_revisions
from ingest.derive.reconciliation import load_stored_events, reconcile_derived_events, reconcile_flags
from ingest.derive.trading_hours import (
    MAX_AUCTION_DELAY_NS,
    MAX_CLOSURE_NS,
    group_by_bucket_calendar,
    move_into_session,
)
from ingest.reconcile.overlaps import drop_overlapping_buckets
from ingest.transaction.bar_loading import group_spans_by_calendar, load_vendor_rows, split_into_chunks
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.arrays import Ints, to_arrow, to_string_array
from replay.calendars import Calendar
from replay.columnar.order import sort_rows
from replay.columnar.rows import Rows
from replay.events import CONSTRUCTED
from replay.kinds import BAR, FLAG, TRADE, PartitionKey
from replay.timeframes import Timeframe, parse_timeframe
from replay.times import DAY, EARLIEST, LATEST

_BUCKET_KEY = ["series", "ts"]


def list_source_partitions(transaction: Transaction) -> list[PartitionKey]:
    """Return the partitions that contain vendors' bars or trades."""
    partitions = transaction.partitions
    return [key for key in partitions if key.kind in (BAR, TRADE) and transaction.get_series_spans(key)]


def construct_bars(transaction: Transaction, changes: Mapping[PartitionKey, Spans]) -> None:
    """Rebuild the buckets that `changes` affect, for each timeframe in the lake's settings."""
    sources = list_source_partitions(transaction)
    changed_spans = {}
    for target in map(parse_timeframe, transaction.settings.timeframes):
        parts = [spans for key, spans in changes.items() if key in sources and can_construct(key, target)]
        if (spans := changes.get(PartitionKey(BAR, target.name))) is not None:
            parts.append(_include_overlapped_buckets(transaction, target, spans))
        if parts:
            changed_spans[target] = Spans.union(parts)
    if not changed_spans:
        return
    all_spans = Spans.union(list(changed_spans.values()))
    for calendar, spans, targets in group_by_bucket_calendar(transaction, all_spans, list(changed_spans)):
        for chunk in split_into_chunks(transaction, sources, spans, 2 * max(targets).ns):
            _construct_chunk(transaction, calendar, chunk, {key: changed_spans[key] for key in targets})


def _include_overlapped_buckets(transaction: Transaction, target: Timeframe, changed: Spans) -> Spans:
    """Extend `changed` spans of vendor bars that are not aligned to `target` to the buckets they overlap.

    Those buckets are rebuilt from their first revision, so that no version of the series has an overlap.
    """
    parts = [changed]
    for calendar, spans in group_spans_by_calendar(transaction, changed):
        bounds = np.concatenate([spans.first_ts, spans.last_ts])
        starts, _ = calendar.compute_buckets(bounds, target, transaction.settings.extended_hours)
        if spans := spans.filter((starts != bounds).reshape(2, -1).any(axis=0)):
            last_ts = np.minimum(calendar.compute_close(spans.last_ts, target) - 1, transaction.now)
            spans = spans.with_bounds(spans.first_ts, np.maximum(spans.last_ts, last_ts))
            since = np.minimum(spans.since, spans.first_ts - target.ns)
            parts.append(transaction.clamp_since(replace(spans, since=since)))
    return Spans.union(parts)


def _construct_chunk(
    transaction: Transaction, calendar: Calendar, chunk: Spans, changed_spans: Mapping[Timeframe, Spans]
) -> None:
    targets = {}
    first_ts, last_ts = np.full(len(chunk), LATEST), np.full(len(chunk), EARLIEST)
    for target, changed in changed_spans.items():
        spans, ends = _find_due_buckets(transaction, calendar, chunk, target, changed)
        if (is_due := spans.first_ts <= spans.last_ts).any():
            targets[target] = spans
            np.minimum(first_ts, spans.first_ts, out=first_ts, where=is_due)
            np.maximum(last_ts, ends - 1, out=last_ts, where=is_due)
    if targets and not calendar.is_always_open:
        # A bar can start before its bucket's open, and a session before its daily bar's midnight.
        first_ts -= min(max(targets).ns, DAY)
        # A special session can follow the last regular close of a week or month, and an auction any.
        last_ts += MAX_CLOSURE_NS if max(targets).ns > DAY else MAX_AUCTION_DELAY_NS
    input_spans = chunk.with_bounds(first_ts, last_ts)
    inputs = [
        BucketInputs(partition, rows, chunk, calendar, transaction.settings.extended_hours)
        for partition in list_source_partitions(transaction)
        if any(can_construct(partition, target) for target in targets)
        and (rows := _load_inputs(transaction, partition, input_spans))
    ]
    for target, spans in targets.items():
        usable = {part.partition.timeframe: part for part in inputs if can_construct(part.partition, target)}
        timelines = {}
        for timeframe, part in usable.items():
            bar_timeframes = [] if timeframe else list(filter(None, usable))
            if frames := list(iter_bucket_revisions(transaction, part, target, spans, bar_timeframes)):
                timelines[timeframe] = pl.concat(frames)
        _reconcile_bars(transaction, calendar, target, _select_best_inputs(timelines), spans)


def _load_inputs(transaction: Transaction, partition: PartitionKey, spans: Spans) -> Rows:
    if partition.kind is not TRADE:
        return load_vendor_rows(transaction, partition, spans)
    rows = sort_rows(TRADE, transaction.load_rows(partition, spans), by="ts")
    return rows.take(np.argsort(rows.rank_strings("instrument"), kind="stable"))


def _find_due_buckets(
    transaction: Transaction, calendar: Calendar, chunk: Spans, target: Timeframe, changed: Spans
) -> tuple[Spans, Ints]:
    """Return for each series the span of changed buckets that have closed (maybe empty), and their end.

    Schedule a recompute for a last bucket that is still open.
    """
    indices, now = changed.find_indices(chunk), transaction.now
    first_ts = np.where(indices >= 0, np.maximum(chunk.first_ts, changed.first_ts[indices]), chunk.last_ts)
    last_ts = np.where(indices >= 0, np.minimum(chunk.last_ts, changed.last_ts[indices]), chunk.last_ts)
    is_changed = (indices >= 0) & (first_ts <= last_ts)
    extended = transaction.settings.extended_hours
    if not (calendar.is_always_open or extended):
        first_ts = move_into_session(calendar, first_ts)
    starts, _ = calendar.compute_buckets(first_ts, target, extended)
    last_starts, ends = calendar.compute_buckets(last_ts, target, extended)
    if not calendar.is_always_open:
        # The last input may start before the open, and so belong to the next bucket.
        later_ts = np.minimum(last_ts + min(target.ns, DAY) // 2, now)
        next_starts, next_ends = calendar.compute_buckets(later_ts, target, extended)
        is_in_next = ~calendar.is_regular_hours(last_ts) & (next_starts > last_starts)
        last_starts, ends = np.where(is_in_next, (next_starts, next_ends), (last_starts, ends))
    is_open, partition = is_changed & (ends > now), PartitionKey(BAR, target.name)
    for start, end in set(zip(last_starts[is_open].tolist(), ends[is_open].tolist(), strict=True)):
        names = chunk.filter(is_open & (last_starts == start)).instruments
        transaction.schedule_recompute(end + transaction.grace_ns, partition, start, names)
    closed_buckets = chunk.with_bounds(np.where(is_changed, starts, LATEST), last_starts - is_open)
    return closed_buckets, np.where(is_open, last_starts, ends)


def _select_best_inputs(timelines: dict[str, pl.DataFrame]) -> pl.DataFrame | None:
    """Select for each bucket and time the input timeframe that covers the most time, the finest on a tie.

    Trades (timeframe "") rank after bars, unless they fall in more such bars than the vendor supplied.
    """
    if len(timelines) < 2:
        return next(iter(timelines.values()), None)
    revision_key = [*_BUCKET_KEY, "available_at"]
    times = pl.concat(frame.select(revision_key) for frame in timelines.values()).unique()
    join_as_of = partial(times.sort("available_at").join_asof, on="available_at", check_sortedness=False)
    states = {key: join_as_of(rows.sort("available_at"), by=_BUCKET_KEY) for key, rows in timelines.items()}
    candidates = []
    for timeframe, state in states.items():
        traded_bar_count = states[""][timeframe] if timeframe and "" in states else 0
        is_incomplete = (pl.col("parts") < traded_bar_count).fill_null(False)
        candidates.append(state.with_columns(is_incomplete=is_incomplete).drop_nulls("parts"))
    order = [*map(pl.col, revision_key), pl.col("retracted"), pl.col("is_incomplete"), -pl.col("covered_ns")]
    ranked = pl.concat(candidates, how="diagonal").sort(order, maintain_order=True)
    return ranked.unique(revision_key, keep="first", maintain_order=True)


def _reconcile_bars(
    transaction: Transaction,
    calendar: Calendar,
    target: Timeframe,
    timeline: pl.DataFrame | None,
    spans: Spans,
) -> None:
    partition = PartitionKey(BAR, target.name)
    stored = load_stored_events(transaction, partition, spans)
    bars = Rows(0, {}, {})
    if timeline is not None and transaction.get_series_spans(partition):
        timeline = drop_overlapping_buckets(transaction, partition, calendar, timeline, spans)
    if timeline is not None and len(timeline):
        codes = to_arrow(timeline["series"].to_numpy().astype(np.int32))
        names = pa.DictionaryArray.from_arrays(codes, to_string_array(spans.instruments))
        bars = Rows.from_frame(timeline)
        bars = Rows(len(bars), bars.arrays | {"instrument": names}, bars.constants)
    bars = bars.with_constants(timeframe=target.name, source=CONSTRUCTED)
    reconcile_derived_events(transaction, partition, bars, stored, spans)

    if calendar.is_always_open and "partial" in transaction.settings.checks:
        flags = load_stored_events(transaction, PartitionKey(FLAG, target.name), spans, ["partial"])
        reconcile_flags(transaction, target.name, _build_partial_flags(timeline, stored, spans), flags, spans)


def _build_partial_flags(timeline: pl.DataFrame | None, stored: pl.DataFrame, spans: Spans) -> pl.DataFrame:
    """Return the expected `partial` flags. A vendor's bar retracts the flag of the bucket that it revises."""
    is_partial = pl.col("covered_ns").is_between(1, pl.col("span_ns") - 1) & ~pl.col("retracted")
    if timeline is None or (buckets := timeline.filter(is_partial).select(_BUCKET_KEY)).is_empty():
        return pl.DataFrame()
    timeline = timeline.join(buckets, _BUCKET_KEY, how="semi", maintain_order="left")
    instruments = pl.Series(spans.instruments).gather(timeline["series"])
    flags = timeline.select("ts", "available_at", retracted=~is_partial, instrument=instruments)
    vendor_bars = stored.filter(pl.col("source") != CONSTRUCTED)
    vendor_times = vendor_bars.group_by("instrument", "ts").agg(until=pl.min("available_at"))
    flags = flags.join(vendor_times, ["instrument", "ts"], how="left", maintain_order="left")
    retractions = flags.drop_nulls("until").with_columns(available_at="until", retracted=True)
    flags = flags.filter((pl.col("available_at") < pl.col("until")).fill_null(True))
    return pl.concat([flags, retractions]).with_columns(check=pl.lit("partial"))
