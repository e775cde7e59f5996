"""Adjusts and settles the options that forward returns hold, as a backtest does."""

from collections.abc import Collection
from functools import cache, partial

import numpy as np
import polars as pl

from replay.arrays import Floats, Ints
from replay.options import extract_occ_root
from replay.reference.corporate_actions import is_preadjusted, read_action_intervals, resolve_actions
from replay.reference.event_prices import PRICE_KINDS, extract_prices
from replay.reference.factors import AdjustmentFactors, compute_split_factors
from replay.reference.option_adjustments import ADJUSTMENT, ADJUSTMENT_FIELDS, OptionAdjustments
from replay.reference.option_settlement import (
    SETTLEMENT_DELAY_NS,
    SETTLEMENT_LOOKBACKS_NS,
    Underlyings,
    compute_closing_times,
    compute_intrinsic_values,
    find_expiries,
)
from replay.reference.symbols import SymbolMap
from replay.reference.validity import NEVER, read_validity_intervals, select_valid_at
from replay.scan.merge import merge_runs
from replay.scan.read_snapshot import ReadSnapshot
from replay.scan.selection import InstrumentFilter, Selection
from replay.times import EARLIEST


class OptionLabels:
    """The options among `symbols`, as known at `as_of`. `listings` are validity intervals."""

    def __init__(self, snapshot: ReadSnapshot, symbols: Collection[str], listings: pl.DataFrame, as_of: int):
        self._snapshot, self._as_of = snapshot, as_of
        self._underlyings = Underlyings(snapshot.catalog["instrument"])
        memos = read_validity_intervals(snapshot, ADJUSTMENT, Selection(), as_of, ADJUSTMENT_FIELDS)
        self._adjustments = OptionAdjustments(symbols, memos, listings, snapshot.catalog)
        self.listings = self._adjustments.listings
        self.symbol_map = (
            SymbolMap.from_snapshot(snapshot, as_of)
            if self.listings is listings
            else SymbolMap.from_listings(select_valid_at(self.listings, as_of))
        )
        resizings = self._adjustments.resizings.filter(pl.col("ts") > EARLIEST)
        self.resizings = resizings.with_columns(self.symbol_map.get_company_ids(resizings))
        """Validity intervals, with `company`."""

    def extend_factors(self, factors: AdjustmentFactors) -> AdjustmentFactors:
        """Return `factors` with those that convert a premium to the contracts after the last adjustment."""
        ratios = pl.col("contract_ratio") * pl.col("multiplier_ratio")
        table = select_valid_at(self.resizings, self._as_of).sort("ts")
        table = table.select(
            "company", split=ratios.cum_prod(reverse=True).over("company"), dividend=1.0, ex_date="ts"
        )
        return AdjustmentFactors(pl.concat([factors.table, table]).sort("ex_date", maintain_order=True))

    def add_expiries(self, delistings: pl.DataFrame, companies: pl.DataFrame) -> pl.DataFrame:
        """Return `delistings` with the expiries of `companies` up to `as_of`, and the column `is_expiry`.

        `companies` has each `company` with any `instrument` that it has had.
        """
        expiries = companies.select("company", expires_at=find_expiries(companies["instrument"]))
        expiries = expiries.filter(pl.col("expires_at") < NEVER).unique("company")
        delistings = delistings.join(expiries, "company", how="left")
        times = (delistings[name].fill_null(NEVER).to_numpy() for name in ("delisted_at", "expires_at"))
        is_expiry = pl.Series(compute_closing_times(*times)).eq_missing(delistings["expires_at"])
        expiries = expiries.filter(pl.col("expires_at") <= self._as_of).select(
            "company", delisted_at="expires_at", delisting_known_at="expires_at", is_expiry=True
        )
        delistings = delistings.filter(~is_expiry).drop("expires_at").with_columns(is_expiry=False)
        return pl.concat([delistings, expiries], how="diagonal")

    def compute_settlements(self, holdings: pl.DataFrame) -> pl.Series:
        """Return the value of each of `holdings`, from `entry`, at its expiry `exit`, or 0 if unpriced."""
        symbols = self.symbol_map.get_symbols(holdings, pl.col("exit"))
        holdings = holdings.with_columns(symbols).with_columns(extract_occ_root(pl.col("instrument")))
        groups = holdings.with_row_index("index").group_by("instrument", "root", "exit").agg("index", "entry")
        values, find_close = np.zeros(len(holdings)), cache(self._find_close)

        def compute_share_values(expiry: int, name: str, times: Ints) -> Floats | None:
            if (close := find_close(name, expiry)) is None:
                return None
            price, ex_dates, factors = close
            share_values: Floats = price * factors[ex_dates.searchsorted(times, side="right")]
            return share_values

        for symbol, root, expiry, indices, entries in groups.drop_nulls("root").iter_rows():
            deliverable = self._adjustments.get_deliverable(root, expiry, self._as_of)
            compute_values = partial(compute_share_values, expiry)
            if (
                found := compute_intrinsic_values(symbol, deliverable, np.array(entries), compute_values)
            ) is not None:
                values[indices] = found
        return pl.Series(values)

    def _find_close(self, name: str, expiry: int) -> tuple[float, Ints, Floats] | None:
        """Return the price of `name` for `expiry`, its ex-dates, and the split factors around them."""
        snapshot, close = self._snapshot, expiry - SETTLEMENT_DELAY_NS
        names = self._underlyings.find_symbols(name)
        companies = self.symbol_map.get_company_ids(names.to_frame().with_columns(ts=pl.lit(close, pl.Int64)))
        symbols = self.symbol_map.get_all_symbols(companies)
        if (last := self._read_last_price(symbols, companies, expiry)) is None:
            return None
        company, time, price = last
        actions = resolve_actions(
            read_action_intervals(snapshot, self._as_of, symbols), self.symbol_map, self._as_of
        )
        splits = compute_split_factors(actions.filter(~is_preadjusted(snapshot.base.state), company=company))
        table = AdjustmentFactors.from_ex_dates(splits).table
        ex_dates, factors = table["ex_date"].to_numpy(), np.append(table["split"].to_numpy(), 1.0)
        return price, ex_dates, factors / factors[ex_dates.searchsorted(time, side="right")]

    def _read_last_price(
        self, symbols: set[str], companies: pl.Series, expiry: int
    ) -> tuple[str, int, float] | None:
        """Return the company, time and price of the last print of `companies` that settles `expiry`."""
        snapshot, selection = self._snapshot, Selection(PRICE_KINDS, InstrumentFilter(symbols, literal=True))
        is_eligible = pl.col("company").is_in(companies.implode()) & (
            pl.col("time") <= expiry - SETTLEMENT_DELAY_NS
        )
        for lookback_ns in SETTLEMENT_LOOKBACKS_NS if symbols else ():
            parts = []
            for batch in merge_runs(
                snapshot.iter_runs(selection, expiry - lookback_ns, expiry, None), expiry
            ):
                for partition, rows in batch.partitions.items():
                    found = extract_prices(partition, rows, snapshot.get_calendar)
                    frame = found.rows.to_frame(["instrument", "available_at"])
                    frame = frame.with_columns(ts=found.opened_at, time=found.times, price=found.prices)
                    frame = frame.with_columns(self.symbol_map.get_company_ids(frame))
                    parts.append(
                        frame.filter(~found.is_invalid, is_eligible).sort("time", maintain_order=True).tail(1)
                    )
            if parts and len(last := pl.concat(parts).sort("time", "available_at", maintain_order=True)):
                return last.select("company", "time", "price").row(-1)
        return None
