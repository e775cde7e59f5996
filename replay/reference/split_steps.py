"""Finds the splits that the stored prices do not show, as when those were imported already adjusted."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import polars as pl

from replay.kinds import Kind, PartitionKey
from replay.reference.corporate_actions import is_preadjusted, read_action_intervals, resolve_actions
from replay.reference.factors import AdjustmentFactors, combine_factors, compute_split_factors
from replay.reference.lookback import iter_lookbacks
from replay.reference.sessions import group_frame_by_calendar
from replay.reference.symbols import SymbolMap, read_company_bounds
from replay.scan import fold
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.scan.windows import restrict_to_windows
from replay.timeframes import parse_timeframe
from replay.times import HOUR, to_text

_MIN_CHECKED_RATIO = 1.5
"""The price step of a smaller split, or of its inverse, is indistinguishable from an ordinary move."""
_MIN_STEP_FRACTION = 1 / 3
"""The fraction of a split's log return that two consecutive prices must show."""
_MIN_RANGE_FRACTION = 2 / 3
"""The same for the high and low of a bar that contains the ex-date, which also span ordinary moves."""
_KEY = ["company", "ex_date"]
_IS_AFTER = (pl.col("ts") >= pl.col("ex_date")).alias("is_after")
_DISTANCE_NS = (pl.col("ts") - pl.col("ex_date")).abs()
_RESULT_SCHEMA = pl.Schema({"company": str, "ts": int, "instrument": str, "error": str})


def read_missing_steps(
    snapshot: ReadSnapshot, selection: Selection, as_of: int, symbols: Iterable[str] | None = None
) -> pl.DataFrame:
    """Return `find_missing_steps` for the splits listed under `symbols`, in the partitions of `selection`."""
    symbol_map = SymbolMap.from_snapshot(snapshot, as_of)
    actions = resolve_actions(read_action_intervals(snapshot, as_of, symbols), symbol_map, as_of)
    partitions = filter(selection.matches_partition, snapshot.partitions)
    return find_missing_steps(snapshot, symbol_map, actions, partitions, as_of)


def find_missing_steps(
    snapshot: ReadSnapshot,
    symbol_map: SymbolMap,
    actions: pl.DataFrame,
    partitions: Iterable[PartitionKey],
    as_of: int,
    loaded_rows: pl.DataFrame | None = None,
    *,
    later_price_count: int = 2,
) -> pl.DataFrame:
    """Return the `company`, ex-date `ts`, `instrument` on it and `error` of each split with no price step.

    `actions` are from `resolve_actions`. A split is compared with the nearest traded prices of regular hours
    in each of `partitions`, at any distance, and passes if either side has none at `as_of`. `loaded_rows`
    are unadjusted rows of `partitions` with `company`; a split that they confirm needs no scan. Of the prices
    after an ex-date, the first `later_price_count` are compared, which is 1 or 2.
    """
    errors = []
    split_factors = compute_split_factors(actions)
    if len(splits := combine_factors(split_factors).filter(_is_large(pl.col("split"))).collect()):
        splits = splits.with_columns(symbol_map.get_symbols(splits, pl.col("ts")))
        splits = splits.drop_nulls("instrument").filter(~is_preadjusted(snapshot.base.state))
        splits = splits.select("company", ex_date="ts", symbol="instrument")
        factors = AdjustmentFactors.from_ex_dates(split_factors)
        for partition in partitions:
            search = _StepSearch(snapshot, symbol_map, factors, partition, as_of, later_price_count)
            errors += search.find_errors(splits, loaded_rows)
    result = pl.DataFrame(errors, _RESULT_SCHEMA, orient="row")
    return result.unique(["company", "ts"], keep="first").sort("ts", "instrument")


def is_traded(kind: Kind) -> pl.Expr:
    """Return a mask that is false for an empty quote, or a row of zero sizes, whose price may be stale."""
    sizes = kind.spec.size_fields
    has_size = pl.any_horizontal(pl.col(sizes).ne_missing(0)) if sizes else pl.lit(True)
    return has_size & pl.coalesce(kind.spec.price_fields).is_not_null() if kind.name == "quote" else has_size


def get_traded_columns(kind: Kind) -> list[str]:
    """Return the columns that `is_traded` reads."""
    return [*kind.spec.size_fields, *(kind.spec.price_fields if kind.name == "quote" else ())]


def _is_large(ratio: pl.Expr) -> pl.Expr:
    return pl.max_horizontal(ratio, 1 / ratio).round_sig_figs(3) >= _MIN_CHECKED_RATIO


@dataclass(frozen=True)
class _StepSearch:
    """Compares splits, which are rows of `company`, `ex_date` and `symbol`, with one partition's prices."""

    snapshot: ReadSnapshot
    symbol_map: SymbolMap
    factors: AdjustmentFactors
    partition: PartitionKey
    as_of: int
    later_price_count: int

    @property
    def _length_ns(self) -> int:
        return parse_timeframe(self.partition.timeframe).ns if self.partition.timeframe else 0

    def find_errors(
        self, splits: pl.DataFrame, loaded_rows: pl.DataFrame | None
    ) -> list[tuple[str, int, str, str]]:
        """Return the rows of `_RESULT_SCHEMA`. The search for each split ends at its first matching step."""
        initial_ns, ex_date = 4 * self._length_ns + 12 * HOUR, pl.col("ex_date")
        if loaded_rows is not None:
            if self.partition.timeframe:
                loaded_rows = loaded_rows.filter(timeframe=self.partition.timeframe)
            steps = self._compare_prices(self._select_neighbors(splits, loaded_rows, initial_ns))
            if (splits := splits.join(steps.filter("has_step"), _KEY, how="anti")).is_empty():
                return []
        selection = Selection(last_ts=self.as_of)
        bounds = read_company_bounds(self.snapshot, self.partition, selection, self.symbol_map)
        bounds = bounds.group_by("company").agg(pl.min("first_ts"), pl.max("last_ts"))
        pending = splits.join(bounds, "company").filter(ex_date.is_between("first_ts", "last_ts", "right"))
        before_ns, after_ns, errors = ex_date - pl.col("first_ts"), pl.col("last_ts") - ex_date, []
        for radius_ns in iter_lookbacks(initial_ns, 4):
            if pending.is_empty():
                break
            windows = pending.with_columns(
                first_ts=ex_date - before_ns.clip(0, radius_ns), last_ts=ex_date + after_ns.clip(0, radius_ns)
            )
            steps = self._compare_prices(self._read_neighbors(windows, radius_ns))
            # A side on which both neighbors were found is not searched any further.
            pending = pending.update(steps.select(*_KEY, "first_ts", "last_ts"), _KEY)
            pending = pending.join(steps.filter("has_step"), _KEY, how="anti")
            is_complete = pl.max_horizontal(before_ns, after_ns) <= radius_ns
            missing = pending.filter(is_complete).join(steps.drop_nulls("ratio"), _KEY)
            for company, ts, symbol, *values in missing[*_KEY, "symbol", "ratio", "before", "after"].rows():
                errors.append((company, ts, symbol, self._format_error(ts, symbol, *values)))
            pending = pending.filter(~is_complete)
        return errors

    def _format_error(self, ex_date: int, symbol: str, ratio: float, before: float, after: float) -> str:
        kind, timeframe = self.partition
        field = f"{timeframe or kind.name} {kind.spec.price_fields[-1]}"
        return (
            f"{symbol} has a split of ratio {ratio:g} with ex-date {to_text(ex_date)}, but its {field} goes "
            f"from {before:g} to {after:g}; if the bars are already adjusted, import them with "
            "preadjusted=True and replace=True (--preadjusted --replace), else correct or retract the split"
        )

    def _read_neighbors(self, windows: pl.DataFrame, radius_ns: int) -> pl.DataFrame:
        """Return `_select_neighbors` for the rows in `windows`, with one chunk in memory at a time."""
        kind, selection = self.partition.kind, Selection(timeframes=frozenset([self.partition.timeframe]))
        selection = restrict_to_windows(selection, self.symbol_map.split_by_symbol(windows))
        columns = ["instrument", "ts", *kind.spec.price_fields, *kind.spec.size_fields]
        chunks = fold.iter_as_of(self.snapshot, kind, selection, self.as_of, columns)
        empty = pl.DataFrame(schema=kind.polars_schema)
        frames = chain([empty], (rows.to_frame(columns) for _, rows in chunks))
        frames_with_company = (frame.with_columns(self.symbol_map.get_company_ids(frame)) for frame in frames)
        neighbors = (self._select_neighbors(windows, frame, radius_ns) for frame in frames_with_company)
        return _select_nearest_rows(pl.concat(neighbors))

    def _select_neighbors(self, splits: pl.DataFrame, rows: pl.DataFrame, radius_ns: int) -> pl.DataFrame:
        """Return for each split the two nearest traded `rows` on either side, within `radius_ns`."""
        prices = self.partition.kind.spec.price_fields
        range_ratio = pl.max_horizontal(prices) / pl.min_horizontal(prices)
        # One side of a quote can be null.
        endpoints = {"open": pl.coalesce(prices), "close": pl.coalesce(prices[::-1])}
        nearby = (
            rows.lazy()
            .join(splits.lazy().select(_KEY), "company")
            .filter(radius_ns >= _DISTANCE_NS, is_traded(self.partition.kind))
            .select(*_KEY, "instrument", "ts", **endpoints, range_ratio=range_ratio)
            .collect()
        )
        if self.partition.is_intraday and len(nearby):
            nearby = pl.concat(
                part.filter(calendar.is_regular_hours(part["ts"].to_numpy()))
                for calendar, part in group_frame_by_calendar(self.snapshot, nearby)
            )
        return _select_nearest_rows(nearby)

    def _compare_prices(self, neighbors: pl.DataFrame) -> pl.DataFrame:
        """Return for each split `has_step`, and the combined `ratio` between the prices `before` and `after`.

        The step can also lie in the last earlier bar, if that contains the ex-date, or follow a stale first
        price. `first_ts` and `last_ts` are null on a side that has fewer than two neighbors.
        """
        ts, close, factor, ratio = pl.col("ts"), pl.col("close"), pl.col("split"), pl.col("ratio")
        rank = ts.rank("ordinal").over(*_KEY, _IS_AFTER)
        neighbors = neighbors.filter(~_IS_AFTER | (rank <= self.later_price_count))
        neighbors = neighbors.hstack(self.factors.get_factors(neighbors, ts)).sort("ts")
        combined_ratio = factor.filter(~_IS_AFTER).last() / factor.filter(_IS_AFTER).first()
        neighbors = neighbors.with_columns(ratio=combined_ratio.over(_KEY))
        ends_after = _IS_AFTER | (ts + self._length_ns > pl.col("ex_date"))
        step_fractions = ((close.shift() / price).log() / ratio.log() for price in (close, pl.col("open")))
        is_in_bar = ~_IS_AFTER & (pl.col("range_ratio").log() / ratio.log().abs() >= _MIN_RANGE_FRACTION)
        has_step = pl.any_horizontal(*(each >= _MIN_STEP_FRACTION for each in step_fractions), is_in_bar)
        return neighbors.group_by(_KEY).agg(
            ratio.first(),
            has_step=((has_step & ends_after) | ~_is_large(ratio)).any(),
            before=close.filter(~_IS_AFTER).last(),
            after=close.filter(_IS_AFTER).first(),
            first_ts=pl.when((~_IS_AFTER).sum() > 1).then(ts.min()),
            last_ts=pl.when(_IS_AFTER.sum() > 1).then(ts.max()),
        )


def _select_nearest_rows(neighbors: pl.DataFrame) -> pl.DataFrame:
    return neighbors.filter(_DISTANCE_NS.rank("ordinal").over(*_KEY, _IS_AFTER) <= 2)
