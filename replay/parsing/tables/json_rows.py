"""Reads JSON Lines, and JSON arrays, whose rows count as lines. Every cell is read as a string."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from replay.errors import InputError
from replay.parsing.json_decoding import JsonError, decode_json, is_too_deep
from replay.parsing.tables.input_files import MAX_JSON_BYTES, InputFile
from replay.parsing.tables.table import (
    BLOCK_CHARS,
    MAX_LINE_LENGTH,
    InputTable,
    assign_labels,
    compute_chunk_rows,
    iter_text_blocks,
    open_text,
)

MAX_JSON_KEYS = 250

_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])
_CELLS = msgspec.json.Decoder(list[msgspec.Raw])


class _JsonBlock(NamedTuple):
    objects: list[bytes]
    lines: Sequence[int]


def open_json_lines_table(input_file: InputFile, encoding: str) -> InputTable:
    def iter_blocks() -> Iterator[_JsonBlock]:
        start = 1
        for text in iter_text_blocks(input_file, encoding):
            lines = text.encode().splitlines()
            nonempty = list(filter(bytes.strip, lines))
            numbers: Sequence[int] = range(start, start + len(lines))
            if len(nonempty) < len(lines):
                numbers = [number for number, line in zip(numbers, lines, strict=True) if line.strip()]
            yield _JsonBlock(nonempty, numbers)
            start += len(lines)

    return _build_table(input_file, "JSON Lines", iter_blocks)


def read_json_document(input_file: InputFile, encoding: str) -> bytes:
    """Return the whole file as UTF-8. Raise `InputError` beyond `MAX_JSON_BYTES`."""
    document = bytearray()
    with open_text(input_file, encoding) as text:
        for block in iter(partial(text.read, BLOCK_CHARS), ""):
            document += block.encode()
            if len(document) > MAX_JSON_BYTES:
                limit = f"the limit of {MAX_JSON_BYTES >> 20} MiB"
                raise InputError(f"{input_file.origin} is JSON past {limit}: write JSON Lines")
    return bytes(document)


def open_json_array_table(input_file: InputFile, encoding: str) -> InputTable:
    """Open an array of objects, or of arrays, as exchange APIs return candles."""
    document = read_json_document(input_file, encoding)
    try:
        rows = decode_json(document, list[msgspec.Raw])
    except JsonError as error:
        raise InputError(f"{input_file.origin}: {error}") from None
    has_header = not re.match(rb"\s*\[\s*\[", document)
    sizes = np.fromiter(map(len, rows), np.int32, len(rows))
    for row in np.flatnonzero(sizes > MAX_LINE_LENGTH)[:1]:
        limit = f"the limit of {MAX_LINE_LENGTH:,} bytes"
        raise InputError(f"{input_file.origin}, line {row + 1}: the row is past {limit}")
    boundaries = np.searchsorted(sizes.cumsum(dtype=np.int32), range(0, len(document), BLOCK_CHARS))

    def encode_object(row: msgspec.Raw) -> bytes:
        if has_header or memoryview(row)[0] != ord("["):
            return bytes(row).replace(b"\n", b" ")
        return msgspec.json.encode(dict(enumerate(_CELLS.decode(row), 1))).replace(b"\n", b" ")

    def iter_blocks() -> Iterator[_JsonBlock]:
        for start, stop in pairwise([*boundaries.tolist(), len(rows)]):
            yield _JsonBlock(list(map(encode_object, rows[start:stop])), range(start + 1, stop + 1))

    return _build_table(input_file, "a JSON array", iter_blocks, has_header)


def _build_table(
    input_file: InputFile,
    format: str,
    iter_blocks: Callable[[], Iterator[_JsonBlock]],
    has_header: bool = True,
) -> InputTable:
    # Each row has its own keys, so finding the columns takes a full pass.
    keys: dict[str, None] = {}
    for block in iter_blocks():
        keys |= dict.fromkeys(_collect_keys(input_file.origin, block))
        if len(keys) > MAX_JSON_KEYS:
            raise InputError(f"{input_file.origin} has more than the limit of {MAX_JSON_KEYS} different keys")
    if not keys and any(block.objects for block in iter_blocks()):
        raise InputError(f"{input_file.origin} has rows without any field")
    headers = assign_labels(input_file.origin, keys if has_header else [""] * len(keys))
    key_by_label = dict(zip(headers, keys, strict=True))

    def iter_chunks() -> Iterator[pl.DataFrame]:
        for objects, lines in iter_blocks():
            while objects:
                used = {key: label for label, key in key_by_label.items() if label not in table.unused}
                step = compute_chunk_rows(len(used))
                try:
                    frame = pl.read_ndjson(b"\n".join(objects[:step]), schema=dict.fromkeys(used, pl.String))
                except pl.exceptions.PolarsError as error:
                    raise InputError(f"{table.origin} cannot be read from line {lines[0]}: {error}") from None
                frame.columns = list(used.values())
                yield frame.with_columns(line=pl.Series(lines[:step]))
                objects, lines = objects[step:], lines[step:]

    table = InputTable(input_file, format, headers, iter_chunks, has_header)
    return table


def _collect_keys(origin: str, block: _JsonBlock) -> dict[str, msgspec.Raw]:
    """Return the union of the rows' keys. Raise `InputError` for a row that is not a valid object."""
    keys: dict[str, msgspec.Raw] = {}
    # Depth is checked for the whole block, and row by row only to locate an error.
    with suppress(msgspec.DecodeError, RecursionError):
        if not is_too_deep(b"".join(block.objects)):
            for row in map(_OBJECT.decode, block.objects):
                keys |= row
            return keys
    for text, line in zip(*block, strict=True):
        try:
            keys |= decode_json(text, dict[str, msgspec.Raw])
        except JsonError as error:
            raise InputError(f"{origin}, line {line}: {error}") from None
    return keys
