"""Computes `available_at`: when a real-time subscriber had each fact. If uncertain, the later time.

A market fact is never available before the span that it covers has ended. `get_span_ends` defines that
bound. `clamp_to_span_ends` applies it to derived and restored rows, and the recorder delays a row until it.
"""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import time
from functools import partial, reduce
from operator import or_

import numpy as np
import polars as pl

from ingest.delivery import Delivery
from ingest.parsing.coercion import AVAILABILITY_COLUMNS
from ingest.parsing.lags import count_lags, find_lagged_rows, get_lags
from replay.arrays import Ints
from replay.calendars import Calendar, group_by_calendar, load_calendar, resolve_calendar
from replay.columnar.rows import Rows
from replay.errors import InputError, RowError
from replay.kinds import PartitionKey, get_kind
from replay.lake.state import Settings
from replay.timeframes import Timeframe, parse_timeframe
from replay.times import DAY, HOUR, SECOND, to_text
from replay.traits import AvailabilityRule

MAX_CLOCK_SKEW_NS = 5 * SECOND
"""Two clocks may differ by this much, so a trade may seem to be received this long before its `ts`."""
POLYGON_DAY_END_NS = 20 * HOUR
"""Polygon's daily stock bars count after-hours volume, which runs until 20:00 in New York."""
OPTIONS_DAY_END_NS = 17 * HOUR
"""Some options trade until 17:00 in New York."""

CLAMPED = "rows dated before their ts or close, and delayed to it"
MIDNIGHTS_AS_DATES = "rows announced at midnight read as dates, available at the end of that day"

_MIDNIGHT_TEXT = r"^([0-9]{4}-[0-9]{2}-[0-9]{2}([T ]00:00(:00(\.0+)?)?(Z|[+-][0-9:]+)?)?)?$"


def get_span_ends(partition: PartitionKey, calendar: Calendar, frame: pl.DataFrame) -> pl.Series | None:
    """Return the earliest valid `available_at` of each row, or None if the kind is no market fact."""
    match partition.kind.spec.availability.span:
        case "timeframe":
            timeframe = parse_timeframe(partition.timeframe)
            closes = calendar.compute_close(frame["ts"].to_numpy(), timeframe)
            return pl.Series(compute_bar_availability(calendar, timeframe, closes, frame))
        case "instant":
            return frame["ts"]
        case None:
            return None


def compute_bar_availability(
    calendar: Calendar, timeframe: Timeframe, close: Ints, bars: pl.DataFrame
) -> Ints:
    """Return each `close`, or the later time until which the bar's source or instrument counts trades."""
    if calendar.name != "XNYS" or timeframe.is_intraday or not len(close):
        return close
    day_end_ns = np.select(
        [bars["instrument"].str.starts_with("OPRA:").to_numpy(), (bars["source"] == "polygon").to_numpy()],
        [OPTIONS_DAY_END_NS, POLYGON_DAY_END_NS],
    )
    if not day_end_ns.any():
        return close
    day_ends: Ints = calendar.to_midnight(calendar.to_day(close - 1)) + day_end_ns
    return np.maximum(close, day_ends)


def clamp_to_span_ends(settings: Settings, partition: PartitionKey, rows: Rows, *, is_derived: bool) -> Rows:
    """Return `rows` with no `available_at` before its span's end, if they bypass `assign_available_at`.

    A derived row may cover a bucket that the session's close cuts short.
    """
    if partition.kind.spec.availability.span is None or not len(rows):
        return rows
    get_calendar = partial(resolve_calendar, calendars=settings.calendars)
    times = rows.get_numpy("available_at").copy()
    for calendar, mask in group_by_calendar(rows.get_array("instrument"), get_calendar):
        if is_derived:
            ts, timeframe = rows.get_numpy("ts")[mask], parse_timeframe(partition.timeframe)
            bucket_ends = calendar.compute_buckets(ts, timeframe, settings.extended_hours)[1]
            span_ends = np.minimum(calendar.compute_close(ts, timeframe), bucket_ends)
        else:
            frame = rows.filter(mask).to_frame(["instrument", "ts", "source"])
            span_ends = np.asarray(get_span_ends(partition, calendar, frame))
        times[mask] = np.maximum(times[mask], span_ends)
    return rows.with_numpy(available_at=times)


def convert_midnights_to_dates(delivery: Delivery, counts: Counter[str]) -> Delivery:
    """Return `delivery` with `announced` as dates if every value is a midnight on the column's own clock.

    Libraries such as pandas parse a date into its midnight, when nothing of that day was known yet.
    """
    name = next((name for name in delivery.frame.columns if name.strip().lower() == "announced"), None)
    if name is None:
        return delivery
    column = delivery.frame[name]
    if column.dtype == pl.Int64:
        column = column.cast(pl.Datetime("ns"))
    elif column.dtype == pl.String:
        column = column.str.strip_chars()
    if column.dtype == pl.Datetime and (column.dt.replace_time_zone(None).dt.time() == time.min).all():
        dates, row_count = column.dt.date(), column.count()
    elif column.dtype == pl.String and column.str.contains(_MIDNIGHT_TEXT).all():
        dates, row_count = column.str.head(10), int((column.str.len_bytes() > 10).sum())
    else:
        return delivery
    if row_count:
        counts[MIDNIGHTS_AS_DATES] += row_count
    return replace(delivery, frame=delivery.frame.with_columns(dates))


@dataclass(frozen=True)
class AvailabilityAssigner:
    """Assigns `available_at` to the coerced rows of `delivery`, and adds the adjusted ones to `counts`."""

    delivery: Delivery
    settings: Settings
    known_at: int | None
    now: int
    counts: Counter[str]

    @property
    def _rule(self) -> AvailabilityRule:
        return get_kind(self.delivery.kind, self.settings.kinds).spec.availability

    def assign_available_at(
        self, partition: PartitionKey, calendar: Calendar, frame: pl.DataFrame
    ) -> pl.DataFrame:
        """Set `available_at`, and `dated` for rows that carry their own time. Drop unfinished spans."""
        kind, now, span_ends = partition.kind, self.now, get_span_ends(partition, calendar, frame)
        if span_ends is not None:
            frame, span_ends = self._drop_unfinished(frame, span_ends)
        explicit = self._extract_explicit_times(calendar, frame)
        if span_ends is not None and explicit:
            explicit = self._clamp_explicit_times(frame, explicit, span_ends)

        available_at = pl.col("ts") if span_ends is None else pl.lit(span_ends)
        if self._rule.is_known_on_ts_date:
            available_at = pl.lit(_get_trade_date_starts(calendar, frame))
        if kind.is_custom and self.settings.lags_ns:
            if "ts_is_date" in frame and (is_date := frame["ts_is_date"]).any():
                # A row can describe all of its date, unless it was received earlier.
                if "received" in explicit:
                    is_date &= explicit["received"].is_null()
                day_ends = pl.Series(calendar.to_midnight(_to_days(calendar, frame["ts"]) + 1))
                available_at = pl.when(is_date).then(day_ends).otherwise(available_at)
            available_at = pl.when(pl.lit(find_lagged_rows(self.settings, kind, frame))).then(available_at)
        elif self._rule.delay_ns != 0:
            available_at += pl.lit(self._rule.delay_ns, pl.Int64)
        is_dated = pl.lit(False)
        if "announced" in explicit:
            available_at = pl.coalesce(explicit["announced"], available_at)
            is_dated = pl.lit(explicit["announced"].is_not_null())
        if "received" in explicit:
            available_at = pl.max_horizontal(available_at, explicit["received"])
        if self.settings.lags_ns and (lags_ns := get_lags(self.settings, kind, frame)).any():
            available_at += pl.lit(pl.Series(lags_ns))
            exact = explicit.get("available_at")
            count_lags(kind, lags_ns if exact is None else lags_ns[exact.is_null().to_numpy()], self.counts)
        if self.known_at is not None:
            # An announcement can precede what it announces. A market fact cannot.
            is_bounded = is_dated | (span_ends is not None)
            bounded = pl.max_horizontal(available_at, self.known_at)
            available_at = pl.when(is_bounded).then(bounded).otherwise(self.known_at)
            is_dated = pl.lit(True)
        available_at, is_dated = available_at.clip(upper_bound=now), is_dated & (available_at <= now)
        if "available_at" in explicit:
            available_at = pl.coalesce(explicit["available_at"], available_at)
            is_dated |= pl.lit(explicit["available_at"].is_not_null())
        if span_ends is not None and (span_ends > now).any():
            # Clock skew has put a span's end after `now`, which bounds the times above.
            available_at = available_at.clip(lower_bound=pl.lit(span_ends))

        frame = frame.with_columns(available_at=available_at, dated=is_dated)
        if frame["available_at"].null_count():
            line = frame.filter(pl.col("available_at").is_null())["line"][0]
            if kind.is_custom:
                raise InputError(
                    f"{self._locate_row(line)}: the {kind.name} has no available_at or announced, so it is "
                    "unknown when it became available; give one of those columns, lag (--lag) or known_at "
                    "(--known-at)"
                )
            raise InputError(
                f"the {kind.name} at line {line} has no filing date, so its available_at is unknown"
            )
        return frame[[*kind.fields, "dated", "line"]]

    def _locate_row(self, line: int) -> str:
        return f"{self.delivery.origin}, {'line' if 'line' in self.delivery.frame else 'row'} {line}"

    def _drop_unfinished(self, frame: pl.DataFrame, span_ends: pl.Series) -> tuple[pl.DataFrame, pl.Series]:
        """Return the rows whose spans had ended when they were fetched, and the ends of those spans."""
        label, now = self._rule.unfinished_label, self.now
        if label is None:
            self._validate_skew(frame, "ts", span_ends > now + MAX_CLOCK_SKEW_NS, "is in the future")
        elif (is_unfinished := span_ends > min(now, self.delivery.fetched_at or now)).any():
            self.counts[label] += int(is_unfinished.sum())
            frame, span_ends = frame.filter(~is_unfinished), span_ends.filter(~is_unfinished)
        if "span_end" not in frame:
            return frame, span_ends
        # The latest end that the bar's timestamp allows. A bar that has arrived by `now` has ended by then.
        return frame, span_ends.clip(lower_bound=frame["span_end"].clip(upper_bound=now).fill_null(span_ends))

    def _clamp_explicit_times(
        self, frame: pl.DataFrame, explicit: dict[str, pl.Series], span_ends: pl.Series
    ) -> dict[str, pl.Series]:
        """Return `explicit` with no time before `span_ends`. Only clock skew may precede an instant."""
        is_early = reduce(or_, (times < span_ends for times in explicit.values()))
        if not is_early.any():
            return explicit
        if self._rule.span == "instant":
            reason = f"is more than {MAX_CLOCK_SKEW_NS // SECOND} s before the row's ts"
            for column, times in explicit.items():
                self._validate_skew(frame, column, times < span_ends - MAX_CLOCK_SKEW_NS, reason)
        self.counts[CLAMPED] += int(is_early.sum())
        return {column: times.clip(lower_bound=span_ends) for column, times in explicit.items()}

    def _validate_skew(self, frame: pl.DataFrame, column: str, mask: pl.Series, reason: str) -> None:
        """Raise `InputError` for the first row in `mask`, whose `column` is off by more than clock skew."""
        if mask.any():
            row, delivery = frame.row(mask.arg_true()[0], named=True), self.delivery
            raise RowError(
                f"{self._locate_row(row['line'])}, column "
                f"{delivery.headers.get(column, column)}: {to_text(row[column])} {reason}, so the "
                f"{delivery.kind} at {to_text(row['ts'])} would be known before it happened; check the "
                "time zone and unit",
                frame["line"].filter(mask),
            )

    def _extract_explicit_times(self, calendar: Calendar, frame: pl.DataFrame) -> dict[str, pl.Series]:
        """Return the `AVAILABILITY_COLUMNS` that have values, with each date moved to the end of its day."""
        explicit = {}
        for column in AVAILABILITY_COLUMNS:
            if column not in frame or frame[column].null_count() == len(frame):
                continue
            times, is_date = frame[column], frame[f"{column}_is_date"]
            is_announcement = column == "announced"
            if is_announcement and _are_local_midnights(calendar, times.filter(~is_date).drop_nulls()):
                self.counts[MIDNIGHTS_AS_DATES] += int(times.count() - is_date.sum())
                is_date = times.is_not_null()
            explicit[column] = times
            if is_date.any():
                days = _to_days(calendar, times)
                name = self._rule.date_calendar if is_announcement else None
                day_ends = pl.Series((load_calendar(name) if name else calendar).to_midnight(days + 1))
                if is_announcement and self._rule.is_known_on_ts_date:
                    is_on_ts_date = (times == frame["ts"]).fill_null(False)
                    day_ends = _get_trade_date_starts(calendar, frame).zip_with(is_on_ts_date, day_ends)
                explicit[column] = day_ends.zip_with(is_date, times)
        return explicit


def _to_days(calendar: Calendar, midnights: pl.Series) -> Ints:
    # Noon keeps the date where --tz put its midnight some hours off the venue's.
    return calendar.to_day(midnights.fill_null(0).to_numpy() + DAY // 2)


def _get_trade_date_starts(calendar: Calendar, frame: pl.DataFrame) -> pl.Series:
    return pl.Series(calendar.to_trade_date_start(calendar.to_day(frame["ts"].to_numpy())))


def _are_local_midnights(calendar: Calendar, times: pl.Series) -> bool:
    """Return whether `times` is not empty and holds only midnights in a venue zone other than UTC."""
    values = times.to_numpy()
    if calendar.is_always_open or not len(values):
        return False
    return bool((calendar.to_midnight(calendar.to_day(values)) == values).all())
