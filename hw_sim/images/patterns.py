"""Two-dimensional angular scattering (TAOS) of five kinds of particle, as seen through an ellipsoidal mirror.

The beam is circularly polarised. Spheres follow Mie theory. Other bodies use the WKB approximation: each
element of the volume scatters the incident wave, delayed and absorbed by what lies before it. That gives
islands of the right size and symmetry, but omits internal reflection: a glassy body is 5 to 10 times too dim.
The camera is given a particle's light and never its kind, so nothing but that light can mark a class.
"""

import csv
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from threadpoolctl import threadpool_limits

from edge.contracts.errors import PolarpulseError
from edge.contracts.sidecar import Sidecar, write_sidecar
from hw_sim.optics.spheres import amplitudes, plain_coefficients

Array = NDArray[Any]

WAVELENGTH_UM = 0.532
POLAR_RANGE_RAD = (math.radians(75), math.radians(135))
VOXEL_UM = 0.07

_WAVENUMBER = 2 * math.pi / WAVELENGTH_UM
_POLAR_RAD = np.linspace(*POLAR_RANGE_RAD, 49)
_AZIMUTHS_RAD = np.linspace(0, 2 * math.pi, 160, endpoint=False)
_MOST_VOXELS = 96
_BUMPS = 12
_MONOMER_RADIUS_UM, _FRACTAL_DIMENSION = 0.02, 1.8

SIDE_PX = 128
DEFECTS = ("empty", "saturated", "torn")
DEFECTIVE_SHARE = 0.04

# The widest angle falls on the inner edge of this ring.
_INNER_PX, _OUTER_PX = 14, 61
# Particles cross the beam at different places, which moves the pattern, blurs it and changes its brightness.
_SHIFT_PX, _BLUR_PX, _LOG_EXPOSURE_SD = 0.8, (0.5, 0.9), 0.5
# Counts in a pixel for 1 µm² per steradian.
_COUNTS_PER_UM2 = 30_000
_COUNTS_PER_PHOTON, _READ_NOISE_COUNTS, _OFFSET_COUNTS, _STRAY_COUNTS = 2, 3, 100, 6
_FULL_SCALE = 65_535
_HOT_PIXELS = 2


def droplet(rng: np.random.Generator) -> Array:
    """Dioctyl phthalate."""
    return sphere_light(rng.uniform(4, 8), 1.485)


def latex(rng: np.random.Generator) -> Array:
    return sphere_light(rng.normal(2.8, 0.08), 1.595)


def spore(rng: np.random.Generator) -> Array:
    """Bacillus subtilis: a prolate body with a slightly wrinkled coat."""
    width_um, aspect = 0.7 * rng.lognormal(0, 0.1), 1.8 * rng.lognormal(0, 0.12)
    semi_axes_um = np.array([1, 1, aspect]) * width_um / 2
    return body_light(grain(semi_axes_um, rng.uniform(0.01, 0.04), rng), rng.normal(1.52, 0.015))


def dust(rng: np.random.Generator) -> Array:
    """Irregular mineral grains, of which the smaller are the size of a spore."""
    diameter_um = np.clip(1.5 * rng.lognormal(0, 0.45), 0.6, 3.5)
    stretch = rng.uniform(1, 2, 3)
    semi_axes_um = stretch / np.cbrt(stretch.prod()) * diameter_um / 2
    index = complex(rng.uniform(1.48, 1.6), rng.uniform(0, 0.01))
    return body_light(grain(semi_axes_um, rng.uniform(0.08, 0.2), rng), index)


def soot(rng: np.random.Generator) -> Array:
    """A fractal of 256 to 4096 monomers, made by joining clusters in pairs."""
    clusters = np.zeros((2 ** rng.integers(8, 13), 1, 3))
    gyration_um = _MONOMER_RADIUS_UM
    while len(clusters) > 1:
        grown_um = gyration_um * 2 ** (1 / _FRACTAL_DIMENSION)
        apart = _directions(len(clusters) // 2, rng)[:, None] * math.sqrt(grown_um**2 - gyration_um**2)
        clusters = np.concatenate([clusters[::2] + apart, clusters[1::2] - apart], axis=1)
        gyration_um = grown_um
    voxels = min(2 * math.ceil(np.abs(clusters).max() / VOXEL_UM), _MOST_VOXELS)
    edges_um = (np.arange(voxels + 1) - voxels / 2) * VOXEL_UM
    monomers = np.histogramdd(clusters[0], [edges_um] * 3)[0]
    return body_light(monomers * (4 / 3 * math.pi * (_MONOMER_RADIUS_UM / VOXEL_UM) ** 3), 1.75 + 0.63j)


# Each draws a particle, and gives µm² per steradian by polar angle and azimuth, in equal steps.
KINDS: dict[str, Callable[[np.random.Generator], Array]] = {
    kind.__name__: kind for kind in (droplet, latex, spore, soot, dust)
}


def sphere_light(diameter_um: float, index: complex) -> Array:
    coefficients = plain_coefficients(np.array([index]), np.array([_WAVENUMBER * diameter_um / 2]))
    across, along = amplitudes(coefficients, np.linspace(*POLAR_RANGE_RAD, 241))
    return np.asarray((np.abs(across) ** 2 + np.abs(along) ** 2).T / (2 * _WAVENUMBER**2))


def grain(semi_axes_um: Array, roughness: float, rng: np.random.Generator) -> Array:
    """How full each voxel is of a randomly turned ellipsoid whose log radius varies by `roughness`."""
    voxels = min(2 * math.ceil(semi_axes_um.max() * (1 + 2.5 * roughness) / VOXEL_UM) + 2, _MOST_VOXELS)
    positions_um = np.stack(np.meshgrid(*[_centres_um(voxels)] * 3, indexing="ij")).reshape(3, -1)
    turn = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    scaled = (turn / semi_axes_um).T.astype(np.float32) @ positions_um
    radius = np.linalg.norm(scaled, axis=0)
    waves = (_directions(_BUMPS, rng) * rng.uniform(2, 6, (_BUMPS, 1))).astype(np.float32)
    phases = rng.uniform(0, 2 * math.pi, (_BUMPS, 1)).astype(np.float32)
    bumps = np.cos(waves @ (scaled / radius) + phases).sum(axis=0) * math.sqrt(2 / _BUMPS)
    depth_um = (np.exp(roughness * bumps) / radius - 1) * np.linalg.norm(positions_um, axis=0)
    # An edge that is one voxel soft keeps the grid's steps out of the pattern.
    return np.asarray(np.clip(0.5 + depth_um / VOXEL_UM, 0, 1).reshape((voxels,) * 3))


def body_light(filled: Array, index: complex) -> Array:
    """`filled` is a cube of voxels, with the beam along its first axis."""
    voxels, filled = len(filled), filled.astype(np.float32)
    path_um = (filled.cumsum(axis=0) - filled / 2) * VOXEL_UM
    inside = filled > 0
    sources = np.zeros(filled.shape, np.complex64)
    sources[inside] = filled[inside] * np.exp(1j * _WAVENUMBER * (index - 1) * path_um[inside])
    first = (_MOST_VOXELS - voxels) // 2
    along, across, up = (phases[..., first : first + voxels] for phases in _phases())
    planes = (along @ sources.reshape(voxels, -1)).reshape(-1, voxels, voxels)
    field = ((across @ planes) * up).sum(axis=2)
    strength = 3 * _WAVENUMBER**2 * VOXEL_UM**3 / (4 * math.pi) * abs((index**2 - 1) / (index**2 + 2))
    return np.asarray(np.abs(strength * field) ** 2 * (1 + np.cos(_POLAR_RAD[:, None]) ** 2) / 2)


@cache
def _phases() -> list[Array]:
    """exp(i q·r) for each direction, as one factor for each axis of the cube."""
    sines = np.sin(_POLAR_RAD)[:, None]
    transfers = 1 - np.cos(_POLAR_RAD), -sines * np.cos(_AZIMUTHS_RAD), -sines * np.sin(_AZIMUTHS_RAD)
    path = _WAVENUMBER * _centres_um(_MOST_VOXELS)
    return [np.exp(1j * transfer[..., None] * path).astype(np.complex64) for transfer in transfers]


def _centres_um(voxels: int) -> Array:
    return np.asarray((np.arange(voxels) - (voxels - 1) / 2) * VOXEL_UM, np.float32)


def _directions(count: int, rng: np.random.Generator) -> Array:
    vectors = rng.normal(size=(count, 3))
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def photograph(light: Array, rng: np.random.Generator, defect: str = "") -> NDArray[np.uint16]:
    counts = _COUNTS_PER_UM2 * rng.lognormal(0, _LOG_EXPOSURE_SD) * _projected(light, rng)
    if defect == "empty":
        counts *= 0
    elif defect == "saturated":
        counts *= rng.uniform(1, 4) * _FULL_SCALE / counts.mean()
    counts += _STRAY_COUNTS * rng.lognormal(0, 0.3) * _projected(np.ones((2, 1)), rng)
    counts = _COUNTS_PER_PHOTON * rng.poisson(counts / _COUNTS_PER_PHOTON).astype(float)
    counts += rng.normal(_OFFSET_COUNTS, _READ_NOISE_COUNTS, counts.shape)
    counts.flat[rng.integers(counts.size, size=_HOT_PIXELS)] += rng.exponential(500, _HOT_PIXELS)
    if defect == "torn":
        counts[rng.integers(SIDE_PX // 4, 3 * SIDE_PX // 4) :] = 0
    return np.asarray(np.clip(np.rint(counts), 0, _FULL_SCALE), np.uint16)


def _projected(light: Array, rng: np.random.Generator) -> Array:
    pixels = np.arange(SIDE_PX) - (SIDE_PX - 1) / 2
    y, x = pixels[:, None] + rng.normal(0, _SHIFT_PX), pixels + rng.normal(0, _SHIFT_PX)
    inwards = (_OUTER_PX - np.hypot(x, y)) / (_OUTER_PX - _INNER_PX)
    rows, columns = light.shape
    row, down = np.divmod(np.clip(inwards, 0, 1 - 1e-9) * (rows - 1), 1)
    column, right = np.divmod(np.arctan2(y, x) / (2 * math.pi) * columns, 1)
    sharp = sum(
        light[row.astype(int) + i, (column.astype(int) + j) % columns] * row_share * column_share
        for i, row_share in enumerate((1 - down, down))
        for j, column_share in enumerate((1 - right, right))
    )
    blur = np.exp(-0.5 * ((pixels[:, None] - pixels) / rng.uniform(*_BLUR_PX)) ** 2)
    blur = np.where(blur > 1e-6, blur, 0) / blur[SIDE_PX // 2].sum()
    return np.asarray(blur @ (sharp * ((inwards >= 0) & (inwards <= 1))) @ blur)


def simulate_patterns(kind: str, count: int, seed: int) -> Iterator[tuple[NDArray[np.uint16], str]]:
    """Frames, each with its defect or an empty string."""
    for number in range(count):
        rng = np.random.default_rng([seed, list(KINDS).index(kind), number])
        defect = str(rng.choice(DEFECTS)) if rng.random() < DEFECTIVE_SHARE else ""
        yield photograph(KINDS[kind](rng), rng, defect), defect


def write_patterns(
    folder: Path,
    kinds: Sequence[str],
    per_class: int,
    seed: int = 0,
    advance: Callable[[float], None] = lambda _frames: None,
) -> int:
    """Write a folder per kind, and truth.csv. Returns how many frames are defective."""
    for kind in kinds:
        if kind not in KINDS:
            raise PolarpulseError(f"'{kind}' is not a kind of particle; choose from {', '.join(KINDS)}")
    if folder.exists() and any(folder.iterdir()):
        raise PolarpulseError(f"{folder}: is not empty; give a new folder, so that no old pattern mixes in")
    truth = []
    # The matrices are too small for threads to help.
    with threadpool_limits(1):
        for kind in kinds:
            write_sidecar(folder / kind / "patterns", Sidecar(origin="simulated"))
            for number, (frame, defect) in enumerate(simulate_patterns(kind, per_class, seed)):
                name = f"{kind}/{number:05}.png"
                Image.fromarray(frame).save(folder / name, compress_level=1)
                truth.append((name, kind, defect))
                advance(1)
    with (folder / "truth.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", "class", "defect"), *truth])
    return sum(bool(defect) for _, _, defect in truth)
