import os
import pty
import time

import polars as pl

import ingest
import replay
from replay.monitor.stream_monitor import StreamMonitor, StreamSample
from replay.times import HOUR, SECOND, to_ns
from tests.support.helpers import make_bars, spawn_command
from tests.support.reference_rows import append_rows, make_rename

START = to_ns("2024-01-01")


def test_a_report_has_rates_delay_silence_flags_and_corrections(lake):
    ingest.append(lake, "bar", make_bars([1.0, 2.0, None, 3.0, 4.0]))
    ingest.append(lake, "bar", make_bars([1.0, 2.0], instrument="SIM:STOPPED"))
    ingest.append(lake, "bar", make_bars([1.0, 2.0], instrument="SIM:OLD"))
    append_rows(
        lake,
        "instrument",
        make_rename("OLD", "SIM:NEW", START + 4 * HOUR + SECOND, available_at=START + 5 * HOUR),
    )
    ingest.append(lake, "bar", make_bars([1.0], timeframe="4h", instrument="SIM:SLOW"))
    ingest.append(lake, "bar", make_bars([9.0], instrument="SIM:STOPPED", available_at=START + 5 * HOUR))
    now = START + 5 * HOUR
    tap = StreamMonitor(30 * SECOND, lambda: now)
    for hours, is_historical in (((0, 4), True), ((4, 5), False)):
        now += 2 * SECOND
        for batch in replay.Lake(lake).stream(*(START + hour * HOUR for hour in hours)).iter_items():
            tap.add_sample(StreamSample(batch, "live", is_historical))

    report = tap.build_report()
    assert (report.events, report.rates, report.delay_seconds) == (3, {"instrument": 0.5, "bar": 1.0}, 4.0)
    assert report.silent == {"SIM:STOPPED": 3 * 3600}
    assert [flag["check"] for flag in report.flags] == ["gap", "downtime", "gap"]
    assert [(event["close"], event["revision"]) for event in report.corrections] == [(9.0, 1)]
    assert (tap.build_report().rates, tap.build_report().delay_seconds) == ({"instrument": 0, "bar": 0}, None)


def test_tap_reports_a_missing_or_stopped_recorder(lake, cli):
    ingest.append(lake, "bar", make_bars([1.0]), clock=lambda: START + HOUR)
    reports = cli("replay", "tap", lake, "--count", 2, "--interval", "10ms").rows
    assert [(report["status"], report["sealed"]) for report in reports] == [("no recorder", None)] * 2
    with ingest.Recorder(lake, clock=lambda: START + 2 * HOUR):
        pass
    [report] = cli("replay", "tap", lake, "--count", 1, "--interval", "10ms").rows
    assert report["status"] == "recorder stopped"


def test_terminal_view_escapes_markup_in_names(lake):
    name = "SIM:[red]A"
    with ingest.Recorder(lake) as recorder:
        recorder.record(
            "trade", pl.DataFrame({"instrument": [name], "ts": time.time_ns(), "price": 1.0, "size": 1.0})
        )
        screen, terminal = pty.openpty()
        arguments = "tap", "--lake", lake, "--count", 1, "--interval", "10ms", "--silent-after", "0"
        with spawn_command("replay", *arguments, stdout=terminal) as tap:
            while tap.poll() is None:
                recorder.seal()
                time.sleep(0.02)
    output = os.read(screen, 2**16).decode()
    os.close(screen)
    os.close(terminal)
    assert tap.returncode == 0
    assert "live" in output
    assert f"{name} " in output
