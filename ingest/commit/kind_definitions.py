"""Validates the definition of a user-defined kind, and stores it in the lake."""

import re
import time
from collections.abc import Mapping
from datetime import datetime
from types import NoneType
from typing import Any, Union, get_args, get_origin

from ingest.commit.lake_writer import open_writer
from ingest.delivery import Report
from ingest.parsing.coercion import AVAILABILITY_COLUMNS
from ingest.transaction.transaction import Transaction
from replay.custom_kinds import FieldDefinition, KindDefinition
from replay.errors import InputError, format_hint
from replay.events import CONSTRUCTED, Event
from replay.kinds import CUSTOM_TYPES, KINDS, CustomType, find_field
from replay.lake.storage import Location
from replay.scan.selection import OneOrMore, as_tuple
from replay.stream.markers import Marker
from replay.times import Clock

MAX_KINDS = 100
MAX_FIELDS = 200
MAX_NAME_LENGTH = 64

_KIND_NAME = re.compile(rf"[a-z][a-z0-9_]{{0,{MAX_NAME_LENGTH - 1}}}")
_RESERVED_KINDS = {*KINDS, *(marker.kind for marker in Marker.__subclasses__()), CONSTRUCTED, "seal"}
_RESERVED_FIELDS = {"kind", *Event.__struct_fields__, *AVAILABILITY_COLUMNS}
_PYTHON_TYPES: dict[CustomType, type] = {
    "str": str,
    "int": int,
    "float": float,
    "bool": bool,
    "datetime": datetime,
}


def define_kind(
    lake: Location,
    name: str,
    fields: Mapping[str, Any],
    key: OneOrMore = None,
    *,
    clock: Clock = time.time_ns,
) -> Report:
    """Define the kind `name`, or add optional fields to it. The lake is created if it does not exist.

    `fields` maps each name to `str`, `int`, `float`, `bool` or `datetime`, with `| None` if it is optional.
    A type may also be text, such as "float?". A fact is identified by its instrument, `ts` and `key` fields.
    """
    requested = _parse_definition(name, fields, as_tuple(key) or ())

    def store_definition(transaction: Transaction) -> None:
        definitions = {stored.name: stored for stored in transaction.settings.kind_definitions}
        stored = definitions.get(name)
        definitions[name] = _extend_definition(stored, requested) if stored else requested
        if len(definitions) > MAX_KINDS:
            raise InputError(f"the kind {name!r} would pass the limit of {MAX_KINDS} user-defined kinds")
        transaction.settings.kind_definitions = [definitions[name] for name in sorted(definitions)]
        transaction.state.format = max(transaction.state.format, 2)
        own_fields = ", ".join(map(str, definitions[name].fields)) or "no fields"
        identity = ", ".join(["instrument", "ts", *definitions[name].key])
        transaction.report.notes.append(f"the kind {name} has {own_fields}; its key is {identity}")

    with open_writer(lake, clock) as writer:
        return writer.commit(f"define-kind {name}", store_definition)


def _parse_definition(name: object, fields: object, key: tuple[str, ...]) -> KindDefinition:
    if isinstance(name, str) and name.lower() in _RESERVED_KINDS:
        raise InputError(f"the kind name {name!r} is built in; choose another")
    if not isinstance(name, str) or not _KIND_NAME.fullmatch(name):
        rule = f"a lowercase letter, then lowercase letters, digits or _, up to {MAX_NAME_LENGTH} in all"
        raise InputError(f"the kind name {name!r} is invalid: it must be {rule}")
    if not isinstance(fields, Mapping):
        raise InputError(f'fields must map names to types, as in {{"score": float}}, not {fields!r}')
    if len(fields) > MAX_FIELDS:
        raise InputError(f"the kind {name!r} has {len(fields):,} fields, over the limit of {MAX_FIELDS}")
    parsed = tuple(_parse_field(*item) for item in fields.items())
    spellings: dict[str, str] = {}
    for field in fields:
        if (other := spellings.setdefault(field.lower(), field)) != field:
            raise InputError(f"the fields {other!r} and {field!r} differ only in case, which SQL ignores")
    for field in key:
        if field not in fields and field not in ("instrument", "ts"):
            raise InputError(f"the key {field!r} is no field of {name!r}{format_hint(str(field), fields)}")
    return KindDefinition(name, parsed, tuple(field for field in dict.fromkeys(key) if field in fields))


def _parse_field(name: object, hint: Any) -> FieldDefinition:
    if not (isinstance(name, str) and name.isidentifier() and len(name) <= MAX_NAME_LENGTH):
        rule = f"letters, digits or _, not starting with a digit, up to {MAX_NAME_LENGTH} in all"
        raise InputError(f"the field name {name!r} is invalid: it must be {rule}")
    if name.lower() in _RESERVED_FIELDS:
        raise InputError(f"the field name {name!r} is built into every kind; leave it out, or choose another")
    if name.startswith("__") or ((field := find_field(name)) and field.label != name):
        raise InputError(f"the field name {name!r} is reserved: it starts with __, or ends in __ and a type")
    if isinstance(hint, str):
        options = {hint.removesuffix("?"), *[NoneType] * hint.endswith("?")}
    else:
        options = set(get_args(hint)) if get_origin(hint) is Union else {hint}
    for type_name, python_type in _PYTHON_TYPES.items():
        if options - {NoneType} in ({type_name}, {python_type}):
            return FieldDefinition(name, type_name, NoneType in options)
    raise InputError(f"the field {name!r} has the type {hint!r}; the types are {', '.join(CUSTOM_TYPES)}")


def _extend_definition(stored: KindDefinition, requested: KindDefinition) -> KindDefinition:
    """Return `stored` plus the new fields of `requested`. Raise `InputError` for any other difference."""
    new_fields = {field.name: field for field in requested.fields}
    problems = []
    for field in stored.fields:
        if (other := new_fields.pop(field.name, None)) != field:
            problems.append(f"its field {field} " + (f"cannot become {other}" if other else "is missing"))
    required = (field for field in new_fields.values() if not field.is_optional)
    problems += (f"the new field {field.name} must be optional" for field in required)
    if set(requested.key) != set(stored.key):
        problems.append(f"its key {list(stored.key)} cannot become {list(requested.key)}")
    if problems:
        raise InputError(f"the kind {stored.name!r} is already defined: {'; '.join(problems)}")
    return KindDefinition(stored.name, (*stored.fields, *new_fields.values()), stored.key)
