"""Decoded row groups for as-of reads of a few instruments, which programs repeat in loops.

A file never changes, so no entry becomes stale. Streams and `verify` do not use the cache.
"""

import threading
from collections.abc import Iterable
from operator import attrgetter

import cachetools

from replay.columnar.instrument_index import InstrumentIndex
from replay.lake.files import RowGroup, read_row_groups
from replay.lake.storage import Storage

MAX_CACHE_BYTES = 2**27

type _Key = tuple[Storage, str, int, frozenset[str] | None]

_CACHE: cachetools.LRUCache[_Key, InstrumentIndex]
_CACHE = cachetools.LRUCache(MAX_CACHE_BYTES, attrgetter("size_bytes"))
_LOCK = threading.Lock()


def _get_key(storage: Storage, path: str, row_group: RowGroup, columns: frozenset[str] | None) -> _Key:
    return storage, path, row_group.index, columns


@cachetools.cached(_CACHE, _get_key, _LOCK)
def read_indexed_row_group(
    storage: Storage, path: str, row_group: RowGroup, columns: frozenset[str] | None, /
) -> InstrumentIndex:
    return InstrumentIndex(read_row_groups(storage, path, [row_group], columns))


def find_cached_indexes(
    storage: Storage, path: str, row_groups: Iterable[RowGroup], columns: frozenset[str] | None
) -> list[InstrumentIndex]:
    """Return the indexes of `row_groups` if all are cached, and else none."""
    with _LOCK:
        try:
            return [_CACHE[_get_key(storage, path, group, columns)] for group in row_groups]
        except KeyError:
            return []


def evict_row_groups(storage: Storage) -> None:
    with _LOCK:
        for key in [key for key in _CACHE if key[0] is storage]:
            del _CACHE[key]
