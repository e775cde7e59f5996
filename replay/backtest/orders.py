"""Reads and validates a backtest's orders."""

import os
from collections.abc import Sequence
from typing import Any

import polars as pl

from replay.backtest.order_columns import apply_extra_columns
from replay.backtest.order_times import DayBoundary, parse_order_times
from replay.backtest.rules import MAX_AMOUNT
from replay.calendars import CalendarResolver
from replay.errors import InputError
from replay.parsing.column_parser import ColumnParser
from replay.parsing.frames import to_polars_frame
from replay.parsing.tables.format_options import FormatOptions
lazy from replay.parsing.tables.reader import read_table

MAX_ORDERS = 20_000_000
_AMOUNTS = ("quantity", "weight")
_COLUMNS = ("time", "instrument", *_AMOUNTS)


def parse_orders(
    orders: Any,
    get_calendar: CalendarResolver,
    tz: str | None = None,
    dates_at: DayBoundary | None = None,
    format_options: FormatOptions | None = None,
) -> pl.DataFrame:
    """Return `time` in nanoseconds, `instrument`, and `quantity` or `weight`, stably sorted by time."""
    if isinstance(orders, str | os.PathLike):
        parser = read_table(orders, format_options, times=["time"], numbers=_AMOUNTS, texts=["instrument"])
    else:
        parser = _open_frame(orders)
    if len(parser.frame) > MAX_ORDERS:
        raise InputError(f"there are {len(parser.frame):,} orders, and the limit is {MAX_ORDERS:,}")
    amount = _find_amount_column([name for name in parser.frame.columns if name != "line"])
    required, schema = ("time", "instrument", amount), parser.frame.schema
    text_columns = [parser.parse_strings(name) for name in ("time", amount) if schema[name] == pl.String]
    if schema["instrument"] == pl.String:
        text_columns.append(parser.parse_categories("instrument")[0])
    # `with_columns` would copy a frame that has several chunks.
    parser = parser.with_frame(
        pl.DataFrame(parser.frame.to_dict() | {each.name: each for each in text_columns})
    )
    if all(parser.frame[name].has_nulls() for name in required):
        parser = parser.with_frame(parser.frame.remove(pl.all_horizontal(pl.col(required).is_null())))

    instruments = parser.frame["instrument"]
    if not isinstance(instruments.dtype, pl.String | pl.Categorical | pl.Enum) and len(instruments):
        raise InputError(f"instruments are text such as XNAS:AAPL, not {instruments.dtype}")
    parser.reject_nulls(instruments.is_null(), "instrument")
    amounts = parser.parse_floats(amount)
    is_invalid = (amounts.abs() > MAX_AMOUNT).fill_null(True)
    parser.reject_rows(is_invalid, amount, "is not a number such as -1234.5, within ±1e18")
    amounts = apply_extra_columns(parser, amounts)
    times = parse_order_times(parser, get_calendar, tz, dates_at)
    frame = pl.DataFrame([times, instruments.cast(pl.String), amounts])
    if amount == "weight":
        is_repeated = frame.select(~pl.struct("time", "instrument").is_first_distinct()).to_series()
        parser.reject_rows(is_repeated, "instrument", "has a second weight at the same time")
    return frame if times.is_sorted() else frame.sort("time", maintain_order=True)


def _find_amount_column(columns: Sequence[str]) -> str:
    required = ["time", "instrument", *(name for name in _AMOUNTS if name in columns)]
    if len(required) != 3 or any(columns.count(name) != 1 for name in required):
        raise InputError(
            "orders have the columns time,instrument,quantity or time,instrument,weight, "
            f"not {','.join(columns)[:200]!r}"
        )
    return required[-1]


def _open_frame(orders: Any) -> ColumnParser:
    frame = to_polars_frame(orders, "orders that are not a file")
    names = [key if (key := name.strip().lower()) in _COLUMNS else name for name in frame.columns]
    _find_amount_column(names)
    frame = frame.rename(dict(zip(frame.columns, names, strict=True))).drop("line", strict=False)
    return ColumnParser(frame.with_row_index("line", 1), "the orders", row_label="row")
