"""Writes rows as data files, in the layout that `files` describes."""

import os
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, pairwise

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from replay.arrays import to_numpy
from replay.columnar.rows import Rows
from replay.kinds import DICTIONARY_TYPE, PartitionKey, find_field, get_field
from replay.lake import files
from replay.lake.files import INDEX_KEY, DataFile, FileIndex, RowGroup, StorageClass, TimeSlice
from replay.lake.storage import Storage

SLICE_ROWS = 250_000
ROW_GROUPS_PER_SLICE = 8
MIN_ROW_GROUP_ROWS = 8_000
SLICES_PER_FILE = 8
THREAD_COUNT = min(os.process_cpu_count() or 1, 8)


def write_rows(
    storage: Storage, partition: PartitionKey, storage_class: StorageClass, rows: Rows
) -> list[DataFile]:
    """Write `rows`, which are in stream order. The files belong to no version until they are committed."""
    write_file = partial(_write_file, storage, partition, storage_class)
    # A read needs one checkpoint, and decodes the whole row group that holds it.
    division = ROW_GROUPS_PER_SLICE if storage_class is StorageClass.CHECKPOINT else 1
    slices = _split_time_slices(rows, SLICE_ROWS // division or 1)
    if len(slices) <= 1:
        return [write_file(slices)] if slices else []
    groups = batched(slices, min(SLICES_PER_FILE * division, -(-len(slices) // THREAD_COUNT)), strict=False)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return list(pool.map(write_file, groups))


def _split_time_slices(rows: Rows, slice_weight: int) -> list[Rows]:
    """Return slices of about equal weight, split between instants where possible to need no merge."""
    if not len(rows):
        return []
    times, weight = rows.get_numpy("available_at"), rows.weight
    even_weights = np.linspace(0, weight, -(-weight // slice_weight) + 1).astype(np.int64)[:-1]
    even_starts = rows.find_rows_at_weights(even_weights)
    max_shift = slice_weight * len(rows) // weight // 4
    instant_starts = np.searchsorted(times, times[even_starts])
    starts = np.unique(np.where(even_starts - instant_starts < max_shift, instant_starts, even_starts))
    return [rows.slice(start, stop) for start, stop in pairwise([*starts, len(rows)])]


def _split_row_groups(rows: Rows) -> list[Rows]:
    group_count = min(ROW_GROUPS_PER_SLICE, rows.weight // MIN_ROW_GROUP_ROWS)
    if group_count <= 1 or "instrument" not in rows.arrays:
        return [rows]
    ranks = rows.rank_strings("instrument")
    sizes = np.bincount(ranks)
    group_ids = ((np.cumsum(sizes) - sizes / 2) * group_count / len(rows)).astype(np.uint8).take(ranks)
    grouped = rows.take(np.argsort(group_ids, kind="stable"))
    boundaries = np.unique([0, *np.cumsum(np.bincount(group_ids))])
    return [grouped.slice(start, stop) for start, stop in pairwise(boundaries)]


def _compact_dictionary(array: pa.Array) -> pa.Array:
    """Drop unused dictionary values, because Parquet copies the whole dictionary into each row group."""
    if array.type != DICTIONARY_TYPE or len(array.dictionary) == 1:
        return array
    used = array.indices.dictionary_encode()
    return pa.DictionaryArray.from_arrays(used.indices, array.dictionary.take(used.dictionary), safe=False)


def _has_low_cardinality(array: pa.Array) -> bool:
    """Return whether dictionary encoding saves space, as it does for prices on a tick grid."""
    sample = to_numpy(array)[:16_384]
    return len(np.unique(sample)) < 0.7 * len(sample)


def _describe_row_group(row_group: int, rows: Rows, instruments: pa.Array) -> RowGroup:
    ts, names = rows.get_numpy("ts"), pc.min_max(instruments).as_py()
    delays = rows.get_numpy("available_at") - ts
    delay_ns = int(delays[0]) if (delays == delays[0]).all() else None
    bounds = int(ts.min()), int(ts.max()), names["min"], names["max"]
    return RowGroup(row_group, len(rows), *bounds, delay_ns, rows.weight - len(rows))


def _write_file(
    storage: Storage, partition: PartitionKey, storage_class: StorageClass, slices: Sequence[Rows]
) -> DataFile:
    grouped_slices = [_split_row_groups(rows) for rows in slices]
    sample = grouped_slices[0][0]
    present = [*sample.arrays, *sample.constants]
    names = [name for name in partition.kind.fields if name in present]
    if partition.kind.is_custom:
        # The rows may have a field that was added after `partition` was created.
        names += [name for name in present if name not in names and find_field(name)]
    schema = pa.schema([(name, get_field(name).arrow_type) for name in names])
    encodings = {}
    for name, array in sample.arrays.items():
        if array.type == pa.int64():
            encodings[name] = "DELTA_BINARY_PACKED"
        elif array.type == pa.large_string():
            # Consecutive ids share a long prefix. Other text decodes faster without that step.
            is_id = name == partition.kind.spec.sequence_field
            encodings[name] = "DELTA_BYTE_ARRAY" if is_id else "DELTA_LENGTH_BYTE_ARRAY"
        elif array.type == pa.float64() and not _has_low_cardinality(array):
            encodings[name] = "PLAIN"

    sink = pa.BufferOutputStream()
    index, row_groups = FileIndex(sample.constants, []), list[RowGroup]()
    with pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        compression_level=4,
        use_dictionary=[name for name in names if name not in encodings],
        column_encoding=encodings,
        write_statistics=["available_at", "ts", "instrument"],
        write_page_checksum=True,
        store_schema=False,
        write_batch_size=8192,
        max_rows_per_page=SLICE_ROWS,
    ) as writer:
        for rows, groups in zip(slices, grouped_slices, strict=True):
            for group in groups:
                arrays = [_compact_dictionary(group.get_array(name)) for name in names]
                table = pa.Table.from_arrays(arrays, schema=schema)
                writer.write_table(table, row_group_size=len(group))
                instruments = table.column("instrument").chunk(0).dictionary
                row_groups.append(_describe_row_group(len(row_groups), group, instruments))
            times = rows.get_numpy("available_at")
            index.slices.append(TimeSlice(int(times[0]), int(times[-1]), row_groups[-len(groups) :]))
        writer.add_key_value_metadata({INDEX_KEY: msgspec.json.encode(index)})

    content = sink.getvalue()
    name = f"{storage_class}-{partition.timeframe}-{uuid.uuid4().hex}-{files.compute_checksums(content)}"
    path = f"kind={storage_class.directory_prefix}{partition.kind.name}/{name}.parquet"
    storage.write(path, content)
    max_revision = max(int(rows.get_numpy("revision").max()) for rows in slices)
    return files.describe_file(path, partition.kind, content.size, index.slices, max_revision)
