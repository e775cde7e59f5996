"""Which events a stream or a read selects, and which files and row groups it can therefore skip."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import translate
from functools import reduce
from typing import Any, Protocol, Self

import numpy as np
import polars as pl

from replay.arrays import Mask
from replay.columnar.rows import Rows
from replay.errors import InputError, format_hint
from replay.events import MARKET_WIDE
from replay.kinds import Kind, PartitionKey, get_kind
from replay.lake.files import DataFile, RowGroup
from replay.timeframes import parse_timeframe
from replay.times import EARLIEST, LATEST

type OneOrMore = str | Iterable[str] | None
type Expression = str | pl.Expr
type ColumnNames = Collection[str] | None

MAX_INDEXED_NAMES = 16

_WILDCARD = re.compile(r"[*?[]")
_ESCAPED = re.compile(r"\[([*?[])\]")


def _escape_name(name: str) -> str:
    return _WILDCARD.sub(r"[\g<0>]", name)


def as_tuple(names: OneOrMore) -> tuple[str, ...] | None:
    return None if names is None else (names,) if isinstance(names, str) else tuple(names)


class InstrumentFilter:
    """Names, and globs with `*`, `?` or `[...]`. A glob also matches the name that equals it.

    A pattern whose wildcards are all escaped, such as `XMEX:AC[*]`, is a name. With `literal`, all are names.
    `MARKET_WIDE` passes every filter.
    """

    def __init__(self, patterns: Iterable[str], literal: bool = False) -> None:
        names, globs = set(patterns), set[str]()
        if not literal and (wildcarded := set(filter(_WILDCARD.search, names))):
            globs = {pattern for pattern in wildcarded if _WILDCARD.search(_ESCAPED.sub("", pattern))}
            names = (names - wildcarded) | {_ESCAPED.sub(r"\1", name) for name in wildcarded - globs}
        self._names = frozenset(names | globs)
        self.patterns = sorted(self._names)
        """The names, unescaped, and the globs."""
        self.globs = sorted(globs)
        self._prefixes = [_WILDCARD.split(glob)[0] for glob in self.globs]
        self._regex = re.compile("|".join(map(translate, self.globs))) if self.globs else None

    def __contains__(self, name: str) -> bool:
        return name in self._names or name == MARKET_WIDE or bool(self._regex and self._regex.match(name))

    def get_lookup_names(self) -> list[str] | None:
        """Return the sorted names that pass, or None for globs or more than `MAX_INDEXED_NAMES` names."""
        if self.globs or len(self.patterns) > MAX_INDEXED_NAMES:
            return None
        return sorted({MARKET_WIDE, *self.patterns})

    def get_escaped_patterns(self) -> list[str]:
        """Return the `patterns` argument that constructs an equal filter."""
        globs = set(self.globs)
        return [name if name in globs else _escape_name(name) for name in self.patterns]

    def add_names(self, names: Iterable[str]) -> InstrumentFilter:
        """Return a copy that also selects `names`, none of which is read as a glob."""
        return InstrumentFilter([*self.get_escaped_patterns(), *map(_escape_name, names)])

    def resolve_names(self, stored_names: pl.Series) -> InstrumentFilter:
        """Return a copy in which a glob that equals one of `stored_names` selects only that instrument."""
        if not self.globs:
            return self
        exact = set(stored_names.filter(stored_names.is_in(self.globs)))
        names = exact.union(self._names.difference(self.globs))
        return InstrumentFilter([*(set(self.globs) - exact), *map(_escape_name, names)])

    def overlaps(self, first: str, last: str) -> bool:
        index = bisect_left(self.patterns, first)
        if first == MARKET_WIDE or (index < len(self.patterns) and self.patterns[index] <= last):
            return True
        return bool(self.globs) and any(first[: len(prefix)] <= prefix <= last for prefix in self._prefixes)

    def require_known(self, stored_names: pl.Series) -> None:
        """Raise `InputError` for a pattern that matches none of `stored_names`: it is probably a typo."""
        absent = self._names.difference(stored_names.filter(stored_names.is_in(self.patterns)).to_list())
        for pattern in sorted(absent):
            if pattern in self.globs:
                candidates = stored_names.filter(stored_names.str.starts_with(_WILDCARD.split(pattern)[0]))
                if any(map(re.compile(translate(pattern)).match, candidates)):
                    continue
            known = stored_names.unique().sort().to_list()
            same_symbol = [name for name in known if name.partition(":")[2].casefold() == pattern.casefold()]
            hint = f"; did you mean {same_symbol[0]!r}?" if same_symbol else format_hint(pattern, known)
            raise InputError(f"the lake has never held the instrument {pattern!r}{hint}")


class Condition(Protocol):
    """An additional filter on events, which the scan applies as early as it can."""

    def can_match(self, partition: PartitionKey, bounds: DataFile | RowGroup) -> bool:
        """Return False only if no row within `bounds` can match."""

    def compute_mask(self, partition: PartitionKey, rows: Rows) -> Mask: ...


@dataclass(frozen=True)
class Selection:
    """None selects all. `timeframes` restricts bars and flags, and lets other kinds pass."""

    kinds: frozenset[str] | None = None
    instruments: InstrumentFilter | None = None
    timeframes: frozenset[str] | None = None
    sources: frozenset[str] | None = None
    revisions: bool = True
    as_recorded: bool = False
    universe: str | None = None
    """Applied to the merged stream rather than to the scan, since membership changes with time."""
    first_ts: int = EARLIEST
    last_ts: int = LATEST
    condition: Condition | None = None

    @classmethod
    def from_filters(
        cls,
        kinds: OneOrMore = None,
        instruments: OneOrMore = None,
        timeframes: OneOrMore = None,
        sources: OneOrMore = None,
        revisions: bool = True,
        as_recorded: bool = False,
        universe: str | None = None,
    ) -> Self:
        """Parse the filters that `Lake.stream` describes. `select_kinds` validates the names of `kinds`."""
        kinds, instruments, timeframes, sources = map(as_tuple, (kinds, instruments, timeframes, sources))
        return cls(
            None if kinds is None else frozenset(kinds),
            None if instruments is None else InstrumentFilter(instruments),
            None if timeframes is None else frozenset(parse_timeframe(name).name for name in timeframes),
            None if sources is None else frozenset(sources),
            revisions,
            as_recorded,
            universe,
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`, like `dataclasses.replace`, which is too slow for a small read."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    @property
    def filters(self) -> dict[str, Any]:
        """The JSON-serializable arguments of `from_filters` that construct this selection."""
        names = {"kinds": self.kinds, "timeframes": self.timeframes, "sources": self.sources}
        return {
            **{name: None if values is None else sorted(values) for name, values in names.items()},
            "instruments": self.instruments and self.instruments.get_escaped_patterns(),
            "revisions": self.revisions,
            "as_recorded": self.as_recorded,
            "universe": self.universe,
        }

    def select_kinds(self, kinds: Mapping[str, Kind]) -> list[Kind]:
        """Return the selected `kinds`, in their order. Raise `InputError` for a selected name they lack."""
        for name in sorted((self.kinds or set()) - kinds.keys(), key=str):
            get_kind(name, kinds)
        return [kind for name, kind in kinds.items() if self.kinds is None or name in self.kinds]

    def matches_partition(self, partition: PartitionKey) -> bool:
        if self.kinds is not None and partition.kind.name not in self.kinds:
            return False
        return self.timeframes is None or not partition.timeframe or partition.timeframe in self.timeframes

    def overlaps_bounds(self, partition: PartitionKey, bounds: DataFile | RowGroup) -> bool:
        if bounds.last_ts < self.first_ts or bounds.first_ts > self.last_ts:
            return False
        if self.condition is not None and not self.condition.can_match(partition, bounds):
            return False
        names = self.instruments
        return names is None or names.overlaps(bounds.first_instrument, bounds.last_instrument)

    def filter_rows(self, partition: PartitionKey, rows: Rows) -> Rows:
        if not len(rows) or not self.matches_partition(partition):
            return rows.slice(0, 0)
        masks = [] if self.condition is None else [self.condition.compute_mask(partition, rows)]
        name = rows.constants.get("instrument")
        if self.instruments is not None and not (isinstance(name, str) and name in self.instruments):
            masks.append(rows.map_strings("instrument", self.instruments.__contains__, np.bool_))
        if self.sources is not None:
            masks.append(rows.map_strings("source", self.sources.__contains__, np.bool_))
        if not self.revisions:
            masks.append(rows.get_numpy("revision") == 0)
        if self.first_ts > EARLIEST:
            masks.append(rows.get_numpy("ts") >= self.first_ts)
        if self.last_ts < LATEST:
            masks.append(rows.get_numpy("ts") <= self.last_ts)
        return rows.filter(reduce(np.logical_and, masks)) if masks else rows
