"""Checks that both sides did the same work. A time without that means nothing."""

from collections.abc import Iterable
from operator import attrgetter

import polars as pl
from polars.testing import assert_frame_equal

from benchmarks.peers import scripts
from replay.events import Event


def require_equal(ours: object, expected: object, label: str) -> None:
    if ours != expected:
        raise AssertionError(f"{label}: {ours} where {expected} was expected")


def require_same_rows(ours: pl.DataFrame, theirs: pl.DataFrame, *, exact: bool = True) -> None:
    """Raise `AssertionError` unless the rows are equal, in order, in the columns and types of `theirs`."""
    comparable = ours.select(theirs.columns).cast(theirs.schema)
    assert_frame_equal(comparable, theirs, check_exact=exact, rel_tol=1e-12)


def require_same_bars(ours: Iterable[Event], theirs: Iterable[tuple[object, ...]]) -> None:
    """Raise `AssertionError` unless the bars are equal. Flags are ignored, since no peer has them."""
    fields = attrgetter(*scripts.PeerBar._fields)
    for our_bar, their_bar in zip((event for event in ours if event.kind == "bar"), theirs, strict=True):
        require_equal(fields(our_bar), their_bar, "a bar")
