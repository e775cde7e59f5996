"""`ingest files`."""

import sys
import time
from dataclasses import asdict, dataclass
from typing import Annotated

import polars as pl
from cyclopts import Parameter

from ingest.delivery import Options
from ingest.sources.files import ParseOptions, import_files
from ingest.sources.files.preview import render_preview
from replay.api import Lake
from replay.cli.app import DEFAULT_LAKE, LakeOption
from replay.columnar.text import sanitize_controls
from replay.errors import LakeError
from replay.lake.state import Settings
from replay.times import Clock


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class _ImportFlags(Options):
    lag: str | None = None
    known_at: str | None = None
    clock: Annotated[Clock, Parameter(parse=False)] = time.time_ns


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class _ParseFlags(ParseOptions):
    columns: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None


def files(
    *paths: Annotated[str, Parameter(name="PATH")],
    options: _ImportFlags | None = None,
    parse_options: _ParseFlags | None = None,
    dry_run: bool = False,
    lake: LakeOption = DEFAULT_LAKE,
) -> None:
    """Import CSV, JSON, Parquet, Feather, Excel or DBN files, all in one version or not at all.

    Parameters
    ----------
    paths
        Files, directories or globs. They may be compressed with zip, gzip or zstd.
    dry_run
        Show how each file is parsed, and store nothing.
    """
    options, parse_options = options or _ImportFlags(), parse_options or _ParseFlags()
    if dry_run:
        for line in render_preview(paths, options, parse_options, _load_settings(lake)):
            print(pl.select(sanitize_controls(pl.lit(line))).item())
    else:
        print(import_files(lake, paths, **asdict(options), **asdict(parse_options)), file=sys.stderr)


def _load_settings(lake: str) -> Settings:
    """Return the settings of `lake`, or the defaults, since a dry run needs no lake."""
    try:
        return Lake(lake).log.load_latest().state.settings
    except LakeError:
        return Settings()
