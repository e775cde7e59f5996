"""The commands that change what a lake derives."""

import sys
from typing import Annotated

import msgspec
from cyclopts import Parameter

from ingest.commit import settings
from replay.api import Lake
from replay.cli.app import DEFAULT_LAKE, LakeOption
from replay.errors import InputError


def aggregate(
    *,
    timeframe: list[str] | None = None,
    extended_hours: Annotated[bool | None, Parameter(negative="--regular-hours")] = None,
    lake: LakeOption = DEFAULT_LAKE,
) -> None:
    """Construct longer bars from what is stored. Every later ingest keeps them current.

    Parameters
    ----------
    timeframe
        Such as 5m, 4h, 1w or 1mo. Repeatable. Default: 5m, 15m, 30m, 1h, 4h and 1d.
    extended_hours
        On venues with sessions, count the bars outside regular hours too.
    """
    print(settings.aggregate(lake, timeframe, extended_hours=extended_hours), file=sys.stderr)


def checks(
    *,
    enable: list[str] | None = None,
    disable: list[str] | None = None,
    thresholds: Annotated[list[str] | None, Parameter(name="--set")] = None,
    lake: LakeOption = DEFAULT_LAKE,
) -> None:
    """Show the checks that are on and their thresholds. A change rebuilds the flags, in a new version.

    Parameters
    ----------
    enable
        A built-in check, or one that a module named in REPLAY_CHECKS registers. Repeatable.
    disable
        A check to turn off. Repeatable.
    thresholds
        NAME=VALUE, such as outlier_sigmas=6. Repeatable.
    """
    for pair in thresholds or ():
        if "=" not in pair:
            raise InputError(f"--set takes NAME=VALUE, not {pair!r}")
    if enable or disable or thresholds:
        values = dict(pair.split("=", 1) for pair in thresholds or ())
        print(settings.configure(lake, enable=enable, disable=disable, thresholds=values), file=sys.stderr)
    current = Lake(lake).log.load_latest().state.settings
    print(msgspec.json.encode({"checks": current.checks, "thresholds": current.thresholds}).decode())
