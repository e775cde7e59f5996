"""Events and frames as text. Times are RFC 3339, and names are escaped for terminals and spreadsheets."""

import codecs
import io
import re
from collections.abc import Buffer, Callable
from typing import BinaryIO

import polars as pl
import polars.selectors as cs

from replay.arrays import mark_run_starts
from replay.columnar.batch import Batch
from replay.columnar.rows import Rows
from replay.kinds import UTC_NS, Kind, with_labels

_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%.fZ"
_FORMULA = r"^('*[=+\-@\t\r])"
_CONTROL = r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"


def format_times(times: pl.Series) -> pl.Series:
    """Format `times` as RFC 3339. That is expensive, so a run of equal times is formatted once."""
    times = times.cast(UTC_NS)
    if times.null_count() or len(times) < 64:
        return times.dt.to_string(_TIME_FORMAT)
    starts = mark_run_starts(times.to_physical().to_numpy())
    return times.filter(starts).dt.to_string(_TIME_FORMAT).gather(starts.cumsum() - 1)


def with_formatted_times(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(map(format_times, frame.select(cs.datetime()).iter_columns()))


def build_event_frame(kind: Kind, rows: Rows) -> pl.DataFrame:
    """Return `rows` with `kind` first, labels as names and times as text."""
    frame = rows.to_frame(kind.fields)
    columns = [format_times(column) if kind.fields[column.name].is_time else column for column in frame]
    return with_labels(pl.DataFrame([pl.Series("kind", [kind.name]).new_from_index(0, len(rows)), *columns]))


def with_formatted_lists(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with each list of numbers as JSON text, for formats that have no lists."""
    lists = frame.select(cs.list(cs.float())).columns
    cells = (pl.format("[{}]", pl.col(name).cast(pl.List(pl.String)).list.join(", ")) for name in lists)
    return frame.with_columns(**dict(zip(lists, cells, strict=True))) if lists else frame


def render_lines(batch: Batch, render: Callable[[Kind, Rows], pl.Series]) -> pl.Series:
    """Return one string for each event, in stream order."""
    parts = [render(partition.kind, rows) for partition, rows in batch.partitions.items()]
    rendered = pl.concat([pl.Series(dtype=pl.String), *parts])
    return rendered if batch.order is None else rendered.gather(batch.order)


def render_json_lines(batch: Batch) -> pl.Series:
    """Return each event as a JSON object with `kind` and its own fields."""
    to_json = pl.struct(pl.all()).struct.json_encode()
    return render_lines(batch, lambda kind, rows: build_event_frame(kind, rows).select(to_json).to_series())


def escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Insert an apostrophe before text that a spreadsheet would run as a formula."""
    names = [each.name for each in frame.select(cs.string()) if each.unique().str.contains(_FORMULA).any()]
    return frame.with_columns(pl.col(names).str.replace(_FORMULA, "'$1"))


def sanitize_controls(text: pl.Expr) -> pl.Expr:
    """Replace the control characters that a terminal would interpret."""
    return text.str.replace_all(_CONTROL, "\ufffd")


class TerminalWriter(io.RawIOBase):
    """Applies the replacement of `sanitize_controls` to UTF-8 output, except for line feeds and tabs."""

    def __init__(self, terminal: BinaryIO) -> None:
        self._terminal = terminal
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, data: Buffer, /) -> int:
        content = bytes(data)
        text = re.sub(rf"(?![\n\t]|\r\n){_CONTROL}", "\ufffd", self._decoder.decode(content))
        self._terminal.write(text.encode())
        self._terminal.flush()
        return len(content)
