"""Runs every code block of the manual, against servers on loopback.

A page's blocks run in order, in a directory that contains the demo lake. Those for a clone run in a clone.
"""

import os
import re
import shutil
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import boto3
import httpx
import pytest
from aiokafka.errors import KafkaError

import replay
from benchmarks.processes import run_command
from benchmarks.uv import NO_UV, find_uv
from docs.build_api import build_page
from tests.support.binance_archive import make_kline_rows
from tests.support.dask_cluster import start_dask_cluster
from tests.support.exchange_server import get_now_ms, make_kline
from tests.support.helpers import import_main, read_events
from tests.support.kafka import RawTopicClient, find_free_ports, require_programs, skip_or_fail
from tests.support.manual import CodeBlock, PageRunner, is_runnable_or_prose, parse_code_blocks
from tests.support.polygon_server import API_KEY
from tests.support.vendors import COMPANYFACTS, serve_vendors, to_ms

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
BLOCKS = {name: parse_code_blocks(page.read_text()) for name, page in PAGES.items()}
MAKES, INSTALLS, QLIB = r"^make ", r"\bpip install ", r"^import qlib"
SCHEDULER = "tcp://head:8786"
OPTIONS = "replay.serve.port = 0\ningest.binance.rate = 10_000\ningest.polygon.rate = 10_000\n"
EXPECTED_INSTRUMENTS = {
    "exchanges": {"BINANCE:BTCUSDT", "BINANCEUSDM:ETHUSDT", "US:AAPL", "XNYS:BRK.B", "US:OLD", "US:LPA"},
    "research": {"US:AAPL"},
    "vendors": {"BINANCE:BTCUSDT", "BINANCE:ETHUSDT", "BINANCEUSDM:BTCUSDT", "US:AAPL"},
}
"""What a page leaves in its lake. A backfill that finds nothing exits with 0 too."""


def find_blocks(pattern, page):
    return [block for block in BLOCKS[page] if re.search(pattern, block.code, re.MULTILINE)]


def find_pages(pattern):
    return [page for page in PAGES if find_blocks(pattern, page)]


def prepend_to_path(*directories):
    return os.pathsep.join(map(str, [*directories, os.environ["PATH"]]))


@pytest.fixture(scope="module")
def demo_lake(tmp_path_factory):
    lake = tmp_path_factory.mktemp("docs") / "lake"
    assert import_main("ingest")(["demo", "--lake", str(lake)]) == 0
    return lake


class ManualEnvironment:
    """The manual's prerequisites: a lake, a few files, vendors, and free ports."""

    def __init__(self, directory, exchange, archive):
        self.directory, self.lake, self._exchange = directory, directory / "lake", exchange
        for name in ("examples", "compose"):
            shutil.copytree(ROOT / name, directory / name)
        month = archive.publish_file(
            "2024-01", [",".join(map(str, make_kline(to_ms("2024-01-01"))))], data="1m"
        )
        (directory / Path(month).name).write_bytes(archive.files[month])
        archive.publish_file("2024-01", make_kline_rows("2024-01-01", 31 * 24))
        (directory / "CIK0001997711.json").write_bytes(COMPANYFACTS)
        (directory / "pit-replay.toml").write_text(OPTIONS)
        boto3.client("s3").create_bucket(Bucket="desk")

        kafka_port, controller_port = find_free_ports(2)
        self._topic = RawTopicClient(f"127.0.0.1:{kafka_port}", "market")
        self.substitutions = {
            "POLYGON_API_KEY=...": f"POLYGON_API_KEY={API_KEY}",
            "https://data.binance.vision": archive.url,
            "kafka-data 9092": f"kafka-data {kafka_port} {controller_port}",
            "127.0.0.1:9092": self._topic.servers,
        }

    def run_blocks(self, blocks):
        readiness_checks = {
            r"broker\.sh": self._list_brokers,
            r"live --ccxt|live_feed\(": self._push_and_read_bar,
            r"ingest live(?!.*--stdin)": self._read_recorded_events,
            r"replay publish.*--follow": lambda job: self._topic.read_seals(),
            r"replay run.*--follow": lambda job: re.search("open orders [1-9]", job.output),
            r"replay serve": self._is_serving,
            r"replay tap(?!.*--count)": lambda job: '"status":"live"' in job.output.replace(" ", ""),
            r"--follow(?!.*--to)|kcat -C|replay\.LIVE|FastStream\(": lambda job: "SIM:" in job.output,
        }
        environment = os.environ | {"PATH": prepend_to_path(BIN), "PYTHONUNBUFFERED": "1"}
        PageRunner(self.directory, environment, readiness_checks).run_blocks(
            map(self._substitute_placeholders, blocks)
        )

    def _substitute_placeholders(self, block):
        code = block.code
        for placeholder, value in self.substitutions.items():
            code = code.replace(placeholder, value)
        assert not re.search(r"://(?!127\.0\.0\.1:|desk/)", code), "an address needs a substitute on loopback"
        return CodeBlock(block.language, code)

    def _list_brokers(self, job):
        with suppress(KafkaError):
            return self._topic.run_admin(lambda admin: admin.describe_cluster())["brokers"]

    def _read_recorded_events(self, job, **filters):
        lake = re.search(r"--lake (\w+)", job.command[-1])
        with suppress(replay.LakeError):
            path = self.directory / lake[1] if lake else self.lake
            return read_events(path, start=job.started_ns, as_recorded=True, **filters)

    def _push_and_read_bar(self, job):
        # A new price each time, as an earlier recorder may have stored this bar.
        self._exchange.push_kline(
            make_kline((get_now_ms() // 60_000 - 1) * 60_000, 1 + get_now_ms() % 8_000), closed=True
        )
        return self._read_recorded_events(job, kinds="bar")

    def _is_serving(self, job):
        return (url := re.search(r"http://127\S+\s", job.output)) and httpx.get(url[0].strip()).is_success


@pytest.fixture
def manual(demo_lake, tmp_path, monkeypatch):
    shutil.copytree(demo_lake, tmp_path / "lake")
    with serve_vendors(monkeypatch) as servers:
        yield ManualEnvironment(tmp_path, *servers)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """It holds the last commit, so a file that was never added is missed here."""
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PATH", prepend_to_path(Path(find_uv() or pytest.skip(NO_UV)).parent))
    run_command("git", "clone", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve_and_every_block_is_runnable(page):
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", PAGES[page].read_text()):
        assert (PAGES[page].parent / target).exists(), target
    unrun = [block for block in BLOCKS[page] if not is_runnable_or_prose(block)]
    assert unrun == [], "write commands as `sh`, code as `python`, options as `toml` and output as `text`"


def test_api_reference_matches_the_docstrings():
    assert PAGES["api"].read_text() == build_page(), "run `make docs`"


@pytest.mark.parametrize(
    "text",
    [
        "```console\n$ replay verify\n```",
        "```\nreplay verify\n```",
        "    replay verify",
        "~~~text\nmake test",
    ],
)
def test_commands_in_other_block_types_are_detected(text):
    assert [is_runnable_or_prose(block) for block in parse_code_blocks(text)] == [False]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCKS[page] != find_blocks(MAKES, page)])
def test_a_pages_examples_run(page, manual):
    if find_blocks("kafka://", page):
        # The page starts a broker of its own, but is skipped with the other Kafka tests.
        os.environ.get("REPLAY_TEST_KAFKA") or skip_or_fail("REPLAY_TEST_KAFKA is not set")
        require_programs("java", "mvn", "kcat")
    skipped = find_blocks(f"{MAKES}|{INSTALLS}|{QLIB}", page)
    with ExitStack() as stack:
        if find_blocks(SCHEDULER, page):
            manual.substitutions[SCHEDULER] = stack.enter_context(
                start_dask_cluster(manual.directory, count=1)
            )
        manual.run_blocks([block for block in BLOCKS[page] if block not in skipped])
    if page in EXPECTED_INSTRUMENTS:
        stats = replay.Lake(manual.lake).stats(as_of="now", by_instrument=True)
        assert EXPECTED_INSTRUMENTS[page] <= set(stats["instrument"])


@pytest.mark.slow
@pytest.mark.parametrize("page", find_pages(QLIB))
def test_qlib_reads_what_the_page_built(page, manual):
    python = os.environ.get("REPLAY_TEST_QLIB") or pytest.skip(
        "Qlib has no build for this Python: name one that has it in REPLAY_TEST_QLIB"
    )
    manual.run_blocks(find_blocks("ingest pipeline --data-type stocks_daily", page))
    for block in find_blocks(QLIB, page):
        (manual.directory / "example.py").write_text(block.code)
        assert "AAPL" in PageRunner(manual.directory, os.environ).run(f"{python} example.py")


@pytest.mark.slow
@pytest.mark.parametrize("page", find_pages(INSTALLS))
def test_a_clone_installs(page, clone):
    directories = [directory for directory in os.get_exec_path() if Path(directory) != BIN]
    path = os.pathsep.join([str(Path(sys.base_prefix, "bin")), *directories])
    for block in find_blocks(INSTALLS, page):
        PageRunner(clone, os.environ | {"PATH": path}).run(block.code)


@pytest.mark.slow
@pytest.mark.parametrize("page", find_pages(MAKES))
def test_makes_targets_run(page, clone):
    """The targets reuse this environment, which `make install` built, and do a small part of their work."""
    (clone / ".venv").mkdir()
    (clone / ".venv/bin").symlink_to(BIN)
    for stamp in (".installed", ".installed-dev"):
        (clone / ".venv" / stamp).touch()
    part = "size --scale 0.01" if find_blocks("make bench", page) else "-n 0 tests/replay/test_options.py"
    runner = PageRunner(clone, os.environ | {"MAKEFLAGS": f"BIN={BIN}", "ARGS": part})
    for block in find_blocks(MAKES, page):
        runner.run(block.code)
