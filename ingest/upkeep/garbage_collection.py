"""Vacuum: deletes the files that only old versions need."""

import re
import time
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from ingest.upkeep.versions import open_existing_writer
from replay.errors import InputError, LakeError, sanitize_line
from replay.lake.holds import list_holds, read_hold_owner
from replay.lake.leases import lock_if_unleased
from replay.lake.log import Snapshot
from replay.lake.log_index import LAKE_FILE_PATTERN, LogIndex, read_log_index
from replay.lake.prunes import is_recorded_prune
from replay.lake.storage import FileInfo, Location, Storage, get_entry_path
from replay.stream.cursor import Cursor
from replay.times import DAY, Clock, DurationLike, parse_duration

DEFAULT_KEEP = "7d"
IN_FLIGHT_NS = DAY
"""An unreferenced file younger than this may belong to a running writer, since S3 has no write lock."""

_CHECKPOINT = re.compile(r"_delta_log/([0-9]{20})\.checkpoint\.parquet")
_KEPT_CHECKPOINT_INTERVAL = 1_000
"""At least one checkpoint is kept for each range of this many versions."""


@dataclass(frozen=True)
class VacuumResult:
    files: int
    bytes: int
    versions: list[int]
    """The versions that can no longer be read."""
    in_use: list[int]
    """The versions kept only because a reader has them open."""
    dry_run: bool
    holds: dict[str, Path]
    """The directory of each paper run that holds an older version, by the file of its hold."""

    def __str__(self) -> str:
        verb, megabytes = "would delete" if self.dry_run else "deleted", self.bytes / 1e6
        summary = f"{verb} {self.files:,} files ({megabytes:,.1f} MB) of {len(self.versions):,} versions"
        suffix = f"; kept for running readers: version {', '.join(map(str, self.in_use))}"
        lines = [(summary if self.files else "nothing to delete") + suffix * bool(self.in_use)]
        for path, owner in self.holds.items():
            note = "" if owner.is_dir() else " (not found on this machine)"
            lines.append(f"kept for the paper run in {owner}{note} until you delete {path}")
        return "\n".join(map(sanitize_line, lines))


def vacuum(
    lake: Location,
    *,
    keep: DurationLike = DEFAULT_KEEP,
    cursors: Iterable[Cursor] = (),
    dry_run: bool = False,
    clock: Clock = time.time_ns,
) -> VacuumResult:
    """Delete the files that no kept version references. This creates no version and cannot be undone.

    Kept are the versions that were the latest within the last `keep`, the tagged ones, those of `cursors`
    and of paper runs, and those that a reader of a local lake has open. For a running follower, a paper run
    and `cursors`, so is the version before each later prune of recorded events.
    """
    keep_ns = parse_duration(keep, "keep (--keep)")
    with open_existing_writer(lake, clock) as writer:
        storage, latest, now = writer.log.storage, writer.log.load_latest(), clock()
        log_index = read_log_index(storage, latest.version)
        stored = storage.list_files()
        lake_files = {file.path: file for file in stored if LAKE_FILE_PATTERN.fullmatch(file.path)}
        _require_intact(log_index, latest, {path: file.size for path, file in lake_files.items()})
        cursors = list(cursors)
        if any(cursor.lake_id != latest.state.lake_id for cursor in cursors):
            raise InputError(f"the cursor belongs to another lake than {storage.name}")
        holds = {path: version for path, version in list_holds(storage).items() if version < latest.version}
        owners = {f"{storage.uri}/{path}": read_hold_owner(storage, path) for path in holds}
        kept = {latest.version, *latest.state.tags.values(), *holds.values()}
        kept |= {cursor.version for cursor in cursors}
        readable = {version: path for version, path in log_index.state_paths.items() if path in lake_files}
        unpinned = [*holds.values(), *(cursor.version for cursor in cursors if not cursor.pinned)]
        kept |= _find_versions_before_prunes(storage, readable, min(unpinned, default=latest.version))
        followed = _find_versions_before_prunes(storage, readable, _find_oldest_follower(storage, readable))
        if keep_ns:
            kept |= {version - 1 for version, ts in log_index.committed_ns.items() if ts > now - keep_ns}

        deleted, in_use = [], []
        for version in sorted(log_index.state_paths.keys() - kept):
            with lock_if_unleased(storage, get_entry_path(version)) as is_unleased:
                if not is_unleased or version in followed:
                    in_use.append(version)
                elif version in readable:
                    deleted.append(version)
                    # The state file is deleted first, so that a version is either complete or fails to open.
                    if not dry_run:
                        storage.delete(readable[version])

        remaining = sorted({*kept, *in_use})
        referenced, cutoff_ns = log_index.find_referenced_paths(remaining), now - max(keep_ns, IN_FLIGHT_NS)
        unreferenced = (file for path, file in lake_files.items() if path not in referenced)
        committed = log_index.version_ranges
        garbage = [file for file in unreferenced if file.path in committed or file.modified_ns < cutoff_ns]
        garbage += _find_unused_checkpoints(stored, remaining)
        for file in () if dry_run else garbage:
            storage.delete(file.path)
    return VacuumResult(len(garbage), sum(file.size for file in garbage), deleted, in_use, dry_run, owners)


def _find_oldest_follower(storage: Storage, state_paths: Mapping[int, str]) -> int:
    """Return the oldest version at which a running follower started, else the latest version."""
    for version, path in sorted(state_paths.items()):
        with lock_if_unleased(storage, path) as is_unleased:
            if not is_unleased:
                return version
    return max(state_paths)


def _find_versions_before_prunes(storage: Storage, readable: Mapping[int, str], first: int) -> set[int]:
    candidates = (version for version in sorted(readable)[:-1] if version >= first)
    return {version for version in candidates if is_recorded_prune(storage, version + 1)}


def _find_unused_checkpoints(stored: Iterable[FileInfo], versions: Sequence[int]) -> list[FileInfo]:
    """Return the checkpoints that none of `versions` loads. Each lists every file, so they add up."""
    files = {int(match[1]): file for file in stored if (match := _CHECKPOINT.fullmatch(file.path))}
    numbers = sorted(files)
    needed = {numbers[index - 1] for version in versions if (index := bisect_right(numbers, version))}
    # A reader may still be loading the second to last. A vacuumed version's cursor needs one nearby.
    needed |= {*numbers[-2:], *{number // _KEPT_CHECKPOINT_INTERVAL: number for number in numbers}.values()}
    return [files[number] for number in numbers if number not in needed]


def _require_intact(log_index: LogIndex, latest: Snapshot, sizes: Mapping[str, int]) -> None:
    """Raise `LakeError` if the lake is damaged, since old files may be the only means of repair."""
    files = chain.from_iterable(latest.files.values())
    is_incomplete = any(sizes.get(file.path) != file.size for file in files)
    if is_incomplete or log_index.errors or latest.find_mismatched_paths(log_index):
        raise LakeError(f"{latest.storage.name} is damaged, so nothing was deleted; run `replay verify`")
