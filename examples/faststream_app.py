"""A FastStream application that prints bars and flags as they come.

python examples/faststream_app.py localhost:9092 market
"""

import asyncio
import sys

from faststream import FastStream
from faststream.kafka import KafkaBroker, TopicPartition

from replay import Bar, Event, Flag
from replay.live.kafka.faststream import Decoder
from replay.times import to_text


def make_app(servers: str, topic: str) -> FastStream:
    broker = KafkaBroker(servers, logger=None)

    @broker.subscriber(
        partitions=[TopicPartition(topic, 0)],
        decoder=Decoder(),
        auto_offset_reset="earliest",
        isolation_level="read_committed",
    )
    async def on_event(event: Event) -> None:
        match event:
            case Bar():
                print(
                    to_text(event.available_at), repr(event.instrument), "closed at", event.close, flush=True
                )
            case Flag():
                print(
                    to_text(event.available_at), repr(event.instrument), "is flagged", event.check, flush=True
                )

    return FastStream(broker, logger=None)


if __name__ == "__main__":
    asyncio.run(make_app(*sys.argv[1:]).run())
