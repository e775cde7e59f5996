"""The package works as users install it, away from the checkout."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.processes import run_command
from benchmarks.uv import CHECKOUT, NO_UV, find_uv
from tests.support.helpers import compute_digest
from tests.support.kafka import reserve_port, wait_until
from tests.support.manual import Job

CONSTRAINTS = CHECKOUT / "constraints.txt"


@pytest.mark.slow
def test_the_wheel_runs_the_demo_and_with_its_extra_serves_the_page(tmp_path, monkeypatch):
    uv = find_uv() or pytest.skip(NO_UV)
    # Nothing can then be imported from the checkout.
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run_command(uv, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, CHECKOUT)
    [wheel] = tmp_path.glob("*.whl")
    run_command(uv, "venv", "--python", sys.executable, "env")
    install = uv, "pip", "install", "--python", "env", "--constraints", CONSTRAINTS
    run_command(*install, wheel)

    assert run_command("env/bin/ingest", "demo")
    window = "--from", "2024-01-01", "--to", "2024-01-04"
    count, _ = run_command("env/bin/replay", *window, "--format", "digest").split()
    assert int(count) > 0

    Path("orders.csv").write_text("time,instrument,quantity\n2024-01-01T12:00Z,SIM:BTC,2\n")
    with reserve_port() as port:
        on_dask = "backtest", "orders.csv", *window, "--out", "run", "--scheduler", f"tcp://127.0.0.1:{port}"
        for extra, command in (("web", ("serve", "--port", 0)), ("cluster", on_dask)):
            with pytest.raises(ChildProcessError, match=rf"^replay: .*install.*\[{extra}\].*$"):
                run_command("env/bin/replay", *command)

    run_command(*install, f"{wheel}[web]")
    with Job(["env/bin/replay", "serve", "--port", "0"], tmp_path, None) as server:
        url = wait_until(lambda: re.search(r"(http://\S+)\s", server.output))[1]
        page = httpx.get(url, timeout=60).raise_for_status().text
        linked = re.findall(r'(?:src|href)="(?!data:|#)([^"]+)"', page)
        scripts = [path.name for path in (CHECKOUT / "replay/monitor/static").iterdir()]
        assert any("plotly" in path for path in linked)
        for path in {*linked, *scripts}:
            assert httpx.get(httpx.URL(url).join(path), timeout=60).raise_for_status().content


def test_bash_completes_commands_options_and_choices(cli, lake, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("REPLAY_LAKE", str(lake))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    for command in ("replay", "ingest"):
        assert cli(command, "--install-completion", "--shell", "bash").status == 0
    keys = "ingest dem\t >/dev/null\nreplay --fr\t1971-01-01 --to now --form\tdig\t\n"
    bash = subprocess.run(["bash", "-i"], input=keys, capture_output=True, text=True, start_new_session=True)
    assert bash.stdout == f"{compute_digest(lake)}\n", bash.stderr


def test_constraints_hold_one_pin_a_package_and_no_address():
    lines = CONSTRAINTS.read_text().splitlines()
    assert [line for line in lines if not re.fullmatch(r"[a-z0-9-]+==[\w.!]+", line)] == []
    assert len({line.partition("==")[0] for line in lines}) == len(lines)


def test_every_dependency_is_pinned():
    pyproject = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    project = pyproject["project"]
    extras = project.get("optional-dependencies", {}).values()
    groups = [project["dependencies"], pyproject["dependency-groups"]["dev"], *extras]
    required = {canonicalize_name(Requirement(line).name) for group in groups for line in group}
    pinned = {line.partition("==")[0] for line in CONSTRAINTS.read_text().splitlines()}
    assert required - pinned - {project["name"]} == set(), "run `make constraints`"
