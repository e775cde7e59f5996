"""Selects fundamentals by metric and period, derives unreported periods, and adjusts for splits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import polars as pl

from replay.arrays import Mask
from replay.columnar.rows import Rows
from replay.errors import InputError
from replay.kinds import KINDS, Kind, PartitionKey
from replay.lake.files import DataFile, RowGroup
from replay.reference.corporate_actions import build_action_history, read_action_intervals
from replay.reference.listings import read_listing_intervals
from replay.reference.symbol_intervals import find_linked_symbols
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import OneOrMore, as_tuple
from replay.times import DAY

type Period = Literal["instant", "quarter", "year", "ttm"]

FUNDAMENTAL = KINDS["fundamental"]
DERIVED = "derived"
"""The `source` of a figure that is computed from reported ones."""

_DAYS = (pl.col("ts") - pl.col("period_start")).cast(pl.Int64) / DAY
# A fiscal quarter has 12 to 17 weeks, and a fiscal year 52 or 53.
_IS_QUARTER, _IS_YEAR = _DAYS.is_between(76, 125), _DAYS.is_between(350, 380)
PERIOD_LENGTH = (
    pl.when(pl.col("period_start").is_null())
    .then(pl.lit("instant"))
    .when(_IS_QUARTER)
    .then(pl.lit("quarter"))
    .when(_IS_YEAR)
    .then(pl.lit("year"))
    .when(_DAYS.is_between(160, 205))
    .then(pl.lit("6 months"))
    .when(_DAYS.is_between(240, 295))
    .then(pl.lit("9 months"))
    .otherwise(pl.format("{} months", (_DAYS / 30.44).round().cast(pl.Int64)))
    .alias("period")
)
_IS_PER_SHARE = pl.col("unit").str.contains(r"(?i)(/|\bper)[ _-]*shares?$")
_IS_SHARE_COUNT = pl.col("unit").str.to_lowercase() == "shares"
_END_DAY, _START_DAY = ((pl.col(name) + DAY // 2) // DAY for name in ("ts", "period_start"))
_FILING_COLUMNS = ("available_at", "instrument", "form", "filer", "ratio")


@dataclass(frozen=True)
class MetricCondition:
    metrics: frozenset[str]

    def can_match(self, partition: PartitionKey, bounds: DataFile | RowGroup) -> bool:
        return True

    def compute_mask(self, partition: PartitionKey, rows: Rows) -> Mask:
        return rows.map_strings("metric", self.metrics.__contains__, np.bool_)


def parse_figure_filters(kind: Kind, metric: OneOrMore, period: Period | None) -> MetricCondition | None:
    """Validate the arguments `metric` and `period`, and return the scan condition for `metric`."""
    if kind is not FUNDAMENTAL and (metric is not None or period is not None):
        raise InputError(f"metric and period select fundamentals, not {kind.name} facts")
    if period is not None and period not in (periods := get_args(Period.__value__)):
        raise InputError(f"period must be one of {', '.join(periods)}, not {period!r}")
    return None if (metrics := as_tuple(metric)) is None else MetricCondition(frozenset(metrics))


def read_split_history(snapshot: ReadSnapshot, symbols: Iterable[str], as_of: int) -> pl.DataFrame:
    """Return each split's `ratio`, for the filings under `instrument` in [`first_ts`, `last_ts`].

    A row applies in [`since`, `until`).
    """
    listings = read_listing_intervals(snapshot, as_of)
    intervals = read_action_intervals(snapshot, as_of, find_linked_symbols(listings, symbols))
    splits = build_action_history(intervals.filter(action="split"), listings, include_former_symbols=True)
    last_ts = pl.min_horizontal("last_ts", pl.col("ts") - 1)
    return splits.select("instrument", "first_ts", "since", "until", "ratio", last_ts=last_ts)


def compute_figures(
    figures: pl.DataFrame, key: Sequence[str], splits: pl.DataFrame, period: Period | None, adjust: bool
) -> pl.DataFrame:
    """Return the reported and derived figures of `period`, ordered by `ts`.

    `figures` are the facts of each `key` as of their column `time`, and `splits` is from
    `read_split_history`. Without `adjust`, a derived figure is in the shares of its latest filing.
    """
    columns = figures.columns
    figures = _add_split_ratios(figures, splits).with_columns(adjusted=pl.col("value") / pl.col("ratio"))
    if period in ("quarter", "ttm"):
        figures = figures.with_columns(series=pl.struct(*key, "metric", "unit").rank("dense"))
        figures = _derive_periods(figures, period)
    elif period:
        figures = figures.filter(period == PERIOD_LENGTH)
    if adjust:
        figures = figures.with_columns(value="adjusted")
    order = "ts", "instrument", "metric", "unit", "period_start"
    return figures.select(columns).sort(order, nulls_last=True, maintain_order=True)


def _add_split_ratios(figures: pl.DataFrame, splits: pl.DataFrame) -> pl.DataFrame:
    """Add `ratio`, by which the splits between `available_at` and `time` divide `value`."""
    ratios = (
        figures.lazy()
        .with_row_index()
        .filter(_IS_PER_SHARE | _IS_SHARE_COUNT)
        .select("index", "instrument", "available_at", "time", is_count=_IS_SHARE_COUNT)
        .join(splits.lazy(), "instrument")
        .filter(pl.col("available_at").is_between("first_ts", "last_ts"))
        .filter(pl.col("time").is_between("since", "until", closed="left"))
        .group_by("index")
        .agg(pl.col("ratio").sort().product(), pl.first("is_count"))
        .select("index", ratio=pl.when("is_count").then(1 / pl.col("ratio")).otherwise("ratio"))
        .collect()
    )
    ones = pl.ones(len(figures), eager=True)
    return figures.with_columns(ratio=ones.scatter(ratios["index"], ratios["ratio"]))


def _derive_periods(figures: pl.DataFrame, period: Period) -> pl.DataFrame:
    """Return the quarters or the trailing years. Share counts are averages, so they are never added."""
    flows = figures.filter(pl.col("period_start").is_not_null(), ~_IS_SHARE_COUNT)
    reported = flows.filter(_IS_QUARTER)
    three_quarters = _add_next(_add_next(reported, reported), reported)
    derived = (_subtract_start(flows, starts).filter(_IS_QUARTER) for starts in (flows, three_quarters))
    quarters = _fill_periods(figures.filter(_IS_QUARTER), *derived)
    if period == "quarter":
        return quarters
    quarters = quarters.filter(~_IS_SHARE_COUNT)
    halves = _add_next(quarters, quarters)
    # Half-yearly reports have no quarters: add the year to date to last year, and subtract its counterpart.
    parts = flows.filter(~_IS_YEAR)
    rolled = _subtract_start(_add_next(flows.filter(_IS_YEAR), parts), parts)
    sums = (frame.filter(_IS_YEAR) for frame in (_add_next(halves, halves), rolled))
    return _fill_periods(figures.filter(_IS_YEAR), *sums)


def _fill_periods(reported: pl.DataFrame, *derived: pl.DataFrame) -> pl.DataFrame:
    """Return `reported`, and for each other period end a figure from the first of `derived` that has one."""
    value, revision = pl.col("adjusted") * pl.col("ratio"), pl.lit(0, pl.Int64)
    candidates = pl.concat(frame.sort("available_at", "period_start", "adjusted") for frame in derived)
    candidates = candidates.with_columns(value=value, source=pl.lit(DERIVED), revision=revision)
    is_first = pl.struct("series", _END_DAY).is_first_distinct()
    return pl.concat([reported, candidates]).filter(is_first | (pl.int_range(pl.len()) < len(reported)))


def _add_next(first: pl.DataFrame, second: pl.DataFrame) -> pl.DataFrame:
    """Return the sums of two figures, where `second` starts on the day that `first` ends, or the next."""
    second = pl.concat(second.with_columns(day=_START_DAY - shift) for shift in (0, 1))
    pairs = _join_terms(first.with_columns(day=_END_DAY), second).filter(pl.col("ts_right") > pl.col("ts"))
    total = pl.col("adjusted") + pl.col("adjusted_right")
    return pairs.with_columns(adjusted=total, ts="ts_right").select(first.columns)


def _subtract_start(whole: pl.DataFrame, start: pl.DataFrame) -> pl.DataFrame:
    """Return the figures of `whole` less those of `start` that begin on the same day and end earlier."""
    pairs = _join_terms(*(frame.with_columns(day=_START_DAY) for frame in (whole, start)))
    pairs = pairs.filter(pl.col("ts_right") < pl.col("ts"))
    difference = pl.col("adjusted") - pl.col("adjusted_right")
    return pairs.with_columns(adjusted=difference, period_start=pl.col("ts_right") + DAY).select(
        whole.columns
    )


def _join_terms(left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
    """Join on `series` and `day`. `_FILING_COLUMNS` come from the side that was filed later."""
    pairs = left.join(right.select("series", "day", "ts", "adjusted", *_FILING_COLUMNS), ["series", "day"])
    is_left_later = pl.col("available_at") >= pl.col("available_at_right")
    return pairs.with_columns(pl.when(is_left_later).then(n).otherwise(f"{n}_right") for n in _FILING_COLUMNS)
