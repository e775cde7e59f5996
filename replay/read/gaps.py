"""Finds the ranges of missing bars, and builds synthetic bars for them, which are never stored."""

from dataclasses import replace

import numpy as np
import polars as pl

from replay.arrays import argsort_codes, expand_ranges, mark_run_starts
from replay.columnar.rows import Rows
from replay.errors import InputError
from replay.kinds import BAR, UTC_NS
from replay.read.last_n import read_last_n
from replay.reference.sessions import can_have_gap, find_missing_runs
from replay.reference.symbols import IDENTITY_MAP, SymbolMap
from replay.scan import fold
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST, LATEST

_GAP_SCHEMA = pl.Schema(
    {"instrument": pl.String(), "timeframe": pl.String(), "start": UTC_NS, "end": UTC_NS}
    | {"missing": pl.Int64()}
)
_MAX_UNMERGED_RUNS = 200_000
SYNTHETIC = "synthetic"
MAX_SYNTHETIC_BARS = 20_000_000


def find_gaps(snapshot: ReadSnapshot, selection: Selection, as_of: int) -> pl.DataFrame:
    """Return the gaps between the bars of `selection`, which must select only bars.

    One scan suffices, and it keeps only the ends of each contiguous run.
    """
    symbol_map = SymbolMap.from_snapshot(snapshot, as_of)
    results = [_GAP_SCHEMA.to_frame()]
    for _, timeframe in filter(selection.matches_partition, snapshot.partitions):
        runs = _read_contiguous_runs(snapshot, selection, timeframe, as_of)
        pairs = runs.select("instrument", ts="last", next_ts=pl.col("first").shift(-1))
        pairs = pairs.filter(pl.col("instrument") == pl.col("instrument").shift(-1))
        before, after = (symbol_map.get_company_ids(pairs, pl.col(time)) for time in ("ts", "next_ts"))
        pairs = pairs.filter(before == after)
        missing = find_missing_runs(snapshot, pairs, timeframe, selection.first_ts, selection.last_ts)
        gaps = missing.group_by("pair").agg(pl.min("start"), pl.max("end"), pl.sum("missing")).sort("pair")
        gaps = gaps.with_columns(pairs["instrument"].gather(gaps["pair"]), timeframe=pl.lit(timeframe))
        results.append(gaps.select(_GAP_SCHEMA.names()).cast(_GAP_SCHEMA))
    return pl.concat(results).sort("instrument", maintain_order=True)


def read_boundary_bars(
    snapshot: ReadSnapshot, selection: Selection, as_of: int, symbol_map: SymbolMap
) -> list[Rows]:
    """Return each series' last bar before `selection` and its first after it, as a gap can cross a bound."""
    found = []
    if selection.first_ts > EARLIEST:
        before = replace(selection, first_ts=EARLIEST, last_ts=selection.first_ts - 1)
        found.append(read_last_n(snapshot, BAR, before, as_of, symbol_map, 1))
    if selection.last_ts < as_of:
        after = replace(selection, first_ts=selection.last_ts + 1, last_ts=LATEST)
        found.append(read_last_n(snapshot, BAR, after, as_of, symbol_map, 1, from_start=True))
    return found


def _read_contiguous_runs(
    snapshot: ReadSnapshot, selection: Selection, timeframe: str, as_of: int
) -> pl.DataFrame:
    """Return the `first` and `last` `ts` of each run with no missing bar, by instrument and time."""
    selection = replace(selection, timeframes=frozenset([timeframe]))
    boundary_bars = read_boundary_bars(snapshot, selection, as_of, IDENTITY_MAP)
    parts = [_find_contiguous_runs(rows, timeframe) for rows in (Rows.concat([]), *boundary_bars)]
    unmerged_count = 0
    for _, rows in fold.iter_as_of(snapshot, BAR, selection, as_of, columns=()):
        parts.append(_find_contiguous_runs(rows, timeframe))
        unmerged_count += len(parts[-1])
        if unmerged_count > max(_MAX_UNMERGED_RUNS, 4 * len(parts[0])):
            parts, unmerged_count = [_merge_adjacent_runs(snapshot, pl.concat(parts), timeframe)], 0
    return _merge_adjacent_runs(snapshot, pl.concat(parts), timeframe)


def _find_contiguous_runs(bars: Rows, timeframe: str) -> pl.DataFrame:
    """Return the runs of directly adjacent `bars`. This reduces the rows before any string is sorted."""
    ranks = bars.rank_strings("instrument")
    # NumPy sorts narrow integers in linear time.
    order = argsort_codes(ranks)
    ts = bars.get_numpy("ts").take(order)
    starts = mark_run_starts(ranks.take(order), ts - np.arange(len(ts)) * parse_timeframe(timeframe).ns)
    names = bars.select(["instrument"]).take(order[starts]).to_frame(["instrument"])
    return names.with_columns(first=ts[starts], last=ts[np.roll(starts, -1)])


def _merge_adjacent_runs(snapshot: ReadSnapshot, runs: pl.DataFrame, timeframe: str) -> pl.DataFrame:
    """Merge the `runs` that overlap or have no missing bar between them."""
    runs = runs.sort("instrument", "first").with_columns(pl.col("last").cum_max().over("instrument"))
    steps = runs.select(
        "instrument",
        ts=pl.col("last").shift(),
        next_ts="first",
        is_new=pl.col("instrument").ne_missing(pl.col("instrument").shift()),
    )
    candidates = steps.with_row_index().filter(~pl.col("is_new"), can_have_gap(timeframe))
    pairs = find_missing_runs(snapshot, candidates, timeframe)["pair"].unique().sort()
    starts = steps["is_new"].scatter(candidates["index"].gather(pairs), True)
    ends = runs["last"].filter(starts.shift(-1, fill_value=True))
    return runs.filter(starts).with_columns(ends)


def build_synthetic_bars(
    snapshot: ReadSnapshot, bars: pl.DataFrame, selection: Selection, last: int | None
) -> pl.DataFrame:
    """Return a flat bar at the previous close for each one missing from `bars`, which ascend in `ts`.

    If `last` is given, only that many are built for each instrument, counted from the end.
    """
    following = pl.struct(next_ts="ts", next_at="available_at").shift(-1)
    pairs = bars.with_columns(following.over("instrument", "timeframe", "company").struct.unnest())
    # Only the next bar shows that one is missing, and not late.
    pairs = pairs.with_columns(available_at=pl.max_horizontal("available_at", "next_at"))
    filled, count = [bars.clear()], 0
    for timeframe in bars["timeframe"].unique():
        part = pairs.filter(can_have_gap(timeframe), timeframe=timeframe)
        runs = find_missing_runs(snapshot, part, timeframe, selection.first_ts, selection.last_ts)
        stops = runs["missing"].to_numpy()
        starts = np.zeros_like(stops)
        if last is not None:
            named_runs = runs.with_columns(part["instrument"].gather(runs["pair"]))
            remaining_count = pl.col("missing").cum_sum(reverse=True).over("instrument")
            starts = named_runs.select((remaining_count - last).clip(0, "missing")).to_series().to_numpy()
        if (count := count + int((stops - starts).sum())) > MAX_SYNTHETIC_BARS:
            raise InputError(
                f"filling would add more than {MAX_SYNTHETIC_BARS:,} bars; "
                "read fewer instruments or a shorter range"
            )
        run, offset = expand_ranges(starts, stops)
        runs = runs[run]
        filled.append(_build_flat_bars(part[runs["pair"]], runs["start"] + runs["step"] * pl.Series(offset)))
    return pl.concat(part.select(bars.columns) for part in filled)


def _build_flat_bars(previous: pl.DataFrame, ts: pl.Series) -> pl.DataFrame:
    totals = pl.col("volume", "quote_volume", "trades", "parts")
    return previous.with_columns(
        totals * 0,
        ts=ts,
        source=pl.lit(SYNTHETIC),
        revision=pl.lit(0, pl.Int64),
        flags=pl.lit([], pl.List(pl.String)),
        **dict.fromkeys(["open", "high", "low"], pl.col("close")),
    )
