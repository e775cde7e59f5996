"""The Delta log, which lists the files of each version."""

import os
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import msgspec
import polars as pl
import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, Field, Schema
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.schema import PrimitiveType
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from replay.errors import LakeError, format_hint
from replay.kinds import DICTIONARY_TYPE, UTC_NS, Kind, PartitionKey
from replay.lake.files import DataFile, StorageClass, parse_file_path
from replay.lake.forks import register_delta_use, require_unforked
from replay.lake.leases import Lease
from replay.lake.log_index import LogIndex, read_log_index
from replay.lake.state import META, LakeState, merge_catalogs, read_catalog, read_state, write_meta
from replay.lake.storage import Storage, get_entry_path

_TABLE_PROPERTIES = {
    "delta.enableExpiredLogCleanup": "false",
    "delta.logRetentionDuration": "interval 36500 days",
    # Opening a version replays the commits since the last checkpoint.
    "delta.checkpointInterval": "10",
    # Checkpoints carry every tombstone younger than this. Old versions need none of them.
    "delta.deletedFileRetentionDuration": "interval 10 seconds",
    "delta.dataSkippingStatsColumns": "available_at,ts,instrument,revision",
}
_FILE_COLUMNS = (
    ["path", "size_bytes", "num_records"]
    + [f"{bound}.{name}" for name in ("available_at", "ts", "instrument") for bound in ("min", "max")]
    + ["max.revision"]
)
_MAX_RECENT_SERIES = 4_000
"""A commit rewrites only the recent part of the catalog until that has more series than this."""


class ConflictError(LakeError):
    """Another writer committed first. The commit must be planned again."""


@dataclass(frozen=True)
class Snapshot:
    """One version of a lake. The default is the version before the first."""

    storage: Storage
    state: LakeState = field(default_factory=LakeState)
    files: dict[PartitionKey, list[DataFile]] = field(default_factory=dict)
    meta_paths: dict[str, str] = field(default_factory=dict)
    lease: Lease | None = field(default=None, compare=False, repr=False)
    checkpoint_files: list[DataFile] = field(default_factory=list)
    """The checkpoints of order books. They hold no events, so they are apart from `files`."""

    @property
    def version(self) -> int:
        return self.state.version

    @cached_property
    def catalog(self) -> pl.DataFrame:
        parts = [read_catalog(self.storage, path) for path in self.meta_paths.values()]
        nonempty = [part for part in parts if len(part)]
        return nonempty[0] if len(nonempty) == 1 else merge_catalogs(*nonempty)

    @cached_property
    def instruments(self) -> frozenset[str]:
        """The names in `catalog`."""
        return frozenset(self.catalog["instrument"].to_list())

    def get_files_by_path(self) -> dict[str, DataFile]:
        return {file.path: file for files in (*self.files.values(), self.checkpoint_files) for file in files}

    def find_mismatched_paths(self, index: LogIndex) -> list[str]:
        """Return the paths on which the log entries and this version, opened from a checkpoint, disagree."""
        paths = {*self.get_files_by_path(), *self.meta_paths.values()}
        return sorted(index.find_referenced_paths([self.version]) ^ paths)


class DeltaLog:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._table: DeltaTable | None = None
        self._latest = Snapshot(storage)
        self._lock = threading.RLock()

    def load_latest(self) -> Snapshot:
        """Return the newest version, or the empty version -1 if the lake does not exist yet."""
        require_unforked()
        with self._lock:
            if self._table is None and not self.storage.has_table():
                return self._latest
            try:
                if self._table is None:
                    self._table = self._open_table()
                elif self.storage.directory is None or self.has_newer_version(self._table.version()):
                    register_delta_use()
                    self._table.update_incremental()
            except (DeltaError, OSError) as error:
                raise LakeError(f"cannot read the log of {self.storage.name}: {error}") from error
            if self._table.version() != self._latest.version:
                self._latest = self._build_snapshot(self._table)
            return self._latest

    def _open_table(self, version: int | None = None) -> DeltaTable:
        register_delta_use()
        return DeltaTable(self.storage.uri, version=version, storage_options=self.storage.delta_options)

    def has_newer_version(self, version: int) -> bool:
        """Return whether a local lake has a later version. It is cheap enough for every recorded batch."""
        return os.path.exists(f"{self.storage.uri}/{get_entry_path(version + 1)}")  # noqa: PTH110

    def resolve_version(self, version: int | str) -> Snapshot:
        """Return the version with the number or tag `version`. A number may be text."""
        if isinstance(version, str) and not version.removeprefix("-").isdecimal():
            tags = self.load_latest().state.tags
            if version not in tags:
                raise LakeError(f"{self.storage.name} has no tag {version!r}{format_hint(version, tags)}")
            return self.load_version(tags[version])
        return self.load_version(int(version))

    def load_version(self, version: int, history_only: bool = False) -> Snapshot:
        """Return `version`. With `history_only`, a vacuum may have deleted all but its backfilled files."""
        latest = self.load_latest()
        if version == latest.version:
            return latest
        if not 0 <= version < latest.version:
            raise LakeError(f"{self.storage.name} has no version {version}; it has 0 to {latest.version}")
        try:
            table = self._open_table(version)
        except (DeltaError, OSError) as error:
            raise LakeError(f"cannot read version {version} of {self.storage.name}: {error}") from error
        return self._build_snapshot(table, latest if history_only else None)

    def _build_snapshot(self, table: DeltaTable, latest: Snapshot | None = None) -> Snapshot:
        lease = Lease(self.storage, table.version())
        listing = table.get_add_actions(flatten=True)
        paths = listing["path"].to_pylist()
        meta_paths = [path for path in paths if path.startswith(f"kind={META}/")]
        meta = {path.split("/")[1].split("-")[0]: path for path in meta_paths}
        if "state" not in meta:
            raise LakeError(f"the Delta table {self.storage.name} is no pit-replay lake, or is damaged")
        try:
            state = read_state(self.storage, meta["state"])
        except LakeError:
            if latest is None:
                raise
            state = msgspec.structs.replace(latest.state, version=table.version(), file_count=len(paths))
            meta = latest.meta_paths
        # Delta silently skips an empty log entry.
        if (state.version, state.file_count) != (table.version(), len(paths)):
            raise LakeError(
                f"the log of {self.storage.name} is damaged, or another tool wrote to it: version "
                f"{table.version()} lists {len(paths)} files, but its state is that of version "
                f"{state.version} with {state.file_count}"
            )
        snapshot = Snapshot(self.storage, state, {}, meta, lease)
        all_rows = zip(*(listing[name].to_pylist() for name in _FILE_COLUMNS), strict=True)
        kinds, rows = state.settings.kinds, (row for row in all_rows if row[0] not in meta_paths)
        data = (DataFile._make((*row, *parse_file_path(row[0], kinds))) for row in rows)
        for file in sorted(data, key=lambda file: (file.first_at, file.path)):
            if file.storage_class is StorageClass.CHECKPOINT:
                snapshot.checkpoint_files.append(file)
            else:
                snapshot.files.setdefault(file.partition, []).append(file)
        return snapshot

    def versions(self) -> pl.DataFrame:
        latest = self.load_latest()
        tags: dict[int, list[str]] = {}
        for name, version in sorted(latest.state.tags.items()):
            tags.setdefault(version, []).append(name)
        # `DeltaTable.history` is empty for a path that contains `#` or `?`.
        rows = [
            (version, commit.timestamp * 10**6, commit.action, commit.event_count, tags.get(version, []))
            for version, commit in read_log_index(self.storage, latest.version).commits.items()
        ]
        schema = {"version": int, "committed_at": int, "action": str, "events": int, "tags": list[str]}
        frame = pl.DataFrame(rows, schema, orient="row")
        return frame.with_columns(pl.col("committed_at").cast(UTC_NS)).sort("version")

    def commit(
        self, base: Snapshot, files: Iterable[DataFile], state: LakeState, series: pl.DataFrame, action: str
    ) -> int:
        """Commit `files` and `state` as the version after `base`, and merge `series` into the catalog.

        Columns that the Delta schema lacks are added in the same log entry. deltalake changes a schema only
        when it overwrites whole partitions, here that of the meta files, and then takes no other removals.
        So a commit that also removes data files is preceded by a version that only adds the columns.
        """
        register_delta_use()
        before, after = base.get_files_by_path(), {file.path: file for file in files}
        with self._lock:
            stored_schema = self._table.schema() if self._table and base.version >= 0 else None
        schema = _build_schema(stored_schema, state.settings.kinds.values(), self.storage.name)
        adds_columns = stored_schema is not None and schema != stored_schema
        if adds_columns and before.keys() - after:
            settings = msgspec.structs.replace(
                base.state.settings, kind_definitions=state.settings.kind_definitions
            )
            extended = msgspec.structs.replace(base.state, format=state.format, settings=settings)
            version = self.commit(base, before.values(), extended, merge_catalogs(), "configure columns")
            return self.commit(self.load_version(version), after.values(), state, series, action)
        now_ms = time.time_ns() // 10**6

        stored_recent = [read_catalog(self.storage, base.meta_paths["state"])] if base.meta_paths else []
        recent = merge_catalogs(*stored_recent, series)
        meta = {}
        if len(recent) > _MAX_RECENT_SERIES or (adds_columns and "catalog" in base.meta_paths):
            meta["catalog"] = write_meta(self.storage, None, merge_catalogs(base.catalog, series))
            recent = recent.clear()
        file_count = len(after) + len({*base.meta_paths, *meta, "state"})
        state = msgspec.structs.replace(state, version=base.version + 1, file_count=file_count)
        meta["state"] = write_meta(self.storage, state, recent)

        entries = [(path, size, {"numRecords": 0}) for path, size in meta.values()]
        entries += [(path, after[path].size, _get_statistics(after[path])) for path in after.keys() - before]
        adds = [_build_add_action(*entry, now_ms) for entry in entries]
        replaced_meta = [path for role, path in base.meta_paths.items() if role in meta]
        removes = [
            RemoveAction(path, True, now_ms, partition_values=_get_partition_values(path))
            for path in [*(before.keys() - after), *replaced_meta]
        ]
        event_count = sum(file.row_count for file in after.values() if not file.path.startswith("kind=_"))
        metadata = {"replay.action": action, "replay.events": event_count}
        properties = CommitProperties(custom_metadata=metadata, max_commit_retries=0)
        try:
            self._append_entry(base, schema, adds, removes, properties)
        except (DeltaError, OSError) as error:
            # The error may have come after the commit, as from a checkpoint on a full disk.
            is_taken = self.load_latest().version >= state.version
            if is_taken and self.load_version(state.version).meta_paths["state"] == meta["state"][0]:
                return state.version
            for path, _ in meta.values():
                self.storage.delete(path)
            error_type = ConflictError if is_taken else LakeError
            raise error_type(f"cannot commit to {self.storage.name}: {error}") from error
        return state.version

    def _append_entry(
        self,
        base: Snapshot,
        schema: Schema,
        adds: list[AddAction],
        removes: Sequence[RemoveAction],
        properties: CommitProperties,
    ) -> None:
        with self._lock:
            if base.version < 0:
                create_table_with_add_actions(
                    self.storage.uri,
                    schema,
                    adds,
                    partition_by=["kind"],
                    configuration=_TABLE_PROPERTIES,
                    storage_options=self.storage.delta_options,
                    commit_properties=properties,
                )
            elif self._table is None or self._table.version() != base.version:
                raise CommitFailedError("another writer committed first")
            elif schema == self._table.schema():
                self._table.create_write_transaction(
                    [*adds, *removes], "append", schema, ["kind"], commit_properties=properties
                )
            else:
                # `removes` lists exactly the files of this partition.
                meta_partition = [("kind", "=", META)]
                self._table.create_write_transaction(
                    [*adds], "overwrite", schema, ["kind"], meta_partition, commit_properties=properties
                )


def _build_schema(stored_schema: Schema | None, kinds: Iterable[Kind], lake_name: str) -> Schema:
    """Return `stored_schema`, which is None for a new lake, followed by the kinds' columns that it lacks."""
    fields = [Field("kind", PrimitiveType("string"))] if stored_schema is None else stored_schema.fields
    columns = {column.name: (column, f"the lake {lake_name}") for column in fields}
    for kind in kinds:
        for column in _build_delta_fields(kind):
            existing, owner = columns.setdefault(column.name, (column, f"the kind {kind.name}"))
            if existing.type != column.type:
                raise LakeError(
                    f"the column {column.name!r} has the type {column.type.type} in the kind {kind.name}, "
                    f"but {existing.type.type} in {owner}; all kinds share one table, "
                    "so a column has one type"
                )
    return Schema([column for column, _ in columns.values()])


@cache
def _build_delta_fields(kind: Kind) -> list[Field]:
    types = {column.name: column.type for column in kind.arrow_schema}
    types |= {name: pa.string() for name in types if types[name] == DICTIONARY_TYPE}
    return Schema.from_arrow(pa.schema(types)).fields


def _get_partition_values(path: str) -> dict[str, str | None]:
    return {"kind": path.split("/")[0].removeprefix("kind=")}


def _build_add_action(path: str, size: int, statistics: dict[str, Any], now_ms: int) -> AddAction:
    encoded = msgspec.json.encode(statistics).decode()
    return AddAction(path, size, _get_partition_values(path), now_ms, True, encoded)


def _get_statistics(file: DataFile) -> dict[str, Any]:
    names = ("available_at", "ts", "instrument", "revision")
    minimums = (file.first_at, file.first_ts, file.first_instrument, 0)
    maximums = (file.last_at, file.last_ts, file.last_instrument, file.max_revision)
    return {
        "numRecords": file.row_count,
        "minValues": dict(zip(names, minimums, strict=True)),
        "maxValues": dict(zip(names, maximums, strict=True)),
        "nullCount": dict.fromkeys(names, 0),
    }
