"""Loopback servers for Polygon's flat files and REST API."""

import gzip
import json
import operator
import uuid
from contextlib import contextmanager
from urllib.parse import urlencode

import boto3

from replay.times import to_ns
from tests.support.s3_server import SECRET, serve_s3
from tests.support.web_server import MockResponse, WebServer

API_KEY = "key-of-the-test"
AGGREGATES = "ticker,volume,open,close,high,low,window_start,transactions"


def make_aggregate_row(ticker, start, close=10.0, volume=100):
    """Return a row of a flat file. `start` is New York time."""
    return (
        f"{ticker},{volume},{close},{close},{close + 1},{close - 1},{to_ns(start, tz='America/New_York')},3"
    )


class MockFlatFiles:
    def __init__(self, s3):
        self.s3, self.bucket = s3, f"flatfiles-{uuid.uuid4().hex}"
        self.environment = {
            "POLYGON_S3_ENDPOINT": s3.environment["AWS_ENDPOINT_URL"],
            "POLYGON_S3_ACCESS_KEY_ID": "id-of-the-test",
            "POLYGON_S3_SECRET_ACCESS_KEY": SECRET,
            "POLYGON_S3_REGION": "us-east-1",
            "POLYGON_S3_BUCKET": self.bucket,
        }
        self._client = boto3.client(
            "s3",
            endpoint_url=s3.environment["AWS_ENDPOINT_URL"],
            region_name="us-east-1",
            aws_access_key_id="test",
            aws_secret_access_key=SECRET,
        )
        self._client.create_bucket(Bucket=self.bucket)

    def publish_day(self, day, rows, prefix="us_stocks_sip/day_aggs_v1", header=AGGREGATES, cut_at=None):
        key = f"{prefix}/{day[:4]}/{day[5:7]}/{day}.csv.gz"
        body = gzip.compress("\n".join([header, *rows, ""]).encode())[:cut_at]
        self._client.put_object(Bucket=self.bucket, Key=key, Body=body)
        return key

    def pop_downloads(self):
        """Return the days requested since the last call."""
        days = [path[-17:-7] for method, path, _ in self.s3.requests if method == "GET"]
        self.s3.requests.clear()
        return sorted(days)


@contextmanager
def serve_flat_files(monkeypatch):
    """Serve an empty bucket, and set the environment variables that select it."""
    with serve_s3(monkeypatch, needs_mock=True) as s3:
        flat = MockFlatFiles(s3)
        for name, value in flat.environment.items():
            monkeypatch.setenv(name, value)
        yield flat


class MockRestApi(WebServer):
    """Filters `tables`, keyed by path, and returns pages of two rows that alternate with empty pages."""

    def __init__(self):
        super().__init__()
        self.tables, self.documents = {}, {}
        self.links_to = self.url

    def handle_request(self, request):
        if request.headers.get("Authorization") != f"Bearer {API_KEY}":
            return self._build_json_response(
                {"status": "ERROR", "error": f"bad key {request.headers.get('Authorization')}"}, 401
            )
        if request.path in self.documents:
            return self._build_json_response(self.documents[request.path])
        table = next((path for path in self.tables if request.path.startswith(path)), None)
        if table is None:
            return self._build_json_response({"status": "NOT_FOUND"}, 404)
        rows = [row for row in self.tables[table] if self._matches_query(row, request)]
        cursor = int(request.query.get("cursor", 0))
        page = {"status": "OK"} | ({} if cursor % 2 else {"results": rows[cursor : cursor + 2]})
        if cursor + 2 - cursor % 2 < len(rows):
            page["next_url"] = (
                f"{self.links_to}{request.path}?{urlencode(request.query | {'cursor': cursor + 1})}"
            )
        if "t" in next(iter(rows), ()):
            page["adjusted"] = request.query.get("adjusted") != "false"
        return self._build_json_response(page)

    def _matches_query(self, row, request):
        if "t" in row:
            first, last = request.path.split("/")[-2:]
            bounds = (to_ns(time, tz="America/New_York") for time in (first, f"{last}T23:59:59"))
            return next(bounds) <= row["t"] * 10**6 <= next(bounds)
        tests = {"": operator.eq, "gte": operator.ge, "lt": operator.lt}
        for name, value in request.query.items():
            column, _, test = name.partition(".")
            if row.get(column) is not None and not tests[test](str(row[column]).lower(), value.lower()):
                return False
        return True

    def _build_json_response(self, content, status=200):
        return MockResponse(json.dumps(content).encode(), status)


@contextmanager
def serve_rest_api(monkeypatch):
    with MockRestApi().run_in_thread() as api:
        monkeypatch.setenv("POLYGON_ENDPOINT", api.url)
        monkeypatch.setenv("POLYGON_API_KEY", API_KEY)
        yield api
