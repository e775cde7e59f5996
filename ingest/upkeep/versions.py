"""Commits that change no event: compaction and tags."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ingest.commit.lake_writer import LakeWriter, open_writer
from ingest.delivery import Report
from ingest.transaction import compaction
from ingest.transaction.transaction import Transaction
from replay.api import Lake
from replay.errors import InputError, format_hint
from replay.lake.storage import Location
from replay.times import Clock


@contextmanager
def open_existing_writer(lake: Location, clock: Clock) -> Iterator[LakeWriter]:
    """Yield a writer, or raise `LakeError` if `lake` does not exist: a mistyped path must not create one."""
    Lake(lake)
    with open_writer(lake, clock) as writer:
        yield writer


def compact(lake: Location, *, clock: Clock = time.time_ns) -> Report:
    """Merge small and overlapping files in a new version. The old files stay until a vacuum."""

    def merge_files(transaction: Transaction) -> None:
        old_count = sum(map(len, transaction.files.values()))
        compaction.compact_files(transaction)
        if transaction.written_paths:
            new_count = sum(map(len, transaction.files.values()))
            transaction.report.notes.append(f"{old_count:,} files became {new_count:,}")

    with open_existing_writer(lake, clock) as writer:
        return writer.commit("compact", merge_files)


def tag(
    lake: Location,
    name: str,
    version: int | str | None = None,
    *,
    move: bool = False,
    clock: Clock = time.time_ns,
) -> int:
    """Tag `version` as `name`, which protects it from vacuum, and return its number.

    The default is the latest version, including all recorded events. An existing tag requires `move`.
    """
    if not re.fullmatch(r"\w[\w.-]{0,99}", name) or name.isdecimal():
        raise InputError(f"{name!r} is no tag: use 1-100 letters, digits, '_', '.' or '-', not only digits")
    with open_existing_writer(lake, clock) as writer:
        writer.flush()
        snapshot = writer.log.load_latest() if version is None else writer.log.resolve_version(version)
        number = snapshot.version

        def set_tag(transaction: Transaction) -> None:
            if (tagged := transaction.state.tags.get(name, number)) != number and not move:
                raise InputError(f"the tag {name!r} already names version {tagged}; pass move (--move)")
            transaction.state.tags = transaction.state.tags | {name: number}

        writer.commit(f"tag {name}", set_tag)
    return number


def untag(lake: Location, name: str, *, clock: Clock = time.time_ns) -> None:
    """Remove the tag `name`, so that vacuum may delete its version."""

    def remove_tag(transaction: Transaction) -> None:
        if name not in transaction.state.tags:
            raise InputError(f"there is no tag {name!r}{format_hint(name, transaction.state.tags)}")
        transaction.state.tags = {key: value for key, value in transaction.state.tags.items() if key != name}

    with open_existing_writer(lake, clock) as writer:
        writer.commit(f"tag {name} deleted", remove_tag)
