"""`ingest memo`."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from cyclopts import Parameter

from ingest.commit.memos import archive_memo
from replay.cli.app import DEFAULT_LAKE, LakeOption


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class _AdjustmentFlags:
    instrument: str
    """The underlying, as VENUE:SYMBOL."""
    memo: str
    """The memo's number."""
    effective: str | None = None
    """The date on which the adjustment takes effect. Required unless the lake has the adjustment."""
    announced: str | None = None
    """The memo's date or time. Default: when it takes effect."""
    new_root: str | None = None
    """The options' root symbol from then on."""
    strike_divisor: float | None = None
    """The divisor of strikes."""
    contract_multiplier: float | None = None
    """New contracts for each old one."""
    multiplier: float | None = None
    """The multiplier of premiums and strikes from then on."""
    deliverables: str | None = None
    """What one contract delivers, such as "150 PCAR"."""


def memo(file: Path, /, *, adjustment: _AdjustmentFlags, lake: LakeOption = DEFAULT_LAKE) -> None:
    """Archive an OCC memo under its hash, and link its option adjustment to it.

    Parameters
    ----------
    file
        The memo, in any format.
    """
    print(archive_memo(lake, file, **asdict(adjustment)), file=sys.stderr)
