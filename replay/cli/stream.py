"""`replay --from T --to T`, and the options of every command that reads a stream."""

import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from replay.api import Lake
from replay.cli.app import (
    DEFAULT_LAKE,
    FormatOption,
    InstrumentsOption,
    SourcesOption,
    TimeframesOption,
    VersionOption,
    ZoneOption,
)
from replay.cli.output import write_events
from replay.columnar.batch import Batch
from replay.columnar.digest import Digest
from replay.errors import InputError, LakeError
from replay.kinds import Kind
from replay.stream.cursor import Cursor
from replay.stream.markers import CaughtUp, Quiet
from replay.stream.source import LakeSource
from replay.stream.stream import LIVE, Stream
from replay.times import parse_time, to_text
lazy from replay.live.kafka import Topic


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class StreamOptions:
    start: Annotated[str | None, Parameter(name="--from")] = None
    """Events available after this time: ISO 8601, or "now"."""
    to: str | None = None
    """Up to and including this time."""
    follow: bool = False
    """Follow the recorder, until its watermark reaches --to if that is given."""
    kind: list[str] | None = None
    """Such as bar or trade. Repeatable."""
    instrument: InstrumentsOption = None
    timeframe: TimeframesOption = None
    source: SourcesOption = None
    universe: str | None = None
    """Only the members of this universe at each moment."""
    first_prints: bool = False
    """Leave out revisions and retractions."""
    as_recorded: bool = False
    """Only what was delivered live."""
    speed: float | None = None
    """Pace history at this multiple of real time."""
    tz: ZoneOption = None
    version: VersionOption = None
    lake: Annotated[str | None, Parameter(env_var="REPLAY_LAKE")] = None
    """The lake: a directory or s3://bucket/prefix (default ./lake)."""

    def to_keywords(self) -> dict[str, Any]:
        """Return the keywords of `Lake.stream`."""
        if self.start is None or (self.to is None and not self.follow):
            raise InputError(
                "give --from and --to (or --follow), such as --from 2024-01-01 --to now; --help says more"
            )
        return {
            "start": parse_time(self.start, "--from", self.tz),
            "end": LIVE if self.to is None else parse_time(self.to, "--to", self.tz),
            "kinds": self.kind,
            "instruments": self.instrument,
            "timeframes": self.timeframe,
            "sources": self.source,
            "universe": self.universe,
            "revisions": not self.first_prints,
            "as_recorded": self.as_recorded,
            "follow": self.follow,
            "speed": self.speed,
            "quiet_after": "5s",
        }

    def open_lake(self) -> Lake:
        return Lake(self.lake or DEFAULT_LAKE, self.version, wait=self.follow)

    def open_stream(self, topic_url: str | None = None) -> Stream:
        arguments = self.to_keywords()
        if topic_url is None:
            return self.open_lake().stream(**arguments)
        if self.version is not None and self.lake is None:
            raise InputError("--version pins the lake that history comes from, so it needs --lake")
        return Topic(topic_url, None if self.lake is None else self.open_lake()).stream(**arguments)


def stream(
    *,
    options: StreamOptions = StreamOptions(),
    format: FormatOption = None,
    kafka: str | None = None,
    cursor: Path | None = None,
) -> None:
    """Replay market events in the order in which they became known.

    Parameters
    ----------
    kafka
        Read the topic at kafka://host:port/topic. With --lake, history comes from the lake.
    cursor
        Reproduce the run that saved this cursor, and confirm its digest.
    """
    if cursor is not None:
        if options != StreamOptions(lake=options.lake) or kafka:
            raise InputError("--cursor holds its window and filters: give only --lake and --format with it")
        saved = Cursor.load(cursor)
        events = options.open_lake().reproduce(saved)
        write_events(_iter_verified_batches(events, saved), _list_kinds(events), format)
        return
    events = options.open_stream(kafka)
    # Treat SIGTERM like SIGINT, so that a Parquet file still gets its footer.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler) if options.follow else None
    try:
        write_events(_iter_batches(events), _list_kinds(events), format)
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def _list_kinds(events: Stream) -> list[Kind]:
    if events.selection.kinds is None and isinstance(events.source, LakeSource) and not events.follow:
        return list(dict.fromkeys(partition.kind for partition in events.source.snapshot.partitions))
    return events.kinds


def _iter_batches(events: Stream) -> Iterator[Batch]:
    source_name = "the recorder" if isinstance(events.source, LakeSource) else "the topic"
    for item in events.iter_items():
        match item:
            case Batch() if len(item):
                yield item
            case CaughtUp():
                print(f"replay: caught up at {to_text(item.available_at)}", file=sys.stderr)
            case Quiet():
                since = to_text(item.available_at)
                print(f"replay: {source_name} is quiet: nothing sealed since {since}", file=sys.stderr)


def _iter_verified_batches(events: Stream, cursor: Cursor) -> Iterator[Batch]:
    digest = Digest()
    for batch in filter(len, events.iter_first(cursor.count)):
        digest = digest.with_batch(batch)
        yield batch
    if digest != cursor.digest:
        raise LakeError(
            f"the run is not reproduced: the cursor's digest is {cursor.digest}, and the lake's {digest}"
        )
    print(f"replay: confirmed: {digest.count:,} events, digest {cursor.hash}", file=sys.stderr)
