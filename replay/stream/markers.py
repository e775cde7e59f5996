"""The items that a stream delivers besides events. They are never stored or digested."""

from collections.abc import Generator
from typing import ClassVar

from msgspec import Struct

from replay.columnar.batch import Batch
from replay.events import Time, format_struct

type Items = Generator[Batch | Marker]


class Marker(Struct, frozen=True):
    kind: ClassVar[str]

    available_at: Time
    """The stream's clock when it is delivered."""

    __repr__ = format_struct


class CaughtUp(Marker, frozen=True):
    """The stored events have been delivered, and the following items are live."""

    kind = "caught_up"


class Quiet(Marker, frozen=True):
    """The watermark has stayed at `available_at` for `quiet_after`: the recorder has stopped or stalled."""

    kind = "quiet"


class Timer(Marker, frozen=True, tag_field="kind", tag="timer"):
    kind = "timer"

    name: str
