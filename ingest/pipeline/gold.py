"""Exports each bar's last revision to Qlib, adjusted forwards so that a new day only appends."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs

from ingest.pipeline.bar_source import BAR_COLUMNS, BarSource, hash_rows
from ingest.pipeline.checkpoint import Checkpoint, ExportState, serialize_frame
from ingest.pipeline.features import PRICES
from ingest.pipeline.qlib import QlibDataset, allocate_symbol
from ingest.pipeline.silver import get_day_path
from replay.arrays import mark_run_starts
from replay.errors import InputError, emit_warning
from replay.reference.corporate_actions import is_preadjusted, read_action_intervals, resolve_actions
from replay.reference.factors import (
    combine_factors,
    compute_dividend_factors,
    compute_split_factors,
    describe_invalid_dividend,
    invalidate_splits,
)
from replay.reference.lookback import join_previous
from replay.reference.sessions import group_frame_by_calendar
from replay.reference.symbols import SymbolMap
from replay.times import DAY, EARLIEST, LATEST

_CHUNK_ROWS = 1_500_000
_PRICE_FIELDS = [*PRICES, "range", "typical_price", "vwap"]
_SHARE_FIELDS = ["volume", "mean_trade_size"]
_LISTING_KEY = ["instrument", "since"]
_SERIES_SCHEMA = pl.Schema(
    {"instrument": pl.String, "since": pl.Int64, "symbol": pl.String}
    | {"first_ts": pl.Int64, "start": pl.Int64, "end": pl.Int64, "factor": pl.Float64}
)
"""A row for each interval in which a company held a symbol. `factor` is as of the last exported day."""
_HASHED_COLUMNS = ["ts", "action_id", "action", "ratio", "amount", "instrument", "day"]
"""Checkpoints store sums of the hashes, so the columns and their order are fixed."""


class _CalendarChangedError(Exception):
    """A bar falls between two exported calendar slots, which shifts the offsets in every file."""


@dataclass
class GoldStage:
    source: BarSource
    silver: Path
    dataset: QlibDataset
    checkpoint: Checkpoint
    save: Callable[[], None]
    on_chunk: Callable[[int, int], None]

    def __post_init__(self) -> None:
        self._days = sorted(day for day, state in self.checkpoint.days.items() if state.row_count)
        self._actions = _ExportActions(self.source)
        self._written_symbols: set[str] = set()

    def run(self) -> int:
        """Update the dataset from the feature tables, and return the number of series written to."""
        export, days = self.checkpoint.export, self._days
        if missing := {get_day_path(self.silver, day) for day in days} - set(self.silver.glob("*.parquet")):
            raise InputError(f"{min(missing)} is missing: run without --skip-enrich")
        if export and days[: len(export.days)] == export.days and self.dataset.calendar_file.exists():
            with suppress(_CalendarChangedError, FileNotFoundError):
                return self._extend_export(export)
        self.checkpoint.export = None
        self.save()
        self.dataset.clear()
        if not days:
            return 0
        self._slots, self._series = pl.Series(dtype=pl.Int64), _SERIES_SCHEMA.to_frame()
        self._written_symbols.clear()
        # Collect all slots before any write, since one venue's day can begin before another's has ended.
        for chunk in self._iter_chunks(days):
            self._slots = pl.concat([self._slots, self._read_bars(chunk, [])["wall_time"]]).unique().sort()
        self._write_days(days, EARLIEST)
        return self._finish_export()

    def _extend_export(self, export: ExportState) -> int:
        """Rewrite the instruments whose exported days have changed, then append the new days."""
        events = pl.concat([pl.read_ipc(export.events), self._actions.compute_hashes(export.days[-1])])
        dirty = self.checkpoint.dirty_instruments | set(events.unique(keep="none")["instrument"])
        if not dirty and self._days == export.days:
            return 0
        self._slots, self._series = pl.read_ipc(export.slots).to_series(), pl.read_ipc(export.series)
        if dirty:
            self.checkpoint.dirty_instruments = dirty
            self.save()
            is_dirty = pl.col("instrument").is_in(sorted(dirty))
            for symbol in self._series.filter(is_dirty)["symbol"]:
                self.dataset.clear(symbol)
            self._series = self._series.filter(~is_dirty)
            self._write_days(export.days, EARLIEST, is_dirty)
        self._write_days(self._days[len(export.days) :], export.days[-1] + 1)
        return self._finish_export()

    @cached_property
    def _fields(self) -> list[str]:
        numeric = self._scan_silver(self._days[-1:]).select(cs.numeric() | cs.boolean()).collect_schema()
        return [*PRICES, "volume", *(name for name in numeric if name not in BAR_COLUMNS)]

    def _write_days(self, days: list[int], first_day: int, *filters: pl.Expr) -> None:
        """Append the bars of `days` that match `filters`, with the actions from `first_day` on."""
        for chunk in self._iter_chunks(days):
            bars = self._actions.add_interval_starts(self._read_bars(chunk, self._fields, *filters))
            new_slots = bars["wall_time"].unique().sort()
            new_slots = new_slots.filter(~new_slots.is_in(self._slots.implode()))
            if len(new_slots) and (filters or (self._slots > new_slots[0]).any()):
                raise _CalendarChangedError
            self._slots = pl.concat([self._slots, new_slots])
            bars = bars.with_columns(slot=self._slots.search_sorted(bars["wall_time"]).cast(pl.Int64))
            self._add_series(bars)
            self._write_files(self._add_factors(bars, range(first_day, chunk[-1] + 1), *filters))
            if not filters:
                self.on_chunk(len(chunk), len(days))
            first_day = chunk[-1] + 1

    def _finish_export(self) -> int:
        """Write the metadata, update the checkpoint, and return the number of series written to."""
        self.dataset.write_metadata(self._slots, self._series)
        tables = self._slots.to_frame(), self._series, self._actions.compute_hashes(self._days[-1])
        self.checkpoint.export = ExportState(self._days, *map(serialize_frame, tables))
        self.checkpoint.dirty_instruments = set()
        return len(self._written_symbols)

    def _iter_chunks(self, days: list[int]) -> Iterator[list[int]]:
        groups = np.cumsum([self.checkpoint.days[day].row_count for day in days]) // _CHUNK_ROWS
        return (np.compress(groups == group, days).tolist() for group in np.unique(groups))

    def _scan_silver(self, days: list[int]) -> pl.LazyFrame:
        paths = [get_day_path(self.silver, day) for day in days]
        return pl.scan_parquet(paths, glob=False, hive_partitioning=False)

    def _read_bars(self, days: list[int], fields: list[str], *filters: pl.Expr) -> pl.DataFrame:
        """Return the current revision of each bar, with its venue's `wall_time`."""
        ts, table = pl.col("ts"), self._scan_silver(days).filter(*filters or [True])
        values = pl.col(fields).cast(pl.Float32)
        bars = table.select("instrument", ts.to_physical(), "retracted", values).collect()
        # A bar's revisions are adjacent and ascending, so no grouping is needed.
        key = pl.col("instrument", "ts")
        bars = bars.filter(pl.any_horizontal(key.ne_missing(key.shift(-1))), ~pl.col("retracted"))
        parts = [bars.clear().with_columns(wall_time=ts)]
        for calendar, part in group_frame_by_calendar(self.source.snapshot, bars):
            time = ts.cast(pl.Datetime("ns", calendar.zone)).dt.replace_time_zone(None).to_physical()
            parts.append(part.with_columns(wall_time=time if self.dataset.is_intraday else time // DAY * DAY))
        return pl.concat(parts)

    def _add_series(self, bars: pl.DataFrame) -> None:
        new = bars.group_by(_LISTING_KEY).agg(first_ts=pl.min("ts"), start=pl.min("slot"))
        new = new.join(self._series, _LISTING_KEY, how="anti").sort("first_ts", *_LISTING_KEY)
        symbols = dict.fromkeys(self._series["symbol"])
        for instrument in new["instrument"]:
            symbols[allocate_symbol(instrument, symbols)] = None
        names = pl.Series(list(symbols)[len(self._series) :], dtype=pl.String)
        new = new.with_columns(symbol=names, end=pl.col("start") - 1, factor=1.0)
        self._series = pl.concat([self._series, new.select(_SERIES_SCHEMA.names())])

    def _add_factors(self, bars: pl.DataFrame, days: range, *filters: pl.Expr) -> pl.DataFrame:
        """Sort `bars` by series, and add each one's `factor` and the `index` of its series."""
        series = self._series.with_row_index()
        selected = series.filter(*filters or [True]).select(*_LISTING_KEY, "first_ts", "index", "factor")
        factor = pl.col("factor") * pl.col("step").cum_prod().over("index")
        steps = self._actions.compute_steps(selected, days).select("index", "ts", factor=factor)
        self._series = series.update(steps.unique("index", keep="last").drop("ts"), "index").drop("index")
        bars = bars.join(series.select(*_LISTING_KEY, "index", initial_factor="factor"), _LISTING_KEY)
        bars = join_previous(bars.sort("index", "ts"), steps, "ts", "ts", "index")
        return bars.with_columns(factor=pl.coalesce("factor", "initial_factor"))

    def _write_files(self, bars: pl.DataFrame) -> None:
        factor, fields = pl.col("factor"), [*self._fields, "factor"]
        prices, shares = (cs.by_name(names, require_all=False) for names in (_PRICE_FIELDS, _SHARE_FIELDS))
        adjusted = bars.with_columns(prices.as_expr() * factor, shares.as_expr() / factor)
        values = adjusted.select(fields).cast(pl.Float32).to_numpy().T
        indices, slots = bars["index"].to_numpy(), bars["slot"].to_numpy()
        symbols, starts = self._series["symbol"], self._series["start"]
        ends = self._series["end"].to_numpy(writable=True)
        for first, stop in pairwise([*np.flatnonzero(mark_run_starts(indices)), len(indices)]):
            index, series_slots = int(indices[first]), slots[first:stop]
            first_slot, ends[index] = int(ends[index]) + 1, series_slots.max()
            dense = np.full((len(fields), ends[index] + 1 - first_slot), np.nan, np.float32)
            dense[:, series_slots - first_slot] = values[:, first:stop]
            self.dataset.write(symbols[index], starts[index], first_slot, fields, dense)
            self._written_symbols.add(symbols[index])
        self._series = self._series.with_columns(end=ends)


class _ExportActions:
    """The corporate actions and symbol changes that the export applies, as they are known now."""

    def __init__(self, source: BarSource) -> None:
        snapshot = self._snapshot = source.snapshot
        self._symbol_map = SymbolMap.from_snapshot(snapshot, LATEST)
        actions = resolve_actions(read_action_intervals(snapshot, LATEST), self._symbol_map, LATEST)
        actions = invalidate_splits(actions, source.missing_steps)
        actions = actions.with_columns(self._symbol_map.get_symbols(actions, pl.col("ts")))
        actions = source.filter_venues(actions).filter(~is_preadjusted(snapshot.base.state))
        self._actions = source.add_days(actions)
        reassignments = source.filter_venues(self._symbol_map.intervals).filter(pl.col("since") > EARLIEST)
        self._symbol_changes = reassignments.select("instrument", "since").unique().sort("since")
        self._symbol_change_days = source.add_days(self._symbol_changes.rename({"since": "ts"}))

    def add_interval_starts(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Add `since`: the time at which each row's company acquired its symbol."""
        matches = join_previous(frame.sort("ts"), self._symbol_changes, "ts", "since", "instrument")
        return matches.with_columns(pl.col("since").fill_null(EARLIEST))

    def compute_hashes(self, last_day: int) -> pl.DataFrame:
        """Return for each instrument a `hash` of its actions and symbol changes up to `last_day`."""
        parts = (
            frame.filter(pl.col("day") <= last_day).select("instrument", hash=hash_rows(*frame.columns))
            for frame in (self._actions.select(_HASHED_COLUMNS), self._symbol_change_days)
        )
        return pl.concat(parts).group_by("instrument").sum()

    def compute_steps(self, series: pl.DataFrame, days: range) -> pl.DataFrame:
        """Return the ex-dates of `series` in `days`, with the `step` that multiplies later prices."""
        actions = self._actions.filter(pl.col("day").is_between(days.start, days.stop, "left"))
        actions = self.add_interval_starts(actions).join(series, ["instrument", "since"])
        actions = actions.filter(pl.col("ts") > pl.col("first_ts"))
        dividends = compute_dividend_factors(self._snapshot, self._symbol_map, actions, self._actions, LATEST)
        if message := describe_invalid_dividend(dividends):
            emit_warning(f"{message}: that instrument's later Qlib prices are NaN")
        steps = combine_factors(compute_split_factors(actions), dividends).collect()
        steps = steps.join(actions.unique(["company", "ts"]), ["company", "ts"], maintain_order="left")
        return steps.with_columns(step=pl.col("split") / pl.col("dividend"))
