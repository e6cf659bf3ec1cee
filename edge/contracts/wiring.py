"""The `[adc]` and `[daq]` tables of node.toml: the converter, and which input feeds which channel."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, model_validator

from edge.contracts.documents import StrictModel
from edge.contracts.errors import PolarpulseError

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


class DaqSettings(StrictModel):
    driver: Literal["mcc", "alsa"]
    # ALSA's name for it. Of an MCC device, the serial number or the model, if several are plugged in.
    device: str | None = Field(default=None, pattern=r"^[ -~]+$")
    # Lowest and highest voltage: set in an MCC device, and an audio interface's full scale.
    range_v: tuple[float, float]
    # Channel name to input, from 0. Left out, the channels are on the first inputs, in order.
    inputs: dict[str, Annotated[int, Field(ge=0, le=255)]] | None = None
    differential: bool = False

    @model_validator(mode="after")
    def _check(self) -> "DaqSettings":
        low_v, high_v = self.range_v
        if low_v >= high_v:
            raise ValueError("range_v must be [lowest, highest]")
        if self.inputs and len(set(self.inputs.values())) < len(self.inputs):
            raise ValueError("inputs has two channels on one input")
        if self.driver == "alsa":
            if self.device is None:
                raise ValueError('give the device, such as "hw:CARD=NAME"; `arecord -L` lists them')
            if low_v != -high_v:
                raise ValueError("range_v of an audio interface is its full scale either side of 0")
            if self.differential:
                raise ValueError("differential is for an MCC device")
        return self

    def inputs_for(self, channels: Sequence[str]) -> list[int]:
        if self.inputs is None:
            return list(range(len(channels)))
        if set(self.inputs) != set(channels):
            raise PolarpulseError(
                f"daq.inputs has {', '.join(self.inputs) or 'no channel'} but the instrument has "
                f"{', '.join(channels)}; give each of those its input"
            )
        return [self.inputs[name] for name in channels]
