"""The state of earlier runs. It is one file, replaced atomically, so a killed run leaves it consistent."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import msgspec
import polars as pl


@contextmanager
def replace_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{target.name}.tmp")
    try:
        yield temporary_path
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def serialize_frame(frame: pl.DataFrame) -> bytes:
    return frame.write_ipc(None, compression="lz4").getvalue()


class DayState(msgspec.Struct, frozen=True, array_like=True):
    """The inputs from which one day's features were computed."""

    row_count: int
    last_available: int
    bars_hash: int
    events_hash: int
    """A hash of the splits and renames that affect the day."""


class FileExtent(msgspec.Struct, frozen=True, array_like=True):
    """Bounds on a lake file's `available_at` and `ts`, and whether it can hold the data type's bars."""

    first_at: int
    first_ts: int
    last_ts: int
    has_input_bars: bool


class WarmupState(msgspec.Struct, frozen=True):
    """The lookback of each series before `end_day`, valid for bars available at `known_at` or later."""

    end_day: int = msgspec.field(name="until")
    known_at: int = msgspec.field(name="known")
    bars: bytes


class ExportState(msgspec.Struct, frozen=True):
    days: list[int]
    slots: bytes
    series: bytes
    events: bytes


class Checkpoint(msgspec.Struct):
    lake_id: str
    feature_fingerprint: str = msgspec.field(name="recipe")
    files: dict[str, FileExtent] = {}
    days: dict[int, DayState] = {}
    stale_days: set[int] = msgspec.field(name="stale", default=set())
    warmup: WarmupState | None = msgspec.field(name="carried", default=None)
    dirty_instruments: set[str] = msgspec.field(name="touched", default=set())
    """The instruments whose exported features have changed since the last export."""
    export: ExportState | None = None
    check_times: dict[int, int] = {}
    """By day, the last `available_at` of the bars whose features depend on the check of a split."""

    @classmethod
    def from_file(cls, path: Path) -> Self | None:
        """Return the checkpoint at `path`, or None if it is missing or corrupt, so that all is recomputed."""
        try:
            return msgspec.msgpack.decode(path.read_bytes(), type=cls)
        except FileNotFoundError, msgspec.DecodeError:
            return None

    def save_to(self, path: Path) -> None:
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(msgspec.msgpack.encode(self))
