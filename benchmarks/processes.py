"""Child processes, for what the benchmark's own process would distort: memory and start-up."""

import multiprocessing
import re
import resource
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def run_command(*command: object) -> str:
    """Return the standard output of `command`, or raise `ChildProcessError` with its standard error."""
    process = subprocess.run([str(part) for part in command], capture_output=True, text=True, check=False)
    if process.returncode:
        raise ChildProcessError(process.stderr.strip() or f"{command[0]} exited with {process.returncode}")
    return process.stdout


def with_peak_memory[T](work: Callable[[], T]) -> tuple[T, int]:
    """Run picklable `work` in a new interpreter, and return its result and peak resident bytes."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result(), pool.submit(_get_peak_resident_bytes).result()


def _get_peak_resident_bytes() -> int:
    # Linux carries ru_maxrss across exec, so there it would report the parent's peak.
    status = Path("/proc/self/status")
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(peak[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # In bytes on macOS.
