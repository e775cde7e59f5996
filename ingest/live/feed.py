"""The interface between a live feed and the recorder."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import polars as pl

type Records = pl.DataFrame | Sequence[Mapping[str, Any]]


def copy_records(rows: Records) -> Records:
    """Return a copy of `rows` that shares no row and no buffer, such as a frame's NumPy array."""
    if isinstance(rows, pl.DataFrame):
        return rows[np.arange(len(rows))]
    return [dict(row) if isinstance(row, (dict, Mapping)) else row for row in rows]


class Inbox(Protocol):
    """The recorder's interface for a feed."""

    async def put(self, kind: str, rows: Records, source: str = "live") -> None:
        """Queue `rows`, which have the event's fields but no `available_at`. Wait if the queue is full.

        The rows are copied, and recorded in the order of the calls as soon as the feed yields to the loop.

        A duplicate is dropped and a changed row becomes a revision, so a feed may send a row twice. An
        invalid row is passed to `set_aside`.
        """

    def set_aside(self, row: Any, why: str) -> None:
        """Log that the feed could not parse `row`, and append it to `_journal/rejected.jsonl`."""

    async def last_ts(self, kind: str, instrument: str, timeframe: str = "") -> int | None:
        """Return the `ts` of the series' last stored event, from which to catch up."""


type Feed = Callable[[Inbox], Awaitable[None]]
"""Runs until its input ends or it is cancelled."""
