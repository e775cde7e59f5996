"""Plans the spans that a backfill fetches."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from ingest.backfill.series import Series, get_day_span, split_by_session_day
from ingest.derive.trading_hours import MAX_CLOSURE_NS
from ingest.transaction.coverage import Span, get_coverage, merge_spans
from replay.api import Lake
from replay.calendars import Calendar, get_venue
from replay.errors import InputError
from replay.lake.state import LakeState
from replay.times import TimeLike, to_ns, to_text

MAX_TASKS = 2_000_000


@dataclass(frozen=True, eq=False, slots=True)
class FetchTask:
    series: Series
    span: Span


def parse_requested_span(start: TimeLike, end: TimeLike, calendar: Calendar, tz: str | None) -> Span:
    """Return [start, end). Times without an offset are in `tz` or the venue's zone, like its dates."""
    span = Span(to_ns(start, "--from", tz or calendar.zone), to_ns(end, "--to", tz or calendar.zone))
    if span.is_empty:
        raise InputError(f"--from {to_text(span.start)} is not before --to {to_text(span.end)} (exclusive)")
    return span


def list_fallback_chain(series: Series) -> list[Series]:
    return [series, *(list_fallback_chain(series.fallback) if series.fallback else ())]


def get_chain_coverage(state: LakeState, series: Series) -> list[Span]:
    return [span for link in list_fallback_chain(series) for span in get_coverage(state, link.key)]


def compute_overlap(
    series: Series, requested: Span, state: LakeState, calendar: Calendar, overlap_ns: int
) -> list[Span]:
    """Return the last `overlap_ns` of the coverage in `requested`, as vendors correct their latest data."""
    covered = merge_spans(span.intersect_span(requested) for span in get_chain_coverage(state, series))
    if not covered or not overlap_ns:
        return []
    last = covered[-1]
    sessions = split_by_session_day(last.intersect_span(Span(last.end - MAX_CLOSURE_NS, last.end)), calendar)
    end = sessions[-1].end if sessions else last.end
    return [Span(end - max(overlap_ns, series.bar_length_ns), end).intersect_span(last)]


def find_gaps_by_series(lake: Lake, series: Sequence[Series], now: int) -> dict[tuple[str, str], list[Span]]:
    """Return the gaps by instrument and timeframe. `VENUE:*` has those of all the venue's instruments."""
    requested = {(item.instrument, item.timeframe) for item in series if item.kind == "bar"}
    stored = lake.get_snapshot().catalog.filter(kind="bar").select("instrument", "timeframe").rows()
    spans: dict[tuple[str, str], list[Span]] = {}
    if selected := [pair for pair in stored if requested.intersection(_list_series_keys(*pair))]:
        instruments, timeframes = (sorted(set(column)) for column in zip(*selected, strict=True))
        gaps = lake.gaps(as_of=now, instruments=instruments, timeframe=timeframes)
        times = pl.col("start", "end").cast(pl.Int64)
        for instrument, timeframe, start, end in gaps.select("instrument", "timeframe", times).iter_rows():
            for key in _list_series_keys(instrument, timeframe):
                spans.setdefault(key, []).append(Span(start, end))
    return spans


def _list_series_keys(instrument: str, timeframe: str) -> list[tuple[str, str]]:
    return [(instrument, timeframe), (f"{get_venue(instrument)}:*", timeframe)]


def expand_gap(series: Series, gap: Span, calendar: Calendar) -> Span:
    """Extend `gap` to whole days if `series` comes in whole files, so that each file is fetched once."""
    if series.clips:
        return gap
    return Span(get_day_span(gap.start, calendar).start, get_day_span(gap.end - 1, calendar).end)


def plan_tasks(series: Series, spans: list[Span], calendar: Calendar) -> list[FetchTask]:
    if not series.is_snapshot:
        spans = [part for span in merge_spans(spans) for part in series.pieces(span, calendar)]
    return [FetchTask(series, span) for span in spans]
