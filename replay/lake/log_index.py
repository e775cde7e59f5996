"""An index of the log's entries: the versions that each file belongs to, without opening any version."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import unquote

import msgspec

from replay.lake.state import META
from replay.lake.storage import Storage, get_entry_path, with_read_retries

LAKE_FILE_PATTERN = re.compile(r"kind=\w+/[a-z]+-(\w*-)?[0-9a-f]{32}-[0-9a-f]{8}-[0-9a-f]{8}\.parquet")
_REMOTE_THREADS = 16


class _FileAction(msgspec.Struct):
    path: str
    size: int | None = None


class CommitInfo(msgspec.Struct):
    timestamp: int
    action: str | None = msgspec.field(default=None, name="replay.action")
    event_count: int | None = msgspec.field(default=None, name="replay.events")


class _LogAction(msgspec.Struct, rename="camel"):
    add: _FileAction | None = None
    remove: _FileAction | None = None
    commit_info: CommitInfo | None = None


_DECODER = msgspec.json.Decoder(_LogAction)


@dataclass
class LogIndex:
    version_ranges: dict[str, range] = field(default_factory=dict)
    """The versions that contain each file."""
    sizes: dict[str, int | None] = field(default_factory=dict)
    state_paths: dict[int, str] = field(default_factory=dict)
    commits: dict[int, CommitInfo] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    """The error of each unusable entry, by path."""

    @property
    def committed_ns(self) -> dict[int, int]:
        return {version: commit.timestamp * 10**6 for version, commit in self.commits.items()}

    def find_referenced_paths(self, versions: Sequence[int]) -> set[str]:
        """Return the paths of the files in any of `versions`, which must be sorted."""
        return {
            path
            for path, span in self.version_ranges.items()
            if bisect_left(versions, span.start) < bisect_left(versions, span.stop)
        }


def read_log_index(storage: Storage, last_version: int) -> LogIndex:
    index, versions = LogIndex(), range(last_version + 1)
    with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
        read = partial(read_actions, storage)
        entries = map(read, versions) if storage.directory else pool.map(read, versions, buffersize=64)
        for version, actions in enumerate(entries):
            if isinstance(actions, str):
                index.errors[get_entry_path(version)] = actions
                continue
            for action in actions:
                if action.commit_info:
                    index.commits[version] = action.commit_info
                elif action.add:
                    path = unquote(action.add.path)
                    index.version_ranges[path], index.sizes[path] = versions[version:], action.add.size
                    if path.startswith(f"kind={META}/state-"):
                        index.state_paths[version] = path
                elif action.remove and (path := unquote(action.remove.path)) in index.version_ranges:
                    index.version_ranges[path] = range(index.version_ranges[path].start, version)
            if version not in index.state_paths or version not in index.commits:
                index.errors[get_entry_path(version)] = "truncated: it lacks lines that every entry has"
    return index


@with_read_retries
def _read_entry(storage: Storage, version: int) -> bytes:
    with storage.open(get_entry_path(version)) as file:
        return bytes(file.read())


def read_actions(storage: Storage, version: int) -> list[_LogAction] | str:
    """Return the actions in the log entry of `version`, or an error message."""
    try:
        return _DECODER.decode_lines(_read_entry(storage, version))
    except FileNotFoundError:
        return "missing"
    except OSError as error:
        return f"unreadable: {error}"
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        return f"altered: {error}"
