"""The wires to one ADC, as a driver uses them while setting it up: spidev and the GPIO lines."""

import errno
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from edge.acquire.gpio import Line
from edge.contracts.errors import PolarpulseError
from edge.contracts.wiring import AdcSettings

PIN_DEADLINE_S = 0.1
_BUFSIZ = Path("/sys/module/spidev/parameters/bufsiz")
_BUFSIZ_FIX = "set spidev.bufsiz=4096 or more on the kernel command line"
# On arm64, each transfer takes a whole number of these from spidev's buffer.
_TRANSFER_ALIGNMENT = 128
_OPEN_FIXES = {
    errno.ENOENT: "enable SPI (dtparam=spi=on on a Pi, Jetson-IO on a Jetson) or correct adc.device",
    errno.EACCES: "add this user to the 'spi' group",
    errno.EWOULDBLOCK: "another program is reading this ADC; stop it first",
}


class AdcFault(Exception):
    """The chip or its wires misbehaved in a way that a reset might cure. Names the likely physical cause."""


def wrong_id_error(identity: int, bits: int, expected: str, condition: str) -> AdcFault:
    if identity in (0, 2**bits - 1):
        fix = f"nothing answers on MISO; check its wire, chip select and the supply, and that {condition}"
    else:
        fix = "check that adc.chip names the part on the board, then the SPI wires"
    return AdcFault(f"its ID reads 0x{identity:0{bits // 4}X}, not {expected}; {fix}")


def readback_error(address: int, written: int, kept: int) -> AdcFault:
    return AdcFault(
        f"register 0x{address:02X} reads 0x{kept:02X} after 0x{written:02X} was written; check the MOSI "
        "wire, or lower adc.spi_hz"
    )


def transfer_error(error: OSError) -> AdcFault:
    fix = (
        _BUFSIZ_FIX if error.errno == errno.EMSGSIZE else "see 'dmesg' for the SPI controller, and the supply"
    )
    return AdcFault(f"a transfer failed ({error.strerror or error}); {fix}")


class Bus:
    def __init__(self, spi: Any, lines: Mapping[str, Line]) -> None:
        self._spi, self._lines = spi, lines

    def fileno(self) -> int:
        return int(self._spi.fileno())

    def line_fd(self, role: str) -> int:
        """The kernel's request for a line, or -1 if it is not wired or its library hides that."""
        fd = self._lines[role].fd if role in self._lines else None
        return -1 if fd is None else fd

    def transfer(self, sent: bytes) -> bytes:
        return bytes(self._spi.xfer2(list(sent)))

    def pulse(self, role: str, high: bool, duration_s: float) -> bool:
        """Hold a line at this level for at least so long. False if it is not wired."""
        if line := self._lines.get(role):
            line.write(high)
            time.sleep(duration_s)
            line.write(not high)
        return line is not None

    def await_level(self, role: str, high: bool) -> bool:
        """Whether a line reaches this level by the deadline. One that is not wired is taken on trust."""
        deadline = time.monotonic() + PIN_DEADLINE_S
        while role in self._lines:
            # In this order, a stall of this thread is not taken for a stuck pin.
            expired = time.monotonic() > deadline
            if self._lines[role].read() == high:
                break
            if expired:
                return False
            time.sleep(0.0001)
        return True


def open_spi(settings: AdcSettings, mode: int, transfers: tuple[bytes, ...], cleanup: ExitStack) -> Any:
    """Open the device for this process alone, checking that a message of these transfers will fit."""
    try:
        import fcntl

        import spidev
    except ImportError:
        raise PolarpulseError(
            f"{settings.device}: reading an ADC needs Linux and spidev; install polarpulse with its 'pi' or "
            "'jetson' extra"
        ) from None
    _check_bufsiz(settings.device, transfers)
    spi = spidev.SpiDev()
    cleanup.callback(spi.close)
    try:
        spi.open_path(settings.device)
        fcntl.flock(spi.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        spi.mode, spi.bits_per_word, spi.max_speed_hz = mode, 8, settings.spi_hz
    except OSError as error:
        fix = _OPEN_FIXES.get(error.errno or 0, "check that adc.device is an spidev device")
        raise PolarpulseError(f"{settings.device}: {error.strerror}; {fix}") from None
    return spi


def _check_bufsiz(device: str, transfers: tuple[bytes, ...]) -> None:
    try:
        bufsiz = int(_BUFSIZ.read_text())
    except OSError:
        # The first message will tell.
        return
    needed = sum(len(sent) + -len(sent) % _TRANSFER_ALIGNMENT for sent in transfers)
    if needed > bufsiz:
        raise PolarpulseError(
            f"{device}: a frame needs {needed} bytes of a {bufsiz}-byte buffer; {_BUFSIZ_FIX}"
        )
