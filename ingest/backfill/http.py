"""An HTTP client for one vendor endpoint. It follows no redirect or link to another address."""

import hashlib
import io
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import BinaryIO

import httpx

from ingest.backfill.fetcher import Fetcher, TransientError, VendorError
from replay.errors import InputError

MAX_RESPONSE_BYTES = 64 * 2**20
MAX_DOWNLOAD_BYTES = 64 * 2**30
TIMEOUT_SECONDS = 30

_TRANSIENT_STATUSES = {408, 413, 429, 499, 500, 502, 503, 504}
_EXCERPT_CHARS = 200


class HttpStatusError(VendorError):
    """The server responded with a status that is not retryable."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def parse_retry_after(header: str | None) -> float | None:
    """Return the delay in seconds of a Retry-After `header` (a number or a date), or None if invalid."""
    try:
        seconds = float(header or "")
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header or "").timestamp() - time.time()
        except ValueError, OverflowError:
            return None
    return max(seconds, 0.0) if math.isfinite(seconds) else None


def validate_size(limit_bytes: int, name: str, size_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise VendorError(f"{name} is larger than the limit of {limit_bytes >> 20:,} MiB")


def validate_secret(value: str, name: str) -> str:
    """Raise `InputError` if `value` is no valid header value, since httpx's own error would quote it."""
    value = value.strip()
    if not value:
        raise InputError(f"set {name} in the environment")
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"{name} contains non-ASCII or unprintable characters")
    return value


class HttpClient:
    """Thread-safe. `sign` returns a URL's authentication headers; `secrets` are masked in errors."""

    def __init__(
        self,
        endpoint: str,
        sign: Callable[[str], Mapping[str, str]] = lambda url: {},
        secrets: Sequence[str] = (),
    ) -> None:
        try:
            self._base = httpx.URL(endpoint)
        except httpx.InvalidURL:
            self._base = httpx.URL()
        base = self._base
        if base.scheme not in ("http", "https") or not base.host or base.userinfo or base.query:
            raise InputError("an endpoint is http:// or https:// and a host, with no password or query")
        self._sign, self._secrets = sign, secrets
        self._client = httpx.Client(timeout=TIMEOUT_SECONDS, follow_redirects=False)

    def close(self) -> None:
        self._client.close()

    def get(self, target: str, fetcher: Fetcher) -> bytes:
        """Return the body at `target`, which is a quoted path and query."""

        def send_request() -> bytes:
            body = io.BytesIO()
            self._stream_response(target, body, fetcher, is_file=False)
            return body.getvalue()

        return fetcher.call(send_request)

    def download_file(self, target: str, path: Path, fetcher: Fetcher, sha256: str | None = None) -> None:
        def send_request() -> None:
            with path.open("w+b") as file:
                self._stream_response(target, file, fetcher, is_file=True)
                file.seek(0)
                if sha256 is not None and hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                    raise VendorError(f"{path.name} does not match its checksum")

        fetcher.call(send_request)

    def mask_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _stream_response(self, target: str, sink: BinaryIO, fetcher: Fetcher, is_file: bool) -> None:
        prefix = self._base.raw_path.rstrip(b"/")
        path = target.encode()
        # A link from the server already includes the endpoint's path.
        url = self._base.copy_with(raw_path=path if path.startswith(prefix + b"/") else prefix + path)
        headers = {**self._sign(str(url)), "Accept-Encoding": "identity" if is_file else "gzip"}
        name = self.mask_secrets(url.path.rpartition("/")[2] if is_file else url.path)
        limit = MAX_DOWNLOAD_BYTES if is_file else MAX_RESPONSE_BYTES
        try:
            with self._client.stream("GET", url, headers=headers) as response:
                # httpx would decode these in one step, with no limit on the size.
                if re.search("(?i),|br|zstd", response.headers.get("Content-Encoding", "")):
                    raise VendorError(f"{name} came in an encoding that was not asked for")
                if response.status_code != httpx.codes.OK:
                    raise self._build_status_error(name, response)
                content_length = int(response.headers.get("Content-Length", 0))
                # A .gz file stays compressed, even if the server declares gzip as its encoding.
                for chunk in response.iter_raw() if is_file else response.iter_bytes():
                    fetcher.check_running()
                    validate_size(limit, name, max(sink.tell() + len(chunk), content_length))
                    sink.write(chunk)
        except httpx.HTTPError as error:
            reason = self.mask_secrets(str(error) or type(error).__name__)
            raise TransientError(f"cannot fetch {name} from {url.host}: {reason}") from None

    def _build_status_error(self, name: str, response: httpx.Response) -> VendorError:
        body = self.mask_secrets(next(response.iter_text(64 * 2**10), ""))
        message = f"{name}: HTTP {response.status_code} {' '.join(body.split())[:_EXCERPT_CHARS]}".rstrip()
        if response.status_code in _TRANSIENT_STATUSES:
            return TransientError(message, parse_retry_after(response.headers.get("Retry-After")))
        return HttpStatusError(message, response.status_code)
