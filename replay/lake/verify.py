"""Finds the files of a lake that are missing, truncated or altered."""

import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from replay.errors import LakeError
from replay.lake.files import DataFile, describe_file, read_footer, read_row_groups
from replay.lake.journal_cache import JournalCache
from replay.lake.log import DeltaLog, Snapshot
from replay.lake.log_index import read_log_index
from replay.lake.memos import read_memo
from replay.lake.storage import Location, Storage
from replay.lake.writer import THREAD_COUNT

_LOG = "_delta_log"
_ENTRY_PATTERN = re.compile(rf"{_LOG}/(\d{{20}})\.json")
_BLOCK_BYTES = 2**22


@dataclass
class VerificationResult:
    versions: int = 0
    files: int = 0
    problems: dict[str, str] = field(default_factory=dict)
    """Error messages, by path within the lake. Empty if the lake is intact."""

    def __str__(self) -> str:
        summary = f"{len(self.problems):,} damaged" if self.problems else "all whole"
        return f"checked the log and {self.files:,} files of {self.versions:,} versions: {summary}"


def verify(lake: Location, version: int | str | None = None) -> VerificationResult:
    """Check every byte of `version`, or of all unvacuumed versions, and the log, journal and memos."""
    log = DeltaLog(storage := Storage(lake))
    log_paths = [file.path for file in storage.list_files(_LOG)]
    numbers = [int(match[1]) for match in map(_ENTRY_PATTERN.fullmatch, log_paths) if match]
    if not numbers:
        raise LakeError(f"no lake at {storage.name}, or its {_LOG} directory is lost")
    problems: dict[str, str] = {}
    latest = None
    try:
        latest = log.load_latest()
    except LakeError as error:
        problems[_LOG] = str(error)
    selected = latest if version is None or latest is None else log.resolve_version(version)
    last_version = max(numbers) if latest is None else latest.version
    index = read_log_index(storage, last_version)
    problems |= index.errors
    problems |= _verify_checkpoints(storage, log_paths)

    if version is not None and selected is not None:
        versions = [selected.version]
    else:
        # A vacuum deletes a version's state first, and never that of the latest or a tagged one.
        meta_paths = {file.path for file in storage.list_files("kind=_meta")}
        unvacuumed = {number for number, path in index.state_paths.items() if path in meta_paths}
        versions = sorted({last_version, *unvacuumed, *(latest.state.tags.values() if latest else ())})
    sizes = {path: index.sizes[path] for path in index.find_referenced_paths(versions)}
    data_files = selected.get_files_by_path() if selected else {}
    if index.errors:
        # With entries lost, the others cannot tell which files were since removed.
        sizes = {path: file.size for path, file in data_files.items()}
    elif selected and (mismatches := selected.find_mismatched_paths(index)):
        problems[_LOG] = f"altered: its entries and its checkpoint disagree on {mismatches[0]}"

    def verify_file(path: str) -> str | None:
        problem = _verify_checksum(storage, path, sizes[path])
        return problem or (_verify_statistics(storage, data_files[path]) if path in data_files else None)

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        results = zip(sizes, pool.map(verify_file, sizes), strict=True)
        damaged = {path: problem for path, problem in results if problem}
    if any(path in problems.get(_LOG, "") for path in damaged):
        del problems[_LOG]
    problems |= damaged | dict(_verify_memos(storage))
    if latest is not None:
        problems |= _verify_journal(log, latest)
    return VerificationResult(len(versions), len(sizes), dict(sorted(problems.items())))


def _verify_checksum(storage: Storage, path: str, size: int | None) -> str | None:
    try:
        with storage.open(path) as file:
            if size is not None and file.size() != size:
                cause = "truncated" if file.size() < size else "altered"
                return f"{cause}: {file.size():,} bytes, not {size:,}"
            checksum = 0
            while block := file.read_buffer(_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
    except FileNotFoundError:
        return "missing"
    except OSError as error:
        return f"unreadable: {error}"
    is_intact = path.endswith(f"-{checksum:08x}.parquet")
    return None if is_intact else "altered: it does not match the checksum in its name"


def _verify_statistics(storage: Storage, file: DataFile) -> str | None:
    """Compare `file` with its content: a replay skips files by these bounds, so a wrong one loses events."""
    try:
        slices = read_footer(storage, file.path).index.slices
        revisions = (read_row_groups(storage, file.path, part.row_groups, ["revision"]) for part in slices)
        last_revision = max(int(rows.get_numpy("revision").max()) for rows in revisions)
    except LakeError as error:
        return str(error)
    actual = describe_file(file.path, file.partition.kind, file.size, slices, last_revision)
    return None if actual == file else "whole, but what the log says of it was altered"


def _verify_checkpoints(storage: Storage, log_paths: list[str]) -> Iterator[tuple[str, str]]:
    for path in log_paths:
        if path.endswith(".checkpoint.parquet"):
            try:
                with storage.open(path) as file:
                    pq.ParquetFile(file).read(["add.path"])
            except (OSError, pa.ArrowException) as error:
                yield path, f"truncated or altered: {error}"


def _verify_memos(storage: Storage) -> Iterator[tuple[str, str]]:
    for file in storage.list_files("_memos"):
        if re.fullmatch(r"[0-9a-f]{64}", name := file.path.partition("/")[2]):
            try:
                read_memo(storage, name)
            except LakeError:
                yield file.path, "altered: it does not match the hash that is its name"


def _verify_journal(log: DeltaLog, latest: Snapshot) -> Iterator[tuple[str, str]]:
    cache = JournalCache(log)
    if cache.journal.path is None:
        return
    path = "/".join(cache.journal.path.parts[-2:])
    if not cache.journal.exists:
        if latest.state.flush_watermark_ns:
            yield path, "missing, and with it whatever was recorded since the last flush"
        return
    try:
        with closing(cache.journal):
            cache.journal.verify_integrity()
            cache.get_snapshot()
    except (LakeError, msgspec.DecodeError, pa.ArrowException, OSError) as error:
        yield path, f"truncated or altered: {error}"
