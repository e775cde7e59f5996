"""Parses the column of one field, by its type."""

import re
from collections.abc import Callable

import polars as pl

from ingest.delivery import Options
from ingest.limits import MAX_CUSTOM_TEXT_BYTES, MAX_TIMEFRAMES
from ingest.parsing.instruments import StringColumn
from replay.calendars import Calendar
from replay.errors import InputError
from replay.kinds import DICTIONARY_TYPE, Kind
from replay.parsing.column_parser import ColumnParser
from replay.timeframes import parse_timeframe
from replay.times import MINUTE, SECOND

_FREE_TEXT_FIELDS = {"conditions", "deliverables", "exchange", "reason"}
"""Text fields that are no identifiers, so they may hold control characters."""


def parse_field(parser: ColumnParser, kind: Kind, name: str, calendar: Calendar, tz: str | None) -> pl.Series:
    field = kind.fields[name]
    if name == "interval":
        return _parse_funding_intervals(parser)
    if name == "retracted":
        return fill_nulls(parser.parse_booleans(name), False)
    if choices := kind.spec.choices.get(name):
        text, distinct = parser.parse_categories(name)
        if not set(distinct) <= {*choices, None}:
            text = text.str.to_lowercase()
            parser.reject_rows(~text.is_in(choices), name, f"is not one of {', '.join(choices)}")
        return text
    if field.is_time:
        return parser.parse_times(name, calendar, tz, name == "ts" and kind.spec.ts_type == "session_date").ns
    if kind.is_custom and field.polars_type == pl.String:
        return _parse_verbatim(parser, name)
    if field.arrow_type == DICTIONARY_TYPE:
        return (parser.parse_categories if name in _FREE_TEXT_FIELDS else parser.parse_identifiers)(name)[0]
    return {
        pl.String: parser.parse_strings,
        pl.Float64: parser.parse_floats,
        pl.Int64: parser.parse_integers,
        pl.Boolean: parser.parse_booleans,
        pl.List: parser.parse_float_lists,
    }[type(field.polars_type)](name)


def parse_timeframes(parser: ColumnParser, kind: Kind, options: Options) -> StringColumn:
    if not kind.has_timeframe:
        return ""
    default = parse_timeframe(options.timeframe).name if options.timeframe else None
    if "timeframe" not in parser.frame:
        if default is None:
            advice = "give --timeframe, such as 1m"
            raise InputError(f"{parser.origin} does not say how long its bars are: {advice}")
        return default
    names, distinct = _normalize_column(parser, "timeframe", lambda text: parse_timeframe(text).name)
    if default:
        if distinct - {default, None}:
            parser.reject_rows(names != default, "timeframe", f"contradicts --timeframe {default}")
        return default
    if None in distinct:
        parser.reject_rows(names.is_null(), "timeframe", "gives no timeframe")
    if len(distinct) > MAX_TIMEFRAMES:
        parser.reject_column("timeframe", f"holds more than the limit of {MAX_TIMEFRAMES} timeframes")
    return names if len(distinct) > 1 else str(distinct.pop())


def _normalize_column(
    parser: ColumnParser, column: str, normalize: Callable[[str], str]
) -> tuple[pl.Series, set[str | None]]:
    """Return `column` with `normalize` applied to each distinct value, and the distinct results."""
    cells, distinct = parser.parse_categories(column)
    mapping, errors = {}, {}
    for text in distinct:
        try:
            mapping[text] = text and normalize(text)
        except InputError as error:
            errors[text] = str(error)
    if errors:
        is_invalid = cells.is_in(list(errors))
        parser.reject_rows(is_invalid, column, f"cannot be read: {errors[cells.filter(is_invalid)[0]]}")
    changes = {old: new for old, new in mapping.items() if old != new}
    return cells.replace(changes) if changes else cells, set(mapping.values())


def _parse_verbatim(parser: ColumnParser, column: str) -> pl.Series:
    """Return `column` as text, with its whitespace and empty strings unchanged."""
    cells = parser.frame[column]
    if cells.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return parser.parse_strings(column)
    is_too_long = (cells := cells.cast(pl.String)).str.len_bytes() > MAX_CUSTOM_TEXT_BYTES
    parser.reject_rows(is_too_long, column, f"is longer than {MAX_CUSTOM_TEXT_BYTES:,} bytes")
    return cells


def fill_nulls(column: pl.Series, default: str | bool) -> pl.Series:
    return column.fill_null(default) if column.null_count() else column


def _parse_funding_intervals(parser: ColumnParser) -> pl.Series:
    """Return `interval` as timeframe names. A bare number is hours, or nanoseconds from `SECOND` up."""

    def normalize_interval(text: str) -> str:
        if number := re.fullmatch(r"([0-9]{1,19})(\.0*)?", text):
            count = int(number[1])
            text = f"{count // MINUTE}m" if count >= SECOND else f"{count}h"
        return parse_timeframe(text).name

    if parser.frame["interval"].dtype == pl.Duration:
        parser = parser.with_frame(parser.frame.with_columns(pl.col("interval").dt.total_nanoseconds()))
    return _normalize_column(parser, "interval", normalize_interval)[0]
