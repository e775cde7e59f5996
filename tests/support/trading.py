"""Trades and orders for the tests of stream operations and backtests."""

import numpy as np
import polars as pl

import ingest
from replay.times import HOUR, to_ns, to_text

TAPE_WINDOW = {"start": "2024-01-01", "end": "2024-01-05"}


def store_tuples(lake, kind, columns, *rows, **options):
    frame = pl.DataFrame(list(rows), columns.split(), orient="row", infer_schema_length=None)
    return ingest.append(lake, kind, frame, **options)


def store_trades(lake, *rows):
    """Store `rows` of instrument, time, price and optionally size, which defaults to 1."""
    store_tuples(lake, "trade", "instrument ts price size", *((*row, 1.0)[:4] for row in rows))


def make_orders(*rows, amount="quantity"):
    """Return `rows` of time, instrument and amount. A date stands for its midnight."""
    schema = {"time": pl.String, "instrument": pl.String, amount: pl.Float64}
    orders = pl.DataFrame(list(rows), schema, orient="row")
    return orders.with_columns(pl.col("time").str.replace(r"^[0-9-]{10}$", "${0}T00:00"))


def to_text_rows(frame, *columns):
    """Rows with their times as text."""
    frame = frame.select(columns).with_columns(
        pl.selectors.datetime().dt.epoch("ns").map_elements(to_text, pl.String)
    )
    return frame.rows()


def generate_tape(count, instruments=12, seed=0, late_share=0.0):
    """Three days of trades on a coarse clock, so that many tie. Some are printed up to an hour late."""
    random = np.random.default_rng(seed)
    activity = 1 / np.arange(1, instruments + 1)
    ts = to_ns("2024-01-01T01:00") + np.sort(random.integers(0, 72 * 3600, count)) * 10**9
    delay = (random.random(count) < late_share) * random.integers(1, HOUR, count)
    return pl.DataFrame(
        {
            "instrument": [
                f"SIM:S{n:02}" for n in random.choice(instruments, count, p=activity / activity.sum())
            ],
            "ts": ts,
            "available_at": ts + delay,
            "trade_id": [str(number) for number in range(count)],
            "price": (100 + random.normal(0, 1, count)).round(2),
            "size": random.integers(1, 500, count).astype(float),
        }
    )


def generate_orders(tape, count, seed=1):
    """Return `count` orders, half of them at the exact time of a trade."""
    random = np.random.default_rng(seed)
    picks = tape[random.integers(0, len(tape), count)]
    return picks.select(
        time=pl.col("ts") + pl.Series(random.integers(0, 2, count) * random.integers(0, HOUR, count)),
        instrument=pl.col("instrument").shuffle(seed),
        quantity=pl.Series(random.integers(1, 100, count) * random.choice([-1.0, 1.0], count)),
    )
