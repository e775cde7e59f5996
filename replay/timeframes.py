"""Bar lengths, each with one canonical name, and steps of calendar time."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from replay.errors import InputError
from replay.times import DAY, HOUR, MINUTE, SECOND, DurationLike, parse_duration

# A month's length here only orders timeframes and sizes waits; its bounds come from the calendar.
_UNIT_NS = {"s": SECOND, "m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY, "mo": 31 * DAY}
_UNIT_ALIASES = {"sec": "s", "min": "m", "hr": "h", "hour": "h", "day": "d"}
_UNIT_ALIASES |= {"wk": "w", "week": "w", "month": "mo"}
_MONTHS = {"mo": 1, "q": 3, "y": 12}
_FIRST_MONDAY_NS = 4 * DAY


@dataclass(frozen=True, order=True)
class Timeframe:
    """Sorts shortest first."""

    ns: int
    unit: str
    count: int

    @property
    def name(self) -> str:
        return f"{self.count}{self.unit}"

    @property
    def is_intraday(self) -> bool:
        return self.unit in "smh"


@lru_cache(maxsize=1024)
def parse_timeframe(text: str) -> Timeframe:
    """Parse `text` such as "5m", "60min", "1H", "1d", "1w" or "1mo"."""
    match = re.fullmatch(r"([0-9]{1,5}) ?([A-Za-z]+)", str(text).strip())
    if match and match[2] == "M":
        advice = f"write {match[1]}m for minutes, {match[1]}mo for months"
        raise InputError(f"timeframe {text!r} is ambiguous: {advice}")
    unit = _UNIT_ALIASES.get(match[2].lower(), match[2].lower()) if match else ""
    if not match or unit not in _UNIT_NS or not 0 < int(match[1]) * _UNIT_NS[unit] <= 3720 * DAY:
        raise InputError(f"unknown timeframe {text!r}; write a count and s, m, h, d, w or mo, such as 5m")
    ns = int(match[1]) * _UNIT_NS[unit]
    if unit in "smh":
        unit = next(larger for larger in "dhms" if ns % _UNIT_NS[larger] == 0)
    return Timeframe(ns, unit, ns // _UNIT_NS[unit])


class Step(NamedTuple):
    """A number of calendar months, or else a fixed length whose multiples count from `origin_ns`."""

    months: int = 0
    ns: int = 0
    origin_ns: int = 0


def parse_step(value: DurationLike, label: str) -> Step:
    """Parse a positive duration, or weeks, months, quarters or years such as "1w", "1mo", "1q" or "1y"."""
    text = str(value).strip()
    if re.fullmatch(r"[0-9]+ ?M", text):
        raise InputError(f"{label} {value!r} is ambiguous: write m for minutes, mo for months")
    if match := re.fullmatch(r"([0-9]{1,3}) ?(w|mo|q|y)", text.lower()):
        count, unit = int(match[1]), match[2]
        is_weekly = unit == "w"
        step = Step(0, count * _UNIT_NS[unit], _FIRST_MONDAY_NS) if is_weekly else Step(count * _MONTHS[unit])
    else:
        step = Step(ns=parse_duration(value, label))
    if not (step.months or step.ns):
        raise InputError(f"{label} must be above zero, not {value!r}")
    if step.months > 240:
        raise InputError(f"{label} {value!r} is longer than the limit of 20 years")
    return step
