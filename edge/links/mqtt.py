"""The MQTT link: sends the outbox, and sends again whatever the collector says that it lacks.

A broker's acknowledgement only moves the cursors on, as a broker can lose what it has taken. Each heartbeat
says how far they have come, and the collector answers with a receipt for what it has stored.
"""

import math
import random
import secrets
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from paho.mqtt.client import MQTTMessage
from pydantic import BaseModel, NonNegativeInt, ValidationError

from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.links import MqttLink
from edge.contracts.settings import DATABASE_FILE
from edge.links.connection import Connection, LinkDown
from edge.links.duty import Duty
from edge.links.incoming import Incoming
from edge.links.messages import BATCH_ROWS, Batch, encode, next_batch, topic
from edge.links.place import read_place, write_place
from edge.records.outbox import TABLES, Outbox, Stream
from edge.records.reader import Records
from edge.updates.contact import link_reached

POLL_S = 1.0
RECEIPT_S = 5.0
FIRST_RETRY_S, LONGEST_RECONNECT_S, LONGEST_RESEND_S = 0.5, 300.0, 6 * 3600.0
# Every row of these must arrive.
RELIABLE: tuple[Stream, ...] = tuple(stream for stream in TABLES if stream != "waveform")


class Receipt(BaseModel):
    """With no token, it only asks for a heartbeat."""

    token: str | None = None
    # As the heartbeat had it.
    sent: dict[str, NonNegativeInt] = {}
    stored: dict[str, NonNegativeInt] = {}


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
        # An open interval whose run has died.
        self._abandoned: tuple[str, int] | None = None
        # Changes whenever the cursors go back, which makes receipts for earlier heartbeats void.
        self._token = ""
        self._heartbeat_at = 0.0
        self._owes_heartbeat = self._confirmed = False
        self._resent_from: dict[Stream, int] = {}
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
            self._place.client_id,
            will=(status, offline),
            stop=duty.stop,
        )
        with connection as self._connection:
            connection.subscribe(topic(duty.name, "to", "receipt"))
            self._incoming = Incoming(duty, self._settings, connection, self._place.updates, self._save)
            connection.publish(status, encode({"online": True}), retain=True)
            connection.settle()
            with suppress(OSError, PolarpulseError):
                link_reached(duty.node, self._settings, duty.name)
            if self._complaint:
                self.complain(f"{connection.broker}: connected")
            self._token, self._heartbeat_at = secrets.token_hex(4), 0
            self._serve()
            connection.publish(status, offline, retain=True)
            connection.settle()

    def _serve(self) -> None:
        while not self._duty.stop.is_set():
            busy = self._send_next()
            if time.monotonic() >= self._heartbeat_at or (self._owes_heartbeat and not busy):
                self._beat()
            self._hear(0)
            fetching = self._incoming.advance()
            if busy or self._owes_heartbeat:
                continue
            self.retry_s = FIRST_RETRY_S
            if fetching or not self._duty.once:
                self._hear(min(POLL_S, self._settings.heartbeat_s))
                continue
            self._beat()
            deadline = time.monotonic() + RECEIPT_S
            while not (self._confirmed or self._owes_heartbeat or self._duty.stop.is_set()):
                if time.monotonic() > deadline:
                    return
                self._hear(POLL_S)
            if self._confirmed:
                return

    def _send_next(self) -> bool:
        """The most urgent message that waits, if there is one."""
        try:
            # Opened anew each time: the node may have begun another database.
            with Records(self._duty.node) as records:
                found = self._most_urgent(self._outbox(records))
        except PolarpulseError as error:
            self.complain(f"{error}; sending heartbeats only")
            return False
        if found is None:
            return False
        stream, batch = found
        if stream != "waveform":
            self._confirmed = False
            # After a backlog, ask for a receipt at once.
            self._owes_heartbeat |= batch.through - self._place.sent.get(stream, 0) > BATCH_ROWS // 4
        self._publish(stream, batch.payload)
        self._place.sent[stream] = batch.through
        self._save()
        return True

    def _outbox(self, records: Records) -> Outbox:
        outbox = Outbox(records)
        if outbox.database != self._place.database:
            self._place.database, self._place.sent = outbox.database, {}
            self._token = secrets.token_hex(4)
        if outbox.filling is None:
            return outbox
        # In this order: if no run held the folder after the interval was seen, none will write to it again.
        if self._abandoned == (outbox.database, outbox.filling) or not self._duty.is_running():
            self._abandoned = outbox.database, outbox.filling
            return Outbox(records, outbox.filling)
        return outbox

    def _most_urgent(self, outbox: Outbox) -> tuple[Stream, Batch] | None:
        place = self._place
        for stream in RELIABLE:
            if (after := place.sent.get(stream, 0)) < outbox.ends[stream]:
                return stream, next_batch(outbox, stream, after)
            # One more may be an interval that was left open.
            if after > outbox.ends[stream] + 1:
                raise PolarpulseError(
                    f"{self._duty.node / DATABASE_FILE}: is older than what was sent from it, as after a "
                    "restore; move it away, so that the node begins a new one"
                )
        credit = place.waveforms.available(1000 * self._settings.waveforms_kb_per_day, at_first=0.1)
        after = max(place.sent.get("waveform", 0), outbox.first_waveform() - 1)
        waiting = outbox.ends["waveform"] - after
        if credit <= 0 or waiting <= 0:
            return None
        # Spread evenly over those that wait, and chosen unseen, so that the sample stays a fair one.
        stride = math.ceil(waiting / math.ceil(credit / place.waveform_bytes))
        batch = next_batch(outbox, "waveform", after + stride - 1, limit=1)
        place.waveform_bytes = len(batch.payload)
        place.waveforms.credit -= len(batch.payload)
        return "waveform", batch

    def _beat(self) -> None:
        sent = {stream: self._place.sent.get(stream, 0) for stream in RELIABLE}
        fields = {"database": self._place.database, "token": self._token, "sent": sent}
        self._publish("heartbeat", encode(self._duty.vitals() | fields))
        self._heartbeat_at, self._owes_heartbeat = time.monotonic() + self._settings.heartbeat_s, False

    def _publish(self, kind: str, payload: bytes) -> None:
        self._connection.publish(topic(self._duty.name, kind), payload)
        self._counts.update(messages=1, bytes=len(payload))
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
            elif receipt.token == self._token:
                self._follow(receipt)

    def _follow(self, receipt: Receipt) -> None:
        sent, now = self._place.sent, time.monotonic()
        stored = {stream: receipt.stored.get(stream, 0) for stream in RELIABLE}
        lacking = {stream: last for stream, last in stored.items() if last < receipt.sent.get(stream, 0)}
        # The shore is ahead if the place was lost, or if another link has delivered.
        sent |= {stream: last for stream, last in stored.items() if last > sent.get(stream, 0)}
        self._confirmed = all(stored[stream] == sent.get(stream, 0) for stream in RELIABLE)
        if not lacking:
            return
        if not lacking.items() <= self._resent_from.items():
            self._resend_wait_s = FIRST_RETRY_S
        elif now < self._resend_at:
            # What the collector cannot take must not use up the month's data.
            self._heartbeat_at = min(self._heartbeat_at, self._resend_at)
            return
        self._resent_from |= lacking
        self._resend_at = now + self._resend_wait_s
        self._resend_wait_s = min(4 * self._resend_wait_s, LONGEST_RESEND_S)
        sent |= lacking
        self._token, self._owes_heartbeat = secrets.token_hex(4), True

    def _save(self) -> None:
        try:
            write_place(self._path, self._place)
        except OSError as error:
            # A full card is just when the shore must hear from the node.
            self.complain(f"{self._path}: {error.strerror}; sending all the same")
