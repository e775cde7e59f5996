"""Backfills and live feeds from exchanges, through ccxt."""

from ingest.sources.ccxt.backfill import series
from ingest.sources.ccxt.followers import PollingConfig
from ingest.sources.ccxt.live import live_feed

__all__ = ["PollingConfig", "live_feed", "series"]
