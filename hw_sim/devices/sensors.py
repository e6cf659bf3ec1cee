"""A GPS receiver and a thermosalinograph on a pseudo-terminal, and the ways in which their lines fail."""

import math
import os
import random
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timezone
from functools import reduce
from operator import xor
from pathlib import Path
from typing import Literal, NamedTuple

from edge.contracts.errors import PolarpulseError
from hw_sim.devices.faults import InjectedFault, parse_timed_fault
from hw_sim.devices.serial_line import SerialDevice

LineFormat = Literal["nmea", "named", "columns"]
# garbage: random bytes in place of the lines, as at a wrong baud rate. noise: one line in five loses or gains
# a byte, or its end. no-fix: the receiver repeats its last position, marked as void. out-of-range: the probes
# give their error value.
FAULTS = ("silence", "garbage", "noise", "no-fix", "out-of-range")
_METRES_PER_DEGREE = 111_195
_TIDE_S = 44_712


class Truth(NamedTuple):
    time_s: float
    latitude: float
    longitude: float
    temperature: float
    salinity: float


class Sensors(SerialDevice):
    """`truth` has what was so at each report, whether or not a fault kept it from the port.

    The temperature and salinity swing with the tide about the given values, and the position drifts east.
    """

    def __init__(
        self,
        faults: Iterable[str] = (),
        *,
        line_format: LineFormat = "nmea",
        latitude: float = 54.18,
        longitude: float = 7.9,
        drift_m_per_s: float = 0,
        temperature: float = 12.5,
        salinity: float = 33.0,
        every_s: float = 1.0,
        seed: int = 0,
        port: Path | None = None,
    ) -> None:
        if not (abs(latitude) < 90 and abs(longitude) <= 180 and every_s > 0):
            raise PolarpulseError("give a latitude within 90, a longitude within 180, and a period above 0")
        self.truth: list[Truth] = []
        self._start = Truth(0, latitude, longitude, temperature, salinity)
        self._format, self._drift_m_per_s, self._every_s = line_format, drift_m_per_s, every_s
        self._random, self._began = random.Random(seed), time.monotonic()
        self._faults: list[InjectedFault] = [parse_timed_fault(text, FAULTS) for text in faults]
        self._fix = self._start
        super().__init__(port)

    def _restart(self) -> None:
        # A real line carries on whether or not anyone listens.
        os.set_blocking(self._master, False)

    def _serve(self) -> None:
        while not self._unplugged.wait(self._every_s - (time.monotonic() - self._began) % self._every_s):
            with suppress(BlockingIOError):
                os.write(self._master, self.report(time.monotonic() - self._began))

    def report(self, time_s: float) -> bytes:
        """What it sends so long after it was made."""
        start, tide = self._start, math.sin(2 * math.pi * time_s / _TIDE_S)
        east = self._drift_m_per_s * time_s / (_METRES_PER_DEGREE * math.cos(math.radians(start.latitude)))
        longitude = (start.longitude + east + 180) % 360 - 180
        now = Truth(
            time_s, start.latitude, longitude, start.temperature + tide / 2, start.salinity + tide / 4
        )
        self.truth.append(now)
        faults = {one.kind for one in self._faults if 0 <= time_s - one.start_s < one.duration_s}
        if "silence" in faults:
            return b""
        self._fix = self._fix if "no-fix" in faults else now
        shown = [value + self._random.gauss(0, 0.005) for value in (now.temperature, now.salinity)]
        temperature, salinity = (-99.0, -99.0) if "out-of-range" in faults else shown
        lines = self._lines(temperature, salinity, "no-fix" not in faults)
        data = [f"{line}\r\n".encode() for line in lines]
        if "garbage" in faults:
            return self._random.randbytes(sum(map(len, data)))
        return b"".join(map(self._damaged, data) if "noise" in faults else data)

    def _lines(self, temperature: float, salinity: float, has_fix: bool) -> list[str]:
        fix = self._fix
        if self._format == "columns":
            return [f"{temperature:8.4f}, {salinity:8.4f}"]
        if self._format == "named":
            position = f" latitude={fix.latitude:.6f} longitude={fix.longitude:.6f}" * has_fix
            return [f"temperature={temperature:.3f} salinity={salinity:.3f}{position}"]
        now = datetime.now(timezone.utc)
        place = f"{_angle(fix.latitude, 2, 'NS')},{_angle(fix.longitude, 3, 'EW')}"
        status, quality, mode = ("A", "1,08", "A") if has_fix else ("V", "0,00", "N")
        bodies = (
            f"GNRMC,{now:%H%M%S}.00,{status},{place},0.0,90.0,{now:%d%m%y},,,{mode}",
            f"GNGGA,{now:%H%M%S}.00,{place},{quality},0.9,1.0,M,46.9,M,,",
            "GPGSV,1,1,04,02,48,298,44,05,22,049,41,12,71,114,47,25,39,201,43",
            f"YXMTW,{temperature:.3f},C",
            f"YXXDR,L,{salinity:.3f},S,SALINITY",
        )
        return [f"${body}*{reduce(xor, body.encode()):02X}" for body in bodies]

    def _damaged(self, line: bytes) -> bytes:
        if self._random.random() >= 0.2:
            return line
        at = self._random.randrange(len(line))
        before, after = line[:at], line[at + 1 :]
        return self._random.choice([before, before + after, before + self._random.randbytes(1) + line[at:]])


def _angle(degrees: float, digits: int, sides: str) -> str:
    whole, minutes = divmod(round(abs(degrees) * 60, 5), 60)
    return f"{whole:0{digits}.0f}{minutes:08.5f},{sides[degrees < 0]}"
