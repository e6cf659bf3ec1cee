"""The particles that cross the beam: Poisson arrivals of each kind, with the light that each scatters."""

import math
import zlib
from dataclasses import dataclass

import numpy as np

from edge.contracts.errors import PolarpulseError
from hw_sim.optics.geometry import FOOT_TO_FOOT_SIGMAS, KNOT_SHARES, KNOTS, REACH_SIGMAS
from hw_sim.optics.particles import CUT_OFF_SIGMAS, ParticleType, Population, bounded_normal, draw_population
from hw_sim.optics.scattering import scattered_stokes
from hw_sim.optics.spheres import Array
from hw_sim.signal.optical_setup import OpticalSetup
from hw_sim.signal.scenario import Scenario, value_at
from hw_sim.signal.weather import Weather

# What the truth table says of a particle. `kind` indexes the simulation's classes.
TRUTH_FIELDS = [
    ("time_s", "f8"),
    ("kind", "i4"),
    ("diameter_um", "f4"),
    ("index", "f4"),
    ("aspect_ratio", "f4"),
    ("width_s", "f4"),
    ("height_v", "f4"),
    ("peak_sigma", "f4"),
    ("saturated", "?"),
]
# Glints make a pulse narrower than its Gaussian envelope and put it off centre. These are the envelope's
# sigma and how much earlier its centre is, both as multiples of `width_s`.
PARTICLE = np.dtype([*TRUTH_FIELDS, ("envelope_sigma", "f8"), ("envelope_lead", "f8")])

_POOL_BATCH = 192


@dataclass(frozen=True)
class Crossings:
    """Rows of `PARTICLE`, and for each its volts (knots, channels) before the beam's envelope."""

    particles: Array
    knots: Array

    def __getitem__(self, rows: Array | slice) -> "Crossings":
        return Crossings(self.particles[rows], self.knots[rows])

    def __add__(self, later: "Crossings") -> "Crossings":
        return Crossings(
            np.concatenate([self.particles, later.particles]), np.concatenate([self.knots, later.knots])
        )


def blank_crossings(count: int, rig: OpticalSetup) -> Crossings:
    return Crossings(np.zeros(count, PARTICLE), np.zeros((count, len(KNOTS), len(rig.matrix)), np.float32))


class ParticlePool:
    """An endless line of particles of one kind. They are computed in batches and each is used once."""

    def __init__(self, kind: ParticleType, rig: OpticalSetup, rng: np.random.Generator) -> None:
        self._kind, self._rig, self._rng = kind, rig, rng
        # The median diameter's departure from the kind's, in units of its `batch_spread`.
        self.size_sigmas = float(bounded_normal(rng, 1)[0])
        # From every angle's Stokes vector to every channel's volts.
        weights = np.zeros((4, len(rig.geometry.angles_rad), len(rig.matrix)), np.float32)
        weights[:, rig.angle_of_channel, np.arange(len(rig.matrix))] = (
            rig.matrix.T * rig.volts_per_cross_section
        )
        self._weights = weights.reshape(-1, len(rig.matrix))
        self._waiting = blank_crossings(0, rig)

    def take(self, count: int) -> Crossings:
        while len(self._waiting.particles) < count:
            self._waiting += self._draw()
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        return taken

    def _draw(self) -> Crossings:
        rig, rng, hardware = self._rig, self._rng, self._rig.hardware
        population = draw_population(
            self._kind,
            _POOL_BATCH,
            rng,
            angles=len(rig.geometry.angles_rad),
            tumble_rad=hardware.tumble_rad,
            batch_factor=math.exp(self._kind.batch_spread * self.size_sigmas),
        )
        length_um = population.thickness_um(population.axis[rig.geometry.flow_axis, :, len(KNOTS) // 2])
        broadening, blur = rig.geometry.broadening(length_um), rig.geometry.broadening(population.diameter_um)
        off_centre = hardware.off_centre_radii * rng.uniform(-1, 1, _POOL_BATCH)
        illumination = np.exp(-2 * (off_centre / blur) ** 2) / (broadening * blur)
        knots = self._knots(population, rig.incident, illumination)

        particles = np.zeros(_POOL_BATCH, PARTICLE)
        for name in ("diameter_um", "index", "aspect_ratio"):
            particles[name] = getattr(population, name)
        slowness = np.exp(hardware.speed_spread * bounded_normal(rng, _POOL_BATCH))
        centre, width = _centre_and_width(knots @ rig.triggers)
        particles["width_s"] = width * rig.point_sigma_s * broadening * slowness
        particles["envelope_sigma"], particles["envelope_lead"] = 1 / width, centre / width
        return Crossings(
            particles, knots if rig.relit is None else self._knots(population, rig.relit, illumination)
        )

    def _knots(self, population: Population, incident: Array, illumination: Array) -> Array:
        stokes = scattered_stokes(self._kind, population, self._rig.geometry, incident)
        # One small product per particle: a single large one would wake BLAS threads that then spin.
        knots: Array = stokes.transpose(1, 3, 0, 2).reshape(_POOL_BATCH, len(KNOTS), -1) @ self._weights
        knots *= illumination[:, None, None]
        # Even the brightest pulse must leave the baseline without a step.
        knots[:, [0, -1]] = 0
        return knots


def _centre_and_width(strengths: Array) -> tuple[Array, Array]:
    """The centroid and six deviations of pulses with these strengths at the knots, in envelope sigmas."""
    weights = np.maximum(strengths, 1e-30).astype(float) * KNOT_SHARES
    weights /= weights.sum(axis=1, keepdims=True)
    centre = weights @ KNOTS
    return centre, FOOT_TO_FOOT_SIGMAS * np.sqrt(weights @ KNOTS**2 - centre**2)


MOST_PARTICLES_IN_BEAM = 20
LARGEST_EXTENT_WAVELENGTHS = 1500

# Arrivals are drawn for this many pulse widths at a time, with rates followed at this many points.
_SLICE_WIDTHS = 500
_RATE_POINTS = 101


class ParticleArrivals:
    """Crossings in order of time. They depend on the seed, and not on the sample rate."""

    def __init__(self, rig: OpticalSetup, scenario: Scenario, seed: int) -> None:
        self._rig, self._scenario = rig, scenario
        flowing = any(rate for _, rate in scenario.rate_per_s)
        mixed = [name for name, weight in scenario.mixture.items() if weight and flowing]
        self.names = tuple(sorted({*mixed, *scenario.added_per_s, *scenario.per_ml}))
        self._weather = Weather(scenario.site)
        self._check_limits()
        kinds = [scenario.particles[name] for name in self.names]
        self._pools = [
            ParticlePool(kind, rig, np.random.default_rng([seed, 2, zlib.crc32(name.encode())]))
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

    def rates_per_s(self, times_s: Array) -> Array:
        """Arrival rates (names, times). A faster flow brings more particles."""
        scenario = self._scenario
        mixed = value_at(scenario.rate_per_s, times_s) / (math.fsum(scenario.mixture.values()) or 1)
        rates = np.outer([scenario.mixture.get(name, 0.0) for name in self.names], mixed)
        for name, own in zip(self.names, rates, strict=True):
            if name in scenario.per_ml:
                own[:] = value_at(scenario.per_ml[name], times_s) * self._rig.ml_per_s
            elif name in scenario.variation:
                # Weather changes little within a slice.
                ends_s = times_s[[0, -1]]
                factors = self._weather.number_factor(
                    name, scenario.variation[name], scenario.days_at(ends_s)
                )
                own *= np.interp(times_s, ends_s, factors)
            if name in scenario.added_per_s:
                own += value_at(scenario.added_per_s[name], times_s)
        return rates * value_at(scenario.flow_speed, times_s)

    def next_slice(self) -> Crossings:
        scenario = self._scenario
        times_s = self._arrival_times_s()
        crossings = blank_crossings(len(times_s), self._rig)
        if not len(times_s):
            return crossings
        cumulative = self.rates_per_s(times_s).cumsum(axis=0)
        kinds = (cumulative < self._rng.random(len(times_s)) * cumulative[-1]).sum(axis=0)
        for kind in np.unique(kinds):
            rows = np.flatnonzero(kinds == kind)
            if variation := scenario.variation.get(name := self.names[kind]):
                day = float(scenario.days_at(times_s[0]))
                self._pools[kind].size_sigmas = self._weather.size_sigmas(name, variation, day)
            taken = self._pools[kind].take(len(rows))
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
        rates = self.rates_per_s((grid_s[1:] + grid_s[:-1]) / 2).sum(axis=0)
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
        all_series = (scenario.rate_per_s, *scenario.added_per_s.values())
        rate_per_s = sum(max(rate for _, rate in series) for series in all_series)
        rate_per_s += rig.ml_per_s * sum(
            max(each for _, each in series) for series in scenario.per_ml.values()
        )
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
