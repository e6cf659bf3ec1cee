"""Each particle's signal in the calibrated channels, and the normalised Stokes parameters that follow."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge.acquire.source import Source
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, unit_factor
from edge.contracts.particles import UNCLASSIFIABLE, Flag, Particles
from edge.pulses.scan import scan
from edge.pulses.stokes import StokesSolver
from host.calibrate.mie import Array

_UNUSABLE = UNCLASSIFIABLE | Flag.SATURATED | Flag.COINCIDENT


@dataclass(frozen=True)
class ParticleSignals:
    particles: Particles
    # (particles, channels). Area over width: less noisy than a peak, and independent of the flow speed.
    heights: Array
    # The rough standard deviation of one height, or 0 if it is not known.
    noise: float

    @property
    def is_clean(self) -> NDArray[np.bool_]:
        return np.asarray(self.particles.flags & int(_UNUSABLE) == 0)

    @property
    def is_single(self) -> NDArray[np.bool_]:
        return np.asarray(self.particles.flags & int(_UNUSABLE & ~Flag.SATURATED) == 0)


def read_signals(source: Source, unit: str) -> ParticleSignals:
    instrument = source.instrument
    factor = unit_factor(instrument.unit, unit)
    if factor is None:
        raise PolarpulseError(
            f"{source.name}: its unit is '{instrument.unit}' but the calibration's is '{unit}'"
        )
    scanning = scan(source)
    particles = scanning.particles()
    return signals_of(particles, instrument, scanning.front_end.noise or 0, factor)


def signals_of(
    particles: Particles, instrument: Instrument, trigger_noise: float, factor: float = 1
) -> ParticleSignals:
    heights = particles.areas.astype(float) / particles.width_s[:, None]
    noise = factor * trigger_noise / len(instrument.trigger_channels) ** 0.5
    return ParticleSignals(particles, factor * heights, noise)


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
