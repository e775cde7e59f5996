"""Every kind of event, from the recorder's input to a topic's reader, through the commands."""

import json
import subprocess
import time

import replay
from replay.kinds import KINDS
from replay.live.kafka import Topic
from replay.live.kafka.messages import decode_message
from tests.support.helpers import compute_digest, read_events
from tests.support.kafka import START, wait_until

LAST_YEAR = {"ts": "2023-12-31T00:00:00Z", "metric": "Revenues", "unit": "USD"}
MEMO = {"memo": "51729", "new_root": "A1", "strike_divisor": 1.5, "deliverables": '150 "A"\n+ €2'}
ROUNDS = [
    [
        ("instrument", {"state": "listed", "permanent_id": "007", "type": "stock", "multiplier": 1}),
        ("status", {"state": "halted"}),
        ("fundamental", LAST_YEAR | {"value": 1e21, "period_start": "2023-01-01T00:00:00Z", "form": "10-K"}),
        ("fundamental", LAST_YEAR | {"value": -0.048}),
        ("option_adjustment", MEMO | {"ts": "2100-01-01T00:00:00Z"}),
        ("universe", {"universe": "指数", "member": True, "rank": 3}),
        ("corporate_action", {"action": "dividend", "amount": 0.82, "pay_date": "2024-04-01T00:00:00Z"}),
        ("trade", {"price": 1.1, "size": 2}),
        ("bar", {"timeframe": "1h", "open": 1, "high": 1, "low": 2, "close": 1}),
        ("funding", {"rate": 1e-7, "interval": "8h"}),
        ("quote", {"bid": 1.5}),
        (
            "book",
            {"is_snapshot": True, "bid_prices": [1], "bid_sizes": [2], "ask_prices": [], "ask_sizes": []},
        ),
        ("mark_price", {"price": 1.25}),
        ("open_interest", {"quantity": 3}),
    ],
    [
        (
            "instrument",
            {"instrument": "SIM:B", "state": "renamed", "previous_id": "SIM:A", "tick_size": 0.01},
        ),
        ("status", {"state": "halted", "retracted": True}),
        ("fundamental", LAST_YEAR | {"value": 0.28}),
        ("option_adjustment", MEMO | {"ts": "2100-02-01T00:00:00Z", "multiplier": 150}),
        ("universe", {"universe": "指数", "member": False, "reason": "rank", "ts": "2024-03-05T00:00:00Z"}),
    ],
]


def test_every_kind_is_recorded_published_and_read_with_one_digest(lake, topic, start_command, cli):
    recorder = start_command("ingest", "live", "--stdin", "--lake", lake, stdin=subprocess.PIPE)
    start_command("replay", "publish", topic.url, "--lake", lake, "--from", "2024-01-01", "--follow")
    stream = replay.Lake(lake, wait=True).stream(START, replay.LIVE)
    followers = [iter(stream), iter(Topic(topic.url).stream(START, replay.LIVE))]
    assert [next(follower).kind for follower in followers] == ["caught_up"] * 2

    # The bar raises a flag.
    for rows, total in zip(ROUNDS, (15, 20), strict=True):
        for kind, fields in rows:
            row = {"kind": kind, "instrument": "SIM:A", "ts": "2024-03-04T00:00:00Z"} | fields
            recorder.stdin.write(json.dumps(row).encode() + b"\n")
        recorder.stdin.flush()
        wait_until(lambda total=total: compute_digest(lake).count == total, timeout_seconds=30)
    recorded = read_events(lake)
    assert {event.kind for event in recorded} == set(KINDS)
    assert sorted((e.kind, e.retracted) for e in recorded if e.revision) == [
        ("fundamental", False),
        ("option_adjustment", False),
        ("status", True),
    ]
    assert (
        next(event for event in recorded if event.kind == "option_adjustment").deliverables
        == MEMO["deliverables"]
    )
    for follower in followers:
        assert [next(follower) for _ in recorded] == recorded
    assert [decode_message(record) for record in topic.read_events()] == recorded

    window = ["--from", "2024-01-01", "--to", time.time_ns()]
    for options in (
        ["--format", "digest"],
        ["--format", "jsonl"],
        ["--kind", "fundamental", "--format", "csv"],
    ):
        from_lake, from_topic = (
            cli("replay", *window, *options, *source) for source in (["--lake", lake], ["--kafka", topic.url])
        )
        assert (from_topic.status, from_topic.raw) == (0, from_lake.raw)
    assert stream.cursor.digest == compute_digest(lake)
