"""An S3 server on loopback with injectable failures."""

import logging
import os
import threading
import uuid
from contextlib import contextmanager

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

SECRET = "secret-of-the-test"


class S3Server:
    def __init__(self, real_endpoint=None):
        self.requests = []
        self.should_fail = lambda request: False
        """Decides which requests get a 503."""
        self._moto = DomainDispatcherApplication(lambda service: create_backend_app("s3"))
        # S3 makes a conditional write atomic. Moto does so only one request at a time.
        self._lock = threading.Lock()
        self.server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        endpoint = real_endpoint or f"http://127.0.0.1:{self.server.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def _handle_request(self, environ, start_response):
        request = Request(environ)
        with self._lock:
            self.requests.append((request.method, request.path, request.headers.get("Range")))
            if self.should_fail(request):
                request.get_data()
                slow_down = "<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
                return Response(slow_down, 503, mimetype="application/xml")(environ, start_response)
            return self._moto(environ, start_response)

    def create_lake_uri(self):
        """Return the URI of a lake that does not exist yet, in a bucket that does."""
        bucket = f"desk-{uuid.uuid4().hex}"
        boto3.client(
            "s3",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            region_name="us-east-1",
            aws_access_key_id="test",
            aws_secret_access_key=SECRET,
        ).create_bucket(Bucket=bucket)
        return f"s3://{bucket}/market/lake"


@contextmanager
def serve_s3(monkeypatch, needs_mock=False):
    """Run a server and point this process and its children at it.

    The server at `$REPLAY_TEST_S3` is used instead, unless the test inspects or fails requests.
    """
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = S3Server(None if needs_mock else os.environ.get("REPLAY_TEST_S3"))
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    thread = threading.Thread(target=s3.server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield s3
    finally:
        s3.server.shutdown()
        thread.join()
        s3.server.server_close()
