"""The write side: rows in, point-in-time events out."""

from ingest.commit.kind_definitions import define_kind
from ingest.commit.memos import archive_memo
from ingest.commit.settings import aggregate, configure
from ingest.commit.universes import universe
from ingest.delivery import Options, Report
from ingest.derive.custom import register_check
from ingest.live.feed import Feed, Inbox
from ingest.live.recorder import FlushPolicy, Recorder
from ingest.live.run import record
from ingest.lookahead import LookAheadError, assert_no_lookahead
from ingest.sources.files import import_files
from ingest.sources.frames import append
from ingest.upkeep import backup, compact, prune, tag, untag, vacuum

__all__ = [
    "Feed",
    "FlushPolicy",
    "Inbox",
    "LookAheadError",
    "Options",
    "Recorder",
    "Report",
    "aggregate",
    "append",
    "archive_memo",
    "assert_no_lookahead",
    "backup",
    "compact",
    "configure",
    "define_kind",
    "import_files",
    "prune",
    "record",
    "register_check",
    "tag",
    "universe",
    "untag",
    "vacuum",
]
