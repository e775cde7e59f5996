"""The wall clock's two effects on a stream: paced replay, and the idle timeout."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from replay.columnar.batch import Batch
from replay.errors import InputError
from replay.stream.markers import CaughtUp, Items, Quiet
from replay.stream.source import HEARTBEAT_INTERVAL_SECONDS
from replay.times import EARLIEST, SECOND


@dataclass(frozen=True)
class Pace:
    """Replay at `speed` times real time, counted from the first event. Tests inject the clock."""

    speed: float
    monotonic: Callable[[], float] = field(default=time.monotonic, repr=False)
    sleep: Callable[[float], None] = field(default=time.sleep, repr=False)

    def __post_init__(self) -> None:
        if not 0 < self.speed < float("inf"):
            raise InputError(f"the speed must be above zero, not {self.speed}")

    def delay_items(self, items: Items) -> Items:
        origin: tuple[int, float] | None = None
        reached = EARLIEST

        def wait_until(target_ns: int) -> Items:
            nonlocal origin, reached
            start_ns, start_seconds = origin = origin or (target_ns, self.monotonic())
            deadline = (target_ns - start_ns) / SECOND / self.speed

            def get_stream_time() -> int:
                return start_ns + int((self.monotonic() - start_seconds) * self.speed * SECOND)

            while (remaining_seconds := deadline - (self.monotonic() - start_seconds)) > 1e-6:
                self.sleep(min(remaining_seconds, HEARTBEAT_INTERVAL_SECONDS))
                yield Batch({}, min(get_stream_time(), target_ns - 1))
            reached = max(target_ns, get_stream_time())

        for item in items:
            if isinstance(item, CaughtUp):
                yield item
                yield from items
                return
            if not isinstance(item, Batch):
                yield from wait_until(item.available_at)
            while isinstance(item, Batch) and len(item):
                yield from wait_until(int(item.times[0]))
                yield item.slice_window(EARLIEST, reached)
                item = item.slice_window(reached, item.until)
            yield item


def emit_idle_markers(items: Items, timeout_ns: int) -> Items:
    """Insert one `Quiet` whenever a live stream's watermark does not advance for `timeout_ns`."""
    until, last_advance_ns, is_live = EARLIEST, time.monotonic_ns(), False
    for item in items:
        is_live |= isinstance(item, CaughtUp)
        has_advanced = not isinstance(item, Batch) or item.until > until
        until = item.until if isinstance(item, Batch) else until
        if is_live and not has_advanced and time.monotonic_ns() - last_advance_ns > timeout_ns:
            last_advance_ns = 2**63
            yield Quiet(until)
        yield item
        if has_advanced:
            last_advance_ns = time.monotonic_ns()
