"""`ingest demo`."""

import shlex
import sys
from pathlib import Path
from shutil import which

import polars as pl

from ingest.cli import demo_strategy
from ingest.commit.imports import store_batches
from ingest.delivery import Options
from ingest.sources import simulated
from replay.api import Lake
from replay.cli.app import DEFAULT_LAKE, FormatOption, LakeOption
from replay.cli.output import write_events
from replay.cli.tables import wrap_lines
from replay.errors import InputError
from replay.lake.log import DeltaLog
from replay.lake.storage import Storage
from replay.runs.directory import RunDirectory
from replay.runs.paper import RunRequest, execute_run
from replay.runs.strategies import StrategyFile

WINDOW = "2024-01-02T07:57:00Z", "2024-01-02T08:07:00Z"
STRATEGY_WINDOW = "2024-01-01", "2024-01-04"

EXPLANATION = """
What happened, in the order in which a strategy would have learnt it:
  07:59     SIM:BTC's 07:58 bar closes 10% down on almost no volume. It is
            flagged as an outlier at once.
  08:00:20  A story dated 08:00 arrives. sim_news is a user-defined kind.
  08:01     The bad_print flag comes late: it takes later bars to tell a bad
            print from a crash.
  08:02:30  SIM:ACME announces tomorrow's split. No strategy knew of it before.
  08:05     The funding that settled at 08:00 is published.
  08:06:20  The vendor corrects the bar in a new event. Its flags are retracted.

Try next:
  {bin}replay read bar --instrument SIM:BTC --start 2024-01-02T07:58 \\
      --end 2024-01-02T07:59 --as-of 2024-01-02T08:05{lake}
  {bin}replay read bar --instrument SIM:BTC --start 2024-01-02T07:58 \\
      --end 2024-01-02T07:59 --as-of now{lake}
  {bin}replay --from 2024-01-01 --to 2024-01-04 --format digest{lake}
  {bin}replay sql "select instrument, max(high) from bar group by 1" \\
      --as-of 2024-01-02{lake}
  {bin}ingest aggregate --timeframe 1h{lake}

A short strategy then traded the three days: {fills} fills, profit {profit:,.2f}.
Its report is {report}"""


def demo(*, format: FormatOption = "table", lake: LakeOption = DEFAULT_LAKE) -> None:
    """Build a small lake from a simulated market, replay ten minutes of it, and run a strategy on it."""
    if not simulated.has_history(latest := DeltaLog(Storage(lake)).load_latest()):
        if latest.files:
            raise InputError(f"{lake} holds other data, so the demo leaves it alone: give --lake demo-lake")
        history = simulated.generate_history(simulated.define_news_kind(lake))
        report = store_batches(lake, history, Options(calendar="24/7"), "demo", simulated.mark_simulated)
        print(*wrap_lines(pl.Series([f"Built {lake} from a SIMULATED market ({report})."])), file=sys.stderr)
    print(f"Simulated events after {WINDOW[0]}, up to {WINDOW[1]}:\n", file=sys.stderr)
    stream = Lake(lake).stream(*WINDOW)
    write_events(stream.batches(), stream.kinds, format)
    needs_path = sys.argv[0].endswith("/ingest") and not which("replay")
    directory = sys.argv[0].removesuffix("ingest") if needs_path else ""
    lake_flag = f" --lake {shlex.quote(lake)}"
    values = _run_strategy(lake) | {"bin": directory, "lake": lake_flag}
    print(EXPLANATION.format_map(values), file=sys.stderr)


def _run_strategy(lake: str) -> dict[str, object]:
    """Return the summary of the demo's strategy, and the path of its `report`, which is beside the lake."""
    request = RunRequest(
        strategy=StrategyFile.load(f"{demo_strategy.__file__}:trade_trend"),
        open_stream=lambda: Lake(lake).stream(*STRATEGY_WINDOW, kinds="bar", timeframes="1m"),
        broker_options={"cash": 100_000, "fee_bps": 2},
    )
    lake_directory = Storage(lake).directory or Path("demo")
    output_directory = Path(f"{lake_directory.resolve()}-run")
    result = execute_run(request, RunDirectory(output_directory), print)
    return result.summary | {"report": output_directory / "report.html"}
