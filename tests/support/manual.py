"""Runs the code blocks of a page of the manual in order, in one directory."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.support.kafka import wait_until

BASH = ["bash", "-euo", "pipefail", "-c"]
TIMEOUT_SECONDS = 300
# One process for a page, so that its Python blocks share their variables.
INTERPRETER = """
import json as _json, sys as _sys
_done, _sys.stdout = _sys.stdout, _sys.stderr
for _line in _sys.stdin:
    exec(_json.loads(_line))
    print("done", file=_done, flush=True)
"""


class CodeBlock(NamedTuple):
    language: str
    code: str


def parse_code_blocks(text):
    """Return all code blocks, also those in lists and quotes, and indented ones, which have no language."""
    tokens = MarkdownIt().parse(text)
    return [
        CodeBlock(token.info.strip(), token.content)
        for token in tokens
        if token.type in ("fence", "code_block")
    ]


def is_runnable_or_prose(block):
    if block.language == "text":
        return not re.search(r"^\s*(\$|>>>|replay|ingest|make|uv|pip|export|import) ", block.code, re.M)
    return block.language in ("sh", "python", "toml")


class Job:
    """A process and its children, with all that they print in one file."""

    def __init__(self, command, directory, environment, **pipes):
        self.command, self.started_ns = command, time.time_ns()
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log} | pipes
        self.process = subprocess.Popen(command, cwd=directory, env=environment, process_group=0, **streams)

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def __str__(self):
        return f"{self.command[-1]}\n{self.output[-3000:]}"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self._log, self.process, suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


class PageRunner:
    """`readiness_checks` maps the pattern of each long-running command to a predicate on its `Job`.

    Such a command runs until the end of its block, or with `&` to the end of the page.
    """

    def __init__(self, directory, environment, readiness_checks=None):
        self.directory, self.environment, self._readiness_checks = (
            directory,
            environment,
            readiness_checks or {},
        )

    def run_blocks(self, blocks):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with self._start_job([sys.executable, "-c", INTERPRETER], **pipes) as python, ExitStack() as page:
            for language, code in blocks:
                if language == "sh":
                    self._run_shell_block(code, page)
                elif language == "toml":
                    self._check_options(tomllib.loads(code))
                elif language == "python" and (is_ready := self._find_readiness_check(code)):
                    with self._run_in_background([sys.executable, "-c", code], is_ready):
                        pass
                elif language == "python":
                    print(json.dumps(code), file=python.process.stdin, flush=True)
                    assert python.process.stdout.readline() == "done\n", f"{code}\n{python.output[-3000:]}"

    def run(self, script):
        # Bash would let a command before `&&` fail unnoticed.
        with self._start_job([*BASH, script.replace(" && ", "\n")]) as job:
            assert job.process.wait(TIMEOUT_SECONDS) == 0, str(job)
            return job.output

    def _start_job(self, command, **pipes):
        return Job(command, self.directory, self.environment, **pipes)

    def _find_readiness_check(self, code):
        code = re.sub(r" # .*", "", code)
        return next(
            (is_ready for pattern, is_ready in self._readiness_checks.items() if re.search(pattern, code)),
            None,
        )

    def _run_shell_block(self, code, page):
        with ExitStack() as block:
            for is_ready, lines in groupby(
                code.replace("\\\n", " ").splitlines(), self._find_readiness_check
            ):
                if is_ready is None:
                    self.run("\n".join(lines))
                    continue
                for line in lines:
                    command, in_background = re.subn(r"\s&(\s+# .*)?$", "", line)
                    (page if in_background else block).enter_context(
                        self._run_in_background([*BASH, command], is_ready)
                    )

    @contextmanager
    def _run_in_background(self, command, is_ready):
        def has_started():
            # Some checks are expensive, and would starve the job of CPU time.
            time.sleep(0.2)
            assert job.process.poll() is None, str(job)
            return is_ready(job)

        with self._start_job(command) as job:
            try:
                wait_until(has_started, TIMEOUT_SECONDS)
            except AssertionError as error:
                error.add_note(str(job))
                raise
            yield
            assert job.process.poll() is None, str(job)
            assert "Traceback" not in job.output, str(job)
            os.killpg(job.process.pid, signal.SIGTERM)
            job.process.wait(TIMEOUT_SECONDS)

    def _check_options(self, table, command=()):
        """Each key must be an option of the command that its table names."""
        for name, value in table.items():
            if isinstance(value, dict):
                self._check_options(value, (*command, name))
            else:
                assert f"--{name.replace('_', '-')}" in self.run(
                    " ".join([*(command or ["replay"]), "--help"])
                )
