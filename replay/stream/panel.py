"""Builds the rows of a training set: each member of a universe at each time of a schedule."""

from itertools import islice, takewhile

import numpy as np
import polars as pl

from replay.arrays import expand_ranges
from replay.calendars import Calendar, require_known_venue
from replay.errors import InputError
from replay.kinds import UTC_NS
from replay.reference.membership import MembershipTracker
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter
from replay.stream.timers import Schedule
from replay.times import to_text

MAX_PANEL_TIMES = 10_000_000
MAX_PANEL_ROWS = 200_000_000


def build_panel(
    snapshot: ReadSnapshot,
    start: int,
    end: int,
    schedule: Schedule,
    universe: str | None,
    instruments: InstrumentFilter | None,
) -> pl.DataFrame:
    """Return `time` and `instrument`, in that order, for the times of `schedule` in (`start`, `end`]."""

    def get_calendar(venue: str) -> Calendar:
        return require_known_venue(venue, snapshot.get_calendar(venue))

    if start > end:
        raise InputError(f"the window is reversed: it starts at {to_text(start)} and ends at {to_text(end)}")
    scheduled = takewhile(end.__ge__, schedule.times(start, get_calendar))
    if len(times := np.fromiter(islice(scheduled, MAX_PANEL_TIMES + 1), np.int64)) > MAX_PANEL_TIMES:
        raise InputError(f"the panel has more than the limit of {MAX_PANEL_TIMES:,} times; lengthen `every`")
    if universe is not None:
        intervals = _list_memberships(snapshot, universe, start, end)
        intervals = [interval for interval in intervals if instruments is None or interval[0] in instruments]
    elif instruments is None or instruments.globs:
        # The names that match a glob include those listed later.
        raise InputError("a panel needs a universe, or instruments that are names and not globs")
    else:
        intervals = [(name, start, end + 1) for name in instruments.patterns]
    spans = pl.DataFrame(sorted(intervals), {"instrument": str, "since": int, "until": int}, orient="row")
    firsts, stops = (times.searchsorted(spans[name].to_numpy()) for name in ("since", "until"))
    if (row_count := int((stops - firsts).sum())) > MAX_PANEL_ROWS:
        raise InputError(f"the panel has {row_count:,} rows, and the limit is {MAX_PANEL_ROWS:,}")
    span_indices, time_indices = expand_ranges(firsts, stops)
    order = np.argsort(time_indices, kind="stable")
    panel_times = pl.Series("time", times.take(time_indices.take(order))).cast(UTC_NS)
    return pl.DataFrame([panel_times, spans["instrument"].gather(span_indices.take(order))])


def _list_memberships(
    snapshot: ReadSnapshot, universe: str, start: int, end: int
) -> list[tuple[str, int, int]]:
    """Return each symbol with each interval [since, until) in which it is a member."""
    tracker = MembershipTracker.from_snapshot(snapshot, universe, start)
    entered_at, intervals = dict.fromkeys(tracker.members, start), []
    for time, symbol, is_member in tracker.advance_to(end):
        if is_member:
            entered_at[symbol] = time
        else:
            intervals.append((symbol, entered_at.pop(symbol), time))
    return intervals + [(symbol, since, end + 1) for symbol, since in entered_at.items()]
