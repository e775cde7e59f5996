"""`Stream.get_window`: the last values of a series, from memory.

A read supplies a series' history, and a scan ahead of the clock the rows that only append to it. Any other
event, such as a correction, a split or a rename, expires the series. The next call then reads it again, so
the rules for those events are the read's alone.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from replay.arrays import Floats, Ints, Mask, argsort_codes, mark_run_starts
from replay.columnar.batch import Batch
from replay.columnar.order import merge_sorted
from replay.columnar.rows import Rows
from replay.errors import InputError
from replay.kinds import ACTION, Kind, PartitionKey, with_labels
from replay.read.adjust import Adjust
from replay.read.last_n import is_searchable
from replay.read.request import ReadRequest
from replay.reference.symbol_intervals import RenameComponents, link_symbols
from replay.reference.symbols import INSTRUMENT
from replay.reference.validity import NEVER
from replay.scan.merge import merge_runs
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.stream.cursor import StreamPosition
from replay.stream.query import StreamQuery
from replay.stream.scan import Scan
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST

_BLOCK_ROWS = 300_000
"""The size of one scan ahead of the clock."""
_BLOCK_COLUMNS = "instrument", "available_at", "revision", "retracted", "timeframe"
_MAX_NAMED_INSTRUMENTS = 4
"""A strategy that asks for more is assumed to ask for all of its stream's, which are then read together."""
_SPLIT_CHECK_ROWS = 2
"""How many regular-hours rows after a split the read compares with its ratio."""


class _Facts(NamedTuple):
    """Rows of one series. `sequence` is the number that orders the rows of one `ts`, or NaN."""

    ts: Ints
    sequence: Floats
    values: Floats

    def take(self, indices: slice | Ints) -> _Facts:
        return _Facts(self.ts[indices], self.sequence[indices], self.values[indices])


@dataclass(slots=True)
class _Series:
    """One instrument's rows in order of `ts`, which until `expires_at` is their order of availability."""

    available_at: memoryview
    """It ends with an extra `NEVER`."""
    values: Floats
    expires_at: int
    facts: _Facts
    timeframe: str | None
    next_at: int
    stop: int = 0
    """The number of rows that were available at the last call. The next one is available at `next_at`."""


class _SymbolRows(NamedTuple):
    """The rows of one symbol in a block. `is_initial` is false for a correction or a retraction."""

    available_at: Ints
    is_initial: Mask
    timeframes: NDArray[np.object_]
    facts: _Facts

    def take(self, part: slice) -> _SymbolRows:
        available_at, is_initial, timeframes, facts = self
        return _SymbolRows(available_at[part], is_initial[part], timeframes[part], facts.take(part))


class _ReferenceEvent(NamedTuple):
    available_at: int
    ts: int
    is_split: bool


class WindowCache:
    """The windows of one field, for one iteration."""

    def __init__(
        self,
        query: StreamQuery,
        position: StreamPosition,
        field: str,
        timeframe: str | None,
        kind: str | None,
    ) -> None:
        self._query, self._position, self._field = query, position, field
        self._kind = _find_kind(query, field, timeframe, kind)
        timeframes = frozenset([parse_timeframe(timeframe).name]) if timeframe else query.selection.timeframes
        self._selection = Selection(frozenset([self._kind.name]), InstrumentFilter([]), timeframes)
        stored_name = self._kind.fields_by_label[field].name
        self._fact_columns = list({"ts", self._kind.spec.sequence_field or "ts", stored_name})
        self._columns = [*_BLOCK_COLUMNS, *self._fact_columns]
        self._requested: set[str] = set()
        self._capacity = 0
        self._series: dict[str, _Series] = {}
        self._block: dict[str, _SymbolRows] = {}
        self._batches: Iterator[Batch] = iter(())
        self._block_end = self._scan_end = self._reference_end = EARLIEST - 1
        self._reference_events = defaultdict[str, list[_ReferenceEvent]](list)
        self._components: RenameComponents = {}
        self._affected: set[str] = set()
        """The symbols with reference events that the series do not yet account for."""

    def get_values(self, instrument: str, count: int) -> Floats:
        if type(count) is not int or count < 1:
            count = _parse_count(count)
        now, series = self._position.now, self._series.get(instrument) if type(instrument) is str else None
        if series is None or now >= series.expires_at or now > self._block_end or count > self._capacity:
            series = self._refresh_series(instrument, count, now)
        stop = series.stop
        if series.next_at <= now:
            # Most calls come one row after the last, and so need no search.
            if (next_at := series.available_at[stop := stop + 1]) <= now:
                next_at = series.available_at[stop := bisect_right(series.available_at, now, stop)]
            series.stop, series.next_at = stop, next_at
        return series.values[stop - count if stop > count else 0 : stop]

    def _refresh_series(self, instrument: str, count: int, now: int) -> _Series:
        if not isinstance(instrument, str):
            raise InputError(f"instrument must be a name such as 'US:AAPL', not {instrument!r}")
        limit = self._query.end if self._query.is_fixed else max(now, self._position.until)
        snapshot = self._query.get_lake(limit, self._kind.name).get_snapshot()
        if instrument not in self._requested:
            snapshot.validate_selection(replace(self._selection, instruments=_select_names([instrument])))
            self._requested.add(instrument)
        self._scan_reference_events(snapshot, limit)
        if count > self._capacity or not self._is_scanned(instrument):
            self._capacity = max(count, 2 * self._capacity) if count > self._capacity else self._capacity
            self._selection = replace(self._selection, instruments=self._select_instruments())
            self._series.clear()
        if not self._series or now > self._block_end:
            try:
                self._advance_block(snapshot, now, limit)
            except BaseException:
                # The scan cannot continue without losing rows, so a later call starts a new one.
                self._series.clear()
                raise
        if not self._is_current(instrument, now):
            expired = (name for name in self._block if not self._is_current(name, now))
            self._read_series(snapshot, {instrument, *filter(self._is_scanned, expired)}, now)
        if not self._is_current(instrument, now):
            self._read_series(snapshot, {instrument}, now)
        return self._series[instrument]

    def _is_current(self, instrument: str, now: int) -> bool:
        return instrument in self._series and now < self._series[instrument].expires_at

    def _is_scanned(self, instrument: str) -> bool:
        selected = self._selection.instruments
        return selected is None or all(name in selected for name in self._get_component(instrument))

    def _get_component(self, instrument: str) -> Iterable[str]:
        return self._components.get(instrument, (instrument,))

    def _select_instruments(self) -> InstrumentFilter | None:
        names = {symbol for name in self._requested for symbol in self._get_component(name)}
        if len(self._requested) <= _MAX_NAMED_INSTRUMENTS:
            return _select_names(names)
        if (selected := self._query.selection.instruments) is None:
            return None
        linked = (component for name, component in self._components.items() if name in selected)
        return selected.add_names(names.union(*linked))

    def _scan_reference_events(self, snapshot: ReadSnapshot, end: int) -> None:
        """Add the instrument events and splits that are available by `end`."""
        if end <= self._reference_end:
            return
        kinds = [INSTRUMENT, ACTION] if self._kind.spec.price_fields else [INSTRUMENT]
        runs = snapshot.iter_runs(Selection(frozenset(kind.name for kind in kinds)), self._reference_end, end)
        columns = ["instrument", "available_at", "ts", "action", "previous_id", "revision"]
        is_relevant = pl.col("action").ne_missing("dividend") | (pl.col("revision") > 0)
        for batch in filter(len, merge_runs(runs, end)):
            events = batch.to_union_frame(columns).filter(is_relevant)
            for _, symbol, at, ts, action, previous_id, _ in events.iter_rows():
                self._reference_events[symbol].append(_ReferenceEvent(at, ts, action is not None))
                self._affected.add(symbol)
                if previous_id:
                    link_symbols(self._components, symbol, previous_id)
        self._reference_end = end

    def _advance_block(self, snapshot: ReadSnapshot, now: int, limit: int) -> None:
        """Scan the next block, which reaches `now`, and append its rows to the series that are current."""
        start = self._block_end if self._series else now
        if not self._series or limit != self._scan_end:
            scan = Scan(snapshot, self._selection, start, limit, self._columns)
            self._batches, self._scan_end = scan.iter_batches(), limit
        parts, end = [], limit
        for batch in self._batches:
            parts.append(merge_sorted([rows.select(self._columns) for rows in batch.partitions.values()]))
            if sum(map(len, parts)) >= _BLOCK_ROWS:
                end = batch.until
                break
        if end < now:
            # The calls are far apart, so reading the windows again is cheaper than scanning up to them.
            self._series.clear()
            return self._advance_block(snapshot, now, limit)
        self._block, self._block_end = self._group_by_symbol(Rows.concat(parts)), end
        affected, self._affected = self._affected.union(self._block), set()
        for name in {name for symbol in affected for name in self._get_component(symbol)}:
            if self._is_current(name, start):
                series = self._series[name]
                history = series.facts.take(slice(-self._capacity, None))
                self._series[name] = self._build_series(snapshot, name, history, series.timeframe, start)
        return None

    def _parse_facts(self, frame: pl.DataFrame) -> _Facts:
        names = self._kind.spec.sequence_field or "ts", self._field
        sequence, values = (frame[name].cast(pl.Float64, strict=False).to_numpy() for name in names)
        return _Facts(frame["ts"].to_physical().to_numpy(), sequence, values)

    def _group_by_symbol(self, rows: Rows) -> dict[str, _SymbolRows]:
        if not len(rows):
            return {}
        ranks = rows.rank_strings("instrument")
        order = argsort_codes(ranks)
        starts, rows = np.flatnonzero(mark_run_starts(ranks.take(order))), rows.take(order)
        timeframes = rows.map_strings("timeframe", lambda name: name or "", object)
        facts = self._parse_facts(with_labels(rows.to_frame(self._fact_columns)))
        is_initial = (rows.get_numpy("revision") == 0) & ~rows.get_numpy("retracted")
        block = _SymbolRows(rows.get_numpy("available_at"), is_initial, timeframes, facts)
        parts = map(slice, starts.tolist(), [*starts[1:].tolist(), None])
        return dict(zip(rows.take(starts).iter_values("instrument"), map(block.take, parts), strict=True))

    def _read_series(self, snapshot: ReadSnapshot, instruments: set[str], now: int) -> None:
        """Read `instruments` as of `now`. Of several, one is skipped if a read of it alone may raise."""
        selection = replace(self._selection, instruments=_select_names(instruments))
        adjust: Adjust | None = "splits" if self._kind.spec.price_fields else None
        frame = ReadRequest(snapshot, self._kind, selection, now, self._capacity, True, adjust).run()
        timeframe = pl.col("timeframe") if self._kind.has_timeframe else pl.lit("")
        keys, facts = frame.select("instrument", timeframe=timeframe), self._parse_facts(frame)
        groups = keys.with_row_index().group_by("instrument").agg("index", pl.col("timeframe").unique())
        found = {name: (indices, timeframes) for name, indices, timeframes in groups.iter_rows()}
        for name in instruments:
            indices, timeframes = found.get(name, ([], [None]))
            history = facts.take(np.array(indices, np.int64))
            if len(instruments) > 1:
                has_split = any(event.is_split for event in self._get_reference_events(name))
                if len(timeframes) > 1 or (has_split and np.isnan(history.values).any()):
                    continue
            elif len(timeframes) > 1:
                names = ", ".join(sorted(timeframes, key=parse_timeframe))
                raise InputError(f"{name} has bars of {names}: give get_window a timeframe")
            self._series[name] = self._build_series(snapshot, name, history, timeframes[0], now)

    def _get_reference_events(self, instrument: str) -> list[_ReferenceEvent]:
        symbols = self._get_component(instrument)
        return [event for symbol in symbols for event in self._reference_events.get(symbol, ())]

    def _build_series(
        self, snapshot: ReadSnapshot, name: str, history: _Facts, timeframe: str | None, as_of: int
    ) -> _Series:
        """Return the series that has `history` at `as_of`, followed by the block's later rows."""
        events, length = self._get_reference_events(name), len(history.ts)
        expiries = [time for event in events for time in (event.available_at, event.ts) if time > as_of]
        applied = [event for event in events if max(event.available_at, event.ts) <= as_of]
        # A row from before this time may be another company's, or need a split's factor.
        changed_at = max((event.ts for event in applied), default=EARLIEST)
        available_at, facts = np.full(length, as_of), history
        for symbol in filter(self._block.__contains__, self._get_component(name)):
            rows = self._block[symbol]
            if rows.available_at[0] <= as_of:
                rows = rows.take(slice(bisect_right(rows.available_at.data, as_of), None))
            is_appended = rows.facts.ts >= changed_at
            if symbol == name and len(is_appended):
                timeframe = rows.timeframes[0] if timeframe is None else timeframe
                available_at = np.concatenate([available_at, rows.available_at])
                facts = _Facts(*map(np.concatenate, zip(history, rows.facts, strict=True)))
                is_in_order = _mask_rows_in_order(available_at, facts)
                for split_ts in (event.ts for event in applied if event.is_split):
                    is_in_order[self._find_checked_rows(snapshot, name, timeframe, facts.ts, split_ts)] = (
                        False
                    )
                is_appended &= is_in_order[length:] & rows.is_initial & (rows.timeframes == timeframe)
            if not is_appended.all():
                expiries.append(int(rows.available_at[is_appended.argmin()]))
        facts.values.flags.writeable = False
        times = np.concatenate([available_at, [NEVER]]).data
        return _Series(times, facts.values, min(expiries, default=NEVER), facts, timeframe, times[0])

    def _find_checked_rows(
        self, snapshot: ReadSnapshot, name: str, timeframe: str | None, ts: Ints, split_ts: int
    ) -> Ints:
        """Return the indices of the rows in which a read looks for the price step of a split."""
        is_checked = ts >= split_ts
        if PartitionKey(self._kind, timeframe or "").is_intraday:
            is_checked &= snapshot.get_calendar(name).is_regular_hours(ts)
        return np.flatnonzero(is_checked)[:_SPLIT_CHECK_ROWS]


def _parse_count(count: object) -> int:
    if isinstance(count, np.integer) and count > 0:
        return int(count)
    raise InputError(f"count must be a whole number above zero, not {count!r}")


def _mask_rows_in_order(available_at: Ints, facts: _Facts) -> Mask:
    """Return a mask: true where a read also puts the row after the previous one."""
    is_in_order = np.concatenate([[True], facts.ts[1:] > facts.ts[:-1]])
    if not is_in_order.all():
        is_next = (facts.sequence[1:] > facts.sequence[:-1]) | (available_at[1:] == available_at[:-1])
        is_in_order[1:] |= (facts.ts[1:] == facts.ts[:-1]) & is_next
    return is_in_order


def _select_names(names: Iterable[str]) -> InstrumentFilter:
    return InstrumentFilter(names, literal=True)


def _find_kind(query: StreamQuery, field: str, timeframe: str | None, name: str | None) -> Kind:
    """Return the first kind with the numeric `field`. One that `query` selects is preferred."""
    kinds = [
        kind
        for kind in query.source.kinds.values()
        if name in (None, kind.name) and is_searchable(kind) and (kind.has_timeframe or not timeframe)
        if (own := kind.fields_by_label.get(field)) and own.name in kind.value_columns
        if own.polars_type.is_numeric()
    ]
    if not kinds:
        raise InputError(
            f"get_window needs a numeric field of {name or 'a series'}, such as close; {field!r} is none"
        )
    return min(kinds, key=lambda kind: kind.name not in (query.selection.kinds or ()))
