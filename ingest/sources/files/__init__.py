"""Imports files, given as paths, directories, globs or archives."""

import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import fields
from itertools import chain
from typing import Any

import polars as pl

from ingest.commit.imports import store_batches
from ingest.commit.lake_writer import load_settings
from ingest.delivery import Delivery, Options, Report
from ingest.parsing.coercion import list_instruments
from ingest.reconcile.aggregated_trades import validate_trade_type
from ingest.reconcile.preadjusted import mark_preadjusted
from ingest.sources.files.file_groups import read_in_groups
from ingest.sources.files.file_reader import FileReader
from ingest.sources.files.ignored_columns import describe_ignored_columns
from ingest.sources.files.parse_options import ParseOptions
from ingest.transaction.transaction import Transaction
from replay.errors import InputError
from replay.kinds import KINDS, Kind
from replay.lake.storage import Location
from replay.parsing.tables.conversion import iter_converted_files
from replay.parsing.tables.input_files import PathLike, iter_input_files

__all__ = ["ParseOptions", "import_files", "iter_file_readers", "read_files"]

type Paths = PathLike | Iterable[PathLike]


def iter_file_readers(
    paths: Paths,
    options: Options,
    parse_options: ParseOptions,
    counts: Counter[str],
    kinds: Mapping[str, Kind] = KINDS,
) -> Iterator[FileReader]:
    """Yield a reader for each file. Exhaust one before requesting the next, which may close its archive."""
    for file in iter_converted_files(iter_input_files(_list_paths(paths), counts), parse_options.sheet):
        yield FileReader(file, options, parse_options, counts, kinds)


def read_files(
    paths: Paths,
    options: Options,
    parse_options: ParseOptions | None = None,
    counts: Counter[str] | None = None,
    kinds: Mapping[str, Kind] = KINDS,
    *,
    allows_groups: bool = False,
) -> Iterator[Delivery]:
    """Yield batches of at most `CHUNK_ROWS` rows, to be stored with the same `options`.

    The numbers of skipped rows and files are added to `counts`. With `allows_groups`, a batch may hold
    several files, as `store_batches` accepts.
    """
    counts = Counter() if counts is None else counts
    files = iter_file_readers(paths, options, parse_options or ParseOptions(), counts, kinds)
    batches = _require_single_symbol(
        read_in_groups(files) if allows_groups else chain.from_iterable(files), options
    )
    # The next batch is parsed while the caller stores the current one.
    with closing(batches), ThreadPoolExecutor(1, "read-ahead") as pool:
        next_batch = pool.submit(next, batches, None)
        while (batch := next_batch.result()) is not None:
            next_batch = pool.submit(next, batches, None)
            yield batch


def _require_single_symbol(batches: Iterable[Delivery], options: Options) -> Generator[Delivery]:
    """Raise `InputError` if `options.instrument` would merge several symbols of `batches` into one."""
    first = None
    for batch in batches:
        if options.instrument is not None and "instrument" in batch.frame and len(batch.frame):
            symbol = str(batch.frame["instrument"][0] or "").strip()
            if symbol and symbol != (first := first or symbol):
                raise InputError(
                    f"{batch.origin} holds {symbol}, and earlier rows {first}: "
                    "give --venue rather than --instrument"
                )
        yield batch


def import_files(lake: Location, paths: Paths, **keywords: Any) -> Report:
    """Store all files in one version, or none. `keywords` are the fields of `Options` and `ParseOptions`."""
    parse_keys = keywords.keys() & {field.name for field in fields(ParseOptions)}
    parse_options = ParseOptions(**{key: keywords.pop(key) for key in parse_keys})
    options, counts, bar_instruments = Options(**keywords), Counter[str](), set[str]()
    paths, trade_spans = _list_paths(paths), dict[str, tuple[int, int]]()
    ignored_columns: dict[str, None] = {}

    def iter_batches() -> Iterator[Delivery]:
        kinds = load_settings(lake).kinds
        for batch in read_files(paths, options, parse_options, counts, kinds, allows_groups=True):
            yield batch
            ignored_columns.update(dict.fromkeys(batch.ignored_columns))
            if batch.kind == "bar":
                bar_instruments.update(list_instruments(batch, options))
            elif (batch.kind, batch.source) == ("trade", "binance"):
                first, last = batch.frame.select(first=pl.min("ts"), last=pl.max("ts")).row(0)
                for name in list_instruments(batch, options) if isinstance(first, int) else ():
                    start, end = trade_spans.get(name, (first, last))
                    trade_spans[name] = min(start, first), max(end, last + 1)

    def on_commit(transaction: Transaction) -> None:
        transaction.report.counts.update(counts)
        transaction.report.notes += describe_ignored_columns(ignored_columns)
        mark_preadjusted(transaction, bar_instruments, parse_options.preadjusted, options.replace)
        for name, span in trade_spans.items():
            validate_trade_type(transaction, name, span)

    names = " ".join(os.path.basename(os.path.normpath(path)) for path in paths[:3])  # noqa: PTH119
    remainder = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return store_batches(lake, iter_batches(), options, f"files {names}{remainder}", on_commit)


def _list_paths(paths: Paths) -> list[PathLike]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not listed:
        raise InputError("no files were given")
    return listed
