"""Assigns facts and queries to groups, so that a query's group has its company's facts as then known."""

import numpy as np
import polars as pl

from replay.arrays import Ints
from replay.columnar.rows import Rows, to_arrow_strings
from replay.kinds import Kind
from replay.read.frames import get_revision_owners
from replay.reference.listings import (
    add_epoch_suffix,
    build_epoch_symbol_map,
    read_listing_intervals,
    select_reassignable_listings,
)
from replay.reference.timeline import KeyedTimeline
from replay.scan.read_snapshot import ReadSnapshot

_NO_EPOCHS = pl.DataFrame(schema={"component": pl.Int64, "epoch_since": pl.Int64})


class CompanyGroups:
    """A symbol with one holder is one group. Any other has a group for each epoch of its rename component.

    A symbol's `code` is its index in `symbols`, which adds those that renames link to the requested ones.
    """

    def __init__(self, snapshot: ReadSnapshot, symbols: pl.Series, as_of: int) -> None:
        listings = select_reassignable_listings(read_listing_intervals(snapshot, as_of))
        columns = (listings.select("component", instrument=name) for name in ("instrument", "previous_id"))
        links = pl.concat(columns).drop_nulls().unique()
        links = links.filter(pl.col("instrument").is_in(symbols.implode()).any().over("component"))
        self.symbols = pl.concat([symbols, links["instrument"]]).unique().sort()
        self._enum, self._arrow_symbols = pl.Enum(self.symbols), to_arrow_strings(self.symbols)
        codes = self.to_codes(links["instrument"])
        self.components = np.arange(len(self.symbols))
        """For each code, the lowest code of its rename component."""
        self.components[codes] = self.to_codes(links["component"])
        self._is_reassigned = np.isin(np.arange(len(self.symbols)), codes)

        self.epochs, self._members = _NO_EPOCHS, pl.DataFrame()
        if len(links):
            self._add_epoch_groups(
                listings.join(links, "component", how="semi"), links.with_columns(code=codes)
            )
        self.group_count = len(self.symbols) + len(self._members)

    def _add_epoch_groups(self, listings: pl.DataFrame, links: pl.DataFrame) -> None:
        epochs, self._symbol_map = build_epoch_symbol_map(listings, links["component"])
        self.epochs = epochs.with_columns(component=self.to_codes(epochs["component"]))
        self._epoch_timeline = KeyedTimeline(
            *(self.epochs[n].to_numpy() for n in ("component", "epoch_since", "epoch"))
        )
        members = links.select("instrument", "code", component=self.to_codes(links["component"]))
        self._members = members.join(self.epochs, "component").sort("epoch", "code")
        self._members = self._members.with_row_index("group", len(self.symbols))

    def to_codes(self, symbols: pl.Series) -> Ints:
        return symbols.cast(self._enum).to_physical().to_numpy().astype(np.int64)

    def find_codes(self, rows: Rows) -> Ints:
        return rows.find_indices("instrument", self._arrow_symbols).astype(np.int64)

    def list_linked_symbols(self, codes: Ints) -> pl.DataFrame:
        """Return the `instrument` and `component` of every symbol in the components of `codes`."""
        is_selected = np.zeros(len(self.symbols), np.bool_)
        is_selected[self.components.take(codes)] = True
        symbols = pl.DataFrame({"instrument": self.symbols, "component": self.components})
        return symbols.filter(is_selected.take(self.components))

    def find_query_groups(self, codes: Ints, times: Ints) -> Ints:
        if self._members.is_empty():
            return codes
        groups, indices = codes.copy(), np.flatnonzero(self._is_reassigned.take(codes))
        codes, times = codes.take(indices), times.take(indices)
        epochs = self._epoch_timeline.lookup_values(self.components.take(codes), times, codes)
        keys = self._members["epoch"].cast(pl.Int64) * len(self.symbols) + self._members["code"]
        groups[indices] = len(self.symbols) + keys.to_numpy().searchsorted(epochs * len(self.symbols) + codes)
        return groups

    def assign_facts(self, kind: Kind, rows: Rows, query_groups: Ints) -> tuple[Ints, Ints]:
        """Return indices of `rows` and their groups. A row can belong to several of `query_groups`, or none.

        The indices of one group ascend. The revisions of a filed kind must ascend in `available_at`.
        """
        codes = self.find_codes(rows)
        if codes.min(initial=0) < 0:
            # Market-wide rows pass every filter.
            kept = np.flatnonzero(codes >= 0)
            indices, groups = self.assign_facts(kind, rows.take(kept), query_groups)
            return kept.take(indices), groups
        if self._members.is_empty() or not (is_reassigned := self._is_reassigned.take(codes)).any():
            return np.arange(len(rows)), codes
        members = self._members.filter(
            np.bincount(query_groups, minlength=self.group_count)[len(self.symbols) :] > 0
        )
        indices, others = np.flatnonzero(is_reassigned), np.flatnonzero(~is_reassigned)
        columns = dict.fromkeys([*kind.primary_key, "ts", "available_at", "retracted"])
        facts = rows.select(columns).take(indices).to_frame(columns)
        copies = (
            facts.with_columns(index=indices, component=self.components.take(codes.take(indices)))
            .join(
                members.select("component", "epoch", "epoch_until").unique(),
                "component",
                maintain_order="left",
            )
            .filter(pl.col("available_at") < pl.col("epoch_until"))
            .with_columns(add_epoch_suffix("instrument"))
        )
        owners = copies.select("index", get_revision_owners(kind, copies, self._symbol_map))
        companies = members.select("group", add_epoch_suffix("instrument").alias("company"))
        owners = owners.join(companies, "company", maintain_order="left")
        return np.append(others, owners["index"].to_numpy()), np.append(
            codes.take(others), owners["group"].to_numpy()
        )
