from itertools import permutations

import polars as pl
import pytest

import ingest
import replay
from replay.times import to_ns
from tests.support.helpers import read_events

FIGURE = {"instrument": "US:A", "ts": "2023-12-31", "metric": "eps", "unit": "USD", "value": 0.0}
LISTINGS = [
    {"instrument": "US:B", "ts": "2024-03-01", "state": "renamed", "previous_id": "A"},
    {"instrument": "US:A", "ts": "2024-04-01", "state": "listed"},
]
IMPORTS = [
    ("instrument", LISTINGS),
    ("fundamental", [FIGURE | {"announced": "2024-02-01T12:00Z", "form": "10-K"}]),
    ("fundamental", [FIGURE | {"announced": f"2024-0{month}-01T12:00Z"} for month in (5, 6)]),
]


def assert_each_holder_has_one_filing(lake):
    events = read_events(lake, kinds="fundamental")
    assert [(event.revision, event.form) for event in events] == [(0, "10-K"), (1, None)]
    latest = replay.Lake(lake).latest("fundamental", as_of="now")
    assert sorted(latest["instrument", "value"].rows()) == [("US:A", 0), ("US:B", 0)]


@pytest.mark.parametrize("imports", list(permutations(IMPORTS)))
def test_equal_value_from_a_new_holder_of_the_symbol_is_an_event(lake, imports):
    for kind, rows in imports:
        ingest.append(lake, kind, pl.DataFrame(rows))
    assert_each_holder_has_one_filing(lake)


def test_equal_value_recorded_from_a_new_holder_of_the_symbol_is_an_event(lake):
    for kind, rows in IMPORTS[:2]:
        ingest.append(lake, kind, pl.DataFrame(rows), clock=lambda: to_ns("2024-04-15"))
    with ingest.Recorder(lake, clock=lambda: to_ns("2024-05-01")) as recorder:
        recorder.record("fundamental", [FIGURE])
        recorder.record("fundamental", [FIGURE])
    assert_each_holder_has_one_filing(lake)
