import dataclasses
import math

import miepython
import numpy as np
import pytest

from edge.contracts.optics import stokes_vector
from hw_sim.optics.geometry import KNOTS, Geometry
from hw_sim.optics.particles import ParticleType, draw_population
from hw_sim.optics.scattering import scattered_stokes
from hw_sim.testing import Simulation

CENTRE = len(KNOTS) // 2
DIAGONAL = np.array(stokes_vector(45))
PAULI = np.array([[[1, 0], [0, 1]], [[1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]]])
BUILT_IN = [
    pytest.param(kind, blank.rig.geometry, id=name)
    for blank in (Simulation(name, rate_per_s=0) for name in ("seawater", "aerosol-17"))
    for name, kind in blank.scenario.particles.items()
]


def mueller_matrices(kind, population, geometry):
    """The matrices (particles, angles, knots, 4, 4) behind `scattered_stokes`."""
    columns = [scattered_stokes(kind, population, geometry, unit) for unit in np.eye(4)]
    return np.moveaxis(np.stack(columns, axis=-1), 0, -2)


def pinhole(angle_deg=120, **changes):
    return dataclasses.replace(Geometry(0.52, 1.34, (math.radians(angle_deg),), 1e-4, 12, False), **changes)


def draw(kind, geometry, count=40, tumble_rad=0.5):
    rng = np.random.default_rng(0)
    return draw_population(kind, count, rng, angles=len(geometry.angles_rad), tumble_rad=tumble_rad)


def scatter(kind, geometry, incident=DIAGONAL, **options):
    population = draw(kind, geometry, **options)
    return population, scattered_stokes(kind, population, geometry, incident)[:, :, 0]


def mie_amplitudes(index, diameter_um, geometry, angles_rad):
    size = geometry.wavenumber * diameter_um / 2
    s1, s2 = miepython.S1_S2(index / geometry.medium_index, size, np.cos(angles_rad), norm="wiscombe")
    return s1 / geometry.wavenumber, s2 / geometry.wavenumber


def linear_stokes(s1, s2):
    """I, Q and U for light incident at 45 degrees."""
    return np.array([abs(s2) ** 2 + abs(s1) ** 2, abs(s2) ** 2 - abs(s1) ** 2, 2 * (s2 * s1.conj()).real]) / 2


@pytest.mark.parametrize(("kind", "geometry"), BUILT_IN)
def test_every_mueller_matrix_is_physical(kind, geometry):
    matrices = mueller_matrices(kind, draw(kind, geometry), geometry).reshape(-1, 4, 4).astype(float)
    assert (matrices[:, 0, 0] > 0).all()
    # Cloude's test: the coherency matrix has no negative eigenvalue.
    basis = np.array([[np.kron(row, column.conj()) for column in PAULI] for row in PAULI])
    coherency = np.tensordot(matrices / matrices[:, :1, :1], basis, 2) / 4
    assert np.linalg.eigvalsh(coherency).min() > -1e-5


@pytest.mark.parametrize(
    "nearly_nothing",
    [
        {},
        {"aspect_ratio": 1.0001},
        {"birefringence": 1e-5},
        {"depolarisation": 1e-4},
        {"shell": {"index": 1.45, "radius_share": 1e-5}},
        {"granules": {"index": 1.45, "diameter_um": 0.2, "volume_share": 1e-6}},
    ],
)
def test_each_approximation_becomes_mie_in_its_limit(nearly_nothing):
    kind, geometry = ParticleType(diameter_um=2, diameter_spread=0.03, index=1.6, **nearly_nothing), pinhole()
    population, stokes = scatter(kind, geometry)
    for diameter_um, found in zip(population.diameter_um, stokes[:3, :, CENTRE].T, strict=True):
        expected = linear_stokes(*mie_amplitudes(1.6, float(diameter_um), geometry, geometry.angles_rad[0]))
        np.testing.assert_allclose(found, expected.ravel(), atol=0.02 * expected.ravel()[0])


def test_the_course_through_a_focused_beam_equals_a_sum_of_plane_waves():
    geometry = pinhole(flow_in_scattering_plane=True)
    _, stokes = scatter(ParticleType(diameter_um=10, index=1.6), geometry, count=1)
    k, radius = geometry.wavenumber, geometry.beam_radius_um
    tilts = np.linspace(-9, 9, 181) / (k * radius)
    spectrum = np.exp(-((k * radius * tilts / 2) ** 2))
    s1, s2 = mie_amplitudes(1.6, 10, geometry, geometry.angles_rad[0] - tilts)
    for sigmas in (-2, -1, 0, 1, 2):
        waves = spectrum / spectrum.sum() * np.exp(1j * k * tilts * sigmas * radius / 2)
        expected = linear_stokes(s1 @ waves, s2 @ waves)
        found = stokes[:3, 0, list(KNOTS).index(sigmas)] * math.exp(-(sigmas**2) / 2)
        np.testing.assert_allclose(found, expected, atol=1e-3 * expected[0])
    assert np.ptp(stokes[1, 0, 5:14] / stokes[0, 0, 5:14]) > 0.1


@pytest.mark.parametrize("aspect_ratio", [0.4, 2.5])
def test_a_faint_spheroid_follows_rayleigh_gans_theory(aspect_ratio):
    kind, geometry = ParticleType(diameter_um=0.3, index=1.341, aspect_ratio=aspect_ratio), pinhole(60)
    population, stokes = scatter(kind, geometry, np.array(stokes_vector(90)), count=10)
    k, angle = geometry.wavenumber, geometry.angles_rad[0]
    transfer = k * np.array([math.sin(angle), 0, math.cos(angle) - 1])
    grid = np.stack(np.meshgrid(*[np.linspace(-0.3, 0.3, 61)] * 3), axis=-1).reshape(-1, 3)
    across_um = 0.15 / aspect_ratio ** (1 / 3)
    for axis, found in zip(population.axis[:, :, CENTRE].T, stokes[0, :, CENTRE], strict=True):
        inside = (grid**2).sum(axis=1) + (grid @ axis) ** 2 * (aspect_ratio**-2 - 1) < across_um**2
        form = np.cos(grid[inside] @ transfer).mean() * math.pi / 6 * 0.3**3
        assert found == pytest.approx((k**2 * (1.341 / 1.34 - 1) / (2 * math.pi) * form) ** 2, rel=0.05)


def test_a_tiny_rod_polarises_forward_light_like_an_electrostatic_dipole():
    kind, geometry = ParticleType(diameter_um=0.01, index=2.0, aspect_ratio=2), pinhole(1)
    population, stokes = scatter(kind, geometry)
    contrast, factor = (2.0 / 1.34) ** 2 - 1, 0.1736
    along, across = 1 / (1 + contrast * factor), 1 / (1 + contrast * (1 - factor) / 2)
    axis, field = population.axis[:, :, CENTRE], np.array([[1], [1], [0]])
    dipole = across * field + (along - across) * axis * (axis * field).sum(axis=0)
    expected, found = linear_stokes(dipole[1], dipole[0]), stokes[:3, :, CENTRE]
    assert np.ptp(expected[1] / expected[0]) > 0.3
    np.testing.assert_allclose(found[1] / found[0], expected[1] / expected[0], atol=0.03)


def test_polarisation_changes_along_the_pulse_only_for_what_tumbles():
    def swing(tumble_rad, **shape):
        _, stokes = scatter(ParticleType(diameter_um=2, index=1.5, **shape), pinhole(), tumble_rad=tumble_rad)
        return np.median(np.ptp(stokes[1:] / stokes[0], axis=-1), axis=1)

    assert (swing(0.5, aspect_ratio=1.5) > 0.1).all()
    assert (swing(0.0, aspect_ratio=1.5, depolarisation=0.3) < 1e-4).all()
    assert (swing(0.5) < 1e-4).all()


def test_depolarisation_lowers_the_degree_of_polarisation_and_keeps_the_light():
    smooth = ParticleType(diameter_um=8, index=1.5)
    rough = ParticleType(diameter_um=8, index=1.5, depolarisation=0.5, depolarisation_spread=0)
    geometry = pinhole(aperture_rad=0.15)
    before, after = (scatter(kind, geometry, count=400)[1].mean(axis=(1, 2)) for kind in (smooth, rough))
    kept = 1 - 0.5 * math.sin(math.radians(60))
    np.testing.assert_allclose(after, before * [1, kept, kept, kept], atol=0.01 * before[0])


def test_granules_add_the_light_of_so_many_small_spheres():
    granules = {"index": 1.5, "diameter_um": 0.01, "volume_share": 0.1, "spread": 0}
    geometry = pinhole(aperture_rad=0.1)
    _, stokes = scatter(ParticleType(diameter_um=5, index=1.34, granules=granules), geometry, count=400)
    one = linear_stokes(*mie_amplitudes(1.5, 0.01, geometry, geometry.angles_rad[0])).ravel()[0]
    # Rayleigh scattering per volume goes as the third power of diameter, over a log-normal of spread 0.2.
    expected = one * 0.1 * (5 / 0.01) ** 3 * math.exp((36 - 9) * 0.2**2 / 2)
    assert stokes[0].mean() == pytest.approx(expected, rel=0.05)
