"""How much light each particle sent to each calibrated channel, and how it was polarised."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge.acquire.source import Source
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, unit_factor
from edge.contracts.particles import UNCLASSIFIABLE, Flag, Particles, concatenate, no_particles
from edge.pulses.pipeline import Pipeline
from edge.pulses.stokes import StokesSolver

Array = NDArray[np.float64]

_SPOILT = UNCLASSIFIABLE | Flag.SATURATED | Flag.COINCIDENT


@dataclass(frozen=True)
class Light:
    particles: Particles
    # (particles, channels). Area over width: as steady as an area, and like a height free of the flow speed.
    heights: Array
    # Roughly, of one such height. 0 where it is not known.
    noise: float

    @property
    def is_clean(self) -> NDArray[np.bool_]:
        return np.asarray(self.particles.flags & int(_SPOILT) == 0)

    @property
    def is_single(self) -> NDArray[np.bool_]:
        return np.asarray(self.particles.flags & int(_SPOILT & ~Flag.SATURATED) == 0)


def read_light(source: Source, unit: str) -> Light:
    instrument = source.instrument
    batches = [no_particles(len(instrument.channels))]
    front_end = Pipeline(source, batches.append).front_end
    for item in source.items(wait_s=1):
        front_end.push(item)
    front_end.finish()
    particles = concatenate(batches)
    factor = unit_factor(instrument.unit, unit)
    if factor is None:
        raise PolarpulseError(
            f"{source.name}: its unit is '{instrument.unit}' but the calibration's is '{unit}'"
        )
    return light_of(particles, instrument, front_end.noise or 0, factor)


def light_of(particles: Particles, instrument: Instrument, trigger_noise: float, factor: float = 1) -> Light:
    heights = particles.areas.astype(float) / particles.width_s[:, None]
    return Light(
        particles, factor * heights, factor * trigger_noise / len(instrument.trigger_channels) ** 0.5
    )


def polarisation(instrument: Instrument, heights: Array) -> dict[str, tuple[Array, Array]]:
    """Each `q`, `u` and `v` that the analysers see, named as in tables, with the intensity at its angle."""
    solve = StokesSolver(instrument)
    columns = {name: values.astype(float) for name, values in solve(heights.astype(np.float32)).items()}
    of_even_light = solve(np.ones((1, heights.shape[1]), np.float32))
    return {
        name: (values, columns[f"i{name[1:]}"])
        for name, values in columns.items()
        if name[0] in "quv" and np.isfinite(of_even_light[name][0])
    }
