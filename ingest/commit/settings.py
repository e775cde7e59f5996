"""Changes the settings for derived events, and rebuilds the affected ones in one version."""

import time
from collections.abc import Collection, Mapping

import msgspec
import numpy as np

from ingest.commit.lake_writer import open_writer
from ingest.delivery import Report
from ingest.derive.bars import construct_bars, list_source_partitions
from ingest.derive.buckets import MISALIGNED_BUCKETS, can_construct
from ingest.derive.custom import MAX_WINDOW_BARS, resolve_rules
from ingest.transaction.transaction import Transaction
from replay.arrays import Mask
from replay.columnar.rows import Rows
from replay.errors import InputError, format_hint
from replay.kinds import FLAG
from replay.lake.files import StorageClass
from replay.lake.state import Thresholds
from replay.lake.storage import Location
from replay.scan.selection import OneOrMore, as_tuple
from replay.timeframes import parse_timeframe
from replay.times import Clock

DEFAULT_TIMEFRAMES = ("5m", "15m", "30m", "1h", "4h", "1d")


def aggregate(
    lake: Location,
    timeframes: OneOrMore = None,
    *,
    extended_hours: bool | None = None,
    clock: Clock = time.time_ns,
) -> Report:
    """Build bars of `timeframes` from the stored data. Every later import keeps them current.

    On venues with sessions only regular hours count, unless `extended_hours` is set for the lake.
    """
    requested = as_tuple(timeframes)
    targets = sorted({parse_timeframe(name) for name in requested or DEFAULT_TIMEFRAMES})

    def build_bars(transaction: Transaction) -> None:
        settings, sources = transaction.settings, list_source_partitions(transaction)
        impossible = [one.name for one in targets if not any(can_construct(key, one) for key in sources)]
        if sources and impossible and (requested or len(impossible) == len(targets)):
            stored = ", ".join(partition.timeframe for partition in sources)
            raise InputError(f"{', '.join(impossible)} bars cannot be made from the stored {stored} bars")
        known = [parse_timeframe(name) for name in settings.timeframes]
        to_build = [target for target in targets if target not in known]
        if extended_hours not in (None, settings.extended_hours):
            settings.extended_hours, to_build = not settings.extended_hours, [*known, *to_build]
        settings.timeframes = [target.name for target in to_build]
        construct_bars(transaction, {source: transaction.get_series_spans(source) for source in sources})
        settings.timeframes = [target.name for target in sorted({*known, *targets})]
        stored_timeframes = {partition.timeframe for partition in transaction.partitions}
        unbuilt = [target.name for target in to_build if target.name not in stored_timeframes]
        if requested and unbuilt and transaction.report.counts[MISALIGNED_BUCKETS]:
            raise InputError(
                f"{', '.join(unbuilt)} bars cannot be made: the stored bars straddle their boundaries"
            )

    with open_writer(lake, clock) as writer:
        action = f"aggregate {' '.join(target.name for target in targets)}"
        return writer.commit(action, build_bars, backdate=True)


def configure(
    lake: Location,
    *,
    enable: OneOrMore = None,
    disable: OneOrMore = None,
    thresholds: Mapping[str, float | str] | None = None,
    clock: Clock = time.time_ns,
) -> Report:
    """Enable or disable checks, set the fields of `Thresholds`, and rebuild the flags of the stored bars."""
    enabled, disabled = as_tuple(enable) or (), as_tuple(disable) or ()

    def update_checks(transaction: Transaction) -> None:
        settings = transaction.settings
        for name in disabled:
            if name not in settings.checks:
                raise InputError(f"the check {name!r} is not on{format_hint(name, settings.checks)}")
        checks = dict.fromkeys([*settings.checks, *enabled])
        settings.checks = [name for name in checks if name not in disabled]
        if "downtime" in settings.checks and "gap" not in settings.checks:
            raise InputError("the check 'downtime' needs 'gap': turn both off, or neither")
        settings.thresholds = _update_thresholds(settings.thresholds, dict(thresholds or {}))
        resolve_rules(settings)
        if settings != transaction.base.state.settings:
            _remove_flags(transaction, disabled)
            for partition in list_source_partitions(transaction):
                transaction.mark_changed(partition, transaction.get_series_spans(partition))

    with open_writer(lake, clock) as writer:
        return writer.commit("configure checks", update_checks, backdate=True)


def _update_thresholds(current: Thresholds, changes: dict[str, float | str]) -> Thresholds:
    for name in changes.keys() - Thresholds.__struct_fields__:
        raise InputError(f"unknown threshold {name!r}{format_hint(name, Thresholds.__struct_fields__)}")
    try:
        thresholds = msgspec.convert(msgspec.structs.asdict(current) | changes, Thresholds, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"bad threshold: {error}") from None
    ranges = {
        "downtime_share": (0, 1),
        "min_returns": (0, thresholds.window),
        "stale_bars": (1, MAX_WINDOW_BARS),
    }
    for name, value in msgspec.structs.asdict(thresholds).items():
        low, high = ranges.get(name, (0, MAX_WINDOW_BARS))
        if not low < value <= high:
            raise InputError(f"the threshold {name} must be above {low} and at most {high:,}, not {value}")
    return thresholds


def _remove_flags(transaction: Transaction, checks: Collection[str]) -> None:
    def is_removed(flags: Rows) -> Mask:
        return flags.map_strings("check", checks.__contains__, np.bool_)

    for partition in transaction.partitions:
        if partition.kind is FLAG and checks:
            spans = transaction.get_series_spans(partition)
            transaction.remove_where(partition, spans, StorageClass.BACKFILLED, is_removed)
