"""The node's end of an ssh:// address: it answers requests until the host hangs up."""

from collections.abc import Callable
from pathlib import Path
from typing import IO

from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import require_node
from edge.records import replica
from edge.updates import rpc_framing as wire
from edge.updates.configuration import Configuration
from edge.updates.install import apply_update
from edge.updates.models import installed_model_id, read_installed_model
from edge.updates.standing import read_standing


def serve_requests(requests: IO[bytes], replies: IO[bytes], on_progress: Callable[[float], None]) -> None:
    replies.write(b"\n" + wire.GREETING)
    replies.flush()
    while True:
        try:
            request, payload = wire.receive(requests, on_progress)
        except EOFError:
            return
        except PolarpulseError as error:
            # There is no telling where the next request starts.
            wire.send(replies, {"error": str(error)})
            return
        on_progress(0)
        try:
            reply = _answer(request, payload)
        except (OSError, PolarpulseError) as error:
            reply = {"error": str(error)}, b""
        wire.send(replies, *reply, on_progress)


def _answer(request: wire.Header, payload: bytes) -> tuple[wire.Header, bytes]:
    node = Path(request["node"]).expanduser()
    require_node(node)
    match request["ask"]:
        case "update":
            return {"outcome": apply_update(node, request["kind"], payload).model_dump()}, b""
        case "standing":
            return {"standing": read_standing(node, request["subject"]).model_dump()}, b""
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
