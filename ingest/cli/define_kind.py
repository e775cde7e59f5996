"""`ingest define-kind`."""

import sys

from ingest.commit import kind_definitions
from replay.cli.app import DEFAULT_LAKE, LakeOption
from replay.errors import InputError


def define_kind(
    name: str,
    /,
    *,
    field: list[str] | None = None,
    key: list[str] | None = None,
    lake: LakeOption = DEFAULT_LAKE,
) -> None:
    """Define a kind of your own, or add optional fields to it.

    Parameters
    ----------
    name
        The kind's name, such as news.
    field
        NAME:TYPE, with ? after an optional one. The types are str, int, float, bool and datetime. Repeatable.
    key
        A field that identifies a fact, with its instrument and ts. Repeatable.
    """
    fields: dict[str, str] = {}
    for text in field or ():
        field_name, separator, type_name = text.partition(":")
        if not separator:
            raise InputError(f"--field {text!r} has no type; write NAME:TYPE, such as sentiment:float?")
        if field_name in fields:
            raise InputError(f"--field gives {field_name!r} twice")
        fields[field_name] = type_name
    print(kind_definitions.define_kind(lake, name, fields, key), file=sys.stderr)
