"""Finding the particles of an image with any of the three detectors. Nothing here needs TensorFlow."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator
from scipy import ndimage
from scipy.spatial.distance import cdist

from host.research.camera.bundles import CameraManifest, CameraModel, ImageNetwork, load_camera_model
from host.research.defocus.anchors import (
    OUTPUT_LIMIT,
    Circles,
    corrected,
    decode,
    half_turned,
    merge_repeats,
    region_points,
)
from host.research.defocus.hough import HoughSettings, hough_circles
from host.research.defocus.levels import Levels, above_background, block_means, compressed, mostly_dark
from host.research.defocus.profiles import without_glare
from host.research.defocus.subpixel import fit_outlines

Method = Literal["retinanet", "faster-rcnn", "hough"]

_TILE_PX = 1024
# A tile is read this far beyond the part that it answers for.
_MARGIN_PX = 96
_COARSEST_STRIDE_PX = 16
_LEAST_PROPOSAL_SCORE = 0.03
_PROBE_BINNINGS = (4, 16)
# Of the largest diameter that a network knows, near which it is at its worst.
_COMFORTABLE_SHARE = 0.8


class DefocusManifest(CameraManifest):
    kind: Literal["defocus"] = "defocus"
    method: Method
    least_score: float = Field(gt=0, lt=1)
    largest_px: float = Field(gt=0)  # Diameter, among the particles it was trained on.
    hough: HoughSettings | None = None

    @model_validator(mode="after")
    def _check_settings(self) -> "DefocusManifest":
        if (self.method == "hough") != (self.hough is not None):
            raise ValueError("the method 'hough', and no other, needs a section of that name")
        return self


@dataclass(frozen=True)
class Detector:
    model: CameraModel[DefocusManifest]
    # Whether particles are darker than the ground. None lets each image decide.
    dark: bool | None = None
    # Squares of this many pixels a side are averaged first, for particle images that are too large.
    # None lets each image decide.
    binning: int | None = None

    @property
    def manifest(self) -> DefocusManifest:
        return self.model.bundle.manifest

    def __call__(self, pixels: NDArray[Any], least_score: float | None = None) -> Circles:
        """Circles with their scores, best first."""
        if self.dark is None:
            return replace(self, dark=mostly_dark([pixels]))(pixels, least_score)
        least_score = least_score or self.manifest.least_score
        found = self._binned(pixels, self.binning or 1, least_score)
        for size in () if self.binning or self.manifest.hough else self._needed_binnings(pixels):
            found = self._with_large(found, self._binned(pixels, size, least_score))
        return _best_first(found)

    def _with_large(self, fine: Circles, coarse: Circles) -> Circles:
        """On a particle too large for it, the fine look sees fragments. The coarse one may take a crowd for
        one particle. Around each large circle, the look that explains more outline with confidence wins."""
        own, rival = (one[:, 2] * (one[:, 3] - self.manifest.least_score).clip(0) for one in (coarse, fine))
        large = coarse[(own > 0) & (coarse[:, 2] > self.manifest.largest_px)]
        near_coarse, near_fine = _touching(coarse, large), _touching(fine, large)
        wins = own @ near_coarse > rival @ near_fine
        return np.vstack([fine[~near_fine[:, wins].any(axis=1)], coarse[near_coarse[:, wins].any(axis=1)]])

    def _needed_binnings(self, pixels: NDArray[Any]) -> list[int]:
        """Those at which a coarse look shows particles that would be too large without."""
        sizes, manifest = set(), self.manifest
        for probe in _PROBE_BINNINGS:
            if min(pixels.shape) >= probe * _COARSEST_STRIDE_PX:
                levels = above_background(_shrunk(pixels, probe), self.dark)
                largest_px = probe * self.candidates(levels, manifest.least_score)[:, 2].max(initial=0)
                if largest_px > manifest.largest_px:
                    sizes.add(math.ceil(largest_px / (_COMFORTABLE_SHARE * manifest.largest_px)))
        return sorted(sizes)

    def _binned(self, pixels: NDArray[Any], size: int, least_score: float) -> Circles:
        if min(pixels.shape) < size:
            return np.empty((0, 4))
        levels = above_background(_shrunk(pixels, size), self.dark)
        found = self.candidates(levels, least_score)
        found = fit_outlines(levels, without_glare(levels, found, size))
        return found * [size, size, size, 1] + [(size - 1) / 2, (size - 1) / 2, 0, 0]

    def candidates(self, levels: Levels, least_score: float) -> Circles:
        """The circles before the sub-pixel fit."""
        if settings := self.manifest.hough:
            return _by_tiles(levels, lambda tile: hough_circles(tile, settings, least_score))
        return _by_tiles(levels, lambda tile: self._by_network(tile, least_score))

    def _by_network(self, levels: Levels, least_score: float) -> Circles:
        inputs = compressed(np.pad(levels, [(0, -side % _COARSEST_STRIDE_PX) for side in levels.shape]))
        network = _sized_for(self.model.network(), inputs.shape)
        anchors, *features = (one[0] for one in network.run(inputs[None, ..., None]))
        # The network's errors depend on which way up it sees the image, so both ways are averaged.
        anchors = (anchors + half_turned(network.run(np.flip(inputs)[None, ..., None])[0][0])) / 2
        # Anchors that score too little to stand alone still help to place a circle.
        found = merge_repeats(decode(OUTPUT_LIMIT * anchors, _LEAST_PROPOSAL_SCORE if features else 0.1))
        if features and len(found):
            outputs = self.model.network("regions").run(aligned_regions(features[0], found))[0]
            found = merge_repeats(corrected(found, OUTPUT_LIMIT * outputs.reshape(-1, 4)))
        return np.asarray(found[found[:, 3] >= least_score])


def load_detector(
    name_or_path: str | Path = "defocus", dark: bool | None = None, binning: int | None = None
) -> Detector:
    return Detector(load_camera_model(name_or_path, DefocusManifest), dark, binning)


def aligned_regions(features: NDArray[np.float32], circles: Circles) -> NDArray[np.float32]:
    """RoIAlign: (circles, points, points, channels), sampled from one image's features."""
    points = np.moveaxis(region_points(circles), -1, 0)
    planes = np.moveaxis(features, -1, 0)
    return np.stack([ndimage.map_coordinates(plane, points, order=1) for plane in planes], axis=-1)


@lru_cache(maxsize=4)
def _sized_for(network: ImageNetwork, _shape: tuple[int, ...]) -> ImageNetwork:
    """A copy for each size of input, since a change of size takes longer than the network's run."""
    return ImageNetwork(network.packed, "the detector")


def _shrunk(pixels: NDArray[Any], size: int) -> NDArray[Any]:
    if size == 1:
        return pixels
    rows, columns = (side // size for side in pixels.shape)
    return block_means(pixels[: rows * size, : columns * size], size)


def _by_tiles(levels: Levels, find: Callable[[Levels], Circles]) -> Circles:
    """Memory stays bounded whatever the size of the image."""
    parts = []
    for corner in map(np.array, product(*(range(0, side, _TILE_PX) for side in levels.shape))):
        (top, left), (bottom, right) = (corner - _MARGIN_PX).clip(0), corner + _TILE_PX + _MARGIN_PX
        found = find(levels[top:bottom, left:right]) + np.array([left, top, 0, 0])
        parts.append(found[(found[:, 1::-1].clip(0) // _TILE_PX == corner // _TILE_PX).all(axis=1)])
    found = np.concatenate(parts)
    return found[(found[:, 1::-1] < levels.shape).all(axis=1) & (found[:, :2] > -1).all(axis=1)]


def _best_first(found: Circles) -> Circles:
    return np.asarray(found[np.argsort(-found[:, 3], kind="stable")])


def _touching(circles: Circles, others: Circles) -> NDArray[np.bool_]:
    apart = cdist(circles[:, :2], others[:, :2])
    return np.asarray(2 * apart < circles[:, 2:3] + others[:, 2])
