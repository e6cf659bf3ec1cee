"""The `[wet_end]` table of node.toml: the lines of the laser, pumps and wave plates, and their timing."""

from pydantic import Field, NonNegativeInt, model_validator

from edge.contracts.documents import StrictModel
from edge.contracts.wiring import GpioChip

# For the detectors to settle, and a DAQ's buffer to empty, before a dark reading.
DARK_SETTLING_S = 0.2
# On average: half a turn to find home, a whole one to check it, and a quarter to the angle wanted.
_TURNS_PER_SETTING = 1.75


class WavePlate(StrictModel):
    """A plate on a stepper motor whose driver is strapped to turn it towards larger angles."""

    step: NonNegativeInt
    # A sensor that a flag on the mount passes once in a turn. Home is where its line falls.
    home: NonNegativeInt
    # High while the driver is needed. Left out, the driver is always awake.
    wake: NonNegativeInt | None = None
    # Of the plate, with microsteps and gearing.
    steps_per_turn: int = Field(ge=180, le=100_000)
    # The fast axis at home, from the scattering plane.
    home_deg: float = Field(ge=-360, le=360)
    steps_per_s: float = Field(default=800.0, ge=10, le=20_000)


class WetEndSettings(GpioChip):
    """Every output is on when high, so that a pull-down resistor keeps it off."""

    laser: NonNegativeInt | None = None
    # These run for the whole cycle, and `flush_pumps` only before sampling.
    pumps: tuple[NonNegativeInt, ...] = Field(default=(), max_length=8)
    flush_pumps: tuple[NonNegativeInt, ...] = Field(default=(), max_length=8)
    flush_s: float = Field(default=20.0, ge=0, le=3600)
    warm_up_s: float = Field(default=10.0, ge=0, le=3600)
    dark_s: float = Field(default=0.5, gt=0, le=5)
    # The beam passes the fixed polariser, the half-wave plate and the quarter-wave plate, in that order.
    polariser_deg: float = Field(default=0.0, ge=-180, le=180)
    half_wave: WavePlate | None = None
    quarter_wave: WavePlate | None = None

    @model_validator(mode="after")
    def _check_lines(self) -> "WetEndSettings":
        if (self.half_wave is None) != (self.quarter_wave is None):
            raise ValueError("give both half_wave and quarter_wave, or neither")
        if not self.outputs:
            raise ValueError("no line is wired; give laser or pumps, or remove the table")
        roles: dict[int, str] = {}
        for role, line in (self.outputs | self.inputs).items():
            if roles.setdefault(line, role) != role:
                raise ValueError(f"line {line} is both {roles[line]} and {role}; give each its own")
        return self

    @property
    def plates(self) -> dict[str, WavePlate]:
        both = {"half_wave": self.half_wave, "quarter_wave": self.quarter_wave}
        return {name: plate for name, plate in both.items() if plate}

    @property
    def outputs(self) -> dict[str, int]:
        """Lines by their key in this table, the laser first."""
        lines = {"laser": self.laser}
        for key in ("pumps", "flush_pumps"):
            lines |= {f"{key}.{index}": line for index, line in enumerate(getattr(self, key))}
        for name, plate in self.plates.items():
            lines |= {f"{name}.step": plate.step, f"{name}.wake": plate.wake}
        return {role: line for role, line in lines.items() if line is not None}

    @property
    def inputs(self) -> dict[str, int]:
        return {f"{name}.home": plate.home for name, plate in self.plates.items()}

    @property
    def laser_lead_s(self) -> float:
        """From the start of the dark reading's settling until the laser is warm."""
        return 0.0 if self.laser is None else DARK_SETTLING_S + self.dark_s + self.warm_up_s

    @property
    def flush_lead_s(self) -> float:
        return self.flush_s if self.pumps or self.flush_pumps else 0.0

    @property
    def lead_s(self) -> float:
        """About how long it takes from rest to sampling. The laser warms up during the end of the flush."""
        turn_s = sum(plate.steps_per_turn / plate.steps_per_s for plate in self.plates.values())
        return _TURNS_PER_SETTING * turn_s + max(self.flush_lead_s, self.laser_lead_s)
