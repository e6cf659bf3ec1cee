"""The computer that the ADC is wired to, and the files by which Linux would show its SPI and GPIO."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from edge.contracts.errors import PolarpulseError

PI_5_LABEL = "pinctrl-rp1"
_PI_4_LABEL = "pinctrl-bcm2711"
_PI_LINES = {PI_5_LABEL: 54, _PI_4_LABEL: 58}
_OTHER_LINES = 256
_PI_CHIP_SELECT_LINES = [7, 8]
# Every board has GPIO chips besides the header's, and a program must tell them apart.
_SPARE_LABEL, _SPARE_LINES = "gpio-brcmstb@107d508500", 32
_SIMULATED_DEVICE = re.compile(r"spidev|gpiochip")

BusName = Literal["pi4", "pi5", "jetson"]


class _BusCosts(NamedTuple):
    call_overhead_ns: int = 8000
    transfer_overhead_ns: int = 0
    least_byte_ns: int = 0
    cs_change_ns: int = 10_000


_BUS_COSTS: dict[BusName, _BusCosts] = {
    # Short transfers are polled. The call's cost is from a C loop on a Pi 3B+ (nagimov/mcp3008hwspi).
    "pi4": _BusCosts(),
    # An interrupt for each transfer, and a register read over PCIe for each byte (raspberrypi/linux#6649).
    # Four bytes then take the 22 to 24 us of raspberrypi/linux#6854.
    "pi5": _BusCosts(transfer_overhead_ns=9000, least_byte_ns=1600),
    # The only figure that is published, 3,000 reads a second (Rubberazer/JETGPIO#33).
    "jetson": _BusCosts(transfer_overhead_ns=320_000, cs_change_ns=0),
}


@dataclass(frozen=True)
class Computer:
    gpiochip: int
    gpio_label: str
    bufsiz: int
    bus: BusName

    def __post_init__(self) -> None:
        if not 0 <= self.gpiochip <= 255:
            raise PolarpulseError(f"the GPIO chip's number must be from 0 to 255, found {self.gpiochip}")
        if not 0 < len(self.gpio_label.encode()) < 32:
            raise PolarpulseError(f"a GPIO chip's label has 1 to 31 bytes, found '{self.gpio_label}'")
        if not 0 < self.bufsiz < 2**31:
            raise PolarpulseError(f"bufsiz must be from 1 byte to under 2 GiB, found {self.bufsiz}")

    @property
    def lines(self) -> int:
        return _PI_LINES.get(self.gpio_label, _OTHER_LINES)

    @property
    def labels(self) -> list[bytes]:
        return [self.gpio_label.encode(), _SPARE_LABEL.encode()]

    @property
    def _gpiochips(self) -> list[int]:
        return [self.gpiochip, 0 if self.gpiochip else 10]

    def native(self) -> dict[str, object]:
        """The fields of `Host` in state.pxd."""
        return {
            "bufsiz": self.bufsiz,
            "spi_core_hz": 500_000_000 if self.gpio_label == _PI_4_LABEL else 200_000_000,
            **_BUS_COSTS[self.bus]._asdict(),
            "gpiochip_numbers": self._gpiochips,
            "gpiochip_lines": [self.lines, _SPARE_LINES],
            "chip_select_lines": _PI_CHIP_SELECT_LINES if self.gpio_label in _PI_LINES else [-1, -1],
        }

    def environment(self) -> dict[str, str]:
        """What rpi-lgpio would otherwise read from the device tree."""
        revision = "c04170" if self.gpio_label == PI_5_LABEL else "c03114"
        return {"RPI_LGPIO_REVISION": revision, "RPI_LGPIO_CHIP": str(self.gpiochip)}

    def lay_out(self, root: Path, spidev: str) -> None:
        """Fill the folder into which native/paths.pxi sends paths."""
        dev = _folder(root / "dev")
        for real in Path("/dev").iterdir():
            if not _SIMULATED_DEVICE.match(real.name):
                (dev / real.name).symlink_to(real)
        (dev / Path(spidev).name).touch(0o660)
        (_folder(root / "sys/module/spidev/parameters") / "bufsiz").write_text(f"{self.bufsiz}\n")
        for number in self._gpiochips:
            (dev / f"gpiochip{number}").touch(0o660)
            _folder(root / f"sys/bus/gpio/devices/gpiochip{number}")
            # libgpiod follows this link to check that a device is a GPIO chip.
            (_folder(root / f"sys/dev/char/254:{number}") / "subsystem").symlink_to("../../../bus/gpio")


def _folder(path: Path) -> Path:
    path.mkdir(parents=True)
    return path
