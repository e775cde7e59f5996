"""`ingest undo`."""

import sys

from ingest.undo import undo as undo_version
from replay.cli.app import DEFAULT_LAKE, LakeOption


def undo(version: str, /, *, lake: LakeOption = DEFAULT_LAKE) -> None:
    """Revert an import with its derived events and its coverage, in a new version.

    Parameters
    ----------
    version
        The import's version or tag, as `replay versions` lists it.
    """
    print(undo_version(lake, version), file=sys.stderr)
