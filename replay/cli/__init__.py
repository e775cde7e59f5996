"""The `replay` command."""

from collections.abc import Sequence

from replay.cli.app import make_app, run_app
from replay.cli.stream import stream

COMMANDS = {
    "read": ("replay.cli.reads:read", "Show the facts of one kind as they were known at a time."),
    "read-book": ("replay.cli.reads:read_book", "Show an order book as it was known at a time."),
    "join": ("replay.cli.join:join", "Add to each row of a file the latest fact known at its time."),
    "sql": ("replay.cli.reads:sql", "Query what was known at a time."),
    "gaps": ("replay.cli.reads:gaps", "List the ranges of missing bars."),
    "stats": ("replay.cli.reads:stats", "Summarise what was known at a time."),
    "chain": ("replay.cli.reads:chain", "Show the options on an underlying as they stood at a time."),
    "versions": ("replay.cli.maintenance:versions", "List the lake's versions."),
    "memo": ("replay.cli.maintenance:memo", "Print an archived OCC memo."),
    "publish": ("replay.cli.kafka:publish", "Put the stream on a Kafka topic."),
    "tap": ("replay.cli.kafka:tap", "Watch a topic or a lake live."),
    "backtest": ("replay.cli.backtest:backtest", "Fill a file of orders against the stream."),
    "run": ("replay.cli.runs:run", "Run a strategy on history, or on paper."),
    "verify-run": ("replay.cli.runs:verify_run", "Check that a run's orders and fills reproduce."),
    "sweep": ("replay.cli.runs:sweep", "Run a strategy for each combination of parameters."),
    "serve": ("replay.cli.serve:serve", "Serve a read-only page about the lake."),
    "verify": ("replay.cli.maintenance:verify", "Find missing, truncated or altered files."),
    "diff": ("replay.cli.maintenance:diff", "Show the first event in which two versions or lakes differ."),
}


def main(argv: Sequence[str] | None = None) -> int:
    app = make_app("replay", "Replay market events in the order in which they became known.", COMMANDS)
    app.default(stream)
    return run_app(app, argv)
