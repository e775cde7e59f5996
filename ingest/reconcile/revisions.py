"""Classifies each incoming row: a new fact, a repeat, a copy with more fields, a revision or a correction."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from ingest.reconcile.corrections import IS_CORRECTION, assign_correction_times, find_superseded
from ingest.reconcile.filings import get_filer_ids
from ingest.reconcile.sequence_numbers import assign_sequence_numbers
from ingest.transaction import history
from ingest.transaction.history import RowsByStorageClass
from ingest.transaction.matching import NO_ROWS, anti_join, compare_rows, concat_rows
from ingest.transaction.spans import Spans
from ingest.transaction.spool import PROVENANCE, pack_rows
from ingest.transaction.transaction import CHUNK_ROWS, EVENT_CLASSES, Transaction
from replay.arrays import Ints
from replay.columnar.rows import Rows
from replay.errors import RowError
from replay.events import CONSTRUCTED
from replay.kinds import Kind, PartitionKey
from replay.lake.files import StorageClass
from replay.reference.validity import select_latest_revisions
from replay.times import LATEST, to_text

ALREADY_STORED = "already stored"
CORRECTIONS = "corrections"
SUPERSEDED = "rows equal a superseded revision (--known-at stores them as the latest)"
HELD_BACK = "held back, as the recorder has closed their time (--backdate stores them)"


def reconcile_rows(
    transaction: Transaction,
    partition: PartitionKey,
    incoming: pl.DataFrame | Rows,
    *,
    has_unique_keys: bool = False,
) -> None:
    """Merge stamped rows into `transaction`. `has_unique_keys` means that no primary key repeats in them."""
    rows = incoming if isinstance(incoming, Rows) else pack_rows(incoming)
    if not len(rows):
        return
    parts = list(transaction.split_spans(partition, spans := Spans.from_rows(rows)))
    if len(parts) == 1:
        _reconcile_chunk(transaction, partition, rows, spans, has_unique_keys)
        return
    for chunk in filter(len, (part.filter_rows(rows) for part in parts)):
        _reconcile_chunk(transaction, partition, chunk, Spans.from_rows(chunk), has_unique_keys)


def _reconcile_chunk(
    transaction: Transaction, partition: PartitionKey, incoming: Rows, spans: Spans, has_unique_keys: bool
) -> None:
    kind, stored = partition.kind, history.load_by_storage_class(transaction, partition, spans)
    columns, id_field = [*kind.columns, *PROVENANCE], kind.spec.sequence_field
    if id_field and id_field not in incoming.constants and incoming.get_array(id_field).null_count:
        events = concat_rows(stored[storage_class] for storage_class in EVENT_CLASSES)
        numbered = assign_sequence_numbers(transaction, kind, incoming.to_frame(columns), events)
        transaction.report.counts[ALREADY_STORED] += len(incoming) - len(numbered)
        if numbered.is_empty():
            return
        spans = Spans.from_rows(incoming := pack_rows(numbered))
        has_unique_keys = False
    rows = incoming.select(kind.fields)
    if has_unique_keys and not any(stored.values()) and transaction.recorded_range is None:
        _add_initial_revisions(transaction, partition, rows, spans)
        return
    key_ids, stored = history.assign_key_ids(kind, rows, stored)
    key_counts = np.bincount(np.concatenate([key_ids, *(one.get_numpy("key_id") for one in stored.values())]))
    needs_merge = key_counts.take(key_ids) > 1
    if (recorded_range := transaction.recorded_range) is not None:
        needs_merge |= recorded_range.contains_rows(rows)
        needs_merge |= recorded_range.find_late_announcements(partition, rows, transaction.started_at)
        needs_merge |= rows.get_numpy("available_at") >= transaction.started_at

    if len(new_rows := rows.filter(~needs_merge)):
        spans = Spans.from_rows(new_rows) if needs_merge.any() else spans
        _add_initial_revisions(transaction, partition, new_rows, spans)
    if not needs_merge.any():
        return
    duplicates = _find_exact_duplicates(kind, rows, stored[StorageClass.BACKFILLED], key_counts)
    transaction.report.counts[ALREADY_STORED] += len(duplicates)
    needs_merge[duplicates] = False
    group_ids = np.where(needs_merge, key_ids // (CHUNK_ROWS // 4), -1)
    for group_id in np.unique(group_ids[needs_merge]):
        in_group = group_ids == group_id
        frame = incoming.with_numpy(key_id=key_ids).filter(in_group).to_frame([*columns, "key_id"])
        group = {name: part.filter(in_group.take(part.get_numpy("key_id"))) for name, part in stored.items()}
        frame = _merge_duplicate_rows(kind, frame, transaction.origins)
        _apply_revisions(transaction, partition, frame, group)


def _add_initial_revisions(
    transaction: Transaction, partition: PartitionKey, rows: Rows, spans: Spans
) -> None:
    transaction.add_rows(partition, rows.with_constants(revision=0), spans=spans)
    transaction.mark_changed(partition, spans)
    transaction.report.added[partition.kind.name] += len(rows)


def _find_exact_duplicates(kind: Kind, rows: Rows, backfilled: Rows, key_counts: Ints) -> Ints:
    """Return the indices of the `rows` that equal the only stored row of their key."""
    is_only_row = key_counts.take(backfilled.get_numpy("key_id")) == 2
    stored = history.filter_vendor_rows(backfilled.filter(is_only_row))
    indices: Ints = stored.get_numpy("key_id")
    return indices[compare_rows(rows.take(indices), stored, [*kind.value_columns, "available_at"])]


def _merge_duplicate_rows(kind: Kind, incoming: pl.DataFrame, origins: Sequence[str]) -> pl.DataFrame:
    """Merge one file's rows for one key and time. Raise `InputError` if their values conflict."""
    key = ["key_id", "available_at", "file"]
    is_duplicate = incoming.select(key).is_duplicated()
    if not is_duplicate.any():
        return incoming
    groups = incoming.filter(is_duplicate).group_by(key, maintain_order=True)
    identity = pl.first("instrument", *["ts"] * kind.is_ts_fixed)
    value_counts = groups.agg("line", identity, pl.col(kind.value_columns).drop_nulls().n_unique())
    conflicts = value_counts.filter(pl.max_horizontal(kind.value_columns) > 1)
    for row in conflicts.head(1).iter_rows(named=True):
        column = next(kind.fields[name].label for name in kind.value_columns if row[name] > 1)
        subject = row["instrument"] or "the market"
        ts_text = f" at {to_text(row['ts'])}" if kind.is_ts_fixed else ""
        raise RowError(
            f"{origins[row['file']]}, lines {' and '.join(map(str, row['line'][:5]))}, column {column}: "
            f"two values for one {kind.name} of {subject}{ts_text}, known at the same time",
            conflicts["line"].explode(),
        )
    merged = groups.agg(pl.exclude(*key, "dated").drop_nulls().first(), pl.col("dated").any())
    return pl.concat([incoming.filter(~is_duplicate), merged.select(incoming.columns)])


def _apply_revisions(
    transaction: Transaction, partition: PartitionKey, incoming: pl.DataFrame, stored: RowsByStorageClass
) -> None:
    # A key with an immutable event cannot be renumbered, so its whole history is immutable.
    if len(immutable := concat_rows(stored[name] for name in transaction.immutable_classes)):
        key_ids = immutable.get_numpy("key_id")
        masks = {name: np.isin(rows.get_numpy("key_id"), key_ids) for name, rows in stored.items()}
        events = concat_rows(stored[name].filter(masks[name]) for name in EVENT_CLASSES)
        is_immutable = np.isin(incoming["key_id"].to_numpy(), key_ids)
        _append_revisions(transaction, partition, incoming.filter(is_immutable), events)
        incoming = incoming.filter(~is_immutable)
        stored = {name: rows.filter(~masks[name]) for name, rows in stored.items()}
    if incoming.is_empty():
        return
    backfilled, repeated = stored[StorageClass.BACKFILLED], stored[StorageClass.REPEATED]
    kind = partition.kind
    inputs = history.to_keyed_frame(kind, reconstruct_input_rows(kind, backfilled, repeated))
    file_rank = pl.col("file").rank("dense").over("key_id") if incoming["file"].n_unique() > 1 else pl.lit(1)
    for _, rows in sorted(incoming.with_columns(_rank=file_rank).partition_by("_rank", as_dict=True).items()):
        inputs = _merge_file_rows(transaction, partition, rows, inputs)
    rebuild_revisions(transaction, partition, inputs, backfilled, repeated)


def reconstruct_input_rows(kind: Kind, backfilled: Rows, repeated: Rows) -> Rows:
    """Return the stored rows as imported, before repeats were dropped and values were filled forward."""
    events, key = history.filter_vendor_rows(backfilled), [*history.get_key_columns(kind), "available_at"]
    return concat_rows([repeated, anti_join(events, repeated, key).with_constants(revision=0)])


def rebuild_revisions(
    transaction: Transaction, partition: PartitionKey, inputs: pl.DataFrame, backfilled: Rows, repeated: Rows
) -> None:
    """Replace the stored rows `backfilled` and `repeated` with the revisions that `inputs` produce."""
    kind, vendor_rows = partition.kind, history.filter_vendor_rows(backfilled)
    inputs = inputs.sort("key_id", "available_at").with_columns(pl.col("revision").fill_null(0))
    history_key, is_changed = [pl.col("key_id")], history.is_changed_revision(kind)
    if (filers := get_filer_ids(transaction, kind, inputs)) is not None:
        history_key.append(pl.lit(filers))
        is_changed |= pl.lit(filers.ne_missing(filers.shift()))
    # A null never erases an earlier value.
    sparse = [name for name in kind.value_columns if 0 < inputs[name].null_count() < len(inputs)]
    filled = inputs.with_columns(pl.col(sparse).forward_fill().over(history_key)) if sparse else inputs
    is_event = filled.select(is_changed).to_series()
    events = history.assign_revisions(kind, filled.filter(is_event))
    if len(vendor_rows) < len(backfilled):
        constructed = backfilled.to_frame(["key_id", "source"]).filter(source=CONSTRUCTED)
        events = events.join(constructed.group_by("key_id").len("offset"), "key_id", how="left")
        events = events.with_columns(pl.col("revision") + pl.col("offset").fill_null(0))
    _replace_events(transaction, partition, vendor_rows, Rows.from_frame(events), vendor_rows)
    is_unchanged = pl.all_horizontal(filled[name].eq_missing(inputs[name]) for name in kind.value_columns)
    repeats = Rows.from_frame(inputs.filter(~(is_unchanged & is_event) | IS_CORRECTION))
    history.replace_rows(transaction, partition, repeated, repeats, StorageClass.REPEATED)


def join_known_rows(kind: Kind, rows: pl.DataFrame, known: pl.DataFrame) -> pl.DataFrame:
    """Pair `rows` with `known` by `key_id`. Add `agrees` (no value conflicts) and `adds` (fills a null)."""
    pairs = rows.join(known.with_row_index("known"), "key_id", suffix="_known")
    values = [(pl.col(name), pl.col(f"{name}_known")) for name in kind.value_columns]
    return pairs.with_columns(
        agrees=pl.all_horizontal((new == old).fill_null(True) for new, old in values),
        adds=pl.any_horizontal(new.is_not_null() & old.is_null() for new, old in values),
    )


def _merge_file_rows(
    transaction: Transaction, partition: PartitionKey, rows: pl.DataFrame, known: pl.DataFrame
) -> pl.DataFrame:
    """Return the input rows `known` merged with the `rows` of one more file."""
    kind, rows, row = partition.kind, rows.with_row_index("row"), pl.col("row")
    pairs = join_known_rows(kind, rows, known)
    is_same_time = pl.col("available_at") == pl.col("available_at_known")
    # A row cannot overwrite another value at its own time, so it is then treated as undated.
    undated = pairs.filter(~pl.col("dated") | (is_same_time & ~pl.col("agrees")))["row"].unique()
    is_undated, is_reverted = row.is_in(undated.implode()), _find_reverted(transaction, rows, pairs)
    matches = pairs.filter("agrees", is_same_time | is_undated, ~is_reverted)
    matches = matches.sort("adds", "available_at_known").unique("row", keep="first")
    transaction.report.counts[ALREADY_STORED] += len(matches)
    if len(additions := matches.filter("adds").unique("known")):
        sparse = [name for name in kind.value_columns if known[name].has_nulls()]
        known = known.with_row_index("known").update(additions[["known", *sparse]], on="known").drop("known")

    latest = pairs.group_by("row").agg(latest=pl.col("available_at_known").max())
    rows = rows.filter(~row.is_in(matches["row"].implode())).join(latest, "row", how="left")
    rows = rows.with_columns(corrects=is_undated | is_reverted)
    transaction.report.counts[CORRECTIONS] += int(rows["corrects"].sum())
    rows = _filter_recorded_range(transaction, partition, rows)
    if rows["corrects"].any():
        rows = assign_correction_times(rows, transaction.now)
    return pl.concat([known, rows.select(known.columns)])


def _find_reverted(transaction: Transaction, rows: pl.DataFrame, pairs: pl.DataFrame) -> pl.Expr:
    """Return a predicate for the rows that correct their fact back to a superseded value.

    Only a fresh fetch can do that, since a file may be an old one. The report counts the other rows.
    """
    superseded = find_superseded(rows, pairs)
    reverted = superseded.filter(pl.col("is_reverted") & transaction.is_fresh_fetch)["row"]
    if len(superseded) > len(reverted):
        transaction.report.counts[SUPERSEDED] += len(superseded) - len(reverted)
    return pl.col("row").is_in(reverted.implode())


def _filter_recorded_range(
    transaction: Transaction, partition: PartitionKey, rows: pl.DataFrame
) -> pl.DataFrame:
    """Return the rows that can be backfilled. The others go to the journal, or are held back."""
    recorded, now, backdate = transaction.recorded_range, transaction.started_at, transaction.backdate
    if recorded is None or rows.is_empty():
        return rows
    times, available_at = Rows.from_frame(rows["instrument", "available_at"]), rows["available_at"].to_numpy()
    is_market_data, is_new = partition.kind.spec.is_market_data, rows["latest"].is_null().to_numpy()
    is_closed = recorded.contains_rows(times, partition if is_market_data else None)
    is_closed = (is_closed | recorded.find_late_announcements(partition, times, now)) & ~(is_new & backdate)
    # A future row would later be inside the recorded range, without having reached the followers.
    is_future = (available_at > now) & (not backdate) & replace(recorded, until=LATEST).contains_rows(times)
    is_held_back = (is_closed & is_new & is_market_data) | is_future
    is_deferred = ~is_held_back & (is_closed | rows["corrects"].to_numpy() | (available_at == now))
    transaction.report.counts[HELD_BACK] += int(is_held_back.sum())
    if is_deferred.any():
        transaction.defer_to_journal(partition, rows.filter(is_deferred))
    return rows.filter(~(is_held_back | is_deferred))


def _append_revisions(
    transaction: Transaction, partition: PartitionKey, rows: pl.DataFrame, events: Rows
) -> None:
    """Add each of `rows` that is no repeat as the next revision after the immutable `events` of its key."""
    kind, rows = partition.kind, rows.with_row_index("row")
    known = events.to_frame([*kind.columns, "key_id"])
    latest = select_latest_revisions(known, ["key_id"])
    if transaction.can_input_repeat:
        pairs = join_known_rows(kind, rows, known)
        pairs = pairs.filter(~_find_reverted(transaction, rows, pairs))
    else:
        pairs = join_known_rows(kind, rows, latest.filter(pl.col("source") != CONSTRUCTED))
    if kind.is_custom or transaction.is_append_only:
        # A value for a null field is a revision, such as a score that is computed after its story. Only
        # imports of built-in kinds are exempt: an archive usually has more fields than the recorded feed.
        pairs = pairs.filter(~pl.col("adds") | pl.col("retracted"))
    changed = rows.join(pairs.filter("agrees", _is_same_filer(transaction, kind, pairs)), "row", how="anti")
    transaction.report.counts[ALREADY_STORED] += len(rows) - len(changed)
    transaction.report.counts[CORRECTIONS] += len(changed)
    if changed.is_empty():
        return
    if not transaction.is_append_only:
        transaction.defer_to_journal(partition, changed)
        return
    pairs = join_known_rows(kind, changed, latest)
    earlier = pl.when(_is_same_filer(transaction, kind, pairs))
    inherited = (name for name in kind.value_columns if name != "parts")
    filled = [pl.coalesce(name, earlier.then(f"{name}_known")) for name in inherited]
    revisions = pairs.with_columns(*filled, revision=pl.col("revision_known") + 1)
    _replace_events(transaction, partition, NO_ROWS, Rows.from_frame(revisions), Rows.from_frame(latest))


def _is_same_filer(transaction: Transaction, kind: Kind, pairs: pl.DataFrame) -> pl.Expr:
    """Return a mask over `pairs`: false where different holders of the symbol filed the two rows."""
    filers = get_filer_ids(transaction, kind, pairs)
    return pl.lit(filers is None or filers == get_filer_ids(transaction, kind, pairs, "available_at_known"))


def _replace_events(
    transaction: Transaction, partition: PartitionKey, old: Rows, new: Rows, earlier: Rows
) -> None:
    changes = history.replace_rows(transaction, partition, old, new)
    if changes and len(earlier) and not partition.kind.is_ts_fixed:
        # A revision that moves `ts` also affects the `ts` of the `earlier` revisions.
        changes.append(Spans.from_rows(earlier))
    for spans in changes:
        transaction.mark_changed(partition, spans)
