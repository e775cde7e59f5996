"""Instrument events in the order learned, and the symbol maps that were valid along the way."""

from collections.abc import Sequence

import polars as pl

from replay.reference.symbol_intervals import LISTING_FIELDS, build_component_ids, qualify_previous_ids
from replay.reference.symbols import INSTRUMENT, SymbolMap
from replay.reference.validity import NEVER, read_validity_intervals
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import Selection
from replay.times import EARLIEST

_EPOCH_SEPARATOR = "\0"


def read_listing_intervals(snapshot: ReadSnapshot, as_of: int) -> pl.DataFrame:
    """Return the validity intervals of all instrument events, with `previous_id` as VENUE:SYMBOL."""
    columns = [*LISTING_FIELDS, "multiplier"]
    return qualify_previous_ids(read_validity_intervals(snapshot, INSTRUMENT, Selection(), as_of, columns))


def get_component_expression(listings: pl.DataFrame) -> pl.Expr:
    """Return the id of the rename component of `instrument`, or null if it occurs in no rename."""
    component_ids = build_component_ids(listings)
    return pl.col("instrument").replace_strict(component_ids, default=None, return_dtype=pl.String)


def build_epochs(intervals: pl.DataFrame, key: Sequence[str]) -> pl.DataFrame:
    """Return for each `key` the numbered `epoch`s: ranges in which none of its intervals starts or ends."""
    edges = pl.concat_list("since", "until")
    starts = intervals.select(*key, epoch_since=edges).explode("epoch_since").unique().sort("epoch_since")
    epochs = starts.with_columns(epoch_until=pl.col("epoch_since").shift(-1, fill_value=NEVER).over(key))
    return epochs.filter(pl.col("epoch_since") < NEVER).with_row_index("epoch")


def split_into_epochs(intervals: pl.DataFrame, epochs: pl.DataFrame, key: Sequence[str]) -> pl.DataFrame:
    """Repeat each row for each `epoch` of its `key` that it overlaps, with the interval clipped to that."""
    clipped = intervals.join(epochs, key, maintain_order="left").with_columns(
        since=pl.max_horizontal("since", "epoch_since"), until=pl.min_horizontal("until", "epoch_until")
    )
    return clipped.filter(pl.col("since") < pl.col("until")).drop("epoch_since", "epoch_until")


def merge_adjacent_intervals(intervals: pl.DataFrame) -> pl.DataFrame:
    """Merge the rows that differ only in their intervals, where one starts as the other ends."""
    key = intervals.drop("since", "until").columns
    is_start = pl.col("since").ne_missing(pl.col("until").shift())
    runs = intervals.sort("since").with_columns(run=is_start.cum_sum().over(key))
    return runs.group_by(*key, "run").agg(pl.min("since"), pl.max("until")).select(intervals.columns)


def add_epoch_suffix(*columns: str) -> pl.Expr:
    return pl.col(columns) + _EPOCH_SEPARATOR + pl.col("epoch").cast(pl.String)


def strip_epoch_suffix(column: str) -> pl.Expr:
    return pl.col(column).str.split(_EPOCH_SEPARATOR).list.first()


def build_epoch_symbol_map(listings: pl.DataFrame, components: pl.Series) -> tuple[pl.DataFrame, SymbolMap]:
    """Return the epochs of each `component`, and one map with a copy of the symbols for each epoch."""
    unbounded = components.unique().to_frame().with_columns(since=pl.lit(EARLIEST), until=pl.lit(NEVER))
    epochs = build_epochs(pl.concat([unbounded, listings.select(unbounded.columns)]), ["component"])
    listings = split_into_epochs(listings.sort("ts", "instrument"), epochs, ["component"])
    listings = listings.with_columns(add_epoch_suffix("instrument", "previous_id"))
    return epochs, SymbolMap.from_listings(listings)


def select_reassignable_listings(listings: pl.DataFrame) -> pl.DataFrame:
    """Return the events of the symbols that can have had several holders, each with its `component`."""
    is_reusable = pl.col("state").is_in(["listed", "delisted"]).sum().over("instrument") > 1
    is_reusable |= pl.col("permanent_id").drop_nulls().n_unique().over("instrument") > 1
    component = get_component_expression(listings).fill_null(pl.when(is_reusable).then("instrument"))
    return listings.with_columns(component=component).drop_nulls("component")


def build_reassignment_history(listings: pl.DataFrame) -> pl.DataFrame:
    """Return each `ts` at which `instrument` passed to another company, as known in [`since`, `until`)."""
    listings = select_reassignable_listings(listings)
    epochs, symbol_map = build_epoch_symbol_map(listings, listings["component"])
    epoch = pl.col("instrument").str.split(_EPOCH_SEPARATOR).list.last().cast(pl.UInt32)
    changes = symbol_map.intervals.filter(pl.col("since") > EARLIEST).unique(["instrument", "since"])
    changes = changes.select(strip_epoch_suffix("instrument"), ts="since", epoch=epoch).join(epochs, "epoch")
    changes = changes.select("instrument", "ts", since="epoch_since", until="epoch_until")
    return merge_adjacent_intervals(changes)


def sort_listings_as_learned(intervals: pl.DataFrame, end: int) -> pl.DataFrame:
    """Return the events with `ts` moved to when they apply, up to `end`. `effective` is the original `ts`.

    A retracted rename becomes the opposite rename.
    """
    key = ["instrument", "ts", "state", "previous_id", "since"]
    ended = intervals.filter(pl.col("until") < NEVER).with_columns(since="until").select(key)
    reversals = (
        ended.join(intervals, key, how="anti", nulls_equal=True, maintain_order="left")
        .filter(pl.col("previous_id").is_not_null(), state="renamed")
        .with_columns(instrument="previous_id", previous_id="instrument", is_reversal=True)
    )
    # A revision that repeats the state and `previous_id` is no second rename or delisting.
    repeats = ended.with_columns(repeated_state=pl.lit("changed"))
    intervals = intervals.join(repeats, key, how="left", nulls_equal=True, maintain_order="left")
    intervals = intervals.with_columns(state=pl.coalesce("repeated_state", "state"))
    # A rename is reversed before the one that replaces it applies.
    order = pl.struct("ts", pl.col("is_reversal").is_null())
    events = pl.concat([intervals, reversals], how="diagonal").sort("since", order, maintain_order=True)
    # Events that are learned together apply in the order of their `ts`, one nanosecond apart.
    offset_ns = order.rank("dense").over("since").cast(pl.Int64) - 1
    is_current, replays = _find_current_events(events)
    events = events.with_row_index().filter(is_current)
    events = events.with_columns(effective="ts", ts=pl.col("since") + offset_ns)
    times = events.select("ts", rename_index="index").join(replays, "rename_index").drop("rename_index")
    events = pl.concat([events, events.drop("ts").join(times, "index")], how="diagonal")
    return events.filter(pl.col("ts") <= end).sort("ts", maintain_order=True).drop("index", "is_reversal")


def _find_current_events(events: pl.DataFrame) -> tuple[pl.Series, pl.DataFrame]:
    """Return a mask that is false for a late event on a symbol that has changed since, and the replays.

    A late rename still applies if its previous symbol has only been listed since, with no `permanent_id`.
    That listing is the next holder's, so its `index` is replayed at the time of the `rename_index`.
    """
    mask, replays = [True] * len(events), []
    changed_at: dict[str, int] = {}
    relisted: dict[str, tuple[int, int]] = {}
    """By symbol whose last change is such a listing: its index, and the `ts` of the change before it."""
    rows = events["instrument", "previous_id", "state", "ts", "permanent_id"].iter_rows()
    has_late_events = (events["ts"] != events["since"]).any()
    for index, (symbol, previous, state, ts, permanent_id) in enumerate(rows if has_late_events else ()):
        symbols = (symbol, previous) if state == "renamed" and previous else (symbol,)
        changed = [each for each in symbols if changed_at.get(each, EARLIEST) > ts]
        if changed == [previous] and previous in relisted and relisted[previous][1] <= ts:
            replays.append((index, relisted[previous][0]))
        elif changed:
            mask[index] = False
        if mask[index] and state != "changed":
            for each in symbols:
                relisted.pop(each, None)
                if state == "listed" and permanent_id is None:
                    relisted[each] = index, changed_at.get(each, EARLIEST)
                changed_at[each] = max(ts, changed_at.get(each, EARLIEST))
    schema = dict.fromkeys(["rename_index", "index"], pl.UInt32)
    return pl.Series(mask, dtype=pl.Boolean), pl.DataFrame(replays, schema, orient="row")
