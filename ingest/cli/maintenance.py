"""The maintenance commands: `compact`, `backup`, `tag`, `vacuum` and `prune`."""

import sys
from pathlib import Path

from ingest import upkeep
from ingest.upkeep.garbage_collection import DEFAULT_KEEP
from replay.cli.app import DEFAULT_LAKE, FormatOption, LakeOption, SourcesOption, TimeframesOption, ZoneOption
from replay.cli.output import write_frame
from replay.errors import InputError
from replay.stream.cursor import Cursor
from replay.times import parse_time


def compact(*, lake: LakeOption = DEFAULT_LAKE) -> None:
    """Merge small and overlapping files, in a new version with the same events."""
    report = upkeep.compact(lake)
    print("nothing to merge" if report.version is None else report, file=sys.stderr)


def backup(directory: str, /, *, lake: LakeOption = DEFAULT_LAKE) -> None:
    """Make a consistent copy of the lake, with all that has been recorded. Recording continues.

    Parameters
    ----------
    directory
        A new or empty local directory. The copy is a lake.
    """
    print(upkeep.backup(lake, directory), file=sys.stderr)


def tag(
    name: str,
    /,
    *,
    version: str | None = None,
    move: bool = False,
    delete: bool = False,
    lake: LakeOption = DEFAULT_LAKE,
) -> None:
    """Name a version. `--version NAME` then reads it, and vacuum keeps it.

    Parameters
    ----------
    name
        Such as paper-2024.
    version
        A number or another tag. Default: the newest, with all that has been recorded.
    move
        Move an existing tag to this version.
    delete
        Remove the name.
    """
    if not delete:
        print(f"{name} names version {upkeep.tag(lake, name, version, move=move)}", file=sys.stderr)
    elif move or version is not None:
        raise InputError("--delete takes neither --version nor --move")
    else:
        upkeep.untag(lake, name)
        print(f"deleted the tag {name}", file=sys.stderr)


def vacuum(
    *,
    keep: str = DEFAULT_KEEP,
    cursor: list[Path] | None = None,
    dry_run: bool = False,
    lake: LakeOption = DEFAULT_LAKE,
) -> None:
    """Delete the files that only old versions need. Those of tags, paper runs and open readers stay.

    Parameters
    ----------
    keep
        Also keep every version that was the newest within this long. On S3 it must exceed your longest read.
    cursor
        Also keep the version that this saved cursor names. Repeatable.
    dry_run
        Only report what would be deleted.
    """
    cursors = [Cursor.load(path) for path in cursor or ()]
    print(upkeep.vacuum(lake, keep=keep, cursors=cursors, dry_run=dry_run), file=sys.stderr)


def prune(
    *,
    kind: list[str] | None = None,
    older_than: str | None = None,
    before: str | None = None,
    timeframes: TimeframesOption = None,
    sources: SourcesOption = None,
    yes: bool = False,
    tz: ZoneOption = None,
    format: FormatOption = None,
    lake: LakeOption = DEFAULT_LAKE,
) -> None:
    """Show which old facts would be removed, and with --yes remove them in a new version.

    Parameters
    ----------
    kind
        trade, bar, funding, flag, fundamental or status. Repeatable.
    older_than
        Select facts whose ts is more than this long ago, such as 90d.
    before
        Select facts whose ts is before this time.
    yes
        Remove them. Without it nothing changes.
    """
    pruned = upkeep.prune(
        lake,
        kind,
        older_than=older_than,
        before=None if before is None else parse_time(before, "--before", tz),
        timeframes=timeframes,
        sources=sources,
        apply=yes,
    )
    write_frame(pruned.removed, format)
    print(pruned, file=sys.stderr)
