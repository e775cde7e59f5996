"""Import paths that the manual and the examples of release 0.2.0 show. Do not update them after a rename."""

from importlib import import_module
from pkgutil import resolve_name

import pytest

DOCUMENTED_NAMES = {
    "ingest": "LookAheadError Recorder aggregate append archive_memo assert_no_lookahead configure "
    "import_files record register_check universe upkeep",
    "ingest.backfill": "Series backfill",
    "ingest.pipeline": "run_pipeline",
    "ingest.sources.ccxt": "live_feed series",
    "ingest.sources.edgar": "fundamentals",
    "ingest.sources.polygon": "backfill_flat_files",
    "ingest.undo": "undo",
    "ingest.upkeep": "compact prune tag vacuum",
    "replay": "Bar CaughtUp CorporateAction Cursor Event Flag Fundamental Funding InputError Instrument LIVE "
    "Lake Membership OperatorError OptionAdjustment Quiet Status Stream Timer Trade at every publish "
    "session_close session_open",
    "replay.backtest": "Orders backtest",
    "replay.lake.verify": "verify",
    "replay.live.kafka": "Topic",
    "replay.live.kafka.faststream": "Decoder",
    "replay.options": "occ_terms parse_occ",
    "replay.stream.diff": "diff",
    "replay.times": "to_text",
}
DOCUMENTED_METHODS = {
    "ingest:Recorder": "record seal",
    "ingest.backfill:Series": "fetch",
    "replay:Cursor": "load save",
    "replay:Lake": "chain gaps history instrument latest memo read resume sql stats stream universe versions",
    "replay:Stream": "batches closes collect cursor digest explain instants now read regular_hours select "
    "sql transform where with_columns",
    "replay.backtest:Orders": "backtest frame place rebalance",
    "replay.live.kafka:Topic": "resume stream",
}


@pytest.mark.parametrize("module_name", DOCUMENTED_NAMES)
def test_documented_name_is_importable(module_name):
    module = import_module(module_name)
    assert [name for name in DOCUMENTED_NAMES[module_name].split() if not hasattr(module, name)] == []


@pytest.mark.parametrize("class_path", DOCUMENTED_METHODS)
def test_documented_method_exists(class_path):
    documented_class = resolve_name(class_path)
    assert [
        name for name in DOCUMENTED_METHODS[class_path].split() if not hasattr(documented_class, name)
    ] == []
