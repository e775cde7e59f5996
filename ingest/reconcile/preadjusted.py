"""Tracks the instruments whose bars were imported already adjusted."""

from ingest.transaction.transaction import Transaction
from replay.errors import InputError
from replay.kinds import BAR


def mark_preadjusted(
    transaction: Transaction, instruments: set[str], preadjusted: bool, replace: bool
) -> None:
    """Record whether the bars of `instruments` are `preadjusted`.

    Raise `InputError` if stored bars are of the other type, unless `replace` is true: a read adjusts either
    all of an instrument's bars or none.
    """
    metadata = transaction.state.feature_metadata
    marked = set(metadata.preadjusted)
    if preadjusted:
        stored = set(transaction.base.catalog.filter(kind=BAR.name)["instrument"])
        conflicts, advice = (instruments & stored) - marked, "raw bars: give these another --instrument"
    else:
        conflicts = instruments & marked
        advice = "preadjusted bars: give preadjusted=True (--preadjusted) if these are too"
    if conflicts and not replace:
        raise InputError(
            f"the lake holds {min(conflicts)} as {advice}, or --replace to replace all stored bars"
        )
    metadata.preadjusted = sorted(marked | instruments if preadjusted else marked - instruments)
