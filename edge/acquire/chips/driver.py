"""What a chip driver provides: how to set the chip up, and what the polling loop sends and receives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import ClassVar

from edge.acquire.bus import Bus
from edge.contracts.errors import PolarpulseError
from edge.contracts.wiring import AdcSettings, Chip, GpioSettings

# spidev holds chip select high this long between the transfers of a message.
DESELECT_S = 10e-6


class FrameStatus(IntEnum):
    """What became of a read. The same numbers as in cython_ext/adc_frame.pxd."""

    GOOD = 0
    NOT_NEW = 1
    LATE = 2
    SILENT = 3
    CORRUPT = 4
    BAD_STATUS = 5
    FROZEN = 6
    NO_DATA = 7
    SHORT_TRANSFER = 8


@dataclass(frozen=True)
class Crc:
    """Most significant bit first, unreflected, with no final XOR."""

    bits: int
    polynomial: int
    initial: int = 0

    @cached_property
    def table(self) -> list[int]:
        entries = [byte << (self.bits - 8) for byte in range(256)]
        for _ in range(8):
            entries = [(e << 1) % 2**self.bits ^ (self.polynomial * (e >> (self.bits - 1))) for e in entries]
        return entries

    def of(self, data: bytes) -> bytes:
        crc = self.initial
        for byte in data:
            crc = (crc << 8) % 2**self.bits ^ self.table[crc >> (self.bits - 8) ^ byte]
        return crc.to_bytes(self.bits // 8, "big")


@dataclass(frozen=True)
class FrameLayout:
    """The bytes that one read returns. Bits are counted from the first one on the wire."""

    length: int
    # Where the sample of each of the instrument's channels starts.
    sample_bits: tuple[int, ...]
    bits: int
    signed: bool
    # Each is (byte, mask, what the masked byte must be).
    status: tuple[tuple[int, int, int], ...] = ()
    # A 16-bit CRC follows the first `crc_bytes` bytes and covers them.
    crc: Crc | None = None
    crc_bytes: int = 0
    # Each sample is followed by itself, least significant bit first.
    mirrored: bool = False
    new_data_bit: int | None = None
    # Whether the chip's own noise keeps its results changing, so that repeats mean that it has stopped.
    noisy: bool = True

    @property
    def rails(self) -> tuple[int, int]:
        lowest = -(1 << (self.bits - 1)) if self.signed else 0
        return lowest, lowest + (1 << self.bits) - 1


@dataclass(frozen=True)
class ReadPlan:
    # What to send for one frame. Chip select rises after each.
    transfers: tuple[bytes, ...]
    layout: FrameLayout
    # From a rising CONVST to its result. Zero for a chip that converts while it is read.
    conversion_s: float = 0.0
    # Whether the chip converts by its own clock.
    free_running: bool = False

    def bus_s(self, spi_hz: float, clocks_per_byte: int = 8) -> float:
        """The least time that one frame can take, before any cost of the system call."""
        clocking_s = self.layout.length * clocks_per_byte / spi_hz
        return clocking_s + DESELECT_S * (len(self.transfers) - 1) + self.conversion_s


class Driver(ABC):
    """Building one checks the settings and touches no hardware."""

    spi_mode: ClassVar[int]
    max_spi_hz: ClassVar[int]
    default_spi_hz: ClassVar[int]
    default_range_v: ClassVar[tuple[float, float]]
    # Numbered as in the data sheet.
    inputs: ClassVar[range]
    # The GPIO lines that the chip has, and the level at which each output rests.
    outputs: ClassVar[dict[str, bool]] = {}
    signals: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: AdcSettings, channels: tuple[str, ...]) -> None:
        self.settings = settings
        self.chip: Chip = settings.chip
        if sorted(settings.inputs) != sorted(channels):
            raise self.refusal(
                "inputs",
                f"names {', '.join(settings.inputs) or 'nothing'} but the instrument's channels are "
                f"{', '.join(channels)}; give each channel its input",
            )
        wired = [settings.inputs[name] for name in channels]
        if not set(wired) <= set(self.inputs) or len(set(wired)) < len(wired):
            raise self.refusal(
                "inputs", f"must be distinct, and {self.inputs[0]} to {self.inputs[-1]} on the {self.chip}"
            )
        if settings.spi_hz > self.max_spi_hz:
            raise self.refusal("spi_hz", f"is above the {self.max_spi_hz:,} Hz that the {self.chip} allows")
        lines = settings.gpio.model_dump(exclude={"library", "chip_label"}, exclude_none=True)
        for role, line in lines.items():
            if role not in (*self.outputs, *self.signals):
                raise self.refusal(f"gpio.{role}", f"is a line that the {self.chip} does not have; remove it")
            if list(lines.values()).count(line) > 1:
                raise self.refusal(
                    f"gpio.{role}", f"shares line {line} with another signal; give each its own"
                )
        # For each channel, its input counted from zero.
        self.slots = [number - self.inputs[0] for number in wired]
        self.plan = self._plan()
        self.volts_per_count = (settings.range_v[1] - settings.range_v[0]) / 2**self.plan.layout.bits

    @classmethod
    def default_gpio(cls, channels: int) -> GpioSettings:
        return GpioSettings()

    def rates_hz(self) -> list[float] | None:
        """The only rates that the chip offers, or None if it converts on demand."""
        return None

    @abstractmethod
    def _plan(self) -> ReadPlan: ...

    @abstractmethod
    def initialise(self, bus: Bus, rate_hz: float) -> None:
        """Reset, identify, configure and read back, from any state. Raises AdcFault."""

    def refusal(self, key: str, cause: str) -> PolarpulseError:
        return PolarpulseError(f"node.toml: adc.{key} {cause}")

    def range_index(self, offered: Iterable[tuple[float, float]]) -> int:
        """Which of the chip's ranges the settings ask for."""
        ranges = list(offered)
        for index, limits in enumerate(ranges):
            if all(map(math.isclose, limits, self.settings.range_v)):
                return index
        choices = ", ".join(f"[{low:g}, {high:g}]" for low, high in ranges)
        raise self.refusal("range_v", f"must be one of {choices} on the {self.chip}")
