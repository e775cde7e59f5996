"""The journal's events in memory, in chunks, so that a new commit makes a reader copy only the last."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import polars as pl

from replay.columnar.batch import slice_window
from replay.columnar.instrument_index import InstrumentIndex
from replay.columnar.rows import Rows
from replay.events import CONSTRUCTED
from replay.kinds import BAR, PartitionKey
from replay.lake.state import merge_catalogs
from replay.times import LATEST

CHUNK_ROWS = 32_000
"""A chunk takes further instants until it has this many rows."""


class Chunk:
    """Consecutive instants of one partition: at least one row, in stream order."""

    def __init__(self, partition: PartitionKey, rows: Rows) -> None:
        self._partition, self.rows = partition, rows
        times, ts = rows.get_numpy("available_at"), rows.get_numpy("ts")
        self.first_at, self.last_at = int(times[0]), int(times[-1])
        self.first_ts, self.last_ts = int(ts.min()), int(ts.max())

    @cached_property
    def index(self) -> InstrumentIndex:
        return InstrumentIndex(self.rows)

    @cached_property
    def instruments(self) -> set[str]:
        return self.rows.get_distinct("instrument")

    @cached_property
    def catalog(self) -> pl.DataFrame:
        kind, timeframe = self._partition
        is_constructed = (pl.col("source") == CONSTRUCTED) & (kind is BAR)
        kinds = pl.when(is_constructed).then(pl.lit(CONSTRUCTED)).otherwise(pl.lit(kind.name))
        keys = kinds.alias("kind"), pl.lit(timeframe).alias("timeframe"), "instrument"
        frame = self.rows.to_frame(["instrument", "ts", "source"])
        return merge_catalogs(frame.select(*keys, first_ts="ts", last_ts="ts"))


class UnflushedPartition:
    """Immutable. Its successors share its chunks."""

    def __init__(self, chunks: Sequence[Chunk] = ()) -> None:
        self.chunks = chunks

    @cached_property
    def rows(self) -> Rows:
        return Rows.concat([chunk.rows for chunk in self.chunks])

    def add_runs(self, partition: PartitionKey, runs: Iterable[Rows]) -> Self:
        """Return a copy that ends with `runs`, which are later instants."""
        chunks = list(self.chunks)
        pending = [chunks.pop().rows] if chunks and len(chunks[-1].rows) < CHUNK_ROWS else []
        row_count = sum(map(len, pending))
        for rows in filter(len, runs):
            pending.append(rows)
            if (row_count := row_count + len(rows)) >= CHUNK_ROWS:
                chunks.append(Chunk(partition, Rows.concat(pending)))
                pending, row_count = [], 0
        return type(self)([*chunks, Chunk(partition, Rows.concat(pending))] if pending else chunks)

    def drop_flushed(self, partition: PartitionKey, flushed_ns: int) -> Self:
        """Return the events that became available after `flushed_ns`."""
        if not self.chunks or self.chunks[0].first_at > flushed_ns:
            return self
        runs = (slice_window(chunk.rows, flushed_ns, LATEST) for chunk in self.chunks)
        return type(self)().add_runs(partition, runs)


class UnflushedEvents(Mapping[PartitionKey, Rows]):
    """Each partition's rows in stream order. They are concatenated only when they are looked up."""

    def __init__(self, partitions: Mapping[PartitionKey, UnflushedPartition]) -> None:
        self.partitions = {key: partition for key, partition in partitions.items() if partition.chunks}

    @classmethod
    def from_rows(cls, partitions: Mapping[PartitionKey, Rows]) -> Self:
        if isinstance(partitions, cls):
            return partitions
        return cls({key: UnflushedPartition().add_runs(key, [rows]) for key, rows in partitions.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __getitem__(self, key: PartitionKey) -> Rows:
        return self.partitions[key].rows

    def __contains__(self, key: object) -> bool:
        return key in self.partitions

    def __iter__(self) -> Iterator[PartitionKey]:
        return iter(self.partitions)

    def __len__(self) -> int:
        return len(self.partitions)
