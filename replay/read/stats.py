"""Computes counts and coverage as of one time, in one scan that keeps a row for each series."""

import polars as pl

from replay.columnar.rows import Rows
from replay.events import CONSTRUCTED
from replay.kinds import BAR, UTC_NS, PartitionKey
from replay.scan import fold
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection

_GROUP = ["source", "check"]
_AGGREGATIONS = (
    pl.sum("count", "revised"),
    pl.min("first_ts"),
    pl.max("last_ts", "available_at"),
    pl.col("close").get(pl.col("last_ts").arg_max(), null_on_oob=True),
)
_MAX_UNMERGED_ROWS = 100_000


def compute_stats(
    snapshot: ReadSnapshot, selection: Selection, as_of: int, by_instrument: bool
) -> pl.DataFrame:
    summaries = {PartitionKey(BAR, "1s"): [_summarize_series(Rows.concat([]))]}
    for kind in dict.fromkeys(kind for kind, _ in filter(selection.matches_partition, snapshot.partitions)):
        for partition, rows in fold.iter_as_of(snapshot, kind, selection, as_of, columns=["close"]):
            parts = summaries.setdefault(partition, [])
            parts.append(_summarize_series(rows))
            if sum(map(len, parts[1:])) > max(_MAX_UNMERGED_ROWS, len(parts[0])):
                parts[:] = [_merge_summaries(pl.concat(parts))]
    return pl.concat(
        _build_stats_rows(partition, _merge_summaries(pl.concat(summaries[partition])), by_instrument)
        for partition in sorted(summaries, key=lambda partition: partition.sort_key)
    )


def _summarize_series(rows: Rows) -> pl.DataFrame:
    facts = rows.to_frame([*_GROUP, "instrument", "ts", "available_at", "revision", "close"])
    counts = {"count": pl.lit(1, pl.Int64), "revised": (pl.col("revision") > 0).cast(pl.Int64)}
    return _merge_summaries(facts.with_columns(**counts, first_ts="ts", last_ts="ts"))


def _merge_summaries(series: pl.DataFrame) -> pl.DataFrame:
    return series.group_by(*_GROUP, "instrument").agg(_AGGREGATIONS)


def _build_stats_rows(partition: PartitionKey, series: pl.DataFrame, by_instrument: bool) -> pl.DataFrame:
    key = [*_GROUP, "instrument"] if by_instrument else _GROUP
    series = series.sort("last_ts", "instrument", descending=[True, False])
    groups = series.group_by(key).agg(
        *_AGGREGATIONS,
        instruments=pl.len().cast(pl.Int64),
        last_instrument=pl.first("instrument"),
        last_close=pl.first("close"),
    )
    return groups.sort(key).select(
        pl.lit(partition.kind.name).alias("kind"),
        pl.lit(partition.timeframe or None, pl.String).alias("timeframe"),
        *key,
        (pl.col("source") == CONSTRUCTED).alias("constructed"),
        pl.col("instruments", "count", "revised"),
        pl.col("first_ts", "last_ts").cast(UTC_NS),
        pl.col("available_at").cast(UTC_NS).alias("last_available_at"),
        pl.col("last_instrument", "last_close"),
    )
