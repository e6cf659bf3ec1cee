"""The topics, which message goes on each, and the fragmentation of long messages."""

import hashlib

from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, model_serializer

from edge.contracts import messages as wire
from edge.contracts.messages import MalformedMessage
from edge.updates.install import InstallResult

MAX_MESSAGE_BYTES = 1_000_000
# A longer message goes in parts, each of which a slow line carries before the broker times out.
MAX_PART_BYTES = 128_000
# Parts that the shore holds for the whole fleet, and the overhead that is counted for each.
MAX_HELD_BYTES, _OVERHEAD_BYTES = 2 * wire.MAX_UNPACKED_BYTES, 500

ONLINE, OFFLINE = (wire.to_json(wire.Presence(version=1, online=online)) for online in (True, False))
HEARTBEAT_REQUEST = wire.to_json({"version": 1})


class UpdateAnswer(BaseModel):
    id: str
    outcome: InstallResult | None = None
    refusal: str | None = None

    def __str__(self) -> str:
        if self.outcome is None:
            return f"refused update {self.id}: {self.refusal}"
        return f"accepted update {self.id}, and uses {self.outcome.standing.subject} {self.outcome.standing}"


class UpdateReport(BaseModel):
    """Retained on the topic `updates`: what the next offer must say, and what became of the last ones."""

    version: wire.Version = 1
    epoch: wire.Text = ""
    counter: int = Field(default=0, ge=0)
    # The build that is running, against which an upgrade is made.
    build: wire.Text = ""
    answers: list[UpdateAnswer] = Field(default=[], max_length=100)

    @model_serializer(mode="wrap")
    def _without_unknown_build(self, serialise: SerializerFunctionWrapHandler) -> dict[str, object]:
        return {key: value for key, value in serialise(self).items() if key != "build" or value}


NodeMessage = wire.RowBatch | wire.MessagePart | wire.Presence | wire.Heartbeat | UpdateReport
_KINDS: dict[str, type[NodeMessage]] = {
    **dict.fromkeys(wire.ROW_TYPES, wire.RowBatch),
    "part": wire.MessagePart,
    "status": wire.Presence,
    "heartbeat": wire.Heartbeat,
    "updates": UpdateReport,
}


def topic(name: str, *levels: object) -> str:
    """A node publishes on `topic(name, kind)`, and subscribes to `topic(name, "to", ...)`."""
    return "/".join(map(str, ("polarpulse", name, *levels)))


def parse_message(kind: str, payload: bytes, came_in_parts: bool = False) -> NodeMessage:
    # A node of version 1 sends a model whole, however large.
    max_bytes = wire.MAX_UNPACKED_BYTES if came_in_parts or kind == "model" else MAX_MESSAGE_BYTES
    if len(payload) > max_bytes:
        raise MalformedMessage(f"has {len(payload):,} bytes, and the limit is {max_bytes:,}")
    if kind not in _KINDS:
        raise MalformedMessage(f"is of no known kind ({', '.join(_KINDS)})")
    message: NodeMessage = wire.parse(_KINDS[kind], payload)
    if isinstance(message, wire.RowBatch) and not message.is_in_order:
        raise MalformedMessage("its rows do not rise from `after` to `through`")
    if isinstance(message, UpdateReport) and not {"version", "answers"} <= message.model_fields_set:
        raise MalformedMessage("it lacks its version or its answers")
    return message


def split_message(kind: str, payload: bytes, max_bytes: int) -> list[tuple[str, bytes]]:
    """The kind and payload of the messages that carry this one, of which none is longer than `max_bytes`."""
    if len(payload) <= (max_bytes := min(max_bytes, MAX_PART_BYTES)):
        return [(kind, payload)]
    # Quoting doubles a piece at worst.
    text, room, digest = payload.decode(), max(max_bytes // 2 - 100, 100), _digest(payload)
    pieces = [text[start : start + room] for start in range(0, len(text), room)]
    parts = (
        wire.MessagePart(
            version=wire.VERSION, kind=kind, digest=digest, parts=len(pieces), part=number, text=piece
        )
        for number, piece in enumerate(pieces)
    )
    return [("part", wire.to_json(part)) for part in parts]


class Reassembler:
    """Joins parts in memory. If one is lost, the next receipt asks for them all again."""

    def __init__(self) -> None:
        # By node and digest, least recently used first.
        self._texts: dict[tuple[str, str], dict[int, str]] = {}
        self._held_bytes = 0

    def add(self, name: str, part: wire.MessagePart) -> bytes | None:
        """The whole message, if this completes it."""
        key = name, part.digest
        texts = self._texts[key] = self._texts.pop(key, {})
        if part.part not in texts:
            texts[part.part] = part.text
            self._held_bytes += len(part.text) + _OVERHEAD_BYTES
        if len(texts) < part.parts:
            while self._held_bytes > MAX_HELD_BYTES:
                self._drop(next(iter(self._texts)))
            return None
        self._drop(key)
        whole = "".join(texts[number] for number in sorted(texts)).encode()
        if _digest(whole) != part.digest:
            raise MalformedMessage("its parts do not make up the message that they name")
        return whole

    def _drop(self, key: tuple[str, str]) -> None:
        self._held_bytes -= sum(len(text) + _OVERHEAD_BYTES for text in self._texts.pop(key).values())


def _digest(payload: bytes) -> str:
    return hashlib.sha256(payload).hexdigest()[:16]
