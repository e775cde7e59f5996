"""Writes events and frames to standard output, in each format."""

import sys
from collections.abc import Iterable, Sequence
from functools import partial
from hashlib import blake2b
from typing import BinaryIO, Literal, cast

import polars as pl
import polars.selectors as cs
import pyarrow.parquet as pq

from replay.cli.tables import render_table, wrap_lines
from replay.columnar.batch import Batch
from replay.columnar.digest import Digest
from replay.columnar.rows import Rows
from replay.columnar.text import (
    TerminalWriter,
    build_event_frame,
    escape_formulas,
    format_times,
    render_json_lines,
    render_lines,
    sanitize_controls,
    with_formatted_lists,
    with_formatted_times,
)
from replay.errors import InputError
from replay.events import Event
from replay.kinds import Kind, build_union_fields

type Format = Literal["table", "jsonl", "csv", "parquet", "digest"]

_MIN_WIDTHS = {"available_at": 24, "kind": 4, "instrument": 16, "ts": 20}
_FLOATS = cs.by_dtype(pl.Float64).as_expr()
# Outside this range, the power of ten that rounding multiplies by is itself inexact.
_ROUNDED_FLOATS = (
    pl.when(_FLOATS.abs().is_between(1e-7, 1e14)).then(_FLOATS.round_sig_figs(15)).otherwise(_FLOATS)
)


def get_output_stream() -> BinaryIO:
    """Return standard output. On a terminal, it replaces control characters."""
    sys.stdout.flush()
    return cast(BinaryIO, TerminalWriter(sys.stdout.buffer)) if sys.stdout.isatty() else sys.stdout.buffer


def resolve_format(format: Format | None) -> Format:
    return format or ("table" if sys.stdout.isatty() else "jsonl")


def _resolve_output(format: Format | None) -> tuple[Format, BinaryIO]:
    if format == "parquet" and sys.stdout.isatty():
        raise InputError("Parquet is binary: redirect it to a file with > events.parquet")
    return resolve_format(format), get_output_stream()


def _write_lines(output: BinaryIO, texts: pl.Series) -> None:
    texts.to_frame().write_csv(output, include_header=False, quote_style="never")


def write_events(batches: Iterable[Batch], kinds: Sequence[Kind], format: Format | None) -> None:
    """Write `batches`. CSV and Parquet have the columns of all `kinds`, the kinds that may occur."""
    format, output = _resolve_output(format)
    fields = build_union_fields(kinds)
    if format == "digest":
        digest = Digest()
        try:
            for batch in batches:
                digest = digest.with_batch(batch)
        except KeyboardInterrupt:
            print(f"replay: stopped; the digest so far is {digest}", file=sys.stderr)
            raise
        print(digest)
    elif format == "parquet":
        schema = Batch({}, 0).to_union_frame(fields).to_arrow().schema
        with pq.ParquetWriter(output, schema, compression="zstd") as writer:
            for batch in batches:
                writer.write_table(batch.to_union_frame(fields).to_arrow())
    else:
        widths = _MIN_WIDTHS | {"kind": max([_MIN_WIDTHS["kind"], *(len(kind.name) for kind in kinds)])}
        if format == "csv":
            output.write(f"{','.join(['kind', *fields])}\n".encode())
        elif format == "table":
            header = f"{' '.join(map(str.ljust, widths, widths.values()))} details"
            _write_lines(output, wrap_lines(pl.Series([header])))
        output.flush()
        for batch in batches:
            if format == "csv":
                frame = with_formatted_lists(escape_formulas(batch.to_union_frame(fields)))
                times = (format_times(frame[name]) for name, field in fields.items() if field.is_time)
                frame.with_columns(times).write_csv(output, include_header=False)
            elif format == "table":
                _write_lines(output, wrap_lines(render_lines(batch, partial(_render_table_lines, widths))))
            elif len(batch.kinds) == 1:
                kind = next(iter(batch.partitions)).kind
                build_event_frame(kind, batch.get_rows(kind.name)).write_ndjson(output)
            else:
                _write_lines(output, render_json_lines(batch))
            output.flush()


def _render_table_lines(widths: dict[str, int], kind: Kind, rows: Rows) -> pl.Series:
    fields = [name for name in kind.fields_by_label if name not in Event.__struct_fields__]
    details = [
        pl.when("retracted").then(pl.lit("RETRACTED")),
        pl.when(pl.col("revision") > 0).then(pl.format("revision={}", "revision")),
        *(pl.format(f"{name}={{}}", name) for name in [*fields, "source"]),
    ]
    cells = [pl.col(name).str.pad_end(width) for name, width in widths.items()]
    line = pl.concat_str(*cells, *details, separator=" ", ignore_nulls=True)
    return with_formatted_lists(build_event_frame(kind, rows)).select(sanitize_controls(line)).to_series()


def write_frame(frame: pl.DataFrame, format: Format | None, is_exact: bool = False) -> None:
    """Write `frame`. Unless `is_exact`, a table has 15 significant digits, which hides rounding errors."""
    format, output = _resolve_output(format)
    if format == "parquet":
        pq.write_table(frame.to_arrow(), output, compression="zstd")
    elif format == "jsonl":
        with_formatted_times(frame).write_ndjson(output)
    elif format == "digest":
        content = with_formatted_times(frame).write_ndjson().encode()
        print(len(frame), blake2b(content, digest_size=8).hexdigest())
    elif format == "csv":
        flat = _flatten_frame(frame)
        flat.columns = escape_formulas(pl.DataFrame({"name": flat.columns}))["name"].to_list()
        escape_formulas(flat).write_csv(output)
    elif frame.width:
        frame = frame if is_exact else frame.with_columns(_ROUNDED_FLOATS)
        cells = _flatten_frame(frame).select(pl.all().cast(pl.String).fill_null(""))
        _write_lines(output, render_table(cells, frame.dtypes))
    output.flush()


def _flatten_frame(frame: pl.DataFrame) -> pl.DataFrame:
    """Convert every column to a type that a text cell can hold."""
    frame = with_formatted_times(frame).with_columns(
        cs.list(cs.string()).list.join(" "), cs.duration().dt.to_string("iso")
    )
    nested_columns = frame.select(cs.nested() | cs.binary()).iter_columns()
    return frame.with_columns(
        pl.Series(column.name, [None if cell is None else str(cell) for cell in column.to_list()], pl.String)
        for column in nested_columns
    )
