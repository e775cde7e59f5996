"""Series as of each point in time, flattened so that one vectorized pass evaluates them all.

While bars arrive in order, a series only grows, and one pass covers every point in time. A correction, a
retraction or a late bar starts a new epoch. Each epoch has segments: the bars known in it around the rows
that it changed or added.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import polars as pl

from ingest.transaction.spans import Spans
from replay.arrays import Ints, Mask, expand_ranges, mark_run_starts
from replay.columnar.rows import Rows
from replay.reference.validity import NEVER

_CHUNK_ROWS = 250_000


def split_by_size(sizes: Ints) -> Iterator[slice]:
    """Yield slices of consecutive items whose `sizes` add up to about `_CHUNK_ROWS`."""
    starts = np.flatnonzero(mark_run_starts((np.cumsum(sizes) - sizes) // _CHUNK_ROWS))
    return (slice(start, stop) for start, stop in pairwise([*starts, len(sizes)]))


def compute_valid_until(is_first_revision: Mask, times: Ints) -> Ints:
    """Return the time of each event's next revision, or `NEVER`. Events are sorted by key and time."""
    return np.where(np.append(is_first_revision[1:], True), NEVER, np.append(times[1:], NEVER))


@dataclass(frozen=True)
class AsOfSegments:
    """Concatenated segments. The first three fields have an entry per bar, the others per segment."""

    row_indices: Ints | None
    """Each bar's index in the timeline. None if the bars are the whole timeline."""
    segment: Ints
    evaluated: Mask | None
    """Whether the bar's flags may have changed in its epoch. None for all."""
    series: Ints
    since: Ints
    evaluated_bounds: tuple[Ints, Ints]
    """The first and the last evaluated `ts`."""

    def take[T: np.generic](self, values: np.typing.NDArray[T]) -> np.typing.NDArray[T]:
        return values if self.row_indices is None else values.take(self.row_indices)

    @cached_property
    def offsets(self) -> Ints:
        return np.searchsorted(self.segment, np.arange(len(self.series) + 1))


class RevisionTimeline:
    """Every revision of some series' bars that is valid at or after the `since` of its span."""

    def __init__(self, rows: Rows, spans: Spans) -> None:
        """`rows` must be sorted by series."""
        series, ts = spans.find_row_indices(rows), rows.get_numpy("ts")
        since = spans.since.take(series)
        times, retracted = np.maximum(rows.get_numpy("available_at"), since), rows.get_numpy("retracted")
        self._is_first = mark_run_starts(series, ts)
        self.until: Ints | None = None
        if not self._is_first.all() or retracted.any():
            until = compute_valid_until(self._is_first, times)
            is_valid = (until > times) & ~(retracted & (times == since))
            rows, self.until = rows.filter(is_valid), until[is_valid]
            series, ts, times, retracted = (values[is_valid] for values in (series, ts, times, retracted))
            self._is_first = mark_run_starts(series, ts)
        self.rows, self.spans = rows, spans
        self.series, self.ts, self.times, self.retracted = series, ts, times, retracted
        self.offsets = np.searchsorted(series, np.arange(len(spans) + 1))

    def iter_segments(
        self, lookback: int, lookahead: int, triggers: tuple[Ints, Ints] | None = None
    ) -> Iterator[AsOfSegments]:
        """Yield the segments in chunks. `triggers` are the row indices and times of additional epochs."""
        series, times, spans = self.series, self.times, self.spans
        trigger_indices, trigger_times = triggers or (np.arange(0), np.arange(0))
        is_ordered = ((times[1:] >= times[:-1]) | (series[1:] != series[:-1])).all()
        if is_ordered and self.until is None and not len(trigger_indices):
            bounds = spans.first_ts, spans.last_ts
            yield AsOfSegments(None, series, None, np.arange(len(spans)), spans.since, bounds)
            return
        if not len(series):
            return
        frame = pl.DataFrame({"series": series, "time": times})
        suffix_min = frame.select(pl.col("time").cum_min(reverse=True).over("series")).to_series().to_numpy()
        out_of_order = np.flatnonzero(~self._is_first | self.retracted | (times > suffix_min))
        starts = np.concatenate([spans.since, times[out_of_order], trigger_times])
        start_series = np.concatenate([np.arange(len(spans)), series[out_of_order], series[trigger_indices]])
        distinct_starts = np.unique(starts)
        stride = len(distinct_starts) + 1

        def pack_keys(series: Ints, times: Ints) -> Ints:
            """Combine a series and the rank of a time into one sortable integer."""
            return series * stride + np.searchsorted(distinct_starts, times, side="right")

        keys, first_indices = np.unique(pack_keys(start_series, starts), return_index=True)
        epoch_series, epoch_start = start_series[first_indices], starts[first_indices]
        epoch_end = compute_valid_until(mark_run_starts(epoch_series), epoch_start)
        next_keys = np.where(epoch_end < NEVER, np.roll(keys, -1), (epoch_series + 1) * stride)
        # No row of the series from this index on was available when the epoch ended.
        epoch_stop = np.searchsorted(pack_keys(series, suffix_min), next_keys)
        epochs = np.array([epoch_series, epoch_start, epoch_end, epoch_stop])

        indices, max_distance = np.append(np.arange(len(series)), trigger_indices), 2 * (lookback + lookahead)
        row_keys = pack_keys(series[indices], np.append(times, trigger_times))
        epoch = np.searchsorted(keys, row_keys, side="right") - 1
        epoch, indices = np.divmod(np.sort(epoch * len(series) + indices, kind="stable"), len(series))
        is_start = mark_run_starts(epoch) | (np.diff(indices, prepend=0) > max_distance)
        epoch, first, last = epoch[is_start], indices[is_start], indices[np.append(is_start[1:], True)]
        for part in split_by_size(last - first + max_distance):
            yield self._build_segments(epochs[:, epoch[part]], first[part], last[part], lookback, lookahead)

    def _build_segments(
        self, epochs: Ints, first: Ints, last: Ints, lookback: int, lookahead: int
    ) -> AsOfSegments:
        """Return the bars around the row indices [first, last] that were known at the end of each epoch."""
        series, since, until, stop = epochs
        context_size, row_count = lookback + lookahead, len(self.ts)
        margins = np.full((2, len(series)), context_size + 8)
        while True:
            starts = np.maximum(first - margins[0], self.offsets[series])
            stops = np.minimum(last + 1 + margins[1], stop)
            segment, indices = expand_ranges(starts, stops)
            ends = until.take(segment)
            is_known = (self.times.take(indices) < ends) & ~self.retracted.take(indices)
            if self.until is not None:
                is_known &= self.until.take(indices) >= ends
            indices, segment = indices[is_known], segment[is_known]
            keys, bases = segment * row_count + indices, np.arange(len(series) + 1) * row_count
            offsets = np.searchsorted(keys, bases)
            change_start = np.searchsorted(keys, bases[:-1] + first)
            change_stop = np.searchsorted(keys, bases[:-1] + last, side="right")
            needs_earlier = (change_start - offsets[:-1] <= context_size) & (starts > self.offsets[series])
            needs_later = (offsets[1:] - change_stop <= context_size) & (stops < stop)
            if not (needs_earlier | needs_later).any():
                break
            margins *= np.where([needs_earlier, needs_later], 4, 1)
        starts = np.maximum(change_start - lookahead, offsets[:-1])
        stops = np.minimum(change_stop + lookback, offsets[1:])
        positions, ts = np.arange(len(indices)), np.append(self.ts.take(indices), 0)
        evaluated = (positions >= starts.take(segment)) & (positions < stops.take(segment))
        first_ts, last_ts = self.ts.take(first), self.ts.take(last)
        np.minimum(first_ts, ts.take(starts), out=first_ts, where=starts < stops)
        np.maximum(last_ts, ts.take(stops - 1), out=last_ts, where=starts < stops)
        return AsOfSegments(indices, segment, evaluated, series, since, (first_ts, last_ts))
