"""Relates bars to their calendars' sessions: which are of regular hours, and which are missing."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from replay.arrays import Ints, Mask, expand_ranges, mark_run_starts
from replay.calendars import Calendar, group_by_calendar
from replay.columnar.rows import Rows
from replay.events import CONSTRUCTED
from replay.kinds import BAR, PartitionKey
from replay.scan.read_snapshot import ReadSnapshot
from replay.timeframes import Timeframe, parse_timeframe
from replay.times import DAY, EARLIEST, LATEST

_RUN_SCHEMA = pl.Schema(dict.fromkeys(["pair", "start", "step", "missing", "end"], pl.Int64))


def can_have_gap(timeframe: str) -> pl.Expr:
    """Return a prefilter that is true for every `ts` and `next_ts` that a missing bar can lie between."""
    length = parse_timeframe(timeframe)
    return pl.col("next_ts") - pl.col("ts") > length.ns + (0 if length.is_intraday else DAY // 2)


def find_missing_runs(
    snapshot: ReadSnapshot,
    pairs: pl.DataFrame,
    timeframe: str,
    first_ts: int = EARLIEST,
    last_ts: int = LATEST,
) -> pl.DataFrame:
    """Return the runs of bars missing between each `ts` and `next_ts` that open in [`first_ts`, `last_ts`].

    A run has `missing` bars, `step` apart from `start`, that close by `end`. `pair` is the index of its row
    in `pairs`. On a venue with sessions, only regular hours count.
    """
    length = parse_timeframe(timeframe)
    parts = [_RUN_SCHEMA.to_frame()]
    candidates = pairs.with_row_index("pair").filter(can_have_gap(timeframe))
    for calendar, part in group_frame_by_calendar(snapshot, candidates):
        ts, next_ts = part["ts"].to_numpy(), part["next_ts"].to_numpy()
        if calendar.is_always_open and length.unit != "mo":
            pair, start, count = np.arange(len(ts)), ts + length.ns, (next_ts - ts) // length.ns - 1
        else:
            find_missing = _find_missing_intraday if length.is_intraday else _find_missing_periods
            pair, start, count = find_missing(calendar, length, ts, next_ts)
        skipped = np.maximum(-((start - np.maximum(start, first_ts)) // length.ns), 0)
        last = np.minimum(start + (count - 1) * length.ns, last_ts)
        count = (np.maximum(last, start - 1) - start) // length.ns + 1 - skipped
        pair, start, count = (values[count > 0] for values in (pair, start + skipped * length.ns, count))
        last = start + (count - 1) * length.ns
        runs = part["pair"].cast(pl.Int64).gather(pair).to_frame()
        step, end = np.full(len(start), length.ns), calendar.compute_close(last, length)
        parts.append(runs.hstack(pl.DataFrame({"start": start, "step": step, "missing": count, "end": end})))
    return pl.concat(parts)


def group_frame_by_calendar(
    snapshot: ReadSnapshot, frame: pl.DataFrame
) -> Iterator[tuple[Calendar, pl.DataFrame]]:
    """Yield each calendar that the `instrument` column uses, with its rows in input order."""
    for calendar, mask in group_by_calendar(frame["instrument"], snapshot.get_calendar):
        yield calendar, frame if mask.all() else frame.filter(mask)


def list_bar_timeframes(snapshot: ReadSnapshot) -> list[Timeframe]:
    """Return the timeframes of the stored bars in ascending order."""
    return sorted(parse_timeframe(timeframe) for kind, timeframe in snapshot.partitions if kind is BAR)


def select_regular_bars(snapshot: ReadSnapshot, bars: pl.DataFrame, timeframe: Timeframe) -> pl.DataFrame:
    """Return the bars of regular hours, each with its close time as `closed`."""
    extended = snapshot.latest.state.settings.extended_hours
    parts = [bars.clear().with_columns(closed=pl.col("ts"))]
    for calendar, part in group_frame_by_calendar(snapshot, bars):
        if timeframe.is_intraday:
            part = part.filter(calendar.is_regular_hours(part["ts"].to_numpy()))
        elif extended and not calendar.is_always_open:
            part = part.filter(pl.col("source") != CONSTRUCTED)
        if len(part):
            ts = part["ts"].to_numpy()
            closed = calendar.compute_close(ts, timeframe)
            if timeframe.is_intraday and not calendar.is_always_open:
                closed = np.minimum(closed, calendar.compute_buckets(ts, parse_timeframe("1d"))[1])
            parts.append(part.with_columns(closed=closed))
    return pl.concat(parts)


def compute_bar_spans(partition: PartitionKey, rows: Rows, snapshot: ReadSnapshot) -> Ints:
    """Return `compute_spans` of bars on any venues."""
    timeframe, ts = parse_timeframe(partition.timeframe), rows.get_numpy("ts")
    spans = np.stack([ts, ts + timeframe.ns])
    if timeframe.is_intraday:
        return spans
    # With extended hours, constructed bars open with the day's first trade, however early.
    is_whole_day = rows.map_strings("source", CONSTRUCTED.__eq__, np.bool_)
    is_whole_day &= snapshot.latest.state.settings.extended_hours
    for calendar, mask in group_by_calendar(rows.get_array("instrument"), snapshot.get_calendar):
        spans[:, mask] = compute_spans(calendar, timeframe, ts[mask], is_whole_day[mask])
    return spans


def compute_spans(
    calendar: Calendar, timeframe: Timeframe, ts: Ints, is_whole_day: Mask | bool
) -> tuple[Ints, Ints]:
    """Return each bar's start and close. A daily or longer bar starts at its first session's open.

    One that `is_whole_day` starts at `ts`. Another on a day without a session has an empty span.
    """
    if timeframe.is_intraday:
        return ts, calendar.compute_close(ts, timeframe)
    # In stream order, the bars of one date are consecutive, so the calendar is consulted once for them.
    starts = np.flatnonzero(mark_run_starts(ts))
    distinct, counts = ts.take(starts), np.diff(starts, append=len(ts))
    closes = calendar.compute_close(distinct, timeframe)
    if calendar.is_always_open:
        return ts, closes.repeat(counts)
    sessions = calendar.get_sessions(int(distinct.min()), int(distinct.max()))
    opens = sessions.open.take(np.searchsorted(sessions.day, calendar.to_day(distinct)), mode="clip")
    return np.where(is_whole_day, ts, np.minimum(opens, closes).repeat(counts)), closes.repeat(counts)


def _find_missing_intraday(
    calendar: Calendar, length: Timeframe, ts: Ints, next_ts: Ints
) -> tuple[Ints, Ints, Ints]:
    sessions = calendar.get_sessions(int(ts.min()), int(next_ts.max()))
    opens = np.column_stack([sessions.open, sessions.break_end]).ravel()
    closes = np.column_stack([sessions.break_start, sessions.close]).ravel()
    opens, closes, origins = (edge[opens < closes] for edge in (opens, closes, np.repeat(sessions.open, 2)))
    after = ts + length.ns
    pair, session = expand_ranges(closes.searchsorted(after, side="right"), opens.searchsorted(next_ts))
    # Some vendors count hours from the open and some from midnight: use the grid of the previous bar.
    previous_origin = origins[np.maximum(np.searchsorted(opens, ts, side="right") - 1, 0)]
    origin = origins[session] + ((ts - previous_origin) % length.ns)[pair]
    start = np.maximum(opens[session], after[pair])
    start -= (start - origin) % length.ns
    start += length.ns * (start <= ts[pair])
    count = np.minimum(-((start - closes[session]) // length.ns), (next_ts[pair] - start) // length.ns)
    # A bar that spans a break belongs to the morning.
    stop = start + count * length.ns
    overlaps = (pair[1:] == pair[:-1]) & (start[1:] < stop[:-1])
    repeats = np.append(False, overlaps)[: len(start)]
    return pair, start + repeats * length.ns, count - repeats


def _find_missing_periods(
    calendar: Calendar, length: Timeframe, ts: Ints, next_ts: Ints
) -> tuple[Ints, Ints, Ints]:
    sessions = calendar.get_sessions(int(ts.min()), int(next_ts.max()))
    first_sessions = np.searchsorted(sessions.open, calendar.compute_close(ts, length))
    pair, session = expand_ranges(first_sessions, np.searchsorted(sessions.day, calendar.to_day(next_ts)))
    start = calendar.compute_buckets(sessions.open[session], length)[0]
    is_missing = calendar.compute_close(start, length) < calendar.compute_close(next_ts, length)[pair]
    missing = pl.DataFrame({"pair": pair, "start": start}).filter(is_missing).unique(maintain_order=True)
    return missing["pair"].to_numpy(), missing["start"].to_numpy(), np.ones(len(missing), np.int64)
