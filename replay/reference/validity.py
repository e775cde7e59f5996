"""Validity intervals: a revision applies from when it is both effective and available until the next."""

from collections.abc import Sequence

import polars as pl

from replay.calendars import get_trade_date_start
from replay.columnar.rows import Rows
from replay.kinds import ACTION, Kind
from replay.scan import fold
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.times import LATEST

NEVER = LATEST + 1
"""The `until` of an interval that has no end."""


def get_revision_columns(kind: Kind, columns: Sequence[str]) -> list[str]:
    """Return `columns` after those that `compute_validity_intervals` requires."""
    return list(dict.fromkeys([*kind.primary_key, "ts", "available_at", "revision", "retracted", *columns]))


def read_revision_frame(
    snapshot: ReadSnapshot, kind: Kind, selection: Selection, as_of: int, columns: Sequence[str]
) -> pl.DataFrame:
    """Return `columns` of every selected revision that is available at `as_of`, in no defined order."""
    by_partition = fold.read_revisions(snapshot, kind, selection, as_of, columns)
    return Rows.concat(list(by_partition.values())).to_frame(columns)


def select_latest_revisions(revisions: pl.DataFrame, key: Sequence[str]) -> pl.DataFrame:
    """Return for each `key` the last row with the highest `revision`, even a retraction, in input order."""
    indexed = revisions.select(*key, "revision").with_row_index("_index")
    ordered = indexed.sort("revision", maintain_order=True)
    return revisions[ordered.unique(key, keep="last")["_index"].sort()]


def select_current_revisions(revisions: pl.DataFrame, key: Sequence[str]) -> pl.DataFrame:
    """Return the rows of `select_latest_revisions` that are not retractions."""
    return select_latest_revisions(revisions, key).filter(~pl.col("retracted"))


def compute_validity_intervals(kind: Kind, revisions: pl.DataFrame, as_of: int = LATEST) -> pl.DataFrame:
    """Return the revisions that start to apply by `as_of`, each in [`since`, `until`), ordered by `since`.

    `revisions` must have every revision of its facts. `announced_at` is the first one's `available_at`.
    """
    available_at = pl.col("available_at")
    until, announced_at = pl.lit(NEVER), available_at
    if revisions["revision"].max():
        until = available_at.shift(-1, fill_value=NEVER).over(kind.primary_key, order_by="revision")
        announced_at = available_at.min().over(kind.primary_key)
    effective_at = get_trade_date_start(pl.col("ts")) if kind is ACTION else pl.col("ts")
    since = pl.max_horizontal(effective_at, "available_at")
    return (
        revisions.lazy()
        .with_columns(since=since, until=until, announced_at=announced_at)
        .filter(~pl.col("retracted"), pl.col("since") < pl.col("until"), pl.col("since") <= as_of)
        .drop("revision", "retracted")
        .sort(list(dict.fromkeys(["since", "ts", *kind.primary_key])))
        .collect()
    )


def read_validity_intervals(
    snapshot: ReadSnapshot, kind: Kind, selection: Selection, as_of: int, columns: Sequence[str]
) -> pl.DataFrame:
    """Return the validity intervals that start by `as_of`, with the ends that are known at `as_of`."""
    revisions = read_revision_frame(snapshot, kind, selection, as_of, get_revision_columns(kind, columns))
    return compute_validity_intervals(kind, revisions, as_of)


def select_valid_at(intervals: pl.DataFrame, time: int) -> pl.DataFrame:
    """Return the rows whose interval contains `time`, without `since` and `until`."""
    return intervals.filter(pl.col("since") <= time, pl.col("until") > time).drop("since", "until")
