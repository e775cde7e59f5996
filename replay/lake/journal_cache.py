"""The newest version of a lake together with the recorded events that it does not hold yet."""

import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from replay.columnar.order import sort_rows
from replay.columnar.rows import Rows
from replay.errors import LakeError
from replay.kinds import PartitionKey
from replay.lake.journal import RECOVERY_ADVICE, Journal
from replay.lake.log import DeltaLog, Snapshot
from replay.lake.unflushed import UnflushedEvents, UnflushedPartition


class JournalSnapshot(NamedTuple):
    latest: Snapshot
    unflushed: UnflushedEvents
    watermark_ns: int


class JournalCache:
    """Caches the unflushed events, so that each snapshot reads only the journal's new ones."""

    def __init__(self, log: DeltaLog) -> None:
        self.log, self.journal = log, Journal(log.storage)
        self._unflushed = UnflushedEvents({})
        self._until = 0
        self._lock = threading.Lock()

    def set_unflushed(self, partitions: Mapping[PartitionKey, Sequence[Rows]], until: int) -> None:
        """Fill the cache with `partitions`, which must be all unflushed events up to `until`."""
        with self._lock:
            ordered = {key: sort_rows(key.kind, Rows.concat(parts)) for key, parts in partitions.items()}
            self._unflushed, self._until = UnflushedEvents.from_rows(ordered), until

    def get_snapshot(self) -> JournalSnapshot:
        with self._lock:
            snapshot = self.log.load_latest()
            target_ns = self.journal.read_watermarks().watermark_ns
            new_runs: dict[PartitionKey, list[Rows]] = {}
            until = max(self._until, snapshot.state.flush_watermark_ns)
            while until < target_ns:
                page = self.journal.read_page(until)
                if page.watermarks.trimmed_ns > until:
                    snapshot = self.log.load_latest()
                    require_flushed(snapshot, page.watermarks.trimmed_ns)
                    until = snapshot.state.flush_watermark_ns
                    target_ns = max(target_ns, snapshot.state.commit_watermark_ns)
                    continue
                for key, rows in page.runs:
                    # Replace the key too: a later run may have a later definition of a user-defined kind.
                    new_runs[key] = new_runs.pop(key, [])
                    new_runs[key].append(rows)
                until, target_ns = page.until, min(target_ns, page.watermarks.watermark_ns)
            partitions = dict(self._unflushed.partitions)
            for key, runs in new_runs.items():
                partitions[key] = partitions.pop(key, UnflushedPartition()).add_runs(key, runs)
            flushed_ns = snapshot.state.flush_watermark_ns
            partitions = {key: each.drop_flushed(key, flushed_ns) for key, each in partitions.items()}
            if partitions != self._unflushed.partitions:
                self._unflushed = UnflushedEvents(partitions)
            self._until = until
            return JournalSnapshot(snapshot, self._unflushed, until)


def require_flushed(snapshot: Snapshot, trimmed_ns: int) -> None:
    if snapshot.state.flush_watermark_ns < trimmed_ns:
        raise LakeError(
            f"the log of {snapshot.storage.name} has lost versions that held recorded events, as happens to "
            f"a plain copy of a lake that is being recorded. {RECOVERY_ADVICE}"
        )
