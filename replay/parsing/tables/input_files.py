"""Expands paths, directories, globs and archives to the files that they contain."""

import glob
import hashlib
import io
import os
import zlib
from collections import Counter
from collections.abc import Buffer, Callable, Iterable, Iterator
from compression.zstd import ZstdError, ZstdFile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from gzip import BadGzipFile, GzipFile
from lzma import LZMAError
from pathlib import Path, PurePath
from tempfile import NamedTemporaryFile
from typing import IO, Any
from zipfile import BadZipFile, ZipFile, ZipInfo

from replay.errors import InputError
from replay.parsing.tables.dbn import DbnReader, is_dbn

type PathLike = str | os.PathLike[str]

EXPANSION_ALLOWANCE_BYTES = 32 * 2**20
MAX_EXPANSION_RATIO = 200
"""Maximum ratio of expanded to stored size, beyond the allowance. Market data stays far below it."""
MAX_ZIP_INDEX_BYTES = 16 * 2**20
"""Limits a zip's central directory, which is read whole: about 200,000 members."""
MAX_JSON_BYTES = 128 * 2**20
"""Limits a JSON document, which is read whole, and so the longest line of any valid input."""

OTHER_FILES = "files of other types passed over"

FEATHER_SUFFIXES = (".feather", ".ftr", ".arrow", ".arrows", ".ipc")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

_MAX_CACHED_BYTES = 2**19
"""An input is opened several times, so one up to this size is kept in memory."""
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
_SUFFIXES = (
    *_TEXT_SUFFIXES,
    ".parquet",
    ".pq",
    *FEATHER_SUFFIXES,
    *WORKBOOK_SUFFIXES,
    ".dbn",
    ".gz",
    ".zst",
    ".zip",
)
_UNREAD_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.zst", ".7z", ".rar", ".bz2", ".xz")
_DATABENTO_JOB_FILES = ("manifest.json", "metadata.json", "condition.json", "symbology.json", "symbology.csv")
_GZIP, _ZIP = b"\x1f\x8b", (b"PK\x03\x04", b"PK\x05\x06")
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
"""A data frame, and the skippable frame with which pzstd starts a file."""
_CORRUPTION_ERRORS = EOFError, zlib.error, LZMAError, ZstdError, BadGzipFile, BadZipFile, NotImplementedError


@dataclass(frozen=True)
class InputFile:
    origin: str
    """The path for error messages, including that of the enclosing archive."""
    name: str
    """The base name."""
    open_stored: Callable[[], IO[bytes]]
    stored_bytes: int
    allowance_bytes: int
    """This file's share of `EXPANSION_ALLOWANCE_BYTES`."""
    converted_from: str | None = None
    """The original format, if the content is a conversion to Parquet or to UTF-8 CSV."""
    is_cached: bool = False
    """Once opened, it stays readable after its archive is closed or its temporary copy is deleted."""

    def validate_expansion(self, expanded_bytes: int, stored_bytes: int) -> None:
        _validate_expansion(self.origin, expanded_bytes - self.allowance_bytes, stored_bytes)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the content: decompressed if it is gzip or zstd, and as CSV if it is DBN."""
        try:
            with self.open_stored() as stored:
                content, start = stored, stored.read(4)
                stored.seek(0)
                if (is_zstd := start in _ZSTD) or start.startswith(_GZIP):
                    decompressor = ZstdFile(stored) if is_zstd else GzipFile(fileobj=stored, mode="rb")
                    content = buffered = io.BufferedReader(_BoundedReader(self, stored, decompressor))
                    start = buffered.peek(4)
                yield io.BufferedReader(DbnReader(self.origin, content)) if is_dbn(start) else content
        except _CORRUPTION_ERRORS as error:
            raise _build_corruption_error(self.origin, error) from None


class _BoundedReader(io.RawIOBase):
    """Checks the expansion limit while decompressing, since a stream's stated size is unreliable."""

    def __init__(self, input_file: InputFile, stored: IO[bytes], content: GzipFile | ZstdFile) -> None:
        self._file, self._stored, self._content = input_file, stored, content

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        count = self._content.readinto(memoryview(buffer)[: 2**22])
        consumed = min(self._stored.tell(), self._file.stored_bytes)
        self._file.validate_expansion(self._content.tell(), consumed)
        return count


def _validate_expansion(origin: str, excess_bytes: int, stored_bytes: int) -> None:
    if excess_bytes > MAX_EXPANSION_RATIO * stored_bytes:
        limit = f"the limit of {MAX_EXPANSION_RATIO} times its size"
        raise InputError(f"{origin} expands past {limit}: unpack it first")


def _build_corruption_error(origin: str, error: Exception) -> InputError:
    return InputError(f"{origin} is truncated or damaged: {error}")


def iter_input_files(paths: Iterable[PathLike], counts: Counter[str]) -> Iterator[InputFile]:
    """Yield each file once, in the order of `paths`. Directories and globs are sorted by name."""
    files = [file for path in paths for file in _expand_path(Path(path).expanduser(), counts)]
    for path in {file.resolve(): file for file in files}.values():
        if path.name.lower().endswith(_UNREAD_SUFFIXES):
            raise InputError(f"{path} is of a type that is not read: unpack it, or save it as CSV")
        with ExitStack() as stack:
            stored = path if path.is_file() else _copy_pipe(path, stack)
            _verify_checksum(path)
            with stored.open("rb", buffering=0) as file:
                is_small = (size := os.fstat(file.fileno()).st_size) <= _MAX_CACHED_BYTES
                content = file.read(-1 if is_small else 4)
            is_zip = content.startswith(_ZIP)
            if (is_zip and path.suffix.lower() not in WORKBOOK_SUFFIXES) or path.suffix.lower() == ".zip":
                yield from _iter_zip_members(str(path), stored, counts)
            else:
                opener = partial(io.BytesIO, content) if is_small else partial(open_binary, stored)
                yield InputFile(
                    str(path), path.name, opener, size, EXPANSION_ALLOWANCE_BYTES, is_cached=is_small
                )


def open_binary(path: Path) -> IO[bytes]:
    return path.open("rb")


def _copy_pipe(pipe: Path, stack: ExitStack[Any]) -> Path:
    """Copy `pipe` to a temporary file, since an input is opened more than once."""
    copy = stack.enter_context(NamedTemporaryFile(prefix="pit-replay-"))  # noqa: SIM115
    with pipe.open("rb") as source:
        line_bytes = 0
        for block in iter(partial(source.read, 2**20), b""):
            line_bytes = 0 if b"\n" in block or b"\r" in block else line_bytes + len(block)
            if line_bytes > MAX_JSON_BYTES:
                raise InputError(f"{pipe} has a line past the limit of {MAX_JSON_BYTES >> 20} MiB for a pipe")
            copy.write(block)
    copy.flush()
    return Path(copy.name)


def _expand_path(path: Path, counts: Counter[str]) -> list[Path]:
    if path.exists() and not path.is_dir():
        return [path]
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise InputError(f"{path}: no such file or directory")
    files = [file for match in matches for file in (_walk_directory(match) if match.is_dir() else [match])]
    if data_files := [file for file in files if _is_data(file, counts)]:
        return data_files
    raise InputError(f"{path} holds no file that ends in {', '.join(_SUFFIXES)}")


def _walk_directory(root: Path) -> Iterator[Path]:
    for directory, subdirectories, names in root.walk():
        if "_delta_log" in subdirectories:
            subdirectories.clear()
            continue
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield from (directory / name for name in sorted(names))


def _is_data(file: PurePath, counts: Counter[str]) -> bool:
    if file.name.startswith((".", "~$")) or "__MACOSX" in file.parts or file.suffix == ".CHECKSUM":
        return False
    is_data = file.suffix.lower() in _SUFFIXES and file.stem.lower() not in ("readme", "license")
    is_data &= file.name not in _DATABENTO_JOB_FILES
    counts[OTHER_FILES] += not is_data
    return is_data


def _verify_checksum(path: Path) -> None:
    """Raise `InputError` if `path` does not match the SHA-256 in a .CHECKSUM file, as Binance publishes."""
    if os.path.isfile(checksum_path := f"{path}.CHECKSUM"):  # noqa: PTH113
        with path.open("rb") as file, Path(checksum_path).open("rb") as checksum_file:
            actual = hashlib.file_digest(file, "sha256").hexdigest()
            if checksum_file.read(len(actual)).lower() != actual.encode():
                raise InputError(
                    f"{path} does not match the checksum in {checksum_path}; download both again"
                )


class _BoundedZipSource(io.FileIO):
    """Limits the one `read` call in which `ZipFile` loads the central directory."""

    is_opening = True

    def read(self, size: int | None = -1, /) -> bytes:
        if self.is_opening and (size or 0) > MAX_ZIP_INDEX_BYTES:
            raise OverflowError
        return super().read(size)


def _iter_zip_members(origin: str, path: Path, counts: Counter[str]) -> Iterator[InputFile]:
    with _BoundedZipSource(path) as file:
        try:
            archive = ZipFile(file)
        except OverflowError:
            limit = f"the limit of {MAX_ZIP_INDEX_BYTES >> 20} MiB"
            raise InputError(f"{origin} has a list of members past {limit}: unpack it first") from None
        except (*_CORRUPTION_ERRORS, ValueError) as error:
            raise _build_corruption_error(origin, error) from None
        file.is_opening = False
        entries = sorted(archive.infolist(), key=lambda entry: entry.filename)
        entries = [
            entry for entry in entries if not entry.is_dir() and _is_data(PurePath(entry.filename), counts)
        ]
        if not entries:
            raise InputError(f"{origin} holds no file that ends in {', '.join(_SUFFIXES[:-1])}")
        expanded = sum(entry.file_size for entry in entries)
        _validate_expansion(origin, expanded - EXPANSION_ALLOWANCE_BYTES, path.stat().st_size)
        for entry in entries:
            entry_origin = f"{origin}/{entry.filename}"
            if entry.flag_bits & 1 or entry.filename.lower().endswith((".zip", *_UNREAD_SUFFIXES)):
                raise InputError(f"{entry_origin} is encrypted, or an archive in an archive: unpack it first")
            name, allowance = PurePath(entry.filename).name, EXPANSION_ALLOWANCE_BYTES // len(entries)
            is_small = entry.file_size <= _MAX_CACHED_BYTES
            opener = _build_caching_opener(archive, entry) if is_small else partial(archive.open, entry)
            yield InputFile(entry_origin, name, opener, entry.compress_size, allowance, is_cached=is_small)


def _build_caching_opener(archive: ZipFile, entry: ZipInfo) -> Callable[[], IO[bytes]]:
    @cache
    def read_content() -> bytes:
        with archive.open(entry) as member:
            return member.read(entry.file_size + 1)

    return lambda: io.BytesIO(read_content())
