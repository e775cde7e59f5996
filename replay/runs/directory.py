"""The files of a run: its manifest, its cursor, its order log and its results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import msgspec

from replay.api import Lake
from replay.backtest.broker import Activity
from replay.backtest.output import (
    CURSOR_NAME,
    LOG_NAME,
    MANIFEST_NAME,
    OUTPUT_FILES,
    RUN_FILES,
    ManifestHeader,
    get_staging_path,
    lock_directory,
)
from replay.backtest.result import Result, write_result_files
from replay.errors import InputError
from replay.lake.storage import sync_descriptor, sync_directory
from replay.stream.cursor import Cursor
from replay.stream.markers import CaughtUp, Marker, Quiet
from replay.stream.stream import Stream
from replay.times import ParsedTime
lazy from replay.live.kafka import Topic


class Manifest(ManifestHeader, kw_only=True):
    """All that is needed to repeat a run. Times such as "now" are resolved, except in `flags`."""

    format: Literal[1] = 1
    parameters: dict[str, str]
    flags: dict[str, Any]
    """The options as given, which a restart must repeat."""
    broker_options: dict[str, Any]
    lake: str | None
    kafka: str | None
    start_cursor: Cursor
    """The lake version, the filters and the start."""
    regular_hours: bool = False
    end: int
    complete_until: int
    """Up to this time, later recording cannot add to the run's input."""
    is_finished: bool = False
    """Whether the strategy has returned."""

    @property
    def function_name(self) -> str:
        return self.strategy.rpartition(":")[2]

    @property
    def heading(self) -> str:
        """The heading of the run's report."""
        arguments = ", ".join(f"{name}={text}" for name, text in self.parameters.items())
        subject = f"{'Paper run' if self.follow else 'Backtest'} of {self.function_name}"
        return f"{subject} ({arguments})" if arguments else subject

    def open_stream(self, lake: str | None, kafka: str | None, **options: Any) -> Stream:
        """Return the run's stream from its start, without the backfills since then."""
        source = Lake(lake or "") if kafka is None else Topic(kafka, lake)
        stream = source.resume(self.start_cursor, ParsedTime(self.end), follow=self.follow, **options)
        return self.filter_stream(replace(stream, resume_cursor=None))

    def filter_stream(self, stream: Stream) -> Stream:
        """Apply the filter that `start_cursor` cannot store."""
        return stream.regular_hours() if self.regular_hours else stream


class MarkerRecord(msgspec.Struct, frozen=True, tag_field="kind", tag="marker"):
    """A marker whose time depends on the wall clock, so that only the log can reproduce it."""

    available_at: int
    name: Literal["caught_up", "quiet"]

    def to_marker(self) -> Marker:
        return (CaughtUp if self.name == "caught_up" else Quiet)(self.available_at)


type Record = Activity | MarkerRecord


class OrderLog:
    """A JSON Lines file that is only appended to. Reads see the complete lines that it had when opened."""

    def __init__(self, get_path: Callable[[], Path]) -> None:
        self._get_path, self._line_count, self._size = get_path, 0, 0
        with get_path().open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    self._line_count, self._size = self._line_count + 1, self._size + len(line)
        self.markers = [item.to_marker() for item in self._iter_records() if isinstance(item, MarkerRecord)]

    def _iter_records(self) -> Iterator[Record]:
        decoder = msgspec.json.Decoder(Record)
        with (path := self._get_path()).open("rb") as file:
            for line_number, line in enumerate(islice(file, self._line_count), 1):
                try:
                    yield decoder.decode(line)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    raise InputError(f"line {line_number} of {path} is damaged: {error}") from None

    def iter_activities(self) -> Iterator[Activity]:
        return (record for record in self._iter_records() if not isinstance(record, MarkerRecord))

    def append_records(self, records: Sequence[Record], is_durable: bool) -> None:
        """Write `records` after the last complete line, which replaces a line that a crash has torn."""
        with self._get_path().open("r+b") as file:
            file.truncate(file.seek(self._size))
            self._size += file.write(msgspec.json.Encoder().encode_lines(records))
            if is_durable:
                file.flush()
                sync_descriptor(file.fileno())


class RunDirectory:
    def __init__(self, path: Path) -> None:
        # Absolute, since a strategy may change the working directory.
        self.path, self._name = path.absolute(), str(path)
        self._is_staging = False
        """Whether this run's state is kept apart, since the directory still holds an earlier result."""

    def __str__(self) -> str:
        return self._name

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory, and hold it for this process. The lock ends with the process."""
        self.path.mkdir(parents=True, exist_ok=True)
        with lock_directory(self.path):
            try:
                yield
            finally:
                self._remove_staged_state()

    def _remove_staged_state(self) -> None:
        for name in RUN_FILES:
            get_staging_path(self.path / name).unlink(missing_ok=True)

    def _get_path(self, name: str) -> Path:
        return get_staging_path(self.path / name) if self._is_staging else self.path / name

    def load_manifest(self) -> Manifest | None:
        try:
            return msgspec.json.decode((self.path / MANIFEST_NAME).read_bytes(), type=Manifest)
        except FileNotFoundError, NotADirectoryError:
            return None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{MANIFEST_NAME} in {self} does not describe a run: {error}") from None

    def save_manifest(self, manifest: Manifest) -> None:
        temporary_path = self.path / f"{MANIFEST_NAME}.new"
        with temporary_path.open("wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
            file.flush()
            sync_descriptor(file.fileno())
        temporary_path.replace(self._get_path(MANIFEST_NAME))
        sync_directory(self.path)

    def create_run(self, manifest: Manifest) -> None:
        """Start an empty run. It replaces an earlier result only when it has one of its own."""
        if not (self.path / MANIFEST_NAME).exists():
            for name in (CURSOR_NAME, LOG_NAME):
                if (path := self.path / name).exists() and path.stat().st_size:
                    raise InputError(f"{self} has {name} but no {MANIFEST_NAME}; give another --out")
        self._is_staging = any((self.path / name).exists() for name in OUTPUT_FILES)
        self._get_path(CURSOR_NAME).unlink(missing_ok=True)
        self._get_path(LOG_NAME).write_bytes(b"")
        self.save_manifest(manifest)

    def load_cursor(self) -> Cursor | None:
        return Cursor.load(path) if (path := self._get_path(CURSOR_NAME)).exists() else None

    def save_cursor(self, cursor: Cursor) -> None:
        cursor.save(self._get_path(CURSOR_NAME))

    def open_log(self) -> OrderLog:
        return OrderLog(partial(self._get_path, LOG_NAME))

    def write_result(self, result: Result, heading: str) -> None:
        """Call it after `save_cursor`."""
        write_result_files(result, self.path, heading)
        if self._is_staging:
            # After a kill, no following run may have another's log, and no log may lack a manifest.
            has_manifest = (self.path / MANIFEST_NAME).exists()
            if not has_manifest:
                (self.path / LOG_NAME).touch()
            for name in RUN_FILES if has_manifest else (MANIFEST_NAME, LOG_NAME, CURSOR_NAME):
                self._get_path(name).replace(self.path / name)
            self._is_staging = False
            sync_directory(self.path)
