"""One stretch of light in every state of the wet end, so that a board can follow a switch at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.contracts.instrument import Instrument
from edge.contracts.optics import Polarisation
from edge.contracts.wet_end import WetEndSettings
from hw_sim.signal.simulation import Simulation

# Unpolarised light, then that with Q, U and V of 1. Scattering is linear, so they add up to any state.
_BASIS: tuple[Polarisation, ...] = ("none", 0.0, 45.0, "rcp")


class Layers:
    """Simulations of one seed side by side, which share their particles, drift and random numbers.

    The layers are: flowing; with a wet end also still and dark; with wave plates also flowing under
    unpolarised light, and what a unit of Q, U and V each add to that.
    """

    def __init__(self, instrument: Instrument, wet_end: WetEndSettings | None, **settings: Any) -> None:
        self.instrument = instrument
        still: dict[str, Any] = {"rate_per_s": 0, "added_per_s": {}, "per_ml": {}}
        changes: list[dict[str, Any]] = [{}]
        if wet_end:
            changes += [still, still | {"laser_power": 0}]
            changes += [{"relit": state} for state in _BASIS if wet_end.plates]
        self._simulations = [Simulation(instrument, **settings | change) for change in changes]
        self.count = len(changes)

    def light(self, frames: int) -> NDArray[np.float32]:
        """The next (frames, layers * channels) volts."""
        layers = [simulation.light(frames) for simulation in self._simulations]
        if self.count > len(_BASIS):
            unpolarised, *polarised = layers[-len(_BASIS) :]
            for layer in polarised:
                layer -= unpolarised
        return np.hstack(layers)

    def take_truth(self) -> NDArray[Any]:
        """With the heights that the instrument's own polarisation gives."""
        truth, *_others = (simulation.take_truth() for simulation in self._simulations)
        return truth
