"""Texas Instruments ADS131M04 and M08: simultaneous 24-bit inputs, converted by the chip's own clock."""

import math
import time
from typing import ClassVar

from edge.acquire.bus import AdcFault, Bus, readback_error, wrong_id_error
from edge.acquire.chips.driver import Crc, Driver, FrameLayout, ReadPlan
from edge.contracts.wiring import GpioSettings

CRC = Crc(16, 0x1021, 0xFFFF)

_NULL, _RESET, _UNLOCK, _READ, _WRITE = 0x0000, 0x0011, 0x0655, 0xA000, 0x6000
_ID, _MODE, _CLOCK, _GAIN = 0x00, 0x02, 0x03, 0x04
# Input CRC on, so that noise cannot turn a NULL into a command; 24-bit words; timeout on; reset flag cleared.
_MODE_VALUE = 0x1110
_HIGH_RESOLUTION = 0x02
# In the first byte of STATUS: not locked, CCITT CRC, not reset since it was configured, 24-bit words.
_STATUS_CHECK = (0, 0x8F, 0x01)
_WORD_BYTES = 3
_RESET_CLOCKS = 2048
_POWER_UP_S = 0.001
# The filter settles within three samples and a fixed delay, and unsettled samples carry no flag.
_SETTLING_SAMPLES = 4


class Ads131M08(Driver):
    spi_mode = 1
    max_spi_hz = 25_000_000
    default_spi_hz = 10_000_000
    default_range_v = (-1.2, 1.2)
    inputs = range(8)
    outputs: ClassVar = {"reset": True}
    signals = ("drdy",)
    # Oversampling ratio to its bits in CLOCK. Code 7 is left out: the data sheet gives it two values.
    ratios: ClassVar = {128 << code: code << 2 for code in range(7)}

    @classmethod
    def default_gpio(cls, channels: int) -> GpioSettings:
        return GpioSettings(reset=17, drdy=27)

    def rates_hz(self) -> list[float]:
        return [self.settings.clkin_hz / (2 * ratio) for ratio in sorted(self.ratios, reverse=True)]

    def _plan(self) -> ReadPlan:
        self._gain_code = self.range_index((-1.2 / 2**code, 1.2 / 2**code) for code in range(8))
        crc_bytes = _WORD_BYTES * (1 + len(self.inputs))
        layout = FrameLayout(
            length=crc_bytes + _WORD_BYTES,
            sample_bits=tuple(24 * (1 + slot) for slot in self.slots),
            bits=24,
            signed=True,
            status=(_STATUS_CHECK,),
            crc=CRC,
            crc_bytes=crc_bytes,
            new_data_bit=15,
        )
        return ReadPlan((self._frame(_NULL),), layout, free_running=True)

    def initialise(self, bus: Bus, rate_hz: float) -> None:
        count, clkin_hz = len(self.inputs), self.settings.clkin_hz
        if not bus.pulse("reset", False, 2 * _RESET_CLOCKS / clkin_hz):
            bus.transfer(self._frame(_UNLOCK))
            bus.transfer(self._frame(_RESET))
        time.sleep(_POWER_UP_S)
        identity = self._read(bus, _ID)
        if identity >> 8 != 0x20 | count:
            raise wrong_id_error(identity, 16, f"0x2{count}xx", "CLKIN runs")
        ratio = next(ratio for ratio in self.ratios if math.isclose(clkin_hz / (2 * ratio), rate_hz))
        registers = {_MODE: _MODE_VALUE, _CLOCK: (2**count - 1) << 8 | self.ratios[ratio] | _HIGH_RESOLUTION}
        registers |= {_GAIN + four: 0x1111 * self._gain_code for four in range(count // 4)}
        for address, value in registers.items():
            # A write takes effect even if its CRC was wrong, so only reading back proves it.
            bus.transfer(self._frame(_WRITE | address << 7, value))
            if (kept := self._read(bus, address)) != value:
                raise readback_error(address, value, kept)
        time.sleep(_POWER_UP_S + _SETTLING_SAMPLES / rate_hz)
        if not bus.await_level("drdy", False):
            raise AdcFault("DRDY stays high after a reset; check the clock on CLKIN and the DRDY wire")

    def _frame(self, *words: int) -> bytes:
        sent = b"".join((word << 8).to_bytes(_WORD_BYTES, "big") for word in words)
        return (sent + CRC.of(sent)).ljust(_WORD_BYTES * (2 + len(self.inputs)), b"\0")

    def _read(self, bus: Bus, address: int) -> int:
        bus.transfer(self._frame(_READ | address << 7))
        reply = bus.transfer(self._frame(_NULL))
        value = int.from_bytes(reply[:2], "big")
        # A wrong identity says more than a wrong CRC: another chip's frames have another length.
        if address != _ID and CRC.of(reply[:-_WORD_BYTES]) != reply[-_WORD_BYTES:-1]:
            raise AdcFault(f"register 0x{address:02X} fails its CRC; shorten the wires or lower adc.spi_hz")
        return value


class Ads131M04(Ads131M08):
    inputs = range(4)
    ratios: ClassVar = Ads131M08.ratios | {64: 0x20}
