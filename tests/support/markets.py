"""Small random markets for property tests: gaps, late bars, corrections, retractions and splits."""

from functools import partial
from itertools import product, starmap

import msgspec
import polars as pl

import ingest
from ingest.commit.imports import store_batches
from ingest.delivery import Delivery, Options
from ingest.parsing.coercion import with_stored_names
from replay.custom_kinds import FieldDefinition, KindDefinition, build_custom_kind
from replay.lake.state import Thresholds
from replay.times import HOUR, MINUTE, to_ns

START = to_ns("2024-01-01")
# Short windows make every check fire within a few bars. Odd numbers keep returns off the thresholds.
THRESHOLDS = Thresholds(1.713, 4, 2, 0.93, 0.771, 3, 0.6)
TIMEFRAMES = ("2h", "4h")
INSTRUMENTS = ("SIM:A", "SIM:B", "SIM:b")
_NEWS_FIELDS = (
    ("story_id", "str", False),
    ("price", "str", False),
    ("score", "float", True),
    ("row", "int", True),
)
NEWS = build_custom_kind(KindDefinition("news", tuple(starmap(FieldDefinition, _NEWS_FIELDS)), ("story_id",)))
"""A user-defined kind, whose `price` and `row` have the names of a built-in and a temporary column."""


def make_bar_row(random, instrument, timeframe, ts):
    close = random.choice([100.0, 100.0, 100.0, 100.1, 99.9, 100.3, 50.0, 130.7])
    row = {"instrument": instrument, "timeframe": timeframe, "ts": ts, "open": 100.0, "close": close}
    row |= {
        "high": random.choice([140.0] * 9 + [99.0]),
        "low": 40.0,
        "volume": random.choice([0.0, 0.1, 0.2, 7.7, 1234.567]),
    }
    return row | {"quote_volume": random.choice([None, 0.3, 66768830.34010008, 1.1])}


def make_funding_row(random, instrument, ts):
    return {"instrument": instrument, "ts": ts, "rate": random.choice([0.0001, -0.0002])}


def generate_market(random, hours=24, disorder_rate=0.1):
    """Return (kind, row) pairs. Every row but a fact's first has an explicit `available_at`."""
    rows = []

    def add_history(kind, make_row, earliest):
        times = [earliest + minutes * MINUTE for minutes in random.sample(range(1, 400), 3)]
        is_late = random.random() < disorder_rate
        row = make_row()
        if is_late:
            row["available_at"] = times.pop()
        else:
            row["available_at"] = earliest if random.random() < disorder_rate else None
        rows.append((kind, row))
        while times and random.random() < 1.5 * disorder_rate:
            row["available_at"] = row["available_at"] or earliest
            values = row if random.random() < 0.3 else make_row()
            row = values | {"available_at": times.pop(), "retracted": random.random() < 0.3}
            rows.append((kind, row))

    def add_split(instrument, hour, ts):
        split = {"instrument": instrument, "action": "split", "subtype": "regular", "action_id": f"s{hour}"}
        # A ratio of 1.5 or more would need a matching step in the prices.
        announced_at = ts + random.randint(-200, 200) * MINUTE
        revisions = [{"ts": ts, "ratio": 1.1 + hour / 1024, "available_at": announced_at}]
        if random.random() < 0.3:
            revisions.append({"ts": ts + HOUR, "ratio": 1.15 + hour / 1024, "available_at": ts + 5 * HOUR})
        rows.extend(("corporate_action", split | revision) for revision in revisions)

    outages = {hour for hour in range(hours) if random.random() < 0.1}
    for instrument in random.sample(INSTRUMENTS, random.randint(1, 3)):
        for hour in range(hours):
            ts = START + hour * HOUR
            if random.random() < (0.15 if hour in outages else 0.93):
                add_history("bar", partial(make_bar_row, random, instrument, "1h", ts), ts + HOUR)
            if hour % 2 == 0 and random.random() < disorder_rate:
                add_history("bar", partial(make_bar_row, random, instrument, "2h", ts), ts + 2 * HOUR)
            if hour % 8 == 0:
                add_history("funding", partial(make_funding_row, random, instrument, ts), ts + 5 * MINUTE)
            if random.random() < 0.3 * disorder_rate:
                add_split(instrument, hour, ts)
    return rows


def generate_trades(random, hours=24):
    ids = random.sample(["1", "2", "9", "10", "11", "007", "a", "B"], 6)
    times = [START + random.randrange(hours) * HOUR for _ in range(2)]
    trade = {"instrument": "SIM:T", "price": 1.5, "size": 2.0}
    return [("trade", trade | {"ts": random.choice(times), "trade_id": trade_id}) for trade_id in ids]


def make_news_row(random, instrument, ts, story_id):
    values = {"price": random.choice(["up", "down"]), "score": random.choice([None, 0.5, -1.0])}
    return {
        "instrument": instrument,
        "ts": ts,
        "story_id": story_id,
        "row": random.choice([None, 1]),
    } | values


def make_quote_row(random, ts):
    sides = random.choice([{"bid": 1.0, "ask": 2.0}, {"bid": 3.0, "ask": 2.0}, {"bid": 1.5, "ask": None}])
    return {"instrument": "SIM:Q", "ts": ts} | sides


def generate_news_and_quotes(random, hours=24):
    """Return rows with ties, revisions and retractions. Some news is market-wide, or precedes its `ts`."""
    rows = []
    for hour in random.sample(range(hours), 4):
        ts = START + hour * HOUR
        rows += [("quote", make_quote_row(random, ts) | {"ordinal": index}) for index in range(3)]
        for instrument, story_id in random.sample([*product(["", *INSTRUMENTS], ["9", "10", "a"])], 3):
            for delay in random.sample([-HOUR, 0, MINUTE, HOUR, 5 * HOUR], random.randint(1, 3)):
                revision = {"available_at": ts + delay, "retracted": random.random() < 0.2}
                rows.append(("news", make_news_row(random, instrument, ts, story_id) | revision))
    return rows


def define_news(lake, **options):
    fields = dict(str(field).split(":") for field in NEWS.definition.fields)
    ingest.define_kind(lake, NEWS.name, fields, NEWS.definition.key, **options)


def prepare_lake(lake, timeframes=TIMEFRAMES, **options):
    ingest.configure(lake, thresholds=msgspec.structs.asdict(THRESHOLDS), **options)
    if timeframes:
        ingest.aggregate(lake, timeframes, **options)


def store_rows(lake, rows, **options):
    """Store (kind, row) pairs in one version."""
    kinds = dict.fromkeys(kind for kind, _ in rows)
    frames = {
        kind: pl.from_dicts([row for row_kind, row in rows if row_kind == kind], infer_schema_length=None)
        for kind in kinds
    }
    if NEWS.name in frames:
        frames[NEWS.name] = with_stored_names(frames[NEWS.name], NEWS, "the frame")
    return store_batches(
        lake, [Delivery(kind, frame) for kind, frame in frames.items()], Options(**options), "test"
    )
