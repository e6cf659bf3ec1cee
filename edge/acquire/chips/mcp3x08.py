"""Microchip MCP3008 and MCP3208: eight single-ended inputs, converted one after another."""

from typing import ClassVar

from edge.acquire.bus import Bus
from edge.acquire.chips.driver import Driver, FrameLayout, ReadPlan

# Two zeros, the start bit and "single-ended"; then the input and a sampling clock, while DOUT floats.
_START = 0b0011_0000
# Out come a zero, the result, and the result backwards. The chip has no CRC, but that repeat is a check
# on every bit except the lowest, for the price of a fourth byte.
_TRANSFER_BYTES = 4
_FIRST_RESULT_BIT = 9
# Slower, and the sampling capacitor droops before the conversion ends.
_MIN_SPI_HZ = 10_000
_MAX_REFERENCE_V = 5.5


class Mcp3208(Driver):
    spi_mode = 0
    # The limit at 5 V, and the one at 2.7 V, which a 3.3 V board has to use.
    max_spi_hz = 2_000_000
    default_spi_hz = 1_000_000
    default_range_v = (0.0, 3.3)
    inputs = range(8)
    bits: ClassVar = 12

    def _plan(self) -> ReadPlan:
        low, high = self.settings.range_v
        if low != 0 or not 0 < high <= _MAX_REFERENCE_V:
            raise self.refusal("range_v", f"must be [0, the voltage on VREF] on the {self.chip}")
        if self.settings.spi_hz < _MIN_SPI_HZ:
            raise self.refusal("spi_hz", f"is below the {_MIN_SPI_HZ:,} Hz that the {self.chip} needs")
        starts = range(0, _TRANSFER_BYTES * len(self.slots), _TRANSFER_BYTES)
        layout = FrameLayout(
            length=starts.stop,
            sample_bits=tuple(8 * start + _FIRST_RESULT_BIT for start in starts),
            bits=self.bits,
            signed=False,
            status=tuple((start + 1, 0x80, 0) for start in starts),
            mirrored=True,
            noisy=False,
        )
        commands = (bytes([_START | slot << 1]).ljust(_TRANSFER_BYTES, b"\0") for slot in self.slots)
        return ReadPlan(tuple(commands), layout)

    def initialise(self, bus: Bus, rate_hz: float) -> None:
        # There is nothing to set, but chip select must rise once after power-up.
        bus.transfer(self.plan.transfers[0])


class Mcp3008(Mcp3208):
    max_spi_hz = 3_600_000
    default_spi_hz = 1_350_000
    bits: ClassVar = 10
