"""The lake that the server reads, which may be removed or rebuilt while the server runs."""

import threading

from replay.api import Lake
from replay.errors import LakeError
from replay.lake.storage import Storage, get_entry_path
from replay.monitor.metrics import MetricsCollector

_FINGERPRINT_BYTES = 4_096
"""The start of a log entry has its commit time and unique file names."""


class ServedLake:
    """Holds a `Lake` and its `MetricsCollector`, and replaces both when another lake takes the location."""

    def __init__(self, lake: Lake) -> None:
        self._storage, self._lock = lake.log.storage, threading.Lock()
        self._attach_lake(lake)

    def _attach_lake(self, lake: Lake) -> None:
        self._collector, self._lake = MetricsCollector(lake), lake
        self._store_fingerprint()

    def _store_fingerprint(self) -> None:
        self._version = self._lake.version
        self._fingerprint = _read_fingerprint(self._storage, self._version)

    def start(self) -> None:
        self._collector.start()

    def stop(self) -> None:
        self._collector.stop()

    def get_lake(self) -> Lake:
        """Return the lake that is at the location now. Raise `LakeError` if there is none."""
        with self._lock:
            fingerprint = _read_fingerprint(self._storage, self._version)
            if fingerprint is None or fingerprint != self._fingerprint:
                self._reopen_lake()
            elif self._lake.version != self._version:
                self._store_fingerprint()
            return self._lake

    def get_collector(self) -> MetricsCollector:
        """Return the collector of the lake that `get_lake` returns."""
        self.get_lake()
        return self._collector

    def _reopen_lake(self) -> None:
        if self._lake.is_pinned:
            raise LakeError(
                f"version {self._version} of {self._storage.name}, to which the server is pinned, "
                "was removed or replaced; restart `replay serve`"
            )
        previous_lake, previous_collector = self._lake, self._collector
        self._attach_lake(Lake(self._storage.name))
        previous_collector.stop()
        previous_lake.close()
        self.start()


def _read_fingerprint(storage: Storage, version: int) -> tuple[bytes, int | None] | None:
    """Return what identifies the log entry of `version`, or None if it cannot be read."""
    path = get_entry_path(version)
    try:
        with storage.open(path) as entry:
            # A restored backup has the same entry in another inode, and may have another journal.
            inode = (storage.directory / path).stat().st_ino if storage.directory else None
            return entry.read(_FINGERPRINT_BYTES), inode
    except OSError:
        return None
