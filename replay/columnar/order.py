"""Stream order, which depends only on the events' content."""

import numpy as np
import polars as pl

from replay.arrays import Ints, Mask, is_sorted, mark_run_starts
from replay.columnar.rows import Rows
from replay.kinds import Kind

_SAMPLE_SIZE = 256
_MIN_RUN_LENGTH = 16


def sort_rows(kind: Kind, rows: Rows, by: str = "available_at", run_boundaries: Ints | None = None) -> Rows:
    """Sort one partition's rows by `by`, instrument, `ts`, the rest of the primary key, then revision.

    `run_boundaries` are the indices at which sorted runs end, if the rows consist of such runs.
    """
    if len(rows) < 2:
        return rows
    times = rows.get_numpy(by)
    if "instrument" not in rows.arrays and (times[1:] > times[:-1]).all():
        return rows
    ranks = rows.rank_strings("instrument")
    order: Ints | None = None
    if not is_sorted(times):
        order = argsort_times(times)
        times, ranks = times.take(order), ranks.take(order)
    is_same_time = times[1:] == times[:-1]
    if (is_same_time & (ranks[1:] < ranks[:-1])).any():
        within = np.argsort(np.cumsum(mark_run_starts(times)) * (int(ranks.max()) + 1) + ranks, kind="stable")
        order, ranks = within if order is None else order.take(within), ranks.take(within)

    if (is_tie := is_same_time & (ranks[1:] == ranks[:-1])).any():
        order = np.arange(len(rows)) if order is None else order
        tied, groups = _find_tied_rows(is_tie, order, run_boundaries)
        indices = order.take(tied)
        ts = rows.get_numpy("ts").take(indices)
        if ((follows := groups[1:] == groups[:-1]) & (ts[1:] < ts[:-1])).any():
            by_ts = np.lexsort((ts, groups))
            indices, ts = indices.take(by_ts), ts.take(by_ts)
        if (follows & (ts[1:] == ts[:-1])).any():
            indices = indices.take(_sort_tied_rows(kind, rows.take(indices), groups))
        order[tied] = indices
    return rows if order is None or is_sorted(order) else rows.take(order)


def _find_tied_rows(is_tie: Mask, order: Ints, run_boundaries: Ints | None) -> tuple[Ints, Ints]:
    """Return the indices of the rows that tie with an adjacent row, and the group id of each."""
    follows = np.append(False, is_tie)
    tied = np.flatnonzero(follows | np.append(is_tie, False))
    groups = np.cumsum(~follows[tied])
    if run_boundaries is None:
        return tied, groups
    # A group from one run is in order already.
    runs = np.searchsorted(run_boundaries, order[tied], side="right")
    is_mixed = np.isin(groups, groups[follows[tied] & mark_run_starts(runs)], kind="table")
    return tied[is_mixed], groups[is_mixed]


def _sort_tied_rows(kind: Kind, rows: Rows, groups: Ints) -> Ints:
    key_names = dict.fromkeys(["ts", *kind.spec.primary_key, "revision"])
    names = [name for name in key_names if name in rows.arrays]
    frame = rows.to_frame(names).with_columns(group=pl.Series(groups))
    keys = [pl.col("group")]
    for name in names:
        if frame.schema[name] == pl.String:
            # Numeric ids sort as numbers, before any other text.
            keys.append(pl.col(name).cast(pl.Int128, strict=False))
        keys.append(pl.col(name))
    order = frame.select(pl.arg_sort_by(keys, nulls_last=True, maintain_order=True)).to_series()
    return order.to_numpy().astype(np.int64)


def argsort_times(times: Ints) -> Ints:
    """Return the stable order of `times`. Where most equal the previous one, only the others are sorted."""
    sample = times[: _SAMPLE_SIZE + 1]
    if np.count_nonzero(sample[1:] != sample[:-1]) >= len(sample) // _MIN_RUN_LENGTH:
        return times.argsort(kind="stable")
    starts = np.flatnonzero(mark_run_starts(times))
    order = times.take(starts).argsort(kind="stable")
    starts, sizes = starts.take(order), np.diff(starts, append=len(times)).take(order)
    # Each index is one more than the previous, except where a run starts.
    steps = np.ones(len(times), np.int64)
    steps[sizes.cumsum() - sizes] = starts - np.append(0, (starts + sizes - 1)[:-1])
    return steps.cumsum(out=steps)


def compute_merge_order(parts: list[Rows], by: str = "available_at") -> Ints | None:
    """Return the indices that stably sort the concatenated `parts`, or None if they are in order."""
    if len(parts) < 2:
        return None
    times = np.concatenate([part.get_numpy(by) for part in parts])
    return None if is_sorted(times) else argsort_times(times)


def merge_sorted(parts: list[Rows], by: str = "available_at") -> Rows:
    """Merge sorted `parts`. In a tie, the row of the earlier part comes first."""
    order, rows = compute_merge_order(parts, by), Rows.concat(parts)
    return rows if order is None else rows.take(order)
