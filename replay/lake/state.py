"""A version's metadata: settings, watermarks and the catalog of series.

It is stored in the footers of zero-row files under `kind=_meta`, replaced in the data's own commit,
because Delta checkpoints drop a commit's metadata.
"""

import base64
import uuid
from functools import lru_cache

import msgspec
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from replay.columnar.rows import Rows
from replay.custom_kinds import KindDefinition, build_custom_kind, merge_kinds
from replay.errors import LakeError
from replay.kinds import KINDS, Kind
from replay.lake.files import compute_checksums, read_metadata
from replay.lake.storage import Storage

FORMAT_VERSION = 3
"""The newest format. A lake keeps an older one until it uses something that its readers do not know."""
META = "_meta"
_KEY = ("kind", "timeframe", "instrument")
CATALOG_SCHEMA = pl.Schema(dict.fromkeys(_KEY, pl.String) | {"first_ts": pl.Int64, "last_ts": pl.Int64})
"""One row for each series that the lake has ever held, with bounds on its `ts`. Constructed bars have the
kind `constructed` here, so that `bar` means vendors' bars."""


class Thresholds(msgspec.Struct, frozen=True):
    """The parameters of the built-in checks."""

    outlier_sigmas: float = 8.0
    window: int = 168
    min_returns: int = 24
    bad_print_volume: float = 0.25
    bad_print_reversal: float = 0.5
    stale_bars: int = 12
    downtime_share: float = 0.8


class Settings(msgspec.Struct):
    calendars: dict[str, str] = {}
    """By venue. Fixed when a venue is first seen, so that a library upgrade cannot change it."""
    lags_ns: dict[str, int] = {}
    """By source, kind and venue, joined by tabs. A key that is a source alone is that source's default."""
    timeframes: list[str] = []
    """The timeframes of constructed bars."""
    extended_hours: bool = False
    grace_ns: int = 5 * 10**9
    """Live, how long a constructed bar waits for its last input."""
    checks: list[str] = msgspec.field(
        default_factory=lambda: ["invalid", "gap", "outlier", "bad_print", "stale", "downtime", "partial"]
    )
    thresholds: Thresholds = Thresholds()
    simulated: bool = False
    kind_definitions: list[KindDefinition] = []

    @property
    def kinds(self) -> dict[str, Kind]:
        """The built-in and user-defined kinds by name, in tie order."""
        return merge_kinds(map(build_custom_kind, self.kind_definitions)) if self.kind_definitions else KINDS


class ScheduledRecompute(msgspec.Struct, frozen=True, array_like=True):
    """Stored events to derive from again at `due_ns`, such as those of a bucket that has not closed."""

    due_ns: int
    kind: str
    timeframe: str
    ts: int
    instruments: tuple[str, ...]


class UniverseDefinition(msgspec.Struct, frozen=True):
    top: int
    venue: str | None
    type: str | None
    every: str


class FeatureMetadata(msgspec.Struct, omit_defaults=True):
    """The state that single features own. Assign a new value to a field: versions share the containers."""

    coverage: dict[str, list[tuple[int, int]]] = {}
    """The fetched [start, end) ranges of `ts`, by coverage key."""
    preadjusted: list[str] = []
    """The instruments whose bars the vendor has adjusted."""
    pruned: dict[str, int] = {}
    """The last pruned `ts`, by kind and timeframe joined by a space."""
    prune_cutoffs: dict[str, tuple[int, int]] = {}
    """The cutoff and the version of the last prune, with the keys of `pruned`."""
    universes: dict[str, UniverseDefinition] = {}
    """The ranked universes, by name."""
    filer_symbols: list[tuple[str, str, int]] = []
    """Each is a `filer`, an instrument, and a time at which the vendor listed the one as the other."""


class LakeState(msgspec.Struct):
    format: int = 1
    lake_id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    version: int = -1
    file_count: int = msgspec.field(name="files", default=0)
    commit_watermark_ns: int = msgspec.field(name="stamped_until", default=0)
    """The writer's clock at this commit. Every later recorded event has a greater `available_at`."""
    flush_watermark_ns: int = msgspec.field(name="flushed", default=0)
    """The journal's position: this version holds the events recorded up to this time."""
    tags: dict[str, int] = {}
    feature_metadata: FeatureMetadata = msgspec.field(name="extras", default_factory=FeatureMetadata)
    settings: Settings = msgspec.field(default_factory=Settings)
    recomputes: list[ScheduledRecompute] = msgspec.field(name="pending", default_factory=list)


_FORMAT_1_KINDS = {
    *("instrument", "status", "corporate_action", "option_adjustment", "fundamental"),
    *("trade", "bar", "funding", "flag", "universe"),
}
_COLUMN_FORMATS = {"currency": 2, "is_inverse": 2, "filer": 3}


def get_required_format(kind: Kind, rows: Rows) -> int:
    """Return the oldest format whose readers know `kind` and the columns of `rows`."""
    formats = [_COLUMN_FORMATS.get(name, 1) for name in (*rows.arrays, *rows.constants)]
    return max([1 if kind.name in _FORMAT_1_KINDS else 2, *formats])


def write_meta(storage: Storage, state: LakeState | None, catalog: pl.DataFrame) -> tuple[str, int]:
    """Write a state file or, if `state` is None, the older part of the catalog. Return its path and size."""
    packed = base64.b64encode(catalog.write_ipc(None, compression="zstd").getvalue())
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, pa.schema([("available_at", pa.int64())]), store_schema=False) as writer:
        writer.add_key_value_metadata({"replay.state": msgspec.json.encode(state), "replay.catalog": packed})
    content, role = sink.getvalue(), "catalog" if state is None else "state"
    path = f"kind={META}/{role}-{uuid.uuid4().hex}-{compute_checksums(content)}.parquet"
    storage.write(path, content)
    return path, content.size


@lru_cache(maxsize=8)
def _read_footer_metadata(storage: Storage, path: str) -> dict[bytes, bytes]:
    return dict(read_metadata(storage, path).metadata)


def read_state(storage: Storage, path: str) -> LakeState:
    fields = msgspec.json.decode(_read_footer_metadata(storage, path)[b"replay.state"])
    if (stored := fields["format"]) > FORMAT_VERSION:
        raise LakeError(f"{storage.name} has format {stored}, not {FORMAT_VERSION}; upgrade pit-replay")
    return msgspec.convert(fields, LakeState)


def read_catalog(storage: Storage, path: str) -> pl.DataFrame:
    packed = base64.b64decode(_read_footer_metadata(storage, path)[b"replay.catalog"])
    # Arrow's reader has a much lower start-up cost than Polars'.
    return pl.DataFrame(pa.ipc.open_file(packed, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all())


def merge_catalogs(*parts: pl.DataFrame) -> pl.DataFrame:
    series = pl.concat([CATALOG_SCHEMA.to_frame(), *parts]).group_by(*_KEY, maintain_order=True)
    return series.agg(pl.col("first_ts").min(), pl.col("last_ts").max())
