"""Taking updates over MQTT: a signed offer, then its content piece by piece, then the node's installer.

Both wait at the broker as retained messages, so neither side need be there when the other is, and the node
fetches only the pieces that it lacks. A retained command is safe here as its counter lets it act only once.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from paho.mqtt.client import MQTTMessage
from pydantic import BaseModel, ValidationError

from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically
from edge.contracts.links import LINKS_FOLDER, MqttLink
from edge.contracts.messages import MAX_COUNTER
from edge.links.context import LinkContext
from edge.links.mqtt.connection import Connection, LinkDown
from edge.links.mqtt.messages import UpdateAnswer, UpdateReport, topic
from edge.updates.install import InstallResult, apply_update
from edge.updates.link_fallback import OverTheAir
from edge.updates.signing import (
    ReplayCounter,
    SignedUpdate,
    claimed_size,
    consume_update,
    raise_counter,
    read_counter,
    verify_update,
)
from edge.updates.software.store import running_build

PIECE_BYTES = 32_768
PIECE_S = 180.0
ANSWERS_KEPT = 5
# More than any line carries in a day, and still finite.
_NO_LIMIT_BYTES = 1e15
_MAX_ID, _MAX_REFUSAL = 64, 2000
# An update that the budget would hold up for longer gives way to one behind it, which may be the cure.
MAX_BLOCKING_DAYS = 3

# A node may have links to two brokers.
_LOCK = threading.Lock()


class TokenBucket(BaseModel):
    """Bytes that may be spent. They come in evenly, and at most a day's worth is saved up."""

    credit: float = 0
    credited_at: float | None = None

    def available(self, per_day: float, at_first: float = 1) -> float:
        """`at_first` is the share of a day's worth that a new link begins with."""
        now, per_day = time.time(), min(per_day, _NO_LIMIT_BYTES)
        days = at_first if self.credited_at is None else max(now - self.credited_at, 0) / 86_400
        self.credit, self.credited_at = min(self.credit + days * per_day, per_day), now
        return self.credit


class OtaReceiver:
    """For the life of one connection."""

    def __init__(
        self,
        context: LinkContext,
        settings: MqttLink,
        connection: Connection,
        budget: TokenBucket,
        save: Callable[[], None],
    ) -> None:
        self._node, self._name, self._connection = context.node, context.name, connection
        self._bytes_per_day, self._budget, self._save = 1e6 * settings.updates_mb_per_day, budget, save
        self._route = OverTheAir(context.to)
        self._state_file = context.state_file(str(settings.broker))
        self._answers_file = context.node / LINKS_FOLDER / "answers.json"
        # By the last level of their topics.
        self._offers: dict[str, tuple[SignedUpdate, bytes]] = {}
        # The piece that was asked for, since when, and whether it has come.
        self._request: tuple[str, float] | None = None
        self._piece: bytes | None = None
        # The broker keeps the last report, whose count a restored node must learn before it makes the next.
        connection.subscribe(topic(self._name, "updates"))
        connection.flush()
        connection.subscribe(topic(self._name, "to", "offer", "+"))
        connection.unsubscribe(topic(self._name, "updates"))
        connection.flush()
        for message in connection.receive(0):
            self.on_message(message)
        self._report(self._answers())

    def count(self) -> ReplayCounter | None:
        """For the heartbeat. With a full card there may be none, and then no update is taken either."""
        with suppress(OSError):
            return read_counter(self._node)
        return None

    def raise_count(self, epoch: str, counter: int) -> None:
        if (count := self.count()) and epoch == count.epoch and count.counter < counter < MAX_COUNTER:
            with _LOCK, suppress(OSError):
                raise_counter(self._node, epoch, counter)
            self._report(self._answers())

    @property
    def has_offers(self) -> bool:
        return bool(self._offers)

    def on_message(self, message: MQTTMessage) -> None:
        if message.topic == topic(self._name, "updates"):
            with suppress(ValidationError):
                report = UpdateReport.model_validate_json(message.payload)
                self.raise_count(report.epoch, report.counter)
            return
        if self._request and message.topic == self._request[0]:
            self._piece = bytes(message.payload)
            return
        folder, _, update = message.topic.rpartition("/")
        if folder != topic(self._name, "to", "offer") or len(update) > _MAX_ID:
            return
        signed = bytes(message.payload)
        if not signed:
            self._offers.pop(update, None)
        elif any(answer.id == update for answer in self._answers()):
            self._clear(update, signed)
        else:
            try:
                self._offers[update] = verify_update(self._node, self._name, signed), signed
            except (PolarpulseError, OSError) as error:
                self._finish(UpdateAnswer(id=update, refusal=str(error)), signed)

    def advance(self) -> bool:
        """Do what can be done without waiting. Returns whether a piece is on its way."""
        while self._offers:
            update = min(self._offers, key=lambda each: self._offers[each][0].counter)
            offer, signed = self._offers[update]
            part = self._state_file.with_suffix(f".{offer.sha256[:16]}.part")
            try:
                if not self._fetch(update, offer, part):
                    return self._request is not None
                answer = UpdateAnswer(id=update, outcome=self._install(update, signed, part.read_bytes()))
            except LinkDown:
                raise
            # Whatever is wrong with one update must not hold up the next.
            except Exception as error:
                answer = UpdateAnswer(id=update, refusal=str(error)[:_MAX_REFUSAL])
            self._cancel_request()
            for leftover in part.parent.glob(f"{self._state_file.stem}.*.part"):
                with suppress(OSError):
                    leftover.unlink()
            self._finish(answer, signed)
        return False

    def _fetch(self, update: str, offer: SignedUpdate, part: Path) -> bool:
        """Whether the content is whole."""
        if not self._bytes_per_day:
            raise PolarpulseError("the node's link has updates_mb_per_day = 0")
        part.parent.mkdir(exist_ok=True)
        part.touch()
        while (size := part.stat().st_size) < offer.size:
            # A piece that a power cut tore is fetched again.
            number = size // PIECE_BYTES
            piece_topic = topic(self._name, "to", "piece", update, number)
            length = min(PIECE_BYTES, offer.size - number * PIECE_BYTES)
            if self._request is None or self._request[0] != piece_topic:
                self._request_piece(piece_topic, length, offer, offer.size - size)
                return False
            if self._piece is None and time.monotonic() < self._request[1] + PIECE_S:
                return False
            if self._piece is None or len(self._piece) != length:
                raise PolarpulseError("a piece of it is damaged, or no longer at the broker; send it again")
            with part.open("r+b") as content:
                content.seek(number * PIECE_BYTES)
                content.write(self._piece)
        return True

    def _request_piece(self, piece_topic: str, length: int, offer: SignedUpdate, left: int) -> None:
        self._cancel_request()
        credit = self._budget.available(self._bytes_per_day)
        # However small the budget, what could raise it again gets through.
        if credit > 0 or (offer.kind in ("configuration", "rollback") and offer.size <= PIECE_BYTES):
            # Paid in advance, so that attempts that fail count too.
            self._budget.credit -= length
            self._save()
            self._connection.subscribe(piece_topic)
            self._request = piece_topic, time.monotonic()
        elif len(self._offers) > 1 and left - credit > MAX_BLOCKING_DAYS * self._bytes_per_day:
            raise PolarpulseError(
                f"it would hold up later updates for over {MAX_BLOCKING_DAYS} days; raise the link's "
                "updates_mb_per_day, and send it again"
            )

    def _cancel_request(self) -> None:
        if self._request:
            self._connection.unsubscribe(self._request[0])
        self._request = self._piece = None

    def _install(self, update: str, signed: bytes, content: bytes) -> InstallResult:
        with _LOCK:
            offer = verify_update(self._node, self._name, signed)
            consume_update(self._node, offer, content)
            self._save_answer(
                UpdateAnswer(id=update, refusal="the link was interrupted; see what the node uses now")
            )
            return apply_update(self._node, offer.kind, content, self._route, "mqtt")

    def _finish(self, answer: UpdateAnswer, signed: bytes) -> None:
        note(str(answer))
        self._offers.pop(answer.id, None)
        self._report(self._save_answer(answer))
        self._clear(answer.id, signed)
        self._connection.flush()

    def _clear(self, update: str, signed: bytes) -> None:
        for number in range(math.ceil(claimed_size(signed) / PIECE_BYTES)):
            self._connection.publish(topic(self._name, "to", "piece", update, number), b"", retain=True)
        self._connection.publish(topic(self._name, "to", "offer", update), b"", retain=True)

    def _report(self, answers: list[UpdateAnswer]) -> None:
        if count := self.count():
            # A report that the broker will not take would end every connection.
            for first in range(len(answers) + 1):
                report = UpdateReport(
                    epoch=count.epoch, counter=count.counter, build=running_build(), answers=answers[first:]
                )
                if len(text := report.model_dump_json().encode()) <= self._connection.max_payload_bytes:
                    break
            self._connection.publish(topic(self._name, "updates"), text, retain=True)

    def _answers(self) -> list[UpdateAnswer]:
        try:
            return UpdateReport.model_validate_json(self._answers_file.read_bytes()).answers
        except (OSError, ValidationError):
            return []

    def _save_answer(self, answer: UpdateAnswer) -> list[UpdateAnswer]:
        answers = [*(each for each in self._answers() if each.id != answer.id), answer][-ANSWERS_KEPT:]
        with suppress(OSError):
            write_atomically(self._answers_file, UpdateReport(answers=answers).model_dump_json().encode())
        return answers
