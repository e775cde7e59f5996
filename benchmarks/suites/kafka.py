"""Publishing and consuming, beside bare aiokafka moving the same messages in batches."""

import asyncio
import gc
import os
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from itertools import count

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from benchmarks.bench import Bench, Workload
from benchmarks.equality import require_equal
from benchmarks.replays import STREAM_START, open_full_stream
from benchmarks.report import ResultRow, SkippedRow, at_least, to_rate
from benchmarks.timing import consume_events, make_trial, time_call
from replay.live.kafka import Topic, publish
from replay.live.kafka.messages import Message, Record
from replay.live.kafka.reader import FETCH_BYTES, FETCH_MESSAGES
from replay.live.kafka.writer import BATCH_BYTES
from replay.stream.stream import Stream

PEER = "bare aiokafka batches"


def run(bench: Bench) -> Iterator[ResultRow | SkippedRow]:
    if not (servers := os.environ.get("REPLAY_TEST_KAFKA")):
        yield SkippedRow("Kafka", "skipped: REPLAY_TEST_KAFKA names no broker; compose/broker.sh starts one")
        return
    prefix = f"bench-{uuid.uuid4().hex}"
    try:
        yield from _measure_workload(bench, bench.deep, servers, prefix)
    finally:
        asyncio.run(_delete_topics(servers, prefix))


def _measure_workload(bench: Bench, workload: Workload, servers: str, prefix: str) -> Iterator[ResultRow]:
    lake, names = workload.lake, (f"{prefix}-{number}" for number in count())
    ours, theirs = next(names), next(names)
    events = publish(open_full_stream(lake), f"kafka://{servers}/{ours}")

    def open_topic_stream(name: str) -> Stream:
        return Topic(f"kafka://{servers}/{name}").stream(STREAM_START, "now")

    def time_publish() -> float:
        """Time our side, which also reads the lake and encodes JSON. The peer has encoded messages."""
        return time_call(lambda: publish(open_full_stream(lake), f"kafka://{servers}/{next(names)}"))

    messages: list[Message] = []
    asyncio.run(
        _consume_messages(
            servers, ours, lambda records: messages.extend((r.key, r.value, list(r.headers)) for r in records)
        )
    )
    asyncio.run(_produce_messages(servers, theirs, messages))
    for name in (ours, theirs):
        require_equal(open_topic_stream(name).digest(), open_full_stream(lake).digest(), "the topic's digest")

    # A million messages held by the peer must not slow either side's garbage collections.
    gc.freeze()
    times = bench.time_trials(
        time_publish, make_trial(lambda: asyncio.run(_produce_messages(servers, next(names), messages)))
    )
    gc.unfreeze()
    messages.clear()
    our_rate, their_rate = (to_rate(events, seconds) for seconds in times)
    yield ResultRow("Kafka, publishing deep", our_rate, at_least(0.6), their_rate, PEER)

    # The peer leaves the bytes as they are; our side decodes typed events.
    times = bench.time_trials(
        make_trial(lambda: consume_events(open_topic_stream(ours))),
        make_trial(lambda: asyncio.run(_consume_messages(servers, ours, len))),
        make_trial(lambda: asyncio.run(_consume_messages(servers, ours, len, FETCH_MESSAGES))),
    )
    our_rate, peer_rate, tuned_rate = (to_rate(events, seconds) for seconds in times)
    yield ResultRow("Kafka, consuming deep", our_rate, at_least(0.6), peer_rate, PEER)
    tuned = f"{PEER} with our max_records={FETCH_MESSAGES}"
    yield ResultRow("Kafka, consuming deep, tuned peer", our_rate, at_least(0.6), tuned_rate, tuned)


@asynccontextmanager
async def _open_admin(servers: str) -> AsyncIterator[AIOKafkaAdminClient]:
    admin = AIOKafkaAdminClient(bootstrap_servers=servers)
    await admin.start()
    try:
        yield admin
    finally:
        await admin.close()


async def _produce_messages(servers: str, topic: str, messages: list[Message]) -> None:
    async with _open_admin(servers) as admin:
        await admin.create_topics([NewTopic(topic, 1, 1)])
    async with AIOKafkaProducer(
        bootstrap_servers=servers, acks="all", max_batch_size=BATCH_BYTES
    ) as producer:
        now_ms, batch = time.time_ns() // 10**6, producer.create_batch()
        for key, value, headers in messages:
            while batch.append(timestamp=now_ms, key=key, value=value, headers=headers) is None:
                await producer.send_batch(batch, topic, partition=0)
                batch = producer.create_batch()
        await (await producer.send_batch(batch, topic, partition=0))


async def _consume_messages(
    servers: str, topic: str, on_records: Callable[[list[Record]], object], max_records: int | None = None
) -> None:
    partition = TopicPartition(topic, 0)
    async with AIOKafkaConsumer(bootstrap_servers=servers, max_partition_fetch_bytes=FETCH_BYTES) as consumer:
        consumer.assign([partition])
        consumer.seek(partition, 0)
        stop = (await consumer.end_offsets([partition]))[partition]
        while await consumer.position(partition) < stop:
            on_records((await consumer.getmany(timeout_ms=100, max_records=max_records)).get(partition, []))


async def _delete_topics(servers: str, prefix: str) -> None:
    async with _open_admin(servers) as admin:
        await admin.delete_topics([name for name in await admin.list_topics() if name.startswith(prefix)])
