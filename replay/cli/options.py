"""Defaults for the commands' options, from a TOML file in the working directory."""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cyclopts import CycloptsError, config

from replay.errors import format_hint

OPTIONS_FILE_NAME = "pit-replay.toml"
MAX_FILE_BYTES = 2**16

_PROGRAMS = ("replay", "ingest")


class OptionsFile(config.Toml):
    """A table for each command. Only `lake` is inherited, since it means the same to every command."""

    def __init__(self, program: str, commands: Collection[str]) -> None:
        super().__init__(OPTIONS_FILE_NAME, root_keys=[program])
        self._program, self._commands = program, commands

    def _load_config(self, path: Path) -> dict[str, Any]:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise CycloptsError(msg=f"{OPTIONS_FILE_NAME} is larger than the limit of 64 KiB")
        try:
            tables = tomllib.loads(content.decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise CycloptsError(msg=f"cannot read {OPTIONS_FILE_NAME}: {error}") from None
        for key in tables.keys() - {"lake", *_PROGRAMS}:
            expected = "lake, [replay] and [ingest]"
            raise CycloptsError(msg=f"{OPTIONS_FILE_NAME} has {key!r} at its top, where {expected} belong")

        table = _get_table_with_lake(tables, self._program)
        for key in table.keys() - self._commands:
            # `ingest` has no options of its own.
            if isinstance(table[key], dict) or (key != "lake" and self._program == "ingest"):
                hint = format_hint(key, self._commands)
                raise CycloptsError(msg=f"{OPTIONS_FILE_NAME}: {self._program} has no command {key!r}{hint}")
        commands = {command: _get_table_with_lake(table, command) for command in self._commands}
        return {self._program: table | commands}


def _get_table_with_lake(outer: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(table := outer.get(name, {}), dict):
        raise CycloptsError(msg=f"{OPTIONS_FILE_NAME}: {name} must be a table, as in [{name}]")
    return ({"lake": outer["lake"]} if "lake" in outer else {}) | table
