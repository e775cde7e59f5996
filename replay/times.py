"""Converts users' times and durations to and from UTC nanoseconds."""

import re
import time
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from fractions import Fraction
from numbers import Integral
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from replay.errors import InputError

SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

# Well inside int64, so that adding a window or a lag to either cannot overflow.
EARLIEST = -(85 * 10**17)
LATEST = 85 * 10**17
MIN_PLAUSIBLE_NS = 10**16
"""Today in seconds, milliseconds or microseconds is below this; any time after April 1970 is above."""

type TimeLike = str | int | date | datetime
type DurationLike = str | timedelta
type Clock = Callable[[], int]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNIT_NS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": SECOND, "m": MINUTE, "min": MINUTE, "h": HOUR, "d": DAY}


class ParsedTime(int):
    """Nanoseconds that need no validation: `to_ns` accepts them even within `MIN_PLAUSIBLE_NS` of 1970."""


def get_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise InputError(f"unknown time zone {name!r}; use a name such as America/New_York") from None


def to_ns(value: TimeLike, label: str = "time", tz: str | None = None) -> int:
    """Return nanoseconds for ISO 8601 text, "now", an aware datetime, a date or integer nanoseconds.

    Text without an offset, and a date, are read in `tz` (default UTC). `label` names the value in errors.
    """
    zone = get_zone(tz or "UTC")
    match value:
        case str():
            ns = _parse_time_text(value.strip(), label, zone)
        case datetime():
            if value.utcoffset() is None:
                raise InputError(f"{label} is a naive datetime ({value}); give it a time zone")
            ns = _convert_datetime(value) + getattr(value, "nanosecond", 0)
        case date():
            ns = _convert_datetime(datetime(value.year, value.month, value.day, tzinfo=zone))
        case ParsedTime():
            ns = int(value)
        case Integral() if not isinstance(value, bool):
            ns = int(value)
            if 0 < abs(ns) < MIN_PLAUSIBLE_NS:
                raise InputError(f"{label} {ns} looks like seconds or milliseconds; integers are nanoseconds")
        case _:
            raise InputError(f'{label} must be ISO 8601 text, "now", a datetime or a date, not {value!r}')
    return min(max(ns, EARLIEST), LATEST)


def parse_time(value: TimeLike, label: str = "time", tz: str | None = None) -> ParsedTime:
    """Return `to_ns` of a `value` that is then passed to a parameter of type `TimeLike`."""
    return ParsedTime(to_ns(value, label, tz))


def _convert_datetime(value: datetime) -> int:
    return (value - _EPOCH) // timedelta(microseconds=1) * 1000


def _parse_time_text(text: str, label: str, zone: ZoneInfo) -> int:
    if text.lower() == "now":
        return time.time_ns()
    if re.fullmatch(r"0|-?[0-9]{9,19}", text):
        return to_ns(int(text), label)
    try:
        parsed = datetime.fromisoformat(text.upper())
    except ValueError:
        raise InputError(f"{label} {text!r} is not an ISO 8601 time such as 2024-01-31T14:30:00Z") from None
    if parsed.tzinfo is None:
        parsed = parsed.replace(tzinfo=zone)
        if parsed.utcoffset() != parsed.replace(fold=1).utcoffset():
            raise InputError(f"{label} {text!r} falls in a clock change in {zone}; give its offset")
    # datetime stops at microseconds.
    extra_digits = re.search(r"[.,][0-9]{6}([0-9]{1,3})", text)
    return _convert_datetime(parsed) + (int(extra_digits[1].ljust(3, "0")) if extra_digits else 0)


def to_text(ns: int) -> str:
    """Format `ns` as RFC 3339 in UTC, with as many groups of three decimals as it needs."""
    seconds, fraction = divmod(int(ns), SECOND)
    decimals = re.sub(r"(000)+$", "", f"{fraction:09d}")
    return f"{_EPOCH + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%S}{'.' * bool(decimals)}{decimals}Z"


def parse_duration(value: DurationLike, label: str = "duration") -> int:
    """Return nanoseconds for a timedelta or for text such as "250ms", "1.5s", "15m", "1h30m" or "2d"."""
    if isinstance(value, timedelta) and value >= timedelta(0):
        return value // timedelta(microseconds=1) * 1000
    part = r"([0-9]+(?:\.[0-9]+)?) ?(ns|us|ms|min|s|m|h|d)"
    text = str(value).strip().lower()
    if not re.fullmatch(f"0|({part})+", text):
        raise InputError(f"{label} {value!r} is not a duration such as 250ms, 30s, 15m, 1h or 2d")
    ns = int(sum(Fraction(count) * _UNIT_NS[unit] for count, unit in re.findall(part, text)))
    if ns > 7300 * DAY:
        raise InputError(f"{label} {value!r} is longer than the limit of 20 years")
    return ns
