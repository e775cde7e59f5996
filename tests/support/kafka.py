"""Real Kafka brokers for tests, and plain clients that see a topic as any other tool would."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete
from aiokafka.errors import KafkaError

import ingest
import replay
from replay.live.kafka import publish
from replay.times import HOUR, to_ns
from tests.support.helpers import make_bars

CHECKOUT = Path(__file__).parents[2]
START = to_ns("2024-01-01")


def get_hour_ns(number):
    """Return the `available_at` of hourly bar `number`, counting from 1."""
    return START + number * HOUR


def add_hours(lake, first, last):
    closes = [100 + number % 2 for number in range(first, last + 1)]
    ingest.append(lake, "bar", make_bars(closes, start=get_hour_ns(first - 1)))


def publish_hours(lake, topic, first, last, **filters):
    return publish(replay.Lake(lake).stream(get_hour_ns(first - 1), get_hour_ns(last), **filters), topic.url)


def skip_or_fail(reason):
    """CI sets the variable, so that it cannot pass by skipping."""
    (pytest.fail if os.environ.get("REPLAY_REQUIRE_KAFKA") else pytest.skip)(reason)


def require_programs(*names):
    for name in names:
        shutil.which(name) or skip_or_fail(f"{name} is not installed")


def wait_until(predicate, timeout_seconds=90):
    """Return the first true result of `predicate`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"the condition was not met in {timeout_seconds} seconds"
        time.sleep(0.05)
    return value


@contextmanager
def reserve_port():
    """Yield a loopback port that refuses connections, and that no other process can bind."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(reserve_port()) for _ in range(count)]


@contextmanager
def start_container_broker():
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    [port] = find_free_ports(1)
    service = read_compose_services()["kafka"]
    container = DockerContainer(service["image"]).with_bind_ports(9092, ("127.0.0.1", port))
    for name, value in service["environment"].items():
        container.with_env(
            name, str(value).replace("127.0.0.1:9092", f"127.0.0.1:{port}").replace("kafka:", "localhost:")
        )
    with container.waiting_for(LogMessageWaitStrategy("Kafka Server started")):
        yield f"127.0.0.1:{port}"


def is_docker_running():
    is_set_up = "DOCKER_HOST" in os.environ or Path("/var/run/docker.sock").exists()
    return (
        is_set_up
        and shutil.which("docker")
        and not subprocess.run(["docker", "info"], capture_output=True).returncode
    )


def read_compose_services():
    import yaml

    return yaml.safe_load((CHECKOUT / "compose/compose.yaml").read_text())["services"]


class LocalBroker:
    """A broker that a test may kill. It has a plain listener, and one with TLS and SASL.

    `voters` lists the id and controller port of each node of its cluster. By default it is the only node.
    """

    PASSWORD = "correct-horse-battery"

    def __init__(self, directory, node_id=1, voters=None, properties=()):
        self._directory, (self._port, controller, secure) = directory, find_free_ports(3)
        voters = voters or {node_id: controller}
        self._controller = voters[node_id]
        self.servers, self.secure_servers = f"127.0.0.1:{self._port}", f"127.0.0.1:{secure}"
        self.certificate, key = directory / "certificate.pem", directory / "key.pem"
        request = "openssl req -x509 -newkey rsa:2048 -nodes -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(
            [*request.split(), "-subj", f"/CN=node{node_id}", "-keyout", key, "-out", self.certificate],
            check=True,
            capture_output=True,
        )
        key.write_text(key.read_text() + self.certificate.read_text())
        self._properties = [
            f"listeners=PLAINTEXT://{self.servers},SASL_SSL://{self.secure_servers},"
            f"CONTROLLER://127.0.0.1:{self._controller}",
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT",
            f"node.id={node_id}",
            "controller.quorum.voters=" + ",".join(f"{id}@127.0.0.1:{port}" for id, port in voters.items()),
            "sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            *(
                f"listener.name.sasl_ssl.scram-sha-{bits}.sasl.jaas.config="
                "org.apache.kafka.common.security.scram.ScramLoginModule required;"
                for bits in (256, 512)
            ),
            "listener.name.sasl_ssl.plain.sasl.jaas.config="
            f'org.apache.kafka.common.security.plain.PlainLoginModule required user_ann="{self.PASSWORD}";',
            "ssl.keystore.type=PEM",
            f"ssl.keystore.location={key}",
            # A killed broker can restart once its old session has expired.
            "broker.heartbeat.interval.ms=500",
            "broker.session.timeout.ms=3000",
            *properties,
        ]

    def start(self):
        self.spawn_process()
        self.wait_until_ready()

    def spawn_process(self):
        arguments = [self._directory, self._port, self._controller, *self._properties]
        users = (f"--add-scram=SCRAM-SHA-{bits}=[name=ann,password={self.PASSWORD}]" for bits in (256, 512))
        environment = os.environ | {"KAFKA_FORMAT_OPTIONS": " ".join(users)}
        with (self._directory / "log").open("a") as log:
            self._process = subprocess.Popen(
                [CHECKOUT / "compose/broker.sh", *map(str, arguments)],
                stdout=log,
                stderr=log,
                env=environment,
            )

    def wait_until_ready(self):
        wait_until(self._is_ready, timeout_seconds=300)

    def _is_ready(self):
        assert self._process.poll() is None, (self._directory / "log").read_text()
        with suppress(KafkaError):
            return RawTopicClient(self.servers, "").run_admin(lambda admin: admin.describe_cluster())[
                "brokers"
            ]

    def kill_process(self):
        self._process.kill()
        self._process.wait()


class RawTopicClient:
    """A topic, handled without any of this package's code."""

    def __init__(self, servers, name):
        self.servers, self.name, self.url = servers, name, f"kafka://{servers}/{name}"
        self._partition = TopicPartition(name, 0)

    def run_admin(self, action):
        async def run_action():
            admin = AIOKafkaAdminClient(bootstrap_servers=self.servers)
            try:
                await admin.start()
                return await action(admin)
            finally:
                await admin.close()

        return asyncio.run(run_action())

    def is_created(self):
        return self.name in self.run_admin(lambda admin: admin.list_topics())

    def create_topic(self, partitions=1, **settings):
        self.run_admin(
            lambda admin: admin.create_topics([NewTopic(self.name, partitions, 1, None, settings)])
        )
        wait_until(self.is_created)

    def expire_before(self, offset):
        self.run_admin(lambda admin: admin.delete_records({self._partition: RecordsToDelete(offset)}))

    def read_records(self, isolation="read_committed"):
        async def read():
            async with AIOKafkaConsumer(
                bootstrap_servers=self.servers, isolation_level=isolation, auto_offset_reset="earliest"
            ) as consumer:
                consumer.assign([self._partition])
                stop, records = (await consumer.end_offsets([self._partition]))[self._partition], []
                while await consumer.position(self._partition) < stop:
                    records += (await consumer.getmany(timeout_ms=20)).get(self._partition, [])
                return records

        return asyncio.run(read()) if self.is_created() else []

    def read_events(self):
        return [record for record in self.read_records() if record.key is not None]

    def read_seals(self):
        return [json.loads(record.value) for record in self.read_records() if record.key is None]

    def write_records(self, records, die_in_transaction=False):
        """Each is a `ConsumerRecord`, or the bytes of a message without headers."""

        async def write():
            name = f"pit-replay-{self.name}" if die_in_transaction else None
            async with AIOKafkaProducer(bootstrap_servers=self.servers, transactional_id=name) as producer:
                if die_in_transaction:
                    await producer.begin_transaction()
                for record in records:
                    value, key, headers = (
                        (record, None, [])
                        if isinstance(record, bytes)
                        else (record.value, record.key, list(record.headers))
                    )
                    await producer.send(self.name, value, key, partition=0, headers=headers)

        asyncio.run(write())
