"""Translates option adjustments, and renames of underlyings, into changes of each contract."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import groupby
from operator import attrgetter
from string import digits
from typing import Any, NamedTuple

import polars as pl

from replay.kinds import KINDS
from replay.options import STANDARD_MULTIPLIER, build_adjusted_symbol, extract_occ_root, to_standard_root
from replay.reference.option_settlement import OWN_UNDERLYING, Deliverable, find_expiries
from replay.reference.validity import NEVER
from replay.times import EARLIEST

ADJUSTMENT = KINDS["option_adjustment"]
ADJUSTMENT_FIELDS = ["new_root", "strike_divisor", "contract_multiplier", "multiplier", "deliverables"]

_INTERVAL = {"instrument": pl.String, "ts": pl.Int64, "since": pl.Int64, "until": pl.Int64}
_RENAME_SCHEMA = pl.Schema(_INTERVAL | {"previous_id": pl.String})
_RESIZING_SCHEMA = pl.Schema(_INTERVAL | {"contract_ratio": pl.Float64, "multiplier_ratio": pl.Float64})
_CONTRACT_SCHEMA = pl.Schema({"instrument": str, "first_ts": int, "expires_at": int})
_NUMBER = r"\d[\d,]*(?:\.\d+)?"
_DELIVERABLE = re.compile(
    rf"\$ ?(?P<dollars>{_NUMBER})|(?P<count>{_NUMBER}) +(?:shares? +(?:of +)?)?(?P<name>[A-Z][A-Z.]*|cash)\b"
)


class _RootChange(NamedTuple):
    """At `ts`, as known in [`since`, `until`), the contracts of `root` move to `new_root`."""

    ts: int
    since: int
    until: int
    root: str
    new_root: str
    memo: Mapping[str, Any] | None = None
    """None for a rename of the underlying."""


class OptionAdjustments:
    """The changes to the options among `symbols`, and to the contracts that share their roots.

    `memos` and `listings` are validity intervals. `first_seen` has each `instrument`'s `first_ts`: as in a
    chain, a change applies to the contracts that were seen before it. Those that expire before `start`
    are omitted.
    """

    def __init__(
        self,
        symbols: Collection[str],
        memos: pl.DataFrame,
        listings: pl.DataFrame,
        first_seen: pl.DataFrame,
        start: int = EARLIEST,
    ) -> None:
        self._renames, self._resizings = [_RENAME_SCHEMA.to_frame()], [_RESIZING_SCHEMA.to_frame()]
        self._contracts: dict[str, pl.DataFrame] = defaultdict(_CONTRACT_SCHEMA.to_frame)
        self._multipliers: dict[str, float] = {}
        self._deliverables: dict[str, list[tuple[_RootChange, Deliverable]]] = defaultdict(list)
        names = pl.lit(pl.Series(list(symbols), dtype=pl.String))
        roots = set(pl.select(extract_occ_root(names).drop_nulls().unique()).to_series())
        if roots and (changes := _select_related_changes(_list_root_changes(memos, listings), roots)):
            self._index_contracts(first_seen, changes, start)
            for _, simultaneous in groupby(changes, attrgetter("ts")):
                self._apply_changes(list(simultaneous))
        self.resizings = pl.concat(self._resizings)
        """From `ts` on, each contract `instrument` is `contract_ratio` contracts, whose multiplier is
        `multiplier_ratio` times the previous one. `instrument` is the symbol after the change."""
        self.listings = listings
        """With a rename for each contract whose symbol changes."""
        if len(renames := pl.concat(self._renames)):
            renames = renames.join(listings, ["instrument", "previous_id"], how="anti", maintain_order="left")
            renames = renames.with_columns(
                state=pl.lit("renamed"), available_at="since", announced_at="since"
            )
            self.listings = pl.concat([listings, renames], how="diagonal").sort("since", "ts", "instrument")

    def _index_contracts(self, first_seen: pl.DataFrame, changes: list[_RootChange], start: int) -> None:
        roots = list({root for change in changes for root in (change.root, change.new_root)})
        contracts = first_seen.filter(pl.col("instrument").str.contains_any(roots))
        contracts = contracts.group_by("instrument").agg(pl.min("first_ts")).sort("instrument")
        contracts = contracts.with_columns(
            extract_occ_root(pl.col("instrument")), expires_at=find_expiries(contracts["instrument"])
        )
        contracts = contracts.filter(pl.col("expires_at").is_between(start, NEVER, "left"))
        for (root,), group in contracts.partition_by("root", include_key=False, as_dict=True).items():
            self._contracts[root] = group

    def _apply_changes(self, changes: list[_RootChange]) -> None:
        """Apply `changes`, which share one `ts`, each to the state before any of them."""
        moved = [self._move_contracts(change) for change in changes]
        deliverables = [self._compute_deliverable(change) for change in changes]
        self._multipliers |= {change.new_root: self._compute_multiplier(change) for change in changes}
        for change, contracts, deliverable in zip(changes, moved, deliverables, strict=True):
            merged = pl.concat([self._contracts[change.new_root], contracts]).sort("first_ts", "instrument")
            self._contracts[change.new_root] = merged.unique("instrument", keep="first", maintain_order=True)
            self._deliverables[change.new_root].append((change, deliverable))

    def _compute_multiplier(self, change: _RootChange) -> float:
        stated: float | None = change.memo["multiplier"] if change.memo else None
        return stated or self._multipliers.get(change.root, STANDARD_MULTIPLIER)

    def _move_contracts(self, change: _RootChange) -> pl.DataFrame:
        """Record the renames and resizings of `change`, and return its contracts under their new symbols."""
        memo, name = change.memo or dict.fromkeys(ADJUSTMENT_FIELDS), pl.col("instrument")
        divisor, multiplier = memo["strike_divisor"] or 1.0, self._compute_multiplier(change)
        multiplier_ratio = multiplier / self._multipliers.get(change.root, STANDARD_MULTIPLIER)
        # Strikes are divided either because there are more contracts, or because each is larger.
        contract_ratio = memo["contract_multiplier"] or (divisor if multiplier_ratio == 1 else 1.0)
        is_unexpired = pl.col("expires_at") >= change.ts
        moved = self._contracts[change.root].filter(is_unexpired, pl.col("first_ts") < change.ts)
        moved = moved.with_columns(
            instrument=build_adjusted_symbol(name, change.new_root, divisor),
            previous_id=name,
            first_ts=pl.lit(change.ts, pl.Int64),
        )
        interval = {field: pl.lit(getattr(change, field), pl.Int64) for field in ("ts", "since", "until")}
        renamed = moved.filter(name != pl.col("previous_id"))
        self._renames.append(renamed.with_columns(**interval).select(_RENAME_SCHEMA.names()))

        def add_resizings(contracts: pl.DataFrame, contract_ratio: float, multiplier_ratio: float) -> None:
            if (contract_ratio, multiplier_ratio) != (1, 1):
                ratios = {"contract_ratio": contract_ratio, "multiplier_ratio": multiplier_ratio}
                rows = contracts.with_columns(**interval, **ratios)
                self._resizings.append(rows.select(_RESIZING_SCHEMA.names()))

        add_resizings(moved, contract_ratio, multiplier_ratio)
        # The multiplier also applies to the root's other contracts. A new root's never had another.
        if change.new_root != change.root and change.new_root not in self._multipliers:
            interval["ts"] = pl.lit(EARLIEST, pl.Int64)
        others = self._contracts[change.new_root].filter(is_unexpired).join(moved, "instrument", how="anti")
        add_resizings(others, 1.0, multiplier / self._multipliers.get(change.new_root, STANDARD_MULTIPLIER))
        return moved.select(_CONTRACT_SCHEMA.names())

    def _compute_deliverable(self, change: _RootChange) -> Deliverable:
        if (memo := change.memo) is None:
            return self.get_deliverable(change.root, change.ts, change.since)
        multiplier, shares, cash = self._compute_multiplier(change), defaultdict[str, float](float), 0.0
        for part in _DELIVERABLE.finditer(memo["deliverables"] or ""):
            amount = float((part["dollars"] or part["count"]).replace(",", "")) / multiplier
            if part["name"] in (None, "cash", "USD"):
                cash += amount
            else:
                name = part["name"].replace(".", "")
                shares[OWN_UNDERLYING if name == change.new_root.rstrip(digits) else name] += amount
        if shares or cash:
            return Deliverable(shares, cash, min_counted_at=change.ts)
        if memo["strike_divisor"] not in (None, 1):
            return Deliverable(min_counted_at=change.ts)
        # The strike is unchanged, so a new root delivers what the earlier shares have become.
        return Deliverable() if change.new_root == change.root else Deliverable.from_earlier_shares(change.ts)

    def get_deliverable(self, root: str, time: int, known_at: int) -> Deliverable:
        """Return what the contracts of `root` deliver at `time`, as known at `known_at`."""
        for change, deliverable in self._deliverables.get(root, [])[::-1]:
            if change.ts <= time and change.since <= known_at < change.until:
                return deliverable
        return Deliverable()

    def list_delivered_names(self) -> set[str]:
        """Return the symbols, without a venue, that an adjusted contract delivers besides its underlying."""
        deliverables = (deliverable for rows in self._deliverables.values() for _, deliverable in rows)
        return {name for deliverable in deliverables for name in deliverable.shares} - {OWN_UNDERLYING}


def _list_root_changes(memos: pl.DataFrame, listings: pl.DataFrame) -> list[_RootChange]:
    """Return the changes in the order of `ts`."""
    root, previous_root = to_standard_root(pl.col("instrument")), to_standard_root(pl.col("previous_id"))
    is_stock = extract_occ_root(pl.col("instrument")).is_null()
    renamed = listings.filter(state="renamed").filter(is_stock, root != previous_root)
    renames = renamed.select("ts", "since", "until", previous_root, root).unique(maintain_order=True).rows()
    new_roots = {(ts, old): new for ts, _, _, old, new in renames}
    old_roots = {(ts, new): old for ts, _, _, old, new in renames}

    changes: list[_RootChange] = []
    valid_until: dict[tuple[str, str], int] = {}
    for memo in memos.with_columns(root=root).iter_rows(named=True):
        # The memo on a change of symbol may name either one.
        old = old_roots.get((memo["ts"], memo["root"]), memo["root"])
        new = memo["new_root"] or new_roots.get((memo["ts"], old), old)
        # A memo that is listed on several venues applies once.
        if memo["since"] >= valid_until.get((old, memo["memo"]), EARLIEST):
            valid_until[old, memo["memo"]] = memo["until"]
            changes.append(_RootChange(memo["ts"], memo["since"], memo["until"], old, new, memo))
    covered = {(change.ts, change.root) for change in changes}
    changes += [
        _RootChange(ts, since, until, old + suffix, new + suffix)
        for ts, since, until, old, new in renames
        for suffix in ("", *digits)
        if (ts, old + suffix) not in covered
    ]
    return sorted(changes, key=attrgetter("ts", "since"))


def _select_related_changes(changes: list[_RootChange], roots: set[str]) -> list[_RootChange]:
    """Return the `changes` of `roots`, and of the roots that any number of changes link to them."""
    neighbors = defaultdict[str, set[str]](set)
    for change in changes:
        neighbors[change.root].add(change.new_root)
        neighbors[change.new_root].add(change.root)
    related, found = set[str](), roots
    while found:
        related |= found
        found = {neighbor for root in found for neighbor in neighbors[root]} - related
    return [change for change in changes if change.root in related]
