"""Archives an OCC memo and links its option adjustment to it."""

import time
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from ingest.commit.imports import store_batches
from ingest.delivery import Delivery, Options, Report
from ingest.derive.reconciliation import load_stored_events
from ingest.transaction.spans import Spans
from ingest.transaction.transaction import Transaction
from replay.api import Lake
from replay.errors import InputError, format_hint
from replay.kinds import KINDS, PartitionKey
from replay.lake.memos import compute_memo_hash, write_memo
from replay.lake.storage import Location, Storage
from replay.times import EARLIEST, LATEST, Clock, TimeLike

MAX_MEMO_BYTES = 64 * 2**20

_ADJUSTMENT = KINDS["option_adjustment"]
_TERMS = [name for name in _ADJUSTMENT.value_columns if name not in ("ts", "retracted", "memo_hash")]


def archive_memo(
    lake: Location,
    document: str | PathLike[str] | bytes,
    *,
    instrument: str,
    memo: str | int,
    effective: TimeLike | None = None,
    announced: TimeLike | None = None,
    clock: Clock = time.time_ns,
    **terms: Any,
) -> Report:
    """Store `document`, a path or bytes, and set `memo_hash` on the adjustment numbered `memo`.

    With `effective`, the adjustment is stored too, and `terms` are its other fields, such as `new_root`.
    Another document for the same memo is a correction, and both are kept.
    """
    for name in terms.keys() - _TERMS:
        raise InputError(f"an option adjustment has no term {name!r}{format_hint(name, _TERMS)}")
    content, instrument, memo = _read_document(document), instrument.strip(), str(memo).strip()
    row = {
        "instrument": instrument,
        "memo": memo,
        "ts": _lookup_effective_time(lake, instrument, memo) if effective is None else effective,
        "announced": announced,
        "memo_hash": compute_memo_hash(content),
        **terms,
    }

    def store_document(transaction: Transaction) -> None:
        spans = Spans.from_bounds([instrument], EARLIEST, LATEST, EARLIEST)
        events = load_stored_events(transaction, PartitionKey(_ADJUSTMENT), spans).filter(memo=memo)
        if not transaction.journal_rows and events.sort("revision")["memo_hash"].last() != row["memo_hash"]:
            reason = "recorded events never change" if events["recorded"].any() else "a later revision stands"
            raise InputError(
                f"the adjustment {memo} of {instrument} cannot be linked to this document: {reason}"
            )
        write_memo(transaction.storage, content)

    frame = pl.DataFrame([{name: value for name, value in row.items() if value is not None}])
    delivery = Delivery(_ADJUSTMENT.name, frame, origin=f"memo {memo}", source="occ")
    return store_batches(lake, [delivery], Options(clock=clock), f"memo {memo}", on_commit=store_document)


def _read_document(document: str | PathLike[str] | bytes) -> bytes:
    name = "the memo"
    if not isinstance(document, bytes):
        name = str(document)
        try:
            with Path(document).open("rb") as file:
                document = file.read(MAX_MEMO_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror}") from None
    if not document:
        raise InputError(f"{name} is empty")
    if len(document) > MAX_MEMO_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_MEMO_BYTES >> 20} MiB for a memo")
    return document


def _lookup_effective_time(lake: Location, instrument: str, memo: str) -> int:
    if Storage(lake).has_table():
        stored = Lake(lake).read(_ADJUSTMENT.name, as_of=LATEST).filter(instrument=instrument, memo=memo)
        if len(stored):
            return int(stored["ts"].to_physical()[0])
    raise InputError(f"the lake has no adjustment {memo} of {instrument}: give its date with --effective")
