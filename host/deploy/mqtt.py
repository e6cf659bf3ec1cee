"""The host's connection to a broker, and signed updates that wait there as retained messages.

The broker's secrets and certificate are in the user's configuration folder.
"""

import hashlib
import os
import re
import secrets
import threading
import time
from contextlib import suppress

from pydantic import ValidationError

from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically
from edge.contracts.links import Broker, parse_broker
from edge.contracts.settings import NODE_NAME
from edge.links.mqtt.connection import Connection, LinkDown
from edge.links.mqtt.messages import ONLINE, UpdateReport, topic
from edge.links.mqtt.ota import PIECE_BYTES
from edge.updates.install import InstallResult, UpdateKind
from edge.updates.signing import (
    MAX_UPDATE_BYTES,
    SignedUpdate,
    config_folder,
    counter_now,
    owner_private_key,
    sign_update,
)

SHORE_USER = "shore"
# How long a node that is online has to answer.
ONLINE_WAIT_S = 300.0


def is_mqtt(address: str) -> bool:
    return address.startswith(("mqtt://", "mqtts://"))


def broker_of(address: str) -> tuple[Broker, str]:
    """The broker, and what follows it in the address."""
    try:
        return parse_broker(address, os.environ.get("POLARPULSE_ALLOW_PLAIN_MQTT") == "1")
    except ValueError as error:
        raise PolarpulseError(str(error)) from None


def connect(broker: Broker, session: str = "", stop: threading.Event | None = None) -> Connection:
    """The broker holds the messages of a named session while it is away."""
    return Connection(broker, config_folder(), SHORE_USER, session, keep_session=bool(session), stop=stop)


def _node_at(target: str) -> tuple[Broker, str]:
    broker, name = broker_of(target)
    if not re.fullmatch(NODE_NAME, name):
        raise PolarpulseError(f"{target}: end the address with one node's name, as in {broker}/north")
    return broker, name


def last_report(target: str) -> UpdateReport | None:
    broker, name = _node_at(target)
    with connect(broker) as connection:
        node = _RetainedState(connection, name)
        # The broker answers in order, so by its next answer it has handed over what the node last said.
        connection.subscribe(topic(name, "status"))
        connection.flush()
        node.listen(0)
    return node.report


def send_update(
    target: str, kind: UpdateKind, payload: bytes, wait_s: float | None = None
) -> InstallResult | None:
    """None if the node has not answered: in `wait_s`, or by default for as long as it is online."""
    broker, name = _node_at(target)
    if len(payload) > MAX_UPDATE_BYTES:
        raise PolarpulseError(f"{target}: at most {MAX_UPDATE_BYTES / 1e6:g} MB go over the air; use ssh://")
    key, update = owner_private_key(), secrets.token_hex(6)
    queued = False
    try:
        with connect(broker) as connection:
            node = _RetainedState(connection, name)
            for number, start in enumerate(range(0, len(payload), PIECE_BYTES)):
                piece = payload[start : start + PIECE_BYTES]
                connection.publish(topic(name, "to", "piece", update, number), piece, retain=True)
            # By now the broker has also handed over what the node last said.
            connection.flush()
            node.listen(0)
            if node.report is None:
                note(f"{target}: the broker has never heard of this node; unless it is new, check the name")
            known = node.report or UpdateReport()
            signed = SignedUpdate(
                node=name,
                epoch=known.epoch,
                counter=next_counter(known.counter),
                kind=kind,
                size=len(payload),
                sha256=hashlib.sha256(payload).hexdigest(),
            )
            connection.publish(topic(name, "to", "offer", update), sign_update(signed, key), retain=True)
            connection.flush()
            queued = True
            outcome = node.answer_to(update, wait_s)
    except LinkDown as error:
        if not queued:
            raise
        # An error would invite sending it again, and a second rollback goes back twice.
        note(str(error))
        outcome = None
    if outcome is None:
        note(f"{target}: `host collect` will report the answer to update {update}")
    return outcome


class _RetainedState:
    """A node, as its retained messages show it."""

    def __init__(self, connection: Connection, name: str) -> None:
        self.report: UpdateReport | None = None
        self._connection, self._name, self._online = connection, name, False
        connection.subscribe(topic(name, "status"))
        connection.subscribe(topic(name, "updates"))

    def listen(self, wait_s: float) -> None:
        for message in self._connection.receive(wait_s):
            if message.topic == topic(self._name, "status"):
                self._online = message.payload == ONLINE
            else:
                with suppress(ValidationError):
                    self.report = UpdateReport.model_validate_json(message.payload)

    def answer_to(self, update: str, wait_s: float | None) -> InstallResult | None:
        deadline = time.monotonic() + (ONLINE_WAIT_S if wait_s is None else wait_s)
        while True:
            for answer in self.report.answers if self.report else ():
                if answer.id == update:
                    if answer.outcome is None:
                        raise PolarpulseError(f"the node refused the update: {answer.refusal}")
                    return answer.outcome
            if time.monotonic() >= deadline or (wait_s is None and not self._online):
                return None
            self.listen(0.5)


def next_counter(above: int) -> int:
    """Higher than `above` and than any that this user has signed, whatever the clock says."""
    path = config_folder() / "last-update"
    with suppress(FileNotFoundError, ValueError):
        above = max(above, int(path.read_bytes()))
    counter = max(above, counter_now()) + 1
    write_atomically(path, b"%d\n" % counter)
    return counter
