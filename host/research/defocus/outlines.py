"""What follows every detector: rejection of glare, and a sub-pixel Gauss-Newton fit of each outline.

The model is a blurred ring and disc. All circles take their steps together, each on the image less the light
of its neighbours. A brighter rim and a larger disc look much alike, so the detected circle serves as a prior.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from host.research.defocus.anchors import Circles
from host.research.defocus.preprocess import FloatImage

_STEPS = 3
_ANGLES, _DEPTHS = 32, 9
# Of x, y, radius and the edge's width.
_PRIOR_PX = np.array([0.4, 0.4, 0.15, 0.5])
_CIRCLES_AT_ONCE = 2000
_PROFILE_POINTS = 25
# A ring is less bright inside than the first share of its peak, and a disc is brighter than the second.
_FILLED = (0.75, 0.95)

_SPOKES = 24
_MIN_GLARE_PX = 30
# From this size on, uneven light can pass for a particle, which must then show a clear outline.
_MIN_VIGNETTE_PX = 80


def fit_outlines(signal: FloatImage, found: Circles) -> Circles:
    fitted, order = found.copy(), np.argsort(found[:, 1])
    for start in range(0, len(found), _CIRCLES_AT_ONCE):
        some = order[start : start + _CIRCLES_AT_ONCE]
        fitted[some, :3] = _fit(signal, found[some])
    return fitted


def _fit(signal: FloatImage, found: Circles) -> Circles:
    band = 3 + 0.06 * found[:, 2]
    x, y, values, weight = _outline_pixels(signal, found, band)
    prior = np.column_stack([found[:, :2], found[:, 2] / 2, 0.8 + 0.015 * found[:, 2]])
    geometry, amplitudes = prior.copy(), np.zeros((len(found), 4), np.float32)
    own, other = _neighbours(found, band)
    shared, first = np.unique(own, return_index=True)
    # Until the amplitudes of light are known, nothing says which way an outline should move.
    for step in range(-2, _STEPS):
        basis, slopes = _model(x, y, geometry, band, amplitudes if step >= 0 else None)
        residual = values - (amplitudes[:, None] @ basis)[:, 0]
        if step > -2 and len(own):
            neighbour_basis, _ = _model(x[own], y[own], geometry[other], band[other], None)
            residual[shared] -= np.add.reduceat(
                (amplitudes[other, None, 1:] @ neighbour_basis[:, 1:])[:, 0], first
            )
        jacobian = np.concatenate([basis, *slopes], axis=1)
        weighted = jacobian * weight[:, None]
        normal = (weighted @ jacobian.transpose(0, 2, 1)).astype(np.float64)
        gradient = (weighted @ residual[..., None])[..., 0].astype(np.float64)
        diagonal = np.einsum("nii->ni", normal)
        diagonal += 1e-4 * diagonal + 1e-6
        if slopes:
            # What the model leaves unexplained counts as noise, so a poor fit stays near its prior.
            variance = 1 + (weight * residual**2).sum(axis=1) / weight.sum(axis=1).clip(1)
            stiffness = 3 * variance[:, None] / _PRIOR_PX**2
            diagonal[:, 4:] += stiffness
            gradient[:, 4:] += stiffness * (prior - geometry)
        change = np.linalg.solve(normal, gradient[..., None])[..., 0]
        amplitudes += change[:, :4]
        if slopes:
            geometry = (geometry + change[:, 4:].clip(-0.5, 0.5)).clip(prior - 1.5, prior + 1.5)
            geometry[:, 2:] = geometry[:, 2:].clip(0.4)
    return np.column_stack([geometry[:, :2], 2 * _visible_radius(geometry, band, amplitudes)])


def _visible_radius(
    geometry: NDArray[Any], band: NDArray[Any], amplitudes: FloatImage
) -> NDArray[np.float64]:
    """A ring's ridge, and where a disc is half as bright, however the fit split it into disc and rim."""
    radius = geometry[:, 2]
    distance = (radius[:, None] + band[:, None] * np.linspace(-1, 1, _PROFILE_POINTS)).clip(0)
    x = distance.astype(np.float32)
    basis, _ = _model(x, np.zeros_like(x), geometry * [0, 0, 1, 1], band, None)
    profile = (amplitudes[:, None, 1:] @ basis[:, 1:])[:, 0]
    profile /= profile.max(axis=1, keepdims=True).clip(1e-6)
    bright = np.maximum.accumulate(profile[:, ::-1], axis=1)[:, ::-1]
    # The share of each step that is brighter than half.
    inside = ((bright[:, :-1] - 0.5) / (-np.diff(bright)).clip(1e-6)).clip(0, 1)
    half_height = distance[:, 0] + (inside * np.diff(distance)).sum(axis=1)
    # One passes smoothly into the other, since a jump in diameter would be a jump in depth.
    return np.asarray(radius + np.interp(profile[:, 0], _FILLED, (0, 1)) * (half_height - radius))


def _outline_pixels(signal: FloatImage, found: Circles, band: NDArray[np.float64]) -> tuple[FloatImage, ...]:
    """The same number of pixels for every circle: their x, y, level and weight."""
    turn = np.arange(_ANGLES * _DEPTHS) / (_ANGLES * _DEPTHS)
    across = np.resize(np.linspace(-1, 1, _DEPTHS), len(turn))
    distance = np.abs(found[:, 2:3] / 2 + band[:, None] * across)
    x = np.rint(found[:, :1] + distance * np.cos(2 * np.pi * turn)).astype(int)
    y = np.rint(found[:, 1:2] + distance * np.sin(2 * np.pi * turn)).astype(int)
    row, column = y.clip(0, signal.shape[0] - 1), x.clip(0, signal.shape[1] - 1)
    # Near the centre, several samples fall on one pixel.
    area = (2 * np.pi * distance / _ANGLES * 2 * band[:, None] / (_DEPTHS - 1)).clip(0.03, 1)
    weight = area * ((row == y) & (column == x))
    return tuple(one.astype(np.float32) for one in (x, y, signal[row, column], weight))


def _neighbours(found: Circles, band: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Ordered pairs in which the second circle lights pixels of the first."""
    reach = found[:, 2] / 2 + 0.75 * band
    pairs = KDTree(found[:, :2]).query_pairs(2 * reach.max(), output_type="ndarray")
    apart = np.hypot(*(found[pairs[:, 0], :2] - found[pairs[:, 1], :2]).T)
    pairs = pairs[apart < reach[pairs].sum(axis=1)]
    own, other = np.unique(np.concatenate([pairs, pairs[:, ::-1]]), axis=0).T
    return own, other


def _model(
    x: FloatImage, y: FloatImage, geometry: NDArray[Any], band: NDArray[Any], amplitudes: FloatImage | None
) -> tuple[FloatImage, list[FloatImage]]:
    """Background, disc, rim and dome at each pixel and, given their amplitudes, the slopes by geometry."""
    centre_x, centre_y, radius, edge = geometry.astype(np.float32).T[..., None]
    dx, dy = x - centre_x, y - centre_y
    distance = np.sqrt(dx * dx + dy * dy + 1e-6)
    outside = (distance - radius) / edge
    disc, rim = 0.5 - 0.5 * np.tanh(0.85 * outside), np.exp(-0.5 * np.minimum(outside * outside, 40))
    inward = ((radius - distance) / np.minimum(radius, band.astype(np.float32)[:, None])).clip(0, 1)
    basis = np.stack([np.ones_like(disc), disc, rim, disc * inward], axis=1)
    if amplitudes is None:
        return basis, []
    by_radius = (amplitudes[:, 1:2] * 1.7 * disc * (1 - disc) + amplitudes[:, 2:3] * rim * outside) / edge
    radial = by_radius / distance
    return basis, [slope[:, None] for slope in (radial * dx, radial * dy, by_radius, by_radius * outside)]


def sample_spokes(
    signal: FloatImage, circles: Circles, radii: NDArray[np.float64], beyond: float
) -> FloatImage:
    """(circles, radii, spokes), with radii in units of the circle's own, and `beyond` outside the frame."""
    spokes = radii[:, None] * np.exp(2j * np.pi * np.arange(_SPOKES) / _SPOKES)
    points = (circles[:, 0] + 1j * circles[:, 1])[:, None, None] + circles[:, 2, None, None] / 2 * spokes
    return np.asarray(ndimage.map_coordinates(signal, [points.imag, points.real], order=1, cval=beyond))


def reject_glare(signal: FloatImage, found: Circles, binning: int) -> Circles:
    """A round patch of glare fades all the way out, whereas a particle's light ends at its outline."""
    light = sample_spokes(signal, found, np.array([0.55, 0.85, 0.9, 0.95, 1, 1.05, 1.15, 1.45]), beyond=0)
    inner, to_outline, from_outline, outer = np.median(-np.diff(light[:, [0, 1, 4, 6, 7]], axis=1), axis=2).T
    fading = np.minimum(inner, outer) > 0.45 * np.abs(to_outline.clip(0) + from_outline)
    sharp = np.median(light[:, 1:6].max(axis=1) - light[:, 6], axis=1) > 1.5 + 1.5 * np.abs(outer)
    diameter_px = binning * found[:, 2]
    kept = ~fading | (diameter_px < _MIN_GLARE_PX)
    kept &= (sharp & (found[:, 2] < min(signal.shape))) | (diameter_px < _MIN_VIGNETTE_PX)
    # A small blur is a particle near focus, but with no outline to go by it may be found several times.
    blurs = found[fading]
    near = KDTree(blurs[:, :2]).query_ball_point(blurs[:, :2], blurs[:, 2] / 2)
    kept[fading] &= np.array([others[blurs[others, 3].argmax()] for others in near]) == np.arange(len(blurs))
    return np.asarray(found[kept])
