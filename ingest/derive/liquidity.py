"""Ranks companies by their median daily turnover, as known at each of many points in time."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import cachetools
import numpy as np
import polars as pl

from ingest.derive.bars import list_source_partitions
from ingest.derive.segments import compute_valid_until
from ingest.derive.sums import ExactSums
from ingest.transaction import bar_loading
from ingest.transaction.history import get_key_columns
from ingest.transaction.matching import compute_group_ids
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.arrays import Ints, expand_ranges, mark_run_starts, to_numpy
from replay.calendars import Calendar, get_venue
from replay.columnar.order import sort_rows
from replay.columnar.rows import Rows
from replay.kinds import TRADE, Kind, PartitionKey
from replay.lake.log import Snapshot
from replay.lake.state import UniverseDefinition
from replay.reference.lookback import iter_lookbacks
from replay.reference.symbol_intervals import qualify_previous_ids
from replay.reference.symbols import INSTRUMENT, SymbolMap, is_selected
from replay.reference.validity import NEVER
from replay.scan.fold import read_as_of
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.timeframes import parse_timeframe
from replay.times import DAY, EARLIEST, MINUTE

WINDOW_DAYS = 30
LOOKBACK_NS = (WINDOW_DAYS + 2) * DAY
"""An upper bound on the window's length in any time zone."""

_MAX_BATCH_WINDOWS = 256
_PRICE_COLUMNS = ("price", "size", "close", "volume", "quote_volume")
_DAILY_KEY = ["window", "instrument", "day"]
_DAILY_SCHEMA = pl.Schema({"window": int, "instrument": str, "day": int, "ts": int, "turnover": float})
_PRICE_SCHEMA = pl.Schema({"instrument": str, "ts": int, "available_at": int})


def _to_read_snapshot(transaction: Transaction, partition: PartitionKey, rows: Rows) -> ReadSnapshot:
    """Return a snapshot that contains only `rows`."""
    empty = Snapshot(transaction.storage, transaction.state)
    return ReadSnapshot(empty, empty, {partition: sort_rows(partition.kind, rows)} if rows else {})


def get_turnover_series(transaction: Transaction) -> dict[PartitionKey, Spans]:
    """Return the sources of daily turnover: vendors' bars of a day or less, longest first, then trades."""
    partitions = reversed(list_source_partitions(transaction))
    return {key: transaction.get_series_spans(key) for key in partitions if _get_length_ns(key) <= DAY}


def _get_length_ns(partition: PartitionKey) -> int:
    return parse_timeframe(partition.timeframe).ns if partition.timeframe else MINUTE


def _filter_spans(spans: Spans, names: set[str]) -> Spans:
    return spans.filter(np.array([name in names for name in spans.instruments], np.bool_))


@dataclass(frozen=True, eq=False)
class ListingState:
    """What the instrument events in `snapshot` say at `as_of`."""

    snapshot: ReadSnapshot
    as_of: int

    @cached_property
    def symbol_map(self) -> SymbolMap:
        return SymbolMap.from_snapshot(self.snapshot, self.as_of)

    @cached_property
    def events(self) -> pl.DataFrame:
        events = read_as_of(self.snapshot, INSTRUMENT, Selection(last_ts=self.as_of), self.as_of)
        frame = events.to_frame(["instrument", "ts", "state", "type"])
        return frame.with_columns(self.symbol_map.get_company_ids(frame))

    def are_listed(self, companies: pl.Series) -> pl.Series:
        latest = self.events.filter(pl.col("state") != "changed").unique("company", keep="last")
        delisted = latest.filter(state="delisted")["company"]
        return is_selected(companies, None) & ~companies.is_in(delisted.implode())

    def are_eligible(self, companies: pl.Series, definition: UniverseDefinition) -> pl.Series:
        is_eligible = self.are_listed(companies)
        if definition.venue is not None:
            is_eligible &= companies.str.starts_with(f"{definition.venue}:")
        if definition.type is not None:
            latest = self.events.drop_nulls("type").unique("company", keep="last")
            matching = latest.filter(pl.col("type").str.to_lowercase() == definition.type.lower())
            is_eligible &= companies.is_in(matching["company"].implode())
        return is_eligible


class ListingHistory:
    """The instrument events of a transaction. All times between two of them share one `ListingState`."""

    def __init__(self, transaction: Transaction) -> None:
        partition = PartitionKey(INSTRUMENT)
        rows = transaction.load_rows(partition, transaction.get_series_spans(partition))
        self._snapshot = _to_read_snapshot(transaction, partition, rows)
        events = qualify_previous_ids(rows.to_frame(["instrument", "previous_id", "ts", "available_at"]))
        events = events.with_columns(since=pl.max_horizontal("ts", "available_at")).sort("since")
        self._symbols = events["instrument", "previous_id"].rows()
        self._event_times: list[int] = events["since"].to_list()
        # A retraction or a revision applies when it is available, even if its `ts` is later.
        self._change_times = sorted({*self._event_times, *events["available_at"]})
        self._states = cachetools.LRUCache[int, ListingState](_MAX_BATCH_WINDOWS)

    def get_state(self, as_of: int) -> ListingState:
        index = bisect_right(self._change_times, as_of)
        return self._states.setdefault(index, ListingState(self._snapshot, as_of))

    def find_next_event(self, instruments: Collection[str], start: int, end: int) -> int:
        """Return when the first event of `instruments` in [`start`, `end`) applies, or else `end`."""
        for index in range(bisect_left(self._event_times, start), bisect_left(self._event_times, end)):
            if any(symbol in instruments for symbol in self._symbols[index]):
                return self._event_times[index]
        return end


@dataclass(frozen=True)
class TurnoverRanker:
    """Ranks the companies that `definition` admits, from the prices in `transaction`."""

    transaction: Transaction
    listings: ListingHistory
    definition: UniverseDefinition

    @cached_property
    def _series(self) -> dict[PartitionKey, Spans]:
        return get_turnover_series(self.transaction)

    def iter_rankings(self, times: Sequence[int]) -> Iterator[list[str]]:
        """Yield for each of the ascending `times` the eligible companies' symbols, most liquid first."""
        first_ts, last_ts = times[0] - LOOKBACK_NS, times[-1] - 1
        spans = Spans.union([Spans.from_bounds([], first_ts, last_ts, first_ts), *self._series.values()])
        spans = spans.clip_bounds(first_ts, last_ts)
        # A row is copied into each window that contains it.
        copy_count = max(len(times) * LOOKBACK_NS / (last_ts - first_ts), 1)
        row_count = copy_count * bar_loading.estimate_row_count(self.transaction, list(self._series), spans)
        if len(times) > (1 if row_count > bar_loading.MAX_CHUNK_ROWS else _MAX_BATCH_WINDOWS):
            yield from self.iter_rankings(times[: len(times) // 2])
            yield from self.iter_rankings(times[len(times) // 2 :])
            return
        states = [self.listings.get_state(time) for time in times]
        groups = bar_loading.group_spans_by_calendar(self.transaction, self._select_venue(spans, states))
        parts = [
            medians
            for calendar, candidates in groups
            for medians in self._iter_medians(_Windows.from_times(calendar, times), candidates, states)
        ]
        rankings: dict[int, list[str]] = {}
        if parts:
            ranked = pl.concat(parts).sort(-pl.col("turnover"), "company")
            rankings = dict(ranked.group_by("window").agg("company").iter_rows())
        yield from (rankings.get(window, []) for window in range(len(times)))

    def _select_venue(self, spans: Spans, states: Sequence[ListingState]) -> Spans:
        if (venue := self.definition.venue) is None:
            return spans
        symbols = {name for name in spans.instruments if get_venue(name) == venue}
        # A company that moved from another venue keeps its history.
        is_at_venue = pl.col("company").str.starts_with(f"{venue}:")
        former = (state.symbol_map.intervals.filter(is_at_venue)["instrument"] for state in set(states))
        return _filter_spans(spans, symbols.union(*former))

    def _iter_medians(
        self, windows: _Windows, candidates: Spans, states: Sequence[ListingState]
    ) -> Iterator[pl.DataFrame]:
        """Yield the `window`, `company` and median `turnover` of the eligible companies."""
        daily, prices = self._load_daily_turnover(windows, candidates)
        offsets = daily["window"].search_sorted(pl.int_range(len(states) + 1, eager=True)).to_list()
        for state, group in groupby(range(len(states)), states.__getitem__):
            indices = list(group)
            totals = daily[offsets[indices[0]] : offsets[indices[-1] + 1]]
            totals = totals.with_columns(state.symbol_map.get_company_ids(totals))
            if len(state.symbol_map.intervals):
                totals = totals.group_by("window", "company", "day").agg(pl.sum("turnover"))
                totals = totals.sort("window", "company")
            # Grouping consecutive rows is several times faster than hashing their keys.
            key = pl.col("window", "company")
            groups = totals.group_by(
                run=pl.any_horizontal(key.ne_missing(key.shift())).cum_sum().set_sorted()
            )
            medians = groups.agg(key.first(), pl.median("turnover"), day_count=pl.len())
            has_enough_days = 3 * medians["day_count"] >= 2 * windows.session_counts[medians["window"]]
            is_eligible = has_enough_days & state.are_eligible(medians["company"], self.definition)
            yield self._drop_new_companies(medians.filter(is_eligible), windows, state, prices)

    def _load_daily_turnover(self, windows: _Windows, candidates: Spans) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the turnover by window and instrument, and each series' first price that stays current."""
        daily, parts, prices = _DAILY_SCHEMA.to_frame(), list[pl.DataFrame](), [_PRICE_SCHEMA.to_frame()]
        for partition, stored in self._series.items():
            # Finer data is read only for the instruments that coarser data does not cover on every day.
            counts = daily["instrument"].value_counts()
            complete = counts.filter(count=windows.session_counts.sum())["instrument"]
            spans = stored.clip_bounds(int(windows.start[0]), int(windows.end[-1]) - 1)
            spans = _filter_spans(spans, set(candidates.instruments).difference(complete))
            for rows in self._iter_revisions(partition, spans):
                turnover = windows.compute_daily_turnover(partition.kind, rows)
                parts.append(turnover.join(daily, _DAILY_KEY, how="anti") if len(daily) else turnover)
                final = np.flatnonzero(rows.get_numpy("until") == NEVER)
                is_first = mark_run_starts(rows.rank_strings("instrument").take(final))
                prices.append(rows.take(final[is_first]).to_frame(list(_PRICE_SCHEMA)))
            daily = pl.concat(parts or [daily])
        return daily.sort("window", "instrument") if len(parts) > 1 else daily, pl.concat(prices)

    def _iter_revisions(self, partition: PartitionKey, spans: Spans) -> Iterator[Rows]:
        """Yield the rows in `spans` by series, in chunks. Each is current in [`available_at`, `until`)."""
        transaction, kind, (first_ts, last_ts) = self.transaction, partition.kind, spans.bounds
        key = get_key_columns(kind)
        columns = [*key, *(name for name in _PRICE_COLUMNS if name in kind.fields)]
        min_width_ns = (last_ts - first_ts) // 2 + 1
        for chunk in bar_loading.split_into_chunks(transaction, [partition], spans, min_width_ns):
            if not (rows := bar_loading.load_vendor_rows(transaction, partition, chunk, columns)):
                continue
            until = np.full(len(rows), NEVER)
            if (revisions := rows.get_numpy("revision")).any():
                [key_ids], times = compute_group_ids([rows], key), rows.get_numpy("available_at")
                order = np.lexsort([revisions, key_ids])
                until[order] = compute_valid_until(mark_run_starts(key_ids[order]), times[order])
            if rows := rows.with_numpy(until=until).filter(~rows.get_numpy("retracted")):
                yield rows

    def _drop_new_companies(
        self, medians: pl.DataFrame, windows: _Windows, state: ListingState, prices: pl.DataFrame
    ) -> pl.DataFrame:
        """Keep the companies with a listing or a price by the start of the window. `prices` has a sample."""
        prices = prices.with_columns(state.symbol_map.get_company_ids(prices))
        listings = state.events.filter(state="listed").select("company", "ts", available_at=EARLIEST)
        history = pl.concat([prices[listings.columns], listings], how="vertical_relaxed")
        first_windows = np.maximum(
            windows.start.searchsorted(history["ts"]), windows.as_of.searchsorted(history["available_at"])
        )
        history = history.with_columns(first=first_windows).group_by("company").agg(pl.min("first"))
        medians = medians.join(history, "company", how="left")
        is_known = (medians["first"] <= medians["window"]).fill_null(False)
        parts = [medians.filter(is_known)]
        for part in medians.filter(~is_known).partition_by("window"):
            start, as_of = (int(times[part["window"][0]]) for times in (windows.start, windows.as_of))
            new_companies = self._find_unpriced(set(part["company"]), state.symbol_map, start, as_of)
            parts.append(part.filter(~pl.col("company").is_in(new_companies)))
        return pl.concat(parts)

    def _find_unpriced(self, companies: set[str], symbol_map: SymbolMap, ts: int, as_of: int) -> list[str]:
        """Return the `companies` that at `as_of` have no price at or before `ts`."""
        for partition, stored in self._series.items():
            last_ts = ts
            for lookback_ns in iter_lookbacks(8 * _get_length_ns(partition)):
                symbols = symbol_map.get_all_symbols(pl.Series(list(companies), dtype=pl.String))
                if not (spans := _filter_spans(stored.filter(stored.first_ts <= last_ts), symbols)):
                    break
                first_ts = max(last_ts - lookback_ns, spans.bounds[0])
                for rows in self._iter_revisions(partition, spans.with_bounds(first_ts, last_ts)):
                    is_current = (rows.get_numpy("available_at") <= as_of) & (rows.get_numpy("until") > as_of)
                    current = rows.filter(is_current).to_frame(["instrument", "ts"])
                    companies.difference_update(symbol_map.get_company_ids(current).unique())
                last_ts = first_ts - 1
        return sorted(companies)


class _Windows(NamedTuple):
    """The `WINDOW_DAYS` whole days before each `as_of`, as the `ts` in [`start`, `end`)."""

    calendar: Calendar
    as_of: Ints
    start: Ints
    end: Ints
    sessions: Ints
    """The midnights of the sessions in all windows."""

    @classmethod
    def from_times(cls, calendar: Calendar, times: Sequence[int]) -> _Windows:
        today = calendar.to_day(as_of := np.array(times))
        start, end = calendar.to_midnight(today - WINDOW_DAYS), calendar.to_midnight(today)
        days = calendar.get_sessions(int(start[0]), int(end[-1])).day
        return cls(calendar, as_of, start, end, calendar.to_midnight(days))

    @property
    def session_counts(self) -> Ints:
        return self.sessions.searchsorted(self.end) - self.sessions.searchsorted(self.start)

    def compute_daily_turnover(self, kind: Kind, rows: Rows) -> pl.DataFrame:
        """Sum the turnover of the `rows` that are current at each window's `as_of`, ordered by window."""
        column = rows.get_series
        if kind is TRADE:
            turnover = column("price") * column("size")
        else:
            turnover = column("quote_volume").fill_null(column("close") * column("volume"))
        encoded = rows.get_array("ts").dictionary_encode()
        times, time_indices = to_numpy(encoded.dictionary), to_numpy(encoded.indices).astype(np.intp)
        days = self.calendar.compute_buckets(times, parse_timeframe("1d"))[0]
        first = self.end.searchsorted(np.maximum(times, days), "right")
        stop = self.start.searchsorted(np.minimum(times, days), "right") * np.isin(days, self.sessions)

        first, stop = first.take(time_indices), stop.take(time_indices) * turnover.is_not_null().to_numpy()
        since, until = rows.get_numpy("available_at"), rows.get_numpy("until")
        late = np.flatnonzero((since > self.as_of.take(first, mode="clip")) | (until < NEVER))
        first[late] = np.maximum(first[late], self.as_of.searchsorted(since[late]))
        stop[late] = np.minimum(stop[late], self.as_of.searchsorted(until[late]))
        indices, window = expand_ranges(first, stop)
        if not len(indices):
            return _DAILY_SCHEMA.to_frame()
        # NumPy uses radix sort for 16-bit keys.
        order = np.argsort(window.astype(np.uint16), kind="stable")
        indices, window = indices.take(order), window.take(order)
        day = days.take(time_indices.take(indices))
        is_start = mark_run_starts(window, rows.rank_strings("instrument").take(indices), day)
        starts = np.flatnonzero(is_start)
        totals = turnover.gather(indices[starts])
        # An exact sum is expensive, and a day with one row needs none.
        if len(summed := np.flatnonzero(~is_start | np.append(~is_start[1:], False))):
            offsets = np.append(np.flatnonzero(is_start[summed]), len(summed))
            sums = ExactSums(turnover).sum_segments(indices[summed], offsets)
            totals = totals.scatter(starts.searchsorted(summed[offsets[:-1]]), sums)
        daily = rows.select(["instrument", "ts"]).take(indices[starts]).to_frame(["instrument", "ts"])
        columns = {"window": window[starts], "day": day[starts], "turnover": totals}
        return pl.DataFrame(daily.to_dict() | columns)[list(_DAILY_SCHEMA)]
