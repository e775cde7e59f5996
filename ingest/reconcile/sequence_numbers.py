"""Rows of a sequenced kind, such as trades, without ids. Each is identified by its position in its `ts`."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ingest.transaction.matching import compute_group_ids
from ingest.transaction.transaction import Transaction
from replay.columnar.rows import Rows
from replay.errors import InputError
from replay.kinds import Kind
from replay.times import to_text

_TIME_KEY = ["instrument", "ts"]
_LINE_KEY = [*_TIME_KEY, "file", "line"]


def assign_sequence_numbers(
    transaction: Transaction, kind: Kind, incoming: pl.DataFrame, stored: Rows
) -> pl.DataFrame:
    """Return `incoming` with every id set, and without the unnumbered rows that are already stored.

    A retraction that shares its line with another row gets that row's id.
    """
    id_field, values = str(kind.spec.sequence_field), [*kind.spec.price_fields, *kind.spec.size_fields]
    is_unnumbered = incoming[id_field].is_null()
    unnumbered, numbered = incoming.filter(is_unnumbered), incoming.filter(~is_unnumbered)
    retractions = unnumbered.clear()
    if unnumbered["retracted"].any():
        is_retraction = pl.col("retracted") & ~pl.col("retracted").all().over(_LINE_KEY)
        unnumbered, retractions = unnumbered.filter(~is_retraction), unnumbered.filter(is_retraction)
    stored = stored.filter(stored.get_numpy("revision") == 0)
    time_ids, stored_ids = compute_group_ids([Rows.from_frame(unnumbered[_TIME_KEY]), stored], _TIME_KEY)
    is_matched = stored_ids < len(unnumbered)
    stored, stored_ids = stored.filter(is_matched), stored_ids[is_matched]
    new = unnumbered.with_columns(time=pl.Series(time_ids))
    if transaction.can_input_repeat and (len(stored) or unnumbered["file"].n_unique() > 1):
        known = stored.to_frame(values).with_columns(time=pl.Series(stored_ids))
        new = new.filter(_is_first_set(kind, new, known, values, transaction.origins))

    # The remaining rows of each `ts` are from one file. The recorder continues the stored numbering.
    time_ids = new["time"].to_numpy()
    order = np.argsort(time_ids, kind="stable")
    sizes = np.bincount(time_ids, minlength=len(unnumbered))
    offsets = np.cumsum(sizes) - sizes - np.bincount(stored_ids, minlength=len(unnumbered))
    positions = np.empty_like(time_ids)
    positions[order] = np.arange(len(new)) - offsets.take(time_ids.take(order))
    new = new.with_columns(pl.Series(id_field, positions).cast(numbered.schema[id_field]))[numbered.columns]
    if len(retractions):
        known = pl.concat([stored.to_frame(columns := [*_TIME_KEY, *values, id_field]), new[columns]])
        retracted = unnumbered.join(retractions, _TIME_KEY, how="semi")
        ids = _match_ids_to_lines(retracted, known, id_field, values)
        retractions = retractions.drop(id_field).join(ids, _LINE_KEY)
    return pl.concat([numbered, new, retractions[numbered.columns]])


def _match_ids_to_lines(
    rows: pl.DataFrame, known: pl.DataFrame, id_field: str, values: list[str]
) -> pl.DataFrame:
    """Return each line's id. Rows are matched by `values`, as `known` may be numbered in another order."""
    match_key, occurrence = [*_TIME_KEY, *values], pl.int_range(pl.len())
    known = known.join(rows, _TIME_KEY, how="semi").sort(pl.col(id_field).cast(pl.Int64, strict=False))
    rows = rows.sort("line").select(*_LINE_KEY, *values, occurrence=occurrence.over(*match_key, "file"))
    known = known.with_columns(occurrence=occurrence.over(match_key))
    return rows.join(known, [*match_key, "occurrence"], nulls_equal=True)[*_LINE_KEY, id_field]


def _is_first_set(
    kind: Kind, unnumbered: pl.DataFrame, stored: pl.DataFrame, values: list[str], origins: Sequence[str]
) -> pl.Series:
    """Return a mask: false where the lake or an earlier file has the `ts`. Raise if their rows differ."""
    stored = stored.with_columns(file=pl.lit(-1, unnumbered.schema["file"]))
    combined = pl.concat([frame["time", "file", *values] for frame in (stored, unnumbered)])
    # A sum of hashes compares the sets whatever their order.
    hashed = combined.with_columns(content=pl.struct(values).hash() // 2**24)
    sets = hashed.group_by("time", "file").agg(pl.sum("content"), count=pl.len())
    first_files = np.full(len(unnumbered), np.iinfo(np.int32).max, np.int32)
    np.minimum.at(first_files, sets["time"].to_numpy(), sets["file"].to_numpy())
    is_first = sets["file"] == first_files.take(sets["time"].to_numpy())
    conflicts = sets.filter(~is_first).join(sets.filter(is_first), ["time", "content", "count"], how="anti")
    for time, file in conflicts.sort("file", "time")["time", "file"].head(1).rows():
        instrument, ts = unnumbered[_TIME_KEY].row(time)
        raise InputError(
            f"{origins[file]}: the {kind.name}s of {instrument} at {to_text(ts)} have no ids and differ from "
            f"those already known for that time; such {kind.name}s are never revised; --replace swaps them"
        )
    return unnumbered["file"] == pl.Series(first_files.take(unnumbered["time"].to_numpy()))
