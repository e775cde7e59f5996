"""Reads delimited text. Every cell is a string, and every row must have as many cells as the first."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import cache, lru_cache
from itertools import chain, groupby, islice, tee
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv as arrow_csv
lazy import duckdb

from replay.arrays import Ints
from replay.errors import InputError, RowError
from replay.parsing.tables.input_files import InputFile
from replay.parsing.tables.table import (
    InputTable,
    TextBlock,
    assign_labels,
    build_encoding_error,
    iter_text_blocks,
)

NOTES = "lines of notes skipped"

_HEAD_CHARS = 2**16
_HEAD_ROWS = 100
_SNIFFED_LINES = 40
_SNIFFED_CHARS = 2_000
_LINE = re.compile(r".*\n")
_VALUE = re.compile(r"\s*[-+$]?[0-9.][0-9.,:/\sTZeE+-]*")
_CONTENT = re.compile(r'"[^"]*"?|(?<=[;\t|])[-+0-9.]+,[0-9]+(?=[;\t|]|$)|[0-9]+')
"""Quoted cells and numbers. Masked, they cannot mislead the sniffer, and similar files share a result."""
_DELIMITER_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]

    @property
    def nonempty_count(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def has_values(self) -> bool:
        return any(_VALUE.fullmatch(cell) for cell in self.cells)

    @property
    def is_data(self) -> bool:
        values = sum(bool(_VALUE.fullmatch(cell)) for cell in self.cells)
        return values >= 3 or values == self.nonempty_count == 2


def open_delimited_table(
    input_file: InputFile, encoding: str, is_header: Callable[[list[str]], bool], counts: Counter[str]
) -> InputTable:
    with closing(iter_text_blocks(input_file, encoding, _HEAD_CHARS)) as blocks:
        head = next(blocks, "")
    if "\0" in head:
        raise build_encoding_error(input_file.origin, encoding)
    if not head.strip():
        raise InputError(f"{input_file.origin} is empty")
    delimiter = "," if input_file.converted_from else _detect_delimiter(head)
    head_rows = _iter_rows(input_file.origin, head, delimiter, 1, strict=False)
    rows, all_rows = tee(islice((row for row in head_rows if any(map(str.strip, row.cells))), _HEAD_ROWS))
    header, body_index = _find_header(input_file.origin, rows, is_header)
    leading_rows = list(islice(all_rows, body_index))
    body = list(islice(all_rows, 1))

    names = list(header.cells) if header else []
    while names and not names[-1].strip():
        names.pop()
    first = next((row for row in chain(body, all_rows) if not _is_note(row.cells)), None)
    width = max(len(first.cells) if first else 0, len(names))
    headers = assign_labels(input_file.origin, names + [""] * (width - len(names)))
    start = body[0].line if body else head.count("\n") + 1
    header_text = f"header on line {header.line}" if header else "no header"
    dialect = f"text separated by {_DELIMITER_NAMES.get(delimiter, repr(delimiter))}"
    description = f"{input_file.converted_from or dialect}, {header_text}"

    def iter_chunks() -> Iterator[pl.DataFrame]:
        line = 1
        for block in _align_blocks(map(str.encode, iter_text_blocks(input_file, encoding))):
            if line < start:
                *titles, block = block.split(b"\n", start - line)
                line += len(titles)
            if block:
                ends = _find_line_ends(block)
                if len(ends) < len(block):
                    yield _parse_block(table, TextBlock(block, line), ends, counts)
                line += len(ends)

    table = InputTable(
        input_file, description, headers, iter_chunks, has_header=header is not None, is_delimited=True
    )
    table.delimiter = delimiter
    table.titles = [row.cells for row in leading_rows[:-1] if header]
    if body and len(head) < _HEAD_CHARS:
        table.body = TextBlock(head.encode().split(b"\n", start - 1)[-1], start)
    return table


def load_samples(tables: Iterable[InputTable], counts: Counter[str]) -> None:
    """Set `sample` to all the rows of each of `tables` that can share one call of the parser with others.

    Most of the cost of parsing a small file is per call. After an error, each file is left to `iter_chunks`.
    """
    # The parser drops a byte order mark only at the start of its input.
    small_tables = (one for one in tables if one.body and not one.body.data.startswith(codecs.BOM_UTF8))
    for _, run in groupby(small_tables, lambda table: (table.delimiter, list(table.headers))):
        if len(group := list(run)) > 1:
            with suppress(InputError):
                _parse_bodies(group, counts)


def _parse_bodies(tables: list[InputTable], counts: Counter[str]) -> None:
    bodies, note_counts = [table.body for table in tables if table.body], Counter[str]()
    data = b"".join(body.data for body in bodies)
    ends = _find_line_ends(data)
    rows = _parse_block(tables[0], TextBlock(data, 0), ends, note_counts)
    first_lines = np.searchsorted(ends, np.cumsum([0, *(len(body.data) for body in bodies[:-1])]))
    lines = rows["line"].to_numpy()
    starts = np.searchsorted(lines, first_lines)
    # Unless each file starts a row, a quoted cell may run from one file into the next.
    if starts[-1] < len(lines) and np.array_equal(lines[starts], first_lines):
        lengths = np.diff(starts, append=len(lines))
        offsets = np.repeat([body.first_line for body in bodies] - first_lines, lengths)
        rows = rows.with_columns(line=lines + offsets)
        for table, start, length in zip(tables, starts.tolist(), lengths.tolist(), strict=True):
            table.sample = rows.slice(start, length)
        counts.update(note_counts)


def _find_line_ends(data: bytes) -> Ints:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))


def _detect_delimiter(head: str) -> str:
    candidates = [delimiter for delimiter in _DELIMITER_NAMES if delimiter in head]
    if len(candidates) < 2:
        # Loading the sniffer takes longer than the rest of a small import.
        return candidates[0] if candidates else ","
    lines = (line[:_SNIFFED_CHARS] for line in head.split("\n") if re.search("[0-9]", line))
    sample = "\n".join(_CONTENT.sub("1", line) for line in islice(lines, _SNIFFED_LINES))
    return _sniff_delimiter(sample or head[:1000])


@cache
def _get_sniffer() -> Any:
    return duckdb.connect(config={"threads": 1})


@lru_cache(maxsize=64)
def _sniff_delimiter(sample: str) -> str:
    """Return DuckDB's guess of the delimiter. Its guesses of types and title rows can lose data."""
    with TemporaryDirectory(prefix="pit-replay-") as directory, _get_sniffer().cursor() as sniffer:
        path = Path(directory) / "sample.csv"
        path.write_text(f"{sample}\n", encoding="utf-8")
        # Bound parameters would make DuckDB import pandas.
        quoted = str(path).replace("'", "''")
        settings = "all_varchar=true, null_padding=true, strict_mode=false, quote='\"', escape='\"'"
        query = f"select Delimiter from sniff_csv('{quoted}', {settings})"
        try:
            return str(sniffer.execute(query).fetchone()[0])
        except duckdb.Error:
            return ","


def _iter_rows(
    origin: str, text: str, delimiter: str, first_line: int, strict: bool = True
) -> Iterator[_CsvRow]:
    lines = map(re.Match.group, _LINE.finditer(text))
    reader, line = csv.reader(lines, delimiter=delimiter, strict=strict), first_line
    try:
        for cells in reader:
            if cells:
                yield _CsvRow(line, cells)
            line = first_line + reader.line_num
    except csv.Error:
        raise RowError(
            f"{origin}, line {line}: a quotation mark is not closed, "
            f"or a cell is past the limit of {csv.field_size_limit():,} characters",
            [line],
        ) from None


def _find_header(
    origin: str, rows: Iterable[_CsvRow], is_header: Callable[[list[str]], bool]
) -> tuple[_CsvRow | None, int]:
    """Return the header row, if any, and the index of the first data row. Rows above both are titles."""
    first = above = None
    for index, row in enumerate(rows):
        if row.is_data and not _is_note(row.cells):
            if above and above.nonempty_count >= max(row.nonempty_count - 1, 3):
                return (None, index - 1) if above.has_values else (above, index)
            return None, index
        if is_header(row.cells):
            return row, index + 1
        first, above = first or row, row
    if first is None:
        raise InputError(f"{origin} is empty")
    return (None, 0) if first.has_values else (first, 1)


def _is_note(cells: list[str]) -> bool:
    """Return whether a row is a comment, or a sentence such as a vendor's footer."""
    is_sentence = len(cells) == 1 and len(re.findall(r"[^\W\d]{2} ", cells[0])) >= 2
    return (is_sentence and len(re.findall(r"[;\t|]", cells[0])) < 2) or cells[0].startswith("# ")


def _align_blocks(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Join each block that ends inside a quoted cell to the next one."""
    for block in blocks:
        quotes = np.count_nonzero(np.frombuffer(block, np.uint8) == ord('"'))
        yield block + next(blocks, b"") if quotes % 2 else block


def _parse_block(table: InputTable, block: TextBlock, line_ends: Ints, counts: Counter[str]) -> pl.DataFrame:
    labels, delimiter = list(table.headers), table.delimiter or ","
    skipped: list[int] = []
    invalid_rows: list[Any] = []

    def handle_invalid_row(row: Any) -> str:
        if row.text.strip(f'{delimiter} \t"'):
            first_line = row.text[:1000].partition("\n")[0]
            if not _is_note(next(csv.reader([first_line], delimiter=delimiter), [""])):
                invalid_rows.append(row)
                return "error"
            counts[NOTES] += 1
        skipped.append(row.number - 1)
        return "skip"

    try:
        cells = arrow_csv.read_csv(
            pa.BufferReader(block.data),
            arrow_csv.ReadOptions(column_names=labels, use_threads=False, block_size=len(block.data) + 1),
            arrow_csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=handle_invalid_row
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(labels, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
                include_columns=[label for label in labels if label not in table.unused],
            ),
        )
    except pa.ArrowInvalid as error:
        if not invalid_rows:
            raise InputError(f"{table.origin} cannot be read from line {block.first_line}: {error}") from None
        row = invalid_rows[0]
        line = _find_row_lines(table.origin, block, delimiter, row.number)[-1]
        column = labels[row.actual_columns] if row.actual_columns < len(labels) else len(labels) + 1
        raise RowError(
            f"{table.origin}, line {line}, column {column}: "
            f"the row has {row.actual_columns} cells where {len(labels)} are expected",
            [line],
        ) from None
    starts = np.flatnonzero(np.diff(line_ends, prepend=-1) > 1) + block.first_line
    row_count = len(cells) + len(skipped)
    if row_count != len(starts):
        starts = np.array(_find_row_lines(table.origin, block, delimiter, row_count))
    lines = pl.Series("line", np.delete(starts, skipped) if skipped else starts)
    return pl.DataFrame([*map(pl.Series, cells.column_names, cells.columns), lines])


def _find_row_lines(origin: str, block: TextBlock, delimiter: str, row_count: int) -> list[int]:
    """Return the starting line of each of the first `row_count` rows, whose cells may span lines."""
    rows = _iter_rows(origin, block.data.decode(), delimiter, block.first_line)
    return [row.line for row in islice(rows, row_count)]


def drop_non_data_rows(frame: pl.DataFrame, column: str, header: str) -> pl.DataFrame:
    """Drop blank rows, and the rows of concatenated files in which `column` repeats its `header`."""
    values = frame[column]
    if not values.null_count() and (values >= "0").all() and (values < ":").all():  # All start with a digit.
        return frame
    blank = pl.all_horizontal(pl.exclude("line").str.strip_chars().fill_null("") == "")
    return frame.filter(~blank & pl.col(column).str.strip_chars("\ufeff ").ne_missing(header or "\0"))
