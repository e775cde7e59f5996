"""Caches decoded row groups, since the steps of a commit read the same ones."""

import threading
from contextlib import suppress

import cachetools

from replay.columnar.rows import Rows
from replay.lake.files import RowGroup, TimeSlice, read_footer, read_row_groups
from replay.lake.storage import Storage

SMALL_ROWS = 8_000
"""Up to this row count, the cost of reading or filtering is per call and not per row."""

_CACHED_ROWS = 2_600_000
_SHARED_ROWS = 100_000

type _Decoded = tuple[frozenset[str], Rows]


def _create_cache(max_rows: int) -> cachetools.LRUCache[object, _Decoded]:
    return cachetools.LRUCache(max_rows, lambda decoded: decoded[1].weight + 1_000)


# Consecutive small commits read the same small files. A file's path identifies its content.
_SHARED_CACHE, _LOCK = _create_cache(_SHARED_ROWS), threading.Lock()


@cachetools.cached(cachetools.LRUCache(256), lambda storage, path: path, _LOCK)
def get_time_slices(storage: Storage, path: str) -> list[TimeSlice]:
    return read_footer(storage, path).index.slices


class RowGroupCache:
    def __init__(self, storage: Storage) -> None:
        self._storage, self._private_cache = storage, _create_cache(_CACHED_ROWS)

    def get(self, path: str, groups: tuple[RowGroup, ...], columns: frozenset[str]) -> Rows:
        is_small = sum(group.weight for group in groups) <= SMALL_ROWS
        cache = _SHARED_CACHE if is_small else self._private_cache
        with _LOCK:
            cached_columns, rows = cache.get((path, groups), (frozenset[str](), Rows(0, {}, {})))
        if missing := columns - cached_columns:
            decoded = read_row_groups(self._storage, path, groups, missing)
            rows = Rows(len(decoded), rows.arrays | decoded.arrays, decoded.constants)
            # The cache raises `ValueError` for an entry that exceeds its capacity.
            with _LOCK, suppress(ValueError):
                cache[path, groups] = cached_columns | missing, rows
        return rows.select(columns)
