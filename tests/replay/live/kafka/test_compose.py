"""What can be checked of the compose file without a Docker engine."""

import json
from itertools import islice

from tests.support.kafka import read_compose_services


def test_ports_are_published_on_loopback_only():
    ports = [port for service in read_compose_services().values() for port in service.get("ports", [])]
    assert ports == ["127.0.0.1:9092:9092"]


def test_the_services_commands_work_together(topic, lake, start_command, monkeypatch):
    services = read_compose_services()
    monkeypatch.setenv("REPLAY_LAKE", str(lake))
    *_, tap = (
        start_command(
            *(word.replace("kafka://kafka:19092/market", topic.url) for word in services[name]["command"])
        )
        for name in ("recorder", "publisher", "tap")
    )
    reports = map(json.loads, islice(tap.stdout, 60))
    assert any(report["status"] == "live" and report["events"] for report in reports)
