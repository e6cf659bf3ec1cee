"""How like one set of pulses those of another are, by a forest of trees, and what their ranks then show."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from host.training.pulses import PulseSet

_TREES, _SHAPE_STRETCHES = 60, 16
_FITTED_OF_A_SET, _FITTED_IN_ALL = 2000, 20_000

Scores = NDArray[np.float64]


def votes(sets: Sequence[PulseSet]) -> list[Scores]:
    """For each set, (pulses, sets) shares of the trees' votes. No tree scores a pulse it was grown on."""
    from sklearn.ensemble import ExtraTreesClassifier

    features = np.vstack([features_of(one) for one in sets])
    sizes, rng = [len(one) for one in sets], np.random.default_rng(0)
    owner, most = np.repeat(np.arange(len(sets)), sizes), min(_FITTED_OF_A_SET, _FITTED_IN_ALL // len(sets))
    fitted = np.hstack([rng.permutation(np.flatnonzero(owner == at))[:most] for at in range(len(sets))])
    forest = ExtraTreesClassifier(
        _TREES, min_samples_leaf=5, max_features=0.5, bootstrap=True, oob_score=True, random_state=0
    )
    shares = forest.fit(features[fitted], owner[fitted]).predict_proba(features)
    shares[fitted] = forest.oob_decision_function_
    return np.split(shares, np.cumsum(sizes)[:-1])


def likeness(pulses: PulseSet, other: PulseSet) -> list[Scores]:
    """Of both sets, to the `other`."""
    return [shares[:, 1] for shares in votes([pulses, other])]


def share_among(scores: Scores, other: Scores, start: float, end: float) -> tuple[float, float]:
    """One set's share in a stretch of the other's ranks, over the other's own; and its standard error.

    Ranks run from 0 at the other's most typical pulse to 1. A set that holds a share of the other's kind of
    particle has at least that in every stretch, which is the basis of mixture proportion estimation.
    """
    ordered = np.sort(other)
    above, not_below = (len(other) - np.searchsorted(ordered, scores, side) for side in ("right", "left"))
    # Tied pulses are spread evenly over the ranks that they share.
    ranks = (above + np.random.default_rng(0).random(len(scores)) * (not_below - above + 1)) / (
        len(other) + 1
    )
    count, width = np.count_nonzero((ranks >= start) & (ranks < end)), end - start
    one = 1 / (len(scores) * width)
    return count * one, one * float(np.sqrt(count + 1 + count**2 * (1 - width) / (width * len(other))))


def features_of(pulses: PulseSet) -> NDArray[np.float32]:
    stretches = np.array_split(pulses.shape, min(_SHAPE_STRETCHES, pulses.shape.shape[1]), axis=1)
    outline = [stretch.mean(axis=(1, 2), dtype=np.float32) for stretch in stretches]
    return np.column_stack([pulses.summary, *outline])
