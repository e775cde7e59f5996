"""The names, index and reader of data files.

A file holds one partition in time slices. Each slice has a few row groups, each for a range of instruments,
so a replay reads whole slices and a read of one instrument reads one row group of each.
"""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import StrEnum
from functools import lru_cache
from itertools import filterfalse
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from replay.arrays import to_arrow
from replay.columnar.rows import Rows, Value
from replay.errors import LakeError
from replay.kinds import DICTIONARY_TYPE, KINDS, Kind, PartitionKey, find_field, get_field
from replay.lake.storage import Storage, with_read_retries

INDEX_KEY = b"replay.index"
_BYTES_PER_WEIGHT = 2


class StorageClass(StrEnum):
    BACKFILLED = "backfilled"
    RECORDED = "recorded"
    """Delivered live. These events are never replaced."""
    REPEATED = "repeated"
    """Dated rows equal to the previous revision. They become events only if an earlier row is imported."""
    CHECKPOINT = "checkpoint"
    """Order books that are derived from the events. See `replay.book.checkpoints`."""

    @property
    def directory_prefix(self) -> str:
        """Other Delta readers must not find rows that are no events under their kind's name."""
        return f"_{self}_" if self in (StorageClass.REPEATED, StorageClass.CHECKPOINT) else ""


class DataFile(NamedTuple):
    """A file's statistics in the log. Bounds are inclusive; `first_at` and `last_at` bound `available_at`."""

    path: str
    size: int
    row_count: int
    first_at: int
    last_at: int
    first_ts: int
    last_ts: int
    first_instrument: str
    last_instrument: str
    max_revision: int
    partition: PartitionKey
    storage_class: StorageClass

    @property
    def weight(self) -> int:
        """An estimate of `Rows.weight` that needs no footer."""
        return max(self.row_count, self.size // _BYTES_PER_WEIGHT * bool(self.partition.kind.list_columns))


class RowGroup(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    index: int
    row_count: int
    first_ts: int
    last_ts: int
    first_instrument: str
    last_instrument: str
    delay_ns: int | None = None
    """`available_at - ts`, if it is the same for all rows. `ts` then need not be decoded."""
    list_weight: int = 0

    @property
    def weight(self) -> int:
        """See `Rows.weight`."""
        return self.row_count + self.list_weight


class TimeSlice(msgspec.Struct, frozen=True, array_like=True):
    first_at: int
    last_at: int
    row_groups: list[RowGroup]


class FileIndex(msgspec.Struct, frozen=True):
    constants: dict[str, Value]
    slices: list[TimeSlice]


class Footer(msgspec.Struct, frozen=True):
    metadata: pq.FileMetaData
    index: FileIndex
    varying_columns: list[str]


def describe_file(
    path: str, kind: Kind, size: int, slices: Sequence[TimeSlice], max_revision: int
) -> DataFile:
    """Return the statistics of the file at `path`, whose index has `slices`."""
    groups = [group for time_slice in slices for group in time_slice.row_groups]
    row_count = sum(group.row_count for group in groups)
    times = slices[0].first_at, slices[-1].last_at
    ts = min(group.first_ts for group in groups), max(group.last_ts for group in groups)
    names = min(group.first_instrument for group in groups), max(group.last_instrument for group in groups)
    return DataFile(
        path, size, row_count, *times, *ts, *names, max_revision, *parse_file_path(path, {kind.name: kind})
    )


def compute_checksums(content: pa.Buffer) -> str:
    """Return the checksums in a file's name: the CRC-32 of its footer, then that of all its bytes."""
    return f"{zlib.crc32(_read_footer_bytes(pa.BufferReader(content))):08x}-{zlib.crc32(content):08x}"


def get_stored_kind(name: str, kinds: Mapping[str, Kind] = KINDS) -> Kind:
    """Return the kind for a `name` from a lake, journal or topic, which a later release may have written."""
    if name not in kinds:
        raise LakeError(f"the stored events have the unknown kind {name!r}; upgrade pit-replay to read them")
    return kinds[name]


def check_stored_columns(kind_name: str, names: Iterable[str]) -> None:
    """Raise `LakeError` for an unknown column: ignoring it would change digests, and compaction drop it."""
    is_known = KINDS[kind_name].fields.get if kind_name in KINDS else find_field
    if unknown := sorted(filterfalse(is_known, names)):
        problem = f"the stored {kind_name} events have the unknown column {unknown[0]!r}"
        raise LakeError(f"{problem}; upgrade pit-replay to read them")


def _parse_kind_name(path: str) -> str:
    return (
        path.partition("/")[0].removeprefix("kind=").removeprefix("_repeated_").removeprefix("_checkpoint_")
    )


def parse_file_path(path: str, kinds: Mapping[str, Kind]) -> tuple[PartitionKey, StorageClass]:
    """Parse `kind=KIND/CLASS-TIMEFRAME-UNIQUE-CHECKSUMS.parquet`."""
    storage_class, timeframe, _ = path.partition("/")[2].split("-", 2)
    kind = get_stored_kind(_parse_kind_name(path), kinds)
    return PartitionKey(kind, timeframe), StorageClass(storage_class)


def _read_footer_bytes(file: pa.NativeFile) -> bytes:
    size = file.size()
    # Most footers fit in this, which saves a request to an object store.
    end = bytes(file.read_at(min(size, 2**16), max(size - 2**16, 0)))
    length = int.from_bytes(end[-8:-4], "little") + 8
    if not 8 < length <= size:
        raise OSError("it is truncated")
    return end[-length:] if length <= len(end) else bytes(file.read_at(length, size - length))


@contextmanager
def open_file(storage: Storage, path: str) -> Iterator[pa.NativeFile]:
    """Open `path`. Any error in reading it becomes a `LakeError` that names it."""
    try:
        with storage.open(path) as file:
            yield file
    except FileNotFoundError:
        cause = "it was deleted, or this version was vacuumed"
        raise LakeError(f"{storage.name}/{path} is missing: {cause}") from None
    except (OSError, pa.ArrowException) as error:
        raise LakeError(f"cannot read {storage.name}/{path}: {error}") from error


@with_read_retries
def read_metadata(storage: Storage, path: str) -> pq.FileMetaData:
    with open_file(storage, path) as file:
        footer = _read_footer_bytes(file)
        if f"{zlib.crc32(footer):08x}" != path.rsplit("-", 2)[1]:
            raise OSError("it was altered: its footer does not match the checksum in its name")
        return pq.read_metadata(pa.BufferReader(b"PAR1" + footer))


@lru_cache(maxsize=128)
def read_footer(storage: Storage, path: str) -> Footer:
    metadata = read_metadata(storage, path)
    # A list column's leaf is `name.list.element`.
    names = [column.path.partition(".")[0] for column in metadata.schema]
    check_stored_columns(_parse_kind_name(path), names)
    index = msgspec.json.decode(metadata.metadata[INDEX_KEY], type=FileIndex)
    return Footer(metadata, index, [name for name in names if name not in index.constants])


@with_read_retries
def read_row_groups(
    storage: Storage, path: str, row_groups: Sequence[RowGroup], columns: Collection[str] | None = None
) -> Rows:
    """Return the rows of `row_groups`, in that order, with at least `columns`."""
    footer = read_footer(storage, path)
    names = [name for name in footer.varying_columns if columns is None or name in columns]
    row_count = sum(group.row_count for group in row_groups)
    delays = {group.delay_ns for group in row_groups}
    delay_ns = delays.pop() if len(delays) == 1 and "ts" in names and "available_at" in names else None
    if delay_ns is not None:
        names.remove("ts")
    with open_file(storage, path) as file:
        reader = pq.ParquetFile(
            file,
            metadata=footer.metadata,
            read_dictionary=[name for name in names if get_field(name).arrow_type == DICTIONARY_TYPE],
            page_checksum_verification=True,
            pre_buffer=storage.delta_options is not None,
        )
        table = reader.read_row_groups([group.index for group in row_groups], names, use_threads=False)
        if names and table.num_rows != row_count:
            raise OSError(f"it holds {table.num_rows} rows where its index says {row_count}")
    arrays = {name: _combine_chunks(table.column(name), get_field(name).arrow_type) for name in names}
    if delay_ns is not None:
        arrays["ts"] = pc.subtract(arrays["available_at"], to_arrow(np.array([delay_ns]))[0])
    return Rows(row_count, arrays, footer.index.constants)


def _combine_chunks(column: pa.ChunkedArray, arrow_type: pa.DataType) -> pa.Array:
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return array if array.type == arrow_type else array.cast(arrow_type)


def read_file(storage: Storage, path: str, columns: Collection[str] | None = None) -> Rows:
    """Return all rows of the file, in an unspecified order."""
    slices = read_footer(storage, path).index.slices
    return read_row_groups(storage, path, [group for part in slices for group in part.row_groups], columns)
