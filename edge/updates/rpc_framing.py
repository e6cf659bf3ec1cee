"""What the host and `edge serve` say to each other: a line of JSON, then the bytes that it announces."""

import hashlib
import json
from collections.abc import Callable
from typing import IO, Any

from edge.contracts.bundle import MAX_BUNDLE_BYTES
from edge.contracts.documents import parse_json
from edge.contracts.errors import PolarpulseError

# A login script may print anything first, so the host skips to this line. It names the protocol's version.
GREETING = b"polarpulse serve 1\n"
_MAX_HEADER_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 14

Header = dict[str, Any]
Advance = Callable[[float], None]


def send(stream: IO[bytes], header: Header, payload: bytes = b"", advance: Advance = lambda _: None) -> None:
    announced = {"bytes": len(payload), "sha256": hashlib.sha256(payload).hexdigest()}
    stream.write(json.dumps(header | announced).encode() + b"\n")
    for start in range(0, len(payload), _CHUNK_BYTES):
        advance(stream.write(payload[start : start + _CHUNK_BYTES]))
    stream.flush()


def receive(stream: IO[bytes], advance: Advance = lambda _: None) -> tuple[Header, bytes]:
    """Raises EOFError if the stream ends first, at whatever byte."""
    line = stream.readline(_MAX_HEADER_BYTES)
    if not line.endswith(b"\n"):
        raise EOFError
    try:
        header = dict(parse_json(line))
        size, digest = int(header["bytes"]), header["sha256"]
    except (KeyError, TypeError, ValueError):
        raise PolarpulseError("the message is not one of polarpulse's") from None
    if size > MAX_BUNDLE_BYTES:
        raise PolarpulseError(f"the transfer is larger than the {MAX_BUNDLE_BYTES >> 20} MB allowed")
    payload = bytearray()
    while len(payload) < size:
        if not (chunk := stream.read(min(_CHUNK_BYTES, size - len(payload)))):
            raise EOFError
        payload += chunk
        advance(len(chunk))
    if hashlib.sha256(payload).hexdigest() != digest:
        raise PolarpulseError("the transfer was damaged on its way; send it again")
    return header, bytes(payload)
