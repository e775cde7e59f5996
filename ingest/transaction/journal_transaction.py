"""The transaction of the recorder, which only appends events and stamps them all with `now`."""

from collections.abc import Collection
from typing import override

from ingest.transaction.matching import concat_rows
from ingest.transaction.spans import BufferedRows, Spans
from ingest.transaction.transaction import EVENT_CLASSES, Transaction
from replay.columnar.batch import slice_window
from replay.columnar.rows import Rows
from replay.kinds import PartitionKey
from replay.lake.files import StorageClass
from replay.lake.log import Snapshot
from replay.lake.state import ScheduledRecompute
from replay.times import LATEST

_MAX_UNMERGED_BUFFERS = 16
_MAX_MERGED_ROWS = 20_000


class JournalTransaction(Transaction):
    """The latest version plus the journal. It is never committed: the journal is flushed instead."""

    is_append_only = True
    immutable_classes = EVENT_CLASSES
    can_input_repeat = False
    origins = ("the feed",)

    def __init__(self, base: Snapshot) -> None:
        super().__init__(base, base.state.flush_watermark_ns)
        self.new_rows: list[tuple[PartitionKey, Rows]] = []
        self.new_recomputes: list[ScheduledRecompute] = []
        """The additions to `recomputes` since the last write to the journal."""

    @override
    def flush(self, force: bool = True) -> None:
        pass

    @override
    def schedule_recompute(
        self, due_ns: int, partition: PartitionKey, ts: int, instruments: Collection[str]
    ) -> None:
        key = due_ns, partition.kind.name, partition.timeframe, ts
        if new_instruments := set(instruments) - self.recomputes.get(key, set()):
            self.new_recomputes.append(ScheduledRecompute(*key, tuple(new_instruments)))
            super().schedule_recompute(due_ns, partition, ts, new_instruments)

    @override
    def add_rows(
        self,
        partition: PartitionKey,
        rows: Rows,
        storage_class: StorageClass = StorageClass.BACKFILLED,
        spans: Spans | None = None,
    ) -> None:
        if len(rows):
            self.new_rows.append((partition, rows))
            self.buffer_recorded(partition, rows, spans)

    def buffer_recorded(self, partition: PartitionKey, rows: Rows, spans: Spans | None = None) -> None:
        """Buffer `rows`, and merge the newest small buffers so that a lookup visits few of them."""
        super().add_rows(partition, rows, StorageClass.RECORDED, spans)
        buffers = self._buffers.get((partition, StorageClass.RECORDED), [])
        if len(newest := buffers[-_MAX_UNMERGED_BUFFERS:]) == _MAX_UNMERGED_BUFFERS:
            parts, first_ts, last_ts = zip(*newest, strict=True)
            if (
                2 * len(parts[0]) < sum(map(len, parts))
                and sum(rows.weight for rows in parts) < _MAX_MERGED_ROWS
            ):
                buffers[-len(newest) :] = [BufferedRows(concat_rows(parts), min(first_ts), max(last_ts))]

    @property
    def recorded_rows(self) -> dict[PartitionKey, list[Rows]]:
        return {partition: [part.rows for part in parts] for (partition, _), parts in self._buffers.items()}

    def rebase(self, base: Snapshot) -> None:
        """Move to the newer version `base`, and drop the buffered rows that it contains."""
        if base.state.recomputes != self.base.state.recomputes:
            self.add_recomputes(base.state.recomputes)
        buffered, self._buffers = self.recorded_rows, {}
        self._reset_base(base)
        for partition, parts in buffered.items():
            unflushed = [slice_window(rows, base.state.flush_watermark_ns, LATEST) for rows in parts]
            self.buffer_recorded(partition, concat_rows(unflushed))
