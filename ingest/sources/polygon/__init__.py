"""Backfills from Polygon (Massive): flat files, and the REST API for bars, actions and tickers."""

from ingest.sources.polygon.common import REQUESTS_PER_SECOND
from ingest.sources.polygon.flat import Bucket, backfill_flat_files

__all__ = ["REQUESTS_PER_SECOND", "Bucket", "backfill_flat_files"]
