"""Fitting the regions outside which a pulse is `unknown`.

A network is often surest about what it has never seen, so its score is a poor guide. Instead, the pulses of
each top class are described by a few Gaussians over their summary and logits. Training pulses give the
shapes, and held-out ones how far to draw each out.
"""

import math
import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.contracts.manifest import MAX_WATCHED_LOGITS, Manifest, Region, Rejection
from edge.contracts.particles import Flag
from edge.pulses.classifier import summary_codes
from edge.pulses.network import Network
from host.training.encoding import fit_rejection
from host.training.metrics import logits_of
from host.training.pulses import PulseSet, join
from host.training.split import Split

Array = NDArray[np.float64]

# A limit is set so that, with this confidence, no more than this share of pulses lies beyond it.
MOST_REJECTED, CONFIDENCE = 0.025, 0.98
# The farthest of fewer pulses than this is too near to be a limit.
_LEAST_PULSES = 70
# With fewer held-out pulses than this, the limit would be the very farthest, which is often stray debris.
_ENOUGH_HELD_OUT = 250
# The quantile at which held-out and training pulses are compared: well out, but short of the strays.
_COMPARED_AT = 0.8
# The same two figures for the training pulses of a class that has a single recording.
_ONE_RECORDING_REJECTED, _ONE_RECORDING_PULSES = 0.002, 1000
_MOST_GAUSSIANS, _PULSES_PER_GAUSSIAN_AND_FEATURE = 3, 12
_DRAWS_PER_CLASS, _MOST_DRAWS = 3000, 60_000
# Standard deviations, in log2, of what is no sign of novelty: laser power or fouling, flow speed, gains.
_HEIGHT_JITTER, _WIDTH_JITTER, _GAIN_JITTER = 0.5, 0.15, 0.03
# In codes squared. Features are whole codes, and may be the same for all of a class.
_LEAST_VARIANCE = 0.5


class _Gaussian(NamedTuple):
    centre: Array
    # Lower triangular. It turns the Gaussian into a standard one.
    whitening: Array
    # -2 log density at the centre, weight included, less a constant.
    floor: float

    def deviance(self, features: Array) -> Array:
        return np.asarray((((features - self.centre) @ self.whitening.T) ** 2).sum(axis=1) + self.floor)

    def region(self, limit: float) -> Region:
        weights = _rounded(self.whitening / math.sqrt(limit - self.floor))
        offsets = _rounded(-weights @ self.centre)
        return tuple((offsets[at].item(), *row[: at + 1].tolist()) for at, row in enumerate(weights))


def fit_regions(network: Network, manifest: Manifest, split: Split, rng: np.random.Generator) -> Rejection:
    classes = len(manifest.outputs)
    drawn = _jittered(split.train, min(_DRAWS_PER_CLASS, _MOST_DRAWS // classes), rng)
    watched = _watched_logits(logits_of(network, drawn, manifest.encoding), drawn.label)

    def by_top_class(pulses: PulseSet) -> list[Array]:
        codes = summary_codes(pulses.summary, manifest.encoding)
        logits = logits_of(network, pulses, manifest.encoding) if len(pulses) else np.empty((0, classes))
        top = logits.argmax(axis=1)
        return [
            np.c_[codes[top == at], logits[top == at][:, watched[at]]].astype(float) for at in range(classes)
        ]

    counts = np.bincount(split.train.label, minlength=classes).tolist()
    mixtures = [_gaussians(*each) for each in zip(by_top_class(drawn), counts, strict=True)]

    def deviances(features: list[Array]) -> list[Array]:
        return [
            np.min([one.deviance(rows) for one in mixture], axis=0) if mixture else np.empty(0)
            for mixture, rows in zip(mixtures, features, strict=True)
        ]

    held_out = join([split.validation, split.overlapping])
    coincident = held_out.having(Flag.COINCIDENT)
    seen = deviances(by_top_class(held_out[~coincident]))
    trained = deviances(by_top_class(split.train[~split.train.having(Flag.COINCIDENT)]))
    evidence = [_topped_up(*each) for each in zip(seen, trained, strict=True)]
    # A compact class gets the limit of all classes together: the room costs little, and drift needs it.
    together = np.concatenate(evidence)
    common = _tolerance_limit(together) if len(together) else -np.inf
    limits = [
        max(_widened(mixture, _tolerance_limit(own), len(own) / _LEAST_PULSES), common)
        if len(own)
        else np.inf
        for mixture, own in zip(mixtures, evidence, strict=True)
    ]
    # With one recording, held-out pulses are too like the training ones to show what another would lose.
    for label in range(classes):
        own = split.train[split.train.label == label]
        if len(np.unique(own.recording)) == 1 and len(lone := deviances(by_top_class(own))[label]):
            far = np.quantile(lone, 1 - _ONE_RECORDING_REJECTED, method="higher")
            limits[label] = max(
                limits[label], _widened(mixtures[label], far, len(lone) / _ONE_RECORDING_PULSES)
            )
    regions = [
        [one.region(limit) for one in mixture if one.floor < limit < np.inf]
        for mixture, limit in zip(mixtures, limits, strict=True)
    ]
    radii = [
        np.min([squared_radius(region, rows) for region in own], axis=0)
        for own, rows in zip(regions, by_top_class(held_out[coincident]), strict=True)
        if own
    ]
    return Rejection(
        log2_height=fit_rejection(join([split.train, split.validation])).log2_height,
        watched_logits=watched.tolist(),
        regions=tuple(map(tuple, regions)),
        coincident_reach=_coincident_reach(np.concatenate([np.empty(0), *radii])),
    )


def squared_radius(region: Region, features: Array) -> Array:
    return np.asarray(sum((row[0] + features[:, : len(row) - 1] @ row[1:]) ** 2 for row in region))


def _watched_logits(logits: NDArray[np.int8], labels: NDArray[np.int16]) -> NDArray[np.intp]:
    """For each class, those that are highest on its pulses."""
    means = np.array([logits[labels == label].mean(axis=0) for label in range(logits.shape[1])])
    return np.argsort(-means, axis=1, kind="stable")[:, :MAX_WATCHED_LOGITS]


def _jittered(pulses: PulseSet, per_class: int, rng: np.random.Generator) -> PulseSet:
    own_rows = (np.flatnonzero(pulses.label == label) for label in np.unique(pulses.label))
    drawn = pulses[np.concatenate([np.resize(rng.permutation(rows), per_class) for rows in own_rows])]
    summary, channels = drawn.summary.copy(), drawn.shape.shape[2]
    summary[:, :2] += rng.normal(0, [_HEIGHT_JITTER, _WIDTH_JITTER], (len(drawn), 2))
    gains = rng.normal(0, _GAIN_JITTER, (len(drawn), channels))
    summary[:, 2 : 2 + channels] += gains
    summary[:, 2 + channels :] *= 2 ** (gains / 2)
    return replace(drawn, summary=summary)


def _gaussians(features: Array, particles: int) -> list[_Gaussian]:
    """The likeliest first, since the node stops at the first that holds a pulse."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    size, particles = features.shape[1], min(particles, len(features))
    if particles < 2:
        return []
    count = int(np.clip(particles // (_PULSES_PER_GAUSSIAN_AND_FEATURE * size), 1, _MOST_GAUSSIANS))
    mixture = GaussianMixture(
        count, reg_covar=_LEAST_VARIANCE, tol=0.01, max_iter=30, init_params="k-means++", random_state=0
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixture.fit(features)
    gaussians = []
    for at in np.argsort(-mixture.weights_):
        covariance, weight = mixture.covariances_[at], mixture.weights_[at]
        # Few particles show correlations that are not there.
        shrinkage = (size / (size + weight * particles)) ** 2
        root = np.linalg.cholesky((1 - shrinkage) * covariance + shrinkage * np.diag(covariance.diagonal()))
        floor = 2 * float(np.log(root.diagonal()).sum() - np.log(weight))
        gaussians.append(_Gaussian(mixture.means_[at], np.tril(np.linalg.inv(root)), floor))
    return gaussians


def _topped_up(held_out: Array, trained: Array) -> Array:
    """Deviances enough for a limit. Training pulses fit too well, so they are moved out to the others."""
    if len(held_out) >= _ENOUGH_HELD_OUT or not len(held_out) or not len(trained):
        return held_out
    optimism = np.quantile(held_out, _COMPARED_AT) - np.quantile(trained, _COMPARED_AT)
    return np.concatenate([held_out, trained + max(float(optimism), 0)])


def _tolerance_limit(values: Array) -> float:
    """The least of them that meets MOST_REJECTED with CONFIDENCE, or else the greatest."""
    from scipy.stats import binom

    beyond = int(binom.ppf(1 - CONFIDENCE, len(values), MOST_REJECTED))
    return float(np.sort(values)[-max(beyond, 1)])


def _room_for_few(sufficiency: float) -> float:
    """`sufficiency` is pulses over those needed. The fewer, the farther beyond them goes the limit."""
    return math.sqrt(max(1 / sufficiency, 1))


def _widened(mixture: list[_Gaussian], limit: float, sufficiency: float) -> float:
    floor = min(one.floor for one in mixture)
    # A squared radius of one a feature is merely typical, whatever a few pulses happen to show.
    squared = max(float(limit) - floor, len(mixture[0].centre))
    return floor + squared * _room_for_few(sufficiency)


def _coincident_reach(radii: Array) -> float:
    reach = _tolerance_limit(radii) * _room_for_few(len(radii) / _LEAST_PULSES) if len(radii) else 1.0
    return float(np.clip(round(reach, 3), 1, 1e6))


def _rounded(values: Array) -> Array:
    return np.round(values, 5)
