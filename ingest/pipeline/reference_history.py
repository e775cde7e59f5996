"""Orders each bar after its company's earlier bars, as those were known when it became available."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ingest.derive.segments import RevisionTimeline
from ingest.pipeline.bar_source import REVISION_COLUMNS, hash_rows
from ingest.pipeline.features import FeatureSet, mask_with_lookback
from ingest.transaction.spans import Spans
from replay.arrays import Ints, mark_run_starts
from replay.calendars import get_trade_date_start
from replay.columnar.rows import Rows
from replay.kinds import ACTION
from replay.reference.corporate_actions import ACTION_FIELDS, is_preadjusted, resolve_actions
from replay.reference.factors import AdjustmentFactors, compute_split_factors, invalidate_splits
from replay.reference.lookback import join_previous
from replay.reference.symbol_intervals import build_component_ids, qualify_previous_ids
from replay.reference.symbols import INSTRUMENT, SymbolMap
from replay.reference.validity import compute_validity_intervals, read_revision_frame
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.times import EARLIEST, LATEST


class ReferenceHistory:
    """The splits and symbol changes in a lake, with the time at which each became available."""

    def __init__(self, snapshot: ReadSnapshot, missing_steps: pl.DataFrame) -> None:
        """`missing_steps` is from `find_missing_steps`, and affects only the signatures.

        Release 0.2.0 applied those splits unchecked, so its days must not match their signatures.
        """
        self._snapshot = snapshot
        action_columns = [*REVISION_COLUMNS, "action_id", *ACTION_FIELDS]
        actions = read_revision_frame(snapshot, ACTION, Selection(), LATEST, action_columns)
        is_split = (pl.col("action") == "split") & ~is_preadjusted(snapshot.base.state)
        splits = actions.filter(is_split.any().over(ACTION.primary_key))
        listing_columns = [*REVISION_COLUMNS, "state", "permanent_id", "previous_id"]
        listings = read_revision_frame(snapshot, INSTRUMENT, Selection(), LATEST, listing_columns)
        self._component_ids = build_component_ids(listings)
        intervals = compute_validity_intervals(ACTION, splits).filter(action="split")
        self._splits = intervals.with_columns(self.get_component_id())
        renames = qualify_previous_ids(listings.drop_nulls("previous_id"))
        self.renames = renames.select("instrument", "ts", old="previous_id")
        # A symbol's only event reassigns nothing, unless it is a rename.
        changes = listings.filter(pl.col("previous_id").is_not_null() | (pl.len().over("instrument") > 1))
        # A revision that moves an ex-date affects the bars since the earliest one.
        first_ts = pl.min("ts").over(ACTION.primary_key)
        splits = splits.drop("source", "subtype", "amount").with_columns(first_ts=first_ts)
        splits = splits.with_columns(get_trade_date_start(pl.col(name)) for name in ("ts", "first_ts"))
        invalid = missing_steps.select("instrument", get_trade_date_start(pl.col("ts")))
        invalid = invalid.with_columns(available_at="ts", first_ts="ts")
        # Checkpoints store sums of these hashes, so the columns and their order are fixed.
        self._events = pl.concat(
            frame.select("instrument", "ts", "available_at", "first_ts", hash=hash_rows(*frame.columns))
            for frame in (splits, changes.with_columns(first_ts="ts"), invalid)
        )

    def get_component_id(self) -> pl.Expr:
        """Return `component`: the id of each instrument's rename component."""
        return pl.col("instrument").replace(self._component_ids).alias("component")

    def compute_signatures(self, last_ts: Ints, last_available: Ints) -> list[int]:
        """Return for each day a hash of the events that can affect its bars."""
        events = self._events.sort("first_ts")
        first_ts, times, hashes = (events[name].to_numpy() for name in ("first_ts", "available_at", "hash"))
        counts = np.searchsorted(first_ts, last_ts, side="right")
        totals = np.append(0, hashes.cumsum())[counts]
        latest = np.append(EARLIEST, np.maximum.accumulate(times))[counts]
        for day in np.flatnonzero(latest > last_available):
            count = counts[day]
            is_known = times[:count] <= last_available[day]
            totals[day] = hashes[:count][is_known].sum()
        return [int(total) for total in totals]

    def select_spanning_bars(self, bars: pl.DataFrame) -> pl.DataFrame:
        """Return the targets in `bars` with an ex-date since `first_ts`, their component's first bar.

        `last_event_at` is the last time at which a split or symbol change of the component became available.
        """
        last_events = self._events.lazy().group_by(self.get_component_id())
        ex_dates = self._splits.lazy().select("component", ex_date=get_trade_date_start(pl.col("ts")))
        ex_dates = ex_dates.filter(pl.col("ex_date").is_between(bars["ts"].min(), bars["ts"].max()))
        related = bars.lazy().select("component", "instrument", "ts", "available_at", "day", "event")
        return (
            related.join(ex_dates, "component")
            .with_columns(first_ts=pl.min("ts").over("component"))
            .filter(pl.col("event").is_not_null(), pl.col("ex_date").is_between("first_ts", "ts", "right"))
            .unique("event")
            .join(last_events.agg(last_event_at=pl.max("available_at")), "component")
            .collect()
        )

    def iter_segments(
        self, bars: pl.DataFrame, features: FeatureSet, invalid_splits: pl.DataFrame
    ) -> Iterator[pl.DataFrame]:
        """Yield concatenated series with `segment` and `position`, in which each `event` is set once.

        `bars` has every revision, with `component`, and an `event` number on the targets. Within a segment,
        earlier bars are adjusted for the later splits, or null before one in `find_invalid_splits`' result.
        """
        targets = bars.filter(pl.col("event").is_not_null(), ~pl.col("retracted"))
        if targets.is_empty():
            return
        check_times = invalid_splits.select("event", "checked_at").unique()
        targets = self._add_as_of_times(targets).join(check_times, "event", how="left")
        # Components are independent, so they share a group even if their `checked_at` differs.
        rank = (
            pl.col("checked_at").fill_null(EARLIEST).rank("dense").over("component", "known_at", "basis_ts")
        )
        targets = targets.with_columns(check=rank if len(check_times) else 1)
        groups = targets.partition_by("known_at", "basis_ts", "check", as_dict=True)
        for (known_at, basis_ts, _), group in groups.items():
            related = bars.filter(pl.col("component").is_in(group["component"].unique().implode()))
            event = pl.when(pl.col("event").is_in(group["event"].implode())).then("event")
            related = related.filter(pl.col("ts") <= group["ts"].max()).with_columns(event)
            symbol_map = SymbolMap.from_snapshot(self._snapshot, known_at)
            related = related.with_columns(symbol_map.get_company_ids(related))
            invalid = invalid_splits.filter(pl.col("event").is_in(group["event"].implode()))
            adjusted = self._adjust_for_splits(related, symbol_map, known_at, basis_ts, invalid)
            yield from _iter_as_of_segments(adjusted, features)

    def _add_as_of_times(self, targets: pl.DataFrame) -> pl.DataFrame:
        """Add `known_at` and `basis_ts`, which replace `available_at` and `ts` but group more bars.

        The bar's rename component has no event between either time and the one that it replaces.
        """
        # A revision can postpone an event that is in effect, so its `available_at` is a boundary too.
        events = pl.concat(
            self._events.select(self.get_component_id(), known_at=time, basis_ts="ts")
            for time in (pl.max_horizontal("ts", "available_at"), "available_at")
        )
        targets = targets.select("component", "event", "ts", "available_at")
        for name, time_column in (("known_at", "available_at"), ("basis_ts", "ts")):
            earliest = targets[time_column].min()
            later = events.select("component", name).filter(pl.col(name) > earliest).sort(name)
            targets = join_previous(targets.sort(time_column), later, time_column, name, "component")
            targets = targets.with_columns(pl.col(name).fill_null(earliest))
        return targets

    def _adjust_for_splits(
        self, bars: pl.DataFrame, symbol_map: SymbolMap, known_at: int, basis_ts: int, invalid: pl.DataFrame
    ) -> pl.DataFrame:
        """Sort `bars` by company, and apply the splits up to `basis_ts` that are known at `known_at`."""
        bars = bars.sort("company", "ts", "revision")
        is_relevant = pl.col("component").is_in(bars["component"].unique().implode())
        splits = self._splits.filter(
            is_relevant, get_trade_date_start(pl.col("ts")).is_between(bars["ts"].min(), basis_ts)
        )
        if splits.is_empty():
            return bars
        invalid = invalid.unique(["instrument", "ts"])
        invalid = invalid.with_columns(symbol_map.get_company_ids(invalid))
        actions = invalidate_splits(resolve_actions(splits, symbol_map, known_at), invalid)
        split_factors = compute_split_factors(actions)
        return AdjustmentFactors.from_ex_dates(split_factors).scale_rows(bars, is_sorted=True)


def _iter_as_of_segments(bars: pl.DataFrame, features: FeatureSet) -> Iterator[pl.DataFrame]:
    """Yield the segments of `bars`, which are sorted by company, `ts` and revision."""
    # The timeline drops rows that never applied, so `parts` carries each row's index through it.
    frame = bars.select("ts", "available_at", "retracted", instrument="company", parts=pl.int_range(pl.len()))
    spans = Spans.from_bounds(bars["company"].unique().to_list(), EARLIEST, LATEST, EARLIEST)
    timeline = RevisionTimeline(Rows.from_frame(frame), spans)
    row_indices = timeline.rows.get_numpy("parts")
    day, has_event = bars["day"].to_numpy(), bars["event"].is_not_null().to_numpy()
    session_starts = np.flatnonzero(mark_run_starts(timeline.series, day[row_indices]))
    max_session_length = int(np.diff(session_starts, append=len(row_indices)).max(initial=0))
    for segments in timeline.iter_segments(features.lookback + features.is_intraday * max_session_length, 0):
        indices = segments.take(row_indices)
        # A bar recurs as lookback in later epochs, but is a target only in its own.
        is_target = (segments.take(timeline.times) >= segments.since[segments.segment]) & has_event[indices]
        is_target &= True if segments.evaluated is None else segments.evaluated
        kept = mask_with_lookback(is_target, segments.segment, features.lookback, day[indices]).nonzero()[0]
        segment = segments.segment[kept]
        yield bars[indices[kept]].with_columns(
            segment=pl.Series(segment),
            position=pl.Series(kept - segments.offsets[segment]),
            event=pl.when(pl.Series(is_target[kept])).then("event"),
        )
