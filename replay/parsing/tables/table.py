"""A format-independent table of an input file, and the text decoding that its readers share."""

import codecs
import io
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import polars as pl

from replay.errors import InputError
from replay.parsing.tables.input_files import InputFile

CHUNK_ROWS = 1_000_000
BLOCK_CHARS = 8 * 2**20
MAX_LINE_LENGTH = 2**20
MAX_COLUMNS = 10_000

_CHUNK_CELLS = 12_000_000
_NO_ROWS = pl.DataFrame()


class TextBlock(NamedTuple):
    """Whole lines of UTF-8 text, each ending in a line feed."""

    data: bytes
    first_line: int


@dataclass
class InputTable:
    file: InputFile
    format: str
    """A description for the dry run."""
    headers: dict[str, str]
    """Each column's unique label in the chunks, and its header. Without a header, labels count from 1."""
    iter_chunks: Callable[[], Iterator[pl.DataFrame]]
    """Reads from the start. Each chunk has a `line` column."""
    has_header: bool = True
    is_delimited: bool = False
    delimiter: str | None = None
    body: TextBlock | None = None
    """All lines below the header of a small delimited file, for `load_samples`."""
    titles: list[list[str]] = field(default_factory=list)
    """The cells of each row above the header."""
    unused: set[str] = field(default_factory=set)
    """Labels that later chunks may leave out."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Columns that are yielded as nulls, each with the reason that it cannot be read."""
    sample: pl.DataFrame = field(default_factory=lambda: _NO_ROWS)
    """The first non-empty chunk, set while the layout is detected."""

    @property
    def origin(self) -> str:
        return self.file.origin

    @cached_property
    def labels(self) -> dict[str, str]:
        """The label of each normalized header."""
        return {normalize_header(header): label for label, header in self.headers.items()}

    def validate_readable(self, labels: Iterable[str]) -> None:
        for label in self.unreadable.keys() & labels:
            raise InputError(f"{self.origin}, column {label}: {self.unreadable[label]}")


@lru_cache(maxsize=1024)
def normalize_header(header: str) -> str:
    """Strip case, spaces and punctuation from `header`: `<Adj Close>` becomes `adjclose`."""
    return re.sub(r"[\W_]+", "", header.casefold())


def assign_labels(origin: str, headers: Iterable[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for position, header in enumerate(map(str.strip, headers), 1):
        if position > MAX_COLUMNS:
            raise InputError(f"{origin} has more than the limit of {MAX_COLUMNS:,} columns")
        label = header or str(position)
        # Polars would take a name of the form ^...$ or * for a pattern.
        while label in labels or label in ("line", "*") or (label[0], label[-1]) == ("^", "$"):
            label = f"{label} ({position})"
        labels[label] = header
    return labels


def compute_chunk_rows(columns: int) -> int:
    return min(CHUNK_ROWS, _CHUNK_CELLS // max(columns, 1))


@contextmanager
def open_text(input_file: InputFile, encoding: str) -> Generator[io.TextIOWrapper]:
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        with input_file.open() as content:
            yield io.TextIOWrapper(content, codec)
    except LookupError:
        raise InputError(f"unknown encoding {encoding!r}") from None
    except UnicodeError:
        raise build_encoding_error(input_file.origin, encoding) from None


def iter_text_blocks(input_file: InputFile, encoding: str, size: int | None = None) -> Generator[str]:
    """Yield blocks of whole lines, about `size` characters each. Every line ends in a line feed."""
    with open_text(input_file, encoding) as text:
        while block := text.read(size or BLOCK_CHARS):
            block += text.readline(MAX_LINE_LENGTH + 1)
            start = 0
            while len(block) - start > MAX_LINE_LENGTH:
                if not (start := block.rfind("\n", start, start + MAX_LINE_LENGTH + 1) + 1):
                    limit = f"the limit of {MAX_LINE_LENGTH:,} characters"
                    raise InputError(f"{input_file.origin} has a line past {limit}")
            yield block if block.endswith("\n") else f"{block}\n"


def build_encoding_error(origin: str, encoding: str) -> InputError:
    return InputError(f"{origin} is not {encoding} text: give --encoding, such as utf-16 or cp1252")
