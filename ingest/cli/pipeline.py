"""`ingest pipeline`."""

import logging
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import polars as pl
from cyclopts import Parameter

from ingest.pipeline import run_pipeline
from ingest.sources.polygon import Bucket
from replay.cli.app import DEFAULT_LAKE, LakeOption
from replay.errors import InputError


def pipeline(
    *,
    data_type: str,
    first_day: Annotated[str, Parameter(name="--from")],
    last_day: Annotated[str, Parameter(name="--to")],
    out: str | None = None,
    features: Path | None = None,
    skip_ingest: bool = False,
    skip_enrich: bool = False,
    skip_convert: bool = False,
    endpoint: str | None = None,
    overlap: str = "0",
    lake: LakeOption = DEFAULT_LAKE,
) -> int:
    """Fetch Polygon's flat files, store their bars, compute features and export a Qlib dataset.

    Finished work is skipped, and output that a correction affects is rebuilt. Fetching needs
    POLYGON_S3_ACCESS_KEY_ID and POLYGON_S3_SECRET_ACCESS_KEY.

    Parameters
    ----------
    data_type
        stocks_daily, stocks_minute, options_daily or options_minute. Stocks are all but OPRA's instruments.
    first_day
        The first date.
    last_day
        The last date, which is included.
    out
        The local directory for landing/, silver/ and gold/. Default: _research in the lake.
    features
        A Python file whose FEATURES maps names to Polars expressions.
    skip_ingest
        Fetch nothing: use the bars that the lake has, from any source.
    skip_enrich
        Leave the feature tables as they are.
    skip_convert
        Leave the Qlib dataset as it is.
    endpoint
        The URL of the flat files' S3 service.
    overlap
        The trailing duration to fetch again, for corrections, such as 5d.
    """
    logging.getLogger("stamina").setLevel(logging.ERROR)
    report = run_pipeline(
        lake,
        data_type,
        first_day,
        last_day,
        out=out,
        features=None if features is None else _load_features(features),
        skip_ingest=skip_ingest,
        skip_enrich=skip_enrich,
        skip_convert=skip_convert,
        bucket=None if skip_ingest else Bucket.from_environment(endpoint),
        overlap=overlap,
        show_progress=True,
    )
    print(report, file=sys.stderr)
    return 1 if report.ingested and report.ingested.failures else 0


def _load_features(path: Path) -> Mapping[str, pl.Expr]:
    try:
        features = runpy.run_path(str(path)).get("FEATURES")
    except Exception as error:
        raise InputError(f"cannot run {path}: {type(error).__name__}: {error}") from error
    if not isinstance(features, Mapping):
        raise InputError(f"{path} does not set FEATURES to a dictionary of names and Polars expressions")
    return features
