"""Errors and warnings that a user can cause or fix. The commands print them as one line."""

import os
import warnings
from bisect import bisect
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from pathlib import Path

_MAX_ADJACENT_CANDIDATES = 2_000
_PACKAGE_PREFIXES = tuple(f"{Path(__file__).parents[1] / name}{os.sep}" for name in ("replay", "ingest"))


class ReplayError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(ReplayError, ValueError):
    """An argument, a file or a row is invalid. Nothing was stored."""


class RowError(InputError):
    """An input is invalid because of the rows whose line or row numbers are `lines`."""

    def __init__(self, message: str, lines: Collection[int] = ()) -> None:
        super().__init__(message)
        self.lines = lines


class InvalidBookError(InputError):
    """An order book is unknown at the requested time, as before its first snapshot or after a gap."""


class LakeError(ReplayError):
    """The lake is missing, damaged or cannot be written."""


class ReplayWarning(UserWarning):
    """A result is incomplete, or may not be what was meant."""


def emit_warning(message: str) -> None:
    """Issue a `ReplayWarning` at the user's line, for which Python by default shows a message once."""
    warnings.warn(message, ReplayWarning, skip_file_prefixes=_PACKAGE_PREFIXES)


def sanitize_line(line: str) -> str:
    """Replace non-printable characters with spaces, so that input cannot control a terminal."""
    return "".join(char if char.isprintable() else " " for char in line)


def format_hint(name: str, known: Iterable[str]) -> str:
    """Return a message suffix that suggests the `known` name closest to `name`, or an empty string."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    # Comparing is slow, so only alphabetically adjacent names are candidates.
    ordered = sorted(by_folded)
    index = bisect(ordered, name.casefold())
    candidates = ordered[max(index - _MAX_ADJACENT_CANDIDATES, 0) : index + _MAX_ADJACENT_CANDIDATES]
    nearest = get_close_matches(name.casefold(), candidates, n=1, cutoff=0.4)
    return f"; did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
