import gc
import os
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

lazy import replay
lazy from tests.support.kafka import RawTopicClient, is_docker_running, skip_or_fail, start_container_broker

# Nothing here uses BLAS, whose threads would spin at the start of every process.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Commits sync their files, so lakes go in memory where there is room. Set TMPDIR to keep them."""
    memory = Path("/dev/shm")
    if "TMPDIR" in os.environ or not os.access(memory, os.W_OK):
        return
    # Some tests install the package there, and run it.
    if shutil.disk_usage(memory).free > 8 * 2**30 and not os.statvfs(memory).f_flag & os.ST_NOEXEC:
        directory = tempfile.TemporaryDirectory(prefix="pit-replay-", dir=memory, ignore_cleanup_errors=True)
        os.environ["TMPDIR"] = tempfile.tempdir = directory.name
        config.add_cleanup(directory.cleanup)


def pytest_collection_finish():
    """The modules and the collected tests stay alive, so no garbage collection needs to traverse them."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("REPLAY_LAKE", "REPLAY_CHECKS", "REPLAY_KAFKA_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def lake(tmp_path):
    """Return the path for a lake that does not exist yet."""
    return tmp_path / "lake"


@pytest.fixture(scope="session")
def samples():
    directory = os.environ.get("REPLAY_SAMPLES")
    if not directory or not Path(directory).is_dir():
        pytest.skip("REPLAY_SAMPLES does not name a directory of vendors' sample files")
    return Path(directory)


@pytest.fixture
def cli(capfdbinary):
    """Return a function that runs `replay` or `ingest` in this process and captures its status and output."""
    from tests.support.helpers import CommandResult, import_main

    def run(command, *arguments):
        capfdbinary.readouterr()
        status = import_main(command)([str(argument) for argument in arguments])
        out, err = capfdbinary.readouterr()
        return CommandResult(status, out, err.decode())

    return run


@pytest.fixture
def start_command():
    """Return a function that starts a command as a process that does not outlive the test."""
    from tests.support.helpers import spawn_command

    processes = []

    def start_command(*arguments, **options):
        processes.append(spawn_command(*arguments, **options))
        return processes[-1]

    yield start_command
    for process in processes:
        with process:
            process.kill()


@pytest.fixture(scope="session")
def broker():
    if servers := os.environ.get("REPLAY_TEST_KAFKA"):
        yield servers
    elif is_docker_running():
        with start_container_broker() as servers:
            yield servers
    else:
        skip_or_fail(
            "no Kafka: start Docker, or run compose/broker.sh and set REPLAY_TEST_KAFKA=127.0.0.1:9092"
        )


@pytest.fixture
def new_topic(broker):
    """Return a function that names a new topic. The topics are deleted afterwards."""
    names = []

    def create_client():
        names.append(f"test-{uuid.uuid4().hex}")
        return RawTopicClient(broker, names[-1])

    yield create_client
    RawTopicClient(broker, "").run_admin(lambda admin: admin.delete_topics(names))


@pytest.fixture
def topic(new_topic):
    return new_topic()


@pytest.fixture
def get_warnings(recwarn):
    """Return a function that returns the text of the test's `ReplayWarning`s so far."""
    return lambda: "\n".join(str(each.message) for each in recwarn if each.category is replay.ReplayWarning)
