"""Keeps the bars of one series from overlapping, as weeks from Thursday do with weeks from Monday."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ingest.transaction.bar_loading import group_spans_by_calendar, load_vendor_rows
from ingest.transaction.spans import Spans
from ingest.transaction.spool import Spool
from ingest.transaction.transaction import Transaction
from replay.arrays import Ints, Mask
from replay.calendars import Calendar
from replay.columnar.rows import Rows
from replay.errors import InputError
from replay.kinds import PartitionKey
from replay.reference.validity import select_current_revisions
from replay.timeframes import Timeframe, parse_timeframe
from replay.times import DAY, HOUR, to_text

OVERLAPPING_BAR = "has a bar that overlaps another bar of its series"

_BAR_KEY = ["series", "ts"]


def _load_vendor_bars(transaction: Transaction, partition: PartitionKey, spans: Spans) -> pl.DataFrame:
    """Return the sorted `series` (an index into `spans`) and `ts` of the current vendor bars."""
    rows = load_vendor_rows(transaction, partition, spans, value_columns=())
    series = pl.Series("series", spans.find_row_indices(rows) if len(rows) else [], pl.Int64)
    bars = rows.to_frame(["ts", "revision", "retracted"]).with_columns(series)
    return select_current_revisions(bars, _BAR_KEY).select(_BAR_KEY)


def _compute_trading_ends(calendar: Calendar, timeframe: Timeframe, ts: Ints) -> Ints:
    """Return the earliest end that each bar can have, so that only a certain overlap counts."""
    closes = calendar.compute_close(ts, timeframe)
    if calendar.is_always_open:
        return closes
    sessions = calendar.get_sessions(int(ts.min()), int(closes.max()))
    if timeframe.is_intraday:
        edges = np.ravel([sessions.open, sessions.break_start, sessions.break_end, sessions.close], "F")
        next_edges = edges.take(np.searchsorted(edges, ts, side="right"), mode="clip")
        return np.where(next_edges > ts, np.minimum(closes, next_edges), closes)
    # A week or month is often stamped by its first session, and then ends with that period.
    period_starts, period_closes = calendar.compute_buckets(ts, timeframe)
    first_indices = np.searchsorted(sessions.day, calendar.to_day(period_starts))
    is_first_session = sessions.day.take(first_indices, mode="clip") == calendar.to_day(ts)
    return np.where(is_first_session, np.minimum(closes, period_closes), closes)


def _find_overlaps(calendar: Calendar, timeframe: Timeframe, bars: pl.DataFrame) -> pl.DataFrame:
    """Return `series`, `ts`, `other_ts` and `is_other_stored` for the new bars that overlap an adjacent one.

    `bars` has `series`, `ts` and `is_stored`. Two new bars are compared only for `1d` and longer.
    """
    series, ts, is_stored = (column.to_numpy() for column in bars.sort(_BAR_KEY)[*_BAR_KEY, "is_stored"])
    # A daylight saving change shortens a bar by an hour.
    ends = _compute_trading_ends(calendar, timeframe, ts) - (HOUR if timeframe.ns > 2 * HOUR else 0)
    are_new = ~is_stored[:-1] & ~is_stored[1:]
    if timeframe.is_intraday and not calendar.is_always_open:
        # A session's first bar may be short, and end on the grid of the local clock.
        sessions = calendar.get_sessions(int(ts.min()), int(ts.max()))
        grid_ends = ts + (calendar.to_midnight(calendar.to_day(ts)) - ts - 1) % timeframe.ns + 1
        ends = np.where(np.isin(ts, [sessions.open, sessions.break_end]), np.minimum(ends, grid_ends), ends)
    elif not calendar.is_always_open:
        # A holiday moves the stamp of a week or month by a few days.
        ends[:-1] -= are_new * (timeframe.ns // 4)
    is_compared = (is_stored[:-1] != is_stored[1:]) | (are_new & (timeframe.ns >= DAY))
    earlier = np.flatnonzero(is_compared & (series[:-1] == series[1:]) & (ts[1:] < ends[:-1]))
    new, other = earlier + ~is_stored[earlier + 1], earlier + is_stored[earlier + 1]
    return pl.DataFrame(
        {"series": series[new], "ts": ts[new], "other_ts": ts[other], "is_other_stored": is_stored[other]}
    )


def _iter_suspect_spans(
    transaction: Transaction, timeframe: Timeframe, added: Spans, stored: Spans, may_self_overlap: bool
) -> Iterator[tuple[Calendar, Spans]]:
    """Yield, by calendar, the spans in which bars of `added` may overlap those of `stored` or each other."""
    stored, spans = stored.align_to(added), added.widen(timeframe.ns)
    # If the bounds of a series are all whole bars apart, it is on one grid and nothing is read.
    phases = np.array([added.last_ts, stored.first_ts, stored.last_ts]) % timeframe.ns
    is_off_grid = (phases != added.first_ts % timeframe.ns).any(axis=0)
    is_suspect = is_off_grid & (spans.first_ts <= stored.last_ts) & (spans.last_ts >= stored.first_ts)
    is_suspect |= may_self_overlap & (added.first_ts < added.last_ts)
    if is_suspect.any():
        for calendar, suspects in group_spans_by_calendar(transaction, spans.filter(is_suspect)):
            if timeframe.ns != DAY or calendar.is_always_open:
                yield calendar, suspects


def validate_no_overlap(
    transaction: Transaction, spool: Spool, partition: PartitionKey, stored: Spans
) -> None:
    """Raise `InputError` if an imported bar overlaps another. `stored` is the series before the import."""
    if partition not in transaction.backfilled:
        return
    timeframe, added = parse_timeframe(partition.timeframe), Spans.union(transaction.backfilled[partition])
    has_several_grids = timeframe.ns >= DAY and any(
        ((chunk["ts"] - added.bounds[0]) % timeframe.ns).max() for chunk in spool.iter_frames(partition)
    )
    for calendar, spans in _iter_suspect_spans(transaction, timeframe, added, stored, has_several_grids):
        if (bars := _load_vendor_bars(transaction, partition, spans)).is_empty():
            continue
        old = _load_vendor_bars(transaction.open_snapshot(transaction.base), partition, spans)
        bars = bars.join(old.with_columns(is_stored=True), _BAR_KEY, how="left").fill_null(False)
        for series, ts, other_ts, is_other_stored in _find_overlaps(calendar, timeframe, bars).iter_rows():
            other, remedy = "stored one", "give --replace if the stored bars are wrong"
            if not is_other_stored:
                other, remedy = "imported one", "check the timeframe"
            raise InputError(
                f"the {timeframe.name} bar of {spans.instruments[series]} at {to_text(ts)} overlaps the "
                f"{other} at {to_text(other_ts)}: {remedy}, or use another instrument name"
            )


def find_overlapping_bars(transaction: Transaction, partition: PartitionKey, incoming: pl.DataFrame) -> Mask:
    """Return a mask over `incoming`: true for the bars that `validate_no_overlap` would reject."""
    timeframe, is_overlapping = parse_timeframe(partition.timeframe), np.zeros(len(incoming), np.bool_)
    stored, ts = transaction.get_series_spans(partition), incoming["ts"].to_numpy()
    phases = np.concatenate([ts, stored.first_ts, stored.last_ts]) % timeframe.ns
    if not len(ts) or phases.min() == phases.max():
        return is_overlapping
    rows = Rows.from_frame(incoming["instrument", "ts", "available_at"])
    added = Spans.from_rows(rows)
    for calendar, spans in _iter_suspect_spans(transaction, timeframe, added, stored, timeframe.ns >= DAY):
        new = pl.DataFrame({"series": spans.find_row_indices(rows), "ts": ts})
        old = _load_vendor_bars(transaction, partition, spans).with_columns(is_stored=True)
        bars = pl.concat([old, new.filter(pl.col("series") >= 0).with_columns(is_stored=False)])
        overlaps = _find_overlaps(calendar, timeframe, bars.unique(_BAR_KEY, keep="first"))
        is_overlapping[new.with_row_index().join(overlaps, _BAR_KEY, how="semi")["index"]] = True
    return is_overlapping


def drop_overlapping_buckets(
    transaction: Transaction,
    partition: PartitionKey,
    calendar: Calendar,
    timeline: pl.DataFrame,
    spans: Spans,
) -> pl.DataFrame:
    """Return `timeline` without the buckets that overlap a vendor bar with another `ts`."""
    timeframe = parse_timeframe(partition.timeframe)
    if (bars := _load_vendor_bars(transaction, partition, spans.widen(timeframe.ns))).is_empty():
        return timeline
    ends = pl.Series(_compute_trading_ends(calendar, timeframe, bars["ts"].to_numpy()))
    buckets = timeline.select(*_BAR_KEY, last=pl.col("ts") + pl.col("span_ns") - 1).unique()
    buckets = buckets.join(bars, _BAR_KEY, how="anti").sort("last")
    # Of the bars that start before a bucket ends, the latest one ends last.
    bars = bars.select("series", start="ts", end=ends).sort("start")
    pairs = buckets.join_asof(bars, left_on="last", right_on="start", by="series", check_sortedness=False)
    overlapping = pairs.filter(pl.col("end") > pl.col("ts"))
    return timeline.join(overlapping, _BAR_KEY, how="anti", maintain_order="left")
