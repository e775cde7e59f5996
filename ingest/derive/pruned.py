"""Protects the events derived from pruned rows, which a rebuild from the remaining rows would destroy."""

import numpy as np
import polars as pl

from ingest.derive.buckets import can_construct
from ingest.derive.trading_hours import MAX_CLOSURE_NS, group_by_bucket_calendar
from ingest.transaction.bar_loading import get_stored_spans, load_vendor_rows
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.arrays import Mask
from replay.columnar.rows import Rows
from replay.events import CONSTRUCTED
from replay.kinds import BAR, FLAG, KINDS, TRADE, PartitionKey
from replay.lake.state import LakeState
from replay.timeframes import Timeframe, parse_timeframe
from replay.times import EARLIEST, LATEST

_BAR_KEY = {"instrument": pl.String, "ts": pl.Int64}


def _build_key(partition: PartitionKey) -> str:
    return f"{partition.kind.name} {partition.timeframe}"


def record_prune(transaction: Transaction, partition: PartitionKey, cutoff: int, spans: Spans) -> None:
    """Store the `cutoff` and version of a prune of vendor rows, and for bars and trades their `spans`."""
    metadata, key = transaction.state.feature_metadata, _build_key(partition)
    metadata.prune_cutoffs = metadata.prune_cutoffs | {key: (cutoff, transaction.base.version + 1)}
    if partition.kind in (BAR, TRADE):
        metadata.pruned = metadata.pruned | {key: max(metadata.pruned.get(key, EARLIEST), spans.bounds[1])}
        transaction.extend_catalog(f"pruned {partition.kind.name}", partition.timeframe, spans)


def get_prune_watermarks(transaction: Transaction) -> dict[PartitionKey, int]:
    """Return the last `ts` pruned from each partition of bars or trades."""
    entries = ((key.split(" "), ts) for key, ts in transaction.state.feature_metadata.pruned.items())
    return {PartitionKey(KINDS[kind], timeframe): ts for (kind, timeframe), ts in entries}


def find_pruned_rows(transaction: Transaction, partition: PartitionKey, rows: Rows, since: LakeState) -> Mask:
    """Return a mask over `rows`: true where a prune after the version `since` cleared their time."""
    metadata, key = transaction.state.feature_metadata, _build_key(partition)
    cutoff, version = metadata.prune_cutoffs.get(key, (EARLIEST, -1))
    last_ts = cutoff - 1 if version > since.version else EARLIEST
    # A lake may have been pruned without a stored cutoff. The last pruned `ts` is a lower bound for it.
    if metadata.pruned.get(key) != since.feature_metadata.pruned.get(key):
        last_ts = max(last_ts, metadata.pruned.get(key, EARLIEST))
    is_pruned: Mask = rows.get_numpy("ts") <= last_ts
    if is_pruned.any():
        # A prune keeps other sources and unfinished buckets, so a series is intact from its first row on.
        spans = Spans.from_rows(rows).with_bounds(EARLIEST, last_ts)
        remaining = load_vendor_rows(transaction.open_snapshot(transaction.base), partition, spans, ())
        first_ts = dict(remaining.to_frame(_BAR_KEY).group_by("instrument").min().rows())
        intact_from = rows.map_strings("instrument", lambda name: first_ts.get(name, LATEST), np.int64)
        is_pruned &= rows.get_numpy("ts") < intact_from
    return is_pruned


def exclude_pruned(
    transaction: Transaction, partition: PartitionKey, expected: Rows, stored: pl.DataFrame, spans: Spans
) -> tuple[Rows, pl.DataFrame]:
    """Return `expected` and `stored` without the keys that depend on pruned rows, and so must not change."""
    if not transaction.state.feature_metadata.pruned or not partition.timeframe:
        return expected, stored
    timeframe, is_flag = parse_timeframe(partition.timeframe), partition.kind is FLAG
    margin_ns = 2 * timeframe.ns + (0 if transaction.is_append_only else MAX_CLOSURE_NS)
    pruned_spans = {
        source: pruned
        for source, last_ts in get_prune_watermarks(transaction).items()
        if spans.bounds[0] <= last_ts + margin_ns
        and (pruned := _get_pruned_spans(transaction, source, spans))
    }
    if not pruned_spans:
        return expected, stored
    key = [*_BAR_KEY, "check"] if is_flag else list(_BAR_KEY)
    keys = pl.concat([expected.to_frame(key), stored.select(key)]).with_row_index("row")
    buckets = keys.filter(check="partial") if is_flag else keys
    is_excluded = np.zeros(len(keys), np.bool_)
    for source, pruned in pruned_spans.items():
        if len(buckets) and can_construct(source, timeframe):
            protected = _load_constructed_bars(transaction, timeframe, pruned, spans)
            protected = protected.vstack(_find_truncated_buckets(transaction, source, timeframe, pruned))
            is_excluded[buckets.join(protected, list(_BAR_KEY), how="semi")["row"].to_numpy()] = True
        if is_flag and source == PartitionKey(BAR, partition.timeframe):
            gaps = keys.filter(pl.col("check").is_in(["gap", "downtime"]))
            is_excluded[_find_adjacent_rows(transaction, source, pruned, gaps).to_numpy()] = True
    return expected.filter(~is_excluded[: len(expected)]), stored.filter(~is_excluded[len(expected) :])


def _get_pruned_spans(transaction: Transaction, partition: PartitionKey, spans: Spans) -> Spans:
    """Return the first and last `ts` removed from each series of `spans` that was pruned."""
    catalog = transaction.base.catalog
    entries = catalog.filter(kind=f"pruned {partition.kind.name}", timeframe=partition.timeframe)
    entries = entries.filter(pl.col("instrument").is_in(spans.instruments)).sort("instrument")
    first_ts, last_ts = entries["first_ts"].to_numpy(), entries["last_ts"].to_numpy()
    return Spans(entries["instrument"].to_list(), first_ts, last_ts, first_ts)


def _load_constructed_bars(
    transaction: Transaction, target: Timeframe, pruned: Spans, spans: Spans
) -> pl.DataFrame:
    """Return the keys of the base version's constructed bars in `spans` that overlap `pruned`."""
    indices = spans.find_indices(pruned)
    first_ts = np.maximum(pruned.first_ts - target.ns + 1, spans.first_ts[indices])
    overlap = pruned.with_bounds(first_ts, np.minimum(pruned.last_ts, spans.last_ts[indices]))
    bars = transaction.open_snapshot(transaction.base).load_rows(PartitionKey(BAR, target.name), overlap)
    return bars.to_frame([*_BAR_KEY, "source"]).filter(source=CONSTRUCTED).drop("source")


def _find_truncated_buckets(
    transaction: Transaction, source: PartitionKey, target: Timeframe, pruned: Spans
) -> pl.DataFrame:
    """Return the keys of the buckets in which `pruned` ends, and that no intact partition can fill."""
    length_ns = 1 if source.kind is TRADE else parse_timeframe(source.timeframe).ns
    intact_partitions = set(transaction.partitions).difference(get_prune_watermarks(transaction))
    parts = []
    for calendar, spans, _ in group_by_bucket_calendar(transaction, pruned, [target]):
        starts, closes = calendar.compute_buckets(spans.last_ts, target, transaction.settings.extended_hours)
        is_truncated = spans.last_ts + length_ns < closes
        for partition in intact_partitions:
            if partition.kind in (BAR, TRADE) and can_construct(partition, target):
                stored = get_stored_spans(transaction, partition, spans)
                is_truncated &= (starts < stored.first_ts) | (starts > stored.last_ts)
        parts.append(pl.DataFrame([spans.instruments, starts], _BAR_KEY, orient="col").filter(is_truncated))
    return pl.concat(parts)


def _find_adjacent_rows(
    transaction: Transaction, partition: PartitionKey, pruned: Spans, keys: pl.DataFrame
) -> pl.Series:
    """Return the `row` of the `keys` whose bar is in `pruned`, or has no other bar between itself and it."""
    bounds = {"instrument": pruned.instruments, "first": pruned.first_ts, "last": pruned.last_ts}
    keys, ts = keys.join(pl.DataFrame(bounds), "instrument"), pl.col("ts")
    parts = [keys.filter(ts.is_between("first", "last"))["row"]]
    for is_outside, nearest_ts, start, end in (
        (ts < pl.col("first"), ts.max(), ts + 1, pl.col("first") - 1),
        (ts > pl.col("last"), ts.min(), pl.col("last") + 1, ts - 1),
    ):
        nearest = keys.filter(is_outside).filter(ts == nearest_ts.over("instrument"))
        names, starts, ends = nearest.select("instrument", start=start, end=end).unique().sort("instrument")
        between = Spans(names.to_list(), starts.to_numpy(), ends.to_numpy(), starts.to_numpy())
        bars = load_vendor_rows(transaction, partition, between).to_frame(["instrument"])
        parts.append(nearest.join(bars.unique(), "instrument", how="anti")["row"])
    return pl.concat(parts)
