"""The classifier after Crosta: windowed Fourier features, principal components and fused linear classifiers.

The paper names these steps but gives no details. Those here are the best that tests/benchmarks/taos.py found.
"""

from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from edge.contracts.documents import StrictModel
from host.research.taos.patterns import SIDE_PX, Array, in_batches, unwrap_polar
from host.training.metrics import balanced_mean

TRAINING_SETS = 7
COMPONENTS = 32
# The share of known patterns to call outliers, at which missed and false spores add up to the least.
REJECTED_SHARE = 0.028
# Each pattern is left out of this many training sets.
_LEFT_OUT_OF = 2


class SpectrumSettings(StrictModel):
    """How a pattern becomes a feature vector."""

    # Brightness is raised to this power first.
    gamma: float = Field(default=1.0, gt=0, le=1)
    unwrap: bool = False
    window_px: Literal[16, 32, 64, 128] = 32
    bands: int = Field(default=24, ge=1, le=64)
    sectors: int = Field(default=8, ge=1, le=16)


class FusedClassifiers(NamedTuple):
    """Each array has a row for each training set."""

    mean: Array
    # From features to principal components.
    axes: Array
    # From components to each class's score.
    weights: Array
    biases: Array
    merit: Array
    # Per class, in components: its centre, and the inverse of its covariance.
    centres: Array
    precisions: Array

    def components(self, features: Array) -> Array:
        return np.asarray((features - self.mean[:, None]) @ self.axes)

    def assess(self, features: Array, counted: Array | None = None) -> tuple[Array, Array]:
        """Each class's share of the votes, and how far out in the winning class each pattern lies.

        `counted` marks, by training set and pattern, whose distances count.
        """
        components = self.components(features)
        choices = (components @ self.weights + self.biases[:, None]).argmax(axis=2)
        votes = np.average(np.eye(self.biases.shape[1])[choices], axis=0, weights=self.merit)
        top = votes.argmax(axis=1)
        offsets = components[:, None] - self.centres[:, :, None]
        squares = ((offsets @ self.precisions) * offsets).mean(axis=3)[:, top, np.arange(len(top))]
        return votes, np.log(np.average(squares, axis=0, weights=counted) + 1e-9)


def spectral_features(images: Array, spectra: SpectrumSettings) -> Array:
    return in_batches(lambda batch: band_features(power_spectra(batch, spectra), spectra), images)


def power_spectra(images: Array, spectra: SpectrumSettings) -> Array:
    """Of windows that overlap by half, as (images, windows, frequencies)."""
    from scipy.fft import rfft2

    side = spectra.window_px
    images = np.maximum(images, 0) ** spectra.gamma
    if spectra.unwrap:
        images = unwrap_polar(images, SIDE_PX, SIDE_PX)
    windows = sliding_window_view(images, (side, side), axis=(1, 2))[:, :: side // 2, :: side // 2]
    taper = np.outer(np.hanning(side), np.hanning(side)).astype(np.float32)
    power = np.abs(rfft2(windows * taper)) ** 2
    return np.asarray(power.reshape(len(images), -1, side * (side // 2 + 1)))


def band_features(power: Array, spectra: SpectrumSettings) -> Array:
    """Log power by band and sector of frequency: its mean over the windows, and its spread."""
    side = spectra.window_px
    frequency = (np.fft.rfftfreq(side) + 1j * np.fft.fftfreq(side)[:, None]).reshape(-1, 1, 1)
    # Bands are narrower at low frequencies. They overlap, as sectors do, so that none is empty.
    band = np.sqrt(2 * np.abs(frequency)) * spectra.bands - np.arange(spectra.bands)[:, None] - 0.5
    turn = 2 * (np.angle(frequency) - np.pi * np.arange(spectra.sectors) / spectra.sectors)
    weights = (np.exp(spectra.sectors * (np.cos(turn) - 1) - 2 * np.minimum(band**2, 9))).astype(np.float32)
    cells = np.log(np.tensordot(power, weights / weights.sum(axis=0), 1) + 1e-6)
    if not spectra.unwrap:
        # In order of strength, so that it hardly matters how the particle was rotated about the beam.
        cells.sort(axis=3)
    return np.stack([cells.mean(axis=1), cells.std(axis=1)], axis=1).reshape(len(power), -1)


def fit_fusion(
    features: Array, labels: Array, components: int, rng: np.random.Generator
) -> tuple[FusedClassifiers, Array]:
    """On each training set, maximise Fisher's figure of merit. Accuracy on the rest weighs its vote.

    Also gives each pattern's novelty, by the training sets that left it out.
    """
    from sklearn.covariance import oas
    from sklearn.decomposition import PCA
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    order = np.concatenate([rng.permutation(rows) for rows in classes]).argsort()
    left_out = (order + np.arange(TRAINING_SETS)[:, None]) % TRAINING_SETS < _LEFT_OUT_OF
    priors = np.full(len(classes), 1 / len(classes))
    smallest_set = int((~left_out).sum(axis=1).min())
    kept, members = min(components, features.shape[1], max(2, smallest_set // 3)), []
    for chosen in ~left_out:
        pca = PCA(kept, svd_solver="covariance_eigh", whiten=True).fit(features[chosen].astype(float))
        axes = pca.components_.T / np.sqrt(pca.explained_variance_ + 1e-9)
        points = (features - pca.mean_) @ axes
        linear = LinearDiscriminantAnalysis("lsqr", shrinkage=0.01, priors=priors)
        linear.fit(points[chosen], labels[chosen])
        weights, biases = linear.coef_.T, linear.intercept_
        if len(classes) == 2:
            weights, biases = weights * [0, 1], biases * [0, 1]
        merit = balanced_mean(linear.predict(points[~chosen]) == labels[~chosen], labels[~chosen])[0]
        own = [points[rows[chosen[rows]]] for rows in classes]
        precisions = [np.linalg.pinv(oas(one)[0]) for one in own]
        members.append((pca.mean_, axes, weights, biases, merit + 1e-6, linear.means_, precisions))
    fusion = FusedClassifiers(*map(np.array, zip(*members, strict=True)))
    return fusion, fusion.assess(features, left_out)[1]
