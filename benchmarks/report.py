"""The rows of the table: what was measured, against what, and whether it meets its target."""

import os
import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path


def _format_line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


HEADER = (
    _format_line("Measure", "Ours", "Peer", "Ratio", "Target", "Result") + "\n" + _format_line(*["---"] * 6)
)


@dataclass(frozen=True)
class Measurement:
    value: float
    unit: str

    def __str__(self) -> str:
        digits = ",.0f" if self.value >= 100 else "#.3g"
        return f"{self.value:{digits}} {self.unit}"


def to_rate(count: int, seconds: float) -> Measurement:
    return Measurement(count / seconds / 1e6, "M/s")


def to_duration(seconds: float) -> Measurement:
    return Measurement(seconds * 1e3, "ms")


def to_memory(size_bytes: int) -> Measurement:
    return Measurement(size_bytes / 1e6, "MB")


@dataclass(frozen=True)
class Target:
    """A bound on the ratio of ours to the peer's or, if `absolute`, on our own figure."""

    bound: float
    is_floor: bool
    is_absolute: bool = False


def at_least(bound: float, *, absolute: bool = False) -> Target:
    return Target(bound, is_floor=True, is_absolute=absolute)


def at_most(bound: float, *, absolute: bool = False) -> Target:
    return Target(bound, is_floor=False, is_absolute=absolute)


@dataclass(frozen=True)
class ResultRow:
    measure: str
    ours: Measurement
    target: Target
    peer: Measurement | None = None
    peer_name: str = ""

    @property
    def ratio(self) -> float | None:
        return self.ours.value / self.peer.value if self.peer else None

    @property
    def is_met(self) -> bool:
        value = self.ours.value if self.target.is_absolute else self.ratio
        if value is None:
            raise ValueError(f"{self.measure}: a target on the ratio needs a peer")
        return value >= self.target.bound if self.target.is_floor else value <= self.target.bound

    def to_markdown(self) -> str:
        sign = "≥" if self.target.is_floor else "≤"
        unit = f" {self.ours.unit}" if self.target.is_absolute else "x"
        return _format_line(
            self.measure,
            str(self.ours),
            f"{self.peer} ({self.peer_name})" if self.peer else "",
            f"{self.ratio:.2f}x" if self.peer else "",
            f"{sign} {self.target.bound:g}{unit}",
            "met" if self.is_met else "MISSED",
        )


@dataclass(frozen=True)
class SkippedRow:
    measure: str
    reason: str

    def to_markdown(self) -> str:
        return _format_line(self.measure, "", "", "", "", " ".join(self.reason.replace("|", " ").split()))


def _describe_processor() -> str:
    # On Linux, platform.processor() is empty or only repeats the architecture.
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1]} ({platform.machine()})" if model else platform.machine()


def describe_hardware() -> str:
    ram_gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    libraries = ", ".join(f"{name} {version(name)}" for name in ("polars", "pyarrow", "deltalake"))
    return (
        f"{os.process_cpu_count()} cores of {_describe_processor()}, {ram_gib:.0f} GiB, {platform.system()}; "
        f"Python {platform.python_version()}, {libraries}."
    )
