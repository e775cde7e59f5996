"""The recorder's default clock."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from replay.errors import LakeError
from replay.times import SECOND, to_text

MAX_CLOCK_STEP_NS = 10 * SECOND
_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")


class _ClockBaseline(msgspec.Struct):
    boot_id: str | None
    offset_ns: int
    """The wall clock minus the boot-time clock, at the last accepted reading."""
    has_jumped: bool = False


class CheckedClock:
    """The wall clock. It raises `LakeError` after a step that the boot-time clock does not share.

    `available_at` never decreases, so one value in the far future would delay every later event until then.
    The baseline is stored at `path`, so that a restart does not accept the step.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._boot_id = _BOOT_ID_PATH.read_text().strip() if _BOOT_ID_PATH.exists() else None
        self._offset_ns = time.time_ns() - _read_boot_time_ns()
        self._stored = _ClockBaseline(None, 0)
        with suppress(FileNotFoundError, msgspec.DecodeError):
            stored = msgspec.json.decode(path.read_bytes(), type=_ClockBaseline)
            # A reboot changes the offset, but must not clear a detected jump.
            if stored.has_jumped or (self._boot_id and stored.boot_id == self._boot_id):
                self._stored, self._offset_ns = stored, stored.offset_ns
        self()

    def __call__(self) -> int:
        # Two readings bound the offset, however long the process is paused between them.
        before, now, after = _read_boot_time_ns(), time.time_ns(), _read_boot_time_ns()
        step_ns = min(max(self._offset_ns, now - after), now - before) - self._offset_ns
        if not (has_jumped := abs(step_ns) > MAX_CLOCK_STEP_NS):
            self._offset_ns += step_ns
        if has_jumped != self._stored.has_jumped or abs(self._offset_ns - self._stored.offset_ns) > SECOND:
            self._stored = _ClockBaseline(self._boot_id, self._offset_ns, has_jumped)
            # On a full disk, the journal's next write reports the error.
            with suppress(OSError):
                self._path.write_bytes(msgspec.json.encode(self._stored))
        if has_jumped:
            raise LakeError(
                f"the system clock jumped by {step_ns / SECOND:+,.0f} s to {to_text(now)}, so recording "
                "stopped. If that time is wrong, correct the clock and start the recorder again. If it is "
                f"right, delete {self._path} first"
            )
        return now


def _read_boot_time_ns() -> int:
    """Return a monotonic time that also advances while the machine is suspended."""
    if sys.platform == "win32":
        return time.monotonic_ns()
    return time.clock_gettime_ns(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
