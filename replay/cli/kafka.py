"""`replay publish` and `replay tap`."""

import sys
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Annotated

import msgspec
from cyclopts import Parameter
from cyclopts.validators import Number
lazy from rich.live import Live

from replay.api import Lake
from replay.cli.app import DEFAULT_LAKE, LakeOption
from replay.cli.stream import StreamOptions
from replay.monitor.stream_monitor import MonitorReport, StreamMonitor, StreamSample, watch_lake
from replay.times import parse_duration
lazy from replay.live import kafka
lazy from replay.live.kafka.settings import TopicAddress
lazy from replay.monitor.terminal import render_report
lazy from replay.monitor.topic_samples import watch_topic


def publish(url: str, /, *, options: StreamOptions = StreamOptions()) -> None:  # noqa: B008
    """Put the stream on a Kafka topic. Run again, it resumes after the topic's last seal.

    Parameters
    ----------
    url
        kafka://host:port/topic
    """
    address = TopicAddress.from_url(url)
    count = kafka.publish(options.open_stream(), url)
    print(f"replay: {count:,} events have been published to {address}", file=sys.stderr)


def tap(
    source: str | None = None,
    /,
    *,
    interval: str = "1s",
    silent_after: str = "30s",
    count: Annotated[int | None, Parameter(validator=Number(gte=1))] = None,
    lake: LakeOption = DEFAULT_LAKE,
) -> None:
    """Watch a topic or a lake live: a view on a terminal, JSON Lines in a pipe.

    Parameters
    ----------
    source
        kafka://host:port/topic, or a lake.
    interval
        The time between reports.
    silent_after
        An instrument is silent when it has had no trade for this long, or its bar is this late.
    count
        Stop after this many reports.
    """
    name = source or lake
    interval_ns = parse_duration(interval, "--interval")
    monitor = StreamMonitor(parse_duration(silent_after, "--silent-after"))
    is_topic = "://" in name and not name.startswith(("s3://", "file://"))
    samples = watch_topic(name) if is_topic else watch_lake(Lake(name, wait=True))
    reports = islice(_iter_reports(monitor, samples, interval_ns), count)
    if not sys.stdout.isatty():
        for report in reports:
            print(msgspec.json.encode(report).decode(), flush=True)
        return

    with Live(auto_refresh=False) as screen:
        for report in reports:
            screen.update(render_report(name, report), refresh=True)


def _iter_reports(
    monitor: StreamMonitor, samples: Iterable[StreamSample], interval_ns: int
) -> Iterator[MonitorReport]:
    reported_at = None
    for sample in samples:
        monitor.add_sample(sample)
        now = time.monotonic_ns()
        if reported_at is None or sample.is_historical:
            reported_at = now
        elif now - reported_at >= interval_ns:
            reported_at = now
            yield monitor.build_report()
