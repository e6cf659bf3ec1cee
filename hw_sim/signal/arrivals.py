"""The particles that cross the beam: when, of which kind, and under what conditions."""

import math
import zlib

import numpy as np

from edge.contracts.errors import PolarpulseError
from hw_sim.optics.geometry import FOOT_TO_FOOT_SIGMAS, REACH_SIGMAS
from hw_sim.optics.particles import CUT_OFF_SIGMAS
from hw_sim.optics.spheres import Array
from hw_sim.signal.optical_setup import Rig
from hw_sim.signal.particle_pool import Crossings, Supply, blank_crossings
from hw_sim.signal.scenario import Scenario, value_at

MOST_PARTICLES_IN_BEAM = 20
LARGEST_EXTENT_WAVELENGTHS = 1500

# Arrivals are drawn for this many pulse widths at a time, with rates followed at this many points.
_SLICE_WIDTHS = 500
_RATE_POINTS = 101


class Traffic:
    """Crossings in order of time. They depend on the seed, and not on the sample rate."""

    def __init__(self, rig: Rig, scenario: Scenario, seed: int) -> None:
        self._rig, self._scenario = rig, scenario
        flowing = any(rate for _, rate in scenario.rate_per_s)
        mixed = [name for name, weight in scenario.mixture.items() if weight and flowing]
        self.names = tuple(sorted({*mixed, *scenario.added_per_s}))
        self._check_limits()
        kinds = [scenario.particles[name] for name in self.names]
        self._supplies = [
            Supply(kind, rig, np.random.default_rng([seed, 2, zlib.crc32(name.encode())]))
            for name, kind in zip(self.names, kinds, strict=True)
        ]
        self._rng = np.random.default_rng([seed, 1])
        self._slices = 0
        self._slice_s = _SLICE_WIDTHS * FOOT_TO_FOOT_SIGMAS * rig.sigma_s
        self._expected_so_far = 0.0

        largest_um = max((kind.extent_range_um[1] for kind in kinds), default=0.0)
        slowest = min(speed for _, speed in scenario.flow_speed)
        slowest /= math.exp(CUT_OFF_SIGMAS * rig.hardware.speed_spread)
        # No pulse begins longer than this before its centre, even one that is all at the end of its envelope.
        self.lead_s = (
            2 * REACH_SIGMAS * rig.point_sigma_s * float(rig.geometry.broadening(largest_um)) / slowest
        )

    @property
    def drawn_until_s(self) -> float:
        return self._slices * self._slice_s

    def next_slice(self) -> Crossings:
        scenario = self._scenario
        times_s = self._arrival_times_s()
        crossings = blank_crossings(len(times_s), self._rig)
        if not len(times_s):
            return crossings
        cumulative = scenario.rates_per_s(self.names, times_s).cumsum(axis=0)
        kinds = (cumulative < self._rng.random(len(times_s)) * cumulative[-1]).sum(axis=0)
        for kind in np.unique(kinds):
            rows = np.flatnonzero(kinds == kind)
            taken = self._supplies[kind].take(len(rows))
            crossings.particles[rows], crossings.knots[rows] = taken.particles, taken.knots
        crossings.particles["time_s"], crossings.particles["kind"] = times_s, kinds
        crossings.particles["width_s"] /= value_at(scenario.flow_speed, times_s)
        light = value_at(scenario.laser_power, times_s) * (1 - value_at(scenario.fouling, times_s))
        crossings.knots[:] *= light[:, None, None].astype(np.float32)
        return crossings

    def _arrival_times_s(self) -> Array:
        """Place arrivals uniformly in the expected count, and map that count back to time."""
        grid_s = (self._slices + np.linspace(0, 1, _RATE_POINTS)) * self._slice_s
        self._slices += 1
        rates = self._scenario.rates_per_s(self.names, (grid_s[1:] + grid_s[:-1]) / 2).sum(axis=0)
        expected = self._expected_so_far + np.append(0, np.cumsum(rates * np.diff(grid_s)))
        first, last = expected[0], expected[-1]
        self._expected_so_far = last
        if self._scenario.evenly_spaced:
            marks = np.arange(math.ceil(first - 0.5), math.ceil(last - 0.5)) + 0.5
        else:
            marks = np.sort(self._rng.uniform(first, last, self._rng.poisson(last - first)))
        return np.asarray(np.interp(marks, expected, grid_s))

    def _check_limits(self) -> None:
        scenario, rig = self._scenario, self._rig
        courses = (scenario.rate_per_s, *scenario.added_per_s.values())
        rate_per_s = sum(max(rate for _, rate in course) for course in courses)
        most_per_s = MOST_PARTICLES_IN_BEAM / (FOOT_TO_FOOT_SIGMAS * rig.sigma_s)
        if rate_per_s > most_per_s:
            raise PolarpulseError(
                f"{rig.instrument.name}: {rate_per_s:g} particles/s would put over {MOST_PARTICLES_IN_BEAM} "
                f"in the beam at once; the most is {most_per_s:g}/s"
            )
        most_um = LARGEST_EXTENT_WAVELENGTHS * rig.geometry.wavelength_um
        for name in self.names:
            if (extent_um := scenario.particles[name].extent_range_um[1]) > most_um:
                raise PolarpulseError(
                    f"particles.{name}: the largest would be {extent_um:.0f} um long and the most is "
                    f"{most_um:.0f} um; lower diameter_um, the spreads or aspect_ratio"
                )
