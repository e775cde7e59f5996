"""A tap on a topic, and what else a subscriber learns from seals."""

import json
import subprocess
import time

import replay
from replay.live.kafka import Topic
from tests.support.kafka import add_hours, publish_hours


def wait_for_report(tap, predicate):
    deadline = time.monotonic() + 60
    for report in map(json.loads, tap.stdout):
        if predicate(report):
            return report
        assert time.monotonic() < deadline, report
    raise AssertionError(tap.stderr.read())


def test_tap_distinguishes_a_stopped_recorder_from_a_stopped_publisher(lake, topic, start_command):
    recorder = start_command("ingest", "live", "--stdin", "--lake", lake, stdin=subprocess.PIPE)
    publisher = start_command("replay", "publish", topic.url, "--lake", lake, "--from", "now", "--follow")
    tap = start_command("replay", "tap", topic.url, "--interval", "100ms")
    wait_for_report(tap, lambda report: report["status"] == "live")

    # No event has come, so seals alone move the clock.
    stream = iter(
        Topic(topic.url).stream("now", replay.LIVE, timers=[replay.every("200ms")], quiet_after="1s")
    )
    assert next(item for item in stream if item.kind == "timer").available_at % 200_000_000 == 0

    trade = {"kind": "trade", "instrument": "SIM:A", "ts": time.time_ns(), "price": 1, "size": 1}
    recorder.stdin.write(json.dumps(trade).encode() + b"\n")
    recorder.stdin.flush()
    report = wait_for_report(tap, lambda report: report["events"])
    assert (list(report["rates"]), report["delay_seconds"] > 0) == (["trade"], True)

    recorder.kill()
    wait_for_report(tap, lambda report: report["status"] == "recorder stopped")
    assert any(item.kind == "quiet" for item in stream)
    assert Topic(topic.url, lake).stream("2024-01-01", "now").digest().count == 1
    publisher.kill()
    report = wait_for_report(tap, lambda report: report["status"] == "publisher stopped")
    assert report["breaks"] == []
    groups = topic.run_admin(lambda admin: admin.list_consumer_groups())
    assert not [group for group in groups if "replay" in group[0]]


def test_tap_reports_sequence_errors_and_continues(lake, new_topic, cli):
    add_hours(lake, 1, 10)
    original, copy = new_topic(), new_topic()
    publish_hours(lake, original, 1, 10)
    records = original.read_records()
    copy.create_topic()
    copy.write_records([*records[:3], b"hello", *records[3:5], *records[7:]])
    [report] = cli("replay", "tap", copy.url, "--count", 1, "--interval", "100ms").rows
    assert (report["status"], report["sealed"]) == ("publisher finished", "2024-01-01T10:00:00Z")
    assert report["breaks"] == [
        f"the message at offset 3 of {copy.name} is foreign: it lacks the headers kind, epoch and sequence",
        f"the events numbered 4 to 5 are missing at offset 6 of {copy.name}",
    ]
