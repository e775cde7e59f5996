"""Strict parsing of one column at a time. The first invalid cell raises `InputError`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NoReturn, Self

import numpy as np
import polars as pl
import pyarrow as pa

from replay.arrays import to_arrow
from replay.calendars import Calendar
from replay.errors import InputError, RowError
from replay.times import DAY, EARLIEST, LATEST, MIN_PLAUSIBLE_NS, get_zone

MAX_NUMBER = 1e30
MAX_TEXT_BYTES = 1_000
MAX_LIST_LENGTH = 100_000
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")

_BOOLEAN_VALUES = dict.fromkeys(["true", "t", "yes", "y", "1"], True)
_BOOLEAN_VALUES |= dict.fromkeys(["false", "f", "no", "n", "0"], False)
_NULL_MARKERS = ["", "nan", "null", "none", "na", "n/a"]
_TIME_FORMATS = ("%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M", "%Y%m%dT%H%M%S%.f")
_PLAIN_TIME = re.compile(r"[0-9-]{10}[T ][0-9:.]+(?P<zone>Z|[+-][0-9:]+)?")
_UNIT_NS = {"ms": 10**6, "us": 10**3, "ns": 1}
_FALSE = pl.Series([False])
_SMALL_ROW_COUNT = 2_048
"""Up to this row count, a Python loop is cheaper than a Polars query."""

type _TimeParts = tuple[pl.Series, pl.Series, pl.Series]
"""UTC nanoseconds, wall-clock nanoseconds and days since 1970. At most one is non-null in each row."""


class ParsedTimes(NamedTuple):
    ns: pl.Series
    is_date: pl.Series
    """True where the cell has a date and no time of day."""
    instants: pl.Series | None = None
    """If `ns` holds session dates: each cell's exact time, or `ns` for a cell that is a date."""


@dataclass(frozen=True)
class ColumnParser:
    """Parses the columns of `frame`. Errors name `origin`, and the row by the frame's column `line`."""

    frame: pl.DataFrame
    origin: str
    headers: Mapping[str, str] = field(default_factory=dict)
    """The user's name for each renamed column."""
    row_label: str = "line"

    def with_frame(self, frame: pl.DataFrame) -> Self:
        return replace(self, frame=frame)

    def reject_rows(self, mask: pl.Series, column: str, reason: str) -> None:
        """Raise `RowError` for the rows in `mask`, if there are any. The message describes the first."""
        if mask.any():
            index = mask.arg_true()[0]
            cell = self.frame[column].slice(index, 1) if column in self.frame else pl.Series([None])
            text = str(cell.to_list()[0]) if cell.dtype.is_nested() else cell.cast(pl.String, strict=False)[0]
            value = repr(text[:60]) if text else "an empty cell"
            location = f"{self.origin}, {self.row_label} {self.frame['line'][index]}"
            message = f"{location}, column {self.headers.get(column, column)}: {value} {reason}"
            raise RowError(message, self.frame["line"].gather(mask.arg_true()))

    def reject_column(self, column: str, reason: str) -> NoReturn:
        raise InputError(f"{self.origin}, column {self.headers.get(column, column)}: {reason}")

    def reject_nulls(self, mask: pl.Series, column: str) -> None:
        """Raise `InputError` for the first row in `mask`, which marks missing required values."""
        self.reject_rows(mask, column, "is no value, and one is required")

    def _get_column(self, column: str) -> pl.Series:
        cells = self.frame.get_column(column)
        dtype = cells.dtype
        if dtype.is_nested() or isinstance(dtype, pl.Object | pl.Binary):
            self.reject_column(column, f"values of type {dtype} cannot be stored")
        return cells.cast(pl.String) if isinstance(dtype, pl.Categorical | pl.Enum | pl.Null) else cells

    def parse_strings(self, column: str) -> pl.Series:
        """Return `column` as stripped text, with null for an empty string."""
        cells = self._get_column(column)
        if cells.dtype != pl.String:
            # pandas converts a column of integer ids to floats once one is missing.
            return (self.parse_integers(column) if cells.dtype.is_float() else cells).cast(pl.String)
        if len(cells) <= _SMALL_ROW_COUNT:
            is_normalized = _are_normalized(cells.to_list())
        else:
            sizes, stripped_sizes = pl.first().str.len_bytes(), pl.first().str.strip_chars().str.len_bytes()
            is_valid = sizes.is_between(1, MAX_TEXT_BYTES) & (stripped_sizes == sizes)
            is_normalized = cells.to_frame().select(is_valid.all()).item()
        return cells if is_normalized else self._normalize_strings(column, cells)

    def parse_categories(self, column: str) -> tuple[pl.Series, list[str | None]]:
        """Return `parse_strings` of a low-cardinality `column`, and its distinct values."""
        cells = self._get_column(column)
        cells = cells if cells.dtype == pl.String else self.parse_strings(column)
        distinct = _list_distinct(cells)
        if not _are_normalized(distinct):
            cells = self._normalize_strings(column, cells)
            distinct = _list_distinct(cells)
        return cells, distinct

    def parse_identifiers(self, column: str) -> tuple[pl.Series, list[str | None]]:
        """Return `parse_categories` of `column`. Raise `InputError` for a control character."""
        cells, distinct = self.parse_categories(column)
        if CONTROL_CHARACTER.search("".join(filter(None, distinct))):
            is_invalid = cells.str.contains(CONTROL_CHARACTER.pattern)
            self.reject_rows(is_invalid, column, "holds a control character")
        return cells, distinct

    def _normalize_strings(self, column: str, cells: pl.Series) -> pl.Series:
        is_too_long = cells.str.len_bytes() > MAX_TEXT_BYTES
        self.reject_rows(is_too_long, column, f"is longer than {MAX_TEXT_BYTES:,} bytes")
        return cells.str.strip_chars().replace("", None)

    def parse_floats(self, column: str) -> pl.Series:
        """Return `column` as `Float64`, with null for NaN and 0.0 for -0.0, which hashes differently."""
        values = self._get_column(column)
        if values.dtype != pl.Float64:
            values = self._cast_floats(column, values)
        if len(values) and not values.null_count():
            array = values.to_numpy()
            low, high = array.min(), array.max()
            # NaN fails every comparison in NumPy, and is the largest value in Polars.
            if -MAX_NUMBER <= low <= high <= MAX_NUMBER:
                return values if low > 0 else pl.Series(column, array + 0.0)
        if (values.abs() > MAX_NUMBER).any():
            values = values.fill_nan(None)
            self.reject_rows(values.abs() > MAX_NUMBER, column, f"is beyond the limit of {MAX_NUMBER:g}")
        is_zero = values == 0
        return values.set(is_zero.fill_null(False), 0.0) if is_zero.any() else values

    def _cast_floats(self, column: str, cells: pl.Series) -> pl.Series:
        if cells.dtype == pl.Float32 or cells.dtype.is_decimal():
            # Through text, 1.1 stays 1.1 rather than becoming 1.100000023841858.
            cells = cells.cast(pl.String)
        if cells.dtype != pl.String and not cells.dtype.is_numeric():
            self.reject_column(column, f"holds {cells.dtype}, not numbers")
        values = cells.cast(pl.Float64, strict=False)
        if values.null_count() > cells.null_count():
            text = cells.str.strip_chars().str.to_lowercase().replace(_NULL_MARKERS, None)
            values = text.cast(pl.Float64, strict=False)
            self.reject_rows(values.is_null() & text.is_not_null(), column, "is not a number")
        return values

    def parse_float_lists(self, column: str) -> pl.Series:
        """Return lists of numbers, or text such as "[1.5, 2]", as lists of `Float64`. A null is empty."""
        cells = self.frame.get_column(column)
        if cells.dtype.is_nested() and not isinstance(cells.dtype, pl.List | pl.Array):
            self.reject_column(column, f"holds {cells.dtype}, not lists of numbers")
        if isinstance(cells.dtype, pl.Array):
            cells = cells.arr.to_list()
        elif not isinstance(cells.dtype, pl.List):
            cells = cells.cast(pl.String).str.extract_all(r"[^\[\],\s]+")
        lengths = cells.list.len().fill_null(0)
        self.reject_rows(
            lengths > MAX_LIST_LENGTH, column, f"has over the limit of {MAX_LIST_LENGTH:,} values"
        )
        flat = pl.DataFrame([cells, self.frame["line"]]).filter(lengths > 0).explode(column)
        values = (parser := self.with_frame(flat)).parse_floats(column)
        parser.reject_nulls(values.is_null(), column)
        offsets = to_arrow(np.cumulative_sum(lengths.to_numpy(), dtype=np.int64, include_initial=True))
        return pl.Series(column, pa.LargeListArray.from_arrays(offsets, values.rechunk().to_arrow()))

    def parse_integers(self, column: str) -> pl.Series:
        cells = self._get_column(column)
        if cells.dtype == pl.Int64:
            return cells
        if cells.dtype.is_integer() or cells.dtype == pl.String:
            integers = cells.cast(pl.Int64, strict=False)
            if integers.null_count() == cells.null_count():
                return integers
        values = self.parse_floats(column)
        self.reject_rows((values != values.floor()) | (values.abs() > 2**53), column, "is not a whole number")
        return values.cast(pl.Int64)

    def parse_booleans(self, column: str) -> pl.Series:
        if self.frame[column].dtype == pl.Boolean:
            return self.frame[column]
        text, distinct = self.parse_categories(column)
        mapping = {word: _BOOLEAN_VALUES.get(word.lower()) for word in distinct if word}
        values = text.replace_strict(mapping, default=None, return_dtype=pl.Boolean)
        self.reject_rows(values.is_null() & text.is_not_null(), column, "is neither true nor false")
        return values

    def parse_times(
        self, column: str, calendar: Calendar, tz: str | None, session_dates: bool = False
    ) -> ParsedTimes:
        """Return `column` in UTC nanoseconds. `tz` is the zone of times without an offset.

        A date becomes its midnight on `calendar`. With `session_dates`, so does any time on that date.
        """
        cells = self._get_column(column)
        is_naive = isinstance(cells.dtype, pl.Datetime) and cells.dtype.time_zone is None
        if session_dates and is_naive and tz is None and (cells == cells.dt.truncate("1d")).all():
            cells = cells.dt.date()  # pandas has no type for dates.
        truncates_to_date = session_dates and not calendar.is_always_open
        if not truncates_to_date and (ns := _try_cast_nanoseconds(cells)) is not None:
            return ParsedTimes(ns, _FALSE.new_from_index(0, len(cells)))
        nulls = pl.Series([None], dtype=pl.Int64).new_from_index(0, len(cells))
        utc, wall, days = self._parse_time_parts(column, cells, tz, nulls)
        if truncates_to_date:
            # Tools write a date as midnight, without a zone or in UTC.
            midnights = pl.coalesce(pl.when(times % DAY == 0).then(times) for times in (wall, utc))
            days = days.fill_null(pl.select(midnights).to_series() // DAY)
            wall, utc = (times.zip_with(days.is_null(), nulls) for times in (wall, utc))
        if wall.count():
            if tz is None and not calendar.is_always_open and not truncates_to_date:
                reason = f"has no time zone, on a venue with sessions: pass --tz ({calendar.zone} or UTC)"
                self.reject_rows(wall.is_not_null(), column, reason)
            utc = utc.fill_null(self._convert_to_utc(column, wall, tz or calendar.zone))
        instants = utc if truncates_to_date and utc.count() else None
        if instants is not None:
            dates = calendar.to_midnight(calendar.to_day(utc.fill_null(0).to_numpy()))
            utc = pl.Series(dates).zip_with(utc.is_not_null(), nulls)
        if days.count():
            self.reject_rows(days.abs() > LATEST // DAY, column, "is out of range")
            if tz and calendar.is_always_open and not session_dates:
                utc = utc.fill_null(self._convert_to_utc(column, days * DAY, tz))
            else:
                utc = pl.Series(calendar.to_midnight(days.fill_null(0).to_numpy())).zip_with(
                    days.is_not_null(), utc
                )
        self.reject_rows(~utc.is_between(EARLIEST, LATEST), column, "is out of range")
        instants = None if instants is None else instants.fill_null(utc)
        return ParsedTimes(utc.alias(column), days.is_not_null(), instants)

    def _parse_time_parts(
        self, column: str, cells: pl.Series, tz: str | None, nulls: pl.Series
    ) -> _TimeParts:
        utc = wall = days = nulls
        if isinstance(cells.dtype, pl.Datetime):
            if cells.dtype.time_zone is None and tz is None:
                self.reject_column(column, "holds naive datetimes; give them a time zone, or pass tz")
            scale = _UNIT_NS[cells.dtype.time_unit]
            self.reject_rows(cells.to_physical().abs() > LATEST // scale, column, "is out of range")
            ns = cells.to_physical() * scale
            return (ns, nulls, nulls) if cells.dtype.time_zone else (nulls, ns, nulls)
        if cells.dtype == pl.Date:
            days = cells.cast(pl.Int64)
        elif cells.dtype.is_integer():
            utc = self.parse_integers(column)
        elif cells.dtype == pl.String:
            utc, wall, days = _try_parse_uniform_times(cells, nulls) or self._parse_time_strings(
                column, nulls
            )
        elif cells.count() and not (cells.dtype.is_float() and cells.is_nan().all()):
            reason = f"holds {cells.dtype}; times are datetimes, ISO 8601 text or integer nanoseconds"
            self.reject_column(column, reason)
        if (is_small := (utc.abs() < MIN_PLAUSIBLE_NS) & (utc != 0)).any():
            is_small &= cells.cast(pl.String).str.contains(r"^\s*[-+]?[0-9]+\s*$")
            self.reject_rows(is_small, column, "looks like seconds or milliseconds; integers are nanoseconds")
        return utc, wall, days

    def _parse_time_strings(self, column: str, nulls: pl.Series) -> _TimeParts:
        unparsed = self.parse_strings(column).str.to_uppercase().str.replace(" ", "T", literal=True)
        unparsed = unparsed.str.replace(r"^((?:19|20)[0-9]{2})([0-9]{2})([0-9]{2})$", "$1-$2-$3")
        # Times are parsed to microseconds, because nanoseconds would overflow for a mistyped year.
        digits = unparsed.str.extract(r"\.[0-9]{6}([0-9]{1,3})")
        extra_ns = digits.str.pad_end(3, "0").cast(pl.Int64).fill_null(0)
        integers = unparsed.cast(pl.Int64, strict=False)
        days = unparsed.str.to_date("%Y-%m-%d", strict=False).cast(pl.Int64)
        is_parsed, zoned, wall = integers.is_not_null() | days.is_not_null(), nulls, nulls
        for time_format in _TIME_FORMATS:
            if (unparsed := unparsed.set(is_parsed, None)).count():
                zoned = zoned.fill_null(_parse_microseconds(unparsed, f"{time_format}%#z", "UTC"))
                wall = wall.fill_null(_parse_microseconds(unparsed, time_format, None))
                is_parsed |= zoned.is_not_null() | wall.is_not_null()
        reason = "is not an ISO 8601 time such as 2024-01-31T14:30:00Z"
        self.reject_rows(unparsed.is_not_null() & ~is_parsed, column, reason)
        self.reject_rows(zoned.fill_null(wall).abs() > LATEST // 1000, column, "is out of range")
        return integers.fill_null(zoned * 1000 + extra_ns), wall * 1000 + extra_ns, days

    def _convert_to_utc(self, column: str, wall: pl.Series, tz: str) -> pl.Series:
        naive = wall.cast(pl.Datetime("ns"))
        zoned = naive.dt.replace_time_zone(get_zone(tz).key, ambiguous="null", non_existent="null")
        reason = f"falls in a clock change in {tz}; give its offset"
        self.reject_rows(zoned.is_null() & wall.is_not_null(), column, reason)
        return zoned.to_physical()


def _parse_microseconds(text: pl.Series, time_format: str, zone: str | None) -> pl.Series:
    return text.str.strptime(pl.Datetime("us", zone), time_format, strict=False, cache=False).to_physical()


def _are_normalized(cells: list[str | None]) -> bool:
    texts = list(filter(None, cells))
    is_short = max(map(len, texts), default=0) <= MAX_TEXT_BYTES // 4
    return is_short and "" not in cells and list(map(str.strip, texts)) == texts


def _list_distinct(cells: pl.Series) -> list[str | None]:
    if len(cells) <= _SMALL_ROW_COUNT:
        return list(dict.fromkeys(cells.to_list()))
    first = cells[0]
    if first is not None and first == cells[-1] and not cells.null_count() and (cells == first).all():
        return [first]
    return cells.unique().to_list()


def _try_cast_nanoseconds(cells: pl.Series) -> pl.Series | None:
    """Return integer or zoned `cells` as nanoseconds if their bounds are valid. This is the fast path."""
    dtype = cells.dtype
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        cells, scale = cells.to_physical(), _UNIT_NS[dtype.time_unit]
    elif dtype == pl.Int64:
        scale = 1
    else:
        return None
    low, high = cells.min(), cells.max()
    if (
        isinstance(low, int)
        and isinstance(high, int)
        and MIN_PLAUSIBLE_NS <= low * scale <= high * scale <= LATEST
    ):
        return cells * scale if scale > 1 else cells
    return None


def _try_parse_uniform_times(cells: pl.Series, nulls: pl.Series) -> _TimeParts | None:
    """Parse `cells` with Arrow if all are ISO 8601 times in the form of the first. This is the fast path."""
    texts = cells.drop_nulls()
    match = _PLAIN_TIME.fullmatch(texts[0]) if len(texts) else None
    if match and (texts >= "1701").all() and (texts < "2239").all() and (texts.str.len_bytes() >= 16).all():
        with suppress(pa.ArrowInvalid):
            zone = "UTC" if match["zone"] else None
            ns = pl.Series(cells.to_arrow().cast(pa.timestamp("ns", zone))).to_physical()
            return (ns, nulls, nulls) if zone else (nulls, ns, nulls)
    return None
