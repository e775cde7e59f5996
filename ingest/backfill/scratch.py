"""The temporary directory for a run's downloads. Each run also deletes those that killed runs left."""

import shutil
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

_PREFIX, _LOCK = "pit-replay-downloads-", "lock"
_MIN_AGE_SECONDS = 60
"""A directory younger than this may belong to a run that is about to lock it."""


@contextmanager
def create_scratch_directory() -> Generator[Path]:
    with TemporaryDirectory(prefix=_PREFIX) as name, FileLock((own := Path(name)) / _LOCK):
        for other in set(own.parent.glob(f"{_PREFIX}*")) - {own}:
            # Its run may hold the lock, or exit concurrently.
            with suppress(OSError):
                status = other.lstat()
                if status.st_uid == own.stat().st_uid and status.st_mtime < time.time() - _MIN_AGE_SECONDS:
                    with FileLock(other / _LOCK, blocking=False):
                        shutil.rmtree(other)
        yield own
