"""Reading a sensor's port on a thread of its own, so that no fault of it can hold up the count.

The thread sleeps while the kernel buffers what comes, and wakes every two seconds to take it all.
"""

import math
import re
import threading
import time
from collections import deque
from collections.abc import Iterator

import serial

from edge.contracts.instrument import Instrument
from edge.contracts.readings import SENSOR_OK, SENSOR_WAITING, Readings, SensorSettings
from edge.contracts.settings import NodeSettings
from edge.links.serial_port import LineError, open_port

READ_EVERY_S = 2.0
RETRY_S = 5.0
# A terminal hands over this much at once. A line that fills it is read sooner the next time.
_BUFFER_BYTES, _BUSY_READ_S = 4095, 0.25
# These bound what a port that babbles can cost.
_MOST_READS, _MOST_LINES, _LONGEST_LINE = 8, 200, 500
# If nothing has come by then, the port was not opened in the middle of a line.
_FIRST_READ_S = 0.2
_MOST_WAITING = 40_000


def sensor_readers(settings: NodeSettings, instrument: Instrument) -> list["SensorReader"]:
    in_air = settings.site.is_in_air(instrument.name)
    # Each cycle opens the port anew, so a sensor that is dead must be found so within one.
    longest_s = 0.9 * settings.schedule.sample_s if settings.schedule else math.inf
    return [
        SensorReader(each, in_air, settings.intervals.length_s / 4, min(each.timeout_s, longest_s))
        for each in settings.sensors
    ]


class SensorReader:
    """`every_s` bounds how late a reading is handed over."""

    def __init__(self, sensor: SensorSettings, in_air: bool, every_s: float, timeout_s: float) -> None:
        # Only a node with sensors pays for importing the NMEA library.
        from edge.sensors.lines import LineParser

        self.port, self._sensor, self._parser = sensor.port, sensor, LineParser(sensor, in_air)
        self._every_s, self._timeout_s = min(every_s, READ_EVERY_S), timeout_s
        self._waiting: deque[Readings] = deque(maxlen=_MOST_WAITING)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="sensor", daemon=True)
        self._fault: str | None = None
        self._read_at, self._has_read, self._has_heard = time.monotonic(), False, False

    def __enter__(self) -> "SensorReader":
        self._read_at = time.monotonic()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        # A driver that hangs is left behind, and the next run tries the port until it is free.
        self._thread.join(_FIRST_READ_S)

    def take(self) -> Iterator[Readings]:
        while self._waiting:
            yield self._waiting.popleft()

    @property
    def state(self) -> str:
        """SENSOR_OK, SENSOR_WAITING, or what is wrong."""
        if not self._fault and time.monotonic() - self._read_at < self._timeout_s:
            return SENSOR_OK if self._has_read else SENSOR_WAITING
        return self.silence

    @property
    def silence(self) -> str:
        """Why there are no readings, as far as that can be told."""
        if self._fault:
            return self._fault
        if self._has_heard:
            return "sends no valid reading; check baud and columns, and that a GPS antenna sees the sky"
        return "sends nothing; check its power and cable"

    def _serve(self) -> None:
        while not self._stop.is_set():
            try:
                with open_port(self.port, self._sensor.baud) as port:
                    self._fault = None
                    self._read(port)
            # A rate that the adapter lacks is a ValueError.
            except (LineError, ValueError) as error:
                self._fault = str(error).removeprefix(f"{self.port}: ")
                self._stop.wait(RETRY_S)

    def _read(self, port: serial.Serial) -> None:
        self._stop.wait(_FIRST_READ_S)
        # The start of a line that has yet to end, or None if that start was missed.
        begun, wait_s = None if port.in_waiting else b"", 0.0
        while not self._stop.is_set():
            self._stop.wait(wait_s)
            data = b""
            while len(data) < _MOST_READS * _BUFFER_BYTES and (count := port.in_waiting):
                data += port.read(count)
            wait_s = min(_BUSY_READ_S, self._every_s) if len(data) >= _BUFFER_BYTES else self._every_s
            *lines, rest = re.split(rb"[\r\n]+", (begun or b"") + data)
            is_missed = len(rest) > _LONGEST_LINE or (begun is None and not lines)
            self._parse(lines[begun is None :], bool(data))
            begun = None if is_missed else rest

    def _parse(self, lines: list[bytes], has_heard: bool) -> None:
        short = (line for line in lines[-_MOST_LINES:] if len(line) <= _LONGEST_LINE)
        if found := list(filter(None, map(self._parser.parse, short))):
            self._waiting.extend(found)
            self._read_at, self._has_read = time.monotonic(), True
        self._has_heard = not found and (self._has_heard or has_heard)
