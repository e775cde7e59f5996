"""Adjusts each match of a join as of its own time, with few calls of `adjust_rows`.

An action that is known by its ex-date changes no other factor, so each row omits the ex-dates after its time.
Late data, revisions and renames can change any factor. All rows in the interval between two such changes, a
state, can use the factors as of any later time in it. One call serves all the states that allow its time.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from replay.arrays import Ints, Mask
from replay.calendars import get_trade_date_start
from replay.columnar.rows import Rows
from replay.kinds import BAR, Kind, PartitionKey
from replay.lake.files import DataFile, RowGroup
from replay.read.adjust import Adjust, adjust_rows, report_adjust_errors
from replay.read.joins.companies import CompanyGroups
from replay.reference.corporate_actions import read_action_intervals, resolve_actions, warn_if_preadjusted
from replay.reference.sessions import group_frame_by_calendar
from replay.reference.split_steps import find_missing_steps, get_traded_columns, is_traded
from replay.reference.symbols import SymbolMap
from replay.reference.timeline import KeyedTimeline
from replay.reference.validity import NEVER
from replay.scan.merge import prefetch_runs
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.timeframes import parse_timeframe
from replay.times import DAY, EARLIEST


def adjust_matches(
    snapshot: ReadSnapshot, kind: Kind, matches: pl.DataFrame, companies: CompanyGroups, adjust: Adjust
) -> pl.DataFrame:
    """Return `matches`, which have `time`, `code` and the key of `kind`, adjusted and in any order."""
    warn_if_preadjusted(snapshot.base.state, matches, "left as stored")
    is_affected, as_of_times = find_as_of_times(snapshot, kind, matches, companies, adjust)
    if not len(as_of_times):
        return matches
    affected = matches.filter(is_affected).with_columns(as_of=as_of_times)
    is_recomputed = kind.has_timeframe and has_long_bars(affected["timeframe"].unique())
    key, columns = [*kind.primary_key, "revision"], [name for name in kind.columns if name in matches]
    parts, errors = [matches.filter(~is_affected)], []
    is_one_time = as_of_times.min() == as_of_times.max()
    for rows in [affected] if is_one_time else affected.partition_by("as_of"):
        as_of = rows["as_of"][0]
        symbol_map = SymbolMap.from_snapshot(snapshot, as_of)
        # `adjust_rows` recomputes only one copy of a long bar.
        facts = (rows.unique(key) if is_recomputed else rows).select(*columns, "time")
        facts = facts.with_columns(symbol_map.get_company_ids(facts))
        facts, new_errors = adjust_rows(
            snapshot, kind, facts, symbol_map, adjust, as_of, has_row_times=not is_recomputed
        )
        if is_recomputed:
            facts = rows.select(key).join(facts, key, maintain_order="left")
        parts.append(rows.with_columns(facts.select(columns)).select(matches.columns))
        errors += new_errors
    report_adjust_errors(list(dict.fromkeys(errors)), adjust, matches["code"])
    return pl.concat(parts)


def find_as_of_times(
    snapshot: ReadSnapshot, kind: Kind, rows: pl.DataFrame, companies: CompanyGroups, adjust: Adjust
) -> tuple[Mask, Ints]:
    """Return a mask of the `rows` with an ex-date in (`ts`, `time`], and an as-of time for each of those.

    At that time, the factors and checks of these ex-dates equal those at the row's `time`. `rows` also have
    `code`, and `timeframe` if `kind` has one.
    """
    times, components = rows["time"].to_numpy(), companies.components.take(rows["code"].to_numpy())
    actions = read_action_intervals(snapshot, int(times.max(initial=EARLIEST)), companies.symbols)
    actions = actions if adjust == "all" else actions.filter(action="split")
    actions = actions.with_columns(
        component=companies.components.take(companies.to_codes(actions["instrument"])),
        ex_date=get_trade_date_start(pl.col("ts")),
    )
    last_ex_dates = _build_timeline(actions, "ex_date").lookup_values(
        components, times, np.full(len(times), EARLIEST)
    )
    if not (is_affected := last_ex_dates > rows["ts"].to_numpy()).any():
        return is_affected, times[:0]
    affected = rows.with_columns(component=components).filter(is_affected)

    timeframes = affected["timeframe"].unique().to_list() if kind.has_timeframe else [""]
    # A week or a month that contains an ex-date is recomputed, so there each action begins a state.
    late_actions = (
        actions if has_long_bars(timeframes) else actions.filter(pl.col("since") > pl.col("ex_date"))
    )
    changes = [late_actions.select("component", time="since"), actions.select("component", time="until")]
    changes.append(companies.epochs.select("component", time="epoch_since"))
    if kind.spec.price_fields:
        late_prices, first_prices = _find_price_changes(
            snapshot, kind, timeframes, affected, actions, companies
        )
        changes.append(late_prices)
        # A book's prices are lists of changes, which show no step.
        if first_prices is not None and kind.name != "book":
            partitions = [PartitionKey(kind, timeframe) for timeframe in timeframes]
            start, as_of = int(times[is_affected].min()), int(times.max())
            changes.append(
                _find_check_changes(snapshot, partitions, first_prices, pl.concat(changes), start, as_of)
            )
    return is_affected, _choose_as_of_times(affected, pl.concat(changes))


def has_long_bars(timeframes: Iterable[str]) -> bool:
    """Return whether any of `timeframes` exceeds a day. Adjusting such bars needs all their columns."""
    return any(timeframe and parse_timeframe(timeframe).ns > DAY for timeframe in timeframes)


def _get_length_ns(partition: PartitionKey) -> int:
    return parse_timeframe(partition.timeframe).ns if partition.timeframe else 0


def _build_timeline(frame: pl.DataFrame, time: str) -> KeyedTimeline:
    """Return the timeline that finds the last `time` of a `component`."""
    return KeyedTimeline(frame["component"].to_numpy(), frame[time].to_numpy(), frame[time].to_numpy())


def _choose_as_of_times(rows: pl.DataFrame, changes: pl.DataFrame) -> Ints:
    """Return a time in each row's state, and not before the row's own. The choice of few is greedy."""
    components, times = rows["component"].to_numpy(), rows["time"].to_numpy()
    changes = changes.filter(pl.col("time") <= int(times.max()))
    origins = changes.select(pl.col("component").unique(), time=pl.lit(EARLIEST))
    states = pl.concat([origins, changes]).unique().sort("time").rename({"time": "start"})
    next_start = pl.col("start").shift(-1, fill_value=NEVER).over("component")
    states = states.with_columns(end=(next_start - 1).clip(upper_bound=int(times.max())))
    timeline = KeyedTimeline(
        states["component"].to_numpy(), states["start"].to_numpy(), np.arange(len(states))
    )
    # The components that never change share one more state.
    indices = timeline.lookup_values(components, times, np.full(len(times), len(states)))
    ends = np.append(states["end"].to_numpy(), times.max())
    last_times, chosen = np.full(len(ends), EARLIEST - 1), [EARLIEST - 1]
    np.maximum.at(last_times, indices, times)
    for end, last_time in sorted(zip(ends.tolist(), last_times.tolist(), strict=True)):
        if last_time > chosen[-1]:
            chosen.append(end)
    as_of_times: Ints = np.take(chosen, np.searchsorted(chosen, last_times)).take(indices)
    return as_of_times


@dataclass(frozen=True)
class _RelevantPrices:
    """Skips the row groups of intraday bars that were all available at their close, except in `checked`."""

    checked: frozenset[PartitionKey]

    def can_match(self, partition: PartitionKey, bounds: DataFile | RowGroup) -> bool:
        if partition in self.checked or not partition.is_intraday or isinstance(bounds, DataFile):
            return True
        return bounds.delay_ns != _get_length_ns(partition)

    def compute_mask(self, partition: PartitionKey, rows: Rows) -> Mask:
        return np.ones(len(rows), np.bool_)


def _find_price_changes(
    snapshot: ReadSnapshot,
    kind: Kind,
    timeframes: list[str],
    affected: pl.DataFrame,
    actions: pl.DataFrame,
    companies: CompanyGroups,
) -> tuple[pl.DataFrame, pl.DataFrame | None]:
    """Return the price events that can change a factor or a split's check.

    These are the `component` and `time` of each price from before an ex-date that arrives after it, and the
    first prices after each split, if there are any.
    """
    splits = actions.filter(action="split")
    checked = frozenset(PartitionKey(kind, timeframe) for timeframe in timeframes if len(splits))
    uses_all_bars = has_long_bars(timeframes) or len(splits) < len(actions)
    symbols = companies.list_linked_symbols(affected["code"].to_numpy())["instrument"]
    selection = Selection(
        frozenset([kind.name, *[BAR.name] * uses_all_bars]),
        InstrumentFilter(symbols, literal=True),
        None if uses_all_bars else frozenset(timeframes),
        condition=_RelevantPrices(checked),
    )
    columns = ["instrument", "ts", "available_at", "revision", *get_traded_columns(kind)]
    times, ex_dates, split_dates = (
        affected["time"].to_numpy(),
        _build_timeline(actions, "ex_date"),
        _build_timeline(splits, "ts"),
    )
    changes, first_prices = [], []
    for partition, rows, _ in prefetch_runs(
        snapshot.iter_runs(selection, int(times.min()), int(times.max()), columns)
    ):
        if not len(rows):
            continue
        components, absent = (
            companies.components.take(companies.find_codes(rows)),
            np.full(len(rows), EARLIEST),
        )
        ts, available_at = rows.get_numpy("ts"), rows.get_numpy("available_at")
        is_late = ex_dates.lookup_values(components, available_at - 1, absent) > ts
        changes.append(pl.DataFrame({"component": components[is_late], "time": available_at[is_late]}))
        if partition in checked:
            last_splits = split_dates.lookup_values(components, ts, absent)
            later = np.flatnonzero(last_splits > EARLIEST)
            prices = (
                rows.take(later)
                .to_frame(columns)
                .with_columns(
                    component=components[later],
                    timeframe=pl.lit(partition.timeframe),
                    length_ns=pl.lit(_get_length_ns(partition), pl.Int64),
                    ex_date=last_splits[later],
                )
            )
            prices = prices.filter(is_traded(kind) | (pl.col("revision") > 0))
            for calendar, part in group_frame_by_calendar(snapshot, prices):
                is_regular = not partition.is_intraday or calendar.is_regular_hours(part["ts"].to_numpy())
                first_prices.append(_select_first_prices(part.filter(is_regular)))
    late_prices = pl.concat([pl.DataFrame({"component": [0], "time": [NEVER]}), *changes])
    return late_prices, _select_first_prices(pl.concat(first_prices)) if first_prices else None


def _find_check_changes(
    snapshot: ReadSnapshot,
    partitions: list[PartitionKey],
    first_prices: pl.DataFrame,
    other_changes: pl.DataFrame,
    start: int,
    as_of: int,
) -> pl.DataFrame:
    """Return the `component` and `time` of the `first_prices` that can change the result of a split's check.

    A split that its first later price confirms passes at all times, unless its component has other changes.
    `first_prices` are those that became available between `start` and `as_of`.
    """
    is_unordered = (pl.col("ts").diff() < 0).over("instrument", "timeframe", "ex_date")
    # The successor of such a price can have arrived before `start`.
    is_overdue = pl.col("ts") + pl.col("length_ns") < start
    irregular = first_prices.filter(is_unordered | is_overdue | (pl.col("revision") > 0))
    other_changes = other_changes.filter(pl.col("time") <= as_of)
    has_changes = pl.col("component").is_in(
        pl.concat([irregular["component"], other_changes["component"]]).implode()
    )
    symbol_map = SymbolMap.from_snapshot(snapshot, as_of)
    intervals = read_action_intervals(
        snapshot, as_of, first_prices.filter(~has_changes)["instrument"].unique()
    )
    actions = resolve_actions(intervals, symbol_map, as_of)
    unconfirmed = find_missing_steps(snapshot, symbol_map, actions, partitions, as_of, later_price_count=1)
    is_unconfirmed = pl.col("instrument").is_in(unconfirmed["instrument"].implode())
    return first_prices.filter(has_changes | is_unconfirmed).select("component", time="available_at")


def _select_first_prices(prices: pl.DataFrame) -> pl.DataFrame:
    """Keep the revisions, and each price that on arrival can be one of the two first after its `ex_date`."""
    key, ts, is_revised = ["instrument", "timeframe", "ex_date"], pl.col("ts"), pl.col("revision") > 0
    # A revision can retract one of the two, so the count restarts after it.
    prices = prices.sort("available_at", maintain_order=True).with_columns(run=is_revised.cum_sum().over(key))
    is_first = ts <= ts.cum_min()
    is_second = ts <= pl.when(is_first).then(NEVER).otherwise(ts).cum_min()
    return prices.filter(is_revised | (is_first | is_second).over(*key, "run", is_revised)).drop("run")
