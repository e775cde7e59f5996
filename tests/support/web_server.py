"""A loopback web server that can throttle, fail, redirect and truncate responses."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit


class MockRequest(NamedTuple):
    path: str
    query: dict
    headers: dict


@dataclass
class MockResponse:
    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None
    """Close the connection after this many bytes of the body."""


class WebServer:
    def __init__(self):
        self.requests = []
        self.intercept = lambda request: None
        """May return a response that replaces the normal one."""
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                url = urlsplit(self.path)
                request = MockRequest(unquote(url.path), dict(parse_qsl(url.query)), dict(self.headers))
                server.requests.append(request)
                response = server.intercept(request) or server.handle_request(request)
                self.send_response(response.status)
                for name, value in ({"Content-Length": len(response.body)} | response.headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(response.body[: response.cut_at])

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *arguments: None
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def handle_request(self, request):
        return MockResponse(status=404)

    def enqueue_responses(self, *responses):
        """Answer the next requests with `responses`."""
        pending = iter(responses)
        self.intercept = lambda request: next(pending, None)

    @contextmanager
    def run_in_thread(self):
        thread = threading.Thread(target=self._server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield self
        finally:
            self._server.shutdown()
            thread.join()
            self._server.server_close()
