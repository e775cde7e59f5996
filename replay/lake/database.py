"""SQLite transactions that are safe against interrupts, forks and other uses of the database's files."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from replay.lake.forks import register_journal_use
from replay.lake.locks import TIMEOUT_SECONDS, DatabaseLocks

type DatabaseOperation[T] = Callable[[sqlite3.Cursor], T]

_CHECKPOINT_PAGES = 200
"""A checkpoint delays the next batch: by about 1 ms at this size, and by 5 ms at SQLite's default."""


def connect_database(target: Path | str, uri: bool = False) -> sqlite3.Connection:
    connection = sqlite3.connect(
        target, timeout=TIMEOUT_SECONDS, autocommit=True, check_same_thread=False, uri=uri
    )
    # On macOS only F_FULLFSYNC reaches the disk. Other systems ignore the setting.
    connection.execute("PRAGMA fullfsync = ON")
    return connection


class _LockedConnection:
    """A SQLite connection with its locks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.locks = DatabaseLocks(path)
        self.cursor: sqlite3.Cursor | None = None
        """The only cursor, so that `ROLLBACK` also ends a query that was interrupted."""
        self.copied_version: tuple[int, int] | None = None
        """For a connection to an in-memory copy, the file's modification time and size when it was copied."""
        self._inodes: dict[str, int] = {}

    def open(self) -> None:
        uri = self._path.as_uri()
        while (version := get_read_only_version(self._path)) is not None:
            # Without a WAL the file is closed and consistent. A copy stays so when a recorder starts.
            self.cursor, self.copied_version = connect_database(":memory:").cursor(), version
            with closing(connect_database(f"{uri}?immutable=1", uri=True)) as source:
                source.backup(self.cursor.connection)
            self.cursor.execute("PRAGMA query_only = ON")
            if get_read_only_version(self._path) == version:
                return
            self.cursor.connection.close()
        self.cursor = self.copied_version = None
        self.locks.lock_database()
        self.cursor = connect_database(f"{uri}?mode=rw", uri=True).cursor()
        self.cursor.connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, True)
        self.cursor.executescript(
            "PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 16000000; "
            f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES}; PRAGMA schema_version;"
        )
        for name in (str(self._path), f"{self._path}-wal", f"{self._path}-shm"):
            with suppress(FileNotFoundError):
                self._inodes[name] = Path(name).stat().st_ino

    def require_same_files(self) -> None:
        """Raise `OSError` if a file was replaced: SQLite would go on using it, and rows would be lost."""
        for name, inode in self._inodes.items():
            try:
                if os.stat(name).st_ino == inode:  # noqa: PTH116
                    continue
            except FileNotFoundError:
                pass
            raise OSError(f"{Path(name).name} was deleted or replaced while it was open; open the lake again")

    def close(self) -> None:
        cursor, self.cursor = self.cursor, None
        try:
            if cursor is not None:
                with closing(cursor.connection) as connection, suppress(OSError):
                    cursor.close()
                    self.require_same_files()
                    if self.locks.try_lock_exclusively():
                        connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, False)
        finally:
            self.locks.close()


def get_read_only_version(path: Path) -> tuple[int, int] | None:
    """Return the modification time and size, if SQLite would need a WAL that this process cannot create."""
    if os.access(path.parent, os.W_OK) or Path(f"{path}-wal").exists():
        return None
    status = path.stat()
    return status.st_mtime_ns, status.st_size


class Database:
    """Connects on first use, and again after `close`. Raises `sqlite3.Error` and `OSError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection: _LockedConnection | None = None
        self._finalizer: weakref.finalize[[], Database] | None = None
        self._is_in_transaction = False
        self._lock = threading.RLock()
        _DATABASES.add(self)

    @property
    def exists(self) -> bool:
        return self._connection is not None or self.path.exists()

    def read_commit_token(self) -> bytes | None:
        """Return a value that changes with every commit, or None if only a transaction can tell."""
        with self._lock:
            if self._connection is None or self._is_in_transaction:
                return None
            try:
                self._connection.require_same_files()
            except OSError:
                return None
            return self._connection.locks.read_index_header()

    def run_transaction[T](self, operation: DatabaseOperation[T], is_write: bool = False) -> T:
        """Run `operation` in a transaction, or in the one that this thread has already begun.

        It takes a function because an interrupt can land between a context manager's `__enter__` and its
        block, and would leave the transaction open.
        """
        with self._lock:
            connection = self._connection if self._is_in_transaction else self._get_connection()
            assert connection is not None
            cursor = connection.cursor
            assert cursor is not None
            if self._is_in_transaction:
                return operation(cursor)
            try:
                self._is_in_transaction = True
                if cursor.connection.in_transaction:
                    cursor.execute("ROLLBACK")  # A second interrupt aborted the handler below.
                connection.locks.lock_transaction(is_write)
                cursor.execute("BEGIN IMMEDIATE" if is_write else "BEGIN")
                result = operation(cursor)
                cursor.execute("COMMIT")
                connection.locks.unlock_transaction(is_write)
                connection.require_same_files()
                self._is_in_transaction = False
            except BaseException:
                self._is_in_transaction = False
                try:
                    if cursor.connection.in_transaction:
                        cursor.execute("ROLLBACK")
                finally:
                    connection.locks.unlock_transaction(is_write)
                raise
            return result

    def _get_connection(self) -> _LockedConnection:
        if (connection := self._connection) is not None:
            if not connection.copied_version or connection.copied_version == get_read_only_version(self.path):
                return connection
            self.close()
        register_journal_use()
        connection = _LockedConnection(self.path)
        self._finalizer = weakref.finalize(self, connection.close)
        # At exit a daemon thread may still be in a transaction.
        self._finalizer.atexit = False
        try:
            connection.open()
        except BaseException:
            self.close()
            raise
        self._connection = connection
        return connection

    def close(self) -> None:
        with self._lock:
            self._connection = None
            if self._finalizer is not None:
                self._finalizer()

    def detach_after_fork(self) -> None:
        """Drop the parent's connection without a call to SQLite, whose mutex another thread may hold."""
        if self._connection is not None and self._finalizer is not None:
            self._finalizer.detach()
            _INHERITED_CONNECTIONS.append(self._connection)
            # The child's descriptors would keep the parent's locks after the parent's death.
            self._connection.locks.close()
        self._connection, self._is_in_transaction, self._lock = None, False, threading.RLock()


_DATABASES = weakref.WeakSet[Database]()
_INHERITED_CONNECTIONS: list[_LockedConnection] = []
"""Keeps the garbage collector from closing them."""


def _detach_databases() -> None:
    for database in _DATABASES:
        database.detach_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_databases)
