"""Validates the changes of a transaction against the other events of the lake."""

import polars as pl

from ingest.derive.reconciliation import load_stored_events
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.errors import InputError
from replay.events import RANKED
from replay.kinds import ACTION, BAR, PartitionKey
from replay.lake.log import Snapshot
from replay.reference.corporate_actions import is_preadjusted, read_action_intervals, resolve_actions
from replay.reference.factors import compute_dividend_factors, describe_invalid_dividend
from replay.reference.membership import MEMBERSHIPS
from replay.reference.symbols import SymbolMap
from replay.reference.validity import compute_validity_intervals, select_valid_at
from replay.scan.read_snapshot import ReadSnapshot
from replay.times import DAY, LATEST

MAX_CLOSE_AGE_NS = 90 * DAY
"""An older close is not compared, since the bars after it may not have been imported yet."""


class DividendError(InputError):
    """The `dividends`, which are rows of `instrument` and `ts`, are not below their prices."""

    def __init__(self, message: str, dividends: pl.DataFrame | None = None) -> None:
        super().__init__(message)
        self.dividends = dividends


def validate_changes(transaction: Transaction) -> None:
    """Raise `InputError` for invalid changes. Call it before `derive_events`, which clears them."""
    _validate_dividends(transaction)
    _validate_universes_unranked(transaction)


def _validate_dividends(transaction: Transaction) -> None:
    """Raise `InputError` if a new dividend brings its ex-date's total to the last close or above."""
    journal_frames = transaction.get_journal_frames(PartitionKey(ACTION))
    has_bars = any(partition.kind is BAR for partition in transaction.partitions)
    if not (has_bars and (journal_frames or PartitionKey(ACTION) in transaction.changes)):
        return
    transaction.flush()
    uncommitted = Snapshot(transaction.storage, transaction.state, transaction.files)
    snapshot = ReadSnapshot(uncommitted, uncommitted)
    intervals = read_action_intervals(snapshot, LATEST)
    for frame in journal_frames:
        added = compute_validity_intervals(ACTION, frame.unique(ACTION.primary_key, keep="last"))
        unrevised = intervals.join(frame, ACTION.primary_key, how="anti")
        intervals = pl.concat([unrevised, added[intervals.columns]])
    symbol_map = SymbolMap.from_snapshot(snapshot, LATEST)
    actions = resolve_actions(intervals, symbol_map, LATEST)
    base = ReadSnapshot(transaction.base, transaction.base)
    stored = select_valid_at(read_action_intervals(base, LATEST), LATEST)
    dividends = actions.filter(~is_preadjusted(transaction.state), action="dividend")
    new = dividends.join(stored, [*ACTION.primary_key, "ts", "amount"], how="anti")
    affected = actions.join(new, ["company", "ts"], how="semi")
    factors = compute_dividend_factors(snapshot, symbol_map, affected, actions, LATEST)
    factors = factors.filter(pl.col("ts") - pl.col("close_ts") <= MAX_CLOSE_AGE_NS)
    if message := describe_invalid_dividend(factors):
        raise DividendError(message, factors.filter(pl.col("dividend").is_nan())["instrument", "ts"])


def _validate_universes_unranked(transaction: Transaction) -> None:
    events = transaction.get_journal_frames(MEMBERSHIPS)
    if MEMBERSHIPS in transaction.changes:
        spans = Spans.union(transaction.changes[MEMBERSHIPS])
        events.append(load_stored_events(transaction, MEMBERSHIPS, spans))
    for frame in events:
        imported = frame.filter(pl.col("source") != RANKED)["universe"]
        for name in transaction.state.feature_metadata.universes.keys() & set(imported):
            raise InputError(
                f"the universe {name!r} is ranked, so members cannot be imported: choose another name"
            )
