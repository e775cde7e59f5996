"""Mixins that limit the size of a response, which ccxt reads whole and without a limit."""

from collections.abc import Mapping
from functools import cache
from typing import Any

# Lazy because a backfill does not use it.
lazy from aiohttp import ClientResponse

from ingest.backfill.http import MAX_RESPONSE_BYTES, validate_size

_CHUNK_BYTES = 2**20


def _append_chunk(body: bytearray, chunk: bytes) -> None:
    body += chunk
    validate_size(MAX_RESPONSE_BYTES, "the exchange's reply", len(body))


class BlockingLimitMixin:
    session: Any

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        self.session.hooks["response"].append(_read_body)


def _read_body(response: Any, **_: Any) -> None:
    body = bytearray()
    with response:
        for chunk in response.iter_content(_CHUNK_BYTES):
            _append_chunk(body, chunk)
    response._content = bytes(body)


class StreamingLimitMixin:
    session: Any

    def open(self, *args: Any, **kwargs: Any) -> None:
        super().open(*args, **kwargs)  # type: ignore[misc]
        self.session._response_class = _get_response_class()


@cache
def _get_response_class() -> type:
    class LimitedResponse(ClientResponse):
        async def text(self, encoding: str | None = None, errors: str = "strict") -> str:
            body = bytearray()
            async for chunk in self.content.iter_chunked(_CHUNK_BYTES):
                _append_chunk(body, chunk)
            return body.decode(encoding or self.charset or "utf-8", errors)

    return LimitedResponse
