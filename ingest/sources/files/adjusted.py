"""Extracts splits and dividends from bar files, and undoes or rejects vendors' price adjustments."""

import re
from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from ingest.sources.files.layout import KindFrame, Layout
from replay.errors import InputError
from replay.parsing.column_parser import ColumnParser
from replay.parsing.tables.table import InputTable, normalize_header

PRICES = ("open", "high", "low", "close")

_YAHOO_HEADERS = {*PRICES, "adjclose", "volume"}
_YAHOO_RELATIVE_ERROR = 2e-7
_NASDAQ_HEADERS = {"date", "closelast", "volume", "open", "high", "low"}
_STOOQ_HEADERS = {*PRICES, "ticker", "per", "date", "time", "vol", "openint"}
_STOOQ_MARKET = r"\.(US|UK|DE|JP|HK|HU)$"
"""The suffix of Stooq's stock symbols. Its currencies and indices have none, and no adjustments."""
_STOOQ_FILE = re.compile(r"\.(us|uk|de|jp|hk|hu)\.txt|_(us|uk|de|jp|hk|hu)_[dwm]\.csv")
_STOOQ_PERIODS = {"D": "1d", "60": "1h", "5": "5m"}


def _build_adjusted_error(table: InputTable, reason: str) -> InputError:
    return InputError(
        f"{table.origin} {reason}, which leaks the future and cannot be undone; export "
        "history(auto_adjust=False) instead, or give --preadjusted to store the prices as they are"
    )


def _is_index_name(row: Sequence[str | None]) -> bool:
    """Return whether `row` is the one in which pandas names the index, below several header rows."""
    return normalize_header(row[0] or "") in ("date", "datetime") and not any(row[1:])


def unpack_yfinance(table: InputTable, preadjusted: bool) -> InputTable | None:
    """Unpivot a yfinance download (a column per ticker and price) to a row per bar, or return None."""
    index, *labels = table.headers
    if not table.is_delimited or normalize_header(table.headers[index]) not in ("price", ""):
        return None
    # The row of tickers follows the header, or precedes it in a download grouped by ticker.
    head = table.sample.drop("line").head(2).rows()
    is_grouped = bool(table.titles) and (
        _is_index_name(head[0]) or normalize_header(table.titles[-1][0]) == "ticker"
    )
    first_cell, *symbols = table.titles[-1] if is_grouped else head[0]
    # Older versions of yfinance leave both header rows unnamed.
    is_unnamed = not first_cell and any(symbols) and any(map(_is_index_name, head))
    if not is_unnamed and normalize_header(first_cell or "") != "ticker":
        return None
    header_line = 0 if is_grouped else table.sample["line"][0]
    tickers: dict[str, dict[str, str]] = {}
    for label, symbol in zip(labels, symbols, strict=False):
        if table.headers[label]:
            tickers.setdefault(symbol, {})[table.headers[label]] = label
    names = list(next(iter(tickers.values()), {}))
    if not preadjusted and "Stock Splits" not in names:
        reason = "is a yfinance download, adjusted for splits that it does not list"
        raise _build_adjusted_error(table, reason)

    def iter_chunks() -> Iterator[pl.DataFrame]:
        is_header = pl.col(index).str.contains(r"(?i)^\s*(ticker|date|datetime)\s*$").fill_null(False)
        for chunk in table.iter_chunks():
            rows = chunk.filter(~is_header, pl.col("line") != header_line)
            frames = [
                rows.select("line", Date=index, Ticker=pl.lit(ticker, pl.String), **columns)
                for ticker, columns in tickers.items()
            ]
            yield pl.concat(frames, how="diagonal")

    headers = {name: name for name in ("Date", "Ticker", *names)}
    description = f"{table.format}, as yfinance downloads it"
    return InputTable(table.file, description, headers, iter_chunks, is_delimited=True)


def attach_actions(
    layout: Layout, table: InputTable, preadjusted: bool, frames: Iterable[pl.DataFrame]
) -> None:
    """Make `layout` emit the actions in a bar file, and undo Yahoo's split adjustment.

    `frames` lazily yields the whole file, and is consumed only if the adjustment must be undone.
    """
    keys = set(table.labels)
    if "adjclose" in keys and not table.sample[table.labels["adjclose"]].count():
        keys.remove("adjclose")
    symbol = table.sample[layout.columns["instrument"]][0] if "instrument" in layout.columns else None
    has_stooq_rows = keys == _STOOQ_HEADERS and re.search(_STOOQ_MARKET, str(symbol))
    if has_stooq_rows:
        _configure_stooq_layout(layout, table)
    if preadjusted:
        # A backtest would apply the actions a second time.
        layout.columns.pop("dividend", None)
        layout.columns.pop("split", None)
        return
    if keys == _NASDAQ_HEADERS or has_stooq_rows or _STOOQ_FILE.search(table.file.name):
        vendor = "Nasdaq.com" if keys == _NASDAQ_HEADERS else "Stooq"
        raise InputError(
            f"{table.origin} is in {vendor}'s format, so is adjusted for splits that it does not list: "
            "give --preadjusted to store the prices as they are"
        )
    is_history = "stocksplits" in keys and "split" in layout.columns
    if not is_history and keys - {"date", "datetime", "ticker", "symbol", ""} == _YAHOO_HEADERS:
        reason = "has Yahoo's columns, so is adjusted for splits that it does not list"
        raise _build_adjusted_error(table, reason)
    adjusted_close = table.labels["adjclose"] if keys > _YAHOO_HEADERS and "adjopen" not in keys else None
    is_unresolved = "split" not in layout.columns and adjusted_close not in layout.skipped_labels
    if adjusted_close == "Adj Close" and is_unresolved:
        raise InputError(
            f"{table.origin} has Yahoo's column Adj Close, so may be adjusted for splits that it does not "
            "list: give --preadjusted to store the prices as they are, "
            "or --columns '-=Adj Close' if they are raw"
        )
    if not layout.columns.keys() & {"dividend", "split"} or "ts" not in layout.columns:
        return

    def extract_actions(frame: pl.DataFrame) -> pl.DataFrame:
        return _extract_actions(ColumnParser(frame, table.origin, layout.columns))

    splits = None
    if is_history:
        layout.name, layout.source = "yfinance history, with its splits undone", "yfinance"
        actions = pl.concat(map(extract_actions, frames))
        if "adjclose" not in keys and (actions["action"] == "dividend").any():
            reason = "has no Adj Close, so its prices are adjusted for dividends too"
            raise _build_adjusted_error(table, reason)
        splits = _accumulate_splits(actions.filter(action="split"))

    def convert_frame(frame: pl.DataFrame) -> Iterator[KindFrame]:
        raw = frame if splits is None else _undo_split_adjustment(frame, splits)
        yield "bar", raw
        yield "corporate_action", extract_actions(raw)

    layout.convert = convert_frame


def _configure_stooq_layout(layout: Layout, table: InputTable) -> None:
    layout.name = "Stooq"
    if timeframe := _STOOQ_PERIODS.get(table.sample[table.labels["per"]][0]):
        layout.constants["timeframe"] = timeframe
    if timeframe == "1d":
        layout.columns.pop("time", None)
    layout.convert = _strip_stooq_market


def _strip_stooq_market(frame: pl.DataFrame) -> Iterator[KindFrame]:
    yield "bar", frame.with_columns(pl.col("instrument").str.replace(_STOOQ_MARKET, ""))


def _to_local_date(frame: pl.DataFrame) -> pl.Expr:
    """Return the date of `ts` in the file's own time zone."""
    ts, dtype = pl.col("ts"), frame.schema["ts"]
    if dtype == pl.String:
        return ts.str.slice(0, 10).str.to_date("%Y-%m-%d", strict=False)
    return (ts.cast(pl.Datetime("ns")) if dtype.is_integer() else ts).dt.date()


def _extract_actions(parser: ColumnParser) -> pl.DataFrame:
    frame = parser.frame
    null = pl.lit(None, pl.Float64)
    ratio = pl.lit(parser.parse_floats("split")) if "split" in frame else null
    amount = pl.lit(parser.parse_floats("dividend")) if "dividend" in frame else null
    if "split" in frame:
        is_negative = parser.parse_floats("split") < 0
        parser.reject_rows(is_negative, "split", "is not above zero, as a split's ratio must be")

    base = [pl.col("line"), pl.col("^instrument$"), _to_local_date(frame).alias("ts")]
    splits = frame.select(*base, action=pl.lit("split"), ratio=ratio, amount=null)
    dividends = frame.select(*base, action=pl.lit("dividend"), ratio=null, amount=amount)
    rows = pl.concat([splits, dividends]).filter(~pl.col("ratio").is_in([0.0, 1.0]) | (pl.col("amount") != 0))
    # A repeated bar repeats its actions.
    return rows.unique(rows.drop("line").columns, keep="first", maintain_order=True)


def _accumulate_splits(splits: pl.DataFrame) -> pl.DataFrame:
    """Return, for each ex-date, the product of its split ratio and all later ones."""
    name = pl.col("instrument") if "instrument" in splits else pl.lit("")
    splits = splits.select(_name=name, _day="ts", _factor="ratio").unique(["_name", "_day"]).sort("_day")
    return splits.with_columns(pl.col("_factor").cum_prod(reverse=True).over("_name"))


def _round_price(price: pl.Expr) -> pl.Expr:
    """Round off Yahoo's float32 error, so that exports from before and after a split agree."""
    tolerance, candidates = _YAHOO_RELATIVE_ERROR * price, (price.round(2), price.round(4))
    cents, finer = (pl.when((rounded - price).abs() <= tolerance).then(rounded) for rounded in candidates)
    return pl.coalesce(cents, finer, price.round_sig_figs(7))


def _undo_split_adjustment(frame: pl.DataFrame, splits: pl.DataFrame) -> pl.DataFrame:
    name = pl.col("instrument") if "instrument" in frame else pl.lit("")
    frame = frame.with_columns(_name=name, _day=_to_local_date(frame)).sort("_day", maintain_order=True)
    frame = frame.join_asof(
        splits, on="_day", by="_name", strategy="forward", allow_exact_matches=False, check_sortedness=False
    )
    factor = pl.col("_factor")
    prices = [_round_price(pl.col(name) * factor.fill_null(1.0)) for name in PRICES if name in frame]
    if "dividend" in frame:
        # A dividend on a split's ex-date is paid on the old shares.
        own_ratio = pl.when(pl.col("split") > 0).then("split").otherwise(1.0)
        prices.append(_round_price(pl.col("dividend") * factor.fill_null(1.0) * own_ratio))
    volume = [(pl.col("volume") / factor).round().fill_null(pl.col("volume"))] if "volume" in frame else []
    return frame.with_columns(*prices, *volume).drop("_name", "_day", "_factor")
