"""Assigns corporate actions to companies, so that each applies once whichever symbols it is listed under."""

from collections.abc import Iterable

import polars as pl

from replay.errors import emit_warning
from replay.kinds import ACTION
from replay.lake.state import LakeState
from replay.reference.listings import (
    add_epoch_suffix,
    build_epoch_symbol_map,
    build_epochs,
    get_component_expression,
    merge_adjacent_intervals,
    split_into_epochs,
    strip_epoch_suffix,
)
from replay.reference.symbols import SymbolMap
from replay.reference.validity import read_validity_intervals, select_valid_at
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.times import EARLIEST

ACTION_FIELDS = ["source", "action", "subtype", "ratio", "amount"]

_DUPLICATE_RULES = (
    ("instrument", ["source", "subtype", "ratio", "amount"]),
    ("source", ["subtype"]),
    ("source", ["ratio", "amount"]),
)
"""Each is a column, and the fields in which listings that differ in it must agree to be one action."""


def is_preadjusted(state: LakeState) -> pl.Expr:
    """Return a mask: true where the prices of `instrument` were imported adjusted, so no action applies."""
    return pl.col("instrument").is_in(state.feature_metadata.preadjusted)


def warn_if_preadjusted(state: LakeState, frame: pl.DataFrame, consequence: str) -> bool:
    """Warn of `consequence` and return true if any `instrument` of `frame` is preadjusted."""
    if not state.feature_metadata.preadjusted:
        return False
    symbols = frame.select("instrument").filter(is_preadjusted(state)).to_series().unique().sort()
    if len(symbols):
        names = repr(symbols[0]) + f" and {len(symbols) - 1:,} more" * (len(symbols) > 1)
        emit_warning(f"{consequence}, since the vendor had adjusted them: the prices of {names}")
    return bool(len(symbols))


def read_action_intervals(
    snapshot: ReadSnapshot, as_of: int, symbols: Iterable[str] | None = None
) -> pl.DataFrame:
    """Return the validity intervals of the actions that are listed under `symbols`, or of all."""
    selection = Selection(instruments=None if symbols is None else InstrumentFilter(symbols, literal=True))
    return read_validity_intervals(snapshot, ACTION, selection, as_of, ACTION_FIELDS)


def get_action_owners(actions: pl.DataFrame, symbol_map: SymbolMap) -> pl.Series:
    """Return each action's `company`, from `instrument`, `ts` and `announced_at`.

    It is the symbol's holder at the announcement, if that company holds any symbol on the ex-date.
    Otherwise it is the symbol's holder on the ex-date.
    """
    if not actions["instrument"].is_in(symbol_map.intervals["instrument"].implode()).any():
        return actions["instrument"].alias("company")
    holders = symbol_map.get_company_ids(actions)
    announcers = symbol_map.get_company_ids(actions, pl.col("announced_at") - 1)
    is_listed = symbol_map.get_symbols(actions.select(announcers, "ts"), pl.col("ts")).is_not_null()
    return announcers.zip_with((actions["announced_at"] <= actions["ts"]) & is_listed, holders)


def resolve_actions(intervals: pl.DataFrame, symbol_map: SymbolMap, as_of: int) -> pl.DataFrame:
    """Return the actions that apply at `as_of`, each once and with its `company`."""
    actions = select_valid_at(intervals, as_of)
    actions = actions.with_columns(get_action_owners(actions, symbol_map))
    return _drop_duplicate_listings(actions, "company")


def _drop_duplicate_listings(actions: pl.DataFrame, group: str) -> pl.DataFrame:
    """Of one action's listings in a `group`, keep those of the symbol or source with the most, or the first.

    One source can list equal actions under one symbol, and all of those apply.
    """
    if actions.n_unique([group, "ts", "action"]) == len(actions):
        return actions
    for column, fields in _DUPLICATE_RULES:
        key = [group, "ts", "action", *fields]
        ranked = actions.sort(-pl.len().over(*key, column).cast(pl.Int64), "announced_at", column)
        actions = ranked.filter(pl.col(column) == pl.col(column).first().over(key))
    return actions


def build_action_history(
    intervals: pl.DataFrame, listings: pl.DataFrame, include_former_symbols: bool = False
) -> pl.DataFrame:
    """Return the results of `resolve_actions` at all times: each row applies in [`since`, `until`).

    `intervals` and `listings` are the validity intervals of actions and of instrument events. In the
    result, `instrument` is the company's symbol on the ex-date. With `include_former_symbols`, there is a
    row for each symbol that it has held until then, for the prices in [`first_ts`, `last_ts`].
    """
    component = get_component_expression(listings)
    has_several_sources = pl.col("source").n_unique().over("instrument", "ts") > 1
    actions = intervals.with_columns(
        component=component.fill_null(pl.when(has_several_sources).then("instrument")),
        first_ts=EARLIEST if include_former_symbols else "ts",
        last_ts="ts",
    )
    # Most actions have no rename and no duplicate, so their intervals are final.
    history = actions.filter(pl.col("component").is_null())
    if len(ambiguous := actions.drop_nulls("component")):
        listings = listings.with_columns(component=component).join(ambiguous, "component", how="semi")
        history = pl.concat([history, _resolve_in_each_epoch(ambiguous, listings)])
    return history.drop("component").sort("since", "ts", "instrument", "action_id")


def _resolve_in_each_epoch(actions: pl.DataFrame, listings: pl.DataFrame) -> pl.DataFrame:
    """Apply the as-of rules to all epochs of `listings` in one pass."""
    columns = actions.columns
    epochs, symbol_map = build_epoch_symbol_map(listings, actions["component"])
    actions = split_into_epochs(actions, epochs, ["component"]).with_columns(add_epoch_suffix("instrument"))
    actions = actions.with_columns(get_action_owners(actions, symbol_map)).drop("epoch")

    # Which listing is a duplicate changes as others arrive or are retracted.
    key = ["company", "ts"]
    actions = _drop_duplicate_listings(split_into_epochs(actions, build_epochs(actions, key), key), "epoch")
    actions = actions.drop("instrument").rename({"since": "valid_since", "until": "valid_until"})
    actions = symbol_map.split_by_symbol(actions).with_columns(since="valid_since", until="valid_until")
    return merge_adjacent_intervals(actions.with_columns(strip_epoch_suffix("instrument")).select(columns))
