"""The defaults and the constraints that are specific to one kind of input row."""

import polars as pl

from replay.calendars import Calendar
from replay.kinds import Kind
from replay.parsing.column_parser import ColumnParser
from replay.times import MINUTE


def is_empty_side(side: str) -> pl.Expr:
    """Return a mask over quotes: true where the price and the size of `side` are each null or 0."""
    return (pl.col(side).fill_null(0) == 0) & (pl.col(f"{side}_size").fill_null(0) == 0)


def apply_kind_rules(
    frame: pl.DataFrame, kind: Kind, parser: ColumnParser, calendar: Calendar
) -> pl.DataFrame:
    """Return `frame` with the defaults that are specific to `kind`, and validate its constraints."""
    match kind.name:
        case "funding":
            return frame.with_columns(ts=pl.col("ts") // MINUTE * MINUTE)
        case "instrument":
            is_unlinked = (frame["state"] == "renamed") & frame["previous_id"].is_null() & ~frame["retracted"]
            parser.reject_rows(is_unlinked, "state", "needs the old name, in a column previous_id")
        case "quote":
            for column in ("bid_size", "ask_size"):
                parser.reject_rows(frame[column] < 0, column, "is negative")
            for side in ("bid", "ask"):
                if (frame[side] == 0).any() or (frame[f"{side}_size"] == 0).any():
                    values = pl.col(side, f"{side}_size")
                    frame = frame.with_columns(pl.when(~is_empty_side(side)).then(values).name.keep())
        case "book":
            for prices, sizes in zip(kind.spec.price_fields, kind.spec.size_fields, strict=True):
                is_unequal = frame[prices].list.len() != frame[sizes].list.len()
                parser.reject_rows(is_unequal, sizes, f"differs in length from {prices}")
                parser.reject_rows(frame[sizes].list.min() < 0, sizes, "holds a negative size")
        case "option_adjustment":
            for column in ("strike_divisor", "contract_multiplier", "multiplier"):
                parser.reject_rows(frame[column] <= 0, column, "is not above zero")
        case "corporate_action":
            for action, column in (("split", "ratio"), ("dividend", "amount")):
                is_invalid = (frame["action"] == action) & (frame[column] <= 0).fill_null(~frame["retracted"])
                parser.reject_rows(is_invalid, column, f"is not above zero, as a {action}'s {column} must be")
            ex_dates = pl.Series(calendar.to_day(frame["ts"].to_numpy())).cast(pl.Date).cast(pl.String)
            subtype = pl.col("subtype").fill_null("regular")
            default_id = pl.concat_str("action", subtype, pl.lit(ex_dates), separator=":")
            return frame.with_columns(subtype, pl.col("action_id").fill_null(default_id))
    return frame
