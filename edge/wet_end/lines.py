"""The lines of the laser, pumps and wave plates: low when claimed, and low again on any way out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from edge.acquire.gpio import claim_lines
from edge.contracts.errors import PolarpulseError
from edge.contracts.optics import Polarisation
from edge.contracts.wet_end import WetEndSettings
from edge.contracts.wiring import GpioSettings
from edge.wet_end.wave_plates import Motor, plate_angles_deg

# Stepper drivers take a millisecond or two to wake.
_WAKING_S = 0.01


class WetEndFault(PolarpulseError):
    """The fault is in the wet end, not in the source of samples."""


def require_own_lines(settings: WetEndSettings, adc_gpio: GpioSettings | None) -> None:
    if adc_gpio and adc_gpio.chip_label == settings.chip_label:
        for role, line in (settings.outputs | settings.inputs).items():
            if line in (adc_gpio.reset, adc_gpio.convst, adc_gpio.busy, adc_gpio.drdy):
                raise WetEndFault(f"wet_end.{role}: line {line} is also in adc.gpio; give each its own")


class WetEnd:
    """Holds every line until `cleanup` closes."""

    def __init__(self, settings: WetEndSettings, adc_gpio: GpioSettings | None, cleanup: ExitStack) -> None:
        self._settings = settings
        wired: dict[str, tuple[int, bool | None]] = {
            role: (line, False if role in settings.outputs else None)
            for role, line in (settings.outputs | settings.inputs).items()
        }
        require_own_lines(settings, adc_gpio)
        with _as_fault():
            self._lines = claim_lines(settings, wired, "wet_end", cleanup)
        # A released line may keep its level. One callback each, so that a failure spares no other.
        for role in reversed(settings.outputs):
            cleanup.callback(self._lines[role].write, False)

    def switch(self, key: str, on: bool) -> None:
        """Switch "laser", "pumps" or "flush_pumps", if wired."""
        for role, line in self._lines.items():
            if role.partition(".")[0] == key:
                line.write(on)

    def polarise(self, incident: Polarisation | None, wait: Callable[[float], None]) -> None:
        """The drivers stay awake afterwards, since a sleeping motor falls back to a whole step."""
        for name, plate in self._settings.plates.items():
            with _as_fault():
                angle_deg = plate_angles_deg(incident, self._settings.polariser_deg)[name]
                if plate.wake is not None:
                    self._lines[f"{name}.wake"].write(True)
                    wait(_WAKING_S)
                step, home = self._lines[f"{name}.step"], self._lines[f"{name}.home"]
                Motor(name, plate, step, home, wait).turn_to(angle_deg)


@contextmanager
def _as_fault() -> Iterator[None]:
    try:
        yield
    except PolarpulseError as error:
        # What `wait` raises to stop is the caller's own, and passes as it is.
        if type(error) is not PolarpulseError:
            raise
        raise WetEndFault(str(error)) from None
