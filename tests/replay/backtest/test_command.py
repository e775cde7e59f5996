import csv
from html.parser import HTMLParser

import pytest

import ingest
from ingest.commit.imports import store_batches
from ingest.delivery import Options
from replay.backtest import backtest
from tests.support.helpers import make_bars
from tests.support.trading import TAPE_WINDOW, make_orders

WINDOW = ["--from", "2024-01-01", "--to", "2024-01-02"]


@pytest.fixture
def run_backtest(cli, lake, tmp_path):
    ingest.append(lake, "bar", make_bars([10, 11, 9, 12]))

    def run_backtest(text, *options):
        (tmp_path / "orders.csv").write_text(text)
        return cli(
            "replay",
            "backtest",
            tmp_path / "orders.csv",
            *WINDOW,
            "--out",
            tmp_path / "out",
            "--lake",
            lake,
            *options,
        )

    return run_backtest


def test_the_command_writes_its_files_and_names_the_version_that_reproduces_them(
    run_backtest, lake, tmp_path
):
    text = "time,instrument,quantity\n2024-01-01T02:00:00+01:00,SIM:A,10\n\n"
    first = run_backtest(text, "--cash", 1000, "--fee-bps", 100)
    assert (tmp_path / "out/fills.csv").read_text().splitlines() == [
        "order_time,instrument,quantity,fill_time,price,fee,origin,order_id,assumptions",
        "2024-01-01T01:00:00Z,SIM:A,10.0,2024-01-01T01:00:00Z,11.0,1.1,order,0,",
    ]
    assert (tmp_path / "out/equity.csv").read_text().splitlines()[
        -1
    ] == "2024-01-02T00:00:00Z,888.9,120.0,1008.9,0.0"
    assert (first.status, first.rows[0]["version"], first.rows[0]["final_equity"]) == (0, 0, 1008.9)

    ingest.append(lake, "bar", make_bars([20], start="2024-01-01T04:00"))
    assert run_backtest(text, "--cash", 1000, "--fee-bps", 100, "--version", 0).rows == first.rows
    assert "final equity     1,000,090.00" in run_backtest(text, "--format", "table").out


def test_output_escapes_formulas_and_markup(run_backtest, tmp_path):
    result = run_backtest(
        "time,instrument,quantity\n2024-01-01,=1+1,1\n2024-01-01,<script>\x1b[2J,1\n2024-01-01,SIM:A,1\n",
        *("--dates-at", "start", "--where", "source <> '<img src=x>'"),
    )
    with (tmp_path / "out/unfilled.csv").open() as file:
        assert [row["instrument"] for row in csv.DictReader(file)] == ["'=1+1", "<script>\x1b[2J"]
    assert "2 unfilled, first in '=1+1': unknown instrument" in result.err

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((tmp_path / "out/report.html").read_text())
    assert not {"script", "img", "src", "href"} & set(tags)
    assert tags.count("polyline") == 2
    assert "source <> '<img src=x>'" in texts


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("time,symbol,quantity\n", [], "orders have the columns"),
        ("time,instrument,quantity,weight\n", [], "orders have the columns"),
        ("Q2024-01-01,SIM:A,1\n", [], "--dates-at end"),
        ("Q2024-01-01T01:00,SIM:A,1,000\n", [], "line 2"),
        ("Q01/02/2024 10:00,SIM:A,1\n", [], "--date-order"),
        ("Q2024-11-03 01:30:00,SIM:A,1\n", ["--tz", "America/New_York"], "falls in a clock change"),
        (
            "time,instrument,weight\n2024-01-01,SIM:A,1\n2024-01-01,SIM:A,0\n",
            ["--dates-at", "end"],
            "'SIM:A' has a second",
        ),
        ("time,instrument,weight\n", ["--hold", "1h"], "the next rebalance"),
        ("Q", ["--cash", "0"], "cash must be"),
        ("Q", ["--borrow-rate", "-1"], "borrow_rate must be"),
        ("Q", ["--haircut", "30"], "from 0 to 1"),
        ("Q", ["--span", "5m"], "belongs to the fill vwap"),
        ("Q", ["--every", "1ms"], "the limit is 1,000,000"),
        ("Q", ["--workers", "0"], "workers is a count"),
        ("Q", ["--where", "clos > 1"], "did you mean 'close'"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(run_backtest, tmp_path, rows, options, message):
    result = run_backtest(rows.replace("Q", "time,instrument,quantity\n"), *options)
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert message in result.err
    assert not (tmp_path / "out").exists()


def test_the_report_labels_simulated_data(lake, tmp_path):
    def mark_simulated(transaction):
        transaction.settings.simulated = True

    ingest.append(lake, "bar", make_bars([10, 11]))
    for is_simulated in (False, True):
        if is_simulated:
            store_batches(lake, [], Options(), "demo", mark_simulated)
        backtest(lake, make_orders(("2024-01-01", "SIM:A", 1)), **TAPE_WINDOW).write(tmp_path / "out")
        assert ("simulated data" in (tmp_path / "out/report.html").read_text()) == is_simulated
