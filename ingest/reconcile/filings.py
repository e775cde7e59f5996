"""Assigns filings to companies, since a symbol can change and can pass to another company."""

import polars as pl

from ingest.transaction.history import get_key_columns
from ingest.transaction.transaction import Transaction
from replay.columnar.rows import Rows
from replay.kinds import Kind, PartitionKey
from replay.read.fundamentals import FUNDAMENTAL
from replay.reference.symbols import INSTRUMENT, SymbolMap
from replay.reference.validity import select_current_revisions
from replay.traits import AT_FILING

LISTINGS = PartitionKey(INSTRUMENT)

_FILED_AT = pl.col("available_at")


def with_historical_symbols(
    filings: pl.DataFrame, symbol_map: SymbolMap, held_at: int | None
) -> pl.DataFrame:
    """Return one company's `filings`, each under the symbol that it held then, if it held any.

    The company is the holder of `instrument` at `held_at`, by default at the last filing.
    """
    time = _FILED_AT.max() if held_at is None else pl.lit(held_at)
    return filings.with_columns(_find_symbols(filings.with_columns(held_at=time), symbol_map))


def _find_symbols(filings: pl.DataFrame, symbol_map: SymbolMap) -> pl.Series:
    """Return the symbol at `available_at` of the company that held `instrument` at `held_at`."""
    companies = symbol_map.get_company_ids(filings, pl.col("held_at"))
    symbols = symbol_map.get_symbols(filings.select(companies, _FILED_AT), _FILED_AT)
    return symbols.fill_null(filings["instrument"])


def store_filer_symbol(filer: str, instrument: str, time: int, transaction: Transaction) -> None:
    """Store that `filer` held `instrument` at `time`, since a rename can follow its last filing."""
    metadata = transaction.state.feature_metadata
    if not any(entry[:2] == (filer, instrument) for entry in metadata.filer_symbols):
        metadata.filer_symbols = [*metadata.filer_symbols, (filer, instrument, time)]


def relocate_filings(transaction: Transaction, rows: Rows, old_map: SymbolMap, new_map: SymbolMap) -> Rows:
    """Return `rows`, which were stored under `old_map`, as an import under `new_map` would have stored them.

    Only rows with a `filer` move. One filer can be several companies, such as two classes of shares.
    """
    filings = rows.to_frame(["filer", "instrument", "available_at"])
    listed = pl.DataFrame(transaction.state.feature_metadata.filer_symbols, filings.schema, orient="row")
    known = pl.concat([filings, listed]).with_columns(held_at=_FILED_AT.max().over("filer", "instrument"))
    known = known.with_columns(old_map.get_company_ids(known, pl.col("held_at")))
    latest = pl.col("instrument", "held_at").max_by("held_at").over("filer", "company")
    symbols = _find_symbols(known.with_columns(latest).head(len(rows)), new_map)
    symbols = symbols.zip_with(filings["filer"].is_not_null(), filings["instrument"])
    return Rows.from_frame(rows.to_frame(FUNDAMENTAL.columns).with_columns(symbols))


def load_symbol_map(transaction: Transaction) -> SymbolMap:
    """Return the map from all current instrument events, including those of `transaction`."""
    spans = transaction.get_series_spans(LISTINGS)
    events = transaction.load_rows(LISTINGS, spans).to_frame(INSTRUMENT.columns)
    return SymbolMap.from_listings(select_current_revisions(events, get_key_columns(INSTRUMENT)).sort("ts"))


def get_filer_ids(
    transaction: Transaction, kind: Kind, rows: pl.DataFrame, time_column: str = "available_at"
) -> pl.Series | None:
    """Return the company that held each row's symbol at `time_column`, or None if `kind` is no filing."""
    if kind.spec.availability != AT_FILING or LISTINGS not in transaction.partitions:
        return None
    return load_symbol_map(transaction).get_company_ids(rows, pl.col(time_column))
