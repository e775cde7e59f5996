"""User-defined kinds: the definition that a lake stores, and the kind and event class that it produces."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from replay import traits
from replay.events import Event
from replay.kinds import CUSTOM_TYPES, FIELDS, KINDS, CustomType, Kind, build_custom_field
from replay.traits import KindSpec


class FieldDefinition(Struct, frozen=True, array_like=True):
    name: str
    type: CustomType
    is_optional: bool

    def __str__(self) -> str:
        return f"{self.name}:{self.type}{'?' * self.is_optional}"


class KindDefinition(Struct, frozen=True):
    """A later definition of a kind only appends optional fields."""

    name: str
    fields: tuple[FieldDefinition, ...]
    key: tuple[str, ...]


class CustomEvent(Event, frozen=True):
    """The base class of the events of user-defined kinds."""

    __definition__: ClassVar[KindDefinition]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_event, (self.__definition__, msgspec.structs.astuple(self))


def _restore_event(definition: KindDefinition, values: tuple[Any, ...]) -> Event:
    return build_custom_kind(definition).event_class(*values)


@dataclass(frozen=True, eq=False)
class CustomKind(Kind):
    """Compared by name, so that rows from before and after a field was added are one partition."""

    definition: KindDefinition
    is_custom: ClassVar[bool] = True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomKind) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return build_custom_kind, (self.definition,)


def _build_event_class(definition: KindDefinition) -> type[Event]:
    """Return a class whose trailing optional fields default to None."""
    fields: list[Any] = []
    has_default = True
    for field in reversed(definition.fields):
        has_default &= field.is_optional
        hint = CUSTOM_TYPES[field.type] | None if field.is_optional else CUSTOM_TYPES[field.type]
        fields.insert(0, (field.name, hint, None) if has_default else (field.name, hint))
    namespace = {"kind": definition.name, "__definition__": definition}
    class_name = definition.name.title().replace("_", "")
    options: dict[str, Any] = {"frozen": True, "tag": definition.name, "module": __name__}
    return msgspec.defstruct(class_name, fields, bases=(CustomEvent,), namespace=namespace, **options)  # type: ignore[return-value]


@cache
def build_custom_kind(definition: KindDefinition) -> CustomKind:
    """Return one object for equal definitions, so that their events compare equal."""
    own_fields = {item.name: build_custom_field(*msgspec.structs.astuple(item)) for item in definition.fields}
    fields = [*map(FIELDS.__getitem__, Event.__struct_fields__), *own_fields.values()]
    spec = KindSpec(
        availability=traits.AS_STATED,
        primary_key=("ts", *(own_fields[name].name for name in definition.key)),
        series_key=(),
        sequence_field=None,
        price_fields=(),
        size_fields=(),
        choices={},
        ts_type="time",
        is_market_data=False,
        is_prunable=True,
    )
    fields_by_name = {field.name: field for field in fields}
    return CustomKind(
        definition.name, len(KINDS), _build_event_class(definition), spec, fields_by_name, definition
    )


def merge_kinds(kinds: Iterable[Kind]) -> dict[str, Kind]:
    """Return the built-in kinds and the latest definition of each of `kinds`, by name, in tie order."""
    ordered = sorted(kinds, key=lambda kind: (kind.name, len(kind.fields)))
    return KINDS | {kind.name: kind for kind in ordered}


def list_definitions(kinds: Iterable[Kind]) -> list[KindDefinition]:
    """Return the latest definition of each user-defined kind in `kinds`, in tie order."""
    return [kind.definition for kind in merge_kinds(kinds).values() if isinstance(kind, CustomKind)]
