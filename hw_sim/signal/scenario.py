"""What is simulated: the hardware, the particles, and how conditions change over time."""

from collections.abc import Mapping
from functools import cache, reduce
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt

from edge.contracts.documents import StrictModel, read_toml, validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.optics import Polarisation
from edge.contracts.particles import RESERVED_LABELS
from hw_sim.optics.particles import ParticleType
from hw_sim.optics.spheres import Array
from hw_sim.signal.faults import SignalFault
from hw_sim.signal.weather import Variation

Setup = Literal["seawater", "aerosol", "coastal", "urban-air"]

_SETUPS = Path(__file__).with_name("setups")
# An instrument of another name is taken for an aerosol counter if its pulses are shorter than this.
_LONGEST_AEROSOL_PULSE_S = 300e-6

# Points of [seconds, value], joined by straight lines and level beyond the ends. A number is a constant.
TimeSeries = tuple[tuple[float, float], ...]


def _as_points(series: object) -> object:
    return series if isinstance(series, list | tuple) else ((0.0, series),)


def _between(lowest: float, highest: float) -> AfterValidator:
    def check(series: TimeSeries) -> TimeSeries:
        times = [time_s for time_s, _ in series]
        if not series or times != sorted(times):
            raise ValueError("expected a number, or [seconds, value] pairs in order of time")
        for _, value in series:
            if not lowest <= value <= highest:
                raise ValueError(f"must be from {lowest:g} to {highest:g}, found {value:g}")
        return series

    return AfterValidator(check)


def _check_name(name: str) -> str:
    if not 0 < len(name) <= 64 or not all(c.isalnum() or c in "-_ " for c in name) or name.lower() == "blank":
        raise ValueError("a name becomes a folder: use up to 64 letters, digits, '-' or '_', and not 'blank'")
    if name.lower() in RESERVED_LABELS.values():
        raise ValueError(f"'{name}' is a label that the node keeps for itself; choose another name")
    return name


Varying = Annotated[TimeSeries, BeforeValidator(_as_points)]
Rate = Annotated[Varying, _between(0, 1e6)]


def value_at(series: TimeSeries, times_s: Array) -> Array:
    if len(series) == 1:
        return np.full(times_s.shape, series[0][1])
    return np.asarray(np.interp(times_s, *np.transpose(series)))


class Hardware(StrictModel):
    """What an instrument file does not say. The defaults are the seawater instrument's."""

    medium_index: float = Field(default=1.34, ge=1, le=2)
    aperture_half_angle_deg: float = Field(default=10.0, gt=0, le=30)
    beam_radius_um: float = Field(default=12.0, ge=5)
    flow_in_scattering_plane: bool = True
    # Particles pass up to this many beam radii to either side of the centre.
    off_centre_radii: float = Field(default=1.0, ge=0, le=3)
    # The flow that carries them, for an instrument that states no `[flow]`.
    ml_per_min: float = Field(default=0.3, gt=0, le=1e9)
    speed_spread: float = Field(default=0.08, ge=0, le=0.5)
    tumble_rad: float = Field(default=0.3, ge=0, le=3)
    # The gain at each angle is such that this polystyrene bead gives this height with no analyser.
    reference_bead_um: float = Field(default=10.0, ge=0.05, le=50)
    reference_v: float = Field(default=1.2, gt=0, le=1e3)
    noise_v_per_root_hz: float = Field(default=1.5e-6, ge=0, le=1)
    # The area of one photoelectron's response, which sets the shot noise.
    photoelectron_v_s: float = Field(default=1e-10, ge=0, le=1)
    dark_v: float = Field(default=0.03, ge=-10, le=10)
    stray_light_v: float = Field(default=0.004, ge=0, le=10)
    drift_v: float = Field(default=0.002, ge=0, le=10)
    hum_v: float = Field(default=3e-4, ge=0, le=10)
    mains_hz: float = Field(default=50.0, gt=0)
    integrator_s: float | None = Field(default=None, gt=0, le=1)
    # Which unit off the production line this is. It fixes the errors below, whatever the seed.
    unit: NonNegativeInt = 0
    gain_error: float = Field(default=0.03, ge=0, le=0.3)
    analyser_error_deg: float = Field(default=1.0, ge=0, le=20)
    analyser_leak: float = Field(default=0.005, ge=0, le=0.5)


class Scenario(StrictModel):
    setup: Setup | None = None
    rate_per_s: Rate = ((0.0, 0.0),)
    mixture: dict[str, Annotated[float, Field(ge=0, le=1e12)]] = Field(default_factory=dict)
    # Particles on top of the mixture, such as a bloom, bubbles or debris.
    added_per_s: dict[str, Rate] = Field(default_factory=dict)
    # Concentrations, which take the place of those kinds' part in the mixture.
    per_ml: dict[str, Annotated[Varying, _between(0, 1e12)]] = Field(default_factory=dict)
    # How the mixture's kinds vary, under the weather of this site, from this day on.
    variation: dict[str, Variation] = Field(default_factory=dict)
    site: NonNegativeInt = 0
    day: float = Field(default=0.0, ge=0, le=1e5)
    # Seconds of weather that pass in a second of signal.
    time_lapse: float = Field(default=1.0, ge=0, le=1e7)
    # The kinds that a microscopist counts in a bottle sample.
    counted: tuple[str, ...] = ()
    evenly_spaced: bool = False
    laser_power: Annotated[Varying, _between(0, 100)] = ((0.0, 1.0),)
    flow_speed: Annotated[Varying, _between(0.1, 10)] = ((0.0, 1.0),)
    fouling: Annotated[Varying, _between(0, 1)] = ((0.0, 0.0),)
    daylight_v: Annotated[Varying, _between(0, 100)] = ((0.0, 0.0),)
    # A calibration lamp in front of the analysers.
    lamp_v: float = Field(default=0.0, ge=0, le=100)
    lamp_polarisation: Polarisation = "none"
    faults: tuple[SignalFault, ...] = ()
    hardware: Hardware = Field(default_factory=Hardware)
    particles: dict[Annotated[str, AfterValidator(_check_name)], ParticleType] = Field(default_factory=dict)

    def days_at(self, times_s: Array) -> Array:
        return self.day + times_s * (self.time_lapse / 86_400)


def resolve_scenario(
    instrument: Instrument, path: str | Path | None, settings: Mapping[str, Any]
) -> Scenario:
    """A built-in setup, overlaid with a scenario file and then with settings of the same names.

    `path` may also be the name of a setup.
    """
    layers = []
    if str(path) in get_args(Setup) and not Path(str(path)).is_file():
        layers.append(validate(Scenario, {"setup": str(path)}, "simulation"))
    elif path:
        layers.append(read_toml(Scenario, Path(path)))
    layers.append(validate(Scenario, {k: v for k, v in settings.items() if v is not None}, "simulation"))
    chosen = [layer.setup for layer in layers if layer.setup]
    scenario = reduce(_overlaid, layers, _built_in(chosen[-1] if chosen else _likely_setup(instrument)))

    source = path or instrument.name
    simulated = (*scenario.mixture, *scenario.added_per_s, *scenario.per_ml)
    for name in (*simulated, *scenario.variation, *scenario.counted):
        if name not in scenario.particles:
            raise PolarpulseError(
                f"{source}: no particle is called '{name}'; use {', '.join(scenario.particles)}"
            )
    if not any(scenario.mixture.values()) and any(rate for _, rate in scenario.rate_per_s):
        raise PolarpulseError(f"{source}: the mixture has no weight above 0; for a blank, set the rate to 0")
    # A file may define more kinds than a run takes, but only where some mixture was chosen.
    if not any("mixture" in layer.model_fields_set for layer in layers):
        for name in scenario.particles:
            defined = any(name in layer.particles for layer in layers)
            if defined and name not in simulated:
                raise PolarpulseError(
                    f"{source}: '{name}' is defined but never simulated; put it in [mixture] or [added_per_s]"
                )
    return scenario


def _overlaid(scenario: Scenario, layer: Scenario) -> Scenario:
    changes = {key: getattr(layer, key) for key in layer.model_fields_set}
    changes["particles"] = scenario.particles | layer.particles
    changes["hardware"] = scenario.hardware.model_copy(update=layer.hardware.model_dump(exclude_unset=True))
    return scenario.model_copy(update=changes)


@cache
def _built_in(setup: str) -> Scenario:
    own = read_toml(Scenario, _SETUPS / f"{setup}.toml")
    return own if own.setup in (None, setup) else _overlaid(_built_in(own.setup), own)


def _likely_setup(instrument: Instrument) -> str:
    if instrument.name in ("seawater", "aerosol"):
        return instrument.name
    return "aerosol" if (instrument.trigger.pulse_width_s or 1) < _LONGEST_AEROSOL_PULSE_S else "seawater"
