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
from typing import Any

from paho.mqtt.client import MQTTMessage
from pydantic import BaseModel, Field, ValidationError

from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically
from edge.contracts.links import LINKS_FOLDER, MqttLink
from edge.links.duty import Duty
from edge.links.mqtt.connection import Connection, LinkDown
from edge.links.mqtt.messages import topic
from edge.links.mqtt.state import Allowance
from edge.updates.contact import OverTheAir
from edge.updates.install import apply_update
from edge.updates.signing import Offer, claimed_size, raise_count, read_count, spend_offer, verify_offer
from edge.updates.standing import Outcome

PIECE_BYTES = 32_768
PIECE_S = 180.0
ANSWERS_KEPT = 5
# The most that the shore can store, with room to count on.
MOST_COUNTER = 2**62
_MOST_ID, _MOST_REFUSAL = 64, 2000
# An update that the allowance would hold up for longer gives way to one behind it, which may be the cure.
MOST_DAYS_IN_THE_WAY = 3

# A node may have links to two brokers.
_ONE_AT_A_TIME = threading.Lock()


class Answer(BaseModel):
    id: str
    outcome: Outcome | None = None
    refusal: str | None = None

    def __str__(self) -> str:
        if self.outcome is None:
            return f"refused update {self.id}: {self.refusal}"
        return f"accepted update {self.id}, and uses {self.outcome.standing.subject} {self.outcome.standing}"


class UpdateReport(BaseModel):
    """Retained on the topic `updates`: what the next offer must say, and what became of the last ones."""

    version: int = 1
    epoch: str = ""
    counter: int = Field(default=0, ge=0)
    answers: list[Answer] = []


class Incoming:
    """For the life of one connection."""

    def __init__(
        self,
        duty: Duty,
        settings: MqttLink,
        connection: Connection,
        allowance: Allowance,
        save: Callable[[], None],
    ) -> None:
        self._node, self._name, self._connection = duty.node, duty.name, connection
        self._bytes_per_day, self._allowance, self._save = 1e6 * settings.updates_mb_per_day, allowance, save
        self._route = OverTheAir(duty.to)
        self._state_file = duty.state_file(str(settings.broker))
        self._answers_file = duty.node / LINKS_FOLDER / "answers.json"
        # By the last level of their topics.
        self._offers: dict[str, tuple[Offer, bytes]] = {}
        # The piece that was asked for, since when, and whether it has come.
        self._wanted: tuple[str, float] | None = None
        self._piece: bytes | None = None
        # The broker keeps the last report, whose count a restored node must learn before it makes the next.
        connection.subscribe(topic(self._name, "updates"))
        connection.settle()
        connection.subscribe(topic(self._name, "to", "offer", "+"))
        connection.unsubscribe(topic(self._name, "updates"))
        connection.settle()
        for message in connection.receive(0):
            self.hear(message)
        self._report(self._answers())

    def count(self) -> dict[str, Any]:
        """For the heartbeat. With a full card there may be none, and then no update is taken either."""
        with suppress(OSError):
            return read_count(self._node).model_dump()
        return {}

    def raise_count(self, epoch: str, counter: int) -> None:
        if (count := self.count()) and epoch == count["epoch"] and count["counter"] < counter < MOST_COUNTER:
            with _ONE_AT_A_TIME, suppress(OSError):
                raise_count(self._node, epoch, counter)
            self._report(self._answers())

    @property
    def has_offers(self) -> bool:
        return bool(self._offers)

    def hear(self, message: MQTTMessage) -> None:
        if message.topic == topic(self._name, "updates"):
            with suppress(ValidationError):
                report = UpdateReport.model_validate_json(message.payload)
                self.raise_count(report.epoch, report.counter)
            return
        if self._wanted and message.topic == self._wanted[0]:
            self._piece = bytes(message.payload)
            return
        folder, _, update = message.topic.rpartition("/")
        if folder != topic(self._name, "to", "offer") or len(update) > _MOST_ID:
            return
        signed = bytes(message.payload)
        if not signed:
            self._offers.pop(update, None)
        elif any(answer.id == update for answer in self._answers()):
            self._clear(update, signed)
        else:
            try:
                self._offers[update] = verify_offer(self._node, self._name, signed), signed
            except (PolarpulseError, OSError) as error:
                self._conclude(Answer(id=update, refusal=str(error)), signed)

    def advance(self) -> bool:
        """Do what can be done without waiting. Returns whether a piece is on its way."""
        while self._offers:
            update = min(self._offers, key=lambda each: self._offers[each][0].counter)
            offer, signed = self._offers[update]
            part = self._state_file.with_suffix(f".{offer.sha256[:16]}.part")
            try:
                if not self._fetch(update, offer, part):
                    return self._wanted is not None
                answer = Answer(id=update, outcome=self._install(update, signed, part.read_bytes()))
            except LinkDown:
                raise
            # Whatever is wrong with one update must not hold up the next.
            except Exception as error:
                answer = Answer(id=update, refusal=str(error)[:_MOST_REFUSAL])
            self._stop_wanting()
            for leftover in part.parent.glob(f"{self._state_file.stem}.*.part"):
                with suppress(OSError):
                    leftover.unlink()
            self._conclude(answer, signed)
        return False

    def _fetch(self, update: str, offer: Offer, part: Path) -> bool:
        """Whether the content is whole."""
        if not self._bytes_per_day:
            raise PolarpulseError("the node's link has updates_mb_per_day = 0")
        part.parent.mkdir(exist_ok=True)
        part.touch()
        while (size := part.stat().st_size) < offer.size:
            # A piece that a power cut tore is fetched again.
            number = size // PIECE_BYTES
            wanted = topic(self._name, "to", "piece", update, number)
            length = min(PIECE_BYTES, offer.size - number * PIECE_BYTES)
            if self._wanted is None or self._wanted[0] != wanted:
                self._ask_for(wanted, length, offer, offer.size - size)
                return False
            if self._piece is None and time.monotonic() < self._wanted[1] + PIECE_S:
                return False
            if self._piece is None or len(self._piece) != length:
                raise PolarpulseError("a piece of it is damaged, or no longer at the broker; send it again")
            with part.open("r+b") as content:
                content.seek(number * PIECE_BYTES)
                content.write(self._piece)
        return True

    def _ask_for(self, wanted: str, length: int, offer: Offer, left: int) -> None:
        self._stop_wanting()
        credit = self._allowance.available(self._bytes_per_day)
        # However small the allowance, what could raise it again gets through.
        if credit > 0 or (offer.kind != "model" and offer.size <= PIECE_BYTES):
            # Paid in advance, so that attempts that fail count too.
            self._allowance.credit -= length
            self._save()
            self._connection.subscribe(wanted)
            self._wanted = wanted, time.monotonic()
        elif len(self._offers) > 1 and left - credit > MOST_DAYS_IN_THE_WAY * self._bytes_per_day:
            raise PolarpulseError(
                f"it would hold up later updates for over {MOST_DAYS_IN_THE_WAY} days; raise the link's "
                "updates_mb_per_day, and send it again"
            )

    def _stop_wanting(self) -> None:
        if self._wanted:
            self._connection.unsubscribe(self._wanted[0])
        self._wanted = self._piece = None

    def _install(self, update: str, signed: bytes, content: bytes) -> Outcome:
        with _ONE_AT_A_TIME:
            offer = verify_offer(self._node, self._name, signed)
            spend_offer(self._node, offer, content)
            self._remember(Answer(id=update, refusal="the link was interrupted; see what the node uses now"))
            return apply_update(self._node, offer.kind, content, self._route)

    def _conclude(self, answer: Answer, signed: bytes) -> None:
        note(str(answer))
        self._offers.pop(answer.id, None)
        self._report(self._remember(answer))
        self._clear(answer.id, signed)
        self._connection.settle()

    def _clear(self, update: str, signed: bytes) -> None:
        for number in range(math.ceil(claimed_size(signed) / PIECE_BYTES)):
            self._connection.publish(topic(self._name, "to", "piece", update, number), b"", retain=True)
        self._connection.publish(topic(self._name, "to", "offer", update), b"", retain=True)

    def _report(self, answers: list[Answer]) -> None:
        if count := self.count():
            # A report that the broker will not take would end every connection.
            for first in range(len(answers) + 1):
                text = UpdateReport(**count, answers=answers[first:]).model_dump_json().encode()
                if len(text) <= self._connection.most_bytes:
                    break
            self._connection.publish(topic(self._name, "updates"), text, retain=True)

    def _answers(self) -> list[Answer]:
        try:
            return UpdateReport.model_validate_json(self._answers_file.read_bytes()).answers
        except (OSError, ValidationError):
            return []

    def _remember(self, answer: Answer) -> list[Answer]:
        answers = [*(each for each in self._answers() if each.id != answer.id), answer][-ANSWERS_KEPT:]
        with suppress(OSError):
            write_atomically(self._answers_file, UpdateReport(answers=answers).model_dump_json().encode())
        return answers
