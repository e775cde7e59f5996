"""Decodes untrusted JSON within limits on memory and stack depth."""

import msgspec
import numpy as np

MAX_JSON_DEPTH = 100
MAX_JSON_VALUES = 10_000_000
"""Per document. A short value takes many times its encoded size once decoded."""

_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b'"[{]}', bytes([0, 1, 1, 255, 255]))


class JsonError(ValueError):
    """Invalid or oversized JSON. The caller adds its origin to the message."""


def decode_json[T](document: bytes, result_type: type[T]) -> T:
    if document.count(b",") >= MAX_JSON_VALUES:
        raise JsonError(f"JSON holds more than the limit of {MAX_JSON_VALUES:,} values")
    if is_too_deep(document):
        raise JsonError(f"JSON is nested past the limit of {MAX_JSON_DEPTH} levels")
    try:
        return msgspec.json.decode(document, type=result_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise JsonError(str(error)) from None


def is_too_deep(json: bytes) -> bool:
    """Return whether nesting exceeds `MAX_JSON_DEPTH`. Polars' parser would overflow the stack."""
    if b"\\" in json:
        json = json.replace(b"\\\\", b"").replace(b'\\"', b"")
    steps = np.frombuffer(json.translate(_DEPTH_STEPS, _NON_STRUCTURAL_BYTES), np.int8)
    in_string = np.logical_xor.accumulate(steps == 0)
    # Eight bits suffice: the sum passes the limit before it wraps around.
    return bool(np.cumsum(steps * ~in_string, dtype=np.int8).max(initial=0) > MAX_JSON_DEPTH)
