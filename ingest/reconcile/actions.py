"""De-duplicates corporate actions on import, so that each applies once in any order of imports.

An action that another `action_id` represents is stored only as `StorageClass.REPEATED`, so that `undo` of
the other one can restore it.
"""

from collections.abc import Sequence

import polars as pl

from ingest.reconcile import rewrite
from ingest.transaction.history import load_by_storage_class, replace_rows
from ingest.transaction.matching import NO_ROWS, anti_join, concat_rows, semi_join
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.columnar.rows import Rows
from replay.errors import InputError
from replay.kinds import ACTION, PartitionKey
from replay.lake.files import StorageClass
from replay.reference.validity import select_latest_revisions
from replay.times import DAY, HOUR, to_text

DUPLICATE_SPLIT_WINDOW_NS = 30 * DAY + HOUR
"""Ex-dates are local midnights, so a daylight saving change can add an hour."""
DUPLICATE_SPLITS = "splits dropped, as they are listed twice"
DUPLICATE_ACTIONS = "actions dropped, as they are also listed under another id"

_ACTIONS = PartitionKey(ACTION)
_KEY = ACTION.primary_key
_EX_DATE_KEY = ["instrument", "action", "ts"]
_MAX_NOTE_COUNT = 10
_VALUE_TOLERANCE = 0.01
_IS_SPLIT = pl.col("action") == "split"
_EXACT_VALUE = pl.when(_IS_SPLIT).then("ratio").otherwise("amount")
_VALUE = _EXACT_VALUE.round_sig_figs(6)
_HAS_EXPLICIT_ID = ~pl.col("action_id").str.starts_with(pl.format("{}:{}:", "action", "subtype"))


def deduplicate_actions(transaction: Transaction, incoming: pl.DataFrame) -> pl.DataFrame:
    """Return `incoming` without duplicates, and remove the stored actions that it supersedes."""
    if len(incoming):
        _validate_action_ids(incoming, transaction.origins)
        incoming = _deduplicate_split_dates(transaction, _deduplicate_sources(transaction, incoming))
    if incoming.is_empty():
        return incoming
    new = incoming.sort("available_at", maintain_order=True).select(*ACTION.columns, is_new=True)
    stored = _load_revisions(transaction, incoming).with_columns(is_new=False)
    duplicates = _find_duplicate_ids(transaction, pl.concat([stored, new]))
    _suppress_actions(transaction, duplicates, new.join(duplicates, _KEY, how="semi"))
    remaining = incoming.join(duplicates, _KEY, how="anti", maintain_order="left")
    if not transaction.is_append_only and len(new_keys := remaining.join(stored, _KEY, how="anti")):
        # The rows from when an id was a duplicate must not become the earlier revisions of a new action.
        suppressed = rewrite.load_imported_by_key(transaction, _ACTIONS, new_keys)
        transaction.remove_rows(_ACTIONS, suppressed, StorageClass.REPEATED)
    return remaining


def reselect_actions(transaction: Transaction, changed: Rows) -> None:
    """Choose again which stored actions apply on the ex-dates of the removed or restored rows `changed`."""
    spans = Spans.from_rows(changed).cover_revisions(ACTION)
    imported = rewrite.load_imported_rows(transaction, _ACTIONS, spans)
    stored = concat_rows([imported, transaction.load_rows(_ACTIONS, spans, transaction.immutable_classes)])
    revisions = stored.to_frame(ACTION.columns).sort("available_at")
    keys = revisions.join(changed.to_frame(_EX_DATE_KEY), _EX_DATE_KEY, how="semi")
    revisions = revisions.join(keys, _KEY, how="semi", maintain_order="left").with_columns(is_new=True)
    duplicates = _find_duplicate_ids(transaction, revisions)
    _suppress_actions(transaction, duplicates, duplicates.clear())
    selected = Rows.from_frame(keys.join(duplicates, _KEY, how="anti"))
    rewrite.rewrite_history(transaction, _ACTIONS, NO_ROWS, semi_join(imported, selected, _KEY))


def _validate_action_ids(incoming: pl.DataFrame, origins: Sequence[str]) -> None:
    """Raise `InputError` if one source's rows in a file share a default `action_id` but may be distinct.

    Two equal splits can be a split and a bonus issue. Two equal dividends are a repeated row.
    """
    ambiguous = (
        incoming.filter(~_HAS_EXPLICIT_ID, ~pl.col("retracted"))
        .group_by(*_EX_DATE_KEY, "action_id", "available_at", "file", "source", maintain_order=True)
        .agg("line", value_count=_VALUE.n_unique())
        .filter((pl.col("value_count") > 1) | _IS_SPLIT & (pl.col("line").list.len() > 1))
    )
    for row in ambiguous.head(1).iter_rows(named=True):
        raise InputError(
            f"{origins[row['file']]}, lines {' and '.join(map(str, row['line'][:5]))}: {len(row['line'])} "
            f"{row['action']}s of {row['instrument']} have the ex-date {_format_date(row['ts'])}; give each "
            "its own action_id if all of them apply, or else keep one row"
        )


def _load_revisions(transaction: Transaction, actions: pl.DataFrame) -> pl.DataFrame:
    """Return the stored actions of the instruments in `actions`, ordered by revision."""
    spans = rewrite.compute_spans(actions).cover_revisions(ACTION)
    return transaction.load_rows(_ACTIONS, spans).to_frame(ACTION.columns).sort("revision")


def _deduplicate_sources(transaction: Transaction, incoming: pl.DataFrame) -> pl.DataFrame:
    """Where the sources in one file give different values for one action and time, keep the first by name."""
    if incoming["source"].n_unique() == 1:
        return incoming
    group_key = [*_EX_DATE_KEY, "action_id", "available_at", "file"]
    actions = incoming.with_columns(value=_EXACT_VALUE).with_columns(
        pl.col("value", "source").sort_by("source").first().over(group_key).name.prefix("kept_")
    )
    differs = (pl.col("source") != pl.col("kept_source")) & (pl.col("value") != pl.col("kept_value"))
    _report_differences(transaction, duplicates := actions.filter(differs))
    transaction.report.counts[DUPLICATE_ACTIONS] += len(duplicates)
    return actions.remove(differs).select(incoming.columns)


def _deduplicate_split_dates(transaction: Transaction, incoming: pl.DataFrame) -> pl.DataFrame:
    """Drop each unannounced split that an equal one follows on a later date within 30 days."""
    if (splits := incoming.filter(_IS_SPLIT)).is_empty():
        return incoming
    stored = _load_revisions(transaction, splits).filter(_IS_SPLIT)
    is_early, is_dated = pl.col("available_at") < pl.col("ts"), pl.col("dated")
    # An incoming row takes precedence: once stored, an undated future split looks announced.
    new = splits.sort("available_at").select(*ACTION.columns, announced=is_early & is_dated)
    retracted = select_latest_revisions(stored, _KEY).filter("retracted")
    duplicates = (
        pl.concat([stored.with_columns(announced=is_early), new])
        .unique(_KEY, keep="last")
        .join(retracted.join(splits.filter(~is_dated), _KEY, how="semi"), _KEY, how="anti")
        .filter(~pl.col("retracted"), ~pl.col("announced"))
        .sort("instrument", "ts", "action_id")
        .with_columns(next_ts=pl.col("ts").shift(-1).over("instrument", "ratio"))
        .with_columns(pl.col("next_ts").last().over("instrument", "ratio", "ts"))
        .filter(pl.col("next_ts") - pl.col("ts") <= DUPLICATE_SPLIT_WINDOW_NS)
    )
    if duplicates.is_empty():
        return incoming
    transaction.report.counts[DUPLICATE_SPLITS] += len(duplicates)
    transaction.report.notes += [
        f"the split of {row['instrument']} by {row['ratio']:g} is listed twice, for "
        f"{_format_date(row['ts'])} and {_format_date(row['next_ts'])}; the later is kept"
        for row in duplicates.head(_MAX_NOTE_COUNT).iter_rows(named=True)
    ]
    if not transaction.is_append_only:
        imported = rewrite.load_imported_by_key(transaction, _ACTIONS, duplicates)
        rewrite.rewrite_history(transaction, _ACTIONS, imported)
    # Followers have received a recorded split, so it is retracted instead of removed.
    is_recorded = rewrite.find_immutable_rows(transaction, _ACTIONS, Rows.from_frame(duplicates))
    retractions = duplicates.filter(is_recorded).with_columns(
        available_at=transaction.started_at, retracted=True, dated=True, line=0, file=splits["file"].first()
    )
    remaining = incoming.join(duplicates, _KEY, how="anti", maintain_order="left")
    return pl.concat([remaining, retractions.select(incoming.columns).cast(incoming.schema)])


def _find_duplicate_ids(transaction: Transaction, revisions: pl.DataFrame) -> pl.DataFrame:
    """Return the actions that another `action_id` represents, on the ex-dates of those with `is_new`."""
    candidates = (
        revisions.with_columns(pl.col("is_new").all().over(_KEY), pl.min("available_at").over(_KEY))
        .unique(_KEY, keep="last")
        .filter(~pl.col("retracted"))
        .filter(pl.len().over(_EX_DATE_KEY) > 1, pl.col("is_new").any().over(_EX_DATE_KEY))
    )
    if candidates.is_empty():
        return candidates
    is_recorded = rewrite.find_immutable_rows(transaction, _ACTIONS, Rows.from_frame(candidates))
    candidates = candidates.with_columns(
        value=_VALUE, has_explicit_id=_HAS_EXPLICIT_ID, is_recorded=pl.Series(is_recorded)
    )
    # One source can list an action both with and without an id.
    actions = _select_preferred(candidates, [*_EX_DATE_KEY, "subtype", "value", "source"], "has_explicit_id")
    # Sources can disagree on the value or on the subtype. Similar values put both subtypes in one group.
    value, subtype, group_key = pl.col("value"), pl.col("subtype"), [*_EX_DATE_KEY, "group"]
    is_mixed = (value <= value.shift() * (1 + _VALUE_TOLERANCE)) & (subtype != subtype.shift())
    group = pl.when(is_mixed.any().over(_EX_DATE_KEY)).then(pl.lit("")).otherwise(subtype)
    actions = actions.sort("value").with_columns(group=group)
    preferred = _select_preferred(actions, group_key, "source")
    kept_values = preferred.select(*group_key, kept_value=value, kept_source="source")
    _report_differences(transaction, actions.join(kept_values, group_key))
    duplicates = candidates.join(preferred, _KEY, how="anti")
    transaction.report.counts[DUPLICATE_ACTIONS] += len(duplicates)
    return duplicates


def _suppress_actions(transaction: Transaction, duplicates: pl.DataFrame, incoming: pl.DataFrame) -> None:
    """Store the imported and the `incoming` rows of `duplicates` as repeats, without any event."""
    if transaction.is_append_only or duplicates.is_empty():
        return
    if (mutable := duplicates.filter(~pl.col("is_recorded"))).is_empty():
        return
    imported, time_key = rewrite.load_imported_by_key(transaction, _ACTIONS, mutable), [*_KEY, "available_at"]
    new = Rows.from_frame(incoming.join(mutable, _KEY, how="semi").unique(time_key).with_columns(revision=0))
    new = anti_join(new, imported, [*_KEY, *ACTION.value_columns])
    new = new.filter(~transaction.find_closed_rows(new))
    repeats = concat_rows([anti_join(imported, new, time_key), new])
    stored = load_by_storage_class(transaction, _ACTIONS, rewrite.compute_spans(mutable))
    for storage_class, rows in stored.items():
        rows = semi_join(rows, imported, _KEY)
        if storage_class is StorageClass.REPEATED:
            replace_rows(transaction, _ACTIONS, rows, repeats, storage_class)
        elif len(rows):
            transaction.remove_rows(_ACTIONS, rows)
            transaction.mark_changed(_ACTIONS, Spans.from_rows(rows))


def _select_preferred(actions: pl.DataFrame, group_key: list[str], column: str) -> pl.DataFrame:
    """In each group, keep the rows that have the preferred value of `column`.

    The order of preference is: recorded, more rows, earlier `available_at`, explicit id, special subtype.
    """
    preferences = {
        "is_recorded": pl.col("is_recorded").any(),
        "row_count": pl.len(),
        "negated_available_at": -pl.min("available_at"),
        "any_explicit_id": pl.col("has_explicit_id").any(),
        "is_special": (pl.col("subtype") == "special").any(),
    }
    ranked = actions.group_by(*group_key, column).agg(**preferences).sort(*preferences, column)
    return actions.join(ranked.unique(group_key, keep="last"), [*group_key, column], how="semi")


def _report_differences(transaction: Transaction, pairs: pl.DataFrame) -> None:
    """Add a note for each action whose `value` is more than 1% from every `kept_value` paired with it."""
    difference = (pl.col("value") / pl.col("kept_value") - 1).abs()
    closest = pairs.sort(difference).unique([*_KEY, "source"], keep="first")
    conflicts = closest.filter(difference > _VALUE_TOLERANCE).sort(_EX_DATE_KEY)
    transaction.report.notes += [
        f"conflict: the {row['action']} of {row['instrument']} with ex-date {_format_date(row['ts'])} is "
        f"{row['kept_value']:g} from {row['kept_source']} and {row['value']:g} from {row['source']}; "
        f"{row['kept_source']}'s is kept"
        for row in conflicts.head(_MAX_NOTE_COUNT).iter_rows(named=True)
    ]
    if len(conflicts) > _MAX_NOTE_COUNT:
        transaction.report.notes.append(f"conflict: and on {len(conflicts) - _MAX_NOTE_COUNT:,} more")


def _format_date(local_midnight_ns: int) -> str:
    return to_text(local_midnight_ns + 12 * HOUR)[:10]
