"""Telling systemd that the node is alive, as sd_notify(3) describes. Without systemd it does nothing."""

import os
import socket
import time
from contextlib import suppress


class Watchdog:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        self._between_s = int(os.environ.get("WATCHDOG_USEC", 60e6)) / 1e6 / 8
        self._due = 0.0

    def ready(self) -> None:
        self._send(b"READY=1")

    def feed(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + self._between_s
            self._send(b"WATCHDOG=1")

    def _send(self, state: bytes) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(state, socket.MSG_DONTWAIT, self._address)
