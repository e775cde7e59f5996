"""Unusual paths, names, times and terminals in the commands."""

import os
import pty
import shlex
import signal
import subprocess
import sys
import time
import tty
from contextlib import redirect_stdout, suppress
from importlib import metadata

import polars as pl
import pytest

import ingest
import replay
from replay.kinds import KINDS
from tests.support.helpers import import_main, make_bars

EVENTS = {
    "instrument": {"state": "listed", "type": "stock"},
    "status": {"state": "halted"},
    "corporate_action": {"action": "split", "ratio": 2.0},
    "option_adjustment": {"memo": "1", "multiplier": 150.0},
    "fundamental": {"metric": "revenue", "unit": "USD", "value": 1.0, "period_start": "2023-01-01"},
    "trade": {"trade_id": "1", "price": 1.0, "size": 2.0, "side": "buy"},
    "bar": {"timeframe": "1h", "open": 1.0, "high": 1.0, "low": 1.0, "close": 1.0},
    "funding": {"rate": 0.01},
    "flag": {"timeframe": "1h", "check": "mine"},
    "universe": {"universe": "top", "member": True},
}


def make_event(kind, **fields):
    times = {"ts": "2024-01-02", "available_at": "2024-01-03"}
    return pl.DataFrame([{"instrument": "SIM:A", **times, **EVENTS[kind], **fields}])


@pytest.mark.parametrize("kind", EVENTS)
def test_diff_prints_every_field_of_every_kind(cli, lake, tmp_path, kind):
    ingest.append(lake, kind, make_event(kind), source="left")
    ingest.append(tmp_path / "other", kind, make_event(kind), source="right")
    fields = ["trade_side" if name == "side" else name for name in KINDS[kind].fields]
    for format in ("table", "csv", "parquet", "digest", "jsonl"):
        result = cli("replay", "diff", lake, tmp_path / "other", "--format", format)
        assert (result.status, result.err) == (1, "the streams differ after 0 equal events\n")
    assert [list(row) for row in result.rows] == [["side", "kind", *fields]] * 2
    assert [row["source"] for row in result.rows] == ["left", "right"]


def test_diff_of_a_trade_and_a_bar_keeps_both_sides(cli, lake, tmp_path):
    ingest.append(lake, "trade", make_event("trade"))
    ingest.append(tmp_path / "other", "bar", make_event("bar"))
    rows = cli("replay", "diff", lake, tmp_path / "other").rows
    assert [(row["side"], row["trade_side"], row["close"]) for row in rows] == [
        (str(lake), "buy", None),
        (str(tmp_path / "other"), None, 1),
    ]


@pytest.mark.parametrize("name", ["a#b?c", "[a]*%20 é@'{b}\\"])
def test_commands_work_with_special_characters_in_the_lake_path(cli, tmp_path, name):
    lake = tmp_path / "parent" / name
    for index in range(11):
        ingest.append(lake, "bar", make_bars([1, 2], timeframe="1d", instrument=f"SIM:{index}"))
    pipeline = f"pipeline --data-type stocks_daily --skip-ingest --from 2024-01-01 --out {tmp_path}/out --to"
    ingest.append(lake, "bar", make_bars([1, 2, 3], "2024-01-02T05:00", "1d", "US:A"))
    writes = [f"{pipeline} 2024-01-04", f"{pipeline} 2024-01-05", "undo 10", "tag mine", "compact", "vacuum"]
    for command in writes:
        result = cli("ingest", *command.split(), "--lake", lake)
        assert result.status == 0, result.err

    actions = [row["action"] for row in cli("replay", "versions", "--lake", lake).rows]
    assert actions[:13] == ["append bar"] * 12 + ["undo 10"]
    count = cli("replay", "sql", "select count(*) as n from bar", "--as-of", "now", "--lake", lake)
    assert count.rows == [{"n": 23}]
    assert cli("replay", "verify", "--lake", lake).status == 0
    assert cli("replay", "diff", f"{lake}@mine", lake).status == 0
    assert list(lake.parent.iterdir()) == [lake]
    assert list((lake / "_delta_log").glob("*.checkpoint.parquet"))


@pytest.mark.parametrize("name", ["a\nb", "a\udcffb"])
def test_a_path_that_delta_cannot_open_is_refused_before_any_write(tmp_path, name):
    with pytest.raises(replay.InputError, match="control character or is not UTF-8"):
        ingest.append(tmp_path / name, "bar", make_bars([1]))
    assert list(tmp_path.iterdir()) == []


INTERRUPTED_SQL = """
import sys
from replay.cli import main
options = ["--as-of", "now", "--lake", sys.argv[1]]
main(["sql", "select 1", *options])
sys.exit(main(["sql", sys.argv[2], *options]))
"""


@pytest.mark.parametrize(
    "query",
    [
        "select sum(hash(close + range)) from bar, range(1000000000000)",
        "pivot (select hash(range) % 2 as k from range(1000000000000)) on k using count(*)",
    ],
)
def test_sigint_stops_a_running_query(lake, query):
    ingest.append(lake, "bar", make_bars([1, 2]))
    command = [sys.executable, "-c", INTERRUPTED_SQL, lake, query]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            time.sleep(0.5)  # Lets the second query start.
            process.send_signal(signal.SIGINT)
            assert (process.wait(timeout=60), process.stderr.read()) == (130, b"")
        finally:
            process.kill()


def run_on_terminal(*arguments):
    controller, terminal = pty.openpty()
    tty.setraw(terminal)
    # The output fits in the terminal's buffer.
    with os.fdopen(terminal, "w", encoding="utf-8") as stdout, redirect_stdout(stdout):
        assert import_main("replay")(list(map(str, arguments))) == 0
    output = b""
    # Linux reports the closed terminal as EIO.
    with os.fdopen(controller, "rb", 0) as screen, suppress(OSError):
        while chunk := screen.read(4096):
            output += chunk
    return output.decode()


@pytest.mark.parametrize("format", ["table", "csv", "jsonl"])
def test_no_format_sends_control_characters_to_a_terminal(lake, cli, format):
    ingest.append(lake, "trade", make_event("trade", conditions="é\u202e"))
    query = "select 'é' || chr(27) || chr(155) || chr(127) || chr(13) || '[2J' as \"a\x9b\""
    for command in (["sql", query, "--as-of", "now"], ["--from", "2024-01-01", "--to", "now"]):
        arguments = [*command, "--format", format, "--lake", lake]
        output = run_on_terminal(*arguments)
        assert "é" in output
        assert output.replace("\n", "").isprintable()
    assert format == "table" or "é\u202e" in cli("replay", *arguments).out


def test_a_memo_is_sanitized_only_on_a_terminal(lake, tmp_path, cli):
    (tmp_path / "memo.txt").write_text("3 for 2\x1b[2J\n")
    options = ["--instrument", "SIM:A", "--memo", 5, "--effective", "2024-01-03", "--lake", lake]
    assert cli("ingest", "memo", tmp_path / "memo.txt", *options).status == 0
    memo_hash = replay.Lake(lake).read("option_adjustment", as_of="now")["memo_hash"].item()
    assert run_on_terminal("memo", memo_hash, "--lake", lake) == "3 for 2\ufffd[2J\n"
    assert cli("replay", "memo", memo_hash, "--lake", lake).out == "3 for 2\x1b[2J\n"


@pytest.mark.parametrize("command", ["replay", "ingest"])
def test_version_without_a_value_prints_the_release(cli, command):
    assert cli(command, "--version") == (0, f"pit-replay {metadata.version('pit-replay')}\n".encode(), "")


def test_commands_accept_times_near_1970(cli, lake, tmp_path):
    ingest.append(
        lake,
        "bar",
        make_bars([1, 2, 3, 4], timeframe="1d").with_columns(
            ts=pl.Series(["1969-12-31", "1970-01-01", "1970-01-02", "1970-01-03"])
        ),
    )

    def run(command, line):
        result = cli(command, *shlex.split(line), "--lake", lake)
        assert result.status == 0, result.err
        return result

    window, as_of = "--from 1969-12-30 --to 1970-01-03", "--as-of 1970-01-03"
    assert [row["close"] for row in run("replay", "--from 1970-01-02 --to 1970-01-03").rows] == [3]
    rows = run("replay", f"read bar {as_of} --start 1969-12-31 --end 1970-01-02").rows
    assert [row["close"] for row in rows] == [1, 2]
    assert run("replay", f"sql 'select max(close) as x from bar' {as_of}").rows == [{"x": 3}]
    assert run("replay", f"gaps {as_of} --start 1970-01-02").rows == []
    assert run("replay", f"stats {as_of}").rows
    run("replay", f"diff 0 {window}")
    (tmp_path / "orders.csv").write_text("time,instrument,quantity\n1970-01-01T12:00:00Z,SIM:A,1\n")
    run("replay", f"backtest {tmp_path}/orders.csv {window} --out {tmp_path}/out")
    run("ingest", "prune --kind bar --before 1970-01-02 --yes")
    assert [row["close"] for row in run("replay", "read bar --as-of now").rows] == [3, 4]
    assert "looks like seconds" in cli("replay", "--from", 1704067200, "--to", "now", "--lake", lake).err


def test_diff_selects_a_stored_name_with_a_wildcard_literally(cli, lake):
    ingest.append(lake, "bar", make_bars([1], instrument="SIM:A*"))
    ingest.append(lake, "bar", make_bars([2], instrument="SIM:AB"))
    assert cli("replay", "diff", 0, "--instrument", "SIM:A*", "--lake", lake).status == 0
    assert cli("replay", "diff", 0, "--instrument", "SIM:*", "--lake", lake).status == 1
