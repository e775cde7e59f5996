"""Detects the layouts of Polygon's flat files."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import date, timedelta

import numpy as np
import polars as pl

from ingest.delivery import Options
from ingest.sources.files.layout import KindFrame, Layout
from replay.errors import InputError
from replay.parsing.column_parser import ColumnParser
from replay.parsing.tables.table import InputTable
from replay.reference.trade_conditions import CANCELLATIONS
from replay.times import to_ns

NOT_PRINTS = "records of cancellations and corrections skipped"

_POLYGON_BARS = {"instrument": "ticker", "ts": "windowstart", "trades": "transactions"}
_POLYGON_BARS |= {name: name for name in ("open", "high", "low", "close", "volume")}
_POLYGON_TRADES = {"instrument": "ticker", "received": "siptimestamp"}
_POLYGON_TRADES |= {name: name for name in ("price", "size", "exchange", "conditions", "correction")}
_POLYGON_QUOTES = {"instrument": "ticker", "received": "siptimestamp", "bid": "bidprice", "ask": "askprice"}
_POLYGON_QUOTES |= {"bid_size": "bidsize", "ask_size": "asksize"}
_NEW_YORK = "America/New_York"
_NOT_PRINTS = ["10", "11", "12"]
_CANCELLATION_KEY = ["instrument", "exchange", "price", "size"]
"""An OPRA message that cancels a trade repeats these fields of it."""
_CORRECTED = "1"
_VOIDED = ["7", "8"]
_IS_CANCELLATION = pl.col("conditions").cast(pl.String).is_in(list(map(str, CANCELLATIONS))).fill_null(False)


def detect_polygon_layout(table: InputTable, options: Options, counts: Counter[str]) -> Layout | None:
    labels, previous_trades = table.labels, list[pl.DataFrame]()

    def add_venues(frame: pl.DataFrame) -> pl.DataFrame:
        # The rows come sorted by ticker, so each run of one is renamed once.
        lengths, tickers = frame["instrument"].cast(pl.String).rle().struct.unnest()
        tickers = tickers.str.strip_chars()
        bare = tickers.str.strip_prefix("O:")
        names = bare if options.venue else ("OPRA:" + bare).zip_with(bare != tickers, "US:" + bare)
        run_indices = np.repeat(np.arange(len(names)), lengths.to_numpy())
        return frame.with_columns(instrument=names.gather(run_indices))

    def convert_bars(frame: pl.DataFrame) -> Iterator[KindFrame]:
        yield "bar", add_venues(frame)

    def convert_trades(frame: pl.DataFrame) -> Iterator[KindFrame]:
        is_notice = frame["correction"].cast(pl.String).is_in(_NOT_PRINTS).fill_null(False)
        cancelled = frame.clear()
        if "trade_id" not in frame and len(frame):
            is_notice |= frame.select(_IS_CANCELLATION).to_series()
            trades = pl.concat([*previous_trades, frame], how="vertical_relaxed")
            cancelled = _find_cancelled_trades(trades).filter(pl.col("cancellation_line") >= frame["line"][0])
            # The last ticker's rows may continue in the next chunk.
            previous_trades[:] = [trades.filter(instrument=trades["instrument"][-1])]
        if is_notice.any():
            counts[NOT_PRINTS] += int(is_notice.sum())
            frame = frame.filter(~is_notice)
        if frame["correction"].cast(pl.String).is_in([_CORRECTED, *_VOIDED]).any():
            frame = _add_correction_times(frame)
        if len(cancelled):
            frame = pl.concat([frame, cancelled.drop("cancellation_line")], how="diagonal_relaxed")
        ts = pl.coalesce("ts", "received") if "ts" in frame else pl.col("received")
        yield "trade", add_venues(frame).with_columns(ts=ts)

    def convert_quotes(frame: pl.DataFrame) -> Iterator[KindFrame]:
        parser = ColumnParser(frame, table.origin, columns)
        for side in ("bid", "ask"):
            # A side without orders has the price 0.
            has_orders = pl.lit(parser.parse_floats(side) != 0)
            frame = frame.with_columns(pl.when(has_orders).then(pl.col(side, f"{side}_size")).name.keep())
        ts = pl.coalesce("ts", "received") if "ts" in frame else pl.col("received")
        yield "quote", add_venues(frame).with_columns(ts=ts)

    if labels.keys() >= set(_POLYGON_QUOTES.values()):
        keys = _POLYGON_QUOTES | {"ts": "participanttimestamp", "ordinal": "sequencenumber"}
        columns = {field: labels[key] for field, key in keys.items() if key in labels}
        return Layout("Polygon quotes", "quote", columns, "polygon", convert=convert_quotes)
    if labels.keys() >= set(_POLYGON_BARS.values()):
        columns = {field: labels[key] for field, key in _POLYGON_BARS.items()}
        period = _parse_polygon_day(table.file.name)
        layout = Layout("Polygon aggregates", "bar", columns, "polygon", convert=convert_bars, period=period)
        if options.timeframe is None and (timeframe := _infer_polygon_timeframe(table, columns["ts"])):
            layout.constants["timeframe"] = timeframe
        if options.source not in (None, layout.source):
            reason = "the availability of Polygon's bars depends on their source"
            raise InputError(f"{table.origin}: {reason}; omit --source")
        return layout
    if labels.keys() >= set(_POLYGON_TRADES.values()):
        # `id` is unique only within one exchange or reporting facility, `sequence_number` within the day.
        keys = _POLYGON_TRADES | {"ts": "participanttimestamp", "trade_id": "sequencenumber"}
        columns = {field: labels[key] for field, key in keys.items() if key in labels}
        return Layout("Polygon trades", "trade", columns, "polygon", convert=convert_trades)
    return None


def _parse_polygon_day(name: str) -> tuple[int, int] | None:
    """Return the New York day in the file's `name`. Files have been published with the next day's times."""
    try:
        day = date.fromisoformat(name.removesuffix(".gz").removesuffix(".csv"))
        return to_ns(day, tz=_NEW_YORK), to_ns(day + timedelta(days=1), tz=_NEW_YORK)
    except ValueError, OverflowError:
        return None


def _infer_polygon_timeframe(table: InputTable, ts_label: str) -> str | None:
    """Return 1d or 1m, the timeframes of flat files. Sparse minutes would defeat `infer_timeframe`."""
    if periods := re.findall(r"(day|minute)_(?:aggs|candlesticks)", table.origin):
        return "1d" if periods[-1] == "day" else "1m"
    starts = table.sample[ts_label].cast(pl.Int64, strict=False).drop_nulls()
    local = starts.cast(pl.Datetime("ns", _NEW_YORK))
    if (local == local.dt.truncate("1d")).all():
        return "1d"
    return "1m" if local.dt.time().n_unique() > 1 else None


def _find_cancelled_trades(trades: pl.DataFrame) -> pl.DataFrame:
    """Return a retraction, available at the cancellation, of the last equal trade before each one."""
    candidates = trades.join(trades.filter(_IS_CANCELLATION), _CANCELLATION_KEY, how="semi")
    candidates = candidates.sort(pl.col("received").cast(pl.Int64, strict=False), "line")
    is_voided = pl.col("correction").cast(pl.String).is_in([_CORRECTED, *_VOIDED, *_NOT_PRINTS])
    stacks, pairs = defaultdict[tuple[object, ...], list[int]](list), list[tuple[int, int]]()
    rows = candidates.select(_IS_CANCELLATION, is_voided, *_CANCELLATION_KEY).iter_rows()
    for index, (is_cancellation, is_excluded, *key) in enumerate(rows):
        stack = stacks[*key]
        if is_cancellation and stack:
            pairs.append((stack.pop(), index))
        elif not is_cancellation:
            stack.append(-1 if is_excluded else index)
    # A trade with a correction code is retracted or delayed by that.
    originals, cancellations = (candidates[[pair[side] for pair in pairs if pair[0] >= 0]] for side in (0, 1))
    return originals.with_columns(
        available_at=cancellations["received"], cancellation_line=cancellations["line"], retracted=True
    )


def _add_correction_times(trades: pl.DataFrame) -> pl.DataFrame:
    """Make corrections and voids available at the end of the day: Polygon lists them at the trade's time."""
    code = pl.col("correction").cast(pl.String)
    received = pl.col("received").cast(pl.Int64, strict=False).cast(pl.Datetime("ns", _NEW_YORK))
    day_end = received.dt.truncate("1d").dt.offset_by("1d").cast(pl.Int64)
    originals = trades.with_columns(available_at=pl.when(code == _CORRECTED).then(day_end), retracted=False)
    voided = trades.filter(code.is_in(_VOIDED)).with_columns(available_at=day_end, retracted=True)
    return pl.concat([originals, voided])
