"""What a node's wiring and clock sources need of a Pi's firmware and kernel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import NodeSettings
from edge.updates.validation import header_lines, require_spi_lines_free

HEADER_UART = "/dev/serial0"
_UNDISCIPLINED = (
    "A disciplined clock while offline: an RTC keeps the time roughly right, but records are marked "
    "unsynchronised until NTP or GPS is reached."
)
# Each of these is the header's UART on one model only.
UART_ON = {"/dev/ttyS0": "Pi 4", "/dev/ttyAMA0": "Pi 5"}
_UART_NAMES = (HEADER_UART, *UART_ON)
_UART_LINES = (14, 15)
_I2C_LINES = (2, 3)


@dataclass(frozen=True)
class ClockSource:
    warning: str
    config_lines: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)


CLOCKS = {
    # It needs no setting. Charging stays off, since it is unsafe for a cell that is not rechargeable.
    "pi5": ClockSource(_UNDISCIPLINED),
    # The kernel reads and sets only the first RTC, which on a Pi 5 would be the board's own.
    "ds3231": ClockSource(
        _UNDISCIPLINED,
        ("[pi5]", "dtparam=rtc=off", "[all]", "dtparam=i2c_arm=on", "dtoverlay=i2c-rtc,ds3231"),
    ),
    "gps": ClockSource(
        "gpsd and chrony, without which there is no GPS time. A stock image has neither: with a network, run "
        "`sudo apt install gpsd chrony` on the board once. Their settings are in place.",
        files={
            "etc/chrony/conf.d/polarpulse.conf": "refclock SHM 0 refid GPS delay 0.5\n",
            "etc/systemd/system/chrony.service.d/polarpulse.conf": "[Unit]\nWants=gpsd.service\n",
            # -n reads the receiver without waiting for a client.
            "etc/systemd/system/gpsd.service.d/polarpulse.conf": (
                f"[Service]\nExecStart=\nExecStart=/usr/sbin/gpsd -n {HEADER_UART}\n"
            ),
        },
    ),
}


class PiSettings(NamedTuple):
    config_lines: list[str]
    drop_arguments: list[str]


def pi_settings(settings: NodeSettings, clocks: Sequence[str]) -> PiSettings:
    if {"pi5", "ds3231"} <= set(clocks):
        raise PolarpulseError("--clock: the kernel uses one RTC; give pi5 or ds3231")
    on_uart = [link.to for link in settings.links if link.to.partition("://")[2] in _UART_NAMES]
    on_uart += ["--clock gps"] * ("gps" in clocks)
    if len(on_uart) > 1:
        raise PolarpulseError(
            f"{on_uart[0]} and {on_uart[1]} both need the header's UART; put the link on USB"
        )
    require_spi_lines_free(settings)
    wired = header_lines(settings)
    outputs = settings.wet_end.outputs if settings.wet_end else {}
    outputs = {role: line for role, line in outputs.items() if role in wired}
    taken = {line: user for user in on_uart for line in _UART_LINES}
    taken |= {line: "--clock ds3231" for line in _I2C_LINES if "ds3231" in clocks}
    for role, line in wired.items():
        if line in taken:
            raise PolarpulseError(
                f"node.toml: GPIO {line} is {role}, but {taken[line]} needs it; move {role}"
            )
        if line in _I2C_LINES and role in outputs:
            raise PolarpulseError(
                f"node.toml: GPIO {line} is {role}, but a resistor on the Pi would hold it on; move {role}"
            )

    lines = ["dtparam=spi=on", "dtparam=watchdog=on"]
    if outputs:
        # Some lines start pulled up, which would light the laser until the node has started.
        lines.append(f"gpio={','.join(map(str, sorted(outputs.values())))}=pd")
    lines += [line for name in clocks for line in CLOCKS[name].config_lines]
    if on_uart:
        # On a Pi 5, serial0 is otherwise the debug connector.
        lines += ["enable_uart=1", "[pi5]", "dtparam=uart0_console"]
    # A Pi 4's SPI clock falls with its core clock.
    lines += ["[pi4]", "core_freq=500", "core_freq_min=500"]
    return PiSettings(lines, [r"console=(serial0|ttyS0|ttyAMA0)\b.*"] if on_uart else [])
