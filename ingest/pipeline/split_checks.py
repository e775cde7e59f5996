"""Checks the splits in each bar's feature window against the prices known when the bar became available."""

from collections.abc import Iterator

import polars as pl

from ingest.pipeline.bar_source import BarSource
from ingest.pipeline.reference_history import ReferenceHistory
from replay.kinds import BAR
from replay.read.joins.adjust import find_as_of_times
from replay.read.joins.companies import CompanyGroups
from replay.reference.split_steps import read_missing_steps
from replay.times import LATEST


def find_invalid_splits(source: BarSource, history: ReferenceHistory, targets: pl.DataFrame) -> pl.DataFrame:
    """Return the `instrument` and ex-date `ts` of each split that is invalid for the bar numbered `event`.

    `targets` are from `history.select_spanning_bars`. The bars of a rename component that share a
    `checked_at` have the same invalid splits.
    """
    # In a daily run nothing is newer than the targets, so the check of the whole lake applies to them.
    is_newest = pl.col("available_at") >= pl.max_horizontal("last_event_at", source.last_available_at)
    newest = targets.filter(is_newest).select("event", "component", checked_at=pl.lit(LATEST))
    invalid = source.missing_steps.select("instrument", "ts", history.get_component_id())
    parts = [newest.join(invalid, "component"), *_iter_earlier_checks(source, targets.filter(~is_newest))]
    return pl.concat(part.select("event", "checked_at", "instrument", "ts") for part in parts)


def _iter_earlier_checks(source: BarSource, targets: pl.DataFrame) -> Iterator[pl.DataFrame]:
    if targets.is_empty():
        return
    snapshot, times = source.snapshot, targets["available_at"].to_numpy()
    companies = CompanyGroups(snapshot, targets["instrument"].unique(), int(times.max()))
    codes = companies.to_codes(targets["instrument"])
    rows = targets.select("event", ts="first_ts", time=times, code=codes, timeframe=pl.lit(source.timeframe))
    is_affected, as_of_times = find_as_of_times(snapshot, BAR, rows, companies, "splits")
    rows = rows.with_columns(component=companies.components.take(codes)).filter(is_affected)
    for (as_of,), group in rows.with_columns(checked_at=as_of_times).group_by("checked_at"):
        symbols = companies.list_linked_symbols(group["code"].to_numpy())
        missing_steps = read_missing_steps(snapshot, source.build_selection(), as_of, symbols["instrument"])
        invalid = missing_steps.select("instrument", "ts").join(symbols, "instrument")
        yield group.drop("ts").join(invalid, "component")
