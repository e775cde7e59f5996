"""Replaces common aliases and notations of field values with the canonical ones."""

import polars as pl

_VALUE_ALIASES: dict[str, dict[str, str | None]] = {
    "side": {"b": "buy", "s": "sell", "unknown": None},
    "action": {"cash": "dividend", "cash dividend": "dividend", "stock split": "split"},
}
_OPEN_END = r"(?i)^\s*(present|current|9999-?12-?31\b|(12/31|31[./]12)[./]9999)"
_NO_ID = r"(?i)^\s*(-+|#?n/a|nan|none|null)\s*$"


def normalize_ids(frame: pl.DataFrame) -> pl.DataFrame:
    """Normalize id columns. A second spelling of an id would create a second company or adjustment."""
    names = [name for name in ("permanent_id", "memo", "new_root") if frame.schema.get(name) == pl.String]
    if not names:
        return frame
    # pandas writes whole numbers as 1234.0 once one of the column is missing.
    return frame.with_columns(
        pl.when(~ids.str.contains(_NO_ID)).then(ids.str.replace(r"^\s*([0-9]+)\.0\s*$", "$1"))
        for ids in map(pl.col, names)
    )


def normalize_values(frame: pl.DataFrame) -> pl.DataFrame:
    normalized = []
    for column in frame.iter_columns():
        if column.name == "end":
            is_open = column.cast(pl.String).str.contains(_OPEN_END).fill_null(False)
            normalized.append(column.clear(len(column)).zip_with(is_open, column))
        elif column.dtype != pl.String:
            continue
        elif aliases := _VALUE_ALIASES.get(column.name):
            keys = {value: str(value).strip().lower() for value in column.unique()}
            replacements = {value: aliases[key] for value, key in keys.items() if key in aliases}
            normalized += [column.replace(replacements)] if replacements else []
        elif column.name == "rate":
            normalized.append(column.str.replace(r"\s*%\s*$", "e-2"))
    return frame.with_columns(normalized) if normalized else frame
