"""Runs aiokafka's clients on a background event loop, for synchronous callers."""

import asyncio
import logging
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, suppress
from typing import Any

from aiokafka.conn import create_conn
from aiokafka.errors import KafkaError, UnknownTopicOrPartitionError, for_code
from aiokafka.protocol.metadata import MetadataRequest

from replay.live.kafka.errors import TopicError, UnreachableError
from replay.live.kafka.settings import TopicAddress, load_security_options

CONNECT_TIMEOUT_SECONDS = 5
REQUEST_TIMEOUT_SECONDS = 30

# aiokafka logs an error for every retry, and at debug level the bytes of a SASL exchange.
logging.getLogger("aiokafka").addHandler(logging.NullHandler())
logging.getLogger("aiokafka.conn").setLevel(logging.INFO)


class Connection(AbstractContextManager["Connection"]):
    """Owns an event loop thread and its clients, and closes them on exit."""

    def __init__(self, address: TopicAddress) -> None:
        self.address = address
        self._security = load_security_options()
        self._clients: list[Any] = []
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        # Failures reach the caller through what it awaits; aiokafka also leaves copies on its own tasks.
        self._loop.set_exception_handler(lambda loop, context: None)
        threading.Thread(target=self._run_loop, name="replay-kafka", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        """Do not block, since an abandoned stream may be finalized on any thread, or at exit."""
        self._loop.call_soon_threadsafe(self._closing.set)

    def _run_loop(self) -> None:
        async def close_clients() -> None:
            await self._closing.wait()
            for client in self._clients:
                with suppress(KafkaError, TimeoutError):
                    await asyncio.wait_for(client.stop() if hasattr(client, "stop") else client.close(), 1)

        asyncio.run(close_clients(), loop_factory=lambda: self._loop)

    def submit_coroutine[T](
        self, coroutine: Coroutine[Any, Any, T], timeout: float | None = REQUEST_TIMEOUT_SECONDS
    ) -> Future[T]:
        async def translate_errors() -> T:
            try:
                return await asyncio.wait_for(coroutine, timeout)
            except TimeoutError:
                raise UnreachableError(f"Kafka at {self.address.servers} does not answer") from None
            except KafkaError as error:
                error_class = UnreachableError if error.retriable else TopicError
                raise error_class(f"cannot use {self.address}: {error}") from error

        return asyncio.run_coroutine_threadsafe(translate_errors(), self._loop)

    def run[T](self, coroutine: Coroutine[Any, Any, T], timeout: float = REQUEST_TIMEOUT_SECONDS) -> T:
        return self.submit_coroutine(coroutine, timeout).result()

    async def start_client(self, client_class: Any, **options: Any) -> Any:
        client = client_class(
            bootstrap_servers=self.address.servers, client_id="pit-replay", **self._security, **options
        )
        self._clients.append(client)
        await client.start()
        return client

    async def has_topic(self) -> bool:
        """Use a raw connection, since a client hides connection errors and auto-creates the topic."""
        tasks = [asyncio.create_task(self._request_metadata(*broker)) for broker in self.address.brokers]
        reason = f"no answer in {CONNECT_TIMEOUT_SECONDS} seconds"
        try:
            for response in asyncio.as_completed(tasks, timeout=CONNECT_TIMEOUT_SECONDS):
                try:
                    status = for_code((await response).topics[0][0])
                except (OSError, KafkaError) as error:
                    reason = str(error) or reason
                    continue
                if status.errno and not status.retriable and status is not UnknownTopicOrPartitionError:
                    raise status(self.address.topic)
                return status is not UnknownTopicOrPartitionError
        finally:
            for task in tasks:
                task.cancel()
        protocol = self._security["security_protocol"]
        raise UnreachableError(f"cannot reach Kafka at {self.address.servers} over {protocol}: {reason}")

    async def _request_metadata(self, host: str, port: int) -> Any:
        with closing(await create_conn(host, port, **self._security)) as connection:
            request = MetadataRequest([self.address.topic], allow_auto_topic_creation=False)
            return await connection.send(request)
