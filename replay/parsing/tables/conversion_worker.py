"""Converts Feather to Parquet, or a workbook's sheet to CSV. It runs as a script, in its own process.

Both libraries allocate whatever a file declares, and a failed allocation can abort the process.
"""

import csv
import re
import resource
import sys
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

lazy import fastexcel
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

MAX_MEMORY_BYTES = 2**30
EXIT_INVALID, EXIT_EXPANDED = 3, 4

_OPEN_DOCUMENT = b"application/vnd.oasis.opendocument"
_STREAM_START = b"\xff" * 4
_BYTES_PER_ROW = 8
_BATCH_ROWS = 10_000
_DECIMAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_GROUPED_NUMBER = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_ERROR_DETAIL = re.compile(r"got 'Error\((\w+)\)'")
_ERROR_TEXTS = {"NA": "#N/A", "Div0": "#DIV/0!", "Name": "#NAME?"}
"""By fastexcel's name. The others, such as Ref, differ from their text only in case and punctuation."""
_DATETIME = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2}) ([0-9]{2}:[0-9:.]+)")


def convert_feather(source: Path, target: Path, max_bytes: int) -> None:
    content, expanded_bytes = pa.memory_map(str(source)), 0
    if content.read_at(len(_STREAM_START), 0) == _STREAM_START:
        reader = batches = pa.ipc.open_stream(content)
    else:
        reader = pa.ipc.open_file(content)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    schema = pa.schema(map(_replace_dictionary_views, reader.schema))
    with pq.ParquetWriter(target, schema, write_statistics=False) as writer:
        for batch in batches:
            expanded_bytes += max(batch.get_total_buffer_size(), len(batch) * _BYTES_PER_ROW)
            if expanded_bytes > max_bytes:
                sys.exit(EXIT_EXPANDED)
            batch.validate(full=True)
            writer.write_batch(batch.cast(schema))


def _replace_dictionary_views(field: Any) -> Any:
    """Polars stores categories as string views, which the Parquet writer rejects in a dictionary."""
    if pa.types.is_dictionary(field.type) and pa.types.is_string_view(field.type.value_type):
        return field.with_type(pa.dictionary(pa.int32(), pa.string()))
    return field


def convert_workbook(source: Path, target: Path, max_bytes: int, sheet_name: str | None = None) -> None:
    workbook = fastexcel.read_excel(content := source.read_bytes())
    if sheet_name is not None and sheet_name not in workbook.sheet_names:
        raise ValueError(f"it has no sheet {sheet_name!r}, only {', '.join(workbook.sheet_names)}")
    names = workbook.sheet_names if sheet_name is None else [sheet_name]
    if len(names) > 1:
        sheets = (workbook.load_sheet(name, header_row=None) for name in names)
        names = [sheet.name for sheet in sheets if sheet.height and sheet.visible == "visible"] or names[:1]
    if len(names) > 1:
        raise ValueError(f"give --sheet, as it has several: {', '.join(names)}")
    load_sheet = partial(workbook.load_sheet, names[0], header_row=None, skip_rows=0)
    texts, numbers = _read_texts(load_sheet(dtypes="string")), load_sheet(dtypes="float").to_arrow()
    if _OPEN_DOCUMENT in content[:100]:
        # This format stores a time of day as a duration, for which fastexcel has no text.
        columns = map(_fill_times_of_day, texts.columns, load_sheet(dtypes="duration").to_arrow().columns)
        texts = pa.record_batch(list(columns), texts.schema.names)
    with target.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        has_times = list(map(_has_times_of_day, texts.columns))
        for start in range(0, len(texts), _BATCH_ROWS):
            parts = (batch.slice(start, _BATCH_ROWS).columns for batch in (texts, numbers))
            for row in zip(*map(_format_cells, *parts, has_times), strict=True):
                # A title or a footer is one cell, as in a CSV file.
                max_bytes -= writer.writerow(row if any(row[1:]) else filter(None, row))
                if max_bytes < 0:
                    sys.exit(EXIT_EXPANDED)


def _read_texts(sheet: Any) -> Any:
    """Return the cells of `sheet`, with each error as a spreadsheet saves it in CSV, instead of null."""
    texts, failures = sheet.to_arrow_with_errors()
    errors = defaultdict[int, dict[int, str]](dict)
    for failure in failures.errors if failures else ():
        if match := _ERROR_DETAIL.search(failure.detail):
            row_index, column_index = failure.offset_position
            errors[column_index][row_index] = _ERROR_TEXTS.get(match[1], f"#{match[1].upper()}!")
    for index, errors_by_row in errors.items():
        cells = list(map(errors_by_row.get, count(), texts[index].to_pylist()))
        texts = texts.set_column(index, texts.field(index), pa.array(cells, pa.string()))
    return texts


def _fill_times_of_day(texts: Any, durations: Any) -> Any:
    pairs = zip(texts.to_pylist(), durations.to_pylist(), strict=True)
    return pa.array(
        [text if duration is None else text or str(duration) for text, duration in pairs], pa.string()
    )


def _has_times_of_day(texts: Any) -> bool:
    matches = map(_DATETIME.fullmatch, texts.drop_null().unique().to_pylist())
    return any(match and match[2] != "00:00:00" for match in matches)


def _format_cells(texts: Any, numbers: Any, has_times: bool) -> list[str | None]:
    """Return one column's cells. fastexcel's text rounds numbers, and pads a date or a time to both."""

    def format_cell(text: str | None, number: float | None) -> str | None:
        if text and number is not None and _DECIMAL.fullmatch(text):
            text = text if float(text) == number else repr(number)
            # Beside text cells with a decimal comma, 10.125 would be read as 10125.
            return f"{text}0" if _GROUPED_NUMBER.fullmatch(text) else text
        if text and (match := _DATETIME.fullmatch(text)):
            return match[2] if match[1] < "1900" else text if has_times else match[1]
        return text

    return list(map(format_cell, texts.to_pylist(), numbers.to_pylist()))


def main(format: str, source: str, target: str, max_bytes: str, *sheet_name: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # The inherited limit is lower.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    try:
        if format == "Feather":
            convert_feather(Path(source), Path(target), int(max_bytes))
        else:
            convert_workbook(Path(source), Path(target), int(max_bytes), *sheet_name)
    except MemoryError:
        raise
    except Exception as error:
        print(error)
        sys.exit(EXIT_INVALID)


if __name__ == "__main__":
    main(*sys.argv[1:])
