"""Raises `LakeError` in a forked process wherever Polars would deadlock or Delta would panic."""

import os
import re
from contextlib import suppress
from pathlib import Path

from replay.errors import LakeError

_THREADS_DIRECTORY = Path("/proc/self/task")
_POLARS_THREAD_NAME = re.compile(r"polars-\d|async-exec")

_delta_pid: int | None = None
"""The process that started Delta's runtime."""
_unsafe_pid: int | None = None
"""The process that had started Polars' threads or opened a journal. No child of it can use a lake."""


def require_unforked() -> None:
    """Raise `LakeError` if this process was forked after Polars' threads started or a journal was opened."""
    _require_same_process(_unsafe_pid)


def register_journal_use() -> None:
    """Raise as `require_unforked`, and make it raise in later forks: SQLite's state does not survive one."""
    global _unsafe_pid
    require_unforked()
    _unsafe_pid = os.getpid()


def register_delta_use() -> None:
    """Raise `LakeError` if Delta's runtime is a parent's. A loaded version needs no runtime."""
    global _delta_pid
    _require_same_process(_delta_pid)
    _delta_pid = os.getpid()


def _require_same_process(pid: int | None) -> None:
    if pid is not None and pid != os.getpid():
        raise LakeError(
            f"cannot use a lake in a process forked from process {pid}, which had used Polars or a lake: "
            "their threads do not survive a fork. Use multiprocessing.get_context('spawn')"
        )


def _detect_polars_threads() -> None:
    global _unsafe_pid
    if not _THREADS_DIRECTORY.exists():
        _unsafe_pid = _unsafe_pid or _delta_pid  # Assume that opening a lake started them.
    for path in _THREADS_DIRECTORY.glob("*/comm"):
        with suppress(OSError):  # The thread has exited.
            if _POLARS_THREAD_NAME.match(path.read_text(errors="replace")):
                _unsafe_pid = _unsafe_pid or os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_detect_polars_threads)
