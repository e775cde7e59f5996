"""The input, options and report of an import."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from replay.errors import InputError, sanitize_line
from replay.parsing.column_parser import MAX_TEXT_BYTES
from replay.times import Clock, DurationLike, TimeLike

LINES_PER_FILE = 2**32


class GroupError(InputError):
    """The files of a group may give another result together than alone, so they must be read one by one."""


@dataclass(frozen=True)
class Delivery:
    """Unvalidated rows of one kind from a source, with columns named as the event's fields.

    Cells may be text. A `line` column, if there is one, has each row's line number for errors.
    """

    kind: str
    frame: pl.DataFrame
    origin: str = "the frame"
    """The file that the rows came from. A large file comes as several deliveries with one origin."""
    source: str = "user"
    headers: Mapping[str, str] = field(default_factory=dict)
    """For errors: the user's own name for each column that was renamed."""
    first_row: int = 1
    """For errors: the number of the first row, where there is no `line` column."""
    period: tuple[int, int] | None = None
    """The `ts` that the file is named for, as [start, end). A row outside raises `InputError`."""
    has_intervals: bool = False
    """The rows are the starts and ends of intervals of membership, so an entry with no exit still holds."""
    is_single_company: bool = False
    """The rows are the filings of one company, whatever its names were."""
    symbol_held_at: int | None = None
    """With `is_single_company`, a time at which it had the rows' instrument. None is its last filing."""
    requested_range: tuple[int, int] | None = None
    """Rows whose `ts` is outside this [start, end) are dropped."""
    instruments: frozenset[str] | None = None
    """Rows of any other instrument are dropped."""
    fetched_at: int | None = None
    """The time of the vendor request. A bar that had not closed by then is unfinished, whenever stored."""
    has_open_times: bool = False
    """The user has declared that each bar's `ts` is its open, so this is not inferred."""
    ignored_columns: Sequence[str] = ()
    """For the report: the file's columns that were not read."""
    group_origins: Sequence[str] = ()
    """The files of a group, if the rows are of several. `line` adds `LINES_PER_FILE` times a file's index."""

    def split_group(self) -> Iterator[Delivery]:
        """Yield a delivery for each of `group_origins`."""
        line = pl.col("line")
        frames = self.frame.with_columns(line % LINES_PER_FILE, file=line // LINES_PER_FILE)
        for origin, frame in zip(
            self.group_origins, frames.partition_by("file", include_key=False), strict=True
        ):
            yield replace(self, frame=frame, origin=origin, group_origins=())


@dataclass(frozen=True, kw_only=True)
class Options:
    """Import options, for what the rows do not state. The docstrings are also command-line help."""

    instrument: str | None = None
    """The instrument of every row, as VENUE:SYMBOL."""
    venue: str | None = None
    """The venue of bare symbols, such as BINANCE, BINANCEUSDM or US."""
    timeframe: str | None = None
    """The length of the bars, such as 1m or 1d, if the rows do not give it."""
    tz: str | None = None
    """The time zone of times that have no offset, such as America/New_York."""
    source: str | None = None
    """The name of the source, stored with each event."""
    lag: DurationLike | None = None
    """The source's delay, such as 15m. The lake remembers it for this source, kind and venue."""
    known_at: TimeLike | None = None
    """When these rows became known, if that was later than their rule says."""
    calendar: str | None = None
    """The exchange-calendars code for these rows' venues, or 24/7. The lake remembers it."""
    backdate: bool = False
    """Assign available_at by rule even within the range that was recorded live."""
    replace: bool = False
    """Replace the stored rows within each file's time range, rather than revise them."""
    clock: Clock = time.time_ns

    def __post_init__(self) -> None:
        for name in ("instrument", "venue", "source"):
            text = getattr(self, name)
            try:
                size = 0 if text is None else len(str.encode(text))
            except TypeError, UnicodeEncodeError:
                raise InputError(f"--{name} {text!a:.60} is not Unicode text") from None
            if size > MAX_TEXT_BYTES:
                raise InputError(f"--{name} {text[:60]!r} is longer than {MAX_TEXT_BYTES:,} bytes")


@dataclass
class Report:
    """The result of a commit. `version` is None if nothing changed."""

    version: int | None = None
    added: Counter[str] = field(default_factory=Counter)
    """New events, by kind."""
    counts: Counter[str] = field(default_factory=Counter)
    """Row counts by outcome, such as "already stored"."""
    notes: list[str] = field(default_factory=list)
    """Warnings, such as a bar on which two sources disagree."""

    def __repr__(self) -> str:
        added = ", ".join(f"{count:,} {kind}" for kind, count in self.added.items() if count)
        added = added or "no new events"
        head = "nothing to store" if self.version is None else f"version {self.version}: {added}"
        counts = (f"{count:,} {label}" for label, count in self.counts.items() if count)
        return "\n".join(map(sanitize_line, ["; ".join([head, *counts]), *self.notes]))
