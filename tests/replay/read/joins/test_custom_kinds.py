"""Joins of user-defined kinds, against a plain-Python fold of the input rows."""

from datetime import datetime
from random import Random

import polars as pl
import pytest

import ingest
from replay import InputError, Lake
from replay.times import HOUR, to_ns
from tests.support.s3_server import serve_s3

START = to_ns("2024-01-01")
NAMES = ["X:A", "X:B"]
ROWS = pl.DataFrame(
    [(START + hour * HOUR, name) for hour in range(-50, 400, 7) for name in NAMES],
    ["time", "instrument"],
    orient="row",
)


def make_signals():
    """Return late, early, corrected, retracted and market-wide rows, with several models at one `ts`."""
    random, signals = Random(0), []
    for name in [*NAMES, ""]:
        for hour in random.sample(range(0, 300, 10), 12):
            for model in random.sample([2, 9, 10], random.randint(1, 3)):
                fact = {"instrument": name, "ts": START + hour * HOUR, "model": model}
                available_at = fact["ts"] + random.choice([0, 1, 50, -40]) * HOUR
                for revision in range(random.choice([1, 1, 2, 3])):
                    values = {"score": random.random(), "retracted": revision == 1 and random.random() < 0.6}
                    signals.append(fact | values | {"available_at": available_at})
                    available_at += random.randint(1, 60) * HOUR
    return signals


SIGNALS = make_signals()


def write_signals(lake):
    ingest.define_kind(lake, "signal", fields={"model": int, "score": float}, key=["model"])
    ingest.append(lake, "signal", pl.DataFrame(SIGNALS))
    return Lake(lake)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return write_signals(tmp_path_factory.mktemp("signals") / "lake")


def compute_score(time, name, offset=0, model=None):
    facts = {
        (row["ts"], row["instrument"], row["model"]): row
        for row in SIGNALS
        if row["available_at"] <= time and row["instrument"] in (name, "") and model in (None, row["model"])
    }
    scores = [row["score"] for _, row in sorted(facts.items()) if not row["retracted"]]
    return scores[-1 - offset] if len(scores) > offset else None


@pytest.mark.parametrize("offset", [0, 1, 4])
@pytest.mark.parametrize("model", [None, 9])
def test_each_row_equals_the_fold_at_its_time(reader, offset, model):
    joined = reader.join_as_of(ROWS, "signal", offset=offset, series=model and {"model": model})
    assert joined["score"].to_list() == [compute_score(*row, offset, model) for row in ROWS.rows()]


def test_join_reads_a_lake_on_s3(monkeypatch):
    with serve_s3(monkeypatch) as s3:
        joined = write_signals(s3.create_lake_uri()).join_as_of(ROWS, "signal")
    assert joined["score"].to_list() == [compute_score(*row) for row in ROWS.rows()]


@pytest.mark.parametrize(
    ("key_type", "texts"),
    [
        (str, ["cpi", "gdp"]),
        (int, ["9", "10"]),
        (float, ["0.5", "2"]),
        (bool, ["false", "true"]),
        (datetime, ["2024-03-01T00:00Z", "2024-06-01T00:00Z"]),
    ],
)
def test_series_takes_the_value_of_any_key_field_as_text(lake, key_type, texts):
    ingest.define_kind(lake, "macro", fields={"topic": key_type, "figure": float}, key=["topic"])
    ingest.append(lake, "macro", pl.DataFrame({"ts": START, "topic": texts, "figure": [1, 2]}), lag="0s")
    joined = Lake(lake).join_as_of(ROWS.tail(1), "macro", series={"topic": texts[0]})
    assert joined["figure"].to_list() == [1]


@pytest.mark.parametrize(
    ("series", "message"),
    [({"score": 1}, "identified by instrument, model"), ({"model": "x"}, "model the invalid value 'x'")],
)
def test_invalid_series_is_named(reader, series, message):
    with pytest.raises(InputError, match=message):
        reader.join_as_of(ROWS, "signal", series=series)
