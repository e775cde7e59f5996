"""Reads facts into result frames, with each bar's flags, and the company of each filing and action."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce

import numpy as np
import polars as pl
import pyarrow as pa

from replay.arrays import expand_ranges, to_arrow
from replay.columnar.rows import Rows, Value
from replay.kinds import BAR, FLAG, Kind, get_field
from replay.lake.files import RowGroup, read_footer
from replay.reference.corporate_actions import get_action_owners
from replay.reference.symbols import SymbolMap, is_selected
from replay.reference.validity import read_revision_frame
from replay.scan import fold
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.times import EARLIEST, LATEST
from replay.traits import AT_FILING

FLAGS = "flags"
_MAX_FRAME_HEIGHT = 2**32 - 2
_MIN_SHARED_ROWS = 10_000
_BAR_KEY = ["instrument", "timeframe", "ts"]


def get_result_columns(kind: Kind) -> list[str]:
    return [*kind.fields, FLAGS] if kind is BAR else kind.columns


def build_result_schema(columns: Sequence[str]) -> pl.Schema:
    types = {name: pl.List(pl.String) if name == FLAGS else get_field(name).polars_type for name in columns}
    return pl.Schema(types)


def read_result_frame(
    snapshot: ReadSnapshot, kind: Kind, selection: Selection, as_of: int, columns: Sequence[str] | None = None
) -> pl.DataFrame:
    """Return at least `columns`, by default all, of the selected facts, ordered by `ts`."""
    is_filed = kind.spec.availability == AT_FILING
    if is_filed and columns:
        columns = list(dict.fromkeys([*columns, "ts", *kind.primary_key]))
    parts = fold.read_as_of_chunks(snapshot, kind, selection, as_of, columns)
    frame = build_result_frame(snapshot, parts, columns or get_result_columns(kind), selection, as_of)
    return _add_former_holder_facts(snapshot, kind, selection, frame, as_of) if is_filed else frame


def build_result_frame(
    snapshot: ReadSnapshot, parts: Sequence[Rows], columns: Sequence[str], selection: Selection, as_of: int
) -> pl.DataFrame:
    """Return `parts`, which ascend in `ts`, with times as integers. `selection` narrows the flag scan."""
    # A small slice would keep its whole row group in memory for as long as the user keeps the result.
    parts = [rows.copy() if len(rows) < _MIN_SHARED_ROWS else rows for rows in parts if len(rows)]
    if not parts:
        return build_result_schema(columns).to_frame()
    constants = _find_literals(parts, columns)
    varying = [name for name in columns if name not in constants]
    series = reduce(_append_columns, ([rows.get_series(name) for name in varying] for rows in parts))
    series_by_name = dict(zip(varying, series, strict=True))
    if FLAGS in columns and snapshot.can_have_flags:
        first, last = int(parts[0].get_numpy("ts")[0]), int(parts[-1].get_numpy("ts")[-1])
        selection = selection.replace(sources=None, first_ts=first, last_ts=last)
        if len(flags := fold.read_as_of(snapshot, FLAG, selection, as_of)):
            series_by_name[FLAGS] = _build_flags_column(parts, flags).alias(FLAGS)
            del constants[FLAGS]
    frame = _build_literal_frame(tuple(constants.items())).slice(0, sum(map(len, parts)))
    for index, name in enumerate(columns):
        if name in series_by_name:
            frame.insert_column(index, series_by_name[name])
    return frame


def _append_columns(columns: list[pl.Series], others: list[pl.Series]) -> list[pl.Series]:
    return [column.append(other) for column, other in zip(columns, others, strict=True)]


@lru_cache(maxsize=256)
def _build_literal_frame(constants: tuple[tuple[str, Value | None], ...]) -> pl.DataFrame:
    """Return a frame of `constants` to slice. Polars stores a literal column as one value, at any height."""
    schema = build_result_schema([name for name, _ in constants])
    literals = (pl.lit([] if name == FLAGS else value, schema[name]).alias(name) for name, value in constants)
    return pl.DataFrame(height=_MAX_FRAME_HEIGHT).with_columns(literals)


def _find_literals(parts: Sequence[Rows], columns: Sequence[str]) -> dict[str, Value | None]:
    """Return the constant columns, about half those of a bar, except those whose value seldom recurs."""
    first = parts[0].constants
    excluded = {"instrument", "ts", "available_at", *(name for name in first if type(first[name]) is float)}
    for rows in parts:
        excluded.update(rows.arrays, dict(rows.constants.items() ^ first.items()))
    return {name: first.get(name) for name in columns if name not in excluded}


def _build_flags_column(parts: Sequence[Rows], flags: Rows) -> pl.Series:
    times = np.unique(flags.get_numpy("ts"))
    candidates, count = [], 0
    for bars in parts:
        ts = bars.get_numpy("ts")
        _, indices = expand_ranges(np.searchsorted(ts, times), np.searchsorted(ts, times, side="right"))
        keys = bars.select(_BAR_KEY).take(indices).to_frame(_BAR_KEY)
        candidates.append(keys.with_columns(row=pl.Series(indices + count)))
        count += len(bars)
    flagged = pl.concat(candidates).join(flags.to_frame([*_BAR_KEY, "check"]), _BAR_KEY).sort("row", "check")
    offsets = np.zeros(count + 1, np.int64)
    np.cumsum(np.bincount(flagged["row"].to_numpy(), minlength=count), out=offsets[1:])
    return pl.Series(pa.LargeListArray.from_arrays(to_arrow(offsets), flagged["check"].to_arrow()))


def iter_row_groups(snapshot: ReadSnapshot, selection: Selection, as_of: int) -> Iterator[RowGroup]:
    """Yield the metadata of the row groups that a scan of `selection` as of `as_of` can read."""
    for file in snapshot.select_files(selection):
        slices = read_footer(snapshot.base.storage, file.path).index.slices if file.first_at <= as_of else ()
        groups = (group for each in slices if each.first_at <= as_of for group in each.row_groups)
        yield from (group for group in groups if selection.overlaps_bounds(file.partition, group))


def read_company_facts(
    snapshot: ReadSnapshot, kind: Kind, selection: Selection, symbol_map: SymbolMap, as_of: int
) -> pl.DataFrame:
    """Return the facts as of `as_of` that are stored under the selected symbols, with their `company`.

    A fundamental belongs to the symbol's holder at its filing. So it revises that company's figure under
    any symbol, and never the figure of the symbol's previous holder.
    """
    revisions = _read_company_revisions(snapshot, kind, selection, symbol_map, as_of)
    key = list(kind.primary_key)
    if kind.spec.availability == AT_FILING:
        key[key.index("instrument")] = "company"
    return _sort_facts(revisions.unique(key, keep="last").filter(_is_visible(selection)), key)


def _add_former_holder_facts(
    snapshot: ReadSnapshot, kind: Kind, selection: Selection, facts: pl.DataFrame, as_of: int
) -> pl.DataFrame:
    """Return `facts`, the last revisions of a filed kind, with those that another company's filing hides.

    Two holders of one symbol share its primary keys, but neither revises the other's facts.
    """
    symbol_map = SymbolMap.from_snapshot(snapshot, as_of)
    symbols = symbol_map.intervals["instrument"].unique()
    if (symbols := symbols.filter(is_selected(symbols, selection.instruments))).is_empty():
        return facts
    selection = selection.replace(instruments=InstrumentFilter(symbols, literal=True))
    revisions = _read_company_revisions(snapshot, kind, selection, symbol_map, as_of)
    key = pl.struct(kind.primary_key)
    is_hidden = pl.struct(*kind.primary_key, "company").is_last_distinct() & ~key.is_last_distinct()
    if (hidden := revisions.filter(is_hidden, _is_visible(selection))).is_empty():
        return facts
    return _sort_facts(pl.concat([hidden.select(facts.columns), facts]), kind.primary_key)


def _read_company_revisions(
    snapshot: ReadSnapshot, kind: Kind, selection: Selection, symbol_map: SymbolMap, as_of: int
) -> pl.DataFrame:
    """Return the revisions of the selected facts in order of availability, each with its `company`."""
    selection = selection.replace(sources=None)
    if not kind.is_ts_fixed:
        selection = selection.replace(first_ts=EARLIEST, last_ts=LATEST)
    revisions = read_revision_frame(snapshot, kind, selection, as_of, kind.columns)
    revisions = revisions.sort("available_at", "revision")
    return revisions.with_columns(get_revision_owners(kind, revisions, symbol_map))


def get_revision_owners(kind: Kind, revisions: pl.DataFrame, symbol_map: SymbolMap) -> pl.Series:
    """Return the `company` of each of `revisions`. Those of a filed kind must ascend in `available_at`."""
    key = kind.primary_key
    if not kind.is_ts_fixed:
        announced = revisions.with_columns(announced_at=pl.min("available_at").over(key))
        return get_action_owners(announced, symbol_map)
    if kind.spec.availability != AT_FILING:
        return symbol_map.get_company_ids(revisions)
    filed_at = pl.col("available_at")
    if revisions["retracted"].any():
        # A retraction belongs to the filing before it, whoever holds the symbol by then.
        filed_at = pl.when(~pl.col("retracted")).then(filed_at).forward_fill().over(key)
    return symbol_map.get_company_ids(revisions, filed_at)


def _is_visible(selection: Selection) -> pl.Expr:
    is_visible = ~pl.col("retracted") & pl.col("ts").is_between(selection.first_ts, selection.last_ts)
    return is_visible if selection.sources is None else is_visible & pl.col("source").is_in(selection.sources)


def _sort_facts(facts: pl.DataFrame, key: Sequence[str]) -> pl.DataFrame:
    keys: list[pl.Expr] = []
    for name in dict.fromkeys(["ts", *key]):
        # As in the stream, numeric ids sort as numbers.
        keys += [pl.col(name).cast(pl.Int128, strict=False), pl.col(name)]
    return facts.sort(keys, nulls_last=True, maintain_order=True)
