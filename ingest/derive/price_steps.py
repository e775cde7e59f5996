"""The price steps that checks expect: a split has its ratio, and a symbol's reassignment has ratio NaN."""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import polars as pl

from ingest.derive.segments import AsOfSegments, RevisionTimeline
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.arrays import Floats, Ints, expand_ranges
from replay.calendars import OVERNIGHT_LEAD_NS, Calendar, get_trade_date_start
from replay.columnar.rows import Rows
from replay.kinds import ACTION, BAR, Kind, PartitionKey
from replay.reference.corporate_actions import ACTION_FIELDS, build_action_history, is_preadjusted
from replay.reference.listings import build_reassignment_history
from replay.reference.symbol_intervals import LISTING_FIELDS, find_linked_symbols
from replay.reference.symbols import INSTRUMENT
from replay.reference.validity import NEVER, compute_validity_intervals, get_revision_columns
from replay.timeframes import Timeframe
from replay.times import EARLIEST, LATEST

_COLUMNS = ["instrument", "ts", "ratio", "since", "until"]


class PriceStepLoader:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    @cached_property
    def listings(self) -> pl.DataFrame:
        spans = self._transaction.get_series_spans(PartitionKey(INSTRUMENT))
        return self._load_intervals(INSTRUMENT, LISTING_FIELDS, spans)

    def _load_intervals(self, kind: Kind, fields: Sequence[str], spans: Spans) -> pl.DataFrame:
        columns = get_revision_columns(kind, fields)
        rows = self._transaction.load_rows(PartitionKey(kind), spans, columns=columns)
        return compute_validity_intervals(kind, rows.to_frame(columns))

    def can_have_steps(self, first_ts: int, last_ts: int) -> bool:
        """Return false if [first_ts, last_ts] has no step. Loads only the events in that range."""

        def load_range(kind: Kind, *columns: str) -> Rows:
            spans = self._transaction.get_series_spans(PartitionKey(kind)).clip_bounds(first_ts, last_ts)
            return self._transaction.load_rows(PartitionKey(kind), spans, columns=list(columns))

        if "listings" in vars(self) or load_range(INSTRUMENT):
            return True
        return bool(load_range(ACTION, "action").map_strings("action", "split".__eq__, np.bool_).any())

    def load_steps(self, symbols: Collection[str]) -> pl.DataFrame:
        """Return `instrument`, `ts`, `ratio`, `since` and `until` for `symbols` and those linked to them."""
        linked_symbols = list(find_linked_symbols(self.listings, symbols))
        listings = self.listings.filter(pl.col("instrument").is_in(linked_symbols))
        spans = Spans.from_bounds(linked_symbols, EARLIEST, LATEST, EARLIEST)
        actions = self._load_intervals(ACTION, ACTION_FIELDS, spans)
        splits = build_action_history(actions.filter(action="split"), listings)
        splits = splits.filter(~is_preadjusted(self._transaction.state)).sort("ts", "action_id")
        splits = splits.with_columns(get_trade_date_start(pl.col("ts")))
        reassignments = build_reassignment_history(listings).with_columns(ratio=float("nan"))
        return pl.concat([splits.select(_COLUMNS), reassignments.select(_COLUMNS)])


def find_changed_steps(transaction: Transaction, changes: dict[PartitionKey, Spans]) -> Spans | None:
    """Return the spans of the steps in which `transaction` differs from its base version, or None."""
    changed = [spans for key, spans in changes.items() if key.kind in (ACTION, INSTRUMENT) and spans]
    if not changed or all(partition.kind is not BAR for partition in transaction.partitions):
        return None
    spans = Spans.union(changed)
    loaders = PriceStepLoader(transaction), PriceStepLoader(transaction.open_snapshot(transaction.base))
    symbols = find_linked_symbols(pl.concat(loader.listings for loader in loaders), spans.instruments)
    steps = pl.concat(
        loader.load_steps(symbols).with_columns(count=pl.len().over(_COLUMNS)).unique() for loader in loaders
    )
    since = pl.min("since").clip(upper_bound=transaction.now).clip(int(spans.since.min()))
    by_instrument = steps.unique(keep="none").group_by("instrument")
    names, *bounds = by_instrument.agg(first=pl.min("ts"), last=pl.max("ts"), since=since).sort("instrument")
    return Spans(names.to_list(), *(column.to_numpy() for column in bounds)) if len(names) else None


class AlignedSteps:
    """For each revision of a price step: the index of the first bar after it, its ratio, and its validity."""

    def __init__(
        self, loader: PriceStepLoader, timeline: RevisionTimeline, calendar: Calendar, timeframe: Timeframe
    ) -> None:
        ts, aligned = timeline.ts, []
        last_ts = min(int(ts.max(initial=EARLIEST)) + 2 * timeframe.ns + OVERNIGHT_LEAD_NS, LATEST)
        has_steps = loader.can_have_steps(int(ts.min(initial=LATEST)), last_ts)
        steps = loader.load_steps(timeline.spans.instruments).rows() if has_steps else []
        for symbol, step_ts, ratio, since, until in steps:
            if (series := timeline.spans.indices.get(symbol)) is None:
                continue
            start, stop = timeline.offsets[series : series + 2]
            if start < stop and step_ts >= ts[start]:
                # A bar belongs to the symbol's company at its open, and a split shows in its close.
                bar_ts = ts[start:stop]
                times = bar_ts + 1 if np.isnan(ratio) else calendar.compute_close(bar_ts, timeframe)
                if start < (index := start + np.searchsorted(times, step_ts, side="right")) < stop:
                    aligned.append((index, ratio, since, until))
        self._timeline, records = timeline, np.array(aligned, "i8, f8, i8, i8")
        self._bar_indices, self._ratios, self._since, self._until = (records[f"f{i}"] for i in range(4))

    def get_triggers(self) -> tuple[Ints, Ints]:
        """Return the bar index and the time of each start and end of validity within the timeline's spans."""
        indices, times = np.tile(self._bar_indices, 2), np.append(self._since, self._until)
        is_inside = (times > self._timeline.spans.since[self._timeline.series[indices]]) & (times < NEVER)
        return indices[is_inside], times[is_inside]

    def compute_ratios(self, segments: AsOfSegments) -> Floats | None:
        """Return for each bar of `segments` the product of the valid steps since the previous bar."""
        if not len(self._bar_indices):
            return None
        bar_count, series = len(self._timeline.ts), self._timeline.series[self._bar_indices]
        keys = segments.segment * bar_count + segments.take(np.arange(bar_count))
        stops = np.searchsorted(segments.series, series, side="right")
        step, segment = expand_ranges(np.searchsorted(segments.series, series), stops)
        indices = np.searchsorted(keys, segment * bar_count + self._bar_indices[step])
        as_of = segments.since[segment]
        is_valid = (self._since[step] <= as_of) & (as_of < self._until[step])
        is_valid &= indices < segments.offsets[segment + 1]
        ratios = np.ones(len(keys))
        np.multiply.at(ratios, indices[is_valid], self._ratios[step[is_valid]])
        return ratios
