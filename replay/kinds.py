"""Each kind's columns, types and primary key, derived from its event class.

A user-defined field is stored and processed as a column with its type as a suffix: `score__float`. So a
column name has one type in every kind and lake, and no user's field can equal a built-in or temporary
column. Output has the field's `label`, which is the user's name.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import NoneType
from typing import Any, ClassVar, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import polars as pl
import pyarrow as pa

from replay.errors import InputError, format_hint
from replay.events import TIE_ORDER, Event, Id, Time
from replay.timeframes import parse_timeframe
from replay.traits import KindSpec

DICTIONARY_TYPE = pa.dictionary(pa.int32(), pa.string())
LIST_TYPE = pa.large_list(pa.float64())
UTC_NS = pl.Datetime("ns", "UTC")

_TYPES: dict[Any, tuple[pa.DataType, pl.DataType]] = {
    Time: (pa.int64(), pl.Int64()),
    Id: (pa.large_string(), pl.String()),
    str: (DICTIONARY_TYPE, pl.String()),
    int: (pa.int64(), pl.Int64()),
    float: (pa.float64(), pl.Float64()),
    bool: (pa.bool_(), pl.Boolean()),
    list[float]: (LIST_TYPE, pl.List(pl.Float64)),
}

type CustomType = Literal["str", "int", "float", "bool", "datetime"]
CUSTOM_TYPES: dict[str, Any] = {"str": Id, "int": int, "float": float, "bool": bool, "datetime": Time}
_CUSTOM_COLUMN = re.compile(rf"(.+)__({'|'.join(CUSTOM_TYPES)})[0-9]*")


@dataclass(frozen=True)
class Field:
    name: str
    """The column's name in files and in memory."""
    label: str
    """The name in events and output. It differs from `name` only for a user-defined field."""
    arrow_type: pa.DataType
    polars_type: pl.DataType
    is_time: bool
    is_optional: bool

    @property
    def output_type(self) -> pl.DataType:
        return UTC_NS if self.is_time else self.polars_type


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    rank: int
    event_class: type[Event]
    spec: KindSpec
    fields: dict[str, Field]
    is_custom: ClassVar[bool] = False

    @cached_property
    def fields_by_label(self) -> dict[str, Field]:
        return {field.label: field for field in self.fields.values()}

    @cached_property
    def columns(self) -> list[str]:
        return list(self.fields)

    @cached_property
    def primary_key(self) -> list[str]:
        """The columns that identify a fact."""
        return ["instrument", *self.spec.primary_key]

    @cached_property
    def value_columns(self) -> list[str]:
        """The columns in which two revisions of a fact can differ."""
        excluded = {*self.primary_key, "available_at", "source", "revision"}
        return [name for name in self.fields if name not in excluded]

    @cached_property
    def required_values(self) -> list[str]:
        """The kind's own value fields that every row must have."""
        own_columns = (name for name in self.value_columns if name not in Event.__struct_fields__)
        return [name for name in own_columns if not self.fields[name].is_optional]

    @cached_property
    def list_columns(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.arrow_type == LIST_TYPE]

    @cached_property
    def arrow_schema(self) -> pa.Schema:
        return pa.schema([(field.name, field.arrow_type) for field in self.fields.values()])

    @cached_property
    def polars_schema(self) -> dict[str, pl.DataType]:
        """The column types with times as integers, as the write side uses them."""
        return {field.name: field.polars_type for field in self.fields.values()}

    def match_field(self, field: Field) -> Field:
        """Return this kind's field with the label and type of `field`, or else `field`, which it lacks."""
        own = self.fields_by_label.get(field.label, field)
        return own if own.output_type == field.output_type else field

    @property
    def has_timeframe(self) -> bool:
        return "timeframe" in self.fields

    @property
    def is_tick(self) -> bool:
        return self.spec.ts_type == "tick"

    @property
    def is_ts_fixed(self) -> bool:
        """False where a revision may move `ts`, as when an ex-date is postponed."""
        return "ts" in self.primary_key

    def __reduce__(self) -> tuple[Any, ...]:
        return get_kind, (self.name,)


def _build_field(name: str, hint: Any) -> Field:
    is_optional = get_origin(hint) is Union
    base = next(arg for arg in get_args(hint) if arg is not NoneType) if is_optional else hint
    return Field(name, name, *_TYPES[base], is_time=base == Time, is_optional=is_optional)


def build_custom_field(label: str, type_name: str, is_optional: bool) -> Field:
    # Delta compares column names without case, so a number encodes the positions of uppercase letters.
    case_mask = sum((char != char.lower()) << index for index, char in enumerate(label))
    name, hint = f"{label}__{type_name}{case_mask or ''}", CUSTOM_TYPES[type_name]
    return Field(name, label, *_TYPES[hint], is_time=hint == Time, is_optional=is_optional)


def _build_kind(rank: int, event: type[Event]) -> Kind:
    hints = get_type_hints(event, include_extras=True)
    fields = {name: _build_field(name, hints[name]) for name in event.__struct_fields__}
    return Kind(event.kind, rank, event, event.spec, fields)


KINDS = {event.kind: _build_kind(rank, event) for rank, event in enumerate(TIE_ORDER)}
FIELDS = {name: field for kind in KINDS.values() for name, field in kind.fields.items()}
"""The columns of the built-in kinds. A name has one type in all kinds, since they share one table."""

BAR, FLAG, TRADE, ACTION = (KINDS[name] for name in ("bar", "flag", "trade", "corporate_action"))
BOOK = KINDS["book"]


def get_kind(name: str, kinds: Mapping[str, Kind] = KINDS) -> Kind:
    if name not in kinds:
        hint = format_hint(str(name), kinds)
        raise InputError(f"unknown kind {name!r} (the kinds are {', '.join(kinds)}){hint}")
    return kinds[name]


@lru_cache(maxsize=2**15)
def find_field(column: str) -> Field | None:
    """Return the built-in or user-defined field that `column` holds, or None for any other column."""
    match = _CUSTOM_COLUMN.fullmatch(column)
    return build_custom_field(match[1], match[2], True) if match else FIELDS.get(column)


def get_field(column: str) -> Field:
    if (field := find_field(column)) is None:
        raise KeyError(column)
    return field


def build_union_fields(kinds: Iterable[Kind]) -> dict[str, Field]:
    """Return the fields of a table of several `kinds`, by column name.

    That is the label, unless an earlier kind gives the label another type. Then it is the stored name.
    """
    union = {name: FIELDS[name] for name in Event.__struct_fields__}
    for kind in kinds:
        for field in kind.fields.values():
            if union.setdefault(field.label, field).output_type != field.output_type:
                union[field.name] = field
    return union


def with_datetimes(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with its time columns as UTC datetimes."""
    # A query would cost more than all the rest of a small read.
    frame = frame.clone()
    for index, name in enumerate(frame.columns):
        if (field := find_field(name)) and field.is_time:
            frame.replace_column(index, frame.to_series(index).cast(UTC_NS))
    return frame


def with_labels(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame`, which holds one kind, with its user-defined columns renamed to their labels."""
    fields = filter(None, map(find_field, frame.columns))
    labels = {field.name: field.label for field in fields if field.label != field.name}
    return frame.rename(labels) if labels else frame


def to_output_frame(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame`, which holds one kind, as users see it: with labels and UTC datetimes."""
    return with_labels(with_datetimes(frame))


class PartitionKey(NamedTuple):
    """The events of one kind and, for bars and flags, one timeframe."""

    kind: Kind
    timeframe: str = ""

    @property
    def sort_key(self) -> tuple[object, ...]:
        """User-defined kinds share the last rank, and are ordered by name."""
        kind_key = self.kind.rank, self.kind.name
        return (*kind_key, parse_timeframe(self.timeframe)) if self.timeframe else kind_key

    @property
    def is_intraday(self) -> bool:
        return parse_timeframe(self.timeframe).is_intraday if self.timeframe else self.kind.is_tick
