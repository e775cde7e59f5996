"""One resumable backfill for every vendor. A vendor plugs in by subclassing `Series`."""

from ingest.backfill.engine import BackfillConfig, backfill
from ingest.backfill.fetcher import Fetcher, NotPublishedError, TransientError, VendorError
from ingest.backfill.result import BackfillResult
from ingest.backfill.series import Fetched, Series
from ingest.transaction.coverage import Span

__all__ = [
    "BackfillConfig",
    "BackfillResult",
    "Fetched",
    "Fetcher",
    "NotPublishedError",
    "Series",
    "Span",
    "TransientError",
    "VendorError",
    "backfill",
]
