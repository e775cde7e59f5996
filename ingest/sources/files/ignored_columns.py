"""Reports the columns that an import does not read, and rejects those that it must not ignore."""

import re
from collections.abc import Collection
from contextlib import suppress

import polars as pl

from ingest.sources.files.columns import join_split_columns, select_columns
from ingest.sources.files.databento import validate_price_units
from ingest.sources.files.layout import Layout
from replay.calendars import Calendar
from replay.errors import InputError
from replay.kinds import KINDS
from replay.parsing.column_parser import ColumnParser
from replay.parsing.tables.format_options import FormatOptions
from replay.parsing.tables.formats import FormatNormalizer
from replay.parsing.tables.table import InputTable, normalize_header
from replay.times import MINUTE

_MAX_LISTED_COLUMNS = 20
_MARKET_KINDS = [name for name, kind in KINDS.items() if kind.spec.is_market_data]
_SIZE = "(vol(?!at)|qty|quantity|shares(?!out)|size|amount)"
_EXTRA = "capitalgain|specialdiv"
_SIGNIFICANT_HEADERS = [
    (_MARKET_KINDS, "received", "a receipt time", "rec(ei)?v|receipt|arriv|captur|^local(ts|time)"),
    (["bar"], "dividend", "a dividend", f"^(cash)?div(s|amt|amount)?$|divid(?!.*(yield|date|adj))|{_EXTRA}"),
    (["bar"], "split", "a split", "split(?!.*(date|adj))|bonus"),
    (["bar"], "volume", "a volume", "(?<!implied)vol(?!at)|qty|quantity|shares(?!out)"),
    (["quote"], "bid_size", "a volume", f"bid.*{_SIZE}|{_SIZE}.*bid"),
    (["quote"], "ask_size", "a volume", f"(ask|offer).*{_SIZE}|{_SIZE}.*(ask|offer)"),
]
"""The kinds, a field, its description, and a pattern of the normalized headers that may hold it."""
_ADJUSTMENT_FACTOR = "adj.*factor"
"""Vendors disagree on whether it is cumulative, and on its direction, so it cannot be read as a ratio."""
_MAX_RECEIPT_DELAY_NS = 20 * MINUTE
"""Covers the feeds that are delayed by 15 minutes."""
_COMPARED_ROWS = 100
_TIME_TEXT = re.compile("[0-9]{10}|[0-9] ?[ T][0-9]{1,2}:[0-9]")


def list_ignored_columns(table: InputTable, layout: Layout) -> list[str]:
    used = {*layout.columns.values(), *layout.empty_labels}
    return [label for label in table.headers if label not in used]


def describe_ignored_columns(labels: Collection[str]) -> list[str]:
    """Return the report's note on `labels`, if there are any."""
    listed = ", ".join(label[:60] for label in list(labels)[:_MAX_LISTED_COLUMNS])
    remainder = f" and {excess:,} more" if (excess := len(labels) - _MAX_LISTED_COLUMNS) > 0 else ""
    return [f"ignored columns: {listed}{remainder}"] if labels else []


def validate_ignored_columns(table: InputTable, layout: Layout, preadjusted: bool) -> None:
    """Raise `InputError` if an ignored column with values may be a field that `layout` lacks."""
    validate_price_units(table, layout)
    labels = [
        label
        for label in list_ignored_columns(table, layout)
        if label not in layout.skipped_labels and _is_castable_to_text(table.sample[label].dtype)
    ]
    known = {*layout.columns, *(["dividend", "split"] if preadjusted else [])}
    known |= {"received"} if "available_at" in known else set()
    for label in labels:
        if (advice := _get_advice(table, layout, label, known, preadjusted)) is not None:
            key = _format_column_key(table, label)
            raise InputError(
                f"{table.origin}: the column {label} looks like {advice}, or --columns '-={key}' to ignore it"
            )
    if layout.kind == "bar":
        _validate_single_series(table, layout, labels)


def _is_castable_to_text(dtype: pl.DataType) -> bool:
    return not dtype.is_nested() and dtype not in (pl.Duration, pl.Binary, pl.Object)


def _get_advice(
    table: InputTable, layout: Layout, label: str, known: Collection[str], preadjusted: bool
) -> str | None:
    """Return what the ignored column `label` may hold and how to import it, or None if it is irrelevant."""
    header = normalize_header(label)

    def has_values() -> bool:
        return table.sample[label].cast(pl.String).str.contains("[1-9]").any()

    for kinds, field, description, pattern in _SIGNIFICANT_HEADERS:
        if layout.kind in kinds and field not in known:
            is_match = re.search(pattern, header) and has_values()
            if is_match or (field == "received" and _is_receipt_time(table, layout, label)):
                key = _format_column_key(table, label)
                return f"{description}: give --columns '{field}={key}' to read it"
    if layout.kind != "bar" or preadjusted:
        return None
    if re.search(_EXTRA, header) and has_values():
        return f"a second dividend: add it to the column {layout.columns['dividend']} unless that includes it"
    if "split" not in known and re.search(_ADJUSTMENT_FACTOR, header) and has_values():
        return "an adjustment factor, which is not read: give --preadjusted if the prices include it"
    return None


def _is_receipt_time(table: InputTable, layout: Layout, label: str) -> bool:
    """Return whether the ticks' column `label` holds times that are shortly after `ts`, under any header."""
    if KINDS[layout.kind or ""].spec.ts_type != "tick" or "ts" not in layout.columns:
        return False
    if not any(
        _TIME_TEXT.search(str(cell)) for cell in table.sample[label].head(_COMPARED_ROWS).drop_nulls()
    ):
        return False
    head = table.sample.head(_COMPARED_ROWS)
    with suppress(InputError):
        frame = join_split_columns(select_columns(layout, head)).with_columns(received=head[label])
        parser, formats = ColumnParser(frame, table.origin), FormatNormalizer(FormatOptions())
        names = ("ts", "received")
        parser = parser.with_frame(
            frame.with_columns(formats.normalize_times(parser, name) for name in names)
        )
        ts, received = (parser.parse_times(name, Calendar(), "UTC").ns for name in names)
        return 2 * int((received - ts).is_between(1, _MAX_RECEIPT_DELAY_NS).sum()) > len(head)
    return False


def _validate_single_series(table: InputTable, layout: Layout, labels: list[str]) -> None:
    """Raise `InputError` if two bars of one symbol and time differ in a text column among `labels`."""
    key_fields = "instrument suffix timeframe ts time close_time available_at received announced"
    key = list({layout.columns[name] for name in key_fields.split() if name in layout.columns})
    sample, close = table.sample, layout.columns.get("close")
    texts = [label for label in labels if sample[label].dtype in (pl.String, pl.Categorical)]
    texts = [label for label in texts if re.match(r"\s*[^\W\d]", sample[label][0] or "")]
    texts = [label for label in texts if sample[label].n_unique() > 1]
    if not texts or close is None or any(sample[label].dtype.is_nested() for label in (*key, close)):
        return
    repeats = sample.filter(pl.col(close).n_unique().over(key) > 1)
    for label in texts if len(repeats) else ():
        if len(
            values := repeats.filter(pl.col(label).n_unique().over(key) > 1)[label].unique(
                maintain_order=True
            )
        ):
            raise InputError(
                f"{table.origin} has several bars of one symbol and time, which differ in the column {label} "
                f"({', '.join(map(str, values.head(3)))[:60]}): "
                f"give --columns 'suffix={_format_column_key(table, label)}' to add it to the symbol"
            )


def _format_column_key(table: InputTable, label: str) -> str:
    """Return `label`, or its position if it has a character that a quoted `--columns` pair cannot hold."""
    return str(list(table.headers).index(label) + 1) if re.search("[,=']", label) else label
