"""Builds book updates from the two shapes that files have: a column for each level, or a row for each."""

from itertools import count, takewhile

import polars as pl

from ingest.sources.files.layout import Layout
from replay.calendars import Calendar
from replay.errors import InputError
from replay.parsing.column_parser import ColumnParser
from replay.parsing.tables.table import InputTable, normalize_header

_LIST_FIELDS = {
    "bid_prices": ("bid", "price"),
    "bid_sizes": ("bid", "size"),
    "ask_prices": ("ask", "price"),
    "ask_sizes": ("ask", "size"),
}
_SIDES = {"bid": "bid", "buy": "bid", "ask": "ask", "sell": "ask"}


def map_level_columns(table: InputTable, price_header: str, size_header: str) -> dict[str, str]:
    """Return `Layout.columns` such as `bid_prices.0`. The headers are templates of `side` and `level`."""
    columns, labels = dict[str, str](), table.labels
    for name, (side, value) in _LIST_FIELDS.items():
        template = price_header if value == "price" else size_header
        keys = (normalize_header(template.format(side=side, level=level)) for level in count())
        present = takewhile(labels.__contains__, keys)
        columns |= {f"{name}.{level}": labels[key] for level, key in enumerate(present)}
    if len({sum(name.startswith(field) for name in columns) for field in _LIST_FIELDS}) > 1:
        raise InputError(f"{table.origin} lacks a column: each level needs a bid, an ask and their sizes")
    return columns


def is_level_field(name: str) -> bool:
    """Return whether `name` is a key of `map_level_columns`."""
    field, _, level = name.partition(".")
    return field in _LIST_FIELDS and level.isdigit()


def build_snapshots(parser: ColumnParser) -> pl.DataFrame:
    """Return a snapshot for each row with the columns of `map_level_columns`. An empty level is left out."""
    levels = list(filter(is_level_field, parser.frame.columns))
    frame = parser.frame.with_columns(map(parser.parse_floats, levels))
    lists: dict[str, pl.Expr] = {}
    for side in ("bid", "ask"):
        prices, sizes = (
            [name for name in levels if name.startswith(f"{side}_{part}")] for part in ("prices", "sizes")
        )
        for price, size in zip(prices, sizes, strict=True):
            parser.reject_rows(frame[size] < 0, size, "is a negative size")
            parser.reject_nulls(frame[price].is_not_null() & frame[size].is_null(), size)
            parser.reject_nulls(frame[price].is_null() & (frame[size] > 0), price)
        given_sizes = [
            pl.when(pl.col(price).is_not_null()).then(size) for price, size in zip(prices, sizes, strict=True)
        ]
        lists |= {f"{side}_prices": pl.concat_list(prices), f"{side}_sizes": pl.concat_list(given_sizes)}
    columns = {name: values.list.drop_nulls() for name, values in lists.items()}
    return frame.with_columns(**columns, is_snapshot=True).drop(levels)


def configure_level_rows(layout: Layout, origin: str) -> None:
    """Make `layout` join consecutive rows of `side`, `price` and `size` into one event for each message."""
    layout.batch_key = "received" if "received" in layout.columns else "ts"
    layout.convert = lambda frame: [("book", _group_levels(ColumnParser(frame, origin, layout.columns)))]


def _group_levels(parser: ColumnParser) -> pl.DataFrame:
    frame, snapshots = parser.frame, parser.parse_booleans("is_snapshot")
    prices, sizes = parser.parse_floats("price"), parser.parse_floats("size")
    sides = parser.parse_strings("side").str.to_lowercase().replace_strict(_SIDES, default=None)
    parser.reject_rows(sides.is_null(), "side", "is neither bid nor ask")
    parser.reject_rows(sizes < 0, "size", "is a negative size")
    for column in (prices, sizes, snapshots):
        parser.reject_nulls(column.is_null(), column.name)
    # The exchange's times may differ within one message, and the latest one dates it.
    order = parser.parse_times("ts", Calendar(), "UTC").ns
    keys = [
        "received" if "received" in frame else "ts",
        "is_snapshot",
        *({"instrument", "sequence"} & {*frame.columns}),
    ]
    frame = frame.with_columns(prices, sizes, sides, snapshots, _order=order)
    frame = frame.with_columns(_message=pl.struct(keys).rle_id())
    lists = {
        name: pl.col(value).filter(pl.col("side") == side) for name, (side, value) in _LIST_FIELDS.items()
    }
    others = pl.exclude("ts", "side", "price", "size", "_order", "_message").first()
    return frame.group_by("_message", maintain_order=True).agg(others, pl.col("ts").max_by("_order"), **lists)
