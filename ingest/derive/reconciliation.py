"""Makes the stored derived events equal to the expected ones, with the fewest changes."""

from functools import cache

import numpy as np
import polars as pl

from ingest.derive.pruned import exclude_pruned
from ingest.parsing.availability import clamp_to_span_ends
from ingest.transaction import history
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.columnar.rows import Rows
from replay.events import CHECK_SOURCE, CONSTRUCTED
from replay.kinds import BAR, FLAG, Kind, PartitionKey
from replay.lake.files import StorageClass
from replay.reference.validity import select_current_revisions


def load_stored_events(
    transaction: Transaction, partition: PartitionKey, spans: Spans, checks: list[str] | None = None
) -> pl.DataFrame:
    """Return the events in `spans`, with a boolean column `recorded`. `checks` selects among flags."""
    parts, kind = [], partition.kind
    for storage_class in (StorageClass.BACKFILLED, StorageClass.RECORDED):
        rows = transaction.load_rows(partition, spans, [storage_class])
        if checks is not None and rows:
            rows = rows.filter(rows.map_strings("check", checks.__contains__, np.bool_))
        if rows:
            is_recorded = storage_class is StorageClass.RECORDED
            parts.append(rows.to_frame(kind.columns).with_columns(recorded=is_recorded))
    return pl.concat(parts) if parts else _build_empty_frame(tuple(kind.polars_schema.items())).clone()


@cache
def _build_empty_frame(schema: tuple[tuple[str, pl.DataType], ...]) -> pl.DataFrame:
    """It is cached, since building it costs the recorder more than a load that finds nothing."""
    return pl.DataFrame(schema=[*schema, ("recorded", pl.Boolean())])


def reconcile_flags(
    transaction: Transaction, timeframe: str, expected: pl.DataFrame, stored: pl.DataFrame, spans: Spans
) -> None:
    """Reconcile `expected` flags, which have `instrument`, `ts`, `check`, `available_at` and `retracted`."""
    rows = Rows.from_frame(expected).with_constants(timeframe=timeframe, source=CHECK_SOURCE)
    reconcile_derived_events(transaction, PartitionKey(FLAG, timeframe), rows, stored, spans)


def reconcile_derived_events(
    transaction: Transaction, partition: PartitionKey, expected: Rows, stored: pl.DataFrame, spans: Spans
) -> None:
    """Rebuild the revisions of the keys in `expected` and `stored`, from `spans.since` on.

    An expected row is a key's state from its `available_at` on; of two with the same time, the later row
    wins. A stored key without one is retracted. A row after `transaction.now` schedules a recompute.
    """
    kind, spans = partition.kind, transaction.clamp_since(spans)
    expected, stored = exclude_pruned(transaction, partition, expected, stored, spans)
    expected = clamp_to_span_ends(transaction.settings, partition, expected, is_derived=True)
    if expected := expected.with_constants(revision=0):
        times = np.maximum(expected.get_numpy("available_at"), spans.since[spans.find_row_indices(expected)])
        expected = expected.with_numpy(available_at=times)
        stored_keys = Rows.from_frame(stored.select(history.get_key_columns(kind)))
        needs_rebuild = history.find_duplicate_keys(kind, expected, stored_keys) | (times > transaction.now)
        needs_rebuild |= transaction.find_closed_rows(expected, _get_bar_partition(partition))
        initial_revisions = expected.filter(~needs_rebuild & ~expected.get_numpy("retracted"))
        transaction.add_rows(partition, initial_revisions)
        transaction.report.added[kind.name] += len(initial_revisions)
        expected = expected.filter(needs_rebuild)
    if expected or len(stored):
        _rebuild_histories(transaction, partition, expected.to_frame(kind.columns), stored, spans)


def _get_bar_partition(partition: PartitionKey) -> PartitionKey | None:
    """Return the partition of the bars that a derived `partition` refers to, if there is one."""
    return PartitionKey(BAR, partition.timeframe) if partition.timeframe else None


def _rebuild_histories(
    transaction: Transaction,
    partition: PartitionKey,
    expected: pl.DataFrame,
    stored: pl.DataFrame,
    spans: Spans,
) -> None:
    kind, key, now = partition.kind, history.get_key_columns(partition.kind), transaction.now
    if transaction.is_append_only:
        since = pl.lit(now)
        if kind is BAR:
            # A revision of a bar that is already released waits for no grace period.
            expected = expected.update(stored.select(*key, available_at=since).unique(), on=key)
    else:
        since = pl.col("instrument").replace_strict(spans.instruments, spans.since, return_dtype=pl.Int64)
    is_vendor = (pl.col("source") != CONSTRUCTED) & (kind is BAR)
    expected = _merge_revisions(kind, expected, stored, since, is_vendor)

    is_future = (pl.col("available_at") > now) & ~is_vendor
    deferred, expected = expected.filter(is_future), expected.filter(~is_future)
    if transaction.is_append_only:
        expected, stored = expected.filter(pl.col("available_at") == now, ~is_vendor), stored.clear()
    elif len(immutable := _find_immutable_keys(transaction, partition, stored, expected)):
        histories = (frame.join(immutable, key, how="semi") for frame in (stored, expected))
        columns = [*key, *kind.value_columns]
        states = pl.concat(select_current_revisions(frame, key)[columns] for frame in histories)
        differences = states.unique(keep="none").with_columns(available_at=pl.lit(now, pl.Int64))
        deferred = pl.concat([deferred, differences], how="diagonal")
        stored, expected = (frame.join(immutable, key, how="anti") for frame in (stored, expected))
    for due_ns, ts, instruments in deferred.group_by("available_at", "ts").agg("instrument").iter_rows():
        transaction.schedule_recompute(due_ns, _get_bar_partition(partition) or partition, ts, instruments)
    history.replace_frame(transaction, partition, stored, expected)


def _merge_revisions(
    kind: Kind, expected: pl.DataFrame, stored: pl.DataFrame, since: pl.Expr, is_vendor: pl.Expr
) -> pl.DataFrame:
    """Return the numbered revisions: `stored` before `since`, `expected` from then on, and vendor rows."""
    key, is_first = history.get_key_columns(kind), history.is_first_of_key(kind)
    kept = stored.filter(is_vendor | (pl.col("available_at") < since))
    retractions = stored.filter(~is_vendor).unique(key).with_columns(available_at=since, retracted=True)
    events = pl.concat(frame.select(kind.columns) for frame in (retractions, expected, kept))
    events = events.sort(*key, "available_at", maintain_order=True)
    if stored.select(is_vendor.any()).item():
        # No bar is constructed after a vendor's bar with the same key.
        events = events.filter(is_vendor | (is_vendor.cum_sum().over(key) == 0))
    is_superseded = (pl.col("available_at") == pl.col("available_at").shift(-1)) & ~is_first.shift(-1)
    events = events.filter(~is_superseded.fill_null(False) | is_vendor)
    events = events.filter(history.is_changed_revision(kind) | is_vendor)
    events = events.filter(~(is_first & pl.col("retracted")) | is_vendor)
    # A retraction repeats the values of the revision before it.
    values = pl.col(name for name in kind.value_columns if name != "retracted")
    repeated = pl.when(pl.col("retracted") & ~is_vendor).then(values.shift()).otherwise(values)
    return history.assign_revisions(kind, events.with_columns(repeated))


def _find_immutable_keys(
    transaction: Transaction, partition: PartitionKey, stored: pl.DataFrame, expected: pl.DataFrame
) -> pl.DataFrame:
    """Return the keys whose history followers have received. Only the journal can add revisions to them."""
    kind, key = partition.kind, history.get_key_columns(partition.kind)
    parts = [stored.filter("recorded").select(key)]
    if transaction.recorded_range is not None:
        for left, right in ((stored, expected), (expected, stored)):
            changed = history.subtract_frames(kind, left, right)
            rows = Rows.from_frame(changed.select("instrument", "available_at"))
            is_closed = transaction.find_closed_rows(rows, _get_bar_partition(partition))
            parts.append(changed.filter(is_closed).select(key))
    return pl.concat(parts)
