"""Mueller matrices of spheres by size, index and place in the beam, averaged over the lens's cone."""

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np

from hw_sim.optics.geometry import KNOTS, REACH_SIGMAS, Geometry
from hw_sim.optics.particles import CUT_OFF_SIGMAS, Granules, ParticleType
from hw_sim.optics.spheres import Array, Coefficients, amplitudes, coated_coefficients, plain_coefficients

_SIZE_STEP = 0.05
_MOST_SIZES = 160
_MOST_INDICES = 5
# Series terms per index: large spheres, whose fringes the aperture blurs anyway, get fewer sizes.
_TERM_BUDGET = 30_000
_GRANULE_SIZES = 13
# The spread of granule diameters within one particle.
_GRANULE_SPREAD = 0.2
_WIDEST_BEAM_RADII = 5
_LARGEST_FOCUSED_SIZE = 600
_FLANK_SIGMAS = np.array([-REACH_SIGMAS, -3, -2, -1, 0, 1, 2, 3, REACH_SIGMAS])


class SphereTable:
    """Differential cross-sections in square micrometres per steradian.

    Lookups blend neighbouring entries linearly, so sizes and indices are continuous and every result, as
    a sum of physical matrices with positive weights, is physical.

    On the flank of the beam one side of a sphere is lit more than the other. Rays that leave from different
    sides differ in polarisation, so q, u and v change along the pulse of even a perfect sphere, and the more
    so the larger it is. A Gaussian light sheet is a sum of plane waves, and moving it sideways gives them
    phases that amount to an imaginary tilt: the Mie series at complex angles yields the whole course.
    """

    def __init__(self, kind: ParticleType, geometry: Geometry) -> None:
        smallest, largest = kind.extent_range_um
        low, high = (geometry.wavenumber * extent / 2 for extent in (smallest, largest))
        most = min(_MOST_SIZES, max(8, int(_TERM_BUDGET / high)))
        # Even in the logarithm, and never so far apart that a small sphere's sixth power is missed.
        wanted = math.log(high / low) * max(high / _SIZE_STEP, 50)
        self._log_diameters = np.linspace(
            math.log(smallest), math.log(largest), min(most, 1 + math.ceil(wanted))
        )
        index_reach = CUT_OFF_SIGMAS * kind.index_sd
        count = min(_MOST_INDICES, 1 + 2 * math.ceil(2 * high * index_reach))
        self._indices = kind.index + np.linspace(-index_reach, index_reach, count)

        indices, log_diameters = np.meshgrid(self._indices, self._log_diameters, indexing="ij")
        sizes = geometry.wavenumber * np.exp(log_diameters.ravel()) / 2
        relative = (indices.ravel() + 1j * kind.absorption) / geometry.medium_index
        if kind.shell is None:
            coefficients = plain_coefficients(relative, sizes)
        else:
            shell = kind.shell.complex_index / geometry.medium_index
            coefficients = coated_coefficients(relative, shell, sizes * (1 - kind.shell.radius_share), sizes)

        # Across the scattering plane, mirror symmetry leaves a pulse centred. A particle much wider than the
        # beam would give glints too brief for the knots. Both are treated as lit by a plane wave.
        fits = largest <= _WIDEST_BEAM_RADII * geometry.beam_radius_um and high <= _LARGEST_FOCUSED_SIZE
        focused = geometry.flow_in_scattering_plane and fits
        places = _FLANK_SIGMAS if focused else np.zeros(1)
        to_knots = np.stack([np.interp(KNOTS, places, unit) for unit in np.eye(len(places))], axis=1)
        along_path = to_knots @ _collected(coefficients, high, geometry, focused)
        self._elements = np.ascontiguousarray(along_path, np.float32).reshape(-1, 8)
        self._angles = len(geometry.angles_rad)

    def lookup(self, diameters_um: Array, indices: Array) -> Array:
        """Elements (8, particles, angles, knots) for diameters (particles, angles, knots)."""
        per_sphere = self._angles * len(KNOTS)
        within = np.arange(per_sphere).reshape(self._angles, -1)
        total = np.zeros((*diameters_um.shape, 8), np.float32)
        by_size = _neighbours(self._log_diameters, np.log(diameters_um))
        for index_node, index_weight in _neighbours(self._indices, indices[:, None, None]):
            for size_node, size_weight in by_size:
                rows = (index_node * len(self._log_diameters) + size_node) * per_sphere + within
                total += self._elements.take(rows, axis=0) * (index_weight * size_weight)[..., None]
        return np.ascontiguousarray(np.moveaxis(total, -1, 0))


sphere_table = lru_cache(maxsize=32)(SphereTable)


def blended_elements(index: complex, medians_um: Array, spread: float, geometry: Geometry) -> Array:
    """Mean elements (medians, angles, 8) of plain spheres of log-normal size, given their relative index."""
    reach = 4 * spread
    low, high = math.log(medians_um.min()) - reach, math.log(medians_um.max()) + reach
    log_diameters = np.linspace(low, high, math.ceil(4 * (high - low) / spread))
    sizes = geometry.wavenumber * np.exp(log_diameters) / 2
    coefficients = plain_coefficients(np.full(len(sizes), index), sizes)
    elements = _collected(coefficients, sizes[-1], geometry, focused=False)[:, :, 0]
    weights = np.exp(-(((log_diameters - np.log(medians_um)[:, None]) / spread) ** 2) / 2)
    return np.tensordot(weights / weights.sum(axis=1, keepdims=True), elements, 1)


class GranuleTable:
    """What the granules in a cubic micrometre of their material scatter, by their median diameter."""

    def __init__(self, granules: Granules, host_index: float, geometry: Geometry) -> None:
        deviations = np.linspace(-CUT_OFF_SIGMAS, CUT_OFF_SIGMAS, _GRANULE_SIZES if granules.spread else 1)
        self._log_diameters = math.log(granules.diameter_um) + granules.spread * deviations
        medians_um = np.exp(self._log_diameters)
        each = blended_elements(granules.complex_index / host_index, medians_um, _GRANULE_SPREAD, geometry)
        mean_volume_um3 = math.pi / 6 * medians_um**3 * math.exp(4.5 * _GRANULE_SPREAD**2)
        self._elements = (each / mean_volume_um3[:, None, None]).T.astype(np.float32)

    def lookup(self, diameters_um: Array) -> Array:
        """Elements (8, particles, angles) for one diameter per particle."""
        nodes = _neighbours(self._log_diameters, np.log(diameters_um))
        blended = sum(self._elements[:, :, node] * weight for node, weight in nodes)
        return np.swapaxes(blended, 1, 2)


granule_table = lru_cache(maxsize=32)(GranuleTable)


def _collected(coefficients: Coefficients, largest_size: float, geometry: Geometry, focused: bool) -> Array:
    """Cross-sections (spheres, angles, places, 8): at `_FLANK_SIGMAS` if focused, else in a plane wave."""
    divergence = 1 / (geometry.wavenumber * geometry.beam_radius_um)
    tilts = 1j * divergence * _FLANK_SIGMAS if focused else np.zeros(1)
    per_angle = []
    # These products are small: on a busy machine, BLAS threads waiting for each other take ten times as long.
    with _thread_pools().limit(limits=1, user_api="blas"):
        for angle_rad in geometry.angles_rad:
            aperture = Aperture(angle_rad, geometry.aperture_rad, largest_size)
            angles_rad = (aperture.angles_rad + tilts[:, None]).ravel()
            s1, s2 = amplitudes(coefficients, angles_rad, math.sqrt(2) * divergence if focused else 0.0)
            shape = (len(s1), len(tilts), -1)
            per_angle.append(aperture.average(s1.reshape(shape), s2.reshape(shape)))
    return np.asarray(np.stack(per_angle, axis=1) / geometry.wavenumber**2)


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _neighbours(nodes: Array, values: Array) -> list[tuple[Array, Array]]:
    """The evenly spaced nodes on either side of each value, with their weights."""
    if len(nodes) == 1:
        return [(np.zeros(values.shape, np.intp), np.ones(values.shape, np.float32))]
    position = np.clip((values - float(nodes[0])) / float(nodes[1] - nodes[0]), 0, len(nodes) - 1)
    below = np.minimum(position.astype(np.intp), len(nodes) - 2)
    share = (position - below).astype(np.float32)
    return [(below, 1 - share), (below + 1, share)]


# The cone is symmetric about the scattering plane, so only the two 2 x 2 blocks on the diagonal remain.
ROWS = (0, 0, 1, 1, 2, 2, 3, 3)
COLUMNS = (0, 1, 0, 1, 2, 3, 2, 3)

_AZIMUTHS = 16
_RINGS_PER_FRINGE = 2
_MOST_RINGS = 600

# Where a sphere's S11, S12, S33 and S34 stand in its Mueller matrix.
_PLACES = np.zeros((4, 4, 4))
_PLACES[0, 0, 0] = _PLACES[0, 1, 1] = _PLACES[1, 0, 1] = _PLACES[1, 1, 0] = 1
_PLACES[2, 2, 2] = _PLACES[2, 3, 3] = _PLACES[3, 2, 3] = 1
_PLACES[3, 3, 2] = -1


class Aperture:
    """A cone around one scattering angle, in rings fine enough for the fringes of the largest sphere."""

    def __init__(self, angle_rad: float, half_angle_rad: float, largest_size: float) -> None:
        low, high = max(angle_rad - half_angle_rad, 0.0), min(angle_rad + half_angle_rad, math.pi)
        rings = min(_MOST_RINGS, 12 + math.ceil(_RINGS_PER_FRINGE * largest_size * (high - low) / math.pi))
        self.angles_rad = low + (high - low) * (np.arange(rings) + 0.5) / rings
        polar = self.angles_rad[:, None]
        edge = math.cos(half_angle_rad) - np.cos(polar) * math.cos(angle_rad)
        half_arc = np.arccos(np.clip(edge / np.maximum(np.sin(polar) * math.sin(angle_rad), 1e-12), -1, 1))
        azimuth = half_arc * ((2 * np.arange(_AZIMUTHS) + 1) / _AZIMUTHS - 1)
        solid_angle = (np.sin(polar) * half_arc)[:, 0]

        # Each ray has its own scattering plane. The lens turns its polarisation along with the ray, which
        # leaves that plane at this angle to the analysers (the spherical excess of ray, axis and beam).
        twist = 2 * np.arctan2(
            np.sin(azimuth / 2) * np.cos((polar + angle_rad) / 2),
            np.cos(azimuth / 2) * np.cos((polar - angle_rad) / 2),
        )
        turned = _rotation(-twist)[:, :, None] @ _PLACES @ _rotation(azimuth)[:, :, None]
        weights = turned.mean(axis=1) * (solid_angle / solid_angle.sum())[:, None, None, None]
        self._weights = weights[:, :, ROWS, COLUMNS]

    def average(self, s1: Array, s2: Array) -> Array:
        """From amplitudes (..., rings) to the Mueller elements (..., 8) at `ROWS` and `COLUMNS`."""
        across, within = s1.real**2 + s1.imag**2, s2.real**2 + s2.imag**2
        product = s2 * s1.conj()
        elements = np.stack([(within + across) / 2, (within - across) / 2, product.real, product.imag], -1)
        return np.tensordot(elements, self._weights, 2)


def _rotation(angles_rad: Array) -> Array:
    """Mueller matrices that restate light in axes turned by these angles."""
    matrices = np.zeros((*angles_rad.shape, 4, 4))
    matrices[..., 0, 0] = matrices[..., 3, 3] = 1
    matrices[..., 1, 1] = matrices[..., 2, 2] = np.cos(2 * angles_rad)
    matrices[..., 1, 2] = np.sin(2 * angles_rad)
    matrices[..., 2, 1] = -matrices[..., 1, 2]
    return matrices
