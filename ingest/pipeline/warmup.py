"""Buffers the lookback bars of a day's features. The checkpoint keeps them, so the next run skips a scan."""

import polars as pl

from ingest.pipeline.bar_source import BarSource
from ingest.pipeline.checkpoint import WarmupState, serialize_frame
from ingest.pipeline.reference_history import ReferenceHistory
from replay.options import occ_terms
from replay.reference.lookback import iter_lookbacks, join_previous
from replay.scan.windows import restrict_to_windows
from replay.timeframes import parse_timeframe
from replay.times import DAY, EARLIEST, LATEST

MAX_SKIP_DAYS = 7
_INTERVAL_KEY = ["instrument", "first_ts"]


class WarmupBuffer:
    """Buffers the last `lookback` bars of each interval between two releases of a symbol.

    Only reliable bars count: those that are never retracted, and are available when the next day's are.
    """

    def __init__(
        self, source: BarSource, history: ReferenceHistory, lookback: int, state: WarmupState | None
    ) -> None:
        self._source, self._history, self._lookback = source, history, lookback
        self._end_day = state.end_day if state else EARLIEST // DAY
        self._known_at = state.known_at if state else LATEST
        self._bars = pl.read_ipc(state.bars) if state else None
        releases = history.renames.select(instrument="old", first_ts="ts")
        is_after_first_bar = pl.col("first_ts") > pl.col("first_ts_right")
        releases = releases.join(source.series, "instrument").filter(is_after_first_bar)
        intervals = pl.concat([source.series, releases[source.series.columns]]).unique().sort(_INTERVAL_KEY)
        last_ts = pl.min_horizontal("last_ts", pl.col("first_ts").shift(-1).over("instrument") - 1)
        self._intervals = intervals.with_columns(history.get_component_id(), last_ts=last_ts)

    @property
    def state(self) -> WarmupState | None:
        if self._bars is None:
            return None
        return WarmupState(self._end_day, self._known_at, serialize_frame(self._bars))

    def load_warmup_bars(self, days: range, bars: pl.DataFrame) -> pl.DataFrame:
        """Return the earlier bars that `bars`, which are all those of `days`, depend on."""
        source, known_at = self._source, int(bars["available_at"].to_numpy().min())
        buffered = bars.clear()
        is_reusable = 0 <= days.start - self._end_day <= MAX_SKIP_DAYS and self._known_at <= known_at
        if self._bars is not None and is_reusable:
            buffered = self._bars
            if skipped := range(self._end_day, days.start):
                between = self._add_intervals(source.read_days(skipped))
                between = between.join(self._add_intervals(buffered), _INTERVAL_KEY, how="semi")
                buffered = pl.concat([buffered, between.drop("first_ts")])
        components = bars.select(self._history.get_component_id().unique()).to_series().implode()
        missing = self._intervals.filter(pl.col("component").is_in(components))
        missing = missing.join(self._add_intervals(buffered), _INTERVAL_KEY, how="anti")
        loaded = self._search_backwards(missing, days.start, known_at)
        self._bars = pl.concat([buffered, loaded.select(buffered.columns)])
        self._end_day, self._known_at = days.start, known_at
        return self._bars

    def append_bars(self, days: range, bars: pl.DataFrame) -> None:
        """Add the `bars` that `load_warmup_bars` was last called with."""
        assert self._bars is not None
        last_day = bars.filter(pl.col("day") == pl.col("day").max())
        next_start = self._source.get_ts_bounds(range(days.stop, days.stop + 1))[0]
        self._end_day = days.stop
        self._known_at = max(self._known_at, next_start, int(last_day["available_at"].to_numpy().min()))
        buffered = pl.concat([self._bars, bars])
        if self._source.is_options:
            names = buffered.select(pl.col("instrument").unique())
            expired = names.filter(occ_terms(pl.col("instrument")).struct["expiry"].to_physical() < days.stop)
            buffered = buffered.join(expired, "instrument", how="anti")
        self._bars = self._trim_to_lookback(buffered, self._known_at)[0]

    def _add_intervals(self, bars: pl.DataFrame) -> pl.DataFrame:
        return join_previous(bars.sort("ts"), self._intervals[_INTERVAL_KEY], "ts", "first_ts", "instrument")

    def _trim_to_lookback(self, bars: pl.DataFrame, known_at: int) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return each interval from its last `lookback` reliable bars on, and those that have that many."""
        bars = self._add_intervals(bars)
        reliable = bars.filter(pl.col("revision") == 0, pl.col("available_at") <= known_at)
        reliable = reliable.join(bars.filter("retracted"), ["instrument", "ts"], how="anti")
        start = pl.col("ts").top_k(self._lookback).min()
        starts = reliable.group_by(_INTERVAL_KEY).agg(pl.len(), start=start)
        complete = starts.filter(pl.col("len") >= self._lookback).drop("len")
        is_needed = pl.col("ts") >= pl.col("start").fill_null(EARLIEST)
        needed = bars.join(complete, _INTERVAL_KEY, how="left").filter(is_needed)
        return needed.drop("first_ts", "start"), complete

    def _search_backwards(self, intervals: pl.DataFrame, day: int, known_at: int) -> pl.DataFrame:
        """Scan growing windows before `day` until each of `intervals` has `lookback` reliable bars."""
        source, selection = self._source, self._source.build_selection()
        bars = source.read_bars(restrict_to_windows(selection, intervals.clear()))
        first_ts, last_ts = pl.col("first_ts"), pl.col("last_ts")
        intervals = intervals.with_columns(last_ts.clip(None, source.get_ts_bounds(range(day - 1, day))[1]))
        for lookback_ns in iter_lookbacks(2 * self._lookback * parse_timeframe(source.timeframe).ns, 4):
            if (intervals := intervals.filter(first_ts <= last_ts)).is_empty():
                break
            start = last_ts - (last_ts - first_ts).clip(0, lookback_ns)
            windows = restrict_to_windows(selection, intervals.with_columns(first_ts=start))
            bars = pl.concat([bars, source.read_bars(windows).filter(pl.col("day") < day)])
            bars, complete = self._trim_to_lookback(bars, known_at)
            intervals = intervals.with_columns(last_ts=start - 1).join(complete, _INTERVAL_KEY, how="anti")
        return bars
