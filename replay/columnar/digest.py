"""A hash of a stream's content and order that does not depend on its batch boundaries.

Each value is mixed with its field's name, each event's sum of those with its position, and the results
are added modulo 2**64. The state is two integers, so a cursor can store it. It detects accidental
changes, and is not cryptographic.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from hashlib import blake2b
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from replay.arrays import to_numpy
from replay.columnar.batch import Batch
from replay.columnar.rows import Rows
from replay.kinds import DICTIONARY_TYPE, LIST_TYPE, PartitionKey

type Hashes = NDArray[np.uint64]

_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_BLOCK_ROWS = 32_768
"""Few enough for the intermediate arrays to stay in the processor's cache."""


@dataclass(frozen=True)
class Digest:
    count: int = 0
    hash: int = 0

    def __str__(self) -> str:
        return f"{self.count} {self.hash:016x}"

    def with_batch(self, batch: Batch) -> Self:
        """Return the digest after appending `batch`."""
        return self.with_terms(len(batch), int(self.compute_terms(batch).sum())) if len(batch) else self

    def with_terms(self, count: int, terms: int) -> Self:
        return type(self)(self.count + count, (self.hash + terms) % 2**64)

    def compute_terms(self, batch: Batch) -> Hashes:
        """Return the term that each event of the next `batch` adds to the hash."""
        parts = [_hash_events(partition, rows) for partition, rows in batch.partitions.items()]
        hashes = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if batch.order is not None:
            hashes = hashes.take(batch.order)
        for start in range(0, len(hashes), _BLOCK_ROWS):
            block, first = hashes[start : start + _BLOCK_ROWS], self.count + start
            block += np.arange(first, first + len(block), dtype=np.uint64) * _MULTIPLIERS[1]
            block[:] = _hash_bits(block, 0)
        return hashes


@lru_cache(maxsize=2**18)
def _hash_string(field: str, text: str | None) -> int:
    return 0 if text is None else int.from_bytes(blake2b(f"{field}={text}".encode(), digest_size=8).digest())


def _hash_bits(values: Hashes, salt: int) -> Hashes:
    mixed = values ^ np.uint64(salt)
    # Folded first, since a float often differs from another in its high bits alone.
    for multiplier in _MULTIPLIERS:
        mixed ^= mixed >> np.uint64(32)
        mixed *= multiplier
    return mixed


def _hash_ids(array: pa.LargeStringArray) -> Hashes:
    """Hash each string without a Python call for each, as the sum of its mixed 8-byte words."""
    offsets = np.frombuffer(array.buffers()[1], np.int64)[array.offset : array.offset + len(array) + 1]
    content = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    lengths, starts = np.diff(offsets), offsets[:-1] - offsets[0]
    padded = np.append(content, np.zeros(8, np.uint8))
    words = np.lib.stride_tricks.sliding_window_view(padded, 8).view("<u8")[:, 0]
    bits = lengths.astype(np.uint64)
    remaining = np.arange(len(array))
    for offset in range(0, int(lengths.max()), 8):
        remaining = remaining[lengths[remaining] > offset]
        unused = (8 * np.maximum(offset + 8 - lengths[remaining], 0)).astype(np.uint64)
        bits[remaining] += _hash_bits(words[starts[remaining] + offset] << unused, offset + 1)
    return bits


def _hash_lists(array: pa.LargeListArray) -> Hashes:
    """Hash each list as the sum of its values, each mixed with its index."""
    offsets = to_numpy(array.offsets)
    values = to_numpy(array.values)[offsets[0] : offsets[-1]].view(np.uint64)
    offsets = offsets - offsets[0]
    indices = np.arange(1, len(values) + 1) - np.repeat(offsets[:-1], np.diff(offsets))
    terms = _hash_bits(_hash_bits(values, 0) + indices.view(np.uint64) * _MULTIPLIERS[1], 0)
    hashes: Hashes = np.diff(np.cumulative_sum(terms, include_initial=True).take(offsets)).view(np.uint64)
    return hashes


_VALUE_READERS: dict[pa.DataType, Callable[[pa.Array], NDArray[Any]]] = {
    pa.large_string(): _hash_ids,
    LIST_TYPE: _hash_lists,
}


def _hash_field(name: str, array: pa.Array) -> Hashes:
    values = _VALUE_READERS.get(array.type, to_numpy)(array)
    bits = values.astype(np.uint64) if values.dtype == np.bool_ else values.view(np.uint64)
    hashes = _hash_bits(bits, _hash_string("field", name))
    return hashes * to_numpy(array.is_valid()) if array.null_count else hashes


def _add_fields(rows: Rows, total: Hashes) -> Hashes:
    for name, array in rows.arrays.items():
        if array.type == DICTIONARY_TYPE:
            total += rows.map_strings(name, partial(_hash_string, name), np.uint64)
            continue
        for start in range(0, len(rows), _BLOCK_ROWS):
            total[start : start + _BLOCK_ROWS] += _hash_field(name, array.slice(start, _BLOCK_ROWS))
    return total


def _hash_events(partition: PartitionKey, rows: Rows) -> Hashes:
    """Hash each row. A null adds nothing, so a field that a later release adds changes no digest."""
    single_row = Rows(1, {}, rows.constants)
    constants = Rows(1, {name: single_row.get_array(name) for name in rows.constants}, {})
    shared = _add_fields(constants, np.array([_hash_string("kind", partition.kind.name)], np.uint64))
    return _add_fields(rows, np.full(len(rows), shared[0]))
