"""Finding the pulses of a species that has no culture: learning from label proportions.

The field pulses are described by one Gaussian mixture, whose weights differ from recording to recording. New
components are then seeded where the weights follow the species' counts, and refined by expectation
maximisation with their weights tied to those counts. A seed is kept if the pulses that it then holds
really do come and go as the counts say. Being compact is what tells a species from a storm that came with
its bloom.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.quantify.unmixing import Array
from host.training.likeness import features_of
from host.training.pulses import PulseSet

Matrix = NDArray[np.float32]

_MOST_COMPONENTS, _PULSES_PER_COMPONENT = 40, 150
# With fewer, the mixture is too coarse to follow a species' outline.
ENOUGH_PULSES = _MOST_COMPONENTS * _PULSES_PER_COMPONENT
_SHAPE_AXES, _MOST_AXES = 3, 12
_ITERATIONS, _SEEDS, _MOST_OWN_COMPONENTS = 25, 6, 5
# A component's weight in a recording is drawn towards its mean as if by this many of its pulses, and a
# species' towards its count as if by this many.
_MEAN_WORTH, _COUNT_WORTH = 20, 25
# Correlation with the counts is believed up to this, as they have their own error.
_BEST_CORRELATION = 0.985
# A further component may cost this much of the match, in Fisher's z.
_TOLERATED_LOSS = 0.15
# A forest's averaging draws odds towards 1, and this power undoes that.
_FOREST_ROUNDS, _TREES, _SHARPENING = 6, 40, 1.3


class Population(NamedTuple):
    # For each pulse: the probability that it is of the species, given its recording's count.
    probability: Array
    # Across the counted recordings, between its pulses and its counts.
    correlation: float
    # Its pulses, over the number that the counts imply.
    found_share: float


def find_populations(
    pulses: PulseSet, recording: NDArray[np.intp], shares: Array, is_scaled: bool
) -> list[Population]:
    """`shares` is (species, recordings), NaN if not counted. Unless `is_scaled`, it is only a pattern."""
    from sklearn.cluster import KMeans

    if not len(shares):
        return []
    points = _embedded(pulses)
    count = int(np.clip(len(points) // _PULSES_PER_COMPONENT, 2, _MOST_COMPONENTS))
    nearest = KMeans(count, n_init=1, max_iter=10, random_state=0).fit(points).labels_
    mixture = _Mixture(points, recording, shares, is_scaled)
    fit = mixture.refined(np.eye(count, dtype=np.float32)[nearest], np.full(count, -1))
    # The commonest first, so that it does not pass for a rarer one.
    for species in np.argsort(-np.nanmean(shares, axis=1)):
        fit = _with_species(mixture, fit, species)
    return [mixture.population(fit, species) for species in range(len(shares))]


def completed(pulses: PulseSet, recording: NDArray[np.intp], shares: Array, probability: Array) -> Array:
    """Self-training with a forest, for a species of known shares that the Gaussians fit poorly.

    Each round learns the last one's probabilities, out of bag, and rescales them to each recording's share.
    """
    from sklearn.ensemble import ExtraTreesRegressor

    features, sizes = features_of(pulses), np.bincount(recording)
    options = {
        "min_samples_leaf": max(5, math.isqrt(len(pulses)) // 8),
        "max_features": 0.4,
        "bootstrap": True,
    }
    for seed in range(_FOREST_ROUNDS):
        forest = ExtraTreesRegressor(_TREES, oob_score=True, random_state=seed, **options)
        score = forest.fit(features, probability).oob_prediction_.clip(1e-4, 0.999)
        odds, scale = (score / (1 - score)) ** _SHARPENING, np.ones(len(shares))
        for _ in range(_ITERATIONS):
            probability = 1 - 1 / (1 + scale[recording] * odds)
            scale *= np.nan_to_num(
                (shares + 1e-9) / (np.bincount(recording, probability) / sizes + 1e-9), nan=1
            )
    return probability


class _Fit(NamedTuple):
    # (pulses, components): given the pulse's recording, and given only the pulse.
    responsibility: Matrix
    pooled: Matrix
    # For each component, its species or -1.
    owner: NDArray[np.intp]


def _with_species(mixture: "_Mixture", fit: _Fit, species: int) -> _Fit:
    best_match = -math.inf
    for added in range(_MOST_OWN_COMPONENTS):
        correlations = np.where(fit.owner < 0, mixture.correlations(fit.pooled, species), -1)
        seeds = np.argsort(-correlations)[: _SEEDS // (1 + bool(added))]
        trials = [mixture.seeded(fit, seed, species) for seed in seeds]
        matches = [mixture.match(trial, species) for trial in trials]
        if max(matches) < best_match - _TOLERATED_LOSS:
            break
        fit, best_match = trials[int(np.argmax(matches))], max(*matches, best_match)
        if mixture.population(fit, species).found_share > 0.9 and (added or mixture.is_scaled):
            break
    return fit


class _Mixture:
    def __init__(self, points: Array, recording: NDArray[np.intp], shares: Array, is_scaled: bool) -> None:
        self.is_scaled = is_scaled
        self._axes, self._recording, self._shares = points.shape[1], recording, shares
        self._pairs = np.triu_indices(self._axes)
        products = points[:, self._pairs[0]] * points[:, self._pairs[1]]
        # A Gaussian's sufficient statistics, which make each step one matrix product.
        self._moments = np.column_stack([np.ones(len(points)), points, products]).astype(np.float32)
        self._member = np.eye(shares.shape[1], dtype=np.float32)[:, recording]
        self._pulses = np.maximum(self._member.sum(axis=1), 1)

    def seeded(self, fit: _Fit, component: int, species: int) -> _Fit:
        """With a component more, which starts as the part of this one that the counts could explain."""
        shares = self._shares[species]
        part = np.nan_to_num(shares / (shares + np.nanmean(shares)), nan=0.3)[self._recording]
        responsibility = np.column_stack([fit.responsibility, fit.responsibility[:, component] * part])
        responsibility[:, component] *= 1 - part
        return self.refined(responsibility.astype(np.float32), np.append(fit.owner, species))

    def refined(self, responsibility: Matrix, owner: NDArray[np.intp]) -> _Fit:
        for _ in range(_ITERATIONS):
            density, weights = self._densities(responsibility), self._weights(responsibility, owner)
            responsibility = density * weights[self._recording]
            responsibility /= responsibility.sum(axis=1, keepdims=True)
        density *= self._pulses @ weights
        return _Fit(responsibility, density / density.sum(axis=1, keepdims=True), owner)

    def correlations(self, scores: Matrix, species: int) -> Array:
        """Of each column's mean in a recording with the species' share there."""
        counted = ~np.isnan(shares := self._shares[species])
        means = (self._member @ scores / self._pulses[:, None])[counted].astype(float)
        means, shares = means - means.mean(axis=0), shares[counted] - shares[counted].mean()
        return np.asarray(shares @ means / (np.linalg.norm(means, axis=0) * np.linalg.norm(shares) + 1e-30))

    def population(self, fit: _Fit, species: int) -> Population:
        own, shares = fit.owner == species, self._shares[species]
        probability = fit.responsibility[:, own].sum(axis=1)
        found = (self._member @ probability)[~np.isnan(shares)].sum() / np.nansum(shares * self._pulses)
        correlation = self.correlations(fit.pooled[:, own].sum(axis=1, keepdims=True), species)
        return Population(
            probability.astype(float), correlation.item(), float(found) if self.is_scaled else 1
        )

    def match(self, fit: _Fit, species: int) -> float:
        """Higher if its pulses follow the counts, and are as many as those imply."""
        _, correlation, found = self.population(fit, species)
        return math.atanh(np.clip(correlation, -0.9, _BEST_CORRELATION)) - abs(math.log(found + 1e-9)) / 2

    def _densities(self, responsibility: Matrix) -> Matrix:
        """Of each component at each pulse, over the highest there."""
        axes, (rows, columns) = self._axes, self._pairs
        sums = (responsibility.T @ self._moments).astype(float)
        pulses = sums[:, :1] + 1e-6
        mean, scatter = sums[:, 1 : axes + 1] / pulses, np.zeros((len(sums), axes, axes))
        scatter[:, rows, columns] = scatter[:, columns, rows] = sums[:, axes + 1 :]
        scatter -= pulses[:, None] * mean[:, :, None] * mean[:, None]
        # An inverse Wishart prior keeps a component of few pulses from collapsing.
        covariance = (scatter + 0.2 * axes * np.eye(axes)) / (pulses[:, None] + axes) + 1e-3 * np.eye(axes)
        precision = np.linalg.inv(covariance)
        linear = np.einsum("jab,jb->ja", precision, mean)
        constant = -((linear * mean).sum(axis=1) + np.linalg.slogdet(covariance)[1]) / 2
        quadratic = -precision[:, rows, columns] * np.where(rows == columns, 0.5, 1)
        logs = self._moments @ np.column_stack([constant, linear, quadratic]).T.astype(np.float32)
        # The floor avoids denormal numbers, which are slow.
        return np.asarray(np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), -40)))

    def _weights(self, responsibility: Matrix, owner: NDArray[np.intp]) -> Matrix:
        counts = self._member @ responsibility
        mean = counts.sum(axis=0) / self._pulses.sum() + 1e-9
        weights = (counts + _MEAN_WORTH) / (self._pulses[:, None] + _MEAN_WORTH / mean)
        for species in np.unique(owner[owner >= 0]):
            own, shares = owner == species, self._shares[species]
            found, counted = counts[:, own].sum(axis=1), ~np.isnan(shares)
            # The pattern is the counts', and the scale is left to the pulses.
            wanted = shares * (found[counted].sum() / np.nansum(shares * self._pulses))
            tied = wanted * (found + _COUNT_WORTH) / (wanted * self._pulses + _COUNT_WORTH)
            share = np.where(counted, tied, found / self._pulses) + 1e-6
            weights[:, own] = np.outer(share, mean[own] / mean[own].sum())
        return np.asarray(weights, np.float32)


def _embedded(pulses: PulseSet) -> Array:
    """Height, width, the channels' shares of the area, and the main axes of the shape; whitened."""
    from sklearn.decomposition import PCA

    scalars = np.column_stack([pulses.summary[:, :2], pulses.summary[:, -pulses.shape.shape[2] :]]).astype(
        float
    )
    # Much of a shape follows from its width and height, which are features already.
    centred, shape = scalars - scalars.mean(axis=0), pulses.shape.reshape(len(pulses), -1).astype(float)
    design = np.column_stack([np.ones(len(pulses)), centred, centred[:, :2] ** 2])
    shape -= design @ np.linalg.lstsq(design, shape, rcond=None)[0]
    features = np.column_stack([scalars, PCA(_SHAPE_AXES, random_state=0).fit_transform(shape)])
    low, median, high = np.quantile(features, [0.16, 0.5, 0.84], axis=0)
    # Long tails are drawn in, or they would take up the components.
    features = np.arcsinh((features - median) / (1.5 * (high - low) + 1e-9))
    variance, axes = np.linalg.eigh(np.cov(features.T))
    kept = np.flatnonzero(variance > 0.01 * variance[-1])[-_MOST_AXES:]
    return np.asarray((features - features.mean(axis=0)) @ axes[:, kept] / np.sqrt(variance[kept]))
