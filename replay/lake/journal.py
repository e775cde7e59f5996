"""The journal: unflushed recorded events, in SQLite so that any process can follow them."""

import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import polars as pl
import pyarrow as pa

from replay.columnar.rows import Rows, Value
from replay.custom_kinds import CustomKind, KindDefinition, build_custom_kind
from replay.errors import LakeError
from replay.kinds import Kind, PartitionKey
from replay.lake.database import Database, DatabaseOperation, connect_database
from replay.lake.files import check_stored_columns, get_stored_kind
from replay.lake.state import ScheduledRecompute
from replay.lake.storage import Storage, sync_directory

JOURNAL_DIRECTORY = "_journal"
_PAGE_INSTANTS = 256
_PAGE_BYTES = 2**24
_TRIM_INSTANTS = 256
_TRIM_PAUSE_SECONDS = 0.005
_KEPT_FREE_PAGES = 2**14
"""Later events reuse these 64 MiB. Returning them to the file system can stall a sync for 100 ms."""
_CORRUPTION_CODES = sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
RECOVERY_ADVICE = (
    "To recover, stop the recorder and restore a copy made by `ingest backup`, or move the directory "
    f"{JOURNAL_DIRECTORY} out of the lake, which discards the events that were not flushed"
)

_SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS marks (sealed INTEGER, trimmed INTEGER, recorded INTEGER, written INTEGER);
CREATE TABLE IF NOT EXISTS instants (available_at INTEGER PRIMARY KEY, content BLOB);
CREATE TABLE IF NOT EXISTS series (
    kind TEXT, timeframe TEXT, instrument TEXT, first INTEGER, PRIMARY KEY (kind, timeframe, instrument)
);
CREATE TABLE IF NOT EXISTS pending (content BLOB);
COMMIT;
"""
_CREATE_EARLY_ROWS = "CREATE TABLE IF NOT EXISTS early_rows (kind TEXT, timeframe TEXT, content BLOB)"
_DELETE_OLDEST = (
    "DELETE FROM instants WHERE available_at IN "
    "(SELECT available_at FROM instants WHERE available_at <= ? ORDER BY 1 LIMIT ?)"
)
_ADVANCE_WATERMARKS = (
    "UPDATE marks SET sealed = max(sealed, ?1), recorded = iif(?2, ?1, recorded), "
    "written = iif(?3, ?1, written)"
)


class JournalWatermarks(NamedTuple):
    watermark_ns: int = 0
    """No event will ever be recorded at or before this time."""
    trimmed_ns: int = 0
    """Events up to this time were flushed to the lake and deleted from the journal."""
    recorder_ns: int = 0
    """The recorder's own last commit. Other writers also advance `watermark_ns`."""
    last_event_ns: int = 0
    """The time of the last event."""


class JournalPage(NamedTuple):
    watermarks: JournalWatermarks
    runs: list[tuple[PartitionKey, Rows]]
    until: int
    """The page holds every event up to this time, unless it starts before `watermarks.trimmed_ns`."""


class Journal:
    """One connection, opened once the file exists. Before that, the journal reads as empty."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.path: Path | None = storage.directory and storage.directory / JOURNAL_DIRECTORY / "journal.db"
        self._database = None if self.path is None else Database(self.path)
        self._last_read: tuple[bytes | None, JournalWatermarks] = None, JournalWatermarks()
        """The commit token from before the last `read_page`, and the watermarks that it read."""

    @property
    def exists(self) -> bool:
        return self._database is not None and self._database.exists

    def create_database(self, watermark_ns: int, trimmed_ns: int) -> None:
        def create_tables(connection: sqlite3.Connection) -> None:
            connection.executescript(f"PRAGMA auto_vacuum = INCREMENTAL; {_SCHEMA}")
            connection.execute("INSERT INTO marks VALUES (?, ?, 0, 0)", [watermark_ns, trimmed_ns])

        if not self.exists:
            self._create_file(create_tables)

    def copy_from(self, source: Journal) -> None:
        """Create this journal as a copy of one transaction of `source`."""

        def copy_pages(connection: sqlite3.Connection) -> None:
            source._run_transaction(lambda cursor: cursor.connection.backup(connection))

        self._create_file(copy_pages)

    def _create_file(self, initialize: Callable[[sqlite3.Connection], None]) -> None:
        assert self.path is not None
        # Created under another name, so that no follower opens it without its tables.
        temporary_name = f"{JOURNAL_DIRECTORY}/journal.new"
        temporary_path = self.path.parent.parent / temporary_name
        # SQLite would apply the WAL of a deleted journal to the new one.
        for suffix in ("new", "db-wal", "db-shm"):
            self._storage.delete(f"{JOURNAL_DIRECTORY}/journal.{suffix}")
        self._storage.write(temporary_name, pa.py_buffer(b""))  # This makes the directory durable.
        try:
            with closing(connect_database(temporary_path)) as connection:
                initialize(connection)
                connection.execute("PRAGMA journal_mode = WAL")
            temporary_path.rename(self.path)
            sync_directory(self.path.parent)
        except (sqlite3.Error, OSError) as error:
            raise LakeError(f"cannot create the journal of {self._storage.name}: {error}") from error

    def close(self) -> None:
        """Release every descriptor. A later call reconnects."""
        if self._database is not None:
            self._database.close()

    def _run_transaction[T](self, operation: DatabaseOperation[T], is_write: bool = False) -> T:
        assert self._database is not None
        try:
            return self._database.run_transaction(operation, is_write)
        except (sqlite3.Error, OSError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _CORRUPTION_CODES:
                raise self._make_corruption_error(error) from error
            raise LakeError(f"cannot use the journal of {self._storage.name}: {error}") from error

    def _make_corruption_error(self, cause: object) -> LakeError:
        return LakeError(f"the journal of {self._storage.name} is damaged: {cause}. {RECOVERY_ADVICE}")

    def _select_rows(self, query: str) -> list[tuple[Any, ...]]:
        return self._run_transaction(lambda cursor: cursor.execute(query).fetchall())

    def _execute_writes(self, *statements: tuple[str, Sequence[Sequence[object]]]) -> None:
        """Run each SQL statement once for each of its parameter rows, all in one transaction."""
        self._run_transaction(lambda cursor: list(starmap(cursor.executemany, statements)), True)

    def read_watermarks(self) -> JournalWatermarks:
        return self._run_transaction(self._select_watermarks) if self.exists else JournalWatermarks()

    def _select_watermarks(self, cursor: sqlite3.Cursor) -> JournalWatermarks:
        if (row := cursor.execute("SELECT * FROM marks").fetchone()) is None:
            raise self._make_corruption_error("its table of marks is empty")
        return JournalWatermarks(*row)

    def verify_integrity(self) -> None:
        """Read every page, and raise `LakeError` if any is corrupt."""
        assert self.path is not None
        [(finding,)] = self._select_rows("PRAGMA integrity_check(1)")
        [(page_bytes,)] = self._select_rows("PRAGMA page_size")
        if self.path.stat().st_size % page_bytes:
            raise self._make_corruption_error("it ends within a page")
        if finding != "ok":
            raise self._make_corruption_error(finding)

    def read_page(self, after: int) -> JournalPage:
        """Return the next events after `after`. It leaves no cursor open, which would grow the WAL."""
        if self._database is None or not self._database.exists:
            return JournalPage(JournalWatermarks(), [], after)
        token, (last_token, watermarks) = self._database.read_commit_token(), self._last_read
        if token and token == last_token and after >= watermarks.last_event_ns:
            return JournalPage(watermarks, [], max(watermarks.watermark_ns, after))
        contents: list[bytes] = []

        def read_contents(cursor: sqlite3.Cursor) -> tuple[JournalWatermarks, int]:
            watermarks, size = self._select_watermarks(cursor), 0
            if watermarks.trimmed_ns <= after < watermarks.last_event_ns:
                cursor.execute("SELECT * FROM instants WHERE available_at > ? ORDER BY 1", [after])
                for available_at, content in cursor:
                    contents.append(content)
                    size += len(content)
                    is_full = len(contents) == _PAGE_INSTANTS or size > _PAGE_BYTES
                    if is_full and available_at < watermarks.last_event_ns:
                        return watermarks, available_at
            return watermarks, watermarks.watermark_ns

        watermarks, until = self._run_transaction(read_contents)
        self._last_read = token, watermarks
        try:
            runs = [run for content in contents for run in _decode_instant(content)]
        except (msgspec.DecodeError, pa.ArrowException, OSError) as error:
            raise self._make_corruption_error(error) from error
        return JournalPage(watermarks, runs, max(until, after))

    def read_series_starts(self, kinds: Mapping[str, Kind]) -> dict[PartitionKey, dict[str, int]]:
        """Return the time of each series' first recorded event."""
        starts: dict[PartitionKey, dict[str, int]] = {}
        for kind, timeframe, instrument, first in self._select_rows("SELECT * FROM series"):
            starts.setdefault(PartitionKey(get_stored_kind(kind, kinds), timeframe), {})[instrument] = first
        return starts

    def write_atomically[T](self, operation: Callable[[], T]) -> T:
        """Run `operation` in the write transaction. Read the clock inside it, to keep instants in order."""
        return self._run_transaction(lambda _: operation(), is_write=True)

    def append(
        self, time_ns: int, partitions: Mapping[PartitionKey, Rows], by_recorder: bool = False
    ) -> None:
        """Store the events available at `time_ns`, which is after the watermark, and advance it."""
        instants = [(time_ns, _encode_instant(partitions))] if partitions else []
        self._execute_writes(
            ("INSERT INTO instants VALUES (?, ?)", instants),
            (_ADVANCE_WATERMARKS, [(time_ns, by_recorder, bool(partitions))]),
        )

    def add_series(self, partition: PartitionKey, instruments: list[str], start_ns: int) -> None:
        rows = [(partition.kind.name, partition.timeframe, name, start_ns) for name in instruments]
        self._execute_writes(("INSERT OR IGNORE INTO series VALUES (?, ?, ?, ?)", rows))

    def read_recomputes(self) -> list[ScheduledRecompute]:
        """Return the derivations from recorded events that are not due yet."""
        rows = self._select_rows("SELECT content FROM pending")
        return [item for (content,) in rows for item in _RECOMPUTES_DECODER.decode(content)]

    def write_recomputes(self, recomputes: list[ScheduledRecompute], replace: bool) -> None:
        self._execute_writes(
            ("DELETE FROM pending", [()] if replace else []),
            ("INSERT INTO pending VALUES (?)", [(msgspec.msgpack.encode(recomputes),)]),
        )

    def read_early_rows(self) -> list[tuple[PartitionKey, pl.DataFrame]]:
        """Return the rows that the recorder accepted before their `ts` or close, and has not recorded yet."""
        # A journal of release 0.2.0 lacks the table.
        self._run_transaction(lambda cursor: cursor.execute(_CREATE_EARLY_ROWS), is_write=True)
        return [
            (PartitionKey(get_stored_kind(kind), timeframe), pl.read_ipc_stream(content))
            for kind, timeframe, content in self._select_rows("SELECT * FROM early_rows ORDER BY rowid")
        ]

    def replace_early_rows(self, frames: Sequence[tuple[PartitionKey, pl.DataFrame]]) -> None:
        rows = [(key.kind.name, key.timeframe, df.write_ipc_stream(None).getvalue()) for key, df in frames]
        insertion = "INSERT INTO early_rows VALUES (?, ?, ?)", rows
        self._execute_writes(("DELETE FROM early_rows", [()]), insertion)

    def trim_events(self, until: int) -> None:
        """Delete the events up to and including `until`, which the lake now holds."""

        def delete_oldest(cursor: sqlite3.Cursor) -> int:
            cursor.execute("UPDATE marks SET trimmed = max(trimmed, ?)", [until])
            return cursor.execute(_DELETE_OLDEST, [until, _TRIM_INSTANTS]).rowcount

        # In short transactions, between which the recorder can commit.
        while self._run_transaction(delete_oldest, is_write=True) == _TRIM_INSTANTS:
            time.sleep(_TRIM_PAUSE_SECONDS)
        self.release_free_pages(_KEPT_FREE_PAGES)

    def release_free_pages(self, kept_count: int = 0) -> None:
        """Shrink the file until it has at most `kept_count` free pages."""

        def release_pages(cursor: sqlite3.Cursor) -> None:
            # A journal of release 0.2.0 shrinks at every commit.
            cursor.execute("PRAGMA auto_vacuum = INCREMENTAL")
            [(free_count,)] = cursor.execute("PRAGMA freelist_count")
            if free_count > kept_count:
                cursor.execute(f"PRAGMA incremental_vacuum({free_count - kept_count})").fetchall()

        self._run_transaction(release_pages, is_write=True)


class _EncodedPartition(msgspec.Struct, array_like=True, omit_defaults=True):
    kind: str
    timeframe: str
    length: int
    constants: dict[str, Value]
    arrays: bytes
    """An Arrow IPC stream."""
    definition: KindDefinition | None = None
    """That of a user-defined kind, which may be newer than the version that a follower has opened."""


_DECODER = msgspec.msgpack.Decoder(list[_EncodedPartition])
_RECOMPUTES_DECODER = msgspec.msgpack.Decoder(list[ScheduledRecompute])


def _encode_instant(partitions: Mapping[PartitionKey, Rows]) -> bytes:
    parts = []
    for key, rows in partitions.items():
        sink = pa.BufferOutputStream()
        if rows.arrays:
            batch = pa.RecordBatch.from_arrays(list(rows.arrays.values()), list(rows.arrays))
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
        arrays = sink.getvalue().to_pybytes()
        definition = key.kind.definition if isinstance(key.kind, CustomKind) else None
        parts.append(
            _EncodedPartition(key.kind.name, key.timeframe, len(rows), rows.constants, arrays, definition)
        )
    return msgspec.msgpack.encode(parts)


def _decode_instant(content: bytes) -> Iterator[tuple[PartitionKey, Rows]]:
    for part in _DECODER.decode(content):
        arrays = {}
        if part.arrays:
            batch = pa.ipc.open_stream(part.arrays).read_next_batch()
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        kind = build_custom_kind(part.definition) if part.definition else get_stored_kind(part.kind)
        check_stored_columns(kind.name, [*arrays, *part.constants])
        yield PartitionKey(kind, part.timeframe), Rows(part.length, arrays, part.constants)
