"""The commands that inspect a lake's versions and files."""

import sys
from dataclasses import replace
from typing import Annotated

import msgspec
import polars as pl
from cyclopts import Parameter

from replay.api import Lake
from replay.cli.app import (
    DEFAULT_LAKE,
    FormatOption,
    InstrumentsOption,
    LakeOption,
    SourcesOption,
    TimeframesOption,
    VersionOption,
    ZoneOption,
)
from replay.cli.output import get_output_stream, write_frame
from replay.events import Event
from replay.kinds import Kind, to_output_frame
from replay.lake.storage import Storage
from replay.lake.verify import verify as verify_lake
from replay.scan.selection import Selection
from replay.stream.diff import diff as find_difference
from replay.stream.source import LakeSource
from replay.stream.stream import Stream
from replay.times import EARLIEST, LATEST, parse_time


def versions(*, format: FormatOption = None, lake: LakeOption = DEFAULT_LAKE) -> None:
    """List the lake's versions: when each was committed, by what, how many events it holds, and its tags."""
    write_frame(Lake(lake).versions(), format)


def verify(
    *, version: VersionOption = None, format: FormatOption = None, lake: LakeOption = DEFAULT_LAKE
) -> int:
    """Read every byte that the lake needs, and list each damaged file. Exits with 1 if there is one."""
    result = verify_lake(lake, version)
    if result.problems:
        write_frame(pl.DataFrame(list(result.problems.items()), ["path", "problem"], orient="row"), format)
    print(result, file=sys.stderr)
    return int(bool(result.problems))


def diff(
    left: str,
    right: str | None = None,
    /,
    *,
    start: Annotated[str | None, Parameter(name="--from")] = None,
    end: Annotated[str | None, Parameter(name="--to")] = None,
    kind: list[str] | None = None,
    instruments: InstrumentsOption = None,
    timeframes: TimeframesOption = None,
    sources: SourcesOption = None,
    tz: ZoneOption = None,
    format: FormatOption = None,
    lake: LakeOption = DEFAULT_LAKE,
) -> int:
    """Show the first event in which two versions or lakes differ. Exits with 1 if there is one.

    Parameters
    ----------
    left
        A version or a tag of --lake, another lake, or LAKE@VERSION.
    right
        Likewise. Default: --lake as it is now.
    start
        Compare only the events available after this time.
    end
        Compare only the events available up to and including this time.
    kind
        Such as bar. Repeatable.
    """
    names = left, lake if right is None else right
    lakes = _open_diff_operand(left, lake), Lake(lake) if right is None else _open_diff_operand(right, lake)
    start_ns = EARLIEST if start is None else parse_time(start, "--from", tz)
    end_ns = LATEST if end is None else parse_time(end, "--to", tz)
    selection = Selection.from_filters(kind, instruments, timeframes, sources)
    if selection.instruments is not None:
        # An instrument that only one side has is a difference, not a typo.
        stored = pl.concat(operand.get_snapshot().catalog["instrument"] for operand in lakes)
        selection.instruments.require_known(stored.unique())
        selection = replace(selection, instruments=selection.instruments.resolve_names(stored))
    inputs = [LakeSource(operand, operand.get_snapshot()) for operand in lakes]
    # So is a user-defined kind.
    selected = [kind.name for kind in selection.select_kinds(inputs[0].kinds | inputs[1].kinds)]
    selections = (replace(selection, kinds=frozenset(item.kinds.keys() & selected)) for item in inputs)
    streams = (
        Stream.from_arguments(*pair, start_ns, end_ns) for pair in zip(inputs, selections, strict=True)
    )
    mismatch = find_difference(*streams)
    if mismatch is None:
        print("the streams are the same", file=sys.stderr)
        return 0
    events = list(zip(names, (mismatch.left, mismatch.right), strict=True))
    rows = [
        _build_event_row(source.kinds[event.kind], event)
        .rename({"side": f"{event.kind}_side"}, strict=False)
        .select(pl.lit(name).alias("side"), pl.lit(event.kind).alias("kind"), pl.all())
        for source, (name, event) in zip(inputs, events, strict=True)
        if event
    ]
    write_frame(pl.concat(rows, how="diagonal_relaxed"), format, is_exact=True)
    ended = "".join(f", where {name!r} ends" for name, event in events if event is None)
    print(f"the streams differ after {mismatch.position:,} equal events{ended}", file=sys.stderr)
    return 1


def memo(memo_hash: str, /, *, lake: LakeOption = DEFAULT_LAKE) -> None:
    """Write the archived document behind an option adjustment to standard output.

    Parameters
    ----------
    memo_hash
        The event's `memo_hash`.
    """
    get_output_stream().write(Lake(lake).memo(memo_hash))


def _build_event_row(kind: Kind, event: Event) -> pl.DataFrame:
    return to_output_frame(pl.DataFrame([msgspec.structs.astuple(event)], kind.polars_schema, orient="row"))


def _open_diff_operand(name: str, lake: str) -> Lake:
    if not name.isdecimal() and (Storage(name).has_table() or ("/" in name and "@" not in name)):
        return Lake(name)
    location, _, version = name.rpartition("@")
    return Lake(location or lake, version)
