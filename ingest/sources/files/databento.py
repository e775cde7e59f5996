"""Detects Databento's files: CSV, JSON, and DBN, which `InputFile.open` presents as CSV."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from ingest.sources.files.adjusted import PRICES
from ingest.sources.files.books import build_snapshots, map_level_columns
from ingest.sources.files.layout import KindFrame, Layout
from replay.calendars import Calendar
from replay.errors import InputError
from replay.parsing.column_parser import ColumnParser
from replay.parsing.tables.table import InputTable
from replay.times import DAY

MERGED = "bars merged from several publishers, with the open and close of the largest"


class _Schema(NamedTuple):
    name: str
    kind: str
    columns: dict[str, str]
    timeframe: str | None = None


_BAR = {"ts": "ts_event", "volume": "volume", **{name: name for name in PRICES}}
_TRADE = {"ts": "ts_event", "received": "ts_recv", "price": "price", "size": "size", "side": "side"}
_TRADE_OR_UPDATE = _TRADE | {"record_action": "action"}
_TOP = {"bid": "bid_px_00", "ask": "ask_px_00", "bid_size": "bid_sz_00", "ask_size": "ask_sz_00"}
# In a sampled quote, `ts_event` is the time of the last trade.
_SAMPLED = _Schema("bbo", "quote", _TOP | {"ts": "ts_recv"})
_SCHEMAS = {
    "0": _Schema("trades", "trade", _TRADE),
    "1": _Schema("mbp-1 or tbbo", "quote", _TRADE_OR_UPDATE | _TOP),
    "10": _Schema("mbp-10", "book", _TRADE_OR_UPDATE),
    "32": _Schema("ohlcv-1s", "bar", _BAR, "1s"),
    "33": _Schema("ohlcv-1m", "bar", _BAR, "1m"),
    "34": _Schema("ohlcv-1h", "bar", _BAR, "1h"),
    "35": _Schema("ohlcv-1d", "bar", _BAR, "1d"),
    "36": _Schema("ohlcv-eod", "bar", _BAR, "1d"),
    "177": _Schema("cmbp-1", "quote", _TRADE_OR_UPDATE | _TOP),
    "194": _Schema("tcbbo", "quote", _TRADE_OR_UPDATE | _TOP),
    **dict.fromkeys(["192", "193", "195", "196"], _SAMPLED),
}
"""By `rtype`."""
_PRICE_FIELD = re.compile(r"open|high|low|close|price|bid|ask|(bid|ask)_prices\.[0-9]+")
_UNDEFINED_PRICE = float(np.iinfo(np.int64).max)
_SIDES = {"A": "sell", "N": None}
"""B, the bid side, is already normalized to buy."""
_HEADER_KEYS = ("ts_event", "rtype", "publisher_id", "instrument_id")
_LEVEL_KEYS = ("bid_px", "ask_px", "bid_sz", "ask_sz")


def flatten_databento_json(table: InputTable) -> InputTable | None:
    """Return `table` with the nested `hd` and `levels` as the columns of a CSV file, or None."""
    if table.sample.schema.get("hd") != pl.String or '"rtype"' not in (table.sample["hd"][0] or ""):
        return None
    has_levels = table.sample.schema.get("levels") == pl.String
    level_count = min((table.sample["levels"][0] or "").count("bid_px"), 10) if has_levels else 0
    pattern = r'"{}":\s*"?([^",}}]*)'
    columns = {key: pl.col("hd").str.extract(pattern.format(key)) for key in _HEADER_KEYS}
    for level in range(level_count):
        text = pl.col("levels").str.split("}").list.get(level, null_on_oob=True)
        columns |= {
            f"{key}_{level:02}": text.str.extract(pattern.format(key)).replace("null", None)
            for key in _LEVEL_KEYS
        }
    headers = {label: label for label in (*table.headers, *columns) if label not in ("hd", "levels")}
    return replace(
        table,
        headers=headers,
        unused=set(),
        iter_chunks=lambda: (chunk.with_columns(**columns) for chunk in table.iter_chunks()),
    )


def _is_databento(table: InputTable) -> bool:
    return {"rtype", "publisher_id"} <= table.headers.keys()


def validate_price_units(table: InputTable, layout: Layout) -> None:
    """Raise `InputError` if the user's `layout` would take Databento's integers of 1e-9 for prices."""
    if _is_databento(table) and _is_fixed_point(table, layout.columns):
        advice = "leave out --columns, or export it with pretty_px"
        raise InputError(f"{table.origin} holds Databento's prices in units of 1e-9: {advice}")


def detect_databento_layout(table: InputTable, counts: Counter[str]) -> Layout | None:
    if not _is_databento(table):
        return None
    rtype = str(table.sample["rtype"][0])
    if (schema := _SCHEMAS.get(rtype)) is None:
        names = ", ".join(dict.fromkeys(schema.name for schema in _SCHEMAS.values()))
        raise InputError(
            f"{table.origin} holds Databento records of rtype {rtype[:20]}; those read are {names}"
        )
    columns = schema.columns | {"rtype": "rtype", "publisher": "publisher_id"}
    if not set(columns.values()) <= table.headers.keys():
        return None
    if schema.kind == "book":
        columns |= map_level_columns(table, "{side}_px_{level:02}", "{side}_sz_{level:02}")
    if "symbol" in table.headers:
        columns["instrument"] = "symbol"
    elif "instrument_id" in table.headers:
        columns["instrument_id"] = "instrument_id"

    price_fields = list(filter(_PRICE_FIELD.fullmatch, columns))
    converter = _Converter(
        table.origin, columns, rtype, price_fields, _is_fixed_point(table, columns), counts
    )
    layout = Layout(f"Databento {schema.name}", schema.kind, columns, convert=converter.convert_frame)
    layout.other_kinds = ("trade",) if "record_action" in columns else ()
    if schema.timeframe:
        layout.constants["timeframe"], layout.batch_key = schema.timeframe, "ts"
    return layout


@dataclass
class _Converter:
    origin: str
    columns: dict[str, str]
    rtype: str
    price_fields: list[str]
    is_fixed_point: bool
    counts: Counter[str]
    _first_values: dict[str, str] = field(default_factory=dict)

    def convert_frame(self, frame: pl.DataFrame) -> Iterator[KindFrame]:
        schema, parser = _SCHEMAS[self.rtype], ColumnParser(frame, self.origin, self.columns)
        parser.reject_rows(
            frame["rtype"].cast(pl.String) != self.rtype, "rtype", "is not that of the first row"
        )
        if "instrument_id" in frame:
            self._validate_constant(
                parser,
                "instrument_id",
                "is a second instrument: import the DBN file, or one made with map_symbols",
            )
        frame = frame.with_columns(
            self._scale_prices(parser.parse_floats(name)) for name in self.price_fields
        )
        parser = parser.with_frame(frame)
        if "side" in frame:
            trades = frame.filter(record_action="T") if "record_action" in frame else frame
            yield "trade", trades.with_columns(pl.col("side").cast(pl.String).replace(_SIDES))
        if schema.kind == "quote":
            sizes = [pl.when(pl.col(side).is_not_null()).then(f"{side}_size") for side in ("bid", "ask")]
            yield "quote", frame.with_columns(*sizes, exchange=pl.col("publisher").cast(pl.String))
        elif schema.kind == "book":
            self._validate_constant(
                parser, "publisher", "is a second publisher, with a book of its own: request one at a time"
            )
            yield "book", build_snapshots(parser)
        elif schema.timeframe == "1d":
            # Daily bars span UTC days, so they include prices from after a stock's session.
            ends = parser.parse_times("ts", Calendar(), "UTC").ns + DAY
            yield "bar", self._merge_publishers(frame.with_columns(available_at=ends))
        elif schema.kind == "bar":
            yield "bar", self._merge_publishers(frame)

    def _validate_constant(self, parser: ColumnParser, column: str, reason: str) -> None:
        values = parser.frame[column].cast(pl.String)
        if len(others := values.filter(values != self._first_values.setdefault(column, values[0]))):
            parser.reject_column(column, f"{others[0][:20]} {reason}")

    def _scale_prices(self, prices: pl.Series) -> pl.Series:
        values = prices.to_numpy()
        is_undefined = (values == _UNDEFINED_PRICE) | (np.abs(values - _UNDEFINED_PRICE / 1e9) < 1e-3)
        # Polars would multiply by the inverse, which changes the last bit of some prices.
        values = np.where(is_undefined, np.nan, values / 1e9 if self.is_fixed_point else values)
        return pl.Series(prices.name, values, nan_to_null=True)

    def _merge_publishers(self, bars: pl.DataFrame) -> pl.DataFrame:
        """Return one bar for each instrument and time. No file says which publisher traded first or last."""
        if bars["publisher"].n_unique() == 1:
            return bars
        key = [name for name in ("instrument", "ts") if name in bars]
        bars = bars.unique(bars.drop("line").columns, keep="first", maintain_order=True)
        bars = bars.sort(pl.col("close").is_not_null(), "volume", descending=True, maintain_order=True)
        totals = [pl.max("high"), pl.min("low"), pl.sum("volume"), pl.col("publisher").n_unique()]
        merged = bars.group_by(key).agg(
            *totals, pl.exclude(*key, "high", "low", "volume", "publisher").first()
        )
        self.counts[MERGED] += int((merged["publisher"] > 1).sum())
        return merged.sort("line")


def _is_fixed_point(table: InputTable, columns: dict[str, str]) -> bool:
    """Return whether the prices are in units of 1e-9. Whole prices of up to 6 digits may lack a point too."""
    labels = [label for name, label in columns.items() if _PRICE_FIELD.fullmatch(name)]
    if not labels:
        return False
    prices = pl.concat(table.sample[label].head(10_000).cast(pl.String) for label in labels)
    are_large = prices.str.contains("[0-9]{7}").any() or prices.str.contains("^-?([0-9]{3}000|0)$").all()
    return are_large and prices.str.contains("^-?[0-9]+$").all()
