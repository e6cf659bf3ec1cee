"""A simulated device at the far end of a pseudo-terminal."""

import os
import tempfile
import threading
import tty
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TypeVar

from edge.contracts.errors import PolarpulseError

D = TypeVar("D", bound="SerialDevice")


class SerialDevice(ABC):
    """Open `port` as a serial port."""

    def __init__(self, port: Path | None) -> None:
        if port and os.path.lexists(port):
            raise PolarpulseError(f"{port}: exists already; remove it, or name another path")
        self._folder = tempfile.TemporaryDirectory(prefix="serial-")
        self.port = port or Path(self._folder.name, "tty")
        self._unplugged = threading.Event()
        self._thread: threading.Thread | None = None
        self.plug_in()

    def __enter__(self: D) -> D:
        return self

    def __exit__(self, *_: object) -> None:
        self.unplug()
        self._folder.cleanup()

    def plug_in(self) -> None:
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        self.port.symlink_to(os.ttyname(self._slave))
        self._restart()
        self._unplugged.clear()
        self._thread = threading.Thread(target=self._serve, name=type(self).__name__, daemon=True)
        self._thread.start()

    def unplug(self) -> None:
        """The port vanishes, as a USB adapter's does."""
        if self._thread:
            self._unplugged.set()
            self._thread.join()
            self._thread = None
            self.port.unlink(missing_ok=True)
            os.close(self._master)
            os.close(self._slave)

    @abstractmethod
    def _restart(self) -> None:
        """Take the state that it has when the power comes on."""

    @abstractmethod
    def _serve(self) -> None:
        """Until it is unplugged."""
