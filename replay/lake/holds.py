"""Holds protect a version from a vacuum after its reader has exited, as a saved cursor does.

A hold is a file, and no commit, so a reader can add one. It lasts until the file is deleted.
"""

import os
import re
from hashlib import sha256
from pathlib import Path

import pyarrow as pa

from replay.lake.storage import Storage

_DIRECTORY = "_holds"
_PATH_PATTERN = re.compile(rf"{_DIRECTORY}/[\w.-]*-v([0-9]+)-[0-9a-f]{{8}}")


def add_hold(storage: Storage, version: int, owner: Path) -> None:
    """Hold `version` for the directory `owner`, whose absolute path the file contains."""
    content, label = bytes(owner) + b"\n", re.sub(r"[^A-Za-z0-9_.-]", "_", owner.name)[:100]
    path = f"{_DIRECTORY}/{label}-v{version}-{sha256(content).hexdigest()[:8]}"
    if path not in list_holds(storage):
        storage.write(path, pa.py_buffer(content))


def list_holds(storage: Storage) -> dict[str, int]:
    """Return the version of each hold, by its path in the lake."""
    matches = (_PATH_PATTERN.fullmatch(file.path) for file in storage.list_files(_DIRECTORY))
    return {match[0]: int(match[1]) for match in matches if match}


def read_hold_owner(storage: Storage, path: str) -> Path:
    """Return the `owner` of the hold at `path`, which may be a directory on another machine."""
    with storage.open(path) as file:
        return Path(os.fsdecode(file.read().removesuffix(b"\n")))
