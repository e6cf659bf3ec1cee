"""The conventional detector: a circular Hough transform on Canny edges or Hessian ridges."""

from itertools import product
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy import ndimage
from skimage.feature import canny
from skimage.transform import hough_circle

from edge.contracts.documents import StrictModel
from host.research.defocus.anchors import Circles, suppress_duplicates
from host.research.defocus.preprocess import FloatImage, compress


class HoughSettings(StrictModel):
    radii_px: tuple[int, int]
    # A disc has one edge. A ring has two, so its ridge gives the sharper peak.
    votes: Literal["edges", "ridges"] = "edges"
    logarithmic: bool = False
    blur_px: float = Field(default=1.6, gt=0)
    # What a pixel needs in order to vote, in standard deviations of the filtered noise.
    contrast: float = Field(default=3.0, gt=0)
    # Pooling neighbouring centres forgives outlines that are not quite round.
    pooling_px: float = Field(default=0.6, ge=0)
    # Circles closer than this share of a diameter are one.
    separation: float = Field(default=0.2, gt=0)


SEARCH_GRID: dict[str, tuple[object, ...]] = {
    "logarithmic": (False, True),
    "blur_px": (0.7, 1.0, 1.3, 1.6, 2.0, 2.5, 3.2),
    "contrast": (1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.5, 8.0),
    "pooling_px": (0.0, 0.4, 0.5, 0.6, 0.8, 1.1),
    "separation": (0.1, 0.15, 0.2, 0.3, 0.4, 0.55),
}


def hough_circles(signal: FloatImage, settings: HoughSettings, least_score: float) -> Circles:
    """A circle's score is the share of its outline that voted."""
    radii = np.arange(settings.radii_px[0], settings.radii_px[1] + 1)
    votes = hough_circle(_voters(signal, settings), radii).astype(np.float32)
    if settings.pooling_px:
        votes = ndimage.gaussian_filter(votes, settings.pooling_px, radius=1, axes=(1, 2))
    radius, row, column = at = _peaks(votes, least_score)
    return suppress_duplicates(
        np.column_stack([column, row, 2 * radii[radius], votes[at]]), settings.separation
    )


def _peaks(votes: FloatImage, threshold: float) -> tuple[NDArray[np.intp], ...]:
    """skimage's own search for peaks is many times slower, and drops circles that overlap."""
    padded = np.pad(votes, 1)
    flat, strides = padded.ravel(), np.array(padded.strides) // padded.itemsize
    at = np.flatnonzero(flat > threshold)
    for shift in product((0, -1, 1), repeat=3):
        at = at[flat[at] >= flat[at + strides @ shift]]
    return tuple(index - 1 for index in np.unravel_index(at, padded.shape))


def _voters(signal: FloatImage, settings: HoughSettings) -> FloatImage:
    # The factor restores the noise to one unit.
    image, blur = 9 * compress(signal) if settings.logarithmic else signal, settings.blur_px
    if settings.votes == "edges":
        threshold = settings.contrast * 1.6 / (blur**2 + 0.4)
        return np.asarray(canny(image, blur, 0.6 * threshold, threshold, mode="nearest"))
    down, across, mixed = (ndimage.gaussian_filter(image, blur, order) for order in ((2, 0), (0, 2), (1, 1)))
    ridge = np.hypot((down - across) / 2, mixed) - (down + across) / 2
    crest = np.where(
        down < across,
        ridge >= ndimage.maximum_filter1d(ridge, 3, 0),
        ridge >= ndimage.maximum_filter1d(ridge, 3, 1),
    )
    return np.asarray(crest & (ridge > settings.contrast * 0.25 / blur**3))
