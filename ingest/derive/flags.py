"""Runs the checks on the series that changed, and reconciles their flags."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from ingest.derive.checks import CheckInput, CheckRule
from ingest.derive.price_steps import AlignedSteps, PriceStepLoader
from ingest.derive.reconciliation import load_stored_events, reconcile_flags
from ingest.derive.segments import RevisionTimeline
from ingest.transaction import bar_loading
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.arrays import Ints, Mask, expand_ranges
from replay.calendars import Calendar
from replay.kinds import FLAG, PartitionKey
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST, LATEST

PREFILTER_BAR_COUNT = 48
"""The lookback of the first pass, in bar lengths. The prefilters reject nearly every bar within it."""


def check_series(
    transaction: Transaction, partition: PartitionKey, changed: Spans, rules: Sequence[CheckRule]
) -> None:
    """Evaluate `rules` on the bars that `changed` affects, and store the differences in their flags."""
    step_loader = PriceStepLoader(transaction)
    for calendar, spans in bar_loading.group_spans_by_calendar(transaction, changed):
        checker = _SeriesChecker(transaction, partition, calendar, rules, step_loader)
        min_chunk_ns = min(2 * checker.lookback * checker.timeframe.ns, LATEST // 100)
        for chunk in bar_loading.split_into_chunks(transaction, [partition], spans, min_chunk_ns):
            checker.check_chunk(chunk)


@dataclass
class _SeriesChecker:
    transaction: Transaction
    partition: PartitionKey
    calendar: Calendar
    rules: Sequence[CheckRule]
    step_loader: PriceStepLoader

    def __post_init__(self) -> None:
        self.timeframe = parse_timeframe(self.partition.timeframe)
        # One bar more than any rule reads, since a split changes the return of the bar after it.
        self.lookback = max(rule.lookback for rule in self.rules) + 1
        self.lookahead = max(1, *(rule.lookahead for rule in self.rules))

    def check_chunk(self, chunk: Spans) -> None:
        """Evaluate each series with a short lookback, and extend it while the series is undecided."""
        transaction, partition, rules = self.transaction, self.partition, self.rules
        length_ns = float(self.timeframe.ns)
        prefiltered_rules = [rule for rule in rules if rule.prefilter is not None]
        min_lookback = max([1, *(rule.lookback for rule in rules if rule.prefilter is None)])
        # A long change is expensive to evaluate twice, and a full window adds little to it.
        lookback_ns = PREFILTER_BAR_COUNT * length_ns + (chunk.last_ts.astype(np.float64) - chunk.first_ts)
        lookback_ns = np.minimum(lookback_ns, (self.lookback + self.lookahead) * length_ns)
        columns = {name for rule in rules for name in rule.columns}
        context = bar_loading.load_context(
            transaction, partition, chunk, self.lookback, self.lookahead, min_lookback, lookback_ns, columns
        )
        affected, (expected, is_undecided) = context.affected, self._evaluate_context(context, rules)
        columns = {name for rule in prefiltered_rules for name in rule.columns}
        while is_undecided.any():
            context = bar_loading.extend_context(
                transaction, partition, context, is_undecided, self.lookback * length_ns, columns
            )
            parts, is_undecided = self._evaluate_context(context, prefiltered_rules)
            expected += parts
        checks = [rule.check for rule in rules]
        stored = load_stored_events(transaction, PartitionKey(FLAG, partition.timeframe), affected, checks)
        if expected or len(stored):
            flags = pl.concat(expected or [pl.DataFrame()])
            reconcile_flags(transaction, partition.timeframe, flags, stored, affected)

    def _evaluate_context(
        self, context: bar_loading.BarContext, rules: Sequence[CheckRule]
    ) -> tuple[list[pl.DataFrame], Mask]:
        """Return the final flags, and a mask of the series in which earlier bars can change others."""
        timeline, settings = RevisionTimeline(context.rows, context.affected), self.transaction.settings
        steps = AlignedSteps(self.step_loader, timeline, self.calendar, self.timeframe)
        parts, passes, is_undecided = list[pl.DataFrame](), [], np.zeros(len(context.affected), np.bool_)
        for segments in timeline.iter_segments(self.lookback, self.lookahead, steps.get_triggers()):
            if len(segments.segment):
                ratios = steps.compute_ratios(segments)
                bars = CheckInput(
                    timeline, segments, self.calendar, self.timeframe, settings.thresholds, ratios
                )
                parts += _evaluate_rules(bars, rules)
                is_undecided[_find_undecided_series(bars, rules)] = True
            if segments.row_indices is not None:
                passes.append((segments.series, segments.since, *segments.evaluated_bounds))
        is_undecided &= context.start_ts > EARLIEST
        if not parts:
            return [], is_undecided
        raised = pl.concat(parts)
        is_provisional = raised["has_prefilter"].to_numpy() & is_undecided.take(raised["series"].to_numpy())
        return [_build_expected_flags(raised.filter(~is_provisional), passes, context.affected)], is_undecided


def _find_undecided_series(bars: CheckInput, rules: Sequence[CheckRule]) -> Ints:
    """Return the series that have a result which earlier bars can change."""
    is_candidate = np.zeros(len(bars.ts), np.bool_)
    for rule in rules:
        if rule.prefilter is not None:
            is_candidate |= rule.prefilter(bars) & (bars.segment_position < rule.lookback)
    return bars.segments.series[bars.segments.segment[is_candidate & bars.evaluated]]


def _evaluate_rules(bars: CheckInput, rules: Sequence[CheckRule]) -> Iterator[pl.DataFrame]:
    for rule in rules:
        indices = np.flatnonzero(rule.predicate(bars) & bars.evaluated)
        if rule.lookahead and len(indices := indices[indices + rule.lookahead < len(bars.ts)]):
            # The later bars that the rule reads must be of the same segment and company.
            indices = indices[bars.position[indices + rule.lookahead] >= rule.lookahead]
        if len(indices):
            segment, ts = bars.segments.segment[indices], bars.ts[indices]
            times, epoch = bars.segments.take(bars.timeline.times), bars.segments.since[segment]
            input_times = [times[indices + step] for step in range(rule.lookahead + 1)]
            due = bars.calendar.compute_close(ts, bars.timeframe) + rule.lag * bars.timeframe.ns
            columns = {"series": bars.segments.series[segment], "ts": ts, "check": rule.check, "due": due}
            columns |= {"epoch": epoch, "decided": np.maximum.reduce([epoch, *input_times])}
            yield pl.DataFrame(columns | {"has_prefilter": rule.prefilter is not None})


def _build_expected_flags(
    raised: pl.DataFrame, passes: list[tuple[Ints, Ints, Ints, Ints]], affected: Spans
) -> pl.DataFrame:
    """Return the `raised` flags, each preceded by a retraction for every pass that evaluated its bar.

    `passes` has the series, the start of the epoch, and the first and last evaluated `ts` of each segment.
    """
    expected = raised.drop("has_prefilter").with_columns(retracted=False)
    if len(expected) and passes:
        flags = expected.select("series", "ts", "check", "due").unique().sort("series", "ts")
        series, since, first_ts, last_ts = map(np.concatenate, zip(*passes, strict=True))
        times, ranks = np.unique(flags["ts"].to_numpy(), return_inverse=True)
        keys = flags["series"].to_numpy() * len(times) + ranks
        starts = np.searchsorted(keys, series * len(times) + np.searchsorted(times, first_ts))
        stops = np.searchsorted(keys, series * len(times) + np.searchsorted(times, last_ts, side="right"))
        pass_indices, flag_indices = expand_ranges(starts, stops)
        epoch = pl.Series(since[pass_indices])
        retractions = flags[flag_indices].with_columns(epoch=epoch, decided=epoch, retracted=True)
        expected = pl.concat([retractions, expected]).sort("epoch", maintain_order=True)
    flags = expected.select("ts", "check", "retracted", available_at=pl.max_horizontal("due", "decided"))
    return flags.with_columns(instrument=pl.Series(affected.instruments).gather(expected["series"]))
