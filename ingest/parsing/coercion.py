"""Coerces a `Delivery` to typed columns: aliases, defaults, and required fields."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import polars as pl

from ingest.delivery import Delivery, Options
from ingest.parsing.bar_times import BarTimeParser
from ingest.parsing.fields import fill_nulls, parse_field, parse_timeframes
from ingest.parsing.instruments import StringColumn, parse_instruments, qualify_symbols
from ingest.parsing.kind_rules import apply_kind_rules
from replay import calendars
from replay.calendars import Calendar
from replay.columnar.rows import build_constant_series
from replay.errors import InputError, format_hint
from replay.kinds import BAR, Kind, PartitionKey, get_field, get_kind
from replay.lake.state import Settings
from replay.parsing.column_parser import CONTROL_CHARACTER, ColumnParser
from replay.timeframes import parse_timeframe

type _Constant = str | bool | None

ALIASES = {"ex_date": "ts", "symbol": "instrument"}
AVAILABILITY_COLUMNS = ("available_at", "announced", "received")
"""Optional input columns that say when a row became known. `assign_available_at` consumes them."""

_DEFAULTED_FIELDS = {"action_id", "subtype", "source", "retracted", "revision", "available_at"}
_MAX_REPEATED_ROWS = 10_000


def coerce_to_schema(
    delivery: Delivery, options: Options, settings: Settings, counts: Counter[str] | None = None
) -> Iterator[tuple[PartitionKey, Calendar, pl.DataFrame]]:
    """Yield the rows by partition and calendar, and add each new venue's calendar to `settings`.

    A frame has the kind's columns, `line`, any `AVAILABILITY_COLUMNS`, and for some bars `span_end`.
    """
    counts = Counter() if counts is None else counts
    identifiers = {f"--{name}": getattr(options, name) for name in ("instrument", "venue", "source")}
    for name, value in (identifiers | {"source": delivery.source}).items():
        if CONTROL_CHARACTER.search(value or ""):
            raise InputError(f"{name} {value!r} holds a control character")
    kind = get_kind(delivery.kind, settings.kinds)
    parser = _build_parser(delivery, kind)
    if parser.frame.is_empty():
        return
    instruments, calendar_names = parse_instruments(parser, kind, options, settings)
    timeframes = parse_timeframes(parser, kind, options)
    _require_columns(parser, kind, delivery)
    if isinstance(calendar_names, str) and isinstance(timeframes, str):
        groups = [(parser, instruments, calendar_names, timeframes)]
    else:
        frame = parser.frame.with_columns(
            _instrument=pl.lit(instruments), _calendar=pl.lit(calendar_names), _timeframe=pl.lit(timeframes)
        )
        groups = [
            (parser.with_frame(part), part["_instrument"], part["_calendar"][0], part["_timeframe"][0])
            for part in frame.partition_by("_calendar", "_timeframe")
        ]
    for parser, instruments, calendar_name, timeframe in groups:
        partition, calendar = PartitionKey(kind, timeframe), calendars.load_calendar(calendar_name)
        frame = _coerce_partition(parser, instruments, partition, calendar, delivery, options, counts)
        yield partition, calendar, frame


def list_instruments(delivery: Delivery, options: Options) -> list[str]:
    """Return the instruments of a `delivery` that `coerce_to_schema` has accepted."""
    if options.instrument is not None:
        return qualify_symbols([options.instrument.strip()], options)
    _, symbols = _build_parser(delivery, get_kind(delivery.kind)).parse_categories("instrument")
    return qualify_symbols(list(filter(None, symbols)), options)


def with_stored_names(frame: pl.DataFrame, kind: Kind, origin: str) -> pl.DataFrame:
    """Return a user's `frame` with each column of a user-defined field renamed from its label."""
    if not kind.is_custom:
        return frame
    stored_names = {field.label.lower(): name for name, field in kind.fields.items() if field.label != name}
    columns: dict[str, str] = {}
    for column in frame.columns:
        name = stored_names.get(column.strip().lower())
        if name and name not in frame and columns.setdefault(name, column) != column:
            label = kind.fields[name].label
            raise InputError(f"{origin} has two columns for {label}: {columns[name]!r} and {column!r}")
    return frame.rename({column: name for name, column in columns.items()})


def _build_parser(delivery: Delivery, kind: Kind) -> ColumnParser:
    """Return a parser of the columns that `kind` uses, renamed to its fields, and of `line`."""
    accepted = {*kind.fields, *AVAILABILITY_COLUMNS, "line", *(["close_time"] if kind is BAR else [])}
    frame, origin = delivery.frame, delivery.origin
    columns: dict[str, str] = {}
    for column in frame.columns:
        name = column if column in accepted else column.strip().lower()
        if name in accepted and columns.setdefault(name, column) != column:
            raise InputError(f"{origin} has two columns for {name}: {columns[name]!r} and {column!r}")
    for column in frame.columns:
        if alias := ALIASES.get(column.strip().lower()):
            columns.setdefault(alias, column)
    if not columns and len(frame):
        raise InputError(
            f"{origin} has none of the columns of a {kind.name}: {', '.join(kind.fields_by_label)}"
        )
    if list(columns) != frame.columns:
        frame = pl.DataFrame([frame.get_column(column).alias(name) for name, column in columns.items()])
    if "line" not in columns and len(frame):
        frame = frame.hstack([pl.Series("line", np.arange(len(frame)) + delivery.first_row)])
    labels = {name: field.label for name, field in kind.fields.items()}
    headers = {name: delivery.headers.get(old, labels.get(old, old)) for name, old in columns.items()}
    headers = labels | headers if kind.is_custom else headers
    return ColumnParser(frame, origin, headers, "line" if "line" in columns else "row")


def _is_required(kind: Kind, name: str) -> bool:
    return not kind.fields[name].is_optional and name not in (*_DEFAULTED_FIELDS, kind.spec.sequence_field)


def _require_columns(parser: ColumnParser, kind: Kind, delivery: Delivery) -> None:
    present = {*parser.frame.columns, "instrument", "timeframe"}
    present |= {"ts"} if "close_time" in present else set()
    # Both sides may be null, as at a halt. Without either column, every row would empty the quote.
    if kind.name == "quote" and present.isdisjoint(["bid", "ask", "retracted"]):
        raise InputError(f"{parser.origin} has no column bid or ask, and a quote needs one of them")
    for name in kind.fields:
        is_needed = name in kind.primary_key or name == "ts" or "retracted" not in present
        if is_needed and name not in present and _is_required(kind, name):
            headers = (delivery.headers.get(column, column) for column in delivery.frame.columns)
            unused = [header for header in headers if header not in (*parser.headers.values(), *kind.fields)]
            hint = format_hint(label := kind.fields[name].label, unused)
            raise InputError(f"{parser.origin} has no column {label}, which a {kind.name} needs{hint}")


def _build_frame(columns: dict[str, pl.Series | _Constant], row_count: int) -> pl.DataFrame:
    """A query stores each constant once, but its fixed cost would delay each batch of the recorder."""
    if row_count > _MAX_REPEATED_ROWS:
        return pl.select(
            (value if isinstance(value, pl.Series) else pl.lit(value, get_field(name).polars_type)).alias(
                name
            )
            for name, value in columns.items()
        )
    return pl.DataFrame(
        [
            value.alias(name)
            if isinstance(value, pl.Series)
            else build_constant_series(name, value, row_count)
            for name, value in columns.items()
        ]
    )


def _coerce_partition(
    parser: ColumnParser,
    instruments: StringColumn,
    partition: PartitionKey,
    calendar: Calendar,
    delivery: Delivery,
    options: Options,
    counts: Counter[str],
) -> pl.DataFrame:
    kind, present = partition.kind, set(parser.frame.columns)
    source = options.source or delivery.source
    if kind.is_custom and "instrument" not in present and options.instrument is None:
        counts["market-wide rows, since no column is read as the instrument"] += len(parser.frame)
    columns: dict[str, pl.Series | _Constant] = {"line": parser.parse_integers("line")}
    for name in kind.fields:
        if name == "instrument":
            columns[name] = instruments
        elif name == "timeframe":
            columns[name] = partition.timeframe
        elif name == "source" and name in present and not options.source:
            columns[name] = fill_nulls(parser.parse_identifiers(name)[0], source)
        elif name == "source":
            columns[name] = source
        elif name == "ts" and partition.timeframe:
            timeframe, has_opens = parse_timeframe(partition.timeframe), delivery.has_open_times
            time_parser = BarTimeParser(instruments, timeframe, calendar, options.tz, has_opens, counts)
            ts, span_ends = time_parser.parse_times(parser)
            columns[name] = pl.Series(ts)
            if span_ends is not None:
                columns["span_end"] = pl.Series(span_ends)
        elif name == "ts" and kind.is_custom and name in present:
            columns[name], is_date, _ = parser.parse_times(name, calendar, options.tz)
            columns["ts_is_date"] = is_date | _are_naive_midnights(parser.frame[name])
        elif name not in present or name in ("available_at", "revision"):
            columns[name] = False if name == "retracted" else None
        else:
            columns[name] = parse_field(parser, kind, name, calendar, options.tz)
    for name in AVAILABILITY_COLUMNS:
        if name in present:
            columns[name], columns[f"{name}_is_date"], _ = parser.parse_times(name, calendar, options.tz)
    frame = _build_frame(columns, len(parser.frame))

    for name in kind.fields:
        if _is_required(kind, name) and frame.get_column(name).null_count():
            # A retraction only needs to identify its fact.
            is_exempt = frame["retracted"] & (name in kind.value_columns and name not in ("ts", "action"))
            parser.reject_nulls(frame[name].is_null() & ~is_exempt, name)
    return apply_kind_rules(frame, kind, parser, calendar)


def _are_naive_midnights(cells: pl.Series) -> bool:
    """Return whether `cells` are dates as pandas holds them: datetimes at midnight, without a zone."""
    is_naive = isinstance(cells.dtype, pl.Datetime) and cells.dtype.time_zone is None
    return is_naive and (cells == cells.dt.truncate("1d")).all()
