"""`replay run` and `replay verify-run`, in this process. A following run ends at its --to or by a signal."""

import json
import time
from pathlib import Path

import polars as pl
import pytest
from filelock import FileLock

import ingest
import replay
from replay.backtest.output import OUTPUT_FILES
from replay.cli.stream import StreamOptions
from tests.replay.runs.conftest import STRATEGY
from tests.support.helpers import make_bars

EXAMPLES = Path(__file__).parents[3] / "examples"
WINDOW = "--from", "2024-01-01", "--to", "2024-01-02"
PAPER = "--from", "2024-01-01", "--follow"
STOPS_WHEN_CAUGHT_UP = """
import signal
import replay

TIMERS = [replay.at("2024-01-01T03:00")]

{prefix}def trade(broker, size=1):
    try:
        {prefix}for event in broker:
            if event.kind == "timer" or (event.kind == "bar" and event.close < {limit}):
                broker.submit_order("SIM:A", size)
            elif event.kind == "caught_up":
                broker.submit_order("SIM:A", 5, limit_price=1)
                signal.raise_signal(signal.{signal})
    finally:
        broker.submit_order("SIM:A", -77)
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(cli, bars, out):
    return lambda target, *flags: cli("replay", "run", target, "--lake", bars, "--out", out, *flags)


@pytest.fixture
def write_paper_strategy(write_strategy):
    def write_file(prefix="", limit=100, signal="SIGTERM"):
        return write_strategy(STOPS_WHEN_CAUGHT_UP.format(prefix=prefix, limit=limit, signal=signal))

    return write_file


def read_fills(directory):
    return pl.read_csv(directory / "fills.csv").select("quantity", "price").rows()


def read_log(directory):
    return [json.loads(line) for line in (directory / "order_log.jsonl").read_text().splitlines()]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_a_history_run_writes_its_results_and_replaces_an_earlier_one(run, cli, bars, out, write_strategy):
    result = run(target := write_strategy(), *WINDOW, "--param", "size=2", "--fee-per-order", "1")
    assert (result.status, result.rows[0]["profit"]) == (0, 2 * 2 + 2 * 1 - 2)
    assert (read_fills(out), set(OUTPUT_FILES) <= set(read_files(out))) == ([(2, 101), (2, 102)], True)
    assert "confirmed: 6 events" in cli("replay", "--cursor", out / "cursor.json", "--lake", bars).err
    assert run(target, *WINDOW, "--param", "size=30", "--max-volume-fraction", "none").status == 0
    assert read_fills(out) == [(30, 101), (30, 102)]
    verification = cli("replay", "verify-run", out)
    assert (verification.status, "all 4 logged" in verification.err) == (0, True)


@pytest.fixture
def run_backtest(cli, bars, out, tmp_path):
    (orders := tmp_path / "orders.csv").write_text("time,instrument,quantity\n2024-01-01T00:30Z,SIM:A,7\n")
    return lambda: cli("replay", "backtest", orders, "--lake", bars, "--out", out, *WINDOW)


@pytest.mark.parametrize("has_result", [False, True])
def test_no_writer_overwrites_a_file_of_the_user(run, run_backtest, bars, out, write_strategy, has_result):
    out.mkdir()
    result = replay.SimulatedBroker(replay.Lake(bars).stream("2024-01-01", "2024-01-02")).get_result()
    target = write_strategy()
    if has_result:
        assert run(target, *WINDOW).status == 0
    for name in reversed(OUTPUT_FILES):
        (out / name).write_bytes(b"time,instrument\n\xff")
        expected = read_files(out)
        for outcome in (run(target, *WINDOW), run_backtest()):
            assert (outcome.status, f"{name} is not from an earlier result" in outcome.err) == (1, True)
        with pytest.raises(replay.InputError, match=f"{name} is not from an earlier result"):
            result.write(out)
        assert read_files(out) == expected


def test_each_writer_replaces_an_earlier_result_even_if_incomplete(run, run_backtest, out, write_strategy):
    assert [run_backtest().status, run_backtest().status, run(write_strategy(), *WINDOW).status] == [0, 0, 0]
    assert read_fills(out) == [(1, 101), (1, 102)]
    (out / "report.html").unlink()
    assert (run_backtest().status, read_fills(out)[0][0]) == (0, 7)


def test_a_backtest_removes_the_run_whose_result_it_replaces(run, run_backtest, cli, out, write_strategy):
    assert (run(write_strategy(), *WINDOW).status, run_backtest().status) == (0, 0)
    assert "has no run.json" in cli("replay", "verify-run", out).err
    (out / "run.json").write_text('{"owner": "user"}')
    assert (run_backtest().status, (out / "run.json").exists()) == (0, True)


def test_a_backtest_does_not_replace_a_paper_run(run, run_backtest, out, write_paper_strategy):
    assert run(write_paper_strategy(), *PAPER).status == 0
    expected = read_files(out)
    assert ("holds a paper run" in run_backtest().err, read_files(out)) == (True, expected)


def test_result_write_replaces_a_history_run_but_no_paper_run(
    run, cli, bars, out, write_strategy, write_paper_strategy
):
    result = replay.SimulatedBroker(replay.Lake(bars).stream("2024-01-01", "2024-01-02")).get_result()
    assert run(write_strategy(), *WINDOW).status == 0
    result.write(out)
    assert set(read_files(out)) - {".lock"} == set(OUTPUT_FILES)
    assert run(write_paper_strategy(), *PAPER).status == 0
    expected = read_files(out)
    with pytest.raises(replay.InputError, match="holds a paper run"):
        result.write(out)
    assert read_files(out) == expected


def test_a_result_of_0_2_0_is_replaced(run, run_backtest, out, write_strategy):
    files = {
        "fills.csv": "order_time,instrument,quantity,fill_time,price,fee,origin\n",
        "unfilled.csv": "order_time,instrument,quantity,weight,origin,reason\n",
        "equity.csv": "time,cash,positions,equity,drawdown\n",
        "report.html": """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Backtest</title><style></style></head><body>""",
    }
    out.mkdir()
    for write_result in (run_backtest, lambda: run(write_strategy(), *WINDOW)):
        for name, text in files.items():
            (out / name).write_text(text)
        assert (write_result().status, len(read_fills(out)) > 0) == (0, True)


@pytest.mark.parametrize("flags", [WINDOW, PAPER])
def test_a_failed_run_leaves_the_earlier_one_unchanged(run, cli, out, write_strategy, flags):
    assert run(target := write_strategy(), *WINDOW).status == 0
    expected = read_files(out)
    assert run(target, *flags, "--param", "size=0").status == 1
    assert read_files(out) == expected
    assert cli("replay", "verify-run", out).status == 0


def test_a_paper_run_replaces_a_backtest(run, run_backtest, out, write_paper_strategy):
    assert (run_backtest().status, run(target := write_paper_strategy(), *PAPER).status) == (0, 0)
    assert set(dict(read_fills(out))) == {1}
    assert sum(record["kind"] == "fill" for record in read_log(out)) == len(read_fills(out))
    assert "other arguments" in run(target, *WINDOW).err


@pytest.mark.parametrize(
    ("flags", "point_count"),
    [
        (WINDOW, 1441),
        (("--from=1970-01-02", "--to=1970-01-03"), 1441),
        ((*WINDOW, "--every=12h"), 3),
        (("--from=2023-12-01", "--to=2024-01-02"), 769),
    ],
)
def test_the_default_equity_interval_fits_the_window(run, out, write_strategy, flags, point_count):
    assert run(write_strategy(), *flags).status == 0
    assert len(pl.read_csv(out / "equity.csv")) == point_count


def test_a_paper_run_that_stored_no_flag_for_its_equity_interval_resumes(run, out, write_strategy):
    """Runs were stored so while `--every 1d` was the default."""
    arguments = write_strategy(), *WINDOW, "--follow"
    assert run(*arguments, "--every=1d").status == 0
    manifest = json.loads((out / "run.json").read_text())
    del manifest["flags"]["--every"]
    (out / "run.json").write_text(json.dumps(manifest))
    assert [run(*arguments, *flags).status for flags in (["--every=1d"], [])] == [0, 0]
    assert "--every was 1d and is now 1h" in run(*arguments, "--every=1h").err


def test_the_report_names_the_strategy(run, out, write_strategy, write_paper_strategy):
    run(write_strategy(), *WINDOW, "--param=label=<b>")
    assert "<h1>Backtest of trade (label=&lt;b&gt;)</h1>" in (out / "report.html").read_text()
    run(write_paper_strategy(), *PAPER)
    assert "<h1>Paper run of trade</h1>" in (out / "report.html").read_text()


def test_a_run_on_a_topic_alone_names_verify_run(cli, bars, topic, out, write_strategy):
    replay.publish(replay.Lake(bars).stream("2023-01-01", "2024-02-01"), topic.url)
    messages = cli("replay", "run", write_strategy(), *WINDOW, "--kafka", topic.url, "--out", out).err
    assert f"`replay verify-run {out}` reproduces it" in messages


def test_a_paper_run_names_verify_run_and_no_version(run, out, write_paper_strategy):
    messages = run(write_paper_strategy(), *PAPER).err
    assert (f"`replay verify-run {out}` reproduces it" in messages, "--version" in messages) == (True, False)


def test_verify_refuses_a_history_run_that_failed(run, cli, out, write_strategy):
    assert run(write_strategy(), *WINDOW, "--param", "size=0").status == 1
    verification = cli("replay", "verify-run", out)
    assert (verification.status, "has not finished" in verification.err) == (1, True)


def test_annotated_numbers_take_python_syntax(run, write_strategy):
    target = write_strategy("""
        def trade(broker, a: float, b: int, c: float | None, d: float, e: int):
            raise ValueError(repr([a, b, c, d, e]))
    """)
    texts = "a=.5", "b=1_000", "c=None", "d=inf", "e=1e3"
    assert "[0.5, 1000, None, inf, 1000]" in run(target, *WINDOW, *(f"--param={text}" for text in texts)).err


def test_parameters_take_their_annotated_type_or_are_literals(run, write_strategy):
    target = write_strategy("""
        def trade(broker, a: str, b: float, c=1, d="", e=True, f=None, g: bool = True):
            raise ValueError(repr([a, b, c, d, e, f, g]))
    """)
    texts = "a=1", "b=2", "c=0.5", "d=007", "e=false", "f=SIM:A", "g=False"
    error = run(target, *WINDOW, *(f"--param={text}" for text in texts)).err
    assert "['1', 2.0, 0.5, '007', False, 'SIM:A', False]" in error
    assert "b must be float" in run(target, *WINDOW, "--param=a=1", "--param=b=x").err


@pytest.mark.parametrize(
    ("suffix", "flags", "message"),
    [
        ("r", (), "did you mean 'trade'"),
        (".py", (), "FILE:FUNCTION"),
        ("", ("--param", "sise=1"), "unexpected keyword argument 'sise'"),
        ("", ("--param", "size"), "NAME=VALUE"),
        ("", ("--cash", "-1"), "cash"),
    ],
)
def test_invalid_arguments_give_one_line_and_start_no_run(run, out, write_strategy, suffix, flags, message):
    result = run(write_strategy() + suffix, *PAPER, *flags)
    assert (result.status, message in result.err, result.err.count("\n")) == (1, True, 1)
    assert not (out / "run.json").exists()


@pytest.mark.parametrize(("prefix", "signal"), [("", "SIGTERM"), ("async ", "SIGINT")])
def test_a_signal_stops_a_run_which_reproduces_despite_a_backfill(
    run, cli, bars, out, write_paper_strategy, prefix, signal
):
    assert run(target := write_paper_strategy(prefix, signal=signal), *PAPER).status == 0
    log, fills = read_log(out), read_fills(out)
    assert fills == [(1, 101), (1, 98), (1, 102)]
    assert [record["quantity"] for record in log if record["kind"] == "order_request"] == [1, 1, 1, 5]

    # This moves the time at which a follower catches up, too.
    ingest.append(bars, "bar", make_bars([97, 96], start="2024-01-01T06:00"))
    # The signal now arrives while the run repeats its log, and stops it at once.
    assert (run(target, *PAPER).status, read_log(out)) == (130, log)
    write_paper_strategy(prefix, signal="SIGURG")
    assert cli("replay", "verify-run", out).status == 0
    latest = cli("replay", "verify-run", out, "--latest")
    assert (latest.status, "version 1 (append" in latest.err, "close=97.0" in latest.err) == (1, True, True)
    assert read_fills(out) == fills


def test_a_restart_keeps_from_now_and_replaces_a_torn_line(cli, lake, out, write_strategy):
    target = write_strategy("""
        import os, signal

        def trade(broker):
            trade_count = 0
            for event in broker:
                if event.kind in ("trade", "caught_up"):
                    broker.submit_order("SIM:A", 1)
                if event.kind == "trade" and (trade_count := trade_count + 1) == 2:
                    return
                if event.kind == "caught_up" and "TEST_STOP" in os.environ:
                    signal.raise_signal(signal.SIGTERM)
    """)
    command = "replay", "run", target, "--from", "now", "--follow", "--lake", lake, "--out", out

    with ingest.Recorder(lake) as recorder, pytest.MonkeyPatch.context() as patch:

        def record_trade(price):
            recorder.record(
                "trade", [{"instrument": "SIM:A", "ts": time.time_ns(), "price": price, "size": 9}]
            )

        record_trade(9)
        patch.setenv("TEST_STOP", "1")
        assert cli(*command).status == 0
        log = read_log(out)
        patch.delenv("TEST_STOP")
        with (out / "order_log.jsonl").open("a") as file:
            file.write('{"kind":"fi')
        record_trade(10)
        record_trade(11)
        assert cli(*command).status == 0
    assert (read_log(out)[: len(log)], read_fills(out)) == (log, [(1, 10), (1, 11)])
    assert cli("replay", "verify-run", out).status == 0


@pytest.mark.parametrize("limit", [99, 102.5])
def test_a_strategy_that_would_rewrite_the_past_is_refused(run, cli, out, write_paper_strategy, limit):
    run(write_paper_strategy(), *PAPER)
    before = read_files(out)
    result = run(write_paper_strategy(limit=limit), *PAPER)
    assert (result.status, "cannot resume" in result.err, read_files(out)) == (1, True, before)
    verification = cli("replay", "verify-run", out)
    assert (verification.status, "has changed since the run" in verification.err) == (1, True)


def test_a_paper_run_refuses_other_arguments_a_second_process_and_a_damaged_log(
    run, out, write_paper_strategy
):
    run(target := write_paper_strategy(), *PAPER)
    before = read_files(out)
    assert "--param size was unset and is now 2" in run(target, *PAPER, "--param", "size=2").err
    assert "--follow was True" in run(target, *WINDOW).err
    with FileLock(out / ".lock"):
        assert "another process" in run(target, *PAPER).err
    assert read_files(out) == before
    (out / "order_log.jsonl").write_bytes(b"\0\0\n" + before["order_log.jsonl"])
    assert "line 1 of" in run(target, *PAPER).err


def test_an_exception_shows_its_traceback_and_time_and_the_fixed_run_resumes(
    run, cli, bars, out, write_strategy
):
    source = """
        import replay

        TIMERS = [replay.every("1h")]

        def trade(broker):
            for event in broker:
                if event.kind == "bar" and event.close < 100:
                    broker.submit_order("SIM:A", {quantity})
                    1 / (event.close - {bad_close})
    """
    failure = run(
        write_strategy(source.format(quantity="event.close - 98.5", bad_close=98)), *WINDOW, "--follow"
    )
    assert failure.status == 1
    assert 'strategy.py", line 10, in trade' in failure.err.partition("Traceback")[2].splitlines()[1]
    assert "failed at 2024-01-01T04:00:00Z: ZeroDivisionError" in failure.err
    assert cli("replay", "verify-run", out).status == 0
    # The resumed run keeps to its version, in which these bars do not exist.
    ingest.append(bars, "bar", make_bars([97, 96], start="2024-01-01T06:00"))
    assert run(write_strategy(source.format(quantity=0.5, bad_close=0)), *WINDOW, "--follow").status == 0
    assert read_fills(out) == [(0.5, 101), (0.5, 102)]


def test_quiet_markers_are_repeated_from_the_log(run, cli, out, write_strategy, monkeypatch):
    to_keywords = StreamOptions.to_keywords
    monkeypatch.setattr(StreamOptions, "to_keywords", lambda self: to_keywords(self) | {"quiet_after": "1ms"})
    target = write_strategy("""
        def trade(broker):
            for event in broker:
                if event.kind == "quiet":
                    return broker.submit_order("SIM:A", 1)
    """)
    assert run(target, *PAPER).status == 0
    assert [record.get("name", record["kind"]) for record in read_log(out)] == [
        "caught_up",
        "quiet",
        "order_request",
    ]
    assert "all 1 logged" in cli("replay", "verify-run", out).err


@pytest.mark.parametrize("loop", ["broker", "broker.closes('1h')"])
def test_verify_names_the_first_order_that_depends_on_a_generator(run, cli, out, write_strategy, loop):
    source = f"""
        import random

        def trade(broker):
            for index, _ in enumerate({loop}):
                broker.submit_order("SIM:A", 1 if index == 0 else 1 + random.random())
    """
    assert run(write_strategy(source), *WINDOW).status == 0
    result = cli("replay", "verify-run", out)
    assert result.status == 1
    assert all(text in result.err for text in ("equal records", "order_id=2", "unseeded"))


def test_verify_with_another_function_blames_no_generator(run, cli, out, write_strategy):
    target = write_strategy(STRATEGY + "def idle(broker): list(broker)")
    run(target, *WINDOW)
    result = cli("replay", "verify-run", out, "--strategy", target.replace(":trade", ":idle"))
    assert (result.status, result.err.splitlines()[1]) == (1, f"replay: the run's own strategy is {target}")
    assert "give the --out" in cli("replay", "verify-run", out / "run.json").err


def test_regular_hours_select_the_events_and_the_fills(cli, lake, out, write_strategy):
    """The bars from 12:30 and 13:30 UTC precede the open."""
    ingest.append(lake, "bar", make_bars([97, 98, 99, 101], "2024-01-02T12:30", instrument="US:A"))
    flags = write_strategy(), "--from=2024-01-02", "--to=2024-01-03", "--lake", lake
    paper_flags = *flags, "--follow", "--out", out
    for _ in range(2):
        assert cli("replay", "run", *paper_flags, "--regular-hours").status == 0
        assert read_fills(out) == [(1, 101)]
    assert "--regular-hours was True" in cli("replay", "run", *paper_flags).err
    assert [cli("replay", "verify-run", out, *each).status for each in ([], ["--latest"])] == [0, 0]
    sweeps = (cli("replay", "sweep", *flags, *each) for each in ([], ["--regular-hours"]))
    assert [sweep.rows[0]["fills"] for sweep in sweeps] == [3, 1]


@pytest.mark.parametrize(("format_flags", "prefix"), [(["--format=parquet"], b"PAR1"), ([], b'{"')])
def test_prints_do_not_corrupt_a_format(run, cli, bars, write_strategy, format_flags, prefix):
    target = write_strategy("""
        import os

        print("loaded")

        def trade(broker):
            os.write(1, b"started")
    """)
    flags = *WINDOW, *format_flags
    for result in (run(target, *flags), cli("replay", "sweep", target, *flags, "--lake", bars)):
        assert (result.raw[: len(prefix)], "loaded\nstarted" in result.err) == (prefix, True)


def test_latest_names_the_version_that_changed_the_input(run, cli, bars, out, write_strategy):
    run(write_strategy(), *WINDOW, "--kind", "bar", "--instrument", "SIM:A")
    ingest.append(bars, "bar", make_bars([5, 5], instrument="SIM:B"))
    unchanged = cli("replay", "verify-run", out, "--latest")
    assert (unchanged.status, "no later version" in unchanged.err) == (0, True)
    split = {"instrument": "SIM:A", "action": "split", "ts": "2024-01-01", "ratio": 2.0}
    ingest.append(bars, "corporate_action", pl.DataFrame([split | {"announced": "2023-12-01T10:00Z"}]))
    ingest.append(bars, "bar", make_bars([90], start="2024-01-01T02:00"), known_at="2024-01-01T03:30")
    version = replay.Lake(bars).version
    ingest.append(bars, "bar", make_bars([6], instrument="SIM:C"))
    changed = cli("replay", "verify-run", out, "--latest")
    assert (changed.status, f"version {version} (append" in changed.err) == (1, True)
    assert "revision=1" in changed.err
    assert cli("replay", "verify-run", out).status == 0


def test_verify_ignores_what_was_recorded_after_a_history_run(run, cli, bars, out, write_strategy):
    target = write_strategy("""
        def trade(broker):
            for event in broker:
                if event.kind != "fill":
                    broker.submit_order("SIM:A", 1)
    """)
    run(
        target,
        "--from",
        "2024-01-01",
        "--to",
        time.strftime("%Y-%m-%d", time.gmtime(time.time() + 2 * 86_400)),
    )
    with ingest.Recorder(bars) as recorder:
        recorder.record("trade", [{"instrument": "SIM:A", "ts": time.time_ns(), "price": 1, "size": 9}])
    result = cli("replay", "verify-run", out)
    assert (result.status, "compared up to" in result.err) == (0, True)


def test_the_demo_names_a_report_and_the_examples_trade_on_its_lake(cli, lake, out):
    for _ in range(2):
        report = Path(cli("ingest", "demo", "--lake", lake).err.rpartition("Its report is ")[2].strip())
        assert (report.name, report.is_file(), len(read_fills(report.parent)) > 5) == (
            "report.html",
            True,
            True,
        )
    assert cli("replay", "verify-run", report.parent).status == 0
    for target, kind in (("crossover.py:trade_crossover", "bar"), ("quoting.py:quote_both_sides", "quote")):
        result = cli(
            "replay", "run", EXAMPLES / target, *WINDOW, "--kind", kind, "--lake", lake, "--out", out
        )
        assert (result.status, result.rows[0]["fill"].split()[0], result.rows[0]["round_trips"] > 5) == (
            0,
            kind,
            True,
        )
