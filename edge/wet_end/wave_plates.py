"""Setting the incident polarisation with a half-wave and a quarter-wave plate on stepper motors."""

from collections.abc import Callable
from dataclasses import dataclass

from edge.acquire.gpio import Line
from edge.contracts.errors import PolarpulseError
from edge.contracts.optics import Polarisation
from edge.contracts.wet_end import WavePlate

# A turn may seem this much too long or short, or one step, before the motor is said to slip.
_SLIP_DEG = 0.5
# The sensor must have been high for so long, so that chatter as it rises is not taken for home.
_HIGH_BEFORE_HOME_DEG = 2.0


def plate_angles_deg(incident: Polarisation | None, polariser_deg: float) -> dict[str, float]:
    """The fast axes that turn the polariser's light into this state."""
    if incident is None or incident == "none":
        raise PolarpulseError(
            'the wave plates have no polarisation to set; give optics.incident an angle, "lcp" or "rcp" in '
            "instrument.toml"
        )
    if isinstance(incident, str):
        offset_deg = 45 if incident == "rcp" else -45
        return {"half_wave": polariser_deg, "quarter_wave": polariser_deg + offset_deg}
    # The first mirrors the light about its axis, and the second leaves light along its own axis as it is.
    return {"half_wave": (incident + polariser_deg) / 2, "quarter_wave": incident}


@dataclass(frozen=True)
class Motor:
    """It turns one way only, so gears have no backlash and the driver needs no direction line."""

    name: str
    plate: WavePlate
    step: Line
    home: Line
    wait: Callable[[float], None]

    def turn_to(self, angle_deg: float) -> None:
        """No position is remembered: it finds home, and proves by a whole turn that no step is lost."""
        per_turn = self.plate.steps_per_turn
        self._seek_home()
        counted = self._seek_home()
        if abs(counted - per_turn) > max(1, self._steps(_SLIP_DEG)):
            raise PolarpulseError(
                f"wet_end.{self.name}: a turn took {counted:,} steps, not {per_turn:,}; check steps_per_turn "
                "against the driver's microsteps, or lower steps_per_s if the motor slips"
            )
        # A plate is the same after half a turn.
        for _ in range(self._steps((angle_deg - self.plate.home_deg) % 180)):
            self._step()

    def _steps(self, angle_deg: float) -> int:
        return round(angle_deg / 360 * self.plate.steps_per_turn)

    def _seek_home(self) -> int:
        """Step until the sensor's line falls, and return how many steps that took."""
        most, high_steps = 2 * self.plate.steps_per_turn, 0
        for steps in range(most + 1):
            is_high = self.home.read()
            if not is_high and high_steps >= self._steps(_HIGH_BEFORE_HOME_DEG):
                return steps
            high_steps = high_steps + 1 if is_high else 0
            self._step()
        raise PolarpulseError(
            f"wet_end.{self.name}: found no home in {most:,} steps; check that the motor turns, the sensor "
            f"on line {self.plate.home} and its pull-up, and steps_per_turn"
        )

    def _step(self) -> None:
        for level in (True, False):
            self.step.write(level)
            self.wait(0.5 / self.plate.steps_per_s)
