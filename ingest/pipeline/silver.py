"""Writes the feature tables: a Parquet file for each day, with a row for each revision of each bar."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from ingest.pipeline.bar_source import BAR_COLUMNS, AssetClassFilter, BarSource, hash_rows
from ingest.pipeline.checkpoint import Checkpoint, DayState, FileExtent, replace_atomically
from ingest.pipeline.features import FeatureSet
from ingest.pipeline.reference_history import ReferenceHistory
from ingest.pipeline.split_checks import find_invalid_splits
from ingest.pipeline.underlying import MAX_CLOSE_AGE_NS, add_option_terms
from ingest.pipeline.warmup import MAX_SKIP_DAYS, WarmupBuffer
from replay.kinds import with_datetimes
from replay.times import DAY, EARLIEST, LATEST

_GROUP_ROWS = 500_000
_EMPTY = DayState(0, EARLIEST, 0, 0)
_open_parquet_writer = partial(pq.ParquetWriter, compression="zstd", use_dictionary=["instrument"])
_BARS_HASH = hash_rows(*BAR_COLUMNS).sum()


def get_day_path(directory: Path, day: int) -> Path:
    return directory / f"{np.datetime64(day, 'D')}.parquet"


@dataclass(frozen=True)
class SilverStage:
    source: BarSource
    features: FeatureSet
    directory: Path
    checkpoint: Checkpoint
    save: Callable[[], None]

    def run(self, days: range, on_chunk: Callable[[int, int], None]) -> int:
        """Compute the unfinished `days` and every stale day, and return how many of them have bars."""
        source, checkpoint = self.source, self.checkpoint
        history = ReferenceHistory(source.snapshot, source.missing_steps)
        _mark_stale(source, history, checkpoint)
        for day, state in checkpoint.days.items():
            if state.row_count and not get_day_path(self.directory, day).exists():
                checkpoint.stale_days.add(day)
        days = range(max(days.start, source.days.start), min(days.stop, source.days.stop))
        # A weekend between two runs is recorded as empty, so that compacted files do not mark it as changed.
        between = range(max(checkpoint.days, default=days.start) + 1, days.start)
        if days and 0 < len(between) <= MAX_SKIP_DAYS and source.read_days(between).is_empty():
            checkpoint.days |= dict.fromkeys(between, _EMPTY)
        pending_days = checkpoint.stale_days | {day for day in days if day not in checkpoint.days}
        if not pending_days:
            return 0
        warmup = WarmupBuffer(source, history, self.features.lookback, checkpoint.warmup)
        checkpoint.warmup = None
        for chunk in source.split_days(pending_days):
            self._write_features(history, warmup, chunk)
            on_chunk(len(chunk), len(pending_days))
        checkpoint.warmup = warmup.state
        return sum(checkpoint.days[day].row_count > 0 for day in pending_days)

    def _write_features(self, history: ReferenceHistory, warmup: WarmupBuffer, days: range) -> None:
        checkpoint, bars = self.checkpoint, self.source.read_days(days)
        for day in days:
            checkpoint.check_times.pop(day, None)
        with ExitStack() as replacements:
            temporary_paths = {
                day: replacements.enter_context(replace_atomically(get_day_path(self.directory, day)))
                for day in bars["day"].unique()
            }
            if len(bars):
                parts = [warmup.load_warmup_bars(days, bars), bars.with_row_index("event")]
                combined = pl.concat(parts, how="diagonal").with_columns(history.get_component_id())
                spanning = history.select_spanning_bars(combined)
                checkpoint.check_times.update(
                    spanning.group_by("day").agg(pl.max("available_at")).iter_rows()
                )
                invalid_splits = find_invalid_splits(self.source, history, spanning)
                tables = self._compute_tables(history, combined, invalid_splits)
                _write_day_files(tables, temporary_paths)
                warmup.append_bars(days, bars)
            for day in set(days).intersection(checkpoint.export.days if checkpoint.export else ()):
                paths = get_day_path(self.directory, day), temporary_paths.get(day)
                checkpoint.dirty_instruments |= _find_changed_instruments(*paths)
            # Only the old files show which instruments changed, so save that before they are replaced.
            self.save()
        for day in set(days) - temporary_paths.keys():
            get_day_path(self.directory, day).unlink(missing_ok=True)

        totals = bars.group_by("day").agg(pl.len(), pl.col("available_at").max(), hash=_BARS_HASH)
        events = _hash_day_events(history, dict(totals.select("day", "available_at").iter_rows()))
        checkpoint.days |= dict.fromkeys(days, _EMPTY)
        for day, row_count, last_available, bars_hash in totals.iter_rows():
            checkpoint.days[day] = DayState(row_count, last_available, bars_hash, events[day])
        checkpoint.stale_days.difference_update(days)

    def _compute_tables(
        self, history: ReferenceHistory, bars: pl.DataFrame, invalid_splits: pl.DataFrame
    ) -> Iterator[pl.DataFrame]:
        """Yield the features of the `bars` with an `event`, in groups of about `_GROUP_ROWS` rows."""
        features = self.features
        uses_moneyness = any("moneyness" in each.meta.root_names() for each in features.custom.values())
        sizes = bars.group_by("component").agg(pl.len(), pl.col("event").count())
        sizes = sizes.filter(pl.col("event") > 0).sort("component")
        sizes = sizes.with_columns(group=pl.col("len").cum_sum() // _GROUP_ROWS)
        for components in sizes.partition_by("group"):
            group = bars.filter(pl.col("component").is_in(components["component"].implode()))
            if features.is_options:
                group = add_option_terms(self.source, group, pl.col("event").is_not_null() | uses_moneyness)
            computed = [pl.Schema([("event", pl.UInt32), *features.schema.items()]).to_frame()]
            for segments in history.iter_segments(group, features, invalid_splits):
                rows = features.compute_columns(segments).drop_nulls("event")
                computed.append(rows.select(computed[0].columns).cast(computed[0].schema))
            table = group.drop_nulls("event").select(*BAR_COLUMNS, "day", "event")
            table = table.join(pl.concat(computed).unique("event"), "event", how="left").drop("event")
            yield with_datetimes(table.sort("instrument", "ts", "revision"))


def _write_day_files(tables: Iterator[pl.DataFrame], paths: dict[int, Path]) -> None:
    with ExitStack() as stack:
        writers: dict[int, pq.ParquetWriter] = {}
        for table in tables:
            for (day,), rows in table.partition_by("day", as_dict=True, include_key=False).items():
                arrow_table = rows.to_arrow()
                if day not in writers:
                    writers[day] = stack.enter_context(_open_parquet_writer(paths[day], arrow_table.schema))
                writers[day].write_table(arrow_table)


def _find_changed_instruments(*paths: Path | None) -> set[str]:
    """Return the instruments whose rows differ between two versions of a day's file, which can be absent."""
    tables = [pl.scan_parquet(path, glob=False) for path in paths if path is not None and path.exists()]
    sums = [each.group_by("instrument").agg(hash=hash_rows(*each.collect_schema()).sum()) for each in tables]
    return set(pl.concat(sums).unique(keep="none").collect()["instrument"]) if sums else set()


def _hash_day_events(history: ReferenceHistory, last_available: dict[int, int]) -> dict[int, int]:
    """Return by day a hash of the events that affect it, given its last bar's `available_at`."""
    days, times = (np.fromiter(values, np.int64) for values in (last_available, last_available.values()))
    # A day ends by this time in every time zone.
    hashes = history.compute_signatures((days + 1) * DAY + DAY // 2, times)
    return dict(zip(last_available, hashes, strict=True))


def _mark_stale(source: BarSource, history: ReferenceHistory, checkpoint: Checkpoint) -> None:
    """Add to `checkpoint.stale_days`, reading only the changed files, and record the current files."""
    extents = _collect_extents(source)
    paths = extents.keys() ^ checkpoint.files.keys()
    changed = [extents.get(path) or checkpoint.files[path] for path in paths] if checkpoint.days else []
    candidate_days: set[int] = set()
    changes: list[tuple[int, int]] = []
    """Each day whose bars changed, with the earliest `available_at` that the change affects."""
    for extent in changed:
        if extent.has_input_bars:
            days = source.get_day_range(extent.first_ts, extent.last_ts)
            candidate_days.update(day for day in days if day in checkpoint.days)
            changes += [(day, extent.first_at) for day in days if day not in checkpoint.days][:1]
        else:
            days = source.get_day_range(extent.first_ts, extent.last_ts + MAX_CLOSE_AGE_NS + DAY)
            finished = checkpoint.days.keys() & days
            checkpoint.stale_days.update(
                day for day in finished if checkpoint.days[day].last_available >= extent.first_at
            )
    for days in source.split_days(candidate_days):
        differing = _find_changed_days(source, checkpoint, days)
        checkpoint.stale_days.update(differing)
        changes += differing.items()

    # The check of a split reads later bars, so a late row can also depend on a later day.
    check_times = checkpoint.check_times
    for changed_day, changed_at in changes:
        if checked := [day for day, time in check_times.items() if day < changed_day and time >= changed_at]:
            start = source.get_ts_bounds(range(changed_day, changed_day + 1))[0]
            checkpoint.stale_days.update(day for day in checked if check_times[day] > start)

    # A correction affects only the rows that became available after it, so rarely those of another day.
    since, pending_changes = LATEST + 1, sorted(changes, reverse=True)
    events = _hash_day_events(history, {day: state.last_available for day, state in checkpoint.days.items()})
    for day, state in sorted(checkpoint.days.items()):
        while pending_changes and pending_changes[-1][0] < day:
            since = min(since, pending_changes.pop()[1])
        if state.row_count and (state.last_available >= since or state.events_hash != events[day]):
            checkpoint.stale_days.add(day)
    first_changed_day = min([*checkpoint.stale_days, *dict(changes)], default=LATEST)
    if checkpoint.warmup and first_changed_day < checkpoint.warmup.end_day:
        checkpoint.warmup = None
    checkpoint.files = extents


def _collect_extents(source: BarSource) -> dict[str, FileExtent]:
    """Return the extents of the files and unflushed rows that the features are computed from."""
    snapshot, input_selection = source.snapshot, source.build_selection()
    selections = {True: input_selection}
    if source.is_options:
        timeframes = frozenset([source.timeframe, "1d"])
        selections[False] = replace(input_selection, timeframes=timeframes, condition=AssetClassFilter(False))
    extents = {}
    for is_input, selection in selections.items():
        for file in snapshot.select_files(selection):
            extent = FileExtent(file.first_at, file.first_ts, file.last_ts, is_input)
            extents[f"{is_input} {file.path}"] = extent
        for partition, rows in snapshot.unflushed.items():
            if len(rows := selection.filter_rows(partition, rows)):
                times, ts = rows.get_numpy("available_at"), rows.get_numpy("ts")
                extent = FileExtent(int(times.min()), int(ts.min()), int(ts.max()), is_input)
                extents[f"{is_input} {partition.timeframe} {times.min()} {times.max()}"] = extent
    return extents


def _find_changed_days(source: BarSource, checkpoint: Checkpoint, days: range) -> dict[int, int]:
    """Return the `days` whose bars differ from `checkpoint`, with the earliest affected `available_at`."""
    all_bars, differing = source.read_days(days), {}
    by_day = all_bars.partition_by("day", as_dict=True)
    for day in days:
        state, bars = checkpoint.days[day], by_day.get((day,), all_bars.clear())
        is_old = pl.col("available_at") <= state.last_available
        if bars.filter(is_old).select(_BARS_HASH).item() != state.bars_hash:
            differing[day] = EARLIEST
        elif len(added := bars.filter(~is_old)):
            differing[day] = int(added["available_at"].to_numpy().min())
    return differing
