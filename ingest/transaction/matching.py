"""Matches rows by columns. It sorts by series, which is much faster than hashing on sorted runs."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import polars as pl

from ingest.transaction.spans import compute_series_order
from replay.arrays import Ints, Mask, mark_run_starts
from replay.columnar.rows import Rows

NO_ROWS = Rows(0, {}, {})

_SERIES_KEY = ("instrument", "ts")


def concat_rows(parts: Iterable[Rows]) -> Rows:
    """Concatenate the non-empty `parts`. An empty one would turn the constant columns into arrays."""
    return Rows.concat([rows for rows in parts if len(rows)])


def compute_group_ids(parts: Sequence[Rows], columns: Collection[str]) -> list[Ints]:
    """Return for each row the index, in the concatenated `parts`, of the first row with equal `columns`."""
    group_ids = _find_first_indices(concat_rows(rows.select(columns) for rows in parts), columns)
    return np.split(group_ids, np.cumsum([len(rows) for rows in parts[:-1]]))


def compute_semi_join_mask(rows: Rows, others: Rows, columns: Collection[str]) -> Mask:
    """Return a mask over `rows`: true where a row of `others` has equal `columns`."""
    if not len(rows) or not len(others):
        return np.zeros(len(rows), np.bool_)
    return compute_group_ids([others, rows], columns)[1] < len(others)


def semi_join(rows: Rows, others: Rows, columns: Collection[str]) -> Rows:
    return rows.filter(compute_semi_join_mask(rows, others, columns))


def anti_join(rows: Rows, others: Rows, columns: Collection[str]) -> Rows:
    return rows.filter(~compute_semi_join_mask(rows, others, columns))


def diff_rows(old: Rows, new: Rows, columns: Collection[str]) -> tuple[Rows, Rows]:
    """Return the rows that only `old` has, and those that only `new` has."""
    if not len(old) or not len(new):
        return old, new
    old_ids, new_ids = compute_group_ids([old, new], columns)
    return old.filter(~np.isin(old_ids, new_ids, kind="table")), new.filter(new_ids >= len(old))


def compare_rows(left: Rows, right: Rows, columns: Iterable[str]) -> Mask:
    """Return a mask: true where `left` and `right` have equal `columns` at that index. Nulls are equal."""
    is_equal = np.ones(len(left), np.bool_)
    for name in columns:
        if name in left.arrays or name in right.arrays:
            is_equal &= left.get_series(name).eq_missing(right.get_series(name)).to_numpy()
        else:
            is_equal &= left.constants.get(name) == right.constants.get(name)
    return is_equal


def _find_first_indices(rows: Rows, columns: Collection[str]) -> Ints:
    positions = np.arange(len(rows))
    if len(rows) < 2:
        return positions
    if not all(name in columns for name in _SERIES_KEY):
        return _group_by_hash(rows, positions)
    order = compute_series_order(rows.select(_SERIES_KEY))
    ranks, ts = rows.rank_strings("instrument"), rows.get_numpy("ts")
    starts = mark_run_starts(*((ranks, ts) if order is None else (ranks.take(order), ts.take(order))))
    if starts.all():
        return positions
    order = positions if order is None else order
    first_indices = np.empty_like(positions)
    first_indices[order] = order[starts].take(np.cumsum(starts) - 1)

    values = rows.select(rows.arrays.keys() - _SERIES_KEY)
    if values.arrays:
        repeats = np.flatnonzero(first_indices != positions)
        first_rows = values.take(first_indices[repeats])
        unequal = repeats[~compare_rows(values.take(repeats), first_rows, values.arrays)]
        # Rows that differ from the first row of their `ts` may still equal each other.
        ambiguous = unequal[np.bincount(first_indices[unequal]).take(first_indices[unequal]) > 1]
        first_indices[unequal] = unequal
        first_indices[ambiguous] = _group_by_hash(rows.take(ambiguous), ambiguous)
    return first_indices


def _group_by_hash(rows: Rows, positions: Ints) -> Ints:
    if not len(rows) or not rows.arrays:
        return positions[:1].repeat(len(rows))
    frame = rows.to_frame(rows.arrays).with_columns(position=pl.Series(positions))
    return frame.select(pl.min("position").over(list(rows.arrays))).to_series().to_numpy()
