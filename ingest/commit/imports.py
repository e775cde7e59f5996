"""Imports deliveries as one lake version."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from copy import deepcopy
from dataclasses import replace

import numpy as np
import polars as pl

from ingest.commit.lake_writer import open_writer
from ingest.delivery import LINES_PER_FILE, Delivery, GroupError, Options, Report
from ingest.parsing.availability import AvailabilityAssigner, convert_midnights_to_dates
from ingest.parsing.coercion import coerce_to_schema
from ingest.parsing.instruments import describe_new_venues
from ingest.parsing.lags import limit_source_lags, store_lag
from ingest.reconcile.actions import deduplicate_actions
from ingest.reconcile.filings import with_historical_symbols
from ingest.reconcile.overlaps import validate_no_overlap
from ingest.reconcile.relocation import rebuild_reassigned_filings, remove_misplaced_copies
from ingest.reconcile.replace import clear_replaced_rows, drop_recorded_facts
from ingest.reconcile.revision_validation import validate_corrections, validate_no_shifted_copies
from ingest.reconcile.revisions import CORRECTIONS, reconcile_rows
from ingest.transaction.spool import MAX_BUFFERED_ROWS, PROVENANCE, Spool, pack_rows
from ingest.transaction.transaction import Transaction
from replay.calendars import get_trade_date_start
from replay.columnar.rows import Rows
from replay.errors import InputError, RowError
from replay.events import CONSTRUCTED
from replay.kinds import ACTION, BAR, FLAG, Kind, PartitionKey
from replay.lake.log import Snapshot
from replay.lake.state import Settings
from replay.lake.storage import Location
from replay.reference.symbols import SymbolMap
from replay.scan.read_snapshot import ReadSnapshot
from replay.times import parse_duration, to_ns, to_text

DERIVED = "derived rows skipped, as the lake makes its own"

_NO_ROWS = pl.DataFrame()


def store_batches(
    lake: Location,
    deliveries: Iterable[Delivery],
    options: Options,
    action: str,
    on_commit: Callable[[Transaction], None] | None = None,
) -> Report:
    """Store all `deliveries` in one version, or none. `on_commit` can add changes to that version."""
    with open_writer(lake, options.clock) as writer, closing(Spool()) as spool:
        base = writer.log.load_latest()
        settings, counts, now = deepcopy(base.state.settings), Counter[str](), options.clock()
        files: dict[str, Delivery] = {}
        file_indices: dict[str, int] = {}
        renamed_filings: list[pl.DataFrame] = []

        def register_file(delivery: Delivery, origin: str) -> int:
            files[origin] = replace(delivery, frame=_NO_ROWS, origin=origin, group_origins=())
            return file_indices.setdefault(origin, len(file_indices))

        def spool_file(delivery: Delivery) -> None:
            file_index = register_file(delivery, delivery.origin)
            for partition, frame in parse_batch(delivery, options, settings, now, counts, base):
                if delivery.is_single_company:
                    symbol_map = SymbolMap.from_snapshot(ReadSnapshot(base, base), now)
                    given, frame = frame, with_historical_symbols(frame, symbol_map, delivery.symbol_held_at)
                    renamed_filings.append(given.filter(given["instrument"] != frame["instrument"]))
                spool.add(partition, _with_file_index(frame, file_index))

        def spool_group(group: Delivery) -> None:
            group_counts, parts = Counter[str](), []
            with suppress(InputError):
                parts = list(parse_batch(group, options, settings, now, group_counts, base))
            # Several parts would reorder the rows. An error recurs, with its own file and line.
            if len(parts) != 1:
                for delivery in group.split_group():
                    spool_file(delivery)
                return
            [(partition, frame)] = parts
            indices = np.array([register_file(group, origin) for origin in group.group_origins], np.int32)
            positions, lines = np.divmod(frame["line"].to_numpy(), LINES_PER_FILE)
            spool.add(partition, frame.with_columns(line=lines, file=indices[positions]))
            counts.update(group_counts)

        for delivery in deliveries:
            (spool_group if delivery.group_origins else spool_file)(delivery)

        def merge_deliveries(transaction: Transaction) -> None:
            transaction.started_at, transaction.origins = now, list(files)
            transaction.is_fresh_fetch = all(file.fetched_at is not None for file in files.values())
            new_venues = settings.calendars.keys() - transaction.settings.calendars.keys()
            transaction.report.notes += describe_new_venues(new_venues, options)
            transaction.settings.calendars = settings.calendars | transaction.settings.calendars
            new_lags = settings.lags_ns.items() - base.state.settings.lags_ns.items()
            transaction.settings.lags_ns |= sorted(new_lags)
            transaction.report.counts.update(counts)
            if options.replace:
                clear_replaced_rows(transaction, spool, list(files.values()))
            _merge_spool(transaction, spool, options)
            for filings in renamed_filings:
                remove_misplaced_copies(transaction, filings)
            if on_commit is not None:
                on_commit(transaction)
            rebuild_reassigned_filings(transaction)

        return writer.commit(action, merge_deliveries, options.backdate)


def _merge_spool(transaction: Transaction, spool: Spool, options: Options) -> None:
    has_zone, is_validated = options.tz is not None, options.replace
    stored_spans = {
        partition: transaction.get_series_spans(partition)
        for partition in spool.partitions
        if partition.kind is BAR or (has_zone and partition.kind.is_tick)
    }
    for partition in spool.partitions:
        # The transaction bounds its buffer by rows, whatever the length of their lists.
        has_lists = any(dtype == pl.List for dtype in partition.kind.polars_schema.values())
        for index, rows in enumerate(spool.iter_rows(partition)):
            transaction.flush(force=has_lists and index > 0)
            if options.replace:
                rows = drop_recorded_facts(transaction, partition, rows)
            _merge_rows(transaction, partition, rows)
            # At the first correction, so that an import with none costs nothing and a wrong one fails early.
            if not is_validated and transaction.report.counts[CORRECTIONS]:
                validate_corrections(transaction, spool)
                is_validated = True
    for partition, spans in stored_spans.items():
        if options.replace:
            spans = spans.filter(np.zeros(len(spans), np.bool_))
        validate_no_shifted_copies(transaction, spool, partition, spans, has_zone)
        if partition.timeframe:
            validate_no_overlap(transaction, spool, partition, spans)


def _merge_rows(transaction: Transaction, partition: PartitionKey, rows: Rows) -> None:
    if partition.kind is ACTION:
        rows = pack_rows(deduplicate_actions(transaction, rows.to_frame([*ACTION.columns, *PROVENANCE])))
    reconcile_rows(transaction, partition, rows)


def merge_batch(transaction: Transaction, delivery: Delivery) -> None:
    """Add `delivery` to an import. An `on_commit` hook calls it for rows that depend on the lake."""
    settings, counts = transaction.settings, transaction.report.counts
    transaction.origins = [delivery.origin]
    for partition, frame in parse_batch(delivery, Options(), settings, transaction.started_at, counts):
        _merge_rows(transaction, partition, pack_rows(_with_file_index(frame, 0)))


def _with_file_index(frame: pl.DataFrame, file: int) -> pl.DataFrame:
    return frame.hstack([pl.Series("file", np.full(len(frame), file, np.int32))])


def parse_batch(
    delivery: Delivery,
    options: Options,
    settings: Settings,
    now: int,
    counts: Counter[str],
    base: Snapshot | None = None,
) -> Iterator[tuple[PartitionKey, pl.DataFrame]]:
    """Yield the validated rows with `available_at`, and add new calendars and lags to `settings`."""
    known_at = None if options.known_at is None else to_ns(options.known_at, "--known-at", options.tz)
    if known_at is not None:
        if known_at > now and str(options.known_at).lower() != "now":
            raise InputError(f"--known-at {to_text(known_at)} is in the future")
        known_at = min(known_at, now)
    delivery = convert_midnights_to_dates(delivery, counts)
    assigner = AvailabilityAssigner(delivery, settings, known_at, now, counts)
    for start in range(0, len(delivery.frame), MAX_BUFFERED_ROWS):
        rows = delivery.frame.slice(start, MAX_BUFFERED_ROWS)
        part = replace(delivery, frame=rows, first_row=delivery.first_row + start)
        for partition, calendar, frame in coerce_to_schema(part, options, settings, counts):
            if delivery.group_origins and "span_end" in frame:
                raise GroupError("the end of a bar is inferred from the other bars of its file")
            frame = _apply_batch_bounds(delivery, partition.kind, frame)
            if partition.kind in (BAR, FLAG):
                is_bar, checks = partition.kind is BAR, settings.checks
                is_derived = frame["source"] == CONSTRUCTED if is_bar else frame["check"].is_in(checks)
                if is_derived.any():
                    counts[DERIVED] += int(is_derived.sum())
                    frame = frame.filter(~is_derived)
            if options.lag is not None:
                store_lag(settings, partition.kind, frame, parse_duration(options.lag, "--lag"))
            if base is not None:
                limit_source_lags(settings, partition.kind, frame, base)
            yield partition, assigner.assign_available_at(partition, calendar, frame)


def _apply_batch_bounds(delivery: Delivery, kind: Kind, frame: pl.DataFrame) -> pl.DataFrame:
    # A late report of a trade is in the file of the day on which it was received.
    time = frame["received"].fill_null(frame["ts"]) if "received" in frame else frame["ts"]
    if delivery.period is not None:
        start, end = delivery.period
        # The file of a trade date can hold the evening before.
        start = pl.select(get_trade_date_start(pl.lit(start, pl.Int64))).item()
        is_outside = ~time.is_between(start, end, closed="left")
        # Real trade files contain some rows of the next day, so one is invalid only if all rows are.
        if (is_outside.all() and frame["line"][0] <= 2) if kind.is_tick else is_outside.any():
            index = is_outside.arg_true()[0]
            raise RowError(
                f"{delivery.origin}, line {frame['line'][index]}: {to_text(time[index])} is outside the "
                f"period that the file is named for, {' to '.join(map(to_text, delivery.period))}",
                frame["line"].filter(is_outside),
            )
    if delivery.requested_range is not None:
        frame = frame.filter(time.is_between(*delivery.requested_range, closed="left"))
    if delivery.instruments is not None:
        frame = frame.filter(pl.col("instrument").is_in(delivery.instruments))
    return frame
