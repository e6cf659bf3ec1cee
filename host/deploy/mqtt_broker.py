"""How the host reaches a broker: with the secrets and the certificate in its configuration folder."""

import os
import threading

from edge.contracts.errors import PolarpulseError
from edge.contracts.links import Broker, parse_broker
from edge.links.mqtt.connection import Connection
from edge.updates.signing_keys import config_folder

SHORE_USER = "shore"


def is_mqtt(address: str) -> bool:
    return address.startswith(("mqtt://", "mqtts://"))


def broker_of(address: str) -> tuple[Broker, str]:
    """And what follows it in the address."""
    try:
        return parse_broker(address, os.environ.get("POLARPULSE_ALLOW_PLAIN_MQTT") == "1")
    except ValueError as error:
        raise PolarpulseError(str(error)) from None


def connect(broker: Broker, session: str = "", stop: threading.Event | None = None) -> Connection:
    """The broker holds the messages of a named session while it is away."""
    return Connection(broker, config_folder(), SHORE_USER, session, keep_session=bool(session), stop=stop)
