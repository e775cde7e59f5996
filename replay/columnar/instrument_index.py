"""Rows grouped by instrument, so that those of one instrument are a slice."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from replay.arrays import argsort_codes, to_arrow, to_numpy, to_string_array
from replay.columnar.rows import Rows


class InstrumentIndex:
    """A copy of `rows` that keeps the order of each instrument's rows."""

    def __init__(self, rows: Rows) -> None:
        if (column := rows.arrays.get("instrument")) is None:
            self.ranges = {rows.constants["instrument"]: (0, len(rows))}
        else:
            names, codes = column.dictionary.to_pylist(), to_numpy(column.indices)
            stops = np.bincount(codes, minlength=len(names)).cumsum().tolist()
            self.ranges = dict(zip(names, pairwise([0, *stops]), strict=True))
            rows = rows.with_constants(instrument="").take(argsort_codes(codes))
        column_names = sorted(rows.arrays)
        self.columns = pa.RecordBatch.from_arrays(list(map(rows.get_array, column_names)), column_names)
        self.schema = column_names, rows.constants | {"instrument": ""}
        """The names of `columns`, and the constants."""

    @property
    def size_bytes(self) -> int:
        """An estimate that includes the Python objects."""
        array_bytes: int = self.columns.get_total_buffer_size()
        return array_bytes + 200 * len(self.ranges) + 5_000


def select_instruments(indexes: Sequence[InstrumentIndex], names: Sequence[str]) -> Rows:
    """Return the rows of `names`, by index and then by name. `indexes` have equal schemas."""
    parts, codes, sizes = [], [], []
    for index in indexes:
        for code, name in enumerate(names):
            start, stop = index.ranges.get(name, (0, 0))
            if start < stop:
                parts.append(index.columns.slice(start, stop - start))
                codes.append(code)
                sizes.append(stop - start)
    if not parts:
        return Rows(0, {}, {})
    columns = parts[0] if len(parts) == 1 else pa.concat_batches(parts)
    column_names, constants = indexes[0].schema[0], indexes[0].schema[1].copy()
    arrays = dict(zip(column_names, columns.columns, strict=True))
    if len(set(codes)) == 1:
        constants["instrument"] = names[codes[0]]
    else:
        del constants["instrument"]
        indices = to_arrow(np.array(codes, np.int32).repeat(sizes))
        arrays["instrument"] = pa.DictionaryArray.from_arrays(indices, to_string_array(names), safe=False)
    return Rows(sum(sizes), arrays, constants)
