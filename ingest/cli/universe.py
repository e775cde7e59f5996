"""`ingest universe`."""

import sys

from ingest.commit import universes
from replay.cli.app import DEFAULT_LAKE, LakeOption


def universe(
    name: str,
    /,
    *,
    top: int,
    venue: str | None = None,
    type: str | None = None,
    every: str = "1mo",
    lake: LakeOption = DEFAULT_LAKE,
) -> None:
    """Keep a universe of the instruments with the highest median daily turnover over 30 days.

    Each rebalance uses only what was known then. Every later ingest keeps the universe current.

    Parameters
    ----------
    name
        The universe's name. Defining it again rebuilds it.
    top
        The number of members.
    venue
        Rank only this venue's instruments.
    type
        Rank only instruments of this type, as their instrument events gave it at the time.
    every
        The time between rebalances, such as 1d, 1w, 1mo or 3mo.
    """
    report = universes.universe(lake, name, top, venue=venue, type=type, every=every)
    print(report, file=sys.stderr)
    if report.version is not None and not report.added["universe"]:
        print("no new members: an instrument needs 30 days of prices before a rebalance", file=sys.stderr)
