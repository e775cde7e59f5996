"""Recorders and followers in subprocesses, stopped by signals."""

import json
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import ingest
import replay
from replay.times import MINUTE, to_text
from tests.support.helpers import compute_digest, make_bars, read_events, spawn_command

FULL_WINDOW = "--from", "2000-01-01", "--to", "2200-01-01"


def encode_trade(number):
    row = {
        "kind": "trade",
        "instrument": "X:A",
        "ts": "2024-01-01T00:00:00Z",
        "trade_id": number,
        "price": 1,
        "size": 1,
    }
    return f"{json.dumps(row)}\n".encode()


def spawn_recorder(lake, *feeds, **options):
    return spawn_command(
        "ingest", "live", *(feeds or ["--stdin"]), "--lake", lake, stdin=subprocess.PIPE, bufsize=0, **options
    )


def test_killing_the_recorder_loses_and_repeats_nothing_that_a_follower_saw(cli, lake):
    pauses, lines, sent_count = random.Random(2), [], 0

    def send_trades(process):
        nonlocal sent_count
        # Each recorder gets some rows again, as it would from a feed that catches up.
        sent_count = max(sent_count - 20, 0)
        with suppress(OSError, ValueError):
            while True:
                process.stdin.write(encode_trade(sent_count))
                sent_count += 1
                time.sleep(0.002)

    with spawn_command("replay", "--from", "2000-01-01", "--follow", "--lake", lake) as follower:
        for _ in range(4):
            with spawn_recorder(lake) as process:
                sender, before = threading.Thread(target=send_trades, args=[process]), sent_count
                sender.start()
                while not lines or int(json.loads(lines[-1])["trade_id"]) < before + 5:
                    lines.append(follower.stdout.readline())
                time.sleep(pauses.random() / 5)
                process.kill()
                sender.join()
        with spawn_recorder(lake) as process:
            assert (process.communicate(encode_trade(10**9)), process.returncode)[1] == 0
        while b"1000000000" not in lines[-1]:
            lines.append(follower.stdout.readline())
        follower.send_signal(signal.SIGINT)
        assert b"Traceback" not in follower.communicate()[1]
    assert b"".join(lines) == cli("replay", *FULL_WINDOW, "--lake", lake).raw
    assert len({json.loads(line)["trade_id"] for line in lines}) == len(lines)


def test_a_second_recorder_fails_and_a_signal_flushes_the_first(cli, lake):
    with spawn_recorder(lake, "--simulate", "--timeframe", "1s") as first:
        stream = replay.Lake(lake, wait=True).stream("2000-01-01", replay.LIVE, kinds="bar")
        assert next(event for event in stream if event.kind == "bar").source == "simulated"
        assert "another recorder" in cli("ingest", "live", "--simulate", "--lake", lake).err
        bounded = cli(
            "replay",
            "--from",
            "2000-01-01",
            "--to",
            to_text(time.time_ns() + 10**9 // 2),
            "--follow",
            "--lake",
            lake,
        )
        first.terminate()
        assert first.wait(60) == 0
    assert bounded.rows == cli("replay", *FULL_WINDOW, "--lake", lake).rows[: len(bounded.rows)] != []
    assert replay.Lake(lake, version=replay.Lake(lake).version).stream(
        "2000-01-01", "now"
    ).digest() == compute_digest(lake)


def test_malformed_lines_are_set_aside_while_recording_goes_on(lake):
    malformed_lines = [
        b"not json\n",
        b"[1]\n",
        b'{"kind":"tick"}\n',
        encode_trade(5).replace(b'"price": 1', b'"price": "high"'),
        b"x" * 3_000_000 + b"\n",
    ]
    with spawn_recorder(lake) as process:
        errors = process.communicate(
            b"".join([encode_trade(1), *malformed_lines, b"\r\n", encode_trade(2).rstrip()])
        )[1].decode()
    assert (process.returncode, [event.trade_id for event in read_events(lake)]) == (0, ["1", "2"])
    assert (errors.count("set aside in"), "column price: 'high' is not a number" in errors) == (5, True)
    assert len((lake / "_journal" / "rejected.jsonl").read_text().splitlines()) == 5


def test_a_full_disk_stops_the_recorder_and_leaves_the_lake_intact(lake):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    with spawn_recorder(lake, preexec_fn=limit_file_size) as process:
        with suppress(BrokenPipeError):
            for number in range(100_000):
                process.stdin.write(encode_trade(number))
        errors = process.communicate()[1].decode()
    assert (process.returncode, errors.count("\n"), "journal" in errors) == (1, 1, True)
    stored_ids = [int(event.trade_id) for event in read_events(lake)]
    assert stored_ids == list(range(len(stored_ids)))
    with ingest.Recorder(lake):
        assert compute_digest(lake).count == len(stored_ids)


def test_the_example_strategy_decides_the_same_live_and_in_replay(lake):
    start = time.time_ns() // MINUTE * MINUTE - 10 * MINUTE
    frames = [
        make_bars([1, 2, 2.1, 2.2, 9], start, "1m", "X:A"),
        make_bars([1, 1, 3, 3.1, 3.2], start, "1m", "X:B"),
    ]
    for frame in frames:
        ingest.append(lake, "bar", frame[:2])
    command = [sys.executable, Path(__file__).parents[3] / "examples" / "strongest.py", lake, to_text(start)]
    with (
        ingest.Recorder(lake) as recording,
        subprocess.Popen([*command, "live"], stdout=subprocess.PIPE) as strategy,
    ):
        decisions = [strategy.stdout.readline(), strategy.stdout.readline()]
        for index in (2, 3, 4):
            for frame in frames:
                recording.record("bar", frame[index])
        decisions += [strategy.stdout.readline(), strategy.stdout.readline()]
        strategy.kill()
    assert [line.split()[-1] for line in decisions] == [b"X:B", b"X:A", b"X:B", b"X:A"]
    assert subprocess.run([*command, "now"], capture_output=True, check=True).stdout == b"".join(decisions)
