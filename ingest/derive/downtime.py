"""The `downtime` check: a gap that most instruments of a venue share."""

import math
from dataclasses import replace

import numpy as np
import polars as pl

from ingest.derive.reconciliation import load_stored_events, reconcile_flags
from ingest.derive.segments import RevisionTimeline, compute_valid_until
from ingest.transaction.bar_loading import get_stored_spans, load_context, split_into_chunks
from ingest.transaction.history import filter_vendor_rows
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.arrays import Ints, mark_run_starts
from replay.calendars import resolve_calendar
from replay.columnar.rows import Rows
from replay.kinds import FLAG, PartitionKey
from replay.reference.validity import NEVER
from replay.timeframes import parse_timeframe

_INTERVAL_SCHEMA = pl.Schema({"instrument": pl.String, "ts": pl.Int64, "start": pl.Int64, "end": pl.Int64})
_GAP_CHECKS = ["gap", "downtime"]
_CLUSTER_ROWS = 250_000
"""Gaps are evaluated separately if the venue can have more bars than this between them."""


def check_downtime(transaction: Transaction, partition: PartitionKey, changed: Spans) -> None:
    """Update the `downtime` flags around the `gap` flags in `changed`, which must be up to date."""
    flags, length_ns = PartitionKey(FLAG, partition.timeframe), parse_timeframe(partition.timeframe).ns
    if flags not in transaction.partitions or not transaction.get_series_spans(flags):
        return
    stored = transaction.get_series_spans(partition)
    stored_slices = dict(stored.iter_venue_slices())
    for venue, venue_slice in changed.iter_venue_slices():
        spans = _slice_spans(changed, venue_slice)
        peers = _slice_spans(stored, stored_slices.get(venue, slice(0)))
        if len(peers) < 2:
            continue
        (first_ts, last_ts), since = spans.bounds, int(spans.since.min())
        if peers.bounds[1] > last_ts:
            # A change affects the gaps between it and the adjacent bars, which may now end after it.
            first_ts, last_ts = _extend_to_adjacent_bars(transaction, partition, spans).bounds
        gaps = load_stored_events(transaction, flags, peers.with_bounds(first_ts, last_ts), _GAP_CHECKS)
        for cluster in _split_clusters(gaps["ts"], length_ns, len(peers)):
            spans = Spans.from_bounds(peers.instruments, cluster[0], cluster[-1], max(since, int(cluster[0])))
            for chunk in split_into_chunks(transaction, [partition], spans, length_ns, keep_instruments=True):
                _check_chunk(transaction, partition, chunk)


def _slice_spans(spans: Spans, part: slice) -> Spans:
    if len(names := spans.instruments[part]) == len(spans):
        return spans
    return Spans(names, spans.first_ts[part], spans.last_ts[part], spans.since[part])


def _extend_to_adjacent_bars(transaction: Transaction, partition: PartitionKey, spans: Spans) -> Spans:
    """Extend `spans` by one bar on each side, without loading the bars inside."""
    first = load_context(transaction, partition, spans.with_bounds(spans.first_ts, spans.first_ts), 0, 1)
    last = load_context(transaction, partition, spans.with_bounds(spans.last_ts, spans.last_ts), 1, 0)
    return spans.with_bounds(first.affected.first_ts, last.affected.last_ts)


def _split_clusters(ts: pl.Series | Ints, length_ns: int, peer_count: int) -> list[Ints]:
    times = np.unique(ts)
    starts = np.flatnonzero(np.diff(times) // length_ns > max(_CLUSTER_ROWS // peer_count, 500)) + 1
    return np.split(times, starts) if len(times) else []


def _check_chunk(transaction: Transaction, partition: PartitionKey, peers: Spans) -> None:
    flags, length_ns = PartitionKey(FLAG, partition.timeframe), parse_timeframe(partition.timeframe).ns
    gaps = load_stored_events(transaction, flags, peers, _GAP_CHECKS)
    if gaps.is_empty():
        return
    gap_spans = Spans.from_rows(Rows.from_frame(gaps.select("instrument", "ts", "available_at")))
    gap_spans = replace(gap_spans, since=np.full(len(gap_spans), peers.since[0]))
    context = _extend_to_adjacent_bars(transaction, partition, gap_spans)
    affected = context.with_bounds(gap_spans.first_ts, context.last_ts)
    parts = [_INTERVAL_SCHEMA.to_frame()]
    # The gap of a sparse series may have started long ago, with very many bars of the venue since then.
    gaps = load_stored_events(transaction, flags, context, ["gap"])
    for cluster in _split_clusters(gaps["ts"], length_ns, len(peers)):
        spans = peers.with_bounds(cluster[0], cluster[-1])
        for chunk in split_into_chunks(transaction, [partition], spans, length_ns, keep_instruments=True):
            stored = get_stored_spans(transaction, partition, chunk)
            has_bars = (stored.first_ts <= chunk.last_ts) & (stored.last_ts >= chunk.first_ts)
            if len(active := replace(chunk, since=peers.since).filter(has_bars)) < 2:
                continue
            candidates = _find_possible_outages(transaction, partition, active, gaps)
            for starts in _split_clusters(candidates, length_ns, len(active)):
                nearby = active.with_bounds(starts[0], starts[-1])
                parts.append(_find_downtime_bars(transaction, partition, nearby, starts, affected))
    intervals = pl.concat(parts).with_columns(check=pl.lit("downtime"))
    retractions = intervals.filter(pl.col("end") < NEVER).with_columns(available_at="end", retracted=True)
    expected = pl.concat([retractions, intervals.with_columns(available_at="start", retracted=False)])
    stored_flags = load_stored_events(transaction, flags, affected, ["downtime"])
    reconcile_flags(transaction, partition.timeframe, expected.drop("start", "end"), stored_flags, affected)


def _find_possible_outages(
    transaction: Transaction, partition: PartitionKey, peers: Spans, gaps: pl.DataFrame
) -> Ints:
    """Return the `ts` of the `gaps` flags within `peers`, except where too many peers have the next bar.

    Only enough peers to rule out `downtime_share` are loaded.
    """
    length_ns, min_share = (
        parse_timeframe(partition.timeframe).ns,
        transaction.settings.thresholds.downtime_share,
    )
    # No gap is known before the flag on the bar that ends it.
    known_at = pl.col("available_at").cum_min(reverse=True).shift(-1, fill_value=NEVER)
    starts = gaps.group_by("ts").agg(pl.min("available_at")).sort("ts")
    starts = starts.select("ts", known_at=known_at.clip(int(peers.since.min())))
    starts = starts.filter(pl.col("ts").is_between(*peers.bounds))

    min_count = len(peers) - math.ceil(min_share * len(peers)) + 1
    has_gaps = pl.Series(peers.instruments).is_in(gaps["instrument"].unique().implode()).to_numpy()
    sample = peers.filter(np.argsort(np.argsort(has_gaps, kind="stable")) < min_count + min_count // 4)
    columns = ["instrument", "ts", "available_at", "retracted", "source"]
    rows = transaction.load_rows(partition, sample.widen(length_ns), columns=columns)
    pairs = pl.concat(
        starts.select("known_at", start="ts", ts=pl.col("ts") + step) for step in (0, length_ns)
    )
    if rows:
        rows = rows.filter(rows.get_series("ts").is_in(pairs["ts"].implode()).to_numpy())
    groups = filter_vendor_rows(rows).to_frame(columns).group_by("instrument", "ts")
    bars = groups.agg(pl.min("available_at"), pl.col("retracted").any()).join(pairs, "ts")
    bars = bars.filter(~pl.col("retracted"), pl.col("available_at") <= pl.col("known_at"))
    counts = bars.group_by("start", "instrument").len().filter(len=2)["start"].value_counts()
    excluded = counts.filter((len(peers) - pl.col("count")) / len(peers) < min_share)["start"]
    return np.setdiff1d(starts["ts"], excluded)


def _find_downtime_bars(
    transaction: Transaction, partition: PartitionKey, peers: Spans, starts: Ints, affected: Spans
) -> pl.DataFrame:
    """Return the `affected` bars that follow an outage from one of `starts`, valid in [start, end)."""
    calendar = resolve_calendar(peers.instruments[0], transaction.settings.calendars)
    links = _build_next_bar_links(transaction, partition, peers, starts)
    series, ts, next_ts = (links[name].to_numpy() for name in ("series", "ts", "next"))
    series = affected.find_indices(peers).take(series)
    is_inside = (next_ts >= affected.first_ts[series]) & (next_ts <= affected.last_ts[series])
    indices = np.flatnonzero((series >= 0) & is_inside)
    indices = indices[calendar.is_gap(ts[indices], next_ts[indices], parse_timeframe(partition.timeframe))]
    if not len(indices):
        return _INTERVAL_SCHEMA.to_frame()
    gaps = links[indices].with_columns(instrument=pl.Series(affected.instruments).gather(series[indices]))
    outages = _find_outages(links, gaps, transaction.settings.thresholds.downtime_share)
    start, end = pl.max_horizontal("since", "start"), pl.min_horizontal("until", "end")
    flagged = gaps.join(outages, ["ts", "next"]).filter(start < end)
    return flagged.select("instrument", ts="next", start=start, end=end)


def _build_next_bar_links(
    transaction: Transaction, partition: PartitionKey, spans: Spans, starts: Ints
) -> pl.DataFrame:
    """Return for each bar whose `ts` is in `starts` the `next` bar's `ts` (or `NEVER`), in [since, until)."""
    timeline = RevisionTimeline(load_context(transaction, partition, spans, 1, 0).rows, spans)
    is_start = pl.Series(timeline.ts).is_in(starts).to_numpy()
    # Each part has a row index, an epoch, a start time and a next `ts`, which is -NEVER for a retraction.
    rows = np.flatnonzero(is_start & timeline.retracted)
    parts = [(rows, timeline.times[rows], timeline.times[rows], np.full(len(rows), -NEVER))]
    for segments in timeline.iter_segments(1, 1):
        is_evaluated = True if segments.evaluated is None else segments.evaluated
        indices = np.flatnonzero(segments.take(is_start) & is_evaluated)
        row_indices, segment = segments.take(np.arange(len(timeline.ts))), segments.segment[indices]
        rows, epoch = row_indices[indices], segments.since[segment]
        has_next = indices + 1 < segments.offsets[segment + 1]
        since, next_rows = np.maximum(epoch, timeline.times[rows]), row_indices[indices[has_next] + 1]
        next_since = np.maximum(since[has_next], timeline.times[next_rows])
        was_last = ~has_next
        was_last[has_next] = next_since > since[has_next]
        parts.append((rows[was_last], epoch[was_last], since[was_last], np.full(was_last.sum(), NEVER)))
        parts.append((rows[has_next], epoch[has_next], next_since, timeline.ts[next_rows]))
    rows, epoch, since, next_ts = map(np.concatenate, zip(*parts, strict=True))
    bar_ids = np.cumsum(mark_run_starts(timeline.series, timeline.ts)).take(rows)
    order = np.lexsort([epoch, since, bar_ids])
    until = compute_valid_until(mark_run_starts(bar_ids[order]), since[order])
    is_valid = (since[order] < until) & (next_ts[order] > -NEVER)
    order = order[is_valid]
    bars = {"series": timeline.series[rows[order]], "ts": timeline.ts[rows[order]]}
    return pl.DataFrame(bars | {"next": next_ts[order], "since": since[order], "until": until[is_valid]})


def _find_outages(links: pl.DataFrame, gaps: pl.DataFrame, min_share: float) -> pl.DataFrame:
    """Return for each gap (`ts`, `next`) the times [start, end) at which `min_share` of `links` had it."""
    additions = links.select("ts", peer_next="next", start="since", delta=1)
    removals = links.filter(pl.col("until") < NEVER).select("ts", peer_next="next", start="until", delta=-1)
    deltas = pl.concat([additions, removals]).group_by("ts", "peer_next", "start").agg(pl.sum("delta"))
    key, shares_gap = ["ts", "next"], pl.col("peer_next") >= pl.col("next")
    pairs = gaps.lazy().select(key).unique().join(deltas.lazy(), "ts")
    groups = pairs.group_by(*key, start=pl.max_horizontal("start", "next"))
    counts = groups.agg(peers=pl.sum("delta"), shared=(pl.col("delta") * shares_gap).sum()).collect()
    end = pl.col("start").shift(-1, fill_value=NEVER).over(key)
    counts = counts.sort(*key, "start").with_columns(pl.col("peers", "shared").cum_sum().over(key), end=end)
    return counts.filter(pl.col("peers") >= 2, pl.col("shared") / pl.col("peers") >= min_share)
