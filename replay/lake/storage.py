"""File access for a lake, in a local directory or on S3 with the usual AWS settings."""

import errno
import os
import re
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, Concatenate, NamedTuple
lazy import fcntl

import pyarrow as pa
lazy import stamina
lazy from filelock import FileLock, Timeout
lazy from pyarrow import fs

from replay.errors import InputError, LakeError, emit_warning

_S3_MAX_ATTEMPTS = 5
_S3_TIMEOUT_SECONDS = 30
_FLUSH_ERROR = "Failed to flush response stream"
_S3_CLIENT_LOCK = threading.Lock()

type Location = str | os.PathLike[str]
type _StorageRead[**P, T] = Callable[Concatenate[Storage, P], T]


def get_entry_path(version: int) -> str:
    return f"_delta_log/{version:020}.json"


class FileInfo(NamedTuple):
    path: str
    size: int
    modified_ns: int


class Storage:
    """A lake's directory or `s3://bucket/prefix`. Paths are relative to it, with forward slashes."""

    def __init__(self, location: Location) -> None:
        self.name = os.fspath(location)
        self.directory: Path | None = None
        """None for a remote lake."""
        self.delta_options: dict[str, str] | None = None
        self._warned_keys: set[Hashable] = set()
        self._backend: LocalBackend | S3Backend
        if self.name.startswith("s3://"):
            self._backend = bucket = S3Backend(self.name)
            self.uri, self.delta_options = bucket.uri, bucket.delta_options
        elif "://" in self.name:
            scheme = self.name.partition("://")[0]
            raise InputError(f"cannot open a lake at {scheme}://: give a directory or s3://bucket/prefix")
        elif self.name.startswith("s3:/"):
            raise InputError(f"{self.name} has lost a slash: give s3://bucket/prefix as text, not as a Path")
        else:
            self.directory = Path(location).expanduser().absolute()
            self.uri, self._backend = str(self.directory), LocalBackend(self.directory)
            # Delta Lake cannot open such a path.
            if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", self.uri):
                raise InputError(f"the lake path {self.uri!r} has a control character or is not UTF-8")

    def warn_once(self, message: str, key: Hashable = None) -> None:
        """Warn, unless a read through this object already has for `key`, which defaults to `message`."""
        if (key := key or message) not in self._warned_keys:
            self._warned_keys.add(key)
            emit_warning(message)

    def __reduce__(self) -> tuple[Any, ...]:
        # Credentials are never pickled: another process connects with its own.
        return Storage, (self.uri,)

    @contextmanager
    def _wrap_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LakeError(f"cannot {action} the lake {self.name}: {error.strerror or error}") from error

    def has_table(self) -> bool:
        with self._wrap_errors("read"):
            if self._backend.exists(get_entry_path(0)):
                return True
            # Listing is linear in the version count. It detects a log that has lost its first entry.
            return self.directory is not None and any(self.directory.glob("_delta_log/*.json"))

    def open(self, path: str) -> pa.NativeFile:
        """Open `path` for random access, or raise `OSError`. On S3, each read is a ranged request."""
        return self._backend.open(path)

    def write(self, path: str, content: pa.Buffer) -> None:
        """Write a new file durably, because the log must never list one that a power cut can lose."""
        with self._wrap_errors("write to"):
            self._backend.write(path, content)

    def delete(self, path: str) -> None:
        """Delete `path` if it exists."""
        with self._wrap_errors("delete from"):
            self._backend.delete(path)

    def list_files(self, directory: str = "") -> list[FileInfo]:
        """Return the files under `directory`, at any depth, ordered by path."""
        with self._wrap_errors("list"):
            return sorted(map(FileInfo._make, self._backend.list_files(directory.strip("/"))))

    @contextmanager
    def acquire_write_lock(self, wait: bool = True) -> Iterator[bool]:
        """Serialize writers, so that none plans a commit that conflicts. Yield whether it was acquired.

        S3 has no lock. There the commit is a conditional write, and the writer that loses retries.
        """
        with ExitStack() as stack:
            is_acquired = self.directory is None
            if self.directory is not None:
                with self._wrap_errors("write to"), suppress(Timeout):
                    stack.enter_context(FileLock(self.directory / "_write.lock").acquire(blocking=wait))
                    is_acquired = True
            yield is_acquired


def with_read_retries[**P, T](read: _StorageRead[P, T]) -> _StorageRead[P, T]:
    """Decorate `read` to retry an S3 error whose body exceeds the requested range, which Arrow does not."""

    @wraps(read)
    def read_with_retries(storage: Storage, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        if storage.directory is not None:
            return read(storage, *arguments, **keywords)
        retry = stamina.RetryingCaller(attempts=_get_max_attempts(), timeout=None)
        return retry(lambda error: _FLUSH_ERROR in str(error), lambda: read(storage, *arguments, **keywords))

    return read_with_retries


class LocalBackend:
    def __init__(self, root: Path) -> None:
        self._root = root

    def exists(self, path: str) -> bool:
        return (self._root / path).exists()

    def open(self, path: str) -> pa.NativeFile:
        return pa.OSFile(str(self._root / path))

    def write(self, path: str, content: pa.Buffer) -> None:
        target = self._root / path
        if not target.parent.is_dir():
            target.parent.mkdir(parents=True, exist_ok=True)
            sync_directory(self._root)
        file = target.open("xb")
        try:
            with file:
                file.write(content)
                file.flush()
                sync_descriptor(file.fileno())
            sync_directory(target.parent)
        except OSError:
            target.unlink(missing_ok=True)
            raise

    def delete(self, path: str) -> None:
        (self._root / path).unlink(missing_ok=True)

    def list_files(self, directory: str) -> Iterator[tuple[str, int, int]]:
        for parent, _, names in (self._root / directory).walk():
            for name in names:
                path = parent / name
                with suppress(FileNotFoundError):  # A writer has just deleted it.
                    status = path.stat()
                    yield path.relative_to(self._root).as_posix(), status.st_size, status.st_mtime_ns


def _get_env(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _get_max_attempts() -> int:
    text = _get_env("AWS_MAX_ATTEMPTS") or str(_S3_MAX_ATTEMPTS)
    if not text.isdecimal() or int(text) < 1:
        raise InputError(f"AWS_MAX_ATTEMPTS must be a whole number from 1, not {text!r}")
    return int(text)


@lru_cache(maxsize=16)
def _get_client(endpoint: str | None, region: str | None, attempts: int, identity: object) -> fs.S3FileSystem:
    """Return a cached client, because creating one blocks all threads until every open request has ended."""
    return fs.S3FileSystem(
        region=region,
        endpoint_override=endpoint,
        connect_timeout=_S3_TIMEOUT_SECONDS,
        request_timeout=_S3_TIMEOUT_SECONDS,
        retry_strategy=fs.AwsDefaultS3RetryStrategy(max_attempts=attempts),
        allow_delayed_open=True,
    )


class S3Backend:
    """Arrow transfers the data files and deltalake the log, so both get the same settings."""

    def __init__(self, uri: str) -> None:
        self.uri = uri.rstrip("/")
        self._root = self.uri.removeprefix("s3://")
        # The two clients would escape other characters differently, and so write to different keys.
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*(/(?!\.\.?(/|$))[\w.=-]+)*", self._root, re.ASCII):
            raise InputError(
                "an S3 lake is s3://bucket/prefix, in letters, digits and . _ - = /; "
                "credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        endpoint = _get_env("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        region = _get_env("AWS_REGION", "AWS_DEFAULT_REGION")
        attempts = _get_max_attempts()
        self.delta_options = {"conditional_put": "etag", "max_retries": str(attempts - 1)}
        if region:
            self.delta_options["AWS_REGION"] = region
        if endpoint:
            self.delta_options["AWS_ENDPOINT_URL"] = endpoint
            self.delta_options["AWS_ALLOW_HTTP"] = str(endpoint.startswith("http://")).lower()
        identity = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
        with _S3_CLIENT_LOCK:
            self._files = _get_client(endpoint, region, attempts, identity)

    def exists(self, path: str) -> bool:
        return bool(self._files.get_file_info(f"{self._root}/{path}").is_file)

    def open(self, path: str) -> pa.NativeFile:
        return self._files.open_input_file(f"{self._root}/{path}")

    def write(self, path: str, content: pa.Buffer) -> None:
        with self._files.open_output_stream(f"{self._root}/{path}", compression=None) as file:
            file.write(content)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._files.delete_file(f"{self._root}/{path}")

    def list_files(self, directory: str) -> Iterator[tuple[str, int, int]]:
        prefix = f"{self._root}/{directory}".rstrip("/")
        for file in self._files.get_file_info(fs.FileSelector(prefix, allow_not_found=True, recursive=True)):
            if file.is_file:
                yield file.path.removeprefix(f"{self._root}/"), file.size, file.mtime_ns


def sync_descriptor(descriptor: int) -> None:
    """Make a file or directory durable. On macOS, `fsync` alone leaves the data in the drive's cache."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            # Network file systems do not implement it.
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(descriptor)


def sync_directory(directory: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)
