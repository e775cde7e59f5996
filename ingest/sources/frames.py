"""Imports a data frame, whose headers are read as those of a file."""

import io
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from ingest.commit.imports import store_batches
from ingest.commit.lake_writer import load_settings
from ingest.delivery import Delivery, Options, Report
from ingest.parsing.coercion import list_instruments
from ingest.reconcile.preadjusted import mark_preadjusted
from ingest.sources.files.adjusted import attach_actions
from ingest.sources.files.columns import infer_named_layout, join_split_columns, select_columns
from ingest.sources.files.ignored_columns import (
    describe_ignored_columns,
    list_ignored_columns,
    validate_ignored_columns,
)
from ingest.sources.files.parse_options import ParseOptions
from ingest.transaction.transaction import Transaction
from replay.errors import InputError
from replay.kinds import BAR, KINDS, Kind, get_kind
from replay.lake.storage import Location
from replay.parsing.frames import to_polars_frame
from replay.parsing.tables.input_files import InputFile
from replay.parsing.tables.table import InputTable, assign_labels


def append(
    lake: Location,
    kind: str,
    frame: Any,
    *,
    columns: str | None = None,
    preadjusted: bool = False,
    **options: Any,
) -> Report:
    """Store the rows of a Polars, Arrow or pandas frame. Headers and `columns` work as in `import_files`.

    `preadjusted` declares that the bars are already adjusted, so that no action applies to them. The other
    keywords are the fields of `Options`. The lake is created if it does not exist.
    """
    if kind != BAR.name and preadjusted:
        raise InputError(f"preadjusted=True applies only to bars, not to kind={kind!r}")
    import_options = Options(**options)
    parse_options = ParseOptions(kind=kind, columns=columns, preadjusted=preadjusted)
    delivery = Delivery(kind, to_polars_frame(frame, "frame", keep_midnights=True))
    custom_kind = None if kind in KINDS else get_kind(kind, load_settings(lake).kinds)
    deliveries = [delivery]
    if len(delivery.frame):
        deliveries = _map_columns(delivery, import_options, parse_options, custom_kind)

    def on_commit(transaction: Transaction) -> None:
        transaction.report.notes += describe_ignored_columns(deliveries[0].ignored_columns)
        if kind == BAR.name and len(delivery.frame):
            instruments = set(list_instruments(deliveries[0], import_options))
            mark_preadjusted(transaction, instruments, preadjusted, import_options.replace)

    return store_batches(lake, deliveries, import_options, f"append {kind}", on_commit)


def _map_columns(
    delivery: Delivery, options: Options, parse_options: ParseOptions, custom_kind: Kind | None
) -> list[Delivery]:
    """Return the rows under their field names, followed by the actions that a frame of bars lists."""
    headers = assign_labels(delivery.origin, delivery.frame.columns)
    lines = pl.Series("line", np.arange(1, len(delivery.frame) + 1))
    sample = pl.DataFrame([*map(pl.Series.alias, delivery.frame, headers), lines])
    file = InputFile(delivery.origin, "", io.BytesIO, 0, 0)
    table = InputTable(file, "a frame", headers, lambda: iter([sample]), sample=sample)
    layout = infer_named_layout(table, options, parse_options, custom_kind)
    validate_ignored_columns(table, layout, parse_options.preadjusted)
    if delivery.kind == BAR.name:
        frames = (join_split_columns(select_columns(layout, chunk)) for chunk in [sample])
        attach_actions(layout, table, parse_options.preadjusted, frames)
    constants = {name: pl.lit(value) for name, value in layout.constants.items()}
    rows = join_split_columns(select_columns(layout, sample)).with_columns(**constants)
    parts = layout.convert(rows) if layout.convert else [(delivery.kind, rows.drop("line"))]
    delivery = replace(
        delivery,
        source=layout.source,
        headers=layout.columns,
        ignored_columns=list_ignored_columns(table, layout),
    )
    return [replace(delivery, kind=kind, frame=part) for kind, part in parts]
