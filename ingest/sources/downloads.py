"""Wraps a downloaded vendor file as the result of a backfill task."""

import gzip
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from ingest.backfill import Fetched, Series
from ingest.delivery import Delivery, Options
from ingest.sources import files
from replay.errors import InputError
from replay.parsing.tables.input_files import iter_input_files
from replay.parsing.tables.table import iter_text_blocks


def wrap_download(series: Series, path: Path, **batch_fields: Any) -> Fetched:
    """Return a `Fetched` that parses the zip or gzip at `path`. `batch_fields` are set on each `Delivery`."""
    options = Options(venue=series.venue, timeframe=series.timeframe or None, source=series.source)
    skipped = Counter[str]()

    def iter_batches() -> Iterator[Delivery]:
        # A commit that fails validation reads the file again.
        skipped.clear()
        try:
            for batch in files.read_files([path], options, counts=skipped):
                yield replace(batch, source=series.source, **batch_fields)
        except InputError as error:
            # The temporary directory differs in each run, and is gone when the user reads the message.
            error.args = (str(error).replace(f"{path.parent}/", ""),)
            raise

    return Fetched(iter_batches, counts=skipped, remove_lines=partial(_blank_lines, path))


def _blank_lines(path: Path, line_numbers: set[int]) -> dict[int, str]:
    """Blank lines of the file at `path`, so that the others keep their numbers, and return their text.

    Return nothing if the archive is damaged, or has several files and so ambiguous line numbers.
    """
    removed, copy = dict[int, str](), path.with_suffix(".partial")
    try:
        for index, file in enumerate(iter_input_files([path], Counter())):
            if index:
                return {}
            with ExitStack() as stack:
                output, first_line = _open_compressed(stack, copy, path.suffix, file.name), 1
                for block in iter_text_blocks(file, "utf-8"):
                    lines = block.split("\n")
                    for number in line_numbers.intersection(range(first_line, first_line + len(lines) - 1)):
                        removed[number], lines[number - first_line] = lines[number - first_line], ""
                    output.write("\n".join(lines).encode())
                    first_line += len(lines) - 1
    except InputError:
        return {}
    copy.replace(path)
    return removed


def _open_compressed(stack: ExitStack, path: Path, suffix: str, name: str) -> IO[bytes] | gzip.GzipFile:
    if suffix != ".zip":
        return stack.enter_context(gzip.GzipFile(path, "wb", compresslevel=1))
    archive = stack.enter_context(zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1))
    return stack.enter_context(archive.open(name, "w", force_zip64=True))
