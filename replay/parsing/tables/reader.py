"""Opens a file as a table, whatever its format."""

import re
from collections import Counter
from collections.abc import Callable, Collection

import polars as pl

from replay.errors import InputError
from replay.parsing.column_parser import ColumnParser
from replay.parsing.tables import json_rows
from replay.parsing.tables.conversion import iter_converted_files
from replay.parsing.tables.delimited import drop_non_data_rows, open_delimited_table
from replay.parsing.tables.format_options import FormatOptions
from replay.parsing.tables.formats import FormatNormalizer
from replay.parsing.tables.input_files import InputFile, PathLike, iter_input_files
from replay.parsing.tables.parquet import open_parquet_table
from replay.parsing.tables.table import InputTable, normalize_header, open_text

MAX_TABLE_ROWS = 20_000_000
MAX_TABLE_BYTES = 2**31

_GROUPED_NUMBER = r"^\s*[-+]?[1-9][0-9]{0,2}\.[0-9]{3}\s*$"


def open_table(
    file: InputFile, encoding: str, is_header: Callable[[list[str]], bool], counts: Counter[str]
) -> InputTable:
    """Open `file` for reading in chunks. `is_header` tells a header row from the titles above it."""
    encoding = "utf-8" if file.converted_from else encoding
    with file.open() as content:
        start = content.read(4)
    if start == b"PAR1" or file.name.lower().endswith(".parquet"):
        return open_parquet_table(file)
    with open_text(file, encoding) as text:
        head = text.read(4096).lstrip("\ufeff \t\r\n")
    if re.match(r"\[\s*[\[{\]]", head):
        return json_rows.open_json_array_table(file, encoding)
    if re.match(r"\{\s*\n", head):
        raise InputError(f"{file.origin} is one JSON object: save its array of rows, or JSON Lines")
    if head.startswith("{"):
        return json_rows.open_json_lines_table(file, encoding)
    return open_delimited_table(file, encoding, is_header, counts)


def read_table(
    path: PathLike,
    options: FormatOptions | None = None,
    *,
    times: Collection[str] = (),
    numbers: Collection[str] = (),
    texts: Collection[str] = (),
) -> ColumnParser:
    """Read one file whole, and return a parser whose `frame` has its columns and `line`.

    A column whose header matches one of `times`, `numbers` or `texts`, apart from case and punctuation,
    takes that name; none is required. Times and numbers are normalized for `parse_times` and `parse_floats`.
    """
    options, counts = options or FormatOptions(), Counter[str]()
    names = {normalize_header(name): name for name in (*times, *numbers, *texts)}

    def is_header(cells: list[str]) -> bool:
        return len(names.keys() & map(normalize_header, cells)) >= min(len(names), 2)

    parser = None
    for file in iter_converted_files(iter_input_files([path], counts), options.sheet):
        if parser is not None:
            raise InputError(f"{path} holds several files, and one is expected")
        table = open_table(file, options.encoding, is_header, counts)
        parser = _read_columns(table, names)
    assert parser is not None
    frame, numbers = parser.frame, [name for name in numbers if name in parser.frame]
    # Such a file has few numbers to show its decimal mark, so the delimiter counts too.
    normalizer = FormatNormalizer(options, "point" if table.delimiter == "," else None)
    number_columns = normalizer.normalize_numbers(parser, numbers)
    if table.delimiter == ";" and normalizer.decimal is None:
        _validate_decimal_points(parser, numbers)
    time_columns = [normalizer.normalize_times(parser, name) for name in times if name in frame]
    return parser.with_frame(frame.with_columns(*number_columns, *time_columns))


def _validate_decimal_points(parser: ColumnParser, columns: list[str]) -> None:
    """Raise `InputError` if each point in `columns` may be a thousands separator."""
    are_grouped = {name: parser.frame[name].str.contains(_GROUPED_NUMBER) for name in columns}
    if all((parser.frame[name].str.contains(r"\.") == mask).all() for name, mask in are_grouped.items()):
        reason = "may have a decimal point or a thousands separator: give --decimal point or comma"
        for name, mask in are_grouped.items():
            parser.reject_rows(mask, name, reason)


def _read_columns(table: InputTable, names: dict[str, str]) -> ColumnParser:
    """Concatenate the chunks of `table`, and rename each column whose normalized header is in `names`."""
    labels: dict[str, str] = {}
    for label, header in table.headers.items():
        if (name := names.get(normalize_header(header))) and labels.setdefault(name, label) != label:
            raise InputError(f"{table.origin} has two columns for {name}")
    table.validate_readable(labels.values())
    chunks, row_count, byte_count = [], 0, 0
    for chunk in table.iter_chunks():
        chunks.append(chunk)
        row_count, byte_count = row_count + len(chunk), byte_count + int(chunk.estimated_size())
        if row_count > MAX_TABLE_ROWS or byte_count > MAX_TABLE_BYTES:
            limit = f"{MAX_TABLE_ROWS:,} rows or {MAX_TABLE_BYTES >> 30} GiB"
            raise InputError(f"{table.origin} is past the limit of {limit}")
    schema = dict.fromkeys(table.headers, pl.String) | {"line": pl.Int64}
    frame = pl.concat(chunks, how="vertical_relaxed") if chunks else pl.DataFrame(schema=schema)
    if table.is_delimited:
        key = next(iter(labels.values() or table.headers))
        frame = drop_non_data_rows(frame, key, table.headers[key])
        # A trailing delimiter makes a column without a header or a value.
        unnamed = [label for label, header in table.headers.items() if table.has_header and not header]
        if (label := list(table.headers)[-1]) in unnamed:
            reason = "is a cell too many, so others may have moved"
            ColumnParser(frame, table.origin).reject_rows(frame[label].str.contains(r"\S"), label, reason)
        frame = frame.drop(label for label in unnamed if not frame[label].count())
    headers = {label: header for label, header in table.headers.items() if header} | labels
    return ColumnParser(frame.rename({label: name for name, label in labels.items()}), table.origin, headers)
