"""Buffers a validated import until it is stored, on disk if it is large."""

import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO, Self

import numpy as np
import polars as pl
import pyarrow as pa

from ingest.limits import LimitChecker, check_rows_per_ts
from ingest.transaction.matching import concat_rows
from replay.arrays import Ints, mark_run_starts
from replay.columnar.rows import LIST_VALUES_PER_ROW, Rows, Value
from replay.kinds import PartitionKey
from replay.times import EARLIEST, LATEST

MAX_BUFFERED_ROWS = 2_000_000
"""The maximum row count in memory. A larger import is read back in chunks of about a third of it."""

PROVENANCE = ("dated", "line", "file")
"""The columns that stamped rows have besides their fields."""

_SAMPLE_INTERVAL_ROWS = 1_024


def compute_weight(frame: pl.DataFrame) -> int:
    """Return the `Rows.weight` of `frame`."""
    lists = (name for name, data_type in frame.schema.items() if data_type == pl.List)
    return len(frame) + sum(int(frame[name].list.len().sum()) for name in lists) // LIST_VALUES_PER_ROW


def pack_rows(frame: pl.DataFrame) -> Rows:
    fields = Rows.from_frame(frame)
    provenance = {name: frame.get_column(name).to_arrow() for name in PROVENANCE}
    return Rows(len(frame), fields.arrays | provenance, fields.constants)


@dataclass(frozen=True)
class _SpilledRun:
    """Rows sorted by `ts` in a byte range of a file, uncompressed so that any part can be read alone."""

    file: IO[bytes]
    byte_range: range
    constants: dict[str, Value]
    ts_samples: Ints
    """The `ts` at every `_SAMPLE_INTERVAL_ROWS` of weight."""
    last_ts: int

    @classmethod
    def write(cls, file: IO[bytes], rows: Rows) -> tuple[Self, dict[int, int]]:
        """Append `rows` to `file`. Return the run, and the row count of each frequent `ts`."""
        rows = rows.take(np.argsort(rows.get_numpy("ts"), kind="stable"))
        ts, arrays = rows.get_numpy("ts"), rows.arrays
        batch = pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays))
        start = file.seek(0, os.SEEK_END)
        with pa.ipc.new_stream(file, batch.schema) as writer:
            writer.write_batch(batch)
        file.flush()
        byte_range = range(start, file.tell())
        samples = rows.sample_values("ts", _SAMPLE_INTERVAL_ROWS)
        frequent_ts = np.unique(samples[~mark_run_starts(samples)])
        counts = np.searchsorted(ts, frequent_ts, side="right") - np.searchsorted(ts, frequent_ts)
        row_counts_by_ts = dict(zip(frequent_ts.tolist(), counts.tolist(), strict=True))
        return cls(file, byte_range, rows.constants, samples, int(ts[-1])), row_counts_by_ts

    def read_range(self, start: int, stop: int) -> Rows:
        mapped = mmap.mmap(self.file.fileno(), self.byte_range.stop, access=mmap.ACCESS_READ)
        batch = pa.ipc.open_stream(pa.py_buffer(mapped).slice(self.byte_range.start)).read_next_batch()
        rows = Rows(len(batch), dict(zip(batch.schema.names, batch.columns, strict=True)), self.constants)
        rows = rows.slice(*np.searchsorted(rows.get_numpy("ts"), [start, stop]))
        # Copy and unmap: a mapped file adds far more to the resident memory than was read.
        arrays = {name: _copy_array(array) for name, array in rows.arrays.items()}
        return Rows(len(rows), arrays, self.constants)


def _copy_array(array: pa.Array) -> pa.Array:
    if not pa.types.is_dictionary(array.type):
        return pa.concat_arrays([array])
    if len(array.dictionary) <= len(array):
        indices, dictionary = _copy_array(array.indices), _copy_array(array.dictionary)
    else:
        used = array.indices.dictionary_encode()
        indices, dictionary = used.indices, array.dictionary.take(used.dictionary)
    return pa.DictionaryArray.from_arrays(indices, dictionary, safe=False)


class Spool:
    """Returns rows by partition, in chunks of bounded size with ascending ranges of `ts`.

    Whatever the order of the input, all the rows of a fact are in one chunk, in their input order.
    """

    def __init__(self) -> None:
        # The file has no name, so it is deleted even if the process is killed.
        self._file = TemporaryFile(prefix="pit-replay-")  # noqa: SIM115
        self._columns: dict[PartitionKey, list[str]] = {}
        self._buffers: dict[PartitionKey, list[pl.DataFrame]] = {}
        self._buffered_rows = 0
        self._limit_checker = LimitChecker()
        self._spilled: dict[PartitionKey, list[_SpilledRun]] = {}

    def close(self) -> None:
        self._file.close()

    @property
    def partitions(self) -> list[PartitionKey]:
        return list(self._columns)

    def add(self, partition: PartitionKey, frame: pl.DataFrame) -> None:
        self._limit_checker.check_frame(partition, frame)
        # Once an import is known to be large, short runs sort faster and take less memory.
        capacity = MAX_BUFFERED_ROWS // 4 if self._spilled else MAX_BUFFERED_ROWS
        weight = compute_weight(frame)
        if self._buffered_rows and self._buffered_rows + weight > capacity:
            self._spill_buffers()
        if len(frame):
            self._columns.setdefault(partition, frame.columns)
            self._buffers.setdefault(partition, []).append(frame)
            self._buffered_rows += weight

    def _spill_buffers(self) -> None:
        while self._buffers:
            partition, frames = self._buffers.popitem()
            frame = pl.concat(frames)
            for rows in frame.iter_slices(MAX_BUFFERED_ROWS // 4 * len(frame) // compute_weight(frame) or 1):
                run, row_counts_by_ts = _SpilledRun.write(self._file, pack_rows(rows))
                self._spilled.setdefault(partition, []).append(run)
                self._limit_checker.check_rows_per_ts(partition, row_counts_by_ts)
        self._buffered_rows = 0

    def iter_frames(self, partition: PartitionKey) -> Iterator[pl.DataFrame]:
        if self._spilled:
            return (rows.to_frame(self._columns[partition]) for rows in self._read_spilled(partition))
        return iter([pl.concat(self._buffers[partition])])

    def iter_rows(self, partition: PartitionKey) -> Iterator[Rows]:
        return self._read_spilled(partition) if self._spilled else map(pack_rows, self.iter_frames(partition))

    def _read_spilled(self, partition: PartitionKey) -> Iterator[Rows]:
        self._spill_buffers()
        pa.default_memory_pool().release_unused()
        runs, step = self._spilled[partition], max(MAX_BUFFERED_ROWS // 3 // _SAMPLE_INTERVAL_ROWS, 1)
        samples = np.sort(np.concatenate([run.ts_samples for run in runs]))
        # A `ts` with very many rows gets its own chunk.
        ends = samples[step::step][samples[step::step] == samples[:-step:step]] + 1
        cuts = np.union1d(samples[step::step], ends).tolist() if partition.kind.is_ts_fixed else []

        def read_chunk(start: int, stop: int) -> Rows:
            overlapping = (run for run in runs if run.ts_samples[0] < stop and run.last_ts >= start)
            rows = concat_rows(run.read_range(start, stop) for run in overlapping)
            if len(rows):
                check_rows_per_ts(partition, rows.get_numpy("ts"))
            if partition.kind.is_ts_fixed:
                return rows
            # Sorting by `ts` has reordered the rows of a fact whose `ts` changes.
            return rows.take(np.lexsort([rows.get_numpy("line"), rows.get_numpy("file")]))

        with ThreadPoolExecutor(1, "spool") as executor:
            chunks = executor.map(read_chunk, [EARLIEST, *cuts], [*cuts, LATEST + 1], buffersize=1)
            yield from filter(len, chunks)
