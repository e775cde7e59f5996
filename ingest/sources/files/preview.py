"""Renders a dry run: the detected format and layout of each file, and its first events."""

from collections import Counter
from collections.abc import Iterator
from copy import deepcopy

import polars as pl

from ingest.commit.imports import parse_batch
from ingest.delivery import Options
from ingest.sources.files import ParseOptions, Paths, iter_file_readers
from replay.kinds import Kind
from replay.lake.state import Settings
from replay.times import to_text

_SHOWN_ROWS = 3


def render_preview(
    paths: Paths, options: Options, parse_options: ParseOptions, settings: Settings
) -> Iterator[str]:
    """Yield lines of text. Every row is parsed and validated, but not compared with stored events."""
    settings, counts, now = deepcopy(settings), Counter[str](), options.clock()
    for reader in iter_file_readers(paths, options, parse_options, counts, settings.kinds):
        spans: dict[str, list[pl.DataFrame]] = {}
        examples: dict[str, list[str]] = {}
        for batch in reader:
            for partition, frame in parse_batch(batch, options, settings, now, counts):
                if len(frame):
                    name = f"{partition.kind.name} {partition.timeframe}".strip()
                    span = frame.group_by("instrument").agg(pl.len(), first=pl.min("ts"), last=pl.max("ts"))
                    spans.setdefault(name, []).append(span)
                    examples.setdefault(name, _format_examples(partition.kind, frame))
        yield reader.file.origin
        yield from (f"  {topic}: {text}" for topic, text in reader.description.items())
        for name, parts in spans.items():
            span = pl.concat(parts)
            names = span["instrument"].unique()
            rows, first, last = span.select(pl.sum("len"), pl.min("first"), pl.max("last")).row(0)
            subject = names[0] if len(names) == 1 else f"{len(names):,} instruments"
            yield f"  {name}: {rows:,} rows of {subject}, from {to_text(first)} to {to_text(last)}"
            yield from examples[name]
    yield from (f"{count:,} {label}" for label, count in counts.items() if count)


def _format_examples(kind: Kind, frame: pl.DataFrame) -> list[str]:
    lines = []
    for row in frame.head(_SHOWN_ROWS).select(kind.columns).drop("revision").iter_rows(named=True):
        row["retracted"] = row["retracted"] or None
        values = {name: value for name, value in row.items() if value is not None}
        values |= {name: to_text(value) for name, value in values.items() if kind.fields[name].is_time}
        lines.append(
            "    " + " ".join(f"{kind.fields[name].label}={value}" for name, value in values.items())
        )
    return lines
