"""Zero-copy conversion between NumPy and Arrow, and NumPy operations that several packages share.

`pa.array`, `pa.scalar` and `to_numpy` import pandas, which would double the start-up time of every command.
"""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

type Ints = NDArray[np.int64]
type Floats = NDArray[np.float64]
type Mask = NDArray[np.bool_]

_NUMPY_TYPES = {pa.from_numpy_dtype(each).id: each for each in (np.int32, np.int64, np.uint64, np.float64)}
"""By type id, since hashing an Arrow type formats its name."""
_BOOLEAN_ID = pa.bool_().id
_ZEROS = pa.py_buffer(bytes(2**22))
"""Shared by all columns of zeros. It is read-only, and takes no memory until it is read."""


def to_arrow(values: NDArray[Any]) -> pa.Array:
    is_boolean = values.dtype == np.bool_
    data = np.packbits(values, bitorder="little") if is_boolean else np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def to_numpy(array: pa.Array) -> NDArray[Any]:
    """Return the values of a numeric or boolean `array`. The value at a null's index is arbitrary."""
    data, stop = array.buffers()[1] or b"", array.offset + len(array)
    if (type_id := array.type.id) == _BOOLEAN_ID:
        bits = np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")
        return bits[array.offset :].view(np.bool_)
    return np.frombuffer(data, _NUMPY_TYPES[type_id], count=stop)[array.offset :]


def build_zeros(data_type: pa.DataType, length: int, are_null: bool = False) -> pa.Array:
    data = _ZEROS if 8 * length <= _ZEROS.size else pa.py_buffer(np.zeros(length))
    return pa.Array.from_buffers(data_type, length, [data if are_null else None, data], length * are_null)


def to_string_array(values: Iterable[str]) -> pa.Array:
    encoded = list(map(str.encode, values))
    offsets = np.array([0, *accumulate(map(len, encoded))], np.int32)
    return pa.Array.from_buffers(
        pa.string(), len(encoded), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    )


def to_string_views(array: pa.DictionaryArray) -> pa.Array:
    """Decode strings into the layout of Polars, which shares them. Its own gather is half as fast."""
    values = array.dictionary.cast(pa.string_view())
    _, views, *data = values.buffers()
    # Arrow cannot take from string views, but each is 16 bytes.
    views = pa.Array.from_buffers(pa.binary(16), len(values), [None, views], offset=values.offset)
    return pa.Array.from_buffers(values.type, len(array), [*views.take(array.indices).buffers(), *data])


def get_codes(array: pa.DictionaryArray) -> NDArray[Any]:
    """Return each row's index in the dictionary, or the dictionary's length for a null."""
    codes = to_numpy(array.indices)
    return np.where(to_numpy(array.is_valid()), codes, len(array.dictionary)) if array.null_count else codes


def mark_run_starts(*columns: NDArray[Any]) -> Mask:
    """Return a mask that is true for each row that differs from the previous row in any of `columns`."""
    starts = np.ones(len(columns[0]), dtype=np.bool_)
    starts[1:] = columns[0][1:] != columns[0][:-1]
    for column in columns[1:]:
        starts[1:] |= column[1:] != column[:-1]
    return starts


def expand_ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Return `(range_indices, values)`: every integer of each [start, stop), with the index of its range."""
    sizes = np.maximum(stops - starts, 0)
    range_indices = np.repeat(np.arange(len(sizes)), sizes)
    offsets = (starts - np.cumsum(sizes) + sizes).take(range_indices)
    return range_indices, np.arange(len(range_indices)) + offsets


def argsort_codes(codes: NDArray[Any]) -> Ints:
    """Return the stable order of non-negative `codes`. NumPy sorts narrow integers in linear time."""
    return codes.astype(np.min_scalar_type(codes.max(initial=0))).argsort(kind="stable")


def is_sorted(values: NDArray[Any]) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def resize_array[T: np.generic](values: NDArray[T], length: int, fill_value: float = 0) -> NDArray[T]:
    """Return a copy of `values` that is padded to `length` with `fill_value`."""
    return np.append(values, np.full(length - len(values), fill_value, values.dtype))
