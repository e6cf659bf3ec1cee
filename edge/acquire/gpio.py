"""The lines of an ADC and of the wet end, through gpiod or else the RPi.GPIO API."""

import errno
import importlib
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from edge.contracts.errors import PolarpulseError
from edge.contracts.wiring import GpioChip, GpioSettings

# The chips whose offsets are BCM numbers. A Jetson's are not, so one is never chosen unasked.
HEADER_LABELS = ("pinctrl-rp1", "pinctrl-bcm2711", "pinctrl-bcm2835")
_DEVICES = Path("/dev")
_EDGE_ROLES = ("drdy",)

# By role, a line's number and the level at which an output rests; None for an input.
Wired = Mapping[str, tuple[int, bool | None]]


class Line(NamedTuple):
    read: Callable[[], bool]
    write: Callable[[bool], None]
    # The kernel's request for this one line, which the polling loop can use without the GIL.
    fd: int | None = None


class _LibraryUnusable(Exception):
    """Why one library cannot serve, and the fix."""


def open_lines(
    settings: GpioSettings, outputs: Mapping[str, bool], signals: tuple[str, ...], cleanup: ExitStack
) -> dict[str, Line]:
    """Claim the wired lines by role, with `outputs` at their resting levels, until `cleanup` closes."""
    wired = {
        role: (number, outputs.get(role))
        for role in (*outputs, *signals)
        if (number := getattr(settings, role)) is not None
    }
    return claim_lines(settings, wired, "adc.gpio", cleanup)


def claim_lines(settings: GpioChip, wired: Wired, table: str, cleanup: ExitStack) -> dict[str, Line]:
    """Hold these lines until `cleanup` closes. `table` is the one of node.toml that errors point to."""
    if not wired:
        return {}
    libraries = ["gpiod", "rpi"] if settings.library == "auto" else [settings.library]
    # Offsets on a named chip are not BCM numbers, so falling back would drive other pins.
    if settings.library == "auto" and settings.chip_label is not None:
        libraries.remove("rpi")
    reasons = []
    for library in libraries:
        with ExitStack() as claimed:
            try:
                lines = (
                    _open_gpiod(settings, wired, table, claimed)
                    if library == "gpiod"
                    else _open_rpi(wired, claimed)
                )
            except _LibraryUnusable as reason:
                reasons.append(str(reason))
                continue
            cleanup.enter_context(claimed.pop_all())
            return lines
    raise PolarpulseError(f"GPIO: {'. '.join(reasons)}")


def _gpiod_line(request: Any, offset: int, values: Any) -> Line:
    return Line(
        read=lambda: request.get_value(offset) == values.ACTIVE,
        write=lambda high: request.set_value(offset, values(int(high))),
        fd=request.fd,
    )


def _open_gpiod(settings: GpioChip, wired: Wired, table: str, claimed: ExitStack) -> dict[str, Line]:
    try:
        import gpiod
        from gpiod.line import Direction, Edge, Value
    except ImportError:
        raise _LibraryUnusable(
            "gpiod 2 is not installed; install polarpulse with its 'pi' or 'jetson' extra"
        ) from None
    path = _find_chip(gpiod, settings.chip_label, table)
    lines: dict[str, Line] = {}
    for role, (offset, rest) in wired.items():
        if rest is None:
            edge = Edge.FALLING if role in _EDGE_ROLES else Edge.NONE
            config = gpiod.LineSettings(direction=Direction.INPUT, edge_detection=edge)
        else:
            config = gpiod.LineSettings(direction=Direction.OUTPUT, output_value=Value(int(rest)))
        try:
            request = gpiod.request_lines(path, {offset: config}, consumer=f"polarpulse {role}")
        except (OSError, ValueError) as error:
            busy = isinstance(error, OSError) and error.errno == errno.EBUSY
            cause = "something else holds it, which 'gpioinfo' names" if busy else error
            reason = f"cannot claim line {offset} of {path}: {cause}; check {table}.{role}"
            # No other library is tried on a line that is in use: RPi.GPIO would drive it regardless.
            raise (PolarpulseError(f"GPIO: {reason}") if busy else _LibraryUnusable(reason)) from None
        lines[role] = _gpiod_line(claimed.enter_context(request), offset, Value)
    return lines


def _find_chip(gpiod: Any, label: str | None, table: str) -> str:
    """By label, because kernels renumber the chips."""
    wanted, seen = (label,) if label else HEADER_LABELS, []
    for path in sorted(map(str, _DEVICES.glob("gpiochip*"))):
        try:
            with gpiod.Chip(path) as chip:
                found = chip.get_info().label
        except PermissionError:
            found = f"{path}, not permitted: add this user to the 'gpio' group"
        except OSError as error:
            found = f"{path}: {error.strerror}"
        if found in wanted:
            return path
        seen.append(found)
    raise _LibraryUnusable(
        f"gpiod finds no chip labelled {' or '.join(wanted)} (found: {', '.join(seen) or 'none'}); "
        f"check {table}.chip_label"
    )


def _rpi_line(library: Any, number: int) -> Line:
    return Line(
        read=lambda: bool(library.input(number)), write=lambda high: library.output(number, int(high))
    )


def _open_rpi(wired: Wired, claimed: ExitStack) -> dict[str, Line]:
    """Levels only: RPi.GPIO's edge detection fails from kernel 6.6."""
    try:
        library = importlib.import_module("RPi.GPIO")
        # Only with warnings on does Jetson.GPIO look at the pinmux, and only if it may read /dev/mem.
        library.setwarnings(True)
        library.setmode(library.BCM)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for number, rest in wired.values():
                if rest is None:
                    library.setup(number, library.IN)
                else:
                    library.setup(number, library.OUT, initial=int(rest))
                claimed.callback(library.cleanup, number)
    # The three libraries with this API each raise types of their own, plain Exception among them.
    except Exception as error:
        raise _LibraryUnusable(
            f"the RPi.GPIO API fails ({' '.join(str(error).split())}); it needs rpi-lgpio on a Pi or "
            "Jetson.GPIO on a Jetson, and the 'gpio' group"
        ) from None
    for warning in caught:
        if found := re.search(r"User requested .* in pinmux", str(warning.message)):
            raise _LibraryUnusable(f"{found[0]}; change that pin's pinmux with a device tree overlay")
    return {role: _rpi_line(library, number) for role, (number, _) in wired.items()}
