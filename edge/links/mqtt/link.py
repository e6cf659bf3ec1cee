"""The MQTT link: sends the outbox, and sends again whatever the collector says that it lacks.

A broker's acknowledgement only moves the positions on, as a broker can lose what it has taken. Each heartbeat
says how far they have come, and the collector answers with a receipt for what it has stored.
"""

import hashlib
import math
import random
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from paho.mqtt.client import MQTTMessage
from pydantic import ValidationError

from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.links import MqttLink
from edge.links.databases import OWN, Databases
from edge.links.duty import Duty
from edge.links.mqtt.connection import Connection, LinkDown
from edge.links.mqtt.messages import BATCH_ROWS, UNDIVIDED_BYTES, VERSION, encode, in_parts, next_batch, topic
from edge.links.mqtt.ota import Incoming
from edge.links.mqtt.receipts import Receipt, Sent
from edge.links.mqtt.state import read_place, write_place
from edge.records.outbox import TABLES, Outbox, Position, Stream
from edge.records.reader import Records
from edge.records.store import folder_stamp
from edge.updates.contact import link_reached

POLL_S = 1.0
RECEIPT_S = 5.0
FIRST_RETRY_S, LONGEST_RECONNECT_S, LONGEST_RESEND_S = 0.5, 300.0, 6 * 3600.0
# Every row of these must arrive.
RELIABLE: tuple[Stream, ...] = tuple(stream for stream in TABLES if stream != "waveform")


def run_link(duty: Duty, settings: MqttLink) -> dict[str, Any]:
    link = _Link(duty, settings)
    while not duty.stop.is_set():
        try:
            link.connect_and_serve()
            break
        except LinkDown as error:
            if duty.once:
                raise
            if not duty.stop.is_set():
                link.complain(f"{error}; trying again")
            # At random, so that a fleet does not return all at once.
            duty.stop.wait(link.retry_s * random.uniform(0.5, 1))
            link.retry_s = min(2 * link.retry_s, LONGEST_RECONNECT_S)
    return link.outcome()


def _is_in(outbox: Outbox, stream: Stream, sent: Sent) -> bool:
    position = sent.positions.get(stream)
    return position is not None and position == outbox.position(stream, position.through)


class _Link:
    _connection: Connection
    _incoming: Incoming

    def __init__(self, duty: Duty, settings: MqttLink) -> None:
        self.retry_s = FIRST_RETRY_S
        self._duty, self._settings = duty, settings
        self._path = duty.state_file(str(settings.broker))
        self._place = read_place(self._path)
        self._counts: Counter[str] = Counter()
        self._complaint = ""
        self._databases = Databases(duty, self.complain)
        # Earlier databases of which the shore is known to have everything.
        self._settled: set[str] = set()
        # The databases that were read in the last look, and whether that was all of them.
        self._looked_at: list[str] = []
        self._saw_all = False
        # No offer is acted on before the shore has had time to say how many the node has taken.
        self._offers_from = 0.0
        # Changes whenever the positions go back, which makes receipts for earlier heartbeats void.
        self._token = ""
        self._heartbeat_at = 0.0
        # The shore has answered for all that there is to send; and has stored all of it.
        self._answered = self._confirmed = False
        self._owes_heartbeat = False
        self._resent_from: dict[tuple[str, Stream], Position] = {}
        self._resend_at, self._resend_wait_s = 0.0, FIRST_RETRY_S

    def outcome(self) -> dict[str, Any]:
        return {key: self._counts[key] for key in ("messages", "bytes")} | {"confirmed": self._confirmed}

    def complain(self, text: str) -> None:
        if text != self._complaint:
            note(text)
        self._complaint = text

    def connect_and_serve(self) -> None:
        duty, status = self._duty, topic(self._duty.name, "status")
        offline = encode({"online": False})
        connection = Connection(
            self._settings.broker,
            duty.node,
            duty.name,
            # A clone must not end its original's connection.
            hashlib.sha256(f"{self._place.client_id} {folder_stamp(duty.node)}".encode()).hexdigest()[:22],
            will=(status, offline),
            stop=duty.stop,
            most_incoming_bytes=UNDIVIDED_BYTES,
        )
        with connection as self._connection:
            self._incoming = Incoming(duty, self._settings, connection, self._place.updates, self._save)
            connection.subscribe(topic(duty.name, "to", "receipt"))
            connection.publish(status, encode({"online": True}), retain=True)
            connection.settle()
            with suppress(OSError, PolarpulseError):
                link_reached(duty.node, self._settings, duty.name)
            if self._complaint:
                self.complain(f"{connection.broker}: connected")
            self._token, self._heartbeat_at = secrets.token_hex(4), 0
            self._offers_from = math.inf
            self._settled.clear()
            self._serve()
            connection.publish(status, offline, retain=True)
            connection.settle()

    def _serve(self) -> None:
        while not self._duty.stop.is_set():
            busy = self._send_next()
            if time.monotonic() >= self._heartbeat_at or (self._owes_heartbeat and not busy):
                self._beat()
            self._hear(0)
            is_early = time.monotonic() < self._offers_from
            fetching = self._incoming.has_offers if is_early else self._incoming.advance()
            if busy or self._owes_heartbeat:
                continue
            self.retry_s = FIRST_RETRY_S
            if fetching or not self._duty.once:
                self._hear(min(POLL_S, self._settings.heartbeat_s))
                continue
            self._confirmed = self._answered = False
            self._beat()
            deadline = time.monotonic() + RECEIPT_S
            while not (self._answered or self._owes_heartbeat or self._duty.stop.is_set()):
                if time.monotonic() > deadline:
                    return
                self._hear(POLL_S)
            if self._answered:
                return

    def _send_next(self) -> bool:
        """The most urgent message that waits, if there is one."""
        listed = self._databases.names()
        # A folder that was deleted may leave its name to another.
        self._settled.intersection_update(listed)
        names = [name for name in listed if name not in self._settled]
        waiting: list[tuple[str, Outbox, Stream]] = []
        self._looked_at, self._saw_all = [], self._databases.are_all_listed
        with ExitStack() as stack:
            for name in names:
                with self._tolerating_damage():
                    outbox = stack.enter_context(self._databases.outbox(name))
                    sent = self._find_place(name, outbox).positions
                    self._looked_at.append(name)
                    waiting += [
                        (name, outbox, each) for each in RELIABLE if sent[each].through < outbox.ends[each]
                    ]
                    if name == OWN:
                        waiting.append((name, outbox, "waveform"))
            # An earlier database's intervals keep their place in time, but hold up no alert.
            for name, outbox, stream in sorted(waiting, key=lambda each: list(TABLES).index(each[2])):
                with self._tolerating_damage():
                    if found := self._next_message(name, outbox, stream):
                        break
            else:
                return False
        payload, position = found
        self._publish(stream, payload)
        if stream == "waveform":
            self._place.last_waveform = position.through
        else:
            sent = self._place.databases[name].positions
            self._answered = self._confirmed = False
            # After a backlog, ask for a receipt at once.
            self._owes_heartbeat |= position.through - sent[stream].through > BATCH_ROWS // 4
            sent[stream] = position
        self._save()
        return True

    @contextmanager
    def _tolerating_damage(self) -> Iterator[None]:
        try:
            yield
        except PolarpulseError as error:
            self._saw_all = False
            self.complain(f"{error}; sending what else there is")

    def _find_place(self, name: str, outbox: Outbox) -> Sent:
        """The database may be new, restored, or the one that was the node's own until it was set aside."""
        places = self._place.databases
        before = places.get(name, Sent())
        alike = [each for each in places.values() if each.database == outbox.database]
        positions: dict[str, Position] = {
            stream: outbox.furthest(stream, (each.positions.get(stream, Position()) for each in alike))
            if before not in alike or not _is_in(outbox, stream, before)
            else before.positions[stream]
            for stream in RELIABLE
        }
        if (before.database, before.positions) != (outbox.database, positions):
            if before.database and before not in alike:
                # It may yet turn up among those that were set aside.
                places[before.database] = before
            places[name] = Sent(database=outbox.database, positions=positions)
            self._token, self._heartbeat_at = secrets.token_hex(4), 0
            if name == OWN:
                self._place.last_waveform = 0
        return places[name]

    def _next_message(self, name: str, outbox: Outbox, stream: Stream) -> tuple[bytes, Position] | None:
        place = self._place
        if stream != "waveform":
            after = place.databases[name].positions[stream].through
            payload, through = next_batch(outbox, stream, after, aside=name != OWN)
            return payload, outbox.position(stream, through)
        credit = place.waveforms.available(1000 * self._settings.waveforms_kb_per_day, at_first=0.1)
        after = max(place.last_waveform, outbox.first_waveform() - 1)
        waiting = outbox.ends["waveform"] - after
        if credit < 1 or waiting <= 0:
            return None
        # Spread evenly over those that wait, and chosen unseen, so that the sample stays a fair one.
        stride = math.ceil(waiting / math.ceil(credit / place.waveform_bytes))
        payload, through = next_batch(outbox, "waveform", after + stride - 1, limit=1)
        place.waveform_bytes = len(payload)
        place.waveforms.credit -= len(payload)
        return payload, Position(through)

    def _beat(self) -> None:
        places = {name: self._place.databases[name] for name in self._looked_at}
        fields: dict[str, Any] = {
            "database": places[OWN].database if OWN in places else None,
            "token": self._token,
            "places": {name: sent.model_dump() for name, sent in places.items()},
            "raised": None,
        }
        with (
            suppress(PolarpulseError, ValueError, LookupError, TypeError),
            Records(self._duty.node) as records,
        ):
            fields["raised"] = [alert.name for alert in records.raised_alerts()]
        self._publish("heartbeat", encode(self._duty.vitals() | self._incoming.count() | fields, VERSION))
        self._offers_from = min(self._offers_from, time.monotonic() + RECEIPT_S)
        self._heartbeat_at, self._owes_heartbeat = time.monotonic() + self._settings.heartbeat_s, False

    def _publish(self, kind: str, payload: bytes) -> None:
        for level, part in in_parts(kind, payload, self._connection.most_bytes):
            self._connection.publish(topic(self._duty.name, level), part)
            self._counts.update(messages=1, bytes=len(part))
            self._connection.settle()

    def _hear(self, wait_s: float) -> None:
        for message in self._connection.receive(wait_s):
            if message.topic == topic(self._duty.name, "to", "receipt"):
                self._hear_receipt(message)
            else:
                self._incoming.hear(message)

    def _hear_receipt(self, message: MQTTMessage) -> None:
        with suppress(ValidationError):
            receipt = Receipt.model_validate_json(message.payload)
            if receipt.token is None:
                self._heartbeat_at = 0
                return
            if receipt.epoch is not None:
                self._incoming.raise_count(receipt.epoch, receipt.counter)
            if receipt.token == self._token:
                self._offers_from = 0
                self._follow(receipt)

    def _follow(self, receipt: Receipt) -> None:
        now, lacking, has_all, is_whole = time.monotonic(), {}, True, True
        for name in self._looked_at:
            sent, held, is_done = self._place.databases[name], receipt.held.get(name, {}), False
            if not held.keys() >= set(RELIABLE):
                has_all = False
                continue
            with self._tolerating_damage(), self._databases.outbox(name) as outbox:
                sent.is_lost, is_done = False, True
                for stream in RELIABLE:
                    stored = outbox.furthest(stream, held[stream].known)
                    if held[stream].lacks:
                        lacking[name, stream] = stored
                    # The shore is ahead if the place was lost, or if another link has delivered.
                    elif stored.through > sent.positions[stream].through:
                        sent.positions[stream], self._owes_heartbeat = stored, True
                    is_done &= not held[stream].lacks and stored.through >= outbox.ends[stream]
            refused = [stream for stream in RELIABLE if held[stream].refused]
            if refused:
                self.complain(f"the shore has set aside a {refused[0]} that it could not store; it says why")
            elif is_done and name != OWN:
                self._settled.add(name)
            has_all, is_whole = has_all and is_done, is_whole and not refused
        self._answered = has_all and not self._owes_heartbeat
        self._confirmed = self._answered and is_whole and self._saw_all
        if not lacking:
            return
        self._settled.clear()
        if not lacking.items() <= self._resent_from.items():
            self._resend_wait_s = FIRST_RETRY_S
        elif now < self._resend_at:
            # What the collector cannot take must not use up the month's data.
            self._heartbeat_at = min(self._heartbeat_at, self._resend_at)
            return
        self._resent_from |= lacking
        self._resend_at = now + self._resend_wait_s
        self._resend_wait_s = min(4 * self._resend_wait_s, LONGEST_RESEND_S)
        for (name, stream), position in lacking.items():
            self._place.databases[name].positions[stream] = position
        self._token, self._owes_heartbeat = secrets.token_hex(4), True

    def _save(self) -> None:
        try:
            write_place(self._path, self._place)
        except OSError as error:
            # A full card is just when the shore must hear from the node.
            self.complain(f"{self._path}: {error.strerror}; sending all the same")
