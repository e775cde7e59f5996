"""Locks on a SQLite database that outlive the closing of other descriptors of its files.

SQLite takes POSIX locks, and a process loses those when it closes any descriptor of the file, as a copy of
the lake does. So each connection also holds open file description (OFD) locks, which only their own
descriptor releases, and which every SQLite process honours. The offsets are those of
https://sqlite.org/walformat.html. Windows needs none of this: its locks belong to a handle.
"""

import os
import struct
import sys
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

if sys.platform != "win32":
    import fcntl

TIMEOUT_SECONDS = 120
_RETRY_SECONDS = 0.001
_IS_SUPPORTED = sys.platform != "win32" and hasattr(fcntl, "F_OFD_SETLK")


class _ByteRange(NamedTuple):
    start: int
    length: int = 1


# In the database file. SQLite does not lock the last two.
_SHARED = _ByteRange(0x40000002, 510)
"""While it is held, no connection that closes deletes the WAL."""
_CONNECTED = _ByteRange(0x40000200)
_WRITER = _ByteRange(0x40000201)

# In the WAL index.
_CHECKPOINT_READ_MARK = _ByteRange(123)
"""While it is held, no checkpoint overwrites the database file."""
_RESET_READ_MARK = _ByteRange(124)
"""While it is held, the WAL is not reset, and no checkpoint passes the frame that the mark names."""
_READ_MARKS = _ByteRange(123, 2)
_INDEX_IN_USE = _ByteRange(128)
"""While it is held, no connection that opens truncates the WAL index."""


class DatabaseLocks:
    """The OFD locks of one connection."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_writable = path, os.access(path, os.W_OK)
        self._database: int | None = None
        self._index: int | None = None
        self._is_index_locked = False

    def lock_database(self) -> None:
        """Lock the database file. Call it before SQLite's first access."""
        if _IS_SUPPORTED:
            self._database = os.open(self._path, os.O_RDWR if self._is_writable else os.O_RDONLY)
            _acquire_lock(self._database, fcntl.F_RDLCK, _CONNECTED)
            _acquire_lock(self._database, fcntl.F_RDLCK, _SHARED)

    def lock_transaction(self, is_write: bool) -> None:
        """Take a transaction's locks. Call it after SQLite's first access, which creates the WAL index."""
        if self._database is None:
            return
        if not self._is_index_locked:
            self._lock_index()
        if is_write:
            _acquire_lock(self._database, fcntl.F_WRLCK if self._is_writable else fcntl.F_RDLCK, _WRITER)
        elif self._index is not None:
            _acquire_lock(self._index, fcntl.F_RDLCK, _RESET_READ_MARK)
            # This fails only during a checkpoint, which stops short of what the transaction will read.
            _try_lock(self._index, fcntl.F_RDLCK, _CHECKPOINT_READ_MARK)

    def unlock_transaction(self, is_write: bool) -> None:
        descriptor, byte_range = (self._database, _WRITER) if is_write else (self._index, _READ_MARKS)
        if descriptor is not None:
            _try_lock(descriptor, fcntl.F_UNLCK, byte_range)

    def _lock_index(self) -> None:
        if self._index is None:
            try:
                self._index = os.open(f"{self._path}-shm", os.O_RDONLY)
            except FileNotFoundError:
                return
        # A connection without write access cannot rebuild a stale index, so it must not mark one as valid.
        if self._is_writable or _is_locked(self._index, _INDEX_IN_USE):
            _acquire_lock(self._index, fcntl.F_RDLCK, _INDEX_IN_USE)
            self._is_index_locked = True

    def read_index_header(self) -> bytes | None:
        """Return both copies of the WAL index header, which every commit rewrites, if the index is valid."""
        return os.pread(self._index, 96, 0) if self._is_index_locked and self._index is not None else None

    def try_lock_exclusively(self) -> bool:
        """Return whether this is the only connection. If so, SQLite may delete the WAL until `close`."""
        if self._database is None:
            return not _IS_SUPPORTED
        return (
            self._is_writable
            and _try_lock(self._database, fcntl.F_WRLCK, _CONNECTED)
            and _try_lock(self._database, fcntl.F_UNLCK, _SHARED)
            and (self._index is None or _try_lock(self._index, fcntl.F_UNLCK, _INDEX_IN_USE))
        )

    def close(self) -> None:
        descriptors, self._index, self._database = (self._index, self._database), None, None
        for descriptor in descriptors:
            if descriptor is not None:
                os.close(descriptor)


@cache
def _pack_flock(lock_type: int, byte_range: _ByteRange) -> bytes:
    if sys.platform == "darwin":
        return struct.pack("qqihh", *byte_range, 0, lock_type, os.SEEK_SET)
    return struct.pack("hhqqi0q", lock_type, os.SEEK_SET, *byte_range, 0)


def _is_locked(descriptor: int, byte_range: _ByteRange) -> bool:
    conflict = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _pack_flock(fcntl.F_WRLCK, byte_range))
    return conflict != _pack_flock(fcntl.F_UNLCK, byte_range)


def _try_lock(descriptor: int, lock_type: int, byte_range: _ByteRange) -> bool:
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _pack_flock(lock_type, byte_range))
    except BlockingIOError:
        return False
    return True


def _acquire_lock(descriptor: int, lock_type: int, byte_range: _ByteRange) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not _try_lock(descriptor, lock_type, byte_range):
        if time.monotonic() > deadline:
            raise TimeoutError(f"another connection has held its lock for {TIMEOUT_SECONDS} s")
        time.sleep(_RETRY_SECONDS)
