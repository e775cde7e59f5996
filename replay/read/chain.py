"""Reads the option chain of an underlying as of one time."""

from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from replay.errors import InputError, format_hint
from replay.kinds import BAR, TRADE, UTC_NS
from replay.options import (
    STANDARD_MULTIPLIER,
    Contract,
    build_adjusted_symbol,
    extract_occ_root,
    occ_terms,
    to_standard_root,
)
from replay.read.last_n import read_last_n
from replay.reference.option_adjustments import ADJUSTMENT
from replay.reference.symbols import IDENTITY_MAP, INSTRUMENT, SymbolMap
from replay.scan import fold
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.times import EARLIEST, LATEST

_MEMO_TERMS = ("deliverables", "memo", "memo_hash")
_TERMS = ("multiplier", *_MEMO_TERMS)


def read_chain(snapshot: ReadSnapshot, underlying: str, as_of: int) -> pl.DataFrame:
    """Return the unexpired contracts on `underlying` at `as_of`, with adjusted terms and last prices."""
    symbol = underlying.partition(":")[2] or underlying
    standard = symbol.replace(".", "")
    stored = snapshot.catalog["instrument"].unique()
    intervals = _find_root_intervals(snapshot, underlying, symbol, underlying in stored, as_of)
    rows = fold.read_as_of(snapshot, ADJUSTMENT, Selection(last_ts=as_of), as_of)
    # The memo on a change of symbol may name either one.
    adjustments = (
        rows.to_frame(ADJUSTMENT.fields)
        .with_columns(standard=to_standard_root(pl.col("instrument")))
        .join(intervals, "standard", maintain_order="left")
        .filter(pl.col("ts").is_between("since", "until"))
        .unique(["instrument", "memo"], maintain_order=True)
    )
    adjusted_roots = adjustments.select(*intervals.columns, root="new_root").drop_nulls()
    roots = pl.concat([intervals.with_columns(root="standard"), adjusted_roots])
    has_root = stored.str.contains_any(roots["root"].unique().to_list())
    candidates = _add_terms(stored.filter(has_root).to_frame())
    by_underlying = candidates.join(intervals, left_on="underlying", right_on="standard", coalesce=False)
    series = pl.concat([by_underlying, candidates.join(roots, "root")]).unique(["instrument", "since"])
    if series.is_empty() and underlying not in stored:
        hint = format_hint(standard, _add_terms(stored.to_frame())["underlying"].drop_nulls().unique().sort())
        raise InputError(f"the lake has never held {underlying!r}, or an option on it{hint}")
    today = snapshot.get_calendar("OPRA").to_day(np.array([as_of]))[0]
    series = series.filter(pl.col("expiry").cast(pl.Int64) >= today)
    # An adjustment frees symbols for other contracts, so each interval is read separately.
    boundaries = sorted({EARLIEST, *adjustments["ts"], as_of + 1})
    known = pl.concat(
        _read_known_contracts(snapshot, series, first, stop - 1, as_of)
        for first, stop in pairwise(boundaries)
    )
    contracts = _add_terms(_assign_current_symbols(series.join(known, "instrument"), standard))
    contracts = contracts.with_columns(**dict.fromkeys(_MEMO_TERMS, pl.lit(None, pl.String)))
    adjustments = adjustments.with_columns(new_root=_rename_root(pl.col("new_root"), standard))
    for adjustment in adjustments.iter_rows(named=True):
        contracts = _apply_adjustment(contracts, adjustment, standard)

    # A root with a digit has the deliverables of its memo, which are null without one.
    is_standard = ~pl.col("root").str.contains("[0-9]$") | (pl.col("root") == standard)
    is_explained = is_standard | pl.col("memo").is_not_null()
    multiplier = pl.coalesce("multiplier", pl.when(is_explained).then(STANDARD_MULTIPLIER))
    shares = pl.format("{} {}", multiplier.cast(pl.Int64), pl.lit(symbol))
    deliverables = pl.coalesce("deliverables", pl.when(is_standard).then(shares))
    contracts = _select_listed_contracts(contracts).with_columns(multiplier, deliverables)
    contracts = contracts.with_columns(pl.col("last_available_at").cast(UTC_NS), underlying=pl.lit(symbol))
    columns = ["instrument", "underlying", "root", *Contract._fields[1:], *_TERMS, "former_symbol"]
    ordered = contracts.sort("expiry", "strike", "right", "instrument")
    return ordered.select(*columns, "last_price", "last_available_at")


def _add_terms(frame: pl.DataFrame) -> pl.DataFrame:
    symbol = pl.col("instrument")
    return frame.with_columns(extract_occ_root(symbol), occ_terms(symbol)).unnest("contract")


def _find_root_intervals(
    snapshot: ReadSnapshot, underlying: str, symbol: str, is_stored: bool, as_of: int
) -> pl.DataFrame:
    """Return each `standard` root that the company has had, in [`since`, `until`)."""
    company = pl.col("company")
    is_underlying = company == underlying if is_stored else company.str.ends_with(f":{symbol}")
    intervals = SymbolMap.from_snapshot(snapshot, as_of).intervals.filter(is_underlying)
    if intervals.is_empty():
        intervals = pl.DataFrame({"instrument": [symbol], "since": EARLIEST, "until": LATEST})
    return intervals.select(to_standard_root(pl.col("instrument")).alias("standard"), "since", "until")


def _rename_root(root: pl.Expr, standard: str) -> pl.Expr:
    """Return `root` with its row's former `standard` root replaced by `standard`, keeping its digit."""
    digit = root.str.strip_prefix(pl.col("standard"))
    return pl.when(digit.str.contains("^[0-9]?$")).then(standard + digit).otherwise(root)


def _assign_current_symbols(known: pl.DataFrame, standard: str) -> pl.DataFrame:
    """Keep the contracts whose root was the company's at `seen`, and rename them to its current root."""
    name, root = pl.col("instrument"), _rename_root(pl.col("root"), standard)
    is_renamed, symbol = root != pl.col("root"), build_adjusted_symbol(name, root)
    return known.filter(pl.col("seen").is_between("since", "until", closed="left")).select(
        pl.when(is_renamed).then(symbol).otherwise(name).alias("instrument"),
        pl.when(is_renamed).then(name).alias("former_symbol"),
        pl.col("last_price", "last_available_at", "multiplier", "state", "seen"),
    )


def _select_listed_contracts(contracts: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each symbol that is not delisted, with the last non-null value of each column."""
    latest = contracts.sort("seen").group_by("instrument").agg(pl.all().drop_nulls().last())
    return latest.filter(pl.col("state").ne_missing("delisted"))


def _read_known_contracts(
    snapshot: ReadSnapshot, series: pl.DataFrame, first_ts: int, last_ts: int, as_of: int
) -> pl.DataFrame:
    """Return the contracts listed or traded in [`first_ts`, `last_ts`], with their last `ts` as `seen`."""
    instruments = InstrumentFilter(series["instrument"], literal=True)
    selection = Selection(instruments=instruments, first_ts=first_ts, last_ts=last_ts)
    last_prices = [
        read_last_n(snapshot, kind, selection, as_of, IDENTITY_MAP, 1)
        .to_frame(["instrument", "ts", "available_at", price])
        .rename({price: "last_price", "available_at": "last_available_at"})
        for kind, price in ((BAR, "close"), (TRADE, "price"))
    ]
    rows = fold.read_as_of(snapshot, INSTRUMENT, selection, as_of)
    listings = rows.to_frame(["instrument", "ts", "state", "multiplier"])
    prices = pl.concat(last_prices).sort("last_available_at", "ts")
    latest = pl.col("last_price", "last_available_at", "state", "multiplier").drop_nulls().last()
    observations = pl.concat([prices, listings], how="diagonal")
    return observations.group_by("instrument").agg(latest, seen=pl.max("ts"))


def _apply_adjustment(contracts: pl.DataFrame, adjustment: dict[str, Any], standard: str) -> pl.DataFrame:
    """Rename the contracts seen before `adjustment`, and set its terms on all contracts of its root."""
    root = adjustment["new_root"] or standard
    is_old = (pl.col("root") == standard) & (pl.col("seen") < adjustment["ts"])
    name = pl.col("instrument")
    symbol = build_adjusted_symbol(name, root, adjustment["strike_divisor"] or 1)
    adjusted = _select_listed_contracts(contracts.filter(is_old))
    if root != standard or adjustment["strike_divisor"] not in (None, 1):
        # The last price was that of another contract.
        cleared = pl.when(False).then(pl.col("last_price", "last_available_at")).name.keep()
        former_symbol = pl.coalesce("former_symbol", name)
        adjusted = adjusted.with_columns(cleared, instrument=symbol, former_symbol=former_symbol)
        adjusted = _add_terms(adjusted.drop("root", *Contract._fields)).select(contracts.columns)
    return pl.concat([contracts.filter(~is_old), adjusted]).with_columns(
        pl.when(pl.col("root") == root).then(pl.lit(adjustment[term])).otherwise(term).alias(term)
        for term in _TERMS
        if adjustment[term] is not None
    )
