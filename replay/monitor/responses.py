"""The API responses that are not plain lake reads. Each has a bounded size."""

from dataclasses import replace
from typing import Any

import msgspec
import polars as pl

from replay.columnar.batch import Batch, slice_window
from replay.columnar.rows import Rows
from replay.columnar.text import render_json_lines, with_formatted_times
from replay.events import CONSTRUCTED, MARKET_WIDE
from replay.kinds import ACTION, BAR, FLAG, UTC_NS, with_datetimes
from replay.lake.files import read_footer
from replay.monitor.time_ranges import find_ts_ranges
from replay.read.gaps import find_gaps
from replay.read.request import ReadRequest
from replay.read.stats import compute_stats
from replay.reference.sessions import find_missing_runs
from replay.scan import fold
from replay.scan.merge import merge_runs
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST

MAX_ANNOTATIONS = 1_000
MAX_GAPS_PER_SERIES = 200
_COLUMNS = ["ts", "available_at", "open", "high", "low", "close", "volume", "revision", "retracted", "source"]


def encode_records(frame: pl.DataFrame) -> msgspec.Raw:
    return msgspec.Raw(with_formatted_times(frame).write_json())


def search_instruments(snapshot: ReadSnapshot, search: str) -> pl.DataFrame:
    """Return the instruments whose name contains each word of `search`, with the timeframes of their bars."""
    name = pl.col("instrument")
    words = (name.str.to_lowercase().str.contains(word, literal=True) for word in search.lower().split())
    return _list_timeframes(snapshot.catalog.filter(name != MARKET_WIDE, *words))


def _list_timeframes(catalog: pl.DataFrame) -> pl.DataFrame:
    lengths = pl.Enum(sorted(set(catalog["timeframe"]) - {""}, key=parse_timeframe))
    timeframes = pl.col("timeframe").filter(pl.col("kind").is_in([BAR.name, CONSTRUCTED]))
    column = timeframes.unique().cast(lengths).sort().cast(pl.String)
    return catalog.group_by("instrument").agg(timeframes=column).sort("instrument")


def build_coverage(
    snapshot: ReadSnapshot, search: str, as_of: int, offset: int, limit: int
) -> dict[str, Any]:
    """Return the series of one page of the instruments that match `search`, and the market-wide series."""
    matches = search_instruments(snapshot, search)["instrument"]
    names = matches.slice(offset, limit).to_list()
    selection = Selection(instruments=InstrumentFilter([MARKET_WIDE, *names], literal=True))
    stats = compute_stats(snapshot, selection, as_of, by_instrument=True)
    gaps = find_gaps(snapshot, replace(selection, kinds=frozenset([BAR.name])), as_of)
    key, is_flag = ["instrument", "timeframe"], pl.col("kind") == FLAG.name
    sources = pl.struct("source", "first_ts", "last_ts")
    longest = pl.struct("start", "end", "missing").top_k_by("missing", MAX_GAPS_PER_SERIES)
    series = (
        with_formatted_times(stats.filter(~is_flag))
        .group_by("kind", *key, maintain_order=True)
        .agg(pl.sum("count"), sources=sources)
        .join(
            stats.filter(is_flag).group_by(key).agg(flags=pl.sum("count")), key, "left", maintain_order="left"
        )
        .join(
            with_formatted_times(gaps).group_by(key).agg(pl.sum("missing"), gaps=longest),
            key,
            "left",
            maintain_order="left",
        )
    )
    return {
        "total": len(matches),
        "instruments": names,
        "series": encode_records(series),
        "ranges": find_ts_ranges(snapshot),
    }


def build_chart(
    snapshot: ReadSnapshot, instrument: str, timeframe: str, as_of: int, end: int | None, count: int
) -> dict[str, Any]:
    """Return the last `count` bars before `end` as known at `as_of`, with gaps, revisions and actions.

    An empty `instrument` selects the first that has bars, and an empty `timeframe` its shortest.
    """
    catalog = snapshot.catalog.filter(pl.col("instrument") != MARKET_WIDE)
    if not instrument:
        names = catalog.sort(pl.col("timeframe") == "", "instrument")["instrument"]
        instrument = names[0] if len(names) else ""
    selection = Selection(instruments=InstrumentFilter([instrument], literal=True))
    if instrument:
        snapshot.validate_selection(selection)
    catalog = catalog.filter(instrument=instrument)
    timeframes = [name for names in _list_timeframes(catalog)["timeframes"] for name in names]
    timeframe = parse_timeframe(timeframe).name if timeframe else next(iter(timeframes), "")
    chart = {
        "instrument": instrument,
        "timeframe": timeframe,
        "timeframes": timeframes,
        "kinds": sorted(set(catalog["kind"]) - {CONSTRUCTED}),
    }
    if timeframe not in timeframes:
        return chart | {"length_ms": None, "bars": [], "gaps": [], "revisions": [], "actions": []}
    length = parse_timeframe(timeframe)
    series = replace(selection, kinds=frozenset([BAR.name]), timeframes=frozenset([length.name]))
    series = series if end is None else replace(series, last_ts=end - 1)
    bars = ReadRequest(snapshot, BAR, series, as_of, count).run()
    if len(bars) == count:
        series = replace(series, first_ts=int(bars["ts"].to_physical()[0]))
    events = Rows.concat(list(fold.read_revisions(snapshot, BAR, series, as_of).values()))
    revised = events.to_frame(_COLUMNS).filter(pl.col("revision").max().over("ts") > 0).sort("ts", "revision")
    actions = ReadRequest(snapshot, ACTION, selection, as_of).run()
    return chart | {
        "length_ms": length.ns // 10**6,
        "bars": encode_records(bars.select(*_COLUMNS, "flags")),
        "gaps": encode_records(_find_chart_gaps(snapshot, bars, timeframe)),
        "revisions": encode_records(with_datetimes(revised.tail(MAX_ANNOTATIONS))),
        "actions": encode_records(actions.tail(MAX_ANNOTATIONS)),
    }


def _find_chart_gaps(snapshot: ReadSnapshot, bars: pl.DataFrame, timeframe: str) -> pl.DataFrame:
    """Return the gaps between `bars`. `after_index` is the index of the bar that precedes a gap."""
    ts = pl.col("ts").to_physical()
    pairs = bars.select("instrument", ts=ts, next_ts=ts.shift(-1)).drop_nulls()
    runs = find_missing_runs(snapshot, pairs, timeframe)
    bounds = pl.min("start").cast(UTC_NS), pl.max("end").cast(UTC_NS)
    return runs.group_by(after_index="pair").agg(*bounds, pl.sum("missing")).sort("after_index")


def read_last_events(snapshot: ReadSnapshot, as_of: int, count: int) -> list[msgspec.Raw]:
    """Return the last `count` events up to `as_of`, reading backwards one time slice at a time."""
    lines, end = list[str](), as_of
    while len(lines) < count and (start := _find_last_slice_start(snapshot, end, count)) is not None:
        batches: list[Batch] = []
        for batch in merge_runs(snapshot.iter_runs(Selection(), start - 1, end), end):
            if len(batch):
                batches = [*batches[-count:], batch.slice(max(len(batch) - count, 0), len(batch))]
        lines, end = [line for batch in batches for line in render_json_lines(batch)] + lines, start - 1
    return [msgspec.Raw(line) for line in lines[-count:]]


def _find_last_slice_start(snapshot: ReadSnapshot, end: int, count: int) -> int | None:
    """Return the start of the last time slice up to `end`. The last `count` unflushed rows form one."""
    parts = (slice_window(rows, EARLIEST - 1, end) for rows in snapshot.unflushed.values())
    starts = [int(part.get_numpy("available_at")[-count:][0]) for part in parts if len(part)]
    files = [file for file in snapshot.select_files(Selection()) if file.first_at <= end]
    for file in sorted(files, key=lambda file: file.last_at, reverse=True):
        if file.last_at < max(starts, default=EARLIEST):
            break
        slices = read_footer(snapshot.base.storage, file.path).index.slices
        starts.append(max(item.first_at for item in slices if item.first_at <= end))
    return max(starts, default=None)
