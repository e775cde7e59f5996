"""Reads Parquet. It can expand enormously, so the sizes in its metadata are checked first."""

import io
import shutil
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, batched
from tempfile import TemporaryFile
from typing import IO

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from replay.errors import InputError
from replay.kinds import FIELDS, LIST_TYPE
from replay.parsing.frames import convert_offset_zone
from replay.parsing.tables.input_files import InputFile
from replay.parsing.tables.table import InputTable, assign_labels, compute_chunk_rows, normalize_header

MAX_FOOTER_BYTES = 64 * 2**20
TEXT_ALLOWANCE_BYTES = 128 * 2**20
TEXT_BYTES_PER_ROW = 64
"""Text that one column may hold per row of a row group, beyond `TEXT_ALLOWANCE_BYTES`."""

_LIST_HEADERS = {normalize_header(name) for name, field in FIELDS.items() if field.arrow_type == LIST_TYPE}
_BYTES_PER_ROW = 8
_DICTIONARY_BYTES, _CODE_BYTES = 8 * 2**20, 3
_CHUNK_TEXT_BYTES = 64 * 2**20
_COLUMNS_PER_READ = 32
"""Each column being read buffers a few pages of about a megabyte."""


def open_parquet_table(input_file: InputFile) -> InputTable:
    with _open_seekable(input_file) as source:
        _validate_footer_size(input_file.origin, source)
        columns = _ParquetColumnReader(input_file, pq.ParquetFile(source))

    def iter_chunks() -> Iterator[pl.DataFrame]:
        null_columns = [pl.lit(None, pl.String).alias(label) for label in columns.unreadable]
        with _open_seekable(input_file) as source:
            row = 1
            for frame in columns.iter_frames(source, lambda: table.unused):
                lines = pl.int_range(row, row + len(frame))
                yield from _split_by_text_size(frame.with_columns(*null_columns, line=lines))
                row += len(frame)

    table = InputTable(
        input_file,
        input_file.converted_from or "Parquet",
        columns.headers,
        iter_chunks,
        unreadable=columns.unreadable,
    )
    return table


class _ParquetColumnReader:
    """Determines the readable columns and the batch size from the metadata, and reads them."""

    def __init__(self, input_file: InputFile, file: pq.ParquetFile) -> None:
        self._metadata = metadata = file.metadata
        groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
        expanded = max(sum(group.total_byte_size for group in groups), metadata.num_rows * _BYTES_PER_ROW)
        input_file.validate_expansion(expanded, input_file.stored_bytes)

        self.headers = assign_labels(input_file.origin, file.schema_arrow.names)
        types = zip(self.headers, file.schema_arrow.types, strict=True)
        nested = [label for label, dtype in types if _is_nested(dtype) and not _is_list_field(label, dtype)]
        self.unreadable = dict.fromkeys(nested, "nested values cannot be stored")
        # The file has a column for each leaf of a nested field.
        first_leaves = accumulate(map(_count_leaves, file.schema_arrow.types), initial=0)
        leaves = zip(self.headers, first_leaves, strict=False)
        self._column_indices = {label: index for label, index in leaves if label not in self.unreadable}

        self._dictionary_columns: list[int] = []
        """String columns that are read dictionary-encoded, so that a repeated long value is buffered once."""
        row_bytes = 1
        for label, index in self._column_indices.items():
            if metadata.schema.column(index).max_repetition_level:
                value_counts = [(group.column(index).num_values, group.num_rows) for group in groups]
                input_file.validate_expansion(
                    8 * sum(count for count, _ in value_counts), input_file.stored_bytes
                )
                row_bytes += max((8 * count // rows for count, rows in value_counts if rows), default=0)
            if metadata.schema.column(index).physical_type != "BYTE_ARRAY":
                continue
            parts = [group.column(index) for group in groups if group.num_rows]
            sizes = [(part.total_uncompressed_size, part.num_values) for part in parts]
            if any(size > TEXT_ALLOWANCE_BYTES + TEXT_BYTES_PER_ROW * rows for size, rows in sizes):
                limit = f"{TEXT_ALLOWANCE_BYTES >> 20} MiB plus {TEXT_BYTES_PER_ROW} bytes a row"
                self.unreadable[label] = f"a row group's text is past the limit of {limit}"
                continue
            row_bytes += max((size // rows for size, rows in sizes), default=0)
            # Writers fall back to plain encoding for varied text, where the reader's dictionary would grow.
            is_small = all(size <= _DICTIONARY_BYTES + _CODE_BYTES * rows for size, rows in sizes)
            if is_small and all(part.has_dictionary_page for part in parts):
                self._dictionary_columns.append(index)
        self._step = max(min(compute_chunk_rows(len(self.headers)), _CHUNK_TEXT_BYTES // row_bytes), 1)

    def iter_frames(self, source: IO[bytes], unused: Callable[[], Collection[str]]) -> Iterator[pl.DataFrame]:
        """Yield a first frame with every readable column, then frames without the `unused` ones."""
        readable = [label for label in self._column_indices if label not in self.unreadable]
        if not readable or not self._metadata.num_rows:
            return
        label_groups = batched(readable, _COLUMNS_PER_READ, strict=False)
        parts = [next(self._read_columns(source, labels)) for labels in label_groups]
        skip = min(map(len, parts))
        yield pl.DataFrame([column for part in parts for column in part.head(skip)])
        del parts
        if skip < self._metadata.num_rows:
            for frame in self._read_columns(source, [label for label in readable if label not in unused()]):
                yield frame.slice(skip)
                skip = max(skip - len(frame), 0)

    def _read_columns(self, source: IO[bytes], labels: Sequence[str]) -> Iterator[pl.DataFrame]:
        file = pq.ParquetFile(
            source,
            metadata=self._metadata,
            read_dictionary=self._dictionary_columns,
            buffer_size=2**20,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        indices = [self._column_indices[label] for label in labels]
        # Dictionary columns end a batch at each row group, however small.
        buffered, rows = [], 0
        for batch in file.reader.iter_batches(self._step, range(file.num_row_groups), indices):
            buffered.append(pl.DataFrame(list(map(_to_series, labels, batch.columns))))
            if (rows := rows + len(batch)) >= self._step:
                yield pl.concat(buffered)
                buffered, rows = [], 0
        if buffered:
            yield pl.concat(buffered)


def _validate_footer_size(origin: str, source: IO[bytes]) -> None:
    source.seek(-8, io.SEEK_END)
    size, magic = source.read(4), source.read(4)
    if magic == b"PAR1" and int.from_bytes(size, "little") > MAX_FOOTER_BYTES:
        limit = f"the limit of {MAX_FOOTER_BYTES >> 20} MiB"
        raise InputError(f"{origin} has a footer past {limit}: write fewer row groups or columns")


@contextmanager
def _open_seekable(input_file: InputFile) -> Generator[IO[bytes]]:
    with input_file.open() as content, TemporaryFile(prefix="pit-replay-") as copy:
        is_plain = isinstance(getattr(content, "raw", None), io.FileIO)
        if not is_plain:
            shutil.copyfileobj(content, copy)
        try:
            yield content if is_plain else copy
        except (pa.ArrowException, pl.exceptions.PolarsError, OSError) as error:
            raise InputError(f"{input_file.origin} cannot be read as Parquet: {error}") from None


def _is_nested(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_nested(getattr(dtype, "storage_type", dtype)))


def _is_list_field(label: str, dtype: pa.DataType) -> bool:
    """Return whether a column holds lists of numbers under the name of a list field, such as `bid_prices`."""
    is_list = pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype)
    return is_list and pa.types.is_primitive(dtype.value_type) and normalize_header(label) in _LIST_HEADERS


def _count_leaves(dtype: pa.DataType) -> int:
    dtype = getattr(dtype, "storage_type", dtype)
    return sum(_count_leaves(dtype.field(index).type) for index in range(dtype.num_fields)) or 1


def _to_series(label: str, array: pa.Array) -> pl.Series:
    if pa.types.is_dictionary(array.type):
        return pl.Series(label, array.dictionary).gather(pl.Series(array.indices))
    return pl.Series(label, convert_offset_zone(array, keep_midnights=True))


def _split_by_text_size(frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Split `frame` so that each slice holds about `_CHUNK_TEXT_BYTES` of text at most."""
    sizes = pl.sum_horizontal(pl.col("line") * 0, pl.col(pl.String).str.len_bytes())
    start = 0
    for length in frame.select((sizes.cum_sum() // _CHUNK_TEXT_BYTES).rle().struct.field("len")).to_series():
        yield frame.slice(start, length)
        start += length
