"""Leases protect a reader's version from a vacuum, with a shared lock on that version's log entry.

A lease writes nothing, so it works on a read-only mount, and it ends when its process exits or is killed.
"""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from replay.lake.storage import Storage, get_entry_path

if sys.platform != "win32":
    import fcntl


_leases: weakref.WeakKeyDictionary[Storage, weakref.WeakSet[Lease]] = weakref.WeakKeyDictionary()


class Lease:
    """Holds a version for as long as this object lives. On S3 and on Windows it holds nothing.

    A follower also locks the version's state file, `state_path`, to hold the events recorded after it.
    """

    def __init__(self, storage: Storage, version: int, state_path: str | None = None) -> None:
        self._arguments = storage, version, state_path
        self._finalizers: list[Callable[[], object]] = []
        _leases.setdefault(storage, weakref.WeakSet()).add(self)
        if storage.directory is not None and sys.platform != "win32":
            # A file system without locks can still be read. A vacuum raises an error on it.
            with suppress(OSError):
                for path in filter(None, (get_entry_path(version), state_path)):
                    descriptor = os.open(storage.directory / path, os.O_RDONLY)
                    self._finalizers.append(weakref.finalize(self, os.close, descriptor))
                    fcntl.flock(descriptor, fcntl.LOCK_SH)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, self._arguments

    def release(self) -> None:
        for finalize in self._finalizers:
            finalize()


def release_leases(storage: Storage) -> None:
    """Release every lease that was taken through this `storage` object."""
    for lease in list(_leases.pop(storage, ())):
        lease.release()


@contextmanager
def lock_if_unleased(storage: Storage, path: str) -> Iterator[bool]:
    """Yield whether no reader has locked the file at `path`. If so, none can until the block ends."""
    if storage.directory is None or sys.platform == "win32":
        yield True
        return
    # NFS gives an exclusive lock only on a file that is open for writing.
    with (storage.directory / path).open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        except BlockingIOError:
            is_free = False
        yield is_free
