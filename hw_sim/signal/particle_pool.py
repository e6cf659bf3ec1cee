"""Particles of one kind, ready to cross the beam, with the light that each sends to the detectors."""

import math
from dataclasses import dataclass

import numpy as np

from hw_sim.optics.geometry import FOOT_TO_FOOT_SIGMAS, KNOT_SHARES, KNOTS
from hw_sim.optics.particles import ParticleType
from hw_sim.optics.population import Population, bounded_normal, draw_population
from hw_sim.optics.scattering import scattered_stokes
from hw_sim.optics.spheres import Array
from hw_sim.signal.optical_setup import Rig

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

_SUPPLY_BATCH = 192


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


def blank_crossings(count: int, rig: Rig) -> Crossings:
    return Crossings(np.zeros(count, PARTICLE), np.zeros((count, len(KNOTS), len(rig.matrix)), np.float32))


class Supply:
    """An endless line of particles of one kind. They are computed in batches and each is used once."""

    def __init__(self, kind: ParticleType, rig: Rig, rng: np.random.Generator) -> None:
        self._kind, self._rig, self._rng = kind, rig, rng
        self._batch_factor = math.exp(kind.batch_spread * bounded_normal(rng, 1)[0])
        # From every angle's Stokes vector to every channel's volts.
        weights = np.zeros((4, len(rig.geometry.angles_rad), len(rig.matrix)), np.float32)
        weights[:, rig.angle_of_channel, np.arange(len(rig.matrix))] = (
            rig.matrix.T * rig.volts_per_cross_section
        )
        self._weights = weights.reshape(-1, len(rig.matrix))
        self._waiting = self._draw()

    def take(self, count: int) -> Crossings:
        while len(self._waiting.particles) < count:
            self._waiting += self._draw()
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        return taken

    def _draw(self) -> Crossings:
        rig, rng, hardware = self._rig, self._rng, self._rig.hardware
        population = draw_population(
            self._kind,
            _SUPPLY_BATCH,
            rng,
            angles=len(rig.geometry.angles_rad),
            tumble_rad=hardware.tumble_rad,
            batch_factor=self._batch_factor,
        )
        length_um = population.thickness_um(population.axis[rig.geometry.flow_axis, :, len(KNOTS) // 2])
        broadening, blur = rig.geometry.broadening(length_um), rig.geometry.broadening(population.diameter_um)
        off_centre = hardware.off_centre_radii * rng.uniform(-1, 1, _SUPPLY_BATCH)
        lit = np.exp(-2 * (off_centre / blur) ** 2) / (broadening * blur)
        knots = self._knots(population, rig.incident, lit)

        particles = np.zeros(_SUPPLY_BATCH, PARTICLE)
        for name in ("diameter_um", "index", "aspect_ratio"):
            particles[name] = getattr(population, name)
        slowness = np.exp(hardware.speed_spread * bounded_normal(rng, _SUPPLY_BATCH))
        centre, width = _centre_and_width(knots @ rig.triggers)
        particles["width_s"] = width * rig.point_sigma_s * broadening * slowness
        particles["envelope_sigma"], particles["envelope_lead"] = 1 / width, centre / width
        return Crossings(particles, knots if rig.relit is None else self._knots(population, rig.relit, lit))

    def _knots(self, population: Population, incident: Array, lit: Array) -> Array:
        stokes = scattered_stokes(self._kind, population, self._rig.geometry, incident)
        # One small product per particle: a single large one would wake BLAS threads that then spin.
        knots: Array = stokes.transpose(1, 3, 0, 2).reshape(_SUPPLY_BATCH, len(KNOTS), -1) @ self._weights
        knots *= lit[:, None, None]
        # Even the brightest pulse must leave the baseline without a step.
        knots[:, [0, -1]] = 0
        return knots


def _centre_and_width(strengths: Array) -> tuple[Array, Array]:
    """The centroid and six deviations of pulses with these strengths at the knots, in envelope sigmas."""
    weights = np.maximum(strengths, 1e-30).astype(float) * KNOT_SHARES
    weights /= weights.sum(axis=1, keepdims=True)
    centre = weights @ KNOTS
    return centre, FOOT_TO_FOOT_SIGMAS * np.sqrt(weights @ KNOTS**2 - centre**2)
