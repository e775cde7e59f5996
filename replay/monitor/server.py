"""The read-only web application: the page, its JSON, health and metrics."""

import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import msgspec
import polars as pl
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from replay.api import Lake
from replay.errors import InputError, ReplayError
from replay.monitor import responses
from replay.monitor.served_lake import ServedLake
from replay.scan.read_snapshot import ReadSnapshot
from replay.times import to_ns

LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
MAX_ROWS = 10_000
MAX_PENDING_SCANS = 16
"""Running or queued. Each occupies one of the server's 40 threads, which /healthz also needs."""
_MAX_CONCURRENT_SCANS = 2
_HEADERS = {
    # Plotly styles its elements inline.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}

BoundedString = Annotated[str, msgspec.Meta(max_length=500)]


class Query(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A request's parameters. Unknown ones are rejected, so that a misspelt filter is not ignored."""


class HealthQuery(Query):
    recorder: bool = False


class PagedQuery(Query):
    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROWS)] = 1_000
    offset: Annotated[int, msgspec.Meta(ge=0, le=10**12)] = 0

    def paginate_frame(self, frame: pl.DataFrame) -> dict[str, Any]:
        return {"total": len(frame), "rows": responses.encode_records(frame.slice(self.offset, self.limit))}


class SearchQuery(PagedQuery):
    search: BoundedString = ""


class AsOfQuery(PagedQuery, kw_only=True, rename={"instruments": "instrument"}):
    as_of: BoundedString
    instruments: Annotated[list[BoundedString], msgspec.Meta(max_length=100)] | None = None


class StatsQuery(AsOfQuery):
    by_instrument: bool = False


class LatestQuery(AsOfQuery):
    timeframe: BoundedString | None = None


class GapsQuery(LatestQuery):
    start: BoundedString | None = None
    end: BoundedString | None = None


class CoverageQuery(SearchQuery, kw_only=True):
    as_of: BoundedString
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20


class ChartQuery(Query, kw_only=True):
    as_of: BoundedString
    instrument: BoundedString = ""
    timeframe: BoundedString = ""
    end: BoundedString | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=2_000)] = 120


class EventsQuery(Query, kw_only=True):
    as_of: BoundedString
    limit: Annotated[int, msgspec.Meta(ge=1, le=500)] = 50


def make_app(lake: Lake, allowed_hosts: Sequence[str] = ()) -> Starlette:
    """Return an ASGI application that accepts the loopback host names and `allowed_hosts`."""
    served = ServedLake(lake)
    pending, running = threading.Semaphore(MAX_PENDING_SCANS), threading.Semaphore(_MAX_CONCURRENT_SCANS)

    def build_route[Q: Query](path: str, query_type: type[Q], handle: Callable[[Q], Any]) -> Route:
        return Route(path, lambda request: _build_json_response(handle(_parse_query(request, query_type))))

    @contextmanager
    def acquire_scan_slot() -> Iterator[None]:
        if not pending.acquire(blocking=False):
            raise ReplayError(f"the server is busy with {MAX_PENDING_SCANS} scans of the lake; try again")
        try:
            with running:
                yield
        finally:
            pending.release()

    def scan_lake(read: Callable[..., pl.DataFrame], query: AsOfQuery, *arguments: str) -> dict[str, Any]:
        """Call the `Lake` method `read` with `arguments` and the filters of `query`."""
        filters = msgspec.structs.asdict(query)
        del filters["limit"], filters["offset"]
        with acquire_scan_slot():
            return query.paginate_frame(read(served.get_lake(), *arguments, **filters))

    def get_snapshot() -> ReadSnapshot:
        return served.get_lake().get_snapshot()

    def get_health(query: HealthQuery) -> dict[str, Any]:
        collector = served.get_collector()
        status = collector.get_status()
        if collector.error or (query.recorder and status["recorder"] != "live"):
            raise ReplayError(collector.error or "no recorder is running")
        return {"status": "ok", "version": status["version"], "recorder": status["recorder"]}

    def get_metrics(request: Request) -> Response:
        return Response(generate_latest(served.get_collector()), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def search_instruments(query: SearchQuery) -> dict[str, Any]:
        return query.paginate_frame(responses.search_instruments(get_snapshot(), query.search))

    def get_coverage(query: CoverageQuery) -> dict[str, Any]:
        as_of = to_ns(query.as_of, "as_of")
        with acquire_scan_slot():
            return responses.build_coverage(get_snapshot(), query.search, as_of, query.offset, query.limit)

    def get_chart(query: ChartQuery) -> dict[str, Any]:
        as_of, end = to_ns(query.as_of, "as_of"), None if query.end is None else to_ns(query.end, "end")
        return responses.build_chart(
            get_snapshot(), query.instrument, query.timeframe, as_of, end, query.limit
        )

    def get_events(query: EventsQuery) -> dict[str, Any]:
        return {"rows": responses.read_last_events(get_snapshot(), to_ns(query.as_of, "as_of"), query.limit)}

    @asynccontextmanager
    async def run_collector(app: Starlette) -> AsyncIterator[None]:
        served.start()
        yield
        served.stop()

    static = Path(__file__).with_name("static")
    plotly = Path(str(files("plotly") / "package_data" / "plotly.min.js"))
    routes = [
        _build_file_route("/", static / "index.html"),
        *(_build_file_route(f"/{path.name}", path) for path in (*static.iterdir(), plotly)),
        Route("/metrics", get_metrics),
        build_route("/healthz", HealthQuery, get_health),
        build_route("/api/status", Query, lambda query: served.get_collector().get_status()),
        build_route("/api/instruments", SearchQuery, search_instruments),
        build_route("/api/stats", StatsQuery, lambda query: scan_lake(Lake.stats, query)),
        build_route("/api/gaps", GapsQuery, lambda query: scan_lake(Lake.gaps, query)),
        build_route("/api/latest", LatestQuery, lambda query: scan_lake(Lake.latest, query, "bar")),
        build_route("/api/coverage", CoverageQuery, get_coverage),
        build_route("/api/chart", ChartQuery, get_chart),
        build_route("/api/events", EventsQuery, get_events),
    ]
    middleware = [
        Middleware(TrustedHostMiddleware, [*LOOPBACK, *allowed_hosts], www_redirect=False),
        Middleware(BaseHTTPMiddleware, _add_headers),
    ]
    app = Starlette(routes=routes, middleware=middleware, lifespan=run_collector)
    app.add_exception_handler(ReplayError, _handle_error)
    return app


def _parse_query[Q: Query](request: Request, query_type: type[Q]) -> Q:
    parameters: dict[str, Any] = dict(request.query_params)
    if issubclass(query_type, AsOfQuery) and "instrument" in parameters:
        parameters["instrument"] = request.query_params.getlist("instrument")
    try:
        return msgspec.convert(parameters, query_type, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"bad parameter: {error}") from None


def _build_file_route(path: str, file: Path) -> Route:
    return Route(path, lambda request: FileResponse(file))


def _build_json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def _handle_error(request: Request, error: Exception) -> Response:
    return _build_json_response({"error": str(error)}, 400 if isinstance(error, InputError) else 503)


async def _add_headers(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    response = await call_next(request)
    response.headers.update(_HEADERS)
    return response
