"""Defocused particles as a camera sees them: rings and discs, with known centres and diameters.

The model describes appearance and propagates no waves. A ring's diameter is that of its ridge, and a disc's
is where its edge is half as bright, before any rim is added, which makes it look slightly wider.
Pixel centres lie on whole numbers, with x along a row.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically

Shape = Literal["rings", "discs", "mixed"]
Circles = NDArray[np.float64]  # A row of x, y and diameter, in pixels, for each particle.

DIAMETERS_PX = (3.0, 64.0)
_READ_NOISE_COUNTS = 6.0
_DARK_COUNTS = 200.0

TRUTH_FILE = "truth.csv"
STACK_FILE = "stack.csv"
STACK_DEPTHS_UM = (10.0, 70.0)
# Where particles move each frame, in px, px and um. The first grows with depth, as in a sheared gap.
_SHEAR_PX_PER_UM, _DRIFT_PX, _SINKING_UM = 0.05, 0.5, 0.2


@dataclass(frozen=True)
class RenderParams:
    """What one optical set-up does to every particle. Brightness is in units of the read noise."""

    rim: float  # 0 is a plain disc and 1 an empty ring.
    edge_px: float
    edge_growth: float  # Added to the edge's width for each pixel of diameter.
    dome: float  # How much brighter a disc's middle is than its edge.
    fringes: float
    halo: float  # Light that aberrations throw outside the edge.
    lopsided: float  # Variation of brightness around the circumference.
    ellipticity: float
    brightness: float  # Of the largest particle image.
    dimming: float  # Brightness falls with this power of the diameter; 2 conserves light.
    spread: float  # Of log brightness, between particles.
    shot_noise: float  # Variance for each unit of brightness.
    uneven: float
    reflections: int
    hot_pixels: int
    full_well: float  # Where the sensor saturates.
    grain: float  # Share of each pixel's noise that a colour mosaic or an intensifier passes to the next.
    core: float  # A bright spot in the middle, from diffraction or spherical aberration.
    inner_rings: float  # Fainter rings inside the outline, from the same causes.
    stripes: float  # Contrast of the straight fringes that a droplet makes in laser light.
    black: float  # Where the camera clips the dark end.


@dataclass(frozen=True)
class DefocusFrame:
    pixels: NDArray[np.uint16]
    circles: Circles  # Those whose centre is in the frame.
    particle: NDArray[np.intp]  # Which particle each circle shows.


def random_params(rng: np.random.Generator, shape: Shape = "mixed") -> RenderParams:
    rings = shape == "rings" or (shape == "mixed" and rng.random() < 0.5)
    return RenderParams(
        rim=min(rng.uniform(0.55, 1.3), 1) if rings else max(rng.uniform(-0.2, 0.4), 0),
        edge_px=0.55 + 0.85 * rng.random() + 1.2 * rng.random() ** 6,
        edge_growth=rng.uniform(0, 0.03 if rng.random() < 0.85 else 0.1),
        dome=rng.uniform(-0.25, 0.7),
        fringes=rng.uniform(0, 0.15),
        halo=max(rng.uniform(-0.1, 0.1), 0),
        lopsided=rng.uniform(0, 0.5 if rings else 0.25),
        ellipticity=rng.uniform(0, 0.04),
        brightness=2.5 * 80 ** (rng.random() ** 1.6),
        dimming=rng.uniform(0, 2),
        spread=rng.uniform(0.1, 0.6),
        shot_noise=_log_uniform(rng, 0.01, 0.6),
        uneven=rng.random() ** 2,
        reflections=int(rng.integers(1, 5)) if rng.random() < 0.4 else 0,
        hot_pixels=int(rng.integers(1, 12)) if rng.random() < 0.3 else 0,
        full_well=_log_uniform(rng, 100, 500) if rng.random() < 0.15 else 10_000,
        grain=rng.uniform(0.1, 0.5) if rng.random() < 0.15 else 0,
        core=rng.uniform(0.1, 1.2) if rng.random() < 0.1 else 0,
        inner_rings=rng.uniform(0.1, 0.5) if rng.random() < 0.12 else 0,
        stripes=rng.uniform(0.2, 0.9) if not rings and rng.random() < 0.08 else 0,
        black=rng.uniform(-1, 1) if rng.random() < 0.1 else -30,
    )


def scattered(
    frames: int,
    seed: int,
    size: int = 256,
    diameters_px: tuple[float, float] = DIAMETERS_PX,
    shape: Shape = "mixed",
    particles: int | None = None,
) -> Iterator[DefocusFrame]:
    """Unrelated images of particles at random. Each has its own optics, and some part of the diameters."""
    rng = np.random.default_rng(seed)
    return (_scattered_frame(rng, size, diameters_px, shape, particles) for _ in range(frames))


def _scattered_frame(
    rng: np.random.Generator,
    size: int,
    diameters_px: tuple[float, float],
    shape: Shape,
    particles: int | None,
) -> DefocusFrame:
    smallest, largest = diameters_px
    high = smallest * (largest / smallest) ** np.sqrt(rng.random())
    low = max(smallest, high * rng.uniform(0.1, 1))
    # Particles just outside the frame still show in it.
    span = size + high
    if particles is None:
        particles = rng.poisson(rng.uniform(0.02, 0.5) * size**2 / (0.2 * (low + high) ** 2 + 200))
    count = round(particles * (span / size) ** 2)
    circles = np.column_stack([rng.uniform(0, span, (count, 2)) - high / 2, rng.uniform(low, high, count)])
    # Chance alone seldom gives the close pairs that are hardest to tell apart.
    pairs = count // 8
    offset = circles[:pairs, 2] * rng.uniform(0.15, 1, pairs) + 2
    angle = rng.uniform(0, 2 * np.pi, pairs)
    circles[:pairs, :2] = circles[count - pairs :, :2] + (offset * [np.cos(angle), np.sin(angle)]).T
    params = random_params(rng, shape)
    return render(circles, rng.normal(size=count), params, size, high, rng)


def stack_depths_um(frames: int) -> NDArray[np.float64]:
    return np.linspace(*STACK_DEPTHS_UM, frames)


def stack(frames: int, seed: int, size: int, shape: Shape, particles: int) -> Iterator[DefocusFrame]:
    """Particles fixed on a plate, which a stage moves through the depths."""
    steps = stack_depths_um(frames)[:, None, None] * np.array([0, 0, 1.0])
    return _moving_frames(np.random.default_rng(seed), np.zeros(particles), steps, size, shape)


def flow(frames: int, seed: int, size: int, shape: Shape, particles: int) -> Iterator[DefocusFrame]:
    rng = np.random.default_rng(seed)
    z_um = rng.uniform(20, 60, particles)
    velocity = np.column_stack(np.broadcast_arrays(_SHEAR_PX_PER_UM * z_um, _DRIFT_PX, _SINKING_UM))
    return _moving_frames(rng, z_um, np.arange(frames)[:, None, None] * velocity, size, shape)


def _diameter_at(z_um: NDArray[np.float64]) -> NDArray[np.float64]:
    """The lens of the stack and the flow: 4 px in focus, and 0.5 px more for each micrometre far from it."""
    return np.hypot(4.0, 0.5 * z_um)


def _moving_frames(
    rng: np.random.Generator, z_um: NDArray[np.float64], steps: NDArray[np.float64], size: int, shape: Shape
) -> Iterator[DefocusFrame]:
    """Particles that start at depths `z_um` and are displaced by `steps`: (frames, particles, 3), in px, px
    and um. The optics never change, so that a stack calibrates a flow."""
    optics = random_params(np.random.default_rng(0), shape)
    params = replace(optics, brightness=15.0, dimming=1.0, reflections=0, core=0, inner_rings=0, stripes=0)
    start, gains = rng.uniform(0, size, (len(z_um), 2)), rng.normal(size=len(z_um))
    for step in steps:
        circles = np.column_stack([start + step[:, :2], _diameter_at(z_um + step[:, 2])])
        yield render(circles, gains, params, size, 32.0, rng)


def render(
    circles: Circles,
    gains: NDArray[np.float64],
    params: RenderParams,
    size: int,
    largest_px: float,
    rng: np.random.Generator,
) -> DefocusFrame:
    """`gains` are the particles' log brightness, in units of `params.spread`."""
    light = np.zeros((size, size), np.float32)
    peaks = params.brightness * np.exp(params.spread * gains) * (largest_px / circles[:, 2]) ** params.dimming
    # A small image has fewer pixels in which to be seen.
    peaks = np.clip(peaks, 1.5 + 16 / circles[:, 2], 4000)
    for circle, peak in zip(circles.tolist(), peaks.tolist(), strict=True):
        _add_particle(light, circle, peak, params, rng)
    field = _smooth_field(size, rng)
    light *= 1 - 0.5 * params.uneven * field
    light += params.uneven * min(3 * params.brightness, 60) * (1 - field)
    for _ in range(params.reflections):
        light += params.brightness * _log_uniform(rng, 0.5, 5) * _reflection(size, rng)
    light += np.sqrt(1 + params.shot_noise * light) * _noise(size, params.grain, rng)
    light.flat[rng.integers(light.size, size=params.hot_pixels)] += 8 * 50 ** rng.random(params.hot_pixels)
    pixels = np.rint(_DARK_COUNTS + _READ_NOISE_COUNTS * light.clip(params.black, params.full_well))
    inside = np.flatnonzero((np.abs(circles[:, :2] - (size - 1) / 2) <= size / 2).all(axis=1))
    return DefocusFrame(pixels.astype(np.uint16), circles[inside], inside)


def _add_particle(
    light: NDArray[np.float32],
    circle: list[float],
    peak: float,
    params: RenderParams,
    rng: np.random.Generator,
) -> None:
    x, y, diameter = circle
    radius, edge = diameter / 2, min(params.edge_px + params.edge_growth * diameter, 0.3 * diameter)
    reach = 1.05 * radius + 7 * edge
    left, right, top, bottom = (
        min(max(round(at), 0), len(light)) for at in (x - reach, x + reach + 1, y - reach, y + reach + 1)
    )
    dx = np.arange(left, right, dtype=np.float32) - x
    dy = np.arange(top, bottom, dtype=np.float32)[:, None] - y
    distance, angle = np.hypot(dx, dy), np.arctan2(dy, dx)
    phases = rng.uniform(0, 2 * np.pi, 4).tolist()
    outside = distance * (1 + params.ellipticity * np.cos(2 * angle + phases[0])) - radius
    inward = np.clip(-outside / radius, 0, 1)
    disc = (0.5 - 0.5 * np.tanh(0.85 * outside / edge)) * (1 + params.dome * inward * (2 - inward))
    disc *= 1 + params.fringes * np.cos(3 * np.sqrt(radius) * inward + phases[1])
    ring = np.exp(-0.5 * np.minimum((outside / edge) ** 2, 60))
    around = (0.7 * np.cos(angle + phases[2]) + 0.3 * np.cos(3 * angle + phases[3])) * (1 - inward)
    profile = (1 - params.rim) * disc + params.rim * ring
    profile += params.halo * np.maximum(1 - np.abs(outside) / (7 * edge), 0) ** 3
    if params.core:
        profile += params.core * np.exp(-0.5 * np.minimum((distance / (edge + 0.04 * radius)) ** 2, 60))
    if params.inner_rings:
        profile += params.inner_rings * (1 - 0.6 * inward) * np.sin(inward * radius / (1.2 + 0.8 * edge)) ** 2
    if params.stripes:
        profile *= 1 + params.stripes * np.cos(rng.uniform(0.7, 2) * dx + phases[1])
    light[top:bottom, left:right] += peak * profile * (1 + params.lopsided * around)


def _noise(size: int, grain: float, rng: np.random.Generator) -> NDArray[np.float32]:
    noise = rng.standard_normal((size, size), np.float32)
    for axis in (0, 1):
        noise[:] = ((1 - grain) * noise + grain * np.roll(noise, 1, axis)) / float(np.hypot(1 - grain, grain))
    return noise


def _smooth_field(size: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Between 0 and 1, and changing over hundreds of pixels."""
    at = np.arange(size, dtype=np.float32)
    across, down = (np.cos(at / rng.uniform(60, 250) + rng.uniform(0, 2 * np.pi)) for _ in range(2))
    return np.asarray(0.5 + 0.5 * across * down[:, None], np.float32)


def _reflection(size: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """A streak from a wall or a groove, or a patch of glare."""
    x, y, turn = rng.uniform(0, size), rng.uniform(0, size), rng.uniform(0, np.pi)
    at = np.arange(size, dtype=np.float32)
    dx, dy, cos, sin = at - x, at[:, None] - y, float(np.cos(turn)), float(np.sin(turn))
    width = _log_uniform(rng, 1.5, 30)
    along, across = (dx * cos + dy * sin) / (width * rng.uniform(3, 25)), (dy * cos - dx * sin) / width
    return np.asarray(np.exp(-np.minimum(along**2 + across**2, 30)), np.float32)


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def write_frames(
    folder: Path,
    frames: Iterable[DefocusFrame],
    depths_um: NDArray[np.float64] | None = None,
    advance: Callable[[float], None] = lambda _frames: None,
) -> int:
    """Write 16-bit images and their truth, and a stack's table if given depths. Counts the particles."""
    if folder.exists() and any(folder.iterdir()):
        raise PolarpulseError(f"{folder}: is not empty; give a new folder, so that no old image mixes in")
    folder.mkdir(parents=True, exist_ok=True)
    names, rows = [], ["file,particle,x_px,y_px,diameter_px,origin"]
    for number, frame in enumerate(frames):
        names.append(name := f"frame_{number:05}.png")
        Image.fromarray(frame.pixels).save(folder / name, compress_level=1)
        for particle, (x, y, diameter) in zip(frame.particle, frame.circles.tolist(), strict=True):
            rows.append(f"{name},{particle},{x},{y},{diameter},simulated")
        advance(1)
    write_atomically(folder / TRUTH_FILE, "\n".join([*rows, ""]).encode())
    if depths_um is not None:
        lines = (f"{name},{z_um:.4f}\n" for name, z_um in zip(names, depths_um, strict=True))
        write_atomically(folder / STACK_FILE, "".join(["file,z_um\n", *lines]).encode())
    return len(rows) - 1
