import textwrap

import pytest

import ingest
from tests.support.helpers import make_bars

STRATEGY = """
def trade(broker, size=1, label="x"):
    for event in broker:
        if event.kind == "bar" and event.close < 100:
            broker.submit_order(event.instrument, size)
"""


@pytest.fixture
def bars(lake):
    """Six hourly bars. The second and the fourth close below 100."""
    ingest.append(lake, "bar", make_bars([100, 99, 101, 98, 102, 103]))
    return lake


@pytest.fixture
def write_strategy(tmp_path):
    """Return a function that writes the strategy's file and returns its FILE:FUNCTION."""

    def write_file(source=STRATEGY):
        (tmp_path / "strategy.py").write_text(textwrap.dedent(source))
        return f"{tmp_path / 'strategy.py'}:trade"

    return write_file
