"""The light along spokes from each circle's centre."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from host.research.defocus.anchors import Circles
from host.research.defocus.levels import Levels

_SPOKES = 24
_LEAST_GLARE_PX = 30
# From this size on, uneven light can pass for a particle, which must then show a clear outline.
_LEAST_VIGNETTE_PX = 80


def along_spokes(levels: Levels, circles: Circles, radii: NDArray[np.float64], beyond: float) -> Levels:
    """(circles, radii, spokes), with radii in units of the circle's own, and `beyond` outside the frame."""
    spokes = radii[:, None] * np.exp(2j * np.pi * np.arange(_SPOKES) / _SPOKES)
    points = (circles[:, 0] + 1j * circles[:, 1])[:, None, None] + circles[:, 2, None, None] / 2 * spokes
    return np.asarray(ndimage.map_coordinates(levels, [points.imag, points.real], order=1, cval=beyond))


def without_glare(levels: Levels, found: Circles, binning: int) -> Circles:
    """A round patch of glare fades all the way out, whereas a particle's light ends at its outline."""
    light = along_spokes(levels, found, np.array([0.55, 0.85, 0.9, 0.95, 1, 1.05, 1.15, 1.45]), beyond=0)
    inner, to_outline, from_outline, outer = np.median(-np.diff(light[:, [0, 1, 4, 6, 7]], axis=1), axis=2).T
    fading = np.minimum(inner, outer) > 0.45 * np.abs(to_outline.clip(0) + from_outline)
    sharp = np.median(light[:, 1:6].max(axis=1) - light[:, 6], axis=1) > 1.5 + 1.5 * np.abs(outer)
    diameter_px = binning * found[:, 2]
    kept = ~fading | (diameter_px < _LEAST_GLARE_PX)
    kept &= (sharp & (found[:, 2] < min(levels.shape))) | (diameter_px < _LEAST_VIGNETTE_PX)
    # A small blur is a particle near focus, but with no outline to go by it may be found several times.
    blurs = found[fading]
    near = KDTree(blurs[:, :2]).query_ball_point(blurs[:, :2], blurs[:, 2] / 2)
    kept[fading] &= np.array([others[blurs[others, 3].argmax()] for others in near]) == np.arange(len(blurs))
    return np.asarray(found[kept])
