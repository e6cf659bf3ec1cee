"""Analog Devices AD7606, AD7606B and AD7606C-16: eight simultaneous 16-bit inputs, read on DOUTA."""

import time
from typing import ClassVar

from edge.acquire.bus import AdcFault, Bus, readback_error, wrong_id_error
from edge.acquire.chips.driver import Crc, Driver, FrameLayout, ReadPlan
from edge.contracts.wiring import GpioSettings

# The data sheet prints these polynomials as 0xBAAD and 0x83, in another notation.
DATA_CRC = Crc(16, 0x755B)
REGISTER_CRC = Crc(8, 0x07)

_STATUS, _CONFIG, _RANGE, _DIAGNOSTICS, _ID = 0x01, 0x02, 0x03, 0x21, 0x2F
_READ = 0x40
_STATUS_BYTE, _TWO_LINES = 0x40, 0x08
_INTERFACE_AND_ROM_CRC = 0x05
_RESET_SEEN, _CHANNEL_NUMBER = 0x80, 0x07
# With two data lines, DOUTA carries V1 to V4.
_INPUTS_PER_LINE = 4
_POWER_UP_S = 0.010
# Covers the 3.2 us of a full reset and the 274 us after it.
_RESET_S = 0.0005


class _Ad7606Family(Driver):
    spi_mode = 2
    default_range_v = (-5.0, 5.0)
    inputs = range(1, 9)
    outputs: ClassVar = {"reset": False, "convst": True}
    signals = ("busy",)

    @classmethod
    def default_gpio(cls, channels: int) -> GpioSettings:
        return GpioSettings(reset=17, busy=27)

    def _require_reset_line(self) -> None:
        if self.settings.gpio.reset is None:
            raise self.refusal("gpio.reset", f"is missing; the {self.chip} needs a reset after power-up")

    def _reset(self, bus: Bus) -> None:
        time.sleep(_POWER_UP_S)
        bus.pulse("reset", True, _RESET_S)
        time.sleep(_RESET_S)
        self._await_idle(bus)

    def _convert_once(self, bus: Bus) -> None:
        """Prove that a conversion ends. A CONVST that is tied to chip select rises after a transfer."""
        bus.transfer(self.plan.transfers[0])
        bus.pulse("convst", False, 0)
        self._await_idle(bus)

    def _await_idle(self, bus: Bus) -> None:
        if not bus.await_level("busy", False):
            raise AdcFault(
                "BUSY stays high after a reset; check the 5 V supply, the reference and the BUSY wire"
            )


class Ad7606(_Ad7606Family):
    """Set by pins: no registers, no identity and no CRC."""

    # The original part, with VDRIVE at 3.3 V.
    max_spi_hz = 17_000_000
    default_spi_hz = 10_000_000

    @classmethod
    def default_gpio(cls, channels: int) -> GpioSettings:
        convst = 22 if channels > _INPUTS_PER_LINE else None
        return super().default_gpio(channels).model_copy(update={"convst": convst})

    def _plan(self) -> ReadPlan:
        self._require_reset_line()
        self.range_index([(-5, 5), (-10, 10)])
        words = max(self.slots) + 1
        layout = FrameLayout(2 * words, tuple(16 * slot for slot in self.slots), bits=16, signed=True)
        return ReadPlan((bytes(layout.length),), layout, conversion_s=4.2e-6)

    def initialise(self, bus: Bus, rate_hz: float) -> None:
        self._reset(bus)
        self._convert_once(bus)


class Ad7606C(_Ad7606Family):
    """In software mode. A frame of zeros has a valid CRC, so the channel numbers are checked too."""

    max_spi_hz = 60_000_000
    default_spi_hz = 20_000_000
    device_id: ClassVar = 2
    # In the order of their codes.
    ranges_v: ClassVar[tuple[tuple[float, float], ...]] = (
        *((-volts, volts) for volts in (2.5, 5, 6.25, 10, 12.5)),
        *((0, volts) for volts in (5, 10, 12.5)),
    )

    def _plan(self) -> ReadPlan:
        self._require_reset_line()
        two_lines = max(self.slots) < _INPUTS_PER_LINE
        words = _INPUTS_PER_LINE if two_lines else len(self.inputs)
        range_code = self.range_index(self.ranges_v)
        self._registers = {_CONFIG: _STATUS_BYTE | _TWO_LINES * two_lines} | {
            _RANGE + pair: 0x11 * range_code for pair in range(4)
        }
        layout = FrameLayout(
            length=3 * words + 2,
            sample_bits=tuple(24 * slot for slot in self.slots),
            bits=16,
            signed=self.settings.range_v[0] < 0,
            status=tuple((3 * slot + 2, _RESET_SEEN | _CHANNEL_NUMBER, slot) for slot in range(words)),
            crc=DATA_CRC,
            crc_bytes=3 * words,
        )
        return ReadPlan((bytes(layout.length),), layout, conversion_s=1e-6)

    def initialise(self, bus: Bus, rate_hz: float) -> None:
        self._reset(bus)
        # A read enters register mode, and its value comes in the next frame.
        for _ in range(2):
            identity = bus.transfer(bytes([_READ | _ID, 0]))[1]
        # The low nibble is a revision, and real parts differ from the data sheet in it.
        if identity >> 4 != self.device_id:
            raise wrong_id_error(identity, 8, f"0x{self.device_id}x", "PAR/SER and OS0 to OS2 are high")
        bus.transfer(bytes([_DIAGNOSTICS, _INTERFACE_AND_ROM_CRC]))
        for address, value in self._registers.items():
            _exchange(bus, address, value)
            if (kept := _read(bus, address)) != value:
                raise readback_error(address, value, kept)
        # Reading the status clears its reset flag, and a frame of zeros leaves register mode.
        _read(bus, _STATUS)
        _exchange(bus, 0, 0)
        self._convert_once(bus)


class Ad7606B(Ad7606C):
    device_id: ClassVar = 1
    ranges_v = ((-2.5, 2.5), (-5, 5), (-10, 10))


def _exchange(bus: Bus, command: int, value: int) -> bytes:
    word = bytes([command, value])
    return bus.transfer(word + REGISTER_CRC.of(word))


def _read(bus: Bus, address: int) -> int:
    _exchange(bus, _READ | address, 0)
    reply = _exchange(bus, _READ | address, 0)
    if REGISTER_CRC.of(reply[:2]) != reply[2:]:
        raise AdcFault(f"register 0x{address:02X} fails its CRC; shorten the wires or lower adc.spi_hz")
    return reply[1]
