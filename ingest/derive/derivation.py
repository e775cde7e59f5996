"""Runs each derivation on the changes of a transaction."""

from ingest.derive.bars import construct_bars, list_source_partitions
from ingest.derive.custom import resolve_rules
from ingest.derive.downtime import check_downtime
from ingest.derive.flags import check_series
from ingest.derive.price_steps import find_changed_steps
from ingest.derive.universe import rank_universes
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.kinds import BAR, KINDS, PartitionKey


def derive_events(transaction: Transaction) -> None:
    """Update the derived events for the changes of `transaction` and for the recomputes that are due."""
    for key in [key for key in transaction.recomputes if key[0] <= transaction.now]:
        due_ns, kind_name, timeframe, ts = key
        spans = Spans.from_bounds(list(transaction.recomputes.pop(key)), ts, ts, due_ns)
        transaction.mark_changed(PartitionKey(KINDS[kind_name], timeframe), spans)
    changes = {key: transaction.clamp_since(Spans.union(parts)) for key, parts in transaction.changes.items()}
    transaction.changes = {}
    changed_steps = find_changed_steps(transaction, changes)
    if changed_steps or any(partition.kind is BAR for partition in changes):
        _check_bars(transaction, changes, changed_steps)
    if changes and transaction.settings.timeframes:
        construct_bars(transaction, changes)
    rank_universes(transaction, changes)


def _check_bars(transaction: Transaction, changes: dict[PartitionKey, Spans], steps: Spans | None) -> None:
    rules = resolve_rules(transaction.settings)
    for partition in list_source_partitions(transaction):
        if partition.kind is BAR and (parts := list(filter(None, [changes.get(partition), steps]))):
            spans = Spans.union(parts)
            spans = spans.filter(transaction.get_series_spans(partition).find_indices(spans) >= 0)
            if spans and rules:
                check_series(transaction, partition, spans, rules)
            if spans and "downtime" in transaction.settings.checks and partition in changes:
                check_downtime(transaction, partition, changes[partition])
