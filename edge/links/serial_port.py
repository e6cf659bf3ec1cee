"""The port of the links that leave by a serial line."""

import os
import termios
from collections.abc import Iterator
from contextlib import contextmanager

import serial

from edge.contracts.errors import PolarpulseError

# How long a read waits, and so how soon a link notices that it should stop.
_READ_S = 0.1
_WRITE_S = 60


class LineError(PolarpulseError):
    """A fault of the port or of what is on it, which may pass."""


@contextmanager
def open_port(port: str, baud: int) -> Iterator[serial.Serial]:
    """8N1 with no flow control. Within the block, an adapter that is pulled out raises LineError too."""
    try:
        with serial.Serial(port, baud, timeout=_READ_S, write_timeout=_WRITE_S, exclusive=True) as line:
            yield line
    except (OSError, termios.error) as error:
        number = getattr(error, "errno", None)
        raise LineError(
            f"{port}: {os.strerror(number) if number else error}; check the cable, that no other program has "
            "the port, and that this user is in the group dialout"
        ) from None
