"""Finds the Nth last version that is valid at a time, for many groups and times at once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from replay.arrays import Ints, Mask, argsort_codes
from replay.reference.validity import NEVER

MISSING = -1


@dataclass(frozen=True)
class Grouping:
    """Rows with a group number each. `order[bounds[g] : bounds[g + 1]]` are those of group `g`, in order."""

    groups: Ints
    group_count: int

    @cached_property
    def order(self) -> Ints:
        return argsort_codes(self.groups - self.groups.min(initial=self.group_count))

    @cached_property
    def bounds(self) -> Ints:
        return np.append(0, np.cumsum(np.bincount(self.groups, minlength=self.group_count)))

    @cached_property
    def sorted_groups(self) -> Ints:
        return np.repeat(np.arange(self.group_count), np.diff(self.bounds))


def find_versions(
    versions: Grouping, since: Ints, until: Ints | None, queries: Grouping, times: Ints, offset: int
) -> Ints:
    """Return for each query the index of the version of its group that `offset` valid ones follow.

    A version is valid at the `times` in [`since`, `until`). The result is `MISSING` if there are too few.
    """
    if not len(since):
        return np.full(len(times), MISSING)
    since, times = since.take(versions.order), times.take(queries.order)
    until = None if until is None else until.take(versions.order)
    last = _search_groups(since, versions.bounds, times, queries.bounds) - 1
    found = last - offset
    exists = found >= np.repeat(versions.bounds[:-1], np.diff(queries.bounds))

    # That is the result, unless a correction, a retraction or a late arrival lies among the skipped versions.
    is_uncertain, window_size = np.zeros(len(times), np.bool_), min(offset + 1, len(since))
    if offset:
        is_uncertain |= pl.Series(since).rolling_max(window_size, min_samples=1).to_numpy().take(last) > times
    if until is not None:
        is_uncertain |= (
            pl.Series(until).rolling_min(window_size, min_samples=1).to_numpy().take(last) <= times
        )
    if len(uncertain := np.flatnonzero(is_uncertain & exists)):
        uncertain_queries = Grouping(queries.sorted_groups.take(uncertain), queries.group_count)
        counted = _count_back(versions, since, until, uncertain_queries, times.take(uncertain), offset)
        found[uncertain], exists[uncertain] = counted
    result = np.empty(len(times), np.int64)
    result[queries.order] = np.where(exists, versions.order.take(found, mode="clip"), MISSING)
    return result


def _search_groups(values: Ints, bounds: Ints, times: Ints, time_bounds: Ints) -> Ints:
    """Return for each of `times` the index after its group's last value that is at or before it."""
    stops = np.repeat(bounds[:-1], np.diff(time_bounds))
    groups = np.flatnonzero(np.diff(bounds) * np.diff(time_bounds))
    ranges = np.column_stack(
        [bounds[groups], bounds[groups + 1], time_bounds[groups], time_bounds[groups + 1]]
    )
    for start, stop, first, end in ranges.tolist():
        minima = np.minimum.accumulate(values[start:stop][::-1])[::-1]
        stops[first:end] += minima.searchsorted(times[first:end], side="right")
    return stops


def _count_back(
    versions: Grouping, since: Ints, until: Ints | None, queries: Grouping, times: Ints, offset: int
) -> tuple[Ints, Mask]:
    """Return the indices along `versions.order` for any history, and a mask of those that exist.

    Each version has an event of weight 1 at `since`, and one of -1 at `until`. The events of a group up to a
    time then have a net weight of 1 for exactly the valid versions. All inputs are sorted by group.
    """
    indices = np.flatnonzero(np.diff(queries.bounds).take(versions.sorted_groups))
    event_times, weights = since.take(indices), np.ones(len(indices), np.int64)
    if until is not None:
        ended = indices[until.take(indices) < NEVER]
        indices, event_times = np.append(indices, ended), np.append(event_times, until.take(ended))
        weights = np.append(weights, np.full(len(ended), -1))
    groups = versions.sorted_groups.take(indices)
    order, bounds = np.lexsort((event_times, groups)), Grouping(groups, versions.group_count).bounds
    starts, stops = (
        bounds.take(queries.groups),
        _search_groups(event_times[order], bounds, times, queries.bounds),
    )
    positions = indices - versions.bounds.take(groups)
    found, exists = _select_in_ranges(positions[order], weights[order], starts, stops, offset)
    return found + versions.bounds.take(queries.groups), exists


def _select_in_ranges(values: Ints, weights: Ints, starts: Ints, stops: Ints, rank: int) -> tuple[Ints, Mask]:
    """Return for each range [start, stop) the value that a total weight of `rank` exceeds, and if it exists.

    This is a descent through a wavelet matrix, which decides one bit of every result in each pass.
    """
    totals = np.cumulative_sum(weights, include_initial=True)
    exists = totals[stops] - totals[starts] > rank
    found, ranks = np.zeros(len(starts), np.int64), np.full(len(starts), rank)
    for bit in reversed(range(int(values.max()).bit_length())):
        is_set = values & (1 << bit) > 0
        set_counts = np.cumulative_sum(is_set, include_initial=True)
        totals = np.cumulative_sum(weights * is_set, include_initial=True)
        set_weights = totals[stops] - totals[starts]
        has_bit = set_weights > ranks
        found += has_bit << bit
        ranks -= set_weights * ~has_bit
        clear_count, before_starts, before_stops = (
            len(values) - set_counts[-1],
            set_counts[starts],
            set_counts[stops],
        )
        starts = np.where(has_bit, clear_count + before_starts, starts - before_starts)
        stops = np.where(has_bit, clear_count + before_stops, stops - before_stops)
        order = np.argsort(is_set, kind="stable")
        values, weights = values.take(order), weights.take(order)
    return found, exists
