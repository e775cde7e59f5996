"""Detects the files of Tardis.dev whose columns are not enough for `infer_named_layout`."""

from collections.abc import Iterator

import polars as pl

from ingest.sources.files.books import build_snapshots, map_level_columns
from ingest.sources.files.layout import KindFrame, Layout
from replay.parsing.column_parser import ColumnParser
from replay.parsing.tables.table import InputTable

_COMMON = {"instrument": "symbol", "ts": "timestamp", "received": "localtimestamp"}
_QUOTE = {"bid": "bidprice", "ask": "askprice", "bid_size": "bidamount", "ask_size": "askamount"}
_TICKER = {"price": "markprice", "index_price": "indexprice", "quantity": "openinterest"}
"""Its funding rates are estimates for the next settlement, so they are no `funding` events."""


def detect_tardis_layout(table: InputTable) -> Layout | None:
    labels = table.labels

    def map_columns(keys: dict[str, str]) -> dict[str, str] | None:
        keys = _COMMON | keys
        return (
            {name: labels[key] for name, key in keys.items()} if labels.keys() >= {*keys.values()} else None
        )

    def convert_tickers(frame: pl.DataFrame) -> Iterator[KindFrame]:
        yield "mark_price", frame.drop_nulls("price")
        yield "open_interest", frame.drop_nulls("quantity")

    def convert_snapshots(frame: pl.DataFrame) -> Iterator[KindFrame]:
        yield "book", build_snapshots(ColumnParser(frame, table.origin, levels))

    if (common := map_columns({})) is None:
        return None
    if columns := map_columns(_QUOTE):
        return Layout("Tardis quotes", "quote", columns)
    if columns := map_columns(_TICKER):
        name, others = "Tardis derivative tickers", ("open_interest",)
        return Layout(name, "mark_price", columns, convert=convert_tickers, other_kinds=others)
    if levels := map_level_columns(table, "{side}s[{level}].price", "{side}s[{level}].amount"):
        return Layout("Tardis book snapshots", "book", common | levels, convert=convert_snapshots)
    return None
