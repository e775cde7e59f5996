"""Aggregates bars or trades into buckets, with a revision for each time at which the inputs changed."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ingest.derive.segments import compute_valid_until, split_by_size
from ingest.derive.sums import ExactSums
from ingest.derive.trading_hours import is_special_session, move_into_session
from ingest.parsing.availability import compute_bar_availability
from ingest.parsing.lags import get_lags
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.arrays import Ints, Mask, expand_ranges, mark_run_starts
from replay.calendars import Calendar
from replay.columnar.rows import Rows
from replay.kinds import TRADE, PartitionKey
from replay.reference import trade_conditions
from replay.reference.validity import NEVER
from replay.timeframes import Timeframe, parse_timeframe
from replay.times import DAY

MISALIGNED_BUCKETS = "buckets left out, as their inputs straddle a boundary"

_WHOLE_SESSION = Timeframe(DAY, "h", 24)
_SUMMED_COLUMNS = "volume", "quote_volume", "trades"


def can_construct(source: PartitionKey, target: Timeframe) -> bool:
    """Return whether a whole number of the events of `source` fills a bar of `target`."""
    if source.kind is TRADE:
        return True
    base = parse_timeframe(source.timeframe)
    if base.ns >= target.ns:
        return False
    if base.is_intraday:
        return (target.ns if target.is_intraday else DAY) % base.ns == 0
    return base.ns == DAY or (base.unit == target.unit and target.count % base.count == 0)


def _take_optional[T: np.generic](values: NDArray[T], indices: Ints | None) -> NDArray[T]:
    return values if indices is None else values.take(indices)


class BucketInputs:
    """Every revision of one partition's events in `spans`, sorted by series, primary key and time."""

    def __init__(
        self, partition: PartitionKey, rows: Rows, spans: Spans, calendar: Calendar, extended: bool
    ) -> None:
        self.partition, self.rows, self.calendar, self.extended = partition, rows, calendar, extended
        self.series = spans.find_row_indices(rows)
        self.ts, self.times, retracted = map(rows.get_numpy, ("ts", "available_at", "retracted"))
        self.timeframe = None if partition.kind is TRADE else parse_timeframe(partition.timeframe)
        self.length_ns = self.timeframe.ns if self.timeframe else 0
        is_first = mark_run_starts(self.series, self.ts)
        if partition.kind is TRADE:
            trade_ids = rows.get_series("trade_id")
            is_first |= trade_ids.ne_missing(trade_ids.shift()).to_numpy()
        self.until: Ints | None = None
        if not is_first.all() or retracted.any():
            self.until = np.where(retracted, self.times, compute_valid_until(is_first, self.times))

    @cached_property
    def has_conditions(self) -> bool:
        """Return whether the inputs include trades to which a vendor's update rules apply."""
        return self.partition.kind is TRADE and trade_conditions.SOURCE in self.rows.get_distinct("source")

    def _match_conditions(self, codes: frozenset[int]) -> Mask:
        trades = self.rows.to_frame(["source", "conditions"])
        return trades.select(trade_conditions.match_conditions(codes)).to_series().to_numpy()

    @cached_property
    def price_masks(self) -> tuple[Mask, Mask]:
        """Return the masks of the trades that update the open and close, and the high and low."""
        is_misreported = self._match_conditions(trade_conditions.EXTENDED_HOURS)
        is_misreported = is_misreported & self.calendar.is_regular_hours(self.ts)
        return (
            ~(is_misreported | self._match_conditions(trade_conditions.NO_OPEN_CLOSE)),
            ~(is_misreported | self._match_conditions(trade_conditions.NO_HIGH_LOW)),
        )

    @cached_property
    def close(self) -> Ints:
        return self.calendar.compute_close(self.ts, self.timeframe) if self.timeframe else self.ts + 1

    @cached_property
    def sums(self) -> dict[str, ExactSums]:
        if self.timeframe:
            return {name: ExactSums(self.rows.get_series(name)) for name in _SUMMED_COLUMNS}
        size, count = self.rows.get_series("size"), pl.ones(len(self.rows), pl.Int64, eager=True)
        if self.has_conditions:
            count = pl.Series(~self._match_conditions(trade_conditions.NO_VOLUME)).cast(pl.Int64)
            size = size * count
        # Fifteen digits drop the rounding error that the binary product adds to the decimal one.
        turnover = (self.rows.get_series("price") * size).round_sig_figs(15)
        return dict(zip(_SUMMED_COLUMNS, map(ExactSums, (size, turnover, count)), strict=True))

    @cached_property
    def _bucket_times(self) -> Ints:
        """Return the time that selects each input's bucket: its end if it starts outside a session."""
        if self.calendar.is_always_open or self.extended or self.length_ns >= DAY:
            return self.ts
        if self.has_conditions:
            is_auction = self._match_conditions(trade_conditions.CLOSING_AUCTION)
            return np.where(is_auction, move_into_session(self.calendar, self.ts), self.ts)
        return np.where(self.calendar.is_regular_hours(self.ts), self.ts, self.close - 1)

    @cached_property
    def _is_regular(self) -> Mask:
        return self.calendar.is_regular_hours(self.close - 1 if self.length_ns >= DAY else self._bucket_times)

    @cached_property
    def _session_bounds(self) -> tuple[Ints, Ints]:
        return self.calendar.compute_buckets(self._bucket_times, _WHOLE_SESSION)

    @cached_property
    def included_indices(self) -> Ints | None:
        """Return the indices of the inputs in regular hours or in a special session, or None for all."""
        if self.calendar.is_always_open or self.extended or self._is_regular.all():
            return None
        is_daily = self.length_ns >= DAY
        is_special = ~self._is_regular if is_daily else is_special_session(self.calendar, self.ts)
        if self.timeframe and is_special.any():
            # A flat bar without volume is a vendor's placeholder for a holiday.
            has_volume = (self.rows.get_series("volume") != 0).fill_null(False).to_numpy()
            is_special &= has_volume | (self.rows.get_numpy("high") > self.rows.get_numpy("low"))
        return np.flatnonzero(self._is_regular | is_special)

    def assign_buckets(self, target: Timeframe) -> tuple[Ints, Ints, Mask]:
        """Return the start and close of each input's bucket, and whether the input straddles its bounds."""
        start, close = self.calendar.compute_buckets(self._bucket_times, target, self.extended)
        if self.calendar.is_always_open or (self.extended and not target.is_intraday):
            return start, close, self.close > close
        if self.length_ns >= DAY:
            return start, close, self.close > self.calendar.compute_buckets(self.ts, target, True)[1]
        opens, closes = self._session_bounds
        # A session's last bar may be cut short by the close, but one that starts before the open is mixed.
        ends = np.where(self._is_regular, np.minimum(self.close, closes), self.close)
        if target.is_intraday:
            return start, close, (self.ts < np.maximum(start, opens)) | (ends > close)
        # A daily bar's `ts` is midnight, also where its session opens the evening before.
        return start, close, self._is_regular & (self.ts < opens)


def iter_bucket_revisions(
    transaction: Transaction,
    inputs: BucketInputs,
    target: Timeframe,
    spans: Spans,
    bar_timeframes: Sequence[str],
) -> Iterator[pl.DataFrame]:
    """Yield the revisions of the buckets whose `ts` is in `spans`, which has the same series as `inputs`.

    Besides a bar's fields, each has `series`, `covered_ns` (the time that its inputs cover), `span_ns`, and
    a column for each of `bar_timeframes`: the number of bars of that timeframe that its inputs fall in.
    """
    start, close, is_misaligned = inputs.assign_buckets(target)
    included, arrays = inputs.included_indices, (inputs.series, start, close, inputs.times)
    series, start, close, times = (_take_optional(values, included) for values in arrays)
    if not len(series):
        return
    offsets = np.append(np.flatnonzero(mark_run_starts(series, start)), len(series))
    series, start, close = series[offsets[:-1]], start[offsets[:-1]], close[offsets[:-1]]
    release = _compute_release_times(transaction, inputs, offsets, times, close)
    is_selected = (start >= spans.first_ts[series]) & (start <= spans.last_ts[series])
    bar_starts = {
        name: inputs.calendar.compute_buckets(inputs.ts, parse_timeframe(name), inputs.extended)[0]
        for name in bar_timeframes
    }

    def build_revisions(
        buckets: Ints, available_at: Ints, members: Ints | None, bounds: Ints
    ) -> pl.DataFrame:
        def count_members(mask: Mask) -> Ints:
            totals: Ints = np.append(0, np.cumsum(mask))
            return np.diff(totals[bounds])

        values = _aggregate_inputs(inputs, members, bounds)
        if is_misaligned.any():
            is_omitted = (count_members(_take_optional(is_misaligned, members)) > 0) & is_selected[buckets]
            transaction.report.counts[MISALIGNED_BUCKETS] += int(is_omitted.sum())
            values = values.with_columns(pl.col("retracted") | pl.Series(is_omitted))
        columns = {"series": series[buckets], "ts": start[buckets], "available_at": available_at}
        columns["span_ns"] = (close - start)[buckets]
        for name, starts in bar_starts.items():
            starts_bar = mark_run_starts(_take_optional(starts, members))
            starts_bar[bounds[bounds < len(starts_bar)]] = True
            columns[name] = count_members(starts_bar)
        frame = pl.DataFrame(columns | {"covered_ns": values["parts"] * inputs.length_ns}).hstack(values)
        return frame if is_selected.all() else frame.filter(is_selected[buckets])

    if inputs.until is None and (np.maximum.reduceat(times, offsets[:-1]) <= release).all():
        yield build_revisions(np.arange(len(series)), release, included, offsets)
        return
    buckets = np.repeat(np.arange(len(series)), np.diff(offsets))
    times = np.maximum(times, np.maximum(release, spans.since[series]).take(buckets))
    is_distinct = mark_run_starts(buckets, times) & is_selected.take(buckets)
    revisions = pl.DataFrame({"bucket": buckets[is_distinct], "time": times[is_distinct]})
    buckets, times = (column.to_numpy() for column in revisions.unique().sort("bucket", "time"))
    for part in split_by_size(np.diff(offsets)[buckets]):
        revision, members = expand_ranges(offsets[buckets[part]], offsets[buckets[part] + 1])
        members, as_of = members if included is None else included[members], times[part].take(revision)
        is_known = inputs.times.take(members) <= as_of
        if inputs.until is not None:
            is_known &= inputs.until.take(members) > as_of
        bounds = np.searchsorted(revision[is_known], np.arange(len(buckets[part]) + 1))
        yield build_revisions(buckets[part], times[part], members[is_known], bounds)


def _compute_release_times(
    transaction: Transaction, inputs: BucketInputs, offsets: Ints, times: Ints, close: Ints
) -> Ints:
    """Return for each bucket when its last input is due by its series' availability rule and lag.

    For recorded inputs, return when that input arrived or when the grace period for it ended.
    """
    settings, calendar, included = transaction.settings, inputs.calendar, inputs.included_indices
    starts, sizes, release = offsets[:-1], np.diff(offsets), close
    if not calendar.is_always_open or any(settings.lags_ns.values()):
        # The first available input determines the source, so that a later one cannot move the release.
        earliest = np.flatnonzero(times == np.repeat(np.minimum.reduceat(times, starts), sizes))
        earliest = earliest[np.searchsorted(earliest, starts)]
        first_rows = inputs.rows.take(earliest if included is None else included[earliest])
        first_inputs = first_rows.to_frame(["source", "instrument"])
        if (base := inputs.timeframe) and not calendar.is_always_open:
            if base.is_intraday:
                # A vendor's bar that the close cuts short is available only after its full length.
                release = np.maximum(close, calendar.compute_buckets(close - 1, base)[0] + base.ns)
            release = compute_bar_availability(calendar, base, release, first_inputs)
        release = release + get_lags(settings, inputs.partition.kind, first_inputs)
    is_live = _take_optional(transaction.find_live_rows(inputs.rows, inputs.partition), included)
    if is_live.any():
        is_recorded = np.logical_or.reduceat(is_live, starts)
        is_last = (_take_optional(inputs.close, included) >= np.repeat(close, sizes)) & (inputs.length_ns > 0)
        arrival = np.minimum.reduceat(np.where(is_last, times, NEVER), starts)
        release = np.where(is_recorded, np.minimum(arrival, release + settings.grace_ns), release)
    return release


def _aggregate_inputs(inputs: BucketInputs, members: Ints | None, bounds: Ints) -> pl.DataFrame:
    """Return a bar for each range of `members` between two `bounds`. One without a close is a retraction."""
    parts, prices = np.diff(bounds), {}
    endpoint_ranges = extreme_ranges = members, bounds
    if inputs.has_conditions:
        endpoint_ranges, extreme_ranges = (
            _filter_ranges(mask, members, bounds) for mask in inputs.price_masks
        )
    for name in ("open", "high", "low", "close"):
        values = inputs.rows.get_numpy(name if inputs.timeframe else "price")
        eligible, edges = endpoint_ranges if name in ("open", "close") else extreme_ranges
        has_inputs = edges[1:] > edges[:-1]
        starts, lasts = edges[:-1][has_inputs], edges[1:][has_inputs] - 1
        prices[name] = np.zeros(len(parts))
        if name in ("open", "close"):
            indices = starts if name == "open" else lasts
            prices[name][has_inputs] = values[indices if eligible is None else eligible[indices]]
        elif len(starts):
            extreme = np.maximum if name == "high" else np.minimum
            prices[name][has_inputs] = extreme.reduceat(_take_optional(values, eligible), starts)
    sums = {name: column.sum_segments(members, bounds) for name, column in inputs.sums.items()}
    is_retracted = np.diff(endpoint_ranges[1]) == 0
    return pl.DataFrame({**prices, **sums, "parts": parts, "retracted": is_retracted})


def _filter_ranges(mask: Mask, members: Ints | None, bounds: Ints) -> tuple[Ints, Ints]:
    """Return `members` and `bounds` restricted to the inputs in `mask`."""
    positions = np.flatnonzero(_take_optional(mask, members))
    return positions if members is None else members[positions], np.searchsorted(positions, bounds)
