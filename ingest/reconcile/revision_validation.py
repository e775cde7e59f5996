"""Rejects an import that revises most of what it overlaps, or repeats it at other times, as a mistake."""

import numpy as np
import polars as pl

from ingest.reconcile import offset_detection
from ingest.reconcile.revisions import join_known_rows
from ingest.reconcile.rewrite import compute_spans
from ingest.transaction.history import filter_vendor_rows, get_key_columns, to_keyed_frame
from ingest.transaction.matching import compute_group_ids
from ingest.transaction.spans import Spans
from ingest.transaction.spool import Spool
from ingest.transaction.transaction import Transaction
from replay.columnar.rows import Rows
from replay.errors import InputError
from replay.kinds import PartitionKey
from replay.timeframes import parse_timeframe
from replay.times import DAY, HOUR, to_text

MAX_UNCHECKED_REVISIONS = 10
"""Up to this many revised rows are accepted, whatever fraction of the overlap they are."""

_MAX_NOTE_COUNT = 3
_TOTALS = pl.sum("incoming", "in_stored_span", "stored", "overlapping", "revising"), pl.min("file")
# Corrections that are scattered over a span are few relative to the rows stored in that span.
_REVISES_MOST = (
    2 * pl.col("revising") > pl.col("overlapping"),
    2 * pl.col("in_stored_span") > pl.col("stored"),
)
_MAY_BE_SHIFTED = pl.col("incoming") > pl.max_horizontal("overlapping", offset_detection.MAX_SHIFTED_ROWS)


def validate_corrections(transaction: Transaction, spool: Spool) -> None:
    """Raise `InputError` if the import revises most of what it overlaps. Else note conflicts of sources."""
    base, origins = transaction.open_snapshot(transaction.base), transaction.origins
    for partition in spool.partitions:
        comparisons = [
            _compare_with_stored(base, partition, chunk, part)
            for chunk in spool.iter_frames(partition)
            for part in base.split_spans(partition, compute_spans(chunk))
        ]
        counts, conflicts = map(pl.concat, zip(*comparisons, strict=True))
        by_series = counts.group_by("instrument").agg(_TOTALS).sort("instrument")
        total = by_series.select(pl.lit(f"{len(by_series):,} instruments").alias("instrument"), *_TOTALS)
        suspects = pl.concat([by_series, total]).filter(_REVISES_MOST)
        rejected = suspects.filter(pl.col("revising") > MAX_UNCHECKED_REVISIONS)
        maybe_shifted = suspects.filter(_MAY_BE_SHIFTED)
        if rejected.is_empty() and len(maybe_shifted):
            shifted = offset_detection.find_shifted_series(base, partition, spool.iter_frames(partition))
            rejected = maybe_shifted.join(shifted, "instrument", how="semi")
        for row in rejected.head(1).iter_rows(named=True):
            raise InputError(
                f"{origins[row['file']]} would revise {row['revising']:,} of the {row['overlapping']:,} "
                f"stored {_format_partition(partition)} events that it overlaps, of {row['instrument']}. If "
                "those are wrong, as from another time zone, give --replace; if they were since restated, "
                "give --known-at"
            )
        listed = conflicts.sort("instrument", "ts").head(_MAX_NOTE_COUNT)
        transaction.report.notes += [
            f"conflict: {source} ({origins[file]}) and {other} disagree on the {_format_partition(partition)}"
            f" of {instrument} at {to_text(ts)}; both are kept, and {source}'s is the later revision"
            for instrument, ts, source, other, file in listed.iter_rows()
        ]
        if len(conflicts) > _MAX_NOTE_COUNT:
            transaction.report.notes.append(f"conflict: and on {len(conflicts) - _MAX_NOTE_COUNT:,} more")


def validate_no_shifted_copies(
    transaction: Transaction, spool: Spool, partition: PartitionKey, stored: Spans, has_zone: bool
) -> None:
    """Raise `InputError` if the import's rows are stored at other times. `stored` is the series before it.

    Such rows may revise nothing: they fall between their stored copies, or next to them. The latter is
    checked only with `has_zone`, so any other import that appends to a series costs nothing here.
    """
    margin_ns = offset_detection.MAX_ZONE_OFFSET_NS * has_zone
    added = (spans.widen(margin_ns) for spans in transaction.backfilled.get(partition, ()))
    if not any(map(stored.intersects, added)):
        return
    undated = (chunk.filter(~pl.col("dated")) for chunk in spool.iter_frames(partition))
    base = transaction.open_snapshot(transaction.base)
    shifted = offset_detection.find_shifted_series(base, partition, undated)
    is_mistake = offset_detection.is_zone_offset(pl.col("shift")) & has_zone
    if partition.timeframe:
        is_mistake |= pl.col("shift") % min(parse_timeframe(partition.timeframe).ns, DAY) != 0
    for file, instrument, shift in shifted.filter(is_mistake)["file", "instrument", "shift"].rows():
        raise InputError(
            f"{transaction.origins[file]} holds {_format_partition(partition)} events of {instrument} that "
            f"are stored {abs(shift) / HOUR:g} h {'later' if shift > 0 else 'earlier'}. If those are in the "
            "wrong time zone, give --replace"
        )


def _format_partition(partition: PartitionKey) -> str:
    return f"{partition.timeframe} {partition.kind.name}".strip()


def _compare_with_stored(
    base: Transaction, partition: PartitionKey, chunk: pl.DataFrame, spans: Spans
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the counts of `_TOTALS` by instrument, and the rows that contradict another source.

    `stored` counts the facts within `spans`, and `in_stored_span` the incoming rows between those.
    """
    kind, stored = partition.kind, filter_vendor_rows(base.load_rows(partition, spans))
    rows = chunk.filter(pl.col("ts").is_between(*spans.bounds), ~pl.col("dated"), ~pl.col("retracted"))
    key = get_key_columns(kind)
    key_ids, stored_ids = compute_group_ids([Rows.from_frame(rows[key]), stored], key)
    rows = rows.with_columns(key_id=pl.Series(key_ids)).with_row_index("row")
    known = to_keyed_frame(kind, stored.with_numpy(key_id=stored_ids).filter(stored_ids < len(rows)))
    revises, other = ~pl.col("agrees").any(), pl.col("source_known").max_by("revision_known")
    matches = join_known_rows(kind, rows, known).group_by("row").agg(revises=revises, other=other)
    facts = stored.select(["instrument", "ts"]).take(np.unique(stored_ids, return_index=True)[1])
    by_series = facts.to_frame(["instrument", "ts"]).group_by("instrument")
    bounds = by_series.agg(stored=pl.len(), first_ts=pl.min("ts"), last_ts=pl.max("ts"))
    rows = rows.join(matches, "row", how="left").join(bounds, "instrument")
    counts = rows.group_by("instrument").agg(
        incoming=pl.len(),
        in_stored_span=pl.col("ts").is_between("first_ts", "last_ts").sum(),
        stored=pl.first("stored"),
        overlapping=pl.col("revises").count(),
        revising=pl.col("revises").sum(),
        file=pl.col("file").filter("revises").min(),
    )
    conflicts = rows.filter("revises", pl.col("source") != pl.col("other"))
    return counts, conflicts.select("instrument", "ts", "source", "other", "file")
