"""Corrections: rows that contradict a stored fact, and so are stamped with the time of their import.

A correction is also stored as `StorageClass.REPEATED`, where rows are not numbered. There its `revision`
column is the `available_at` that it would have had as an initial revision. For any other row it is 0.
"""

import polars as pl

from ingest.transaction.matching import anti_join
from replay.columnar.rows import Rows

_ORIGINAL_TIME = "revision"

IS_CORRECTION = pl.col(_ORIGINAL_TIME) != 0


def assign_correction_times(rows: pl.DataFrame, now: int) -> pl.DataFrame:
    """Stamp the rows that have `corrects` set at `now`, or just after their fact's `latest` time."""
    corrected_at = pl.max_horizontal(now - 1, "latest") + pl.col("corrects").cum_sum().over("key_id")
    return rows.with_columns(
        pl.when("corrects").then(corrected_at).otherwise("available_at").alias("available_at"),
        pl.when("corrects").then("available_at").otherwise(0).alias(_ORIGINAL_TIME),
    )


def find_promoted_corrections(rows: Rows, stored: Rows, identity: list[str]) -> Rows:
    """Return the corrections among `rows` that `stored` lacks, as the initial revisions they may now be."""
    corrections = anti_join(rows.filter(rows.get_numpy(_ORIGINAL_TIME) != 0), stored, identity)
    restored = corrections.with_numpy(available_at=corrections.get_numpy(_ORIGINAL_TIME))
    return restored.with_constants(**{_ORIGINAL_TIME: 0})


def promote_corrections(history: pl.DataFrame) -> pl.DataFrame:
    """Make each correction that is its fact's first row the initial revision."""
    if not history.select(IS_CORRECTION.any()).item():
        return history
    is_promoted = IS_CORRECTION & (pl.col("available_at") == pl.col("available_at").min().over("key_id"))
    return history.with_columns(
        pl.when(is_promoted).then(_ORIGINAL_TIME).otherwise("available_at").alias("available_at"),
        pl.when(is_promoted).then(0).otherwise(_ORIGINAL_TIME).alias(_ORIGINAL_TIME),
    )


def find_superseded(rows: pl.DataFrame, pairs: pl.DataFrame) -> pl.DataFrame:
    """Return the `row` of each fact's last incoming row that equals a stored row but not the latest one.

    `pairs` comes from `join_known_rows`. `is_reverted` is true where the row's source has since given
    another value. A dated row is compared only with the rows for its time, as later ones are its history.
    """
    if pairs["agrees"].all():
        return pl.DataFrame(schema={"row": rows.schema["row"], "is_reverted": pl.Boolean})
    last_rows = rows.sort("available_at").unique("key_id", keep="last")["row"].implode()
    time = pl.col("available_at")
    is_for_same_time = (time == pl.col("available_at_known")) | (time == pl.col(f"{_ORIGINAL_TIME}_known"))
    agrees = pl.col("agrees")
    return (
        pairs.filter(pl.col("row").is_in(last_rows), ~pl.col("dated") | is_for_same_time)
        .sort("available_at_known")
        .group_by("row")
        .agg(
            is_superseded=agrees.any() & ~agrees.last(),
            is_reverted=~agrees.filter(pl.col("source") == pl.col("source_known")).last().fill_null(True),
        )
        .filter("is_superseded")
        .drop("is_superseded")
    )
