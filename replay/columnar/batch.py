"""Consecutive events of a stream, stored as columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from itertools import chain, islice, starmap
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from replay.arrays import Ints, mark_run_starts
from replay.columnar.order import compute_merge_order, merge_sorted, sort_rows
from replay.columnar.rows import Rows
from replay.custom_kinds import merge_kinds
from replay.events import Event
from replay.kinds import KINDS, Field, Kind, PartitionKey, get_field, get_kind, to_output_frame


class Batch:
    """Consecutive events of the stream. Iteration yields them, and `table` returns those of one kind."""

    known_kinds: Mapping[str, Kind] = KINDS
    """The kinds of the stream's source, for which `table` and `frame` can be empty."""

    def __init__(self, partitions: Mapping[PartitionKey, Rows], until: int) -> None:
        """Each partition's rows must be in stream order."""
        keys = sorted(partitions, key=lambda key: key.sort_key)
        self.partitions = {key: partitions[key] for key in keys if len(partitions[key])}
        self.until = until
        """With this batch, every event available up to this time has been delivered."""

    @classmethod
    def from_runs(cls, runs: Iterable[tuple[PartitionKey, Rows]], until: int, is_sorted: bool = True) -> Self:
        """Merge `runs`, of which a partition may have several. With `is_sorted`, each is in stream order."""
        runs_by_key: dict[PartitionKey, list[Rows]] = {}
        # Equal keys may have different definitions of a user-defined kind.
        latest_keys: dict[PartitionKey, PartitionKey] = {}
        for key, rows in runs:
            if len(rows):
                runs_by_key.setdefault(key, []).append(rows)
                if len(key.kind.fields) > len(latest_keys.setdefault(key, key).kind.fields):
                    latest_keys[key] = key

        def merge_parts(key: PartitionKey, parts: list[Rows]) -> Rows:
            if is_sorted and len(parts) == 1:
                return parts[0]
            boundaries = np.cumsum([len(part) for part in parts]) if is_sorted else None
            return sort_rows(key.kind, Rows.concat(parts), run_boundaries=boundaries)

        return cls({latest_keys[key]: merge_parts(key, parts) for key, parts in runs_by_key.items()}, until)

    def __len__(self) -> int:
        return sum(map(len, self.partitions.values()))

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} events: {', '.join(self.kinds)}>"

    @property
    def kinds(self) -> list[str]:
        """The kinds that have events in this batch."""
        return list(dict.fromkeys(key.kind.name for key in self.partitions))

    def _get_kind(self, name: str) -> Kind:
        return get_kind(
            name, merge_kinds([*self.known_kinds.values(), *(key.kind for key in self.partitions)])
        )

    def get_rows(self, kind: str) -> Rows:
        return merge_sorted([rows for key, rows in self.partitions.items() if key.kind.name == kind])

    def table(self, kind: str) -> pa.Table:
        """Return the events of `kind` in stream order, with int64 times and dictionary-encoded names."""
        rows, fields = self.get_rows(kind), self._get_kind(kind).fields_by_label
        return pa.Table.from_arrays([rows.get_array(field.name) for field in fields.values()], list(fields))

    def frame(self, kind: str) -> pl.DataFrame:
        """Return the events of `kind` in stream order, as a Polars frame."""
        return to_output_frame(self.get_rows(kind).to_frame(self._get_kind(kind).fields))

    def to_union_frame(self, columns: Mapping[str, Field] | Sequence[str]) -> pl.DataFrame:
        """Return every event in stream order: `kind`, then `columns`, with times as integers.

        `columns` is a list of stored names, or the result of `build_union_fields`.
        """
        fields = columns if isinstance(columns, Mapping) else {name: get_field(name) for name in columns}
        sources = {
            name: dict.fromkeys([field.name, *(key.kind.match_field(field).name for key in self.partitions)])
            for name, field in fields.items()
        }
        stored_names = set(chain.from_iterable(sources.values()))
        rows = Rows.concat([rows.select(stored_names) for rows in self.partitions.values()])
        rows = rows if self.order is None else rows.take(self.order)
        kinds = pl.Series("kind", [key.kind.name for key in self.partitions], pl.String)
        # A built-in and a user-defined field with one label and type are one column.
        merged = (reduce(pl.Series.fill_null, map(rows.get_series, names)) for names in sources.values())
        return pl.DataFrame([kinds.gather(self.partition_indices), *map(pl.Series.alias, merged, fields)])

    @cached_property
    def order(self) -> Ints | None:
        """Stream order, as indices into the concatenated partitions. None if they are already in order."""
        return compute_merge_order(list(self.partitions.values()))

    @cached_property
    def times(self) -> Ints:
        """Each event's `available_at`, in stream order."""
        parts = [rows.get_numpy("available_at") for rows in self.partitions.values()]
        times = parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, np.int64), *parts])
        return times if self.order is None else times.take(self.order)

    @cached_property
    def partition_indices(self) -> Ints:
        """For each event in stream order, the index of its partition."""
        indices = np.repeat(np.arange(len(self.partitions)), [len(rows) for rows in self.partitions.values()])
        return indices if self.order is None else indices.take(self.order)

    def find_instants(self) -> tuple[list[int], list[int]]:
        """Return the time and the size of each instant."""
        starts = np.flatnonzero(mark_run_starts(self.times))
        return self.times[starts].tolist(), np.diff(starts, append=len(self)).tolist()

    def slice(self, start: int, stop: int) -> Batch:
        """Return the events at the positions [start, stop)."""
        if start <= 0 and stop >= len(self):
            return self
        starts = np.bincount(self.partition_indices[:start], minlength=len(self.partitions))
        stops = np.bincount(self.partition_indices[:stop], minlength=len(self.partitions))
        parts = map(Rows.slice, self.partitions.values(), starts, stops)
        until = self.until if stop >= len(self) else int(self.times[stop]) - 1
        batch = Batch(dict(zip(self.partitions, parts, strict=True)), until)
        batch.known_kinds = self.known_kinds
        return batch

    def slice_window(self, start: int, end: int) -> Batch:
        """Return the events available in (start, end]."""
        partitions = {key: slice_window(rows, start, end) for key, rows in self.partitions.items()}
        return Batch(partitions, min(self.until, end))

    def map_rows(self, transform: Callable[[PartitionKey, Rows], Rows]) -> Batch:
        """Apply `transform`, which must preserve their order, to each partition's rows."""
        return Batch({key: transform(key, rows) for key, rows in self.partitions.items()}, self.until)

    def __iter__(self) -> Iterator[Event]:
        # Built from C iterators alone: a Python frame for each event would halve the rate.
        iterators = [_iter_events(key.kind, rows) for key, rows in self.partitions.items()]
        if self.order is None:
            return iterators[0] if len(iterators) == 1 else chain(*iterators)
        starts = np.flatnonzero(mark_run_starts(self.partition_indices))
        if 4 * len(starts) > len(self):
            return map(next, map(iterators.__getitem__, self.partition_indices.data))
        sources = map(iterators.__getitem__, self.partition_indices[starts].data)
        return chain.from_iterable(map(islice, sources, np.diff(starts, append=len(self)).data))


def _iter_events(kind: Kind, rows: Rows) -> Iterator[Event]:
    names = kind.columns.copy()
    while kind.fields[name := names[-1]].is_optional and not (name in rows.arrays or name in rows.constants):
        names.pop()
    # `zip` reuses its tuple, whereas `map` allocates the arguments of each call.
    return starmap(kind.event_class, zip(*map(rows.iter_values, names), strict=True))


def slice_window(rows: Rows, start: int, end: int) -> Rows:
    """Return the `rows`, which are in stream order, that are available in (start, end]."""
    if not len(rows):
        return rows
    first, stop = rows.get_numpy("available_at").searchsorted([start, end], "right").tolist()
    return rows if stop - first == len(rows) else rows.slice(first, max(first, stop))
