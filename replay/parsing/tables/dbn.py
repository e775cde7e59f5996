"""Transcodes Databento's binary encoding, DBN, to CSV while it is read."""

import io
from collections.abc import Buffer
from importlib.util import find_spec
from typing import IO

lazy import databento_dbn as dbn

from replay.errors import InputError

MAX_METADATA_BYTES = 64 * 2**20
MAX_SYMBOL_DAYS = 10_000_000
"""The library keeps an entry for each day of each symbol mapping."""

_PRELUDE_BYTES = 8
_BLOCK_BYTES = 2**16


def is_dbn(start: bytes) -> bool:
    """Return whether `start` is DBN's magic number and a version, which is no printable character."""
    return start.startswith(b"DBN") and b"" < start[3:4] < b"\t"


class DbnReader(io.RawIOBase):
    def __init__(self, origin: str, content: IO[bytes]) -> None:
        if find_spec("databento_dbn") is None:
            command = 'uv pip install ".[databento]"'
            raise InputError(f"{origin} is DBN, which needs databento-dbn: in the clone, {command}")
        self._origin, self._content, self._output = origin, content, io.BytesIO()
        self._transcoder = dbn.Transcoder(
            self._output, dbn.Encoding("csv"), dbn.Compression("none"), pretty_ts=False
        )
        self._has_metadata = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        try:
            while not (count := self._output.readinto(buffer)):
                block = self._content.read(_BLOCK_BYTES) if self._has_metadata else self._read_metadata()
                if not block:
                    if self._transcoder.buffer():
                        raise EOFError("the last record is incomplete")
                    break
                self._output.truncate(self._output.seek(0))
                self._transcoder.write(block)
                self._transcoder.flush()
                self._output.seek(0)
        except (dbn.DBNError, ValueError) as error:
            raise InputError(f"{self._origin} cannot be read as DBN: {error}") from None
        return count

    def _read_metadata(self) -> bytes:
        prelude = self._content.read(_PRELUDE_BYTES)
        if (size := int.from_bytes(prelude[4:], "little")) > MAX_METADATA_BYTES:
            raise ValueError(f"its metadata is past the limit of {MAX_METADATA_BYTES >> 20} MiB")
        block, self._has_metadata = prelude + self._content.read(size), True
        intervals = (
            interval for symbol in dbn.Metadata.decode(block).mappings.values() for interval in symbol
        )
        if sum(abs(one["end_date"] - one["start_date"]).days for one in intervals) > MAX_SYMBOL_DAYS:
            raise ValueError(f"its symbol mappings are past the limit of {MAX_SYMBOL_DAYS:,} days in all")
        return block
