"""The point-in-time query methods of a lake."""

from abc import ABC, abstractmethod

import numpy as np
import polars as pl

from replay.columnar.order import merge_sorted, sort_rows
from replay.errors import InputError
from replay.events import MARKET_WIDE
from replay.kinds import to_output_frame, with_datetimes
from replay.read import chain, gaps, stats
from replay.read.adjust import Adjust
from replay.read.fundamentals import Period, parse_figure_filters
from replay.read.request import FillMethod, ReadRequest
from replay.reference.membership import read_members
from replay.reference.symbols import INSTRUMENT, SymbolMap
from replay.scan import fold
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, OneOrMore, Selection
from replay.times import DAY, EARLIEST, LATEST, TimeLike, to_ns, to_text
lazy from replay.read import sql


class AsOfQueries(ABC):
    """Every method returns only what was available at or before `as_of`."""

    @abstractmethod
    def get_snapshot(self) -> ReadSnapshot: ...

    def read(
        self,
        kind: str,
        *,
        as_of: TimeLike,
        instruments: OneOrMore = None,
        start: TimeLike | None = None,
        end: TimeLike | None = None,
        timeframe: OneOrMore = None,
        timeframes: OneOrMore = None,
        sources: OneOrMore = None,
        universe: str | None = None,
        last: int | None = None,
        adjust: Adjust | None = None,
        fill: FillMethod | None = None,
        follow_renames: bool | None = None,
        metric: OneOrMore = None,
        period: Period | None = None,
    ) -> pl.DataFrame:
        """Return the last revision of each fact, ordered by `ts`. A bar's `flags` lists its failed checks.

        `start` (included) and `end` (excluded) select on `ts`. `universe` keeps its members at `as_of`.
        `last` keeps that many facts of each series, and logs a warning where there are fewer.
        `adjust` scales prices, sizes or per-share figures for "splits", or for "all": splits and dividends.
        `metric` and `period` select fundamentals. "quarter" and "ttm" include derived figures.
        `fill="previous"` adds a flat bar with the source "synthetic" for each one that `gaps` lists.
        With `follow_renames` a symbol selects the company that holds it at `as_of`, and all of that
        company's facts are returned under it. This is the default with `last` or `universe`.
        """
        snapshot, now = self.get_snapshot(), to_ns(as_of, "as_of")
        timeframes = resolve_timeframes(timeframe, timeframes)
        selection = Selection.from_filters(kind, instruments, timeframes, sources)
        selection = _resolve_selection(snapshot, selection, start, end)
        selection = _select_members(snapshot, selection, universe, now)
        if follow_renames is None:
            follow_renames = last is not None or universe is not None
        fact_kind = snapshot.get_kind(kind)
        selection = selection.replace(condition=parse_figure_filters(fact_kind, metric, period))
        request = ReadRequest(snapshot, fact_kind, selection, now, last, follow_renames, adjust, fill, period)
        frame = request.run()
        if last is not None:
            request.warn_if_short(frame)
        return frame

    def latest(
        self,
        kind: str,
        *,
        as_of: TimeLike,
        instruments: OneOrMore = None,
        timeframe: OneOrMore = None,
        timeframes: OneOrMore = None,
        sources: OneOrMore = None,
        universe: str | None = None,
        adjust: Adjust | None = None,
        metric: OneOrMore = None,
        period: Period | None = None,
    ) -> pl.DataFrame:
        """Return the last fact of each non-empty series: `read` with `last=1`, and no warning."""
        snapshot, now = self.get_snapshot(), to_ns(as_of, "as_of")
        timeframes = resolve_timeframes(timeframe, timeframes)
        selection = Selection.from_filters(kind, instruments, timeframes, sources)
        selection = _select_members(snapshot, _resolve_selection(snapshot, selection), universe, now)
        fact_kind = snapshot.get_kind(kind)
        selection = selection.replace(condition=parse_figure_filters(fact_kind, metric, period))
        return ReadRequest(snapshot, fact_kind, selection, now, 1, True, adjust, period=period).run()

    def history(
        self,
        kind: str,
        instrument: str | None,
        ts: TimeLike,
        *,
        as_of: TimeLike,
        timeframe: OneOrMore = None,
        timeframes: OneOrMore = None,
    ) -> pl.DataFrame:
        """Return every revision of the facts of `instrument` at `ts`, retractions included, oldest first.

        For daily and longer bars, and for ex-dates, a date means its midnight at the venue.
        `instrument=None` selects the market-wide facts.
        """
        instrument = instrument or MARKET_WIDE
        snapshot, now = self.get_snapshot(), to_ns(as_of, "as_of")
        selection = Selection.from_filters(kind, None, resolve_timeframes(timeframe, timeframes))
        selection = selection.replace(instruments=_select_instrument(snapshot, instrument))
        time = midnight = to_ns(ts, "ts")
        if time % DAY == 0:
            midnight = int(snapshot.get_calendar(instrument).to_midnight(np.array([time // DAY]))[0])
        if (fact_kind := snapshot.get_kind(kind)).is_ts_fixed:
            selection = selection.replace(first_ts=min(time, midnight), last_ts=max(time, midnight))
        parts, key = [], fact_kind.primary_key
        for partition, rows in fold.read_revisions(snapshot, fact_kind, selection, now).items():
            # An ex-date can move, and the fact is found under any that it has had.
            is_match = pl.col("ts").is_in([time] if partition.is_intraday else [time, midnight])
            matches = rows.to_frame({*key, "ts"}).select(is_match.any().over(key)).to_series()
            parts.append(sort_rows(fact_kind, rows.filter(matches.to_numpy())))
        return to_output_frame(merge_sorted([rows for rows in parts if len(rows)]).to_frame(fact_kind.fields))

    def instrument(self, id: str, *, as_of: TimeLike) -> pl.DataFrame:
        """Return the instrument events of the company that last held the symbol `id`, oldest first.

        Attributes are forward-filled, so the last row describes the company at `as_of`.
        """
        snapshot = self.get_snapshot()
        _select_instrument(snapshot, id)
        symbol_map = SymbolMap.from_snapshot(snapshot, now := to_ns(as_of, "as_of"))
        company_ids = symbol_map.intervals.filter(instrument=id)["company"]
        symbols = InstrumentFilter([id, *symbol_map.get_all_symbols(company_ids)], literal=True)
        rows = fold.read_as_of(snapshot, INSTRUMENT, Selection(instruments=symbols, last_ts=now), now)
        owners = symbol_map.get_company_ids(events := rows.to_frame(INSTRUMENT.fields))
        if (holders := owners.filter(events["instrument"] == id).tail(1)).is_empty():
            # The only event on the symbol is a rename that released it.
            holders = company_ids.filter(company_ids.is_in(owners.implode())).tail(1)
        attributes = pl.col(INSTRUMENT.value_columns).exclude("previous_id").forward_fill()
        return with_datetimes(events.filter(owners.is_in(holders.implode())).with_columns(attributes))

    def universe(self, name: str, *, as_of: TimeLike) -> pl.DataFrame:
        """Return the members, ordered by symbol, each with the membership event that is in effect."""
        return with_datetimes(read_members(self.get_snapshot(), name, to_ns(as_of, "as_of")))

    def chain(self, underlying: str, *, as_of: TimeLike) -> pl.DataFrame:
        """Return the unexpired options on `underlying`, with their adjusted terms and last prices."""
        return chain.read_chain(self.get_snapshot(), underlying, to_ns(as_of, "as_of"))

    def gaps(
        self,
        *,
        as_of: TimeLike,
        instruments: OneOrMore = None,
        timeframe: OneOrMore = None,
        timeframes: OneOrMore = None,
        start: TimeLike | None = None,
        end: TimeLike | None = None,
    ) -> pl.DataFrame:
        """Return the ranges [start, end) between known bars in which expected bars are `missing`.

        The arguments `start` (included) and `end` (excluded) select on the `ts` of the missing bars.
        """
        snapshot, timeframes = self.get_snapshot(), resolve_timeframes(timeframe, timeframes)
        selection = Selection.from_filters("bar", instruments, timeframes)
        selection = _resolve_selection(snapshot, selection, start, end)
        return gaps.find_gaps(snapshot, selection, to_ns(as_of, "as_of"))

    def stats(
        self, *, as_of: TimeLike, instruments: OneOrMore = None, by_instrument: bool = False
    ) -> pl.DataFrame:
        """Return counts and coverage, with a row for each kind, timeframe, source and check."""
        snapshot = self.get_snapshot()
        selection = _resolve_selection(snapshot, Selection.from_filters(None, instruments))
        return stats.compute_stats(snapshot, selection, to_ns(as_of, "as_of"), by_instrument)

    def sql(
        self, query: str, *, as_of: TimeLike, start: TimeLike | None = None, end: TimeLike | None = None
    ) -> pl.DataFrame:
        """Run a DuckDB `query` on one view for each kind, which contains the result of `read`.

        `start` (included) and `end` (excluded) narrow every view by `ts`. Unlike a filter in the query, they
        skip the scan of other rows.
        """
        snapshot = self.get_snapshot()
        selection = _resolve_selection(snapshot, Selection(), start, end)
        return sql.run_query(snapshot, query, selection, to_ns(as_of, "as_of"))


def resolve_timeframes(timeframe: OneOrMore, timeframes: OneOrMore) -> OneOrMore:
    """Return whichever argument was given, and raise `InputError` if both were."""
    if timeframe is not None and timeframes is not None:
        raise InputError(f"give timeframe={timeframe!r} or timeframes={timeframes!r}, not both")
    return timeframes if timeframe is None else timeframe


def _resolve_selection(
    snapshot: ReadSnapshot, selection: Selection, start: TimeLike | None = None, end: TimeLike | None = None
) -> Selection:
    """Return `selection` for the `ts` in [`start`, `end`), validated against the names in `snapshot`."""
    first = EARLIEST if start is None else to_ns(start, "start")
    stop = LATEST + 1 if end is None else to_ns(end, "end")
    if first > stop:
        raise InputError(f"the window is reversed: it starts at {to_text(first)} and ends at {to_text(stop)}")
    selection = snapshot.resolve_names(selection.replace(first_ts=first, last_ts=stop - 1))
    snapshot.validate_selection(selection)
    return selection


def _select_instrument(snapshot: ReadSnapshot, name: str) -> InstrumentFilter:
    instruments = InstrumentFilter([name], literal=True)
    snapshot.validate_selection(Selection(instruments=instruments))
    return instruments


def _select_members(
    snapshot: ReadSnapshot, selection: Selection, universe: str | None, as_of: int
) -> Selection:
    if universe is None:
        return selection
    members = read_members(snapshot, universe, as_of)["instrument"]
    selected = [name for name in members if selection.instruments is None or name in selection.instruments]
    return selection.replace(instruments=InstrumentFilter(selected, literal=True))
