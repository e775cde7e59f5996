"""A consistent copy of a lake that may be recording."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import PurePosixPath

from replay.api import Lake
from replay.errors import InputError, LakeError
from replay.lake.journal import JOURNAL_DIRECTORY, Journal
from replay.lake.storage import Location, Storage, sync_directory

_LOG_DIRECTORY = "_delta_log"
_PARTIAL_LOG_DIRECTORY = "_delta_log.partial"
_EXCLUDED_PATTERNS = "_write.lock", f"{JOURNAL_DIRECTORY}/recorder.lock", f"{JOURNAL_DIRECTORY}/journal.*"


@dataclass(frozen=True)
class BackupReport:
    version: int
    file_count: int
    byte_count: int

    def __str__(self) -> str:
        return f"copied version {self.version}: {self.file_count:,} files ({self.byte_count / 1e6:,.1f} MB)"


def backup(lake: Location, directory: Location) -> BackupReport:
    """Copy `lake` into a new or empty local `directory`, with every event recorded before the call.

    Recording continues during the copy. Imports, flushes and maintenance wait for it.
    """
    reader, target = Lake(lake), Storage(directory)
    source, journal = reader.log.storage, reader.journal_cache.journal
    if target.directory is None:
        raise InputError(f"a backup needs a local directory, and {target.name} is not one")
    if source.directory and target.directory.resolve().is_relative_to(source.directory.resolve()):
        raise InputError(f"the backup directory {target.name} is inside the lake {source.name}")
    if target.directory.is_file() or target.list_files():
        raise InputError(f"{target.name} is not an empty directory; pass a new or empty one for the backup")
    # The write lock prevents commits and trims of the journal.
    with source.acquire_write_lock(), closing(journal):
        # This raises `LakeError` if the journal is damaged.
        version = reader.get_snapshot().latest.version
        sizes = [
            _copy_file(source, target, file.path)
            for file in source.list_files()
            if not any(map(PurePosixPath(file.path).full_match, _EXCLUDED_PATTERNS))
        ]
        if journal.exists:
            (copy := Journal(target)).copy_from(journal)
            assert copy.path is not None
            sizes.append(copy.path.stat().st_size)
    # Without its log, an interrupted backup cannot be mistaken for a lake.
    (target.directory / _PARTIAL_LOG_DIRECTORY).rename(target.directory / _LOG_DIRECTORY)
    sync_directory(target.directory)
    return BackupReport(version, len(sizes), sum(sizes))


def _copy_file(source: Storage, target: Storage, path: str) -> int:
    """Copy the file at `path`, and return its size in bytes."""
    try:
        with source.open(path) as file:
            content = file.read_buffer()
    except OSError as error:
        raise LakeError(f"cannot back up {path} of {source.name}: {error}") from error
    if path.startswith(f"{_LOG_DIRECTORY}/"):
        path = _PARTIAL_LOG_DIRECTORY + path.removeprefix(_LOG_DIRECTORY)
    target.write(path, content)
    return len(content)
