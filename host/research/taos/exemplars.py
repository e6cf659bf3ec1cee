"""Nearest-neighbour novelty detection: the distance to the closest training pattern, at its best rotation.

A network that knows three classes needs only what separates them, and takes any patchy pattern for a spore.
The patterns of one kind of particle, though, vary in few ways, so a thousand of them leave few gaps.
"""

from typing import NamedTuple

import numpy as np

from host.research.taos.patterns import Array, in_batches, unwrap_polar

RADII, AZIMUTHS = 16, 32
# The share of known patterns to call unknown.
REJECTED_SHARE = 0.01
_NEIGHBOURS = 10
# Most of what varies more slowly than this, in cells, is taken out: every particle has a bright side.
_SLOW_CELLS, _SLOW_SHARE = (0, 2, 3), 0.7
_CODES_PER_SD = 24


class Exemplars(NamedTuple):
    """Of one class."""

    # The class's mean at each radius, which is mostly the instrument's aperture.
    profile: Array
    # int8, (exemplars, RADII, AZIMUTHS).
    details: Array
    # Each one's mean distance to its neighbours.
    spacing: Array

    def novelty(self, images: Array) -> Array:
        details = _details(_amplitudes(images), self.profile)
        return self._novelty(_distances(details, self.details))

    def _novelty(self, distances: Array) -> Array:
        # Where exemplars are sparse, a pattern may lie farther from them.
        spacing = self.spacing[distances.argsort(axis=1)[:, :3]].mean(axis=1)
        return np.asarray(np.log(distances.min(axis=1)) - np.log(spacing) / 2)


def fit_exemplars(images: Array) -> tuple[Exemplars, Array]:
    """Also gives the novelty of each pattern among the others."""
    amplitudes = _amplitudes(images)
    profile = amplitudes.mean(axis=(0, 2))
    details = _details(amplitudes, profile)
    distances = _distances(details, details)
    np.fill_diagonal(distances, np.inf)
    spacing = np.sort(distances, axis=1)[:, : min(_NEIGHBOURS, len(images) - 1)].mean(axis=1)
    exemplars = Exemplars(profile, details, spacing)
    return exemplars, exemplars._novelty(distances)


def _amplitudes(images: Array) -> Array:
    light = np.maximum(in_batches(lambda batch: unwrap_polar(batch, RADII, AZIMUTHS), images), 0) + 1e-6
    # The constant keeps the root from magnifying the noise of dark cells.
    return np.asarray(np.sqrt(light / light.mean(axis=(1, 2), keepdims=True) + 0.02))


def _details(amplitudes: Array, profile: Array) -> Array:
    """At one contrast, or a nearly even pattern would lie close to everything."""
    from scipy.ndimage import gaussian_filter

    details = amplitudes - profile[:, None]
    details -= _SLOW_SHARE * gaussian_filter(details, _SLOW_CELLS, mode=["nearest", "nearest", "wrap"])
    details *= _CODES_PER_SD / (details.std(axis=(1, 2), keepdims=True) + 1e-6)
    return np.asarray(np.clip(np.rint(details), -127, 127), np.int8)


def _distances(details: Array, exemplars: Array) -> Array:
    """Mean squares, at the best rotation about the beam, mirrored or not."""
    known = exemplars.reshape(len(exemplars), -1).astype(np.float32)
    known_squares = np.square(known).sum(axis=1)

    def nearest(batch: Array) -> Array:
        views = [
            np.roll(side, shift, axis=2) for side in (batch, batch[..., ::-1]) for shift in range(AZIMUTHS)
        ]
        products = (np.reshape(views, (-1, known.shape[1])) @ known.T).reshape(len(views), len(batch), -1)
        squares = np.square(batch).sum(axis=(1, 2))[:, None] + known_squares - 2 * products.max(axis=0)
        return np.asarray(np.maximum(squares, 1) / (known.shape[1] * _CODES_PER_SD**2))

    return in_batches(nearest, details)
