"""What report.html shows."""

import re

import pytest

import ingest
import replay
from tests.support.helpers import make_bars


@pytest.fixture
def render_report(lake, tmp_path):
    """Return a function that buys at each of 13 hourly bars, the third of which is a dip."""
    ingest.append(lake, "bar", make_bars([100, 100, 50, *range(100, 110)]))

    def render_page(end, **options):
        broker = replay.SimulatedBroker(replay.Lake(lake).stream("2024-01-01", end), cash=1000, **options)
        for bar in (event for event in broker if event.kind == "bar"):
            broker.submit_order(bar.instrument, 1)
        broker.get_result().write(tmp_path / "out")
        return (tmp_path / "out/report.html").read_text()

    return render_page


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        ("2024-01-01", ["00:00:00<br>Jan 1"]),
        ("2024-01-01T00:00:02.5", [f"00:00:0{second}<br>Jan 1" for second in range(3)]),
        ("2024-01-01T13:37", [f"{hour:02}:00<br>Jan 1" for hour in range(0, 13, 2)]),
        ("2024-01-05T01:00", [f"Jan {day}<br>2024" for day in range(1, 6)]),
    ],
)
def test_the_time_axis_has_round_times(render_report, end, expected):
    assert re.findall(r'--x:[\d.]+%">(.*?)</span>', render_report(end)) == 2 * expected


def test_a_drawdown_that_the_chart_misses_is_named(render_report):
    assert "It reached -5.00% between the chart's 2 points" in render_report("2024-01-02")
    assert "It reached" not in render_report("2024-01-02", every="1h")


def test_a_table_shows_its_last_rows_with_the_price_before_the_times(render_report):
    section = render_report("2024-01-02").partition("<h2>Fills</h2>")[2]
    assert "The last 10 of 12" in section
    assert re.findall(r">([^<>]+)</th>", section)[:4] == ["instrument", "quantity", "price", "order time"]
    assert ">109.00</td>" in section
