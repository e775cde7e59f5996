"""The operators that find each order's fill time and price, and the marks that value positions.

Neither depends on a quantity, so shards are independent, even where weights link every order to the whole
portfolio.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, override

import numpy as np
import polars as pl

from replay.arrays import Floats, Ints, Mask, expand_ranges
from replay.backtest.config import BacktestConfig
from replay.backtest.ledger import BarLengths, Marks, MarkSpool
from replay.backtest.securities import Securities
from replay.backtest.tapes import Tape, TapeBuilder
from replay.columnar.batch import Batch
from replay.reference.validity import NEVER
from replay.scan.read_snapshot import ReadSnapshot
from replay.stream.scan import Scan
from replay.times import EARLIEST, MINUTE

FILL_SCHEMA = pl.Schema(
    {"order": pl.Int64, "security": pl.Int64, "time": pl.Int64, "price": pl.Float64}
    | {"known": pl.Int64, "size": pl.Float64}
)
"""`known` is when the print became available, and `size` its size or volume."""
_FIXED_POINT = 2.0**60
_SUMS = pl.Schema(
    {"request": pl.Int64, "known": pl.Int64, "period": pl.Int64, "value": pl.Int128, "size": pl.Int128}
)
"""`period` is the last ex-date of any security up to the summed trades, so they share one contract size."""


@dataclass(frozen=True)
class MatchingContext:
    """The state that all shards share."""

    snapshot: ReadSnapshot
    securities: Securities
    config: BacktestConfig
    valuation_times: Ints
    order_count: int
    """The order that closes order n after its hold has the index n + `order_count`."""
    end: int
    bar_lengths: BarLengths
    closes_fills: bool = True
    """Whether a matcher goes on to match the orders that close its fills after the hold."""

    @property
    def matcher_type(self) -> type[Matcher[Any]]:
        return VwapMatcher if self.config.fill == "vwap" else NextPrintMatcher

    def build_requests(self, orders: Ints, securities: Ints, times: Ints) -> Ints:
        """Return three rows: `orders`, `securities`, and the time that a print must be later than."""
        arrival = times + self.config.latency_ns
        return np.stack([orders, securities, arrival - (self.config.fill == "next-open")])

    def build_closing_requests(self, orders: Ints, securities: Ints, fill_times: Ints) -> Ints:
        """Return the requests that close these fills after the hold."""
        if self.config.hold_ns is None or not self.closes_fills:
            return np.zeros((3, 0), np.int64)
        last_fill_time = self.end - self.config.hold_ns - self.config.latency_ns
        is_due = (orders < self.order_count) & (fill_times <= last_fill_time)
        times = fill_times[is_due] + self.config.hold_ns
        requests = self.build_requests(orders[is_due] + self.order_count, securities[is_due], times)
        arrival = times + self.config.latency_ns
        opening = self.securities.find_next_open(securities[is_due], arrival)
        # An order that waits for the open is eligible for the opening print.
        requests[2] = np.where(opening > arrival, opening - (self.config.fill != "vwap"), requests[2])
        return requests


def _list_fill_columns(orders: Ints, prints: Tape) -> list[Ints | Floats]:
    return [orders, prints.securities, prints.times, prints.prices, prints.known_at, prints.sizes]


def build_fills(orders: Ints, prints: Tape) -> pl.DataFrame:
    return pl.DataFrame(_list_fill_columns(orders, prints), FILL_SCHEMA, orient="col")


class Matcher[Partial](ABC):
    """Matches one shard, whose securities `is_owned` marks. `merge_results` turns all shards' into fills.

    `requests` are sorted by time. `window_start` is None unless an earlier window of the run precedes this.
    """

    def __init__(
        self,
        context: MatchingContext,
        requests: Ints,
        is_owned: Mask,
        tape_builder: TapeBuilder,
        window_start: int | None,
    ) -> None:
        self._context, self._requests, self._is_owned = context, requests, is_owned
        self._tape_builder, self._window_start = tape_builder, window_start
        self.marks, self.priced_at = MarkSpool(), np.full(len(is_owned), EARLIEST)
        self._initial_requests, self._pending = requests, requests[:, :0]
        self._remaps = deque(remap for remap in context.securities.remaps if is_owned[remap.source])

    @staticmethod
    def prepare_requests(context: MatchingContext, requests: Ints) -> Ints:
        """Return the requests of the whole run, before they are divided among shards."""
        return requests

    @staticmethod
    def find_earliest_request_time(context: MatchingContext, window: Scan) -> int:
        """Return the time from which the shards of `window` need the requests."""
        return window.start

    @abstractmethod
    def _match_tape(self, tape: Tape) -> None: ...

    @abstractmethod
    def finish(self) -> Partial: ...

    @staticmethod
    @abstractmethod
    def merge_results(context: MatchingContext, results: Sequence[Partial]) -> pl.DataFrame:
        """Return the fills in `FILL_SCHEMA`. `results` are in the order of their windows."""

    def process_batch(self, batch: Batch) -> None:
        while self._remaps and self._remaps[0].known_at <= batch.until:
            known, effective, source, target = self._remaps.popleft()
            self._match_batch(batch.slice_window(EARLIEST, known - 1))
            batch = batch.slice_window(known - 1, batch.until)
            self._requests = self._requests.copy()
            config = self._context.config
            known_arrival = known + config.latency_ns - (config.fill == "next-open")
            for orders, securities, times in (self._requests, self._pending):
                # A later order was resolved with the rename already known.
                is_earlier = (times < known_arrival) | (orders >= self._context.order_count)
                securities[(securities == source) & (times >= effective - 1) & is_earlier] = target
        self._match_batch(batch)

    def _match_batch(self, batch: Batch) -> None:
        """Match the orders, and spool the marks: each bar's close, or the last trade of each minute."""
        if not len(batch):
            return
        fills, marks = self._tape_builder.build_tapes(batch)
        if len(fills):
            self._match_tape(fills)
        if not len(marks):
            return
        step_ns = 1 if self._context.config.kind == "bar" else MINUTE
        rows = marks.find_latest_rows(self._context.valuation_times, step_ns)
        columns = marks.known_at, marks.securities, marks.times, marks.prices
        latest = Marks._make(column.take(rows) for column in columns)
        is_new = latest.times >= np.where(self._is_owned, self.priced_at, NEVER).take(latest.securities)
        np.maximum.at(self.priced_at, latest.securities, latest.times)
        self.marks.append(latest if is_new.all() else latest.take(np.flatnonzero(is_new)))


class _PrintMatches(NamedTuple):
    fills: pl.DataFrame
    open_requests: Ints
    opening_prints: list[Tape]
    """Each security's prints up to its first one after the window's start."""


class NextPrintMatcher(Matcher[_PrintMatches]):
    """Fills at the first trade or bar open, in stream order, that is later than the order.

    No print is available before it is made, so a request fills in its own window, or else on one of the
    opening prints of a later window.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        capacity = self._requests.shape[1] * (1 if self._context.config.hold_ns is None else 2)
        # A small array for each batch would fragment the heap, which the ledger needs next.
        self._fill_columns = [np.empty(capacity, dtype.to_python()) for dtype in FILL_SCHEMA.values()]
        self._fill_count = 0
        self._opening_prints: list[Tape] = []
        self._unopened = np.flatnonzero(self._is_owned & (self._window_start is not None))
        """The securities without a print later than the window's start so far."""

    @override
    def _match_tape(self, tape: Tape) -> None:
        if len(self._unopened):
            self._add_opening_prints(tape)
        extended = tape.extend_by_grace()
        last_time = extended.times.max()
        arrived_count = np.searchsorted(self._requests[2], last_time)
        active = np.concatenate([self._pending, self._requests[:, :arrived_count]], axis=1)
        self._requests, self._pending = self._requests[:, arrived_count:], active[:, :0]
        # A second pass matches the orders that close the first pass's fills.
        while active.shape[1]:
            rows = _find_fill_rows(self._context, tape, extended, active)
            self._pending = np.concatenate([self._pending, active.compress(rows < 0, axis=1)], axis=1)
            orders, prints = active[0, rows >= 0], tape.take(rows[rows >= 0])
            for buffer, column in zip(self._fill_columns, _list_fill_columns(orders, prints), strict=True):
                buffer[self._fill_count : self._fill_count + len(orders)] = column
            self._fill_count += len(orders)
            active = self._context.build_closing_requests(orders, prints.securities, prints.times)

    def _add_opening_prints(self, tape: Tape) -> None:
        first_rows = tape.find_first_after(self._unopened, np.full(len(self._unopened), self._window_start))
        last_rows = np.full(len(self._is_owned), -1)
        last_rows[self._unopened] = np.where(first_rows < 0, len(tape), first_rows)
        self._opening_prints.append(
            tape.take(np.flatnonzero(np.arange(len(tape)) <= last_rows[tape.securities]))
        )
        self._unopened = self._unopened[first_rows < 0]

    @override
    def finish(self) -> _PrintMatches:
        open_requests = np.concatenate([self._pending, self._requests], axis=1)
        fills = pl.DataFrame(
            [column[: self._fill_count] for column in self._fill_columns], FILL_SCHEMA, orient="col"
        )
        return _PrintMatches(fills, open_requests, list(filter(len, self._opening_prints)))

    @override
    @staticmethod
    def merge_results(context: MatchingContext, results: Sequence[_PrintMatches]) -> pl.DataFrame:
        fills = [result.fills for result in results]
        if tapes := [tape for result in results for tape in result.opening_prints]:
            tape = Tape.concatenate(tapes)
            requests = np.concatenate([result.open_requests for result in results], axis=1)
            rows = _find_fill_rows(context, tape, tape.extend_by_grace(), requests)
            fills.append(build_fills(requests[0, rows >= 0], tape.take(rows[rows >= 0])))
        return pl.concat(fills)


def _find_fill_rows(context: MatchingContext, tape: Tape, extended: Tape, requests: Ints) -> Ints:
    """Return the row of `tape` that fills each request, or -1. `extended` is `tape.extend_by_grace()`."""
    rows, is_due = np.full(requests.shape[1], -1), requests[2] < extended.times.max()
    # A closing order is timed by its fill, which a late bar does not delay.
    is_closing = requests[0] >= context.order_count
    for prints, mask in ((extended, is_due & ~is_closing), (tape, is_due & is_closing)):
        if mask.any():
            rows[mask] = prints.find_first_after(requests[1, mask], requests[2, mask])
    return rows


class VwapMatcher(Matcher[pl.DataFrame]):
    """Fills at the end of a span, at the volume-weighted mean price of its trades.

    The mean is in the shares and the multiplier of the span's end. A late print or split within the span adds
    a row with the new mean, from when it is known. Sums are in fixed point, since floating-point sums would
    depend on the boundaries of batches and windows.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sums, self._unmerged_count = [_SUMS.to_frame()], 0
        timelines = self._context.securities.splits, self._context.securities.multiplier_ratios
        ex_dates = (timeline.ex_dates[0] for timeline in timelines)
        self._period_bounds = np.unique(np.concatenate([[EARLIEST, NEVER], *ex_dates]))

    @override
    @staticmethod
    def prepare_requests(context: MatchingContext, requests: Ints) -> Ints:
        span_ns = context.config.span_ns
        closings = context.build_closing_requests(requests[0], requests[1], requests[2] + span_ns)
        requests = np.concatenate([requests, closings], axis=1)
        ends = np.minimum(context.securities.delisted_at.take(requests[1]), context.end)
        requests = requests[:, requests[2] <= ends - span_ns]
        by_time: Ints = requests.take(np.argsort(requests[2], kind="stable"), axis=1)
        return by_time

    @override
    @staticmethod
    def find_earliest_request_time(context: MatchingContext, window: Scan) -> int:
        times = [window.start, *(file.first_ts for file in window.files)]
        for partition, rows in window.snapshot.unflushed.items():
            if window.selection.matches_partition(partition):
                times.append(int(rows.get_numpy("ts").min(initial=window.start)))
        return max(min(times) - context.config.span_ns, EARLIEST)

    @override
    def _match_tape(self, tape: Tape) -> None:
        valuation_times = self._context.valuation_times
        first, stop = np.searchsorted(valuation_times, [tape.times.min(), tape.known_at[-1]])
        # A trade is late if a valuation time lies between its `ts` and its `available_at`.
        boundaries = np.searchsorted(tape.known_at, valuation_times[first:stop], side="right")
        period_sizes = np.diff(boundaries, prepend=0, append=len(tape))
        last_valued_at = np.repeat(np.append(EARLIEST - 1, valuation_times[first:stop]), period_sizes)
        if len(late := np.flatnonzero(tape.times <= last_valued_at)):
            for rows in np.split(late, np.flatnonzero(np.diff(last_valued_at[late])) + 1):
                index = valuation_times.searchsorted(tape.known_at[rows[0]])
                self._accumulate_trades(tape.take(rows), valuation_times[index])
            tape = tape.take(tape.times > last_valued_at)
        if len(tape):
            self._accumulate_trades(tape, EARLIEST)

    def _accumulate_trades(self, tape: Tape, known: int) -> None:
        tape = tape if tape.time_order is None else tape.take(tape.time_order)
        span_ns = self._context.config.span_ns
        first, stop = np.searchsorted(self._requests[2], [tape.times[0] - span_ns, tape.times[-1]])
        if first == stop:
            return
        _, securities, starts = self._requests[:, first:stop]
        ends, bounds = starts + span_ns, self._period_bounds
        first_periods = bounds.searchsorted(np.maximum(starts + 1, tape.times[0]), side="right") - 1
        indices, periods = expand_ranges(
            first_periods, bounds.searchsorted(np.minimum(ends, tape.times[-1]), side="right")
        )
        securities, ends, period_starts = securities[indices], ends[indices], bounds[periods]
        low = tape.search_after(securities, np.maximum(starts[indices], period_starts - 1))
        high = tape.search_after(securities, np.minimum(ends, bounds[periods + 1] - 1))
        traded = np.flatnonzero(low < high)

        def sum_over_spans(terms: Floats) -> pl.Series:
            fixed = np.append(0.0, terms.take(tape.security_order) * _FIXED_POINT)
            running = pl.Series(fixed).cast(pl.Int128).cum_sum()
            return running.gather(high[traded]) - running.gather(low[traded])

        keys = first + indices[traded], np.maximum(ends[traded], known), period_starts[traded]
        sums = sum_over_spans(tape.prices * tape.sizes), sum_over_spans(tape.sizes)
        self._sums.append(pl.DataFrame([*keys, *sums], _SUMS, orient="col"))
        self._unmerged_count += len(traded)
        if self._unmerged_count > self._requests.shape[1]:
            self._sums, self._unmerged_count = [self._merge_sums()], 0

    def _merge_sums(self) -> pl.DataFrame:
        return pl.concat(self._sums).group_by("request", "known", "period").sum()

    @override
    def finish(self) -> pl.DataFrame:
        sums = self._merge_sums()
        orders, securities, starts = self._initial_requests.take(sums["request"].to_numpy(), axis=1)
        return sums.drop("request").with_columns(order=orders, security=securities, start=starts)

    @override
    @staticmethod
    def merge_results(context: MatchingContext, results: Sequence[pl.DataFrame]) -> pl.DataFrame:
        groups = pl.concat(results).group_by("order", "known", "period")
        totals = groups.agg(pl.sum("value", "size"), pl.first("security", "start"))
        totals = _accumulate_revisions(context, totals).filter(pl.col("size") > 0).sort("order", "known")
        orders, securities, starts, known_at = (
            totals[name].to_numpy() for name in ("order", "security", "start", "known")
        )
        values, sizes = totals["value"].cast(pl.Float64), totals["size"].cast(pl.Float64)
        # Drop the rounding error of price times size, so that a single trade fills at its own price.
        prices, ends = (values / sizes).round_sig_figs(14).to_numpy(), starts + context.config.span_ns
        prints = Tape(securities, ends, prices, known_at, sizes.to_numpy() / _FIXED_POINT)
        count = context.order_count
        return build_fills(orders, prints).filter((orders < count) | np.isin(orders - count, orders))


def _accumulate_revisions(context: MatchingContext, sums: pl.DataFrame) -> pl.DataFrame:
    """Return an order's totals at each time at which they can change, in the terms of its span's end."""
    securities, span_ns = context.securities, context.config.span_ns
    timelines = securities.splits, securities.multiplier_ratios
    has_splits = any(len(timeline.ex_dates[0]) for timeline in timelines)
    if not has_splits and not sums["order"].is_duplicated().any():
        return sums

    def find_owners(rows: pl.DataFrame, known_at: Ints) -> Ints:
        order_times = rows["start"].to_numpy() - context.config.latency_ns
        return securities.apply_remaps(rows["security"].to_numpy(), order_times, known_at)

    remaps = securities.remapped_at, np.array([remap.target for remap in securities.remaps], np.int64)
    changes = pl.concat(
        pl.DataFrame({"known": known_at, "owner": owners})
        for known_at, owners in (remaps, *(timeline.late_splits for timeline in timelines))
    )
    late = sums.select("order", owner=find_owners(sums, np.full(len(sums), context.end))).join(
        changes, "owner"
    )
    revisions = pl.concat(part.select("order", "known") for part in (sums, late)).unique()
    terms = revisions.join(sums, "order").filter(pl.col("known_right") <= pl.col("known"))

    known_at, periods = terms["known"].to_numpy(), terms["period"].to_numpy()
    owners, ends = find_owners(terms, known_at), terms["start"].to_numpy() + span_ns
    share_ratios, multiplier_ratios = (
        timeline.compute_unit_shares(owners, ends, known_at)
        / timeline.compute_unit_shares(owners, periods, known_at)
        for timeline in timelines
    )
    for name, ratios in (("size", pl.Series(share_ratios)), ("value", pl.Series(1 / multiplier_ratios))):
        terms = terms.with_columns(terms[name].zip_with(ratios == 1, (terms[name] * ratios).cast(pl.Int128)))
    return terms.group_by("order", "known").agg(pl.sum("value", "size"), pl.first("security", "start"))
