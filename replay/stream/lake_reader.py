"""The part of `Lake` that a stream depends on: its log, its snapshots and its reads."""

import threading
from typing import Self

from replay.errors import LakeError
from replay.lake.forks import require_unforked
from replay.lake.journal_cache import JournalCache
from replay.lake.leases import release_leases
from replay.lake.log import DeltaLog, Snapshot
from replay.lake.prunes import PruneTracker
from replay.lake.row_group_cache import evict_row_groups
from replay.lake.storage import Storage
from replay.read.reads import AsOfQueries
from replay.scan.read_snapshot import ReadSnapshot

type _PickleState = tuple[Storage, Snapshot | None, bool, ReadSnapshot | None]


class LakeReader(AsOfQueries):
    """Decides which snapshot each read uses. Copies share the log and the journal, and close together."""

    def __init__(self, storage: Storage) -> None:
        self.__setstate__((storage, None, False, None))

    def __getstate__(self) -> _PickleState:
        return self.log.storage, self._base_snapshot, self.is_pinned, self._fixed_snapshot

    def __setstate__(self, state: _PickleState) -> None:
        """Restore without opening anything: an error during unpickling hangs a `multiprocessing.Pool`."""
        storage, self._base_snapshot, self.is_pinned, self._fixed_snapshot = state
        self.log: DeltaLog = DeltaLog(storage)
        self.journal_cache = JournalCache(self.log)
        self._prunes = self._base_snapshot and PruneTracker(self.log, self._base_snapshot.version)
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the lake's file descriptors and leases. It and its streams then raise `LakeError`."""
        self._closed.set()
        self.journal_cache.journal.close()
        release_leases(self.log.storage)
        evict_row_groups(self.log.storage)

    def require_open(self) -> None:
        require_unforked()
        if self._closed.is_set():
            raise LakeError(f"the lake {self.log.storage.name} is closed")

    @property
    def version(self) -> int:
        """The pinned version, or else the latest."""
        self.require_open()
        return (self._base_snapshot or self.log.load_latest()).version

    def get_snapshot(self) -> ReadSnapshot:
        self.require_open()
        if self._fixed_snapshot:
            return self._fixed_snapshot
        if self.is_pinned and self._base_snapshot:
            return ReadSnapshot(self._base_snapshot, self._base_snapshot)
        latest, unflushed, watermark_ns = self.journal_cache.get_snapshot()
        before_prunes = self._prunes.get_snapshots(latest) if self._prunes else ()
        return ReadSnapshot(self._base_snapshot or latest, latest, unflushed, watermark_ns, before_prunes)

    @classmethod
    def from_reader(cls, reader: LakeReader, **attributes: object) -> Self:
        """Return a copy of `reader` as an instance of this class, with `attributes` replaced."""
        copy = object.__new__(cls)
        vars(copy).update(vars(reader), **attributes)
        return copy

    def with_snapshot(self, snapshot: ReadSnapshot) -> Self:
        """Return a copy whose reads all use `snapshot`."""
        return self.from_reader(self, _fixed_snapshot=snapshot)

    def _with_base_snapshot(self, base: Snapshot, is_pinned: bool) -> Self:
        """Return a copy that reads the backfilled events of `base` and ignores later prunes."""
        prunes = self._prunes if base is self._base_snapshot else PruneTracker(self.log, base.version)
        return self.from_reader(self, _base_snapshot=base, is_pinned=is_pinned, _prunes=prunes)
