"""Peers that are installed apart from our dependencies, and driven as child processes."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.processes import run_command
from benchmarks.uv import NO_UV, TOOLS, find_uv

PYTHON = "3.14"
"""The newest for which the peers have wheels."""

type SendCommand = Callable[[str], str]


def install_peer(name: str, *requirements: str) -> Path:
    """Return the Python of the environment `name`, or raise `ChildProcessError` with the reason."""
    if not (uv := find_uv()):
        raise ChildProcessError(NO_UV)
    run_command(uv, "venv", "--quiet", "--allow-existing", "--python", PYTHON, TOOLS / name)
    run_command(uv, "pip", "install", "--quiet", "--python", TOOLS / name, *requirements)
    return TOOLS / name / "bin" / "python"


@contextmanager
def start_driver(python: Path, name: str, *arguments: object) -> Iterator[SendCommand]:
    """Start the script `name` in this directory, which replies to each line of input with one line."""
    command = [python, "-I", "-u", Path(__file__).with_name(name), *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def send_command(line: str) -> str:
            assert process.stdout is not None
            print(line, file=process.stdin, flush=True)
            if not (reply := process.stdout.readline()):
                raise ChildProcessError(f"{name} exited with {process.wait()}")
            return reply

        yield send_command
