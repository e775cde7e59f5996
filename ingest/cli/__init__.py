"""The `ingest` command."""

from collections.abc import Sequence

from replay.cli.app import make_app, run_app

COMMANDS = {
    "demo": ("ingest.cli.demo:demo", "Build a small simulated lake and replay ten minutes of it."),
    "files": ("ingest.cli.files:files", "Import CSV, JSON Lines or Parquet files."),
    "define-kind": ("ingest.cli.define_kind:define_kind", "Define a kind of your own."),
    "aggregate": ("ingest.cli.settings:aggregate", "Construct longer bars, now and after every ingest."),
    "checks": ("ingest.cli.settings:checks", "Show or change the quality checks."),
    "live": ("ingest.cli.live:live", "Record live feeds."),
    "compact": ("ingest.cli.maintenance:compact", "Merge small and overlapping files."),
    "tag": ("ingest.cli.maintenance:tag", "Name a version."),
    "vacuum": ("ingest.cli.maintenance:vacuum", "Delete the files that only old versions need."),
    "prune": ("ingest.cli.maintenance:prune", "Remove old events."),
    "backup": ("ingest.cli.maintenance:backup", "Copy the lake, even while it is recorded."),
    "ccxt": ("ingest.cli.ccxt:ccxt", "Backfill from an exchange's API."),
    "binance": ("ingest.cli.vendors:binance", "Backfill from Binance's public archive."),
    "polygon": ("ingest.cli.vendors:polygon", "Backfill from Polygon (Massive)."),
    "undo": ("ingest.cli.undo:undo", "Revert an import."),
    "sec": ("ingest.cli.sec:sec", "Fetch companies' filed figures from the SEC."),
    "universe": ("ingest.cli.universe:universe", "Keep a universe of the most liquid instruments."),
    "memo": ("ingest.cli.memo:memo", "Archive an OCC memo and link its adjustment."),
    "pipeline": ("ingest.cli.pipeline:pipeline", "Run vendor files through to features and a Qlib dataset."),
}


def main(argv: Sequence[str] | None = None) -> int:
    description = "Store market data, each event with the time at which it became available."
    return run_app(make_app("ingest", description, COMMANDS), argv)
