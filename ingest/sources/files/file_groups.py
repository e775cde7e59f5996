"""Reads consecutive small text files as one batch, since most of a small file's cost is per batch.

Each file's header and layout are detected alone. A group is then read as one frame only if nothing that
is inferred from one file could affect another. Otherwise, or after any error, its files are read one by one.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, override

import numpy as np
import polars as pl

from ingest.delivery import LINES_PER_FILE, Delivery, GroupError
from ingest.sources.files.file_reader import FileReader, OpenedFile, is_time_field, parse_local_times
from ingest.sources.files.layout import Layout
from ingest.sources.files.timeframe_inference import infer_timeframe
from replay.errors import InputError
from replay.parsing.column_parser import ColumnParser
from replay.parsing.tables.delimited import load_samples
from replay.parsing.tables.table import InputTable
from replay.timeframes import Timeframe

MAX_GROUP_FILES = 200
MAX_GROUP_STORED_BYTES = 2**23
MAX_FILE_ROWS = 5_000
MAX_FILE_BYTES = 2**19

_FILE_INDEX = pl.col("line") // LINES_PER_FILE
_ANY_DIGIT = str.maketrans(dict.fromkeys("0123456789", "[0-9]"))


class _GroupKey(NamedTuple):
    """What the files of a group have in common."""

    headers: list[tuple[str, str]]
    layout: Layout
    """Without the instrument from the file's name. A closure in `convert` equals no other file's, and a
    module-level function there must treat each row independently."""
    time_patterns: dict[str, str]
    """For the label of each time column, a regex of its first cell with any digits."""


def read_in_groups(readers: Iterable[FileReader]) -> Iterator[Delivery]:
    """Yield the rows of `readers` in order, with one `Delivery` for each group of files."""
    pending: Iterator[Delivery] = iter(())
    # Polars converts one group while the files of the next are opened.
    with ThreadPoolExecutor(1, "read-group") as pool:
        try:
            for key, group in _iter_groups(_preload_rows(readers), _build_key):
                if key is None or len(group) == 1:
                    yield from chain(pending, *group)
                else:
                    batches = _GroupReader(group).start_reading(pool, key.time_patterns)
                    yield from pending
                    pending = batches
        except Exception:
            # An error in an earlier file takes precedence.
            yield from pending
            raise
        yield from pending


def _preload_rows(readers: Iterable[FileReader]) -> Iterator[FileReader]:
    """Yield `readers`, after parsing the text of each run of small files in bulk."""
    for key, group in _iter_groups(readers, _has_cached_body):
        if key:
            tables = [table for reader in group if isinstance(table := reader.table, InputTable)]
            load_samples(tables, group[0].counts)
        yield from group


def _has_cached_body(reader: FileReader) -> bool | None:
    return (
        reader.file.is_cached and isinstance(table := reader.table, InputTable) and bool(table.body)
    ) or None


def _iter_groups[Key](
    readers: Iterable[FileReader], build_key: Callable[[FileReader], Key | None]
) -> Iterator[tuple[Key | None, list[FileReader]]]:
    """Yield runs of `readers` with equal keys. One without a key is yielded before the next is opened."""
    group_key, group, stored_bytes = None, list[FileReader](), 0
    try:
        for reader in readers:
            key = build_key(reader)
            if group and key != group_key:
                yield group_key, group
                group = []
            group_key = key
            group.append(reader)
            stored_bytes = reader.file.stored_bytes + (stored_bytes if len(group) > 1 else 0)
            if key is None or len(group) == MAX_GROUP_FILES or stored_bytes >= MAX_GROUP_STORED_BYTES:
                yield key, group
                group = []
    except Exception:
        # An error in an earlier file takes precedence.
        if group:
            yield group_key, group
        raise
    if group:
        yield group_key, group


def _build_key(reader: FileReader) -> _GroupKey | None:
    """Return None if the file must be read alone. Otherwise, all its rows have been loaded."""
    file, parse_options = reader.opened_file, reader.parse_options
    if not isinstance(file, OpenedFile):
        return None
    table, layout, rows = file.table, file.layout, file.table.sample
    fields = layout.columns.keys() | layout.constants
    is_small = table.is_delimited and len(rows) <= MAX_FILE_ROWS and rows.estimated_size() <= MAX_FILE_BYTES
    # These are interpreted or validated with the other rows of their file.
    needs_context = (
        layout.period is not None
        or not fields.isdisjoint(["announced", "close_time"])
        or parse_options.stamp == "close"
        or parse_options.epoch == "excel"
        or (reader.options.instrument is not None and "instrument" in fields)
    )
    if not is_small or needs_context or layout.kind not in ("bar", "trade"):
        return None
    time_patterns = {}
    for name, label in layout.columns.items():
        if name == "time" or is_time_field(name):
            cell = str(rows[label][0])
            # The date order is inferred unless the year comes first.
            if not (name == "time" or parse_options.date_order or re.match("[0-9]{4}", cell)):
                return None
            time_patterns[label] = pl.escape_regex(cell).translate(_ANY_DIGIT)
    if (chunk := next(file.later_chunks, None)) is not None:
        file.later_chunks = chain([chunk], file.later_chunks)
        return None
    constants = {name: "" if name == "instrument" else value for name, value in layout.constants.items()}
    return _GroupKey(list(table.headers.items()), replace(layout, constants=constants), time_patterns)


class _GroupReader(FileReader):
    """Reads the concatenated rows of `readers`. Raises `InputError` if they may differ when read alone."""

    def __init__(self, readers: list[FileReader]) -> None:
        self._readers, first = readers, readers[0]
        super().__init__(first.file, first.options, first.parse_options, Counter(), first._kinds)
        self._formats = copy(first._formats)
        self._files = [file for reader in readers if isinstance(file := reader.opened_file, OpenedFile)]

    def start_reading(self, pool: Executor, time_patterns: dict[str, str]) -> Iterator[Delivery]:
        """Read the group in `pool`. The result yields its batch, or else the batches of each file."""
        future = pool.submit(self._read_batch, time_patterns)

        def iter_batches() -> Iterator[Delivery]:
            if isinstance(future.exception(), InputError):
                yield from chain.from_iterable(self._readers)
            else:
                self._readers[0].counts.update(self.counts)
                yield future.result()

        return iter_batches()

    def _read_batch(self, time_patterns: dict[str, str]) -> Delivery:
        files, samples = self._files, [file.table.sample for file in self._files]
        offsets = np.repeat(np.arange(len(files)) * LINES_PER_FILE, list(map(len, samples)))
        rows = pl.concat(samples, rechunk=True).with_columns(pl.col("line") + pl.Series(offsets))
        for label, pattern in time_patterns.items():
            if not rows[label].str.contains(f"^{pattern}$").all(ignore_nulls=False):
                raise GroupError(f"the column {label} has several notations")
        table = replace(files[0].table, sample=rows)
        batches = list(self._iter_batches(OpenedFile(table, files[0].layout, iter(()))))
        if self._formats.decimal != self.parse_options.decimal:
            raise GroupError("the decimal mark was inferred")
        if len(batches) != 1 or batches[0].frame.select(_FILE_INDEX.n_unique()).item() < len(files):
            raise GroupError("each file must have rows, all of one kind")
        return replace(batches[0], group_origins=[file.table.origin for file in files])

    @override
    def _normalize_chunk(self, table: InputTable, layout: Layout, chunk: pl.DataFrame) -> pl.DataFrame:
        frame = super()._normalize_chunk(table, layout, chunk)
        if "instrument" not in layout.constants:
            return frame
        instruments = pl.Series([file.layout.constants["instrument"] for file in self._files])
        return frame.with_columns(instrument=pl.lit(instruments).gather(_FILE_INDEX))

    @override
    def _validate_bar_dates(self, parser: ColumnParser, timeframe: Timeframe) -> None:
        raise GroupError(f"the dates of {timeframe.name} bars are validated for each file")

    @override
    def _infer_timeframe(self, parser: ColumnParser, column: str) -> Timeframe:
        times, frame = parse_local_times(parser, column), parser.frame
        names = parser.parse_categories("instrument")[0] if "instrument" in frame else None
        rows = frame.select(file=_FILE_INDEX, name=names, ts=times.ns).sort("file", "name", "ts")
        is_same_series = pl.all_horizontal(
            key.eq_missing(key.shift()) for key in map(pl.col, ("file", "name"))
        )
        rows = rows.select("file", delta=pl.col("ts").diff().fill_null(0) * is_same_series)
        rows, are_dates = rows.filter(pl.col("delta") > 0), bool(times.is_date.all())
        starts = np.searchsorted(rows["file"].to_numpy(), np.arange(1, len(self._files)))
        deltas_by_file = np.split(rows["delta"].to_numpy(), starts)
        timeframe, *others = {infer_timeframe(deltas, are_dates) for deltas in deltas_by_file}
        if timeframe is None or others:
            raise GroupError("the files have no common timeframe")
        return timeframe
