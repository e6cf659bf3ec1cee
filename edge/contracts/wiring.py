"""The `[adc]` table of node.toml: which chip, on which bus and lines, and which input feeds which channel."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from edge.contracts.documents import StrictModel

Chip = Literal["ad7606c", "ad7606b", "ad7606", "ads131m04", "ads131m08", "mcp3008", "mcp3208"]


class GpioChip(StrictModel):
    """Lines are offsets on the chip, which on a Pi are the BCM numbers. One left out is not wired."""

    library: Literal["auto", "gpiod", "rpi"] = "auto"
    # Left out, the label of a known board's header is looked for.
    chip_label: str | None = None


class GpioSettings(GpioChip):
    reset: NonNegativeInt | None = None
    # Left out on an AD7606, CONVST is taken to be tied to chip select.
    convst: NonNegativeInt | None = None
    busy: NonNegativeInt | None = None
    drdy: NonNegativeInt | None = None


class AdcSettings(StrictModel):
    chip: Chip
    device: str = "/dev/spidev0.0"
    spi_hz: int = Field(gt=0)
    # Lowest and highest voltage: set in the chip where it has registers, else as strapped or referenced.
    range_v: tuple[float, float]
    # Channel name to input, numbered as in the data sheet: V1 to V8 on an AD7606, from 0 on the others.
    inputs: dict[str, NonNegativeInt]
    # The clock on an ADS131's CLKIN pin.
    clkin_hz: int = Field(default=8_192_000, gt=0)
    cpu: NonNegativeInt | None = None
    realtime_priority: int | None = Field(default=None, ge=1, le=99)
    gpio: GpioSettings = Field(default_factory=GpioSettings)
