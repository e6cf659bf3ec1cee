"""Remote procedure calls over SSH: their framing, and the node's end, `edge serve`.

A message is a line of JSON, followed by the bytes that it announces.
"""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from edge.contracts.bundle import MAX_BUNDLE_BYTES
from edge.contracts.documents import parse_json
from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import require_node
from edge.records import replica
from edge.updates.configuration import Configuration
from edge.updates.install import apply_update
from edge.updates.probation import read_update_status
from edge.updates.version_store import installed_model_id, read_installed_model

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


def serve_requests(requests: IO[bytes], replies: IO[bytes], on_progress: Advance) -> None:
    """Answer until the host hangs up."""
    replies.write(b"\n" + GREETING)
    replies.flush()
    while True:
        try:
            request, payload = receive(requests, on_progress)
        except EOFError:
            return
        except PolarpulseError as error:
            # There is no telling where the next request starts.
            send(replies, {"error": str(error)})
            return
        on_progress(0)
        try:
            reply = _answer(request, payload)
        except (OSError, PolarpulseError) as error:
            reply = {"error": str(error)}, b""
        send(replies, *reply, on_progress)


def _answer(request: Header, payload: bytes) -> tuple[Header, bytes]:
    node = Path(request["node"]).expanduser()
    require_node(node)
    match request["ask"]:
        case "update":
            return {"outcome": apply_update(node, request["kind"], payload, route="ssh").model_dump()}, b""
        case "standing":
            return {"standing": read_update_status(node, request["subject"]).model_dump()}, b""
        case "configuration":
            settings, instrument = Configuration.of(node)
            return {"settings_bytes": len(settings)}, settings + instrument
        case "model":
            model_id = installed_model_id(node)
            return {}, read_installed_model(node, model_id).packed if model_id else b""
        case "identity":
            return replica.identity(node), b""
        case "snapshot":
            return replica.snapshot(node, request["uuid"], request["held"])
        case "page":
            return replica.page(node, request["uuid"], request["table"], request["span"], request["held"])
    raise PolarpulseError(f"knows no request {request['ask']!r:.30}; upgrade polarpulse on the node")
