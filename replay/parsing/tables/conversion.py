"""Converts Feather files and workbooks to formats that can be read in chunks, within a memory limit."""

import codecs
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from replay.errors import InputError
from replay.parsing.tables import conversion_worker as worker
from replay.parsing.tables.input_files import (
    FEATHER_SUFFIXES,
    MAX_EXPANSION_RATIO,
    WORKBOOK_SUFFIXES,
    InputFile,
    open_binary,
)

# The memory limit counts what threads and allocators reserve, which grows with the number of cores.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}


def iter_converted_files(files: Iterable[InputFile], sheet: str | None) -> Iterator[InputFile]:
    """Yield `files`, with a temporary Parquet file for a Feather file, and a CSV file for a workbook."""
    for file in files:
        name = file.name.lower().removesuffix(".gz").removesuffix(".zst")
        is_workbook = name.endswith(WORKBOOK_SUFFIXES) and not _is_text(file)
        if not is_workbook and not name.endswith(FEATHER_SUFFIXES):
            yield file
            continue
        with TemporaryDirectory(prefix="pit-replay-") as directory:
            format = "a workbook" if is_workbook else "Feather"
            target = _convert_file(file, format, Path(directory), sheet)
            yield replace(
                file, open_stored=partial(open_binary, target), converted_from=format, is_cached=False
            )


def _is_text(file: InputFile) -> bool:
    """Return whether `file` is neither binary nor markup. Some sites name their CSV downloads .xls."""
    with file.open() as content:
        return not content.read(4).lstrip(codecs.BOM_UTF8).startswith((b"PK", b"\xd0\xcf", b"<"))


def _convert_file(file: InputFile, format: str, directory: Path, sheet: str | None) -> Path:
    source, target = directory / "source", directory / "target"
    with file.open() as content, source.open("wb") as copy:
        shutil.copyfileobj(content, copy)
    max_bytes = file.allowance_bytes + MAX_EXPANSION_RATIO * file.stored_bytes
    arguments = [format, str(source), str(target), str(max_bytes), *([] if sheet is None else [sheet])]
    command = [sys.executable, "-P", worker.__file__, *arguments]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, env=os.environ | _ENVIRONMENT, check=False
    )
    if result.returncode == worker.EXIT_EXPANDED:
        file.validate_expansion(max_bytes + 1, file.stored_bytes)
    if result.returncode:
        reason = result.stdout.decode(errors="replace").partition("\n")[0][:300]
        limit = f"the limit of {worker.MAX_MEMORY_BYTES >> 30} GiB of memory"
        reason = reason or f"it is damaged, or needs more than {limit}; save it as CSV or Parquet"
        raise InputError(f"{file.origin} cannot be read as {format}: {reason}")
    return target
