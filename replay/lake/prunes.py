"""Finds the versions that still hold recorded events which a prune removed after a stream began."""

import threading
from contextlib import suppress

from replay.errors import LakeError
from replay.lake.files import StorageClass
from replay.lake.log import DeltaLog, Snapshot
from replay.lake.log_index import read_actions
from replay.lake.storage import Storage


def is_recorded_prune(storage: Storage, version: int) -> bool:
    """Return whether `version` was committed by a prune that removed a file of recorded events."""
    if isinstance(actions := read_actions(storage, version), str):
        raise LakeError(f"cannot read version {version} of {storage.name}: {actions}")
    names = (action.commit_info.action or "" for action in actions if action.commit_info)
    removes_recorded = (f"/{StorageClass.RECORDED}-" in item.remove.path for item in actions if item.remove)
    return any(name.startswith("prune ") for name in names) and any(removes_recorded)


class PruneTracker:
    """Retains the last readable version before each prune that was committed after `version`."""

    def __init__(self, log: DeltaLog, version: int) -> None:
        self._log, self._first_candidate, self._checked_version = log, version, version
        self._snapshots: tuple[Snapshot, ...] = ()
        self._lock = threading.Lock()

    def get_snapshots(self, newest: Snapshot) -> tuple[Snapshot, ...]:
        """Return the retained versions before `newest`, oldest first."""
        with self._lock:
            for version in range(self._checked_version + 1, newest.version + 1):
                if newest.state.flush_watermark_ns and is_recorded_prune(self._log.storage, version):
                    self._retain_version_before(version, newest)
                    self._first_candidate = version
                self._checked_version = version
            return tuple(snapshot for snapshot in self._snapshots if snapshot.version < newest.version)

    def _retain_version_before(self, prune_version: int, newest: Snapshot) -> None:
        """Retain the preceding version or, if it was vacuumed, a tagged one or the stream's own."""
        candidates = {prune_version - 1, self._first_candidate, *newest.state.tags.values()}
        for version in sorted(candidates, reverse=True):
            if self._first_candidate <= version < prune_version:
                with suppress(LakeError):
                    self._snapshots += (self._log.load_version(version),)
                    return
