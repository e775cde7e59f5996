"""Runs the stages in order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime
from functools import partial
from pathlib import Path

import polars as pl
import rich.progress
from filelock import FileLock
from rich.console import Console

from ingest.backfill import BackfillConfig, BackfillResult
from ingest.pipeline.bar_source import BarSource
from ingest.pipeline.checkpoint import Checkpoint
from ingest.pipeline.features import FeatureSet
from ingest.pipeline.gold import GoldStage
from ingest.pipeline.qlib import QlibDataset
from ingest.pipeline.silver import SilverStage
from ingest.sources.polygon import REQUESTS_PER_SECOND, Bucket, backfill_flat_files
from replay.api import Lake
from replay.errors import InputError, format_hint
from replay.kinds import ACTION, PartitionKey
from replay.lake.storage import Location, Storage
from replay.times import DurationLike

DATA_TYPES = {
    "stocks_daily": ("1d", False),
    "stocks_minute": ("1m", False),
    "options_daily": ("1d", True),
    "options_minute": ("1m", True),
}
"""By data type: its timeframe, and whether it contains options."""

_DEFAULT_DIRECTORY = "_research"
_EPOCH = date(1970, 1, 1)


@dataclass
class PipelineReport:
    """The result of each stage, or None if it was skipped."""

    silver: Path
    gold: Path
    ingested: BackfillResult | None = None
    enriched_days: int | None = None
    converted_series: int | None = None
    lacks_actions: bool = False
    """Flat files hold no splits or dividends, and the lake has none from elsewhere."""
    split_errors: Sequence[str] = ()
    """A message for each split that the bars do not show. Qlib prices from its ex-date on are NaN."""

    def __str__(self) -> str:
        lines = [] if self.ingested is None else [f"bronze: {self.ingested}"]
        for stage, count, unit, directory in (
            ("silver", self.enriched_days, "day", self.silver),
            ("gold", self.converted_series, "symbol", self.gold),
        ):
            if count is not None:
                done = f"wrote {count:,} {unit}{'s' * (count != 1)}" if count else "nothing to do"
                lines.append(f"{stage}: {done} in {directory}")
        if self.lacks_actions:
            lines.append("the lake has no splits or dividends to allow for: see `ingest polygon splits`")
        lines += [f"null features and NaN Qlib prices after a split: {error}" for error in self.split_errors]
        return "\n".join(lines)


def run_pipeline(
    lake: Location,
    data_type: str,
    first_day: date | str,
    last_day: date | str,
    *,
    out: Location | None = None,
    features: Mapping[str, pl.Expr] | None = None,
    skip_ingest: bool = False,
    skip_enrich: bool = False,
    skip_convert: bool = False,
    bucket: Bucket | None = None,
    overlap: DurationLike = "0",
    show_progress: bool = False,
) -> PipelineReport:
    """Convert the days from `first_day` to `last_day`, both included, from Polygon's flat files to Qlib.

    Earlier days that changes to the lake have made stale are recomputed too. `features` adds Polars
    expressions over one company's bars. `out` is a local directory, by default `_research` in the lake.
    """
    if data_type not in DATA_TYPES:
        hint = format_hint(str(data_type), DATA_TYPES)
        raise InputError(f"unknown data type {data_type!r} (they are {', '.join(DATA_TYPES)}){hint}")
    first, last = _parse_date(first_day, "--from"), _parse_date(last_day, "--to")
    if first > last:
        raise InputError(f"the range is reversed: it starts on {first} and ends on {last}")
    timeframe, is_options = DATA_TYPES[data_type]
    feature_set = FeatureSet.from_expressions(timeframe != "1d", is_options, features or {})
    directory = _resolve_output_directory(lake, out)
    report = PipelineReport(directory / "silver" / data_type, directory / "gold" / data_type)

    checkpoint_path = directory / "_progress" / f"{data_type}.msgpack"
    for stage in (report.silver, report.gold):
        if not checkpoint_path.exists() and any(stage.glob("*")):
            raise InputError(
                f"{stage} holds files that no run is known to have written: give another --out, or delete it"
            )

    if not skip_ingest:
        config = BackfillConfig(rate=REQUESTS_PER_SECOND, overlap=overlap, progress=show_progress)
        last, landing = min(last, date(2200, 1, 1)), directory / "landing"
        report.ingested = backfill_flat_files(
            lake, data_type, first, last, bucket=bucket, landing=landing, config=config
        )
        if not Storage(lake).has_table():
            return report
    if skip_enrich and skip_convert:
        return report

    with FileLock(checkpoint_path.with_suffix(".lock")):
        source = BarSource(Lake(lake).get_snapshot(), timeframe, is_options)
        if skip_ingest and source.series.is_empty() and not checkpoint_path.exists():
            hint = "; `ingest aggregate` constructs them from finer ones" * (not is_options)
            raise InputError(f"the lake has no {timeframe} bars for {data_type}{hint}")
        lake_id = source.snapshot.latest.state.lake_id
        checkpoint = Checkpoint.from_file(checkpoint_path) or Checkpoint(lake_id, "")
        if checkpoint.lake_id != lake_id:
            raise InputError(f"{directory} was made from another lake: give another --out, or delete it")
        save = partial(checkpoint.save_to, checkpoint_path)
        if not checkpoint_path.exists():
            save()
        has_actions = PartitionKey(ACTION) in source.snapshot.partitions
        report.lacks_actions = not (skip_ingest or is_options or has_actions)
        report.split_errors = source.missing_steps["error"].to_list()
        if not skip_enrich:
            if checkpoint.feature_fingerprint != feature_set.fingerprint:
                checkpoint.stale_days, checkpoint.warmup, checkpoint.export = set(checkpoint.days), None, None
                checkpoint.feature_fingerprint = feature_set.fingerprint
            days = range((first - _EPOCH).days, (last - _EPOCH).days + 1)
            silver = SilverStage(source, feature_set, report.silver, checkpoint, save)
            with _show_progress_bar("silver", show_progress) as advance:
                report.enriched_days = silver.run(days, advance)
            save()
        if not skip_convert:
            if skip_enrich and (checkpoint.stale_days or not checkpoint.days):
                raise InputError(f"{report.silver} is missing or unfinished: run without --skip-enrich first")
            dataset = QlibDataset(report.gold, feature_set.is_intraday)
            with _show_progress_bar("gold", show_progress) as advance:
                gold = GoldStage(source, report.silver, dataset, checkpoint, save, advance)
                report.converted_series = gold.run()
            save()
    return report


def _parse_date(value: date | str, option_name: str) -> date:
    if isinstance(value, date) and not isinstance(value, datetime):
        return value
    if str(value).lower() == "now":
        return datetime.now().astimezone().date()
    try:
        return date.fromisoformat(str(value))
    except ValueError:
        raise InputError(f'{option_name} {value!r} is not a date such as 2024-01-31, or "now"') from None


def _resolve_output_directory(lake: Location, out: Location | None) -> Path:
    if out is not None and "://" not in str(out):
        return Path(out).expanduser()
    local = Storage(lake).directory
    if out is not None or local is None:
        raise InputError("the pipeline writes to a local directory: give one with --out")
    return local / _DEFAULT_DIRECTORY


@contextmanager
def _show_progress_bar(stage: str, is_enabled: bool) -> Iterator[Callable[[int, int], None]]:
    console = Console(stderr=True)
    is_shown = is_enabled and console.is_terminal
    with rich.progress.Progress(console=console, transient=True, disable=not is_shown) as bars:
        task = bars.add_task(stage, total=None)
        yield lambda days, total: bars.update(task, advance=days, total=total)
