"""Lake maintenance: compaction, tags, vacuum, retention and backups."""

from ingest.upkeep.backups import BackupReport, backup
from ingest.upkeep.garbage_collection import VacuumResult, vacuum
from ingest.upkeep.retention import PruneResult, prune
from ingest.upkeep.versions import compact, tag, untag

__all__ = [
    "BackupReport",
    "PruneResult",
    "VacuumResult",
    "backup",
    "compact",
    "prune",
    "tag",
    "untag",
    "vacuum",
]
