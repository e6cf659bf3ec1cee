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
    apply_offsets,
    best_first,
    decode,
    region_points,
    rotate_outputs,
    suppress_duplicates,
)
from host.research.defocus.hough import HoughSettings, hough_circles
from host.research.defocus.outlines import fit_outlines, reject_glare
from host.research.defocus.preprocess import FloatImage, block_means, compress, mostly_dark, normalise

DetectorKind = Literal["retinanet", "faster-rcnn", "hough"]

_TILE_PX = 1024
# A tile is read this far beyond the part whose detections it supplies.
_MARGIN_PX = 96
_COARSEST_STRIDE_PX = 16
_MIN_PROPOSAL_SCORE = 0.03
_PROBE_BINNINGS = (4, 16)
# Binning aims at this share of the largest trained diameter, since a network is at its worst near that.
_TARGET_SHARE = 0.8


class DefocusManifest(CameraManifest):
    kind: Literal["defocus"] = "defocus"
    method: DetectorKind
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
    # Whether particles are darker than the background. None lets each image decide.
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
        found = self._detect_binned(pixels, self.binning or 1, least_score)
        for size in () if self.binning or self.manifest.hough else self._needed_binnings(pixels):
            found = self._merge_scales(found, self._detect_binned(pixels, size, least_score))
        return best_first(found)

    def _merge_scales(self, fine: Circles, coarse: Circles) -> Circles:
        """On a particle too large for it, the fine pass sees fragments. The coarse one may take a crowd for
        one particle. Around each large circle, the pass that explains more outline with confidence wins."""
        coarse_weight, fine_weight = (
            one[:, 2] * (one[:, 3] - self.manifest.least_score).clip(0) for one in (coarse, fine)
        )
        large = coarse[(coarse_weight > 0) & (coarse[:, 2] > self.manifest.largest_px)]
        near_coarse, near_fine = _touching(coarse, large), _touching(fine, large)
        wins = coarse_weight @ near_coarse > fine_weight @ near_fine
        return np.vstack([fine[~near_fine[:, wins].any(axis=1)], coarse[near_coarse[:, wins].any(axis=1)]])

    def _needed_binnings(self, pixels: NDArray[Any]) -> list[int]:
        """Those at which a coarse pass shows particles that would be too large without."""
        sizes, manifest = set(), self.manifest
        for probe in _PROBE_BINNINGS:
            if min(pixels.shape) >= probe * _COARSEST_STRIDE_PX:
                signal = normalise(_bin(pixels, probe), self.dark)
                largest_px = probe * self.candidates(signal, manifest.least_score)[:, 2].max(initial=0)
                if largest_px > manifest.largest_px:
                    sizes.add(math.ceil(largest_px / (_TARGET_SHARE * manifest.largest_px)))
        return sorted(sizes)

    def _detect_binned(self, pixels: NDArray[Any], size: int, least_score: float) -> Circles:
        if min(pixels.shape) < size:
            return np.empty((0, 4))
        signal = normalise(_bin(pixels, size), self.dark)
        found = self.candidates(signal, least_score)
        found = fit_outlines(signal, reject_glare(signal, found, size))
        return found * [size, size, size, 1] + [(size - 1) / 2, (size - 1) / 2, 0, 0]

    def candidates(self, signal: FloatImage, least_score: float) -> Circles:
        """The circles before the sub-pixel fit."""
        if settings := self.manifest.hough:
            return _by_tiles(signal, lambda tile: hough_circles(tile, settings, least_score))
        return _by_tiles(signal, lambda tile: self._run_network(tile, least_score))

    def _run_network(self, signal: FloatImage, least_score: float) -> Circles:
        inputs = compress(np.pad(signal, [(0, -side % _COARSEST_STRIDE_PX) for side in signal.shape]))
        network = _sized_for(self.model.network(), inputs.shape)
        anchors, *features = (one[0] for one in network.run(inputs[None, ..., None]))
        # The network's errors depend on which way up it sees the image, so both ways are averaged.
        anchors = (anchors + rotate_outputs(network.run(np.flip(inputs)[None, ..., None])[0][0])) / 2
        # Anchors that score too little to stand alone still help to place a circle.
        found = suppress_duplicates(decode(OUTPUT_LIMIT * anchors, _MIN_PROPOSAL_SCORE if features else 0.1))
        if features and len(found):
            outputs = self.model.network("regions").run(roi_align(features[0], found))[0]
            found = suppress_duplicates(apply_offsets(found, OUTPUT_LIMIT * outputs.reshape(-1, 4)))
        return np.asarray(found[found[:, 3] >= least_score])


def load_detector(
    name_or_path: str | Path = "defocus", dark: bool | None = None, binning: int | None = None
) -> Detector:
    return Detector(load_camera_model(name_or_path, DefocusManifest), dark, binning)


def roi_align(features: NDArray[np.float32], circles: Circles) -> NDArray[np.float32]:
    """RoIAlign: (circles, points, points, channels), sampled from one image's features."""
    points = np.moveaxis(region_points(circles), -1, 0)
    planes = np.moveaxis(features, -1, 0)
    return np.stack([ndimage.map_coordinates(plane, points, order=1) for plane in planes], axis=-1)


@lru_cache(maxsize=4)
def _sized_for(network: ImageNetwork, _shape: tuple[int, ...]) -> ImageNetwork:
    """A copy for each size of input, since a change of size takes longer than the network's run."""
    return ImageNetwork(network.packed, "the detector")


def _bin(pixels: NDArray[Any], size: int) -> NDArray[Any]:
    if size == 1:
        return pixels
    rows, columns = (side // size for side in pixels.shape)
    return block_means(pixels[: rows * size, : columns * size], size)


def _by_tiles(signal: FloatImage, find: Callable[[FloatImage], Circles]) -> Circles:
    """Memory stays bounded whatever the size of the image."""
    parts = []
    for corner in map(np.array, product(*(range(0, side, _TILE_PX) for side in signal.shape))):
        (top, left), (bottom, right) = (corner - _MARGIN_PX).clip(0), corner + _TILE_PX + _MARGIN_PX
        found = find(signal[top:bottom, left:right]) + np.array([left, top, 0, 0])
        parts.append(found[(found[:, 1::-1].clip(0) // _TILE_PX == corner // _TILE_PX).all(axis=1)])
    found = np.concatenate(parts)
    return found[(found[:, 1::-1] < signal.shape).all(axis=1) & (found[:, :2] > -1).all(axis=1)]


def _touching(circles: Circles, others: Circles) -> NDArray[np.bool_]:
    apart = cdist(circles[:, :2], others[:, :2])
    return np.asarray(2 * apart < circles[:, 2:3] + others[:, 2])
