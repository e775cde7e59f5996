"""Chooses among the volume columns of a file of bars."""

import re
from collections.abc import Container
from itertools import permutations

import polars as pl

from ingest.delivery import Options
from replay.parsing.tables.table import InputTable, normalize_header


def choose_volumes(
    table: InputTable, columns: dict[str, str], options: Options, skipped: Container[str]
) -> None:
    """Map `volume` to the column that counts the base asset, and `quote_volume` to the quote asset's."""
    labels = {key: label for key, label in table.labels.items() if label not in skipped}
    if "tickvol" in labels or "tickvolume" in labels:
        real = columns.get("volume") or labels.get("realvolume")
        has_real = real and table.sample[real].cast(pl.String).str.contains("[1-9]").any()
        columns["volume"] = real if real and has_real else labels.get("tickvol") or labels["tickvolume"]
        return
    units = {key.removeprefix("volume"): label for key, label in labels.items() if re.match("volume...", key)}
    if not units:
        return
    symbols = table.sample[columns["instrument"]].drop_nulls() if "instrument" in columns else pl.Series()
    symbol = normalize_header(str(symbols[0] if len(symbols) else options.instrument or "").split(":", 1)[-1])
    candidates = [*units.values(), *filter(None, [columns.get("volume")])]
    if "close" in columns and (pair := _infer_volume_pair(table.sample, columns["close"], candidates)):
        columns["volume"], columns["quote_volume"] = pair
        return
    base = next((label for unit, label in units.items() if symbol.startswith(unit) or unit == "from"), None)
    quote = next((label for unit, label in units.items() if symbol.endswith(unit)), labels.get("volumeto"))
    if base is not None:
        if quote := (quote if quote != base else None) or columns.get("volume"):
            columns.setdefault("quote_volume", quote)
        columns["volume"] = base
    elif quote is not None:
        columns.setdefault("quote_volume", quote)


def _infer_volume_pair(sample: pl.DataFrame, close: str, labels: list[str]) -> tuple[str, str] | None:
    """Return the two of `labels` whose ratio is the price, as (base, quote), regardless of their headers."""

    def to_float(label: str) -> pl.Expr:
        return pl.col(label).cast(pl.String).cast(pl.Float64, strict=False)

    def is_pair(base: str, quote: str) -> bool:
        ratios = to_float(quote) / to_float(base) / to_float(close)
        median = sample.head(1000).select(ratios.fill_nan(None).median()).item()
        return median is not None and 0.9 < median < 1.1

    pairs = [pair for pair in permutations(labels[:4], 2) if is_pair(*pair)]
    # At a price near 1, both orders match.
    return pairs[0] if len(pairs) == 1 else None
