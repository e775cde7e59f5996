"""Detects the layouts of Binance's archive and Polygon's flat files."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from ingest.delivery import Options
from ingest.reconcile import aggregated_trades
from ingest.sources.files.layout import KindFrame, Layout
from ingest.sources.files.polygon import detect_polygon_layout
from replay.calendars import Calendar
from replay.errors import InputError
from replay.parsing.column_parser import ColumnParser
from replay.parsing.tables.table import InputTable, normalize_header
from replay.timeframes import parse_timeframe
from replay.times import DAY, MINUTE

NO_OPEN_INTEREST = "rows without open interest skipped"

_BINANCE_NAME = re.compile(
    r"(?P<symbol>[^-\s]+)-(?P<type>[0-9]+(?:mo|[smhdw])|fundingRate|trades|aggTrades|bookTicker|metrics)"
    r"-[0-9]{4}-[0-9]{2}"
)
_KLINES = (
    "open_time=ts open=open high=high low=low close=close volume=volume close_time quote_volume=quote_volume "
    "count=trades taker_buy_volume taker_buy_quote_volume ignore"
)
# Each column's header in the archive, and the field that it holds. Spot trades have one more, unused.
_BINANCE = {
    "klines": ("bar", _KLINES),
    "fundingRate": ("funding", "calc_time=ts funding_interval_hours=interval last_funding_rate=rate"),
    "trades": ("trade", "id=trade_id price=price qty=size quote_qty time=ts is_buyer_maker=buyer_is_maker"),
    "aggTrades": (
        "trade",
        "agg_trade_id=trade_id price=price quantity=size first_trade_id last_trade_id transact_time=ts "
        "is_buyer_maker=buyer_is_maker",
    ),
    "bookTicker": (
        "quote",
        "update_id=ordinal best_bid_price=bid best_bid_qty=bid_size best_ask_price=ask best_ask_qty=ask_size "
        "transaction_time=ts event_time=received",
    ),
    "metrics": (
        "open_interest",
        "create_time=ts symbol=instrument sum_open_interest=quantity sum_open_interest_value=value "
        "count_toptrader_long_short_ratio sum_toptrader_long_short_ratio count_long_short_ratio "
        "sum_taker_long_short_vol_ratio",
    ),
}
_BINANCE_COLUMNS = {
    file_type: [
        (normalize_header(key), field) for key, _, field in (one.partition("=") for one in spec.split())
    ]
    for file_type, (_, spec) in _BINANCE.items()
}
_METRICS_PERIOD_NS = 5 * MINUTE
_COIN_MARGINED = re.compile(r".+USD_(PERP|[0-9]{6})")


def detect_vendor_layout(table: InputTable, options: Options, counts: Counter[str]) -> Layout | None:
    """Return the layout of the vendor whose format `table` has, or None."""
    return _detect_binance_layout(table, options, counts) or detect_polygon_layout(table, options, counts)


def _detect_binance_layout(table: InputTable, options: Options, counts: Counter[str]) -> Layout | None:
    name_match = _BINANCE_NAME.match(table.file.name)
    named_type = name_match and (name_match["type"] if name_match["type"] in _BINANCE else "klines")
    labels = table.labels
    for file_type, (kind, _) in _BINANCE.items():
        positions = _BINANCE_COLUMNS[file_type]
        if table.has_header:
            columns = {field: labels.get(key, "") for key, field in positions if field}
            is_match = all(columns.values()) and (kind != "bar" or "takerbuyvolume" in labels)
        else:
            pairs = zip(table.headers, positions, strict=False)
            columns = {field: label for label, (_, field) in pairs if field}
            has_type = file_type == named_type if name_match else kind == "bar" and _has_close_times(table)
            is_match = has_type and len(positions) <= len(table.headers) <= len(positions) + 2
        if is_match:
            break
    else:
        return None

    if options.venue is None and options.instrument is None:
        raise InputError(
            f"{table.origin} does not say which of Binance's markets it is from: "
            "give --venue BINANCE (spot), BINANCEUSDM or BINANCECOINM"
        )
    layout = Layout(f"Binance {file_type}", kind, columns, "binance")
    if name_match:
        if "instrument" not in columns:
            layout.constants["instrument"] = name_match["symbol"]
        if kind == "bar" and named_type == "klines":
            layout.constants["timeframe"] = parse_timeframe(name_match["type"]).name
    symbol = name_match["symbol"] if name_match else options.instrument or ""
    if _COIN_MARGINED.fullmatch(symbol) and kind in ("bar", "open_interest"):
        # Quantities count contracts, and this column is in coins instead of the quote currency.
        del columns["quote_volume" if kind == "bar" else "value"]

    def convert_trades(frame: pl.DataFrame) -> Iterator[KindFrame]:
        is_sale = ColumnParser(frame, table.origin, columns).parse_booleans("buyer_is_maker")
        if file_type == "aggTrades":
            trade_id = aggregated_trades.PREFIX + pl.col("trade_id").cast(pl.String).str.strip_chars()
            frame = frame.with_columns(trade_id=trade_id, conditions=pl.lit(aggregated_trades.CONDITION))
        yield kind, frame.with_columns(side=pl.Series(["buy", "sell"]).gather(is_sale.cast(pl.UInt32)))

    def convert_metrics(frame: pl.DataFrame) -> Iterator[KindFrame]:
        parser = ColumnParser(frame, table.origin, columns)
        times, is_blank = (
            parser.parse_times("ts", Calendar(), "UTC"),
            parser.parse_floats("quantity").is_null(),
        )
        counts[NO_OPEN_INTEREST] += int(is_blank.sum())
        # `create_time` is the period's start. Early files have one figure a day, and some repeat each row.
        period_ns = pl.when(times.is_date).then(pl.lit(DAY, pl.Int64)).otherwise(_METRICS_PERIOD_NS)
        frame = frame.with_columns(ts=times.ns, available_at=pl.lit(times.ns) + period_ns, ordinal=0)
        yield kind, frame.filter(~is_blank)

    def convert_mark_prices(frame: pl.DataFrame) -> Iterator[KindFrame]:
        opens = ColumnParser(frame, table.origin, columns).parse_times("ts", Calendar(), "UTC").ns
        closes = Calendar().compute_close(opens.fill_null(0).to_numpy(), timeframe)
        ts = pl.when(opens.is_not_null()).then(pl.Series(closes))
        yield "mark_price", frame.drop("timeframe", strict=False).with_columns(ts=ts, ordinal=0)

    layout.convert = {"trade": convert_trades, "open_interest": convert_metrics}.get(kind)
    # Mark price klines have the name and the columns of other klines, and differ only in their directory.
    if "markPriceKlines" in table.origin and "timeframe" in layout.constants:
        timeframe = parse_timeframe(layout.constants["timeframe"])
        columns = {"ts": columns["ts"], "price": columns["close"]}
        layout = replace(layout, name="Binance markPriceKlines", kind="mark_price", columns=columns)
        layout.convert = convert_mark_prices
    return layout


def _has_close_times(table: InputTable) -> bool:
    """Return whether column 7 holds a kline's close time, which identifies a renamed file."""
    return "7" in table.sample and bool(re.fullmatch("[0-9]{10,13}999", table.sample["7"][0] or ""))
