"""The traits that each kind of event declares. Code that serves every kind asks these, not its name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from replay.times import MINUTE


class AvailabilityRule(NamedTuple):
    """How `available_at` is assigned to a row that does not carry it."""

    span: Literal["timeframe", "instant"] | None
    """What a market fact covers from its `ts`. None for a fact that can be announced ahead of its `ts`."""
    delay_ns: int | None
    """The default availability, after the span's end or else `ts`. None if rows must carry a time."""
    unfinished_label: str | None = None
    """The report's label for rows whose span has not ended, which are dropped. If None, they raise."""
    date_calendar: str | None = None
    """The calendar whose midnight ends an `announced` date. None for the venue's."""
    is_known_on_ts_date: bool = False
    """Whether an `announced` date that is the date of `ts` means `ts`, as prices reflect it from then."""


UNFINISHED_BARS = "unfinished bars dropped"

ON_RECEIPT = AvailabilityRule("instant", 0)
AT_BAR_CLOSE = AvailabilityRule("timeframe", 0, UNFINISHED_BARS)
AFTER_SETTLEMENT = AvailabilityRule("instant", 5 * MINUTE, "unsettled funding rates dropped")
AT_ANNOUNCEMENT = AvailabilityRule(None, 0)
BY_EX_DATE = AvailabilityRule(None, 0, is_known_on_ts_date=True)
AT_FILING = AvailabilityRule(None, None, date_calendar="XNYS")
AS_STATED = AvailabilityRule(None, None)


@dataclass(frozen=True, kw_only=True)
class KindSpec:
    """No trait has a default, so that a new kind cannot inherit a rule that is wrong for it."""

    availability: AvailabilityRule
    primary_key: tuple[str, ...]
    """The fields that identify a fact, besides `instrument`."""
    series_key: tuple[str, ...]
    """The fields that identify a series, besides `instrument`. `read(last=N)` counts within a series."""
    sequence_field: str | None
    """The key field that orders the rows of one `ts`. Rows that lack it are numbered in input order."""
    price_fields: tuple[str, ...]
    """The fields that a split divides."""
    size_fields: tuple[str, ...]
    """The fields that a split multiplies."""
    choices: Mapping[str, tuple[str, ...]]
    """The allowed values of each enumerated text field."""
    ts_type: Literal["tick", "bar_open", "session_date", "time"]
    """What `ts` is. Ticks and intraday bars are subject to trading hours."""
    is_market_data: bool
    """Whether a venue publishes it continuously, so that a row missing from a recording counts as history."""
    is_prunable: bool
    """False if reads of today depend on the oldest events."""
