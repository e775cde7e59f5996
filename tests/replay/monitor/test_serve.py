import shutil
import socket
import time

import httpx
import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families

import ingest
import replay
from ingest.sources import simulated
from replay.monitor import server
from replay.times import SECOND
from tests.support.helpers import make_bars
from tests.support.monitor_server import MARKUP, build_sample_lake, serve_lake


@pytest.fixture(scope="module")
def lake_path(tmp_path_factory):
    return build_sample_lake(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def client(lake_path):
    with (
        serve_lake(lake_path, "--allow-host", "desk.test") as address,
        httpx.Client(base_url=address, trust_env=False, timeout=60) as client,
    ):
        yield client


def get_json(client, path, **parameters):
    return client.get(f"api/{path}", params=parameters).raise_for_status().json()


def test_the_json_is_what_the_commands_print(client, lake_path, cli):
    for name in ("stats", "gaps"):
        assert (
            get_json(client, name, as_of="2024-01-01T08:00")["rows"]
            == cli("replay", name, "--as-of", "2024-01-01T08:00", "--lake", lake_path).rows
        )
    latest = get_json(client, "latest", as_of="2024-01-01T04:00")["rows"]
    assert [(row["instrument"], row["close"]) for row in latest] == [(MARKUP, 2), ("SIM:A", 13)]
    stream = cli("replay", "--from", "2024-01-01", "--to", "2024-01-01T12:00", "--lake", lake_path).rows
    for limit in (1, 9, 500):
        assert get_json(client, "events", as_of="2024-01-01T12:00", limit=limit)["rows"] == stream[-limit:]


def test_a_chart_shows_only_what_was_known(client):
    early, late = (
        get_json(
            client, "chart", instrument="SIM:A", timeframe="1h", as_of=as_of, end="2024-01-01T05:00", limit=3
        )
        for as_of in ("2024-01-01T06:29", "now")
    )
    assert [(bar["close"], bar["flags"]) for bar in early["bars"]] == [
        (11, ["gap"]),
        (13, ["downtime", "gap"]),
        (14, []),
    ]
    assert (early["revisions"], early["actions"]) == ([], [])
    assert [bar["close"] for bar in late["revisions"]] == [14, 14.5]
    assert (late["bars"][-1]["close"], late["actions"][0]["ratio"]) == (14.5, 2)


def test_response_is_paginated_and_reports_the_total(client):
    assert get_json(client, "instruments", limit=1, offset=1) == {
        "total": 2,
        "rows": [{"instrument": "SIM:A", "timeframes": ["1h"]}],
    }


@pytest.mark.parametrize(
    ("request_line", "message"),
    [
        ("stats", "as_of"),
        ("stats?as_of=soon", "not an ISO 8601 time"),
        ("stats?as_of=now&limit=10001", "<= 10000"),
        ("stats?as_of=now" + "&instrument=A" * 101, "length <= 100"),
        ("instruments?search=" + "x" * 501, "length <= 500"),
        ("stats?as_of=now&sql=select 1", "unknown field `sql`"),
        ("gaps?as_of=now&instrument=SIM:Z", "never held"),
        ("chart?as_of=now&instrument=SIM:*&timeframe=1h", "never held"),
        ("chart?as_of=now&instrument=SIM:A&timeframe=x", "unknown timeframe"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(client, request_line, message):
    response = client.get(f"api/{request_line}")
    assert (response.status_code, message in response.json()["error"]) == (400, True)


def test_an_endless_request_is_refused(lake_path):
    with (
        serve_lake(lake_path, expected_stderr=b"WARNING:  Invalid HTTP request received.\n") as address,
        socket.create_connection(("127.0.0.1", httpx.URL(address).port), timeout=60) as connection,
    ):
        connection.sendall(b"GET /api/instruments?search=" + b"x" * 2**16)
        assert connection.recv(12) == b"HTTP/1.1 400"


async def test_scans_beyond_the_limit_get_503_while_health_responds(lake_path, monkeypatch):
    monkeypatch.setattr(server, "MAX_PENDING_SCANS", 0)
    async with create_async_client(replay.Lake(lake_path)) as client:
        busy, health = await client.get("api/stats?as_of=now"), await client.get("healthz")
    assert (busy.status_code, "try again" in busy.json()["error"], health.status_code) == (503, True, 200)


def create_async_client(lake):
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(server.make_app(lake)), base_url="http://localhost"
    )


@pytest.mark.parametrize(("search", "total"), [(" sim:a ", 1), ("img SIM", 1), ("  ", 2), ("sim z", 0)])
def test_search_matches_each_word(client, search, total):
    assert get_json(client, "instruments", search=search)["total"] == total
    assert get_json(client, "coverage", search=search, as_of="now")["total"] == total


async def test_a_chart_reports_missing_sessions_but_not_weekends(lake):
    days = ["2024-01-25", "2024-01-26", "2024-01-29", "2024-01-31", "2024-03-01"]
    bars = pl.DataFrame({"ts": days, "open": 1.0, "high": 1.0, "low": 1.0, "close": 1.0})
    ingest.append(lake, "bar", bars, instrument="US:A", timeframe="1d")
    async with create_async_client(replay.Lake(lake)) as client:
        chart = (await client.get("api/chart?as_of=now")).json()
    assert (chart["instrument"], chart["timeframe"]) == ("US:A", "1d")
    assert [(gap["after_index"], gap["missing"]) for gap in chart["gaps"]] == [(2, 1), (3, 20)]


async def test_a_lake_without_events_has_empty_responses(lake):
    ingest.define_kind(lake, "note", {"text": str})
    async with create_async_client(replay.Lake(lake)) as client:
        chart, coverage = [
            (await client.get(f"api/{path}?as_of=now")).json() for path in ("chart", "coverage")
        ]
    assert (chart["instrument"], chart["bars"]) == ("", [])
    assert coverage == {"total": 0, "instruments": [], "series": [], "ranges": []}


async def test_the_server_follows_a_removed_and_rebuilt_lake(lake, monkeypatch):
    # ASGITransport sends no shutdown event, which would stop the follower of the rebuilt lake.
    monkeypatch.setattr(server.ServedLake, "start", lambda self: None)
    ingest.append(lake, "bar", make_bars([1, 2]))
    async with (
        create_async_client(replay.Lake(lake)) as client,
        create_async_client(replay.Lake(lake, version=0)) as pinned_client,
    ):
        shutil.rmtree(lake)
        for path in ("healthz", "metrics", "api/status", "api/instruments", "api/stats?as_of=now"):
            response = await client.get(path)
            assert (response.status_code, "no lake at" in response.json()["error"]) == (503, True)
        for closes in ([7], [8, 9, 10]):
            shutil.rmtree(lake, ignore_errors=True)
            ingest.append(lake, "bar", make_bars(closes, instrument="SIM:B"))
            assert (await client.get("healthz")).status_code == 200
            assert [
                bar["close"] for bar in (await client.get("api/chart?as_of=now")).json()["bars"]
            ] == closes
        response = await pinned_client.get("healthz")
        assert (response.status_code, "removed or replaced" in response.json()["error"]) == (503, True)


async def test_a_simulated_feed_labels_the_page_and_the_report(lake, tmp_path, cli):
    ingest.append(lake, "bar", make_bars([1, 2, 3]))
    orders = tmp_path / "orders.csv"
    orders.write_text("time,instrument,quantity\n2024-01-01T01:00Z,SIM:A,1\n")
    async with create_async_client(replay.Lake(lake)) as client:
        for is_simulated in (False, True):
            if is_simulated:
                simulated.create_live_feed(lake)
            assert (await client.get("api/status")).json()["simulated"] == is_simulated
            window = "--from", "2024-01-01", "--to", "2024-01-02"
            result = cli("replay", "backtest", orders, *window, "--out", tmp_path / "out", "--lake", lake)
            assert result.status == 0, result.err
            assert ("simulated data" in (tmp_path / "out/report.html").read_text()) == is_simulated
    assert "holds other data" in cli("ingest", "demo", "--lake", lake).err


def test_server_rejects_writes_and_unknown_hosts(client):
    assert client.base_url.host == "127.0.0.1"
    names = ["localhost:1", "[::1]:1", "desk.test", "other.test", "localhost.other.test"]
    assert [client.get("healthz", headers={"Host": name}).status_code for name in names] == [
        200,
        200,
        200,
        400,
        400,
    ]
    assert {client.request(method, "api/stats").status_code for method in ("POST", "PUT", "DELETE")} == {405}
    assert client.get("/").headers["Content-Security-Policy"].startswith("default-src 'self'")


def test_a_port_in_use_is_one_line(client, lake_path, cli):
    result = cli("replay", "serve", "--port", client.base_url.port, "--lake", lake_path)
    assert (result.status, result.err.count("\n"), "in use" in result.err) == (1, 1, True)


def test_health_and_metrics_follow_the_recorder(lake):
    def get_metrics():
        families = text_string_to_metric_families(client.get("metrics").text)
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }

    ingest.append(lake, "bar", make_bars([1]))
    with serve_lake(lake) as address, httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
        assert client.get("healthz").json() == {"status": "ok", "version": 0, "recorder": "none"}
        assert client.get("healthz?recorder=true").status_code == 503
        with ingest.Recorder(lake) as recorder:
            trade = {"instrument": "SIM:A", "ts": time.time_ns() - 100 * SECOND, "trade_id": "1", "size": 1.0}
            recorder.record("trade", [trade | {"price": 1.0}])
            recorder.record("trade", [trade | {"price": 2.0}])
            recorder.record("bar", make_bars([1], instrument="SIM:B", volume=-1.0))
            for _ in range(600):
                recorder.seal()
                if (
                    get_metrics()["replay_flags_total", "invalid"]
                    and client.get("healthz?recorder=true").is_success
                ):
                    break
                time.sleep(0.05)
            else:
                pytest.fail("the server never saw the recorder")
        metrics = get_metrics()
        assert (metrics["replay_events_total", "trade"], metrics["replay_corrections_total", "trade"]) == (
            2,
            1,
        )
        assert (
            metrics["replay_arrival_delay_seconds_bucket", "60.0"],
            metrics["replay_arrival_delay_seconds_count",],
        ) == (0, 2)
        assert metrics["replay_seconds_since_seal",] > 0
        assert metrics["replay_lake_events",] == replay.Lake(lake).versions()["events"][-1] == 5

        shutil.rmtree(lake / "kind=bar")
        response = client.get("api/stats?as_of=now")
        assert (response.status_code, "is missing" in response.json()["error"]) == (503, True)
