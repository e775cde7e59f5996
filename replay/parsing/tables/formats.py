"""Normalizes human and spreadsheet notations of times and numbers to those that `ColumnParser` accepts.

An ambiguous notation, such as whether the day or the month comes first, raises `InputError`.
"""

import re
from typing import get_args
from zoneinfo import available_timezones

import numpy as np
import polars as pl

from replay.calendars import Calendar
from replay.parsing.column_parser import ColumnParser
from replay.parsing.tables.format_options import DateOrder, FormatOptions
from replay.times import LATEST, SECOND

_UNIT_NS = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
_EPOCH_UNITS = "s, ms, us, ns or excel"
_EXCEL_UNIX_EPOCH_DAY = 25_569
_PLAUSIBLE_NS = (315_532_800 * SECOND, 4_102_444_800 * SECOND)
"""1980 to 2100: narrow enough that no number is valid in two units, and no YYYYMMDDHHMM in any."""

_ISO = (
    r"^[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?(Z|[+-][0-9]{2}:[0-9]{2})?)?$"
)
_COMPACT = r"^((?:19|20)[0-9]{2})([01][0-9])([0-3][0-9])(?:$|[ T]+|([0-9]{4}|[0-9]{6})$)"
_DATE_TIME_PATTERN = (
    r"^(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? +)?"
    r"(?<a>[0-9]{1,4}|[A-Z]{3,9})(?:ST|ND|RD|TH)?[-./ ]+(?<b>[0-9]{1,2}|[A-Z]{3,9})(?:ST|ND|RD|TH)?[-./, ]+"
    r"(?<c>[0-9]{1,4})(?:[TD, ]+(?<hour>[0-9]{1,2})(?::?(?<minute>[0-9]{2})(?::?(?<second>[0-9]{2})"
    r"(?:[.,](?<fraction>[0-9]+))?)?|-)? *(?<half>[AP]M)?)?"
    r" *(?<utc>Z|UTC|GMT)? *(?:(?<sign>[+-])(?<hours>[0-9]{1,2}):?(?<minutes>[0-9]{2})?)?$"
)
_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_MONTH_NUMBERS = {name[:size]: number for number, name in enumerate(_MONTHS.split(), 1) for size in (3, 4, 9)}
_ZONE_SUFFIX = r"\s+([A-Za-z]{2,}/[A-Za-z_/]+(?:[-+][A-Za-z0-9-]+)?)\s*$"
_MAGNITUDES = {"[Kk]": 3, "[Mm]": 6, "(?:B|[Bb]n)": 9}
_NULL_MARKERS = ["", "-", "NAT", "NAN", "NULL", "NONE", "N/A", "NA", "#N/A"]


def _build_number_pattern(decimal: str, group: str) -> str:
    integers = rf"[1-9][0-9]{{0,2}}([{group} '’\u00a0\u202f][0-9]{{3}})+|[0-9]*"  # noqa: RUF001
    lakhs = r"|[1-9][0-9]?(,[0-9]{2})+,[0-9]{3}" * (group == ",")
    return rf"^[-+]?({integers}{lakhs})([{decimal}][0-9]*)?([eE][-+]?[0-9]+)?$"


_NUMBERS = {"point": _build_number_pattern(".", ","), "comma": _build_number_pattern(",", ".")}


class FormatNormalizer:
    """One file's conventions: those in `FormatOptions`, and those inferred from the cells read so far."""

    def __init__(self, options: FormatOptions, default_decimal: str | None = None) -> None:
        """`default_decimal` is the mark where the values allow both. Without it, they raise `InputError`."""
        self._default_decimal = default_decimal
        self.date_order, self.epoch = options.date_order, options.epoch
        self.decimal: str | None = options.decimal

    def normalize_numbers(self, parser: ColumnParser, columns: list[str]) -> list[pl.Series]:
        """Parse the string columns among `columns` as floats. They share one decimal mark."""
        texts = [parser.frame[name] for name in columns if parser.frame.schema[name] == pl.String]
        # With a decimal comma, a point is a thousands separator, and must fail the plain cast.
        swapped = [text.str.replace_many([",", "."], [".", ","]) for text in texts if self.decimal == "comma"]
        plain = [text.cast(pl.Float64, strict=False) for text in swapped or texts]
        if all(new.null_count() == old.null_count() for new, old in zip(plain, texts, strict=True)):
            return plain
        fractions = {text.name: _parse_split_ratios(text) for text in texts if text.name == "ratio"}
        texts = [_replace_null_markers(_expand_magnitudes(_strip_currency(text))) for text in texts]
        self.decimal = self.decimal or _detect_decimal_mark(parser, texts, self._default_decimal)
        mark = self.decimal or "point"
        numbers = []
        for text in texts:
            digits = text.str.replace_all(r"[^-+0-9eE,]" if mark == "comma" else r"[^-+0-9eE.]", "")
            values = digits.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
            is_invalid = text.is_not_null() & (values.is_null() | ~text.str.contains(_NUMBERS[mark]))
            if (fraction := fractions.get(text.name)) is not None:
                values, is_invalid = fraction.fill_null(values), is_invalid & fraction.is_null()
            reason = "is not a number with a decimal comma" if mark == "comma" else "is not a number"
            parser.reject_rows(is_invalid, text.name, reason)
            numbers.append(values)
        return numbers

    def normalize_times(self, parser: ColumnParser, column: str) -> pl.Series:
        """Return `column` as integer nanoseconds or ISO 8601 text, or unchanged if its type is temporal."""
        values = parser.frame[column]
        if self.epoch == "excel" and not values.dtype.is_temporal():
            return self._parse_excel_dates(parser, column)
        if values.dtype.is_float():
            values = values.fill_nan(None)
            is_integral = (values == values.floor()).all()
            values = values.cast(pl.Int64, strict=False) if is_integral else values.round(6)
        if values.dtype.is_temporal() or values.dtype.is_nested() or values.null_count() == len(values):
            return values
        if values.dtype.is_integer() or str(values.head(1)[0] or 0).isdigit():
            integers = values.cast(pl.Int64, strict=False)
            is_complete = integers.null_count() == values.null_count()
            if is_complete and (ns := self._scale_uniform_epochs(integers)) is not None:
                return ns
        text = values.cast(pl.String)
        if text.str.contains(_ISO).all():
            return _try_parse_dates(text)
        zones = text.str.extract(_ZONE_SUFFIX) if re.search(_ZONE_SUFFIX, text.drop_nulls()[0]) else None
        if zones is not None:
            return self._parse_zoned_times(parser, column, text, zones)
        # Each distinct value is parsed once. An error cites its first row.
        is_first = text.is_first_distinct()
        distinct, first_rows = text.filter(is_first), parser.frame.filter(is_first)
        parsed = self._parse_time_strings(parser.with_frame(first_rows), column, distinct)
        if len(parsed) == len(text):
            return parsed
        return text.replace_strict(distinct, parsed, return_dtype=parsed.dtype)

    def _parse_time_strings(self, parser: ColumnParser, column: str, text: pl.Series) -> pl.Series:
        text = _replace_null_markers(text.str.to_uppercase().str.replace_all(r"\s+", " ").str.strip_chars())
        grouped = text.str.contains(r"^[0-9]{1,3}([., ][0-9]{3}){3,}$").fill_null(False)
        text = text.str.replace_all("[., ]", "").zip_with(grouped, text) if grouped.any() else text
        if self.epoch is None:
            text = text.str.replace(_COMPACT, "$1-$2-$3 $4").str.strip_chars_end()
        is_number = text.str.contains(r"^-?[0-9]+([.,][0-9]*)?$").fill_null(False)
        epochs = self._parse_epochs(parser, column, text.set(~is_number, None))
        if epochs.null_count() == text.null_count():
            return epochs
        iso = self._to_iso(parser, column, text.set(is_number, None))
        return _try_parse_dates(iso.fill_null(epochs.cast(pl.String)))

    def _parse_zoned_times(
        self, parser: ColumnParser, column: str, text: pl.Series, zones: pl.Series
    ) -> pl.Series:
        """Return nanoseconds for times that end in a zone's name, such as US/Eastern."""
        is_unknown = text.is_not_null() & ~zones.is_in(list(available_timezones())).fill_null(False)
        parser.reject_rows(is_unknown, column, "does not end in the name of a time zone, such as US/Eastern")
        local = self._parse_time_strings(parser, column, text.str.replace(_ZONE_SUFFIX, ""))
        ns = pl.Series(column, dtype=pl.Int64).extend_constant(None, len(text))
        for zone in zones.drop_nulls().unique():
            in_zone = parser.with_frame(
                parser.frame.with_columns(pl.when(zones == zone).then(local).alias(column))
            )
            ns = ns.fill_null(in_zone.parse_times(column, Calendar(), zone).ns)
        return ns

    def _parse_excel_dates(self, parser: ColumnParser, column: str) -> pl.Series:
        """Return ISO dates, or times to the second if any serial number has a fraction."""
        days = next(iter(self.normalize_numbers(parser, [column])), None)
        days = parser.parse_floats(column) if days is None else days.fill_nan(None)
        parser.reject_rows(~days.is_between(61, 100_000), column, "is no day of a spreadsheet")
        seconds = ((days - _EXCEL_UNIX_EPOCH_DAY) * 86_400).round().cast(pl.Int64)
        times = (seconds * 1000).cast(pl.Datetime("ms"))
        return times.dt.to_string("%F" if (days == days.floor()).all() else "%FT%T")

    def _scale_uniform_epochs(self, integers: pl.Series) -> pl.Series | None:
        """Return nanoseconds if one unit suits both the minimum and the maximum, else None."""
        integers = integers.replace(0, None) if integers.min() == 0 and self.epoch is None else integers
        low, high = (bound if isinstance(bound, int) else 0 for bound in (integers.min(), integers.max()))
        if self.epoch is not None:
            scale = _UNIT_NS[self.epoch]
            return integers * scale if max(high, -low) <= LATEST // scale else None
        first, last = _PLAUSIBLE_NS
        for scale in _UNIT_NS.values():
            if first <= low * scale and high * scale < last:
                return integers * scale if scale > 1 else integers
        return integers if integers.null_count() == len(integers) else None

    def _parse_epochs(self, parser: ColumnParser, column: str, text: pl.Series) -> pl.Series:
        parts = text.str.extract_groups(r"^(?<whole>-?[0-9]+)[.,]?(?<fraction>[0-9]{0,9})").struct.unnest()
        integers = parts["whole"].cast(pl.Int64, strict=False).fill_null(np.iinfo(np.int64).max).to_numpy()
        if self.epoch is None:
            first, last = _PLAUSIBLE_NS
            masks = [(integers >= first // ns) & (integers < last // ns) for ns in _UNIT_NS.values()]
            scale = np.select(masks, list(_UNIT_NS.values()))
            reason = (
                f"is in no plausible unit (for 1980 to 2100): if it is right, give --epoch {_EPOCH_UNITS}"
            )
        else:
            scale = np.where(np.abs(integers) <= LATEST // _UNIT_NS[self.epoch], _UNIT_NS[self.epoch], 0)
            reason = "is out of range"
        parser.reject_rows(text.is_not_null() & pl.Series(scale == 0), column, reason)
        billionths = parts["fraction"].str.pad_end(9, "0").cast(pl.Int64) * pl.Series(np.sign(integers))
        return (pl.Series(integers * scale) + billionths * pl.Series(scale) // SECOND).alias(column)

    def _to_iso(self, parser: ColumnParser, column: str, text: pl.Series) -> pl.Series:
        parts = text.str.extract_groups(_DATE_TIME_PATTERN).struct.unnest()
        reason = "is not a date or time that can be read, such as 2024-01-31 14:30:00"
        parser.reject_rows(text.is_not_null() & parts["a"].is_null(), column, reason)
        hour = pl.col("hour").cast(pl.Int64)
        hour_24 = hour % 12 + 12 * (pl.col("half") == "PM")
        hour = pl.when(pl.col("half").is_null() | (hour > 12)).then(hour).otherwise(hour_24)
        offset = pl.format("{}{}:{}", "sign", pl.col("hours").str.zfill(2), pl.col("minutes").fill_null("00"))
        time_of_day = pl.format(
            "T{}:{}:{}.{}{}",
            hour.cast(pl.String).str.zfill(2),
            *(pl.col(name).fill_null("00") for name in ("minute", "second", "fraction")),
            pl.coalesce(offset, pl.when(pl.col("utc").is_not_null()).then(pl.lit("Z")), pl.lit("")),
        )
        dates = self._parse_dates(parser, column, parts).cast(pl.String)
        return (dates + parts.select(time_of_day.fill_null("")).to_series()).alias(column)

    def _parse_dates(self, parser: ColumnParser, column: str, parts: pl.DataFrame) -> pl.Series:
        orders = [self.date_order] if self.date_order else get_args(DateOrder.__value__)
        candidates = {order: parts.select(_build_date_expression(order)).to_series() for order in orders}
        min_null_count = min(dates.null_count() for dates in candidates.values())
        best = {order: dates for order, dates in candidates.items() if dates.null_count() == min_null_count}
        (order, dates), *others = best.items()
        suffix = f" in the order {order}" if len(best) < len(candidates) or self.date_order else ""
        parser.reject_rows(parts["a"].is_not_null() & dates.is_null(), column, f"is no date{suffix}")
        for _, other in others:
            reason = f"may be in the order {' or '.join(best)}: give --date-order"
            parser.reject_rows(dates != other, column, reason)
        if not others:
            self.date_order = order
        return dates


def _build_date_expression(order: str) -> pl.Expr:
    """Build a date from the columns a, b and c. A four-digit year or a month name overrides `order`."""

    def parse_date(order: str) -> pl.Expr:
        year, month, day = (pl.col("abc"[order.index(letter)]) for letter in "ymd")
        pivoted = pl.when(year < "50").then(pl.lit("20")).otherwise(pl.lit("19"))
        length = year.str.len_bytes()
        century = pl.when(length == 4).then(pl.lit("")).when(length == 2).then(pivoted)
        month = month.replace({name: str(number) for name, number in _MONTH_NUMBERS.items()})
        return pl.format("{}{}-{}-{}", century, year, month, day).str.to_date("%Y-%m-%d", strict=False)

    return (
        pl.when(pl.col("a").str.contains("^[0-9]{4}$"))
        .then(parse_date("ymd"))
        .when(pl.col("a").str.contains("[A-Z]"))
        .then(parse_date("mdy"))
        .when(pl.col("b").str.contains("[A-Z]"))
        .then(parse_date("dmy"))
        .otherwise(parse_date(order))
    )


def _try_parse_dates(iso: pl.Series) -> pl.Series:
    """Return `iso` as dates if every value is one, so that they are parsed only once."""
    dates = iso.str.to_date("%Y-%m-%d", strict=False) if len(iso[0] or "") == len("2024-01-31") else iso
    return dates if dates.null_count() == iso.null_count() else iso


def _replace_null_markers(text: pl.Series) -> pl.Series:
    return text.set(text.str.to_uppercase().is_in(_NULL_MARKERS).fill_null(False), None)


def _parse_split_ratios(ratios: pl.Series) -> pl.Series:
    """Parse ratios such as 3-for-2. Others are null, as vendors disagree on the direction of 4:1."""
    pattern = r"(?i)^\s*([0-9.]+)[- ]for[- ]([0-9.]+)\s*$"
    new, old = (ratios.str.extract(pattern, side).cast(pl.Float64, strict=False) for side in (1, 2))
    return new / old


def _strip_currency(text: pl.Series) -> pl.Series:
    bare = text.str.strip_chars().str.replace("\u2212", "-", literal=True)
    return bare.str.replace(r"^(-?)[$€£¥]\s?|\s?[$€£¥]$", "$1").str.replace(r"^\((.+)\)$", "-$1")


def _expand_magnitudes(text: pl.Series) -> pl.Series:
    """Write a volume such as 1.25M with an exponent."""
    for suffix, exponent in _MAGNITUDES.items() if text.name.endswith("volume") else ():
        text = text.str.replace(rf"([0-9]) ?{suffix}$", f"${{1}}e{exponent}")
    return text


def _detect_decimal_mark(parser: ColumnParser, texts: list[pl.Series], default: str | None) -> str | None:
    """Return the decimal mark that most values require, or None if no value has a comma."""
    with_commas = [text for text in texts if text.str.contains(",", literal=True).any()]
    if not with_commas:
        return None
    all_values = pl.concat(texts)
    point, comma = (all_values.str.contains(_NUMBERS[mark]) for mark in ("point", "comma"))
    if not (point != comma).any():
        if default is not None:
            return default
        for text in with_commas:
            reason = "may have a decimal comma or a thousands separator: give --decimal comma or point"
            is_ambiguous = text.str.contains(",") & text.str.contains(_NUMBERS["comma"])
            parser.reject_rows(is_ambiguous, text.name, reason)
    return "comma" if (comma & ~point).sum() > (point & ~comma).sum() else "point"
