import json
from itertools import permutations

import pytest
from aiohttp import web

import replay
from ingest.commit.imports import store_batches
from ingest.delivery import Options
from ingest.sources.sec import parse_companyfacts
from ingest.undo import undo
from replay.errors import InputError
from replay.times import to_ns
from tests.support.exchange_server import serve_handler
from tests.support.helpers import compute_digest, read_events
from tests.support.reference_rows import append_rows, make_listing, make_rename

USER_AGENT = "Jane Doe jane@example.com"


def make_figure(value, filed, form="10-K", accn="1", **fields):
    period = {"start": "2022-01-01", "end": "2022-12-31"}
    return period | {"val": value, "filed": filed, "form": form, "accn": accn} | fields


def make_document(*figures, cik=1):
    return json.dumps({"cik": cik, "facts": {"us-gaap": {"Revenues": {"units": {"USD": figures}}}}}).encode()


def store_document(lake, content, instrument="US:A"):
    return store_batches(lake, [parse_companyfacts(content, instrument, "facts.json")], Options(), "files")


def test_a_restatement_is_unknown_until_it_is_filed(cli, lake, samples):
    result = cli("ingest", "files", samples / "sec/lpa_facts.json", "--instrument", "US:LPA", "--lake", lake)
    assert result.status == 0, result.err

    def read_earnings(as_of):
        read = replay.Lake(lake).read("fundamental", as_of=as_of, start="2022-12-31", end="2023-01-01")
        return read.filter(metric="BasicEarningsLossPerShare")["value"].to_list()

    days = ("2024-04-26T23:59-04:00", "2025-01-01", "2025-04-02T23:59-04:00", "2025-05-01")
    assert [read_earnings(day) for day in days] == [[], [0.048], [0.048], [0.28]]
    assert sum(event.revision == 1 for event in read_events(lake)) == 23


def test_only_a_changed_last_figure_of_a_day_is_a_revision(lake):
    figures = [
        make_figure(6, "2023-02-01", "10-K/A", accn="1"),
        make_figure(5, "2023-02-01", accn="2"),
        make_figure(6, "2023-05-01", "10-Q"),
        make_figure(7, "2024-02-01"),
        make_figure(6, "2025-02-03"),
    ]
    store_document(lake, make_document(*figures))
    assert [(event.available_at, event.value, event.revision) for event in read_events(lake)] == [
        (to_ns("2023-02-02T05:00"), 6, 0),
        (to_ns("2024-02-02T05:00"), 7, 1),
        (to_ns("2025-02-04T05:00"), 6, 2),
    ]


def test_an_older_and_a_newer_document_give_one_stream_in_either_order(tmp_path):
    figures = [
        make_figure(5, "2023-02-01"),
        make_figure(7, "2024-02-01"),
        make_figure(1, "2024-02-01", start="2022-10-01"),
    ]
    older, newer = make_document(figures[0]), make_document(*figures)
    for name, contents in {"one": [older, newer, newer], "other": [newer, older]}.items():
        for content in contents:
            store_document(tmp_path / name, content)
    assert compute_digest(tmp_path / "one") == compute_digest(tmp_path / "other")
    assert len(read_events(tmp_path / "one")) == 3


def test_implausible_year_skips_only_its_figure(lake, get_warnings):
    store_document(
        lake, make_document(make_figure(5, "2023-02-01"), make_figure(6, "2023-02-01", end="3022-12-31"))
    )
    assert [event.value for event in read_events(lake)] == [5]
    assert "skipped 1 figures" in get_warnings()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            make_document(make_figure(5, "2023-02-01"), make_figure(6, None)),
            "Revenues for 2022-12-31 has no filing date",
        ),
        (
            make_document(make_figure("much", "2023-02-01")),
            "Revenues, is not in the SEC's companyfacts format",
        ),
        (make_document(make_figure(5, "2023-02-01"))[:-9], "truncated"),
        (b"{}", "missing required field `facts`"),
    ],
)
def test_invalid_document_is_named_in_the_error(content, cause):
    with pytest.raises(InputError, match=f"facts.json.*{cause}"):
        parse_companyfacts(content, "US:A", "facts.json")


@pytest.fixture
def run_sec(cli, lake):
    """Return a function that runs `ingest sec` against a server with two companies that throttles once."""
    tickers = {"0": {"cik_str": 12, "ticker": "BRK-B", "title": "B"}}
    bodies = {
        "/files/company_tickers.json": json.dumps(tickers).encode(),
        "/api/xbrl/companyfacts/CIK0000000012.json": make_document(make_figure(5, "2023-02-01"), cik=12),
        "/api/xbrl/companyfacts/CIK0000000034.json": make_document(make_figure(6, "2023-02-02")),
    }

    async def handle_request(request):
        run.user_agents.append(request.headers["User-Agent"])
        if len(run.user_agents) == 2:
            return web.Response(status=429, headers={"Retry-After": "0"})
        return web.Response(body=bodies.get(request.path), status=200 if request.path in bodies else 404)

    def run(*arguments):
        return cli("ingest", "sec", *arguments, "--endpoint", url, "--lake", lake)

    run.user_agents = []
    with serve_handler(handle_request) as (url, _):
        yield run


def test_companies_are_fetched_independently_by_ticker_or_cik(run_sec, lake):
    symbols = [part for name in ("NOPE", "GONE=56", "BRK.B", "XNAS:OLD=34") for part in ("--symbol", name)]

    result = run_sec(*symbols, "--user-agent", USER_AGENT)

    assert result.status == 1
    assert "no ticker 'NOPE'" in result.err
    assert "CIK0000000056.json: HTTP 404" in result.err
    assert [(event.instrument, event.value, event.source) for event in read_events(lake)] == [
        ("US:BRK.B", 5, "sec"),
        ("XNAS:OLD", 6, "sec"),
    ]
    assert set(run_sec.user_agents) == {USER_AGENT}


def test_a_rerun_stores_nothing(run_sec, monkeypatch):
    monkeypatch.setenv("SEC_USER_AGENT", USER_AGENT)
    assert run_sec("--symbol", "BRK.B").status == 0
    assert "nothing to store" in run_sec("--symbol", "BRK.B").err


@pytest.mark.parametrize(
    "caller", [(), ("--user-agent", "python"), ("--user-agent", "Jane\njane@example.com")]
)
def test_invalid_user_agent_fails_before_any_request(run_sec, caller, monkeypatch):
    monkeypatch.delenv("SEC_USER_AGENT", raising=False)
    result = run_sec("--symbol", "BRK.B", *caller)
    assert (result.status, run_sec.user_agents) == (1, [])
    assert "--user-agent" in result.err


@pytest.mark.parametrize("ticker", ["US:NEW", "US:OLD"])
def test_filings_from_before_a_rename_stay_with_the_company(cli, lake, tmp_path, ticker):
    append_rows(lake, "instrument", make_rename("OLD", "US:NEW", "2023-06-01"))
    figures = [
        make_figure(5, "2023-02-01"),
        make_figure(7, "2024-02-01", start="2023-01-01", end="2023-12-31"),
    ]
    figures = figures[: 2 if ticker == "US:NEW" else 1]
    (tmp_path / "facts.json").write_bytes(make_document(*figures))
    assert cli("ingest", "files", tmp_path / "facts.json", "--instrument", ticker, "--lake", lake).status == 0

    stored = [(event.instrument, event.value) for event in read_events(lake, kinds="fundamental")]
    assert stored == [("US:OLD", 5), ("US:NEW", 7)][: len(figures)]
    followed = replay.Lake(lake).read("fundamental", as_of="now", instruments="US:NEW", follow_renames=True)
    assert followed["value"].to_list() == [5, 7][: len(figures)]


def make_annual_figures(values_by_year):
    return [
        make_figure(value, f"{year + 1}-02-{value:02}", start=f"{year}-01-01", end=f"{year}-12-31")
        for year, value in values_by_year.items()
    ]


def list_filings(lake):
    return [
        (event.instrument, event.value, event.revision) for event in read_events(lake, kinds="fundamental")
    ]


IMPORTS = {
    "renamed": lambda lake: store_document(
        lake, make_document(*make_annual_figures({2018: 1, 2019: 2, 2022: 3}), cik="0000000001")
    ),
    "delisted": lambda lake: store_document(lake, make_document(*make_annual_figures({2019: 9}), cik=2)),
    "listings": lambda lake: append_rows(
        lake,
        "instrument",
        make_listing("US:A", "2021-01-04", "delisted"),
        make_rename("B", "US:A", "2022-06-01"),
    ),
    "earlier rename": lambda lake: append_rows(lake, "instrument", make_rename("C", "US:B", "2019-06-03")),
}


@pytest.mark.parametrize("names", list(permutations(IMPORTS))[::3], ids=", ".join)
def test_filings_and_renames_can_be_imported_in_any_order(lake, names):
    for name in names:
        IMPORTS[name](lake)
    assert list_filings(lake) == [("US:C", 1, 0), ("US:B", 2, 0), ("US:A", 9, 0), ("US:A", 3, 0)]
    followed = replay.Lake(lake).read("fundamental", as_of="now", instruments="US:A", follow_renames=True)
    assert followed["value", "filer"].rows() == [(1, "1"), (2, "1"), (3, "1")]
    assert replay.Lake(lake).get_snapshot().base.state.format == 3


@pytest.mark.parametrize(
    ("undone", "expected"),
    [
        (["listings"], [("US:A", 1, 0), ("US:A", 2, 0), ("US:A", 3, 0)]),
        (["earlier rename"], [("US:B", 1, 0), ("US:B", 2, 0), ("US:A", 3, 0)]),
        (["renamed"], []),
        (["renamed", "listings"], []),
    ],
)
def test_undo_follows_moved_filings(lake, undone, expected):
    versions = {name: IMPORTS[name](lake).version for name in ("renamed", "listings", "earlier rename")}
    for name in undone:
        undo(lake, versions[name])
    assert list_filings(lake) == expected


@pytest.mark.parametrize("is_rename_first", [False, True])
def test_current_ticker_can_be_newer_than_the_last_filing(run_sec, lake, is_rename_first):
    steps = [
        lambda: run_sec("--symbol", "BRK.B", "--user-agent", USER_AGENT),
        lambda: append_rows(lake, "instrument", make_rename("OLD", "US:BRK.B", "2023-06-01")),
    ]
    for step in reversed(steps) if is_rename_first else steps:
        step()
    assert list_filings(lake) == [("US:OLD", 5, 0)]
    assert "nothing to store" in steps[0]().err


@pytest.mark.parametrize("last_year", [2019, 2022])
def test_undoing_a_rename_keeps_the_filings_that_both_tickers_had(lake, last_year):
    values = {2018: 1, 2019: 2, 2020: 3, 2022: 4}
    store_document(lake, make_document(*make_annual_figures(values)), "US:NEW")
    older = {year: value for year, value in values.items() if year <= last_year}
    store_document(lake, make_document(*make_annual_figures(older)), "US:OLD")
    expected = list_filings(lake)
    version = append_rows(lake, "instrument", make_rename("OLD", "US:NEW", "2022-06-01")).version
    renamed = list_filings(lake)
    assert renamed[:4] == [("US:OLD", 1, 0), ("US:OLD", 2, 0), ("US:OLD", 3, 0), ("US:NEW", 4, 0)]
    version = undo(lake, version).version
    assert list_filings(lake) == expected
    undo(lake, version)
    assert list_filings(lake) == renamed


def test_an_import_moves_the_filings_that_were_stored_without_a_filer(lake):
    figures = [*make_annual_figures({2018: 1, 2022: 3}), make_figure(4, "2024-02-01")]
    store_document(lake, make_document(*figures, cik=None))
    store_document(lake, make_document(*make_annual_figures({2017: 9}), cik=None))
    IMPORTS["listings"](lake)
    original = list_filings(lake)

    version = store_document(lake, make_document(*figures)).version

    assert list_filings(lake) == [("US:A", 9, 0), ("US:B", 1, 0), ("US:A", 3, 0), ("US:A", 4, 1)]
    assert store_document(lake, make_document(*figures)).version is None
    undo(lake, version)
    assert list_filings(lake) == original
