"""A subscriber gets from a topic what it would get from the lake."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import ingest
import replay
from replay.live.kafka import Topic, TopicError, publish
from replay.times import HOUR, to_text
from tests.support.helpers import compute_digest, make_bars, read_events
from tests.support.kafka import START, add_hours, get_hour_ns, publish_hours, require_programs

ODD_NAMES = [
    "X:BTC/USDT:USDT",
    "X:BRK.B",
    "X:BCpC",
    "X:BCPC",
    "X:NA",
    "X:NaN",
    "X:O'X",
    'X:"a\\',
    "X:贵州茅台",
]


def get_hours(stream):
    return [(event.available_at - START) // HOUR for event in stream]


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    """Several kinds and timeframes, odd names, floats that use every bit, and times to the nanosecond."""
    lake, random = tmp_path_factory.mktemp("market"), np.random.default_rng(5)
    count = 20_000
    prices = random.integers(1, 0x4600 << 48, count).view(np.float64)
    trades = {
        "instrument": random.choice(ODD_NAMES, count),
        "ts": START + np.sort(random.integers(1, 40 * HOUR, count)),
        "trade_id": np.arange(count).astype(str),
        "price": np.append(prices[2:], [5e-324, 1e22]),
        "size": random.random(count),
    }
    ingest.append(lake, "trade", pl.DataFrame(trades))
    for name in ("SIM:A", "SIM:B"):
        ingest.append(lake, "bar", make_bars([1.1, 2.2, None, 0.1 + 0.2] * 10, instrument=name))
    ingest.append(lake, "bar", make_bars([7.0, 8.0] * 5, timeframe="4h"))
    ingest.append(lake, "bar", make_bars([1.5], available_at=get_hour_ns(30)))
    ingest.append(
        lake, "funding", pl.DataFrame({"instrument": ["SIM:A"], "ts": get_hour_ns(8), "rate": -1e-7})
    )
    action = {
        "instrument": ["SIM:A"],
        "ts": get_hour_ns(24),
        "action": "dividend",
        "amount": 0.01,
        "pay_date": get_hour_ns(48),
    }
    ingest.append(lake, "corporate_action", pl.DataFrame(action))
    return lake


@pytest.fixture
def published(market, topic):
    publish(replay.Lake(market).stream(START, get_hour_ns(48)), topic.url)
    return topic


def test_every_iteration_mode_equals_replay(market, published):
    timers = [replay.every("5h"), replay.session_close("SIM")]
    actual, expected = (
        source.stream(START, get_hour_ns(48), timers=timers)
        for source in (Topic(published.url), replay.Lake(market))
    )
    assert {event.kind for event in expected} >= {
        "trade",
        "bar",
        "flag",
        "funding",
        "corporate_action",
        "timer",
    }
    assert list(actual) == list(expected)
    assert actual.cursor == expected.cursor
    assert actual.digest() == expected.digest()
    assert list(actual.instants()) == list(expected.instants())
    assert list(actual.closes("1h")) == list(expected.closes("1h"))
    assert pl.concat(batch.frame("trade") for batch in actual.batches()).equals(
        pl.concat(batch.frame("trade") for batch in expected.batches())
    )


async def test_async_for_works_inside_a_running_loop(market, published):
    assert [event async for event in Topic(published.url).stream(START, get_hour_ns(48))] == read_events(
        market
    )


def test_windows_and_filters_select_as_they_do_in_the_lake(market, published):
    middle = read_events(market)[12_345].available_at
    for options in (
        {"start": middle, "end": get_hour_ns(40)},
        {"start": middle - 1, "end": middle},
        {"start": "2000-01-01", "end": "now", "kinds": "bar", "timeframes": "1h", "revisions": False},
        {"start": get_hour_ns(3), "end": get_hour_ns(33), "instruments": ["X:B*", "SIM:B"]},
    ):
        assert Topic(published.url).stream(**options).digest() == compute_digest(market, **options)


def test_a_cursor_resumes_inside_an_instant_on_the_topic_or_the_lake(market, published):
    stream, complete = Topic(published.url).stream(START, get_hour_ns(48)), read_events(market)
    for consumed_count, event in enumerate(stream, 1):  # noqa: B007
        if event.kind == "bar" and event.available_at == get_hour_ns(32):
            break
    for source in (Topic(published.url), replay.Lake(market)):
        assert list(source.resume(stream.cursor, get_hour_ns(48))) == complete[consumed_count:]


def test_kcat_reads_the_lines_of_jsonl_keyed_by_instrument(market, topic, cli):
    require_programs("kcat")
    window = "--lake", market, "--from", "2024-01-01", "--to", "2024-01-03"
    assert cli("replay", "publish", topic.url, *window).status == 0
    command = ["kcat", "-C", "-q", "-e", "-b", topic.servers, "-t", topic.name, "-f", r"%p\t%k\t%h\t%s\n"]
    messages = [line.split("\t") for line in subprocess.check_output(command, encoding="utf-8").splitlines()]
    lines = cli("replay", *window)
    assert [message for message in messages if message[1]] == [
        ["0", row["instrument"], f"kind={row['kind']},epoch=0,sequence={number}", line]
        for number, (row, line) in enumerate(zip(lines.rows, lines.out.splitlines(), strict=True))
    ]
    assert cli("replay", "--kafka", topic.url, *window[2:]).out == lines.out
    [description] = topic.run_admin(lambda admin: admin.describe_topics([topic.name]))
    assert len(description["partitions"]) == 1


def test_an_instant_larger_than_a_fetch_stays_whole(lake, topic):
    trades = {
        "instrument": "SIM:A",
        "ts": [get_hour_ns(1)] * 60_000 + [get_hour_ns(2)],
        "price": 1.0,
        "size": 1.0,
    }
    ingest.append(lake, "trade", pl.DataFrame(trades))
    publish_hours(lake, topic, 1, 2)
    assert [len(instant) for instant in Topic(topic.url).stream(START, get_hour_ns(2)).instants()] == [
        60_000,
        1,
    ]


def test_filters_default_to_the_publishers_and_may_only_narrow_them(market, topic):
    filters = {"kinds": ["bar", "flag"], "instruments": "SIM:*", "timeframes": "1h"}
    publish_hours(market, topic, 1, 48, **filters)
    assert Topic(topic.url).stream(START, get_hour_ns(48)).digest() == compute_digest(market, **filters)
    narrower = Topic(topic.url).stream(START, get_hour_ns(48), kinds="bar", instruments=["SIM:B", "SIM:A*"])
    assert narrower.digest() == compute_digest(market, **filters | {"kinds": "bar"})
    for name, value in [
        ("kinds", "trade"),
        ("instruments", "X:NA"),
        ("instruments", "S*"),
        ("timeframes", "4h"),
        ("as_recorded", True),
        ("universe", "top"),
    ]:
        with pytest.raises(replay.InputError, match=f"cannot give {name}="):
            Topic(topic.url).stream(START, get_hour_ns(48), **{name: value})


@pytest.mark.parametrize("by_retention", [False, True])
@pytest.mark.parametrize("stored_count", [93, 94, 100, 120])
def test_switch_from_lake_to_topic_is_exact_or_raises(lake, tmp_path, topic, stored_count, by_retention):
    add_hours(lake, 1, stored_count)
    copy = shutil.copytree(lake, tmp_path / "copy")
    add_hours(lake, stored_count, 120)
    publish_hours(lake, topic, 1 if by_retention else 95, 120)
    if by_retention:
        topic.expire_before(topic.read_events()[94].offset)

    cause = "retention has removed" if by_retention else "the publisher began after"
    with pytest.raises(TopicError, match=f"{cause} events up to .* give a lake"):
        Topic(topic.url).stream(START, get_hour_ns(120))
    assert get_hours(Topic(topic.url).stream(get_hour_ns(95), get_hour_ns(120))) == list(range(96, 121))
    if stored_count < 94:
        with pytest.raises(TopicError, match="does not hold them all"):
            Topic(topic.url, copy).stream(START, get_hour_ns(120))
    else:
        assert get_hours(Topic(topic.url, copy).stream(START, get_hour_ns(120))) == list(range(1, 121))


def test_universe_is_applied_by_the_publisher_or_from_a_lake(lake, tmp_path, new_topic):
    def append_membership(number, member):
        row = {"instrument": ["SIM:A"], "ts": get_hour_ns(number) - 1, "universe": "top", "member": member}
        ingest.append(lake, "universe", pl.DataFrame(row))

    add_hours(lake, 1, 10)
    append_membership(3, True)
    copy = shutil.copytree(lake, tmp_path / "copy")
    add_hours(lake, 10, 20)
    append_membership(12, False)
    append_membership(17, True)
    complete, members = new_topic(), new_topic()
    publish_hours(lake, complete, 6, 20)
    publish_hours(lake, members, 6, 20, universe="top")
    for start in (START, get_hour_ns(14)):
        expected = read_events(lake, start=start, kinds="bar", universe="top")
        assert (
            list(Topic(complete.url, copy).stream(start, get_hour_ns(20), kinds="bar", universe="top"))
            == expected
        )
        assert list(Topic(members.url, copy).stream(start, get_hour_ns(20), kinds="bar")) == expected
    assert get_hours(expected) == [17, 18, 19, 20]
    with pytest.raises(replay.InputError, match="without a lake"):
        Topic(complete.url).stream(get_hour_ns(14), get_hour_ns(20), universe="top")


def test_history_comes_from_the_version_that_the_topic_holds(lake, topic):
    add_hours(lake, 1, 20)
    publish_hours(lake, topic, 11, 20)
    before = read_events(lake)
    ingest.append(lake, "bar", make_bars([5.0] * 3, instrument="SIM:LATE"))
    stream = Topic(topic.url, lake).stream(START, get_hour_ns(20))
    assert list(stream) == before
    assert stream.read("bar").height == 20
    with pytest.raises(replay.InputError, match="for reads, open it as"):
        Topic(topic.url).stream(get_hour_ns(10), get_hour_ns(20)).read("bar")


def test_a_window_beyond_a_finished_publisher_is_refused(lake, topic):
    add_hours(lake, 1, 20)
    publish_hours(lake, topic, 1, 10)
    with pytest.raises(TopicError, match=f"its publisher has stopped at {to_text(get_hour_ns(10))}"):
        Topic(topic.url).stream(START, get_hour_ns(20))


def test_a_window_beyond_a_dead_publisher_ends_in_an_error(lake, new_topic, monkeypatch):
    monkeypatch.setattr("replay.live.kafka.topic.PUBLISHER_WAIT_SECONDS", 0.2)
    add_hours(lake, 1, 20)
    complete, truncated = new_topic(), new_topic()
    publish_hours(lake, complete, 1, 10)
    truncated.create_topic()
    truncated.write_records(complete.read_records()[:-1])
    with pytest.raises(TopicError, match="its publisher has stopped"):
        Topic(truncated.url).stream(START, get_hour_ns(20)).digest()


def test_an_empty_topic_does_not_hang_a_bounded_replay(lake, topic, cli):
    window = "--kafka", topic.url, "--from", "2024-01-01", "--to", "now"
    missing = cli("replay", *window)
    assert (missing.status, "there is no topic" in missing.err, topic.is_created()) == (1, True, False)
    topic.create_topic()
    assert cli("replay", *window)[:2] == (0, b"")
    add_hours(lake, 1, 3)
    assert len(cli("replay", *window, "--lake", lake).rows) == 3


def test_expired_offsets_raise_topic_error(lake, topic):
    add_hours(lake, 1, 3)
    publish_hours(lake, topic, 1, 3)
    stream = Topic(topic.url).stream(START, get_hour_ns(3))
    topic.expire_before(-1)
    with pytest.raises(TopicError, match="no longer holds"):
        list(stream)
    with pytest.raises(TopicError, match="retention has removed every event"):
        Topic(topic.url).stream(START, get_hour_ns(3))


def test_another_lakes_topic_is_named(lake, market, published):
    add_hours(lake, 1, 3)
    with pytest.raises(replay.InputError, match="holds the stream of another lake"):
        Topic(published.url, lake).stream(START, get_hour_ns(3))


def test_foreign_message_fails_only_its_own_window(lake, topic):
    add_hours(lake, 1, 20)
    publish_hours(lake, topic, 1, 10)
    topic.write_records([b'{"kind": "bar"}'])
    offset = topic.read_records()[-1].offset
    publish_hours(lake, topic, 1, 20)
    with pytest.raises(TopicError, match=f"offset {offset} of {topic.name} is foreign"):
        list(Topic(topic.url).stream(START, get_hour_ns(20)))
    assert get_hours(Topic(topic.url).stream(START, get_hour_ns(10))) == list(range(1, 11))
    assert get_hours(Topic(topic.url).stream(get_hour_ns(11), get_hour_ns(20))) == list(range(12, 21))


def replace_value(record, old, new):
    return replace(record, value=record.value.replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda record: [], "events numbered 4 to 4 are missing"),
        (lambda record: [record, record], "event number 4 comes where 5 was due"),
        (lambda record: [replace_value(record, b"T05:", b"T02:")], "offset 5 .* is out of order"),
        (lambda record: [replace_value(record, b'"close"', b'"shut"')], "offset 5 .* is foreign"),
        (lambda record: [replace_value(record, b"}", b"")], "offset 5 .* is foreign"),
    ],
)
def test_a_damaged_copy_of_a_topic_is_never_misread(lake, new_topic, damage, message):
    add_hours(lake, 1, 10)
    original, copy = new_topic(), new_topic()
    publish_hours(lake, original, 1, 10)
    records = original.read_records()
    copy.create_topic()
    copy.write_records([*records[:5], *damage(records[5]), *records[6:]])
    with pytest.raises(TopicError, match=message):
        list(Topic(copy.url).stream(START, get_hour_ns(10)))


def test_a_window_that_begins_in_an_outage_has_its_empty_closes_from_the_lake(lake, topic):
    ingest.append(lake, "bar", make_bars([1, None, None, None, 1]))
    publish(replay.Lake(lake).stream(START, get_hour_ns(5)), topic.url)
    stream = Topic(topic.url, lake).stream(get_hour_ns(2), get_hour_ns(5), instruments="SIM:A")
    assert [(close.time, len(close)) for close in stream.closes("1h")] == [
        (get_hour_ns(3), 0),
        (get_hour_ns(4), 0),
        (get_hour_ns(5), 1),
    ]
