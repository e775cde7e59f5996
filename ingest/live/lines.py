"""A feed of JSON Lines, in the format that `replay` writes."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator
from itertools import groupby
from typing import Any

import msgspec

from ingest.live.feed import Feed, Inbox
from replay.errors import InputError

MAX_LINE_BYTES = 2**20
_DECODER = msgspec.json.Decoder(dict[str, Any])


def create_lines_feed(descriptor: int, source: str = "live") -> Feed:
    """Return a feed that reads `descriptor` until the end of input."""

    async def read_feed(inbox: Inbox) -> None:
        remainder, is_skipping = b"", False
        async for chunk in _read_chunks(descriptor):
            if is_skipping:
                _, newline, chunk = chunk.partition(b"\n")
                is_skipping = not newline
            lines, _, remainder = (remainder + chunk).rpartition(b"\n")
            await _put_lines(inbox, lines, source)
            if len(remainder) > MAX_LINE_BYTES:
                prefix = remainder[:200].decode(errors="replace")
                inbox.set_aside(prefix, f"a line is longer than {MAX_LINE_BYTES:,} bytes")
                remainder, is_skipping = b"", True
        await _put_lines(inbox, remainder, source)

    return read_feed


async def _read_chunks(descriptor: int) -> AsyncIterator[bytes]:
    loop, queue = asyncio.get_running_loop(), asyncio.Queue[bytes | OSError]()
    capacity = threading.Semaphore(8)

    def read_descriptor() -> None:
        final_item: bytes | OSError = b""
        try:
            while capacity.acquire() and (chunk := os.read(descriptor, MAX_LINE_BYTES)):
                loop.call_soon_threadsafe(queue.put_nowait, chunk)
        except OSError as error:
            final_item = error
        finally:
            if not loop.is_closed():
                loop.call_soon_threadsafe(queue.put_nowait, final_item)

    # A daemon, since a read that waits for input cannot be interrupted at exit.
    threading.Thread(target=read_descriptor, daemon=True).start()
    while chunk := await queue.get():
        if isinstance(chunk, OSError):
            raise InputError(f"cannot read the feed's input: {chunk.strerror}") from chunk
        capacity.release()
        yield chunk


async def _put_lines(inbox: Inbox, lines: bytes, source: str) -> None:
    rows = []
    for line in lines.splitlines():
        try:
            if line.strip():
                rows.append(_DECODER.decode(line.removeprefix(b"\xef\xbb\xbf")))
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            inbox.set_aside(line.decode(errors="replace"), f"a line is no JSON object: {error}")
    for kind, group in groupby(rows, key=lambda row: row.get("kind")):
        await inbox.put(str(kind), list(group), source)
