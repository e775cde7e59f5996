"""The documents behind option adjustments, each stored once under the SHA-256 of its content."""

import hashlib
import re

import pyarrow as pa

from replay.errors import InputError, LakeError
from replay.lake.files import open_file
from replay.lake.storage import Storage

_DIRECTORY = "_memos"


def compute_memo_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _get_memo_path(memo_hash: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", str(memo_hash)):
        raise InputError(f"{memo_hash!r} is not a memo's hash, which is 64 hexadecimal digits")
    return f"{_DIRECTORY}/{memo_hash}"


def _read_if_exists(storage: Storage, path: str) -> bytes | None:
    if all(file.path != path for file in storage.list_files(_DIRECTORY)):
        return None
    with open_file(storage, path) as file:
        return bytes(file.read())


def read_memo(storage: Storage, memo_hash: str) -> bytes:
    """Return the document with `memo_hash`. Raise `LakeError` if it is missing or altered."""
    content = _read_if_exists(storage, _get_memo_path(memo_hash))
    if content is None:
        raise LakeError(f"{storage.name} holds no memo {memo_hash}; `ingest memo` archives one")
    if compute_memo_hash(content) != memo_hash:
        raise LakeError(f"{storage.name}/{_get_memo_path(memo_hash)} was altered: it does not match its hash")
    return content


def write_memo(storage: Storage, content: bytes) -> None:
    """Store `content` unless an intact copy exists. A copy that a crash truncated is replaced."""
    path = _get_memo_path(compute_memo_hash(content))
    if _read_if_exists(storage, path) != content:
        storage.delete(path)
        storage.write(path, pa.py_buffer(content))
