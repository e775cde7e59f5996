"""Columns of one kind, as they move between files, the merge and the user."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, repeat
from typing import Any, Self, SupportsIndex

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from replay.arrays import (
    Ints,
    build_zeros,
    get_codes,
    mark_run_starts,
    to_arrow,
    to_numpy,
    to_string_array,
    to_string_views,
)
from replay.kinds import DICTIONARY_TYPE, LIST_TYPE, find_field, get_field

type Value = str | int | float | bool

LIST_VALUES_PER_ROW = 2
"""In a row's weight, this many list values count as one more row, so a book's level does."""

_SMALL_ROW_COUNT = 2_000
_MAX_SLICED_ROWS = 8_000
_MIN_RUN_LENGTH = 16
_STRING_CHUNK_ROWS = 1_024


def to_arrow_strings(column: pl.Series) -> pa.StringArray:
    return column.to_arrow().cast(pa.string())


def _encode_dictionary(column: pl.Series) -> pa.DictionaryArray:
    encoded = column.to_arrow(compat_level=pl.CompatLevel.newest()).dictionary_encode()
    return pa.DictionaryArray.from_arrays(encoded.indices, encoded.dictionary.cast(pa.string()), safe=False)


@lru_cache(maxsize=2**12)
def _build_scalar(name: str, value: Value | None) -> pl.Series:
    return pl.Series(name, [value], get_field(name).polars_type)


def build_constant_series(name: str, value: Value | None, length: int) -> pl.Series:
    # The two zeros of a float would be one key of the cache.
    build_scalar = _build_scalar.__wrapped__ if type(value) is float else _build_scalar
    return build_scalar(name, value).new_from_index(0, length)


@dataclass(frozen=True, slots=True)
class Rows:
    """A table that stores a constant column as its value, and omits an all-null column.

    That applies to about half the columns of a bar, which then cost nothing to read, sort or hash.
    """

    length: int
    arrays: dict[str, pa.Array]
    constants: dict[str, Value]

    def __len__(self) -> int:
        return self.length

    def _get_list_offsets(self) -> list[Ints]:
        return [to_numpy(array.offsets) for array in self.arrays.values() if type(array) is pa.LargeListArray]

    @property
    def weight(self) -> int:
        """The row count plus the weight of the lists. Limits on memory that are named in rows apply to it."""
        value_count = sum(int(offsets[-1] - offsets[0]) for offsets in self._get_list_offsets())
        return self.length + value_count // LIST_VALUES_PER_ROW

    def find_rows_at_weights(self, weights: Ints) -> Ints:
        """Return the index of the row that spans each of `weights`, which are below `weight`."""
        if not (all_offsets := self._get_list_offsets()):
            return weights
        value_counts = np.sum([offsets[1:] - offsets[0] for offsets in all_offsets], axis=0)
        ends = np.arange(1, self.length + 1) + value_counts // LIST_VALUES_PER_ROW
        return np.searchsorted(ends, weights, side="right")

    def sample_values(self, name: str, step: int, first: int = 0) -> NDArray[Any]:
        """Return the column `name` at every `step` of weight from `first`. A heavy row may repeat."""
        indices = self.find_rows_at_weights(np.arange(first, self.weight, step))
        samples: NDArray[Any] = self.get_numpy(name).take(indices)
        return samples

    @classmethod
    def from_frame(cls, frame: pl.DataFrame) -> Self:
        """Convert the columns of `frame` that are event fields. They must have the fields' Polars types."""
        arrays, constants = {}, {}
        for column in frame.iter_columns():
            name = column.name
            if (field := find_field(name)) is None or column.null_count() == len(column):
                continue
            if field.arrow_type == LIST_TYPE:
                arrays[name] = column.to_arrow()
            elif not column.null_count() and (first := column[0]) == column[-1] and (column == first).all():
                constants[name] = first
            elif field.arrow_type == DICTIONARY_TYPE:
                arrays[name] = _encode_dictionary(column)
            else:
                arrays[name] = column.to_arrow()
        return cls(len(frame), arrays, constants)

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len(parts) <= 1:
            return parts[0] if parts else cls(0, {}, {})
        shared = dict(set.intersection(*(set(part.constants.items()) for part in parts)))
        all_names = dict.fromkeys(name for part in parts for name in (*part.arrays, *part.constants))
        names = [name for name in all_names if name not in shared]
        arrays = {name: pa.concat_arrays([part.get_array(name) for part in parts]) for name in names}
        return cls(sum(map(len, parts)), arrays, shared)

    def get_array(self, name: str) -> pa.Array:
        if name in self.arrays:
            return self.arrays[name]
        arrow_type = get_field(name).arrow_type
        value = self.constants.get(name)
        if value is None and not pa.types.is_primitive(arrow_type):
            return pa.nulls(self.length, arrow_type)
        if value is None:
            return build_zeros(arrow_type, self.length, are_null=True)
        if isinstance(value, str):
            codes = build_zeros(pa.int32(), self.length)
            names = pa.DictionaryArray.from_arrays(codes, to_string_array([value]), safe=False)
            return names if arrow_type == DICTIONARY_TYPE else names.cast(arrow_type)
        # A float's zero may be negative.
        is_zero = not value and type(value) is not float
        return build_zeros(arrow_type, self.length) if is_zero else to_arrow(np.full(self.length, value))

    def get_numpy(self, name: str) -> NDArray[Any]:
        """Return a numeric or boolean column that has no nulls."""
        array = self.arrays.get(name)
        if array is None and name in self.constants:
            return np.full(self.length, self.constants[name])
        return to_numpy(self.get_array(name))

    def get_series(self, name: str) -> pl.Series:
        array = self.arrays.get(name)
        if array is None:
            return build_constant_series(name, self.constants.get(name), self.length)
        return pl.Series(name, to_string_views(array) if array.type == DICTIONARY_TYPE else array)

    def to_frame(self, names: Iterable[str]) -> pl.DataFrame:
        """Return the columns `names`, with times as integers."""
        return pl.DataFrame([self.get_series(name) for name in names])

    def iter_values(self, name: str) -> Iterator[Any]:
        """Iterate a column as Python objects, with no Python frame for each and one string for each name."""
        array = self.arrays.get(name)
        if array is None:
            return repeat(self.constants.get(name), self.length)
        # Strings come in chunks, each of which reuses the memory of the previous one.
        starts = range(0, self.length, _STRING_CHUNK_ROWS)
        if array.type == DICTIONARY_TYPE:
            # Interned, so that a lookup in a dictionary finds the name of an earlier batch by identity.
            names = np.array([*map(sys.intern, array.dictionary.to_pylist()), None], object)
            codes = get_codes(array)
            return chain.from_iterable(
                names.take(codes[start : start + _STRING_CHUNK_ROWS]).tolist() for start in starts
            )
        if array.type == pa.large_string():
            chunks = map(array.slice, starts, repeat(_STRING_CHUNK_ROWS))
            return chain.from_iterable(map(pa.Array.to_pylist, chunks))
        if array.null_count or array.type == LIST_TYPE:
            return iter(pl.Series(array).to_list())
        values = to_numpy(array)
        if get_field(name).is_time and self.length > _SMALL_ROW_COUNT:
            run_starts = np.flatnonzero(mark_run_starts(values))
            if _MIN_RUN_LENGTH * len(run_starts) < self.length:
                # One object for all the events of an instant.
                counts = np.diff(run_starts, append=self.length)
                return chain.from_iterable(map(repeat, values.take(run_starts).data, counts.data))
        return iter(values.data)

    def map_strings(self, name: str, convert: Callable[[Any], Any], dtype: Any) -> NDArray[Any]:
        """Return `convert` of each row's string (None for a null), called once for each distinct value."""
        array = self.arrays.get(name)
        if array is None:
            return np.full(self.length, convert(self.constants.get(name)), dtype)
        names = array.dictionary.to_pylist() + [None] * bool(array.null_count)
        converted: NDArray[Any] = np.fromiter(map(convert, names), dtype, len(names))
        # A test of membership often has one result for all rows.
        if converted.dtype == np.bool_ and converted.all() == converted.any():
            return np.full(self.length, converted.any())
        by_row: NDArray[Any] = converted.take(get_codes(array))
        return by_row

    def find_indices(self, name: str, values: pa.StringArray) -> NDArray[np.int32]:
        """Return the index of each row's string in `values`, or -1, without Python calls."""
        array = self.get_array(name)
        found = pc.index_in(array.dictionary, values)
        indices = np.where(to_numpy(found.is_valid()), to_numpy(found), -1)
        by_row: NDArray[np.int32] = np.append(indices, np.int32(-1)).take(get_codes(array))
        return by_row

    def get_distinct(self, name: str) -> set[str]:
        """Return the distinct strings of a column."""
        array = self.get_array(name)
        return set(array.dictionary.take(array.indices.unique().drop_null()).to_pylist())

    def rank_strings(self, name: str) -> NDArray[Any]:
        """Return for each row an integer that sorts as its string does by code point."""
        array = self.arrays.get(name)
        if array is None:
            return np.zeros(self.length, np.int32)
        ranks: NDArray[Any] = to_numpy(pc.rank(array.dictionary, tiebreaker="dense")).astype(np.int32) - 1
        by_row: NDArray[Any] = ranks.take(to_numpy(array.indices))
        return by_row

    def select(self, names: Collection[str]) -> Self:
        arrays = {name: array for name, array in self.arrays.items() if name in names}
        constants = {name: value for name, value in self.constants.items() if name in names}
        return type(self)(self.length, arrays, constants)

    def with_constants(self, **constants: Value) -> Self:
        arrays = {name: array for name, array in self.arrays.items() if name not in constants}
        return type(self)(self.length, arrays, self.constants | constants)

    def with_numpy(self, **columns: NDArray[Any]) -> Self:
        constants = {name: value for name, value in self.constants.items() if name not in columns}
        arrays = {name: to_arrow(column) for name, column in columns.items()}
        return type(self)(self.length, self.arrays | arrays, constants)

    def slice(self, first: SupportsIndex, end: SupportsIndex) -> Self:
        start, stop = int(first), int(end)
        arrays = {name: array.slice(start, stop - start) for name, array in self.arrays.items()}
        return type(self)(stop - start, arrays, self.constants)

    def take(self, indices: Ints) -> Self:
        """Return the rows at `indices`, which are not bounds-checked."""
        # In one call: after each, a prefetch thread waits for the user's loop to release the GIL.
        columns = pa.RecordBatch.from_arrays(list(self.arrays.values()), list(self.arrays))
        selected = pc.take(columns, to_arrow(indices), boundscheck=False)
        return type(self)(len(indices), dict(zip(self.arrays, selected.columns, strict=True)), self.constants)

    def filter(self, mask: NDArray[np.bool_]) -> Self:
        if (count := np.count_nonzero(mask)) == len(mask):
            return self
        indices = mask.nonzero()[0]
        # A slice is faster than a copy, but keeps the other rows in memory.
        if count and len(mask) <= _MAX_SLICED_ROWS and indices[-1] - indices[0] < count:
            return self.slice(indices[0], indices[-1] + 1)
        return self.take(indices)

    def copy(self) -> Self:
        arrays = {name: pa.concat_arrays([array]) for name, array in self.arrays.items()}
        return type(self)(self.length, arrays, self.constants)
